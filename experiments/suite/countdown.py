"""Countdown.

Reach a target from three numbers up to 12. The test asks only for targets that training never did.
"""

from nanobst.experiments.rivals import pinned_trials

config = "config/suite.py"
keys = dict(
    dataset="tasks/countdown.py",
    test_fraction=0.1,
    countdown_numbers=3,
    countdown_max_number=12,
    countdown_min_target=1,
    countdown_max_target=50,
    countdown_max_value=60,
    countdown_pauses=2,
    block_size=64,
)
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
