"""How new runs stand against the leaderboard's stored ones, as sentences and tables."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nanobst.errors import UserError
from nanobst.experiments import board, outputs, protocol, summary_files
from nanobst.experiments.board import Board, StoredRun
from nanobst.experiments.results import Result, aligned, csv_text, markdown_text
from nanobst.experiments.summary import Summary, summarise
from nanobst.experiments.summary_files import OUTCOMES, difference_text, score_text

METHOD = (
    "Each cell gives the newcomer's verdict against that arm, and its score less the arm's: points of accuracy, or "
    "bits per byte on text, where lower is better. Brackets hold 95% intervals over six seeds. Those of the "
    "differences are paired by seed, and hold together within a task. A loss that is only a bound is never "
    "called worse."
)


class Standing(NamedTuple):
    summaries: dict[str, Summary]  # by rival, each with the newcomer's row alone
    searches: list[protocol.Search]

    @property
    def score(self) -> str:
        summary = next(iter(self.summaries.values()))
        return score_text(summary, summary.rows[0])


def against_each_arm(stored: Board, outcome: protocol.Outcome) -> Standing:
    results, summaries = stored.results(stored.budgets[:1]) + outcome.results, {}
    for rival in stored.arms:
        summary = summarise(results, stored.metric, rival)
        summaries[rival] = replace(summary, rows=summary.rows[-1:])
    return Standing(summaries, outcome.searches)


def sentence(name: str, task: str, standing: Standing) -> str:
    rivals = {
        words: [rival for rival, summary in standing.summaries.items() if summary.rows[0].verdict == verdict]
        for verdict, words in OUTCOMES.items()
    }
    clauses = [f"{words} {', '.join(own)}" for words, own in rivals.items() if own]
    row = next(iter(standing.summaries.values())).rows[0]
    if row.is_self_reported:
        return f"{name} on {task}: no verdict, since {row.obstacle}."
    clauses += [f"{row.diverged} of its {len(row.scores)} seeds diverged"] * bool(row.diverged)
    return f"{name} on {task}, {standing.score}: {'; '.join(clauses)}."


def as_text(name: str, standings: Mapping[str, Standing], escaped: Callable[[str], str] = str) -> str:
    """A column for each task, how to read it, and last the sentences."""
    rows = [["", *standings], [name, *(standing.score for standing in standings.values())]]
    for rival in dict.fromkeys(rival for standing in standings.values() for rival in standing.summaries):
        summaries = [standing.summaries.get(rival) for standing in standings.values()]
        cells = [
            f"{s.rows[0].verdict}: {difference_text(s, s.rows[0])}".strip(": ") if s else ""
            for s in summaries
        ]
        rows.append([f"against {rival}", *cells])
    sentences = [f"- {escaped(sentence(name, task, standing))}" for task, standing in standings.items()]
    return "\n".join([*aligned([list(map(escaped, row)) for row in rows]), "", METHOD, "", *sentences, ""])


def claim_files(name: str, out_dir: Path) -> None:
    """A folder holds the verdicts of one newcomer."""
    outputs.claim([page := out_dir / "results.md", out_dir / "summary.csv"])
    if page.exists() and not _heading(name).startswith(page.read_text("utf-8", "replace").partition("\n")[0]):
        raise UserError(
            f"{page} holds other results than those of {name}; give it a folder of its own, as in "
            f"--out_dir={out_dir}-{Path(name.partition(' on ')[0]).stem}"
        )


def _heading(name: str) -> str:
    return f"# {markdown_text(name)} on suite version {board.VERSION}\n"


def write_files(name: str, flags: list[str], standings: Mapping[str, Standing], out_dir: Path) -> None:
    records = [
        {"task": task, "rival": rival} | summary_files.csv_records(summary)[0]
        for task, standing in standings.items()
        for rival, summary in standing.summaries.items()
    ]
    command = shlex.join(["python", "compare.py", "--suite", *flags, f"--tasks={','.join(standings)}"])
    parts = [_heading(name), markdown_text(command) + "\n"]
    parts.append(as_text(name, standings, markdown_text))
    for task, standing in standings.items():
        metric = next(iter(standing.summaries.values())).metric
        parts += [f"## Tuning on {task}\n", protocol.tuning_table(standing.searches, metric)]
    outputs.write({out_dir / "results.md": "\n".join(parts), out_dir / "summary.csv": csv_text(records)})


def side_by_side(stored: Board, before: Sequence[StoredRun], now: Sequence[Result]) -> str:
    """Each seed's stored score beside its new one, and whether the two arms can be told apart."""
    old = [replace(run.as_result(), label="the stored runs") for run in before]
    summary = summarise([*old, *now], stored.metric)
    scores = [[f"{score:.4f}" for score in row.scores.values()] for row in summary.rows]
    rows = [
        ["Seed", "Stored", "Now"],
        *([str(run.seed), *own] for run, *own in zip(before, *scores, strict=True)),
    ]
    ending = (
        "every seed has its stored score."
        if scores[0] == scores[1]
        else f"{summary_files.sentences(summary)[1].partition(': ')[2]} The stored runs are from {before[0].machine}, "
        "and another processor's rounding sends a run its own way."
    )
    return "\n".join([*aligned(rows), "", f"{before[0].arm} on {stored.task}: {ending}", ""])
