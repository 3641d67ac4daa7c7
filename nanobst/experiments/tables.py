"""The one table of a summary, as text, Markdown, LaTeX and CSV; and the lists of its runs and its trials."""

import csv
import io
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from nanobst._text import encodable
from nanobst.experiments import tuning
from nanobst.experiments.inference import Interval
from nanobst.experiments.results import Metric, Result, aligned, spelled
from nanobst.experiments.summary import NO_VERDICT, Row, Summary

Record = dict[str, Any]  # a table's row, by heading
COSTS = {  # name -> heading, format
    "parameters": ("Parameters", ",.0f"),
    "steps": ("Steps", ",.0f"),
    "flops": ("FLOPs", ".3g"),
    "seconds": ("Seconds", ",.0f"),
    "passes_per_answer": ("Passes an answer", ".1f"),
    "flops_per_answer": ("FLOPs an answer", ".2g"),
}
OUTCOMES = {
    "better": "better than",
    "worse": "worse than",
    "undecided": "no detectable difference from",
    NO_VERDICT: "no verdict against",
}
LATEX = {char: "\\" + char for char in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
}
LATEX_DOCUMENT = r"""\documentclass{article}
\usepackage[paperwidth=42cm,paperheight=30cm,margin=1cm]{geometry}
\pagestyle{empty}
\begin{document}
\begin{table}
\centering
\begin{tabular}{%(columns)s}
\hline
%(heading)s
\hline
%(rows)s
\hline
\end{tabular}
\caption{%(caption)s}
\end{table}
\end{document}
"""


# ---- What the table says


def records(summary: Summary) -> list[Record]:
    """Its cells. A column in which all are empty is not shown."""
    metric, found = summary.metric, []
    has_budgets = len({row.budget for row in summary.rows}) > 1
    has_rivals = len({row.baseline for row in summary.rows} - {""}) > 1
    for row in summary.rows:
        _, low, high = row.solved_share
        ends = "" if math.isnan(low) else f" ({low:.0%} to {high:.0%})"
        record = {
            "Arm": row.arm,
            "Budget": f"{row.budget:g}" if has_budgets and row.budget else "",
            "Seeds": str(len(row.scores)),
            "Diverged": str(row.diverged or ""),
            "Unfinished": str(row.missing or ""),
            summary.score_title[0].upper() + summary.score_title[1:]: _score(metric, row),
            "Against": row.baseline if has_rivals else "",
            "Difference, points" if metric.is_share else "Difference": _difference(metric, row),
            "Verdict": row.verdict or (NO_VERDICT if row.no_score else "baseline"),
            "Solved": "" if row.solved is None else f"{row.solved} of {len(row.scores)}{ends}",
            "FLOPs to solve": _flops_to_solve(row),
            "Compute multiple": "" if math.isnan(row.compute_multiple) else f"{row.compute_multiple:.2f}",
        }
        for name, (heading, form) in COSTS.items():
            record[heading] = format(row.costs[name], form) if name in row.costs else ""
        found.append(record)
    return found


def sentences(summary: Summary) -> list[str]:
    """One for each row."""
    metric, lines = summary.metric, []
    has_budgets = len({row.budget for row in summary.rows}) > 1
    for row in summary.rows:
        in_points = metric.is_share and metric.is_refereed
        gap = _difference(metric, row, " points" if in_points else f" in {metric.title}")
        if row.is_solved_or_not and gap and row.against:
            gap = f"{_solved(row)}, against {_solved(row.against)}"
        if row.obstacle:
            text = f"{OUTCOMES[NO_VERDICT]} {row.baseline}, since {row.obstacle}" + (gap and f": {gap}")
        elif row.verdict:
            text = f"{OUTCOMES[row.verdict]} {row.baseline}: {gap}"
        elif row.no_score:
            text = f"no verdict, since {row.no_score}"
        elif row.is_solved_or_not:
            text = f"the baseline, with {_solved(row)}"
        else:
            text = f"the baseline, with {metric.title} {_score(metric, row) or 'unknown'}"
        if math.isfinite(row.compute_multiple):
            text += f"; {row.baseline} needs {row.compute_multiple:.2f} times its FLOPs to match it"
        name = f"{row.arm} at {row.budget:g} FLOPs" if has_budgets else row.arm
        diverged = f"; {row.diverged} of its {len(row.scores)} seeds diverged" if row.diverged else ""
        lines.append(f"{name}: {text}{diverged}.")
    return lines


def number(metric: Metric, value: float, sign: str = "") -> str:
    """A share is given in per cent."""
    return format(100 * value, f"{sign}.1f") if metric.is_share else format(value, f"{sign}.4f")


def _with_ends(metric: Metric, interval: Interval, sign: str, unit: str) -> str:
    value, low, high = (number(metric, x, sign) for x in interval)
    ends = "" if math.isnan(interval.low) else f" ({low} to {high})"
    return "" if math.isnan(interval.value) else value + unit + ends


def _score(metric: Metric, row: Row) -> str:
    if row.is_withheld:
        return "none: it reads ahead or cannot be decoded"
    return _with_ends(metric, row.mean, "", "%" if metric.is_share else ", a bound" if row.is_bound else "")


def _difference(metric: Metric, row: Row, unit: str = "") -> str:
    return _with_ends(metric, row.difference, "+", unit)


def _flops_to_solve(row: Row) -> str:
    return (
        "" if not row.to_solve else "never" if math.isinf(row.flops_to_solve) else f"{row.flops_to_solve:.3g}"
    )


def _solved(row: Row) -> str:
    cost = f" (median {row.flops_to_solve:.3g} FLOPs)" if math.isfinite(row.flops_to_solve) else ""
    return f"{row.solved or 0} of {len(row.scores)} seeds solved{cost}"


def summary_records(summary: Summary) -> list[Record]:
    """For summary.csv. They leave out the seconds, so that the same runs give the same file."""
    found = []
    for row in summary.rows:
        record: Record = {"arm": row.arm, "budget": row.budget or None}
        record |= zip(("mean", "low", "high"), row.mean, strict=True)
        record |= zip(("difference", "difference_low", "difference_high"), row.difference, strict=True)
        record |= {"verdict": NO_VERDICT if row.no_score else row.verdict}
        record |= {"metric": f"{summary.split}_{summary.metric.name}", "bound": int(row.is_bound)}
        record |= {"seeds": len(row.scores), "diverged": row.diverged, "solved": row.solved}
        record |= zip(("solved_low", "solved_high"), row.solved_share[1:], strict=True)
        record |= {name: row.costs.get(name) for name in ("steps", *COSTS) if name != "seconds"}
        record |= {
            "self_reported": int(row.is_withheld or not summary.metric.is_refereed),
            "cause": row.no_score or row.obstacle,
            "flops_to_solve": row.flops_to_solve,
            "compute_multiple": row.compute_multiple,
        }
        found.append({name: None if x != x else x for name, x in record.items()})  # NaN is an empty cell
    return found


def run_records(results: Sequence[Result], metric: Metric, solved_at: float) -> list[Record]:
    """For results.csv, which has every score of every run."""
    varied, found = dict.fromkeys(name for result in results for name in result.varied), []
    for result in results:
        record: Record = varied | {"seed": result.seed, "label": result.label, "status": result.status}
        record["folder"] = result.folder
        if result.status == "finished" and result.has("val_accuracy"):
            record["solved"] = int(result.last("val_accuracy") >= solved_at)
            if metric.target:
                flops = metric.flops_to_solve(result)
                record |= {"solved": int(flops < math.inf), "flops_to_solve": flops}
        found.append(record | ({} if result.status == "failed" else result.figures()) | result.varied)
    return found


def tuning_table(trials: Sequence[Result], reported: Sequence[Result], metric: Metric) -> str:
    """A line for each set of keys that an arm tried, with the score of each of its runs."""

    def score(trial: Result) -> str:
        if trial.has_diverged or trial.status != "finished":
            return "diverged" if trial.has_diverged else "failed"
        if metric.is_withheld(trial):
            return "self-reported"
        flops = metric.flops_to_solve(trial) if metric.target else math.inf
        return number(metric, metric.last(trial, "val")) + f" (solved at {flops:.3g})" * math.isfinite(flops)

    kept = {(result.varied.get("arm"), result.budget): result.tuned for result in reported}
    searches: dict[tuple[str, float], dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        searches[trial.varied["arm"], trial.budget][spelled(trial.tuned)].append(trial)
    found = []
    for (arm, budget), by_keys in searches.items():
        tried = [runs[0].tuned for runs in by_keys.values()]
        for keys, runs in zip(tried, by_keys.values(), strict=True):
            record = {"Arm": arm, "Budget": f"{budget:g}" if budget else "", "Keys": spelled(keys)}
            record[f"Validation {metric.title}"] = ", ".join(map(score, runs))
            is_kept = keys == kept.get((arm, budget))
            found.append(record | {"Kept": "; ".join(["yes", *tuning.edges(tried, keys)]) * is_kept})
    if not found:
        return "No arm was tuned.\n"
    return f"Each score is from a whole run, on a seed that is not reported.\n\n{markdown(found)}"


# ---- Its forms


def as_text(summary: Summary, escaped: Callable[[str], str]) -> str:
    """The table, how to read it, and last the sentences."""
    verdicts = [f"- {escaped(line)}" for line in sentences(summary)]
    return "\n".join([markdown(records(summary), escaped), *map(escaped, summary.notes), "", *verdicts, ""])


def show(summary: Summary) -> None:
    print(encodable(as_text(summary, one_line)), end="", flush=True)


def as_markdown(summary: Summary) -> str:
    return as_text(summary, markdown_text)


def with_trials(
    summary: Summary, trials: Sequence[Result], reported: Sequence[Result], metric: Metric
) -> str:
    """For results.md."""
    return f"{as_markdown(summary)}\n{tuning_table(trials, reported, metric)}"


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)


def markdown_text(text: str) -> str:
    """An underscore inside a word is not markup, so the names of keys stay easy to read."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))


def _cells(table: Sequence[Record], escaped: Callable[[str], str]) -> list[list[str]]:
    headings = [heading for heading in table[0] if any(record[heading] for record in table)]
    rows = [headings, *([record[heading] for heading in headings] for record in table)]
    return [list(map(escaped, row)) for row in rows]


def markdown(table: Sequence[Record], escaped: Callable[[str], str] = markdown_text) -> str:
    return "\n".join(aligned(_cells(table, escaped))) + "\n"


def as_csv(table: Sequence[Record]) -> str:
    columns, text = list(dict.fromkeys(name for record in table for name in record)), io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(record.get(name)) for name in columns] for record in table)
    return text.getvalue()


def _csv_cell(value: Any) -> str:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value is None else str(value)
    is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text)
    return f"'{text}" if re.match(r"\s*[-+=@]|[\t\r]", text) and not is_number else text


def as_latex(summary: Summary) -> str:
    """A whole document. Its table needs no package, so it can be pasted into any other."""
    cells = _cells(records(summary), _latex_text)
    heading, *rows = (" & ".join(f"{{{cell}}}" for cell in row) + r" \\" for row in cells)
    causes = [
        line
        for line, row in zip(sentences(summary), summary.rows, strict=True)
        if row.no_score or row.obstacle
    ]
    return LATEX_DOCUMENT % {
        "columns": "l" + "r" * (len(cells[0]) - 1),
        "heading": heading,
        "rows": "\n".join(rows),
        "caption": _latex_text(" ".join(summary.notes + causes)),
    }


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
