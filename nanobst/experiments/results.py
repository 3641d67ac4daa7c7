"""What run folders hold in the end, as a table: a row a run in CSV, and a row a label in Markdown."""

import csv
import io
import math
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanobst.errors import UserError
from nanobst.experiments.curves import Curves, read_metrics
from nanobst.run_record import Launch, launches, read_json, settings_of
from nanobst.saved_config import BUDGETS

if TYPE_CHECKING:
    from nanobst.experiments.grid import Run

RECORD = "compare.json"  # in each run folder of compare.py: see grid.Run.record
EXPERIMENT = "experiment.json"  # beside the runs of an experiment: see protocol.tables
SOLVED_AT = 0.9
SPENT = 0.99  # a run that got this far has had its budget
TOTALS = ("flops", "tokens", "seconds", "peak_memory")


@dataclass
class Result:
    folder: Path
    label: str  # the runs of one label are seeds of one experiment
    curves: Curves
    config: dict[str, Any]  # config.json, if there is one
    info: dict[str, Any]  # run_info.json, likewise
    varied: dict[str, Any]  # the keys that set this run apart
    seed: int | None
    status: str  # finished, unfinished or failed
    launches: list[Launch] = field(default_factory=list)  # its record, if it has one

    @property
    def settings(self) -> dict[str, Any]:
        """The keys that the seeds of one experiment share."""
        return {name: value for name, value in settings_of(self.config).items() if name != "seed"}

    @property
    def shortfall(self) -> str:
        """Says so if max_iters or max_epochs ended the run before its budget was spent."""
        last = {name: values[-1] for name, (_, values) in self.curves.items()}

        def share(column: str, key: str) -> float:
            limit = self.config.get(key)
            return last.get(column, 0) / limit if isinstance(limit, int | float) and limit else -1

        spent, budget = max((share(key.removeprefix("max_"), key), key) for key in BUDGETS)
        reached, limit = max(
            (share("step", "max_iters"), "max_iters"), (share("epoch", "max_epochs"), "max_epochs")
        )
        if not (0 <= spent < SPENT and reached >= 1):
            return ""
        return f"{limit}={self.config[limit]} ended it with {spent:.0%} of {budget}={self.config[budget]:g} spent"

    @property
    def meaningful_curves(self) -> Curves:
        hidden = self.info.get("meaningless_metrics") or ()
        return {name: curve for name, curve in self.curves.items() if name not in hidden}

    def figures(self) -> dict[str, float]:
        """The run's size and cost, and the scores of its last validation and its test."""
        last = {name: values[-1] for name, (_, values) in self.meaningful_curves.items()}
        scores = sorted(name for name in last if name.startswith(("val_", "test_")))
        figures = {"parameters": self.info.get("parameters"), "steps": last.get("step")}
        figures |= {name: last.get(name) for name in (*TOTALS, *scores)}
        if "peak_memory" in last:  # a resumed run starts again from a low one
            figures["peak_memory"] = max(self.curves["peak_memory"][1])
        return {name: value for name, value in figures.items() if isinstance(value, int | float)}

    def solved(self, solved_at: float) -> bool | None:
        accuracy = self.figures().get("val_accuracy")
        return None if accuracy is None or self.status != "finished" else accuracy >= solved_at


def read_json_object(path: Path) -> dict[str, Any]:
    """Empty if the file is missing. Without what a damaged one said, a table could be wrong."""
    if not (value := read_json(path)) and path.is_file():
        raise UserError(f"{path} is damaged, or not the JSON that we wrote; restore it, or move it away")
    return value


def read_result(metrics: Path) -> Result:
    """From a run's metrics.csv and what lies beside it. A CSV file of another name stands alone."""
    folder, is_a_run = metrics.parent, metrics.name == "metrics.csv"
    beside = ("config.json", "run_info.json", RECORD)
    config, info, record = (read_json_object(folder / name) if is_a_run else {} for name in beside)
    label = str(record.get("label") or (folder if is_a_run and folder.name else metrics))
    curves = read_metrics(metrics) if metrics.exists() else {}
    # A file with no run_info.json beside it gets the benefit of the doubt.
    status = (
        "finished" if info.get("finished", not record) else "failed" if info.get("diverged") else "unfinished"
    )
    varied, own = record.get("varied", {}), launches(folder) if is_a_run else []
    return Result(folder, label, curves, config, info, varied, config.get("seed"), status, own)


def result_of(run: "Run") -> Result:
    named: dict[str, Any] = {"label": run.label, "varied": run.varied, "seed": run.seed}
    if run.finished or run.diverged:
        status = "finished" if run.finished else "failed"
        return replace(read_result(run.folder / "metrics.csv"), status=status, **named)
    config = {"max_flops": run.keys.get("max_flops")}  # which says in what row it is missing
    return Result(
        run.folder,
        curves={},
        config=config,
        info={},
        status="failed" if run.failure else "unfinished",
        **named,
    )


def csv_table(results: Sequence[Result], solved_at: float) -> str:
    rows = []
    for result in results:
        solved = result.solved(solved_at)
        names = {
            "seed": result.seed,
            "label": result.label,
            "status": result.status,
            "folder": str(result.folder),
        }
        verdict = {} if solved is None else {"solved": int(solved)}
        rows.append(names | verdict | ({} if result.status == "failed" else result.figures()) | result.varied)
    varied = [name for result in results for name in result.varied]
    return csv_text(rows, first=varied)


def csv_text(rows: Sequence[dict[str, Any]], first: Sequence[str] = ()) -> str:
    columns = list(dict.fromkeys([*first, *(name for row in rows for name in row)]))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def _csv_cell(value: Any) -> str:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value is None else str(value)
    is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text)
    return f"'{text}" if re.match(r"\s*[-+=@]|[\t\r]", text) and not is_number else text


def aligned(rows: list[list[str]]) -> list[str]:
    """The lines of a Markdown table whose heading is the first row."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in ruled]


def markdown_table(results: Sequence[Result], solved_at: float) -> str:
    """Each label's mean and standard deviation over its finished runs."""
    finished = [(result, result.figures()) for result in results if result.status == "finished"]
    present = dict.fromkeys(name for _, figures in finished for name in figures)
    scores = [name for name in present if name.startswith(("val_", "test_"))]
    scores.sort(key=lambda name: ("accuracy" not in name, name.startswith("test_"), name))
    costs = [name for name in _COSTS if name in present]
    has_accuracy = "val_accuracy" in present
    rows = [["label", "seeds", *["solved"] * has_accuracy, *scores, *costs]]
    runs_of: dict[str, list[tuple[Result, dict[str, float]]]] = {result.label: [] for result in results}
    for result, figures in finished:
        runs_of[result.label].append((result, figures))
    for label, own in runs_of.items():
        values = {name: [figures[name] for _, figures in own if name in figures] for name in present}
        verdicts = [solved for result, _ in own if (solved := result.solved(solved_at)) is not None]
        row = [markdown_text(label), str(len(own))]
        row += [f"{sum(verdicts)} of {len(verdicts)}" if verdicts else ""] * has_accuracy
        row += [_mean_and_spread(values[name], name) for name in scores]
        row += [_COSTS[name](statistics.fmean(values[name])) if values[name] else "" for name in costs]
        rows.append(row)

    lines = aligned(rows)
    lines += [
        "",
        "Scores are from the end of each run: the mean ± the standard deviation over seeds. Costs are means.",
    ]
    if has_accuracy:
        lines.append(f"A seed has solved the task if its val_accuracy is at least {solved_at * 100:g}%.")
    if "val_loss_next_token" in present:
        lines.append(
            "Where a model has a val_loss_next_token, that is the one to compare with a GPT's val_loss."
        )
    if left_out := [result for result in results if result.status != "finished"]:
        listed = ", ".join(f"{markdown_text(result.folder.name)} ({result.status})" for result in left_out)
        lines.append(f"Left out: {listed}.")
    return "\n".join(lines) + "\n"


_COSTS: dict[str, Callable[[float], str]] = {
    "parameters": "{:,.0f}".format,
    "steps": "{:,.0f}".format,
    "tokens": "{:.3g}".format,
    "flops": "{:.3e}".format,
    "seconds": "{:,.1f}".format,
}


def _mean_and_spread(values: list[float], name: str) -> str:
    if not values:
        return ""
    form = "{:.1%}" if "accuracy" in name else "{:.3g}" if name.endswith("_per_answer") else "{:.4f}"
    mean = statistics.fmean(values)
    if len(values) == 1 or not math.isfinite(mean):
        return form.format(mean)
    return f"{form.format(mean)} ± {form.format(statistics.stdev(values))}"


def markdown_text(text: str) -> str:
    """An underscore inside a word is not markup, so the names of keys stay easy to read."""
    markup = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, r"\\\g<0>", re.sub(r"[\x00-\x1f\x7f]", " ", text))
