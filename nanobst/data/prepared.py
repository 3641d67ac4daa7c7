"""The prepared folder: SPLIT.bin for each split, more files beside it for rows, and meta.json."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nanobst import upgrade
from nanobst.atomic import publish, write_text
from nanobst.data.contents import ITEM, items_between
from nanobst.data.token_files import TokenFile, TokenStream, check_size
from nanobst.errors import UserError

FORMAT, FORMAT_VERSION = "nanobst-data", 1
CHATS_FORMAT_VERSION = 2  # of rows with a SPLIT.scored, which a reader of version 1 would misread
SPLITS = ("train", "val", "test")
FILE_NAMES = (
    *(f"{split}.{kind}" for split in SPLITS for kind in ("bin", "rows", "scored", "texts", "keys")),
    "meta.json",
)
ROW = np.dtype([("start", "<i8"), ("answer", "<i4"), ("length", "<i4")])  # `answer` counts from `start`


class RowTexts:
    """SPLIT.texts: a JSON line for each row, with its prompt and all its right answers as they were written."""

    def __init__(self, path: Path, rows: np.ndarray) -> None:
        self.path, self.rows, self.data = path, rows, np.memmap(path, np.uint8, "r")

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
            raise UserError(f"{self.path} is damaged; prepare the data again") from None


@dataclass
class Part:
    """One split of one source."""

    tokens: TokenStream
    items: np.ndarray  # of ITEM: its rows or documents
    rows: np.ndarray | None = None  # of ROW
    checksum: str = ""  # of all its tokens, where preparing recorded one
    scored: np.ndarray | None = None  # of chats: a flag for each token
    texts: RowTexts | None = None
    asks: np.ndarray | None = None  # once long rows are cut into windows: which of them ask for an answer
    meta: dict[str, Any] = field(default_factory=dict)  # of its prepared folder

    def __len__(self) -> int:
        return len(self.tokens if self.rows is None else self.rows)

    def __getitem__(self, part: slice | np.ndarray) -> "Part":
        """Some of its rows, or a span of its text."""
        if self.rows is not None:
            return replace(self, rows=self.rows[part], items=self.items[part])
        assert isinstance(part, slice)
        span = range(len(self))[part]
        return replace(self, tokens=self.tokens[part], items=items_between(self.items, span.start, span.stop))


def is_ours(folder: Path) -> bool:
    """Whether the folder has our meta.json, whole or not. Other tools use that name too."""
    path = folder / "meta.json"
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return FORMAT.encode() in file.read(256)


def read_meta(folder: Path) -> dict[str, Any]:
    path = folder / "meta.json"
    try:
        meta = json.loads(path.read_bytes())
        if meta["format_version"] > (CHATS_FORMAT_VERSION if meta.get("has_chats") else FORMAT_VERSION):
            raise UserError(f"{folder} was prepared by a newer nanoBST; upgrade, or prepare it again")
        whole = {"layout", "dtype", "splits", "tokenizer"} <= meta.keys()
    except (ValueError, KeyError, TypeError):
        whole = False
    if not whole:
        raise UserError(f"{path} is damaged; prepare the data again")
    return upgrade.prepared_folder(meta)


def open_parts(folder: Path, meta: dict[str, Any], vocab_size: int) -> dict[str, Part]:
    dtype, parts = np.dtype(meta["dtype"]).newbyteorder("<"), {}
    for split, facts in meta["splits"].items():
        path, index, rows = folder / f"{split}.bin", folder / f"{split}.rows", None
        check_size(path, facts["tokens"] * dtype.itemsize)
        if meta["layout"] != "text":
            check_size(index, facts["rows"] * ROW.itemsize)
            rows = np.asarray(np.memmap(index, ROW, "r"))
        tokens = TokenStream([TokenFile(path, dtype, 0, facts["tokens"])], vocab_size)
        parts[split] = part = Part(tokens, np.empty(0, ITEM), rows, facts["sha256"], meta=meta)
        if "keys_bytes" in facts:
            check_size(path.with_suffix(".keys"), facts["keys_bytes"])
            part.items = np.fromfile(path.with_suffix(".keys"), ITEM)
        if "scored_bytes" in facts:
            check_size(path.with_suffix(".scored"), facts["scored_bytes"])
            part.scored = np.asarray(np.memmap(path.with_suffix(".scored"), bool, "r"))
        if "texts_bytes" in facts and rows is not None:
            check_size(path.with_suffix(".texts"), facts["texts_bytes"])
            part.texts = RowTexts(path.with_suffix(".texts"), rows)
    return parts


def publish_prepared(staging: Path, folder: Path, meta: dict[str, Any]) -> None:
    """Move finished files in. train.bin leaves first and comes last, so no mix of old and new loads."""
    version = CHATS_FORMAT_VERSION if meta.get("has_chats") else FORMAT_VERSION
    meta = {"format": FORMAT, "format_version": version, **meta}
    write_text(staging / "meta.json", json.dumps(meta, indent=1) + "\n")
    for name in FILE_NAMES:
        (folder / name).unlink(missing_ok=True)
    for name in reversed(FILE_NAMES):
        if (staging / name).exists():
            publish(staging / name, folder / name)
