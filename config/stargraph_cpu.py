# Find the path from the centre of a star graph to a tip. A BST learns it; a GPT (--use_bst=False) guesses.
out_dir = "out-stargraph-cpu"
dataset = "stargraph"
stargraph_degree = 2
stargraph_path_length = 5
stargraph_max_nodes = 16

use_bst = True
n_layer = 5
n_head = 2
n_embd = 64
qk_norm = True
init_std = 0.05
residual_init_std = 0.05

optimizer = "muon"
learning_rate = 2e-3
min_lr = 2e-4
weight_decay = 0.0
batch_size = 64
gradient_accumulation_steps = 1
warmup_iters = 50
max_iters = 2500
lr_decay_iters = 2500
compile = False

eval_interval = 250
eval_iters = 16
log_interval = 50
