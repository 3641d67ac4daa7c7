"""The FLOPs of training, counted by running the model: matrix products, with attention in full.

A step's count must not depend on padding, or on how its rows are split into batches. So a few real rows are
run at the start, each alone and unpadded, and that tells what a token, a pair and so on costs.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanobst import check, hardware
from nanobst.batch import Batch, Inputs, named_losses, unpadded_lengths
from nanobst.data.datasets import Dataset
from nanobst.data.feed import plan_batch
from nanobst.errors import UserError, first_line, warn
from nanobst.language_model import LanguageModel
from nanobst.nn.flop_counter import counting
from nanobst.nn.pairs import singly
from nanobst.randomness import reseed

Rates = dict[str, float]  # FLOPs for each of the `sizes`
EACH_STEP = "_step"  # the rate of what does not grow with the rows, such as products of weights alone
STATED = "_stated"  # in the rates if the model has a `flops` method, which can only raise the charge
MEASURED_ROWS, CANDIDATE_ROWS = 12, 128
SHORT_ROW = 512  # tokens after context_length; two such rows fit wherever training does


def sizes(model: Any, inputs: Inputs, rates: Rates) -> dict[str, int]:
    """What a batch's cost depends on, the likeliest first. These add up over batches and ranks."""
    n = (_lengths(model, inputs) if inputs.unpadded_lengths is None else inputs.unpadded_lengths).numpy()
    found = {"tokens": int(n.sum()), "_tokens squared": int(n @ n), "_rows": int(np.count_nonzero(n))}
    found |= inputs.tallies | {"terms": inputs.count}
    found |= {f"_terms of {name}": count for name, count in inputs.counts.items()}
    return found | ({STATED: _stated(model, inputs)} if STATED in rates else {})


def of_step(totals: Mapping[str, float], rates: Rates) -> float:
    """From the sizes of all its batches. NaN if the model's FLOPs cannot be counted."""
    counted = round(sum(rate * totals.get(name, name == EACH_STEP) for name, rate in rates.items()), 0)
    return max(counted, totals.get(STATED, 0))


def _lengths(model: Any, inputs: Inputs) -> Tensor:
    return unpadded_lengths(inputs.tokens, inputs.scored, model.config.eos_id) * inputs.scored.any(dim=1)


def _stated(model: Any, inputs: Inputs) -> int:
    """What the model's own `flops` method gives, on the rows of each length without their padding."""
    total, lengths = 0, _lengths(model, inputs)
    for length in filter(None, lengths.unique().tolist()):
        rows = lengths == length
        total += model.flops(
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
    return replace(inputs, pairs=singly(inputs.pairs, inputs.pairs.weights.any(dim=-1)))


def count(model: Any, inputs: Inputs, dtype: torch.dtype = torch.float32) -> int:
    """Of one forward and backward pass. Under FSDP, all ranks call this together."""
    device, inputs = next(model.parameters()).device, without_tiles(inputs)
    with check.no_side_effects(model), counting(model) as counter:
        try:
            with hardware.autocast(device, dtype):
                loss = named_losses(model(inputs.to(device), torch.ones((), device=device)))["loss"]
            counter.in_backward = True
            loss.backward()
        finally:
            model.zero_grad()
    return counter.total


def measure_rates(model: Any, dataset: Dataset, dtype: torch.dtype) -> Rates:
    """Under FSDP, all ranks call this together."""
    reseed(next(model.parameters()).device, "counting FLOPs")
    try:
        rates = _measured(model, _some_rows(model, dataset), dtype)
    except UserError:
        raise
    except Exception as error:
        problem = (
            f"this model's FLOPs cannot be counted, since it fails on a single row ({first_line(error)})"
        )
        if model.config.max_flops:
            raise UserError(f"{problem}; use another budget than max_flops") from error
        warn(f"{problem}, so flops and mfu are not logged")
        return {EACH_STEP: math.nan}
    return rates if type(model).flops is LanguageModel.flops else rates | {STATED: 0}


def _measured(model: Any, rows: list[Batch], dtype: torch.dtype) -> Rates:
    def planned(batch: Batch, seed: int) -> Inputs:
        with counting(model):  # so that no plan pads its rows for the compiler
            return plan_batch(model, batch, np.full(len(batch.tokens), seed, np.uint64))[1]

    once, twice = (
        count(model, planned(rows[0].cut(model.config.context_length + SHORT_ROW, [0] * copies), 0), dtype)
        for copies in (1, 2)
    )
    fixed = max(0, 2 * once - twice)
    table, costs = list[dict[str, int]](), list[int]()
    for number, row in enumerate(rows):
        inputs = planned(row, number)
        row_sizes = sizes(model, inputs, {})
        alike = [cost for each, cost in zip(table, costs, strict=True) if each == row_sizes]
        if len(alike) < 2 or len(set(alike)) > 1:  # two rows alike in size and cost speak for the rest
            is_counted = number == 0 and row.scored.size(1) <= SHORT_ROW
            costs.append((once if is_counted else count(model, inputs, dtype)) - fixed)
            table.append(row_sizes)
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
        lengths = unpadded_lengths(batch.tokens, batch.scored, config.eos_id)
        lengths = lengths.clamp(min=config.context_length + 1)
        rows += [batch.cut(length, [number]) for number, length in enumerate(lengths.tolist())]
    rows.sort(key=lambda row: row.scored.size(1))
    return [rows[place] for place in np.linspace(0, len(rows) - 1, MEASURED_ROWS).astype(int)]
