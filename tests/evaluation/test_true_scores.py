"""A score is of the data that its name says: each split has its own keys, and nothing held out is trained on."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from data_helpers import all_rows, json_lines, load, own_cache, refusal, write  # noqa: F401
from runs import assert_same_run, fit, flags, keys_for

import evaluate
import evaluate_fill_in
import train
from nanobst import user_files
from nanobst.checkpoint.run_folder import newest_checkpoint
from nanobst.data import answers
from nanobst.data.holdout import prompts_of
from nanobst.errors import UserError
from nanobst.tasks import task_rows
from nanobst.training.startup import with_data

COPY = """
from dataclasses import dataclass
HELD_OUT_ROWS = 12

@dataclass
class Keys:
    letters: int = {}
    alphabet: str = "abcdef"

def example(rng, keys):
    word = "".join(rng.choices(keys.alphabet, k=keys.letters))
    return word + "=", word
"""


@pytest.fixture(autouse=True)
def tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(task_rows, "SURVEY_ROWS", 300)
    monkeypatch.setattr(task_rows, "PATIENCE", 300)
    monkeypatch.setattr("nanobst.evaluation.answers.COUNTED_ANSWERS", 1)  # counting FLOPs is slow
    for name, letters in ("short.py", 3), ("long.py", 6), ("other.py", 5):
        write(tmp_path / name, COPY.format(letters))


def started(dataset, **keys):
    return with_data(keys_for("run", dataset, **keys), None)[1]


def prompts(data):
    batches = data.train.training_rows(0, np.arange(1500)), all_rows(data.val), all_rows(data.test)
    return [set(prompts_of(batch)) for batch in batches]


def letters(data):
    return [{len(prompt) - 2 for prompt in own} for own in prompts(data)]


def score(*argv):
    return evaluate.main(["--device=cpu", "--checkpoint=run", *argv])


@pytest.mark.parametrize(
    "keys, expected",
    [
        (dict(test_dataset="long.py"), (3, 3, 6)),
        (dict(val_dataset="other.py", test_dataset="long.py"), (3, 5, 6)),
        (dict(test_dataset="long.py", file_keys={"letters": 4}), (4, 4, 4)),
        (dict(test_dataset="long.py", test_keys="letters=7,alphabet=abc"), (3, 3, 7)),
        (dict(val_keys={"letters": 4}, test_keys="{'letters': 5}"), (3, 4, 5)),
    ],
)
def test_each_split_has_its_own_keys(keys, expected):
    assert letters(started("short.py", **keys)) == [{count} for count in expected]


def test_star_graphs_take_split_keys_too():
    data = started("stargraph", stargraph_path_length=3, test_keys="stargraph_path_length=4")
    assert [int(split.rows(np.arange(1)).graded.sum()) for split in (data.val, data.test)] == [3, 4]


@pytest.mark.parametrize(
    "keys, message",
    [
        (dict(test_keys="leters=4"), "its keys are letters, alphabet"),
        (dict(test_keys="n_layer=4"), "does not declare"),
        (dict(test_keys="letters=many"), "a whole number"),
        (dict(val_keys="letters"), "such as a=1,b=2"),
        (dict(val_dataset="text.txt", val_keys="letters=4"), "no task with keys"),
        (dict(checker="long.py"), "defaults 6 and 3; set it for both"),
    ],
)
def test_a_key_that_cannot_hold_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        started("short.py", **keys)


@pytest.mark.slow
def test_resuming_and_scoring_keep_each_splits_keys_and_say_them(tmp_path, capsys):
    keys = dict(max_iters=1, eval_iters=0, val_keys="letters=4", file_keys={"alphabet": "abcde"})
    fit("run", "short.py", test_dataset="long.py", **keys)
    final = fit("run", "short.py", test_dataset="long.py", init_from="resume", max_iters=2, eval_iters=0)
    assert newest_checkpoint(tmp_path / "run").config.test_keys == {"letters": 6}
    for argv, split, count in [
        (["--dataset=short.py"], "val", 4),
        (["--dataset=short.py", "--letters=7"], "val", 7),
        (["--dataset=short.py", "--val_keys=letters=5"], "val", 5),
        (["--dataset=long.py"], "test", 6),
        (["--test_dataset=long.py", "--test_keys=letters=2"], "test", 2),
    ]:
        report = score(*argv, "--predictions=out.jsonl", "--max_rows=2")
        assert (report["split"], report["task_keys"]) == (split, {"letters": count, "alphabet": "abcde"})
        assert {len(json.loads(line)["expected"]) for line in (tmp_path / "out.jsonl").open()} == {count}
    assert score("--dataset=short.py")["loss"] == pytest.approx(final["val_loss"], abs=1e-5)
    assert "letters=4, alphabet=abcde" in capsys.readouterr().out
    assert score("--dataset=other.py", "--alphabet=abc")["task_keys"] == {"letters": 5, "alphabet": "abc"}

    fit(
        "run",
        "short.py",
        test_dataset="other.py",
        init_from="resume",
        max_iters=3,
        file_keys={"alphabet": "abcde"},
    )
    assert newest_checkpoint(tmp_path / "run").config.test_keys == {"letters": 5}


def test_a_task_named_twice_has_three_splits_that_share_no_prompt():
    trained, val, test = prompts(started("short.py", test_dataset="short.py"))
    assert len(val) == len(test) == 12 and len(trained | val | test) == len(trained) + 24 > 150


def held_out_file(path, count):
    words = ["".join(word) for word in itertools.product("abcdef", repeat=3)]
    random.Random(0).shuffle(words)
    return write(path, json_lines({"prompt": word + "=", "completion": word} for word in words[:count]))


def test_the_prompts_of_a_held_out_file_or_task_are_not_trained_on(tmp_path):
    write(tmp_path / "keyed.py", COPY.format(3) + "def hold_out_key(prompt):\n    return prompt[::-1]\n")
    data = started("short.py", val_dataset=held_out_file(tmp_path / "val.jsonl", 30), test_dataset="keyed.py")
    trained, val, test = prompts(data)
    assert len(val) == 30 and len(trained) > 120 and not trained & (val | test)
    assert len(set(prompts_of(started("short.py").train.training_rows(0, np.arange(1500)))) & val) > 15
    every, some = (
        data.train.training_rows(0, numbers).tokens for numbers in (np.arange(60), np.arange(30, 60))
    )
    assert torch.equal(every[30:], some)
    trained, val, _ = prompts(started("val.jsonl", val_dataset="short.py", test_dataset="short.py"))
    assert 20 < len(trained) < 30 and not trained & val
    with pytest.raises(UserError, match="nearly every prompt"):
        started("short.py", val_dataset=held_out_file(tmp_path / "all.jsonl", 216)).train.training_rows(
            0, [0]
        )


@pytest.mark.slow
def test_a_run_that_draws_held_out_prompts_again_resumes_exactly(tmp_path):
    keys = dict(val_dataset=held_out_file(tmp_path / "val.jsonl", 100), max_iters=4)
    fit("new", "short.py", **keys)
    fit("new_halves", "short.py", **keys | {"max_iters": 2})
    fit("new_halves", "short.py", init_from="resume", **keys)
    assert_same_run(tmp_path / "new_halves", tmp_path / "new")


@pytest.mark.parametrize(
    "verdict", ['"wrong"', "-1", "[False]", "0.5", "(x for x in a)", "numpy.zeros(1, bool)", "len"]
)
def test_a_check_must_return_a_boolean(tmp_path, verdict):
    source = f"import numpy\ndef check(p, a):\n    return {verdict}\n"
    assert "return True or False" in refusal(write(tmp_path / "task.py", source + COPY.format(3)))
    rows, checker = held_out_file(tmp_path / "rows.jsonl", 30), write(tmp_path / "checker.py", source)
    assert "return True or False" in refusal(rows, checker=checker)


def test_a_check_may_not_be_async_and_may_be_a_match(tmp_path):
    assert "is async" in refusal(
        write(tmp_path / "a.py", COPY.format(3) + "async def check(p, a):\n    return False")
    )
    for verdict in "a and re.fullmatch('[a-f]+', a)", "numpy.int64(len(a)) == 3", "int(len(a) == 3)":
        source = f"import numpy, re\ndef check(p, a):\n    return {verdict}\n{COPY.format(3)}"
        check = load(write(tmp_path / "b.py", source)).val.check
        assert [check(0, answer) for answer in ("abc", "x", "")] == [True, False, False]


def test_a_slow_check_does_not_hold_up_the_start(tmp_path, monkeypatch):
    source = "calls = []\ndef check(p, a):\n    calls.append(a)\n    return True\n" + COPY.format(3)
    path = write(tmp_path / "slow.py", source)
    calls = user_files.load(path, "dataset").calls
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: 0.25 * len(calls))})
    monkeypatch.setattr(answers, "time", clock)
    load(path)
    assert len(calls) == 20


def test_changed_data_is_never_scored_as_held_out(tmp_path, capsys):
    draws = random.Random(0)
    documents = ["".join(draws.choices("abcdefgh", k=30)) for _ in range(20)]
    path = write(tmp_path / "docs.txt", "<|endoftext|>".join(documents))
    loss = fit("run", path, max_iters=1, eval_iters=0, test_fraction=0.1)["val_loss"]
    write(tmp_path / "moved.txt", "<|endoftext|>".join(documents))
    write(tmp_path / "docs.txt", "<|endoftext|>".join(documents[1:]))
    for argv in [], ["--split=test"], ["--dataset=docs.txt", "--split=val"], ["--block_size=8"]:
        with pytest.raises(UserError, match="was trained on; restore"):
            score(*argv)
    with pytest.raises(UserError, match="was trained on; restore"):
        evaluate_fill_in.main(["--checkpoint=run", "--device=cpu"])
    with pytest.raises(UserError, match="was trained on; restore"):
        train.main([*flags("run", path), "--init_from=resume", "--eval_only"])
    assert score("--dataset=docs.txt")["split"] == "all"
    assert score("--dataset=moved.txt", "--split=val")["loss"] == pytest.approx(loss, abs=1e-5)
    assert "nothing kept" not in capsys.readouterr().err
    write(tmp_path / "moved.txt", "<|endoftext|>".join(documents[1:]))
    score("--dataset=moved.txt", "--split=val")
    assert "nothing kept its val split out of training" in capsys.readouterr().err


def test_unchanged_data_is_scored_as_the_run_split_it(tmp_path, stories):
    rows = [{"prompt": f"{n}=", "completion": "a" * (1 + n % 20)} for n in range(100)]
    fit("run", write(tmp_path / "rows.jsonl", json_lines(rows)), max_iters=0)  # some rows are too long for it
    assert score()["rows"] == load(tmp_path / "rows.jsonl", block_size=99).val.size
    own = write(tmp_path / "own.txt", "the cat sat on a mat. " * 5)
    loss = fit("run", stories, val_dataset=own, max_iters=0, eval_iters=0, overwrite=True)["val_loss"]
    assert score(f"--dataset={stories}", "--split=val")["loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.slow
def test_a_changed_task_is_not_scored_as_held_out(tmp_path):
    fit("run", "short.py", max_iters=0)
    for argv in [], ["--letters=4"]:
        assert score("--dataset=short.py", *argv)["rows"] == 12
    write(tmp_path / "short.py", COPY.format(3) + "def hold_out_key(prompt):\n    return prompt[::-1]\n")
    for argv in [], ["--letters=4"]:
        with pytest.raises(UserError, match="have changed since this run"):
            score("--dataset=short.py", *argv)
