"""Let a model answer a split's prompts or fill its gaps, judge the texts, and count what they cost."""

import math
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanobst import check
from nanobst.data.splits import Split, epoch_order
from nanobst.errors import UserError, warn
from nanobst.nn.flop_counter import counting
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.generation import generate_many
from nanobst.sampling.kv_cache import fits_cache
from nanobst.sampling.requests import request_for
from nanobst.sampling.writing_task import WritingTask, decodes_itself, likelihoods, takes_goal
from nanobst.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from nanobst.tasks.gap_rows import Gaps

MOST_EXTRA_TOKENS = 256  # an answer may be this much longer than the row's own
COUNTED_ANSWERS, ENOUGH_PASSES = 16, 128  # counting is slow, so no answer is begun after this many passes


class Prediction(NamedTuple):
    prompt: str
    expected: str
    generated: str
    right: bool


class FilledGap(NamedTuple):
    """A `Prediction` and more. Losses are in nats a token, and None where they are not known."""

    prompt: str
    expected: str
    generated: str
    right: bool
    goal: str
    middle_loss: float | None
    best_middle_loss: float | None


def predict(model: Any, tokenizer: Tokenizer, split: Any, indices: np.ndarray) -> list[Any]:
    """A `Prediction` for each of these rows that has an answer, in order. They are written greedily, as one batch."""
    if hasattr(split, "gaps"):
        return _fill_gaps(model, split, indices)
    questions, predictions = _questions(model, tokenizer, split, indices), []
    samples = generate_many([question.task for question in questions])
    for (task, index, expected, answer), sample in zip(questions, samples, strict=True):
        # A model that decodes itself need not write the EOS.
        is_exact = sample.tokens == expected or (sample.ending == "eos" and sample.tokens == answer)
        right = is_exact if split.check is None else bool(split.check(index, sample.generated))
        opens = task.prompt[: len(task.opening)] == task.opening
        prompt = tokenizer.spell(task.prompt[len(task.opening) :] if opens else task.prompt)
        predictions.append(Prediction(prompt, task.text_of(answer), sample.generated, right))
    return predictions


class _Question(NamedTuple):
    task: WritingTask
    row: int
    expected: list[int]  # with the EOS, if the model has to write one
    answer: list[int]


def _questions(model: Any, tokenizer: Tokenizer, split: Split, indices: np.ndarray) -> list[_Question]:
    batch = split.rows(indices)
    if batch.graded is None:
        return []
    greedy, questions = Decoding(temperature=0, rollout_batch_size=len(indices)), []
    room = max(model.config.block_size + 1, split.width)
    for row in batch.graded.any(dim=1).nonzero()[:, 0].tolist():
        start, end = 1 + np.flatnonzero(np.diff(batch.graded[row], prepend=False, append=False))[-2:]
        prompt, expected = batch.tokens[row, :start].tolist(), batch.tokens[row, start:end].tolist()
        task = WritingTask(model, tokenizer, prompt, [], greedy)
        answer = expected[:-1] if expected[-1] in task.end_ids else expected
        if (
            model.config.answer_length or answer == expected
        ):  # with its length given, it need not stop in time
            task.limit, expected = len(answer), answer
            task.least = task.limit if decodes_itself(model) else task.least
        else:
            task.limit = min(room - len(prompt), len(expected) + MOST_EXTRA_TOKENS)
        questions.append(_Question(task, int(indices[row]), expected, answer))
    return questions


# ---- Gaps, each filled in one try at its true length


class _GapTask(WritingTask):
    def log_probs(self, *args: Any, **keys: Any) -> Tensor:
        """As it is drawn from: the length is given, so a model loses nothing by wishing to stop."""
        log_probs = super().log_probs(*args, **keys)
        return self.allowed(log_probs, [False] * len(log_probs)).log_softmax(dim=-1)


def gets_goal(model: Any) -> bool:
    return getattr(model, "takes_goal", True) if decodes_itself(model) else takes_goal(model)


def _gap_tasks(model: Any, split: "Gaps", indices: np.ndarray) -> list[WritingTask]:
    one_try: dict[str, Any] = dict(temperature=split.file.temperature, top_k=None, join_tries=1)
    tasks: list[WritingTask] = []
    for _, start, middle, goal in (split.gaps[index] for index in indices):
        decoding = Decoding(length=(len(middle),), rollout_batch_size=len(indices), **one_try)
        prompt = split.tokenizer.with_prefix(start)
        tasks.append(_GapTask(model, split.tokenizer, prompt, goal if gets_goal(model) else [], decoding))
    return tasks


def _fill_gaps(model: Any, split: "Gaps", indices: np.ndarray) -> list[FilledGap]:
    """A gap's draws depend on its index alone."""
    assert split.check is not None
    tasks, gaps = _gap_tasks(model, split, indices), [split.gaps[index] for index in indices]
    middles, filled = [gap.middle for gap in gaps], []
    log_probs: list[Any] = [None] * len(gaps)  # of the true middles
    if hasattr(model, "score_batch"):
        log_probs = list(map(float, model.score_batch(list(map(request_for, tasks)), middles)))
    elif not decodes_itself(model):
        log_probs = [each.log_probs.sum().item() for each in likelihoods(tasks, middles)]
    samples = generate_many(tasks, numbers=indices.tolist())
    for index, gap, sample, log_prob in zip(indices.tolist(), gaps, samples, log_probs, strict=True):
        generated, chance = split.middle_text(gap, sample.tokens), split.file.probability(gap.text)
        is_whole = len(sample.tokens) == len(gap.middle) and sample.ending != "eos"
        right, best = is_whole and split.check(index, generated), chance and math.log(chance)
        losses = [None if x is None else -x / len(gap.middle) for x in (log_prob, best)]
        filled.append(FilledGap(gap.text.start, gap.text.middle, generated, right, gap.text.goal, *losses))
    return filled


# ---- Costs


@torch.no_grad()
def count_costs(model: Any, tokenizer: Tokenizer, split: Any) -> dict[str, float]:
    """The mean calls of an encoder and FLOPs for a few answers, each written alone."""
    if not decodes_itself(model):
        if not check.is_decodable(model):
            return {}
        fits_cache(model)  # this check runs the model, so it must come before the count
    indices = epoch_order(0, np.arange(min(split.size, COUNTED_ANSWERS)), split.size)
    answers, passes = 0, list[None]()
    try:
        if hasattr(split, "gaps"):
            tasks = _gap_tasks(model, split, indices)
        else:
            tasks = [question.task for question in _questions(model, tokenizer, split, indices)]
        with check.no_side_effects(model), ExitStack() as hooks, counting(model.eval()) as flops:
            for encoder in set(model.encoders()):
                hooks.enter_context(encoder.register_forward_pre_hook(lambda *_: passes.append(None)))
            while answers < len(tasks) and len(passes) < ENOUGH_PASSES:
                generate_many([tasks[answers]])
                answers += 1
    except UserError as error:  # a diverged model must not end its run here
        warn(f"the cost of an answer is not reported: {error}")
        return {}
    costs = {"passes_per_answer": len(passes), "flops_per_answer": flops.total}
    return {name: total / answers for name, total in costs.items() if total}
