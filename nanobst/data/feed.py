"""Split a step's sequences into batches for the ranks, and have the next step's ready in time."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from nanobst.batch import Batch, Inputs, unpadded_lengths
from nanobst.config import Config
from nanobst.data.splits import Split
from nanobst.language_model import LanguageModel
from nanobst.randomness import derive_seed, row_seeds
from nanobst.world import World

Planned = tuple[Batch, Inputs]
SHORTEST_BATCH = 16
SECONDS_PER_WORKER, MOST_WORKERS = 0.0025, 8  # a worker is started for each 2.5 ms that a batch takes to make


def passes_and_rows(sequences: int, batch_size: int, ranks: int) -> tuple[int, int]:
    """How many forward passes each rank runs on this many sequences, and the rows of each."""
    per_rank = -(-sequences // ranks)
    passes = -(-per_rank // batch_size)
    return passes, -(-per_rank // passes)


def own_places(sequences: int, batch_size: int, world: World) -> np.ndarray:
    """(passes, rows): which of so many sequences this rank takes. Places past the last one are spare."""
    passes, rows = passes_and_rows(sequences, batch_size, world.size)
    return (np.arange(passes * rows) * world.size + world.rank).reshape(passes, rows)


def batches(
    numbers: np.ndarray, read: Callable[[np.ndarray], Batch], model: LanguageModel, seed: int, world: World
) -> Iterator[Planned]:
    """This rank's share of the numbered sequences, a forward pass at a time.

    Collectives need every rank to run the same number of passes, and the compiler wants few shapes, so
    spare places hold a repeated row that is not scored.
    """
    for place in own_places(len(numbers), model.config.batch_size, world):
        chosen, is_real = numbers[place % len(numbers)], place < len(numbers)
        batch, real = read(chosen), torch.from_numpy(is_real)[:, None]
        graded = None if batch.graded is None else batch.graded & real
        batch = Batch(batch.tokens, batch.scored & real, graded)
        yield plan_batch(model, batch, row_seeds(seed, chosen), is_real, trim_for=world.device)


def takes_any_width(config: Config, device: torch.device) -> bool:
    """Then a batch ends with its longest row. Otherwise its width is a power of two, so that few are compiled."""
    is_ours = config.arch.isidentifier()  # and not a file, which may loop over the positions
    return device.type == "cpu" and (is_ours or not config.compile)


def plan_batch(
    model: LanguageModel,
    batch: Batch,
    seeds: np.ndarray,
    is_real: np.ndarray | bool = True,
    trim_for: torch.device | None = None,
) -> Planned:
    config = model.config
    if config.prepare_batch is not None:
        batch = config.prepare_batch(batch) or batch
    if trim_for is not None and batch.graded is not None:  # running text fills its windows
        # A row keeps the EOS after its last token: a backward encoder starts there.
        longest = int(unpadded_lengths(batch.tokens, batch.scored, config.eos_id).max())
        T = max(config.context_length + 1, longest)
        if not takes_any_width(config, trim_for):
            T = 1 << (max(SHORTEST_BATCH, T) - 1).bit_length()
        batch = batch.cut(T)
    batch = model.with_longer_prompts(batch)
    B, lengths = len(batch.tokens), unpadded_lengths(batch.tokens, batch.scored, config.eos_id)
    # The model gets a copy, since the referee scores this batch whatever a plan does to it.
    inputs = model.plan(batch.cut(batch.scored.size(1)), np.resize(seeds, B))
    lengths = lengths if inputs.unpadded_lengths is None else inputs.unpadded_lengths
    inputs.unpadded_lengths = lengths * torch.from_numpy(np.resize(is_real, B))
    return batch, inputs


def training_steps(
    model: LanguageModel, split: Split, start: int, world: World
) -> Iterator[tuple[int, list[Planned]]]:
    """For each step from sequence `start` on: its number of sequences, and this rank's forward passes."""
    config = model.config
    limit = config.max_epochs * split.size or 2**62

    def numbers_from(first: int) -> np.ndarray:
        return np.arange(first, min(first + config.sequences_per_step, limit))

    upcoming = (
        numbers[place % len(numbers)]
        for numbers in map(numbers_from, range(start, limit, config.sequences_per_step))
        for place in own_places(len(numbers), config.batch_size, world)
    )
    rows, seed = training_rows(split, upcoming, config), derive_seed(config.seed, "pairs")

    def load(first: int) -> tuple[int, list[Planned]]:
        numbers = numbers_from(first)
        return len(numbers), list(batches(numbers, lambda _: next(rows), model, seed, world))

    # A user's prepare_batch may depend on the step's seed or on callbacks, so it cannot run early.
    # On a CPU with no core to spare, a second thread would only hold up the first.
    looks_ahead = config.prepare_batch is None and (world.device.type != "cpu" or config.data_workers != 0)
    with ThreadPoolExecutor(1) as background:
        ahead = None
        while start < limit:
            sequences, passes = load(start) if ahead is None else ahead.result()
            start += sequences
            ahead = background.submit(load, start) if looks_ahead and start < limit else None
            yield sequences, passes


def training_rows(split: Split, upcoming: Iterator[np.ndarray], config: Config) -> Iterator[Batch]:
    """The rows with each of the `upcoming` arrays of numbers, in order. The first tells if they need workers."""

    def make(numbers: np.ndarray) -> Batch:
        return split.training_rows(config.seed, numbers)

    started = time.thread_time()
    first = make(next(upcoming))
    seconds = time.thread_time() - started
    rest: Iterator[Batch] = map(make, upcoming)
    if count := _worker_count(split, config, seconds):
        from nanobst.data.workers import in_workers

        rest = in_workers(make, upcoming, count, seconds)
    yield first
    yield from rest


def _worker_count(split: Split, config: Config, seconds: float) -> int:
    if sys.platform != "linux":  # elsewhere a new process would have to run the user's files again
        return 0
    if config.data_workers is not None:
        return config.data_workers
    if not split.endless or config.callbacks or config.prepare_batch:  # those may change a task as it runs
        return 0
    spare_cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
    return max(0, min(int(seconds / SECONDS_PER_WORKER), spare_cores, MOST_WORKERS))
