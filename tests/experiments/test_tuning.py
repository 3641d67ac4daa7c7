"""Which keys the tuning tries and keeps, on made-up scores."""

import itertools
import math
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from nanobst.experiments import tuning
from nanobst.experiments.results import Metric, Result


def tuned_by(choices, runs, rank_of, train=lambda keys: None, **options):
    """Every trial in order, and the winner."""
    rounds, tried = tuning.search(choices, runs, rank_of, **options), []
    while True:
        try:
            tried += (new := next(rounds))
        except StopIteration as end:
            return tried, end.value
        for keys in new:
            train(keys)


def tuned_with_luck(choices, runs, score):
    seen = defaultdict(list)
    return tuned_by(
        choices,
        runs,
        lambda keys: -statistics.fmean(seen[str(keys)]),
        lambda keys: seen[str(keys)].append(score(keys)),
    )


def doublings(sizes):
    return {f"key{n}": [2**power for power in range(4, 4 + size)] for n, size in enumerate(sizes)}


@pytest.mark.parametrize("sizes", [(2,), (4,), (20,), (4, 2), (1, 3), (5, 3, 4), (2,) * 6])
def test_every_arm_gets_as_many_runs_and_one_key_changes_at_a_time(sizes):
    random = np.random.default_rng(0)
    for runs in range(2, 20):
        tried, winner = tuned_with_luck(doublings(sizes), runs, lambda _: random.normal())
        assert len(tried) == runs and winner in tried and (runs < 6 or tried.count(winner) > 1)
        for place, keys in enumerate(tried[1:], 1):
            assert min(sum(keys[name] != other[name] for name in keys) for other in tried[:place]) <= 1


def test_a_lucky_trial_does_not_win():
    scores = {1: [0.1], 2: [1.0, 0.5, 0.5], 3: [0.9, 0.9, 0.9], 4: [0.2]}
    assert tuned_with_luck({"lr": [1, 2, 3, 4]}, 8, lambda keys: scores[keys["lr"]].pop(0))[1] == {"lr": 3}


@pytest.mark.parametrize(
    "values, sign, winner",
    [([1e-3, 2e-3, 4e-3], 1, 8e-3), ([3e-3, 1e-3, 1e-2], -1, 3.3e-4), ([2, 4, 6], 1, 9), ([1, 2, 3], -1, 1)],
)
def test_a_winner_at_an_end_moves_the_range_once(values, sign, winner):
    tried, best = tuned_by({"x": values}, 12, lambda keys: -sign * keys["x"])
    assert best == {"x": winner} and {keys["x"] for keys in tried} == {*values, winner}
    assert tuning.edges(tried, best) == [f"x={winner} is the {'highest' if sign > 0 else 'lowest'} tried"]
    assert (
        tuned_by({"x": values}, 12, lambda keys: -sign * keys["x"], is_valid=lambda _: False)[1]["x"]
        in values
    )


def test_few_trials_reach_both_ends_of_a_range_and_no_reported_seed():
    assert tuning.spread([3, 1, 7, 5, 2, 6, 4], 3) == [4, 1, 7]
    assert tuning.seeds([0, 1_000_001], 2) == [1_000_000, 1_000_002]


def test_a_run_that_diverged_or_never_solved_the_task_counts_against_its_keys():
    def trial(*accuracies, loss=1.0):
        curves = {
            "val_accuracy": dict(enumerate(accuracies, 1)),
            "flops": {1: 1.0, 2: 2.0},
            "val_loss": {2: loss},
        }
        return Result(Path(), "", "finished", curves)

    early, late, never, diverged = trial(1, 0.99), trial(0, 1), trial(0, 0.5), trial(1, 1, loss=math.nan)
    ordered = [[early], [late], [early, never], [never], [early, diverged], [diverged]]
    assert (
        sorted(ordered[::-1], key=lambda runs: tuning.rank(runs, Metric("accuracy", True, 0.99))) == ordered
    )


def shortfalls(sizes, runs, searches):
    """How far the keys that are kept fall short of the best listed ones: with halving, and with one run each.

    The true score is a parabola in each key's logarithm, whose top may lie a step outside the range. Its spread
    over the listed keys is 1, and so is a run's luck. The rival tries every combination once.
    """
    random, choices, found = np.random.default_rng(0), doublings(sizes), []
    grid = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    assert len(grid) == runs
    for _ in range(searches):
        tops = [random.uniform(3, 4 + size) for size in sizes]

        def true(keys, tops=tops):
            return -sum((math.log2(x) - top) ** 2 for x, top in zip(keys.values(), tops, strict=True))

        spread, best = np.std(list(map(true, grid))), max(map(true, grid))

        def score(keys, true=true, spread=spread):
            return true(keys) + spread * random.normal()

        kept = tuned_with_luck(choices, runs, score)[1], max(grid, key=score)
        found.append([(best - true(keys)) / spread for keys in kept])
    return np.mean(found, axis=0)


@pytest.mark.parametrize("sizes", [(8,), (4, 2), (4, 3)])
def test_halving_keeps_better_keys_than_one_run_of_each(sizes):
    halving, once = shortfalls(sizes, math.prod(sizes), 2000)
    assert halving < 0.95 * once
