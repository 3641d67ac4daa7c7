"""Mazes.

Find a shortest path through a 5x5 maze.
"""

from nanobst.experiments.rivals import RATES, SEEDS, rivals

config = "config/suite.py"
keys = dict(dataset="tasks/maze.py", test_fraction=0.1, maze_size=5, block_size=64)
budgets = {  # the trunk's weights about double as the budget grows four times
    6e11: dict(),
    2.4e12: dict(n_embd=96, mlp_width=192),
    9.6e12: dict(n_embd=128, mlp_width=256),
}
metric = "accuracy"

arms = rivals()
tune = RATES
seeds = SEEDS
