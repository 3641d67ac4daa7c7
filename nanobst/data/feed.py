"""Deal sequences out to ranks and forward passes, and have the next step's ready in time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
import torch

from nanobst.batch import Batch, Inputs
from nanobst.config import Config
from nanobst.data.splits import Split
from nanobst.randomness import derive_seed, row_seeds
from nanobst.world import World

Planned = tuple[Batch, Inputs]
SHORTEST_PASS = 16


class Planner(Protocol):
    config: Config

    def plan(self, batch: Batch, seeds: np.ndarray) -> Inputs: ...


def passes_and_rows(sequences: int, batch_size: int, ranks: int) -> tuple[int, int]:
    """How many forward passes each rank runs on this many sequences, and the rows of each."""
    per_rank = -(-sequences // ranks)
    passes = -(-per_rank // batch_size)
    return passes, -(-per_rank // passes)


def deal(
    numbers: np.ndarray, read: Callable[[np.ndarray], Batch], model: Planner, seed: int, world: World
) -> Iterator[Planned]:
    """This rank's share of the numbered sequences, a forward pass at a time.

    Collectives need every rank to run the same number of passes, and the compiler wants few shapes, so
    spare places hold a repeated row that is not scored.
    """
    passes, rows = passes_and_rows(len(numbers), model.config.batch_size, world.size)
    places = np.arange(passes * rows) * world.size + world.rank
    for place in places.reshape(passes, -1):
        chosen = numbers[place % len(numbers)]
        batch, real = read(chosen), torch.from_numpy(place < len(numbers))[:, None]
        batch = Batch(
            batch.tokens, batch.scored & real, None if batch.graded is None else batch.graded & real
        )
        if model.config.prepare_batch is not None:
            batch = model.config.prepare_batch(batch) or batch
        # Dropout draws by shape, so trimming would change the curve of a run that began without it.
        batch = _trimmed(batch, model.config) if model.config.rules_version > 1 else batch
        yield batch, model.plan(batch, row_seeds(seed, np.resize(chosen, len(batch.tokens))))


def _trimmed(batch: Batch, config: Config) -> Batch:
    """Rows without the padding that all of them have. T becomes a power of two, if that is less than it was."""
    if batch.graded is None:  # running text fills its windows
        return batch
    # A row keeps the EOS after its last token, scored or not: a backward encoder starts there.
    used = (batch.scored | (batch.tokens[:, :-1] != config.eos_id)).any(dim=0)
    needed = max(config.context_length + 1, SHORTEST_PASS, *(used.nonzero()[-1:, 0] + 1).tolist())
    T = 1 << (needed - 1).bit_length()
    parts = batch.tokens[:, : T + 1], batch.scored[:, :T], batch.graded[:, :T]
    return Batch(*(part.contiguous() for part in parts))


def training_steps(
    model: Planner, split: Split, start: int, world: World
) -> Iterator[tuple[int, list[Planned]]]:
    """For each step from sequence `start` on: its number of sequences, and this rank's forward passes."""
    config = model.config
    limit = config.max_epochs * split.size or 2**62

    def load(first: int) -> tuple[int, list[Planned]]:
        numbers = np.arange(first, min(first + config.sequences_per_step, limit))
        seed = derive_seed(config.seed, "pairs")
        passes = deal(numbers, lambda chosen: split.training_rows(config.seed, chosen), model, seed, world)
        return len(numbers), list(passes)

    with ThreadPoolExecutor(1) as background:
        ahead = None
        while start < limit:
            sequences, passes = load(start) if ahead is None else ahead.result()
            start += sequences
            # A user's prepare_batch may depend on the step's seed or on callbacks, so it cannot run early.
            ahead = background.submit(load, start) if config.prepare_batch is None and start < limit else None
            yield sequences, passes
