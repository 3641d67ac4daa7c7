"""Sudoku with one solution, 6x6 unless sudoku_size says otherwise. See config/sudoku_cpu.py.

A prompt is the cells row by row, here for 4x4:  1..4.41..1.34.2.=
The answer is all of them:                       1234341221434321

With --checker=tasks/sudoku.py, `check` also judges the puzzles of a file, whose blanks may be 0 or a dot,
and whose cells may stand on lines, in lists or between spaces.
"""

import random
import re
from dataclasses import dataclass
from functools import cache

from nanobst.errors import UserError
from nanobst.keys import key

BOXES = {4: (2, 2), 6: (2, 3), 9: (3, 3)}  # a box's height and width, by the size of the grid
MOST_BLANKS = {4: 12, 6: 27, 9: 58}  # puzzles with more are too rare to find, or do not exist
BASE_GRIDS = 1000  # each solution is one of these with its digits, rows and columns shuffled


@dataclass(frozen=True)
class Keys:
    sudoku_size: int = key(6, "cells along each side: 4, 6 or 9")
    sudoku_blanks: int = key(0, "empty cells in a puzzle; 0 = half of all", least=0)


def TOKENS(keys: Keys) -> list[str]:
    if keys.sudoku_size not in BOXES:
        raise UserError(f"sudoku_size={keys.sudoku_size} is not valid; use 4, 6 or 9")
    if keys.sudoku_blanks > (most := MOST_BLANKS[keys.sudoku_size]):
        raise UserError(f"sudoku_blanks={keys.sudoku_blanks} leaves too few clues; use {most} or fewer")
    return list(".=123456789"[: 2 + keys.sudoku_size])


def ANSWER_LENGTH(keys: Keys) -> int:
    return keys.sudoku_size**2


def example(rng: random.Random, keys: Keys) -> tuple[str, str]:
    """Empty the cells of a full grid in random order, but skip any that would allow a second solution."""
    size, wanted = keys.sudoku_size, keys.sudoku_blanks or keys.sudoku_size**2 // 2
    while True:
        grid, blanks = random_grid(rng, size), list[int]()
        board = Board(grid)
        for cell in sorted(range(size * size), key=lambda _: rng.random()):
            board.toggle(cell, grid[cell])
            others = board.options(cell) ^ 1 << grid[cell]
            if others and board.solve(blanks, cell, others):
                board.toggle(cell, grid[cell])
                continue
            blanks.append(cell)
            if len(blanks) == wanted:
                return spelled(board.cells) + "=", spelled(grid)


def check(prompt: str, answer: str) -> bool:
    """The answer keeps the clues, and has each digit once in every row, column and box."""
    clues, answer = cells_of(prompt), re.sub(r"[\s,|\[\]]", "", answer)
    size = size_of(clues)
    if not re.fullmatch(f"[1-{size}]{{{len(clues)}}}", answer):
        return False
    placed = {(unit, digit) for digit, own in zip(answer, units(size), strict=True) for unit in own}
    keeps_clues = all(clue in (0, int(digit)) for clue, digit in zip(clues, answer, strict=True))
    return keeps_clues and len(placed) == 3 * len(clues)


def hold_out_key(prompt: str) -> str:
    """The solution, so that no held-out puzzle shares one with a training puzzle."""
    return spelled(solved(cells_of(prompt)))


class Board:
    """Cells, with 0 for a blank. Bit d of `used[unit]` says that this row, column or box has the digit d."""

    def __init__(self, cells: list[int]) -> None:
        size = size_of(cells)
        self.cells, self.units, self.digits = list(cells), units(size), (2 << size) - 2
        self.used = used = [0] * (3 * size)
        for digit, own in zip(cells, self.units, strict=True):
            for unit in own:
                used[unit] |= 1 << digit

    def toggle(self, cell: int, digit: int) -> None:
        """Write the digit, or erase it."""
        self.cells[cell] ^= digit
        for unit in self.units[cell]:
            self.used[unit] ^= 1 << digit

    def options(self, cell: int) -> int:
        row, column, box = self.units[cell]
        return self.digits & ~(self.used[row] | self.used[column] | self.used[box])

    def solve(self, blanks: list[int], cell: int, options: int) -> list[int]:
        """A solution with one of these options at `cell`, or []. The board is left as it was."""
        for digit in bits(options):
            self.toggle(cell, digit)
            if blanks:
                rest = list(blanks)
                tightest = self.tightest(rest)
                rest.remove(tightest)
                found = self.solve(rest, tightest, self.options(tightest))
            else:
                found = list(self.cells)
            self.toggle(cell, digit)
            if found:
                return found
        return []

    def tightest(self, blanks: list[int]) -> int:
        """The blank with the fewest options, or the first that leaves no choice."""
        best, fewest = blanks[0], 10
        for cell in blanks:
            if (count := self.options(cell).bit_count()) < 2:
                return cell
            if count < fewest:
                best, fewest = cell, count
        return best


def solved(cells: list[int]) -> list[int]:
    board, (first, *rest) = Board(cells), [cell for cell, digit in enumerate(cells) if not digit]
    return board.solve(rest, first, board.options(first))


def random_grid(rng: random.Random, size: int) -> list[int]:
    def lines(group: int) -> list[int]:
        """The rows, or the columns, in an order that keeps each box together."""
        firsts = rng.sample(range(0, size, group), size // group)
        return [line for first in firsts for line in rng.sample(range(first, first + group), group)]

    base, digits = base_grid(size, rng.randrange(BASE_GRIDS)), rng.sample(range(1, size + 1), size)
    rows, columns = map(lines, BOXES[size])
    return [digits[base[row * size + column] - 1] for row in rows for column in columns]


@cache
def base_grid(size: int, number: int) -> list[int]:
    """Random digits go into the cells one by one. After a dead end, the grid starts afresh."""
    rng = random.Random(number)
    while True:
        board, blanks = Board([0] * size**2), list(range(size**2))
        while blanks and (options := board.options(cell := board.tightest(blanks))):
            board.toggle(cell, rng.choice(bits(options)))
            blanks.remove(cell)
        if not blanks:
            return board.cells


@cache
def units(size: int) -> list[tuple[int, int, int]]:
    """For each cell, the numbers of its row, its column and its box."""
    height, width = BOXES[size]
    places = [divmod(cell, size) for cell in range(size * size)]
    return [(r, size + c, 2 * size + r // height * height + c // width) for r, c in places]


@cache
def bits(options: int) -> list[int]:
    return [digit for digit in range(1, 10) if options >> digit & 1]


def cells_of(prompt: str) -> list[int]:
    return list(map(int, re.sub("[^0-9]", "", prompt.replace(".", "0"))))


def size_of(cells: list[int]) -> int:
    if (size := round(len(cells) ** 0.5)) not in BOXES or size * size != len(cells):
        raise UserError(
            f"a Sudoku has 16, 36 or 81 cells, each a digit or a dot, and this one has {len(cells)}"
        )
    return size


def spelled(cells: list[int]) -> str:
    return "".join([".123456789"[digit] for digit in cells])
