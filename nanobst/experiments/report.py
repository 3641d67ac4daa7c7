"""Draw the curves in the metrics.csv of one or several runs, and print a table of how they ended.

    python -m nanobst report RUN... [--out=report.png] [--labels=BST,GPT] [--against=flops] [--table=results.csv]

A RUN is a run folder, its metrics.csv, or a folder of runs. Runs of one label are drawn as one band.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nanobst._text import encodable
from nanobst.atomic import write_text
from nanobst.errors import UserError, require, run_script, say
from nanobst.experiments import pictures
from nanobst.experiments.curves import MAX_METRICS_BYTES as MAX_METRICS_BYTES
from nanobst.experiments.curves import Axis, Curves, along, band, find_metrics
from nanobst.experiments.curves import read_metrics as read_metrics
from nanobst.experiments.grouping import read_runs
from nanobst.experiments.results import SOLVED_AT, Result, csv_table, markdown_table
from nanobst.overrides import key, read_command

FAINT = {"alpha": 0.35, "linewidth": 1}
AXIS_TITLES = {"steps": "step", "tokens": "training tokens", "flops": "training FLOPs", "seconds": "seconds"}


class Panel(NamedTuple):
    title: str
    columns: dict[str, str]  # column of metrics.csv -> line style; a label keeps its colour throughout


PANELS = {
    "loss": Panel(
        "Loss",
        {"val_loss": "-", "train_loss": "faint", "val_loss_next_token": "--", "val_loss_prev_token": ":"},
    ),
    "accuracy": Panel("Validation accuracy", {"val_accuracy": "-"}),
    "lr": Panel("Learning rate", {"lr": "-"}),
    "grad_norm": Panel("Gradient norm", {"grad_norm": "-"}),
    "speed": Panel("Tokens per second", {"tokens_per_sec": "-"}),
}


@dataclass(frozen=True)
class Options:
    out: str = key("report.png", "the picture; .svg and .pdf work too")
    labels: str = key("", "a name for each run or each RUN, separated by commas; equal names make one band")
    panels: str = key("", f"some of {', '.join(PANELS)} or any column; by default those with data")
    title: str = key("", "a heading above the panels")
    against: Axis = key("steps", "what goes along the x axis")
    table: str = key("", "also write the table here: .md has a row a label, and .csv a row a run")
    solved_at: float = key(SOLVED_AT, "a seed has solved the task if it ends with this val_accuracy", least=0)
    accept_changes: bool = key(False, "let runs share a row though their code differs")


def choose_panels(wanted: str, runs: list[Curves]) -> list[Panel]:
    columns = {column for curves in runs for column in curves}
    if not wanted:
        panels = [panel for panel in PANELS.values() if columns & set(panel.columns)]
        if not panels:
            raise UserError("these runs have logged nothing to draw yet; try again after a few steps")
        return panels
    panels = [PANELS.get(name, Panel(name, {name: "-"})) for name in map(str.strip, wanted.split(","))]
    for panel in panels:
        if not columns & set(panel.columns):
            raise UserError(
                f"no run has data for {panel.title!r}; the columns are {', '.join(sorted(columns))}"
            )
    return panels


def draw(
    runs: list[Curves], labels: list[str], panels: list[Panel], title: str = "", against: Axis = "steps"
) -> Any:
    """A matplotlib Figure. It is made without pyplot, so it needs no display."""
    figures, lines = require("matplotlib.figure", "plot"), require("matplotlib.lines", "plot")
    names = list(dict.fromkeys(labels))
    across = 2 if len(panels) == 4 else min(len(panels), 3)
    down = math.ceil(len(panels) / across)
    figure = figures.Figure(figsize=(4.8 * across, 3.4 * down + 0.5), dpi=130, layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, number, title=panel.title, xlabel=AXIS_TITLES[against])
        shown = {}
        for index, name in enumerate(names):
            own = [curves for curves, label in zip(runs, labels, strict=True) if label == name]
            for column, line in panel.columns.items():
                if seeds := [along(curves, column, against) for curves in own if column in curves]:
                    x, mean, low, high = band(seeds)
                    shown[column] = FAINT if line == "faint" else {"linestyle": line}
                    axes.plot(x, mean, color=f"C{index}", marker="." if len(x) < 40 else "", **shown[column])
                    if len(seeds) > 1 and line != "faint":
                        axes.fill_between(x, low, high, color=f"C{index}", alpha=0.2, linewidth=0)
        if len(panel.columns) > 1:
            axes.legend(
                [lines.Line2D([], [], color="gray", **style) for style in shown.values()], shown, fontsize=8
            )
        if "val_accuracy" in shown:
            axes.set_ylim(-0.03, 1.03)
    handles = [lines.Line2D([], [], color=f"C{index}", linewidth=3) for index in range(len(names))]
    names = [f"{name} ({labels.count(name)} runs)" if labels.count(name) > 1 else name for name in names]
    pictures.finish(figure, handles, names, columns=2 * across)
    if title:
        figure.suptitle(title, parse_math=False)
    return figure


def save_picture(
    results: Sequence[Result], out: Path, panels: str, title: str = "", against: Axis = "steps"
) -> None:
    """A metric that means nothing for a run's data is drawn only if `panels` names that very column."""
    named = {name.strip() for name in panels.split(",")}
    runs = [
        result.meaningful_curves | {n: result.curves[n] for n in named & set(result.curves)}
        for result in results
    ]
    for result in results:
        has_trained = any(steps[-1] > 0 for steps, _ in result.curves.values())
        if against != "steps" and against not in result.curves and has_trained:
            raise UserError(f"{result.folder} has no {against} column in its metrics; use --against=steps")
    figure = draw(runs, [result.label for result in results], choose_panels(panels, runs), title, against)
    pictures.save(figure, out)


def print_table(table: str) -> None:
    print(encodable(table), end="", flush=True)


def check_threshold(solved_at: float) -> None:
    if solved_at > 1:
        raise UserError(f"solved_at={solved_at:g} is a share, not a percentage; use a value up to 1")


def main(argv: list[str]) -> None:
    folders, options = read_command(Options, argv, __doc__)
    out, table = Path(options.out).expanduser(), Path(options.table).expanduser()
    pictures.check_name(out)
    if options.table and table.suffix.lower() not in (".md", ".csv"):
        raise UserError(f"--table={table} must end in .md or .csv")
    check_threshold(options.solved_at)
    paths = [find_metrics(folder) for folder in folders or ["out"]]
    if table.name == "metrics.csv" or table.resolve() in [path.resolve() for own in paths for path in own]:
        raise UserError(f"--table={table} would replace a run's metrics; choose another name")

    results = read_runs(paths, options.labels, options.accept_changes)
    summary = markdown_table(results, options.solved_at)
    print_table(summary)
    if options.table:
        table.parent.mkdir(parents=True, exist_ok=True)
        write_text(table, summary if table.suffix.lower() == ".md" else csv_table(results, options.solved_at))
        say(f"wrote {table}")
    save_picture(results, out, options.panels, options.title, options.against)
    say(f"wrote {out}")


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
