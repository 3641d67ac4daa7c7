# Find the path from the centre of a star graph to a tip. A BST learns it; a GPT (--model=gpt) guesses.
# Expect 50% for some hundred steps, then a jump. docs/tutorial.md says what keeps small models from getting stuck.
out_dir = "out-stargraph-cpu"
dataset = "stargraph"
stargraph_degree = 2
stargraph_path_length = 5
stargraph_max_nodes = 12
stargraph_path_curriculum = 250 * 64

use_bst = True
bst_backward_layers = 1  # it reads only the path
bst_head_width = 128
nextlat_horizon = 3
mtp_horizon = 3
n_layer = 5
n_head = 2
n_embd = 64
mlp_width = 64  # attention does the work here
qk_norm = True
token_shift = True  # an edge's two nodes arrive together; without this, small models get stuck
rope_base = 1e20  # most channels hardly turn, so a node is found at any distance
residual_init_std = 0.02

optimizer = "muon"
learning_rate = 1e-2
muon_learning_rate = 3e-3
muon_momentum = 0.9
lr_schedule = "wsd"
warmup_iters = 0
batch_size = 64
gradient_accumulation_steps = 1
max_iters = 1200
early_stopping_accuracy = 0.99
compile = False

eval_interval = 50
eval_iters = 16
log_interval = 50
print_samples = True
