"""Losses and gradient norms that microsoft/BST gives for a fixed set of weights."""

import numpy as np
import pytest
import torch

from nanobst.batch import Batch
from nanobst.config import Config
from nanobst.models import build_model

TOKENS = torch.tensor([[0, 3, 7, 1, 9, 0, 4, 4, 11, 2, 6, 0], [0, 5, 8, 2, 10, 1, 7, 3, 9, 6, 11, 0]])
# The weights are drawn in the sorted order of the reference's names.
REFERENCE_NAMES = {
    "forward_encoder": "encoder.transformer_f",
    "backward_encoder": "encoder.transformer_b",
    "attn_norm": "ln_1",
    "mlp_norm": "ln_2",
    "qkv": "c_attn",
    "out": "c_proj",
}
GPT_NAMES = {"encoder": "transformer"}
BST_NAMES = {"token_embedding": "encoder.token_embedding", "lm_head": "text_head.lm_head"}
HEAD_NAMES = {"head.up": "text_head.mlp.0", "head.down": "text_head.mlp.2", "head.norm": "text_head.norm"}


def reference_name(name, use_bst):
    names = REFERENCE_NAMES | (BST_NAMES if use_bst else GPT_NAMES)
    name = name.removesuffix(".weight")
    return HEAD_NAMES.get(name) or ".".join(names.get(part, part) for part in name.split("."))


@pytest.mark.parametrize("fused, chunk", [(False, 0), (True, 0), (True, 1), (True, 7), (True, 64)])
@pytest.mark.parametrize(
    "keys, pairs, loss, norm",
    [
        ({}, 36 + 66, 2.503726, 3.927371),
        ({"bst_single_gap_prediction_mode": "next_token"}, 36 + 66, 2.560515, 3.835081),
        ({"bst_pair_minimum_gap": 2, "context_length": 3}, 16 + 28, 2.561522, 5.705043),
        ({"bst_pair_minimum_gap": 2, "bst_pair_maximum_gap": 5}, 21 + 27, 2.564300, 4.073837),
        ({"use_bst": False}, None, 2.491688, 4.007977),
    ],
)
def test_known_answers(keys, pairs, loss, norm, fused, chunk):
    shape = dict(use_bst=True, vocab_size=12, eos_id=0, n_layer=2, n_head=2, n_embd=48, block_size=12)
    config = Config(
        **(shape | keys), bst_pairs_per_token=0, use_fused_kernels=fused, pair_batch_size=chunk, compile=False
    )
    model = build_model(config)
    random = np.random.RandomState(0)
    for _, p in sorted(model.named_parameters(), key=lambda item: reference_name(item[0], config.use_bst)):
        p.data = torch.tensor(0.1 * random.standard_normal(p.shape) + (p.dim() == 1), dtype=torch.float32)

    inputs = model.plan(Batch(TOKENS, torch.ones(2, 11, dtype=torch.bool)), np.arange(2))
    result = model(inputs, 1 / inputs.count)
    result.backward()

    assert inputs.tallies.get("avg_sampled_pairs") == pairs
    assert result.item() == pytest.approx(loss, abs=1e-5)
    gradient = torch.cat([p.grad.flatten() for p in model.parameters()])
    assert gradient.double().norm().item() == pytest.approx(norm, abs=1e-5)
