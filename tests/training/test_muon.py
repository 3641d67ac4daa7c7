"""Our batched Muon against the definition, one matrix at a time in float64."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from nanobst.training import optimizers


def plain_update(x):
    x = x.double() / x.double().norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return (0.2 * max(x.shape) ** 0.5 * x).float()


def update_and_flops(gradients, on_gram):
    weights = [torch.nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    muon = optimizers.BatchedMuon([{"params": weights, "on_gram": on_gram}], lr=1.0)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad, muon.state[weight] = gradient, {"momentum_buffer": torch.zeros_like(weight)}
    with FlopCounterMode(display=False) as counter:
        muon.step()
    return [-weight.detach() for weight in weights], counter.get_total_flops()


@pytest.mark.parametrize("shape", [(192, 64), (32, 200), (48, 48)])
def test_both_forms_give_the_definitions_update(shape, monkeypatch):
    monkeypatch.setattr(optimizers, "has_fast_bfloat16", lambda _: False)
    full = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    gradients = [full, 1e-3 * full[:, :2] @ full[:2], full * torch.logspace(0, -5, shape[1])]
    (usual, usual_flops), (on_gram, gram_flops) = (update_and_flops(gradients, on) for on in (False, True))
    for gradient, *updates in zip(gradients, usual, on_gram, strict=True):
        expected = plain_update(gradient)
        assert all((update - expected).norm() < 0.01 * expected.norm() for update in updates)
    assert gram_flops == usual_flops if shape[0] == shape[1] else gram_flops < 0.7 * usual_flops


def test_bfloat16_never_takes_the_gram_form(monkeypatch):
    monkeypatch.setattr(optimizers, "has_fast_bfloat16", lambda _: True)
    gradients = [torch.randn(8, 32, generator=torch.Generator().manual_seed(0))]
    torch.testing.assert_close(*(update_and_flops(gradients, on) for on in (False, True)), rtol=0, atol=0)
