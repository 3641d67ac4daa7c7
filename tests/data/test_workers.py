"""Rows made in other processes are the same rows, and those processes never outlast or upset a run."""

import multiprocessing
import os
import signal
import sys
import time

import pytest
from runs import assert_same_run, column, finish, fit, flags, start

from nanobst.errors import UserError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there are no workers")
TASK = """
import os, time
from pathlib import Path

def example(rng):
    number = rng.randrange(10**6)
    if (folder := Path(__file__).parent).joinpath("makers").exists():
        folder.joinpath("makers", str(os.getpid())).touch()
        {action}
    return f"{{number:06}}=", str(number % 7)
HELD_OUT_ROWS = 8
"""


@pytest.fixture
def task(tmp_path, monkeypatch):
    """Writes a task that, once training has begun, notes which processes make its rows."""
    import train

    def write(action=""):
        (tmp_path / "task.py").write_text(TASK.format(action=action))
        return tmp_path / "task.py"

    def steps(*given, usual=train.training_steps):
        (tmp_path / "makers").mkdir(exist_ok=True)
        return usual(*given)

    monkeypatch.setattr(train, "training_steps", steps)
    monkeypatch.setattr("nanobst.tasks.task_rows.SURVEY_ROWS", 200)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    return write


def test_a_slow_task_gets_the_spare_cores_and_keeps_its_curve(tmp_path, task):
    path = task("until = time.thread_time() + 0.003\n        while time.thread_time() < until: pass")
    keys = dict(gradient_accumulation_steps=2, dropout=0.1, max_iters=4)
    fit(tmp_path / "ahead", path, **keys)
    assert len(os.listdir(tmp_path / "makers")) == 3 and not multiprocessing.active_children()
    task()
    fit(tmp_path / "plain", path, **keys, data_workers=0)
    assert len(os.listdir(tmp_path / "makers")) == 3
    assert_same_run(tmp_path / "ahead", tmp_path / "plain")


def test_a_bad_row_in_a_worker_is_reported_as_without_one(tmp_path, task):
    path = task("if number % 20 == 0: return f'x{number}=', 'y'")
    with pytest.raises(UserError, match=r"^\S+task.py gave the row 'x\d+=y'[^\n]*$"):
        fit(tmp_path / "run", path, data_workers=1, max_iters=50)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_outlive_a_signal_to_the_whole_job_but_not_the_run(tmp_path, number):
    keys = dict(max_iters=10**6, eval_interval=0, data_workers=2, block_size=64, save_recovery_checkpoint=1)
    process = start("train.py", *flags(tmp_path, "tasks/maze.py", **keys), start_new_session=True)
    while len(column(tmp_path, "train_loss")) < 5:
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)
    (os.killpg if number == signal.SIGTERM else os.kill)(process.pid, number)
    _, err = finish(process, ok=number == signal.SIGTERM, timeout=60)  # the workers hold its pipes too
    assert ("stopped and saved" in err) == (number == signal.SIGTERM) and "Traceback" not in err
