"""Train many runs, on this machine or on a cluster, and show how far they are."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tqdm import tqdm

from nanobst.checkpoint import run_folder
from nanobst.errors import say
from nanobst.experiments.experiment import RunOptions
from nanobst.experiments.local import Machine
from nanobst.experiments.results import Result
from nanobst.experiments.runs import LOG, Run, add_data, check_folders
from nanobst.experiments.slurm import Cluster
from nanobst.upgrade.grids import split_arguments

RUNS_LOCK = ".runs.lock"
BAR = "{n}/{total} runs |{bar:10}| {elapsed}{postfix}"
Train = Callable[[Sequence[Run], Sequence[float]], list[Result]]


@dataclass
class Pace:
    """Of all the runs that a command has trained so far."""

    runs: int = 0
    work: float = 0.0
    seconds: float = 0.0


@contextmanager
def launcher(out_dir: Path, options: RunOptions) -> Iterator[Train]:
    """Gives `train`, for any number of calls."""
    cluster = None if options.slurm is None else Cluster(options.slurm, out_dir)
    with claim(out_dir) as held_files:
        place = cluster or Machine(options.jobs, held_files)
        with closing(place):
            yield partial(train, place=place, options=options, pace=Pace(), opened={})


def train(
    runs: Sequence[Run],
    later: Sequence[float],  # the budgets of the runs that will follow, for the time left
    place: Machine | Cluster,
    options: RunOptions,
    pace: Pace,
    opened: dict,  # the data that earlier calls have looked at
) -> list[Result]:
    """Train the runs that have not finished."""
    splits = split_arguments(runs[0].folder.parent, [run.facts for run in runs])
    for run, split in zip(runs, splits, strict=True):
        run.shared = split + run.shared
    add_data(runs, opened, place.scratch.name if isinstance(place, Machine) else "")
    check_folders(runs, options.overwrite, options.accept_changes)
    choose_threads(runs, options.threads, place.usual_threads(len(runs)))
    for run in runs:
        if run.finished:
            say(f"{run.folder.name}: finished already")
    if to_do := [run for run in runs if not run.finished]:
        how = place.submit(to_do)
        say(f"training {len(to_do)} of {len(runs)} runs, {how}, with --threads={to_do[-1].threads}")
        _watch(to_do, later, place, pace)
        check_folders([run for run in runs if run.finished])  # a file may have been edited meanwhile
    for run in runs:
        if run.finished and (shortfall := run.result().shortfall):
            run.finished = False
            run.failure = f"{shortfall}; raise that limit and add --overwrite, or set the budget to 0"
    return [run.result() for run in runs]


@contextmanager
def claim(out_dir: Path) -> Iterator[list[int]]:
    """Keep other commands out, and wait for the runs of a killed one to save. Yields files for ours to hold."""
    with run_folder.claimed(out_dir), open(out_dir / RUNS_LOCK, "ab") as file:
        if os.name != "posix":
            yield []
            return
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # children share it, so it lasts as they do
        except BlockingIOError:
            say("waiting for the runs of an earlier command to save and stop")
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            pass  # this file system has no locks, which run_folder.claimed has said
        yield [file.fileno()]


def choose_threads(runs: Sequence[Run], asked: int, usual: int) -> None:
    """The count never depends on --jobs. A run that has begun keeps its own, and later runs follow it."""
    begun = max(run.threads for run in runs)
    for run in runs:
        run.threads = run.threads or asked or begun or usual or 1


def _watch(runs: Sequence[Run], later: Sequence[float], place: Machine | Cluster, pace: Pace) -> None:
    """Until each run has `finished` or a `failure`. A signal ends the program."""
    left, began, total = list(runs), time.monotonic() - pace.seconds, pace.runs + len(runs) + len(later)
    bar = tqdm(total=total, initial=pace.runs, bar_format=BAR, leave=False, disable=None)
    with _stop_signals() as signals, bar:
        while left:
            ended = place.wait()
            if signals:
                say(place.farewell)
                place.close()
                sys.exit(128 + signals[0])
            for run in ended:
                left.remove(run)
                log = f" (see {run.folder / LOG})" * (run.folder / LOG).exists()
                say(f"{run.folder.name}: " + ("finished" if run.finished else f"failed: {run.failure}{log}"))
                pace.runs, pace.work = pace.runs + 1, pace.work + run.finished * _size(run)
            pace.seconds = time.monotonic() - began
            if any(run.finished for run in ended) and (left or later):
                halves = sum(map(_size, place.running)) / 2
                work = sum(map(_size, left)) + sum(budget or _size(runs[0]) for budget in later) - halves
                clock = tqdm.format_interval(work * pace.seconds / (pace.work + halves))
                say(f"{total - pace.runs} of {total} runs to go, about {clock} left")
            if not bar.disable:
                bar.n = pace.runs
                bar.set_postfix_str("".join(run.last_lines()[-1] for run in place.running[:1]))


def _size(run: Run) -> float:
    return run.facts.get("max_flops") or 1.0


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Yields a list that gets the number of each signal that asks us to stop."""
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as cleanup:
        for name in "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1":
            number = getattr(signal, name, None)  # Windows has only the first two
            if number and signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                cleanup.callback(signal.signal, number, signal.signal(number, handle))
        yield received
