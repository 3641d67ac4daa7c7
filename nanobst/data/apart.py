"""Keep the prompts of a held-out split out of training, where no common hash already does."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F

from nanobst.batch import Batch
from nanobst.data.splits import Split
from nanobst.errors import UserError
from nanobst.randomness import derive_seed

ROWS_PER_READ, MOST_DRAWS = 4096, 2000


def prompts_of(batch: Batch) -> list[tuple[int, ...] | None]:
    """The ids before each row's answer; None for running text."""
    if batch.graded is None:
        return [None] * len(batch.tokens)
    rows = zip(batch.tokens.tolist(), batch.graded.tolist(), strict=True)
    return [tuple(tokens[: graded.index(True) + 1]) if any(graded) else None for tokens, graded in rows]


class Without(Split):
    """A training split that draws a row again if it has a prompt of the `held_out` splits."""

    def __init__(self, whole: Split, held_out: list[Split], eos_id: int) -> None:
        self.whole, self.held_out, self.eos_id = whole, held_out, eos_id
        self.size, self.width, self.endless = whole.size, whole.width, whole.endless
        self.fingerprint, self.first_answer = whole.fingerprint, whole.first_answer
        self.longest_answer = whole.longest_answer

    @cached_property
    def prompts(self) -> set[tuple[int, ...]]:
        batches = (
            split.rows(np.arange(first, min(first + ROWS_PER_READ, split.size)))
            for split in self.held_out
            for first in range(0, split.size, ROWS_PER_READ)
        )
        return {prompt for batch in batches for prompt in prompts_of(batch) if prompt}

    def rows(self, indices: np.ndarray) -> Batch:
        return self.whole.rows(indices)

    def training_rows(self, seed: int, numbers: np.ndarray) -> Batch:
        numbers = np.asarray(numbers)
        batch = self.whole.training_rows(seed, numbers)
        for draw in range(MOST_DRAWS):
            taken = [row for row, prompt in enumerate(prompts_of(batch)) if prompt and prompt in self.prompts]
            if not taken:
                return batch
            again = self.whole.training_rows(derive_seed(seed, "again", draw), numbers[taken])
            width = max(batch.tokens.size(1), again.tokens.size(1))
            old, new = self._widened(batch, width), self._widened(again, width)
            for field, rows in zip(old, new, strict=True):
                field[taken] = rows
            batch = Batch(*old)
        raise UserError(
            "val_dataset and test_dataset hold nearly every prompt of the training data, which leaves none to "
            "train on; give them fewer"
        )

    def _widened(self, batch: Batch, width: int) -> list[torch.Tensor]:
        assert batch.graded is not None
        more = 0, width - batch.tokens.size(1)
        return [
            F.pad(batch.tokens, more, value=self.eos_id),
            F.pad(batch.scored, more),
            F.pad(batch.graded, more),
        ]
