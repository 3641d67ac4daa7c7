"""Rows that Python is slow to make are made in a DataLoader's processes, on Linux, so as not to hold up the step."""

import fcntl
import itertools
import os
import signal
import socket
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from nanobst.batch import Batch
from nanobst.data.splits import as_batch
from nanobst.errors import say

PATIENCE_SECONDS = 30  # a worker has none of the task's threads, and would wait for one for ever
Make = Callable[[np.ndarray], Batch]


def in_workers(make: Make, upcoming: Iterator[np.ndarray], count: int, seconds: float) -> Iterator[Batch]:
    """`map(make, upcoming)`, where a call takes about `seconds`. The workers are forked before this returns."""
    (ahead, upcoming), rows = itertools.tee(upcoming), _Rows(make)
    loader = DataLoader(
        rows,
        batch_size=None,
        sampler=ahead,
        num_workers=count,
        collate_fn=lambda arrays: arrays,
        timeout=PATIENCE_SECONDS + 10 * seconds,
        worker_init_fn=rows.begin,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # or their seeds would be drawn from the run's
    )
    return _received(iter(loader), make, upcoming)


def _received(made: Iterator[Any], make: Make, upcoming: Iterator[np.ndarray]) -> Iterator[Batch]:
    for numbers in upcoming:
        arrays = None
        with suppress(RuntimeError, OSError):  # a worker has died, hung, or failed to begin
            arrays = next(made)
        if arrays is None:
            del made  # which ends the workers
            yield make(numbers)  # an error in these rows is reported as without workers
            say("this task does not run in a worker process, so the run makes its rows itself")
            break
        yield as_batch(*arrays)
    yield from map(make, upcoming)


class _Rows(Dataset):
    """A fork shares its parent's open files and their positions, so a worker first parts from the task's."""

    def __init__(self, make: Make) -> None:
        self.make, self.files = make, list[tuple[int, os.stat_result, int]]()
        for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2}:
            with suppress(OSError):  # the listing's own has been closed
                status = os.fstat(descriptor)
                position = os.lseek(descriptor, 0, os.SEEK_CUR) if stat.S_ISREG(status.st_mode) else 0
                self.files.append((descriptor, status, position))

    def begin(self, _worker: int) -> None:
        # A scheduler signals every process of a job, and the run needs its workers until it has saved.
        stops = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP]
        signal.pthread_sigmask(signal.SIG_BLOCK, stops)
        threading.Thread(target=_exit_when_the_parent_asks, daemon=True).start()

        # Each file is opened again. A pipe or a socket cannot be, and is cut.
        self.dead_end, self.listener = socket.socketpair()
        self.listener.shutdown(socket.SHUT_WR)
        for descriptor, status, position in self.files:
            path = f"/proc/self/fd/{descriptor}"
            if not (os.path.exists(path) and os.path.samestat(status, os.fstat(descriptor))):
                continue
            is_a_log = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
            if stat.S_ISREG(status.st_mode) and not is_a_log:
                with open(path, "rb", buffering=0) as own:  # read-only, or all would write one scratch file
                    own.seek(position)
                    os.dup2(own.fileno(), descriptor)
            elif stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
                os.dup2(self.dead_end.fileno(), descriptor)

    def __getitem__(self, numbers: Any) -> list[Any] | None:
        """Arrays, which unlike tensors need no shared memory. None if only the run itself can make these rows."""
        try:
            batch = self.make(numbers)
        except Exception:
            return None
        with suppress(BlockingIOError):
            self.listener.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            return None  # the task wrote to a connection that was cut, and hid the failure
        return [x if x is None else x.numpy() for x in (batch.tokens, batch.scored, batch.graded)]


def _exit_when_the_parent_asks() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
