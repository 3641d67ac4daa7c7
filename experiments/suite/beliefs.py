"""Belief states.

Learn RRXOR, a hidden Markov model that writes two fair bits and their XOR. The score is the R² of a linear probe
from a model's state to the true belief state.
"""

from nanobst.experiments.rivals import RATES, SEEDS, rivals

config = "config/suite.py"
keys = dict(
    dataset="tasks/hmm.py",
    test_fraction=0.1,
    hmm_process="rrxor",
    block_size=17,
    batch_size=64,
    n_embd=48,
    mlp_width=96,
    eval_iters=8,
    bst_pairs_per_token=0,
)
budgets = [6e11]
metric = "belief_r2"

arms = rivals()
del arms["Diffusion"]["tune"]  # it writes nothing here
tune = RATES
seeds = SEEDS
