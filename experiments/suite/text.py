"""Tiny Shakespeare.

Predict the next character of the last 5% of the text, with a context of 64. The score is in bits per byte, and
lower is better. Diffusion's is only an upper bound.
"""

from nanobst.experiments.rivals import pinned_trials

config = "config/suite.py"
keys = dict(dataset="shakespeare_suite", block_size=64, batch_size=16, bigram_rows=4096, eval_iters=32)
budgets = [8e11, 3.2e12]
metric = "bits_per_byte"  # unlike `loss`, no model reports it unless it is a likelihood or a bound on one

rates = [3e-3, 6e-3, 1.2e-2, 2.4e-2]
arms: dict[str, dict] = {
    "GPT": dict(model="gpt"),
    "BST": dict(model="bst", bst_backward_layers=1, tune=pinned_trials("bst_head_width", rates, 64, 128)),
    "Joint BST": dict(model="joint_bst", tune=pinned_trials("joint_weight", rates, 0.3, 1.0)),
    "NextLat": dict(model="nextlat", tune=pinned_trials("nextlat_state_weight", rates, 0.5, 2.0)),
    "MTP": dict(model="mtp", tune=pinned_trials("mtp_weight", rates, 0.3, 1.0)),
    "Diffusion": dict(model="diffusion"),
}
tune = {"muon_learning_rate": rates}
trials = 4
tune_once = True
