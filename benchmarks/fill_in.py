"""What each way to fill in the middle learns in equal time. It trains a model for each, so it is not part of bench.py.

python -m benchmarks.fill_in --text=stories.txt [--seconds=180] [--variants=lean,paper] [--seed=0]
"""

import json
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import evaluate_fill_in
import train
from nanobst.config import Config
from nanobst.errors import UserError, run_script
from nanobst.keys import key, keys_of
from nanobst.overrides import read_overrides
from nanobst.paths import checkout_root

PAPER = {name: spec.default for name, spec in keys_of(Config).items() if name.startswith("bst_")}
FILLING_KEYS = ("bst_told_gaps", "bst_near_pair_share", "bst_open_goal_share")
FULL = {name: value for name, value in PAPER.items() if name not in FILLING_KEYS}
# Each changes these keys of config/fill_in_cpu.py.
VARIANTS: dict[str, dict[str, Any]] = {
    "lean": {},
    "leaner": {"bst_head_width": 128, "bst_inner_pair_share": 0.375, "bst_near_pair_share": 0.3125},
    "not_near": {"bst_near_pair_share": 0.0, "bst_inner_previous_share": 1.0},
    "full": FULL,
    "paper": PAPER,
    "fim": {"use_bst": False, "gpt_mode": "fim", "goal_range": (0, 48)},
}


@dataclass(frozen=True)
class Settings:
    text: str = key("", "documents to train config/fill_in_cpu.py on")
    seconds: float = key(180.0, "training time of each model", least=1)
    variants: tuple[str, ...] = key(tuple(VARIANTS), "the ones to train")
    seed: int = key(0, "of every run", least=0)
    out_dir: str = key(
        "out-fill-in-table", "each run goes in a folder under this one, and replaces an earlier one"
    )


def measure(settings: Settings, variant: str) -> dict[str, float]:
    folder = Path(settings.out_dir) / f"{variant},seed={settings.seed}"
    keys = read_overrides(Config, [str(checkout_root() / "config/fill_in_cpu.py")]) | VARIANTS[variant]
    keys |= dict(dataset=settings.text, seed=settings.seed, out_dir=str(folder), overwrite=True)
    keys |= dict(max_flops=0, max_seconds=settings.seconds, eval_interval=0, compile=False)
    with ExitStack() as cleanup:
        metrics = train.launch(keys, train.join_ranks(Config()), cleanup)
    metrics |= evaluate_fill_in.main([f"--checkpoint={folder}", "--max_new_tokens=1"])
    wanted = ("step", "val_loss_next_token", "middle_loss", "last_tokens_loss")
    return {name: round(value, 3) for name, value in metrics.items() if name.startswith(wanted)}


def main(argv: list[str]) -> None:
    settings = Settings(**read_overrides(Settings, argv, __doc__))
    if not settings.text:
        raise UserError("this needs a text to train on; pass --text=PATH")
    if unknown := set(settings.variants) - VARIANTS.keys():
        raise UserError(f"there is no variant {min(unknown)}; choose from {', '.join(VARIANTS)}")
    for variant in settings.variants:
        with redirect_stdout(sys.stderr):
            row = measure(settings, variant)
        print(json.dumps({"variant": variant, **row}), flush=True)


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
