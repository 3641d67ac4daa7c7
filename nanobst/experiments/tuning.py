"""Which of its choices an arm tries, and which of those it keeps."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from nanobst.experiments.results import LOSS, Metric, Result

FIRST_TUNING_SEED = 1_000_000  # far from the reported ones, so that adding seeds needs no new tuning


def tuning_seed(seeds: Sequence[int]) -> int:
    return next(seed for seed in itertools.count(FIRST_TUNING_SEED) if seed not in seeds)


def spread(choices: Mapping[str, Sequence[Any]], trials: int) -> list[dict[str, Any]]:
    """`trials` combinations, or all if there are no more. More trials begin with the same ones.

    The first is in the middle. Each next one has the values that were tried least, and is far from the others.
    """
    ordered = {name: sorted(values) if _are_numbers(values) else values for name, values in choices.items()}
    points = _points(tuple(len(values) for values in ordered.values()), trials)
    return [
        {name: ordered[name][index] for name, index in zip(ordered, point, strict=True)} for point in points
    ]


@functools.cache  # most arms have the same choices
def _points(sizes: tuple[int, ...], trials: int) -> list[tuple[int, ...]]:
    def distance(one: Sequence[float], other: Sequence[float]) -> float:
        return round(sum(((a - b) / size) ** 2 for a, b, size in zip(one, other, sizes, strict=True)), 9)

    middle = [(size - 1) / 2 for size in sizes]
    room = {point: -distance(point, middle) for point in itertools.product(*map(range, sizes))}
    chosen: list[tuple[int, ...]] = []
    uses: Counter[tuple[int, int]] = Counter()  # of each key's each value
    while room and len(chosen) < trials:
        best = min(room, key=lambda point: (sum(uses[value] for value in enumerate(point)), -room[point]))
        room = {
            p: min(distance(p, best), gap if chosen else math.inf) for p, gap in room.items() if p != best
        }
        chosen.append(best)
        uses.update(enumerate(best))
    return chosen


def by_arm(trials: Sequence[Result]) -> dict[tuple[str, float], list[Result]]:
    """The trials of each arm at each budget."""
    searches: dict[tuple[str, float], list[Result]] = {}
    for trial in trials:
        searches.setdefault((trial.varied["arm"], trial.budget), []).append(trial)
    return searches


def best_trial(trials: Sequence[Result], metric: Metric) -> Result:
    """By the last validation. The loss breaks a tie, as when all solve the task. A diverged trial comes last."""

    def rank(trial: Result) -> list[float]:
        scores = [(-1 if by.higher_is_better else 1) * by.last(trial, "val") for by in (metric, LOSS)]
        return [score if math.isfinite(score) else math.inf for score in scores]

    return min(trials, key=rank)


def edges(trials: Sequence[Result], winner: Result) -> list[str]:
    """The winner's numbers that are at an end of those tried, so that a better one may lie beyond."""
    found = []
    for name, value in winner.tuned.items():
        values = [trial.tuned[name] for trial in trials]
        if _are_numbers(values) and min(values) < max(values) and value in (min(values), max(values)):
            found.append(f"{name}={value} is the {'lowest' if value == min(values) else 'highest'} tried")
    return found


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)
