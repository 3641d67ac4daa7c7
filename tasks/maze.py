"""Mazes: walk from S to G around the walls (#), by any shortest path. See config/maze_cpu.py.

A prompt is the grid, row by row:            S.#./..#./..../.#.G=
An answer is moves (up, down, left, right):  DDRRDR
"""

import random
from collections import deque
from dataclasses import dataclass

from nanobst.errors import UserError
from nanobst.keys import key

TOKENS = list("SG.#/=UDLR")
TRIES = 10_000


@dataclass(frozen=True)
class Keys:
    maze_size: int = key(5, "cells along each side", least=2, below=129)
    maze_walls: float = key(0.25, "chance that a cell is a wall", least=0, below=1)
    maze_min_moves: int = key(2, "the goal is at least this many moves from the start", least=1)


def example(rng: random.Random, keys: Keys) -> tuple[str, str]:
    size = keys.maze_size
    for _ in range(TRIES):
        cells = ["#" if rng.random() < keys.maze_walls else "." for _ in range(size * size)]
        start, goal = rng.sample(range(size * size), 2)
        cells[start], cells[goal] = "S", "G"
        grid = "/".join("".join(cells[row * size : (row + 1) * size]) for row in range(size))
        distances, place, path = distances_to_goal(grid), grid.index("S"), ""
        if distances.get(place, 0) >= keys.maze_min_moves:
            while distances[place]:
                closer = [
                    (move, to) for move, to in moves(grid, place).items() if distances[to] < distances[place]
                ]
                move, place = rng.choice(closer)
                path += move
            return grid + "=", path
    raise UserError(
        f"{TRIES:,} mazes had no path of maze_min_moves={keys.maze_min_moves}; lower it or maze_walls, "
        "or raise maze_size"
    )


def check(prompt: str, answer: str) -> bool:
    """The moves stay on open cells, end at the goal, and are as few as can be."""
    grid = prompt.removesuffix("=")
    place = start = grid.index("S")
    for move in answer:
        if move not in moves(grid, place):
            return False
        place = moves(grid, place)[move]
    return grid[place] == "G" and len(answer) == distances_to_goal(grid)[start]


def moves(grid: str, place: int) -> dict[str, int]:
    """Where each allowed move leads. A place is an index into the text, in which / walls off the row ends."""
    row = grid.index("/") + 1
    around = (("U", place - row), ("D", place + row), ("L", place - 1), ("R", place + 1))
    return {move: to for move, to in around if 0 <= to < len(grid) and grid[to] not in "#/"}


def distances_to_goal(grid: str) -> dict[int, int]:
    """The fewest moves from each place that has a way there, by breadth-first search."""
    row, is_open = grid.index("/") + 1, {place for place, cell in enumerate(grid) if cell not in "#/"}
    distances = {grid.index("G"): 0}
    queue = deque(distances)
    while queue:
        place = queue.popleft()
        for to in place - row, place + row, place - 1, place + 1:
            if to in is_open and to not in distances:
                distances[to] = distances[place] + 1
                queue.append(to)
    return distances
