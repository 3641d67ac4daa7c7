"""Text on its way to a terminal or a picture, and back from an editor."""

import codecs
import sys


def escaped(text: str) -> str:
    """On one line, with control characters spelt out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def encodable(text: str, encoding: str = "") -> str:
    """With ? for what the encoding, by default stdout's, cannot hold. A folder's name need not be valid text."""
    encoding = encoding or sys.stdout.encoding or "utf-8"
    return text.encode(encoding, errors="replace").decode(encoding)


def is_utf16(raw: bytes) -> bool:
    return raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def as_resaved(raw: bytes) -> str:
    """The text of a file that we wrote, and that an editor or a spreadsheet may have saved again."""
    return raw.decode("utf-16" if is_utf16(raw) else "utf-8-sig", errors="replace")
