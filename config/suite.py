# The trunk and the recipe that every arm of the leaderboard shares. experiments/suite/ adds each task's keys.
# An edit here outdates the stored results: see docs/comparing.md.
out_dir = "out-suite-run"

arch = "speedrun"
bigram_rows = 1024  # the vocabularies are small
n_layer = 3
n_head = 4
n_embd = 64
mlp_width = 128
qk_norm = True
embedding_init_std = 0.3
residual_init_std = 0.02

optimizer = "muon"
learning_rate = 2e-2  # of the embeddings and the gains; each arm tunes the matrices' muon_learning_rate
muon_momentum = 0.9
weight_decay = 0.05
lr_schedule = "wsd"
wsd_decay_fraction = 0.65
warmup_iters = 10
batch_size = 32
gradient_accumulation_steps = 1
dtype = "float32"  # the same on every machine
compile = False

eval_interval = 0  # only the end of a run counts
eval_iters = 16
log_interval = 10
save_recovery_checkpoint = 200
