"""Let a model answer a split's prompts or fill its gaps, judge the texts, and count what they cost."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanobst import check
from nanobst.data.splits import Split, epoch_order
from nanobst.errors import UserError, warn
from nanobst.nn.flop_counter import counting
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.generation import Sample, generate
from nanobst.sampling.joining import TRY_STRIDE
from nanobst.sampling.kv_cache import fits_cache
from nanobst.sampling.requests import request_for
from nanobst.sampling.writing_task import WritingTask, decodes_itself, likelihoods, takes_goal
from nanobst.tokenizer.base import Tokenizer

if TYPE_CHECKING:  # a run on text need not load the tasks
    from nanobst.tasks.gap_rows import Gaps

MOST_JOIN_TRIES = 4096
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


@dataclass(frozen=True)
class Tries:
    count: int = 1  # answers for each row
    temperature: float | None = None  # None is greedy, or the temperature of a task's gaps
    seed: int = Decoding.seed

    def decoding(self, usual_temperature: float, **keys: Any) -> Decoding:
        temperature = usual_temperature if self.temperature is None else self.temperature
        return Decoding(temperature=temperature, top_k=None, seed=self.seed, **keys)

    def numbers(self, rows: list[int]) -> list[int]:
        """A try's draws depend on its row alone."""
        return [row * self.count + n for row in rows for n in range(self.count)]


ONE_TRY = Tries()


def predict(
    model: Any, tokenizer: Tokenizer, split: Any, indices: np.ndarray, tries: Tries = ONE_TRY
) -> list[Any]:
    """A `Prediction` for each try at each of these rows that has an answer, in order."""
    if hasattr(split, "gaps"):
        return _fill_gaps(model, split, indices, tries)
    once, predictions = _questions(model, tokenizer, split, indices, tries), []
    questions = [question for question in once for _ in range(tries.count)]
    numbers = tries.numbers([question.row for question in once]) if tries.temperature else []
    samples = generate([question.task for question in questions], numbers)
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


def _questions(
    model: Any, tokenizer: Tokenizer, split: Split, indices: np.ndarray, tries: Tries
) -> list[_Question]:
    batch = split.rows(indices)
    if batch.graded is None:
        return []
    decoding, questions = tries.decoding(0, rollout_batch_size=len(indices)), []
    room = max(model.config.block_size + 1, split.width)
    for row in batch.graded.any(dim=1).nonzero()[:, 0].tolist():
        start, end = 1 + np.flatnonzero(np.diff(batch.graded[row], prepend=False, append=False))[-2:]
        prompt, expected = batch.tokens[row, :start].tolist(), batch.tokens[row, start:end].tolist()
        task = WritingTask(model, tokenizer, prompt, [], decoding)
        answer = expected[:-1] if expected[-1] in task.end_ids else expected
        if model.config.answer_length or answer == expected:
            task.limit, expected = len(answer), answer  # with its length given, it need not stop in time
            task.least = task.limit if decodes_itself(model) else task.least
        else:
            task.limit = min(room - len(prompt), len(expected) + MOST_EXTRA_TOKENS)
        questions.append(_Question(task, int(indices[row]), expected, answer))
    return questions


# ---- Gaps, each filled at its true length


class _Scoring(WritingTask):
    def log_probs(self, *args: Any, **keys: Any) -> Tensor:
        """As it is drawn from: the length is given, so a model loses nothing by wishing to stop."""
        log_probs = super().log_probs(*args, **keys)
        return self.allowed(log_probs, [False] * len(log_probs)).log_softmax(dim=-1)


def gets_goal(model: Any, join_tries: int | None) -> bool:
    """Whether a goal changes what it writes, at a given length."""
    if decodes_itself(model):
        return getattr(model, "takes_goal", True)
    return takes_goal(model) or join_tries != 1


def _join_tries(model: Any, split: "Gaps") -> int:
    """Unless they were asked for, as many as the task's ANSWER_FLOPS pay for."""
    allowed = split.file.answer_flops
    if split.join_tries or not allowed:
        return split.join_tries or 1

    def cost(tries: int) -> float:
        trial = copy.copy(split)
        trial.join_tries = tries
        return count_costs(model, split.tokenizer, trial).get("flops_per_answer", math.inf)

    can_weigh = not decodes_itself(model) or (hasattr(model, "score_batch") and not split.file.temperature)
    fits, too_many, guess = 1, MOST_JOIN_TRIES + 1 if can_weigh else 2, 2
    while fits + 1 < too_many:  # counting is slow, so each guess takes the cost to be proportional
        spent = cost(guess)
        fits, too_many = (guess, too_many) if spent <= allowed else (fits, guess)
        guess = min(max(int(guess * allowed / spent), fits + 1), too_many - 1)
    if fits == 1 and allowed < (one := cost(1)) < math.inf:
        raise UserError(
            f"one answer takes this model {one:.3g} FLOPs, and {split.file.name} allows {allowed:.3g}; "
            "make it cheaper"
        )
    split.join_tries = fits
    return fits


def _gap_tasks(
    model: Any, split: "Gaps", indices: np.ndarray, tries: Tries, scoring: bool = False
) -> list[WritingTask]:
    join_tries, kind = (1, _Scoring) if scoring else (_join_tries(model, split), WritingTask)
    keys = dict(join_tries=join_tries, rollout_batch_size=len(indices))
    tasks = []
    for _, start, middle, goal in (split.gaps[index] for index in indices):
        decoding = tries.decoding(split.file.temperature, length=(len(middle),), **keys)
        prompt, goal = split.tokenizer.with_prefix(start), goal if gets_goal(model, join_tries) else []
        tasks.append(kind(model, split.tokenizer, prompt, goal, decoding))
    return tasks


def _write(tasks: list[WritingTask], numbers: list[int]) -> list[Sample]:
    """The sampler weighs the draws of most models. One that decodes itself keeps the draw that it finds likeliest."""
    model, count = tasks[0].model, tasks[0].decoding.join_tries or 1
    samples = generate(tasks, numbers)
    if count == 1 or not decodes_itself(model) or tasks[0].decoding.temperature:
        return samples
    drawn = [task.changed(decoding=replace(task.decoding, temperature=1.0)) for task in tasks] * (count - 1)
    samples += generate(drawn, [number + k * TRY_STRIDE for k in range(1, count) for number in numbers])
    scores = model.score_batch(list(map(request_for, tasks * count)), [sample.tokens for sample in samples])
    best = np.reshape(list(map(float, scores)), (count, len(tasks))).argmax(axis=0)
    return [samples[k * len(tasks) + n] for n, k in enumerate(best)]


def _middle_log_probs(model: Any, split: "Gaps", indices: np.ndarray) -> list[Any]:
    tasks, middles = _gap_tasks(model, split, indices, ONE_TRY, True), [split.gaps[n].middle for n in indices]
    if hasattr(model, "score_batch"):
        return list(map(float, model.score_batch(list(map(request_for, tasks)), middles)))
    if decodes_itself(model):
        return [None] * len(tasks)
    return [each.log_probs.sum().item() for each in likelihoods(tasks, middles)]


def _fill_gaps(model: Any, split: "Gaps", indices: np.ndarray, tries: Tries) -> list[FilledGap]:
    assert split.check is not None
    tasks = [task for task in _gap_tasks(model, split, indices, tries) for _ in range(tries.count)]
    samples, filled = _write(tasks, tries.numbers(indices.tolist())), []
    rows = indices.repeat(tries.count).tolist()
    log_probs = _middle_log_probs(model, split, indices) if tries.count == 1 else [None] * len(rows)
    for index, sample, log_prob in zip(rows, samples, log_probs, strict=True):
        gap = split.gaps[index]
        generated, chance = split.middle_text(gap, sample.tokens), split.file.probability(gap.text)
        is_whole = len(sample.tokens) == len(gap.middle) and sample.ending != "eos"
        right, best = is_whole and split.check(index, generated), chance and math.log(chance)
        losses = [None if x is None else -x / len(gap.middle) for x in (log_prob, best)]
        filled.append(FilledGap(gap.text.start, gap.text.middle, generated, right, gap.text.goal, *losses))
    return filled


# ---- What several tries at each row are worth


def pass_at(k: int, tries: int, right: int) -> float:
    """The chance that k of these tries hold a right one (Chen et al., 2021, arXiv 2107.03374)."""
    return 1 - math.comb(tries - right, k) / math.comb(tries, k)


def scores_of(answers: Sequence[Any], tries: int, asked_share: float = 1.0) -> dict[str, Any]:
    """`answers` holds each row's tries in turn. A row that could not be asked counts as wrong."""
    rows = [answers[first : first + tries] for first in range(0, len(answers), tries)]
    rights, votes = [sum(each.right for each in row) for row in rows], []
    for row in rows:  # of tied answers, the first to be drawn wins
        [(text, _)] = Counter(each.generated for each in row).most_common(1)
        votes.append(next(each.right for each in row if each.generated == text))
    sizes = sorted({2**power for power in range(tries.bit_length())} | {tries})
    chances = {k: asked_share * fmean([pass_at(k, tries, right) for right in rights] or [0]) for k in sizes}
    return {"pass_at": chances, "majority_accuracy": asked_share * fmean(votes or [0])}


# ---- Costs


@torch.no_grad()
def count_costs(model: Any, tokenizer: Tokenizer, split: Any) -> dict[str, float]:
    """The mean calls of an encoder and FLOPs for a few answers, each written alone."""
    if not decodes_itself(model):
        if not check.is_decodable(model):
            return {}
        fits_cache(model)  # this check runs the model, so it must come before the count
    # An allowance is fitted to this count, so there every model must be counted on the same gaps.
    enough = math.inf if hasattr(split, "gaps") and split.file.answer_flops else ENOUGH_PASSES
    indices = epoch_order(0, np.arange(min(split.size, COUNTED_ANSWERS)), split.size)
    answers, passes = 0, list[None]()
    try:
        if hasattr(split, "gaps"):
            tasks = _gap_tasks(model, split, indices, ONE_TRY)
        else:
            tasks = [question.task for question in _questions(model, tokenizer, split, indices, ONE_TRY)]
        with check.no_side_effects(model), ExitStack() as hooks, counting(model.eval()) as flops:
            for encoder in set(model.encoders()):
                hooks.enter_context(encoder.register_forward_pre_hook(lambda *_: passes.append(None)))
            while answers < len(tasks) and len(passes) < enough:
                _write([tasks[answers]], [0])
                answers += 1
    except UserError as error:  # a diverged model must not end its run here
        warn(f"the cost of an answer is not reported: {error}")
        return {}
    costs = {"passes_per_answer": len(passes), "flops_per_answer": flops.total}
    return {name: total / answers for name, total in costs.items() if total}
