# GPT-2 124M on OpenWebText, for eight GPUs. Run `python data/openwebtext/prepare.py` first.
out_dir = "out-gpt2"
dataset = "openwebtext"
wandb_run_name = "gpt2-124M"

arch = "gpt2"
n_layer = 12
n_head = 12
n_embd = 768
block_size = 1024
vocab_size = 50304  # 50,257 padded to a multiple of 64, which GPUs multiply faster

# 480 sequences, about half a million tokens, a step
batch_size = 12
gradient_accumulation_steps = 40
max_iters = 600000
lr_decay_iters = 600000

eval_interval = 1000
eval_iters = 200
log_interval = 10
save_recovery_checkpoint = 250
