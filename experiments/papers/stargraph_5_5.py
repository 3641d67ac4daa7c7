# G(5,5) as NextLat's paper ran it (Teoh et al., 2025): equal steps and no tuning. For a GPU, or add --slurm.
# config/stargraph.py has the settings of the BST's own paper for this graph.
#   python compare.py --experiment=experiments/papers/stargraph_5_5.py --out_dir=out-paper-5-5
config = "config/stargraph_7_7.py"
keys = dict(test_fraction=0.1, stargraph_degree=5, stargraph_path_length=5)
arms = {
    "GPT": dict(model="gpt"),
    "BST": dict(model="bst"),
    "MTP": dict(model="mtp", mtp_horizon=3),
    "NextLat": dict(model="nextlat", nextlat_horizon=3),
}
seeds = range(5)
