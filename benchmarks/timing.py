"""What every benchmark uses: its setup, its result, a fair race, and runs of train.py."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from nanobst.checkpoint.metrics_file import read_rows
from nanobst.config import Config
from nanobst.overrides import read_overrides
from nanobst.paths import checkout_root

Contender = Callable[[], object]
Measure = Callable[[], float]
UNSAVED = dict(save_last_checkpoint=False, save_best_checkpoint=False)
GPT2: dict[str, Any] = dict(arch="gpt2", bias=True, gelu="tanh", vocab_size=50257, eos_id=50256)


class Skipped(Exception):
    """The benchmark cannot run here; the message says what it lacks."""


@dataclass
class Setup:
    device: torch.device
    text: Path | None  # a local Tiny Shakespeare
    scratch: Path
    seeds: int = 1  # of the benchmarks that train to a loss
    before: str = ""  # another checkout
    keys: dict[str, Any] = field(default_factory=dict)  # with these, tests shrink every model and run

    def flags(self, **keys: Any) -> list[str]:
        keys = {"out_dir": self.scratch / "run", "device": self.device} | keys | self.keys
        return [f"--{name}={value}" for name, value in keys.items()]

    def brief_run(self, *configs: str, ranks: int = 0, **keys: Any) -> str:
        """The stdout of a train.py that logs each step, and validates and saves as little as it can."""
        brief = dict(max_iters=30, log_interval=1, eval_interval=0, eval_iters=1, print_samples=False)
        brief |= UNSAVED | {"overwrite": "init_from" not in keys}
        return run_python("train.py", *configs, *self.flags(**brief | keys), ranks=ranks)

    def logged(self, column: str) -> list[float]:
        """Of the latest run, from step 10 on, when compiling is over."""
        return [float(row[column]) for row in read_rows(self.scratch / "run/metrics.csv")[10:]]

    def step_seconds(self) -> list[float]:
        return [end - start for start, end in pairwise(self.logged("seconds"))]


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


def seconds(function: Contender, clock: Measure | None = None) -> float:
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (clock or perf_counter)()

    start = now()
    function()
    return now() - start


def take_turns(measures: Sequence[Measure], rounds: int, warmup: int = 0) -> list[Sequence[float]]:
    """What each gives in every round. They take turns, so that a busy moment hurts all."""
    results = [[measure() for measure in measures] for _ in range(warmup + rounds)]
    return list(zip(*results[warmup:], strict=True))


def race(top: Contender, bottom: Contender, rounds: int = 5, warmup: int = 1, **details: Any) -> Figure:
    """The first one's time over the second's."""
    return ratio(*take_turns([partial(seconds, top), partial(seconds, bottom)], rounds, warmup), **details)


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


def shipped(name: str) -> dict[str, Any]:
    return dict(read_overrides(Config, [str(checkout_root() / f"config/{name}.py")]))
