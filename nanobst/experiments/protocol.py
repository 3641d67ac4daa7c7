"""An experiment from start to end: tune each arm, run the winners on fresh seeds, and judge them.

It follows AlgoPerf (Dahl et al., 2023) in giving each arm as many trials, and Wen et al. (2025) in tuning each
arm and budget alone and judging only whole runs.
"""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nanobst.errors import UserError, say, warn
from nanobst.experiments import grid, launching, summary_files, tuning
from nanobst.experiments.arms import Arm
from nanobst.experiments.experiment import Experiment
from nanobst.experiments.metric import Metric, choose_metric, has_diverged
from nanobst.experiments.results import EXPERIMENT, Result, aligned, csv_table, markdown_text, result_of
from nanobst.experiments.summary import Summary


@dataclass
class Search:
    """The tuning of one arm at one budget."""

    arm: Arm
    budget: float
    scores: list[float | None]  # of each candidate, on validation; None if it is self-reported
    best: int

    @property
    def winner(self) -> dict[str, Any]:
        return self.arm.candidates[self.best]

    @property
    def name(self) -> str:
        return f"{self.arm.name} at {self.budget:g} FLOPs" if self.budget else self.arm.name

    @property
    def edges(self) -> list[str]:
        return tuning.edges(self.arm.candidates, self.winner)


class Outcome(NamedTuple):
    trials: list[grid.Run]
    searches: list[Search]
    runs: list[grid.Run]  # the reported ones
    results: list[Result]  # of those
    metric: Metric


def tune_and_run(
    arms: Sequence[Arm], experiment: Experiment, seeds: Sequence[int], out_dir: Path, how: launching.How
) -> Outcome:
    budgets = sorted(set(experiment.budgets)) or [0.0]
    tuned_budgets = budgets[:1] if experiment.tune_once else budgets
    plan_trials = partial(trial_runs, arms, tuned_budgets, tuning.tuning_seed(seeds), out_dir)
    trials = plan_trials()
    announce(arms, experiment.trials, len(trials), len(seeds), len(budgets))
    reported_runs(arms, [], budgets, seeds[:1], out_dir)  # a bad key is refused before any training

    # Tune: whole runs on a seed that is not reported, judged on validation.
    launching.finish(trials, *how, later=budgets * len(arms) * len(seeds))
    refuse_failures(trials)
    searches, metric = choose_winners(arms, trials, experiment.metric, experiment.higher_is_better)

    # Run the winners on the reported seeds, unless the files have been edited since they won.
    runs = reported_runs(arms, searches, budgets, seeds, out_dir)
    if trials:
        grid.look_at_folders(plan_trials(), False, how.accept_changes)
    launching.finish(runs, *how)

    results = [result_of(run) for run in runs]
    metric = choose_metric(results, metric.name if trials else experiment.metric, experiment.higher_is_better)
    return Outcome(trials, searches, runs, results, metric)


def trial_runs(arms: Sequence[Arm], budgets: Sequence[float], seed: int, out_dir: Path) -> list[grid.Run]:
    return [
        arm.run(keys, budget, seed, out_dir, is_trial=True)
        for budget in budgets
        for arm in arms
        for keys in arm.candidates
        if len(arm.candidates) > 1
    ]


def announce(arms: Sequence[Arm], trials: int, tuning_runs: int, seeds: int, budgets: int) -> None:
    reported = len(arms) * seeds * budgets
    say(
        f"this experiment makes {tuning_runs + reported} runs: {tuning_runs} to tune, and {reported} to report "
        f"({len(arms)} arm{'s' * (len(arms) > 1)}, {seeds} seeds"
        + (f", {budgets} budgets)" if budgets > 1 else ")")
    )
    for arm in arms if tuning_runs else ():
        if len(arm.candidates) == 1:
            say(f"{arm.name} has nothing to tune")
        elif len(arm.candidates) < trials:
            say(
                f"{arm.name} has only {len(arm.candidates)} choices for its {trials} trials, so it tries them all"
            )


def choose_winners(
    arms: Sequence[Arm], trials: Sequence[grid.Run], metric_name: str, higher_is_better: bool | None
) -> tuple[list[Search], Metric]:
    """`trials` as `trial_runs` orders them. Their test scores are dropped unseen."""
    results = [_without_test(result_of(run)) for run in trials]
    metric, searches = choose_metric(results, metric_name, higher_is_better), []
    by_name = {arm.name: arm for arm in arms}
    for first in (rest := iter(results)):
        arm = by_name[first.varied["arm"]]
        own = [first, *itertools.islice(rest, len(arm.candidates) - 1)]
        scores = [None if metric.is_self_reported(result) else metric.last(result, "val") for result in own]
        search = Search(arm, float(first.varied.get("max_flops", 0)), scores, tuning.best_trial(own, metric))
        if all(map(has_diverged, own)):
            raise UserError(f"every trial of {search.name} diverged; give it lower rates to choose from")
        say(f"{search.name} keeps {_spelled(search.winner)}")
        if search.edges:
            warn(f"{search.name} may do better outside its range: {'; '.join(search.edges)}")
        searches.append(search)
    return searches, metric


def _without_test(result: Result) -> Result:
    return replace(
        result, curves={name: curve for name, curve in result.curves.items() if not name.startswith("test_")}
    )


def reported_runs(
    arms: Sequence[Arm],
    searches: Sequence[Search],
    budgets: Sequence[float],
    seeds: Sequence[int],
    out_dir: Path,
) -> list[grid.Run]:
    """Seed by seed. A budget that was not tuned keeps the keys of the one that was."""
    winners: dict[str, list[dict[str, Any]]] = {}
    for search in searches:
        winners.setdefault(search.arm.name, []).append(search.winner)

    def tuned_keys(arm: Arm, place: int) -> dict[str, Any]:
        own = winners.get(arm.name, arm.candidates)
        return own[min(place, len(own) - 1)]

    return [
        arm.run(tuned_keys(arm, place), budget, seed, out_dir)
        for place, budget in enumerate(budgets)
        for seed in seeds
        for arm in arms
    ]


def refuse_failures(runs: Sequence[grid.Run]) -> None:
    """A run that diverged is a result. One that failed in any other way leaves the comparison unequal."""
    if failed := [run for run in runs if run.failure and not run.diverged]:
        raise UserError(
            f"{len(failed)} of {len(runs)} runs failed; {failed[0].folder.name}: {failed[0].failure}"
        )


def tables(
    summary: Summary, results: Sequence[Result], searches: Sequence[Search], seed: int, solved_at: float
) -> dict[str, str]:
    """The text of each file of results."""
    heading = ["## Tuning\n", f"Each trial is a whole run on seed {seed}, which is not reported.\n"]
    markdown = [
        summary_files.as_markdown(summary),
        *heading * bool(searches),
        tuning_table(searches, summary.metric),
    ]
    facts = {  # from these, `nanobst report` gives the same summary
        "baseline": summary.baseline,
        "metric": summary.metric.name,
        "higher_is_better": summary.metric.higher_is_better,
        "solved_at": solved_at,
        "runs": [result.folder.name for result in results],
    }
    return {
        "summary.csv": summary_files.as_csv(summary),
        "results.csv": csv_table(results, solved_at),
        "results.md": "\n".join(markdown),
        "results.tex": summary_files.as_latex(summary),
        EXPERIMENT: json.dumps(facts, indent=2) + "\n",
    }


def tuning_table(searches: Sequence[Search], metric: Metric) -> str:
    if not searches:
        return "No arm was tuned.\n"
    rows = [["Arm", "Keys", f"Validation {metric.title}", "Kept"]]
    for search in searches:
        for number, (keys, score) in enumerate(zip(search.arm.candidates, search.scores, strict=True)):
            form = ".1%" if metric.is_share else ".4f"
            shown = (
                "self-reported" if score is None else "diverged" if score != score else format(score, form)
            )
            kept = "; ".join(["yes", *search.edges]) if number == search.best else ""
            rows.append([search.name, _spelled(keys), shown, kept])
    return "\n".join(aligned([list(map(markdown_text, row)) for row in rows])) + "\n"


def _spelled(keys: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in keys.items())
