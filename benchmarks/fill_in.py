"""What each way to fill in the middle learns in equal time. It trains a model for each, so it is not part of bench.py.

python -m benchmarks.fill_in --text=stories.txt [--seconds=180] [--variants=lean,paper] [--seed=0]
"""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import evaluate_fill_in
import nanobst
from benchmarks.timing import shipped
from nanobst.config import Config
from nanobst.errors import UserError, run_script
from nanobst.keys import key, keys_of
from nanobst.overrides import read_overrides

PAPER = {name: spec.default for name, spec in keys_of(Config).items() if name.startswith("bst_")}
FILLING_KEYS = ("bst_told_gaps", "bst_near_pair_share", "bst_open_goal_share")
# Each changes these keys of config/fill_in_cpu.py.
VARIANTS: dict[str, dict[str, Any]] = {
    "lean": {},
    "leaner": {"bst_head_width": 128, "bst_inner_pair_share": 0.375, "bst_near_pair_share": 0.3125},
    "not_near": {"bst_near_pair_share": 0.0, "bst_inner_previous_share": 1.0},
    "full": {name: value for name, value in PAPER.items() if name not in FILLING_KEYS},
    "paper": PAPER,
    "fim": {"use_bst": False, "gpt_mode": "fim", "goal_range": (0, 48)},
}
SHOWN = ("step", "val_accuracy", "val_loss_next_token", "middle_loss", "last_tokens_loss", "generated_tokens")


@dataclass(frozen=True)
class Settings:
    text: str = key("", "documents to train config/fill_in_cpu.py on")
    seconds: float = key(180.0, "training time of each model", least=1)
    variants: tuple[str, ...] = key(tuple(VARIANTS), "the ones to train")
    seed: int = key(0, "of every run", least=0)
    out_dir: str = key("out-fill-in-table", "each run goes in a folder under it, and replaces an earlier one")


def report(label: dict[str, Any], config: str, keys: dict[str, Any]) -> None:
    """Train a shipped config for `max_seconds`, score its fill-ins if it is on text, and print a line of JSON."""
    untimed = {name: x for name, x in shipped(config).items() if name not in ("max_flops", "lr_decay_iters")}
    keys = keys | dict(max_iters=10**9, eval_interval=0, compile=False, print_samples=False, overwrite=True)
    with redirect_stdout(sys.stderr):
        metrics = nanobst.train(untimed, **keys)
        metrics |= evaluate_fill_in.main([f"--checkpoint={keys['out_dir']}"]) if "dataset" in keys else {}
    shown = {name: round(x, 3) for name, x in metrics.items() if name.startswith(SHOWN)}
    print(json.dumps(label | shown), flush=True)


def main(argv: list[str]) -> None:
    settings = Settings(**read_overrides(Settings, argv, __doc__))
    if not settings.text:
        raise UserError("this needs a text to train on; pass --text=PATH")
    if unknown := set(settings.variants) - VARIANTS.keys():
        raise UserError(f"there is no variant {min(unknown)}; choose from {', '.join(VARIANTS)}")
    keys = dict(dataset=settings.text, seed=settings.seed, max_seconds=settings.seconds)
    for name in settings.variants:
        folder = f"{settings.out_dir}/{name},seed={settings.seed}"
        report({"variant": name}, "fill_in_cpu", VARIANTS[name] | keys | {"out_dir": folder})


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
