"""The folder for what can be made again: prepared text, tokenizers and downloaded datasets."""

import hashlib
import json
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nanobst.atomic import atomic_file, write_text
from nanobst.errors import UserError

SAME_DATA = "NANOBST_SAME_DATA"  # compare.py sets it to a private folder that lasts as long as its command


def cache_root() -> Path:
    if chosen := os.environ.get("NANOBST_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "nanobst"


def digest(*parts: Any) -> str:
    """A short name for some JSON-able values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait, however long, to be the one process that works on `path`. A killed holder lets go at once."""
    from filelock import FileLock, Timeout  # comes with torch

    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=5)
    except Timeout:
        if os.environ.get("RANK", "0") == "0":
            print(f"waiting for another process to prepare {path}", file=sys.stderr)
        lock.acquire()
    except OSError as error:
        fix = "set NANOBST_CACHE to" if path.is_relative_to(cache_root()) else "choose"
        raise UserError(f"cannot write in {path.parent}: {error.strerror}; {fix} a writable folder") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def sharing(folder: str) -> Iterator[None]:
    """Inside, `drawn_once` keeps its draws there."""
    os.environ[SAME_DATA] = folder
    try:
        yield
    finally:
        del os.environ[SAME_DATA]


def drawn_once(name: str, draw: Callable[[], Any]) -> Any:
    """`draw()`, which under compare.py only the first of the runs on the same data has to call."""
    if not (folder := os.environ.get(SAME_DATA)):
        return draw()
    with locked(path := Path(folder, name)):
        if not path.exists():
            with atomic_file(path) as file:
                pickle.dump(draw(), file)
    return pickle.loads(path.read_bytes())


def remembered(name: str, make: Callable[[], Any], stamp: str = "") -> Any:
    """The JSON value cached as `name`. One process makes it if it is missing or its `stamp` has changed."""
    path = cache_root() / name

    def recall() -> Any:
        try:
            saved = json.loads(path.read_bytes())
            return saved["value"] if saved["stamp"] == stamp else None
        except (OSError, ValueError, KeyError):
            return None

    if (value := recall()) is None:
        with locked(path):
            if (value := recall()) is None:
                value = make()
                write_text(path, json.dumps({"stamp": stamp, "value": value}))
    return value
