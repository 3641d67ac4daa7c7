"""Walks.

After training on plain random walks, fill 8 hidden nodes between a start and a goal, in one draw. The point of
the task is that a GPT, NextLat and MTP cannot be given the goal. The paper's BST is given it, but not its distance.
"""

config = "config/suite.py"
keys = dict(dataset="tasks/walks.py", test_fraction=0.1, walks_hidden=8, block_size=33, n_layer=2)
budgets = [6e11]
metric = "accuracy"

arms: dict[str, dict] = {
    "GPT": dict(model="gpt"),
    "BST": dict(model="bst", bst_backward_layers=1, tune={"bst_head_width": [64, 128]}),
    "Joint BST": dict(model="joint_bst", tune={"joint_weight": [0.3, 1.0]}),
    "NextLat": dict(model="nextlat", tune={"nextlat_state_weight": [0.5, 2.0]}),
    "MTP": dict(model="mtp", tune={"mtp_weight": [0.3, 1.0]}),
    "Diffusion": dict(model="diffusion"),
}
tune = {"muon_learning_rate": [3e-3, 6e-3, 1.2e-2, 2.4e-2]}
