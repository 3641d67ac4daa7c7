"""What a dataset hands to a model, and what the model plans from it before a forward pass."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass
class Batch:
    """B rows of T + 1 tokens on the CPU, T <= block_size. Position i is asked for token i + 1."""

    tokens: Tensor  # (B, T + 1) int64; short rows are padded on the right with EOS
    scored: Tensor  # (B, T) bool: token i + 1 counts in the loss (prompts and padding do not)
    graded: Tensor | None = None  # (B, T) bool: token i + 1 must be right for val_accuracy; None for text


# What a model's forward returns: the scaled loss, or a dict of it as "loss" and of terms to log, scaled alike.
Loss = Tensor | dict[str, Tensor]


class Pairs(NamedTuple):
    """A batch's pairs, as n square tiles: each of a tile's s prefixes with each of its s suffixes. Often s = 1."""

    prefix: Tensor  # (n, s) int32 rows of the flattened forward states
    suffix: Tensor  # (n, s) int32 rows of the flattened backward states
    targets: Tensor  # (n, s, s, 2) int32: the next token and the previous one
    weights: Tensor  # (n, s, s, 2) float32: a sequence's add up to 1; unknown targets and unused pairs have 0


class PlannedPairs(Pairs):
    """Pairs, and what else their chooser knows. Any changed copy is plain pairs again."""

    gaps: Tensor | None = None  # (n,) int32: the j - i that the head is told, or 0
    next_only = previous_only = 0  # the list ends with this many pairs that have weight on that half alone


@dataclass
class Inputs:
    """A batch and all that was worked out from it on the host."""

    tokens: Tensor
    scored: Tensor
    graded: Tensor | None
    count: int  # terms in the summed loss: a GPT's scored tokens, or a BST's rows that have pairs
    masked: tuple[bool, ...]  # for each encoder, whether it needs a document mask
    pairs: Pairs | None = None
    tallies: dict[str, int] = field(default_factory=dict)  # totals that are logged as means per sequence
    # As `count`, for further losses with terms of their own; and the whole step's `count` over each of those.
    counts: dict[str, int] = field(default_factory=dict)
    ratios: dict[str, Tensor] = field(default_factory=dict)
    backward_positions: Tensor | None = None  # (B, S) if a BST's suffixes also end inside documents

    def scale_for(self, name: str, scale: Tensor | float) -> Tensor | float:
        """What turns the sum of `counts[name]` terms into their mean over the step, as `scale` does for `count`."""
        return scale * self.ratios.get(name, self.count / max(self.counts[name], 1))

    def to(self, device: torch.device) -> "Inputs":
        def move(tensor: Tensor) -> Tensor:
            if device.type == "cuda":  # from pinned memory the copy does not make the host wait
                return tensor.pin_memory().to(device, non_blocking=True)
            return tensor.to(device)

        def moved(holder: object, *names: str) -> dict[str, Any]:
            return {name: move(x) for name in names if (x := getattr(holder, name)) is not None}

        pairs = None if self.pairs is None else type(self.pairs)(*map(move, self.pairs))
        if isinstance(self.pairs, PlannedPairs):
            vars(pairs).update(vars(self.pairs) | moved(self.pairs, "gaps"))
        return replace(self, pairs=pairs, **moved(self, "tokens", "scored", "graded", "backward_positions"))


def token_sums(name: str, inputs: Inputs, losses: Tensor, right: Tensor | None = None) -> dict[str, Tensor]:
    """(sum, count) of per-token losses, and of exact answers. Both cover each row's last positions."""
    losses = losses.view(len(inputs.tokens), -1)
    scored = inputs.scored[:, -losses.size(1) :]
    sums = {name: torch.stack([torch.where(scored, losses, 0).sum(), scored.sum()])}
    if right is not None and inputs.graded is not None:
        # Greedy decoding gives the answer exactly when, fed the answer so far, each top choice is right.
        graded = inputs.graded[:, -losses.size(1) :]
        asked, solved = graded.any(dim=1), (right.view_as(graded) | ~graded).all(dim=1)
        sums["accuracy"] = torch.stack([(asked & solved).sum(), asked.sum()]).float()
    return sums
