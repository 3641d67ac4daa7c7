# Fine-tune GPT-2 (124M) on Tiny Shakespeare, in steps small enough for a CPU. Needs the `hub` extra.
# On a GPU add: --init_from=gpt2-xl --block_size=1024 --batch_size=1 --gradient_accumulation_steps=32
out_dir = "out-shakespeare"
init_from = "gpt2"  # brings the shape and the tokenizer
dataset = "shakespeare"

block_size = 256  # crops GPT-2's 1024 positions
batch_size = 2
gradient_accumulation_steps = 1
max_iters = 20
learning_rate = 5e-5
decay_lr = False
compile = False  # it would take longer than these few steps

eval_interval = 10
eval_iters = 10
