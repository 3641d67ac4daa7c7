"""Write docs/results.md and docs/leaderboard.png from the leaderboard's stored results.

python -m nanobst leaderboard
"""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanobst.atomic import write_text
from nanobst.errors import UserError, require, run_script, say
from nanobst.experiments import board, outputs, pictures, summary_files, tuning
from nanobst.experiments.board import Board
from nanobst.experiments.results import aligned
from nanobst.experiments.summary import Row, Summary, summarise
from nanobst.keys import key
from nanobst.overrides import read_command
from nanobst.paths import checkout_root

COSTS = {"steps": ",.0f", "seconds": ".0f", "flops_per_answer": ".1e"}
MARKS = {"better": " ▲", "worse": " ▼"}
INTRODUCTION = """# The leaderboard

These are the results of suite version {version}. In each task, all arms have the same trunk, data and training FLOPs,
and four tuning trials. A score is the mean of six fresh seeds on test problems. ▲ marks an arm that is better than
the GPT with 95% confidence, and ▼ one that is worse. [leaderboard.md](leaderboard.md) gives the method, its limits
and the way to join. `python -m nanobst leaderboard` writes this page.
"""
LEGEND = (
    "Brackets hold 95% intervals over seeds. The seconds are those of training alone, on one thread of the "
    "machine that is named above each table. Trials are listed from the lowest learning rate up.\n"
)


@dataclass(frozen=True)
class Options:
    out_dir: str = key("", "where the page and the picture go; left out, the checkout's docs folder")


def summary_of(stored: Board, budget: float) -> Summary:
    return summarise(stored.results([budget]), stored.metric)


def short_score(summary: Summary, row: Row) -> str:
    mean = row.mean.value
    return f"{mean:.1%}" if summary.metric.is_share else f"{'≤ ' * row.is_bound}{mean:.3f}"


def overview(boards: Sequence[Board]) -> str:
    rows = [["Task", *boards[0].arms]]
    for stored in boards:
        summary = summary_of(stored, stored.budgets[0])
        title = board.description(stored.task)[0] + f", {stored.metric.title}" * (not stored.metric.is_share)
        rows.append(
            [title, *(short_score(summary, row) + MARKS.get(row.verdict, "") for row in summary.rows)]
        )
    return "\n".join(aligned(rows)) + "\n"


def _table(stored: Board, budget: float) -> str:
    summary, is_share = summary_of(stored, budget), stored.metric.is_share
    rows = [
        ["Arm", f"Test {stored.metric.title}", f"Less the {summary.baseline}'s", "Verdict", "Seeds", "Steps"]
    ]
    rows[0] += ["Seconds", *["FLOPs an answer"] * is_share, "To run it again"]
    for row in summary.rows:
        seeds = [f"{100 * x:.1f}" if is_share else f"{x:.3f}" for x in row.scores.values()]
        longer = " --longer" * (budget > stored.budgets[0])
        rows.append(
            [
                row.arm,
                summary_files.score_text(summary, row),
                summary_files.difference_text(summary, row),
                (row.verdict or "baseline") + f"; {row.diverged} diverged" * bool(row.diverged),
                ", ".join(seeds),
                *(
                    format(row.costs[name], form) if name in row.costs else ""
                    for name, form in list(COSTS.items())[: 2 + is_share]
                ),
                f"`python compare.py --suite --tasks={stored.task} --rerun={shlex.quote(row.arm)}{longer}`",
            ]
        )
    machines = dict.fromkeys(run.machine for run in stored.reported(budget))
    return "\n".join([f"These ran on {'; '.join(machines)}.\n", *_compact(rows)]) + "\n"


def _compact(rows: list[list[str]]) -> list[str]:
    return ["| " + " | ".join(row) + " |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])]


def _tuning(stored: Board) -> str:
    """Each arm's trials, from the lowest rate up."""
    rows = [["Arm", "Keys kept", f"Validation {stored.metric.title} of its trials", "At an end of its range"]]
    for arm in stored.arms:
        trials = [run for run in stored.runs if run.is_trial and run.arm == arm]
        trials.sort(key=lambda run: list(run.tuned.values()))
        kept, scores = stored.reported(stored.budgets[0], arm)[0].tuned, []
        for run in trials:
            score = stored.metric.last(run.as_result(), "val")
            text = (
                "diverged"
                if run.diverged
                else f"{100 * score:.1f}"
                if stored.metric.is_share
                else f"{score:.3f}"
            )
            scores.append(f"**{text}**" if run.tuned == kept else text)
        # A key with two choices is always at an end.
        wide = {name: x for name, x in kept.items() if len({run.tuned[name] for run in trials}) > 2}
        edges = [edge.partition("=")[0] for edge in tuning.edges([run.tuned for run in trials], wide)]
        keys = ", ".join(f"`{name}={value}`" for name, value in kept.items())
        rows.append([arm, keys, ", ".join(scores), ", ".join(f"`{name}`" for name in edges)])
    return "\n".join(_compact(rows)) + "\n"


def page(boards: Sequence[Board]) -> str:
    parts = [INTRODUCTION.format(version=board.VERSION), overview(boards), LEGEND]
    for stored in boards:
        (title, text), (base, *longer) = board.description(stored.task), stored.budgets
        file = f"experiments/suite/{stored.task}.py"
        parts += [
            f"## {title}\n",
            f"{text}\nA run has {base:g} FLOPs, and [`{file}`](../{file}) has its keys.\n",
        ]
        parts += [_table(stored, base), _tuning(stored)]
        for budget in longer:
            parts += [
                f"### With {budget / base:g} times the budget and the same keys\n",
                _table(stored, budget),
            ]
    return "\n".join(parts)


def draw(boards: Sequence[Board]) -> Any:
    """A panel for each task: each seed, and the mean with its interval. To the right is better in all of them."""
    columns = min(3, len(boards))
    lines = -(-len(boards) // columns)
    figure = require("matplotlib.figure", "plot").Figure(
        (3.4 * columns, 2.1 * lines), 130, layout="constrained"
    )
    for number, stored in enumerate(boards):
        axes, scale = figure.add_subplot(lines, columns, number + 1), 100 if stored.metric.is_share else 1
        rows = summary_of(stored, stored.budgets[0]).rows
        axes.axvline(scale * rows[0].mean.value, color="C0", linestyle=":", linewidth=1)
        for place, (row, colour) in enumerate(zip(rows, pictures.colours(len(rows)), strict=True)):
            axes.plot(
                [scale * x for x in row.scores.values()],
                [place] * len(row.scores),
                ".",
                color=colour,
                alpha=0.35,
            )
            axes.plot([scale * row.mean.low, scale * row.mean.high], [place] * 2, "|-", color=colour)
            axes.plot(scale * row.mean.value, place, ">" if row.is_bound else "o", color=colour)
        axes.set_yticks(range(len(rows)), [row.arm + " (bound)" * row.is_bound for row in rows])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.xaxis.set_inverted(not stored.metric.higher_is_better)
        axes.set_title(board.description(stored.task)[0], fontsize=10)
        axes.set_xlabel(f"test {stored.metric.title}{', %' * stored.metric.is_share}", fontsize=9)
        axes.grid(axis="x", alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def main(argv: list[str]) -> None:
    words, options = read_command(Options, argv, __doc__)
    if words:
        raise UserError(f"this command takes no {words[0]}; its one flag is --out_dir")
    out_dir = Path(options.out_dir).expanduser() if options.out_dir else checkout_root() / "docs"
    boards = [board.read(task) for task in board.TASKS]
    if out_dir.resolve() == checkout_root() / "docs":  # these two are ours, and git keeps their history
        pictures.save(draw(boards), out_dir / "leaderboard.png")
        write_text(out_dir / "results.md", page(boards))
    else:
        picture = pictures.rendered(draw(boards))
        outputs.write({out_dir / "leaderboard.png": picture, out_dir / "results.md": page(boards)})
    say(f"wrote {out_dir / 'results.md'}, {out_dir / 'leaderboard.png'}")
    print(overview(boards), end="")


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
