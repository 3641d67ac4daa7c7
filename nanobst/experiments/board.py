"""The leaderboard as it is stored: for each task an experiment file, and beside it each run's keys and scores."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nanobst.atomic import write_text
from nanobst.errors import UserError, say
from nanobst.experiments.results import Metric, Result, read_json_object
from nanobst.paths import checkout_root
from nanobst.run_record import Facts

VERSION = 1  # raised with any change to the suite, since scores of two versions do not compare
FOLDER = checkout_root() / "experiments" / "suite"
TASKS = ("stargraph", "maze", "countdown", "sudoku", "walks", "text")
FIRST_STEPS = 10  # each run's loss is stored for this step, so that a test can tell if it is still the same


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

    def result(self, shared: Facts, label: str = "") -> Result:
        return Result(
            Path(self.arm),
            label or self.arm,
            "failed" if self.diverged else "finished",
            curves={"step" if name == "steps" else name: {0.0: value} for name, value in self.scores.items()},
            config=shared | self.keys | self.tuned | {"max_flops": self.budget, "seed": self.seed},
            info={
                "parameters": self.scores.get("parameters"),
                "bounds": self.bounds,
                "diverged": self.diverged,
            },
            varied={"arm": self.arm},
            tuned=self.tuned,
        )


def stored_run(result: Result, keys: dict[str, Any], is_trial: bool) -> StoredRun:
    launch = result.launches[-1].info
    scores = {name: x for name, x in result.figures().items() if name != "peak_memory" and math.isfinite(x)}
    early = {name: result.curves.get(name, {}) for name in ("train_loss", "flops")}
    return StoredRun(
        arm=result.varied["arm"],
        budget=result.budget,
        seed=result.config["seed"],
        is_trial=is_trial,
        keys=keys,
        tuned=result.tuned,
        diverged=result.has_diverged,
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
        runs = [run for run in self.runs if not run.is_trial and run.budget == budget]
        return [run for run in runs if arm in ("", run.arm)]


def pinned_trials(name: str, rates: list[float], low: float, high: float) -> dict[str, Any]:
    """The four that version 1 gave an arm with a key of its own."""
    return {f"muon_learning_rate,{name}": list(zip(rates, (high, low, low, high), strict=True))}


def experiment_file(task: str) -> Path:
    return FOLDER / f"{task}.py"


def read(task: str) -> Board:
    stored = read_json_object(FOLDER / f"{task}.json")
    if stored.get("suite_version") != VERSION:
        raise UserError(
            f"the task {task} has no stored results of suite version {VERSION}; restore {FOLDER / task}.json, or "
            f"train them with `python compare.py --suite --remake --tasks={task}`"
        )
    runs = [StoredRun(**run) for run in stored["runs"]]
    return Board(task, Metric(**stored["metric"]), stored["shared"], runs)


def write(board: Board) -> None:
    """A line for each run, so that a diff shows which ones changed."""
    head = {"suite_version": VERSION, "metric": board.metric._asdict(), "shared": board.shared}
    lines = "".join(f"  {json.dumps(name)}: {json.dumps(value)},\n" for name, value in head.items())
    runs = ",\n".join(f"    {json.dumps(asdict(run))}" for run in board.runs)
    write_text(path := FOLDER / f"{board.task}.json", f'{{\n{lines}  "runs": [\n{runs}\n  ]\n}}\n')
    say(f"wrote {path}")
