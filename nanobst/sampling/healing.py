"""Token healing: a prompt may end inside a token of the text that follows it, as "Wedn" does inside "Wednesday".

Such a prompt's own last tokens are a sequence that training never showed. So a draft first chooses how its prompt
ends: in those tokens, or in any longer token that holds the prompt's last characters. The odds are the model's.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from nanobst.sampling.drafts import BRANCHING, Draft, Healing, check_finite, choose, draws_for
from nanobst.sampling.kv_cache import CachedReader
from nanobst.sampling.writing_task import WritingTask, far_states
from nanobst.tokenizer.edges import Cut, cuts

UNCUT = Cut("", 0, [], [])


def heal(reader: CachedReader, drafts: Sequence[Draft]) -> None:
    """A draft whose prompt ends in a longer token gets that as its first, and a task with a shorter prompt."""
    rows_of = defaultdict(list)
    for row, draft in enumerate(drafts):
        rows_of[draft.task].append(row)
    options = {task: own for task in rows_of if (own := _cuts_of(task))}
    if not options:
        return
    backs = {task: max(cut.replaced for cut in options.get(task, [UNCUT])) for task in rows_of}
    starts = [draft.task.before_last(backs[draft.task]) for draft in drafts]
    leads = {task: [_lead(task, cut, backs[task]) for cut in own] for task, own in options.items()}

    # A task's rows share its prompt in the cache, and take turns to read the ways in which it may end.
    turns: dict[int, dict[int, list[int]]] = defaultdict(dict)
    for task in leads:
        for number, lead in enumerate(leads[task]):
            turn, place = divmod(number, len(rows_of[task]))
            turns[turn][rows_of[task][place]] = lead
    far = far_states([draft.task for draft in drafts])
    read: dict[WritingTask, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for turn_leads in turns.values():
        states = reader.read_along(starts, [turn_leads.get(row, []) for row in range(len(drafts))])
        for row, lead in turn_leads.items():
            task = drafts[row].task
            log_probs = check_finite(task.log_probs(states[row], None if far is None else far[row]))
            cut = options[task][len(read[task])]
            following = log_probs[-1, cut.tokens] if cut.tokens else log_probs.new_zeros(1)
            read[task].append((log_probs[range(len(lead)), lead].sum(), following))

    for task, own in options.items():
        _choose([drafts[row] for row in rows_of[task]], own, backs[task], leads[task], read[task])


def _cuts_of(task: WritingTask) -> list[Cut]:
    if not (task.heals and task.limit) or task.added or task.spaces_given:
        return []
    room = task.window.size - task.window.pinned
    found = cuts(task.tokenizer, task.goal if task.reverse else task.prompt, at_end=not task.reverse)
    return [UNCUT, *found] if (found := [cut for cut in found if cut.replaced < room]) else []


def _lead(task: WritingTask, cut: Cut, back: int) -> list[int]:
    """What this cut has in place of the last `back` tokens that the encoder reads."""
    return task.near[len(task.near) - back : len(task.near) - cut.replaced] + task.in_reading_order(cut.ids)


def _choose(
    drafts: list[Draft],
    options: list[Cut],
    back: int,
    leads: list[list[int]],
    read: list[tuple[Tensor, Tensor]],
) -> None:
    """`read` has the log-probability of each lead, and those of the tokens that may follow it."""
    task, odds = drafts[0].task, torch.cat([lead + following for lead, following in read])
    choices = [
        (number, place) for number, (_, following) in enumerate(read) for place in range(len(following))
    ]
    log_total = odds.logsumexp(0).item()
    picks = choose(odds.expand(len(drafts), -1), draws_for(drafts, "heal", 0), task.decoding)
    for draft, (number, place) in zip(drafts, (choices[pick] for pick in picks.tolist()), strict=True):
        (lead, following), cut = read[number], options[number]
        values, places = following.topk(min(BRANCHING, len(cut.tokens)))
        rivals = {cut.tokens[n]: value for n, value in zip(places.tolist(), values.tolist(), strict=True)}
        draft.healing = Healing(back, leads[number], lead.item(), log_total, rivals)
        if cut.tokens:
            draft.task = task.without(cut, of_prompt=not task.reverse)
            draft.add(cut.tokens[place], following[place].item())
