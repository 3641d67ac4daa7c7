"""From the runs of several arms to a mean, a 95% interval and a verdict for each arm and budget."""

import importlib.util
import math
import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nanobst.errors import UserError, require
from nanobst.experiments.experiment import SOLVED_AT
from nanobst.experiments.results import ACCURACY, LIKELIHOODS, LOSSES, Metric, Result, has_unlike_tokens
from nanobst.run_record import DATA, TEST_DATA

ALPHA, ENOUGH_SEEDS = 0.05, 6
NO_VERDICT = "no verdict"


class Interval(NamedTuple):
    value: float = math.nan
    low: float = math.nan  # the ends are NaN where there are too few seeds
    high: float = math.nan


@dataclass
class Row:
    arm: str
    budget: float  # max_flops, or 0
    scores: dict[object, float]  # by seed
    mean: Interval
    whole: list[Result]  # the runs that got to their end
    diverged: int
    missing: int  # runs that failed in another way, or have yet to end
    is_bound: bool  # the true loss may be lower
    solved: int | None  # None if there is no accuracy
    costs: dict[str, float]  # means over the whole runs
    no_score: str  # why it has none, if so
    is_withheld: bool  # that is since the referee could not check it
    baseline: str = ""  # the arm that it is judged against; empty for that arm itself
    difference: Interval = Interval()
    verdict: str = ""  # better, worse, undecided or NO_VERDICT
    obstacle: str = ""  # the cause of NO_VERDICT

    @property
    def solved_share(self) -> Interval:
        """With the exact interval of Clopper and Pearson."""
        if self.solved is None or not has_scipy():
            return Interval()
        ends = scipy_stats().binomtest(self.solved, len(self.scores)).proportion_ci(1 - ALPHA, method="exact")
        return Interval(self.solved / len(self.scores), *map(float, ends))


@dataclass
class Summary:
    metric: Metric
    split: str  # val or test
    rows: list[Row]
    notes: list[str]

    @property
    def score_title(self) -> str:
        return f"{'test' if self.split == 'test' else 'validation'} {self.metric.title}"


def summarise(
    results: Sequence[Result], metric: Metric, baseline: str = "", solved_at: float = SOLVED_AT
) -> Summary:
    """`baseline` names an arm, by default the first. Each other arm is compared with it."""
    places = {arm: place for place, arm in enumerate(dict.fromkeys(result.arm for result in results))}
    if (baseline := baseline or results[0].arm) not in places:
        names = ", ".join(map(repr, places))
        raise UserError(f"there is no arm {baseline!r} for a baseline; use one of {names}")
    trusted = [result for result in results if not metric.is_withheld(result)]
    whole = [result for result in trusted if result.status == "finished" and not result.has_diverged]
    split = "test" if whole and all(metric.column(result, "test") for result in whole) else "val"
    worst = _worst_score(trusted, metric)

    groups = defaultdict(list)
    for result in results:
        groups[result.budget, places[result.arm]].append(result)
    rows = [_row(groups[key], metric, split, worst, solved_at) for key in sorted(groups)]
    summary = Summary(metric, split, rows, [])
    by_budget = defaultdict(list)
    for row in rows:  # if each arm has only one budget, all are compared
        by_budget[row.budget if len(rows) > len(places) else 0].append(row)
    for peers in by_budget.values():
        base = next((row for row in peers if row.arm == baseline), None)
        for row in peers:
            if row is not base:
                row.baseline = baseline
                row.verdict, row.obstacle = _judge(row, base, len(peers) - 1, metric, split)
        spent = [row.costs["flops"] for row in peers if "flops" in row.costs]
        if spent and max(spent) > 1.1 * min(spent):
            spread = f"from {min(spent):.3g} to {max(spent):.3g} FLOPs"
            summary.notes.append(f"The arms did not get equal compute: they spent {spread}.")
    summary.notes[:0] = _notes(summary, whole, worst, solved_at)
    return summary


def _worst_score(results: Sequence[Result], metric: Metric) -> float:
    """What a diverged seed gets. Leaving it out would reward an arm for failing."""
    if metric.is_share:
        return float(not metric.higher_is_better)
    curves = [
        run.curves[name]
        for run in results
        for split in ("val", "test")
        if (name := metric.column(run, split))
    ]
    seen = [value for curve in curves for value in curve.values() if math.isfinite(value)]
    return (min if metric.higher_is_better else max)(seen, default=math.nan)


def _row(runs: list[Result], metric: Metric, split: str, worst: float, solved_at: float) -> Row:
    arm, no_score = runs[0].arm, ""
    ended = [run for run in runs if run.status == "finished" or run.has_diverged]
    missing = len(runs) - len(ended)
    if is_withheld := any(map(metric.is_withheld, runs)):
        no_score = f"{arm} reads ahead or cannot be decoded as it was trained, so its score is self-reported"
    elif not all(run.has_diverged or metric.column(run, split) for run in ended):
        no_score = f"{arm} has no {metric.title}"
    if no_score:
        ended = []

    scores: dict[object, float] = {}
    whole, seeds = [], Counter(run.seed for run in ended)
    for number, run in enumerate(ended):
        has_own_seed = run.seed is not None and seeds[run.seed] == 1  # or else it is paired with no other run
        score = metric.last(run, split)
        scores[run.seed if has_own_seed else (arm, number)] = score if math.isfinite(score) else worst
        whole += [run] * math.isfinite(score)
    mean = mean_interval(list(scores.values()))
    if metric.is_share and math.isfinite(mean.low):
        mean = Interval(mean.value, max(mean.low, 0.0), min(mean.high, 1.0))

    columns = {name: name for name in ("parameters", "steps", "flops", "seconds")}
    columns |= {name: f"{split}_{name}" for name in ("passes_per_answer", "flops_per_answer")}
    figures = [run.figures() for run in whole]
    costs = {
        name: statistics.fmean(own[column] for own in figures)
        for name, column in columns.items()
        if figures and all(column in own for own in figures)
    }
    has_accuracy = any(run.has("val_accuracy") for run in ended)
    solved = sum(ACCURACY.last(run, split) >= solved_at for run in whole) if has_accuracy else None
    return Row(
        arm,
        runs[0].budget,
        scores,
        mean,
        whole,
        diverged=len(ended) - len(whole),
        missing=missing,
        is_bound=any(metric.column(run, split) in (run.info.get("bounds") or ()) for run in ended),
        solved=solved,
        costs=costs,
        no_score=no_score,
        is_withheld=is_withheld,
    )


# ---- Verdicts


def _judge(row: Row, base: Row | None, rivals: int, metric: Metric, split: str) -> tuple[str, str]:
    """The verdict, or what stood in the way of one. Sets the row's difference if that means anything."""
    if base is None:
        return NO_VERDICT, "it has no run at this budget"
    if cause := row.no_score or base.no_score:
        return NO_VERDICT, cause
    if row.whole and base.whole and (cause := _what_is_unlike([row.whole[0], base.whole[0]], metric, split)):
        return NO_VERDICT, cause
    if row.scores and base.scores:
        row.difference = difference_interval(row.scores, base.scores, rivals)
    if missing := row.missing + base.missing:  # they need not be like those that did finish
        return NO_VERDICT, f"{missing} of their runs did not finish"
    if math.isnan(row.difference.low):
        return NO_VERDICT, "an interval needs " + ("two seeds or more" if has_scipy() else "SciPy")
    if row.difference.low <= 0 <= row.difference.high:
        return "undecided", ""
    is_better = (row.difference.value > 0) == metric.higher_is_better
    if (base if is_better else row).is_bound:
        return NO_VERDICT, "the higher loss is only an upper bound"
    return "better" if is_better else "worse", ""


def _what_is_unlike(runs: list[Result], metric: Metric, split: str) -> str:
    """Why the scores of two runs have no difference worth printing, if so."""
    if metric.name in LOSSES and has_unlike_tokens(runs):
        return "their tokens differ, so their losses do not compare (metric=bits_per_byte does)"
    starts = {run.config.get("context_length") for run in runs} - {None}
    if metric.name in LIKELIHOODS and len(starts) > 1:
        return "their context_length differs, so they score other tokens"
    asked = {max(run.config.get("eval_iters", 0), 0) * run.config.get("batch_size", 0) for run in runs}
    read = {run.info.get("val_rows") for run in runs}  # a split may have fewer rows than either asked for
    if split == "val" and len(asked) > 1 and (len(read) > 1 or None in read):
        return "they validate on other rows (eval_iters=0 takes all)"
    return ""


def _notes(summary: Summary, runs: Sequence[Result], worst: float, solved_at: float) -> Iterator[str]:
    metric, rows, rivals = summary.metric, summary.rows, [row for row in summary.rows if row.verdict]
    uses_best = summary.split == "test" and any(run.config.get("save_best_checkpoint") for run in runs)
    yield (
        f"The score is the {summary.score_title} {'of the best checkpoint' if uses_best else 'at the last step'}; "
        f"{'higher' if metric.higher_is_better else 'lower'} is better. Brackets hold 95% intervals over seeds."
    )
    if not has_scipy():
        yield 'Intervals and verdicts need SciPy: run pip install ".[stats]" in the nanoBST checkout.'
    elif rivals:
        yield "A difference has a t interval, paired if the arms have the same seeds, with Bonferroni's correction."
    if any(row.solved is not None for row in rows):
        yield f"A seed has solved the task at {solved_at * 100:g}% accuracy. That share has an exact interval."
    if any(row.diverged for row in rows):
        shown = f"{worst:.0%}" if metric.is_share else f"{worst:.4g}, the worst that any run had at any step"
        yield f"A seed that diverged scores {shown}."
    if any(row.is_bound for row in rows):
        yield "A loss marked as a bound may be above the true one, so it is never called worse than another."
    if any(1 < len(row.scores) < ENOUGH_SEEDS for row in rivals):
        yield f"With fewer than {ENOUGH_SEEDS} seeds, an interval is too narrow if seeds either solve the task or fail."
    digests = [run.launches[0].info["digests"] for run in runs if run.launches]
    if rivals and len({(own.get(DATA), own.get(TEST_DATA)) for own in digests}) > 1:
        yield "The arms do not have the same data, or it is tokenized in other ways."


# ---- Intervals


def has_scipy() -> bool:
    """A grid and a report give their means without it."""
    return importlib.util.find_spec("scipy") is not None


def scipy_stats() -> Any:
    return require("scipy.stats", "stats")


def mean_interval(scores: Sequence[float], alpha: float = ALPHA) -> Interval:
    """Student's t interval."""
    mean = statistics.fmean(scores) if scores else math.nan
    if len(scores) < 2 or not has_scipy():
        return Interval(mean)
    with warnings.catch_warnings(action="ignore"):  # SciPy warns when all scores are alike
        ends = scipy_stats().ttest_1samp(scores, 0).confidence_interval(1 - alpha)
    return Interval(mean, *map(float, ends))


def difference_interval(scores: Mapping[Any, float], baseline: Mapping[Any, float], rivals: int) -> Interval:
    """An arm's mean less the baseline's, from their scores by seed. The intervals of all `rivals` hold together.

    Runs of one seed saw the same data, so they are paired. Arms with other seeds get Welch's interval.
    """
    alpha = ALPHA / rivals  # Bonferroni's correction
    if scores.keys() == baseline.keys():
        return mean_interval([scores[seed] - baseline[seed] for seed in scores], alpha)
    samples = list(scores.values()), list(baseline.values())
    difference = statistics.fmean(samples[0]) - statistics.fmean(samples[1])
    if min(map(len, samples)) < 2 or not has_scipy():
        return Interval(difference)
    with warnings.catch_warnings(action="ignore"):
        ends = scipy_stats().ttest_ind(*samples, equal_var=False).confidence_interval(1 - alpha)
    return Interval(difference, *map(float, ends))
