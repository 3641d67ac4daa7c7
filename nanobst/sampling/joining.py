"""Sample a fill-in of a given length several times, and keep the try that leads best into its goal.

A draw that has wandered cannot always reach its goal in the tokens that are left, and by then it is too late to
go back. The goal's probability after the text shows which draws arrived.
"""

from collections.abc import Iterator

from nanobst.sampling.drafts import Draft, draw
from nanobst.sampling.likelihood import likelihoods
from nanobst.sampling.writing_task import WritingTask, first_document, takes_length

SCORED_TOKENS = 32  # of the goal; later ones hardly depend on the join
TRY_STRIDE = 2**32  # try k of sample n is drawn as sample n + k * this, so the first is the plain sample


def tries(task: WritingTask) -> int:
    decoding = task.decoding
    is_sampled_to_length = decoding.length and decoding.temperature > 0 and task.fills_in
    return decoding.join_tries if is_sampled_to_length and takes_length(task.model) else 1


def draw_best(task: WritingTask, drafts: list[Draft]) -> Iterator[None]:
    """As `draw`, but the drafts are filled only at the end."""
    tasks = [draft.task or task for draft in drafts]
    groups = [
        [Draft(draft.number + k * TRY_STRIDE, task=own) for k in range(tries(own))]
        for draft, own in zip(drafts, tasks, strict=True)
    ]
    every, size = [each for group in groups for each in group], task.decoding.rollout_batch_size
    for first in range(0, len(every), size):
        for _ in draw(task, every[first : first + size]):
            pass
    rivals = [each for group in groups if len(group) > 1 for each in group]
    joins = dict(zip(rivals, _goal_log_probs(rivals), strict=True))
    for draft, group in zip(drafts, groups, strict=True):
        best = max(group, key=lambda each: joins.get(each, 0.0))
        vars(draft).update(vars(best) | {"number": draft.number})
    yield


def _goal_log_probs(drafts: list[Draft]) -> list[float]:
    """Of each one's goal as the text that follows it, read with nothing on the far side."""
    readings, goals = [], []
    for draft in drafts:
        assert draft.task is not None
        goals.append(first_document(draft.task.far[::-1], draft.task.model.config.eos_id)[:SCORED_TOKENS])
        readings.append(draft.task.continuing(draft.without_eos))
    return [each.log_probs.sum().item() for each in likelihoods(readings, goals)]
