"""Preparing and loading data: the rate beside tiktoken's, memory as the input grows, the loader's cost."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import numpy as np

import train
from benchmarks.timing import Figure, Setup, Skipped, median_of, run_python, seconds
from nanobst.checkpoint.metrics_file import read_rows
from nanobst.config import Config
from nanobst.data import feed
from nanobst.data.datasets import load_dataset
from nanobst.errors import UserError
from nanobst.ingest.writing import cores
from nanobst.overrides import read_overrides
from nanobst.tokenizer.kinds import EOS, TiktokenTokenizer, load_tokenizer

DOCUMENT_CHARS = 4000

# A fresh process without torch, so that its peak memory is that of preparing.
PREPARE = """
import json, pathlib, resource, sys, time
from data.prepare import main
start = time.perf_counter()
main(sys.argv[1:])
seconds, status = time.perf_counter() - start, pathlib.Path("/proc/self/status")
if status.exists():
    peak = 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
else:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps([seconds, peak]))
"""


def _text(setup: Setup) -> str:
    """About 1 MB of English: Tiny Shakespeare, or else Python's own manual."""
    return setup.text.read_text(encoding="utf-8") if setup.text else "".join(topics.values())


def _prepare(setup: Setup, unit: bytes, repeats: int) -> tuple[float, int]:
    """Seconds and peak bytes to prepare a file of `unit` over and over."""
    path = setup.scratch / "input.txt"
    with open(path, "wb") as file:
        file.writelines([unit] * repeats)
    options = [f"--out={setup.scratch / 'prepared'}", "--tokenizer=gpt2"]
    return tuple(json.loads(run_python("-c", PREPARE, path, *options)))


def preparing(setup: Setup, megabytes: int = 500) -> dict[str, Figure]:
    """The rate is taken on a tenth of `megabytes`, in rounds, and the memory is that at all of it over a tenth's."""
    try:
        tokenizer = load_tokenizer("gpt2")
    except UserError as error:
        raise Skipped(str(error)) from None
    assert isinstance(tokenizer, TiktokenTokenizer)
    text = _text(setup)
    documents = [text[at : at + DOCUMENT_CHARS] for at in range(0, len(text), DOCUMENT_CHARS)]
    marked, one_line = "".join(d + EOS for d in documents).encode(), text.replace("\n", " ").encode()
    repeats = max(round(megabytes * 1e6 / len(marked) / 10), 1)

    def with_tiktoken() -> None:  # it starts from memory and keeps nothing; we read, split and write too
        for first in range(0, repeats, 5):
            tokenizer.encoding.encode_ordinary_batch(documents * min(5, repeats - first), num_threads=cores())

    tokenizer.encode("warm up")
    rounds = [(seconds(with_tiktoken), *_prepare(setup, marked, repeats)) for _ in range(3)]
    theirs, ours, peak = np.median(rounds, axis=0).tolist()
    details = dict(
        megabytes=len(marked) * repeats / 1e6, seconds=ours, tiktoken_seconds=theirs, cores=cores()
    )
    figures = {"prepare_vs_tiktoken": median_of([a / b for a, b, _ in rounds], **details)}
    for key, unit, small in (
        ("prepare_memory_ratio", marked, peak),
        ("prepare_one_line_memory_ratio", one_line, _prepare(setup, one_line, repeats)[1]),
    ):
        large = _prepare(setup, unit, 10 * repeats)[1]
        figures[key] = Figure(large / small, details={"peak_bytes": large, "peak_bytes_at_a_tenth": small})
    return figures


def first_batch(setup: Setup) -> dict[str, Figure]:
    """From opening a token file to its first batch: 100 GB over 10 MB. Both are sparse, and new each time."""

    def timed(size: int) -> float:
        path = setup.scratch / "tokens.bin"
        path.unlink(missing_ok=True)
        try:
            with open(path, "wb") as file:
                file.truncate(size)
        except OSError as error:
            raise Skipped(f"{setup.scratch} cannot hold a sparse file of 100 GB: {error.strerror}") from None
        config = Config(dataset=str(path), vocab_size=1000)
        return seconds(lambda: load_dataset(config).train.training_rows(0, np.arange(config.batch_size)))

    times = [(timed(10**11), timed(10**7)) for _ in range(10)][1:]
    large, small = np.median(times, axis=0).tolist()
    ratios = [a / b for a, b in times]
    return {"first_batch_ratio": median_of(ratios, seconds_at_100_gb=large, seconds_at_10_mb=small)}


def slow_rows(setup: Setup) -> dict[str, Figure]:
    """What Countdown's rows take from the training process, as a share of a step of config/countdown_cpu.py.

    That is the training thread's wait for them, and the time for which another thread of it holds Python's lock.
    """
    argv = [
        "config/countdown_cpu.py",
        f"--device={setup.device}",
        f"--out_dir={setup.scratch}",
        "--overwrite",
    ]
    argv += [
        "--max_flops=0",
        "--max_iters=60",
        "--eval_interval=0",
        "--eval_iters=1",
        "--print_samples=False",
    ]
    steps, make = train.training_steps, feed.batches

    def share(*flags: str) -> float:
        spent, clock = [0.0], []

        def planned(*given: Any) -> list[feed.Planned]:
            started, passes = time.thread_time(), list(make(*given))
            spent[0] += time.thread_time() - started
            return passes

        def awaited(*given: Any) -> Iterator[Any]:
            ahead = steps(*given)
            while True:
                started, step = time.perf_counter(), next(ahead)
                spent[0] += time.perf_counter() - started
                clock.append((time.perf_counter(), spent[0]))
                yield step

        with (
            patch.object(train, "training_steps", awaited),
            patch.object(feed, "batches", planned),
            redirect_stdout(sys.stderr),
        ):
            train.main([*argv, *flags])
        whole, on_rows = np.subtract(clock[-1], clock[10])
        return float(on_rows / whole)

    return {"rows_share_of_step": Figure(share(), details={"with_no_workers": share("--data_workers=0")})}


def loading(setup: Setup) -> dict[str, Figure]:
    """Reading a step's windows, as a share of a step of config/text_cpu.py."""
    path, folder = setup.scratch / "text.txt", setup.scratch / "run"
    path.write_text(_text(setup), encoding="utf-8")
    run_python("data/prepare.py", path, f"--out={setup.scratch / 'prepared'}")
    arguments = f"config/text_cpu.py --device={setup.device} --max_iters=40 --log_interval=1 --eval_iters=1"
    argv = [*arguments.split(), f"--dataset={setup.scratch / 'prepared'}", f"--out_dir={folder}"]
    with redirect_stdout(sys.stderr):
        train.main(argv)
    config = Config(**read_overrides(Config, argv))
    rates = [float(row["tokens_per_sec"]) for row in read_rows(folder / "metrics.csv")[10:]]
    step = config.sequences_per_step * config.block_size / float(np.median(rates))
    split, steps = load_dataset(config).train, np.arange(100 * config.sequences_per_step).reshape(100, -1)
    reads = [seconds(lambda: [split.training_rows(config.seed, n) for n in steps]) / 100 for _ in range(5)]
    return {"loader_share_of_step": median_of([read / step for read in reads], step_seconds=step)}
