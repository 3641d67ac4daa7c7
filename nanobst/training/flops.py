"""The FLOPs of training, counted by running the model: matrix products, with attention in full.

A step's count must not depend on padding, or on how its rows are split into batches. So a few real rows are
run at the start, each alone and unpadded, and that tells what a token, a pair and so on costs.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanobst import hardware, models
from nanobst.batch import Batch, Inputs, named_losses, unpadded_lengths
from nanobst.data.datasets import Dataset
from nanobst.data.feed import plan_batch
from nanobst.errors import UserError, first_line, warn
from nanobst.fast import check, tiles
from nanobst.nn.flop_counter import counting
from nanobst.randomness import reseed

Rates = dict[str, float]  # FLOPs for each of the `sizes`
EACH_STEP = "_step"  # the rate of what does not grow with the rows, such as products of weights alone
BY_FORMULA: Rates = {"flops": 1}  # the model's own `flops` method is asked about each batch
MEASURED_ROWS, CANDIDATE_ROWS = 12, 128
SHORT_ROW = 512  # tokens after context_length; two such rows fit wherever training does


def sizes(model: Any, inputs: Inputs, rates: Rates) -> dict[str, int]:
    """What a batch's cost depends on, the likeliest first. These add up over batches and ranks."""
    lengths = inputs.unpadded_lengths
    if lengths is None or "flops" in rates:
        lengths = unpadded_lengths(inputs.tokens, inputs.scored, model.config.eos_id) * inputs.scored.any(
            dim=1
        )
    n = lengths.numpy()
    found = {"tokens": int(n.sum()), "_tokens squared": int(n @ n), "_rows": int(np.count_nonzero(n))}
    found |= (
        inputs.tallies | {"terms": inputs.count} | {f"_terms of {k}": v for k, v in inputs.counts.items()}
    )
    return found | ({"flops": sum_over_lengths(model.flops, inputs, lengths)} if "flops" in rates else {})


def of_step(totals: Mapping[str, float], rates: Rates) -> float:
    """From the sizes of all its batches. NaN if the model's FLOPs cannot be counted."""
    return round(sum(rate * totals.get(name, name == EACH_STEP) for name, rate in rates.items()), 0)


def is_tally(name: str) -> bool:
    """Whether this total of a step came from the model's `Inputs.tallies`."""
    return not name.startswith("_") and name not in ("terms", "tokens", "flops", "loss", "grad_norm", "stop")


def sum_over_lengths(formula: Callable[[Inputs], int], inputs: Inputs, lengths: Tensor) -> int:
    total = 0
    for length in filter(None, lengths.unique().tolist()):
        rows = lengths == length
        total += formula(
            replace(inputs, tokens=inputs.tokens[rows, : length + 1], scored=inputs.scored[rows, :length])
        )
        # These totals cover all the rows, so they count once.
        inputs = replace(
            inputs, count=0, tallies=dict.fromkeys(inputs.tallies, 0), counts=dict.fromkeys(inputs.counts, 0)
        )
    return total


def without_tiles(inputs: Inputs) -> Inputs:
    """The empty part of a tile is padding."""
    if inputs.pairs is None or inputs.pairs.prefix.size(1) == 1:
        return inputs
    return replace(inputs, pairs=tiles.singly(inputs.pairs, inputs.pairs.weights.any(dim=-1)))


def count(model: Any, inputs: Inputs, dtype: torch.dtype = torch.float32) -> int:
    """Of one forward and backward pass. Under FSDP, all ranks call this together."""
    device, inputs = next(model.parameters()).device, without_tiles(inputs)
    with ExitStack() as undo:
        undo.enter_context(check.rehearsal(model))
        undo.callback(model.zero_grad)
        with counting(model) as counter:
            with hardware.autocast(device, dtype):
                loss = named_losses(model(inputs.to(device), torch.ones((), device=device)))["loss"]
            counter.in_backward = True
            loss.backward()
    return counter.total


def measure_rates(model: Any, dataset: Dataset, dtype: torch.dtype) -> Rates:
    """Under FSDP, all ranks call this together."""
    has_own_formula = not models.is_ours(type(model).flops)
    try:
        reseed(next(model.parameters()).device, "counting FLOPs")
        return (
            _checked_formula(model, dataset, dtype) if has_own_formula else _measured(model, dataset, dtype)
        )
    except UserError:
        raise
    except Exception as error:
        if has_own_formula or models.is_shipped(model.config):
            return BY_FORMULA
        problem = f"this model's FLOPs cannot be counted ({first_line(error)}); give it a flops method"
        if model.config.max_flops:
            raise UserError(f"{problem}, or use another budget than max_flops") from error
        warn(f"{problem} to have flops and mfu logged")
        return {EACH_STEP: math.nan}


def _checked_formula(model: Any, dataset: Dataset, dtype: torch.dtype) -> Rates:
    """It may know of kernels that we cannot see, so it may give more than we count, but never less."""
    inputs = _short(model, _some_rows(model, dataset)[0], copies=2)
    if not math.isclose(stated := model.flops(inputs), counted := count(model, inputs, dtype), rel_tol=0.05):
        news = f"this model's flops method gives {stated / counted:.2f} times what running it counts"
        if stated < counted:
            raise UserError(f"{news}; correct it, or delete it to have them counted")
        warn(f"{news}; delete it to count")
    return BY_FORMULA


def _measured(model: Any, dataset: Dataset, dtype: torch.dtype) -> Rates:
    rows = _some_rows(model, dataset)
    two = _short(model, rows[0], copies=2)
    for_two, fixed = count(model, two, dtype), 0
    # A shipped model's formula is a fast path, for as long as nothing is frozen or edited.
    has_formula = models.is_shipped(model.config) and not model.config.freeze
    is_formula_right = has_formula and math.isclose(model.flops(two), for_two, rel_tol=0.04)
    if not is_formula_right:
        fixed = max(0, 2 * count(model, _short(model, rows[0], copies=1), dtype) - for_two)

    table, costs, seen = [], [], Counter[Any]()
    for number, row in enumerate(rows):
        inputs = plan_batch(model, row, np.array([number], np.uint64))[1]
        row_sizes = sizes(model, inputs, {EACH_STEP: fixed})
        if any(times == 3 for (each, _), times in seen.items() if dict(each) == row_sizes):
            continue
        cost = model.flops(inputs) if is_formula_right else count(model, inputs, dtype) - fixed
        seen[frozenset(row_sizes.items()), cost] += 1  # three rows alike in size and cost speak for the rest
        table.append(row_sizes)
        costs.append(cost)
    return _fit(table, np.array(costs, float)) | {EACH_STEP: fixed}


def _fit(table: list[dict[str, int]], costs: np.ndarray) -> dict[str, float]:
    """Least squares, on the fewest sizes that explain the costs."""
    names = list(table[0])
    columns = np.array([[row.get(name, 0) for name in names] for row in table], float)
    units = columns.max(axis=0).clip(min=1)
    for used in range(1, len(names) + 1):
        rates = np.linalg.lstsq(columns[:, :used] / units[:used], costs, rcond=1e-9)[0] / units[:used]
        if np.allclose(columns[:, :used] @ rates, costs, rtol=1e-9):
            break
    return dict(zip(names, rates.tolist(), strict=False))


def _some_rows(model: Any, dataset: Dataset) -> list[Batch]:
    """From the shortest to the longest, unpadded. Validation's are there since a curriculum may start small."""
    config, numbers, rows = model.config, np.arange(CANDIDATE_ROWS // 2), []
    for batch in dataset.train.training_rows(0, numbers), dataset.val.rows(numbers % dataset.val.size):
        lengths = unpadded_lengths(batch.tokens, batch.scored, config.eos_id).clamp(
            min=config.context_length + 1
        )
        rows += [batch.cut(length, [number]) for number, length in enumerate(lengths.tolist())]
    rows.sort(key=lambda row: row.scored.size(1))
    return [rows[place] for place in np.linspace(0, len(rows) - 1, MEASURED_ROWS).astype(int)]


def _short(model: Any, row: Batch, copies: int) -> Inputs:
    batch = row.cut(model.config.context_length + SHORT_ROW, [0] * copies)
    return plan_batch(model, batch, np.zeros(copies, np.uint64))[1]
