"""How the second release chose its fused losses, for copies of its model files.

Each runs on small random stand-ins on the CPU, so that neither the real weights nor their sharding matter.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanobst.batch import Pairs
from nanobst.config import Config
from nanobst.fast import check
from nanobst.fast.pair_loss import pair_cross_entropy
from nanobst.language_model import LanguageModel
from nanobst.nn import norms
from nanobst.nn.output_layer import OutputLayer

ROWS, VOCABULARY = 8, 16
SCALES = (0.1, 1, 100)  # of the inputs: a clamp or a soft cap shows only on large ones


@contextmanager
def _apart() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        with torch.enable_grad():
            yield


def _has_hooks(layer: nn.Module) -> bool:
    return bool(
        layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    ) or "forward" in vars(layer)


def is_bare_matrix(layer: nn.Module) -> bool:
    return type(layer) in (nn.Linear, OutputLayer) and layer.bias is None and not _has_hooks(layer)


def predict_only_applies_lm_head(model: Any) -> bool:
    """Whether `predict` hands its states, or a pair head's output, to lm_head and does nothing else."""
    with _apart():
        lm_head, x = nn.Linear(4, VOCABULARY, bias=False), torch.randn(ROWS, 4) * SCALES[-1]
        stand_in = SimpleNamespace(
            config=model.config, lm_head=lm_head, head=lambda *sides: torch.stack(sides, -2)
        )
        try:
            return torch.equal(type(model).predict(stand_in, x, x), lm_head(x))
        except Exception:  # it uses something that the stand-in lacks
            return False


def head_matches_fused(head: nn.Module, config: Config) -> bool:
    """Whether `pair_cross_entropy` gives this head's loss and gradients, in training and out of it."""
    kinds = {name: type(layer) for name, layer in head.named_modules() if name}
    has_known_norm = kinds.pop("norm", nn.RMSNorm) in (
        nn.RMSNorm,
        nn.LayerNorm,
        norms.RMSNorm,
        norms.LayerNorm,
    )
    has_own_state = [*head.parameters(recurse=False), *head.buffers()]
    if kinds != {"up": nn.Linear, "down": nn.Linear} or not has_known_norm or has_own_state:
        return False
    if any(map(_has_hooks, head.modules())):
        return False
    with _apart():
        # Random weights, since at the real ones a change may not show yet: a warm start's `down` is zero.
        weights = {
            id(p): nn.Parameter(torch.randn(p.shape) * p.size(-1) ** (0.5 - p.dim() / 2))
            for p in head.parameters()
        }
        twin, config = copy.deepcopy(head, weights), replace(config, compile=False)
        try:
            return all(_agree(twin.train(on), config, scale) for on in (True, False) for scale in SCALES)
        except (RuntimeError, AttributeError):  # its layers have shapes that the fused loss cannot take
            return False


def _agree(head: Any, config: Config, scale: float) -> bool:
    lm_head = nn.Linear(config.n_embd, VOCABULARY, bias=False)
    f, b = ((scale * torch.randn(ROWS, config.n_embd)).requires_grad_() for _ in range(2))
    index, targets = torch.arange(ROWS)[:, None], torch.randint(VOCABULARY, (ROWS, 1, 1, 2))
    pairs = Pairs(index, index, targets, torch.ones(targets.shape))

    def with_gradients(loss: Tensor) -> list[Tensor]:
        return [loss, *torch.autograd.grad(loss, [f, b, *head.parameters()])]

    plain = F.cross_entropy(lm_head(head(f, b)).flatten(0, 1), targets.flatten(), reduction="sum")
    fused = pair_cross_entropy(f, b, pairs, 1.0, head.up, head.down, head.norm, lm_head, config)
    both = zip(with_gradients(plain), with_gradients(fused), strict=True)
    return all(
        (ours - theirs).norm() <= (1e-4 if scale <= 1 else 1e-2) * ours.norm() for ours, theirs in both
    )


def bst_was_fused(model: Any) -> bool:
    answers = check.answers(model)
    if __name__ not in answers:
        is_ours = type(model.head).forward.__module__ == "model_bst"
        answers[__name__] = (
            is_ours and _matches_fused_loss(model) and head_matches_fused(model.head, model.config)
        )
    return answers[__name__]


def _matches_fused_loss(model: Any) -> bool:
    return model._predict_is_plain and is_bare_matrix(model.lm_head)


# A copy of model_bst.py imports this module, and expects these members of its base class.
LanguageModel._matches_fused_loss = _matches_fused_loss  # type: ignore[attr-defined]
for _name, _method in {
    "_predict_is_plain": predict_only_applies_lm_head,
    "_fused_loss_is_right": lambda model: model._matches_fused_loss(),
}.items():
    setattr(LanguageModel, _name, _property := cached_property(_method))
    _property.__set_name__(LanguageModel, _name)
