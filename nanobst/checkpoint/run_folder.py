"""A run's folder: its checkpoints, the pointer files that name them, run_info.json and the lock."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import torch.distributed as dist
from filelock import FileLock, Timeout

from nanobst._text import as_resaved
from nanobst.atomic import PARTIAL, remove, write_text
from nanobst.checkpoint.format import Checkpoint, NewerFormat, read_checkpoint, read_header
from nanobst.checkpoint.metrics_file import is_our_metrics_file, stand_in
from nanobst.errors import UserError, warn
from nanobst.run_record import FOLDER, LAUNCH, launch_folders, read_json

LATEST, BEST, RECOVERY = POINTERS = ("latest_ckpt", "best_ckpt", "recovery_ckpt")
NANOGPT_CHECKPOINT = "ckpt.pt"
INFO, TENSORBOARD = "run_info.json", "tensorboard"
_CHECKPOINT_NAME = re.compile(r"recovery_ckpt_iter_(\d+)\.pt|ckpt_iter_(\d+)_loss_.*\.pt")


# ---- Finding a checkpoint. A live run moves a pointer before it deletes a file, so a second look finds the new one.


def step_in_name(path: Path) -> int:
    match = _CHECKPOINT_NAME.fullmatch(path.name)
    return int(match[1] or match[2]) if match else -1


def checkpoints_in(folder: Path, but: Collection[str] = ()) -> list[Path]:
    names = os.listdir(folder) if folder.is_dir() else []
    return [folder / name for name in names if name not in but and _CHECKPOINT_NAME.fullmatch(name)]


def holds_a_run(folder: Path) -> bool:
    return bool(checkpoints_in(folder)) or (folder / NANOGPT_CHECKPOINT).exists()


def read_pointer(folder: Path, pointer: str) -> Path | None:
    """The checkpoint that a pointer names, if it exists. microsoft/BST's pointers hold the folder's old path too."""
    missing = ""  # a pointer is dead only if it names the same missing file twice
    while (folder / pointer).is_file():
        with open(folder / pointer, "rb") as file:
            line = as_resaved(file.read(4096)).strip().partition("\n")[0].strip("\"'\r ")
        name = PureWindowsPath(line).name  # it splits at either kind of slash
        if name in ("", "..", missing):
            break
        if os.path.lexists(folder / name):
            return folder / name
        missing = name
    return None


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest that loads, with a warning for each one passed over. None only if there are none at all."""
    pointed = {name: read_pointer(folder, name) for name in POINTERS if (folder / name).exists()}
    loops = {path: loop_state(path) for path in pointed.values() if path}
    our_runs = {loop["run_id"] for loop in loops.values() if "run_id" in loop}
    candidates = {*loops, *checkpoints_in(folder)}  # a kill can come between a save and its pointer
    if not candidates and not pointed:
        return None

    def recency(path: Path) -> tuple[int, bool, Path]:
        step = loops.get(path, {}).get("step", step_in_name(path))
        return step, not path.name.startswith("recovery"), path  # a step's validation comes last

    passed_over = []
    dead = [f"{folder / name} names a checkpoint that is gone" for name, path in pointed.items() if not path]
    for path in sorted(candidates, key=recency, reverse=True):
        try:
            checkpoint = read_checkpoint(path)
        except NewerFormat:
            raise
        except UserError as error:
            if not os.path.lexists(path):  # a live run has just deleted it
                return newest_checkpoint(folder)
            passed_over.append(str(error).removesuffix("; use another copy"))
            continue
        if our_runs and checkpoint.loop.get("run_id") not in our_runs:
            passed_over.append(f"{path} belongs to another run")
            continue
        for reason in passed_over + dead:
            warn(f"{reason}; using {path.name}")
        return checkpoint
    raise UserError(
        f"no checkpoint in {folder} loads: {(passed_over + dead)[0]}; restore one, or use another --out_dir"
    )


def best_checkpoint(folder: Path) -> Checkpoint | None:
    """The one that best_ckpt names or, in a run that has no best, the newest."""
    while True:
        before = set(checkpoints_in(folder))
        try:
            best = read_pointer(folder, BEST)
            checkpoint = read_checkpoint(best) if best else newest_checkpoint(folder)
            if checkpoint is not None and not dist.is_initialized():  # ranks each read their own shards
                checkpoint.hold_weights()
            return checkpoint
        except (UserError, OSError):
            if set(checkpoints_in(folder)) == before:  # else a live run has rotated meanwhile
                raise


def newest_run(folder: Path) -> Path | None:
    """The most recently written run in `folder`, or up to two levels below it."""
    written = {}
    for depth in "", "*/", "*/*/":
        for path in folder.glob(f"{depth}*ckpt_iter_*.pt"):
            with suppress(FileNotFoundError):  # a live run has just deleted it
                if step_in_name(path) >= 0:
                    written[path] = path.stat().st_mtime
    return max(written, key=written.__getitem__).parent if written else None


def loop_state(path: Path) -> dict[str, Any]:
    with suppress(UserError, OSError):
        return read_header(path, verify=False).get("loop", {})
    return {}


# ---- run_info.json


def read_info(folder: Path) -> dict[str, Any]:
    """The model, its size and whether the run has finished. Empty if the run has no such file."""
    return read_json(folder / INFO)


def write_info(folder: Path, info: dict[str, Any]) -> None:
    write_text(folder / INFO, json.dumps(info, indent=2) + "\n")


def mark_finished(folder: Path) -> None:
    if (info := read_info(folder)) and not info.get("finished"):
        write_info(folder, info | {"finished": True})


def is_finished_run(folder: Path) -> bool:
    """Whether the latest launch trained to its end, and scored its test split if it had one."""
    return bool(read_info(folder).get("finished"))


# ---- Taking a folder, and deleting from it only what is ours


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder against other processes. The system drops the lock however we die."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, not a folder; choose another --out_dir")
    # A soft lock is a file that outlives a kill, and would bar the run from resuming on another node.
    is_new, lock = not folder.exists(), FileLock(folder / ".lock", fallback_to_soft=False)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(f"another process is training in {folder}; stop it, or change --out_dir") from None
    except (OSError, NotImplementedError):  # some clusters' file systems have no locks
        warn(f"{folder} cannot be locked, so a second run in it would not be noticed")
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):  # which would hide why the run ended
            if is_new and set(os.listdir(folder)) <= {".lock"}:  # refused before it began: leave no trace
                remove(folder / ".lock")
                folder.rmdir()


def foreign_file(folder: Path) -> Path | None:
    """A file of someone else's under a name that a run writes, such as a Hugging Face model's config.json."""
    config, info, metrics = folder / "config.json", folder / INFO, folder / "metrics.csv"
    is_ours = {
        config: {"out_dir", "init_from", "use_bst"} <= read_json(config).keys(),
        info: {"model", "parameters", "finished"} <= read_json(info).keys(),
    }
    is_ours[metrics] = (is_ours[config] and holds_a_run(folder)) or is_our_metrics_file(metrics)
    return next((x for x, ours in is_ours.items() if not ours and x.exists() and x.stat().st_size), None)


def is_disposable(path: Path, run_id: str) -> bool:
    """Whether this run wrote the file, under this name, and not as one to keep. Each checkpoint says so itself."""
    loop = loop_state(path)
    return loop.get("run_id") == run_id and loop.get("file_name") == path.name and not loop.get("keep")


def remove_unless_open(path: Path) -> None:
    """Windows deletes no file that another program has open, such as a checkpoint that is being sampled."""
    with suppress(PermissionError):  # the next save tries again
        remove(path)


def clear(folder: Path, checkpoints: bool = True) -> None:
    """Make way for a fresh run. Files that are not a run's stay."""
    metrics, events = folder / "metrics.csv", folder.glob(f"{TENSORBOARD}/events.out.tfevents.*")
    for path in [*folder.glob(f".*ckpt*{PARTIAL}"), metrics, stand_in(metrics), folder / INFO, *events]:
        remove(path)
    if recorded := [path for path in launch_folders(folder).values() if (path / LAUNCH).exists()]:
        for path in [folder / FOLDER / "repeat.sh", *recorded]:
            remove(path)
    if checkpoints:
        remove_checkpoints(folder)


def remove_checkpoints(folder: Path, but: str = "") -> None:
    """All pointers and checkpoints, or all but one pointer and the checkpoint that it names."""
    spared = [folder / but, read_pointer(folder, but)] if but else []
    for path in [*(folder / name for name in POINTERS), *checkpoints_in(folder)]:
        if path not in spared:
            remove(path)


def tidy_after_kill(folder: Path, resumed: Checkpoint | None) -> dict[str, str]:
    """Remove half-written files and dead pointers. Returns the pointer moves that the last save still owes."""
    for path in list(folder.glob(f".*ckpt*{PARTIAL}")):
        remove(path)
    loop, moves = resumed.loop if resumed else {}, {}
    for pointer in POINTERS:
        now = read_pointer(folder, pointer)
        if now is None:
            remove(folder / pointer)
        # A checkpoint lists where the pointers should be once it is saved. One that is dead is restored, and
        # a live one moves only to that checkpoint itself, since a later save may have set it.
        name = loop.get("pointers", {}).get(pointer)
        is_owed = name and (folder / name).exists() and now != folder / name
        if is_owed and (now is None or name == loop["file_name"]):
            moves[pointer] = name
    return moves
