"""Walks.

After training on plain random walks, fill 8 hidden nodes between a start and a goal, in one draw. A single
draw of a GPT, NextLat or MTP does not depend on the goal. The paper's BST is given it, but not its distance.
"""

from nanobst.experiments.rivals import pinned_trials

config = "config/suite.py"
keys = dict(dataset="tasks/walks.py", test_fraction=0.1, walks_hidden=8, block_size=33, n_layer=2)
keys["walks_min_length"] = 0  # all walks of version 1 have 31 nodes
budgets = [6e11]
metric = "accuracy"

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
