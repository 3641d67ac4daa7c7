"""Tables and pictures replace only what we wrote ourselves, and only while nobody has edited it."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from nanobst.atomic import atomic_file
from nanobst.errors import UserError, say
from nanobst.upgrade.grids import unlisted_tables

WRITTEN = ".nanobst-written"  # beside them: the digest of each file that we have written there


def claim(paths: Iterable[Path]) -> None:
    """Refuse, before any work is done, what `write` would refuse."""
    for path in paths:
        if not (path.parent / WRITTEN).exists():
            for content in unlisted_tables(path.parent):
                _list(path.parent, content)
        if path.exists() and not (path.is_file() and _is_listed(path.parent, path.read_bytes())):
            raise UserError(
                f"this would replace {path}, which nanoBST did not write or which has been edited since; move it, "
                "or write somewhere else"
            )


def write(files: Mapping[Path, str | bytes | None]) -> None:
    """None deletes an older file, which would not match the others."""
    claim(files)
    for path, content in files.items():
        if content is None:
            path.unlink(missing_ok=True)
            continue
        content = content.encode(errors="surrogateescape") if isinstance(content, str) else content
        path.parent.mkdir(parents=True, exist_ok=True)
        _list(path.parent, content)  # first, so that a kill leaves no file unlisted
        with atomic_file(path) as file:
            file.write(content)
    say(f"wrote {', '.join(str(path) for path, content in files.items() if content is not None)}")


def _list(folder: Path, content: bytes) -> None:
    if not _is_listed(folder, content):
        with open(folder / WRITTEN, "a") as file:
            print(hashlib.sha256(content).hexdigest(), file=file)


def _is_listed(folder: Path, content: bytes) -> bool:
    """An empty file holds nothing to lose."""
    listed = (folder / WRITTEN).read_text(errors="replace") if (folder / WRITTEN).exists() else ""
    return not content or hashlib.sha256(content).hexdigest() in listed
