"""A task that states its hidden states: an agent wanders in a room, and the text holds only its moves.

It never walks into a wall, so a model can tell which moves may come next only if it keeps track of the cell.

python train.py config/beliefs_cpu.py --dataset=examples/grid_task.py --out_dir=out-grid
python -m nanobst probe out-grid --dataset=examples/grid_task.py
"""

import random

import numpy as np

MOVES = {"U": (-1, 0), "D": (1, 0), "L": (0, -1), "R": (0, 1)}
TOKENS = list(MOVES)
WALL = 2  # the agent starts at (0, 0), and stays within this many cells of it


def beliefs(text: str) -> np.ndarray:
    """(tokens, 2): the row and the column after each move."""
    return np.cumsum([MOVES[move] for move in text], axis=0)


def document(rng: random.Random) -> str:
    row, column, text = 0, 0, ""
    while len(text) < 15:
        down, right = MOVES[move := rng.choice(TOKENS)]
        if max(abs(row + down), abs(column + right)) <= WALL:
            row, column, text = row + down, column + right, text + move
    return text
