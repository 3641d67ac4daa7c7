import functools
import gc
import os
import random
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiktoken
import torch

import train
from nanobst import hardware, user_files
from nanobst.checkpoint.run_folder import holds_a_run
from nanobst.errors import UserError
from nanobst.experiments import board, local, suite
from nanobst.tasks import task_rows

torch.set_num_threads(1)  # the models are tiny, and the tests run side by side
hardware.matmul_peak = functools.cache(hardware.matmul_peak)  # each run would measure it again


def pytest_configure(config):
    """The tests, and the processes that they start, see a plain CPU. Only test_cuda.py, run alone, sees a GPU."""
    if not all("test_cuda.py" in path for path in config.args):
        os.environ.update(NANOBST_DEVICE="cpu", NANOBST_DTYPE="float32")
        os.environ["HIP_VISIBLE_DEVICES" if torch.version.hip else "CUDA_VISIBLE_DEVICES"] = "-1"
        torch.backends.mps.is_available = lambda: False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if mark := item.get_closest_marker("mostly_slow"):
            if cases[item.function] % mark.args[0] if mark.args else cases[item.function]:
                item.add_marker(pytest.mark.slow)
            cases[item.function] += 1


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, so no collection need look at it


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["NANOBST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def tiktoken_cannot_download(monkeypatch):
    def offline(name):
        raise ConnectionError("no network")

    monkeypatch.setattr(tiktoken, "get_encoding", offline)


@pytest.fixture(scope="session")
def stories(tmp_path_factory):
    """A small text of many short documents."""
    draw, words = random.Random(0), ["the", "cat", "dog", "sat", "ran", "on", "a", "mat", "and", "café"]
    documents = (" ".join(draw.choices(words, k=draw.randint(2, 14))) + "." for _ in range(300))
    path = tmp_path_factory.mktemp("text") / "stories.txt"
    path.write_text("".join(f"{text}\n<|endoftext|>\n" for text in documents), encoding="utf-8")
    return path


@pytest.fixture
def runs_in_process(monkeypatch):
    """compare.py's runs train here. Gives their `arguments`; `before` and `after` are called around the next."""
    seen = SimpleNamespace(arguments=[], before=[], after=[])

    def start(worker, job):
        arguments = job["arguments"] + ["--init_from=resume"] * holds_a_run(Path(job["folder"]))
        seen.arguments.append(arguments)
        seen.before and seen.before.pop()()
        for name in list(user_files._neighbours):  # as in a new process
            sys.modules.pop(name, None)
        user_files._loaded.clear()
        with open(job["log"], "a") as log:
            print("\n$ python train.py", file=log)
            try:
                train.main(arguments)
            except UserError as error:
                print(f"error: {error}", file=log)
        seen.after and seen.after.pop()()

    monkeypatch.setattr(local.Worker, "start", start)
    monkeypatch.setattr(local.Worker, "status", lambda _: 0)
    return seen


@pytest.fixture
def tiny_suite(tmp_path, monkeypatch, runs_in_process):
    """A folder in place of experiments/suite, with no tasks yet, and five seeds for a user's."""
    (folder := tmp_path / "suite").mkdir()
    monkeypatch.setattr(board, "FOLDER", folder)
    monkeypatch.setattr(board, "SEEDS", tuple(range(5)))
    monkeypatch.setattr(task_rows, "SURVEY_ROWS", 400)
    monkeypatch.setattr(suite, "LONGER", (((1, 2), 2), ((1,), 1)))
    monkeypatch.setattr(hardware, "can_compile", lambda _: False)
    return folder
