"""An experiment from start to end: tune each arm, and run the winners on fresh seeds.

It follows AlgoPerf (Dahl et al., 2023) in giving each arm as many trials, and Wen et al. (2025) in tuning each
arm and budget alone and judging only whole runs.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from nanobst.errors import UserError, say, warn
from nanobst.experiments import inference, launching, tuning
from nanobst.experiments.arms import Arm
from nanobst.experiments.experiment import Experiment, RunOptions
from nanobst.experiments.results import Metric, Result, arm_of, choose_metric, spelled
from nanobst.experiments.runs import LOG, Run, edits_since_planned
from nanobst.experiments.tuning import Keys

Winners = dict[tuple[str, float], Keys]  # by arm and budget


class Outcome(NamedTuple):
    results: list[Result]  # of the reported runs
    metric: Metric
    trials: list[Result]
    tune_metric: Metric


def run(
    arms: Sequence[Arm], experiment: Experiment, seeds: Sequence[int], out_dir: Path, options: RunOptions
) -> Outcome:
    budgets = list(experiment.keys_by_budget) or [0.0]
    runs = _reported_runs(arms, {}, budgets, seeds, out_dir)  # a bad key is refused before any training
    tuning_seeds = tuning.seeds(seeds, experiment.trials)
    searches = [
        Search(arm, budget, tuning_seeds, out_dir / "tuning")
        for budget in (budgets[:1] if experiment.tune_once else budgets)
        for arm in arms
        if tuning.has_a_choice(arm.choices, experiment.trials)
    ]
    rivals = len({arm_of(run.label) for run in runs}) - 1
    if rivals and (count := len(seeds) or 1) < (needed := inference.seeds_needed(rivals)):
        say(
            f"there will be no verdict: with {rivals + 1} arms that needs {needed} seeds, and --seeds gives {count}"
        )

    metric_name, tune_metric = experiment.metric, None
    with launching.launcher(out_dir, options) as train:
        if searches:
            say(
                f"this experiment makes {len(searches) * experiment.trials} runs to tune, and {len(runs)} to report"
            )
            tune_metric = _tune(searches, experiment, train, [run.facts.get("max_flops", 0) for run in runs])
            winners = {(search.arm.name, search.budget): search.winner for search in searches}
            runs = _reported_runs(arms, winners, budgets, seeds, out_dir)
            metric_name = metric_name if experiment.tune_metric else tune_metric.name
        results = train(runs, [])
    metric = choose_metric(results, metric_name, experiment.higher_is_better, target=experiment.target)
    trials = [trial for search in searches for trial in search.trials]
    return Outcome(results, metric, trials, tune_metric or metric)


@dataclass
class Search:
    """The tuning of one arm at one budget."""

    arm: Arm
    budget: float
    seeds: list[int]  # one for each trial that it may make
    folder: Path
    trials: list[Result] = field(default_factory=list)
    winner: Keys = field(default_factory=dict)
    metric: Metric = Metric("", False)  # known after the first round

    def __post_init__(self) -> None:
        first = tuning.first_keys(self.arm.choices)
        for name, values in self.arm.choices.items():  # a bad value is refused before any training
            for value in tuning.spread(values, len(self.seeds)):
                self.next_run(first | tuning.as_keys(name, value))

    def trials_of(self, keys: Keys) -> list[Result]:
        return [trial for trial in self.trials if trial.tuned == keys]

    def next_run(self, keys: Keys) -> Run:
        seed = self.seeds[len(self.trials_of(keys))]
        return self.arm.runs(keys, self.budget, [seed], self.folder, is_trial=True)[0]

    def is_valid(self, keys: Keys) -> bool:
        try:
            return bool(self.next_run(keys))
        except UserError:
            return False

    def is_listed(self, keys: Keys) -> bool:
        """False past the end of a range."""
        return all(keys[name] in values for name, values in self.arm.choices.items() if name in keys)

    def rounds(self) -> Generator[list[Keys], None, None]:
        def rank_of(keys: Keys) -> list[float]:
            return tuning.rank(self.trials_of(keys), self.metric)

        self.winner = yield from tuning.search(self.arm.choices, len(self.seeds), rank_of, self.is_valid)
        name = f"{self.arm.name} at {self.budget:g} FLOPs" if self.budget else self.arm.name
        if all(trial.has_diverged for trial in self.trials_of(self.winner)):
            raise UserError(f"every trial of {name} diverged; give it lower rates to choose from")
        say(f"{name} keeps {spelled(self.winner)}")
        tried = [trial.tuned for trial in self.trials]
        for key, values in self.arm.choices.items():
            if untried := [x for x in values if all(keys | tuning.as_keys(key, x) != keys for keys in tried)]:
                say(f"{name} had no trial left for {key}={str(untried)[1:-1]:.80}")
        if edges := tuning.edges(tried, self.winner):
            warn(f"{name} may do better outside its range: {'; '.join(edges)}")


def _tune(
    searches: Sequence[Search], experiment: Experiment, train: launching.Train, reported: list[float]
) -> Metric:
    """All searches go on side by side, a round at a time. `reported` has the budgets of the runs that will follow."""
    rounds, planned, metric = [search.rounds() for search in searches], list[Run](), None
    while asked := [
        (search, keys) for search, own in zip(searches, rounds, strict=True) for keys in next(own, [])
    ]:
        runs, later = [search.next_run(keys) for search, keys in asked], list(reported)
        for search in searches:
            left = len(search.seeds) - len(search.trials) - sum(each is search for each, _ in asked)
            later += [search.budget] * left
        trials, counted = [_without_test(trial) for trial in train(runs, later)], []
        for (search, keys), run, trial in zip(asked, runs, trials, strict=True):
            search.trials.append(trial)
            # A value of our choosing that is refused only loses.
            if search.is_listed(keys) or not run.has_error:
                counted.append(trial)
        refuse_failures(counted)
        if metric is None and experiment.tune_metric not in ("", experiment.metric):
            metric = choose_metric(trials, experiment.tune_metric)
        elif metric is None:
            target = 0 if experiment.tune_metric else experiment.target
            metric = choose_metric(trials, experiment.metric, experiment.higher_is_better, True, target)
        for search in searches:
            search.metric = metric
        planned += runs
        for edits in filter(None, map(edits_since_planned, planned)):
            raise UserError(f"the files were edited during the tuning ({edits}); undo that, and try again")
    assert metric is not None
    return metric


def _without_test(trial: Result) -> Result:
    """So that no choice can depend on the test split."""
    curves = {name: curve for name, curve in trial.curves.items() if not name.startswith("test_")}
    return replace(trial, curves=curves)


def _reported_runs(
    arms: Sequence[Arm], winners: Winners, budgets: Sequence[float], seeds: Sequence[int], out_dir: Path
) -> list[Run]:
    """Seed by seed, so that half of them are already a comparison."""

    def tuned(arm: Arm, budget: float) -> Keys:
        untuned = winners.get((arm.name, budgets[0])) or tuning.first_keys(arm.choices)
        return winners.get((arm.name, budget), untuned)

    runs: list[Run] = []
    for budget in budgets:
        by_arm = [arm.runs(tuned(arm, budget), budget, seeds, out_dir) for arm in arms]
        runs += [run for of_one_seed in zip(*by_arm, strict=True) for run in of_one_seed]
    return runs


def refuse_failures(results: Sequence[Result]) -> None:
    """A run that diverged is a result. One that failed in any other way leaves the comparison unequal."""
    if failed := [result for result in results if result.status == "failed" and not result.has_diverged]:
        first = failed[0]
        log = f" (see {first.folder / LOG})" * (first.folder / LOG).exists()
        raise UserError(
            f"{len(failed)} of {len(results)} runs failed; {first.folder.name}: {first.failure}{log}"
        )
