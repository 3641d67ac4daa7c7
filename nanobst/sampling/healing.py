"""Token healing: a prompt may end inside a token of the text that follows it, as "Wedn" does inside "Wednesday".

Such a prompt's own last tokens are a sequence that training never showed. So a draft first chooses how its prompt
ends: in those tokens, or in any longer token that holds the prompt's last characters. The odds are the model's.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nanobst.sampling.drafts import BRANCHING, Draft, Healing, check_finite, choose, draws_for
from nanobst.sampling.kv_cache import CachedReader
from nanobst.sampling.writing_task import WritingTask, far_states
from nanobst.tokenizer.edges import Cut, cuts

UNCUT = Cut("", 0, [], [])


class Option(NamedTuple):
    """One way for a prompt to end."""

    cut: Cut
    lead: list[int]  # what it has in place of the prompt's last tokens
    log_prob: Tensor  # of that
    following: Tensor  # the log-probabilities of the cut's tokens after it


def heal(reader: CachedReader, drafts: Sequence[Draft]) -> None:
    """A draft whose prompt ends in a longer token gets that as its first, and a task with a shorter prompt."""
    rows_of = defaultdict(list)
    for row, draft in enumerate(drafts):
        rows_of[draft.task].append(row)

    # A task's rows share its prompt in the cache, and take turns to read the ways in which it may end.
    turns: dict[int, dict[int, Cut]] = defaultdict(dict)
    backs = dict.fromkeys(rows_of, 0)  # how many of each prompt's last tokens may be replaced
    for task, rows in rows_of.items():
        for number, cut in enumerate(_cuts_of(task)):
            turn, place = divmod(number, len(rows))
            turns[turn][rows[place]] = cut
            backs[task] = max(backs[task], cut.replaced)
    if not turns:
        return
    tasks, options = [draft.task for draft in drafts], defaultdict(list)
    starts, far = [task.before_last(backs[task]) for task in tasks], far_states(tasks)
    for cut_of in turns.values():
        leads = {row: _lead(tasks[row], cut, backs[tasks[row]]) for row, cut in cut_of.items()}
        states = reader.read_along(starts, [leads.get(row, []) for row in range(len(drafts))])
        for row, cut in cut_of.items():
            task, lead = tasks[row], leads[row]
            log_probs = check_finite(task.log_probs(states[row], None if far is None else far[row]))
            following = log_probs[-1, cut.tokens] if cut.tokens else log_probs.new_zeros(1)
            options[task].append(Option(cut, lead, log_probs[range(len(lead)), lead].sum(), following))
    for task, own in options.items():
        _choose([drafts[row] for row in rows_of[task]], own, backs[task])


def _cuts_of(task: WritingTask) -> list[Cut]:
    if not (task.heals and task.limit) or task.added or task.spaces_given:
        return []
    room = task.window.size - task.window.pinned
    found = cuts(task.tokenizer, task.goal if task.reverse else task.prompt, at_end=not task.reverse)
    return [UNCUT, *found] if (found := [cut for cut in found if cut.replaced < room]) else []


def _lead(task: WritingTask, cut: Cut, back: int) -> list[int]:
    """What this cut has in place of the last `back` tokens that the encoder reads."""
    return task.near[len(task.near) - back : len(task.near) - cut.replaced] + task.in_reading_order(cut.ids)


def _choose(drafts: list[Draft], options: list[Option], back: int) -> None:
    task, odds = drafts[0].task, torch.cat([option.log_prob + option.following for option in options])
    choices = [(option, place) for option in options for place in range(len(option.following))]
    log_total = odds.logsumexp(0).item()
    picks = choose(odds.expand(len(drafts), -1), draws_for(drafts, "heal", 0), task.decoding)
    for draft, pick in zip(drafts, picks.tolist(), strict=True):
        (cut, lead, log_prob, following), place = choices[pick]
        values, places = following.topk(min(BRANCHING, len(cut.tokens)))
        rivals = {cut.tokens[n]: value for n, value in zip(places.tolist(), values.tolist(), strict=True)}
        draft.healing = Healing(back, lead, log_prob.item(), log_total, rivals)
        if cut.tokens:
            draft.task = task.without(cut, of_prompt=not task.reverse)
            draft.add(cut.tokens[place], following[place].item())
