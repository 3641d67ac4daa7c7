"""What every benchmark uses: its setup, its result, a fair race, and runs of train.py."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from nanobst.checkpoint.metrics_file import read_rows
from nanobst.paths import checkout_root

Contender = Callable[[], object]
UNSAVED = dict(save_last_checkpoint=False, save_best_checkpoint=False)


class Skipped(Exception):
    """The benchmark cannot run here; the message says what it lacks."""


@dataclass
class Setup:
    device: torch.device
    text: Path | None  # a local Tiny Shakespeare
    scratch: Path
    seeds: int = 1  # of the benchmarks that train to a loss
    before: str = ""  # another checkout
    keys: dict[str, Any] = field(
        default_factory=dict
    )  # for every model and run, so that tests can shrink them


@dataclass
class Figure:
    value: float
    spread: tuple[float, float] | None = None  # lowest and highest of the rounds
    details: dict[str, Any] = field(default_factory=dict)


Figures = dict[str, Figure]


def ratio(tops: Sequence[float], bottoms: Sequence[float], **details: Any) -> Figure:
    """The median over the rounds, in each of which both were measured."""
    ratios = [top / bottom for top, bottom in zip(tops, bottoms, strict=True)]
    details |= {"medians": [statistics.median(tops), statistics.median(bottoms)]}
    return Figure(statistics.median(ratios), (min(ratios), max(ratios)) if ratios[1:] else None, details)


def seconds(function: Contender, clock: Callable[[], float] | None = None) -> float:
    clock, wait = (
        clock or perf_counter,
        torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None,
    )
    wait()
    start = clock()
    function()
    wait()
    return clock() - start


def take_turns(
    contenders: Sequence[Contender], rounds: int, warmup: int, **how: Any
) -> list[Sequence[float]]:
    """Each contender's seconds in every round. They take turns, so that a busy moment hurts all."""
    times = [[seconds(run, **how) for run in contenders] for _ in range(warmup + rounds)][warmup:]
    return list(zip(*times, strict=True))


def race(top: Contender, bottom: Contender, rounds: int = 5, warmup: int = 1, **details: Any) -> Figure:
    """The first one's time over the second's."""
    return ratio(*take_turns([top, bottom], rounds, warmup), **details)


def fastest(contenders: dict[Any, Contender]) -> Any:
    """The key of the quickest, so that a rival runs at its own best settings. The best three run twice."""
    first = {key: seconds(run) for key, run in contenders.items()}
    best = sorted(first, key=first.__getitem__)[:3]
    return min(best, key=lambda key: min(first[key], seconds(contenders[key])))


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def run_python(*arguments: object, ranks: int = 0) -> str:
    """The stdout of a fresh Python, started in the checkout. With `ranks`, torchrun starts that many."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] if ranks else []
    env = os.environ | ({"OMP_NUM_THREADS": "1"} if ranks else {})
    command = [sys.executable, *launcher, *map(str, arguments)]
    done = subprocess.run(command, cwd=checkout_root(), env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def flags(setup: Setup, **keys: Any) -> list[str]:
    keys = {"out_dir": setup.scratch / "run", "device": setup.device} | keys | setup.keys
    return [f"--{name}={value}" for name, value in keys.items()]


def brief_run(setup: Setup, *configs: str, ranks: int = 0, **keys: Any) -> str:
    """The stdout of a train.py that logs each step, and validates and saves as little as it can."""
    brief = dict(max_iters=30, log_interval=1, eval_interval=0, eval_iters=1, print_samples=False)
    brief |= UNSAVED | {"overwrite": "init_from" not in keys}
    return run_python("train.py", *configs, *flags(setup, **brief | keys), ranks=ranks)


def logged(setup: Setup, column: str) -> list[float]:
    """Of the latest run, from step 10 on, when compiling is over."""
    return [float(row[column]) for row in read_rows(setup.scratch / "run/metrics.csv")[10:]]
