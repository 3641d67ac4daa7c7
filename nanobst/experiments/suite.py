"""`compare.py --suite`: a model or a task joins the leaderboard, or stored arms are trained again."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanobst import run_record
from nanobst.errors import UserError, say, warn
from nanobst.experiments import board, newcomers, outputs, runner, tables
from nanobst.experiments.arms import read_arms
from nanobst.experiments.board import Board, StoredRun
from nanobst.experiments.experiment import Options, SuiteOptions
from nanobst.experiments.inference import scipy_stats
from nanobst.experiments.newcomers import MACHINE_KEYS, Newcomer
from nanobst.experiments.results import Result
from nanobst.experiments.runs import given_by
from nanobst.experiments.summary import Summary, summarise

# For each larger budget in turn: the multiples of an arm's last rate that it tries, and its seeds.
# None is above 1, since a wider model and a longer run tend to want a lower rate.
LONGER = (((0.25, 0.5, 1), 6), ((0.5,), 2))
LEAST_COMPILED_FLOPS = 3e11  # shorter runs take only seconds, and compiling a new shape takes longer
TRUNK = "It changes the trunk, so a difference need not come from its objective."


def main(options: SuiteOptions, flags: list[str]) -> None:
    """`flags` are those of train.py."""
    scipy_stats()  # to ask for it now, and not after the runs
    named = [task.strip() for task in options.tasks.split(",") if task.strip()]
    tasks, given = list(dict.fromkeys(named or board.TASKS)), given_by(flags)
    own, has_newcomer = list(filter(board.is_users, tasks)), bool(given.keys() - set(MACHINE_KEYS))
    for task in set(tasks) - {*board.tasks(), *own}:
        raise UserError(
            f"the suite has no task {task!r}; use some of {','.join(board.tasks())}, or a .py file"
        )
    if len(set(map(board.name_of, tasks))) < len(tasks):
        raise UserError(f"two of the tasks {options.tasks} have one name; rename a file")
    if [has_newcomer or bool(own), bool(options.rerun), options.remake].count(True) != 1:
        raise UserError(
            "--suite takes one of a newcomer (--model=mine.py, --arch=mine.py or --tasks=my_task.py), --rerun=ARM "
            "and --remake"
        )
    if (has_newcomer or own) and options.longer:
        raise UserError(
            "--longer goes with --rerun or --remake, as a newcomer runs at the base budget; drop it"
        )
    if options.store and not (has_newcomer or own):
        raise UserError("--store keeps a new model or task, and this command has none; drop it")
    if (options.store or options.remake) and given.get("dtype", "float32") != "float32":
        raise UserError("the board keeps only runs in float32, which any machine can repeat; drop --dtype")
    if options.remake:
        return remake(tasks, flags, options)
    if options.rerun:
        return rerun(list(map(board.read, tasks)), flags, options)

    newcomer = newcomers.read_newcomer(flags, tasks) if has_newcomer else None
    copies = newcomers.copies_to_store(newcomer, tasks) if options.store else {}
    if newcomer:
        _claim_results(newcomer, options)
    boards = {task: board.read(task) for task in tasks if task not in own}
    for stored in boards.values():
        board.refuse_outdated(stored)
    machine = [f"--{key}={given[key]}" for key in MACHINE_KEYS if key in given]
    boards |= {task: add_task(task, machine, options) for task in own}
    if newcomer:
        join(newcomer, {task: boards[task] for task in tasks}, flags, options, copies)
    if options.store:
        say("`python -m nanobst leaderboard` puts this on the page")


def at_base_budget(task: str) -> Options:
    experiment = board.experiment_of(task)
    return replace(experiment, budgets=dict([*experiment.keys_by_budget.items()][:1]))


def with_stored_keys(task: str, runs: Sequence[StoredRun]) -> Options:
    """The arms and seeds of these runs, each arm with the keys that won as its only choice."""
    arms = {run.arm: run.keys | {"tune": {name: [x] for name, x in run.tuned.items()}} for run in runs}
    seeds = tuple(dict.fromkeys(run.seed for run in runs))
    return replace(board.experiment_of(task), arms=arms, tune=None, budgets=(runs[0].budget,), seeds=seeds)


def _run(experiment: Options, flags: list[str], folder: str, options: SuiteOptions) -> runner.Outcome:
    given = {
        name
        for keys in (given_by(flags), experiment.keys, *(experiment.arms or {}).values())
        for name in keys or ()
    }
    if "compile" not in given:  # a trunk other than ours may take minutes to compile
        is_worth_it = "arch" not in given and min(experiment.keys_by_budget) >= LEAST_COMPILED_FLOPS
        flags = [f"--compile={is_worth_it}", *flags]
    arms = read_arms(experiment, flags)
    outcome = runner.run(
        arms, experiment, experiment.seeds, Path(options.out_dir).expanduser() / folder, options
    )
    runner.refuse_failures(outcome.results)
    return outcome


def _stored_runs(experiment: Options, outcome: runner.Outcome) -> list[StoredRun]:
    [brought], arms = experiment.keys_by_budget.values(), experiment.arms or {}
    own = {
        arm: brought | {name: x for name, x in keys.items() if name != "tune"} for arm, keys in arms.items()
    }
    return [
        board.stored_run(run, own[run.varied["arm"]], is_trial, outcome.metric.target)
        for is_trial, runs in ((True, outcome.trials), (False, outcome.results))
        for run in runs
    ]


# ---- A new task or a new model


def add_task(task: str, flags: list[str], options: SuiteOptions) -> Board:
    name, experiment = board.name_of(task), at_base_budget(task)
    copy, folder = board.file_of(name), f"{name}/rivals"
    if name in board.tasks() and copy.read_bytes() == board.file_of(task).read_bytes():
        say(f"{task} is on the board already, as {name}")
        board.refuse_outdated(stored := board.read(name))
        return stored
    outputs.claim([page := Path(options.out_dir).expanduser() / folder / "results.md"])
    say(f"\n{', '.join(experiment.arms or ())} train on {task}")
    outcome = _run(experiment, flags, folder, options)
    tables.show(summary := summarise(outcome.results, outcome.metric))
    outputs.write({page: tables.with_trials(summary, outcome.trials, outcome.results, outcome.tune_metric)})
    trained = Board(task, outcome.metric, board.shared_facts(task), _stored_runs(experiment, outcome))
    if not options.store:
        return trained
    newcomers.store_copy(task, copy)
    try:
        shared = board.shared_facts(name)
        if shared.keys() != trained.shared.keys() or run_record.differences(trained.shared, shared):
            raise UserError("its data is not the same")
    except UserError as error:
        copy.unlink()
        raise UserError(f"{task} does not work as {copy}; make it one file that reads no other") from error
    board.write(stored := replace(trained, task=name, shared=shared))
    return stored


def _claim_results(newcomer: Newcomer, options: SuiteOptions) -> tuple[Path, Path, str]:
    """Its page, its table of figures, and the page's heading."""
    page, csv = (Path(options.out_dir).expanduser() / file for file in ("results.md", "summary.csv"))
    heading = f"# {tables.markdown_text(newcomer.name)} on suite version "
    outputs.claim([page, csv])
    if page.exists() and (text := page.read_text("utf-8", "replace")) and not text.startswith(heading):
        raise UserError(
            f"{page} holds other results than those of {newcomer.name}; give it a folder of its own, as in "
            f"--out_dir={page.parent}-{Path(newcomer.name.partition(' on ')[0]).stem}"
        )
    return page, csv, heading


def join(
    newcomer: Newcomer,
    boards: dict[str, Board],
    flags: list[str],
    options: SuiteOptions,
    copies: dict[str, Path],
) -> None:
    """A task on which it fails does not stop the others."""
    name, (page, csv, heading) = newcomer.name, _claim_results(newcomer, options)
    versions = " and ".join(sorted({str(stored.suite_version) for stored in boards.values()}))
    command = tables.markdown_text(shlex.join(["python", "compare.py", "--suite", *flags]))
    parts, records, verdicts, failures = [f"{heading}{versions}\n", command + "\n"], [], [], []
    for number, (task, stored) in enumerate(boards.items(), start=1):
        say(f"\n{name} on {task}, task {number} of {len(boards)}; no rival is trained")
        experiment = replace(at_base_budget(task), arms={name: {"tune": newcomer.choices}})
        try:
            newcomers.refuse_easier_terms(newcomer, flags, stored)
            outcome = _run(experiment, flags, board.name_of(task), options)
            summary = _against_each_arm(stored, outcome)
            row = summary.rows[0]
            changes_trunk = bool(row.whole) and newcomers.changes_the_trunk(
                newcomer, row.whole[0], stored.shared
            )
        except UserError as error:
            failures.append(f"{task}: {error}")
            warn(f"{name} gets no verdict on {failures[-1]}")
            continue
        summary.notes += [TRUNK] * changes_trunk
        tables.show(summary)
        parts.append(f"## {tables.markdown_text(task)}\n")
        parts.append(tables.with_trials(summary, outcome.trials, outcome.results, outcome.tune_metric))
        for each, record in zip(summary.rows, tables.summary_records(summary), strict=True):
            records.append(
                {"task": task, "rival": each.baseline} | record | {"changes_trunk": int(changes_trunk)}
            )
        outputs.write({page: "\n".join(parts), csv: tables.as_csv(records)})
        verdicts.append(f"{name} on {task}: {_in_one_line(summary)}." + f" {TRUNK}" * changes_trunk)
        if options.store and not row.whole:
            failures.append(f"{task}: it is not stored, since {row.no_score or 'every seed diverged'}")
        elif options.store:
            entry = replace(stored, changes_trunk=changes_trunk)
            _store_entry(newcomer, entry, experiment, outcome, row.whole[0], copies)
    print("", *verdicts, sep="\n")
    if failures:
        raise UserError(f"{name} has no verdict on {len(failures)} of {len(boards)} tasks; {failures[0]}")


def _store_entry(
    newcomer: Newcomer,
    entry: Board,
    experiment: Options,
    outcome: runner.Outcome,
    run: Result,
    copies: dict[str, Path],
) -> None:
    for file in copies.keys() & newcomer.files.values():
        newcomers.store_copy(file, copies[file])
    given, ran = newcomers.stored_keys(newcomer, copies), run.launches[0].asked
    # The task's keys and the tuned ones overrule some of those that were given.
    keys = {key: x if key in newcomer.files else ran[key] for key, x in given.items() if key not in run.tuned}
    runs = _stored_runs(replace(experiment, arms={newcomer.name: keys}), outcome)
    (path := newcomer.entry_file(entry.task)).parent.mkdir(exist_ok=True)
    board.write(replace(entry, runs=runs, given=given), path)


def _against_each_arm(stored: Board, outcome: runner.Outcome) -> Summary:
    """The newcomer's row, with each stored arm in turn as the baseline."""
    summaries = [summarise(stored.results() + outcome.results, stored.metric, rival) for rival in stored.arms]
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
    asked = []
    for stored in boards:
        holders = {arm: each for each in (stored, *board.entries(stored)) for arm in each.arms}
        if not (holder := holders.get(options.rerun)):
            names = ", ".join(map(repr, holders))
            raise UserError(f"{stored.task} has no arm {options.rerun!r}; use one of {names}")
        if not (budgets := holder.budgets[1:] if options.longer else holder.budgets[:1]):
            raise UserError(
                f"{stored.task} has no runs at a larger budget; drop --longer, or name other --tasks"
            )
        board.refuse_outdated(stored)
        asked += [(stored, holder.reported(budget, options.rerun)) for budget in budgets]
    for stored, before in asked:
        outcome = _run(with_stored_keys(stored.task, before), flags, f"{stored.task}/rerun", options)
        results = [run.result(stored.shared, "the stored runs") for run in before] + outcome.results
        tables.show(summary := summarise(results, stored.metric))
        old, new = (", ".join(f"{score:.4f}" for score in row.scores) for row in summary.rows)
        print(f"\n{stored.task}, stored on {before[0].machine}: {old}\n{stored.task}, now: {new}")
        print(
            "Every seed has its stored score."
            if old == new
            else "Another processor or release may round otherwise."
        )


def remake(tasks: Sequence[str], flags: list[str], options: SuiteOptions) -> None:
    """Each task and budget is stored as soon as it is done, and the larger budgets come last."""
    with_longer = [task for task in tasks if len(board.experiment_of(task).keys_by_budget) > 1]
    if options.longer and not with_longer:
        raise UserError(
            f"there is no larger budget in {', '.join(tasks)}; drop --longer, or name other --tasks"
        )
    for task in () if options.longer else tasks:
        say(f"\n{task}")
        outcome = _run(experiment := at_base_budget(task), flags, task, options)
        board.write(Board(task, outcome.metric, board.shared_facts(task), _stored_runs(experiment, outcome)))
    for place in range(1, 1 + len(LONGER)):
        for stored in map(board.read, with_longer):
            if budgets := [*board.experiment_of(stored.task).keys_by_budget][place:]:
                say(f"\n{stored.task}, at {budgets[0]:g} FLOPs")
                board.refuse_outdated(stored)
                outcome = _run(experiment := at_larger_budget(stored, place), flags, stored.task, options)
                kept = [run for run in stored.runs if run.budget < budgets[0]]
                board.write(replace(stored, runs=kept + _stored_runs(experiment, outcome)))
    say("`python -m nanobst leaderboard` makes the page and the pictures from these")


def at_larger_budget(stored: Board, place: int) -> Options:
    """Each arm keeps the keys that won at the budget before, but for its rate."""
    experiment, (factors, seeds) = board.experiment_of(stored.task), LONGER[place - 1]
    (before, _), (budget, keys) = [*experiment.keys_by_budget.items()][place - 1 : place + 1]
    rate, arms = next(iter(experiment.tune or {})), dict[str, Any]()
    for run in stored.reported(before):
        choices = {name: [x * k for k in factors] if name == rate else [x] for name, x in run.tuned.items()}
        arms[run.arm] = (experiment.arms or {})[run.arm] | {"tune": choices}
    changes: dict[str, Any] = dict(
        budgets={budget: keys}, trials=len(factors), seeds=experiment.seeds[:seeds]
    )
    return replace(experiment, arms=arms, tune=None, **changes)
