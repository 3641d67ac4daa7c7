"""Several tries at a row, and REINFORCE on them."""

import itertools
import json
from statistics import fmean

import pytest
from data_helpers import json_lines, load, own_cache, write  # noqa: F401
from runs import ROOT, assert_same_run, column, finish, fit, start

import evaluate
import nanobst
from nanobst.errors import UserError
from nanobst.evaluation.answers import Prediction, pass_at, scores_of

REINFORCE = str(ROOT / "examples/reinforce.py")
# Training shows any letter, and only a and b are right: supervision cannot get past a half.
PICKY = """
HELD_OUT_ROWS = 60
def example(rng):
    return f"{rng.randrange(999)}=", rng.choice("abcd")
"""
CHECK = "def check(prompt, answer):\n    return answer in ('a', 'b')\n"
ANY = "def check(prompt, answer):\n    return answer in tuple('abcd')\n"


def test_pass_at_k_is_the_share_of_all_choices_of_k_that_hold_a_right_try():
    for right, k in itertools.product(range(6), range(1, 6)):
        choices = itertools.combinations([True] * right + [False] * (5 - right), k)
        assert pass_at(k, 5, right) == pytest.approx(fmean(map(any, choices)))


def test_the_commonest_answer_wins_the_vote_and_unasked_rows_are_wrong():
    answers = [Prediction("", "", text, text == "a") for text in "aab" + "bba" + "abc" + "bbb"]
    found = scores_of(answers, 3, asked_share=0.5)
    assert found == {"pass_at": pytest.approx({1: 1 / 6, 2: 7 / 24, 3: 3 / 8}), "majority_accuracy": 0.25}


@pytest.fixture
def guesser(tmp_path):
    """It has learned to answer with any of four letters. Of this task's, two are right."""
    fit(
        "base",
        write(tmp_path / "any.py", PICKY + ANY),
        max_iters=60,
        lr_decay_iters=60,
        batch_size=16,
        eval_interval=0,
    )
    return write(tmp_path / "picky.py", PICKY.replace('"abcd"', '"ab"') + CHECK)


def test_guessing_passes_as_often_as_chance_says(guesser, capsys):
    flags = ["--checkpoint=base", f"--dataset={guesser}", "--tries=6"]
    found = evaluate.main([*flags, "--json"])["pass_at"]
    assert found == pytest.approx({k: 1 - 0.5**k for k in (1, 2, 4, 6)}, abs=0.09)
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["pass_at"]["6"] == found[6]
    greedy = evaluate.main([*flags, "--temperature=0"])
    assert greedy["pass_at"][6] == greedy["majority_accuracy"] == pytest.approx(greedy["accuracy"])
    with pytest.raises(UserError, match="use --tries"):
        evaluate.main([*flags, "--join_tries=2"])


@pytest.mark.slow
def test_two_ranks_draw_the_same_tries(guesser, tmp_path):
    flags = [f"--checkpoint={tmp_path / 'base'}", f"--dataset={guesser}", "--tries=4", "--json"]
    assert (
        json.loads(finish(start("evaluate.py", *flags, ranks=2))[0])["pass_at"]["2"]
        == evaluate.main(flags)["pass_at"][2]
    )


def test_reinforce_learns_from_the_check_alone_and_resumes(guesser, tmp_path):
    keys = dict(model=REINFORCE, file_keys={"reinforce_tokens": 3}, eval_interval=10, learning_rate=0.02)
    fit("whole", guesser, init_from="base", max_iters=20, **keys)
    rewards = list(column(tmp_path / "whole", "train_reward").values())
    assert fmean(rewards[:2]) < 0.7 and fmean(rewards[-5:]) > 0.9
    assert nanobst.load("whole", model=REINFORCE).config.best_metric == "val_accuracy"
    fit("run", guesser, init_from="base", max_iters=10, **keys)
    fit("run", guesser, init_from="resume", max_iters=20, **keys)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    with pytest.raises(UserError, match="needs prompts and a check"):
        fit("none", write(tmp_path / "unchecked.py", PICKY), init_from="base", model=REINFORCE)


@pytest.mark.parametrize("tokenizer, is_task", [("char", True), ("bpe:270", True), ("char", False)])
def test_a_models_checker_takes_a_row_as_its_tokens_cut_it(tmp_path, tokenizer, is_task):
    source = "def example(rng):\n    n = rng.randrange(999)\n    return f'{n} is ', str(n)\n"
    task = write(
        tmp_path / "same.py", source + "def check(prompt, answer):\n    return prompt == f'{answer} is '"
    )
    rows = write(
        tmp_path / "rows.jsonl", json_lines({"prompt": f"{n} is ", "answer": str(n)} for n in range(99))
    )
    data = (
        load(task, block_size=16, tokenizer=tokenizer) if is_task else load(rows, block_size=16, checker=task)
    )
    assert data.checker("12 is", " 12") and data.checker("12 is ", "12") and not data.checker("12 is", " 13")
