"""Countdown: reach a target from some numbers with + - * /, using each once. See config/countdown_cpu.py.

A prompt is the numbers, the target and some pauses:  3,5,7,2,24||||||||
An answer is equations in whole numbers from 0 up:    3*5=15,7+2=9,15+9=24
"""

import random
import re
from dataclasses import dataclass

from nanobst.errors import UserError
from nanobst.keys import key

NUMBER = "(0|[1-9][0-9]{0,99})"
EQUATION = re.compile(f"{NUMBER}([-+*/]){NUMBER}={NUMBER}")
TRIES = 100_000


@dataclass(frozen=True)
class Keys:
    countdown_numbers: int = key(4, "numbers to combine", least=2, below=100)
    countdown_max_number: int = key(99, "the numbers are from 1 to this", least=1, below=100_000)
    countdown_min_target: int = key(10, "smallest target", least=0)
    countdown_max_target: int = key(100, "largest target", least=0, below=100_000)
    countdown_max_value: int = key(999, "largest result on the way to the target", least=0, below=100_000)
    countdown_pauses: int = key(8, "| tokens between the target and the answer", least=1, below=100_000)


def TOKENS(keys: Keys) -> list[str]:
    """Each whole number is one token."""
    return [*map(str, range(largest_value(keys) + 1)), *",|+-*/="]


def hold_out_key(prompt: str) -> int:
    """Whole targets are held out, so every validation problem asks for a target that training never did."""
    return numbers_in(prompt)[-1]


def example(rng: random.Random, keys: Keys) -> tuple[str, str]:
    """Combine random numbers at random, until the result is fit to be a target. So easy targets are commoner."""
    largest = largest_value(keys)
    for _ in range(TRIES):
        numbers = [rng.randint(1, keys.countdown_max_number) for _ in range(keys.countdown_numbers)]
        left, equations = list(numbers), []
        while len(left) > 1:
            a, b = (left.pop(rng.randrange(len(left))) for _ in range(2))
            steps = [(x, sign, y, c) for x, y in ((a, b), (b, a)) for sign, c in results(x, y).items()]
            x, sign, y, c = rng.choice([step for step in steps if step[-1] <= largest])
            left.append(c)
            equations.append(f"{x}{sign}{y}={c}")
        if keys.countdown_min_target <= left[0] <= keys.countdown_max_target:
            return ",".join(map(str, numbers + left)) + "|" * keys.countdown_pauses, ",".join(equations)
    raise UserError(
        f"{TRIES:,} tries reached no target from countdown_min_target={keys.countdown_min_target} to "
        f"countdown_max_target={keys.countdown_max_target}; widen that range"
    )


def check(prompt: str, answer: str) -> bool:
    """Every equation is true and uses two numbers that are still there, and only the target remains."""
    *left, target = numbers_in(prompt)
    for equation in answer.split(","):
        match = EQUATION.fullmatch(equation)
        if match is None:
            return False
        a, sign, b, c = int(match[1]), match[2], int(match[3]), int(match[4])
        if results(a, b).get(sign) != c:
            return False
        for operand in (a, b):
            if operand not in left:
                return False
            left.remove(operand)
        left.append(c)
    return left == [target]


def results(a: int, b: int) -> dict[str, int]:
    """By sign, the results that are whole numbers from 0 up."""
    found = {"+": a + b, "*": a * b}
    if a >= b:
        found["-"] = a - b
    if b and a % b == 0:
        found["/"] = a // b
    return found


def numbers_in(prompt: str) -> list[int]:
    return [int(number) for number in prompt.rstrip("|").split(",")]


def largest_value(keys: Keys) -> int:
    return max(keys.countdown_max_number, keys.countdown_max_target, keys.countdown_max_value)
