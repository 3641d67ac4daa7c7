"""compare.json as the second release wrote it, beside a run that has no record of its own."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanobst.checkpoint.format import read_header
from nanobst.checkpoint.run_folder import checkpoints_in
from nanobst.disk_cache import digest
from nanobst.errors import UserError, say
from nanobst.run_record import CODE, DATA, OBJECT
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
            f"{folder.name} was trained by an earlier release, so most edits to its code would not be noticed"
        )
        if (old.get("model") or "gpt") in shipped_models():
            old = {name: value for name, value in old.items() if name != MODEL_CODE}
    # Held-out data of its own is now kept out of training, which a finished run is not blamed for.
    if not (old.get("val_dataset") or old.get("test_dataset")) and (
        fingerprint := _saved_fingerprint(folder)
    ):
        old = {DATA: fingerprint} | old
    return record | {"keys": {name: value for name, value in keys.items() if " " in name} | old}


def read_alike(one: Path, other: Path, versions: set[Any]) -> bool:
    """Whether two runs under these values of rules_version got the same rows. Nothing else sets 2 and 3 apart."""
    return versions == {2, 3} and _saved_fingerprint(one) == _saved_fingerprint(other) != ""


def _saved_fingerprint(folder: Path) -> str:
    for path in checkpoints_in(folder):
        with suppress(UserError, OSError):
            return read_header(path, verify=False).get("loop", {}).get("data_fingerprint", "")
    return ""
