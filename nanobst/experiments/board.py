"""The leaderboard as it is stored: a file for each task, and beside it each run's keys and scores.

An entry, which is a newcomer that has been kept, has the same kind of JSON file for each of its tasks in `entries`.
"""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from nanobst import run_record, user_files
from nanobst.atomic import write_text
from nanobst.errors import UserError, say
from nanobst.experiments.arms import read_arms
from nanobst.experiments.experiment import Options
from nanobst.experiments.results import Metric, Result, read_json_object
from nanobst.experiments.rivals import RATES, SEEDS, rivals
from nanobst.experiments.runs import add_data
from nanobst.overrides import read_overrides
from nanobst.paths import checkout_root
from nanobst.run_record import Facts

VERSION = 2  # raised with any change to what a task is, since scores of two versions do not compare
FOLDER = checkout_root() / "experiments" / "suite"
TASKS = ("stargraph", "maze", "sudoku", "walks", "beliefs", "text")
FIRST_STEPS = 10  # each run's loss is stored for this step, so that a test can tell if it is still the same


@dataclass
class StoredRun:
    arm: str
    budget: float
    seed: int
    is_trial: bool
    keys: dict[str, Any]  # the arm's own, and those of its budget
    tuned: dict[str, Any]
    diverged: bool
    scores: dict[str, float]  # and costs, at the last step
    bounds: list[str]  # the scores that are only upper bounds
    first_steps: dict[str, float]  # the training loss and the FLOPs at step FIRST_STEPS
    machine: str
    solved: dict[str, float] = field(default_factory=dict)  # at the first validation that reached the target

    def result(self, shared: Facts, label: str = "") -> Result:
        curves: dict[str, dict[float, float]] = {}
        for row in self.solved, self.scores:
            for name, value in row.items():
                curves.setdefault("step" if name == "steps" else name, {})[row.get("steps", 0)] = value
        return Result(
            Path(self.arm),
            label or self.arm,
            "failed" if self.diverged else "finished",
            curves,
            config=shared | self.keys | self.tuned | {"max_flops": self.budget, "seed": self.seed},
            info=dict(parameters=self.scores.get("parameters"), bounds=self.bounds, diverged=self.diverged),
            varied={"arm": self.arm},
            tuned=self.tuned,
        )


def stored_run(result: Result, keys: dict[str, Any], is_trial: bool, target: float) -> StoredRun:
    def at(step: float, *names: str) -> dict[str, float]:
        return {name: result.curves[name][step] for name in names if step in result.curves.get(name, {})}

    machines = [
        f"{x.info['hardware']['device']}, torch {x.info['packages']['torch']}" for x in result.launches
    ]
    scores = {name: x for name, x in result.figures().items() if name != "peak_memory" and math.isfinite(x)}
    solved = result.steps_reaching(target) if target else []
    return StoredRun(
        arm=result.varied["arm"],
        budget=result.budget,
        seed=result.config["seed"],
        is_trial=is_trial,
        keys=keys,
        tuned=result.tuned,
        diverged=result.has_diverged or result.status != "finished",
        scores=scores,
        bounds=[name for name in result.info.get("bounds") or () if name in scores],
        first_steps=at(FIRST_STEPS, "train_loss", "flops"),
        machine="; ".join(dict.fromkeys(machines)),
        solved={"steps": solved[0]} | at(solved[0], "flops", "val_accuracy") if solved else {},
    )


@dataclass
class Board:
    """The results of one task: those of the standard arms, or those of one entry."""

    task: str
    metric: Metric
    shared: Facts  # the keys of every arm at the base budget, and the digests of the data
    runs: list[StoredRun]
    suite_version: int = VERSION
    given: dict[str, Any] = field(default_factory=dict)  # the keys with which an entry joined
    changes_trunk: bool = False

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(run.arm for run in self.runs))

    @property
    def budgets(self) -> list[float]:
        return sorted({run.budget for run in self.runs})

    def reported(self, budget: float, arm: str = "") -> list[StoredRun]:
        runs = [run for run in self.runs if not run.is_trial and run.budget == budget]
        return [run for run in runs if arm in ("", run.arm)]

    def results(self, budget: float = 0) -> list[Result]:
        return [run.result(self.shared) for run in self.reported(budget or self.budgets[0])]


# ---- A task, which is a name on the board or the path of a user's file


def tasks() -> list[str]:
    """The standard ones, and then those that users have added."""
    return list(dict.fromkeys([*TASKS, *sorted(path.stem for path in FOLDER.glob("*.json"))]))


def is_users(task: str) -> bool:
    return task.lower().endswith(".py")


def name_of(task: str) -> str:
    return Path(task).stem if is_users(task) else task


def file_of(task: str) -> Path:
    return user_files.locate(task).resolve() if is_users(task) else FOLDER / f"{task}.py"


def from_root(path: Path) -> str:
    """So that it names the same file in any checkout."""
    return (path.relative_to(checkout_root()) if path.is_relative_to(checkout_root()) else path).as_posix()


def experiment_of(task: str) -> Options:
    """A standard task's file is an experiment. A user's is the task itself, and gets the standard arms."""
    if not user_files.is_task_file(file := str(file_of(task))):
        if is_users(task):
            raise UserError(f"{task} is missing, or defines no example(rng) or document(rng); check --tasks")
        return Options(**read_overrides(Options, [file]))
    module = user_files.load(file, "tasks")
    if not isinstance(own := getattr(module, "SUITE", {}), dict):
        raise UserError(f"SUITE in {task} is no dict; write it as SUITE = dict(max_flops=2e11)")
    # A row of examples is only as long as it must be, while documents fill theirs.
    keys: dict[str, Any] = dict(test_fraction=0.1, block_size=256 if hasattr(module, "example") else 64) | own
    return Options(
        budgets=[keys.pop("max_flops", 6e11)],
        metric=keys.pop("metric", ""),
        target=keys.pop("target", 0.0),
        tune=keys.pop("tune", RATES),
        config=str(checkout_root() / "config/suite.py"),
        keys=keys | {"dataset": file if is_users(task) else from_root(file_of(task))},
        arms=rivals(),
        seeds=SEEDS,
    )


def shared_facts(task: str) -> Facts:
    """What the stored arms and a newcomer must have in common: the suite's keys, and the digests of its data."""
    experiment = replace(experiment_of(task), arms={task: {}}, tune=None)
    [arm] = read_arms(experiment, [])
    add_data(runs := arm.runs({}, min(experiment.keys_by_budget), [0], Path()), {})
    return {name: value for name, value in runs[0].facts.items() if not name.startswith(run_record.CODE)}


def refuse_outdated(stored: Board) -> None:
    now = shared_facts(stored.task)
    # Data that cannot be opened has no digest, and the first run will say why.
    before = {name: value for name, value in stored.shared.items() if name in now or " " not in name}
    if changes := run_record.describe(run_record.differences(before, now)):
        raise UserError(
            f"{stored.task} is not the task that the stored arms ran ({changes}); undo that edit, or train them "
            f"again with --suite --remake --tasks={stored.task}"
        )


# ---- The JSON files


def read(task: str, path: Path | None = None) -> Board:
    path = path or FOLDER / f"{task}.json"
    try:
        stored = read_json_object(path)
        stored |= {"metric": Metric(**stored["metric"]), "runs": [StoredRun(**run) for run in stored["runs"]]}
        return Board(task, **stored)
    except (KeyError, TypeError):
        raise UserError(
            f"{path} has no stored results of the task {task}; restore it, or train them again"
        ) from None


def entry_files(task: str) -> list[Path]:
    return sorted(FOLDER.glob(f"entries/{task}.*.json"))


def entries(stored: Board) -> list[Board]:
    """Those that ran the task as it is now."""
    found = [read(stored.task, path) for path in entry_files(stored.task)]
    return [x for x in found if (x.suite_version, x.shared) == (stored.suite_version, stored.shared)]


def write(board: Board, path: Path | None = None) -> None:
    """A line for each run, so that a diff shows which ones changed."""
    head = {"suite_version": board.suite_version, "metric": board.metric._asdict(), "shared": board.shared}
    head |= {"given": board.given, "changes_trunk": board.changes_trunk} if board.given else {}
    lines = "".join(f"  {json.dumps(name)}: {json.dumps(value)},\n" for name, value in head.items())
    runs = ",\n".join(f"    {json.dumps(asdict(run))}" for run in board.runs)
    write_text(path := path or FOLDER / f"{board.task}.json", f'{{\n{lines}  "runs": [\n{runs}\n  ]\n}}\n')
    say(f"wrote {path}")
