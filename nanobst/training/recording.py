"""Write a launch's part of the run's record: the command, code, data, packages and hardware that it ran with."""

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
from pathlib import Path
from typing import Any

import torch

from nanobst import atomic, code_files, hardware, run_record, saved_config, user_files
from nanobst.config import Config
from nanobst.data.datasets import Dataset
from nanobst.errors import warn
from nanobst.overrides import Given, Setting
from nanobst.paths import checkout_root
from nanobst.training.progress import Progress
from nanobst.training.repeating import repeat_script
from nanobst.world import World

MAX_DIFF_BYTES = 1 << 20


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
    sources = code_files.sources(keys, given.files)
    files, copies = _copies(sources)
    git, diff = _git_state()
    totals = progress.spent() | {"epoch": progress.metrics.get("epoch", 0)}
    info = {
        "command": shlex.join(["train.py", *map(_as_typed, given.arguments)]),
        "program": sys.argv[0],
        "working_folder": os.getcwd(),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "run_id": progress.run_id,
        "from": {"step": progress.step} | {name: total for name, total in totals.items() if total > 0},
        "git": git,
        "hardware": _hardware(world),
        "homes": {name: str(user_files.home_of(source.path)) for name, source in files.items()},
        "copies": copies,
        "paths": {key: _from_anywhere(keys[key]) for key in ("init_from", "tokenizer")},
        "objects": list(code_files.objects_in(keys)),
        "fitted": progress.fitted,
        "keys": run_record.given_keys(given),
        "digests": data_digests(dataset, progress.base_fingerprint) | code_files.digests(keys, sources),
        "packages": _packages(),
    }

    folder = run / run_record.FOLDER / f"launch_{max(run_record.launch_folders(run), default=0) + 1}"
    contents = {f"files/{name}": source.text for name, source in files.items()}
    contents |= {"config.json": (run / "config.json").read_bytes()} | ({"changes.diff": diff} if diff else {})
    contents[run_record.LAUNCH] = json.dumps(info, indent=2).encode() + b"\n"
    originals = {f"files/{name}": source.path for name, source in files.items()}
    atomic.remove(partial := atomic.partial_path(folder))
    for name, content in contents.items():
        (partial / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic.atomic_file(partial / name) as file:
            if name in originals and os.name == "posix":  # while it is still empty
                with suppress(OSError):  # some file systems have no modes
                    os.fchmod(file.fileno(), 0o600)
                    shutil.copymode(originals[name], file.name)
            file.write(content)
    atomic.publish(partial, folder)
    atomic.write_text(folder.parent / "repeat.sh", repeat_script(run_record.launches(run)))

    for path in given.files:
        repeated = saved_config.launch_of(path) if path.suffix == ".json" else None
        if repeated and (changes := run_record.differences(repeated.digests, info["digests"])):  # type: ignore[arg-type]
            warn(f"since the run of {path}, {run_record.in_words(changes.values())}, so the curve may differ")


def _copies(sources: list[code_files.Source]) -> tuple[dict[str, code_files.Source], dict[str, str]]:
    """Each file by the name of its copy, and each role's copy. What a named file imports or reads may be secret."""
    names: dict[Path, str] = {}  # one task may serve several splits, and a folder a role keeps names apart
    named = [source for source in sources if source.is_named]
    copies = {source.role: names.setdefault(source.path, f"{source.role}/{source.name}") for source in named}
    return {copies[source.role]: source for source in named}, copies


def _as_typed(argument: str | Setting) -> str:
    if isinstance(argument, str):
        return argument
    is_code = code_files.objects_in({argument.name: argument.value}) and not isinstance(argument.value, str)
    return f"--{argument.name}={'<code>' if is_code else argument.value}"


def _from_anywhere(value: str) -> str:
    """A path made absolute. A name such as gpt2 or scratch stays, even if a folder here has it too."""
    prefix, path = ("hf:", value[3:]) if value.startswith("hf:") else ("", value)
    is_name = not prefix and (
        value in ("scratch", "resume", "auto", "char", "byte") or value.startswith("gpt2")
    )
    path = os.path.expanduser(path)
    return prefix + os.path.abspath(path) if os.path.exists(path) and not is_name else value


def _git(*arguments: str) -> bytes:
    """Git's output, or its first MAX_DIFF_BYTES and one more. Empty if git is missing or refuses."""
    command = ["git", "--no-optional-locks", "-C", str(checkout_root()), *arguments]
    with (
        suppress(OSError),
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as git,
    ):
        assert git.stdout is not None
        return git.stdout.read(MAX_DIFF_BYTES + 1)
    return b""


def _git_state() -> tuple[dict[str, Any] | None, bytes]:
    """Of the checkout. An installed wheel has none, even inside the repository of another project."""
    if not (checkout_root() / ".git").exists() or not (commit := _git("rev-parse", "-q", "--verify", "HEAD")):
        return None, b""
    models = ":(glob)model_*.py", ":(glob)arch_*.py"
    ours = "train.py", "nanobst", *models  # another tracked file may be one of settings, with a secret
    diff = _git("diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD", "--", *ours)
    if is_cut := len(diff) > MAX_DIFF_BYTES:
        warn("the uncommitted changes are over 1 MiB, so the run's record has only their start; commit them")
    untracked = os.fsdecode(_git("ls-files", "--others", "--", *models))
    state = {"commit": commit.decode().strip(), "has_changes": bool(diff), "diff_is_cut": is_cut}
    return state | {"untracked": untracked.splitlines()}, diff[:MAX_DIFF_BYTES]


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
