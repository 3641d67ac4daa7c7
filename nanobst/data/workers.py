"""Rows that Python is slow to make are made in a DataLoader's processes, where they do not hold up the step."""

import itertools
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from nanobst.batch import Batch
from nanobst.config import Config
from nanobst.data.inherited import Inherited
from nanobst.data.splits import Split, as_batch
from nanobst.errors import say

SECONDS_PER_WORKER, MOST_WORKERS = 0.0025, 8  # a worker is started for each 2.5 ms that a batch takes to make
PATIENCE_SECONDS = 30  # a worker has none of the task's threads, and would wait for one for ever


def made_ahead(split: Split, upcoming: Iterator[np.ndarray], config: Config) -> Iterator[Batch]:
    """The training rows with each of the `upcoming` arrays of numbers, in order."""

    def make(numbers: np.ndarray) -> Batch:
        return split.training_rows(config.seed, numbers)

    started = time.thread_time()
    first = make(next(upcoming))
    seconds = time.thread_time() - started
    if not (count := worker_count(split, config, seconds)):
        yield first
    else:
        # They are forked here, before the training thread goes on. Their seeds must not come from its generator.
        (ordered, upcoming), rows = itertools.tee(upcoming), _Rows(make)
        made = iter(
            DataLoader(
                rows,
                batch_size=None,
                sampler=ordered,
                num_workers=count,
                collate_fn=lambda arrays: arrays,
                timeout=PATIENCE_SECONDS + 10 * seconds,
                worker_init_fn=rows.begin,
                multiprocessing_context="fork",
                generator=torch.Generator(),
            )
        )
        yield first
        for numbers in upcoming:
            arrays = None
            with suppress(RuntimeError, OSError):  # a worker has died, hung, or failed to begin
                arrays = next(made)
            if arrays is None:
                del made, ordered  # which ends the workers
                yield make(numbers)  # an error in these rows is reported as without workers
                say("this task does not run in a worker process, so the run makes its rows itself")
                break
            yield as_batch(*arrays)
    yield from map(make, upcoming)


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
        self.make, self.inherited = make, Inherited()

    def begin(self, _worker: int) -> None:
        _outlive_signals()
        self.inherited.detach()

    def __getitem__(self, numbers: Any) -> list[Any] | None:
        """Arrays, which unlike tensors need no shared memory. None if only the run itself can make these rows."""
        try:
            batch = self.make(numbers)
        except Exception:
            return None
        arrays = [x if x is None else x.numpy() for x in (batch.tokens, batch.scored, batch.graded)]
        return None if self.inherited.was_missed() else arrays


def _outlive_signals() -> None:
    """A scheduler signals every process of a job, and the run needs its workers until it has saved."""

    def wait_for_the_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
    threading.Thread(target=wait_for_the_parent, daemon=True).start()
