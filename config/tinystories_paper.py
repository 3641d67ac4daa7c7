# The paper's story model. For a GPU; run `python data/tinystories/prepare.py` first.
# --model switches the objective.
out_dir = "out-tinystories-paper"
dataset = "tinystories"
vocab_size = 1000
wandb_project = "tinystories"
wandb_run_name = "bst"

use_bst = True
nextlat_width = 2304
mtp_heads = "parallel"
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
