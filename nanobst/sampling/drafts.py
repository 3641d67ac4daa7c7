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
from nanobst.sampling.likelihood import far_states
from nanobst.sampling.writing_task import Ending, WritingTask


@dataclass(eq=False)
class Draft:
    """One text on its way."""

    number: int
    tokens: list[int] = field(default_factory=list)  # in the order written
    log_prob: float = 0.0  # of all of them, at temperature 1
    ending: Ending = ""
    score: float = 0.0  # what ranks it: `log_prob`, unless a plan says otherwise
    task: WritingTask | None = None  # its own, in a batch of different prompts
    passes: int = 0  # of the model, if it wrote several tokens in each

    @property
    def without_eos(self) -> list[int]:
        return self.tokens[:-1] if self.ending == "eos" else self.tokens

    def add(self, token: int, log_prob: float) -> None:
        self.tokens.append(token)
        self.score = self.log_prob = self.log_prob + log_prob


def steps(
    task: WritingTask, reader: CachedReader, drafts: list[Draft]
) -> Iterator[tuple[list[Draft], Tensor]]:
    """Yield the unfinished drafts and their (B, V) log-probabilities; the caller adds a token to each.

    A draft that ends moves to the back of `drafts`, along with its row of the cache, and costs no more.
    """
    active, tasks = len(drafts), [draft.task or task for draft in drafts]
    far = far_states(tasks)
    while True:
        for row in reversed(range(active)):
            drafts[row].ending = tasks[row].ending(drafts[row].tokens)
            if drafts[row].ending:
                active -= 1
                drafts[row], drafts[active] = drafts[active], drafts[row]
                tasks[row] = tasks[active]
                reader.swap(row, active)
                if far is not None:
                    far[row] = far[active]
        if not active:
            return
        unfinished = drafts[:active]
        near = reader.read([tasks[row].near + drafts[row].tokens for row in range(active)])[:, 0]
        gaps = [own.gap(draft.tokens) for own, draft in zip(tasks, unfinished, strict=False)]
        log_probs = check_finite(task.log_probs(near, None if far is None else far[:active], gaps=gaps))
        lengths = [own.counted(draft.tokens) for own, draft in zip(tasks, unfinished, strict=False)]
        yield unfinished, task.allowed(log_probs, lengths, tasks)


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


def draw(task: WritingTask, drafts: list[Draft]) -> Iterator[None]:
    """Write these empty drafts as one batch, pausing after each token.

    A draw depends on the seed, the draft's number and the step alone, so batching changes no sample.
    """
    tasks = [draft.task or task for draft in drafts]
    longest = max(tasks, key=lambda each: len(each.near) + each.limit)
    reader = longest.reader(len(drafts), longest.limit)
    for step, (unfinished, log_probs) in enumerate(steps(task, reader, list(drafts))):
        numbers = np.array([draft.number for draft in unfinished])
        draws = uniform(row_seeds(derive_seed(task.decoding.seed, "sample", step), numbers), 1)[:, 0]
        tokens = choose(log_probs, torch.from_numpy(draws).float().to(task.device), task.decoding)
        chosen = log_probs.gather(1, tokens[:, None])[:, 0]
        for draft, token, log_prob in zip(unfinished, tokens.tolist(), chosen.tolist(), strict=True):
            draft.add(token, log_prob)
        yield
