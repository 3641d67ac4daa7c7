# The paper's star graph, G(5,5) with 50 labels, in a few minutes on a CPU. --model switches the objective.
# It starts on two arms, few labels and near goals, while validation always has the full graphs.
# So val_accuracy stays near 0 for 600 steps: watch the loss.
out_dir = "out-stargraph-hard-cpu"
dataset = "stargraph"
stargraph_degree = 5
stargraph_path_length = 5
stargraph_max_nodes = 50
stargraph_curriculum = 900 * 48
stargraph_path_curriculum = 300 * 48

use_bst = True
bst_backward_layers = 1  # it reads only the path
bst_head_width = 128
nextlat_horizon = 3
mtp_horizon = 3
n_layer = 5
n_head = 2
n_embd = 96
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
batch_size = 48
gradient_accumulation_steps = 1
max_flops = 1.1e13
early_stopping_accuracy = 0.99

eval_interval = 100
eval_iters = 21
log_interval = 50
print_samples = True
