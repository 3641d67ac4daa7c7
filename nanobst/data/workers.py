"""Rows that Python is slow to make are made in a DataLoader's processes, where they do not hold up the step."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from nanobst.batch import Batch
from nanobst.config import Config
from nanobst.data.splits import Split, as_batch

SECONDS_PER_WORKER, MOST_WORKERS = 0.0025, 8  # a worker is started for each 2.5 ms that a batch takes to make


def made_ahead(split: Split, upcoming: Iterator[np.ndarray], config: Config) -> Iterator[Batch]:
    """The training rows with each of the `upcoming` arrays of numbers, in order."""

    def make(numbers: np.ndarray) -> Batch:
        return split.training_rows(config.seed, numbers)

    started = time.thread_time()
    first = make(next(upcoming))
    rest: Iterator[Batch] = map(make, upcoming)
    if count := worker_count(split, config, time.thread_time() - started):
        # They are forked here, before the training thread goes on. Their seeds must not come from its generator.
        loader = DataLoader(
            _Rows(make),
            batch_size=None,
            sampler=upcoming,
            num_workers=count,
            collate_fn=lambda made: made,
            worker_init_fn=_outlive_signals,
            multiprocessing_context="fork",
            generator=torch.Generator(),
        )
        rest = (make(numbers) if arrays is None else as_batch(*arrays) for numbers, arrays in iter(loader))
    yield first
    yield from rest


def worker_count(split: Split, config: Config, seconds: float) -> int:
    if sys.platform != "linux":  # elsewhere a new process would have to run the user's files again
        return 0
    if config.data_workers is not None:
        return config.data_workers
    if not split.endless or config.callbacks or config.prepare_batch:  # those may change a task as it runs
        return 0
    spare_cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
    return max(0, min(math.floor(seconds / SECONDS_PER_WORKER), spare_cores, MOST_WORKERS))


class _Rows(Dataset):
    def __init__(self, make: Callable[[np.ndarray], Batch]) -> None:
        self.make = make

    def __getitem__(self, numbers: Any) -> tuple[np.ndarray, list[Any] | None]:
        """Arrays, which unlike tensors need no shared memory."""
        try:
            batch = self.make(numbers)
        except Exception:  # the run makes these rows again, and so reports the error as its own
            return numbers, None
        return numbers, [x if x is None else x.numpy() for x in (batch.tokens, batch.scored, batch.graded)]


def _outlive_signals(_: int) -> None:
    """A scheduler signals every process of a job, and the run needs its workers until it has saved."""

    def wait_for_the_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
    threading.Thread(target=wait_for_the_parent, daemon=True).start()
