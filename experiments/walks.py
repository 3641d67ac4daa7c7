# Which model reaches a goal, on walks of 12 to 31 nodes, and what does its answer cost?
#   python compare.py --experiment=experiments/walks.py --out_dir=out-walks
#   python -m benchmarks.goals out-walks --model=examples/fim_with_length.py
config = "config/suite.py"
keys = dict(dataset="tasks/walks.py", test_fraction=0.1, block_size=33, n_layer=2, max_flops=6e11)

arms = {
    "GPT": dict(model="gpt"),
    "Joint BST": dict(model="joint_bst", joint_weight=1.0),
    "fim GPT told the length": dict(model="examples/fim_with_length.py", gpt_mode="fim", goal_range=(1, 22)),
    "Diffusion": dict(model="diffusion"),
}
tune = {"muon_learning_rate": [6e-3, 1.2e-2, 2.4e-2]}
tune_metric = "middle_loss"
trials = 3
seeds = range(3)
