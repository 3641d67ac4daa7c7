"""Star graphs.

Find the path from the centre of G(2,5) to a tip. Guessing the arm gets 50%, and the point of the task is that a
GPT does no better. A seed has solved it once a validation reaches 95%, and arms rank by the FLOPs that this took. A
run stops at 99%. Every arm has the same curriculum, and NextLat and MTP look as far ahead as the goal.
"""

from nanobst.experiments.rivals import RATES, SEEDS, rivals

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
    eval_interval=25,
    eval_iters=4,
    early_stopping_accuracy=0.99,
)
budgets = [1e12]
target = 0.95

arms = rivals()
arms["Joint BST"]["tune"] = dict(joint_weight=[0.3, 1.0, 3.0])
arms["NextLat"] |= dict(nextlat_horizon=3, tune=dict(nextlat_state_weight=[0.5, 1.0, 2.0]))
arms["MTP"] |= dict(mtp_horizon=3, mtp_weight=1.0)
del arms["MTP"]["tune"]["mtp_horizon"]
tune = RATES
seeds = SEEDS
