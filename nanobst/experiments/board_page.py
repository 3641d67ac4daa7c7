"""Write docs/results.md and its pictures from the leaderboard's stored results.

python -m nanobst leaderboard
"""

import ast
import math
import shlex
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanobst import user_files
from nanobst.atomic import atomic_file
from nanobst.errors import UserError, run_script, say, warn
from nanobst.experiments import board, outputs, pictures, tables
from nanobst.experiments.board import Board
from nanobst.experiments.inference import scipy_stats
from nanobst.experiments.results import Metric, spelled
from nanobst.experiments.summary import Row, Summary, summarise
from nanobst.keys import key
from nanobst.overrides import read_command
from nanobst.paths import checkout_root

MARKS = {"better": " ▲", "worse": " ▼"}
UNITS = {"belief_r2": "R²", "bits_per_byte": "bits a byte"}
TRUNK_MARK = " (changes the trunk)"
LEFT_OUT = ("Seeds", "FLOPs", "Passes an answer")  # of the usual columns
INTRODUCTION = """# The leaderboard

In each task, all arms have the same trunk, data, training FLOPs and number of tuning runs. A score is the mean of
fresh seeds on test problems or, where seeds either solve a task or do not, the number that do, with the median FLOPs
that it took. ▲ marks an arm that is better than the GPT by an exact rank test, and ▼ one that is worse.
[comparing.md](comparing.md#the-leaderboard) gives the method, its limits and the way to join.
`python -m nanobst leaderboard` writes this page.

{overview}
![Each seed's score on each task, with the means and their intervals](leaderboard.png)

Brackets hold 95% intervals over seeds, and a difference is from the GPT. Where a seed reaches 90% accuracy, the
count of solved seeds has an interval, and the mean has none. The median FLOPs to solve are "never" unless over half
of the seeds do. A bound that is above the GPT's loss gets no verdict, since the true loss may be lower. The seconds
are those of training alone, on one thread, and compare only roughly and within one budget, since the machines
differed and were shared. A compute multiple is the FLOPs that the GPT needs to match an arm, over the arm's own. It
is read off the GPT's means, so it has no interval, and is missing where an arm lies outside their range.
"""


@dataclass(frozen=True)
class Options:
    out_dir: str = key("", "where the page and the picture go; left out, the checkout's docs folder")


def _summary(stored: Board) -> Summary:
    """At the base budget. Each entry is judged as it was when it joined, so that none changes another's verdict."""
    summary = summarise(stored.results(), stored.metric)
    for entry in board.entries(stored):
        row = summarise(stored.results() + entry.results(), stored.metric).rows[-1]
        summary.rows.append(replace(row, arm=row.arm + TRUNK_MARK * entry.changes_trunk))
    return summary


def _over_budgets(stored: Board) -> Summary:
    return summarise([run for budget in stored.budgets for run in stored.results(budget)], stored.metric)


def _description(task: str) -> tuple[str, str]:
    """The title and the text of its file's docstring. A first paragraph that is no title leaves that to its name."""
    docstring = ast.get_docstring(ast.parse(user_files.read_source(board.file_of(task)))) or ""
    title, _, text = docstring.partition("\n\n")
    return (title.removesuffix("."), text) if 0 < len(title) <= 30 else (task, title)


def _cell(metric: Metric, row: Row) -> str:
    if row.is_solved_or_not:
        flops = f" ({row.flops_to_solve:.2g})" * math.isfinite(row.flops_to_solve)
        return f"{row.solved} of {len(row.scores)}{flops}"
    return f"{row.mean.value:.1%}" if metric.is_share else f"{'≤ ' * row.is_bound}{row.mean.value:.3f}"


def overview(boards: Sequence[Board]) -> str:
    """A row for each arm, and a column for each task. Those of an earlier version say so."""
    columns = dict[str, dict[str, str]]()
    for stored in boards:
        metric, rows = stored.metric, _summary(stored).rows
        unit = "" if metric.is_share else UNITS.get(metric.name, metric.title)
        unit = "solved" + " (FLOPs)" * bool(metric.target) if rows[0].is_solved_or_not else unit
        older = f" (v{stored.suite_version})" * (stored.suite_version != board.VERSION)
        heading = ", ".join(filter(None, [_description(stored.task)[0], unit])) + older
        heading += f" ({stored.task})" * (heading in columns)
        columns[heading] = {row.arm: _cell(metric, row) + MARKS.get(row.verdict, "") for row in rows}
    arms = dict.fromkeys(arm for cells in columns.values() for arm in cells)
    return tables.markdown(
        [{"Arm": arm} | {x: cells.get(arm, "") for x, cells in columns.items()} for arm in arms]
    )


def _table(summary: Summary) -> str:
    records = []
    for row, record in zip(summary.rows, tables.records(summary), strict=True):
        record["Solved"] *= any(each.solved for each in summary.rows)
        flops = ["never" if math.isinf(x) else f"{x:.2g}" for x in row.to_solve]
        record["Each seed"] = ", ".join(flops or [tables.number(summary.metric, x) for x in row.scores])
        records.append({heading: cell for heading, cell in record.items() if heading not in LEFT_OUT})
    return tables.markdown(records)


def _section(stored: Board) -> Iterator[str]:
    (title, text), entries = _description(stored.task), board.entries(stored)
    runs, file = (
        [run for each in (stored, *entries) for run in each.runs],
        f"experiments/suite/{stored.task}.py",
    )
    reported, base = [run for run in runs if not run.is_trial], stored.budgets[0]
    yield f"## {tables.markdown_text(title)}\n\n{textwrap.fill(tables.markdown_text(text), 116)}\n"
    yield (
        f"This ran under version {stored.suite_version} of the suite, and [`{file}`](../{file}) has its keys. "
        f"Each arm has {len(stored.reported(base, stored.arms[0]))} seeds of {base:g} FLOPs. These ran on "
        f"{'; '.join(dict.fromkeys(run.machine for run in reported))}.\n"
        f"`python compare.py --suite --tasks={stored.task} --rerun={shlex.quote(stored.arms[0])}` trains a row again.\n"
    )
    yield _table(_summary(stored))
    for entry in entries:
        yield f"The entry {tables.markdown_text(f'{entry.arms[0]} has {spelled(entry.runs[0].keys)}')}.\n"
    if stored.budgets[1:]:
        yield "### With larger budgets\n\nAdd `--longer` to train one of these arms again.\n"
        yield _table(_over_budgets(stored))
    if stored.budgets[2:]:
        yield f"![Each arm's curve, and its compute multiple]({stored.task}_budgets.png)\n"
    tried = [run.result({}) for run in runs if run.is_trial]
    trials = tables.tuning_table(tried, [run.result({}) for run in reported], stored.metric)
    yield f"<details><summary>The trials</summary>\n\n{trials}\n</details>\n"


def page(boards: Sequence[Board]) -> str:
    sections = [part for stored in boards for part in _section(stored)]
    return "\n".join([INTRODUCTION.format(overview=overview(boards)), *sections])


def draw(boards: Sequence[Board]) -> Any:
    """A panel for each task: each seed, and the mean with its interval. To the right is better in all of them."""
    across = min(3, len(boards))
    down = math.ceil(len(boards) / across)
    figure = pictures.new_figure(3.6 * across, 2.3 * down)
    panels = [(stored, _summary(stored).rows) for stored in boards]
    arms = dict.fromkeys(row.arm for _, rows in panels for row in rows)
    colours = dict(zip(arms, pictures.colours(len(arms)), strict=True))
    for number, (stored, rows) in enumerate(panels, 1):
        axes, metric = figure.add_subplot(down, across, number), stored.metric
        scale = 100 if metric.is_share else 1
        for place, row in enumerate(rows):
            seeds, colour = row.to_solve or [scale * x for x in row.scores], colours[row.arm]
            axes.plot(seeds, [place] * len(seeds), ".", color=colour, alpha=0.35)
            axes.plot([scale * row.mean.low, scale * row.mean.high], [place] * 2, "|-", color=colour)
            centre = row.flops_to_solve if metric.target else scale * row.mean.value
            axes.plot(centre, place, ">" if row.is_bound else "o", color=colour)
        notes = [f" ({row.solved} solved)" if metric.target else " (bound)" * row.is_bound for row in rows]
        axes.set_yticks(
            range(len(rows)), [x.arm + note for x, note in zip(rows, notes, strict=True)], parse_math=False
        )
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.xaxis.set_inverted(bool(metric.target) or not metric.higher_is_better)
        axes.set_title(_description(stored.task)[0], fontsize=10, parse_math=False)
        label = (
            "FLOPs to solve, and their median"
            if metric.target
            else f"test {metric.title}{', %' * metric.is_share}"
        )
        axes.set_xlabel(label, fontsize=9)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(axis="x", alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def main(argv: list[str]) -> None:
    words, options = read_command(Options, argv, __doc__)
    if words:
        raise UserError(f"this command takes no {words[0]}; its one flag is --out_dir")
    scipy_stats()  # the page is never written without its verdicts
    boards, docs = list(map(board.read, board.tasks())), checkout_root() / "docs"
    out_dir = Path(options.out_dir).expanduser() if options.out_dir else docs
    files = {"results.md": page(boards).encode(), "leaderboard.png": pictures.rendered(draw(boards))}
    for stored in boards:
        if len(board.entries(stored)) < len(board.entry_files(stored.task)):
            warn(f"an entry that ran an earlier form of {stored.task} is left out; store it again")
        if stored.budgets[2:]:
            files[f"{stored.task}_budgets.png"] = pictures.rendered(
                pictures.draw_scores(_over_budgets(stored))
            )
    if out_dir.resolve() == docs:  # these are ours, and git keeps their history
        for name, content in files.items():
            with atomic_file(docs / name) as file:
                file.write(content)
        say(f"wrote {', '.join(files)} in {docs}")
    else:
        outputs.write({out_dir / name: content for name, content in files.items()})
    print(overview(boards), end="")


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
