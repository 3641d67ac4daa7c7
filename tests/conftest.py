import functools
import gc
import os
import random
from collections import Counter

import pytest
import tiktoken
import torch

from nanobst import hardware

torch.set_num_threads(1)  # the models are tiny, and the tests run side by side
hardware.matmul_peak = functools.cache(hardware.matmul_peak)  # each run would measure it again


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
