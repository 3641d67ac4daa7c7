"""Run train.py for each run of a grid, several at once, on the cores or GPUs that there are."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from nanobst.checkpoint import run_folder
from nanobst.errors import say
from nanobst.experiments import lifeline
from nanobst.experiments.grid import Run, change_since_planned, changes_of, look_at_folders
from nanobst.experiments.results import read_result
from nanobst.ingest.writing import cores
from nanobst.paths import checkout_root
from nanobst.run_record import in_words

LOG, RUNS_LOCK = "train.log", ".runs.lock"
BAR = "{n}/{total} runs |{bar:10}| {elapsed}{postfix}"
_DIVERGED = re.compile(r"(stopped|the weights) at step \d+.* not finite")  # train.py's last line
Slot = dict[str, str]  # a place for one run: the environment variables that confine it there


class Job(NamedTuple):
    run: Run
    slot: Slot
    process: subprocess.Popen
    started: float


class How(NamedTuple):
    """The arguments of `finish` that all runs of one command share."""

    held_files: list[int]
    jobs: int
    threads: int
    overwrite: bool
    accept_changes: bool


def finish(
    runs: Sequence[Run],
    held_files: list[int],
    jobs: int = 0,
    threads: int = 0,
    overwrite: bool = False,
    accept_changes: bool = False,
    later: Sequence[float] = (),  # the max_flops, or 0, of runs that will follow; they count in the time left
) -> None:
    """Train the runs that have not finished, and set each one's `finished` or `failure`. A signal ends the program."""
    if not runs:
        return
    look_at_folders(runs, overwrite, accept_changes)
    choose_threads(runs, threads)
    slots = choose_slots(runs, jobs)
    for run in runs:
        if run.finished and (shortfall := _shortfall(run)):
            run.finished, run.failure = False, shortfall
        if run.finished or run.failure:
            say(f"{run.folder.name}: {'finished already' if run.finished else f'failed: {run.failure}'}")
    to_do = [run for run in runs if not (run.finished or run.failure)]
    if to_do:
        at_once, threads = min(len(slots), len(to_do)), to_do[-1].threads
        say(f"training {len(to_do)} of {len(runs)} runs, {at_once} at a time, with --threads={threads}")
    if stop_signal := train_all(to_do, slots, held_files, later):
        say("stopped; run the same command again to go on")
        sys.exit(128 + stop_signal)


def choose_threads(runs: Sequence[Run], asked: int) -> None:
    """The count never depends on --jobs. A run that has begun keeps its own, and later runs follow it."""
    begun = [run.threads for run in runs if run.threads]
    if asked and set(begun) - {asked}:
        say(
            f"--threads={asked} is for new runs; those that have begun keep their own count, and so their curve"
        )
    from_shell = os.environ.get("OMP_NUM_THREADS", "")
    usual = int(from_shell) if from_shell.isdecimal() else cores() // len(runs)
    for run in runs:
        run.threads = run.threads or asked or max(begun, default=0) or usual or 1


def choose_slots(runs: Sequence[Run], jobs: int) -> list[Slot]:
    """By default, a run on each GPU or, without any, as many as the cores have room for."""
    devices = {run.keys.get("device", "auto") for run in runs}
    if devices <= {"auto", "cuda"} and (count := torch.cuda.device_count()):
        # ROCm reads both, and its own variable wins.
        names = ["HIP_VISIBLE_DEVICES"] * bool(torch.version.hip) + ["CUDA_VISIBLE_DEVICES"]
        visible = next(filter(None, map(os.environ.get, names)), "")
        gpus = visible.split(",")[:count] if visible else [str(number) for number in range(count)]
        return [dict.fromkeys(names, gpus[job % len(gpus)].strip()) for job in range(jobs or len(gpus))]
    has_accelerator = torch.cuda.device_count() > 0 or torch.backends.mps.is_available()
    room = cores() // max(run.threads for run in runs) if devices == {"cpu"} or not has_accelerator else 1
    return [{} for _ in range(jobs or room or 1)]


@contextmanager
def claim(out_dir: Path) -> Iterator[list[int]]:
    """Keep other commands out, and wait for the runs of a killed one to save. Yields files for ours to hold."""
    with run_folder.claimed(out_dir), ExitStack() as cleanup:
        cleanup.callback(_leave_no_trace, out_dir)
        file = cleanup.enter_context(open(out_dir / RUNS_LOCK, "ab"))
        if os.name != "posix":
            yield []
            return
        import fcntl

        try:
            # Children share this lock, so it lasts as they do.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("waiting for the runs of an earlier command to save and stop")
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            pass  # this file system has no locks, which run_folder.claimed has said
        yield [file.fileno()]


def _leave_no_trace(out_dir: Path) -> None:
    """Of a command that was refused before any run began."""
    if set(os.listdir(out_dir)) == {".lock", RUNS_LOCK}:
        os.remove(out_dir / RUNS_LOCK)


def train_all(
    runs: Sequence[Run], slots: list[Slot], held_files: list[int], later: Sequence[float] = ()
) -> int:
    """Set each run's `finished` or `failure`. Returns the number of the signal that cut this short, or 0."""
    waiting, free = list(runs), list(slots)
    running: list[Job] = []
    seconds = work = 0.0  # of the runs that have finished
    with ExitStack() as cleanup:
        received = cleanup.enter_context(_stop_signal())
        bar = cleanup.enter_context(
            tqdm(total=len(runs), bar_format=BAR, leave=False, dynamic_ncols=True, disable=None)
        )
        cleanup.callback(_stop, running)
        while (waiting or running) and not received():
            while waiting and free:
                run = waiting.pop(0)
                if change := change_since_planned(run):
                    run.failure = _edited(change)
                    say(f"{run.folder.name}: failed: {run.failure}")
                    bar.update()
                else:
                    running.append(_start(run, free.pop(0), held_files))
            time.sleep(0.2)
            for job in [job for job in running if job.process.poll() is not None and not received()]:
                _note_end(job)
                running.remove(job)
                free.append(job.slot)
                bar.update()
                if job.run.finished:
                    seconds, work = seconds + time.monotonic() - job.started, work + _size(job.run)
                left = [
                    *map(_size, [*waiting, *(job.run for job in running)]),
                    *(x or _size(runs[0]) for x in later),
                ]
                if work and left:
                    to_go = sum(left) * seconds / work - sum(
                        time.monotonic() - job.started for job in running
                    )
                    clock = tqdm.format_interval(max(to_go, 0) / min(len(slots), len(left)))
                    say(f"{len(left)} of {len(runs) + len(later)} runs to go, about {clock} left")
            if running and not bar.disable:
                bar.set_postfix_str(_last_line(running[0].run.folder / LOG))
        if running:
            say("stopping: each run saves first")
        return received()


def _size(run: Run) -> float:
    return run.keys.get("max_flops") or 1.0


def _start(run: Run, slot: Slot, held_files: list[int]) -> Job:
    resumes = run_folder.holds_a_run(run.folder)
    arguments = [str(checkout_root() / "train.py"), *run.arguments, *["--init_from=resume"] * resumes]
    say(f"{run.folder.name}: {'resuming' if resumes else 'starting'}")
    run.record()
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
    if not run_folder.is_finished_run(run.folder):  # a status of 0 may also mean "stopped and saved"
        last_line = _last_line(run.folder / LOG).removeprefix("error: ")
        run.failure = f"killed by signal {-status}" if status < 0 else last_line
        run.diverged = status > 0 and bool(_DIVERGED.match(last_line))
        if run.diverged:  # for `nanobst report`
            run_folder.write_info(run.folder, run_folder.read_info(run.folder) | {"diverged": True})
    elif change := in_words(text for _, text in changes_of(run.folder, run.keys, plan_first=True)):
        run.failure = _edited(change)
    else:
        run.failure = _shortfall(run)
    run.finished = not run.failure
    outcome = "finished" if run.finished else f"failed: {run.failure} (see {run.folder / LOG})"
    say(f"{run.folder.name}: {outcome}")


def _edited(change: str) -> str:
    return f"it is not the run that was planned ({change}); undo the edit, and run the command again"


def _shortfall(run: Run) -> str:
    shortfall = read_result(run.folder / "metrics.csv").shortfall
    return shortfall and f"{shortfall}; raise that limit and add --overwrite, or set the budget to 0"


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
def _stop_signal() -> Iterator[Callable[[], int]]:
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [
        getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)
    ]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield lambda: received[0] if received else 0
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _last_line(log: Path) -> str:
    with open(log, "rb") as file:
        file.seek(max(0, log.stat().st_size - 4096))
        lines = file.read().decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else ""
