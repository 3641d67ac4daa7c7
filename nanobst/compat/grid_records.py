"""compare.json as the second release wrote it, beside a run that has no record of its own."""

import json
import re
from pathlib import Path
from typing import Any

from nanobst.disk_cache import digest
from nanobst.errors import say
from nanobst.run_record import CODE, OBJECT
from nanobst.user_files import shipped_models

MODEL_CODE, CONFIG_CODE = f"{CODE}its model", f"{CODE}its config"
_OLD_OBJECT = re.compile(r'"code ([0-9a-f]{16})"')  # a function, by the digest of all the config files


def upgraded(record: dict[str, Any], keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    """With the digests of `keys` in place of those that it lacks, or that only a new release has changed."""
    old = record["keys"]
    if found := _OLD_OBJECT.search(json.dumps(old)):
        old = json.loads(_OLD_OBJECT.sub(f'"{OBJECT}"', json.dumps(old)))
        configs = [value for name, value in keys.items() if re.fullmatch(rf"{CONFIG_CODE}(_\d+)?", name)]
        old |= {} if found[1] == digest(configs) else {CONFIG_CODE: found[1]}
    if "format_version" not in record:
        say(
            f"{folder.name} was trained by an earlier release, so most edits to its code or data would not be noticed"
        )
        if (old.get("model") or "gpt") in shipped_models():
            old = {name: value for name, value in old.items() if name != MODEL_CODE}
    return record | {"keys": {name: value for name, value in keys.items() if " " in name} | old}
