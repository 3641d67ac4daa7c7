"""A summary as sentences, CSV, Markdown, LaTeX and a picture."""

import math
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from nanobst.errors import require
from nanobst.experiments import pictures
from nanobst.experiments.intervals import Interval
from nanobst.experiments.results import aligned, csv_text, markdown_text
from nanobst.experiments.summary import Row, Summary

COSTS = {  # name -> heading, format
    "parameters": ("Parameters", ",.0f"),
    "flops": ("FLOPs", ".3g"),
    "seconds": ("Seconds", ",.0f"),
    "passes_per_answer": ("Passes an answer", ".1f"),
    "flops_per_answer": ("FLOPs an answer", ".2g"),
}
OUTCOMES = {"better": "better than", "worse": "worse than", "undecided": "no detectable difference from"}
LATEX = {char: "\\" + char for char in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
}


def sentences(summary: Summary) -> list[str]:
    """One for each arm and budget."""
    lines = []
    for row in summary.rows:
        name = f"{row.arm} at {row.budget:g} FLOPs" if summary.has_several_budgets else row.arm
        gap = difference_text(
            summary, row, " points" if summary.metric.is_share else f" in {summary.metric.title}"
        )
        if not row.verdict:
            text = f"the baseline, with {summary.metric.title} {score_text(summary, row) or 'unknown'}"
        elif row.obstacle:
            text = f"no verdict against {summary.baseline}, since {row.obstacle}" + (gap and f": {gap}")
        else:
            text = f"{OUTCOMES[row.verdict]} {summary.baseline}: {gap}"
        diverged = f"; {row.diverged} of its {len(row.scores)} seeds diverged" if row.diverged else ""
        lines.append(f"{name}: {text}{diverged}.")
    return lines


def _with_ends(interval: Interval, form: Callable[[float], str], unit: str = "") -> str:
    if math.isnan(interval.value):
        return ""
    ends = "" if math.isnan(interval.low) else f" ({form(interval.low)} to {form(interval.high)})"
    return form(interval.value) + unit + ends


def score_text(summary: Summary, row: Row) -> str:
    if summary.metric.is_share:
        return _with_ends(row.mean, lambda share: f"{100 * share:.1f}", "%")
    return _with_ends(row.mean, "{:.4f}".format, ", a bound" if row.is_bound else "")


def difference_text(summary: Summary, row: Row, unit: str = "") -> str:
    if summary.metric.is_share:
        return _with_ends(row.difference, lambda share: f"{100 * share:+.1f}", unit)
    return _with_ends(row.difference, "{:+.4f}".format, unit)


def _solved(row: Row) -> str:
    if row.solved is None:
        return ""
    _, low, high = row.solved_share
    return f"{row.solved} of {len(row.scores)} ({low:.0%} to {high:.0%})"


def _cells(summary: Summary) -> list[list[str]]:
    """The table that Markdown and LaTeX share, without the columns that are empty."""
    metric, records = summary.metric, []
    for row in summary.rows:
        record = {
            "Arm": row.arm,
            "Budget": f"{row.budget:g}" if summary.has_several_budgets and row.budget else "",
            "Seeds": str(len(row.scores)),
            "Diverged": str(row.diverged or ""),
            f"{'Test' if summary.split == 'test' else 'Validation'} {metric.title}": score_text(summary, row),
            "Difference, points" if metric.is_share else "Difference": difference_text(summary, row),
            "Verdict": row.verdict or "baseline",
            "Solved": _solved(row),
        }
        costs = {
            title: format(row.costs[name], form) if name in row.costs else ""
            for name, (title, form) in COSTS.items()
        }
        records.append(record | costs)
    headings = [heading for heading in records[0] if any(record[heading] for record in records)]
    return [headings, *([record[heading] for heading in headings] for record in records)]


def as_csv(summary: Summary) -> str:
    return csv_text(csv_records(summary))


def csv_records(summary: Summary) -> list[dict[str, Any]]:
    """It leaves out the seconds, so that the same runs give the same file."""
    records = []
    for row in summary.rows:
        record: dict[str, Any] = {"arm": row.arm, "budget": row.budget or None}
        record |= zip(("mean", "low", "high"), row.mean, strict=True)
        record |= zip(("difference", "difference_low", "difference_high"), row.difference, strict=True)
        record |= {
            "verdict": row.verdict,
            "metric": f"{summary.split}_{summary.metric.name}",
            "bound": int(row.is_bound),
        }
        record |= {"seeds": len(row.scores), "diverged": row.diverged, "solved": row.solved}
        record |= {"solved_low": row.solved_share.low, "solved_high": row.solved_share.high}
        record |= {name: row.costs.get(name) for name in ("steps", *COSTS) if name != "seconds"}
        records.append({name: None if x != x else x for name, x in record.items()})  # NaN is an empty cell
    return records


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)


def as_text(summary: Summary, escaped: Callable[[str], str] = _one_line) -> str:
    """The table, how to read it, and last the sentences."""
    table = aligned([list(map(escaped, row)) for row in _cells(summary)])
    verdicts = [f"- {escaped(line)}" for line in sentences(summary)]
    return "\n".join([*table, "", *map(escaped, summary.notes), "", *verdicts, ""])


def as_markdown(summary: Summary) -> str:
    return as_text(summary, markdown_text)


def as_latex(summary: Summary) -> str:
    """A whole document. Its table needs no package, so it can be pasted into any other."""
    headings, *rows = _cells(summary)
    lines = [" & ".join(f"{{{_latex_text(cell)}}}" for cell in row) + r" \\" for row in (headings, *rows)]
    return "\n".join(
        [
            r"\documentclass{article}",
            r"\usepackage[paperwidth=42cm,paperheight=30cm,margin=1cm]{geometry}",
            r"\pagestyle{empty}",
            r"\begin{document}",
            r"\begin{table}",
            r"\centering",
            r"\begin{tabular}{l" + "r" * (len(headings) - 1) + "}",
            r"\hline",
            lines[0],
            r"\hline",
            *lines[1:],
            r"\hline",
            r"\end{tabular}",
            r"\caption{" + _latex_text(" ".join(summary.notes)) + "}",
            r"\end{table}",
            r"\end{document}",
            "",
        ]
    )


def _latex_text(text: str) -> str:
    escaped = "".join(map(_latex_char, " ".join(unicodedata.normalize("NFC", text).split())))
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", escaped)


def _latex_char(char: str) -> str:
    """pdflatex knows few letters beyond ASCII, and stops at any other. Those are given by their code point."""
    if re.fullmatch("[ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ý]", char):
        return LATEX.get(char, char)
    if re.fullmatch("[α-ξπρσ-ω]", char):
        return f"$\\{unicodedata.name(char).split()[-1].lower().replace('lamda', 'lambda')}$"
    return f"U+{ord(char):04X}"


def draw(summary: Summary) -> Any:
    """The final score against the FLOPs spent: each seed, and the mean with its interval."""
    figures, transforms = (require(f"matplotlib.{name}", "plot") for name in ("figure", "transforms"))
    figure = figures.Figure(figsize=(6.4, 4.2), dpi=130, layout="constrained")
    axes, scale = figure.add_subplot(xscale="log"), 100 if summary.metric.is_share else 1
    rows = [row for row in summary.rows if row.scores and row.costs.get("flops")]
    arms: dict[str, list[Row]] = {}
    for row in rows:
        arms.setdefault(row.arm, []).append(row)
    handles, names = [], []
    for number, ((arm, own), colour) in enumerate(
        zip(arms.items(), pictures.colours(len(arms)), strict=True)
    ):
        x, means = [row.costs["flops"] for row in own], [scale * row.mean.value for row in own]
        drawn = axes.plot(x, means, "o-", color=colour)
        for place, row in zip(x, own, strict=True):
            drawn += axes.plot([place] * 2, [scale * row.mean.low, scale * row.mean.high], "_-", color=colour)
            seeds = [scale * score for score in row.scores.values()]
            drawn += axes.plot([place] * len(seeds), seeds, ".", color=colour, alpha=0.35)
        inches = (number - (len(arms) - 1) / 2) * min(0.12, 1 / len(arms))  # or arms would hide each other
        for line in drawn:
            line.set_transform(
                axes.transData + transforms.ScaledTranslation(inches, 0, figure.dpi_scale_trans)
            )
        handles.append(drawn[0])
        names.append(f"{arm} (a bound)" if own[0].is_bound else arm)
    if rows:
        spent = [row.costs["flops"] for row in rows]
        axes.set_xlim(min(spent) / 1.6, max(spent) * 1.6)
        budgets = sorted({row.budget for row in rows})
        if all(budgets) and min(budgets) > min(spent) / 1.6 and max(budgets) < max(spent) * 1.6:
            axes.set_xticks(budgets, [f"{budget:g}" for budget in budgets])
            axes.minorticks_off()
    split = "test" if summary.split == "test" else "validation"
    axes.set_xlabel("training FLOPs")
    axes.set_ylabel(
        f"final {split} {summary.metric.title}{', %' * summary.metric.is_share}", parse_math=False
    )
    axes.set_title("Each seed, and the mean with its 95% interval", fontsize=10)
    pictures.finish(figure, handles, names, columns=4)
    return figure
