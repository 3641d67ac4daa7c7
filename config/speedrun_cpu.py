# config/text_cpu.py's job, for less time: --dataset=my_text.txt. docs/findings.md has the figures.
out_dir = "out-speedrun-cpu"
dataset = "shakespeare_char"

arch = "speedrun"
n_layer = 4
n_head = 2
n_embd = 128
mlp_width = 256
block_size = 128
qk_norm = True
embedding_init_std = 0.3
residual_init_std = 0.0

optimizer = "muon"
learning_rate = 4e-2  # of the gains and the convolutions
muon_learning_rate = 1e-2
embedding_learning_rate = 0.1
output_learning_rate = 6e-3
beta1 = 0.6  # these momenta suit a few hundred steps
muon_momentum = 0.7
muon_on_gram = True
weight_decay = 0.05
batch_size = 16
gradient_accumulation_steps = 1
lr_schedule = "wsd"
wsd_decay_fraction = 0.65
warmup_iters = 3
max_iters = 290  # the schedule ends wherever this does
compile = False

eval_interval = 100
eval_iters = 12
log_interval = 10
