"""What a run in a folder of compare.py ran with. The second release kept that in compare.json alone."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanobst.checkpoint.format import read_header
from nanobst.checkpoint.run_folder import checkpoints_in
from nanobst.disk_cache import digest
from nanobst.errors import UserError, say
from nanobst.run_record import CODE, DATA, OBJECT, Facts, Launch, read_json
from nanobst.saved_config import BUDGETS
from nanobst.user_files import shipped_models

LIMITS = ("max_iters", "max_epochs", *BUDGETS)
MODEL_CODE, CONFIG_CODE = f"{CODE}its model", f"{CODE}its config"
_OLD_OBJECT = re.compile(r'"code ([0-9a-f]{16})"')  # a function, by the digest of all the config files


def facts_of(folder: Path, record: dict[str, Any], launches: list[Launch], planned: Facts) -> Facts:
    """`record` is the folder's compare.json."""
    if launches and launches[0].step == 0:
        return launches[0].asked
    config = read_json(folder / "config.json")
    limits = {key: config[key] for key in LIMITS if key in config}
    return _with_digests(record, planned, folder) | limits | (launches[0].digests if launches else {})


def _with_digests(record: dict[str, Any], keys: dict[str, Any], folder: Path) -> dict[str, Any]:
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
    return {name: value for name, value in keys.items() if " " in name} | old


def _saved_fingerprint(folder: Path) -> str:
    for path in checkpoints_in(folder):
        with suppress(UserError, OSError):
            return read_header(path, verify=False).get("loop", {}).get("data_fingerprint", "")
    return ""
