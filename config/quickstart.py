# Find the path from the centre of a star graph to a tip, in under a minute on a laptop.
# A BST learns it, as do --model=nextlat and --model=mtp. With --model=gpt, the first step stays a guess.
# Expect 50% for about 200 steps, and then a jump.
from typing import Any

from nanobst.errors import say

out_dir = "out-quickstart"
dataset = "stargraph"
stargraph_degree = 2
stargraph_path_length = 5
stargraph_max_nodes = 10
stargraph_path_curriculum = 200 * 64  # every model starts on nearer goals

model = "bst"
bst_backward_layers = 1  # it reads only the path
bst_head_width = 128
nextlat_horizon = 3
mtp_horizon = 3
n_layer = 5
n_head = 2
n_embd = 64
mlp_width = 64  # attention does the work here
qk_norm = True
token_shift = True  # an edge's two nodes arrive together; without this, small models get stuck
rope_base = 1e20  # most channels hardly turn, so a node is found at any distance
residual_init_std = 0.02

optimizer = "muon"
learning_rate = 1e-2
muon_learning_rate = 3e-3
muon_momentum = 0.9
lr_schedule = "wsd"
wsd_decay_fraction = 0.6
warmup_iters = 0
batch_size = 64
gradient_accumulation_steps = 1
max_iters = 600
early_stopping_accuracy = 0.99
compile = False

eval_interval = 50
eval_iters = 16
log_interval = 50
print_samples = True


class Conclusion:
    def on_train_end(self, step: int, model: Any, metrics: Any, **_: Any) -> None:
        if model.config.dataset != "stargraph":
            return
        say(
            f"After {step} steps, {model.config.model_name} finds the path in {metrics['val_accuracy']:.1%} of graphs "
            f"that it never saw, where guessing the arm finds {1 / model.config.stargraph_degree:.0%}."
        )


callbacks = [Conclusion()]
