"""Tiny Shakespeare.

Predict the next character of the last 5% of the text, with a context of 64. The score is in bits per byte, and
lower is better. Diffusion's is only an upper bound.
"""

from nanobst.experiments.rivals import RATES, SEEDS, rivals

config = "config/suite.py"
keys = dict(dataset="shakespeare_suite", block_size=64, batch_size=16, bigram_rows=4096, eval_iters=32)
budgets = {  # the trunk's weights about double as the budget grows four times
    8e11: dict(),
    3.2e12: dict(n_embd=96, mlp_width=192),
    1.28e13: dict(n_embd=128, mlp_width=256),
}
metric = "bits_per_byte"  # unlike `loss`, no model reports it unless it is a likelihood or a bound on one

arms = rivals()
del arms["Diffusion"]["tune"]  # it writes nothing here
tune = RATES
seeds = SEEDS
