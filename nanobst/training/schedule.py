"""How long a run is, in steps, epochs or a budget, and fitting the learning-rate schedule to that."""

import inspect
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from nanobst.config import Config
from nanobst.data.datasets import Dataset
from nanobst.errors import UserError, say, warn
from nanobst.training.progress import Progress

FITTED_KEYS = ("warmup_iters", "lr_decay_iters", "min_lr")  # unless the user sets them


def last_step(config: Config, dataset: Dataset, progress: Progress) -> int:
    """max_iters, or the end of epoch max_epochs if that comes first."""
    if not config.max_epochs:
        return config.max_iters
    remaining = max(config.max_epochs * dataset.train.size - progress.sequences, 0)
    return min(config.max_iters, progress.step - (-remaining // config.sequences_per_step))


def _budgets(config: Config) -> dict[str, float]:
    limits = {"flops": config.max_flops, "tokens": config.max_tokens, "seconds": config.max_seconds}
    return {name: limit for name, limit in limits.items() if limit}


def budget_spent(config: Config, progress: Progress) -> float:
    """The used share of the budget that is nearest to its end; 0 if there is none."""
    return max((progress.spent()[name] / limit for name, limit in _budgets(config).items()), default=0.0)


def expected_last_step(config: Config, dataset: Dataset, progress: Progress) -> int:
    """Under a budget, this takes the steps to come to cost what those so far did."""
    last, spent = last_step(config, dataset, progress), budget_spent(config, progress)
    return min(last, max(progress.step, math.ceil(progress.step / spent - 1e-6))) if spent else last


def sized_by_budget(config: Config, dataset: Dataset, progress: Progress) -> Config:
    """The config for this step's rate. A budget's last step is not known in advance, so it is fitted as we go."""
    if not _budgets(config):
        return config
    last = expected_last_step(config, dataset, progress)
    warmup = _default_warmup(last) if "warmup_iters" in progress.fitted else config.warmup_iters
    return replace(config, lr_decay_iters=last, warmup_iters=warmup)


def _default_warmup(last: int) -> int:
    return min(Config.warmup_iters, last // 10)


def fit_schedule(
    config: Config, dataset: Dataset, progress: Progress, given: Collection[str], before: Config | None
) -> Config:
    """Size the keys that the user left out to the run. `before` is the config that a resumed run was saved with."""
    if config.max_epochs and dataset.train.endless:
        raise UserError(
            f"dataset={config.dataset!r} is generated without end and has no epochs; use max_iters"
        )
    last = last_step(config, dataset, progress)
    if config.max_epochs:
        config = replace(config, lr_decay_iters=last)
    if before is None:
        progress.fitted = list(FITTED_KEYS)
    progress.fitted = [name for name in progress.fitted if name not in given]

    fitted: dict[str, Any] = {"lr_decay_iters": last, "min_lr": min(Config.min_lr, config.learning_rate / 10)}
    if before is None:
        fitted["warmup_iters"] = _default_warmup(last)
    elif not _budgets(config):  # the saved value may be that of a far longer run, which a budget cut short
        so_far = sized_by_budget(before, dataset, progress).warmup_iters
        fitted["warmup_iters"] = min(so_far, _default_warmup(last))
    fitted = {name: value for name, value in fitted.items() if name in progress.fitted}
    ended_with_the_run = before is not None and before.lr_decay_iters == before.max_iters < last
    if ended_with_the_run and not progress.keeps_schedule and "lr_decay_iters" not in given:
        fitted["lr_decay_iters"] = last  # or the longer run would go on at the floor
    config = replace(config, **fitted)

    if config.decay_lr and not config.eval_only and not callable(config.lr_schedule) and last > progress.step:
        if _budgets(config):
            say(
                "the learning rate falls as the budget is spent"
                + (", whatever lr_decay_iters says" if "lr_decay_iters" in given else "")
            )
        elif before is None and (
            news := [f"{n}={v:g}" for n, v in fitted.items() if v != getattr(Config, n)]
        ):
            say(f"fitted to this run of {last} steps: {', '.join(news)}")
        _warn_of_misfits(config, progress.step, last)
    if config.max_seconds and not config.eval_only:
        say("with max_seconds, this run's length and curve depend on the machine and on how busy it is")
    return config


def _warn_of_misfits(config: Config, step: int, last: int) -> None:
    if config.min_lr > config.learning_rate:
        warn(
            f"min_lr={config.min_lr:g} is above learning_rate={config.learning_rate:g}, "
            "so the rate will climb; lower min_lr"
        )
    if _budgets(config):
        return
    if config.warmup_iters >= last:
        warn(
            f"warmup_iters={config.warmup_iters} outlasts this run of {last} steps, "
            "so learning_rate is never reached; lower it"
        )
    elif last - config.lr_decay_iters >= (last - step) / 2:
        warn(
            f"from step {max(step, config.lr_decay_iters)} on the rate stays at min_lr; "
            f"--lr_decay_iters={last} lets it fall to the end"
        )
    elif config.lr_decay_iters > 2 * last:
        warn(
            f"this run ends long before lr_decay_iters={config.lr_decay_iters}, at a high rate; "
            f"--lr_decay_iters={last} fits it"
        )


def warn_of_unspent_budget(config: Config, dataset: Dataset, progress: Progress) -> None:
    spent = budget_spent(config, progress)
    if _budgets(config) and spent < 1 and progress.step >= last_step(config, dataset, progress):
        warn(
            f"max_iters or max_epochs ended this run with {spent:.0%} of its budget spent; raise it to spend the rest"
        )
    elif (
        _budgets(config)
        and config.decay_lr
        and "warmup_iters" not in progress.fitted
        and config.warmup_iters >= progress.step
    ):
        warn(f"warmup_iters={config.warmup_iters} outlasted this run of {progress.step} steps; lower it")


def call_users_schedule(function: Callable[..., Any], step: int, config: Config) -> float:
    """It takes the step, and the config too if it has a second parameter."""
    parameters = inspect.signature(function).parameters.values()
    wanted = sum(parameter.default is inspect.Parameter.empty for parameter in parameters)
    if wanted not in (1, 2):
        raise UserError("lr_schedule must be a function of (step) or of (step, config) that returns the rate")
    rate = function(*(step, config)[:wanted])
    if not (hasattr(rate, "__float__") and 0 <= float(rate) < math.inf):
        raise UserError(
            f"lr_schedule gave {rate!r} at step {step}; it must return the rate, a number from 0 up"
        )
    return float(rate)
