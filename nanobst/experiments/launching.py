"""Run train.py for each of many runs, several at once, on the cores or GPUs that there are."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from nanobst.checkpoint import run_folder
from nanobst.errors import say
from nanobst.experiments import lifeline
from nanobst.experiments.experiment import RunOptions
from nanobst.experiments.results import Result
from nanobst.experiments.runs import Run, add_data, check_folders, edits_since_planned
from nanobst.paths import checkout_root
from nanobst.upgrade.grids import split_arguments

LOG, RUNS_LOCK = "train.log", ".runs.lock"
BAR = "{n}/{total} runs |{bar:10}| {elapsed}{postfix}"
_DIVERGED = re.compile(r"(stopped|the weights) at step \d+.* not finite")  # train.py's last line
Slot = dict[str, str]  # a place for one run: the environment variables that confine it there


class Job(NamedTuple):
    run: Run
    slot: Slot
    process: subprocess.Popen
    started: float


def train(
    runs: Sequence[Run], out_dir: Path, options: RunOptions, later: Sequence[float] = ()
) -> list[Result]:
    """Train the runs that have not finished. `later` has the budgets of runs that will follow, for the time left."""
    with claim(out_dir) as held_files:
        splits = split_arguments(runs[0].folder.parent, [run.facts for run in runs])
        for run, split in zip(runs, splits, strict=True):
            run.shared = split + run.shared
        add_data(runs)
        check_folders(runs, options.overwrite, options.accept_changes)
        choose_threads(runs, options.threads)
        for run in runs:
            if run.finished:
                say(f"{run.folder.name}: finished already")
        if to_do := [run for run in runs if not run.finished]:
            slots = choose_slots(runs, options.jobs)[: len(to_do)]
            threads = to_do[-1].threads
            say(
                f"training {len(to_do)} of {len(runs)} runs, {len(slots)} at a time, with --threads={threads}"
            )
            _train_all(to_do, slots, held_files, later)
            check_folders([run for run in runs if run.finished])  # a file may have been edited meanwhile
    for run in runs:
        if run.finished and (shortfall := run.result().shortfall):
            run.finished = False
            run.failure = f"{shortfall}; raise that limit and add --overwrite, or set the budget to 0"
    return [run.result() for run in runs]


@contextmanager
def claim(out_dir: Path) -> Iterator[list[int]]:
    """Keep other commands out, and wait for the runs of a killed one to save. Yields files for ours to hold."""
    with run_folder.claimed(out_dir), open(out_dir / RUNS_LOCK, "ab") as file:
        if os.name != "posix":
            yield []
            return
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # children share it, so it lasts as they do
        except BlockingIOError:
            say("waiting for the runs of an earlier command to save and stop")
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            pass  # this file system has no locks, which run_folder.claimed has said
        yield [file.fileno()]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_threads(runs: Sequence[Run], asked: int) -> None:
    """The count never depends on --jobs. A run that has begun keeps its own, and later runs follow it."""
    begun, from_shell = max(run.threads for run in runs), os.environ.get("OMP_NUM_THREADS", "")
    usual = int(from_shell) if from_shell.isdecimal() else cores() // len(runs)
    for run in runs:
        run.threads = run.threads or asked or begun or usual or 1


def choose_slots(runs: Sequence[Run], jobs: int) -> list[Slot]:
    """By default, a run on each GPU or, without any, as many as the cores have room for."""
    devices = {run.facts.get("device", "auto") for run in runs}
    if devices <= {"auto", "cuda"} and (count := torch.cuda.device_count()):
        # ROCm reads both, and its own variable wins.
        names = ["HIP_VISIBLE_DEVICES"] * bool(torch.version.hip) + ["CUDA_VISIBLE_DEVICES"]
        visible = next(filter(None, map(os.environ.get, names)), "")
        gpus = visible.split(",")[:count] if visible else [str(number) for number in range(count)]
        return [dict.fromkeys(names, gpus[job % len(gpus)].strip()) for job in range(jobs or len(gpus))]
    has_accelerator = torch.cuda.device_count() > 0 or torch.backends.mps.is_available()
    room = cores() // max(run.threads for run in runs) if devices == {"cpu"} or not has_accelerator else 1
    return [{} for _ in range(jobs or room or 1)]


def _train_all(runs: Sequence[Run], slots: list[Slot], held_files: list[int], later: Sequence[float]) -> None:
    """Set each run's `finished` or `failure`. A signal makes the runs save, and then ends the program."""
    waiting, free = list(runs), list(slots)
    running: list[Job] = []
    seconds = work = 0.0  # of the runs that have finished
    with ExitStack() as cleanup:
        signals = cleanup.enter_context(_stop_signals())
        bar = cleanup.enter_context(tqdm(total=len(runs), bar_format=BAR, leave=False, disable=None))
        cleanup.callback(_stop, running)
        while (waiting or running) and not signals:
            while waiting and free:
                run = waiting.pop(0)
                if edits := edits_since_planned(run):
                    run.failure = f"it is not the run that was planned ({edits}); undo that, and try again"
                    say(f"{run.folder.name}: failed: {run.failure}")
                else:
                    running.append(_start(run, free.pop(0), held_files))
            time.sleep(0.2)
            for job in [job for job in running if job.process.poll() is not None and not signals]:
                _note_end(job)
                running.remove(job)
                free.append(job.slot)
                left = [*map(_size, waiting), *(_size(other.run) / 2 for other in running)]
                left += [budget or _size(job.run) for budget in later]
                if job.run.finished and left:
                    seconds, work = seconds + time.monotonic() - job.started, work + _size(job.run)
                    clock = tqdm.format_interval(sum(left) * seconds / work / min(len(slots), len(left)))
                    say(f"{len(left)} of {len(runs) + len(later)} runs to go, about {clock} left")
            if running and not bar.disable:
                bar.n = len(runs) - len(waiting) - len(running)
                bar.set_postfix_str(_last_line(running[0].run.folder / LOG))
        if signals:
            say("stopping, and each run saves first; the same command goes on from there")
            sys.exit(128 + signals[0])


def _size(run: Run) -> float:
    return run.facts.get("max_flops") or 1.0


def _start(run: Run, slot: Slot, held_files: list[int]) -> Job:
    resumes = run_folder.holds_a_run(run.folder)
    arguments = [str(checkout_root() / "train.py"), *run.arguments, *["--init_from=resume"] * resumes]
    say(f"{run.folder.name}: {'resuming' if resumes else 'starting'}")
    run.write_plan()
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(run.threads))
    with open(run.folder / LOG, "ab") as log:
        log.write(os.fsencode(f"$ python {shlex.join(arguments)}\n"))
        log.flush()
        process = subprocess.Popen(
            [sys.executable, "-u", "-P", lifeline.__file__, *arguments],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | threads | slot,
            pass_fds=held_files,
        )
    return Job(run, slot, process, time.monotonic())


def _note_end(job: Job) -> None:
    run, status = job.run, job.process.returncode
    job.process.communicate()  # closes the pipe
    run.finished = run_folder.is_finished_run(run.folder)  # a status of 0 may also mean "stopped and saved"
    if not run.finished:
        last_line = _last_line(run.folder / LOG).removeprefix("error: ")
        run.failure = f"killed by signal {-status}" if status < 0 else last_line
        run.diverged = status > 0 and bool(_DIVERGED.match(last_line))
    if run.diverged:
        run_folder.write_info(run.folder, run_folder.read_info(run.folder) | {"diverged": True})
    say(
        f"{run.folder.name}: "
        + ("finished" if run.finished else f"failed: {run.failure} (see {run.folder / LOG})")
    )


def _stop(running: list[Job]) -> None:
    """Close each run's lifeline, and wait for it to save. A second Ctrl-C does not wait."""
    try:
        for job in running:
            assert job.process.stdin is not None
            job.process.stdin.close()
        for job in running:
            job.process.wait()
    finally:
        for job in running:
            job.process.kill()


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Yields a list that gets the number of each signal that asks us to stop."""
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as cleanup:
        for name in "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1":
            number = getattr(signal, name, None)  # Windows has only the first two
            if number and signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                cleanup.callback(signal.signal, number, signal.signal(number, handle))
        yield received


def _last_line(log: Path) -> str:
    with open(log, "rb") as file:
        file.seek(max(0, log.stat().st_size - 4096))
        lines = file.read().decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else ""
