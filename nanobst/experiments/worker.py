"""The process in which compare.py's runs train. A job is a line of JSON: see Run.job.

`python worker.py JOB` trains one run, as on a cluster. With no argument, jobs come on standard input. Where it
can, each then gets a fork, so that imports are paid for once and yet no run leaves anything to the next.
The other end of that input is compare.py's. However that dies, the system closes it, and the run saves and stops.
"""

import gc
import json
import os
import runpy
import shlex
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

SECONDS_TO_SAVE = 600


def train(job: dict[str, Any]) -> None:
    with open(job["log"], "ab") as log:
        for stream in 1, 2:
            os.dup2(log.fileno(), stream)
    from nanobst.checkpoint.run_folder import holds_a_run
    from nanobst.disk_cache import SAME_DATA

    os.environ[SAME_DATA] = job.get("same_data", "")
    sys.argv = [job["script"], *job["arguments"], *["--init_from=resume"] * holds_a_run(Path(job["folder"]))]
    os.write(1, os.fsencode(f"$ python {shlex.join(sys.argv)}\n"))
    if job["ranks"] == 1:
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:  # torchrun passes on only the signals that are named
        flags = ["--standalone", f"--nproc_per_node={job['ranks']}", "--signals-to-handle=SIGTERM,SIGUSR1"]
        os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SECONDS_TO_SAVE))
        os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *flags, *sys.argv])


def in_a_fork(job: dict[str, Any]) -> dict[str, Any]:
    """Returns only in a child, with its job. The parent prints each child's exit status, and reads the next job."""
    import torch._dynamo
    import torch._inductor.config

    from train import hardware  # and all else that it imports

    if job["compiles"] and torch.get_num_threads() == 1:  # other threads would be missing in a fork
        torch._inductor.config.compile_threads = 1
        hardware.can_compile(torch.device("cpu"))
    gc.freeze()
    stops = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1]
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)  # it must outlast a child that is saving
    while child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        try:
            print(status, flush=True)
            job = json.loads(input())
        except (BrokenPipeError, EOFError):
            os._exit(0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)
    return job


def _stop_when_closed(pipe: int) -> None:
    os.read(pipe, 1)
    signal.raise_signal(signal.SIGTERM)  # on Windows, os.kill would end the process and run no handler
    time.sleep(SECONDS_TO_SAVE)
    os._exit(1)


if __name__ == "__main__":
    is_alone = len(sys.argv) > 1
    job = json.loads(sys.argv.pop() if is_alone else input())
    os.environ |= job["environment"]
    sys.path.insert(0, os.path.dirname(job["script"]))
    from nanobst.config import Config
    from nanobst.prelude import before_imports

    before_imports(Config, None)
    if not is_alone:
        job = in_a_fork(job) if job["forks"] else job
        threading.Thread(target=_stop_when_closed, args=[os.dup(0)], daemon=True).start()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a breakpoint() in the script must not wait for ever
    train(job)
