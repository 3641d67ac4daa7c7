"""What an answer costs, found by having the model write a few, each alone, while its work is counted."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from nanobst import check
from nanobst.data.splits import Split, epoch_order
from nanobst.errors import UserError, warn
from nanobst.evaluation.answers import writing_tasks
from nanobst.evaluation.scoring import unsharded
from nanobst.nn.flop_counter import counting
from nanobst.sampling.generation import generate_many
from nanobst.sampling.kv_cache import fits_cache
from nanobst.sampling.writing_task import decodes_itself
from nanobst.tokenizer.kinds import Tokenizer

MOST_ANSWERS, ENOUGH_PASSES = 16, 128  # counting is slow, so no answer is begun after this many passes


@torch.no_grad()
def answer_costs(model: Any, split: Split, tokenizer: Tokenizer) -> dict[str, float]:
    """passes_per_answer and flops_per_answer; nothing for a model that cannot write. All ranks call this."""
    model, answers = unsharded(model), 0
    if not decodes_itself(model):
        if not check.is_decodable(model):
            return {}
        fits_cache(model)  # this check runs the model, so it must come before the count
    indices = epoch_order(0, np.arange(min(split.size, MOST_ANSWERS)), split.size)
    try:
        tasks = writing_tasks(model, tokenizer, split, indices)
        with check.no_side_effects(model), _passes_of(model.eval()) as passes, counting(model) as flops:
            while answers < len(tasks) and len(passes) < ENOUGH_PASSES:
                next(generate_many([tasks[answers]]))
                answers += 1
    except UserError as error:  # a diverged model must not end its run here
        warn(f"the cost of an answer is not reported: {error}")
        return {}
    costs = {"passes_per_answer": len(passes), "flops_per_answer": flops.total}
    return {name: total / answers for name, total in costs.items() if total}


@contextmanager
def _passes_of(model: Any) -> Iterator[list[None]]:
    """A list that grows by one whenever an encoder runs, on however many tokens."""
    passes: list[None] = []
    with ExitStack() as hooks:
        for encoder in set(model.encoders()):
            hooks.enter_context(encoder.register_forward_pre_hook(lambda *_: passes.append(None)))
        yield passes
