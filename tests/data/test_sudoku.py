"""Sudoku's generator and checker against trying everything, and puzzles from a file."""

import itertools
import json
import random

import numpy as np
import pytest
from data_helpers import all_rows, load, refusal
from runs import column, fit

import evaluate
from nanobst import user_files

sudoku = user_files.load("tasks/sudoku.py", "dataset")
BOX = {16: (2, 2), 36: (2, 3), 81: (3, 3)}


def may_stand(cells, place, digit):
    height, width = BOX[len(cells)]
    grid, (row, col) = np.array(list(cells)).reshape(height * width, -1), divmod(place, height * width)
    box = grid[row - row % height :, col - col % width :][:height, :width]
    return digit not in {*grid[row], *grid[:, col], *box.flat}


def every_solution(cells):
    """Each digit in each blank, from the first to the last."""
    if (place := cells.find(".")) < 0:
        return [cells]
    digits = [digit for digit in "123456789"[: round(len(cells) ** 0.5)] if may_stand(cells, place, digit)]
    return [found for digit in digits for found in every_solution(cells.replace(".", digit, 1))]


def puzzles(size, count, blanks=0):
    return [sudoku.example(random.Random(seed), sudoku.Keys(size, blanks)) for seed in range(count)]


@pytest.mark.parametrize("size, blanks, count", [(4, 0, 40), (4, 12, 10), (6, 0, 30), (6, 24, 3), (9, 0, 3)])
def test_a_puzzle_has_one_solution_and_the_checker_takes_no_other(size, blanks, count):
    draw = random.Random(0)
    for (prompt, answer), (_, other) in itertools.pairwise(puzzles(size, count + 1, blanks)):
        assert prompt.count(".") == (blanks or size * size // 2)
        assert every_solution(prompt[:-1]) == [answer] == [sudoku.hold_out_key(prompt)]
        tries = [
            answer,
            other,
            "",
            answer[:-1],
            answer + "1",
            prompt[:-1],
            answer.replace("1", "0"),
            "１" + answer[1:],
        ]
        for _ in range(20):
            cells, (a, b) = list(answer), draw.sample(range(size * size), 2)
            cells[a], cells[b] = cells[b], draw.choice([cells[a], cells[b]])
            tries.append("".join(cells))
        for spelling in prompt, prompt[:-1].replace(".", "0"):
            assert [sudoku.check(spelling, each) for each in tries] == [each == answer for each in tries]


@pytest.mark.slow
def test_the_checker_and_the_generator_know_the_288_grids_of_size_4():
    rows, grids = ["".join(row) for row in itertools.permutations("1234")], every_solution("." * 16)
    candidates = map("".join, itertools.product(["1234"], rows, rows, rows))
    assert [grid for grid in candidates if sudoku.check("." * 16, grid)] == grids[:12] and len(grids) == 288
    assert {answer for _, answer in puzzles(4, 4000)} == set(grids)


@pytest.mark.slow
def test_no_held_out_puzzle_shares_its_solution_with_a_training_puzzle(monkeypatch):
    monkeypatch.setattr("nanobst.tasks.task_rows.SURVEY_ROWS", 100)
    monkeypatch.setattr(sudoku, "HELD_OUT_ROWS", 100, raising=False)
    data = load("tasks/sudoku.py", file_keys={"sudoku_size": 4}, test_fraction=0.1, block_size=34)
    batches = (
        data.train.training_rows(0, np.arange(1500)),
        *(s.rows(np.arange(100)) for s in (data.val, data.test)),
    )
    solutions = [{tuple(row[-17:]) for row in batch.tokens.tolist()} for batch in batches]
    assert 270 < sum(map(len, solutions)) == len(set.union(*solutions))


def test_impossible_keys_are_refused():
    assert "use 4, 6 or 9" in refusal("tasks/sudoku.py", file_keys={"sudoku_size": 5})
    assert "too few clues" in refusal("tasks/sudoku.py", file_keys={"sudoku_size": 4, "sudoku_blanks": 13})


def public_set(folder, blank, header, line):
    """Its path, and the solution of each puzzle. They all begin with a blank."""
    solutions = {
        prompt[:-1].replace(".", blank): answer for prompt, answer in puzzles(9, 40) if prompt[0] == "."
    }
    lines = [header, *(line.format(n, *pair) for n, pair in enumerate(solutions.items()))]
    (folder / "sudoku.csv").write_text("\r\n".join(lines))
    return folder / "sudoku.csv", solutions


@pytest.mark.parametrize(
    "form",
    [
        ("0", "quizzes,solutions", "{1},{2}"),
        ("0", "puzzle,solution", '"{1}","{2}"'),
        (".", "id,puzzle,solution,clues,difficulty", "{0},{1},{2},41,2.5"),
        (".", "source,question,answer,rating", "puzzles{0}_kaggle,{1},{2},0"),
    ],
)
def test_public_sets_are_read_digit_for_digit_and_checked(tmp_path, form):
    path, solutions = public_set(tmp_path, *form)
    data = load(path, checker="tasks/sudoku.py", block_size=164)
    read = [
        data.tokenizer.decode(row[1:-1]) for split in (data.train, data.val) for row in all_rows(split).tokens
    ]
    assert {text[:81]: text[81:] for text in read} == solutions
    assert data.val.check(0, read[data.train.size][81:]) and not data.val.check(0, read[0][81:])


@pytest.mark.slow
def test_a_public_set_trains_and_is_scored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, solutions = public_set(tmp_path, "0", "quizzes,solutions", "{1},{2}")
    keys = dict(model="diffusion", block_size=164, eval_interval=0, file_keys={"diffusion_passes": 9})
    final = fit(tmp_path / "run", path, checker="tasks/sudoku.py", **keys)
    assert final["val_loss"] < column(tmp_path / "run", "val_loss")[0]
    report = evaluate.main([f"--checkpoint={tmp_path / 'run'}", "--predictions=answers.jsonl"])
    assert report["accuracy"] == final["val_accuracy"] and report["loss"] == pytest.approx(final["val_loss"])
    scored = [json.loads(row) for row in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert scored and all(solutions[row["prompt"]] == row["expected"] for row in scored)
