"""Sudoku.

Fill the 18 blanks of a 6x6 puzzle. Diffusion fills the surest cell first, and the others write row by row.
"""

from nanobst.experiments.rivals import RATES, SEEDS, rivals

config = "config/suite.py"
keys = dict(dataset="tasks/sudoku.py", test_fraction=0.1, sudoku_size=6, block_size=80, batch_size=16)
budgets = [7e11]
metric = "accuracy"

arms = rivals()
tune = RATES
seeds = SEEDS
