# A lean BST that fills in the middle of your own text, at any length asked for: --dataset=my_text.txt.
# docs/findings.md sets these keys beside others at equal time. --model switches the objective, at equal FLOPs.
out_dir = "out-fill-in-cpu"
dataset = "shakespeare_char"

use_bst = True
bst_told_gaps = 64
bst_near_pair_share = 0.625
bst_open_goal_share = 0.5
bst_backward_layers = 1
bst_head_width = 384
bst_whole_edge_pairs = False
bst_inner_pair_share = 0.75
bst_inner_previous_share = 0.0625
bst_backward_pair_share = 0.0625

n_layer = 4
n_head = 4
n_embd = 128
block_size = 128
qk_norm = True
token_shift = True

optimizer = "muon"
learning_rate = 2e-2
muon_learning_rate = 8e-3
muon_momentum = 0.9
muon_on_gram = True
weight_decay = 0.05
min_lr = 2e-4
batch_size = 16
gradient_accumulation_steps = 1
warmup_iters = 20
max_flops = 3.6e13

eval_interval = 400
eval_iters = 12
log_interval = 10
