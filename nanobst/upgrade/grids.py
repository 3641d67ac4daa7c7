"""Folders of compare.py: what their runs ran with, and which of their files are its own tables."""

import itertools
import json
import re
import shutil
from pathlib import Path
from typing import Any

from nanobst import upgrade
from nanobst.atomic import write_text
from nanobst.checkpoint.run_folder import checkpoints_in, loop_state
from nanobst.disk_cache import digest
from nanobst.errors import say
from nanobst.run_record import CODE, DATA, OBJECT, Facts, Launch, read_json
from nanobst.saved_config import BUDGETS
from nanobst.user_files import shipped_models

LIMITS = ("max_iters", "max_epochs", *BUDGETS)
MODEL_CODE, CONFIG_CODE = f"{CODE}its model", f"{CODE}its config"
_OLD_OBJECT = re.compile(r'"code ([0-9a-f]{16})"')  # a function, by the digest of all the config files
_TABLE_BEGINNINGS = {
    "results.md": rb"\| (label|Arm) +\| (seeds|Seeds|Budget) |# .* on suite version \d",
    "results.csv": rb".*\blabel,status,folder\b",
    "results.tex": rb"\\documentclass\{article\}\n\\usepackage\[paperwidth=42cm",
    "results.png": rb"(?s)\x89PNG.{0,80}Matplotlib",
    "summary.csv": rb"(task,rival,)?arm,budget,mean,low,high,",
    "experiment.json": rb'\{\n  "baseline": ',
}


def unlisted_tables(folder: Path) -> list[bytes]:
    """Those that compare.py wrote before it kept a list of them. They may have been edited, so copies are kept."""
    present = {name: (folder / name).read_bytes() for name in _TABLE_BEGINNINGS if (folder / name).is_file()}
    ours = {name: content for name, content in present.items() if re.match(_TABLE_BEGINNINGS[name], content)}
    if "results.md" not in ours or not any(any(folder.glob(f"{d}*seed=*/compare.json")) for d in ("", "*/")):
        return []
    copies = next(path for n in itertools.count(1) if not (path := folder / f"earlier_results_{n}").exists())
    copies.mkdir()
    for name in ours:
        shutil.copy2(folder / name, copies)
    say(f"the results that {folder} held are kept in {copies}")
    return list(ours.values())


def facts_of(folder: Path, record: dict[str, Any], launches: list[Launch], planned: Facts) -> Facts:
    """`record` is the folder's compare.json, which is all that the second release kept."""
    if launches and launches[0].step == 0:
        return launches[0].asked
    config = read_json(folder / "config.json")
    limits = {key: config[key] for key in LIMITS if key in config}
    recorded = _digests_in(launches[0].asked) if launches else {}
    # The planned digests stand in for those that the record lacks.
    return _digests_in(planned) | _old_facts(record, folder) | limits | recorded


def _digests_in(facts: Facts) -> Facts:
    return {name: value for name, value in facts.items() if " " in name}


def split_arguments(out_dir: Path, planned: list[Facts]) -> list[list[str]]:
    """For each planned run, what makes it hold out the documents that an earlier release's runs in `out_dir` did."""

    def kept(keys: Facts) -> Path:  # a copy of such a run's config, since --overwrite may clear the run
        names = [name for name in upgrade.READING_KEYS if name != "block_size"]
        return out_dir / f".split_{digest([keys.get(name) for name in names])}" / "config.json"

    for record in sorted(out_dir.glob("*/compare.json")):
        config, keys = read_json(record.with_name("config.json")), read_json(record).get("keys")
        config = config and upgrade.config(config)
        if isinstance(keys, dict) and config.get("split_like") and not kept(keys).exists():
            kept(keys).parent.mkdir(exist_ok=True)
            write_text(kept(keys), json.dumps(config))
    return [[f"--split_like={kept(keys).parent}"] * kept(keys).exists() for keys in planned]


def _old_facts(record: dict[str, Any], folder: Path) -> Facts:
    """Without the digests that only a new release has changed."""
    old = record["keys"]
    if found := _OLD_OBJECT.search(json.dumps(old)):  # today's digests are others, so the user must vouch
        old = json.loads(_OLD_OBJECT.sub(f'"{OBJECT}"', json.dumps(old))) | {CONFIG_CODE: found[1]}
    if "format_version" not in record:
        say(
            f"{folder.name} was trained by an earlier release, so most edits to its code would not be noticed"
        )
        if (old.get("model") or "gpt") in shipped_models():
            old = {name: value for name, value in old.items() if name != MODEL_CODE}
    # Held-out data of its own is now kept out of training, which a finished run is not blamed for.
    if old.get("val_dataset") or old.get("test_dataset"):
        return old
    for path in checkpoints_in(folder):
        if fingerprint := loop_state(path).get("data_fingerprint"):
            return {DATA: fingerprint} | old
    return old
