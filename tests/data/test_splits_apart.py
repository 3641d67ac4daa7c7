"""Nothing that is held out is trained on, and a named dataset is scored whole."""

import random
from pathlib import Path

import pytest
from data_helpers import (
    all_rows,
    documents,
    documents_of,
    json_lines,
    load,
    marked,
    marked_rows,
    own_cache,  # noqa: F401
    write,
)

from nanobst.config import Config
from nanobst.data.datasets import Dataset, load_whole
from nanobst.ingest import holdout
from nanobst.ingest.split_names import by_split
from nanobst.tokenizer.kinds import load_tokenizer

BYTES = load_tokenizer("byte")


@pytest.mark.parametrize(
    "expected",
    [
        {"train": "data/train/0.parquet data/train/test_cases.parquet", "val": "data/validation/0.parquet"},
        {"train": "wiki.train.txt notes.txt", "test": "wiki.test.txt"},
        {"train": "corpus.txt", "val": "eval.txt", "test": "test-00000-of-00001.txt"},
        {"train": "en/train.csv fr/train.csv", "val": "en/dev.csv fr/dev.csv"},
        {"train": "night_train.txt the_test.txt a.txt b.txt c.txt"},
        {"train": "src/main.py test/main.py test.py"},
        {"train": "val.txt test.txt"},
    ],
)
def test_names_of_files_and_folders_decide(expected):
    paths = {split: [Path("/test/set", name) for name in names.split()] for split, names in expected.items()}
    assert by_split([path for own in paths.values() for path in own]) == paths


def test_a_published_folder_keeps_its_splits(tmp_path, capsys):
    train, test = documents(40), documents(9, seed=1)
    for name in "README.md", "LICENSE", "loader.py", "dataset_infos.json":
        write(tmp_path / "set" / name, '{"text": "about"}')
    write(tmp_path / "set/data/train.jsonl", json_lines(train))
    write(tmp_path / "set/data/test.jsonl", json_lines([*test, train[3]]))
    data = load("set")
    assert sorted(documents_of(data, "train") + documents_of(data, "val")) == sorted(train[:3] + train[4:])
    assert documents_of(data, "test") == [*test, train[3]] and "'README.md'" in capsys.readouterr().err
    assert "test is test.jsonl" in data.description
    assert "1 documents leave training, since the test split has them too" in data.description
    assert documents_of(load("set/data/train.jsonl", test_dataset="set"), "test") == [*test, train[3]]


@pytest.mark.parametrize("seed", range(6))
def test_repeated_documents_stay_on_one_side(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "BLOCK_TOKENS", 61)
    rng, distinct = random.Random(seed), documents(30)
    texts = rng.choices(distinct, k=150)
    texts[1:1] = texts[1:2] * 400 * (seed % 2)
    data = load(write(tmp_path / "a.txt", marked(texts)), test_fraction=0.1, block_size=4)
    splits = [documents_of(data, split) for split in ("train", "val", "test")]
    assert sorted(sum(splits, [])) == sorted(texts)
    assert sum(len(set(split)) for split in splits) == len(set(texts))


def test_chats_that_open_alike_stay_on_one_side(tmp_path):
    def chat(n, turns):
        return [{"role": role, "content": f"<{n}>"} for role in ("user", "assistant") * turns]

    data = load(
        write(tmp_path / "a.jsonl", json_lines(chat(n, t) for n in range(20) for t in (1, 2))), block_size=99
    )
    train, val = (
        {row.split("\n")[1] for row in marked_rows(data, split)} for split in (data.train, data.val)
    )
    assert len(train) + len(val) == len(train | val) == 20


def test_a_whole_dataset_keeps_its_order_whatever_its_files_are_named(tmp_path):
    for name in "train", "test":
        write(tmp_path / f"{name}.csv", "prompt,answer\n" + "".join(f"{name}{n},{n}\n" for n in range(12)))
    expected = [f"${name}{n}[{n}$]" for name in ("test", "train") for n in range(12)]
    for dataset in "test.csv,train.csv", "test.csv:1,train.csv:5":
        whole = load_whole(Config(dataset=dataset), BYTES)
        assert marked_rows(Dataset(BYTES, whole, whole)) == expected


@pytest.mark.parametrize("block_size", [7, 29, 100])
def test_a_whole_text_is_scored_to_its_last_token(block_size, tmp_path):
    text = "abcdefghijklmnopqrstuvwxyz012\n"
    batch = all_rows(
        load_whole(Config(dataset=write(tmp_path / "a.txt", text), block_size=block_size), BYTES)
    )
    assert BYTES.decode(batch.tokens[:, 1:][batch.scored]) == text[1:]
