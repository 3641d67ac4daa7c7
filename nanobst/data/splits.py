"""Numbered rows of tokens, and the order in which a run meets them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch

from nanobst.batch import Batch
from nanobst.data.fim import Fim
from nanobst.data.prepared import Part, TokenStream
from nanobst.disk_cache import digest
from nanobst.randomness import derive_seed, mix, row_seeds

SHORT_ANSWER_TOKENS = 32  # up to here, all of a BST's pairs cost little


class Split(ABC):
    size: int  # windows or rows in one epoch
    width: int  # T + 1
    endless = False  # generated on the fly, so it has no epochs
    fingerprint: str
    holds_eos = False  # inside its rows, where a document mask would hide the prompt from the answer
    is_mixed = False  # it has both running text and answers
    has_beliefs = False  # its task states the hidden state after each token
    first_answer = 0  # the earliest place in any row at which an answer starts
    unasked: float = 0  # rows whose answers outgrow the context; they are in the loss, and count as wrong
    # check(row index, generated text): is it right? None where only the row's own answer is.
    check: Callable[[int, str], bool] | None = None

    @abstractmethod
    def rows(self, indices: np.ndarray) -> Batch:
        """Those rows, in that order. T is the same for every call."""

    @property
    def has_prompts(self) -> bool:
        return self.rows(np.arange(1)).graded is not None

    @property
    def has_answers(self) -> bool:
        """Whether a model is asked to write something for each row, or only to read it."""
        return self.check is not None or self.has_prompts

    @property
    def asked(self) -> float:
        """How many of the rows ask for an answer."""
        return self.size if self.has_answers else 0

    def training_rows(self, seed: int, numbers: np.ndarray) -> Batch:
        """The run's sequences with these numbers, which count on through the epochs."""
        return self.rows(epoch_order(seed, numbers, self.size))

    @cached_property
    def longest_answer(self) -> int:
        """The most tokens that an answer can take, with its EOS; 0 for running text."""
        return self.width - max(self.first_answer, 1) if self.has_prompts else 0

    @cached_property
    def longest_documents(self) -> int:
        """Where a row holds whole documents and then padding: the most tokens that they can take. Else 0."""
        return 0


def epoch_order(seed: int, numbers: np.ndarray, size: int) -> np.ndarray:
    """Where each sequence number falls in its epoch's own permutation of range(size).

    The permutation is a Feistel network on a square of at least `size` cells, so it needs no table.
    A value that lands outside range(size) goes through again, which keeps the map one to one.
    """
    epochs, places = np.divmod(np.asarray(numbers, np.uint64), np.uint64(size))
    keys = mix(row_seeds(derive_seed(seed, "order"), epochs) + np.arange(6, dtype=np.uint64)[:, None])
    side = np.uint64(max(math.isqrt(size - 1) + 1, 4))
    outside = np.arange(len(places))
    while len(outside):
        left, right = np.divmod(places[outside], side)
        for key in keys[:, outside]:
            left, right = right, (left + mix(right ^ key) % side) % side
        places[outside] = left * side + right
        outside = outside[places[outside] >= size]
    return places.astype(np.int64)


def as_batch(tokens: np.ndarray, scored: np.ndarray, graded: np.ndarray | None = None) -> Batch:
    return Batch(*(torch.from_numpy(array) for array in (tokens, scored, graded) if array is not None))


def merged(pieces: Sequence[tuple[np.ndarray, Batch]], count: int, width: int, eos_id: int) -> Batch:
    """One padded batch of `count` rows. Each piece goes to the rows that it names, and a later one replaces."""
    width = max([width, *(batch.tokens.size(1) for _, batch in pieces)])
    tokens, (scored, graded) = np.empty((count, width), np.int64), np.empty((2, count, width - 1), bool)
    for rows, batch in pieces:
        T = batch.scored.size(1)
        tokens[rows], scored[rows], graded[rows] = max(eos_id, 0), False, False
        tokens[rows, : T + 1], scored[rows, :T] = batch.tokens.numpy(), batch.scored.numpy()
        if batch.graded is not None:
            graded[rows, :T] = batch.graded.numpy()
    return as_batch(tokens, scored, graded)


class Windows(Split):
    """Running text as windows of block_size + 1 tokens. Each starts on the last token of the one before."""

    def __init__(
        self,
        tokens: TokenStream,
        block_size: int,
        shift: bool = False,
        fim: Fim | None = None,
        padding: int | None = None,
    ) -> None:
        """The tokens after the last whole window are left out, unless there is a `padding` id to fill theirs."""
        self.tokens, self.stride, self.shift, self.fim, self.padding = tokens, block_size, shift, fim, padding
        if padding is not None:
            self.stride = max(min(block_size, len(tokens) - 1), 1)
        whole, rest = divmod(len(tokens) - 1, self.stride)
        self.size, self.width = whole + (rest > 0 and padding is not None), self.stride + 1

    def rows(self, indices: np.ndarray) -> Batch:
        return self._batch(indices * self.stride, 0, indices)

    def training_rows(self, seed: int, numbers: np.ndarray) -> Batch:
        starts = epoch_order(seed, numbers, self.size) * self.stride
        if self.shift:  # the last window may have to move less, to stay inside the text
            offsets = row_seeds(derive_seed(seed, "shift"), numbers // self.size) % np.uint64(self.stride)
            starts = np.minimum(starts + offsets.astype(np.int64), len(self.tokens) - self.width)
        return self._batch(starts, seed, numbers)

    def _batch(self, starts: np.ndarray, seed: int, numbers: np.ndarray) -> Batch:
        counts = np.minimum(len(self.tokens) - starts, self.width)
        tokens = np.full((len(starts), self.width), self.padding or 0, np.int64)
        self.tokens.gather(starts.tolist(), counts.tolist(), tokens)
        if self.fim:
            return as_batch(*self.fim.apply(tokens, seed, numbers))
        return as_batch(tokens, np.arange(1, self.width) < counts[:, None])


class Rows(Split):
    """Prompts with their answers, padded to `width`. Only the answer and its EOS are scored.

    A chat has each of the assistant's turns scored, and the last one graded.
    """

    def __init__(self, part: Part, width: int, eos_id: int, grade_eos: bool) -> None:
        assert part.rows is not None
        self.tokens, self.index, self.flags, self.texts = part.tokens, part.rows, part.scored, part.texts
        self.size, self.width, self.eos_id, self.grade_eos = len(part), width, eos_id, grade_eos
        self.first_answer = int(self.index["answer"].min(initial=width))
        self.asks = np.ones(self.size, bool) if part.asks is None else part.asks
        self.unasked = len(part.items) - self.asked

    @property
    def asked(self) -> float:
        return int(self.asks.sum())

    @cached_property
    def longest_answer(self) -> int:
        longest = int((self.index["length"] - self.index["answer"]).max())
        if self.flags is None:
            return longest
        return min(longest, int(np.diff(np.flatnonzero(~self.flags), append=len(self.flags)).max()) - 1)

    def rows(self, indices: np.ndarray) -> Batch:
        rows, asks = self.index[indices], self.asks[indices, None]
        tokens = np.full((len(rows), self.width), self.eos_id, np.int64)
        self.tokens.gather(rows["start"].tolist(), rows["length"].tolist(), tokens)
        target, end = np.arange(1, self.width), rows["length"][:, None]
        scored = (target >= rows["answer"][:, None]) & (target < end)
        if self.flags is None:
            return as_batch(tokens, scored, scored & asks & (target < end - (not self.grade_eos)))
        scored &= self.flags.take(rows["start"][:, None] + target, mode="clip")
        turn = (~scored).cumsum(axis=1) * scored  # the same all along a turn, and higher for a later one
        return as_batch(tokens, scored, scored & asks & (turn == turn.max(axis=1, keepdims=True, initial=0)))


class Chain(Split):
    """Several splits, one after the other."""

    def __init__(self, parts: Sequence[Split], counts: np.ndarray, eos_id: int) -> None:
        """It takes `counts` rows of each part."""
        self.parts, self.eos_id, self.width = parts, eos_id, max(part.width for part in parts)
        self.graded = any(isinstance(part, Rows) for part in parts)
        self.is_mixed = self.graded and any(isinstance(part, Windows) for part in parts)
        self.first_answer = min(part.first_answer for part in parts)
        self.holds_eos = any(part.holds_eos for part in parts)
        self.check = self._check if any(part.check for part in parts) else None
        self.counts, self.size = counts, int(counts.sum())
        self.fingerprint = digest([part.fingerprint for part in parts])
        self.unasked = sum(part.unasked * n / part.size for part, n in zip(parts, counts, strict=True))

    @property
    def asked(self) -> float:
        return sum(part.asked * n / part.size for part, n in zip(self.parts, self.counts, strict=True))

    @cached_property
    def longest_answer(self) -> int:
        return max(part.longest_answer for part in self.parts)

    def rows(self, indices: np.ndarray) -> Batch:
        return self._merge(*self._locate(indices), lambda n, own: self.parts[n].rows(own))

    def _locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's part, and its index there."""
        source = np.searchsorted(self.counts.cumsum(), indices, side="right")
        return source, indices - (self.counts.cumsum() - self.counts)[source]

    def _check(self, index: int, generated: str) -> bool:
        source, own = self._locate(np.array([index]))
        check = self.parts[source[0]].check
        return check is not None and check(int(own[0]), generated)  # running text has no answers

    def _merge(self, source: np.ndarray, own: np.ndarray, read: Callable[[int, np.ndarray], Batch]) -> Batch:
        pieces = [(source == n, read(n, own[source == n])) for n in np.unique(source).tolist()]
        batch = merged(pieces, len(source), self.width, self.eos_id)
        return batch if self.graded else Batch(batch.tokens, batch.scored)


class Mixture(Chain):
    """Sources in proportion to their weights, each going through its own epochs.

    Training follows one fixed, evenly interleaved schedule over and over. So a sequence's number says
    which source it comes from and how many that source has given before, with no counter to save.
    """

    PERIOD = 1 << 16

    def __init__(self, parts: Sequence[Split], weights: Sequence[float], eos_id: int, training: bool) -> None:
        shares, sizes = np.array(weights) / sum(weights), np.array([part.size for part in parts])
        # Held-out data is the most rows that keep the proportions without a repeat.
        held_out = np.clip(np.round(shares * (sizes / shares).min()), 1, sizes).astype(np.int64)
        super().__init__(parts, sizes if training else held_out, eos_id)
        self.turns = np.maximum(np.round(shares * self.PERIOD), 1).astype(np.int64)  # in one period
        turn = np.concatenate([np.arange(turns) for turns in self.turns])
        source = np.repeat(np.arange(len(parts)), self.turns)
        order = np.argsort((turn + 0.5) / self.turns[source], kind="stable")
        self.source, self.turn = source[order], turn[order]
        self.fingerprint = digest([part.fingerprint for part in parts], self.turns.tolist())

    def _locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Shuffled, so that any few rows are a fair sample."""
        source, own = super()._locate(epoch_order(0, indices, self.size))
        for n in np.unique(source).tolist():
            own[source == n] = epoch_order(0, own[source == n], self.parts[n].size)
        return source, own

    def training_rows(self, seed: int, numbers: np.ndarray) -> Batch:
        period, slot = np.divmod(numbers, len(self.source))
        source = self.source[slot]
        own = period * self.turns[source] + self.turn[slot]
        return self._merge(source, own, lambda n, own: self.parts[n].training_rows(derive_seed(seed, n), own))
