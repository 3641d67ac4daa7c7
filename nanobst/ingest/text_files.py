"""Bytes to text, in blocks: compression, byte-order marks and line ends are undone here and nowhere else."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

from nanobst.errors import UserError, require

BLOCK_BYTES = 1 << 18
MAX_LINE_CHARS = 1 << 28
OnRead = Callable[[int], object]  # told how many more bytes of the file on disk have been read

_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip, rb"BZh\d1AY&SY": bz2, b"\xfd7zXZ\0": lzma}
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or one to skip
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # starts with UTF-16's mark, so it goes first
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def byte_blocks(path: Path, progress: OnRead = int, size: int = 0) -> Iterator[bytes]:
    with open(path, "rb") as disk:
        start = disk.peek(16)
        codec = next((codec for magic, codec in _COMPRESSIONS.items() if re.match(magic, start)), None)
        file = (
            io.BufferedReader(_ZstdFile(disk)) if _ZSTD.match(start) else codec.open(disk) if codec else disk
        )
        told = 0
        try:
            while block := file.read(size or BLOCK_BYTES):
                progress(disk.tell() - told)
                told = disk.tell()
                yield block
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{path} is cut off or damaged ({error}); copy or download it again") from None


class _ZstdFile(io.RawIOBase):
    """The library's own reader takes a file that is cut off for a shorter one."""

    def __init__(self, disk: BinaryIO) -> None:
        self.disk, self.library = disk, require("zstandard", "zstd")
        self.codec = self.library.ZstdDecompressor(max_window_size=1 << 31)  # as `zstd --long=31` needs
        self.frame: Any = None
        self.ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self.ready:
            ended = self.frame is None or self.frame.eof
            # This may grow 30,000-fold.
            data = (self.frame and self.frame.unused_data) or self.disk.read(4096)
            if not data and ended:
                return 0
            if not data:
                raise EOFError("it ends inside a frame")
            self.frame = self.codec.decompressobj() if ended else self.frame
            try:
                self.ready = memoryview(self.frame.decompress(data))
            except self.library.ZstdError as error:
                raise OSError(error) from None
        size = min(len(buffer), len(self.ready))
        buffer[:size], self.ready = self.ready[:size], self.ready[size:]
        return size


def head(path: Path, encoding: str) -> str | None:
    """The start of a file, good enough to tell its format. None if it is binary."""
    blocks: Any = byte_blocks(path, size=1 << 16)
    with closing(blocks):
        data = next(blocks, b"")
    if known := _marked_encoding(data) or _bare_utf16(data) or (encoding if _is_wide(encoding) else ""):
        text = data.decode(known, errors="replace")
    else:
        text = data.decode(errors="replace")
        if data.startswith(b"%PDF-") or ("\ufffd" in text[:-1] and re.search("[\1-\6\x10-\x19]", text)):
            return None
    return None if "\0" in text else text.removeprefix("\ufeff").replace("\r", "\n")


def text_blocks(path: Path, encoding: str, progress: OnRead = int) -> Iterator[str]:
    """The text with \\n for every line end. `encoding` is for files that are neither UTF-8 nor marked."""
    blocks = byte_blocks(path, progress)
    block, offset = next(blocks, b""), 0
    name = _marked_encoding(block) or (encoding if encoding and not _is_plainly_utf8(path) else "")
    if not name and (guess := _bare_utf16(block)):
        raise UserError(f"{path}, byte 0: this looks like UTF-16 with no BOM; pass --encoding={guess}")
    decoder = codecs.getincrementaldecoder(name or "utf-8")()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    while True:
        try:
            text = line_ends.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeError as error:
            at = offset + len(block) - len(getattr(error, "object", block)) + getattr(error, "start", 0)
            raise UserError(
                f"{path}, byte {at}: this is not {name or 'UTF-8'}; name the file's encoding with "
                "--encoding, as in --encoding=cp1252"
            ) from None
        yield text if offset else text.removeprefix("\ufeff")
        if not block:
            return
        offset, block = offset + len(block), next(blocks, b"")


def all_lines(path: Path, encoding: str, progress: OnRead = int) -> Iterator[str]:
    """Each with a line end. Joined files leave a BOM at the start of a line, which is dropped."""
    unfinished: list[str] = []  # the blocks of a line that goes on
    number = length = 0
    for block in text_blocks(path, encoding, progress):
        *lines, rest = block.split("\n")
        if lines:
            lines[0], unfinished, length = "".join([*unfinished, lines[0]]), [], 0
        unfinished.append(rest)
        number, length = number + len(lines), length + len(rest.encode(errors="replace"))
        for line in lines:
            yield line.lstrip("\ufeff") + "\n"
        if length > MAX_LINE_CHARS:
            raise UserError(
                f"{path}, line {number + 1}: a row is over 256 MiB; save that text as a .txt file"
            )
    if length:
        yield "".join(unfinished).lstrip("\ufeff") + "\n"


def numbered_lines(path: Path, encoding: str, progress: OnRead = int) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped."""
    for number, line in enumerate(all_lines(path, encoding, progress), 1):
        if line := line.strip():
            yield number, line


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, UnicodeError):
        raise UserError(
            f"encoding={encoding} is unknown; use a Python codec's name, such as cp1252"
        ) from None


def _marked_encoding(data: bytes) -> str:
    return next((name for mark, name in _MARKS.items() if data.startswith(mark)), "")


def _is_wide(encoding: str) -> bool:
    return bool(encoding) and b"\0" in "a".encode(encoding)


def _bare_utf16(data: bytes) -> str:
    """Western text in UTF-16 has a zero in nearly every other byte, and few control codes between."""
    for name, zeros, letters in (
        ("utf-16-le", data[1:512:2], data[:512:2]),
        ("utf-16-be", data[:512:2], data[1:512:2]),
    ):
        if zeros.count(0) > 0.7 * len(zeros) and len(re.findall(b"[\0-\x08]", letters)) <= len(letters) // 50:
            return name
    return ""


def _is_plainly_utf8(path: Path) -> bool:
    """Valid and not just ASCII, which other encodings almost never are by chance."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        ascii_only = [decoder.decode(block).isascii() for block in byte_blocks(path)]
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return not all(ascii_only)
