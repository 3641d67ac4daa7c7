"""A small model with large weights, and a batch with every kind of row."""

from dataclasses import replace

import numpy as np
import torch

from nanobst.batch import Batch
from nanobst.config import Config
from nanobst.models import build_model

SMALL = Config(
    vocab_size=11, eos_id=0, n_layer=2, n_head=4, n_embd=16, block_size=10, init_std=0.3, compile=False
)
LEAN = dict(
    use_bst=True, bst_told_gaps=3, bst_backward_layers=1, bst_head_width=12, bst_whole_edge_pairs=False,
    bst_inner_pair_share=0.6, bst_backward_pair_share=0.5, bst_open_goal_share=0.7, bst_pairs_per_token=2,
)  # fmt: skip


def random_batch(seed, rows=4, length=10, eos_rate=0.15):
    """Whole, cut and padded documents, and a row with a prompt."""
    draw = np.random.default_rng(seed)
    tokens = draw.integers(1, 11, (rows, length + 1)) * (draw.random((rows, length + 1)) >= eos_rate)
    scored = np.ones((rows, length), bool)
    if eos_rate:
        scored[0, :2] = scored[0, -2:] = tokens[0, -3:] = 0
    return Batch(torch.from_numpy(tokens), torch.from_numpy(scored))


def make(**keys):
    model = build_model(replace(SMALL, **keys))
    generator = torch.Generator().manual_seed(0)
    for p in model.parameters():  # so that gains and biases matter
        p.data += 0.1 * torch.randn(p.shape, generator=generator)
    return model


def loss_and_gradients(model, loss):
    return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))


def our_loss(model, batch):
    inputs = model.plan(batch, np.arange(len(batch.tokens)))
    return model(inputs, 1 / inputs.count)


def is_fused(model):
    return model.checked.get("fused pairs" if model.reads_both_ways else "fused tokens", False)
