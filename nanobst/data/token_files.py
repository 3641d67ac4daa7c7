"""Token files read in place: flat .bin, llm.c shards and .npy. Opening one costs the same at any size."""

import bisect
import hashlib
import itertools
import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nanobst.data.failed_downloads import refuse_failed_download
from nanobst.errors import UserError, first_line

SUFFIXES = (".bin", ".npy")
SHARD_HEADER_BYTES = 1024
GPT2_MAGIC, LLAMA3_MAGIC = 20240520, 20240801
SHARD_FORMATS = {GPT2_MAGIC: (1, "<u2"), LLAMA3_MAGIC: (7, "<u4")}  # llm.c's version and id type
MAX_OPEN_FILES = 64


def id_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype
    offset: int  # bytes before the first id
    count: int
    first: int = 0  # a piece of a file holds `count` ids from this one on

    def read(self, first: int, end: int) -> np.ndarray:
        """For going through a file in order, which its map is too slow for."""
        count, at = max(min(end, self.count) - first, 0), self.offset + first * self.dtype.itemsize
        return np.fromfile(self.path, self.dtype, count, offset=at)


def shard_magic(path: Path) -> int | None:
    with open(path, "rb") as file:
        magic = int.from_bytes(file.read(4), "little")
    return magic if magic in SHARD_FORMATS else None


def open_token_file(path: Path, flat_type: np.dtype) -> TokenFile:
    """`flat_type` is the id type of a file with no header to say so."""
    size = path.stat().st_size
    refuse_failed_download(path)
    if path.suffix.lower() == ".npy":
        return _open_npy(path)
    if magic := shard_magic(path):
        version, dtype = SHARD_FORMATS[magic][0], np.dtype(SHARD_FORMATS[magic][1])
        _, found, count = np.fromfile(path, "<i4", 3).tolist() if size >= 12 else (magic, version, 0)
        if found != version:
            raise UserError(
                f"{path} is an llm.c shard of version {found}; only version {version} can be read"
            )
        check_size(path, SHARD_HEADER_BYTES + count * dtype.itemsize)
        return TokenFile(path, dtype, SHARD_HEADER_BYTES, count)
    if size % flat_type.itemsize:
        raise UserError(
            f"{path} is cut off: {size:,} bytes are not whole {flat_type.name} ids; copy it again"
        )
    start = np.fromfile(path, flat_type, 4096)
    if flat_type.itemsize == 2 and len(start) >= 64 and start[::2].max() > 1 >= start[1::2].max():
        raise UserError(f"{path} seems to hold ids wider than uint16; save them as a .npy file instead")
    return TokenFile(path, flat_type, 0, size // flat_type.itemsize)


def check_size(path: Path, expected: int) -> None:
    size = path.stat().st_size if path.exists() else 0
    if size != expected:
        if size:
            refuse_failed_download(path)
        fault = "cut off" if size < expected else "too long"
        raise UserError(f"{path} is {fault}: it has {size:,} of {expected:,} bytes; copy or prepare it again")


def _open_npy(path: Path) -> TokenFile:
    try:
        array = np.lib.format.open_memmap(path, mode="r")  # never unpickles
    except Exception as error:  # a damaged header can raise nearly anything
        raise UserError(
            f"{path} is cut off or is not an array of ids ({first_line(error)}); use numpy.save"
        ) from None
    if array.dtype.kind not in "iu" or array.squeeze().ndim > 1:
        raise UserError(
            f"{path} holds {array.dtype} {array.shape}, and a token file is one flat array of integers; save "
            "prompts and answers as JSON Lines, or running text with numpy.ravel"
        )
    return TokenFile(path, array.dtype, array.offset, array.size)


class TokenStream:
    """Files end to end, or a span of that. Every id that leaves it is below `vocab_size`."""

    def __init__(self, files: Sequence[TokenFile], vocab_size: int, span: range | None = None) -> None:
        self.files, self.vocab_size = [file for file in files if file.count], vocab_size
        self.starts = [0, *itertools.accumulate(file.count for file in self.files)]
        self.span = range(self.starts[-1]) if span is None else span
        self._maps: dict[Path, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, part: slice) -> "TokenStream":
        return TokenStream(self.files, self.vocab_size, self.span[part])

    def pieces(self, spans: list[tuple[int, int]]) -> "TokenStream":
        """These spans of it, end to end."""
        files = []
        for first, end in spans:
            first, end = self.span.start + first, self.span.start + end
            while first < end:
                n = bisect.bisect_right(self.starts, first) - 1
                count = min(end, self.starts[n + 1]) - first
                files.append(
                    replace(self.files[n], first=self.files[n].first + first - self.starts[n], count=count)
                )
                first += count
        return TokenStream(files, self.vocab_size)

    def gather(self, starts: Sequence[int], counts: Sequence[int], out: np.ndarray) -> np.ndarray:
        """Fill the front of each row of the int64 array `out`."""
        for row, start, count in zip(out, starts, counts, strict=True):
            at, filled = self.span.start + start, 0
            while filled < count:
                n = bisect.bisect_right(self.starts, at + filled) - 1
                first = at + filled - self.starts[n]
                ids = self._map(n)[first : first + count - filled]
                row[filled : filled + len(ids)] = ids
                filled += len(ids)
        if (bad := out.view(np.uint64) >= self.vocab_size).any():  # as uint64, a negative id is huge
            index, column = np.argwhere(bad)[0]
            at = self.span.start + starts[index] + column
            n = bisect.bisect_right(self.starts, at) - 1
            raise UserError(
                f"{self.files[n].path}, token {self.files[n].first + at - self.starts[n]:,}: id "
                f"{out[index, column]} is outside the vocabulary of {self.vocab_size}; pass the --tokenizer "
                "or --vocab_size that made it"
            )
        return out

    def sample(self) -> np.ndarray:
        """Up to 64 evenly spread runs of ids, first and last included: all of a small file."""
        count = min(len(self), 1024)
        starts = np.linspace(0, len(self) - count, 64).astype(np.int64).tolist()
        return self.gather(starts, [count] * 64, np.empty((64, count), np.int64))

    def fingerprint(self) -> str:
        return f"{len(self)}-{hashlib.sha256(self.sample().astype('<u4').tobytes()).hexdigest()}"

    def _map(self, n: int) -> np.ndarray:
        file = self.files[n]
        if file.path not in self._maps:
            if len(self._maps) == MAX_OPEN_FILES:  # each map holds a file descriptor
                del self._maps[next(iter(self._maps))]
            with open(file.path, "rb") as handle:
                memory = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
            if hasattr(mmap, "MADV_RANDOM"):  # or each window would pull in the megabytes around it
                memory.madvise(mmap.MADV_RANDOM)
            count = (len(memory) - file.offset) // file.dtype.itemsize
            self._maps[file.path] = np.frombuffer(memory, file.dtype, count, file.offset)
        return self._maps[file.path][file.first : file.first + file.count]
