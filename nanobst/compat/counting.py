"""How the second release counted a step, for its train.py and for the runs that it began."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nanobst import hardware
from nanobst.batch import Inputs, named_losses
from nanobst.compat import agreement
from nanobst.language_model import matrix_size
from nanobst.training import flops
from nanobst.world import World

_OUR_TOTALS = ("terms", "tokens", "flops", "loss", "grad_norm", "stop")
named_terms, read = named_losses, hardware.read


def count_step(model: Any, passes: list[Inputs], world: World) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The step's totals, and the `ratios` for its Inputs. Both stay on the device, so nothing waits for them."""
    totals: Counter[str] = Counter()
    other_terms: Counter[str] = Counter()
    for inputs in passes:
        totals.update(inputs.tallies, terms=inputs.count, **cost(model, inputs))
        other_terms.update(inputs.counts)
    counts, others = map(world.sum_counts, (totals, other_terms))
    return counts, {
        name: (counts["terms"].clamp(min=1) / n.clamp(min=1)).float() for name, n in others.items()
    }


def scored_lengths(scored: Tensor) -> Tensor:
    """(B, T) -> (B,): each row's length up to its last scored token."""
    return (scored * torch.arange(1, scored.size(1) + 1)).amax(dim=1)


def cost(model: Any, inputs: Inputs) -> dict[str, int]:
    """By the model's formula, with each row taken up to its last scored token."""
    lengths, is_bst = scored_lengths(inputs.scored), type(model).flops.__module__ == "model_bst"
    formula = partial(_bst_formula, model) if is_bst else model.flops
    return {"tokens": int(lengths.sum()), "flops": flops.sum_over_lengths(formula, inputs, lengths)}


def _bst_formula(model: Any, inputs: Inputs) -> int:
    (B, T), config = inputs.scored.shape, model.config
    S = T - config.context_length
    per_token = matrix_size(model.head.up) if agreement.bst_was_fused(model) else 0
    per_pair = matrix_size(model.head) - per_token + 2 * matrix_size(model.lm_head)
    head = B * S * per_token + inputs.tallies["avg_sampled_pairs"] * per_pair
    if not config.bst_whole_edge_pairs:
        head -= inputs.tallies.get("avg_half_pairs", 0) * matrix_size(model.lm_head)
    backward = 0 if model.backward_encoder is None else model.encoder_flops(B, S, reverse=True)
    return model.encoder_flops(B, T) + backward + 6 * head


def tallies(totals: Mapping[str, float]) -> dict[str, float]:
    """Those of a step's totals that came from the model's `Inputs.tallies`."""
    return {name: total for name, total in totals.items() if name not in _OUR_TOTALS}
