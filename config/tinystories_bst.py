# A lean BST that fills in stories. For a GPU; run `python data/tinystories/prepare.py` first.
# Its forward encoder is that of the paper's model, which is config/tinystories_paper.py.
out_dir = "out-tinystories-bst"
dataset = "tinystories"
vocab_size = 1000
wandb_project = "tinystories"
wandb_run_name = "bst"

use_bst = True
bst_told_gaps = 128
bst_near_pair_share = 0.625
bst_open_goal_share = 0.5
bst_backward_layers = 2
bst_head_width = 2304
bst_whole_edge_pairs = False
bst_inner_pair_share = 0.75
bst_inner_previous_share = 0.0625
bst_backward_pair_share = 0.0625

n_layer = 8
n_head = 8
n_embd = 768
block_size = 256

batch_size = 256
gradient_accumulation_steps = 1
max_epochs = 1
learning_rate = 3e-4
min_lr = 3e-5
warmup_iters = 200

eval_interval = 500
eval_iters = 16
log_interval = 10
print_samples = True
