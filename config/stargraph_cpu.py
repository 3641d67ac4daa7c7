# Find the path from the centre of a star graph to a tip. A BST learns it; a GPT (--use_bst=False) guesses.
# Expect 50% for some hundred steps, then a jump.
out_dir = "out-stargraph-cpu"
dataset = "stargraph"
stargraph_degree = 2
stargraph_path_length = 5
stargraph_max_nodes = 12

use_bst = True
n_layer = 6
# At half this width, about half the seeds learn the first hop back from the goal in the last layer,
# have no layer left for the next hop, and stay at 50%.
n_head = 4
n_embd = 128
mlp_width = 64  # attention does the work here
qk_norm = True
rope_base = 1e5
residual_init_std = 0.02

optimizer = "muon"
learning_rate = 3e-3
min_lr = 3e-4
muon_momentum = 0.9
weight_decay = 0.03
batch_size = 40
gradient_accumulation_steps = 1
warmup_iters = 0
max_iters = 1600
lr_decay_iters = 1600
early_stopping_accuracy = 0.99
compile = False

eval_interval = 100
eval_iters = 25
log_interval = 50
print_samples = True
