# Countdown as NextLat's paper poses it: four numbers up to 99. For a GPU; --model switches the objective.
# The task, the depth and the loss weights are the paper's. The width, the batch and the rate are our choice.
out_dir = "out-countdown"
dataset = "tasks/countdown.py"

model = "nextlat"
nextlat_horizon = 1  # the paper also has 4 and 8
nextlat_state_weight = 2.0
mtp_heads = "parallel"
mtp_horizon = 1
n_layer = 12
n_head = 12
n_embd = 768
block_size = 64

batch_size = 1024
gradient_accumulation_steps = 1
max_iters = 100_000
learning_rate = 3e-4
decay_lr = False

eval_interval = 2000
eval_iters = 0
log_interval = 50
print_samples = True
