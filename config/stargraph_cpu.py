# Find the path from the centre of a star graph to a tip. A BST learns it; a GPT (--use_bst=False) guesses.
out_dir = "out-stargraph-cpu"
dataset = "stargraph"
stargraph_degree = 2
stargraph_path_length = 5
stargraph_max_nodes = 14

use_bst = True
n_layer = 6
n_head = 2
n_embd = 64
mlp_width = 64
rope_base = 1e5
qk_norm = True
init_std = 0.03
residual_init_std = 0.03

optimizer = "muon"
learning_rate = 5e-3
min_lr = 5e-4
muon_momentum = 0.85
weight_decay = 0.03
batch_size = 64
gradient_accumulation_steps = 1
warmup_iters = 10
max_iters = 2500
lr_decay_iters = 2500
early_stopping_accuracy = 0.995
compile = False

eval_interval = 100
eval_iters = 16
log_interval = 50
print_samples = True
