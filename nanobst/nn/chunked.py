"""Any loss, a chunk of rows at a time under plain autograd, in the memory of one chunk."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LOGITS_PER_CHUNK = {"cpu": 2**26, "other": 2**29}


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
        losses.append(F.cross_entropy(logits, wanted, reduction="none"))
        right.append(logits.argmax(dim=1) == wanted)
    return torch.cat(losses), torch.cat(right)
