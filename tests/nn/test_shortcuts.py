"""The CPU's RMSNorm, attention and last block, each against the plain way."""

import pytest
import torch
import torch.nn.functional as F
from own_models import model_file
from small_models import loss_and_gradients, make, our_loss, random_batch

from nanobst.nn import attention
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


@pytest.mark.parametrize(
    "keys", [{}, dict(arch="gpt2"), dict(arch="speedrun", n_kv_head=1, token_shift=True)]
)
def test_a_last_block_that_skips_the_prompts_changes_no_gradient(keys):
    model, batch, widths = make(**keys), random_batch(0), []
    batch.scored[:, :5] = False
    model.encoder.blocks[-1].mlp.register_forward_hook(lambda _, x, __: widths.append(x[0].size(1)))
    fast = loss_and_gradients(model, our_loss(model, batch))
    model.checked["skips prompts"] = False
    torch.testing.assert_close(fast, loss_and_gradients(model, our_loss(model, batch)))
    assert widths[0] <= widths[1] - 5


def test_a_model_that_may_read_its_prompts_states_skips_none(tmp_path):
    mixing = """
class Mine(GPT):
    skips_prompts = True
    def __init__(self, config):
        super().__init__(config)
        self.gate = torch.nn.Parameter(torch.zeros(1))
    def encode(self, *given, **more):
        states = super().encode(*given, **more)
        return states + self.gate * states.cumsum(1)
"""
    for source in mixing, "class Mine(GPT): pass":
        assert not make(model=str(model_file(tmp_path, source))).checked.get("skips prompts")
    assert not make(arch="examples/arch_looped.py").checked.get("skips prompts")


def test_a_mask_with_one_row_holds_for_every_query():
    q, k, v = torch.randn(3, 2, 2, 5, 4)
    hides_last = torch.tensor([0, 0, 0, 0, -torch.inf]).expand(2, 1, 1, 5)
    found = attention.self_attention(q, k, v, attention.Layout(None, hides_last, False), None, 0.0)
    torch.testing.assert_close(
        found, F.scaled_dot_product_attention(q, k[:, :, :4], v[:, :, :4]).transpose(1, 2)
    )
