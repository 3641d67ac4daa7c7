# Countdown as NextLat's paper posed it (Teoh et al., 2025): equal steps and no tuning. For a GPU, or add --slurm.
# config/countdown.py says which of the settings are the paper's.
#   python compare.py --experiment=experiments/papers/countdown.py --out_dir=out-paper-countdown
config = "config/countdown.py"
keys = dict(test_fraction=0.1)
arms = {
    "GPT": dict(model="gpt"),
    "BST": dict(model="bst"),
    "MTP": dict(model="mtp"),
    "NextLat": dict(model="nextlat"),
    "MTP, 8 ahead": dict(model="mtp", mtp_horizon=8),
    "NextLat, 8 ahead": dict(model="nextlat", nextlat_horizon=8),
}
seeds = range(5)
