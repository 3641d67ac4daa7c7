"""The CPU's RMSNorm and attention, and the skipping of unread positions, each against the plain way."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from small_models import loss_and_gradients, make, random_batch

import model_gpt
from nanobst.data.feed import plan_batch
from nanobst.fast import rms_norm
from nanobst.hardware import autocast
from nanobst.nn.attention import attend


@pytest.mark.parametrize("has_gain", [False, True])
@pytest.mark.parametrize("size", [1e-4, 1, 100])
def test_rms_norm_is_torchs_in_value_and_gradients(has_gain, size):
    torch.manual_seed(0)
    whole = (size * torch.randn(9, 40, 6, 24) + size).requires_grad_()
    whole.data[0, 0] = 0
    leaves = [whole, *[torch.randn(24, requires_grad=True)] * has_gain]
    x, gain, direction = whole[:, :, :4], leaves[1] if has_gain else None, torch.randn(9, 40, 4, 24)
    ours, plain = (norm(x, (24,), gain, 1e-6) for norm in (rms_norm.rms_norm, F.rms_norm))
    assert "RMSNorm" in type(ours.grad_fn).__name__
    results = ([y, *torch.autograd.grad(y, leaves, direction)] for y in (ours, plain))
    for found, expected in zip(*results, strict=True):
        assert ((found - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all()


def with_prompts(model, eos_rate=0.0):
    """Inputs as the feed plans them and as they are without it. Only columns 4 to 7 are scored."""
    batch = random_batch(1, eos_rate=eos_rate)
    batch.scored[:, :4] = batch.scored[:, 8:] = batch.scored[1, 4] = False
    return [plan_batch(model, batch, np.arange(4), trim=trim)[1] for trim in (True, False)]


def assert_same_loss(model, fed, plain):
    torch.testing.assert_close(*(loss_and_gradients(model, model(x, 0.1)) for x in (fed, plain)))
    torch.testing.assert_close(model.measure(fed), model.measure(plain))


@pytest.mark.parametrize("eos_rate", [0, 0.2])
@pytest.mark.parametrize(
    "keys",
    [{}, dict(arch="gpt2", bias=True), dict(n_kv_head=2, qk_norm=True, token_shift=True), dict(n_layer=1)]
    + [dict(context_length=2)],
)
def test_skipping_changes_no_loss_or_gradient(monkeypatch, keys, eos_rate):
    model, lengths, usual = make(**keys), [], model_gpt.MLP.forward
    fed, plain = with_prompts(model, eos_rate)
    assert_same_loss(model, fed, plain)

    def noted(self, x):
        lengths.append(x.size(1))
        return usual(self, x)

    noted.__module__ = "model_gpt"
    monkeypatch.setattr(model_gpt.MLP, "forward", noted)
    with autocast(torch.device("cpu"), torch.bfloat16):
        assert model(fed).item() == pytest.approx(model(plain).item(), rel=0.02)
    layers = model.config.n_layer
    assert lengths == [8] * (layers - 1) + [4] + [10] * layers


def test_nothing_is_skipped_if_an_edited_block_mixes_positions(monkeypatch):
    def mixing(self, x):
        return self.down(model_gpt.swiglu(self.up(x.cumsum(dim=1))))

    mixing.__module__ = "model_gpt"  # as if that file had been edited
    monkeypatch.setattr(model_gpt.MLP, "forward", mixing)
    assert_same_loss(model := make(), *with_prompts(model))


def test_a_hook_sees_every_position():
    model, lengths = make(), []
    model.encoder.blocks[-1].register_forward_hook(lambda _, given, x: lengths.append(x.size(1)))
    model(with_prompts(model)[0])
    assert lengths == [10]


@pytest.mark.parametrize("length", [5, 39])
def test_attention_by_matrix_products_is_torchs(length):
    torch.manual_seed(0)
    q, k, v, direction = (torch.randn(32, length, 4, 16).transpose(1, 2).requires_grad_() for _ in range(4))
    ours, plain = attend(q, k, v, None, 0.0), F.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert type(ours.grad_fn) is not type(plain.grad_fn)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, (q, k, v), direction)] for y in (ours, plain)))
