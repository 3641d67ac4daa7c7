"""95% confidence intervals over seeds, from SciPy."""

import functools
import math
import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nanobst.errors import require

ALPHA = 0.05


class Interval(NamedTuple):
    value: float = math.nan
    low: float = math.nan  # the ends are NaN where there are too few seeds
    high: float = math.nan


def scipy_stats() -> Any:
    return require("scipy.stats", "stats")


def mean_interval(scores: Sequence[float], alpha: float = ALPHA) -> Interval:
    """Student's t interval."""
    if len(scores) < 2:
        return Interval(*scores)
    mean, error = statistics.fmean(scores), float(np.std(scores, ddof=1)) / math.sqrt(len(scores))
    half = error * _t_quantile(1 - alpha / 2, len(scores) - 1)
    return Interval(mean, mean - half, mean + half)


@functools.cache
def _t_quantile(share: float, degrees_of_freedom: int) -> float:
    return float(scipy_stats().t.ppf(share, degrees_of_freedom))


def difference_interval(scores: Mapping[Any, float], baseline: Mapping[Any, float], rivals: int) -> Interval:
    """An arm's mean less the baseline's, from their scores by seed. The intervals of all `rivals` hold together.

    Runs of one seed saw the same data, so they are paired. Arms with other seeds get Welch's interval.
    """
    alpha = ALPHA / rivals  # Bonferroni's correction
    if scores.keys() == baseline.keys():
        return mean_interval([scores[seed] - baseline[seed] for seed in scores], alpha)
    samples = list(scores.values()), list(baseline.values())
    difference = statistics.fmean(samples[0]) - statistics.fmean(samples[1])
    if min(map(len, samples)) < 2:
        return Interval(difference)
    with warnings.catch_warnings(action="ignore"):  # SciPy warns when all scores are alike
        ends = scipy_stats().ttest_ind(*samples, equal_var=False).confidence_interval(1 - alpha)
    return Interval(difference, *map(float, ends))


def solved_interval(solved: int, seeds: int) -> Interval:
    """The share of seeds that solve a task, with the exact interval of Clopper and Pearson."""
    ends = scipy_stats().binomtest(solved, seeds).proportion_ci(1 - ALPHA, method="exact")
    return Interval(solved / seeds, *map(float, ends))
