"""An experiment from start to end: tune each arm, and run the winners on fresh seeds.

It follows AlgoPerf (Dahl et al., 2023) in giving each arm as many trials, and Wen et al. (2025) in tuning each
arm and budget alone and judging only whole runs.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from nanobst.errors import UserError, say, warn
from nanobst.experiments import launching, tuning
from nanobst.experiments.arms import Arm
from nanobst.experiments.experiment import Experiment, RunOptions
from nanobst.experiments.results import Metric, Result, choose_metric, spelled
from nanobst.experiments.runs import Run, edits_since_planned

Winners = dict[tuple[str, float], dict[str, Any]]  # the tuned keys, by arm and budget


class Outcome(NamedTuple):
    trials: list[Result]
    results: list[Result]  # of the reported runs
    metric: Metric


def run(
    arms: Sequence[Arm], experiment: Experiment, seeds: Sequence[int], out_dir: Path, options: RunOptions
) -> Outcome:
    budgets = sorted(set(experiment.budgets)) or [0.0]
    trial_runs = [
        run
        for budget in (budgets[:1] if experiment.tune_once else budgets)
        for arm in arms
        for keys in (arm.candidates if len(arm.candidates) > 1 else [])
        for run in arm.runs(keys, budget, [tuning.tuning_seed(seeds)], out_dir / "tuning", is_trial=True)
    ]
    runs = _reported_runs(arms, {}, budgets, seeds, out_dir)  # a bad key is refused before any training
    trials, metric_name = [], experiment.metric

    if trial_runs:
        say(f"this experiment makes {len(trial_runs)} runs to tune, and {len(runs)} to report")
        for arm in arms:
            if len(arm.candidates) < experiment.trials:
                say(f"{arm.name} has {len(arm.candidates)} choices for its {experiment.trials} trials")
        later = [run.facts.get("max_flops", 0) for run in runs]
        trials = [_without_test(trial) for trial in launching.train(trial_runs, out_dir, options, later)]
        refuse_failures(trials)
        metric = choose_metric(trials, metric_name, experiment.higher_is_better, required=True)
        runs = _reported_runs(arms, _winners(trials, metric), budgets, seeds, out_dir)
        metric_name = metric.name
        for edits in filter(None, map(edits_since_planned, trial_runs)):
            raise UserError(f"the files were edited during the tuning ({edits}); undo that, and try again")

    results = launching.train(runs, out_dir, options)
    return Outcome(trials, results, choose_metric(results, metric_name, experiment.higher_is_better))


def _without_test(trial: Result) -> Result:
    """So that no choice can depend on the test split."""
    curves = {name: curve for name, curve in trial.curves.items() if not name.startswith("test_")}
    return replace(trial, curves=curves)


def _winners(trials: Sequence[Result], metric: Metric) -> Winners:
    winners = {}
    for (arm, budget), own in tuning.by_arm(trials).items():
        name, best = f"{arm} at {budget:g} FLOPs" if budget else arm, tuning.best_trial(own, metric)
        if all(trial.has_diverged for trial in own):
            raise UserError(f"every trial of {name} diverged; give it lower rates to choose from")
        say(f"{name} keeps {spelled(best.tuned)}")
        if edges := tuning.edges(own, best):
            warn(f"{name} may do better outside its range: {'; '.join(edges)}")
        winners[arm, budget] = best.tuned
    return winners


def _reported_runs(
    arms: Sequence[Arm], winners: Winners, budgets: Sequence[float], seeds: Sequence[int], out_dir: Path
) -> list[Run]:
    """Seed by seed, so that half of them are already a comparison."""
    # For a budget that was not tuned. Without `budgets`, the trials had whatever limit the config sets.
    only = {arm: keys for (arm, _), keys in winners.items()}
    runs: list[Run] = []
    for budget in budgets:
        tuned = [winners.get((arm.name, budget)) or only.get(arm.name, arm.candidates[0]) for arm in arms]
        by_arm = [arm.runs(keys, budget, seeds, out_dir) for arm, keys in zip(arms, tuned, strict=True)]
        runs += [run for of_one_seed in zip(*by_arm, strict=True) for run in of_one_seed]
    return runs


def refuse_failures(results: Sequence[Result]) -> None:
    """A run that diverged is a result. One that failed in any other way leaves the comparison unequal."""
    if failed := [result for result in results if result.status == "failed" and not result.has_diverged]:
        first = failed[0]
        raise UserError(f"{len(failed)} of {len(results)} runs failed; {first.folder.name}: {first.failure}")
