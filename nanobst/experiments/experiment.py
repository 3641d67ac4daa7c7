"""The names that an experiment file sets. This file imports no torch, so that --help comes at once."""

from dataclasses import dataclass
from typing import Any

from nanobst.keys import key

USUAL_SEEDS = tuple(range(6))


@dataclass(frozen=True, kw_only=True)
class Experiment:
    experiment: str = key("", "a .py file that sets `arms` and any of these flags", heading="An experiment")
    config: Any = key("", "a config file for every arm, or a list of them")
    keys: dict | None = key(None, "KEY=VALUE of train.py for every arm; repeat the flag for several")
    arms: dict | None = key(None, "each arm's name and keys, in the file; or else --vary gives the arms")
    tune: dict | None = key(None, "KEY=A,B,...: an arm tunes those that it has; repeat the flag for several")
    trials: int = key(4, "tuning runs for each arm and budget; 0 = no tuning", least=0)
    tune_once: bool = key(False, "tune at the smallest budget alone, and keep those keys for the others")
    budgets: tuple[float, ...] = key((), "values of max_flops; left out, the config ends a run", least=1)
    baseline: str = key("", "the arm that the others are compared with; left out, the first")
    metric: str = key("", "a score without its val_; left out, accuracy or else the next-token loss")
    higher_is_better: bool | None = key(None, "for that score; None = only for an accuracy")
