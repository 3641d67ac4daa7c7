# NextLat's lead on the leaderboard's text at four times the budget, on other seeds and with three rates for the GPT.
#   python compare.py --experiment=experiments/text_rates.py --compile=True --out_dir=out-text-rates
config = "config/suite.py"
keys = dict(dataset="shakespeare_suite", block_size=64, batch_size=16, bigram_rows=4096, eval_iters=32)
budgets = {3.2e12: dict(n_embd=96, mlp_width=192)}
metric = "bits_per_byte"
arms = {f"GPT {rate}": dict(model="gpt", muon_learning_rate=rate) for rate in (0.012, 0.024, 0.006)}
arms["NextLat"] = dict(model="nextlat", muon_learning_rate=0.006, nextlat_horizon=1, nextlat_state_weight=0.5)
seeds = range(100, 106)
