"""Losses that never hold all their logits. Each chunk of rows runs forward and backward at once and is then
forgotten, so memory is that of one chunk however many tokens there are.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanobst.nn.flop_counter import is_counting
from nanobst.nn.layers import compute_dtype

LOGITS_PER_CHUNK = {"cpu": 2**26, "other": 2**29}
VOCABULARY_MULTIPLE = 64
_LARGE_VOCABULARY = 2**13


def rows_per_chunk(x: Tensor, vocab_size: int) -> int:
    """How many rows of logits to hold at once on x's device."""
    return max(1, LOGITS_PER_CHUNK["cpu" if x.is_cpu else "other"] // vocab_size)


class WithGradients(torch.autograd.Function):
    """Join a loss whose gradients are already known to the autograd graph."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # scaled in place, so they serve one backward pass only
        return None, None, *(gradient.mul_(upstream) for gradient in gradients)


def sum_in_chunks(
    model: nn.Module,
    loss: Callable[..., Tensor],
    rows: Sequence[Tensor],
    size: int,
    whole: Sequence[Tensor] = (),
) -> Tensor:
    """The sum of `loss(*whole, *chunk)` over the chunks of `size` rows of each tensor in `rows`.

    `loss` may use any parameter of `model`. Every other tensor that needs a gradient must be one of its arguments.
    """
    chunks = zip(*(tensor.split(size) for tensor in rows), strict=True)
    if not torch.is_grad_enabled():
        return torch.stack([loss(*whole, *chunk).float().sum() for chunk in chunks]).sum()

    inputs = [*rows, *whole, *model.parameters()]
    total, gradients = torch.zeros((), device=rows[0].device), dict[int, Tensor]()  # by place in `inputs`
    for number, chunk in enumerate(chunks):
        cut = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in (*chunk, *whole)]
        views = [leaf.view_as(leaf) for leaf in cut]  # torch's FLOP counter fails if a module is given a leaf
        part = loss(*views[len(rows) :], *views[: len(rows)]).float().sum()
        total += part.detach()
        if not part.requires_grad:  # all that it depends on is frozen
            continue
        leaves = {place: leaf for place, leaf in enumerate(cut + inputs[len(cut) :]) if leaf.requires_grad}
        for place, gradient in zip(
            leaves, torch.autograd.grad(part, [*leaves.values()], allow_unused=True), strict=True
        ):
            if gradient is not None:
                if place not in gradients:  # float32, since thousands of chunks may add up here
                    gradients[place] = torch.zeros_like(inputs[place], dtype=torch.float32)
                own = slice(number * size, (number + 1) * size) if place < len(rows) else ...
                gradients[place][own] += gradient
    return WithGradients.apply(total, list(gradients.values()), *(inputs[place] for place in gradients))


def _cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return (F.cross_entropy(logits.float(), targets, reduction="none") * weights).sum()


def cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor, compile: bool) -> Tensor:
    """The weighted sum over (N, V) logits."""
    if compile:
        return compiled(_cross_entropy)(*of_any_length([logits, targets, weights]))
    return _cross_entropy(logits, targets, weights)


@torch.no_grad()
def score_predictions(
    predict: Callable[[Tensor], Tensor], x: Tensor, targets: Tensor, vocab_size: int
) -> tuple[Tensor, Tensor]:
    """For x (N, C): each target's cross-entropy, and whether it was the top choice. `predict` runs in float32."""
    losses, right, size = [], [], rows_per_chunk(x, vocab_size)
    for rows, wanted in zip(x.split(size), targets.split(size), strict=True):
        rows = rows.float() if torch.is_autocast_enabled(x.device.type) else rows
        with torch.autocast(x.device.type, enabled=False):
            logits = predict(rows).float()
        losses.append(F.cross_entropy(logits, wanted.clamp(max=vocab_size - 1), reduction="none"))
        right.append(logits.argmax(dim=1) == wanted)
    return torch.cat(losses), torch.cat(right)


# ---- The fused next-token loss, whose backward pass is written by hand


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def of_any_length(tensors: list[Tensor], dim: int = 0) -> list[Tensor]:
    """One compiled graph then serves every chunk, and none is padded."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensors


def padded_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """(V, C) in `dtype`, with rows of zeros to make V round.

    The fast 16-bit kernels need that. In float32, long rows of logits are written faster if each starts a cache line.
    """
    gains = dtype.itemsize == 2 or len(weight) >= _LARGE_VOCABULARY
    spare = -len(weight) % VOCABULARY_MULTIPLE if gains and not is_counting() else 0  # padding is not charged
    return F.pad(weight.to(dtype), (0, 0, 0, spare)) if spare else weight.to(dtype)


def padded_logits(x: Tensor, aligned: Tensor, vocab_size: int) -> Tensor:
    """The added rows get no probability, and so no gradient."""
    logits = x @ aligned.T
    if len(aligned) > vocab_size:  # compiled, even an empty slice would be tested for at every logit
        logits[:, vocab_size:] = -torch.inf
    return logits


def _spaced_logits(x: Tensor, weight: Tensor, vocab_size: int) -> Tensor:
    """The speed of `padded_weight` in float32 with no copy of the weight: the logits' rows are only spaced apart."""
    wide = x.new_empty(len(x), vocab_size + -vocab_size % VOCABULARY_MULTIPLE)
    return torch.mm(x, weight.T, out=wide[:, :vocab_size])


def cross_entropy_and_gradient(logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted sum of N cross-entropies, and its gradient in the (N, V) logits, which may be overwritten."""
    targets, weights = targets.long()[:, None], weights[:, None]
    top = logits.amax(dim=1, keepdim=True).float()
    target_logits = logits.gather(1, targets).float()
    exps = logits.to(torch.float32, copy=torch.compiler.is_compiling()).sub_(top).exp_()
    total = exps.sum(dim=1, keepdim=True)
    loss = ((top + total.log() - target_logits) * weights).sum()
    gradient = exps.mul_(weights / total).to(logits.dtype)
    at_target = ((target_logits - top).exp() / total - 1) * weights
    return loss, gradient.scatter_(1, targets, at_target.to(logits.dtype))


def linear_cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, weights: Tensor, compile: bool
) -> Tensor:
    """sum(weights * cross_entropy(x @ weight.T, targets)) for x (N, C), without the (N, V) logits."""
    step = compiled(cross_entropy_and_gradient) if compile else cross_entropy_and_gradient
    dtype, chunks = compute_dtype(x), max(1, -(-len(x) // rows_per_chunk(x, len(weight))))
    is_spaced = x.is_cpu and dtype == torch.float32 and len(weight) >= _LARGE_VOCABULARY
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        w, logits_of = (
            (weight.to(dtype), _spaced_logits) if is_spaced else (padded_weight(weight, dtype), padded_logits)
        )
        loss, d_x = torch.zeros((), device=x.device), []
        d_weight: Any = None
        for rows, wanted, share in zip(
            *(t.chunk(chunks) for t in (x.to(dtype), targets, weights)), strict=True
        ):
            chunk = [logits_of(rows, w, len(weight)), wanted, share]
            # On a CPU, each batch of prompts and answers has a width of its own.
            part, d_logits = step(*of_any_length(chunk) if compile and x.is_cpu else chunk)
            loss += part
            d_x.append(d_logits @ w)
            d_weight = (d_logits.T @ rows).float() if d_weight is None else d_weight.add_(d_logits.T @ rows)
            del chunk, d_logits  # before the next chunk's logits are made
    if len(w) > len(weight):  # autograd adds a tied embedding's gradient in place, but not into a slice
        d_weight = d_weight[: len(weight)]
    return WithGradients.apply(loss, [torch.cat(d_x), d_weight], x, weight)
