"""Checkers, lists of right answers, declared lengths, and tasks beside files."""

from itertools import permutations

import numpy as np
import pytest
from data_helpers import all_rows, json_lines, load, marked_rows, own_cache, refusal, write  # noqa: F401

from data.prepare import main as prepare

RECORDS = [{"prompt": f"{n} is ", "completion": [f"a{n}", f"b{n}"]} for n in range(30)]
CHECKER = "def check(prompt, answer):\n    return prompt == f'{answer[1:]} is ' and answer[0] in 'abc'\n"
TASK = "def example(rng):\n    n = rng.randrange(500)\n    return f'{n} is ', f'a{n}'\n"


def numbers(data, split):
    return [int(row[1:].split()[0]) for row in marked_rows(data, split)]


def test_the_first_answer_is_trained_on_and_any_is_right(tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines(RECORDS))
    prepare([path, "--out=out", "--val_fraction=0"])
    plain = write(
        tmp_path / "b.jsonl", json_lines({"prompt": f"{n} is ", "answer": f"a{n}"} for n in range(30))
    )
    assert load(plain, block_size=20).val.check is None
    for dataset in path, "out", [[path, 1], [path, 2]]:
        data = load(dataset, block_size=12, val_fraction=0.4)
        for index, n in enumerate(numbers(data, data.val)):
            assert marked_rows(data, data.val)[index] == f"${n} is[ a{n}$]"
            verdicts = [data.val.check(index, text) for text in (f" a{n}", f" b{n}", f" b{n + 1}", "")]
            assert verdicts == [True, True, False, False]


def test_a_checker_sees_the_prompt_and_answer_as_the_file_spells_them(tmp_path):
    path, checker = write(tmp_path / "a.jsonl", json_lines(RECORDS)), write(tmp_path / "check.py", CHECKER)
    data = load(path, block_size=20, checker=checker)
    for index, n in enumerate(numbers(data, data.val)):
        assert data.val.check(index, f" c{n}") and not data.val.check(index, f" d{n}")
    assert "no answers" in refusal(write(tmp_path / "a.txt", "text " * 99), checker=checker)
    assert "never runs code" in refusal(path, block_size=20, checker=f"saved:{checker}")


def test_a_declared_answer_length_is_checked_and_leaves_the_eos_ungraded(tmp_path):
    path = write(tmp_path / "a.csv", "prompt,answer\n" + "".join(f"{n}=,{n:03}\n" for n in range(20)))
    batch = all_rows(load(path, answer_length=3).val)
    assert {*batch.scored.sum(dim=1).tolist()} == {4} and {*batch.graded.sum(dim=1).tolist()} == {3}
    assert "3 to 3 tokens" in refusal(path, answer_length=2)


@pytest.mark.parametrize("task_key, file_key", [("dataset", "test_dataset"), ("val_dataset", "dataset")])
def test_tasks_and_files_mix_across_splits_and_give_the_same_rows(task_key, file_key, tmp_path):
    paths = {
        task_key: write(tmp_path / "task.py", TASK),
        file_key: write(tmp_path / "a.jsonl", json_lines(RECORDS)),
    }
    data = load(**paths, block_size=20, tokenizer="byte")
    assert data.train.endless == (task_key == "dataset") and (data.test is None) != data.train.endless
    for split in filter(None, (data.train, data.val, data.test)):
        row = data.tokenizer.decode(split.rows(np.array([0])).tokens[0]).split("<|endoftext|>")[1]
        assert row == "{0} is a{0}".format(row.split()[0])


@pytest.mark.parametrize("verdict", ["int(not answer.startswith(('a', 'b')))", "answer.startswith('a')"])
def test_a_checker_that_rejects_the_files_own_answers_is_refused(verdict, tmp_path):
    checker = write(tmp_path / "wrong.py", f"def check(prompt, answer):\n    return {verdict}\n")
    path = write(tmp_path / "a.jsonl", json_lines(RECORDS))
    assert "wrong.py rejects the answer" in refusal(path, block_size=20, checker=checker)


@pytest.mark.parametrize("between", ["\n", " | ", "], ["])
def test_the_sudoku_checker_takes_a_grid_in_lines(between, tmp_path):
    grids = [
        ["".join(d[int(n)] for n in row) for row in ("0123", "2301", "1032", "3210")]
        for d in permutations("1234")
    ]
    rows = [{"input": between.join(["0000", *grid[1:]]), "output": between.join(grid)} for grid in grids]
    data = load(write(tmp_path / "a.jsonl", json_lines(rows)), block_size=80, checker="tasks/sudoku.py")
    right = marked_rows(data, data.val)[0].rpartition("$")[0][-len(rows[0]["output"]) :]
    assert data.val.check(0, right) and not data.val.check(0, right[1] + right[0] + right[2:])
