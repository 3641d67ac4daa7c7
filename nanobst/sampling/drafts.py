"""Write a batch of texts a token at a time, and draw those tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from nanobst.errors import UserError
from nanobst.randomness import derive_seed, row_seeds, uniform
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.kv_cache import CachedReader
from nanobst.sampling.writing_task import Ending, WritingTask, far_states, likelihoods, takes_length

JOINING_TOKENS = 32  # of the goal; later ones hardly depend on the join
TRY_STRIDE = 2**32  # try k of sample n is drawn as sample n + k * this, so the first is the plain sample


@dataclass(eq=False)
class Draft:
    """One text on its way."""

    task: WritingTask
    number: int  # with the seed, it decides the random draws
    tokens: list[int] = field(default_factory=list)  # in the order written
    log_prob: float = 0.0  # of all of them, at temperature 1
    score: float = 0.0  # what ranks it: `log_prob`, unless a plan says otherwise
    ending: Ending = ""
    passes: int = 0  # of the model, if it wrote several tokens in each

    @property
    def without_eos(self) -> list[int]:
        return self.tokens[:-1] if self.task.ending(self.tokens) == "eos" else self.tokens

    def add(self, token: int, log_prob: float) -> None:
        self.tokens.append(token)
        self.score = self.log_prob = self.log_prob + log_prob


def steps(reader: CachedReader, drafts: list[Draft]) -> Iterator[tuple[list[Draft], Tensor]]:
    """Yield the unfinished drafts and their (B, V) log-probabilities; the caller adds a token to each.

    A draft that ends moves to the back of `drafts`, along with its row of the cache, and costs no more.
    """
    active, task, far = len(drafts), drafts[0].task, far_states([draft.task for draft in drafts])
    while True:
        for row in reversed(range(active)):
            drafts[row].ending = drafts[row].task.ending(drafts[row].tokens)
            if drafts[row].ending:
                active -= 1
                drafts[row], drafts[active] = drafts[active], drafts[row]
                reader.swap(row, active)
                if far is not None:
                    far[row] = far[active]
        if not (unfinished := drafts[:active]):
            return
        near = reader.read([draft.task.near + draft.tokens for draft in unfinished])[:, 0]
        gaps = [draft.task.gap(draft.tokens) for draft in unfinished]
        log_probs = check_finite(task.log_probs(near, None if far is None else far[:active], gaps=gaps))
        yield unfinished, task.allowed(log_probs, [draft.task.may_end(draft.tokens) for draft in unfinished])


def check_finite(log_probs: Tensor) -> Tensor:
    if log_probs[:, 0].isnan().any():  # one NaN spreads over its whole row
        raise UserError("the model's output is not finite; try --dtype=float32 or an earlier checkpoint")
    return log_probs


def odds(log_probs: Tensor, decoding: Decoding) -> tuple[Tensor, Tensor]:
    """Two (B, k): the weights after temperature, top_k and top_p, largest first, and their tokens."""
    values, tokens = log_probs.topk(min(decoding.top_k or log_probs.size(1), log_probs.size(1)))
    weights = ((values - values[:, :1]) / max(decoding.temperature, 1e-30)).exp()
    weights = weights.masked_fill(values == -torch.inf, 0)
    if decoding.top_p < 1:
        before = weights.cumsum(dim=1) - weights
        weights = weights * (before < decoding.top_p * weights.sum(dim=1, keepdim=True))
    return weights, tokens


def choose(log_probs: Tensor, draws: Tensor, decoding: Decoding) -> Tensor:
    """(B, V) and (B,) draws from [0, 1) -> (B,) tokens, by inverting the cumulative distribution."""
    if decoding.temperature == 0:
        return log_probs.argmax(dim=1)
    weights, tokens = odds(log_probs, decoding)
    cumulative = weights.cumsum(dim=1)
    rank = (cumulative < draws[:, None] * cumulative[:, -1:]).sum(dim=1, keepdim=True)
    return tokens.gather(1, rank)[:, 0]


def draw(drafts: list[Draft]) -> Iterator[None]:
    """Write these empty drafts as one batch, pausing after each token.

    A draw depends on the seed, the draft's number and the step alone, so batching changes no sample.
    """
    task = max((draft.task for draft in drafts), key=lambda each: len(each.near) + each.limit)
    for step, (unfinished, log_probs) in enumerate(steps(task.reader(len(drafts), task.limit), list(drafts))):
        numbers = np.array([draft.number for draft in unfinished])
        draws = uniform(row_seeds(derive_seed(task.decoding.seed, "sample", step), numbers), 1)[:, 0]
        tokens = choose(log_probs, torch.from_numpy(draws).float().to(task.device), task.decoding)
        chosen = log_probs.gather(1, tokens[:, None])[:, 0]
        for draft, token, log_prob in zip(unfinished, tokens.tolist(), chosen.tolist(), strict=True):
            draft.add(token, log_prob)
        yield


def tries(task: WritingTask) -> int:
    """A fill-in that has wandered cannot always reach its goal in the tokens that are left, so several are drawn."""
    is_sampled_to_length = task.decoding.length and task.decoding.temperature > 0 and task.fills_in
    return task.decoding.join_tries if is_sampled_to_length and takes_length(task.model) else 1


def draw_best(drafts: list[Draft]) -> Iterator[None]:
    """Fill each draft with the try after which its goal is likeliest, as text that has nothing on its far side."""
    groups = [[Draft(d.task, d.number + k * TRY_STRIDE) for k in range(tries(d.task))] for d in drafts]
    every, size = [each for group in groups for each in group], drafts[0].task.decoding.rollout_batch_size
    for first in range(0, len(every), size):
        yield from draw(every[first : first + size])
    rivals = [each for group in groups if len(group) > 1 for each in group]
    goals = likelihoods(
        [each.task.continuing(each.without_eos) for each in rivals],
        [each.task.target[:JOINING_TOKENS] for each in rivals],
    )
    joins = {each: goal.log_probs.sum().item() for each, goal in zip(rivals, goals, strict=True)}
    for draft, group in zip(drafts, groups, strict=True):
        best = max(group, key=lambda each: joins.get(each, 0.0))
        draft.tokens, draft.score, draft.ending = best.tokens, best.score, best.ending
    yield
