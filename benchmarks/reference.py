"""The baseline: an all-pairs BST step done the way microsoft/BST describes, on our own modules.

Both encoders read whole rows. Then, a sequence at a time and a chunk of pairs at a time, the joined states go
through the head under autograd, and the gradients that collect on the states go back through the encoders.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from model_bst import BST

HeadLoss = Callable[[Tensor, Tensor, Tensor], Tensor]


def head_loss(model: BST, compile: bool) -> HeadLoss:
    def summed_loss(f: Tensor, b: Tensor, targets: Tensor) -> Tensor:
        logits = model.lm_head(model.head(f, b))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")

    return torch.compile(summed_loss, dynamic=True) if compile else summed_loss


def reference_step(model: BST, tokens: Tensor, summed_loss: HeadLoss, chunk: int) -> Tensor:
    """Forward and backward over (B, T + 1) tokens. Returns the loss."""
    config = model.config
    encoded = [model.encode(tokens), model.encode(tokens.flip(1), reverse=True).flip(1)]
    gradients: list[list[Tensor]] = [[], []]
    loss = torch.zeros((), device=tokens.device)
    for number, row in enumerate(tokens):
        f, b = (states[number].detach().requires_grad_() for states in encoded)
        i, j = torch.triu_indices(len(row), len(row), config.bst_pair_minimum_gap, device=row.device)
        eos_so_far = (row == config.eos_id).cumsum(0)
        valid = (i >= config.context_length) & (eos_so_far[i] == eos_so_far[j - 1])
        i, j = i[valid], j[valid]
        targets = torch.stack([row[i + 1], row[j - 1]], dim=1)
        targets[j - i == 1] = config.eos_id
        for some_i, some_j, wanted in zip(i.split(chunk), j.split(chunk), targets.split(chunk), strict=True):
            part = summed_loss(f.index_select(0, some_i), b.index_select(0, some_j), wanted)
            part = part / (2 * len(i) * len(tokens))
            part.backward()
            loss += part.detach()
        for collected, states in zip(gradients, (f, b), strict=True):
            assert states.grad is not None
            collected.append(states.grad)
    torch.autograd.backward(encoded, [torch.stack(collected) for collected in gradients])
    return loss
