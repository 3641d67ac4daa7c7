"""The one score by which arms are tuned and judged, and where a run has it."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from nanobst.errors import UserError
from nanobst.experiments.results import Result

TITLES = {"loss": "next-token loss", "bits_per_byte": "bits per byte"}


class Metric(NamedTuple):
    name: str  # a column of metrics.csv, without its val_ or test_
    higher_is_better: bool

    @property
    def title(self) -> str:
        return TITLES.get(self.name, self.name)

    @property
    def is_share(self) -> bool:
        return self.name.endswith(("accuracy", "exact_match"))

    def column(self, result: Result, split: str) -> str | None:
        """None if the run has no such score, or one that means nothing on its data."""
        column = f"{split}_{self.name}"
        if self.name == "loss" and f"{column}_next_token" in result.curves:  # its `loss` is something else
            column += "_next_token"
        return column if column in result.meaningful_curves else None

    def last(self, result: Result, split: str) -> float:
        """The score at the run's end. NaN if it diverged."""
        column = self.column(result, split)
        return result.curves[column][1][-1] if column and not has_diverged(result) else math.nan

    def is_self_reported(self, result: Result) -> bool:
        """Whether the run has only its model's word for this score, where any other run's is checked."""
        if "val_self_reported" not in result.curves or has_diverged(result):
            return False
        if self.name == "accuracy":  # one that is counted on written answers holds
            return "val_exact_match" in result.curves
        return self.name in ("loss", "loss_next_token", "bits_per_byte")

    def is_bound(self, result: Result, split: str) -> bool:
        return self.column(result, split) in (result.info.get("bounds") or ())


ACCURACY, LOSS, BITS_PER_BYTE = (
    Metric("accuracy", True),
    Metric("loss", False),
    Metric("bits_per_byte", False),
)


def has_diverged(result: Result) -> bool:
    losses = result.curves.get("val_loss", ([], [0.0]))[1]
    return bool(result.info.get("diverged")) or (
        result.status == "finished" and not math.isfinite(losses[-1])
    )


def has_unlike_tokens(results: Sequence[Result]) -> bool:
    """Whether a token stands for more text in one run than in another, so that their losses do not compare."""
    pairs = [(LOSS.last(result, "val"), BITS_PER_BYTE.last(result, "val")) for result in results]
    sizes = [loss / bits for loss, bits in pairs if loss > 0 and bits > 0]
    return bool(sizes) and max(sizes) > 1.02 * min(sizes)


def choose_metric(results: Sequence[Result], name: str = "", higher_is_better: bool | None = None) -> Metric:
    """The named one, or else the first of accuracy, next-token loss and bits per byte that compares these runs."""
    scored = [result for result in results if result.status == "finished" and not has_diverged(result)]
    usual = ["accuracy", "bits_per_byte", "loss"] if has_unlike_tokens(scored) else ["accuracy", "loss"]
    for choice in [re.sub("^(val|test)_", "", name)] if name else usual:
        metric = Metric(choice, False)
        lacking = [run for run in scored if not (metric.column(run, "val") or metric.is_self_reported(run))]
        if not lacking:
            return Metric(choice, metric.is_share if higher_is_better is None else higher_is_better)
    own = [
        column.removeprefix("val_") for column in lacking[0].meaningful_curves if column.startswith("val_")
    ]
    raise UserError(
        f"{lacking[0].folder} has no {metric.title} to compare; choose a --metric that every run has "
        f"(this one has {', '.join(own) or 'none'})"
    )
