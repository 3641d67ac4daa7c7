# G(7,7) as NextLat's paper ran it (Teoh et al., 2025): equal steps and no tuning. For a GPU, or add --slurm.
#   python compare.py --experiment=experiments/papers/stargraph_7_7.py --out_dir=out-paper-7-7
config = "config/stargraph_7_7.py"
keys = dict(test_fraction=0.1)
arms = {
    "GPT": dict(model="gpt"),
    "BST": dict(model="bst"),
    "MTP": dict(model="mtp"),
    "NextLat": dict(model="nextlat"),
}
seeds = range(5)
