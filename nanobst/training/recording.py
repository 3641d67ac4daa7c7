"""Write a launch's part of the run's record: its command, code, data, packages and hardware, and repeat.sh."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any

import torch

from nanobst import atomic, hardware, run_record, saved_config, user_files
from nanobst.config import Config
from nanobst.data.datasets import Dataset
from nanobst.errors import warn
from nanobst.keys import Setting
from nanobst.overrides import Given
from nanobst.paths import checkout_root
from nanobst.run_record import Launch, differences
from nanobst.training.progress import Progress
from nanobst.world import World

MAX_DIFF_BYTES = 1 << 20
SCRIPT_HEAD = """\
#!/bin/sh
# Trains this run again, in a folder beside it. Flags such as --out_dir=D or --dataset=NEW_PLACE are passed on.
# Start it in a nanoBST checkout or with nanoBST installed; launch.json has the commit and the packages.
set -e
record=$(dirname "$0")"""


def data_digests(dataset: Dataset, base: str) -> dict[str, str]:
    test = dataset.test.fingerprint if dataset.test else ""
    named = {run_record.DATA: dataset.fingerprint, run_record.TEST_DATA: test, run_record.BASE: base}
    return {name: value for name, value in named.items() if value}


def write(
    given: Mapping[str, Any], config: Config, dataset: Dataset, progress: Progress, world: World
) -> None:
    """On rank 0, once config.json is written. The environment may hold secrets, so it is not recorded."""
    if not isinstance(given, Given):
        given = Given(given, [Setting(*item) for item in given.items()])
    run, keys = config.run_dir, vars(config)
    objects = run_record.object_keys(keys)
    named = run_record.named_files(keys, given.files)  # only these are copied: what they import may be secret
    first_role = {path: role for role, path in reversed(named.items())}  # one task may serve several splits
    copies = {role: f"{first_role[path]}/{path.name}" for role, path in named.items()}

    digests = data_digests(dataset, progress.base_fingerprint) | run_record.code_digests(keys, given.files)
    set_by_python = [word.name for word in given.arguments if isinstance(word, Setting)]
    if from_python := [key for key in objects if key in ("model", "arch", *set_by_python)]:
        # A notebook has no file, so nothing shows that two of its runs had the same code.
        program = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
        unknown = {f"{run_record.CODE}its program": progress.run_id}
        digests |= run_record.digests_from("program", program) if program.is_file() else unknown

    commit, diff = _git_state()
    totals = progress.spent() | {"epoch": progress.metrics.get("epoch", 0)}
    info = {
        "command": shlex.join(["train.py", *(_as_typed(word, from_python) for word in given.arguments)]),
        "working_folder": os.getcwd(),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "run_id": progress.run_id,
        "from": {"step": progress.step} | {name: total for name, total in totals.items() if total > 0},
        "git": {"commit": commit, "has_changes": bool(diff)} if commit else None,
        "hardware": _hardware(world),
        "copies": copies,
        "homes": {copies[role]: str(user_files.home_of(path)) for role, path in named.items()},
        "paths": {key: _from_anywhere(keys[key]) for key in ("init_from", "tokenizer")},
        "objects": objects,
        "fitted": config.fitted_keys,
        "keys": run_record.given_keys(given),
        "digests": digests,
        "packages": _packages(),
    }

    folder = run / run_record.FOLDER / f"launch_{max(run_record.launch_folders(run), default=0) + 1}"
    atomic.remove(partial := atomic.partial_path(folder))
    partial.mkdir(parents=True)
    for path, role in first_role.items():
        _copy_with_mode(path, partial / "files" / copies[role])
    if diff:
        (partial / "changes.diff").write_bytes(diff)
    atomic.write_text(partial / "config.json", (run / "config.json").read_text("utf-8"))
    atomic.write_text(partial / run_record.LAUNCH, json.dumps(info, indent=2) + "\n")
    atomic.publish(partial, folder)
    atomic.write_text(folder.parent / "repeat.sh", repeat_script(run_record.launches(run)))

    for path in given.files:  # if one is a config.json, this run repeats another
        for repeated in saved_config.launches_behind(path)[-1:] if path.suffix == ".json" else ():
            if changes := run_record.describe(differences(repeated.info["digests"], digests)):
                warn(f"since the run of {path}, {changes}, so the curve may differ")


def _as_typed(word: str | Setting, objects: list[str]) -> str:
    if isinstance(word, str):
        return word
    return f"--{word.name}={'<code>' if word.name in objects else word.value}"


def _from_anywhere(value: str) -> str:
    """A path made absolute. A name such as gpt2 or scratch stays, even if a folder here has it too."""
    if value in ("scratch", "resume", "auto", "char", "byte") or value.startswith("gpt2"):
        return value
    prefix, path = "hf:" if value.startswith("hf:") else "", os.path.expanduser(value.removeprefix("hf:"))
    return prefix + os.path.abspath(path) if os.path.exists(path) else value


def _copy_with_mode(original: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True)
    copy.touch(0o600)  # nobody else can read it before it has its mode
    shutil.copyfile(original, copy)
    if os.name == "posix":  # on Windows a read-only copy could not be deleted
        with suppress(OSError):  # some file systems have no modes
            shutil.copymode(original, copy)


def _git_state() -> tuple[str, bytes]:
    """The checkout's commit and uncommitted changes. A wheel has none, even inside another project's repository."""

    def git(*words: str) -> bytes:
        command = ["git", "--no-optional-locks", "-C", str(checkout_root()), *words]
        return subprocess.run(command, capture_output=True).stdout

    if not ((checkout_root() / ".git").exists() and shutil.which("git")):
        return "", b""
    # Another tracked file may be one of settings, with a secret.
    ours = "train.py", "nanobst", ":(glob)model_*.py", ":(glob)arch_*.py"
    diff = git("diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD", "--", *ours)
    if len(diff) > MAX_DIFF_BYTES:
        warn("the uncommitted changes are over 1 MiB, so the run's record has only their start; commit them")
    return git("rev-parse", "-q", "--verify", "HEAD").decode().strip(), diff[:MAX_DIFF_BYTES]


def _hardware(world: World) -> dict[str, Any]:
    return {
        "device": hardware.device_name(world.device),
        "ranks": world.size,
        "ranks_on_this_node": int(os.environ.get("LOCAL_WORLD_SIZE", world.size)),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cuda": torch.version.cuda,
    }


def _packages() -> dict[str, str]:
    """By the names of their folders, since reading the metadata of each would be slow."""
    folders = [path.stem for place in reversed(sys.path) for path in Path(place).glob("*-*.dist-info")]
    installed = dict(sorted(dict(name.split("-", 1) for name in folders).items()))
    return {"python": platform.python_version()} | installed | {"torch": str(torch.__version__)}


# ---- repeat.sh


def repeat_script(launches: list[Launch]) -> str:
    """A command for the first launch, and one for each later launch that changed something."""
    stages = launches[:1]
    stages += [now for before, now in pairwise(launches) if differences(before.facts, now.facts)]
    lines = [SCRIPT_HEAD]
    if stages[0].step:
        lines.append(_error(f"the steps up to {stages[0].step} have no record, so they cannot be repeated"))
    for stage, following in zip_longest(stages, stages[1:]):
        flags = [] if stage is stages[0] else ["--init_from=resume"]
        pinned = [] if stage is stages[0] or _has_budget(stage) else ["lr_decay_iters", "min_lr"]
        if following and not _has_ended(stage, following):
            flags.append(f"--max_iters={following.step}")
            pinned = ["warmup_iters", "lr_decay_iters", "min_lr"]  # or they would be fitted to that stop
            if _has_budget(stage) or _has_budget(following) or stage.config["max_epochs"]:
                lines.append(f"echo 'warning: the stop at step {following.step} will move the schedule' >&2")
        flags += [f"--{key}={stage.config[key]}" for key in pinned if key in stage.info["fitted"]]
        lines.append(_command(stage, flags))
    return "\n".join(lines) + "\n"


def _error(text: str) -> str:
    return f"echo {shlex.quote(f'error: {text}')} >&2; exit 1"


def _has_budget(launch: Launch) -> bool:
    return any(launch.config[key] for key in saved_config.BUDGETS)


def _has_ended(launch: Launch, following: Launch) -> bool:
    limits = {"step": "max_iters", "epoch": "max_epochs"}
    limits |= {key.removeprefix("max_"): key for key in saved_config.BUDGETS}
    return any(0 < launch.config[key] <= following.info["from"].get(name, 0) for name, key in limits.items())


def _command(launch: Launch, flags: list[str]) -> str:
    info, config, machine = launch.info, launch.config, launch.info["hardware"]
    if from_python := [key for key in info["objects"] if f"--{key}=<code>" in info["command"]]:
        return _error(f"this run got its {' and '.join(from_python)} from Python; run that program again")

    place = f'"$record"/{launch.folder.name}'
    copies = {role: f"{place}/files/{shlex.quote(copy)}" for role, copy in info["copies"].items()}
    # config.json holds every value, so the config files are needed only for their functions and callbacks.
    words = [copy for role, copy in copies.items() if role.startswith("config") and info["objects"]]
    words.append(f"{place}/config.json")
    words += [f"--{key}={copies[key]}" for key in copies if config.get(key, "").lower().endswith(".py")]

    python = '"${PYTHON:-python}"'
    if machine["ranks"] > 1:  # those of several nodes are left to one, which changes only the rounding
        ranks = int(machine["ranks_on_this_node"])
        python += f" -m torch.distributed.run --standalone --nproc_per_node={ranks}"
        if machine["ranks"] == ranks:
            words += [shlex.quote(f"--{key}={config[key]}") for key in ("parallel", "shard_size", "reshard")]
    words += ['"$@"', *map(shlex.quote, flags)]
    return f"OMP_NUM_THREADS={int(machine['threads'])} {python} -m nanobst train " + " \\\n    ".join(words)
