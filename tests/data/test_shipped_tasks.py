"""The checkers of Countdown and mazes, against solvers that try everything."""

import itertools
import random
from fractions import Fraction

import pytest
from tiny_checkpoints import refusal

from nanobst import user_files

countdown, maze = (user_files.load(f"tasks/{name}.py", "dataset") for name in ("countdown", "maze"))
STEPS = {"U": (-1, 0), "D": (1, 0), "L": (0, -1), "R": (0, 1)}


def every_calculation(numbers):
    """(equations, the numbers that are left) for each way to take any number of true steps."""
    for i, j in itertools.permutations(range(len(numbers)), 2):
        a, b, rest = numbers[i], numbers[j], [n for k, n in enumerate(numbers) if k not in (i, j)]
        for sign, value in {"+": a + b, "-": a - b, "*": a * b, "/": Fraction(a, b) if b else -1}.items():
            if value >= 0 and value == int(value):
                equation, left = f"{a}{sign}{b}={value}", [*rest, int(value)]
                yield equation, left
                for later, last in every_calculation(left):
                    yield f"{equation},{later}", last


def countdown_near_misses(answer, rng):
    equations = answer.split(",")
    yield from (answer + ",", answer[:-1], "0" + answer, ",".join(equations[::-1]), ",".join(equations[1:]))
    yield ",".join([equations[0], *equations])
    for _ in range(10):
        place = rng.randrange(len(answer))
        yield answer[:place] + rng.choice("0123456789+-*/=,|") + answer[place + 1 :]


@pytest.mark.parametrize(
    "keys, problems",
    [(countdown.Keys(countdown_numbers=3, countdown_max_number=20), 200), (countdown.Keys(), 5)],
)
def test_countdown_accepts_exactly_the_solutions(keys, problems):
    for seed in range(problems):
        rng = random.Random(seed)
        prompt, answer = countdown.example(rng, keys)
        *numbers, target = map(int, prompt.removesuffix("|" * 8).split(","))
        assert len(numbers) == keys.countdown_numbers and max(numbers) <= keys.countdown_max_number
        assert 10 <= target <= 100
        calculations = dict(every_calculation(numbers))
        solutions = {text for text, left in calculations.items() if left == [target]}
        assert answer in solutions
        tried = {*calculations, *countdown_near_misses(answer, rng)}
        assert {text for text in tried if countdown.check(prompt, text)} == solutions


@pytest.mark.parametrize(
    "prompt, answer, right",
    [
        ("3,5,7,2,24", "3*5=15,7+2=9,15+9=24", True),
        ("3,5,7,2,24", "2+7=9,5*3=15,9+15=24", True),
        ("3,5,7,2,24", "3*5=16,7+2=9,16+9=24", False),  # false equations
        ("3,8,7,2,24", "3*8=24", False),  # numbers are left
        ("3,5,7,2,24", "3*7=21,21+3=24", False),  # a number twice
        ("2,5,4", "2+2=4", False),
        ("2,2,4", "2+2=4", True),
        ("7,2,3", "7/2=3", False),  # no rounding
        ("5,5,7,0", "5-5=0,7/0=0", False),
        ("5,5,7,7", "5-5=0,7+0=7", True),
        ("3,5,9,7", "3-5=-2,9+-2=7", False),
        ("3,5,8", "", False),
        ("3,5,8", "3+5=8\n", False),
        ("3,5,8", "٣+5=8", False),
        ("3,5,8", "3+5=" + "8" * 5000, False),
    ],
    ids=lambda value: str(value)[:25],
)
def test_countdown_rules(prompt, answer, right):
    assert countdown.check(prompt + "||", answer) is right


def every_path(rows, cell, seen):
    """All the ways to G that cross no cell twice."""
    if rows[cell[0]][cell[1]] == "G":
        yield ""
        return
    for move, (down, right) in STEPS.items():
        y, x = to = cell[0] + down, cell[1] + right
        if 0 <= y < len(rows) and 0 <= x < len(rows) and rows[y][x] != "#" and to not in seen:
            yield from (move + rest for rest in every_path(rows, to, seen | {to}))


def maze_near_misses(path):
    yield from (path[:-1], path[1:], path[::-1], path.lower(), path + "G", "".join(sorted(path)), "")
    for place, move in itertools.product(range(len(path) + 1), STEPS):
        yield path[:place] + move + path[place + 1 :]
        yield path[:place] + move + path[place:]
    yield from (path + there_and_back for there_and_back in ("UD", "DU", "LR", "RL"))


@pytest.mark.parametrize("size, problems", [(4, 200), (5, 20), (2, 20)])
def test_mazes_accept_exactly_the_shortest_paths(size, problems):
    with_a_choice = 0
    for seed in range(problems):
        prompt, answer = maze.example(random.Random(seed), maze.Keys(maze_size=size))
        rows = prompt.removesuffix("=").split("/")
        assert [len(row) for row in rows] == [size] * size and len(answer) >= 2
        start = divmod("".join(rows).index("S"), size)
        paths = set(every_path(rows, start, {start}))
        fewest = min(map(len, paths))
        shortest = {path for path in paths if len(path) == fewest}
        assert answer in shortest
        assert {path for path in {*paths, *maze_near_misses(answer)} if maze.check(prompt, path)} == shortest
        with_a_choice += len(shortest) > 1
    assert with_a_choice > problems / 4


def test_keys_that_allow_no_problem_are_refused(monkeypatch):
    monkeypatch.setattr(countdown, "TRIES", 100)
    monkeypatch.setattr(maze, "TRIES", 100)
    impossible = countdown.Keys(countdown_min_target=50, countdown_max_target=40)
    assert "countdown_min_target=50" in refusal(countdown.example, random.Random(0), impossible)
    assert "maze_min_moves=30" in refusal(maze.example, random.Random(0), maze.Keys(maze_min_moves=30))
