"""Train runs on a Slurm cluster, as job arrays that submitit writes.

Before an array is submitted, each of its run folders gets a ticket with the array's name. So whenever the command
is killed, the next one can ask Slurm which runs have a job.
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nanobst.atomic import write_text
from nanobst.checkpoint import run_folder
from nanobst.disk_cache import digest
from nanobst.errors import UserError, first_line, require, say
from nanobst.experiments import worker
from nanobst.experiments.runs import Run
from nanobst.overrides import literal, nearest
from nanobst.run_record import read_json

TICKET = "slurm.json"
LARGEST_ARRAY = 1000  # Slurm's usual limit
PATIENCE_SECONDS = 600  # with a controller that does not answer
SHORT_NAMES = ("name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node")
FINAL = ("CANCELLED", "OUT_OF_MEMORY", "DEADLINE")  # a job that ends in any other way may be submitted again
ENDED = (*FINAL, "COMPLETED", "FAILED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL")


class Job(NamedTuple):
    id: str = "?"
    state: str = "CANCELLED"  # a job that is cancelled while it waits may leave no trace


class Cluster:
    farewell = "the jobs go on; the same command attaches to them, and scancel ends them"

    def __init__(self, given: Mapping[str, Any], out_dir: Path) -> None:
        submitit = require("submitit", "slurm")
        if not shutil.which("sbatch"):
            raise UserError(
                "--slurm needs sbatch, and this machine has none; run it on the cluster's login node"
            )
        self.folder = (out_dir / "slurm").resolve()
        if "%" in str(self.folder):
            raise UserError(f"Slurm reads the % in {self.folder} as a pattern; use another --out_dir")
        keys = {name.removeprefix("slurm_"): literal(value) for name, value in given.items()}
        known = {*SHORT_NAMES, *submitit.SlurmExecutor._valid_parameters()}
        for name in keys.keys() - known:
            hint = (
                f"did you mean {near}?"
                if (near := nearest(name, known, 0.6))
                else "it has account, mem_gb, setup and more"
            )
            raise UserError(f"--slurm has {name}, which is no parameter of submitit; {hint}")
        for name in keys.keys() & {"nodes", "tasks_per_node", "ntasks_per_node"}:
            if keys[name] != 1:
                raise UserError(
                    f"a run is one task on one node, with torchrun for its GPUs; drop {name} from --slurm"
                )

        self.name = keys.pop("name", keys.pop("job_name", "nanobst"))
        count = keys.get("gpus_per_node") or keys.get("gpus_per_task") or keys.get("num_gpus")
        gpus = re.search(
            r"(?:^|,)gpu(?::[^:,]+)?:(\d+)(?:,|$)", f"gpu:{count}" if count else str(keys.get("gres"))
        )
        self.ranks = max(1, int(gpus[1])) if gpus else 1
        keys = ({} if "time" in keys else {"timeout_min": 60}) | {"stderr_to_stdout": True} | keys
        try:
            self.threads = int(keys.setdefault("cpus_per_task", self.ranks)) // self.ranks
            warning = {
                "signal": f"USR1@{keys.get('signal_delay_s', 90)}"
            }  # on which train.py saves and stops
            keys["additional_parameters"] = warning | keys.get("additional_parameters", {})
            self.executor = submitit.AutoExecutor(self.folder, cluster="slurm")
            self.executor.update_parameters(
                **{n if n in SHORT_NAMES else f"slurm_{n}": x for n, x in keys.items()}
            )
        except (AssertionError, TypeError, ValueError) as error:
            raise UserError(
                f"submitit cannot use --slurm ({first_line(error)}); correct that value"
            ) from None

    def usual_threads(self, runs: int) -> int:
        return self.threads

    def submit(self, runs: Sequence[Run]) -> str:
        self.left, self.running = list(runs), list[Run]()
        self.began = self.next_look = time.monotonic()
        self.steps: dict[Path, int] = {}  # at which each run stood when this command last submitted it
        new = []
        for run, job in zip(runs, self._jobs(runs), strict=True):
            if job.state in ENDED:
                new.append(run)
            elif read_json(run.folder / TICKET)["facts"] == digest(run.facts):
                say(f"{run.folder.name}: attached to job {job.id}")
            else:
                raise UserError(
                    f"job {job.id} trains another command's run in {run.folder}; run scancel {job.id}"
                )
        self._submit(new)
        return "on Slurm"

    def _submit(self, runs: Sequence[Run]) -> None:
        for first in range(0, len(runs), LARGEST_ARRAY):
            array, name = runs[first : first + LARGEST_ARRAY], f"{self.name}-{uuid.uuid4().hex[:8]}"
            commands = []
            for index, run in enumerate(array):
                run.write_plan()
                ticket = {"name": name, "index": index, "facts": digest(run.facts)}
                write_text(run.folder / TICKET, json.dumps(ticket))
                self.steps[run.folder] = _step(run)
                run.forget_last_launch()
                commands.append(
                    [sys.executable, "-u", "-P", worker.__file__, json.dumps(run.job({}, self.ranks))]
                )
            self.executor.update_parameters(name=name)
            try:  # the run takes the place of submitit's process, so that Slurm's signals reach it
                jobs = self.executor.map_array(os.execv, [sys.executable] * len(array), commands)
            except RuntimeError as error:
                raise UserError(f"Slurm refused the jobs ({first_line(error)}); check --slurm") from None
            for run, job in zip(array, jobs, strict=True):
                say(f"{run.folder.name}: submitted as job {job.job_id}")

    def wait(self) -> list[Run]:
        """For a moment. Returns the runs that have ended for good."""
        if (now := time.monotonic()) < self.next_look:
            time.sleep(0.2)
            return []
        self.next_look = now + min(30, 1 + (now - self.began) / 30)  # the controller is everyone's
        jobs = list(zip(self.left, self._jobs(self.left), strict=True))
        ended, again = list[Run](), list[Run]()
        for run, job in jobs:
            if job.state == "RUNNING" and run not in self.running:
                say(f"{run.folder.name}: running")
            if job.state in ENDED:
                run.note_end(f"its job {job.id} ended as {job.state}, and Slurm's log is {self._log(job)}")
                has_moved = job.state == "PREEMPTED" or _step(run) > self.steps.get(run.folder, -2)
                goes_on = has_moved and not (run.finished or run.has_error or job.state in FINAL)
                (again if goes_on else ended).append(run)
        self.running = [run for run, job in jobs if job.state == "RUNNING"]
        self.left = [run for run in self.left if run not in ended]
        self._submit(again)
        return ended

    def _log(self, job: Job) -> Path:
        return next(self.folder.glob(f"{job.id}_0_log.out"), self.folder)

    def _jobs(self, runs: Sequence[Run]) -> list[Job]:
        """Each one's latest. They come from squeue, since submitit asks sacct, which many clusters lack."""
        tickets = [read_json(run.folder / TICKET) for run in runs]
        command = ["squeue", "--me", "--all", "--noheader", "--array", "--states=all", "--format=%i %T %K %j"]
        unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        for waited in itertools.count(0, 10):
            if not (
                done := subprocess.run(
                    command, capture_output=True, text=True, errors="replace", env=unfiltered
                )
            ).returncode:
                break
            if waited >= PATIENCE_SECONDS or not self.steps:
                cause = done.stderr.strip().splitlines()[-1:]
                raise UserError(f"squeue failed ({''.join(cause)}); run the same command once Slurm answers")
            time.sleep(10)
        found = {}
        for job, state, index, name in (line.split(" ", 3) for line in done.stdout.splitlines()):
            found[name, int(index) if index.isdecimal() else 0] = Job(job, state)  # one job alone is no array
        return [found.get((ticket.get("name", ""), ticket.get("index", 0)), Job()) for ticket in tickets]

    def close(self) -> None:
        """The jobs outlive the command."""


def _step(run: Run) -> int:
    return max(map(run_folder.step_in_name, run_folder.checkpoints_in(run.folder)), default=-1)
