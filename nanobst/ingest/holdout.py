"""Share one file of tokens out among train, val and test, and list each one's documents or rows in SPLIT.keys."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from nanobst.data.contents import as_items, documents_at, items_between
from nanobst.data.prepared import ROW, SPLITS
from nanobst.data.sides import Shares
from nanobst.data.token_files import TokenFile
from nanobst.errors import UserError, say
from nanobst.tokenizer.base import Tokenizer

BLOCK_TOKENS = 1 << 18
Labelled = Iterator[tuple[np.ndarray, np.ndarray]]  # blocks of ids, each id with its index in SPLITS
_NOWHERE = len(SPLITS)
_BYTE = np.dtype(np.uint8)


def split_text(
    path: Path,
    dtype: np.dtype,
    tokenizer: Tokenizer,
    shares: Shares,
    starts: np.ndarray | None,
    opens_with_eos: bool,
) -> None:
    """`path` has an EOS at each of its documents' `starts`. With none it is a single text, which loses its EOS."""
    is_single, count = starts is None, path.stat().st_size // dtype.itemsize
    starts = np.ones(1, np.int64) if starts is None else starts
    documents = documents_at(TokenFile(path, dtype, 0, count), starts, count, tokenizer)
    lengths = np.diff(starts, append=count)
    sides = None if is_single else shares.sides(documents["key"], lengths)

    used = [side for side, share in enumerate((1, shares.val, shares.test)) if share]
    if sides is not None:
        spans, ended, sizes = (starts, sides), used, np.bincount(sides, lengths, 3)
        own = {side: sides == side for side in used}
        items = {n: as_items(lengths[m].cumsum() - lengths[m], documents["key"][m]) for n, m in own.items()}
    else:
        if not is_single:
            say("the documents are too few or too uneven to split by document, so the tail is held out")
        edges = is_single + np.array([0, *shares.cuts(count - is_single), count - is_single])
        spans = np.append(0, edges[:3]), np.array([_NOWHERE, 0, 1, 2], np.uint8)
        ended, sizes = [] if is_single else used[-1:], np.diff(edges)  # only the last split ends a document
        items = {side: items_between(documents, *edges[side : side + 2]) for side in used}
    _share_out(path, _labelled(path, dtype, *spans), None if opens_with_eos else tokenizer.eos_id)

    for side in used:
        with open(_of(path, side, ".bin"), "ab") as file:
            lost = int(sizes[side]) - file.tell() // dtype.itemsize  # its first EOS, if a BOS opens it
            file.write(np.array([tokenizer.eos_id] * (side in ended), dtype).tobytes())
        items[side]["start"][items[side]["start"] > 0] -= lost
        _of(path, side, ".keys").write_bytes(items[side].tobytes())


def split_rows(path: Path, dtype: np.dtype, rows: np.ndarray, keys: np.ndarray, shares: Shares) -> None:
    """Rows with the same prompt have the same key, and so stay together."""
    sides = shares.sides(keys)
    if sides is None:
        raise UserError(
            f"{len(np.unique(keys))} different prompts are too few to split; add rows with other prompts, or move the "
            "turns that all chats open with into a system prompt"
        )
    if sides.any():
        starts = rows["length"].cumsum() - rows["length"]
        _share_out(path, _labelled(path, dtype, starts, sides))
        if (flags := path.with_suffix(".scored")).exists():
            _share_out(flags, _labelled(flags, _BYTE, starts, sides))
        if (texts := path.with_suffix(".texts")).exists():
            lines = np.append(0, _places(texts, _BYTE, ord("\n"))[:-1] + 1)
            _share_out(texts, _labelled(texts, _BYTE, lines, sides))
    for side in np.unique(sides):
        own = rows[sides == side].astype(ROW)
        own["start"] = own["length"].cumsum() - own["length"]
        _of(path, side, ".rows").write_bytes(own.tobytes())
        _of(path, side, ".keys").write_bytes(as_items(own["start"], keys[sides == side]).tobytes())


def _of(path: Path, side: int, suffix: str) -> Path:
    """What is not held out stays under the file's own name."""
    return path.with_name((SPLITS[side] if side else path.stem) + suffix)


def _blocks(path: Path, dtype: np.dtype) -> Iterator[np.ndarray]:
    with open(path, "rb") as file:
        while data := file.read(BLOCK_TOKENS * dtype.itemsize):
            yield np.frombuffer(data, dtype)


def _places(path: Path, dtype: np.dtype, value: int) -> np.ndarray:
    blocks = enumerate(_blocks(path, dtype))
    return np.concatenate([n * BLOCK_TOKENS + np.flatnonzero(ids == value) for n, ids in blocks])


def _labelled(path: Path, dtype: np.dtype, starts: np.ndarray, labels: np.ndarray) -> Labelled:
    """Each label holds from its start to the next."""
    for n, ids in enumerate(_blocks(path, dtype)):
        at, end = n * BLOCK_TOKENS, n * BLOCK_TOKENS + len(ids)
        own = slice(np.searchsorted(starts, at, "right") - 1, np.searchsorted(starts, end))
        yield ids, np.repeat(labels[own], np.diff(np.maximum(starts[own], at), append=end))


def _share_out(path: Path, labelled: Labelled, never_first: int | None = None) -> None:
    """Training tokens are packed in place, behind the reader, so no second copy needs disk space."""
    with ExitStack() as stack:
        files = {0: stack.enter_context(open(path, "r+b"))}
        for ids, labels in labelled:
            for label, split in enumerate(SPLITS):
                if len(own := ids[labels == label]):
                    if label not in files:
                        files[label] = stack.enter_context(open(path.with_stem(split), "w+b"))
                    files[label].write(own[int(own[0] == never_first and not files[label].tell()) :].data)
        files[0].truncate()
