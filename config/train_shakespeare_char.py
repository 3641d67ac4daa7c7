# A character model of Tiny Shakespeare, with the settings of nanoGPT's config of this name. For a GPU.
out_dir = "out-shakespeare-char"
dataset = "shakespeare_char"
shift_windows = True  # some 80 epochs, which overfit sooner if each has the same windows
wandb_project = "shakespeare-char"
wandb_run_name = "mini-gpt"

n_layer = 6
n_head = 6
n_embd = 384
block_size = 256
dropout = 0.2

batch_size = 64
gradient_accumulation_steps = 1
max_iters = 5000
learning_rate = 1e-3
min_lr = 1e-4
warmup_iters = 100
lr_decay_iters = 5000
beta2 = 0.99

eval_interval = 250
eval_iters = 200
log_interval = 10
