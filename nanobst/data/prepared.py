"""Tokens on disk, read in place, and the prepared folder that holds them. docs/data.md has its format."""

import bisect
import hashlib
import itertools
import json
import mmap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from nanobst import upgrade
from nanobst.errors import UserError

FORMAT, FORMAT_VERSION = "nanobst-data", 1
CHATS_FORMAT_VERSION = 2  # of rows with a SPLIT.scored, which a reader of version 1 would misread
SPLITS = ("train", "val", "test")
ROW = np.dtype([("start", "<i8"), ("answer", "<i4"), ("length", "<i4")])  # `answer` counts from `start`
# An item is a row or a document. A document that began in the split before has a negative start.
ITEM = np.dtype([("start", "<i8"), ("hash", "<u8")])
MAX_OPEN_FILES = 64


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype
    count: int
    offset: int = 0  # bytes before the file's first id
    first: int = 0  # a piece of a file holds `count` ids from this one on


class TokenStream:
    """Files, or pieces of them, end to end. Every id that leaves it is below `vocab_size`."""

    def __init__(self, files: Iterable[TokenFile], vocab_size: int) -> None:
        self.files, self.vocab_size = [file for file in files if file.count], vocab_size
        self.starts = [0, *itertools.accumulate(file.count for file in self.files)]
        self._mapped = lru_cache(MAX_OPEN_FILES)(_mapped)  # each map holds a file descriptor

    def __len__(self) -> int:
        return self.starts[-1]

    def pieces(self, spans: Iterable[Sequence[int]]) -> "TokenStream":
        """These (first, end) spans of it, end to end."""
        files = []
        for at, end in spans:
            while at < end:
                file, first = self._locate(at)
                files.append(replace(file, first=first, count=min(end - at, file.first + file.count - first)))
                at += files[-1].count
        return TokenStream(files, self.vocab_size)

    def gather(self, starts: Sequence[int], counts: Sequence[int], out: np.ndarray) -> np.ndarray:
        """Fill the front of each row of the int64 array `out`."""
        for row, start, count in zip(out, starts, counts, strict=True):
            filled = 0
            while filled < count:
                file, first = self._locate(start + filled)
                end = min(first + count - filled, file.first + file.count)
                ids = self._mapped(file.path, file.dtype, file.offset)[first:end]
                row[filled : filled + len(ids)] = ids
                filled += len(ids)
        if (bad := out.view(np.uint64) >= self.vocab_size).any():  # as uint64, a negative id is huge
            index, column = np.argwhere(bad)[0]
            file, place = self._locate(starts[index] + column)
            raise UserError(
                f"{file.path}, token {place:,}: id {out[index, column]} is outside the vocabulary of "
                f"{self.vocab_size}; pass the --tokenizer or --vocab_size that made it"
            )
        return out

    def sample(self) -> np.ndarray:
        """Up to 64 evenly spread runs of ids, first and last included: all of a small file."""
        count = min(len(self), 1024)
        starts = np.linspace(0, len(self) - count, 64).astype(np.int64).tolist()
        return self.gather(starts, [count] * 64, np.empty((64, count), np.int64))

    def fingerprint(self) -> str:
        return f"{len(self)}-{hashlib.sha256(self.sample().astype('<u4').tobytes()).hexdigest()}"

    def _locate(self, at: int) -> tuple[TokenFile, int]:
        """The piece that holds this token, and the token's place in the whole file."""
        n = bisect.bisect_right(self.starts, at) - 1
        return self.files[n], self.files[n].first + at - self.starts[n]


def _mapped(path: Path, dtype: np.dtype, offset: int) -> np.ndarray:
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_RANDOM"):  # or each window would pull in the megabytes around it
        memory.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(memory, dtype, (len(memory) - offset) // dtype.itemsize, offset)


class RowTexts:
    """SPLIT.texts: a JSON line for each row, with its prompt and all its right answers as they were written."""

    def __init__(self, data: np.ndarray, rows: np.ndarray) -> None:
        self.data, self.rows = data, rows

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.rows["start"]), np.append(0, np.flatnonzero(self.data == ord("\n")) + 1)

    def of(self, start: int) -> list[str]:
        """For the row that holds this token."""
        starts, edges = self._index
        line = np.searchsorted(starts, start, "right") - 1
        try:
            return json.loads(self.data[edges[line] : edges[line + 1]].tobytes())
        except (ValueError, IndexError):
            raise UserError("a .texts file of this data is damaged; prepare the data again") from None


@dataclass
class Part:
    """One split of one source of data: running text, or rows."""

    tokens: TokenStream
    items: np.ndarray  # of ITEM
    meta: dict[str, Any] = field(default_factory=dict)  # of its prepared folder
    checksum: str = ""  # of all its tokens, where preparing recorded one
    rows: np.ndarray | None = None  # of ROW
    scored: np.ndarray | None = None  # of chats: a flag for each token
    texts: RowTexts | None = None
    # These are set as a run opens it.
    name: str = ""
    weight: float = 1
    fingerprint: str = ""
    asks: np.ndarray | None = None  # once long rows are cut into windows: which of them ask for an answer

    @property
    def has_graphs(self) -> bool:
        """Star graphs: their rows start with no EOS, and their task fits block_size to them."""
        return self.meta.get("layout") == "graphs"

    def __len__(self) -> int:
        return len(self.tokens if self.rows is None else self.rows)

    def __getitem__(self, index: slice | np.ndarray) -> "Part":
        """Some of its rows, or a span of its text."""
        if self.rows is not None:
            return replace(self, rows=self.rows[index], items=self.items[index])
        assert isinstance(index, slice)
        span = index.indices(len(self))[:2]
        return replace(self, tokens=self.tokens.pieces([span]), items=items_between(self.items, *span))


def as_items(starts: np.ndarray | Sequence[int], hashes: np.ndarray | Sequence[int]) -> np.ndarray:
    items = np.empty(len(starts), ITEM)
    items["start"], items["hash"] = starts, hashes
    return items


def items_between(documents: np.ndarray, first: int, end: int) -> np.ndarray:
    """The documents that reach into a span of tokens, with their starts counted from it."""
    starts = documents["start"]
    own = documents[max(int(np.searchsorted(starts, first, "right")) - 1, 0) : np.searchsorted(starts, end)]
    return as_items(own["start"] - first, own["hash"])


def is_prepared(folder: Path) -> bool:
    """Whether the folder has our meta.json, whole or not. Other tools use that name too."""
    if not (folder / "meta.json").is_file():
        return False
    with open(folder / "meta.json", "rb") as file:
        return FORMAT.encode() in file.read(256)


def read_meta(folder: Path) -> dict[str, Any]:
    try:
        meta = json.loads((folder / "meta.json").read_bytes())
        if meta["format_version"] > (CHATS_FORMAT_VERSION if meta.get("has_chats") else FORMAT_VERSION):
            raise UserError(f"{folder} was prepared by a newer nanoBST; upgrade, or prepare it again")
        if {"layout", "dtype", "splits", "tokenizer"} <= meta.keys():
            return upgrade.prepared_folder(meta)
    except (ValueError, KeyError, TypeError):
        pass
    raise UserError(f"{folder / 'meta.json'} is damaged; prepare the data again")


def omissions(meta: dict[str, Any]) -> list[str]:
    """For the user: what of a folder's raw files is not trained on."""
    lines = [f"warning: {line}" for line in meta.get("omitted", [])]
    if count := meta.get("several_answers"):
        lines.append(f"{count:,} rows list several answers: the first is trained on, and any counts as right")
    return lines


def open_parts(folder: Path, meta: dict[str, Any], vocab_size: int) -> dict[str, Part]:
    def array(name: str, dtype: np.dtype | type, size: int) -> np.ndarray:
        check_size(folder / name, size)
        return np.asarray(np.memmap(folder / name, dtype, "r")) if size else np.empty(0, dtype)

    dtype, parts = np.dtype(meta["dtype"]).newbyteorder("<"), {}
    for split, facts in meta["splits"].items():
        file = TokenFile(folder / f"{split}.bin", dtype, facts["tokens"])
        check_size(file.path, file.count * dtype.itemsize)
        items = array(f"{split}.keys", ITEM, facts.get("keys_bytes", 0))
        parts[split] = part = Part(TokenStream([file], vocab_size), items, meta, facts["sha256"])
        if meta["layout"] != "text":
            part.rows = array(f"{split}.rows", ROW, facts["rows"] * ROW.itemsize)
            if "texts_bytes" in facts:
                part.texts = RowTexts(array(f"{split}.texts", np.uint8, facts["texts_bytes"]), part.rows)
            if "scored_bytes" in facts:
                part.scored = array(f"{split}.scored", bool, facts["scored_bytes"])
    return parts


def check_size(path: Path, expected: int) -> None:
    size = path.stat().st_size if path.exists() else 0
    if size != expected:
        fault = "cut off" if size < expected else "too long"
        raise UserError(f"{path} is {fault}: it has {size:,} of {expected:,} bytes; copy or prepare it again")
