"""From the runs of several arms to a score, its interval and a verdict for each arm and budget."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nanobst.errors import UserError
from nanobst.experiments import inference
from nanobst.experiments.experiment import SOLVED_AT
from nanobst.experiments.inference import Interval, has_scipy
from nanobst.experiments.results import ACCURACY, LIKELIHOODS, LOSSES, Metric, Result, has_unlike_tokens
from nanobst.run_record import DATA, TEST_DATA

NO_VERDICT = "no verdict"
JUMP = 0.25  # of accuracy; with a seed this far below a solved one of its arm, a task is solved or not


@dataclass
class Row:
    arm: str
    budget: float  # max_flops, or 0
    scores: list[float]  # of each seed
    to_solve: list[float]  # likewise its FLOPs to reach the target, if there is one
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
    against: "Row | None" = None  # that arm's row
    is_solved_or_not: bool = False  # its seeds either solve the task or stay far from that
    difference: Interval = Interval()
    compute_multiple: float = math.nan  # the FLOPs that the baseline needs to match it, over its own
    verdict: str = ""  # better, worse, undecided or NO_VERDICT
    obstacle: str = ""  # the cause of NO_VERDICT

    @property
    def solved_share(self) -> Interval:
        return Interval() if self.solved is None else inference.share_interval(self.solved, len(self.scores))

    @property
    def flops_to_solve(self) -> float:
        """The median. It is infinite unless over half of the seeds got there."""
        return statistics.median(self.to_solve) if self.to_solve else math.nan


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
        _drop_untrue_intervals(peers, metric)
        for row in peers:
            if row is not base:
                row.baseline, row.against = baseline, base
                row.verdict, row.obstacle = _judge(row, base, len(peers) - 1, summary, solved_at)
        spent = [row.costs["flops"] for row in peers if "flops" in row.costs]
        if spent and max(spent) > 1.1 * min(spent) and not (metric.target and _share_a_budget(peers)):
            spread = f"from {min(spent):.3g} to {max(spent):.3g} FLOPs"
            summary.notes.append(f"The arms did not get equal compute: they spent {spread}.")
    _add_compute_multiples(summary, baseline)
    summary.notes[:0] = _notes(summary, whole, worst, solved_at)
    return summary


def _share_a_budget(rows: Sequence[Row]) -> bool:
    """A run that has reached its target may then stop early, and loses nothing by that."""
    return all(row.budget == rows[0].budget > 0 for row in rows)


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

    whole = [run for run in ended if math.isfinite(metric.last(run, split))]
    scores = [x if math.isfinite(x := metric.last(run, split)) else worst for run in ended]
    mean = inference.mean_interval(scores)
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
    if to_solve := [metric.flops_to_solve(run) for run in ended if metric.target]:
        solved = sum(map(math.isfinite, to_solve))
    return Row(
        arm,
        runs[0].budget,
        scores,
        to_solve,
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


def _drop_untrue_intervals(rows: Sequence[Row], metric: Metric) -> None:
    """A few seeds cannot bound a mean accuracy if the next one may well fall back to chance."""
    if metric.name == "accuracy":
        jumps = any(row.solved and max(row.scores) - min(row.scores) > JUMP for row in rows)
        for row in rows:
            row.is_solved_or_not = jumps or metric.target > 0
            if row.is_solved_or_not or row.solved:
                row.mean = Interval(row.mean.value)


def _add_compute_multiples(summary: Summary, baseline: str) -> None:
    """From the baseline's curve of mean scores, if it has three budgets or more."""
    metric, sign = summary.metric, 1 if summary.metric.higher_is_better else -1
    rows = [row for row in summary.rows if row.costs.get("flops") and not (row.missing or row.is_bound)]
    base = [row for row in rows if row.arm == baseline]
    if len(base) < 3 or metric.target or not has_scipy():
        return
    curve = [(row.costs["flops"], sign * row.mean.value) for row in base]
    for row in rows:
        if row.against and not math.isnan(row.difference.value):  # their scores compare
            runs = [each.whole[0] for each in (row, *base)]
            if not (metric.name in LOSSES and has_unlike_tokens(runs)):
                needed = inference.flops_to_reach(sign * row.mean.value, curve)
                row.compute_multiple = needed / row.costs["flops"]


# ---- Verdicts


def _judge(row: Row, base: Row | None, rivals: int, summary: Summary, solved_at: float) -> tuple[str, str]:
    """The verdict, or what stood in the way of one. Sets the row's difference if that means anything."""
    metric, split = summary.metric, summary.split
    if base is None:
        return NO_VERDICT, "it has no run at this budget"
    if cause := row.no_score or base.no_score:
        return NO_VERDICT, cause
    if row.whole and base.whole and (cause := _what_is_unlike([row.whole[0], base.whole[0]], metric, split)):
        return NO_VERDICT, cause
    if row.scores and base.scores:
        row.difference = inference.difference_interval(row.scores, base.scores, rivals)
        if row.is_solved_or_not:
            row.difference = Interval(row.difference.value)
    if missing := row.missing + base.missing:  # they need not be like those that did finish
        return NO_VERDICT, f"{missing} of their runs did not finish"
    if not inference.can_differ(len(row.scores), len(base.scores), rivals):
        return NO_VERDICT, f"a verdict needs {inference.seeds_needed(rivals)} seeds of each arm"
    if not has_scipy():
        return NO_VERDICT, "a verdict needs SciPy"
    if metric.target:
        direction = inference.direction(base.to_solve, row.to_solve, rivals)
    else:
        top = solved_at if row.is_solved_or_not else math.inf  # seeds that solve such a task tie
        own, others = ([min(score, top) for score in each.scores] for each in (row, base))
        direction = inference.direction(own, others, rivals)
        direction *= (
            direction * row.difference.value > 0
        )  # winning most seeds does not make up for a collapse
    if not direction:
        return "undecided", ""
    is_better = (direction > 0) == metric.higher_is_better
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
        yield "A verdict comes from an exact rank test of the seeds, corrected for the number of arms."
    if metric.target:
        yield (
            f"Seeds rank by the FLOPs at which a validation first reached {metric.target * 100:g}% accuracy, and "
            "those that never did rank last. The table gives the median."
        )
    elif any(row.solved is not None for row in rows):
        yield f"A seed has solved the task at {solved_at * 100:g}% accuracy."
    if metric.name == "accuracy" and any(row.solved or row.is_solved_or_not for row in rows):
        yield "Where seeds solve a task, the share of those has an exact interval, and the mean has none."
    if any(math.isfinite(row.compute_multiple) for row in rows):
        yield (
            "The compute multiple is the FLOPs that the baseline needs for an arm's mean score, over the arm's own. "
            "It is left out beyond the baseline's curve."
        )
    if any(row.diverged for row in rows):
        shown = f"{worst:.0%}" if metric.is_share else f"{worst:.4g}, the worst that any run had at any step"
        yield f"A seed that diverged scores {shown}."
    if any(row.is_bound for row in rows):
        yield "A loss marked as a bound may be above the true one, so it is never called worse than another."
    digests = [run.launches[0].info["digests"] for run in runs if run.launches]
    if rivals and len({(own.get(DATA), own.get(TEST_DATA)) for own in digests}) > 1:
        yield "The arms do not have the same data, or it is tokenized in other ways."
