"""Rows made in other processes are the same rows, and those processes never outlast or upset a run."""

import itertools
import multiprocessing
import os
import signal
import sys
import time

import numpy as np
import pytest
from runs import assert_same_run, column, finish, fit, flags, start

from nanobst.config import Config
from nanobst.data import feed, workers
from nanobst.data.datasets import load_dataset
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


KEEPS_STATE = """
import concurrent.futures, os, socket, sqlite3, subprocess, tempfile, threading, time, zipfile
TOKENS, HELD_OUT_ROWS = list("0123456789="), 4
{opening}

def example(rng):
    n = rng.randrange(1000, 2000)
    {lookup}
    return f"{{n}}=", answer
"""
# What a task opens as it is loaded, how it finds that n's answer is n, and whether workers can do so.
STATES = {
    "file": (
        "open('bank', 'w').write(''.join(map(str, range(1000, 2000)))); FILE = open('bank', 'rb', 16)",
        "FILE.seek(4 * (n - 1000)); time.sleep(1e-4); answer = FILE.read(4).decode()",
        True,
    ),
    "archive": (
        "with zipfile.ZipFile('bank', 'w') as z: [z.writestr(str(n), str(n)) for n in range(1000, 2000)]\n"
        "ZIP = zipfile.ZipFile('bank')",
        "answer = ZIP.read(str(n)).decode()",
        True,
    ),
    "database": (
        "DB = sqlite3.connect('bank'); DB.execute('create table t (n integer primary key)')\n"
        "DB.executemany('insert into t values (?)', zip(range(1000, 2000))); DB.commit()",
        "answer = str(DB.execute('select n from t where n = ?', [n]).fetchone()[0])",
        True,
    ),
    "scratch file": (
        "FILE = tempfile.TemporaryFile(buffering=0)",
        "FILE.seek(0); FILE.write(b'%d' % n); time.sleep(1e-4); FILE.seek(0); answer = FILE.read().decode()",
        False,
    ),
    "program": (
        "CAT = subprocess.Popen('cat', stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)",
        "CAT.stdin.write(b'%d' % n); time.sleep(1e-4); answer = CAT.stdout.read(4).decode() or '0'",
        False,
    ),
    "server": (
        "OURS, THEIRS = socket.socketpair()\n"
        "threading.Thread(target=lambda: [*map(THEIRS.send, iter(lambda: THEIRS.recv(4), b''))], daemon=True).start()",
        "OURS.send(b'%d' % n); time.sleep(1e-4); answer = OURS.recv(4).decode() or '0'",
        False,
    ),
    "thread": ("POOL = concurrent.futures.ThreadPoolExecutor(1)", "answer = POOL.submit(str, n).result()", False),
}  # fmt: skip


@pytest.mark.parametrize("state", [*list(STATES)[:-1], pytest.param("thread", marks=pytest.mark.slow)])
def test_what_a_task_keeps_open_gives_the_rows_of_no_workers(state, tmp_path, monkeypatch):
    opening, lookup, can_fork = STATES[state]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nanobst.tasks.task_rows.SURVEY_ROWS", 50)
    monkeypatch.setattr(workers, "PATIENCE_SECONDS", 0.5 if state == "thread" else 30)
    (tmp_path / "task.py").write_text(KEEPS_STATE.format(opening=opening, lookup=lookup))
    config = Config(dataset="task.py", data_workers=1 if state == "thread" else 2)
    split, numbers = load_dataset(config).train, np.arange(400).reshape(20, 20)
    rows = feed.training_rows(split, itertools.cycle(numbers), config)
    made = [next(rows).tokens for _ in numbers]
    assert bool(multiprocessing.active_children()) == can_fork
    rows.close()
    assert all(map(np.array_equal, made, [split.training_rows(config.seed, own).tokens for own in numbers]))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_outlive_a_signal_to_the_whole_job_but_not_the_run(tmp_path, number):
    keys = dict(max_iters=10**6, eval_interval=0, data_workers=2, eval_iters=1, save_recovery_checkpoint=1)
    (task := tmp_path / "task.py").write_text(TASK.format(action=""))
    process = start("train.py", *flags(tmp_path / "run", task, **keys), start_new_session=True)
    while len(column(tmp_path / "run", "train_loss")) < 5:
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)
    (os.killpg if number == signal.SIGTERM else os.kill)(process.pid, number)
    _, err = finish(process, ok=number == signal.SIGTERM, timeout=60)  # the workers hold its pipes too
    assert ("stopped and saved" in err) == (number == signal.SIGTERM) and "Traceback" not in err
