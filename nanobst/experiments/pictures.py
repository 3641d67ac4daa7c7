"""What the report's picture and the probes' have in common."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nanobst._text import encodable
from nanobst.atomic import atomic_file
from nanobst.errors import UserError


def check_name(out: Path) -> None:
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--out={out} must end in .png, .svg or .pdf")


def finish(figure: Any, handles: Sequence[Any], names: Sequence[str], columns: int) -> None:
    """Give all axes the same look, and put one legend below them."""
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    names = [encodable(name, "utf-8") for name in names]
    legend = figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a $ in a name is a dollar sign


def save(figure: Any, out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(out) as file:
        figure.savefig(file, format=out.suffix[1:].lower())
