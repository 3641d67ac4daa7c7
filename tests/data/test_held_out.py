"""No held-out document or prompt is in any training batch, and a document's split follows from its own content."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
from data_helpers import (
    all_rows,
    documents,
    documents_of,
    json_lines,
    load,
    marked,
    marked_rows,
    refusal,
    write,
)
from runs import fit

import evaluate
from data.prepare import main as prepare
from nanobst.config import Config
from nanobst.data import holdout
from nanobst.data.datasets import Dataset, load_whole
from nanobst.data.splits import Windows
from nanobst.errors import UserError
from nanobst.ingest import token_files, writing
from nanobst.ingest.finding import by_split
from nanobst.tokenizer.kinds import EOS, load_tokenizer

BYTES = load_tokenizer("byte")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def story(n):
    """Its number comes last, so that it is held out even where a split cuts the story."""
    return f"{'la ' * (n % 5)}#{n};"


def tags(data, batch):
    return {
        int(n) for row in batch.tokens.tolist() for n in re.findall(r"#(\d+);", data.tokenizer.decode(row))
    }


def trained(data):
    return tags(data, data.train.training_rows(0, np.arange(8 * data.train.size)))


def held_out(data):
    return set().union(*(tags(data, all_rows(split)) for split in (data.val, data.test) if split))


def saved(place, numbers, form):
    """Stories, or rows whose prompts they are, as a file or a folder. A prompt's answer differs between files."""
    texts, answer = [story(n) for n in numbers], place.name
    if form.startswith("prepared"):
        prepare(
            [
                saved(place.with_name(f"{place.name}-raw"), numbers, form[9:]),
                f"--out={place}",
                "--tokenizer=byte",
            ]
        )
    elif form == "folder":
        for number, text in enumerate(texts):
            write(place / f"{number}.txt", text + "\n")
    else:
        turns = [
            [{"role": "user", "content": text}, {"role": "assistant", "content": answer}] for text in texts
        ]
        content = {
            "txt": marked(texts),
            "jsonl": json_lines({"text": text} for text in texts),
            "bin": np.array(BYTES.encode("".join(text + EOS for text in texts)), "<u2").tobytes(),
            "csv": "question,answer\n" + "".join(f"{text} ,{answer}\n" for text in texts),
            "rows.jsonl": json_lines({"prompt": text, "completion": answer} for text in texts),
            "chats.jsonl": json_lines({"messages": chat} for chat in turns),
        }[form]
        return write(place.with_suffix(f".{form}"), content)
    return str(place)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.mostly_slow(3)
def test_nothing_that_is_held_out_is_in_any_training_batch(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "BLOCK_TOKENS", 97)
    monkeypatch.setattr(holdout, "HASHED_BYTES", 32)
    monkeypatch.setattr(token_files, "SMALL_FILE_TOKENS", 500)
    rng = random.Random(seed)
    forms = (
        ["txt", "jsonl", "folder", "bin", "prepared txt"],
        ["csv", "rows.jsonl", "chats.jsonl", "prepared csv"],
    )
    forms, pool, keys = forms[seed % 2], range(300), {"test_fraction": rng.choice([0, 0.15])}
    numbers = [rng.choices(pool, k=rng.randint(150, 250)) for _ in range(rng.randint(1, 3))]
    paths = [saved(tmp_path / f"part{n}", own, rng.choice(forms)) for n, own in enumerate(numbers)]
    dataset, named = [[path, rng.randint(1, 3)] for path in paths], set()
    for split in "val", "test":
        own, form, way = rng.choices(pool, k=40), rng.choice(forms[:-1]), rng.random()
        if way < 0.4:
            keys[f"{split}_dataset"] = saved(tmp_path / f"other-{split[0]}", own, form)
        elif way < 0.6:  # a folder whose files name their splits
            saved(tmp_path / f"set{split[0]}/train", rng.choices(pool, k=200), forms[0])
            saved(tmp_path / f"set{split[0]}/{split}", own, forms[0])
            dataset.append([f"set{split[0]}", 1])
        named |= set(own) if way < 0.6 else set()

    data = load(dataset, tokenizer="byte", block_size=60 if seed % 2 else 24, val_fraction=0.15, **keys)
    seen, unseen = trained(data), held_out(data) | named
    assert len(unseen) > 5 and not seen & unseen
    assert len(seen) > len(set(numbers[0]) - unseen) / 4


def test_only_the_held_out_documents_leave_and_they_are_counted(tmp_path):
    saved(tmp_path / "corpus/a", range(80), "jsonl")
    late = saved(tmp_path / "corpus/late", [*range(80, 100), 0, 40], "jsonl")
    for split in "val", "test":
        data = load("corpus", **{f"{split}_dataset": late, "val_fraction": 0.01, "block_size": 4})
        assert f"leave training, since the {split} split has them too" in data.description
    data = load("corpus", val_dataset=late)
    text = data.tokenizer.decode(
        data.train.tokens.gather([0], [n := len(data.train.tokens)], np.empty((1, n), int))[0]
    )
    assert text == EOS + "".join(story(n) + EOS for n in range(80) if n % 40)
    assert "24 documents leave training" in data.description


def test_a_single_text_is_one_document(tmp_path):
    book = "".join(map(story, range(200)))
    for name, text in {"shelf/book.txt": book, "shelf/other.txt": story(999) * 99, "copy.txt": book}.items():
        write(tmp_path / name, text + "\n")
    assert trained(load("shelf", val_dataset="shelf/book.txt", block_size=24)) == {999}
    write(tmp_path / "more.txt", marked([*map(story, range(300, 400)), book]))
    data = load("copy.txt:1,more.txt:1", block_size=24)
    assert 198 in held_out(data) and not trained(data) & held_out(data)


@pytest.mark.parametrize("form", ["txt", "bin", "csv"])
def test_data_that_leaves_nothing_to_train_on_is_refused(form, tmp_path):
    path, keys = saved(tmp_path / "a", range(50), form), {"tokenizer": "byte", "block_size": 24}
    assert "leaves nothing to train on" in refusal(path, val_dataset=path, eval_only=False, **keys)
    assert re.search("nothing to train on|too few", refusal(saved(tmp_path / "b", [4] * 99, form), **keys))


def test_a_task_of_documents_leaves_out_those_of_a_held_out_file(tmp_path):
    source = "def document(rng):\n    return f'#{rng.randrange(60) * 5};'\n"
    source += "def gap(rng):\n    return '#', document(rng)[1:], ''\n"
    task, keys = write(tmp_path / "task.py", source), {"tokenizer": "byte", "block_size": 24}
    named = set(range(0, 150, 5))
    data = load(task, val_dataset=saved(tmp_path / "a", named, "txt"), **keys)
    assert len(seen := tags(data, data.train.training_rows(0, np.arange(200)))) > 15 and not seen & named
    data = load(saved(tmp_path / "b", range(0, 300, 5), "txt"), val_dataset=task, **keys)
    assert held_out(data) and not trained(data) & held_out(data)


@pytest.mark.parametrize("form", ["txt", "csv"])
def test_no_edit_and_no_tokenizer_moves_a_document_to_another_split(form, tmp_path):
    def sides(numbers, **keys):
        data = load(saved(tmp_path / "a", numbers, form), test_fraction=0.1, **keys, block_size=24)
        held = [
            own if form == "csv" else Windows(own.tokens, len(own.tokens) - 1)
            for own in (data.val, data.test)
        ]
        return [tags(data, all_rows(split)) for split in held]

    before = sides(range(300))
    shuffled = random.Random(0).sample(range(50, 400), 350)
    for after in sides([999, *range(300)]), sides(shuffled), sides(range(300), tokenizer="bpe:280"):
        assert [own & set(range(50, 300)) for own in after] == [own - set(range(50)) for own in before]
    assert all(15 < len(own) < 45 for own in before)


def test_a_run_that_starts_from_another_holds_out_nothing_that_it_saw(tmp_path):
    path, keys = saved(tmp_path / "a", range(300), "txt"), {"block_size": 24, "max_iters": 0, "eval_iters": 0}
    keys["tokenizer"] = "byte"
    loss = fit("base", path, val_fraction=0.03, **keys)["val_loss"]
    assert fit("next", path, init_from="base", **keys)["val_loss"] == loss
    with pytest.raises(UserError, match="test_fraction=0.1 would hold out data that base was trained on"):
        fit("tested", path, init_from="base", test_fraction=0.1, **keys)
    late = saved(tmp_path / "late", range(290, 320), "txt")
    for start in {"init_from": "base", "out_dir": "tested"}, {"init_from": "resume", "val_fraction": 0.03}:
        with pytest.raises(UserError, match=r"shares \d+ rows or documents"):
            fit("base", path, test_dataset=late, **start, **keys | {"max_iters": 1})
    with pytest.raises(UserError, match="shares 10 rows or documents"):
        evaluate.main(["--checkpoint=base", f"--val_dataset={late}", "--device=cpu"])


def test_a_trained_model_is_not_scored_on_what_it_or_its_base_saw(tmp_path):
    keys = {"block_size": 24, "max_iters": 0, "tokenizer": "byte"}
    path, test = saved(tmp_path / "a", range(300), "txt"), saved(tmp_path / "test", range(900, 930), "txt")
    fit("base", path, val_fraction=0.02, test_dataset=test, **keys)
    copy = saved(tmp_path / "copy", range(300), "txt")
    with pytest.raises(UserError, match="was trained on; use its val_fraction=0.02"):
        fit("child", copy, init_from="base", **keys)
    fit("child", saved(tmp_path / "other", range(400, 600), "txt"), init_from="base", **keys)
    assert evaluate.main(["--checkpoint=base", "--split=test"])["rows"] > 0

    saved(tmp_path / "test", range(300), "txt")
    with pytest.raises(UserError, match="shares 29. rows"):
        evaluate.main(["--checkpoint=base", "--split=test"])
    with pytest.raises(UserError, match="shares 29. rows"):
        evaluate.main(["--checkpoint=child", f"--val_dataset={test}"])


def test_a_text_that_has_been_cut_has_no_unseen_tail(tmp_path):
    keys, text = {"max_iters": 0, "tokenizer": "byte"}, "".join(map(story, range(400)))
    fit("base", path := write(tmp_path / "a.txt", text), **keys)
    write(tmp_path / "a.txt", text + "more " * 40)
    fit("longer", path, init_from="base", **keys)
    write(tmp_path / "a.txt", text[: len(text) // 2])
    with pytest.raises(UserError, match="was trained on; restore the data"):
        fit("shorter", path, init_from="base", **keys)


def test_eos_id_says_where_a_token_files_documents_end(tmp_path):
    for name, numbers in ("train", range(100)), ("val", range(30)):
        np.array(list("\0".join(map(story, numbers)).encode()), np.uint16).tofile(tmp_path / f"{name}.bin")
    assert load(str(tmp_path / "*.bin"), tokenizer="byte", eos_id=0, block_size=24).overlaps["val"] == 30


def test_every_block_size_scores_the_same_rows_and_tokens(tmp_path):
    def chat(n):
        sizes = [3, 4] if n % 3 else [30, 20, 3, 5 + n % 40]
        return [
            {"role": ("user", "assistant")[k % 2], "content": f"{n}" + "xy"[k % 2] * size}
            for k, size in enumerate(sizes)
        ]

    rows = [
        {"prompt": f"{n}{'?' * (n % 3 * 20)}=", "completion": "abc" * (1 + n % 11) + str(n)}
        for n in range(200)
    ]
    for path in (
        write(tmp_path / "rows.jsonl", json_lines(rows)),
        write(tmp_path / "chats.jsonl", json_lines(map(chat, range(200)))),
    ):
        found = []
        for block_size in 200, 40, 30:
            data = load(path, block_size=block_size)
            batch = all_rows(data.val)
            asked = batch.graded.any(dim=1)
            found.append(
                (sorted(batch.tokens[:, 1:][batch.scored].tolist()), int(asked.sum()) + data.val.unasked)
            )
            assert batch.scored.size(1) <= block_size and asked.sum() == data.val.asked
        assert found[0] == found[1] == found[2] and data.val.unasked > 0


def test_an_answer_that_outgrows_the_context_counts_as_wrong(tmp_path):
    rows = [
        {"prompt": f"{n}=", "completion": "y" * (30 if n % 4 == 0 and n >= 900 else 1)} for n in range(940)
    ]
    train, val = (
        write(tmp_path / name, json_lines(own))
        for name, own in (("a.jsonl", rows[:900]), ("b.jsonl", rows[900:]))
    )
    assert fit("run", train, val_dataset=val, max_iters=30, eval_iters=0)["val_accuracy"] == pytest.approx(
        0.75
    )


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


@pytest.mark.parametrize("seed", range(2))
def test_repeated_documents_stay_on_one_side(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "COPIED_BYTES", 62)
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
