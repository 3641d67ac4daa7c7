"""Which keys an arm tries, and which it keeps. Every arm gets as many runs.

One key changes at a time, so no two are confounded. Then comes successive halving (Jamieson and Talwalkar, 2016):
the better trials run again on further seeds, so that a lucky one does not win.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from nanobst.experiments.results import LOSS, Metric, Result

FIRST_SEED = 1_000_000  # far from the reported ones, so that adding seeds needs no new tuning
Keys = dict[str, Any]
Choices = Mapping[str, Sequence[Any]]  # a name such as "a,b" has pairs of values, which change together


def seeds(reported: Sequence[int], count: int) -> list[int]:
    return list(itertools.islice((n for n in itertools.count(FIRST_SEED) if n not in reported), count))


def as_keys(name: str, value: Any) -> Keys:
    names = [each.strip() for each in name.split(",")]
    return dict(zip(names, value if names[1:] else [value], strict=True))


def first_keys(choices: Choices) -> Keys:
    return {k: x for name, values in choices.items() for k, x in as_keys(name, spread(values, 1)[0]).items()}


def has_a_choice(choices: Choices, runs: int) -> bool:
    return runs > 1 and any(len(values) > 1 for values in choices.values())


def search(
    choices: Choices, runs: int, rank_of: Callable[[Keys], Any], is_valid: Callable[[Keys], bool] = bool
) -> Generator[list[Keys], None, Keys]:
    """Yields rounds of trials, `runs` in all, and returns the winner. `rank_of` must know each round by the next."""
    best, tried = first_keys(choices), list[Keys]()
    if not has_a_choice(choices, runs):
        return best
    room = runs - 2 * (runs // 6)  # for new keys; the rest are kept for running again
    counts = _share_out([len(values) for values in choices.values()], room - 1)
    spare = room - 1 - sum(count - 1 for count in counts)

    for (name, listed), count in zip(choices.items(), counts, strict=True):
        if count == 1:
            continue
        values = spread(listed, count)
        yield (new := [keys for x in values if (keys := best | as_keys(name, x)) not in tried])
        tried += new
        best = min(tried, key=rank_of)
        further = _beyond(values, best.get(name)) if spare and count > 2 else None
        if further is not None and is_valid(best | {name: further}):  # the range moves, once
            yield (new := [best | {name: further}])
            tried, spare = tried + new, spare - 1
            best = min(tried, key=rank_of)

    left, contenders = runs - len(tried), sorted(tried, key=rank_of)
    while left:
        kept = max(2, min(math.ceil(len(contenders) / 2), left - 2))
        contenders = contenders[: kept + (left - kept) % 2]  # so that no run is left over
        yield contenders[:left]
        left, contenders = max(0, left - len(contenders)), sorted(contenders, key=rank_of)
    return contenders[0]


def rank(trials: Sequence[Result], metric: Metric) -> list[float]:
    """Of one set of keys, by the last validations of its runs. The loss breaks a tie, as when all solve the task."""
    whole = [trial for trial in trials if trial.status == "finished" and not trial.has_diverged]

    def costs(trial: Result) -> list[float]:
        scores = [(-1 if by.higher_is_better else 1) * by.last(trial, "val") for by in (metric, LOSS)]
        if metric.target:  # a run that never got there counts as needing twice its FLOPs
            scores.insert(0, min(metric.flops_to_solve(trial), 2 * trial.last("flops")))
        return [score if math.isfinite(score) else math.inf for score in scores]

    return [1 - len(whole) / len(trials), *map(statistics.fmean, zip(*map(costs, whole), strict=True))]


def edges(tried: Sequence[Keys], winner: Keys) -> list[str]:
    """The winner's numbers that are at an end of those tried, so that a better one may lie beyond."""
    found = []
    for name, value in winner.items():
        values = [keys[name] for keys in tried]
        if _are_numbers(values) and min(values) < max(values) and value in (min(values), max(values)):
            found.append(f"{name}={value} is the {'lowest' if value == min(values) else 'highest'} tried")
    return found


def _share_out(sizes: list[int], changes: int) -> list[int]:
    """How many of its values each key gets to try. The keys take turns."""
    turns = [key for turn in range(1, max(sizes)) for key, size in enumerate(sizes) if turn < size]
    return [1 + turns[:changes].count(key) for key in range(len(sizes))]


def spread(values: Sequence[Any], count: int) -> list[Any]:
    """The one in the middle, and then each time the one that is farthest from those before it."""
    values = sorted(values) if _are_numbers(values) else values
    places = [(len(values) - 1) // 2]
    while len(places) < min(count, len(values)):
        places.append(max(range(len(values)), key=lambda n: min(abs(n - place) for place in places)))
    return [values[place] for place in places]


def _beyond(values: Sequence[Any], winner: Any) -> float | None:
    """The next value past the end of the range at which the winner lies, if it does."""
    if not _are_numbers(values) or winner not in (min(values), max(values)) or min(values) <= 0:
        return None
    neighbour = sorted(values)[1 if winner == min(values) else -2]
    further = float(f"{winner * winner / neighbour:.2g}")
    further = round(further) if all(isinstance(value, int) for value in values) else further
    return further if further > 0 and not min(values) <= further <= max(values) else None


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)
