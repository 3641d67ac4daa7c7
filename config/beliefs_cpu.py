# Learn a hidden Markov model, whose true belief states are known. About a minute on one core, for any --model.
# Then `python -m nanobst probe out-beliefs-cpu` draws them. Try --hmm_process=rrxor and --model=joint_bst.
out_dir = "out-beliefs-cpu"
dataset = "tasks/hmm.py"

arch = "speedrun"
bigram_rows = 1024
n_layer = 3
n_head = 4
n_embd = 48
mlp_width = 96
block_size = 17  # one document, its EOS, and a fim GPT's extra token
qk_norm = True
embedding_init_std = 0.3
residual_init_std = 0.02

bst_pairs_per_token = 0  # all pairs, since the documents are short
bst_backward_layers = 1

optimizer = "muon"
learning_rate = 2e-2
muon_learning_rate = 1.2e-2
muon_momentum = 0.9
weight_decay = 0.05
lr_schedule = "wsd"
wsd_decay_fraction = 0.65
warmup_iters = 10
batch_size = 64
gradient_accumulation_steps = 1
max_flops = 6e11
dtype = "float32"
compile = False

eval_interval = 0
eval_iters = 8
log_interval = 100
