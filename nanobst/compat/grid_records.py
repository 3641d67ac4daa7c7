"""compare.json as the second release wrote it."""

from pathlib import Path
from typing import Any

from nanobst.errors import say
from nanobst.user_files import shipped_models

MODEL_CODE = "the code of its model"


def upgraded(record: dict[str, Any], keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Its digest is of that release's model file, which today's differs from while it trains alike."""
    old = record.get("keys")
    if "format_version" in record or not isinstance(old, dict) or MODEL_CODE not in keys:
        return record
    if (old.get("model") or "gpt") not in shipped_models() or old.get(MODEL_CODE) == keys[MODEL_CODE]:
        return record
    say(
        f"{folder.name} was trained by an earlier release, so an edit to its model's file would not be noticed"
    )
    return record | {"keys": old | {MODEL_CODE: keys[MODEL_CODE]}}
