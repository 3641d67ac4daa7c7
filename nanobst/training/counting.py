"""What a step counts over all its passes and ranks: terms of the loss, tokens, FLOPs and the model's tallies."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nanobst.batch import Inputs
from nanobst.errors import UserError
from nanobst.world import World

_OUR_TOTALS = ("terms", "tokens", "flops", "loss", "grad_norm", "stop")


def count_step(model: Any, passes: list[Inputs], world: World) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The step's totals, and the `ratios` for its Inputs. Both stay on the device, so nothing waits for them."""
    totals: Counter[str] = Counter()
    other_terms: Counter[str] = Counter()
    for inputs in passes:
        tokens, flops = cost(model, inputs)
        totals.update(inputs.tallies, terms=inputs.count, tokens=tokens, flops=flops)
        other_terms.update(inputs.counts)
    counts, others = (world.sum_each(_on_device(numbers, world.device)) for numbers in (totals, other_terms))
    return counts, {
        name: (counts["terms"].clamp(min=1) / n.clamp(min=1)).float() for name, n in others.items()
    }


def scored_lengths(scored: Tensor) -> Tensor:
    """(B, T) -> (B,): each row's length up to its last scored token."""
    return (scored * torch.arange(1, scored.size(1) + 1)).amax(dim=1)


def cost(model: Any, inputs: Inputs) -> tuple[int, int]:
    """Tokens and FLOPs, with each row taken up to its last scored token.

    Padding depends on how rows are dealt to ranks and passes, and a budget must not.
    """
    B, T = inputs.scored.shape
    lengths = scored_lengths(inputs.scored)
    if int(lengths.min()) == T:
        return B * T, model.flops(inputs)
    flops = 0
    for length in filter(None, lengths.unique().tolist()):
        rows = lengths == length
        flops += model.flops(
            replace(inputs, tokens=inputs.tokens[rows, : length + 1], scored=inputs.scored[rows, :length])
        )
        # These totals cover all the rows, so they count once.
        inputs = replace(
            inputs, count=0, tallies=dict.fromkeys(inputs.tallies, 0), counts=dict.fromkeys(inputs.counts, 0)
        )
    return int(lengths.sum()), flops


def _on_device(numbers: Mapping[str, int], device: torch.device) -> dict[str, Tensor]:
    exact = torch.float32 if device.type == "mps" else torch.float64
    values = torch.tensor([float(number) for number in numbers.values()], dtype=exact)
    return dict(zip(numbers, values.to(device, non_blocking=device.type == "cuda"), strict=True))


def named_terms(output: Any) -> dict[str, Tensor]:
    """What a model's forward returned, as scalars by name. The one to train on is "loss"."""
    if isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], Mapping):
        output = {**output[1], "loss": output[0]}
    terms = output if isinstance(output, Mapping) else {"loss": output}
    if "loss" not in terms or not all(
        isinstance(term, Tensor) and term.numel() == 1 for term in terms.values()
    ):
        raise UserError(
            'a model\'s forward must return its loss, or a dict such as {"loss": total, "extra": term}, and each '
            "must be a tensor of one number; sum over the batch and multiply by `scale`"
        )
    return {name: term.reshape(()) for name, term in terms.items()}


def read(*groups: Mapping[str, Tensor]) -> list[dict[str, float]]:
    """Scalars on the device as Python numbers, in one transfer."""
    values = iter(torch.stack([value for group in groups for value in group.values()]).tolist())
    return [{name: next(values) for name in group} for group in groups]


def tallies(totals: Mapping[str, float]) -> dict[str, float]:
    """Those of a step's totals that came from the model's `Inputs.tallies`."""
    return {name: total for name, total in totals.items() if name not in _OUR_TOTALS}
