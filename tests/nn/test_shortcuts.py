"""The CPU's RMSNorm and attention, each against the plain way."""

import pytest
import torch
import torch.nn.functional as F

from nanobst.nn.attention import attend
from nanobst.nn.layers import rms_norm


@pytest.mark.parametrize("has_gain", [False, True])
@pytest.mark.parametrize("size", [1e-4, 1, 100])
def test_rms_norm_is_torchs_in_value_and_gradients(has_gain, size):
    torch.manual_seed(0)
    whole = (size * torch.randn(9, 40, 6, 24) + size).requires_grad_()
    whole.data[0, 0] = 0
    leaves = [whole, *[torch.randn(24, requires_grad=True)] * has_gain]
    x, gain, direction = whole[:, :, :4], leaves[1] if has_gain else None, torch.randn(9, 40, 4, 24)
    ours, plain = (norm(x, (24,), gain, 1e-6) for norm in (rms_norm, F.rms_norm))
    assert "RMSNorm" in type(ours.grad_fn).__name__
    results = ([y, *torch.autograd.grad(y, leaves, direction)] for y in (ours, plain))
    for found, expected in zip(*results, strict=True):
        assert ((found - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all()


@pytest.mark.parametrize("length", [5, 39])
def test_attention_by_matrix_products_is_torchs(length):
    torch.manual_seed(0)
    q, k, v, direction = (torch.randn(32, length, 4, 16).transpose(1, 2).requires_grad_() for _ in range(4))
    ours, plain = attend(q, k, v, None, 0.0), F.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert type(ours.grad_fn) is not type(plain.grad_fn)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, (q, k, v), direction)] for y in (ours, plain)))
