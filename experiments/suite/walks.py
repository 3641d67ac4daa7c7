"""Walks.

After training on plain random walks of 12 to 31 nodes, fill 8 hidden nodes between a start and a goal. Every arm
gets the goal, the length, and up to 4e7 FLOPs for an answer. It spends them on a greedy draw and further ones, and
keeps the likeliest. The fim GPT judges a middle given the goal, and the others judge the whole walk. One draw of
diffusion takes most of the allowance.
"""

from nanobst.experiments.rivals import RATES, SEEDS, rivals

config = "config/suite.py"
keys = dict(
    dataset="tasks/walks.py",
    test_fraction=0.1,
    walks_nodes=62,
    walks_hidden=8,
    walks_temperature=0,
    walks_answer_flops=4e7,
    block_size=33,
    n_layer=2,
    eval_iters=8,
)
budgets = [4e11]
metric = "accuracy"

arms = rivals()
arms["BST"] |= dict(bst_told_gaps=32, bst_near_pair_share=1.0)  # as the joint BST is by default
arms["fim GPT"] = dict(model="examples/fim_with_length.py", gpt_mode="fim", goal_range=[1, 22])
tune = RATES
seeds = SEEDS
