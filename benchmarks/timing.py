"""What every benchmark uses: its setup, its result, and a fair race between two contenders."""

import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from nanobst import hardware
from nanobst.hardware import synchronize
from nanobst.paths import checkout_root


class Skipped(Exception):
    """The benchmark cannot run here; the message says what it lacks."""


@dataclass
class Setup:
    device: torch.device
    text: Path | None  # a local Tiny Shakespeare
    scratch: Path
    seeds: int = 1  # of the benchmarks that train to a loss
    before: str = ""  # another checkout


@dataclass
class Figure:
    value: float
    spread: tuple[float, float] | None = None  # lowest and highest of the rounds
    details: dict[str, Any] = field(default_factory=dict)


def seconds(function: Callable[[], object]) -> float:
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    synchronize(device)
    start = time.perf_counter()
    function()
    synchronize(device)
    return time.perf_counter() - start


def median_of(values: Sequence[float], **details: Any) -> Figure:
    return Figure(statistics.median(values), (min(values), max(values)), details)


def _take_turns(
    contenders: Sequence[Callable[[], object]], rounds: int, warmup: int
) -> list[Sequence[float]]:
    """Each contender's seconds in every round. They take turns, so that a busy moment hurts all."""
    times = [[seconds(run) for run in contenders] for _ in range(warmup + rounds)][warmup:]
    return list(zip(*times, strict=True))


def processes_take_turns(starts: Sequence[Callable[[], subprocess.Popen]], turn: float = 0.5) -> list[float]:
    """The seconds that each whole command takes. One runs while the others are paused, as a machine's speed wanders."""
    processes: dict[int, subprocess.Popen] = {}
    spent, going = [0.0] * len(starts), list(range(len(starts)))
    try:
        while going:
            number, began = going.pop(0), time.perf_counter()
            process = processes[number] = processes.get(number) or starts[number]()
            process.send_signal(signal.SIGCONT)
            try:
                if status := process.wait(turn):
                    raise subprocess.CalledProcessError(status, process.args)
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGSTOP)
                going.append(number)
            spent[number] += time.perf_counter() - began
    finally:
        for process in processes.values():
            process.kill()
    return spent


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _time_ratio(slow: Sequence[float], fast: Sequence[float]) -> Figure:
    ratios = [a / b for a, b in zip(slow, fast, strict=True)]
    return median_of(ratios, slow_seconds=statistics.median(slow), fast_seconds=statistics.median(fast))


def race(slow: Callable[[], object], fast: Callable[[], object], rounds: int = 5, warmup: int = 1) -> Figure:
    """Slow time over fast time."""
    return _time_ratio(*_take_turns([slow, fast], rounds, warmup))


def race_rivals(
    rivals: dict[str, Callable[[], object]], ours: Callable[[], object], rounds: int, warmup: int
) -> dict[str, Figure]:
    """Each rival's time over ours. We run once a round, after the first rival, and so next to each of two."""
    first, *others = rivals.values()
    times = _take_turns([first, ours, *others], rounds, warmup)
    our_times = times.pop(1)
    return {name: _time_ratio(theirs, our_times) for name, theirs in zip(rivals, times, strict=True)}


def fastest(contenders: dict[Any, Callable[[], object]]) -> Any:
    """The key of the quickest contender: a baseline runs at its own best settings. The best three run twice."""
    if len(contenders) == 1:
        return next(iter(contenders))
    first = {key: seconds(run) for key, run in contenders.items()}
    best = sorted(first, key=first.__getitem__)[:3]
    return min(best, key=lambda key: min(first[key], seconds(contenders[key])))


def peak_memory() -> int:
    """This process's peak resident bytes so far."""
    return hardware.peak_memory(torch.device("cpu"))


def run_python(*arguments: object) -> str:
    """The stdout of a fresh Python, started in the checkout."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=checkout_root(), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return done.stdout
