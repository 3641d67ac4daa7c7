"""Write docs/results.md and docs/leaderboard.png from the leaderboard's stored results.

python -m nanobst leaderboard
"""

import ast
import math
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanobst.atomic import write_text
from nanobst.errors import UserError, run_script
from nanobst.experiments import board, outputs, pictures, tables
from nanobst.experiments.board import Board
from nanobst.experiments.inference import scipy_stats
from nanobst.experiments.summary import Summary, summarise
from nanobst.keys import key
from nanobst.overrides import read_command
from nanobst.paths import checkout_root

MARKS = {"better": " ▲", "worse": " ▼"}
LEFT_OUT = ("Seeds", "Parameters", "FLOPs", "Passes an answer")  # of the usual columns
INTRODUCTION = """# The leaderboard

These are the results of suite version {version}. In each task, all arms have the same trunk, data and training FLOPs,
and four tuning trials. A score is the mean of six fresh seeds on test problems or, where seeds either solve a task or
do not, the number that reach 90%. ▲ marks an arm that is better than the GPT by an exact rank test, and ▼ one that is
worse. [leaderboard.md](leaderboard.md) gives the method, its limits and the way to join.
`python -m nanobst leaderboard` writes this page.

{overview}
Brackets hold 95% intervals over seeds, and a difference is from the GPT. The seconds are those of training alone,
on one thread of the machine that is named above each table. A bound that is above the GPT's loss gets no verdict,
since the true loss may be lower, and three seeds are too few for one.
"""


@dataclass(frozen=True)
class Options:
    out_dir: str = key("", "where the page and the picture go; left out, the checkout's docs folder")


def _summary(stored: Board, budget: float = 0) -> Summary:
    runs = stored.reported(budget or stored.budgets[0])
    return summarise([run.result(stored.shared) for run in runs], stored.metric)


def _description(task: str) -> tuple[str, str]:
    """The title and the text of the experiment file's docstring."""
    docstring = ast.get_docstring(ast.parse(board.experiment_file(task).read_bytes())) or task
    title, _, text = docstring.partition("\n\n")
    return title.removesuffix("."), text


def overview(boards: Sequence[Board]) -> str:
    records = []
    for stored in boards:
        title, is_share, rows = _description(stored.task)[0], stored.metric.is_share, _summary(stored).rows
        unit = (
            ", seeds solved" if rows[0].is_solved_or_not else "" if is_share else f", {stored.metric.title}"
        )
        records.append({"Task": title + unit})
        for row in rows:
            score = f"{row.mean.value:.1%}" if is_share else f"{'≤ ' * row.is_bound}{row.mean.value:.3f}"
            score = f"{row.solved} of {len(row.scores)}" if row.is_solved_or_not else score
            records[-1][row.arm] = score + MARKS.get(row.verdict, "")
    return tables.markdown(records)


def _table(stored: Board, budget: float) -> str:
    summary, records = _summary(stored, budget), []
    for row, record in zip(summary.rows, tables.records(summary), strict=True):
        flags = f"--tasks={stored.task} --rerun={shlex.quote(row.arm)}"
        flags += " --longer" if budget > stored.budgets[0] else ""
        record["Solved"] *= any(each.solved for each in summary.rows)
        record["Each seed"] = ", ".join(tables.number(stored.metric, x) for x in row.scores)
        record["To run it again"] = f"`python compare.py --suite {flags}`"
        records.append({heading: cell for heading, cell in record.items() if heading not in LEFT_OUT})
    machines = dict.fromkeys(run.machine for run in stored.reported(budget))
    return f"These ran on {'; '.join(machines)}.\n\n{tables.markdown(records, str)}"


def page(boards: Sequence[Board]) -> str:
    parts = [INTRODUCTION.format(version=board.VERSION, overview=overview(boards))]
    for stored in boards:
        (title, text), (base, *longer) = _description(stored.task), stored.budgets
        file = f"experiments/suite/{stored.task}.py"
        parts += [
            f"## {title}\n",
            text,
            f"A run has {base:g} FLOPs, and [`{file}`](../{file}) has its keys.\n",
        ]
        tried = [run.result({}) for run in stored.runs if run.is_trial]
        trials = tables.tuning_table(tried, [run.result({}) for run in stored.reported(base)], stored.metric)
        parts += [_table(stored, base), f"<details><summary>The trials</summary>\n\n{trials}\n</details>\n"]
        for budget in longer:
            parts += [
                f"### With {budget / base:g} times the budget and the same keys\n",
                _table(stored, budget),
            ]
    return "\n".join(parts)


def draw(boards: Sequence[Board]) -> Any:
    """A panel for each task: each seed, and the mean with its interval. To the right is better in all of them."""
    across = min(3, len(boards))
    down = math.ceil(len(boards) / across)
    figure = pictures.new_figure(3.4 * across, 2.1 * down)
    for number, stored in enumerate(boards, 1):
        axes, scale = figure.add_subplot(down, across, number), 100 if stored.metric.is_share else 1
        rows = _summary(stored).rows
        axes.axvline(scale * rows[0].mean.value, color="C0", linestyle=":", linewidth=1)
        for place, (row, colour) in enumerate(zip(rows, pictures.colours(len(rows)), strict=True)):
            seeds = [scale * x for x in row.scores]
            axes.plot(seeds, [place] * len(seeds), ".", color=colour, alpha=0.35)
            axes.plot([scale * row.mean.low, scale * row.mean.high], [place] * 2, "|-", color=colour)
            axes.plot(scale * row.mean.value, place, ">" if row.is_bound else "o", color=colour)
        axes.set_yticks(range(len(rows)), [row.arm + " (bound)" * row.is_bound for row in rows])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.xaxis.set_inverted(not stored.metric.higher_is_better)
        axes.set_title(_description(stored.task)[0], fontsize=10)
        axes.set_xlabel(f"test {stored.metric.title}{', %' * stored.metric.is_share}", fontsize=9)
        axes.grid(axis="x", alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def main(argv: list[str]) -> None:
    words, options = read_command(Options, argv, __doc__)
    if words:
        raise UserError(f"this command takes no {words[0]}; its one flag is --out_dir")
    scipy_stats()  # the page is never written without its verdicts
    boards, docs = [board.read(task) for task in board.TASKS], checkout_root() / "docs"
    out_dir = Path(options.out_dir).expanduser() if options.out_dir else docs
    if out_dir.resolve() == docs:  # these two are ours, and git keeps their history
        pictures.save(draw(boards), docs / "leaderboard.png")
        write_text(docs / "results.md", page(boards))
    else:
        picture = pictures.rendered(draw(boards))
        outputs.write({out_dir / "leaderboard.png": picture, out_dir / "results.md": page(boards)})
    print(overview(boards), end="")


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
