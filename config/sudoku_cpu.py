# Solve 6x6 Sudoku with 18 blanks, on a laptop. Add --model=gpt for a GPT.
# The budget is in FLOPs, so every model gets the same compute and the schedule ends with it.
out_dir = "out-sudoku-cpu"
dataset = "tasks/sudoku.py"
sudoku_size = 6
model = "diffusion"

arch = "gpt2"  # learned positions, since a cell's row, column and box depend on its place
n_layer = 3
n_head = 4
n_embd = 64
block_size = 164  # an upper limit, which fits 9x9: rows are padded only to the longest one
qk_norm = True
init_std = 0.05

optimizer = "muon"
learning_rate = 1e-2  # a GPT does about as well up to 8e-2, but diffusion is unreliable from 2e-2 on
min_lr = 1e-4
batch_size = 32
gradient_accumulation_steps = 1
warmup_iters = 20
max_flops = 1e12
compile = False

eval_interval = 0  # only at the start and the end, since diffusion takes 36 passes for each answer
eval_iters = 4
log_interval = 50
print_samples = True
