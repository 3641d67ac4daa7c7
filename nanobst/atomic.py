"""Writes that a kill or a power cut leaves either whole or not made at all."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"  # suffix of anything half written or half deleted
PAUSES = (0.01, 0.03, 0.1, 0.3, 1, 2)  # seconds between the tries of a rename


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, fsync, then rename over it."""
    partial = partial_path(path)
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        publish(partial, path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def publish(finished: Path, path: Path) -> None:
    """Give a finished file or folder its real name, durably."""
    if path.exists() and (path.is_dir() or finished.is_dir()):  # a rename only replaces a file with a file
        remove(path)
    _rename(finished, path)
    sync_folder(path.parent)


def _rename(source: Path, target: Path) -> None:
    """Windows refuses while a reader or a virus scanner has either one open, which is mostly for a moment."""
    for pause in PAUSES:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    os.replace(source, target)


def remove(path: Path) -> None:
    """Delete a file or folder, if it is there. A folder loses its name first, so none is left half whole."""
    if path.is_dir() and not path.is_symlink():
        doomed = path.with_name(f".{path.name}.old{PARTIAL}")
        shutil.rmtree(doomed, ignore_errors=True)
        os.replace(path, doomed)
        shutil.rmtree(doomed)
    else:
        path.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
