"""The leaderboard as it is stored: for each task an experiment file, and beside it each run's keys and scores."""

import ast
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nanobst.atomic import write_text
from nanobst.errors import UserError
from nanobst.experiments.metric import Metric, has_diverged
from nanobst.experiments.results import Result, read_json_object
from nanobst.paths import checkout_root
from nanobst.run_record import Facts

VERSION = 1  # raised with any change to the suite, since scores of two versions do not compare
FOLDER = checkout_root() / "experiments" / "suite"
TASKS = ("stargraph", "maze", "countdown", "sudoku", "walks", "text")
# Each run's loss is stored for this step, so that a test can tell if it would still be the same.
FIRST_STEPS = 10


@dataclass
class StoredRun:
    arm: str
    budget: float
    seed: int
    is_trial: bool
    keys: dict[str, Any]  # the arm's own
    tuned: dict[str, Any]
    diverged: bool
    scores: dict[str, float]  # and costs, at the last step
    bounds: list[str]  # the scores that are only upper bounds
    first_steps: dict[str, float]  # the training loss and the FLOPs at step FIRST_STEPS
    machine: str

    def as_result(self) -> Result:
        curves = {name: ([0.0], [value]) for name, value in self.scores.items()}
        curves["step"] = curves.pop("steps", ([0.0], [0.0]))
        info = {"parameters": self.scores.get("parameters"), "bounds": self.bounds, "diverged": self.diverged}
        status = "failed" if self.diverged else "finished"
        return Result(
            Path(self.arm), self.arm, curves, {"max_flops": self.budget}, info, {}, self.seed, status
        )


def stored_run(result: Result, keys: dict[str, Any], tuned: dict[str, Any], is_trial: bool) -> StoredRun:
    launch = result.launches[-1].info
    scores = {
        name: value
        for name, value in result.figures().items()
        if name != "peak_memory" and abs(value) < float("inf") and not (is_trial and name.startswith("test_"))
    }
    early = {
        name: dict(zip(*result.curves.get(name, ([], [])), strict=True)) for name in ("train_loss", "flops")
    }
    return StoredRun(
        arm=result.varied["arm"],
        budget=result.config["max_flops"],
        seed=result.config["seed"],
        is_trial=is_trial,
        keys=keys,
        tuned=tuned,
        diverged=has_diverged(result),
        scores=scores,
        bounds=[name for name in result.info.get("bounds") or () if name in scores],
        first_steps={name: curve[FIRST_STEPS] for name, curve in early.items() if FIRST_STEPS in curve},
        machine=f"{launch['hardware']['device']}, torch {launch['packages']['torch']}",
    )


@dataclass
class Board:
    """The stored results of one task."""

    task: str
    metric: Metric
    shared: Facts  # the keys of every arm at the base budget, and the digests of the data
    runs: list[StoredRun]

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(run.arm for run in self.runs))

    @property
    def budgets(self) -> list[float]:
        return sorted({run.budget for run in self.runs})

    def reported(self, budget: float, arm: str = "") -> list[StoredRun]:
        return [
            run for run in self.runs if not run.is_trial and run.budget == budget and arm in ("", run.arm)
        ]

    def results(self, budgets: Sequence[float]) -> list[Result]:
        return [run.as_result() for budget in budgets for run in self.reported(budget)]


def experiment_file(task: str) -> Path:
    return FOLDER / f"{task}.py"


def description(task: str) -> tuple[str, str]:
    """The title and the text of the experiment file's docstring."""
    title, _, text = (ast.get_docstring(ast.parse(experiment_file(task).read_bytes())) or task).partition(
        "\n\n"
    )
    return title.removesuffix("."), text


def read(task: str) -> Board:
    path, remake = FOLDER / f"{task}.json", f"`python compare.py --suite --remake --tasks={task}` trains them"
    if not path.exists():
        raise UserError(f"the task {task} has no stored results; {remake}")
    stored = read_json_object(path)
    if stored.get("suite_version") != VERSION:
        raise UserError(f"{path} holds no results of suite version {VERSION}; restore it, or {remake}")
    return Board(
        task, Metric(**stored["metric"]), stored["shared"], [StoredRun(**run) for run in stored["runs"]]
    )


def write(board: Board) -> Path:
    """A line for each run, so that a diff shows which ones changed."""
    head = {"suite_version": VERSION, "metric": board.metric._asdict(), "shared": board.shared}
    lines = [f"  {json.dumps(name)}: {json.dumps(value)},\n" for name, value in head.items()]
    runs = ",\n".join(f"    {json.dumps(asdict(run))}" for run in board.runs)
    write_text(
        path := FOLDER / f"{board.task}.json", "".join(["{\n", *lines, f'  "runs": [\n{runs}\n  ]\n}}\n'])
    )
    return path
