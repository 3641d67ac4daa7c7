"""How the scripts talk on stderr, and how they fail: one line that names the cause and the fix."""

import contextlib
import gc
import hashlib
import importlib
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from tqdm import tqdm

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "std::bad_alloc")
_PEER_IS_GONE = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")
_PEER_IS_SILENT = ("Timed out waiting", "collective operation timeout")
USER_FILES: set[str] = set()  # the configs, models and tasks that have been run


class UserError(Exception):
    """Bad input or a bad environment, not a bug. The message names the cause and the fix."""


def say(message: str) -> None:
    """Print a line on stderr, from rank 0 only, without tearing a progress bar."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, to quote inside one of our lines."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(
            f'this needs {module}: run pip install ".[{extra}]" in the nanoBST checkout'
        ) from None


def run_script(main: Callable[[], object], memory_keys: str = "") -> None:
    """Run a script's `main`. Failures that are not our bugs end in one line, after any frames of the user's."""
    gc.freeze()  # what has been imported stays, so no collection need look at it
    gc.set_threshold(2000)
    try:
        main()
    except KeyboardInterrupt:
        _leave("interrupted", 130)
    except BrokenPipeError:  # our reader left, as in `sample.py | head`
        os._exit(141)
    except Exception as error:
        cause, frames = _explain(error, memory_keys), _users_frames(error)
        if os.environ.get("NANOBST_DEBUG", "0") != "0" or not (cause or frames):
            frames = traceback.format_exc()
        elif not cause:
            cause = f"{type(error).__name__}: {error} (NANOBST_DEBUG=1 shows every frame)"
        _leave(frames + (cause and f"error: {' '.join(cause.splitlines())}"), 1)


def _users_frames(error: BaseException) -> str:
    """The frames in the files that the user named, and in whatever else of theirs those called."""
    if isinstance(error, UserError):  # it speaks for itself, unless it wraps a failure in such a file
        return _users_frames(error.__cause__) if error.__cause__ else ""
    frames = traceback.extract_tb(error.__traceback__)
    first = next((n for n, frame in enumerate(frames) if frame.filename in USER_FILES), len(frames))
    libraries = [os.path.dirname(__file__), *(sysconfig.get_path(name) for name in ("stdlib", "purelib"))]
    theirs = [
        frame
        for frame in frames[first:]
        if frame.filename in USER_FILES
        or not (frame.filename.startswith((*libraries, "<")) or "site-packages" in frame.filename)
    ]
    return "".join(["Traceback (most recent call last):\n", *traceback.format_list(theirs)]) if theirs else ""


def _explain(error: Exception, memory_keys: str) -> str:
    text = str(error)
    if isinstance(error, UserError):
        return text
    if isinstance(error, MemoryError) or any(sign in text for sign in _OUT_OF_MEMORY):
        return f"out of memory: {memory_keys or 'use a smaller model or input'}"
    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror}; check the path, its permissions and the free space"
    if "RANK" in os.environ and any(sign in text for sign in _PEER_IS_SILENT):
        return "another rank stopped answering; check its machine, or raise rank_timeout if it was only slow"
    if "RANK" in os.environ and any(sign in text for sign in _PEER_IS_GONE):
        return "another rank stopped; its own message has the cause"
    return ""


def _leave(message: str, status: int) -> NoReturn:
    if _first_rank_to_say(message):
        print(message, file=sys.stderr)
    if "RANK" not in os.environ:
        sys.exit(status)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # a normal exit would wait for collectives that the other ranks will never join


def _first_rank_to_say(message: str) -> bool:
    """Ranks often fail alike. They race for a marker in torchrun's log folder, and the winner speaks."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # LOGS/attempt_N/LOCAL_RANK/error.json
    if not error_file:
        return True
    digest = hashlib.sha256(message.encode(errors="replace")).hexdigest()[:16]
    with contextlib.suppress(OSError, IndexError):
        try:
            (Path(error_file).parents[1] / f"said-{digest}").touch(exist_ok=False)
        except FileExistsError:
            return False
    return True
