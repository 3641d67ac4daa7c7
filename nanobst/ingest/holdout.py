"""Share one file of tokens out among train, val and test, the same way every time."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from nanobst.data.prepared import ROW, SPLITS, Shares, cuts_by_position
from nanobst.errors import UserError, warn

BLOCK_TOKENS = 1 << 18
Labelled = Iterator[tuple[np.ndarray, np.ndarray]]  # blocks of ids, each id with its index in SPLITS
_NOWHERE = len(SPLITS)
_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse
_BYTE = np.dtype(np.uint8)


def split_text(
    path: Path,
    dtype: np.dtype,
    eos_id: int | None,
    shares: Shares,
    starts: np.ndarray | None = None,
    keys: np.ndarray | None = None,
    opens_with_eos: bool = True,
) -> None:
    """`path` has an EOS before each document. If `eos_id` is None it is a single text, and loses that EOS.

    `starts` are the places of those EOS, if documents hold others. Documents with the same key stay together.
    """
    skip = int(eos_id is None)
    count = path.stat().st_size // dtype.itemsize - skip
    paths = [path, *(path.with_stem(split) for split, share in zip(SPLITS[1:], shares, strict=True) if share)]
    labels = None
    if eos_id is not None:
        starts = _places(path, dtype, eos_id) if starts is None else starts
        labels = _by_document(np.diff(starts, append=count), keys, shares)
    if starts is None or labels is None:
        starts = np.array([0, skip, *(skip + cut for cut in cuts_by_position(count, shares))])
        labels = np.array([_NOWHERE, 0, 1, 2], np.uint8)
        paths = [] if eos_id is None else paths[-1:]  # only the last split ends where a document does
    _share_out(path, _labelled(path, dtype, starts, labels), None if opens_with_eos else eos_id)
    for ended in paths:
        with open(ended, "ab") as file:
            file.write(np.array(eos_id, dtype).tobytes())


def split_rows(path: Path, dtype: np.dtype, rows: np.ndarray, keys: np.ndarray, shares: Shares) -> None:
    """Rows with the same key, a hash of the prompt, stay together: no held-out prompt is trained on."""
    labels = np.zeros(len(rows), np.uint8)
    if any(shares):
        distinct, ranks = np.unique(keys, return_inverse=True)
        val, test = (max(round(len(distinct) * share), 1) if share else 0 for share in shares)
        if val + test >= len(distinct):
            raise UserError(
                f"{len(distinct)} different prompts are too few to split; add rows or a val_dataset"
            )
        labels[ranks < val + test] = 2
        labels[ranks < val] = 1
        starts = rows["length"].cumsum() - rows["length"]
        _share_out(path, _labelled(path, dtype, starts, labels))
        if (flags := path.with_suffix(".scored")).exists():
            _share_out(flags, _labelled(flags, _BYTE, starts, labels))
        if (texts := path.with_suffix(".texts")).exists():
            lines = np.append(0, _places(texts, _BYTE, ord("\n"))[:-1] + 1)
            _share_out(texts, _labelled(texts, _BYTE, lines, labels))
    for label in np.unique(labels):
        own = rows[labels == label].astype(ROW)
        own["start"] = own["length"].cumsum() - own["length"]
        path.with_name(f"{SPLITS[label] if label else path.stem}.rows").write_bytes(own.tobytes())


def document_keys(path: Path, dtype: np.dtype, starts: np.ndarray) -> np.ndarray:
    """A hash of each document: the sum of (id + 1) * _BASE ** place modulo 2 ** 64, so a block may end anywhere."""
    keys, at = np.zeros(len(starts), np.uint64), 0
    size = min(BLOCK_TOKENS, path.stat().st_size)
    powers, inverses = (np.full(size, base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64)))
    for ids in _blocks(path, dtype):
        own, lengths = _spans_in(starts, at, len(ids))
        firsts = lengths.cumsum() - lengths
        shifts = inverses[firsts]  # from places in the block to places in the document
        shifts[0] = pow(_BASE, at - int(starts[own.start]) - 1, 2**64)
        keys[own] += np.add.reduceat((ids + np.uint64(1)) * powers[: len(ids)], firsts) * shifts
        at += len(ids)
    return keys


def _by_document(lengths: np.ndarray, keys: np.ndarray | None, shares: Shares) -> np.ndarray | None:
    """Each document's index in SPLITS. None if no choice of whole documents comes near the shares."""
    numbers = np.arange(len(lengths))
    if keys is not None:  # a repeat gets the number of its first appearance, counted without repeats
        _, first, which = np.unique(keys, return_index=True, return_inverse=True)
        numbers = first.argsort().argsort()[which]
    sizes = np.bincount(numbers, lengths)
    has_repeats = len(sizes) < len(lengths)
    for choose in (_evenly, _smallest_first) if has_repeats else (_evenly,):
        labels = choose(sizes, shares)
        # Training must get half of its share, and the others a tenth of theirs.
        due = sizes.sum() * np.array([(1 - sum(shares)) / 2, shares[0] / 10, shares[1] / 10])
        if np.all(np.bincount(labels, sizes, 3) >= due):
            return labels[numbers]
    if has_repeats:
        warn(
            f"{len(sizes):,} different documents are too few to keep apart, so held-out text is also trained on"
        )
        return _by_document(lengths, None, shares)
    warn("the documents are too few or too uneven to split by document, so the tail is held out")
    return None


def _evenly(sizes: np.ndarray, shares: Shares) -> np.ndarray:
    """Multiples of the golden ratio spread the held-out documents evenly, with no period to fall in with."""
    draws = (np.arange(len(sizes)) - 1) * ((math.sqrt(5) - 1) / 2) % 1  # 0 for the second document
    labels = np.select([draws < shares[0], draws < sum(shares)], [1, 2], 0).astype(np.uint8)
    if shares[1]:
        labels[2:3] = 2  # so that a few documents are enough for a test split too
    return labels


def _smallest_first(sizes: np.ndarray, shares: Shares) -> np.ndarray:
    """For when the repeats of a few documents make up much of the text. Those are then trained on."""
    labels, left = np.zeros(len(sizes), np.uint8), sizes.argsort(kind="stable")[:-1]
    for label, share in enumerate(shares, 1):
        before = sizes[left].cumsum() - sizes[left]
        taken = min(
            np.count_nonzero(before < share * sizes.sum()), len(left) - (label == 1 and shares[1] > 0)
        )
        labels[left[:taken]], left = label, left[taken:]
    return labels


def _blocks(path: Path, dtype: np.dtype) -> Iterator[np.ndarray]:
    with open(path, "rb") as file:
        while data := file.read(BLOCK_TOKENS * dtype.itemsize):
            yield np.frombuffer(data, dtype)


def _places(path: Path, dtype: np.dtype, value: int) -> np.ndarray:
    blocks = enumerate(_blocks(path, dtype))
    return np.concatenate([n * BLOCK_TOKENS + np.flatnonzero(ids == value) for n, ids in blocks])


def _spans_in(starts: np.ndarray, at: int, count: int) -> tuple[slice, np.ndarray]:
    """Which spans reach into a block, and how much of each lies there. A span ends where the next starts."""
    own = slice(np.searchsorted(starts, at, "right") - 1, np.searchsorted(starts, at + count))
    return own, np.diff(np.maximum(starts[own], at), append=at + count)


def _labelled(path: Path, dtype: np.dtype, starts: np.ndarray, labels: np.ndarray) -> Labelled:
    for n, ids in enumerate(_blocks(path, dtype)):
        own, lengths = _spans_in(starts, n * BLOCK_TOKENS, len(ids))
        yield ids, np.repeat(labels[own], lengths)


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
