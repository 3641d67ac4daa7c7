"""Read the files that come with other projects' models, as data and never as code."""

import io
import json
import pickle
from pathlib import Path
from typing import Any, NoReturn

from nanobst.errors import UserError, first_line

MAX_BYTES = 256 << 20


def refuse_stand_in(path: Path) -> None:
    """Name what a clone or a download left in the place of a file."""
    with open(path, "rb") as file:
        head = file.read(1024)
    text = head.decode(json.detect_encoding(head), errors="replace").strip().lower()
    if text.startswith("version https://git-lfs"):
        raise UserError(f"{path} is a Git-LFS pointer, not the file itself; run `git lfs pull` in its clone")
    pages = ("<!doctype html", "<html", "<head", "<?xml", "<error", '{"error"', "404", "403 ", "401 ")
    answers = ("not found", "entry not found", "repository not found", "invalid username", "access to model")
    if text.startswith(pages + answers):
        raise UserError(
            f"{path} is a web or error page, not the file itself; download it again from its raw link, "
            "logged in if the model is gated"
        )


def _read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over 256 MiB, too large for a tokenizer or for settings; check the path")
    refuse_stand_in(path)
    return path.read_bytes()


def read_text(path: Path) -> str:
    """In any UTF encoding."""
    data = _read_bytes(path)
    return data.decode(json.detect_encoding(data), errors="replace")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(read_text(path))) if path.is_file() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is not a JSON object ({first_line(error)}); get it again") from None


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def read_meta_pkl(path: str | Path) -> dict[str, Any]:
    """nanoGPT's table of characters. A pickle that names any class or function is refused."""
    data = io.BytesIO(_read_bytes(Path(path)))
    try:
        return {**_PlainUnpickler(data).load()}
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(
            f"{path} is not a plain meta.pkl ({first_line(error)}); save only numbers, text and dicts in it"
        ) from None
