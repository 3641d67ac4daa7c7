"""Held-out data. A document or a prompt is known by a 64-bit hash of its text, whatever the file and tokenizer.

The hash decides its split, so no edit elsewhere in the file can move it. And whatever hash a held-out split has
leaves training, from all files and tasks.
"""

import base64
import functools
import hashlib
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nanobst.batch import Batch
from nanobst.data.prepared import Part
from nanobst.data.splits import Split, merged
from nanobst.errors import UserError
from nanobst.randomness import derive_seed
from nanobst.tokenizer.base import Tokenizer

TRAIN, VAL, TEST = range(3)
HASHED_BYTES = 1 << 16  # documents that are alike for this long count as one
ROWS_PER_READ, MOST_DRAWS = 4096, 2000
NONE_LEFT = (
    "val_dataset and test_dataset hold nearly every prompt of the training data, which leaves none to train on; "
    "give them fewer"
)


def text_hash(text: str | bytes) -> int:
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def document_hash(document: bytes | np.ndarray | list[int], tokenizer: Tokenizer) -> int:
    """Of its UTF-8, or of the ids that spell that."""
    if not isinstance(document, bytes):
        ids = np.asarray(document[: 2 * HASHED_BYTES], np.int64)
        document = b"".join(_token_texts(tokenizer).take(ids, mode="clip").tolist())
    return text_hash(document.strip()[:HASHED_BYTES])


@functools.lru_cache(maxsize=1)
def _token_texts(tokenizer: Tokenizer) -> np.ndarray:
    marks = {tokenizer.eos_id, *tokenizer.bos_ids}
    texts = [b"" if token in marks else tokenizer.token_bytes(token) for token in range(tokenizer.plain_size)]
    return np.array(texts, object)


@dataclass(frozen=True)
class Fractions:
    """How much of a source is to be held out."""

    val: float = 0.0
    test: float = 0.0

    def unless_in(self, splits: Container[str]) -> Self:
        return replace(self, **{split: 0.0 for split in ("val", "test") if split in splits})

    def tail(self, count: int) -> tuple[int, int]:
        """Where val and test start, when they are the end of so many tokens or rows."""
        return int(count * (1 - (self.val + self.test))), int(count * (1 - self.test))

    def assign(self, hashes: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray | None:
        """TRAIN, VAL or TEST for each item. None if they are too few or, by their `lengths`, too uneven."""
        distinct, first, which = np.unique(hashes, return_index=True, return_inverse=True)
        # Validation takes the low hashes and the test the high ones, so that neither moves the other.
        places = distinct / 2.0**64
        splits = np.select([places < self.val, places > 1 - self.test], [VAL, TEST], TRAIN)
        splits[-1] = TEST if self.test else splits[-1]  # so that a few items are enough
        splits[0] = VAL if self.val else splits[0]
        sizes = np.bincount(splits, None if lengths is None else lengths[first], 3)
        wanted = np.array([1 - self.val - self.test, self.val, self.test])
        least = wanted > 0 if lengths is None else wanted * sizes.sum() * [0.5, 0.1, 0.1]
        return splits[which] if np.all(sizes >= least) else None


def whole_hashes(items: np.ndarray) -> np.ndarray:
    """Without the document that a held-out tail shares with training."""
    return items["hash"][items["start"] >= 0]


def drop_held_out(part: Part, held_out: Mapping[str, np.ndarray], overlaps: Counter[str]) -> Part:
    """Without the rows or documents among the `held_out` items of any split. They are counted in `overlaps`."""
    starts, hashes = part.items["start"], part.items["hash"]
    sizes = np.diff(starts, append=len(part)) if part.rows is None else np.ones(len(part), int)
    kept = sizes  # how much of each item's beginning stays
    for split, items in held_out.items():
        unshared = np.where(np.isin(hashes, whole_hashes(items)), 0, sizes)
        for start, tail_hash in items[items["start"] < 0].tolist():  # only that document's end is held out
            unshared = np.where(hashes == np.uint64(tail_hash), np.minimum(unshared, -start), unshared)
        overlaps[split] += int(np.count_nonzero(unshared < sizes))
        kept = np.minimum(kept, unshared)
    if not (is_cut := kept < sizes).any():
        return part
    if part.rows is not None:
        return part[~is_cut]
    kept[-1] = max(kept[-1], 1)  # the last document's EOS stays, to end the one before it
    gaps = np.stack([starts + kept, starts + sizes], axis=1)[is_cut]
    spans = np.concatenate([[0], gaps.ravel(), [len(part)]]).reshape(-1, 2)
    return replace(part, tokens=part.tokens.pieces(spans.tolist()))


def prompts_of(batch: Batch) -> list[tuple[int, ...] | None]:
    """The ids before each row's answer; None for running text."""
    if batch.graded is None:
        return [None] * len(batch.tokens)
    rows = zip(batch.tokens.tolist(), batch.graded.tolist(), strict=True)
    return [tuple(tokens[: graded.index(True) + 1]) if any(graded) else None for tokens, graded in rows]


class Redrawn(Split):
    """For a task that makes ids, and has no texts to hash: a training row with a held-out prompt is drawn again."""

    def __init__(self, train: Split, held_out: Sequence[Split], eos_id: int) -> None:
        self.train, self.held_out, self.eos_id = train, held_out, eos_id
        for fact in "size", "width", "endless", "fingerprint", "is_mixed", "first_answer", "longest_answer":
            setattr(self, fact, getattr(train, fact))

    @functools.cached_property
    def prompts(self) -> set[tuple[int, ...]]:
        batches = (
            split.rows(np.arange(first, min(first + ROWS_PER_READ, split.size)))
            for split in self.held_out
            for first in range(0, split.size, ROWS_PER_READ)
        )
        return {prompt for batch in batches for prompt in prompts_of(batch) if prompt}

    def rows(self, indices: np.ndarray) -> Batch:
        return self.train.rows(indices)

    def training_rows(self, seed: int, numbers: np.ndarray) -> Batch:
        places, draws, own_seed = np.arange(len(numbers)), [], seed
        for attempt in range(MOST_DRAWS):
            batch = self.train.training_rows(own_seed, numbers[places])
            draws.append((places, batch))
            places = places[[prompt in self.prompts for prompt in prompts_of(batch)]]
            if not len(places):
                return merged(draws, len(numbers), self.width, self.eos_id) if attempt else batch
            own_seed = derive_seed(seed, "again", attempt)
        raise UserError(NONE_LEFT)


def packed(hashes: np.ndarray) -> str:
    """Hashes as text, for a checkpoint."""
    return base64.b64encode(hashes.astype("<u8").tobytes()).decode()


def unpacked(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")
