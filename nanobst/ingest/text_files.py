"""Bytes to text, in blocks: compression, byte-order marks and line ends are undone here and nowhere else."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from nanobst.errors import UserError, require

BLOCK_BYTES = 1 << 18
MAX_LINE_MIB = 256

_MARKS = {  # UTF-32's starts with UTF-16's, so it goes first
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_PAGE = re.compile(rb"<!doctype html|<html[\s>]|<\?xml[^>]*>\s*<(error|html|!doctype html)")
_ERROR_TITLE = re.compile(
    rb"<title>[^<]*(\b[45]\d\d\b|not found|forbidden|denied|unauthorized|error|sign.?in|log.?in|virus scan)|<error>"
)
_ERROR_LINE = re.compile(
    rb"(\d{3}:? )?(\w+ )?not found\.?|invalid username or password\.|access to .* is restricted.*"
    rb'|\{\s*"error"\s*:\s*"[^"]*"\s*\}'
)


def suffix(path: Path) -> str:
    """The extension in lower case, under that of any compression."""
    return Path(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", path.name.lower())).suffix


def _unpacked(file: io.BufferedReader) -> io.BufferedIOBase:
    """By its first bytes, whatever its name."""
    start = file.peek(16)
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if re.match(rb"BZh\d1AY&SY", start):
        return bz2.open(file)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.open(file)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", start):
        return require("pyarrow", "zstd").input_stream(file, "zstd")  # `zstandard` overlooks a cut-off end
    return file


def byte_blocks(path: Path) -> Iterator[bytes]:
    """Unpacked. A file that takes long gets a progress bar."""
    bar = tqdm(None, path.name, path.stat().st_size, False, unit="B", unit_scale=True, delay=1, disable=None)
    with open(path, "rb") as disk, bar:
        file = _unpacked(disk)
        try:
            while block := file.read(BLOCK_BYTES):
                bar.update(disk.tell() - bar.n)
                yield block
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{path} is cut off or damaged ({error}); copy or download it again") from None


def head(path: Path, encoding: str) -> str | None:
    """The start of a file, good enough to tell its format. None if it is binary."""
    data = next(byte_blocks(path), b"")[: 1 << 16]
    is_wide = b"\0" in "a".encode(encoding or "utf-8")
    known = _marked_encoding(data) or (encoding if is_wide else "")
    text = data.decode(known or "utf-8", errors="replace")
    has_junk = not known and "\ufffd" in text[:-1] and re.search("[\1-\6\x10-\x19]", text)
    return None if has_junk or "\0" in text or text.startswith("%PDF-") else text.replace("\r", "\n")


def text_blocks(path: Path, encoding: str) -> Iterator[str]:
    """The text with \\n for every line end. `encoding` is for files that are neither UTF-8 nor marked."""
    blocks = byte_blocks(path)
    block, offset = next(blocks, b""), 0
    name = _marked_encoding(block) or (encoding if encoding and not _is_plainly_utf8(path) else "UTF-8")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(name)(), translate=True)
    try:
        while block:
            offset += len(block)
            yield decoder.decode(block)
            block = next(blocks, b"")
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        at = offset - len(getattr(error, "object", block)) + getattr(error, "start", 0)
        raise UserError(
            f"{path}, byte {at}: this is not {name}; name the file's encoding with --encoding, as in --encoding=cp1252"
        ) from None


def all_lines(path: Path, encoding: str, most_mib: int = 0) -> Iterator[str]:
    """Each with a line end. Joined files leave a BOM at the start of a line, which is dropped."""
    unfinished: list[str] = []  # the blocks of a line that goes on
    number, most_mib = 1, most_mib or MAX_LINE_MIB
    for block in text_blocks(path, encoding):
        *lines, rest = block.split("\n")
        if lines:
            lines[0], unfinished, number = "".join([*unfinished, lines[0]]), [], number + len(lines)
        yield from (line.lstrip("\ufeff") + "\n" for line in lines)
        unfinished.append(rest)
        if (len(unfinished) - 2) * BLOCK_BYTES > most_mib << 20:
            raise UserError(f"{path}, line {number}: a row is over {most_mib} MiB; save it as a .txt file")
    if any(unfinished):
        yield "".join(unfinished).lstrip("\ufeff") + "\n"


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, UnicodeError):
        raise UserError(f"encoding={encoding} is unknown; name a Python codec, such as cp1252") from None


def _marked_encoding(data: bytes) -> str:
    return next((name for name, marks in _MARKS.items() if data.startswith(marks)), "")


def _is_plainly_utf8(path: Path) -> bool:
    """Valid and not just ASCII, which other encodings almost never are by chance."""
    try:
        return False in {text.isascii() for text in codecs.iterdecode(byte_blocks(path), "utf-8")}
    except UnicodeDecodeError:
        return False


def refuse_failed_download(path: Path, may_be_a_page: bool = False) -> None:
    """Where a web page could be the data, only one whose title names an error counts."""
    with open(path, "rb") as file:
        start = file.read(4096).removeprefix(codecs.BOM_UTF8).strip().lower()
    if start.startswith(b"version https://git-lfs.github.com/spec/"):
        raise UserError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")
    is_page = _PAGE.match(start) and (not may_be_a_page or _ERROR_TITLE.search(start))
    if (is_page or _ERROR_LINE.fullmatch(start)) and suffix(path) not in (".html", ".htm", ".xhtml", ".xml"):
        raise UserError(f"{path} is a web or error page; download it again from a direct link, or remove it")
