# One number sizes the run, from a core-minute to a GPU-day. docs/comparing.md says which sizes have been run.
#   python train.py config/scaled.py --dataset=my_text.txt --max_flops=1e13
import math

out_dir = "out-scaled"
dataset = "shakespeare_char"
max_flops = max_flops or 1e12  # type: ignore  # noqa: F821 (a config file can read the flag)
max_iters = 10**9


def nearest_power_of_two(number: float) -> int:
    return 2 ** max(0, round(math.log2(number)))


# Twenty tokens for each parameter (Hoffmann et al., 2022), at six FLOPs for each pair of them.
parameters = math.sqrt(max_flops / (6 * 20))
# A block has 12 n_embd^2 parameters, and the depth grows from 3 at a width of 64 to 16 at 768.
width = (parameters * 5.3 / 12) ** (3 / 8)
head_size = 16 if width < 128 else 32 if width < 384 else 64
n_head = max(1, round(width / head_size))
n_embd = n_head * head_size
n_layer = max(1, round(width ** (2 / 3) / 5.3))
mlp_width = head_size * round(8 / 3 * n_head)
block_size = min(max(nearest_power_of_two(n_embd), 64), 1024)
qk_norm = True
embedding_init_std = 0.3

# The batch and the rate follow the power laws of DeepSeek LLM (Bi et al., 2024).
sequences = nearest_power_of_two(0.292 * max_flops**0.3271 / block_size)
batch_size = min(sequences, 32, 2**14 // block_size)
gradient_accumulation_steps = sequences // batch_size
optimizer = "muon"
muon_learning_rate = float(f"{0.3118 * max_flops**-0.125:.2g}")
learning_rate = 2 * muon_learning_rate  # of the embeddings, the output layer and the gains
muon_momentum = 0.9
weight_decay = 0.05
lr_schedule = "wsd"
wsd_decay_fraction = 0.65
steps = 20 * parameters / (sequences * block_size)
warmup_iters = math.ceil(steps / 50)

compile = max_flops >= 1e13  # a shorter run would not earn it back
eval_interval = math.ceil(steps / 5)
eval_iters = 2**16 // (batch_size * block_size)  # as many tokens at every size
log_interval = 10
