# Train on plain random walks, then reach a goal that no training row ever asked for. About a minute on one core.
# Try --model=bst, and --gpt_mode=fim. The budget is in FLOPs, so every model gets the same compute.
# `python evaluate.py --checkpoint=out-walks-cpu --join_tries=64` lets a plain GPT reach the goal too.
out_dir = "out-walks-cpu"
dataset = "tasks/walks.py"
walks_hidden = 8

bst_told_gaps = 32
bst_near_pair_share = 0.625
bst_backward_layers = 1
bst_head_width = 128
bst_whole_edge_pairs = False
bst_inner_pair_share = 0.75
bst_inner_previous_share = 0.0625
bst_backward_pair_share = 0.0625
goal_range = (1, 22)  # for a fim GPT: those of the gaps

n_layer = 2
n_head = 4
n_embd = 64
block_size = 33  # one walk, its EOS, and a fim GPT's extra token
qk_norm = True
token_shift = True

optimizer = "muon"
learning_rate = 4e-2  # these two are the BST's best
muon_learning_rate = 1.6e-2
muon_momentum = 0.9
weight_decay = 0.05
min_lr = 2e-4
batch_size = 32
gradient_accumulation_steps = 1
warmup_iters = 20
max_flops = 6e11
compile = False

eval_interval = 0
eval_iters = 0
log_interval = 100
print_samples = True
