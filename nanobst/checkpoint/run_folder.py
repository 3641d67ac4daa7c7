"""Look into a run folder: its checkpoints, its pointer files and its lock."""

import functools
import json
import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import torch.distributed as dist

from nanobst._text import as_resaved
from nanobst.atomic import PARTIAL, remove, write_text
from nanobst.checkpoint.format import Checkpoint, NewerFormat, read_checkpoint, read_header
from nanobst.checkpoint.metrics_file import is_our_metrics_file, stand_in
from nanobst.errors import UserError, say, warn
from nanobst.run_record import FOLDER, LAUNCH, launch_folders, read_json

LATEST, BEST, RECOVERY = POINTERS = ("latest_ckpt", "best_ckpt", "recovery_ckpt")
NANOGPT_CHECKPOINT = "ckpt.pt"
INFO, TENSORBOARD = "run_info.json", "tensorboard"
_CHECKPOINT_NAME = re.compile(r"recovery_ckpt_iter_(\d+)\.pt|ckpt_iter_(\d+)_loss_.*\.pt")


def step_in_name(path: Path) -> int:
    match = _CHECKPOINT_NAME.fullmatch(path.name)
    return int(match[1] or match[2]) if match else -1


def checkpoints_in(folder: Path, but: Collection[str] = ()) -> list[Path]:
    names = os.listdir(folder) if folder.is_dir() else []
    return [folder / name for name in names if name not in but and _CHECKPOINT_NAME.fullmatch(name)]


def read_pointer(folder: Path, pointer: str) -> Path | None:
    """The checkpoint that a pointer names, if it exists. Editors' quirks and old folder names are forgiven."""
    name = _pointed_name(folder, pointer)
    if name not in ("", "..") and os.path.lexists(folder / name):
        return folder / name
    has_moved_on = name != _pointed_name(folder, pointer)  # in a live run
    return read_pointer(folder, pointer) if has_moved_on else None


def _pointed_name(folder: Path, pointer: str) -> str:
    if not (folder / pointer).is_file():
        return ""
    with open(folder / pointer, "rb") as file:
        text = as_resaved(file.read(4096))
    line = next(iter(text.strip().splitlines()), "").strip().strip("\"'")
    return PureWindowsPath(line).name  # splits at both kinds of slash


def _loop_state(path: Path) -> dict:
    try:
        return read_header(path, verify=False).get("loop", {})
    except (UserError, OSError):
        return {}


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest that loads, with a warning for each one passed over. None only if there are none at all."""
    pointed = {pointer: read_pointer(folder, pointer) for pointer in POINTERS}
    named = {path for path in pointed.values() if path is not None}
    candidates = named | set(checkpoints_in(folder))  # a kill can come between a save and its pointer
    stale = [
        folder / pointer for pointer, path in pointed.items() if path is None and (folder / pointer).exists()
    ]
    if not candidates:
        if stale:
            raise UserError(
                f"{stale[0]} names a checkpoint that is gone; restore it, or use --overwrite=True"
            )
        return None

    our_runs = {_loop_state(path).get("run_id") for path in named} - {None}
    steps = {
        path: step_in_name(path) if step_in_name(path) >= 0 else _loop_state(path).get("step", -1)
        for path in candidates
    }
    passed_over = [f"{pointer} names no checkpoint in its folder" for pointer in stale]
    # At one step, the checkpoint written after validation is newer than the recovery one.
    for path in sorted(
        candidates, key=lambda p: (steps[p], not p.name.startswith("recovery"), p), reverse=True
    ):
        try:
            checkpoint = read_checkpoint(path)
        except NewerFormat:
            raise
        except UserError as error:
            if not os.path.lexists(path):  # a live run has rotated it away, so there is a newer one
                return newest_checkpoint(folder)
            passed_over.append(str(error).removesuffix("; use another copy"))
            continue
        if our_runs and checkpoint.loop.get("run_id") not in our_runs:
            passed_over.append(f"{path} belongs to another run")
            continue
        for pointer, name in checkpoint.loop.get("pointers", {}).items():
            if name == path.name and not (folder / pointer).exists():
                passed_over.append(f"{folder / pointer} is missing")
        for reason in passed_over:
            warn(f"{reason}; using {path.name}")
        return checkpoint
    raise UserError(
        f"no checkpoint in {folder} loads: {passed_over[len(stale)]}; restore one, or use another --out_dir"
    )


def best_checkpoint(folder: Path) -> Checkpoint | None:
    """The one that best_ckpt names, else the newest that loads. The run may be live, and rotating."""
    while True:
        checkpoint = _best_or_newest(folder)
        if checkpoint is None or dist.is_initialized():  # ranks each read their own part of a sharded one
            return checkpoint
        try:
            checkpoint.hold_weights()
            return checkpoint
        except (UserError, OSError):
            if checkpoint.path is None or checkpoint.path.exists():
                raise


def _best_or_newest(folder: Path) -> Checkpoint | None:
    while best := read_pointer(folder, BEST):
        try:
            return read_checkpoint(best)
        except UserError as error:
            if not os.path.lexists(best):
                continue
            if isinstance(error, NewerFormat) or len(checkpoints_in(folder)) < 2:
                raise
            warn(f"{error}; trying the newest checkpoint instead")
            break
    return newest_checkpoint(folder)


def newest_run(folder: Path) -> Path | None:
    """The most recently written run in `folder`, or up to two levels below it."""
    found = [
        path
        for depth in ("", "*/", "*/*/")
        for path in folder.glob(f"{depth}*ckpt_iter_*.pt")
        if step_in_name(path) >= 0
    ]
    written = {}
    for path in found:
        with suppress(FileNotFoundError):  # a live run has just deleted it
            written[path] = path.stat().st_mtime
    return max(found, key=lambda path: written.get(path, 0)).parent if found else None


def is_disposable(path: Path, run_id: str) -> bool:
    """Whether this run wrote the file, under this name, and not as one to keep. Each checkpoint says so itself."""
    loop = _loop_state(path)
    return loop.get("run_id") == run_id and loop.get("file_name") == path.name and not loop.get("keep")


def remove_unless_open(path: Path) -> None:
    """Windows deletes no file that another program has open, such as a checkpoint that is being sampled."""
    try:
        remove(path)
    except PermissionError:
        _say_that_it_stays(path)


@functools.cache
def _say_that_it_stays(path: Path) -> None:
    say(f"{path} is in use or protected, so it stays until a later save can delete it")


def holds_a_run(folder: Path) -> bool:
    return bool(checkpoints_in(folder)) or (folder / NANOGPT_CHECKPOINT).exists()


def _remove_partial_files(folder: Path) -> None:
    for path in list(folder.glob(f".*ckpt*{PARTIAL}")):
        remove(path)


def clear(folder: Path, checkpoints: bool = True) -> None:
    """Make way for a fresh run. Files that are not a run's stay."""
    _remove_partial_files(folder)
    metrics, events = folder / "metrics.csv", folder.glob(f"{TENSORBOARD}/events.out.tfevents.*")
    for path in [metrics, stand_in(metrics), folder / INFO, *events]:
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


def read_info(folder: Path) -> dict[str, Any]:
    """run_info.json: model, parameters, meaningless_metrics and finished. Empty if the run has none."""
    return read_json(folder / INFO)


def write_info(folder: Path, info: dict[str, Any]) -> None:
    write_text(folder / INFO, json.dumps(info, indent=2) + "\n")


def mark_finished(folder: Path) -> None:
    if (info := read_info(folder)) and not info.get("finished"):
        write_info(folder, info | {"finished": True})


def is_finished_run(folder: Path) -> bool:
    """Whether the latest launch trained to its end, and scored its test split if it had one."""
    return bool(read_info(folder).get("finished"))


def foreign_file(folder: Path) -> Path | None:
    """A file of someone else's under a name that a run writes, such as a Hugging Face model's config.json."""
    has_our_config = {"out_dir", "init_from", "use_bst"} <= read_json(folder / "config.json").keys()
    is_ours = {
        "config.json": lambda: has_our_config,
        INFO: lambda: "meaningless_metrics" in read_info(folder),
        "metrics.csv": lambda: (
            (has_our_config and holds_a_run(folder)) or is_our_metrics_file(folder / "metrics.csv")
        ),
    }
    present = [name for name in is_ours if (folder / name).exists() and (folder / name).stat().st_size]
    return next((folder / name for name in present if not is_ours[name]()), None)


def tidy_after_kill(folder: Path, resumed: Checkpoint | None) -> dict[str, str]:
    """Remove half-written files and dead pointers. Returns the pointer moves that are still owed."""
    _remove_partial_files(folder)
    loop, moves = resumed.loop if resumed else {}, {}
    for pointer in POINTERS:
        name, now = loop.get("pointers", {}).get(pointer), read_pointer(folder, pointer)
        if (
            name
            and (folder / name).exists()
            and now != folder / name
            and (not now or name == loop["file_name"])
        ):
            moves[pointer] = name
        elif now is None:
            remove(folder / pointer)
    return moves


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder against other processes. The system drops the lock however we die."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, not a folder; choose another --out_dir")
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    # NFS can lock only what is open for writing, so the lock is a file and not the folder itself.
    with open(folder / ".lock", "ab") as file:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                # Unlike flock, which filelock uses, it is not inherited by data workers that outlive a kill.
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(
                f"another process is training in {folder}; stop it, or use another --out_dir"
            ) from None
        except OSError:
            warn(f"{folder} cannot be locked, so a second run in it would not be noticed")
        try:
            yield
        finally:
            file.close()  # Windows deletes no open file
            with suppress(OSError):  # which would hide why the run ended
                if created and os.listdir(folder) == [".lock"]:  # refused before it began: leave no trace
                    os.remove(folder / ".lock")
                    folder.rmdir()
