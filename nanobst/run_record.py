"""Read a run's record, and say how two runs differ. training/recording.py writes it.

Runs are compared by their facts: a dict of keys and their values, and of digests under names such as "the test data".
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from nanobst import upgrade
from nanobst.atomic import write_text
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.keys import keys_with

Facts = dict[str, Any]
FOLDER, LAUNCH = "record", "launch.json"
CODE, DATA, TEST_DATA, BASE = "the code of ", "the data", "the test data", "the model of init_from"
OBJECT = "code"  # in place of a function or a callback
MAX_JSON_BYTES = 1 << 24
# These change no result. save_best_checkpoint is not among them: it picks the weights for the test split.
FREE_KEYS = (
    *keys_with(Config, "output"),
    *("save_last_checkpoint", "always_save_checkpoint", "checkpoint_format", "garbage_collect"),
)
# These change only the rounding.
SPEED_KEYS = (
    *("device", "backend", "parallel", "shard_size", "reshard"),
    *("compile", "cuda_graphs", "activation_checkpointing", "use_fused_kernels"),
)
# Where a file lies does not matter if a digest says what it holds.
_DIGEST_OF = {"dataset": DATA, "val_dataset": DATA, "test_dataset": TEST_DATA, "init_from": BASE}


@dataclass
class Launch:
    """One start of train.py in a run folder."""

    folder: Path
    info: dict[str, Any]  # launch.json
    config: dict[str, Any]  # config.json as it was then

    @property
    def step(self) -> int:
        return self.info["from"]["step"]

    @property
    def digests(self) -> Facts:
        return self._as_accepted(self.info["digests"], has_keys=False)

    @property
    def asked(self) -> Facts:
        """The keys that the user gave, and the digests."""
        return self._as_accepted(self.info["keys"] | self.info["digests"])

    @property
    def facts(self) -> Facts:
        """All settings, with those that were left out, and the digests."""
        objects = dict.fromkeys(self.info["objects"], OBJECT)
        return self._as_accepted(settings_of(self.config) | objects | self.info["digests"])

    def _as_accepted(self, facts: Facts, has_keys: bool = True) -> Facts:
        accepted = self.info.get("accepted", {})
        facts = facts | {name: value for name, value in accepted.items() if has_keys or " " in name}
        return {name: value for name, value in facts.items() if value is not None or " " not in name}

    def accept(self, facts: Facts) -> None:
        """From now on it counts as having run with these."""
        self.info["accepted"] = self.info.get("accepted", {}) | facts
        write_text(self.folder / LAUNCH, json.dumps(self.info, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or holds no JSON object."""
    with suppress(OSError, ValueError, RecursionError):
        if path.stat().st_size < MAX_JSON_BYTES and isinstance(
            content := json.loads(path.read_bytes()), dict
        ):
            return content
    return {}


def launch_folders(run: Path) -> dict[int, Path]:
    found = (path for path in (run / FOLDER).glob("launch_*") if re.fullmatch(r"launch_[0-9]+", path.name))
    return dict(sorted((int(path.name.removeprefix("launch_")), path) for path in found))


def read_launch(folder: Path) -> Launch:
    launch = Launch(folder, read_json(folder / LAUNCH), upgrade.keys(read_json(folder / "config.json")))
    parts = dict.fromkeys(["from", "keys", "digests", "paths", "copies"], dict) | {
        "objects": list,
        "fitted": list,
    }
    is_whole = all(isinstance(launch.info.get(name), kind) for name, kind in parts.items())
    if not (launch.config and is_whole and isinstance(launch.info["from"].get("step"), int)):
        raise UserError(f"the record in {folder} is damaged; restore it, or delete {folder.parent}")
    launch.info["keys"] = upgrade.keys(launch.info["keys"])
    return launch


def launches(run: Path) -> list[Launch]:
    """The first launch and each later one whose steps were kept."""
    kept: list[Launch] = []
    for launch in map(read_launch, launch_folders(run).values()):
        while len(kept) > 1 and kept[-1].step >= launch.step:  # it was killed before it saved
            kept.pop()
        kept.append(launch)
    return kept


def given_keys(given: Mapping[str, Any]) -> Facts:
    """Those of the user's keys that can change a result, as plain data."""
    keys = {name: value for name, value in given.items() if name not in (*FREE_KEYS, "file_keys")}
    return json.loads(json.dumps((given.get("file_keys") or {}) | keys, default=lambda _: OBJECT))


def settings_of(config: Mapping[str, Any]) -> Facts:
    """What a config.json holds that the launches of one run, and but for `seed` the seeds of one arm, must share."""
    left_out = (*FREE_KEYS, *keys_with(Config, "launch"), "file_keys")
    own = config["file_keys"] if isinstance(config.get("file_keys"), dict) else {}
    return {name: value for name, value in {**config, **own}.items() if name not in left_out}


def value_in(facts: Facts, name: str) -> Any:
    default = None if " " in name else getattr(Config, name, "left out")
    return facts.get(name, list(default) if isinstance(default, tuple) else default)


def differences(before: Facts, now: Facts) -> dict[str, str]:
    """For each fact that differs, some words that say so."""
    names = [n for n in before | now if n not in FREE_KEYS and value_in(before, n) != value_in(now, n)]
    found = {}
    for name in sorted(names, key=lambda name: " " in name):
        digest = _DIGEST_OF.get(name, f"{CODE}its {name}")
        if digest in before and before[digest] == now.get(digest):
            continue
        change = "changed" if " " in name else f"{value_in(before, name)!r} -> {value_in(now, name)!r}"
        found[name] = f"{name} {change}"
    return found


def changes_on_the_way(own: list[Launch]) -> list[tuple[str, str]]:
    """What was changed when the run was resumed: the fact's name, and some words that say so."""
    return [
        (name, f"{change} at step {later.step}")
        for earlier, later in pairwise(own)
        for name, change in differences(earlier.facts, later.facts).items()
    ]


def is_acceptable(name: str) -> bool:
    """Whether --accept_changes covers a change of this fact. Other keys, data and weights make another run."""
    return name.startswith(CODE) or name in SPEED_KEYS


def in_words(changes: Iterable[str], most: int = 5) -> str:
    listed = list(dict.fromkeys(changes))
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
