"""Reach a goal with any left-to-right model, by importance sampling.

Several middles m are drawn from a proposal q: the model itself, or its goal head if it has one. Each is weighed by
p(m | start) p(goal | start, m) / q(m), where p is the model with no goal, and one is kept with those odds. With more
tries, that tends to the model's own distribution of the middle between the start and the goal.

If the length is free, a draw could end after any of its tokens. One such place is picked, by how likely the goal is
to begin there, and the draw weighs as much as all of them. Where a token could reach across the goal's edge, each way
to cut the goal gets tries of its own, which must end in such a token.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from nanobst.sampling.drafts import Draft, add_tokens, draws_for, pick, reader_for, steps, uniform_for
from nanobst.sampling.healing import heal
from nanobst.sampling.kv_cache import CachedReader
from nanobst.sampling.windows import long_stride
from nanobst.sampling.writing_task import Ending, WritingTask, far_states, is_fim, score_states, takes_goal
from nanobst.tokenizer.base import shared_start
from nanobst.tokenizer.edges import cuts, is_usual

TRIES, TRIES_WITHOUT_HEAD = 8, 32
JOINING_TOKENS = 32  # of the goal are scored; later ones hardly depend on the middle
TRY_STRIDE = 2**32  # try k of sample n is drawn as sample n + k * this, so the first is the plain sample
MISS = 1e-4  # a goal is missed if its first token is less likely than this, or than a blind guess


class Way(NamedTuple):
    """One way to meet the goal."""

    task: WritingTask  # of its tries
    joiners: list[int]  # one of these tokens marks the place where the goal begins
    wordy: list[int]  # those of them that add more than spaces to the middle
    spans: bool  # they hold the middle's end, and not only the goal's start or an EOS
    judge: WritingTask  # p
    ahead: list[int]  # what p must give after the middle


class Join(NamedTuple):
    """A place at which a try could end."""

    tokens: list[int]  # before the joiner
    log_prob: float
    joiner: int
    joiner_log_prob: float


@dataclass(eq=False)
class Try(Draft):
    """It is drawn one token past its end, so that the end itself is weighed as a place for the goal."""

    way: Way = field(kw_only=True)
    log_allowed: float = 0.0  # of the tokens that it could choose from; its draws were scaled up by this
    log_odds: float = -math.inf  # of all its places
    join: Join | None = None  # the one that is picked so far
    log_whole: float = -math.inf  # p of the middle that ends there, and of the goal
    log_weight: float = -math.inf

    def look_for_end(self) -> Ending:
        if not self.tokens:
            return ""
        return "eos" if self.tokens[-1] in self.task.end_ids else self.task.ending(self.tokens[:-1])

    def may_end(self) -> bool:
        return bool(self.task.ending(self.tokens)) or (self.task.model.learns_to_stop() and super().may_end())

    def offer(self, join: Join, log_odds: float, draw: float) -> None:
        """Of all the places that are offered, each ends up picked with its own odds."""
        log_odds += self.healing.log_total + self.log_allowed
        self.log_odds = float(np.logaddexp(self.log_odds, log_odds))
        if log_odds > -math.inf and draw < math.exp(log_odds - self.log_odds):
            self.join = join


def tries_of(task: WritingTask) -> int:
    return task.decoding.join_tries or (TRIES if takes_goal(task.model) else TRIES_WITHOUT_HEAD)


def is_weighed(task: WritingTask) -> bool:
    """With one try there is nothing to choose, unless only its goal can tell a model where to stop."""
    if task.decoding.searches:
        return False
    return task.fills_in and (tries_of(task) > 1 or (task.least < task.limit and not takes_goal(task.model)))


def join(drafts: list[Draft]) -> Iterator[None]:
    """Fill these empty drafts, pausing after each step."""
    ways = {task: _ways(task) for task in dict.fromkeys(draft.task for draft in drafts)}
    groups = [_tries(draft, ways[draft.task]) for draft in drafts]
    by_window, size = defaultdict(list), drafts[0].task.decoding.rollout_batch_size
    for each in chain(*groups):  # a fim GPT pins its goal, which each way cuts at another place
        by_window[each.task.window, each.way.judge.window].append(each)
    for alike in by_window.values():
        reader = reader_for(alike, min(size, len(alike)), JOINING_TOKENS)
        for first in range(0, len(alike), size):
            batch = alike[first : first + size]
            yield from _draw(reader, batch)
            _weigh(reader, batch)
    for draft, group, draw in zip(drafts, groups, draws_for(drafts, "keep", 0).tolist(), strict=True):
        if temperature := draft.task.decoding.temperature:
            weights = torch.tensor([each.log_weight for each in group], dtype=torch.float64)
            _keep(draft, group[pick(((weights - weights.max()) / temperature).softmax(dim=0), draw)])
        else:
            _keep(draft, max(group, key=lambda each: each.log_whole))
    yield


def _ways(task: WritingTask) -> list[Way]:
    tokenizer, of_prompt = task.tokenizer, task.reverse
    if task.decoding.temperature == 0:  # it looks for the likeliest text, among the greedy one and some draws
        task = task.changed(decoding=replace(task.decoding, temperature=1.0, seed=0))
    found = cuts(tokenizer, task.prompt if of_prompt else task.goal, of_prompt) if task.heals else []
    found = [cut for cut in found if is_usual(tokenizer, cut, of_prompt)]
    tasks = [task, *(task.without(cut, of_prompt) for cut in found)]
    if is_fim(task.model):  # it knows only texts with a goal, so p is told what all the ways leave of it
        shared = reduce(lambda a, b: a[: shared_start(a, b)], (own.goal[::-1] for own in tasks))
        judges = [task.changed(goal=shared[::-1])] * len(tasks) if found else tasks
        aheads = [[*own.goal[: len(own.goal) - len(shared)], task.eos] for own in tasks]
    else:
        judges = [own.with_nothing_ahead() if own.far else own for own in tasks]
        unscored = max(0, len(task.ahead) - JOINING_TOKENS)  # all ways are scored up to one place
        aheads = [own.ahead[: len(own.ahead) - unscored] for own in tasks]
    first = [task.eos] if takes_goal(task.model) else aheads[0][:1]
    ways = [Way(task, first, first, False, judges[0], aheads[0])]
    for cut, own, judge, ahead in zip(found, tasks[1:], judges[1:], aheads[1:], strict=True):
        wordy = [token for token in cut.tokens if own.spelling([token], is_whole=True).strip()]
        ways.append(Way(own, cut.tokens, wordy, True, judge, ahead))
    return ways


def _tries(draft: Draft, ways: list[Way]) -> list[Try]:
    count, is_greedy = tries_of(draft.task), draft.task.decoding.temperature == 0
    first = 0 if is_greedy else draft.number
    return [
        Try(way.task, first + (n * count + k) * TRY_STRIDE, is_greedy=is_greedy and k == 0, way=way)
        for n, way in enumerate(ways)
        for k in range(count)
    ]


def _draw(reader: CachedReader, tries: list[Try]) -> Iterator[None]:
    """Afterwards they stand in the order of the cache's rows."""
    heal(reader, tries)
    # One token may hold the end of the prompt, all of the middle and the start of the goal.
    for each in tries:
        task, first = each.task, each.tokens[:1]
        if each.way.spans and first and first[0] in each.way.joiners and task.least <= 1:
            middle = task.spelling(first, is_whole=True)
            if middle.strip() if task.needs_words else middle:
                each.offer(Join([], 0.0, first[0], each.log_prob), 0.0, 0.0)
    for step, (unfinished, log_probs) in enumerate(steps(reader, tries)):
        draws = uniform_for(unfinished, "join", step, 2).tolist()
        totals = log_probs.logsumexp(dim=1).tolist()
        for each, own, (which, whether), total in zip(unfinished, log_probs, draws, totals, strict=True):
            if joiners := _joiners(each):
                odds = own[joiners]
                place = pick(odds.double().softmax(dim=0), which) if len(joiners) > 1 else 0
                found = Join(list(each.tokens), each.log_prob, joiners[place], odds[place].item())
                each.offer(found, odds.logsumexp(dim=0).item(), whether)
            each.log_allowed += total
        add_tokens(unfinished, log_probs, step)
        yield


def _joiners(each: Try) -> list[int]:
    """Those that may come next."""
    task, way = each.task, each.way
    if not way.spans:
        return way.joiners if each.may_end() else []
    if task.ending(each.tokens) or len(each.tokens) + 1 < task.least:
        return []
    return way.wordy if task.is_blank(each.tokens) else way.joiners


def _weigh(reader: CachedReader, tries: list[Try]) -> None:
    """Read on from the cache, which holds the prompts. Where p made the draw, it holds the middles too."""
    starts, texts, known = [], [], []
    for each in tries:
        way, healing, found = each.way, each.healing, each.join or Join([], 0.0, 0, 0.0)
        rest = [found.joiner] * way.spans + way.ahead if each.join else []
        if way.judge is way.task:
            starts.append(each.task.near + found.tokens)
            texts.append(rest)
            known.append(healing.log_prob + found.log_prob)
        else:
            starts.append(way.judge.before_last(healing.back))
            texts.append(healing.lead + found.tokens + rest if each.join else [])
            known.append(0.0)
    judge, usual = tries[0].way.judge, reader.window
    reader.window = replace(judge.window, stride=max(usual.stride, long_stride(judge.model.config)))
    states = reader.read_along(starts, [text[:-1] for text in texts])
    reader.window = usual
    near = torch.cat([x[: len(text)] for x, text in zip(states, texts, strict=True)])
    # A joint BST would run its head on the empty goal, only to throw that away.
    far = None if judge.model.config.bst_head_only_with_goal and not judge.reverse else far_states([judge])
    scores = score_states(judge, near, None if far is None else far.expand_as(near), texts)
    least = math.log(max(MISS, 1 / judge.tokenizer.plain_size))
    for each, before, (log_probs, _) in zip(tries, known, scores, strict=True):
        if each.join is not None:
            each.log_whole = before + log_probs.sum().item()
            proposed = each.healing.log_prob + each.join.log_prob + each.join.joiner_log_prob
            each.log_weight = each.log_whole + each.log_odds - proposed
            each.reaches_goal = bool(log_probs[-len(each.way.ahead) - each.way.spans] >= least)


def _keep(draft: Draft, best: Try) -> None:
    assert best.join is not None
    task, (tokens, log_prob, joiner, joiner_log_prob) = best.task, best.join
    is_written = best.way.spans or (takes_goal(task.model) and not task.ending(tokens))
    draft.task, draft.reaches_goal = task, best.reaches_goal
    draft.tokens, draft.score = tokens + [joiner] * is_written, log_prob + joiner_log_prob * is_written
    draft.ending = task.ending(draft.tokens) or "eos"
