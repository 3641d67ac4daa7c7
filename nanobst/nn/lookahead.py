"""For objectives that look beyond the next token: which later tokens count, and what a model drafts from."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nanobst.batch import Inputs
from nanobst.nn.attention import attend_to_any


def shifted(x: Tensor, k: int) -> Tensor:
    """(B, T, ...) in which position t holds what t + k did. The last k positions hold zeros."""
    return torch.cat([x[:, k:], torch.zeros_like(x[:, :k])], dim=1)


def reaches(inputs: Inputs, k: int, eos_id: int, wanted: Tensor) -> Tensor:
    """(B, T): position t + k is `wanted`, and none of the tokens t + 1 to t + k is an EOS."""
    eos_so_far = (inputs.tokens[:, :-1] == eos_id).cumsum(dim=1)
    return shifted(wanted, k) & (shifted(eos_so_far, k) == eos_so_far)


class RewindingCache:
    """The keys and values of one block for one text. Setting `length` lower forgets the positions after it."""

    def __init__(self) -> None:
        self.length, self.memory = 0, torch.empty(0)  # (2, 1, kv_heads, positions, D)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        start, new = self.length, torch.stack([k, v])
        self.memory = torch.cat([self.memory[:, :, :, :start], new], dim=3) if start else new
        self.length = self.memory.size(3)
        index = torch.arange(self.length, device=q.device)
        keys, values = self.memory
        return attend_to_any(q, keys, values, index <= index[start:, None])


@dataclass
class Past:
    """One text as far as it is known. The model has read its first N tokens, and at least one more follows."""

    tokens: list[int]  # each drafted token is appended before the next one's logits are asked for
    states: Tensor  # (1, N, C) after the last norm
    below_last_block: Tensor  # (1, N, C) the input of the encoder's last block
    # The model's own caches.
    caches: dict[int, RewindingCache] = field(default_factory=lambda: defaultdict(RewindingCache))
