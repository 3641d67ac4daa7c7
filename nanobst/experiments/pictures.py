"""The pictures of runs: their curves, and their final scores. None uses pyplot, so none needs a display."""

import io
import itertools
import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nanobst._text import encodable
from nanobst.atomic import atomic_file
from nanobst.errors import UserError, require
from nanobst.experiments.experiment import Axis
from nanobst.experiments.inference import Interval
from nanobst.experiments.results import Result
from nanobst.experiments.summary import Summary

CHARACTERS_AN_INCH = 11  # in a legend
AXIS_TITLES = {"steps": "step", "tokens": "training tokens", "flops": "training FLOPs", "seconds": "seconds"}
PANELS = {  # name -> title, columns of metrics.csv
    "loss": ("Loss", ["val_loss", "train_loss", "val_loss_next_token", "val_loss_prev_token"]),
    "accuracy": ("Validation accuracy", ["val_accuracy"]),
    "lr": ("Learning rate", ["lr"]),
    "grad_norm": ("Gradient norm", ["grad_norm"]),
    "speed": ("Tokens per second", ["tokens_per_sec"]),
}
STYLES: dict[str, dict[str, Any]] = {  # a label keeps its colour throughout
    "train_loss": {"alpha": 0.35, "linewidth": 1},
    "val_loss_next_token": {"linestyle": "--"},
    "val_loss_prev_token": {"linestyle": ":"},
}


def new_figure(width: float, height: float) -> Any:
    return require("matplotlib.figure", "plot").Figure((width, height), dpi=130, layout="constrained")


def draw_curves(results: Sequence[Result], wanted: str = "", title: str = "", against: Axis = "steps") -> Any:
    """The `wanted` panels or columns, or else the panels that have data. Each label is one line in a band."""
    names, panels = [name.strip() for name in wanted.split(",") if name.strip()], {}
    logged = {column for result in results for column in result.curves}
    for name in names or PANELS:
        heading, columns = PANELS.get(name, (name, [name]))
        if logged & set(columns):
            panels[heading] = columns
        elif names:
            raise UserError(f"no run has data for {heading!r}; the columns are {', '.join(sorted(logged))}")
    if not panels:
        raise UserError("these runs have logged nothing to draw yet; try again after a few steps")
    runs_of = defaultdict(list)
    for result in results:
        runs_of[result.label].append(result)

    across = 2 if len(panels) == 4 else min(len(panels), 3)
    down, palette = math.ceil(len(panels) / across), colours(len(runs_of))
    figure, line = new_figure(4.8 * across, 3.4 * down + 0.5), require("matplotlib.lines", "plot").Line2D
    for number, (heading, columns) in enumerate(panels.items(), 1):
        axes, shown = figure.add_subplot(down, across, number, title=heading, xlabel=AXIS_TITLES[against]), {}
        for (runs, colour), column in itertools.product(zip(runs_of.values(), palette, strict=True), columns):
            # A column that means nothing on a run's data is drawn only by its own name.
            if own := [run for run in runs if run.has(column) or (column in names and column in run.curves)]:
                x, values = _on_one_axis(own, column, against)
                shown[column] = STYLES.get(column, {})
                axes.plot(x, values.mean(0), color=colour, marker="." if len(x) < 40 else "", **shown[column])
                if len(own) > 1 and column != "train_loss":
                    axes.fill_between(x, values.min(0), values.max(0), color=colour, alpha=0.2, linewidth=0)
        if len(columns) > 1:
            axes.legend([line([], [], color="gray", **style) for style in shown.values()], shown, fontsize=8)
        if "val_accuracy" in shown:
            axes.set_ylim(-0.03, 1.03)
    labels = [f"{label} ({len(runs)} runs)" if len(runs) > 1 else label for label, runs in runs_of.items()]
    finish(figure, [line([], [], color=colour, linewidth=3) for colour in palette], labels, 2 * across)
    if title:
        figure.suptitle(title, parse_math=False)
    return figure


def _on_one_axis(runs: Sequence[Result], column: str, against: Axis) -> tuple[np.ndarray, np.ndarray]:
    """(places,) and (runs, places). Each run is interpolated, and one that ended early keeps its last value."""
    curves = []
    for run in runs:
        places = np.array(list(run.curves[column]))
        if against != "steps":
            if against not in run.curves and places[-1] > 0:
                raise UserError(f"{run.folder} has no {against} column in its metrics; use --against=steps")
            totals = {0.0: 0.0} | run.curves.get(against, {})
            places = np.interp(places, list(totals), list(totals.values()))
        curves.append((places, list(run.curves[column].values())))
    x = np.unique(np.concatenate([places for places, _ in curves]))
    x = x[x >= max(places[0] for places, _ in curves)]
    return x, np.array([np.interp(x, *curve) for curve in curves])


def draw_scores(summary: Summary) -> Any:
    """The final score against the FLOPs spent, and beside it the compute multiples if there are any."""
    metric, has_multiples = summary.metric, any(math.isfinite(row.compute_multiple) for row in summary.rows)
    panels, scale = 1 + has_multiples, 100 if metric.is_share and not metric.target else 1
    figure = new_figure(2 + 4.4 * panels, 4.2)
    axes = figure.add_subplot(
        1, panels, 1, xscale="log", xlabel="training FLOPs, with the arms set a little apart"
    )
    if has_multiples:
        multiples = figure.add_subplot(
            1, 2, 2, sharex=axes, xlabel="training FLOPs", ylabel="compute multiple"
        )
        multiples.set_title("The FLOPs that the baseline needs to match an arm, over its own", fontsize=10)
        multiples.axhline(1, color="gray", linestyle=":")
    arms, handles = defaultdict(list), []
    for row in summary.rows:
        if row.scores and row.costs.get("flops"):
            arms[row.arm + " (a bound)" * row.is_bound].append(row)
    for number, (rows, colour) in enumerate(zip(arms.values(), colours(len(arms)), strict=True)):
        shift = 1.2 ** ((number + 0.5) / len(arms) - 0.5)  # or the arms would hide each other
        flops = np.array([row.costs["flops"] for row in rows])
        centres = [Interval(row.flops_to_solve) if metric.target else row.mean for row in rows]
        centre, low, high = scale * np.array(centres).T
        handles += axes.plot(shift * flops, centre, "o-", color=colour)
        axes.vlines(shift * flops, low, high, color=colour)
        for place, row in zip(shift * flops, rows, strict=True):
            seeds = scale * np.array(row.to_solve or row.scores)
            axes.plot([place] * len(seeds), seeds, ".", color=colour, alpha=0.35)
            if never := np.isinf(seeds).sum():
                axes.text(place, 1, never, color=colour, ha="center", transform=axes.get_xaxis_transform())
        if has_multiples:
            multiples.plot(flops, [row.compute_multiple for row in rows], "o-", color=colour)
    if spent := [row.costs["flops"] for rows in arms.values() for row in rows]:
        axes.set_xlim(min(spent) / 1.6, max(spent) * 1.6)
        ticks = sorted({float(f"{flops:.2g}") for flops in spent})
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_xticks([], minor=True)
    if has_multiples:
        multiples.set_ylim(bottom=0)
    if metric.target:
        axes.set_ylabel(f"FLOPs to reach {100 * metric.target:g}% accuracy")
        axes.set_title(
            "Each seed and the median, below the count of those that never did", fontsize=10, pad=16
        )
    else:
        axes.set_ylabel(f"final {summary.score_title}{', %' * metric.is_share}", parse_math=False)
        axes.set_title("Each seed, and the mean with its 95% interval", fontsize=10)
    finish(figure, handles, list(arms), columns=4)
    return figure


def check_name(out: Path) -> None:
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--out={out} must end in .png, .svg or .pdf")


def colours(count: int) -> list[Any]:
    """No two alike. Matplotlib's usual ones start again after ten."""
    if count <= 10:
        return [f"C{number}" for number in range(count)]
    scale = require("matplotlib", "plot").colormaps["turbo"].resampled(count)
    return [scale(number) for number in range(count)]


def finish(figure: Any, handles: Sequence[Any], names: Sequence[str], columns: int) -> None:
    """Give all axes the same look, and put one legend below them, in at most `columns` columns."""
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    width = int(figure.get_figwidth() * CHARACTERS_AN_INCH)
    names = [textwrap.fill(encodable(name, "utf-8"), width - 8) for name in names]
    columns = max(1, min(columns, width // (max(map(len, names), default=0) + 8)))
    lines = math.ceil(sum(name.count("\n") + 1 for name in names) / columns)
    # The legend takes no room from the axes.
    figure.set_figheight(figure.get_figheight() + 0.21 * (lines - 1))
    legend = figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a $ in a name is a dollar sign


def rendered(figure: Any, suffix: str = ".png") -> bytes:
    figure.savefig(buffer := io.BytesIO(), format=suffix[1:].lower(), bbox_inches="tight")
    return buffer.getvalue()


def save(figure: Any, out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(out) as file:
        file.write(rendered(figure, out.suffix))
