"""The time in which config/speedrun_cpu.py reaches nanochat's loss, as a share of config/text_cpu.py's run."""

import statistics
from collections.abc import Callable
from time import process_time
from typing import Any

import torch

from benchmarks.steps import make_model, one_pass
from benchmarks.timing import Figure, Setup, median_of, one_thread
from nanobst.batch import Batch
from nanobst.config import Config
from nanobst.overrides import read_overrides
from nanobst.training.optimizers import build_optimizers

# The runs of docs/speedrun.md: each config's steps, and the vocabulary and mean length of its stories.
STEPS = {"text_cpu": 290, "speedrun_cpu": 160}
VOCAB_SIZE, DOCUMENT_TOKENS = 1024, 290


def _step(name: str, keys: dict[str, Any]) -> Callable[[], float]:
    """A function that makes one update, and gives the CPU seconds that it took."""
    given = read_overrides(Config, [f"config/{name}.py"])
    config = Config(vocab_size=VOCAB_SIZE, eos_id=0, **given | keys)
    shape, generator = (config.batch_size, config.block_size + 1), torch.Generator().manual_seed(0)
    tokens = torch.randint(1, VOCAB_SIZE, shape, generator=generator)
    tokens[torch.rand(shape, generator=generator) < 1 / DOCUMENT_TOKENS] = config.eos_id
    model = make_model(config, torch.device("cpu"))
    backward = one_pass(model, Batch(tokens, torch.ones_like(tokens[:, 1:], dtype=torch.bool)), torch.float32)
    optimizers = build_optimizers(model, config)

    def run() -> float:
        started = process_time()
        backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.grad_clip, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
        return process_time() - started

    return run


def speedrun(setup: Setup, rounds: int = 30, **keys: Any) -> dict[str, Figure]:
    """On one thread, whose CPU time holds no waiting. The two take turns, so that a busy moment hurts both."""
    steps = [_step(name, keys) for name in STEPS]
    with one_thread():
        times = [[step() for step in steps] for _ in range(2 + rounds)][2:]
    ratios = [ours / theirs for theirs, ours in times]
    shares = [ratio * STEPS["speedrun_cpu"] / STEPS["text_cpu"] for ratio in ratios]
    seconds = dict(zip(STEPS, map(statistics.median, zip(*times, strict=True)), strict=True))
    figure = median_of(shares, steps=STEPS, step_seconds=seconds, step_ratio=statistics.median(ratios))
    return {"speedrun_time_vs_text_cpu": figure}
