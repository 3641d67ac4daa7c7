"""Let a model answer the prompts of a split greedily, and judge what it writes."""

from typing import Any, NamedTuple

import numpy as np

from nanobst.data.splits import Split
from nanobst.evaluation.gaps import fill_gaps, gap_tasks
from nanobst.evaluation.scoring import Prediction
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.generation import generate_many
from nanobst.sampling.windows import Network
from nanobst.sampling.writing_task import WritingTask, decodes_itself
from nanobst.tasks.gap_rows import Gaps
from nanobst.tokenizer.kinds import Tokenizer

MOST_ROWS_PER_BATCH, MOST_CACHED_VALUES = 256, 1 << 28
MOST_EXTRA_TOKENS = 256  # an answer may be this much longer than the row's own


class _Question(NamedTuple):
    task: WritingTask
    row: int
    expected: list[int]  # with the EOS, if the model has to write one
    answer: list[int]


def rows_per_batch(model: Network, split: Split) -> int:
    """As many as have a KV cache of 1 GiB in float32."""
    config = model.config
    per_row = 2 * config.n_layer * config.kv_heads * config.head_size * split.width
    return max(1, min(MOST_ROWS_PER_BATCH, MOST_CACHED_VALUES // per_row))


def writing_tasks(
    model: Network, tokenizer: Tokenizer, split: Split, indices: np.ndarray
) -> list[WritingTask]:
    """What `predict` has the model write for these rows."""
    if isinstance(split, Gaps):
        return gap_tasks(model, split, indices)
    return [question.task for question in _questions(model, tokenizer, split, indices)]


def _questions(model: Network, tokenizer: Tokenizer, split: Split, indices: np.ndarray) -> list[_Question]:
    batch = split.rows(indices)
    if batch.graded is None:
        return []
    config, greedy = model.config, Decoding(temperature=0, rollout_batch_size=len(indices))
    room = max(config.block_size + 1, split.width)
    questions = []
    for index, tokens, graded in zip(
        indices.tolist(), batch.tokens.tolist(), batch.graded.numpy(), strict=True
    ):
        if not graded.any():
            continue
        start, end = _last_run(graded)
        prompt, expected = tokens[: start + 1], tokens[start + 1 : end + 1]
        task = WritingTask(model, tokenizer, prompt, [], greedy)
        answer = expected[:-1] if expected[-1] in task.end_ids else expected
        if config.answer_length or answer == expected:  # with its length given, it need not stop in time
            task.limit, expected = len(answer), answer
            task.least = task.limit if decodes_itself(model) else task.least
        else:
            task.limit = min(room - len(prompt), len(expected) + MOST_EXTRA_TOKENS)
        questions.append(_Question(task, index, expected, answer))
    return questions


def predict(model: Network, tokenizer: Tokenizer, split: Split, indices: np.ndarray) -> list[Any]:
    """A `Prediction` for each of these rows that has an answer, in order. They are written as one batch."""
    if isinstance(split, Gaps):
        return fill_gaps(model, split, indices)
    questions, predictions = _questions(model, tokenizer, split, indices), []
    samples = generate_many([question.task for question in questions])
    for (task, index, expected, answer), [sample] in zip(questions, samples, strict=True):
        # A model that decodes itself need not write the EOS.
        is_exact = sample.tokens == expected or (sample.ending == "eos" and sample.tokens == answer)
        right = is_exact if split.check is None else bool(split.check(index, sample.generated))
        prompt_text = tokenizer.spell(task.prompt[len(task.opening) :] if _opens(task) else task.prompt)
        predictions.append(Prediction(prompt_text, task.text_of(answer), sample.generated, right))
    return predictions


def _opens(task: WritingTask) -> bool:
    return task.prompt[: len(task.opening)] == task.opening


def _last_run(graded: np.ndarray) -> tuple[int, int]:
    """Where the last stretch of True starts and ends. In a chat, that is the last answer."""
    edges = np.flatnonzero(np.diff(graded, prepend=False, append=False))
    return int(edges[-2]), int(edges[-1])
