"""Accuracy on a task's gaps against the FLOPs of an answer, for the arms of a finished experiment.

python -m benchmarks.goals out-walks [--model=FILE.py] [--join_tries=1,4,16] [--out=goals.png]

An arm that writes from left to right is scored with each number of draws, and any other once.
"""

import json
import sys
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import evaluate
import nanobst
from nanobst.errors import UserError, run_script
from nanobst.experiments import pictures
from nanobst.experiments.results import read_result
from nanobst.keys import key
from nanobst.overrides import read_command
from nanobst.sampling.writing_task import decodes_itself, takes_goal

Curve = dict[int, list[dict[str, Any]]]  # by the number of draws, each seed's scores


@dataclass(frozen=True)
class Settings:
    model: str = key("", "the FILE.py of an arm that has one")
    join_tries: tuple[int, ...] = key((1, 2, 4, 8), "draws for an arm that has a goal head", least=1)
    plain_tries: tuple[int, ...] = key((1, 4, 16, 64), "the same for one that has none", least=1)
    max_rows: int = key(0, "of the test split; 0 = all", least=0)
    out: str = key("goals.png", "the picture")


def plot(curves: dict[str, Curve]) -> Any:
    figure, lines = pictures.new_figure(6.4, 4.2), []
    axes = figure.add_subplot(
        xscale="log", xlabel="FLOPs an answer", ylabel="gaps filled rightly, %", ylim=(0, 104)
    )
    for curve, colour in zip(curves.values(), pictures.colours(len(curves)), strict=True):
        flops = [np.mean([run["flops_per_answer"] for run in runs]) for runs in curve.values()]
        right = 100 * np.array([[run["accuracy"] for run in runs] for runs in curve.values()])
        lines += axes.plot(flops, right.mean(axis=1), "o-", color=colour, markersize=5)
        axes.vlines(flops, right.min(axis=1), right.max(axis=1), color=colour)
        for tries, x, y in zip(curve, flops, right.mean(axis=1), strict=True):
            if len(curve) > 1:
                axes.annotate(tries, (x, y), (7, -11), textcoords="offset points", color=colour, size=8)
    axes.set_title("The mean and range of the seeds. Numbers count the draws that are weighed.", fontsize=10)
    pictures.finish(figure, lines, list(curves), columns=2)
    return figure


def main(argv: list[str]) -> dict[str, Curve]:
    folders, settings = read_command(Settings, argv, __doc__)
    pictures.check_name(Path(settings.out))
    runs = [read_result(path) for folder in folders for path in sorted(Path(folder).glob("*/metrics.csv"))]
    if not runs:
        raise UserError("name the out_dir of an experiment, such as that of experiments/walks.py")
    curves: dict[str, Curve] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        file = settings.model if run.config["model"].endswith(".py") else ""
        network = nanobst.load(run.folder, model=file).network
        counts = settings.join_tries if takes_goal(network) else settings.plain_tries
        flags = [f"--checkpoint={run.folder}", f"--model={file}", f"--max_rows={settings.max_rows}"]
        for tries in (1,) if decodes_itself(network) else counts:
            with redirect_stdout(sys.stderr):
                scores = evaluate.main([*flags, "--split=test", f"--join_tries={tries}"])
            scores = {name: scores[name] for name in ("accuracy", "flops_per_answer")}
            curves[run.arm][tries].append(scores)
            print(json.dumps({"arm": run.arm, "seed": run.seed, "join_tries": tries} | scores), flush=True)
    pictures.save(plot(curves), Path(settings.out))
    return curves


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
