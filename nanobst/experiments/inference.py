"""What some seeds' scores say about an arm: intervals, an exact rank test, and a multiple of compute."""

import functools
import importlib.util
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nanobst.errors import require

ALPHA = 0.05
MOST_PERMUTATIONS = 20_000  # all of them up to eight seeds an arm, and a fixed sample beyond


class Interval(NamedTuple):
    value: float = math.nan
    low: float = math.nan  # the ends are NaN where the seeds give none
    high: float = math.nan


def has_scipy() -> bool:
    """A grid and a report give their means without it."""
    return importlib.util.find_spec("scipy") is not None


def scipy_stats() -> Any:
    return require("scipy.stats", "stats")


def mean_interval(scores: Sequence[float]) -> Interval:
    """Student's t interval. Scores that are all alike tell nothing of their spread, so they get none."""
    mean = statistics.fmean(scores) if scores else math.nan
    if len(set(scores)) < 2 or not has_scipy():
        return Interval(mean)
    error = statistics.stdev(scores) / math.sqrt(len(scores))
    return Interval(mean, *map(float, scipy_stats().t.interval(1 - ALPHA, len(scores) - 1, mean, error)))


def share_interval(count: int, total: int) -> Interval:
    """The exact interval of Clopper and Pearson."""
    if not has_scipy():
        return Interval(count / total)
    ends = scipy_stats().binomtest(count, total).proportion_ci(1 - ALPHA, method="exact")
    return Interval(count / total, *map(float, ends))


# ---- Two arms, by the rank test of Mann and Whitney. Bonferroni's correction shares ALPHA among the `rivals`.


def can_differ(seeds: int, other_seeds: int, rivals: int) -> bool:
    """Whether it would be enough if every seed of one arm beat every seed of the other."""
    return min(seeds, other_seeds) > 1 and math.comb(seeds + other_seeds, seeds) >= 2 * rivals / ALPHA


def seeds_needed(rivals: int) -> int:
    return next(seeds for seeds in itertools.count(1) if can_differ(seeds, seeds, rivals))


def direction(scores: Sequence[float], others: Sequence[float], rivals: int) -> int:
    """1 if `scores` rank higher than chance explains, -1 if lower, and else 0. It is exact with ties too."""
    ranks = scipy_stats().rankdata([*scores, *others])
    own, by_chance = ranks[: len(scores)].sum(), _rank_sums(tuple(np.sort(ranks)), len(scores))
    if len(by_chance) == MOST_PERMUTATIONS:  # a sample of them must hold the one that was seen
        by_chance = np.append(by_chance, own)
    level = ALPHA / rivals / 2
    return int(np.mean(by_chance >= own) <= level) - int(np.mean(by_chance <= own) <= level)


def difference_interval(scores: Sequence[float], others: Sequence[float], rivals: int) -> Interval:
    """The difference of the means, in the interval of the shifts that the test accepts (Hodges and Lehmann)."""
    difference, n = statistics.fmean(scores) - statistics.fmean(others), len(scores)
    if not (has_scipy() and can_differ(n, len(others), rivals)):
        return Interval(difference)
    wins_by_chance = _rank_sums(tuple(range(n + len(others))), n) - n * (n - 1) / 2
    place = int(wins_by_chance[int(len(wins_by_chance) * ALPHA / rivals / 2)])
    gaps = np.sort(np.subtract.outer(scores, others), axis=None).tolist()
    return Interval(difference, min(gaps[place - 1], difference), max(gaps[-place], difference))


@functools.lru_cache(maxsize=1024)
def _rank_sums(ranks: tuple[float, ...], count: int) -> np.ndarray:
    """The sum of `count` of these ranks, for each way to choose them, in order."""
    test = scipy_stats().permutation_test(
        (ranks[:count], ranks[count:]),
        lambda chosen, _, axis: chosen.sum(axis),
        n_resamples=MOST_PERMUTATIONS,
        batch=2000,
        random_state=0,
    )
    return np.sort(test.null_distribution)


def flops_to_reach(score: float, curve: Sequence[tuple[float, float]]) -> float:
    """On a curve of (FLOPs, score), where higher is better. NaN outside it, since nothing is extrapolated."""
    records: list[tuple[float, float]] = []  # a budget that did no better than a smaller one is never needed
    for flops, reached in sorted(curve, key=lambda point: (point[0], -point[1])):
        if not records or reached > records[-1][1]:
            records.append((math.log(flops), reached))
    if len(records) < 2 or not records[0][1] <= score <= records[-1][1]:
        return math.nan
    smooth = require("scipy.interpolate", "stats").PchipInterpolator(*zip(*records, strict=True))
    places = np.linspace(records[0][0], records[-1][0], 1000)
    return math.exp(np.interp(score, smooth(places), places))
