"""What the pictures of reports, experiments and probes have in common."""

import io
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nanobst._text import encodable
from nanobst.atomic import atomic_file
from nanobst.errors import UserError, require

CHARACTERS_AN_INCH = 11  # in a legend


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
