# The paper's star graph G(5,5) with 50 labels, at microsoft/BST's size and settings. For a GPU.
out_dir = "out-stargraph"
dataset = "stargraph"
stargraph_degree = 5
stargraph_path_length = 5
stargraph_max_nodes = 50

use_bst = True
n_layer = 6
n_head = 8
n_embd = 768

batch_size = 256
gradient_accumulation_steps = 1
max_iters = 5000
learning_rate = 1e-4
decay_lr = False
weight_decay = 0.0
grad_clip = 0.0

eval_interval = 250
eval_iters = 20
log_interval = 10
print_samples = True
