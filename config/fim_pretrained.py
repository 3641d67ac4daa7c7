# Teach SmolLM2-135M to fill in the middle as a `fim` GPT, by LoRA, on a CPU: --dataset=my_text.txt.
# It is the rival of config/fill_in_pretrained.py, with the same budget. Needs the `hub` extra.
out_dir = "out-fim-pretrained"
init_from = "hf:HuggingFaceTB/SmolLM2-135M"
dataset = "stories.txt"  # raw text, since the named datasets hold the ids of other tokenizers

model = "examples/lora.py"
gpt_mode = "fim"
goal_range = (4, 24)

learning_rate = 2e-3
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
