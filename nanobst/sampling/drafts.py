"""Write a batch of texts a token at a time, and draw those tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from nanobst.errors import UserError
from nanobst.randomness import derive_seed, row_seeds, uniform
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.kv_cache import CachedReader
from nanobst.sampling.writing_task import Ending, WritingTask, far_states

BRANCHING = 5  # a search takes the likeliest token and queues the rest of this many
AnyDraft = TypeVar("AnyDraft", bound="Draft")


class Healing(NamedTuple):
    """How a draft's prompt came to end, as healing.py chose."""

    back: int  # the choice was about this many of the prompt's last tokens
    lead: list[int]  # what stands in their place
    log_prob: float  # of that
    log_total: float  # of all the choices
    rivals: dict[int, float] = {}  # the likeliest tokens after the lead, and their log-probabilities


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
    is_greedy: bool = False  # whatever the temperature
    healing: Healing = Healing(0, [], 0.0, 0.0)
    reaches_goal: bool | None = None  # None unless it was weighed by its goal

    @property
    def without_eos(self) -> list[int]:
        return self.tokens[:-1] if self.task.ending(self.tokens) == "eos" else self.tokens

    def look_for_end(self) -> Ending:
        return self.task.ending(self.tokens)

    def may_end(self) -> bool:
        return self.task.may_end(self.tokens)

    def add(self, token: int, log_prob: float) -> None:
        self.tokens.append(token)
        self.score = self.log_prob = self.log_prob + log_prob


def steps(reader: CachedReader, drafts: list[AnyDraft]) -> Iterator[tuple[list[AnyDraft], Tensor]]:
    """Yield the unfinished drafts and their (B, V) log-probabilities; the caller adds a token to each.

    A draft that ends moves to the back of `drafts`, along with its row of the cache, and costs no more.
    """
    active, task, far = len(drafts), drafts[0].task, far_states([draft.task for draft in drafts])
    while True:
        for row in reversed(range(active)):
            drafts[row].ending = drafts[row].look_for_end()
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
        yield unfinished, task.allowed(log_probs, [draft.may_end() for draft in unfinished])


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


def pick(weights: Tensor, draw: float) -> int:
    """One place among (N,) weights, for a draw from [0, 1)."""
    cumulative = weights.double().cumsum(dim=0)
    return min(int((cumulative <= draw * cumulative[-1]).sum()), len(cumulative) - 1)


def uniform_for(drafts: Sequence[Draft], purpose: str, step: int, count: int) -> np.ndarray:
    """(B, count). They depend on the seed, the draft's number and the step alone, so batching changes no sample."""
    seed = derive_seed(drafts[0].task.decoding.seed, purpose, step)
    return uniform(row_seeds(seed, np.array([draft.number for draft in drafts])), count)


def draws_for(drafts: Sequence[Draft], purpose: str, step: int) -> Tensor:
    """(B,) for `choose`, to which 0 means the likeliest."""
    draws = uniform_for(drafts, purpose, step, 1)[:, 0] * [not draft.is_greedy for draft in drafts]
    return torch.from_numpy(draws).float().to(drafts[0].task.device)


def add_tokens(drafts: Sequence[Draft], log_probs: Tensor, step: int) -> None:
    tokens = choose(log_probs, draws_for(drafts, "sample", step), drafts[0].task.decoding)
    chosen = log_probs.gather(1, tokens[:, None])[:, 0]
    for draft, token, log_prob in zip(drafts, tokens.tolist(), chosen.tolist(), strict=True):
        draft.add(token, log_prob)


def reader_for(drafts: Sequence[Draft], rows: int, more_tokens: int = 0) -> CachedReader:
    task = max((draft.task for draft in drafts), key=lambda each: len(each.near) + each.limit)
    length = len(task.near) + task.limit + more_tokens + 1
    return CachedReader(task.model, task.reverse, task.window, rows, length)
