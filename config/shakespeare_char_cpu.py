# The quickest way we know to the loss of nanoGPT's CPU recipe (about 1.88), at the same context of 64.
out_dir = "out-shakespeare-char-cpu"
dataset = "shakespeare_char"

n_layer = 1  # in so short a run, more steps buy more than more layers
n_head = 4
n_embd = 128
block_size = 64
qk_norm = True

optimizer = "muon"
learning_rate = 1e-2
min_lr = 1e-3
muon_momentum = 0.85
weight_decay = 0.0
batch_size = 24
gradient_accumulation_steps = 1
warmup_iters = 5
max_iters = 190
lr_decay_iters = 190
compile = False

eval_iters = 10
log_interval = 10
