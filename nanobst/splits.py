"""Numbered rows of tokens, and the order in which a run meets them."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch

from nanobst.batch import Batch
from nanobst.randomness import derive_seed, mix, row_seeds


class Split(ABC):
    size: int  # windows or rows in one epoch
    endless = False  # generated on the fly, so it has no epochs
    fingerprint: str

    @abstractmethod
    def rows(self, indices: np.ndarray) -> Batch:
        """Those rows, in that order. T is the same for every call."""

    def training_rows(self, seed: int, numbers: np.ndarray) -> Batch:
        """The run's sequences with these numbers, which count on through the epochs."""
        return self.rows(epoch_order(seed, numbers, self.size))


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
    return Batch(
        torch.from_numpy(tokens),
        torch.from_numpy(scored),
        None if graded is None else torch.from_numpy(graded),
    )
