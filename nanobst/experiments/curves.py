"""The columns of a run's metrics.csv as curves, and the curves of several seeds as one band."""

import math
import re
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from nanobst.checkpoint.metrics_file import read_table
from nanobst.errors import UserError

MAX_METRICS_BYTES = 1 << 30
_GROUPED = re.compile(r"\d{1,3}([,.\s]\d{3})+([,.]\d+)?")  # 1,500,000: refused, as 1.500 would be ambiguous
Axis = Literal["steps", "tokens", "flops", "seconds"]
Curve = tuple[list[float], list[float]]  # (steps, values)
Curves = dict[str, Curve]  # by column


class Band(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def read_metrics(path: Path) -> Curves:
    """Each column's points."""
    if path.stat().st_size > MAX_METRICS_BYTES:
        raise UserError(f"{path} is over 1 GiB, too large to draw; keep every tenth row")
    table = read_table(path)
    header = dict.fromkeys(name for row in table.values() for name in row)
    spellings = {name.lower().replace(" ", "_"): name for name in header}
    step_column = spellings.get("step", "step")
    steps = {line: _number(row.get(step_column, "")) for line, row in table.items()}
    curves = {}
    for name, column in spellings.items():
        values = {line: _number(row[column]) for line, row in table.items() if column in row}
        if all(
            value is None and not _GROUPED.fullmatch(table[line][column]) for line, value in values.items()
        ):
            continue  # someone's notes
        points = {}  # where a step is there twice, the later row holds
        for line, value in values.items():
            step = steps[line]
            if step is None or value is None:
                bad = step_column if step is None else column
                raise UserError(
                    f"{path}, line {line}: {bad}={table[line].get(bad)!r:.40} is not a number; fix it"
                )
            points[step] = value if math.isfinite(value) else math.nan
        curves[name] = sorted(points), [points[step] for step in sorted(points)]
    return curves


def _number(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        return None


def find_metrics(run: str) -> list[Path]:
    path = Path(run).expanduser()
    if path.is_file():
        return [path]
    found = list(path.glob("metrics.csv")) or sorted(path.glob("*/metrics.csv"))
    if not found:
        raise UserError(f"there is no metrics.csv in {run}; give the folder of a run with log_to_file=True")
    return found


def along(curves: Curves, column: str, axis: Axis) -> Curve:
    """A column against steps, or against a running total, which is 0 before the first step."""
    steps, values = curves[column]
    if axis == "steps":
        return steps, values
    totals = {0.0: 0.0} | dict(zip(*curves.get(axis, ([], [])), strict=True))
    return np.interp(steps, list(totals), list(totals.values())).tolist(), values


def band(curves: list[Curve]) -> Band:
    """Runs log at different places, so each is interpolated. One that ended early keeps its last value."""
    x = np.unique(np.concatenate([places for places, _ in curves]))
    x = x[x >= max(places[0] for places, _ in curves)]
    values = np.array([np.interp(x, *curve) for curve in curves])  # (runs, places)
    return Band(x, values.mean(axis=0), values.min(axis=0), values.max(axis=0))
