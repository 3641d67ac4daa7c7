"""From the runs of several arms to a mean, an interval and a verdict for each arm and budget."""

import functools
import itertools
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nanobst.errors import UserError
from nanobst.experiments.intervals import (
    Interval,
    difference_interval,
    mean_interval,
    scipy_stats,
    solved_interval,
)
from nanobst.experiments.metric import ACCURACY, LOSS, TITLES, Metric, has_diverged, has_unlike_tokens
from nanobst.experiments.results import SOLVED_AT, Result
from nanobst.run_record import DATA, TEST_DATA

ENOUGH_SEEDS = 6
NO_VERDICT = "no verdict"


@dataclass
class Row:
    arm: str
    budget: float  # max_flops, or 0
    scores: dict[object, float]  # by seed
    mean: Interval
    is_bound: bool  # the true loss may be lower
    diverged: int
    missing: int  # runs that failed in another way, or have yet to end
    solved: int | None  # None if there is no accuracy
    costs: dict[str, float]  # means over the runs that got to their end
    sample: Result | None  # one of those runs
    is_self_reported: bool  # then it has no scores
    difference: Interval = field(default_factory=Interval)
    verdict: str = ""  # better, worse, undecided or NO_VERDICT; empty for the baseline
    obstacle: str = ""  # what rules out a verdict, other than an interval around 0

    @property
    def solved_share(self) -> Interval:
        return Interval() if self.solved is None else solved_interval(self.solved, len(self.scores))


@dataclass
class Summary:
    metric: Metric
    split: str  # val or test
    baseline: str
    rows: list[Row]
    notes: list[str]

    @functools.cached_property
    def has_several_budgets(self) -> bool:
        return len({row.budget for row in self.rows}) > 1


def arm_of(result: Result) -> str:
    """A label, less the budget that tells an arm's runs apart."""
    return re.sub(r", max_flops=[-+.\deE_]+|\bmax_flops=[-+.\deE_]+(, |$)", "", result.label) or "all"


def summarise(
    results: Sequence[Result], metric: Metric, baseline: str = "", solved_at: float = SOLVED_AT
) -> Summary:
    """`baseline` names an arm, by default the first. Each other arm is compared with it."""
    scipy_stats()  # which says how to install it
    arms = list(dict.fromkeys(map(arm_of, results)))
    places = {arm: place for place, arm in enumerate(arms)}
    if (baseline := baseline or arms[0]) not in arms:
        raise UserError(
            f"there is no arm {baseline!r} for a baseline; use one of {', '.join(map(repr, arms))}"
        )
    whole = [result for result in results if result.status == "finished" and not has_diverged(result)]
    whole = [result for result in whole if not metric.is_self_reported(result)]
    split = "test" if whole and all(metric.column(result, "test") for result in whole) else "val"

    groups: dict[tuple[float, int], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.config.get("max_flops") or 0.0, places[arm_of(result)]].append(result)
    worst = _worst_score(results, metric)
    rows = [
        _row(arms[arm], budget, groups[budget, arm], metric, split, worst, solved_at)
        for budget, arm in sorted(groups)
    ]
    for peers in _peers(rows):
        base = next((row for row in peers if row.arm == baseline), None)
        for row in peers:
            if row is not base:
                _judge(row, base, len(peers) - 1, metric, split)
    summary = Summary(metric, split, baseline, rows, [])
    summary.notes += [*_method(summary, whole, worst, solved_at), *dict.fromkeys(_cautions(summary, whole))]
    return summary


def _peers(rows: list[Row]) -> list[list[Row]]:
    """The rows of each budget; or all together, if each arm has only one budget."""
    if len({row.arm for row in rows}) == len(rows):
        return [rows]
    return [list(own) for _, own in itertools.groupby(rows, lambda row: row.budget)]


def _worst_score(results: Sequence[Result], metric: Metric) -> float:
    """What a diverged seed gets. Leaving it out would reward an arm for failing."""
    if metric.is_share:
        return float(not metric.higher_is_better)
    seen = [
        value
        for result in results
        for split in ("val", "test")
        if (column := metric.column(result, split)) and not metric.is_self_reported(result)
        for value in result.curves[column][1]
        if math.isfinite(value)
    ]
    return (min if metric.higher_is_better else max)(seen, default=math.nan)


def _row(
    arm: str, budget: float, runs: list[Result], metric: Metric, split: str, worst: float, solved_at: float
) -> Row:
    is_self_reported = any(map(metric.is_self_reported, runs))
    ended = [run for run in runs if (run.status == "finished" or has_diverged(run)) and not is_self_reported]

    def is_whole(run: Result) -> bool:
        return math.isfinite(metric.last(run, split))

    whole, seeds = list(filter(is_whole, ended)), Counter(run.seed for run in ended)
    scores: dict[object, float] = {  # a run with no seed of its own is paired with none
        run.seed if run.seed is not None and seeds[run.seed] == 1 else (arm, number): (
            metric.last(run, split) if is_whole(run) else worst
        )
        for number, run in enumerate(ended)
    }
    mean = mean_interval(list(scores.values()))
    if metric.is_share and len(scores) > 1:
        mean = Interval(mean.value, max(mean.low, 0.0), min(mean.high, 1.0))
    has_accuracy = any(ACCURACY.column(run, split if is_whole(run) else "val") for run in ended)
    columns = {name: name for name in ("parameters", "steps", "flops", "seconds")}
    columns |= {name: f"{split}_{name}" for name in ("passes_per_answer", "flops_per_answer")}
    figures = [run.figures() for run in whole]
    return Row(
        arm,
        budget,
        scores,
        mean,
        is_bound=any(metric.is_bound(run, split) for run in ended),
        diverged=len(ended) - len(whole),
        missing=len(runs) - len(ended),
        solved=sum(ACCURACY.last(run, split) >= solved_at for run in whole) if has_accuracy else None,
        costs={
            name: statistics.fmean(own[column] for own in figures)
            for name, column in columns.items()
            if figures and all(column in own for own in figures)
        },
        sample=whole[0] if whole else None,
        is_self_reported=is_self_reported,
    )


def _judge(row: Row, baseline: Row | None, rivals: int, metric: Metric, split: str) -> None:
    row.verdict = "undecided"
    if baseline is None:
        row.obstacle = "it has no run at this budget"
        return
    if row.is_self_reported or baseline.is_self_reported:
        arm = row.arm if row.is_self_reported else baseline.arm
        row.verdict = NO_VERDICT
        row.obstacle = (
            f"{arm} reads ahead or cannot be decoded as it was trained, so its score is self-reported"
        )
        return
    if (
        row.sample
        and baseline.sample
        and (unlike := _what_is_unlike([row.sample, baseline.sample], metric, split))
    ):
        row.obstacle = unlike
        return
    if row.scores and baseline.scores:
        row.difference = difference_interval(row.scores, baseline.scores, rivals)
    is_above, is_below = row.difference.low > 0, row.difference.high < 0
    is_better, is_worse = (is_above, is_below) if metric.higher_is_better else (is_below, is_above)
    if missing := row.missing + baseline.missing:  # they need not be like those that did finish
        row.obstacle = f"{missing} of their runs did not finish"
    elif math.isnan(row.difference.low):
        row.obstacle = "an interval needs two seeds or more"
    elif (is_worse and row.is_bound) or (is_better and baseline.is_bound):
        row.obstacle = "the higher loss is only an upper bound"
    elif is_better or is_worse:
        row.verdict = "better" if is_better else "worse"


def _what_is_unlike(runs: list[Result], metric: Metric, split: str) -> str:
    """Why the scores of two runs have no difference worth printing, if so."""
    if metric == LOSS and has_unlike_tokens(runs):
        return "their tokens differ, so their losses do not compare (metric=bits_per_byte does)"
    if metric.name in TITLES and len({run.config.get("context_length") for run in runs} - {None}) > 1:
        return "their context_length differs, so they score other tokens"
    asked = {max(run.config.get("eval_iters", 0), 0) * run.config.get("batch_size", 0) for run in runs}
    read = {run.info.get("val_rows") for run in runs}  # a split may have fewer rows than either asked for
    if split == "val" and len(asked) > 1 and (len(read) > 1 or None in read):
        return "they validate on other rows (eval_iters=0 takes all)"
    return ""


def _method(summary: Summary, runs: Sequence[Result], worst: float, solved_at: float) -> Iterator[str]:
    metric, rows = summary.metric, summary.rows
    uses_best = summary.split == "test" and any(run.config.get("save_best_checkpoint") for run in runs)
    yield (
        f"The score is the {metric.title} on the {'test' if summary.split == 'test' else 'validation'} split, "
        f"{'with the best checkpoint' if uses_best else 'at the last step'} of each run; "
        f"{'higher' if metric.higher_is_better else 'lower'} is better. Brackets hold 95% intervals over seeds."
    )
    if any(row.verdict for row in rows):
        yield (
            f"A difference from {summary.baseline} has a t interval that is corrected for the number of arms "
            "(Bonferroni). It is paired by seed, or Welch's if the two arms have other seeds."
        )
    if any(row.solved is not None for row in rows):
        yield f"A seed has solved the task at {solved_at * 100:g}% accuracy. That share has an exact interval."
    if any(row.diverged for row in rows):
        shown = f"{worst:.0%}" if metric.is_share else f"{worst:.4g}, the worst that any run had at any step"
        yield f"A seed that diverged scores {shown}."
    if any(row.is_bound for row in rows):
        yield "A loss marked as a bound may be above the true one, so it is never called worse than another."


def _cautions(summary: Summary, runs: Sequence[Result]) -> Iterator[str]:
    rivals = [row for row in summary.rows if row.verdict]
    if any(1 < len(row.scores) < ENOUGH_SEEDS for row in rivals):
        yield f"With fewer than {ENOUGH_SEEDS} seeds, an interval is too narrow if seeds either solve the task or fail."
    digests = [run.launches[0].digests for run in runs if run.launches]
    if rivals and len({(own.get(DATA), own.get(TEST_DATA)) for own in digests}) > 1:
        yield "The arms do not have the same data, or it is tokenized in other ways."
    for peers in _peers(summary.rows):
        spent = [peer.costs["flops"] for peer in peers if "flops" in peer.costs]
        if spent and max(spent) > 1.1 * min(spent):
            yield f"The arms did not get equal compute: they spent from {min(spent):.3g} to {max(spent):.3g} FLOPs."
