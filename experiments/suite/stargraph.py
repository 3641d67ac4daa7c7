"""Star graphs.

Find the path from the centre of G(2,5) to a tip. Guessing the arm gets 50%, and the point of the task is that a
GPT does no better. Every arm has the same curriculum, and NextLat and MTP look three tokens further ahead.
"""

from nanobst.experiments.rivals import pinned_trials

config = "config/suite.py"
keys = dict(
    dataset="stargraph",
    test_fraction=0.1,
    stargraph_degree=2,
    stargraph_path_length=5,
    stargraph_max_nodes=10,
    stargraph_path_curriculum=200 * 48,
    batch_size=48,
    n_layer=5,  # the goal is four edges away
    n_head=2,
    mlp_width=64,
    token_shift=True,
    rope_base=1e20,
)
budgets = [1e12]
metric = "accuracy"

rates = [1.5e-3, 3e-3, 6e-3, 1.2e-2]
arms: dict[str, dict] = {
    "GPT": dict(model="gpt"),
    "BST": dict(model="bst", bst_backward_layers=1, tune=pinned_trials("bst_head_width", rates, 64, 128)),
    "Joint BST": dict(model="joint_bst", tune=pinned_trials("joint_weight", rates, 0.3, 1.0)),
    "NextLat": dict(
        model="nextlat", nextlat_horizon=3, tune=pinned_trials("nextlat_state_weight", rates, 0.5, 2.0)
    ),
    "MTP": dict(model="mtp", mtp_horizon=3, tune=pinned_trials("mtp_weight", rates, 0.3, 1.0)),
    "Diffusion": dict(model="diffusion"),
}
tune = {"muon_learning_rate": rates}
trials = 4
