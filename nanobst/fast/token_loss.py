"""The next-token loss, a chunk of rows at a time. Each chunk runs forward and backward at once and is then
forgotten, so memory is that of one chunk however many tokens there are.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanobst.hardware import compute_dtype
from nanobst.nn.chunked import WithGradients, rows_per_chunk
from nanobst.nn.flop_counter import is_counting

VOCABULARY_MULTIPLE = 64
_LARGE_VOCABULARY = 2**13


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def of_any_length(tensors: list[Tensor]) -> list[Tensor]:
    """One compiled graph then serves every chunk, and none is padded."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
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
            part, d_logits = step(logits_of(rows, w, len(weight)), wanted, share)
            loss += part
            d_x.append(d_logits @ w)
            d_weight = (d_logits.T @ rows).float() if d_weight is None else d_weight.add_(d_logits.T @ rows)
            del d_logits  # before the next chunk's logits are made
    if len(w) > len(weight):  # autograd adds a tied embedding's gradient in place, but not into a slice
        d_weight = d_weight[: len(weight)]
    return WithGradients.apply(loss, [torch.cat(d_x), d_weight], x, weight)
