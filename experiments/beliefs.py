# Which objectives learn the true belief state? Tuning sees the next-token loss, and never the probe.
#   python compare.py --experiment=experiments/beliefs.py --out_dir=out-rrxor
#   python compare.py --experiment=experiments/beliefs.py --hmm_process=sparse --budgets=3e11 --out_dir=out-sparse
config = "config/beliefs_cpu.py"
keys = dict(hmm_process="rrxor", test_fraction=0.1, compile=True)
metric = "belief_r2"
tune_metric = "loss"

arms = {
    "GPT": dict(model="gpt"),
    "BST": dict(model="bst"),
    "Joint BST": dict(model="joint_bst"),
    "NextLat": dict(model="nextlat"),
    "MTP": dict(model="mtp", mtp_horizon=3),
    "Diffusion": dict(model="diffusion"),
    "BST, no previous token": dict(model="bst", bst_previous_token_loss=False),
    "BST, no backward encoder": dict(model="bst", bst_backward_encoder=False),
}
budgets = [1.5e11, 6e11]
tune = {"muon_learning_rate": [6e-3, 1.2e-2, 2.4e-2]}
trials = 4
tune_once = True
