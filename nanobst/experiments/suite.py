"""`compare.py --suite`: a newcomer joins the leaderboard, a stored arm is trained again, or the board is remade."""

import shlex
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanobst import models, run_record, user_files
from nanobst.config import BUILT_IN_ARCHS, Config
from nanobst.errors import UserError, say, warn
from nanobst.experiments import board, outputs, runner, tables
from nanobst.experiments.arms import read_arms
from nanobst.experiments.board import Board, StoredRun
from nanobst.experiments.experiment import USUAL_SEEDS, Experiment, SuiteOptions
from nanobst.experiments.inference import scipy_stats
from nanobst.experiments.runs import add_data, given_by
from nanobst.experiments.summary import Summary, summarise
from nanobst.key_help import groups_of
from nanobst.keys import keys_of
from nanobst.overrides import read_overrides
from nanobst.user_files import shipped_schemas

LONGER_SEEDS = USUAL_SEEDS[:3]
MACHINE_KEYS = ("device", "compile", "data_workers")  # they go with any command of the suite


def main(options: SuiteOptions, flags: list[str]) -> None:
    """`flags` are those of train.py."""
    scipy_stats()  # to ask for it now, and not after the runs
    named = [task.strip() for task in options.tasks.split(",") if task.strip()]
    tasks = list(dict.fromkeys(named or board.TASKS))
    for task in set(tasks) - set(board.TASKS):
        raise UserError(f"the suite has no task {task!r}; use some of {','.join(board.TASKS)}")
    has_newcomer = bool(given_by(flags).keys() - set(MACHINE_KEYS))
    if [has_newcomer, bool(options.rerun), options.remake].count(True) != 1:
        raise UserError(
            "--suite takes one of a newcomer (--model=mine.py or --arch=mine.py), --rerun=ARM and --remake"
        )
    if options.longer and has_newcomer:
        raise UserError(
            "--longer goes with --rerun or --remake, as a newcomer runs at the base budget; drop it"
        )
    if options.remake:
        remake(tasks, flags, options)
    elif options.rerun:
        rerun([board.read(task) for task in tasks], flags, options)
    else:
        join([board.read(task) for task in tasks], flags, options)


def experiment_of(task: str) -> Experiment:
    return Experiment(**read_overrides(Experiment, [str(board.experiment_file(task))]))


def with_stored_keys(task: str, runs: Sequence[StoredRun], budget: float) -> Experiment:
    """The arms of these runs, each with the keys that won as its only choice."""
    arms = {run.arm: run.keys | {"tune": {name: [x] for name, x in run.tuned.items()}} for run in runs}
    return replace(experiment_of(task), arms=arms, tune=None, budgets=(budget,))


def shared_facts(task: str) -> run_record.Facts:
    """What the stored arms and a newcomer must have in common: the suite's keys, and the digests of its data."""
    experiment = replace(experiment_of(task), arms={task: {}}, tune=None)
    [arm] = read_arms(experiment, [])
    add_data(runs := arm.runs({}, min(experiment.budgets), [0], Path()), {})
    return {name: value for name, value in runs[0].facts.items() if not name.startswith(run_record.CODE)}


def _refuse_outdated(stored: Board) -> None:
    now = shared_facts(stored.task)
    # Data that cannot be opened has no digest, and the first run will say why.
    before = {name: value for name, value in stored.shared.items() if name in now or " " not in name}
    if changes := run_record.describe(run_record.differences(before, now)):
        raise UserError(
            f"{stored.task} is not the task that the stored arms ran ({changes}); undo that edit, or train them "
            f"again with --suite --remake --tasks={stored.task}"
        )


def _run(
    experiment: Experiment, flags: list[str], seeds: Sequence[int], folder: str, options: SuiteOptions
) -> runner.Outcome:
    out_dir = Path(options.out_dir).expanduser() / folder
    outcome = runner.run(read_arms(experiment, flags), experiment, seeds, out_dir, options)
    runner.refuse_failures(outcome.results)
    return outcome


# ---- A newcomer


def join(boards: Sequence[Board], flags: list[str], options: SuiteOptions) -> None:
    """A task on which it fails does not stop the others."""
    name, choices = _read_newcomer(flags)
    page, csv = (Path(options.out_dir).expanduser() / file for file in ("results.md", "summary.csv"))
    heading = f"# {tables.markdown_text(name)} on suite version {board.VERSION}"
    outputs.claim([page, csv])
    if page.exists() and page.read_text("utf-8", "replace").partition("\n")[0] not in ("", heading):
        raise UserError(
            f"{page} holds other results than those of {name}; give it a folder of its own, as in "
            f"--out_dir={page.parent}-{Path(name.partition(' on ')[0]).stem}"
        )
    alone, is_our_trunk = {}, "arch" not in given_by(flags)  # another may take minutes to compile
    for stored in boards:
        _refuse_outdated(stored)
        experiment = experiment_of(stored.task)
        alone[stored.task] = replace(experiment, arms={name: {"tune": choices}}, budgets=(stored.budgets[0],))
    say(f"{name} joins suite version {board.VERSION}; no rival is trained")

    command = shlex.join(["python", "compare.py", "--suite", *flags])
    parts, records, verdicts, failures = [heading + "\n", tables.markdown_text(command) + "\n"], [], [], []
    for number, stored in enumerate(boards, start=1):
        say(f"\n{stored.task}, task {number} of {len(boards)}")
        try:
            outcome = _run(
                alone[stored.task], [f"--compile={is_our_trunk}", *flags], USUAL_SEEDS, stored.task, options
            )
        except UserError as error:
            failures.append(f"{stored.task}: {error}")
            warn(f"{name} gets no verdict on {failures[-1]}")
            continue
        summary = _against_each_arm(stored, outcome)
        tables.show(summary)
        parts += [f"## {stored.task}\n", tables.as_markdown(summary)]
        parts.append(tables.tuning_table(outcome.trials, outcome.results, outcome.tune_metric))
        for row, record in zip(summary.rows, tables.summary_records(summary), strict=True):
            records.append({"task": stored.task, "rival": row.baseline} | record)
        outputs.write({page: "\n".join(parts), csv: tables.as_csv(records)})
        verdicts.append(f"{name} on {stored.task}: {_in_one_line(summary)}.")
    print("", *verdicts, sep="\n")
    if failures:
        raise UserError(f"{name} has no verdict on {len(failures)} of {len(boards)} tasks; {failures[0]}")


def _read_newcomer(flags: list[str]) -> tuple[str, dict[str, Any]]:
    """Its name, and what its files ask to have tuned."""
    given = given_by(flags)
    files = {key: given[key] for key in ("model", "arch") if given.get(key)}
    if not files:
        raise UserError("--suite needs a newcomer; add --model=mine.py or --arch=mine.py")
    choices: dict[str, Any] = {}
    for key, file in files.items():
        for kind in user_files.classes_in(file, key)[:1] if file not in BUILT_IN_ARCHS else ():
            if not isinstance(own := getattr(sys.modules[kind.__module__], "TUNE", {}), dict):
                raise UserError(f'TUNE in {file} is no dict; write it as TUNE = {{"my_weight": [0.3, 1.0]}}')
            choices |= own

    groups, tasks = (
        groups_of(Config),
        [own for file, own in shipped_schemas().items() if file.startswith("tasks/")],
    )
    fixed = {spec.name for heading in ("Data", "Stopping", "Stargraph") for spec in groups[heading]}
    fixed |= {"init_from", *models.SCORING_KEYS, *(name for schema in tasks for name in keys_of(schema))}
    for name in sorted({*given, *(given.get("file_keys") or {}), *choices} & fixed):
        raise UserError(f"{name} would change the suite's data or budget, so no verdict would hold; drop it")
    return " on ".join(Path(file).name for file in files.values()), choices


def _against_each_arm(stored: Board, outcome: runner.Outcome) -> Summary:
    """The newcomer's row, with each stored arm in turn as the baseline."""
    results = [run.result(stored.shared) for run in stored.reported(stored.budgets[0])] + outcome.results
    summaries = [summarise(results, stored.metric, rival) for rival in stored.arms]
    return replace(summaries[0], rows=[summary.rows[-1] for summary in summaries])


def _in_one_line(summary: Summary) -> str:
    if cause := summary.rows[0].no_score:
        return f"no verdict, since {cause}"
    rivals = defaultdict(list)
    for row in summary.rows:
        rivals[row.verdict].append(row.baseline)
    return "; ".join(f"{words} {', '.join(rivals[x])}" for x, words in tables.OUTCOMES.items() if x in rivals)


# ---- The stored arms


def rerun(boards: Sequence[Board], flags: list[str], options: SuiteOptions) -> None:
    for stored in boards:
        if options.rerun not in stored.arms:
            names = ", ".join(map(repr, stored.arms))
            raise UserError(f"{stored.task} has no arm {options.rerun!r}; use one of {names}")
        if options.longer and len(stored.budgets) == 1:
            raise UserError(
                f"{stored.task} has no runs at a larger budget; drop --longer, or name other --tasks"
            )
        _refuse_outdated(stored)
    for stored in boards:
        before = stored.reported(stored.budgets[-1 if options.longer else 0], options.rerun)
        experiment = with_stored_keys(stored.task, before, before[0].budget)
        outcome = _run(experiment, flags, [run.seed for run in before], f"{stored.task}/rerun", options)
        results = [run.result(stored.shared, "the stored runs") for run in before] + outcome.results
        summary = summarise(results, stored.metric)
        tables.show(summary)
        old, new = (", ".join(f"{score:.4f}" for score in row.scores) for row in summary.rows)
        print(f"\n{stored.task}, stored on {before[0].machine}: {old}\n{stored.task}, now: {new}")
        print(
            "Every seed has its stored score."
            if old == new
            else "Another processor or release may round otherwise."
        )


def remake(tasks: Sequence[str], flags: list[str], options: SuiteOptions) -> None:
    """Each task is stored as soon as it is done, and the larger budgets come last."""
    with_longer = [task for task in tasks if len(experiment_of(task).budgets) > 1]
    if options.longer and not with_longer:
        raise UserError(
            f"there is no larger budget in {', '.join(tasks)}; drop --longer, or name other --tasks"
        )
    for task in () if options.longer else tasks:
        say(f"\n{task}")
        experiment = replace(experiment_of(task), budgets=(min(experiment_of(task).budgets),))
        outcome = _run(experiment, flags, USUAL_SEEDS, task, options)
        board.write(Board(task, outcome.metric, shared_facts(task), _stored_runs(experiment, outcome)))
    for stored in map(board.read, with_longer):  # each arm keeps the keys that won, and runs fewer seeds
        say(f"\n{stored.task}, at the larger budget")
        _refuse_outdated(stored)
        base, larger = stored.budgets[0], max(experiment_of(stored.task).budgets)
        experiment = with_stored_keys(stored.task, stored.reported(base), larger)
        outcome = _run(experiment, flags, LONGER_SEEDS, stored.task, options)
        kept = [run for run in stored.runs if run.budget == base]
        board.write(replace(stored, runs=kept + _stored_runs(experiment, outcome)))
    say("`python -m nanobst leaderboard` makes the page and the picture from these")


def _stored_runs(experiment: Experiment, outcome: runner.Outcome) -> list[StoredRun]:
    arms = experiment.arms or {}
    own = {arm: {name: x for name, x in keys.items() if name != "tune"} for arm, keys in arms.items()}
    trials = [board.stored_run(run, own[run.varied["arm"]], is_trial=True) for run in outcome.trials]
    return trials + [board.stored_run(run, own[run.varied["arm"]], is_trial=False) for run in outcome.results]
