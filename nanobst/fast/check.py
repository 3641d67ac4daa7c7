"""The one check: a faster way to compute something is used only if it gives what the model's definition gives.

Both are run once, on the first rows that come by, and the answer is kept for that model.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from nanobst.batch import Pairs, PlannedPairs
from nanobst.errors import say
from nanobst.fast import tiles

FUSED, ONE_HEAD_PASS = "fused loss", "both tokens from one pass of the head"
FUSED_BESIDE_PAIRS = "fused next-token loss"
CHECKED_ROWS = 48
Loss = Callable[..., Tensor]
_ANSWERS: weakref.WeakKeyDictionary[Any, dict[Any, bool]] = weakref.WeakKeyDictionary()


def answers(model: Any) -> dict[Any, bool]:
    """What has been checked for this model so far."""
    return _ANSWERS.setdefault(model, {})


def agree(fast: Tensor, plain: Tensor, tolerance: float) -> bool:
    """Up to a relative error. A model that has diverged agrees with anything."""
    if fast.shape != plain.shape:
        return False
    return bool(
        (fast - plain).float().norm() <= tolerance * plain.float().norm() or not plain.isfinite().all()
    )


def uncompiled(compile: bool) -> AbstractContextManager:
    """Checks, validation and sampling are brief and have their own shapes: compiling them costs more than it saves."""
    return torch.compiler.set_stance("force_eager") if compile else nullcontext()


@contextmanager
def rehearsal(model: Any) -> Iterator[None]:
    """Inside, the model runs uncompiled. Afterwards its buffers, attributes and random state are as they were."""
    device = next(model.parameters()).device
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    buffers = [(name, buffer.clone()) for name, buffer in model.named_buffers()]
    try:
        with (
            uncompiled(model.config.compile),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
        ):
            yield
    finally:
        for module, before in attributes:
            vars(module).update(before)
        for name, before in buffers:
            model.get_buffer(name).data = before


def token_loss(model: Any, fused: Loss, plain: Loss, x: Tensor, targets: Tensor) -> bool:
    """Whether `fused(x, targets, weights)` may stand in for `plain`."""
    is_joint = model.reads_both_ways and hasattr(model, "pair_loss")  # its `predict` is a BST's
    name, home = (FUSED_BESIDE_PAIRS, "model_bst") if is_joint else (FUSED, plain.__module__)
    if (answer := answers(model).get((name, model.training, torch.is_grad_enabled()))) is not None:
        return answer
    some = _spread(len(x), x.device)
    rest = targets[some], torch.ones(len(some), device=x.device)
    unchanged = is_unchanged([model.predict, model.lm_head], home)
    return _decide(model, name, unchanged, fused, plain, [x[some]], rest)


def pair_loss(
    model: Any, name: str, fast: Loss, plain: Loss, home: str, f: Tensor, b: Tensor, pairs: Pairs
) -> bool:
    """Whether `fast(f, b, pairs, scale)` may stand in for `plain`, which runs the definition in the module `home`."""
    if (answer := answers(model).get((name, model.training, torch.is_grad_enabled()))) is not None:
        return answer
    skipped = [model.tell_gap, model.lm_head, *model.head.modules()] if name == FUSED else []
    unchanged = is_unchanged([model.predict, *skipped], home)
    if isinstance(f, FakeTensor):
        return unchanged
    if pairs.prefix.size(1) > 1:
        pairs = tiles.singly(pairs, pairs.weights.any(dim=-1))
    some = _spread(len(pairs.prefix), f.device)
    index = torch.arange(len(some), device=f.device)[:, None]
    few = PlannedPairs(index, index, pairs.targets[some], (pairs.weights[some] > 0).float())
    few.gaps = None if (gaps := getattr(pairs, "gaps", None)) is None else gaps[some]
    states = [f[pairs.prefix[some, 0]], b[pairs.suffix[some, 0]]]
    return _decide(model, name, unchanged, fast, plain, states, (few, 1.0))


def _spread(count: int, device: torch.device) -> Tensor:
    return torch.arange(0, count, max(1, count // CHECKED_ROWS), device=device)


def is_unchanged(parts: Sequence[Any], home: str) -> bool:
    """An override or a hook from another file than the loss may differ only later on, so it is never skipped."""
    layers = [part for part in parts if isinstance(part, nn.Module)]
    functions = [part.forward if isinstance(part, nn.Module) else part for part in parts]
    files = {getattr(function, "__module__", "").partition(".")[0] for function in functions}
    has_hooks = any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)
    return files <= {home.partition(".")[0], "torch", "nanobst"} and not has_hooks


def _decide(
    model: Any, name: str, unchanged: bool, fast: Loss, plain: Loss, states: list[Tensor], rest: Any
) -> bool:
    if isinstance(states[0], FakeTensor) or not len(states[0]):  # there are no numbers to compare
        return unchanged
    answer = unchanged and _same_loss(model, fast, plain, states, rest)
    answers(model)[name, model.training, torch.is_grad_enabled()] = answer
    if not answer and name == FUSED and model.training and torch.is_grad_enabled():
        say("this model's last layers differ from the fused loss, so they run in chunks under autograd")
    return answer


def _same_loss(model: Any, fast: Loss, plain: Loss, states: list[Tensor], rest: Any) -> bool:
    """In value and in every gradient. A clamp or a soft cap shows only on large states or large logits."""
    output = next(model.lm_head.parameters())

    def results(loss: Loss, state_scale: float) -> list[Tensor | None]:
        leaves = [x.detach().to(output.dtype).requires_grad_(x.requires_grad) for x in states]
        value = loss(*(x * state_scale for x in leaves), *rest)
        leaves = [x for x in (*leaves, *model.parameters()) if x.requires_grad]
        return [
            value,
            *(torch.autograd.grad(value, leaves, allow_unused=True) if value.requires_grad else ()),
        ]

    def alike(state_scale: float, tolerance: float) -> bool:
        tolerance = max(tolerance, 20 * torch.finfo(output.dtype).eps)
        both = zip(results(fast, state_scale), results(plain, state_scale), strict=True)
        return all(x is y if x is None or y is None else agree(x, y, tolerance) for x, y in both)

    with (
        rehearsal(model),
        _disable_current_modes(),
        exact_products(output.device),
        _random_last_layers(model),
    ):
        try:
            if not (alike(1, 1e-4) and alike(100, 1e-2)):
                return False
            output.data = output.data * 64
            return alike(1, 1e-2)
        except (AttributeError, RuntimeError, TypeError, ValueError):  # it lacks a layer that `fast` reads
            return False


@contextmanager
def exact_products(device: torch.device) -> Iterator[None]:
    usual = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(usual)


@contextmanager
def _random_last_layers(model: Any) -> Iterator[None]:
    """At the real weights a change may not show yet, as in a layer that starts at zero."""
    layers = [model.lm_head, *([model.head] if hasattr(model, "pair_loss") else [])]
    real = {p: p.data for layer in layers for p in layer.parameters() if type(p) is nn.Parameter and p.dim()}
    generator = torch.Generator().manual_seed(0)
    try:
        for p in real:  # a large matrix repeats some rows, since drawing them all is slow
            drawn = torch.randn(min(len(p), 1021), *p.shape[1:], generator=generator) / p[0].numel() ** 0.5
            p.data = drawn.to(p)[torch.arange(len(p)) % len(drawn)]
        yield
    finally:
        for p, data in real.items():
            p.data = data
