"""Small corpora and shortcuts for the data tests."""

import json
import random
from itertools import groupby

import numpy as np
import pytest

from nanobst.config import Config
from nanobst.data.datasets import load_dataset
from nanobst.errors import UserError
from nanobst.tokenizer.kinds import EOS, load_tokenizer

WORDS = [
    "the",
    "cat's",
    "sat,",
    "naïve",
    "2024",
    "中文",
    "日本語の",
    "😀",
    "👩‍💻",
    " ",
    "x\ty",
    "end.\n",
    "\n\nSo",
    "\u2028",
]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """An empty cache and working folder."""
    monkeypatch.setenv("NANOBST_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def from_hub(name):
    try:
        return load_tokenizer(name)
    except UserError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")


def documents(count, words=20, seed=0):
    rng = random.Random(seed)
    return [f"Doc {n} {' '.join(rng.choices(WORDS, k=rng.randint(1, words)))} fin" for n in range(count)]


def marked(texts):
    return "".join(f"{text}\n{EOS}\n" for text in texts)


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def load(dataset, given=None, **keys):
    """Data that is its own val_dataset is opened as for scoring, which leaves all of it in both splits."""
    defaults = {"block_size": 8, "eval_only": keys.get("val_dataset") == dataset}
    return load_dataset(Config(dataset=dataset, **defaults | keys), given)


def refusal(dataset, given=None, **keys):
    with pytest.raises(UserError) as error:
        load(dataset, given, **keys)
    assert "\n" not in str(error.value)
    return str(error.value)


def ids_of(split):
    count = len(split.tokens)
    return split.tokens.gather([0], [count], np.empty((1, count), np.int64))[0].tolist()


def text_of(data, split):
    return data.tokenizer.decode(ids_of(getattr(data, split)))


def documents_of(data, split):
    first, *texts, last = text_of(data, split).split(EOS)
    assert first == last == ""
    return texts


def all_rows(split):
    return split.rows(np.arange(split.size))


def marked_rows(data, *splits):
    """Each row's text without its padding, with [ ] around the scored parts."""
    rows = []
    for split in splits or (data.train,):
        batch = all_rows(split)
        for ids, scored in zip(batch.tokens.tolist(), batch.scored.tolist(), strict=True):
            pairs = list(zip(ids, [False, *scored], strict=True))
            while pairs[-1] == (data.tokenizer.eos_id, False):
                pairs.pop()
            runs = [(flag, [token for token, _ in run]) for flag, run in groupby(pairs, lambda pair: pair[1])]
            texts = [(flag, data.tokenizer.decode(run).replace(EOS, "$")) for flag, run in runs]
            rows.append("".join(f"[{text}]" if flag else text for flag, text in texts))
    return rows


def rows_in(path, given=None, **keys):
    """The marked rows of a file, in its order."""
    return marked_rows(load(path, given, val_dataset=path, **{"block_size": 400, "tokenizer": "byte"} | keys))
