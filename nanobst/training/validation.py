"""Scoring and sampling from inside a run: at each validation, on the test split, and for --eval_only."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nanobst.checkpoint import run_folder
from nanobst.checkpoint.format import read_checkpoint
from nanobst.checkpoint.saving import gather
from nanobst.data.datasets import Dataset
from nanobst.errors import UserError, say
from nanobst.evaluation import referee
from nanobst.evaluation.referee import evaluate, spread_rows
from nanobst.models import model_from_weights
from nanobst.world import World

ShouldStop = Callable[[], bool] | None  # asked between batches; if it says yes on any rank, all raise Stopped


def refuse_endless_answers(model: Any, dataset: Dataset) -> None:
    """Every one of them would count as wrong."""
    knows_the_length = model.config.answer_length or dataset.tokenizer.rows_fill_context
    if not (model.learns_to_stop() or knows_the_length) and dataset.val.rows(np.arange(1)).graded is not None:
        raise UserError(
            f"with bst_pair_minimum_gap={model.config.bst_pair_minimum_gap} the model never learns to end an answer; "
            "set it to 1, or give answer_length if all answers have as many tokens"
        )


def validate(
    model: Any, dataset: Dataset, dtype: torch.dtype, world: World, should_stop: ShouldStop = None
) -> dict[str, float]:
    return evaluate(
        model, dataset.val, model.config.eval_iters, dataset.tokenizer, dtype, world, "val", should_stop
    )


def answer_costs(model: Any, dataset: Dataset, name: str) -> dict[str, float]:
    """NAME_passes_per_answer and NAME_flops_per_answer, if that split has answers."""
    split = getattr(dataset, name)
    if not split.has_answers:
        return {}
    return {f"{name}_{cost}": x for cost, x in referee.answer_costs(model, split, dataset.tokenizer).items()}


def score_test_with_best(
    model: Any, dataset: Dataset, dtype: torch.dtype, world: World, should_stop: ShouldStop
) -> dict[str, float]:
    """Leaves the model with the best checkpoint's weights, or the last ones if there is no best."""
    assert dataset.test is not None
    if best := world.from_rank_0(run_folder.read_pointer, model.config.run_dir, run_folder.BEST):
        read_checkpoint(best, verify=world.rank == 0).load_into(model.state_dict(), {})
    scores = evaluate(model, dataset.test, 0, dataset.tokenizer, dtype, world, "test", should_stop)
    return scores | answer_costs(model, dataset, "test")


def score_only(model: Any, dataset: Dataset, dtype: torch.dtype, world: World, step: int) -> dict[str, float]:
    """Score each held-out split with the weights as they are, and print one JSON object."""
    metrics: dict[str, float] = {"step": step}
    for name, split, batches in ("val", dataset.val, model.config.eval_iters), ("test", dataset.test, 0):
        if split is not None:
            rows = len(spread_rows(split, batches * model.config.batch_size))
            hint = "; --eval_iters=0 scores them all" if rows < split.size else ""
            say(f"scoring {rows:,} of the {split.size:,} {name} rows{hint}")
            metrics |= evaluate(model, split, batches, dataset.tokenizer, dtype, world, name)
            metrics |= answer_costs(model, dataset, name)
            metrics[f"{name}_rows"] = rows
    if world.rank == 0:  # JSON has no NaN
        report = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        bounds = [name for name in model.bounded_metrics("val", "test") if name in metrics]
        print(json.dumps(report | ({"bounds": bounds} if bounds else {})))
    return metrics


def samples(model: Any, dataset: Dataset, world: World) -> list[str]:
    """Generate from a plain copy of the model on rank 0, so that no other rank has to keep pace."""
    from nanobst.training.previews import preview_split  # only this needs the sampler

    config, weights = model.config, gather(model.state_dict(keep_vars=True), world)
    if world.rank > 0:
        return []
    plain = model_from_weights(config, weights).to(world.device)
    return preview_split(plain, dataset.tokenizer, dataset.val, config.sampling_mode, config.seed)
