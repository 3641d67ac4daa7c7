"""What each bst_pairs_per_token buys in equal wall time. It trains a model for each, so it is not part of bench.py.

python -m benchmarks.pair_draw --text=stories.txt [--seconds=120] [--pairs=[1,2,4,8,0]]
"""

import json
import math
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from typing import Any

import evaluate_fill_in
import train
from nanobst.config import Config
from nanobst.errors import run_script
from nanobst.keys import key
from nanobst.overrides import read_overrides
from nanobst.training.optimizers import parameter_groups


@dataclass(frozen=True)
class Settings:
    text: str = key(
        "", "documents to train config/text_cpu.py on; left out, config/stargraph_cpu.py's graphs"
    )
    seconds: float = key(120.0, "training time of each model", least=1)
    pairs: tuple[int, ...] = key((1, 2, 4, 8, 0), "the values to try; 0 is all pairs", least=0)


@dataclass
class Clock:
    """A callback that runs the cosine, and then stops the run, by the clock."""

    seconds: float
    rate: float
    started: float = 0.0

    def on_train_batch_end(self, optimizers: list[Any], **_: Any) -> None:
        self.started = self.started or time.monotonic()
        done = (time.monotonic() - self.started) / self.seconds
        for group in parameter_groups(optimizers):
            group["lr"] = self.rate * (0.525 + 0.475 * math.cos(math.pi * min(done, 1)))
        if done >= 1:
            signal.raise_signal(signal.SIGTERM)


def measure(settings: Settings, pairs: int, folder: str) -> dict[str, float]:
    keys = read_overrides(Config, ["config/text_cpu.py" if settings.text else "config/stargraph_cpu.py"])
    keys |= {"dataset": settings.text} if settings.text else {}
    keys |= dict(out_dir=folder, use_bst=True, bst_pairs_per_token=pairs, max_iters=10**9, eval_interval=0)
    keys |= dict(
        decay_lr=False, callbacks=[Clock(settings.seconds, keys["learning_rate"])], print_samples=False
    )
    with ExitStack() as cleanup:
        train.launch(keys, train.join_ranks(Config()), cleanup)
    metrics = train.main([f"--out_dir={folder}", "--init_from=resume", "--eval_only"])
    if not settings.text:
        return {name: metrics[name] for name in ("step", "val_accuracy")}
    metrics |= evaluate_fill_in.main([f"--checkpoint={folder}"])
    wanted = (
        "step",
        "val_loss_next_token",
        "middle_loss",
        "last_tokens_loss",
        "stop_rate",
        "generated_tokens",
    )
    return {name: value for name, value in metrics.items() if name.startswith(wanted)}


def main(argv: list[str]) -> None:
    settings = Settings(**read_overrides(Settings, argv, __doc__))
    for pairs in settings.pairs:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            row = measure(settings, pairs, folder)
        print(json.dumps({"bst_pairs_per_token": pairs, **row}), flush=True)


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
