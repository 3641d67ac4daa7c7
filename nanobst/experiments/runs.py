"""A run that compare.py asks for, and whether its folder holds that very run."""

import contextlib
import io
import json
import math
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanobst import run_record
from nanobst.atomic import write_text
from nanobst.checkpoint import run_folder
from nanobst.config import ALIASES, Config
from nanobst.disk_cache import digest, sharing
from nanobst.errors import UserError, say
from nanobst.experiments.results import PLAN, Result, read_json_object, read_result
from nanobst.key_help import groups_of
from nanobst.memory.layouts import ample_bytes
from nanobst.overrides import Given, read_overrides
from nanobst.paths import checkout_root
from nanobst.run_record import Facts, describe, differences
from nanobst.training.startup import foresee
from nanobst.upgrade.grids import facts_of

LOG = "train.log"
_DIVERGED = re.compile(r"(stopped|the weights) at step \d+.* not finite")  # train.py's last line
NEEDED = {"log_to_file": True, "eval_only": False, "dry_run": False}  # the table is read from metrics.csv
DATA_FACTS = (run_record.DATA, run_record.TEST_DATA, run_record.BASE)  # only opening the files can tell these


@dataclass(eq=False)
class Run:
    label: str  # the runs of one label are seeds of one arm
    varied: dict[str, str]  # the keys that set it apart, as the user spelled them
    tuned: dict[str, Any]
    seed: int
    folder: Path
    shared: list[str]  # the arguments of train.py that its other seeds have too
    facts: Facts  # the keys that the user set, and digests of its code and data
    known: set[str]  # the keys that its model and data have a use for
    threads: int = 0  # they decide the order in which a CPU adds numbers up, so a run keeps its count
    data_name: str = ""  # the same for runs that open the same data in the same way
    ample_bytes: float = math.inf  # of a GPU's memory
    finished: bool = False
    has_error: bool = False  # train.py said what was wrong, so it would fail again
    diverged: bool = False  # training stopped because the loss was not finite
    failure: str = ""

    @property
    def arguments(self) -> list[str]:
        return [*self.shared, f"--seed={self.seed}", f"--out_dir={self.folder}", "--experiment_name="]

    def write_plan(self) -> None:
        plan = {name: getattr(self, name) for name in ("label", "varied", "seed", "threads")}
        self.folder.mkdir(parents=True, exist_ok=True)
        write_text(self.folder / PLAN, json.dumps(plan | {"keys": self.facts, "format_version": 2}, indent=2))

    def job(self, slot: dict[str, str], ranks: int = 1) -> dict[str, Any]:
        """For worker.py."""
        paths = {"script": checkout_root() / "train.py", "folder": self.folder, "log": self.folder / LOG}
        environment = slot | dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(self.threads))
        job = {"arguments": self.arguments, "environment": environment, "ranks": ranks}
        return job | {name: str(path) for name, path in paths.items()}

    def forget_last_launch(self) -> None:
        """A job may end before train.py starts, and must not be blamed for an earlier one's error."""
        if (self.folder / LOG).exists():
            with open(self.folder / LOG, "a", encoding="utf-8") as log:
                log.write("\n$ python train.py is submitted again\n")

    def last_lines(self) -> list[str]:
        """Of its latest launch. There is at least one, which may be empty."""
        with contextlib.suppress(FileNotFoundError), open(self.folder / LOG, "rb") as file:
            file.seek(max(0, file.seek(0, io.SEEK_END) - 2**15))
            latest = file.read().decode(errors="replace").rpartition("\n$ python ")[2]
            return latest.strip().splitlines() or [""]
        return [""]

    def note_end(self, cause: str = "") -> None:
        """`cause` is what its launcher knows. An exit status of 0 says little, as it may mean "stopped and saved"."""
        self.finished, lines = run_folder.is_finished_run(self.folder), self.last_lines()
        errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        if not self.finished:
            self.has_error, self.failure = bool(errors), errors[0] if errors else cause or lines[-1]
            self.diverged = bool(_DIVERGED.match(self.failure))
        if self.diverged:
            run_folder.write_info(self.folder, run_folder.read_info(self.folder) | {"diverged": True})

    def result(self) -> Result:
        if self.finished or self.diverged:
            result = read_result(self.folder / "metrics.csv")
            return replace(result, label=self.label, varied=self.varied, tuned=self.tuned)
        config = {"seed": self.seed, "max_flops": self.facts.get("max_flops")}  # its place in the table
        return Result(
            self.folder,
            self.label,
            "failed",
            {},
            config,
            varied=self.varied,
            tuned=self.tuned,
            failure=self.failure,
        )


def given_by(arguments: list[str]) -> Given:
    with contextlib.redirect_stderr(io.StringIO()):  # each run's log has the same warnings
        return read_overrides(Config, arguments, aliases=ALIASES)


def planned_facts(arguments: list[str]) -> Facts:
    """The keys and the code that train.py would record."""
    given = given_by(arguments)
    for name, value in NEEDED.items():
        if given.get(name, value) != value:
            raise UserError(f"compare.py needs {name}={value}; add --{name}={value}")
    return run_record.given_keys(given) | run_record.code_digests(given, given.files)


def add_data(runs: Sequence[Run], opened: dict[str, tuple[Facts, float]], scratch: str = "") -> None:
    """Open each arm's data and base model as train.py will, once. If that fails, train.py will say why."""
    groups = groups_of(Config)
    unrelated = {spec.name for heading in ("Optimizer and schedule", "Stopping") for spec in groups[heading]}
    for run in runs:
        run.data_name = arm = digest({name: x for name, x in run.facts.items() if name not in unrelated})
        if arm not in opened:
            progress = (
                io.StringIO() if opened else sys.stderr
            )  # only the first shows how its data is prepared
            opened[arm] = {}, math.inf
            with (
                contextlib.suppress(UserError, OSError),
                contextlib.redirect_stderr(progress),
                sharing(scratch and os.path.join(scratch, arm)),
            ):
                config, digests = foresee(given_by(run.arguments))
                opened[arm] = digests, ample_bytes(config, config.batch_size)
        run.facts, run.ample_bytes = run.facts | opened[arm][0], opened[arm][1]


def edits_since_planned(run: Run) -> str:
    """To its config files and its code, in words."""
    try:
        now = planned_facts(run.shared) | {name: run.facts.get(name) for name in DATA_FACTS}
    except UserError as error:
        return str(error)
    return describe(differences(run.facts, now))


def check_folders(runs: Sequence[Run], overwrite: bool = False, accept_changes: bool = False) -> None:
    """Note which runs have finished, and their thread counts. Nothing is changed unless all can go ahead."""
    outdated, accepted = [], []
    for run in runs:
        plan, is_finished = read_json_object(run.folder / PLAN), run_folder.is_finished_run(run.folder)
        stranger = run.folder / PLAN if plan and "keys" not in plan else run_folder.foreign_file(run.folder)
        if stranger:
            raise UserError(
                f"a run would replace {stranger}, which nanoBST did not write; use another --out_dir"
            )
        if not (is_finished or run_folder.holds_a_run(run.folder)):
            continue
        changes, now = _changes(run, plan) if plan else ({PLAN: f"it has no {PLAN}"}, {})
        is_acceptable = run_record.are_acceptable(changes)
        if not changes or (accept_changes and is_acceptable):
            run.threads, run.finished = plan.get("threads", 0), is_finished
            accepted += [(run, changes, now)] if changes else []
        elif overwrite:
            outdated.append((run, changes))
        else:
            raise UserError(
                f"{run.folder} holds a run of another command ({describe(changes)}); use "
                + "--accept_changes if that cannot change the result, " * is_acceptable
                + "another --out_dir, or --overwrite=True to start the runs that differ afresh"
            )
    for run, changes, now in accepted:
        say(f"{run.folder.name}: accepting that {describe(changes)}")
        for launch in run_record.launches(run.folder):
            launch.accept({name: run_record.value_in(now, name) for name in changes})
        run.write_plan()
    for run, changes in outdated:
        say(f"{run.folder.name}: starting afresh ({describe(changes)})")
        with run_folder.claimed(run.folder):
            (run.folder / PLAN).unlink(missing_ok=True)
            run_folder.clear(run.folder)


def _changes(run: Run, plan: dict[str, Any]) -> tuple[dict[str, str], Facts]:
    """How the run in the folder differs from the one that is asked for, and the facts of the latter."""
    launches, saved = run_record.launches(run.folder), read_json_object(run.folder / "config.json")
    before = facts_of(run.folder, plan, launches, run.facts) | {"seed": saved.get("seed", run.seed)}
    now = run.facts | {"seed": run.seed}
    if run_record.DATA not in now:  # the data is not at hand, and the table of finished runs does not need it
        before = {name: value for name, value in before.items() if name not in DATA_FACTS}
    if launches and launches[0].step == 0:
        # The record is made at the first step, so it takes a file that was edited during start-up for the one that ran.
        code = [name for name in plan["keys"] if name.startswith(run_record.CODE)]
        before |= {name: plan["keys"][name] for name in code if plan["keys"][name] != now.get(name)}
    used = run.known | run_record.settings_of(saved).keys()
    changes = {name: text for name, text in differences(before, now).items() if name in used or " " in name}
    return changes | run_record.changes_on_the_way(launches), now
