"""What a dataset hands to a model, and what the model plans from it before a forward pass."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nanobst.errors import UserError


@dataclass
class Batch:
    """B rows of T + 1 tokens on the CPU, T <= block_size. Position i is asked for token i + 1."""

    tokens: Tensor  # (B, T + 1) int64; short rows are padded on the right with EOS
    scored: Tensor  # (B, T) bool: token i + 1 counts in the loss (prompts and padding do not)
    graded: Tensor | None = None  # (B, T) bool: token i + 1 must be right for val_accuracy; None for text

    def cut(self, T: int, rows: Any = slice(None)) -> "Batch":
        """A copy of these rows' first T positions."""
        graded = None if self.graded is None else self.graded[rows, :T].clone()
        return Batch(self.tokens[rows, : T + 1].clone(), self.scored[rows, :T].clone(), graded)

    def with_longer_prompts(
        self, after_prompt: Callable[[list[int]], list[int]], eos: int, most: int
    ) -> "Batch":
        """With the unscored ids that `after_prompt` gives in front of each row's last answer."""
        if self.graded is None:
            raise UserError("this model adds tokens to prompts, which running text lacks; use rows or a task")
        rows = []
        for tokens, scored, graded in zip(self.tokens, self.scored, self.graded, strict=True):
            starts = (graded & ~F.pad(graded, (1, -1))).nonzero()[:, 0].tolist()
            at = starts[-1] if starts else 0  # the prompt's last position
            added = torch.tensor(after_prompt(tokens[: at + 1].tolist()) if starts else [], dtype=torch.long)
            marks = (torch.cat([x[:at], x.new_zeros(len(added)), x[at:]]) for x in (scored, graded))
            rows.append((torch.cat([tokens[: at + 1], added, tokens[at + 1 :]]), *marks))
        columns = zip(zip(*rows, strict=True), (max(eos, 0), False, False), strict=True)
        longer = Batch(*(pad_sequence(list(each), batch_first=True, padding_value=x) for each, x in columns))
        if longer.scored[:, most:].any():
            raise UserError(f"with the tokens that this model adds, a row has over {most}; raise block_size")
        return longer.cut(most)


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
    """A batch and all that was worked out from it on the host. A subclass may add any fields."""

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
    # (B,) to count FLOPs. The feed sets them, unless a plan that changes the rows' lengths has done so.
    unpadded_lengths: Tensor | None = field(default=None, kw_only=True)

    def scale_for(self, name: str, scale: Tensor | float) -> Tensor | float:
        """What turns the sum of `counts[name]` terms into their mean over the step, as `scale` does for `count`."""
        return scale * self.ratios.get(name, self.count / max(self.counts[name], 1))

    def to(self, device: torch.device) -> "Inputs":
        return self if device.type == "cpu" and self.tokens.is_cpu else _moved(self, device)


def _moved(value: Any, device: torch.device) -> Any:
    """A copy with every tensor on the device, at any depth of lists, tuples, dicts and dataclasses."""
    if isinstance(value, Tensor) and value.is_cpu and device.type == "cuda":
        return value.pin_memory().to(device, non_blocking=True)  # which does not make the host wait
    if isinstance(value, dict):
        return {name: _moved(item, device) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_moved(item, device) for item in value]
        twin, names = getattr(value, "_make", type(value))(items), list(getattr(value, "__dict__", ()))
    elif is_dataclass(value) and not isinstance(value, type):
        twin, names = (
            copy.copy(value),
            list({*getattr(value, "__dict__", ()), *(f.name for f in fields(value))}),
        )
    else:
        return value.to(device) if hasattr(value, "to") else value
    for name in names:
        object.__setattr__(twin, name, _moved(getattr(value, name), device))
    return twin


def unpadded_lengths(tokens: Tensor, scored: Tensor, eos_id: int) -> Tensor:
    """(B,) positions in each row before its padding, which is the unscored EOSs at its end."""
    is_used = scored | (tokens[:, : scored.size(1)] != eos_id)
    return (is_used * torch.arange(1, scored.size(1) + 1)).amax(dim=1)


def named_losses(output: Any) -> dict[str, Tensor]:
    """What a model's forward returned, as scalars by name. The one to train on is "loss"."""
    if isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], Mapping):
        output = {**output[1], "loss": output[0]}
    losses = output if isinstance(output, Mapping) else {"loss": output}
    if "loss" not in losses or not all(isinstance(x, Tensor) and x.numel() == 1 for x in losses.values()):
        raise UserError(
            'a model\'s forward must return its loss, or a dict such as {"loss": total, "extra": term}, and each '
            "must be a tensor of one number; sum over the batch and multiply by `scale`"
        )
    return {name: x.reshape(()) for name, x in losses.items()}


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
