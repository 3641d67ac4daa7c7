"""`compare.py --suite`: a newcomer joins the leaderboard, a stored arm is trained again, or the board is remade."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanobst import run_record, user_files
from nanobst.config import ALIASES, BUILT_IN_ARCHS, Config
from nanobst.errors import UserError, say, warn
from nanobst.experiments import arms, board, grid, intervals, launching, protocol, report, standings
from nanobst.experiments.board import Board
from nanobst.experiments.experiment import USUAL_SEEDS, Experiment, SuiteOptions
from nanobst.experiments.results import result_of
from nanobst.file_keys import shipped_schemas
from nanobst.key_help import groups_of
from nanobst.keys import keys_of
from nanobst.overrides import read_overrides
from nanobst.run_record import Facts

LONGER_SEEDS = USUAL_SEEDS[:3]


def main(options: SuiteOptions, flags: list[str]) -> None:
    """`flags` are those of train.py."""
    intervals.scipy_stats()  # to ask for it now, and not after the runs
    named = [task.strip() for task in options.tasks.split(",") if task.strip()]
    tasks = list(dict.fromkeys(named or board.TASKS))
    for task in set(tasks) - set(board.TASKS):
        raise UserError(f"the suite has no task {task!r}; use some of {','.join(board.TASKS)}")
    if [bool(flags), bool(options.rerun), options.remake].count(True) != 1:
        raise UserError(
            "--suite takes one of a newcomer (--model=mine.py or --arch=mine.py), --rerun=ARM and --remake"
        )
    if options.longer and flags:
        raise UserError(
            "--longer goes with --rerun or --remake, as a newcomer runs at the base budget; drop it"
        )

    out_dir = Path(options.out_dir).expanduser()
    with launching.claim(out_dir) as held_files:
        how = launching.How(
            held_files, options.jobs, options.threads, options.overwrite, options.accept_changes
        )
        if options.remake:
            return remake(tasks, options.longer, out_dir, how)
        boards = [board.read(task) for task in tasks]
        if options.rerun:
            return rerun(boards, options.rerun, options.longer, out_dir, how)
        join(boards, flags, out_dir, how)


def experiment_of(task: str) -> Experiment:
    return Experiment(**read_overrides(Experiment, [str(board.experiment_file(task))]))


def with_one_arm(task: str, name: str, keys: dict[str, Any], budget: float) -> Experiment:
    """With these very keys, and no tuning."""
    return replace(experiment_of(task), arms={name: keys}, tune=None, budgets=(budget,))


def shared_facts(task: str) -> Facts:
    """What the stored arms and a newcomer must have in common: the suite's keys, and the digests of its data."""
    budget = min(experiment_of(task).budgets)
    [arm] = arms.read_arms(with_one_arm(task, task, {}, budget), [])
    grid.add_data([run := arm.run({}, budget, 0, Path())])
    return {name: value for name, value in run.keys.items() if not name.startswith(run_record.CODE)}


def refuse_outdated(stored: Board) -> None:
    now = shared_facts(stored.task)
    # Data that cannot be opened has no digest, and the first run will say why.
    before = {name: value for name, value in stored.shared.items() if name in now or " " not in name}
    if changes := run_record.differences(before, now):
        raise UserError(
            f"{stored.task} is not the task that the stored arms ran ({run_record.in_words(changes.values())}); "
            f"undo that edit, or train them again with --suite --remake --tasks={stored.task}"
        )


# ---- A newcomer


def join(boards: Sequence[Board], flags: list[str], out_dir: Path, how: launching.How) -> None:
    """A task on which it fails does not stop the others."""
    name, choices = read_newcomer(flags)
    standings.claim_files(name, out_dir)
    plans = []
    for stored in boards:
        refuse_outdated(stored)
        alone = replace(
            experiment_of(stored.task), arms={name: {"tune": choices}}, budgets=(stored.budgets[0],)
        )
        plans.append((stored, alone, arms.read_arms(alone, flags)))
    count = sum(alone.trials + len(USUAL_SEEDS) for _, alone, _ in plans)
    say(f"{name} joins suite version {board.VERSION} with up to {count} runs; no rival is trained")

    verdicts: dict[str, standings.Standing] = {}
    failures: list[str] = []
    for number, (stored, alone, own) in enumerate(plans, start=1):
        say(f"\n{stored.task}, task {number} of {len(plans)}")
        try:
            outcome = protocol.tune_and_run(own, alone, USUAL_SEEDS, out_dir / stored.task, how)
            protocol.refuse_failures(outcome.runs)
        except UserError as error:
            failures.append(f"{stored.task}: {error}")
            warn(f"{name} gets no verdict on {failures[-1]}")
            continue
        verdicts[stored.task] = standings.against_each_arm(stored, outcome)
        standings.write_files(name, flags, verdicts, out_dir)
        say(standings.sentence(name, stored.task, verdicts[stored.task]))
    if verdicts:
        say(f"wrote {out_dir / 'summary.csv'}, {out_dir / 'results.md'}")
        report.print_table(standings.as_text(name, verdicts))
    if failures:
        raise UserError(f"{name} has no verdict on {len(failures)} of {len(boards)} tasks; {failures[0]}")


def read_newcomer(flags: list[str]) -> tuple[str, dict[str, Any]]:
    """Its name, and what its files ask to have tuned."""
    given = read_overrides(Config, flags, aliases=ALIASES)
    files = {key: given[key] for key in ("model", "arch") if given.get(key)}
    if not files:
        raise UserError("--suite needs a newcomer; add --model=mine.py or --arch=mine.py")
    choices: dict[str, Any] = {}
    for key, file in files.items():
        for kind in user_files.classes_in(file, key)[:1] if file not in BUILT_IN_ARCHS else ():
            if not isinstance(own := getattr(sys.modules[kind.__module__], "TUNE", {}), dict):
                raise UserError(f'TUNE in {file} is no dict; write it as TUNE = {{"my_weight": [0.3, 1.0]}}')
            choices |= own

    groups = groups_of(Config)
    fixed = {spec.name for heading in ("Data", "Stopping", "Stargraph") for spec in groups[heading]}
    fixed |= {
        name for file, own in shipped_schemas().items() if file.startswith("tasks/") for name in keys_of(own)
    }
    for name in sorted(
        {*given, *(given.get("file_keys") or {}), *choices} & {*fixed, "init_from", "context_length"}
    ):
        raise UserError(f"{name} would change the suite's data or budget, so no verdict would hold; drop it")
    return " on ".join(Path(file).name for file in files.values()), choices


# ---- The stored arms


def rerun(boards: Sequence[Board], arm: str, longer: bool, out_dir: Path, how: launching.How) -> None:
    for stored in boards:
        if arm not in stored.arms:
            raise UserError(
                f"{stored.task} has no arm {arm!r}; use one of {', '.join(map(repr, stored.arms))}"
            )
        if longer and len(stored.budgets) == 1:
            raise UserError(
                f"{stored.task} has no stored runs at a larger budget; drop --longer, or name other --tasks"
            )
        refuse_outdated(stored)
    for stored in boards:
        before = stored.reported(stored.budgets[-1 if longer else 0], arm)
        experiment = with_one_arm(stored.task, arm, before[0].keys | before[0].tuned, before[0].budget)
        seeds, folder = [run.seed for run in before], out_dir / stored.task / "rerun"
        outcome = protocol.tune_and_run(arms.read_arms(experiment, []), experiment, seeds, folder, how)
        protocol.refuse_failures(outcome.runs)
        report.print_table(standings.side_by_side(stored, before, outcome.results))


def remake(tasks: Sequence[str], longer_only: bool, out_dir: Path, how: launching.How) -> None:
    """Each task is stored as soon as it is done, and the larger budgets come last."""
    for task in () if longer_only else tasks:
        say(f"\n{task}")
        experiment = experiment_of(task)
        experiment = replace(experiment, budgets=(min(experiment.budgets),))
        all_arms = arms.read_arms(experiment, [])
        outcome = protocol.tune_and_run(all_arms, experiment, USUAL_SEEDS, out_dir / task, how)
        protocol.refuse_failures(outcome.runs)
        stored = Board(task, outcome.metric, shared_facts(task), _stored_runs(experiment, outcome))
        say(f"wrote {board.write(stored)}")
    with_longer = [board.read(task) for task in tasks if len(experiment_of(task).budgets) > 1]
    if longer_only and not with_longer:
        raise UserError(
            f"there is no larger budget in {', '.join(tasks)}; drop --longer, or name other --tasks"
        )
    for stored in with_longer:
        say(f"\n{stored.task}, at the larger budget")
        say(f"wrote {board.write(with_larger_budget(stored, out_dir / stored.task, how))}")
    say("`python -m nanobst leaderboard` makes the page and the picture from these")


def with_larger_budget(stored: Board, out_dir: Path, how: launching.How) -> Board:
    """Each arm keeps the keys that won at the base budget, and runs fewer seeds."""
    refuse_outdated(stored)
    experiment, base = experiment_of(stored.task), stored.budgets[0]
    winners = {run.arm: run for run in stored.reported(base)}
    keys = {name: run.keys | run.tuned for name, run in winners.items()}
    experiment = replace(experiment, arms=keys, tune=None, budgets=(max(experiment.budgets),))
    outcome = protocol.tune_and_run(arms.read_arms(experiment, []), experiment, LONGER_SEEDS, out_dir, how)
    protocol.refuse_failures(outcome.runs)
    runs = [run for run in stored.runs if run.budget == base]
    for result in outcome.results:
        winner = winners[result.varied["arm"]]
        runs.append(board.stored_run(result, winner.keys, winner.tuned, is_trial=False))
    return replace(stored, runs=runs)


def _stored_runs(experiment: Experiment, outcome: protocol.Outcome) -> list[board.StoredRun]:
    own = {
        name: {k: x for k, x in keys.items() if k != "tune"} for name, keys in (experiment.arms or {}).items()
    }
    tried = [(search.arm.name, keys) for search in outcome.searches for keys in search.arm.candidates]
    winners = {search.arm.name: search.winner for search in outcome.searches}
    trials = [
        board.stored_run(result_of(run), own[name], keys, is_trial=True)
        for run, (name, keys) in zip(outcome.trials, tried, strict=True)
    ]
    names = [result.varied["arm"] for result in outcome.results]
    return trials + [
        board.stored_run(result, own[name], winners.get(name, {}), is_trial=False)
        for result, name in zip(outcome.results, names, strict=True)
    ]
