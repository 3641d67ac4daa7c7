"""What several tries at each row are worth: the chance that one of k is right, and the answer that most agree on."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any


def pass_at(k: int, tries: int, right: int) -> float:
    """The chance that k of these tries hold a right one (Chen et al., 2021, arXiv 2107.03374)."""
    return 1 - math.comb(tries - right, k) / math.comb(tries, k)


def scores_of(answers: Sequence[Any], tries: int, asked_share: float = 1.0) -> dict[str, Any]:
    """`answers` holds each row's tries in turn. A row that could not be asked counts as wrong."""
    rows = [answers[first : first + tries] for first in range(0, len(answers), tries)]
    rights, votes = [sum(each.right for each in row) for row in rows], []
    for row in rows:  # of tied answers, the first to be drawn wins
        [(text, _)] = Counter(each.generated for each in row).most_common(1)
        votes.append(next(each.right for each in row if each.generated == text))
    sizes = sorted({2**power for power in range(tries.bit_length())} | {tries})
    chances = {k: asked_share * fmean([pass_at(k, tries, right) for right in rights] or [0]) for k in sizes}
    return {"pass_at": chances, "majority_accuracy": asked_share * fmean(votes or [0])}
