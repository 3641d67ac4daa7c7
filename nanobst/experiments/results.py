"""What a run's folder holds in the end, and the one score in it by which arms are tuned and judged."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from nanobst.checkpoint.metrics_file import read_rows
from nanobst.errors import UserError
from nanobst.run_record import Launch, launches, read_json
from nanobst.saved_config import BUDGETS

PLAN = "compare.json"  # in each run folder of compare.py: see Run.write_plan
EXPERIMENT = "experiment.json"  # beside the runs of an experiment, for `nanobst report`
MAX_METRICS_BYTES = 1 << 30
SPENT = 0.99  # a run that got this far has had its budget
LIMITS = {"max_iters": "step", "max_epochs": "epoch"} | {key: key.removeprefix("max_") for key in BUDGETS}
LOSSES = ("loss", "loss_next_token")
LIKELIHOODS = (*LOSSES, "bits_per_byte")
REFEREED = (*LIKELIHOODS, "accuracy", "belief_r2", "passes_per_answer", "flops_per_answer")
_NUMERIC = re.compile(r"-?(\d[-+.,\d\seE]*|nan|inf)")  # a column with no such cell holds someone's notes
Curves = dict[str, dict[float, float]]  # by column of metrics.csv and then by step, in order


@dataclass
class Result:
    folder: Path
    label: str  # the runs of one label are seeds of one arm
    status: str  # finished, unfinished or failed
    curves: Curves = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)  # config.json, if there is one
    info: dict[str, Any] = field(default_factory=dict)  # run_info.json, likewise
    launches: list[Launch] = field(default_factory=list)  # its record, likewise
    varied: dict[str, Any] = field(default_factory=dict)  # the keys that set it apart
    tuned: dict[str, Any] = field(default_factory=dict)
    failure: str = ""

    @property
    def seed(self) -> int | None:
        return self.config.get("seed")

    @property
    def budget(self) -> float:
        return self.config.get("max_flops") or 0.0

    @property
    def arm(self) -> str:
        return arm_of(self.label)

    @property
    def has_diverged(self) -> bool:
        if self.status == "finished":
            return not math.isfinite(self.last("val_loss", 0.0))
        return bool(self.info.get("diverged"))

    @property
    def shortfall(self) -> str:
        """Says so if max_iters or max_epochs ended the run before its budget was spent."""
        limits = {key: self.config[key] for key in LIMITS if self.config.get(key)}
        shares = {key: self.last(LIMITS[key], 0) / limit for key, limit in limits.items()}
        spent, budget = max(((shares[key], key) for key in BUDGETS if key in shares), default=(1, ""))
        reached = [f"{key}={self.config[key]}" for key, share in shares.items() if share >= 1]
        if spent >= SPENT or not reached:
            return ""
        return f"{reached[0]} ended it with {spent:.0%} of {budget}={self.config[budget]:g} spent"

    def has(self, column: str) -> bool:
        """False too for a column that means nothing on this run's data."""
        return column in self.curves and column not in (self.info.get("meaningless_metrics") or ())

    def last(self, column: str, default: float = math.nan) -> float:
        return next(reversed(self.curves[column].values())) if column in self.curves else default

    def steps_reaching(self, accuracy: float) -> list[float]:
        return [step for step, x in self.curves.get("val_accuracy", {}).items() if x >= accuracy]

    def figures(self) -> dict[str, float]:
        """The run's size and cost, and the scores of its last validation and its test."""
        scores = sorted(name for name in self.curves if name.startswith(("val_", "test_")))
        figures = {"parameters": self.info["parameters"]} if self.info.get("parameters") else {}
        figures |= {"steps": self.last("step")} if self.has("step") else {}
        figures |= {
            name: self.last(name) for name in filter(self.has, ("flops", "tokens", "seconds", *scores))
        }
        if self.has("peak_memory"):  # a resumed run starts again from a low one
            figures["peak_memory"] = max(self.curves["peak_memory"].values())
        return figures


def arm_of(label: str) -> str:
    """A label, less the budget that tells an arm's runs apart."""
    return re.sub(r", max_flops=[-+.\deE_]+|\bmax_flops=[-+.\deE_]+(, |$)", "", label) or "all"


def read_result(metrics: Path) -> Result:
    """From a run's metrics.csv and what lies beside it. A CSV file of another name stands alone."""
    folder, curves = metrics.parent, read_metrics(metrics) if metrics.exists() else {}
    if metrics.name != "metrics.csv":
        return Result(folder, str(metrics), "finished", curves)
    config, info, plan = (read_json_object(folder / name) for name in ("config.json", "run_info.json", PLAN))
    is_finished = info.get("finished", not plan)  # a file that stands alone gets the benefit of the doubt
    status = "finished" if is_finished else "failed" if info.get("diverged") else "unfinished"
    label = str(plan.get("label") or (folder if folder.name else metrics))
    return Result(folder, label, status, curves, config, info, launches(folder), plan.get("varied", {}))


def read_json_object(path: Path) -> dict[str, Any]:
    """Empty if the file is missing. Without what a damaged one said, a table could be wrong."""
    if not (value := read_json(path)) and path.is_file():
        raise UserError(f"{path} is damaged, or not the JSON that we wrote; restore it, or move it away")
    return value


def read_metrics(path: Path) -> Curves:
    if path.stat().st_size > MAX_METRICS_BYTES:
        raise UserError(f"{path} is over 1 GiB, too large to draw; keep every tenth row")
    cells: dict[str, dict[float, str]] = defaultdict(dict)
    for row in read_rows(path):
        for column, cell in row.items():
            cells[column][int(row["step"])] = cell  # where a step is there twice, the later row holds

    def number(column: str, step: float) -> float:
        try:
            value = float(cell := cells[column][step])
        except ValueError:
            raise UserError(f"{path}, step {step}: {column}={cell!r:.40} is not a number; fix it") from None
        return value if math.isfinite(value) else math.nan

    numeric = [column for column, own in cells.items() if any(map(_NUMERIC.fullmatch, own.values()))]
    return {column: {step: number(column, step) for step in sorted(cells[column])} for column in numeric}


def spelled(keys: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in keys.items())


def aligned(rows: list[list[str]]) -> list[str]:
    """The lines of a Markdown table whose heading is the first row."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in ruled]


# ---- The metric


class Metric(NamedTuple):
    name: str  # a column of metrics.csv, without its val_ or test_
    higher_is_better: bool
    target: float = 0.0  # if set, seeds rank by the FLOPs at which they reached this accuracy

    @property
    def title(self) -> str:
        if not self.is_refereed:
            return f"self-reported {self.name}"
        titles = {"loss": "next-token loss", "bits_per_byte": "bits per byte", "belief_r2": "belief R2"}
        return titles.get(self.name, self.name)

    @property
    def is_refereed(self) -> bool:
        """Any other column is whatever a model's `measure` returns."""
        return self.name in REFEREED

    @property
    def is_share(self) -> bool:
        return self.name.endswith(("accuracy", "exact_match"))

    def column(self, result: Result, split: str) -> str | None:
        """None if the run has no such score."""
        column = f"{split}_{self.name}"
        if self.name == "loss" and f"{column}_next_token" in result.curves:  # its `loss` is something else
            column += "_next_token"
        return column if result.has(column) else None

    def last(self, result: Result, split: str) -> float:
        """The score at the run's end. NaN if it diverged."""
        column = self.column(result, split)
        return result.last(column) if column and not result.has_diverged else math.nan

    def flops_to_solve(self, result: Result) -> float:
        """Those spent by the first validation that reached the target. Infinite if none did, or if it diverged."""
        steps = result.steps_reaching(self.target)
        if not steps or result.has_diverged:
            return math.inf
        if steps[0] and steps[0] not in result.curves.get("flops", {}):
            raise UserError(f"{result.folder} logged no FLOPs at step {steps[0]:g}; drop target")
        return result.curves["flops"][steps[0]] if steps[0] else 0.0

    def is_withheld(self, result: Result) -> bool:
        """Whether the referee could not check this run's score, so that there is only the model's word for it."""
        for split in "val", "test":
            marked = set(result.curves.get(f"{split}_self_reported", ()))  # steps
            if self.name == "accuracy":  # one that is counted on written answers holds
                marked -= set(result.curves.get(f"{split}_accuracy", ()))
            if marked and self.name in ("accuracy", "belief_r2", *LIKELIHOODS) and not result.has_diverged:
                return True
        return False


ACCURACY, LOSS = Metric("accuracy", True), Metric("loss", False)


def has_unlike_tokens(results: Sequence[Result]) -> bool:
    """Whether a token stands for more text in one run than in another, so that their losses do not compare."""
    pairs = [(LOSS.last(result, "val"), result.last("val_bits_per_byte")) for result in results]
    sizes = [loss / bits for loss, bits in pairs if loss > 0 and bits > 0]
    return bool(sizes) and max(sizes) > 1.02 * min(sizes)


def require_accuracy(name: str) -> None:
    if name not in ("", "accuracy", "val_accuracy", "test_accuracy"):
        raise UserError(f"target is an accuracy, so it cannot go with metric={name}; drop one of the two")


def choose_metric(
    results: Sequence[Result],
    name: str = "",
    higher_is_better: bool | None = None,
    required: bool = False,
    target: float = 0.0,
) -> Metric:
    """The named one, or else the first of accuracy, next-token loss and bits per byte that compares these runs.

    If none does, it is the loss, unless one is named or `required`.
    """
    if target:
        require_accuracy(name)
        return choose_metric(results, "accuracy")._replace(target=target)
    scored = [result for result in results if result.status == "finished" and not result.has_diverged]
    usual = ["accuracy", "bits_per_byte", "loss"] if has_unlike_tokens(scored) else ["accuracy", "loss"]
    if scored and not any({"val_accuracy", "val_exact_match"} & result.curves.keys() for result in scored):
        usual.remove("accuracy")
    for choice in [re.sub("^(val|test)_", "", name)] if name else usual:
        metric = Metric(choice, False)
        lacking = [run for run in scored if not (metric.column(run, "val") or metric.is_withheld(run))]
        if not lacking:
            usually = metric.is_share or choice == "belief_r2"
            return Metric(choice, usually if higher_is_better is None else higher_is_better)
    if not (name or required):
        return LOSS
    own = [column.removeprefix("val_") for column in lacking[0].figures() if column.startswith("val_")]
    raise UserError(
        f"{lacking[0].folder} has no {name or metric.title} to compare; choose a --metric that every run has "
        f"(this one has {', '.join(own) or 'none'})"
    )
