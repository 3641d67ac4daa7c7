"""For objectives that look beyond the next token: which later tokens count, and what a model drafts from."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanobst.batch import Inputs
from nanobst.nn.attention import attend_to_any


def shifted(x: Tensor, k: int) -> Tensor:
    """(B, T, ...) in which position t holds what t + k did. The last k positions hold zeros."""
    return torch.cat([x[:, k:], torch.zeros_like(x[:, :k])], dim=1)


def reaches(inputs: Inputs, k: int, eos_id: int, wanted: Tensor) -> Tensor:
    """(B, T): position t + k is `wanted`, and none of the tokens t + 1 to t + k is an EOS."""
    eos_so_far = (inputs.tokens[:, :-1] == eos_id).cumsum(dim=1)
    return shifted(wanted, k) & (shifted(eos_so_far, k) == eos_so_far)


@contextmanager
def held_still(layer: nn.Module) -> Iterator[None]:
    """What is computed inside sends no gradient to this layer's weights."""
    trained = [p.requires_grad_(False) for p in layer.parameters() if p.requires_grad]
    try:
        yield
    finally:
        for p in trained:
            p.requires_grad_()


class RewindingCache:
    """One block's LayerCache for one text. Setting `length` lower forgets the positions after it."""

    def __init__(self) -> None:
        self.length = 0  # of the text before the new positions
        self.memory: dict[str, Tensor] = {}  # each (..., positions, W)

    def keep(self, name: str, x: Tensor) -> None:
        self.memory[name] = (
            torch.cat([self.memory[name][..., : self.length, :], x], dim=-2) if self.length else x
        )

    def recall(self, name: str, count: int = 1) -> Tensor | None:
        return (
            F.pad(self.memory[name][:, : self.length], (0, 0, count, 0))[:, -count:] if self.length else None
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.keep("keys and values", torch.stack([k, v]))
        keys, values = self.memory["keys and values"]
        index = torch.arange(keys.size(2), device=q.device)
        return attend_to_any(q, keys, values, index <= index[self.length :, None])


@dataclass
class Past:
    """One text as far as it is known. The model has read its first N tokens, and at least one more follows."""

    tokens: list[int]  # each drafted token is appended before the next one's logits are asked for
    states: Tensor  # (1, N, C) after the last norm
    below_last_block: Tensor  # (1, N, C) the input of the encoder's last block
    # The model's own caches.
    caches: dict[int, RewindingCache] = field(default_factory=lambda: defaultdict(RewindingCache))
