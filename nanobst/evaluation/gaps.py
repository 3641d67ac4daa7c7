"""Let a model fill the gaps of a task, each in one try at its true length, and score the true middles."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from nanobst import check
from nanobst.sampling import requests
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.generation import generate_many
from nanobst.sampling.likelihood import likelihoods
from nanobst.sampling.writing_task import WritingTask, decodes_itself, takes_goal
from nanobst.tasks.gap_rows import Gaps


class FilledGap(NamedTuple):
    """A `Prediction` and more. Losses are in nats a token, and None where they are not known."""

    prompt: str
    expected: str
    generated: str
    right: bool
    goal: str
    middle_loss: float | None
    best_middle_loss: float | None


class GapWriting(WritingTask):
    def log_probs(self, *args: Any, **keys: Any) -> Tensor:
        """As it is drawn from: the length is given, so a model loses nothing by wishing to stop."""
        log_probs = super().log_probs(*args, **keys)
        return self.allowed(log_probs, [0] * len(log_probs)).log_softmax(dim=-1)


def gets_goal(model: Any) -> bool:
    return getattr(model, "takes_goal", True) if decodes_itself(model) else takes_goal(model)


def gap_tasks(model: Any, split: Gaps, indices: np.ndarray) -> list[WritingTask]:
    tasks: list[WritingTask] = []
    for index in indices.tolist():
        _, start, middle, goal = split.gaps[index]
        one_try = Decoding(
            temperature=split.file.temperature,
            top_k=None,
            length=(len(middle),),
            join_tries=1,
            rollout_batch_size=len(indices),
        )
        prompt = split.tokenizer.with_prefix(start)
        tasks.append(GapWriting(model, split.tokenizer, prompt, goal if gets_goal(model) else [], one_try))
    return tasks


def fill_gaps(model: Any, split: Gaps, indices: np.ndarray) -> list[FilledGap]:
    """One for each of these rows, in order. A gap's draws depend on its index alone."""
    tasks, gaps = gap_tasks(model, split, indices), [split.gaps[index] for index in indices.tolist()]
    samples = generate_many(tasks, numbers=indices.tolist())
    log_probs, filled = _log_probs(model, tasks, [gap.middle for gap in gaps]), []
    for index, gap, [sample], log_prob in zip(indices.tolist(), gaps, samples, log_probs, strict=True):
        assert split.check is not None
        generated, chance = split.middle_text(gap, sample.tokens), split.file.probability(gap.text)
        right = (
            len(sample.tokens) == len(gap.middle) and sample.ending != "eos" and split.check(index, generated)
        )
        losses = [
            None if x is None else -x / len(gap.middle) for x in (log_prob, chance and math.log(chance))
        ]
        filled.append(FilledGap(gap.text.start, gap.text.middle, generated, right, gap.text.goal, *losses))
    return filled


def _log_probs(model: Any, tasks: list[WritingTask], middles: list[list[int]]) -> list[Any]:
    """Of each whole middle; None from a model that writes in its own way and does not say."""
    if hasattr(model, "score_batch"):
        return [float(x) for x in model.score_batch([requests.request_for(task) for task in tasks], middles)]
    if decodes_itself(model) or not check.is_decodable(model):
        return [None] * len(tasks)
    return [each.log_probs.sum().item() for each in likelihoods(tasks, middles)]
