"""Draw the curves in the metrics.csv of one or several runs, and print how they ended, with verdicts.

    python -m nanobst report RUN... [--out=report.png] [--labels=BST,GPT] [--against=flops] [--table=results.csv]

A RUN is a run folder, its metrics.csv, or a folder of runs. Runs of one label are drawn as one band.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from nanobst._text import encodable
from nanobst.errors import UserError, require, run_script, say, warn
from nanobst.experiments import outputs, pictures, summary_files
from nanobst.experiments.curves import Axis, Curves, along, band, find_metrics
from nanobst.experiments.grouping import read_runs
from nanobst.experiments.metric import choose_metric
from nanobst.experiments.results import (
    EXPERIMENT,
    SOLVED_AT,
    Result,
    csv_table,
    markdown_table,
    read_json_object,
)
from nanobst.experiments.summary import Summary, summarise
from nanobst.keys import checked, key, keys_of
from nanobst.overrides import read_command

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
    table: str = key("", "also write the tables here: .md as printed, .tex the intervals, .csv a row a run")
    summary: str = key("", "also write the intervals and verdicts to this .csv file")
    baseline: str = key("", "the label that the others are compared with; left out, the first")
    metric: str = key("", "a score without its val_; left out, accuracy or else the next-token loss")
    higher_is_better: bool | None = key(None, "for that score; None = only for an accuracy")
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
    runs_of: dict[str, list[Curves]] = {}
    for curves, label in zip(runs, labels, strict=True):
        runs_of.setdefault(label, []).append(curves)
    colours = pictures.colours(len(runs_of))
    across = 2 if len(panels) == 4 else min(len(panels), 3)
    down = math.ceil(len(panels) / across)
    figure = figures.Figure(figsize=(4.8 * across, 3.4 * down + 0.5), dpi=130, layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, number, title=panel.title, xlabel=AXIS_TITLES[against])
        shown = {}
        for own, colour in zip(runs_of.values(), colours, strict=True):
            for column, line in panel.columns.items():
                if seeds := [along(curves, column, against) for curves in own if column in curves]:
                    x, mean, low, high = band(seeds)
                    shown[column] = FAINT if line == "faint" else {"linestyle": line}
                    axes.plot(x, mean, color=colour, marker="." if len(x) < 40 else "", **shown[column])
                    if len(seeds) > 1 and line != "faint":
                        axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
        if len(panel.columns) > 1:
            axes.legend(
                [lines.Line2D([], [], color="gray", **style) for style in shown.values()], shown, fontsize=8
            )
        if "val_accuracy" in shown:
            axes.set_ylim(-0.03, 1.03)
    handles = [lines.Line2D([], [], color=colour, linewidth=3) for colour in colours]
    names = [f"{name} ({len(own)} runs)" if len(own) > 1 else name for name, own in runs_of.items()]
    pictures.finish(figure, handles, names, columns=2 * across)
    if title:
        figure.suptitle(title, parse_math=False)
    return figure


def figure_of(results: Sequence[Result], panels: str, title: str = "", against: Axis = "steps") -> Any:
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
    return draw(runs, [result.label for result in results], choose_panels(panels, runs), title, against)


def print_table(table: str) -> None:
    print(encodable(table), end="", flush=True)


def check_threshold(solved_at: float) -> None:
    if solved_at > 1:
        raise UserError(f"solved_at={solved_at:g} is a share, not a percentage; use a value up to 1")


def _as_in_its_experiment(folder: Path, paths: list[Path], options: Options) -> tuple[list[Path], Options]:
    """An experiment's folder says which of its runs count and how they were judged. Flags come first."""
    facts, by_name = read_json_object(folder / EXPERIMENT), {path.parent.name: path for path in paths}
    listed = facts["runs"] if isinstance(facts.get("runs"), list) else []
    counted = [by_name.pop(name) for name in map(str, listed) if name in by_name]
    if not counted:
        return paths, options
    if by_name:
        say(
            f"leaving out {len(by_name)} runs that are not in this experiment's results, such as {min(by_name)}"
        )
    names = (
        ["solved_at"]
        + ["baseline"] * (not options.labels)
        + ["metric", "higher_is_better"] * (not options.metric)
    )
    own = {
        name: checked(keys_of(Options)[name], facts[name])
        for name in names
        if name in facts and getattr(options, name) == getattr(Options, name)
    }
    return counted, replace(options, **own)


def _summary(results: Sequence[Result], options: Options, is_needed: bool) -> Summary | None:
    try:
        metric = choose_metric(results, options.metric, options.higher_is_better)
        return summarise(results, metric, options.baseline, options.solved_at)
    except UserError as error:
        if is_needed or options.metric or options.baseline:
            raise
        warn(f"there are no intervals, since {error}")
        return None


def main(argv: list[str]) -> None:
    folders, options = read_command(Options, argv, __doc__)
    out, table, verdicts = (Path(name).expanduser() for name in (options.out, options.table, options.summary))
    pictures.check_name(out)
    kind = table.suffix.lower()
    if options.table and kind not in (".md", ".csv", ".tex"):
        raise UserError(f"--table={table} must end in .md, .csv or .tex")
    if options.summary and not options.summary.lower().endswith(".csv"):
        raise UserError(f"--summary={options.summary} must end in .csv; --table writes .md and .tex")
    check_threshold(options.solved_at)
    paths = [find_metrics(folder) for folder in folders or ["out"]]
    outputs.claim(path for path in (out, table, verdicts) if path.name)
    if len(folders) == 1:
        paths[0], options = _as_in_its_experiment(Path(folders[0]).expanduser(), paths[0], options)

    results = read_runs(paths, options.labels, options.accept_changes)
    is_needed = kind == ".tex" or bool(options.summary)
    ended = [result for result in results if result.status != "unfinished"]
    summary = _summary(results, options, is_needed) if is_needed or len(ended) > 1 else None
    text = markdown_table(results, options.solved_at)
    print_table(text + ("\n" + summary_files.as_text(summary) if summary else ""))

    tables = {".md": text, ".csv": csv_table(results, options.solved_at)}
    if summary:
        tables |= {
            ".md": f"{text}\n{summary_files.as_markdown(summary)}",
            ".tex": summary_files.as_latex(summary),
        }
    files = {table: tables[kind]} if options.table else {}
    files |= {verdicts: summary_files.as_csv(summary)} if options.summary and summary else {}
    for file, contents in files.items():
        outputs.write({file: contents})
        say(f"wrote {file}")
    figure = figure_of(results, options.panels, options.title, options.against)
    outputs.write({out: pictures.rendered(figure, out.suffix)})
    say(f"wrote {out}")


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
