"""Train runs on this machine, as many at once as its cores and GPUs have room for."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import torch

from nanobst import hardware
from nanobst.checkpoint import run_folder
from nanobst.config import Config
from nanobst.errors import say
from nanobst.experiments import worker
from nanobst.experiments.runs import Run, edits_since_planned
from nanobst.hardware import cores

CONTEXT_BYTES = 1e9  # what a process holds on a GPU besides its tensors
Slot = dict[str, str]  # a place for one run: the environment variables that confine it there


def has_accelerator() -> bool:
    return torch.cuda.device_count() > 0 or torch.backends.mps.is_available()


def choose_slots(runs: Sequence[Run], jobs: int) -> list[Slot]:
    """By default, one for each run that the cores can feed, so long as the GPUs' memory holds them."""
    devices, room = (
        {run.facts.get("device", "auto") for run in runs},
        cores() // max(run.threads for run in runs),
    )
    if devices <= {"auto", "cuda"} and (count := torch.cuda.device_count()):
        # ROCm reads both, and its own variable wins.
        names = ["HIP_VISIBLE_DEVICES"] * bool(torch.version.hip) + ["CUDA_VISIBLE_DEVICES"]
        visible = next(filter(None, map(os.environ.get, names)), "")
        gpus = visible.split(",")[:count] if visible else [str(number) for number in range(count)]
        memory = min(hardware.total_memory(torch.device("cuda", number)) for number in range(count))
        sharing = int(memory / (CONTEXT_BYTES + max(run.ample_bytes for run in runs)))
        if any(run.facts.get("max_seconds") for run in runs):  # a neighbour would eat into that budget
            sharing = 1
        jobs = jobs or max(count, min(room, count * sharing))
        return [dict.fromkeys(names, gpus[job % count].strip()) for job in range(jobs)]
    return [{} for _ in range(jobs or (room if devices == {"cpu"} or not has_accelerator() else 1) or 1)]


class Worker:
    """A process of worker.py. It serves one run after another, until one needs another environment."""

    def __init__(self, held_files: list[int]) -> None:
        self.held_files, self.environment = held_files, dict[str, str]()
        self.process: Any = None

    def start(self, job: dict[str, Any]) -> None:
        if not self.process or self.process.poll() is not None or job["environment"] != self.environment:
            self.close()
            with open(job["log"], "ab") as log:
                pipes: dict[str, Any] = dict(
                    stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, bufsize=0
                )
                command = [sys.executable, "-u", "-P", worker.__file__]
                self.process = subprocess.Popen(command, pass_fds=self.held_files, **pipes)
            self.environment, self.forks = job["environment"], job["forks"]
            if job["forks"]:
                os.set_blocking(self.process.stdout.fileno(), False)
        self.process.stdin.write(json.dumps(job).encode() + b"\n")

    def status(self) -> int | None:
        """Of the run, once it has ended."""
        line = self.process.stdout.read(64) if self.forks else None
        return int(line) if line else self.process.poll()

    def ask_to_stop(self) -> None:
        if self.process:
            self.process.stdin.close()

    def close(self) -> None:
        """Wait for its run to save. A second Ctrl-C does not wait."""
        if self.process:
            with self.process:
                try:
                    self.ask_to_stop()
                    self.process.wait()
                finally:
                    self.process.kill()


class Machine:
    farewell = "stopping, and each run saves first; the same command goes on from there"

    def __init__(self, jobs: int, held_files: list[int]) -> None:
        self.jobs, self.held_files = jobs, held_files
        self.workers: list[Worker] = []  # one for each slot
        self.going: dict[int, Run] = {}  # by slot
        self.scratch = tempfile.TemporaryDirectory(prefix="nanobst-data-")

    @property
    def running(self) -> list[Run]:
        return list(self.going.values())

    def usual_threads(self, runs: int) -> int:
        from_shell = os.environ.get("OMP_NUM_THREADS", "")
        return int(from_shell) if from_shell.isdecimal() else cores() // runs

    def submit(self, runs: Sequence[Run]) -> str:
        self.waiting, self.slots = list(runs), choose_slots(runs, self.jobs)[: len(runs)]
        self.workers += [Worker(self.held_files) for _ in self.slots[len(self.workers) :]]
        return f"{len(self.slots)} at a time"

    def wait(self) -> list[Run]:
        """For a moment. Returns the runs that have ended."""
        ended = []
        for number, slot in enumerate(self.slots):
            if number not in self.going and self.waiting:
                run = self.waiting.pop(0)
                if edits := edits_since_planned(run):
                    run.failure = f"it is not the run that was planned ({edits}); undo that, and try again"
                    ended.append(run)
                    continue
                say(f"{run.folder.name}: {'resuming' if run_folder.holds_a_run(run.folder) else 'starting'}")
                run.write_plan()
                self.workers[number].start(self.job(run, slot))
                self.going[number] = run
            if number in self.going and (status := self.workers[number].status()) is not None:
                ended.append(self.going.pop(number))
                ended[-1].note_end(f"killed by signal {-status}" if status < 0 else "")
        time.sleep(0 if ended else 0.05)
        return ended

    def job(self, run: Run, slot: Slot) -> dict[str, Any]:
        job = run.job(slot)
        if cores() <= len(self.slots) * run.threads:  # no core is spare; a later key may still ask for some
            job["arguments"].insert(0, "--data_workers=0")
        return job | {
            "forks": sys.platform == "linux" and not has_accelerator(),  # a GPU's driver may not survive one
            "compiles": run.facts.get("compile", Config.compile),
            "same_data": os.path.join(self.scratch.name, run.data_name),
        }

    def close(self) -> None:
        for each in self.workers:
            each.ask_to_stop()
        for each in self.workers:
            each.close()
        self.scratch.cleanup()
