"""The text of record/repeat.sh: the commands that train a run again from the copies of its files."""

import shlex
from itertools import pairwise, zip_longest
from pathlib import Path

from nanobst.code_files import is_config
from nanobst.file_keys import DATA_KEYS
from nanobst.run_record import Launch, differences
from nanobst.saved_config import BUDGETS

HEAD = """\
#!/bin/sh
# Trains this run again, in a folder beside it. Flags such as --out_dir=D or --dataset=NEW_PLACE are passed on.
# Start it in a nanoBST checkout or with nanoBST installed; launch.json has the commit and the packages.
set -e
record=$(dirname "$0")
"""


def repeat_script(launches: list[Launch]) -> str:
    """A command for the first launch, and one for each later launch that changed something."""
    stages = [
        launches[0],
        *(now for before, now in pairwise(launches) if differences(before.facts, now.facts)),
    ]
    if stages[0].step:
        return (
            HEAD
            + _error(f"the steps up to {stages[0].step} have no record, so they cannot be repeated")
            + "\n"
        )
    lines = []
    for stage, following in zip_longest(stages, stages[1:]):
        flags = [] if stage is stages[0] else ["--init_from=resume"]
        fixed = [] if stage is stages[0] or _has_budget(stage) else ["lr_decay_iters", "min_lr"]
        if following and not _has_ended(stage, following):
            flags.append(f"--max_iters={following.step}")
            fixed = ["warmup_iters", "lr_decay_iters", "min_lr"]  # or they would be fitted to that stop
            if _has_budget(stage) or _has_budget(following) or stage.config["max_epochs"]:
                lines.append(
                    _warning(
                        f"the stop at step {following.step} moves the schedule, so the curve will differ"
                    )
                )
        flags += [f"--{key}={stage.config[key]}" for key in fixed if key in stage.info["fitted"]]
        lines.append(_command(stage, flags))
    return HEAD + "\n".join(lines) + "\n"


def _warning(text: str) -> str:
    return f"echo {shlex.quote(f'warning: {text}')} >&2"


def _error(text: str) -> str:
    return f"echo {shlex.quote(f'error: {text}')} >&2; exit 1"


def _has_budget(launch: Launch) -> bool:
    return any(launch.config[key] for key in BUDGETS)


def _has_ended(launch: Launch, following: Launch) -> bool:
    limits = {"step": "max_iters", "epoch": "max_epochs"} | {key.removeprefix("max_"): key for key in BUDGETS}
    return any(0 < launch.config[key] <= following.info["from"].get(name, 0) for name, key in limits.items())


def _command(launch: Launch, flags: list[str]) -> str:
    def saved(name: str) -> str:
        return '"$record"/' + shlex.quote(f"{launch.folder.name}/{name}")

    info, config, copies = launch.info, launch.config, launch.info["copies"]
    if from_python := [
        key for key in info["objects"] if key in ("model", "arch") or f"--{key}=<code>" in info["command"]
    ]:
        return _error(f"this run got its {' and '.join(from_python)} from Python; run that program again")

    # config.json holds every value, so the config files are needed only for their functions and callbacks.
    words = [saved(f"files/{copy}") for role, copy in copies.items() if is_config(role) and info["objects"]]
    words.append(saved("config.json"))
    untracked = (info["git"] or {}).get("untracked", [])
    for key in ("model", "arch", *DATA_KEYS, "checker"):
        if key in copies and (config[key].lower().endswith(".py") or Path(copies[key]).name in untracked):
            words.append(f"--{key}=" + saved(f"files/{copies[key]}"))

    machine, python = info["hardware"], '"${PYTHON:-python}"'
    # The ranks of several nodes are left to those of one, which changes only the rounding.
    if machine["ranks"] > 1:
        python += (
            f" -m torch.distributed.run --standalone --nproc_per_node={int(machine['ranks_on_this_node'])}"
        )
        if machine["ranks"] == machine["ranks_on_this_node"]:
            words += [shlex.quote(f"--{key}={config[key]}") for key in ("parallel", "shard_size", "reshard")]
    words += ['"$@"', *map(shlex.quote, flags)]
    return f"OMP_NUM_THREADS={int(machine['threads'])} {python} -m nanobst train " + " \\\n    ".join(words)
