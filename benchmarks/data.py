"""Preparing and loading data: the rate beside tiktoken's, memory as the input grows, the loader's cost."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pydoc_data.topics import topics
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np

import train
from benchmarks.timing import Figure, Figures, Setup, Skipped, ratio, run_python, seconds, shipped, take_turns
from nanobst.config import Config
from nanobst.data import feed
from nanobst.data.datasets import load_dataset
from nanobst.errors import UserError
from nanobst.hardware import cores
from nanobst.tokenizer.base import EOS
from nanobst.tokenizer.kinds import load_tokenizer

DOCUMENT_CHARS = 4000
# A fresh process without torch, so that its peak memory is that of preparing.
PREPARE = """
import pathlib, sys, time
from data.prepare import main
start = time.perf_counter()
main(sys.argv[1:])
peak = pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
print([time.perf_counter() - start, 1024 * int(peak)])
"""


def english(setup: Setup) -> str:
    """About 1 MB: Tiny Shakespeare, or else Python's own manual."""
    return setup.text.read_text(encoding="utf-8") if setup.text else "".join(topics.values())


def preparing(setup: Setup, megabytes: int = 500) -> Figures:
    """The rate is taken on a tenth of `megabytes`, in rounds, and the memory is that at all of it over a tenth's."""
    if sys.platform != "linux":
        raise Skipped("it reads its memory from Linux's /proc")
    try:
        tokenizer: Any = load_tokenizer("gpt2")
    except UserError as error:
        raise Skipped(str(error)) from None
    text = english(setup)
    documents = [text[at : at + DOCUMENT_CHARS] for at in range(0, len(text), DOCUMENT_CHARS)]
    unit = "".join(document + EOS for document in documents).encode()
    repeats = max(round(megabytes * 1e6 / len(unit) / 10), 1)

    def ours(repeats: int) -> list[float]:  # seconds and peak bytes
        (path := setup.scratch / "input.txt").write_bytes(unit * repeats)
        out = setup.scratch / "prepared"
        return json.loads(run_python("-c", PREPARE, path, f"--out={out}", "--tokenizer=gpt2"))

    def with_tiktoken() -> None:  # it starts from memory and keeps nothing; we read, split and write too
        for first in range(0, repeats, 5):
            tokenizer.encoding.encode_ordinary_batch(documents * min(5, repeats - first), num_threads=cores())

    tokenizer.encode("warm up")
    theirs, our_times, peaks = zip(*[(seconds(with_tiktoken), *ours(repeats)) for _ in range(3)], strict=True)
    memory = ratio([ours(10 * repeats)[1]], [median(peaks)])
    return {"prepare_vs_tiktoken": ratio(theirs, our_times), "prepare_memory_ratio": memory}


def first_batch(setup: Setup) -> Figures:
    """From opening a token file to its first batch: 100 GB over 10 MB. Both are sparse, and new each time."""

    def timed(size: int) -> float:
        (path := setup.scratch / "tokens.bin").unlink(missing_ok=True)
        with open(path, "wb") as file:
            file.truncate(size)
        config = Config(dataset=str(path), vocab_size=1000)
        return seconds(lambda: load_dataset(config).train.training_rows(0, np.arange(config.batch_size)))

    large, small = take_turns([lambda: timed(10**11), lambda: timed(10**7)], rounds=9, warmup=1)
    return {"first_batch_ratio": ratio(large, small)}


def loading(setup: Setup) -> Figures:
    """Reading a step's windows, as a share of a step of config/text_cpu.py."""
    text, prepared = setup.scratch / "text.txt", setup.scratch / "prepared"
    text.write_text(english(setup), encoding="utf-8")
    run_python("data/prepare.py", text, f"--out={prepared}")
    setup.brief_run("config/text_cpu.py", dataset=prepared, max_iters=40)
    config = replace(Config(**shipped("text_cpu") | setup.keys), dataset=str(prepared))
    split, steps = load_dataset(config).train, np.arange(100 * config.sequences_per_step).reshape(100, -1)
    reads = [seconds(lambda: [split.training_rows(config.seed, n) for n in steps]) / 100 for _ in range(5)]
    return {"loader_share_of_step": ratio(reads, 5 * [median(setup.step_seconds())])}


def slow_rows(setup: Setup) -> Figures:
    """What Countdown's rows take from the training process, as a share of a step of config/countdown_cpu.py.

    That is the training thread's wait for them, and the time for which another thread of it holds Python's lock.
    """
    keys = dict(max_flops=0, max_iters=60, eval_interval=0, eval_iters=1, print_samples=False, overwrite=True)
    steps, make = train.training_steps, feed.batches

    def share(**more: Any) -> float:
        spent, clock = [], []

        def planned(*given: Any) -> list[Any]:
            started, passes = time.thread_time(), list(make(*given))
            spent.append(time.thread_time() - started)
            return passes

        def awaited(*given: Any) -> Iterator[Any]:
            ahead = steps(*given)
            while True:
                started, step = time.perf_counter(), next(ahead)
                spent.append(time.perf_counter() - started)
                clock.append((time.perf_counter(), sum(spent)))
                yield step

        with patch.object(train, "training_steps", awaited), patch.object(feed, "batches", planned):
            train.main(["config/countdown_cpu.py", *setup.flags(**keys, **more)])
        whole, on_rows = np.subtract(clock[-1], clock[10])
        return float(on_rows / whole)

    with redirect_stdout(sys.stderr):
        return {"rows_share_of_step": Figure(share(), details={"with_no_workers": share(data_workers=0)})}


BENCHMARKS = [preparing, first_batch, loading, slow_rows]
