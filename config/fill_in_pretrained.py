# Teach SmolLM2-135M to fill in the middle, on a CPU: --dataset=my_text.txt. Needs the `hub` extra.
# The GPT is frozen, and with no goal it writes exactly as before. A small backward encoder and a head learn.
out_dir = "out-fill-in-pretrained"
init_from = "hf:HuggingFaceTB/SmolLM2-135M"
dataset = "stories.txt"  # raw text, since the named datasets hold the ids of other tokenizers

use_bst = True
freeze = ("forward_encoder", "token_embedding", "lm_head")
bst_head_only_with_goal = True
bst_previous_token_loss = False  # so it does not write leftward, and half of the logits are saved
bst_backward_layers = 1
bst_head_width = 512
bst_told_gaps = 16
bst_pair_maximum_gap = 17
bst_near_pair_share = 1.0
bst_open_goal_share = 0.75
bst_whole_edge_pairs = False

optimizer = "muon"
learning_rate = 3e-2
muon_learning_rate = 3e-3
muon_momentum = 0.9
muon_on_gram = True
weight_decay = 0.01
block_size = 64
batch_size = 4
gradient_accumulation_steps = 1
warmup_iters = 10
max_flops = 5e13
lr_schedule = "linear"
compile = False

eval_interval = 0
eval_iters = 4
log_interval = 10
