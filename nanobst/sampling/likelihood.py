"""How probable a model finds texts that are given, read as padded batches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nanobst import check
from nanobst.errors import UserError
from nanobst.sampling.windows import Passage, read_passages
from nanobst.sampling.writing_task import WritingTask, takes_goal

TEXTS_PER_ROUND = 64  # bounds the states that are held
LOGITS_PER_PASS = 512  # rows of them


class Likelihood(NamedTuple):
    log_probs: Tensor  # (N,) of each token, given those written before it
    is_greedy: Tensor  # (N,) whether it was the likeliest one


def far_states(tasks: Sequence[WritingTask]) -> Tensor | None:
    """(B, C) states of the texts that these tasks write toward; None if the model has one encoder."""
    if not tasks[0].far:
        return None
    passages = [Passage(task.far_window, task.far, 1) for task in tasks]
    return torch.cat(read_passages(tasks[0].model, not tasks[0].reverse, passages))


def likelihoods(
    tasks: Sequence[WritingTask], texts: Sequence[list[int]], advance: Callable[[int], object] = int
) -> list[Likelihood]:
    """Of each text, in the order of writing, as its task's continuation. The tasks share a model and a mode."""
    if tasks:
        check.require_decodable(tasks[0].model)
        if not takes_goal(tasks[0].model) and any(task.goal for task in tasks):
            raise UserError(
                "this model's probabilities take no goal, which only its generate_batch reads; drop it"
            )
    found: dict[int, Likelihood] = {}
    order = sorted(range(len(tasks)), key=lambda n: (len(tasks[n].near) + len(texts[n]), tasks[n].near))
    for first in range(0, len(order), TEXTS_PER_ROUND):
        chosen = order[first : first + TEXTS_PER_ROUND]
        found |= dict(
            zip(chosen, _round([tasks[n] for n in chosen], [texts[n] for n in chosen]), strict=True)
        )
        advance(len(chosen))
    return [found[n] for n in range(len(tasks))]


def token_log_probs(task: WritingTask, written: list[int]) -> Tensor:
    """How probable each of these tokens is, given those written before it."""
    return likelihoods([task], [written])[0].log_probs


def _round(tasks: list[WritingTask], texts: list[list[int]]) -> list[Likelihood]:
    first, lengths = tasks[0], [len(text) for text in texts]
    pairs = zip(tasks, texts, strict=True)
    passages = [Passage(task.window, task.near + text[:-1], len(text)) for task, text in pairs]
    near, far = torch.cat(read_passages(first.model, first.reverse, passages)), far_states(tasks)
    if far is not None:
        far = far.repeat_interleave(torch.tensor(lengths, device=first.device), dim=0)
    targets = torch.tensor([token for text in texts for token in text], device=first.device)
    gaps = [task.gap(text, n) for task, text in zip(tasks, texts, strict=True) for n in range(len(text))]
    log_probs, is_greedy = torch.zeros(len(targets)), torch.zeros(len(targets), dtype=torch.bool)
    for start in range(0, len(targets), LOGITS_PER_PASS):
        rows = slice(start, start + LOGITS_PER_PASS)
        every = first.log_probs(near[rows], None if far is None else far[rows], gaps=gaps[rows])
        log_probs[rows] = every.gather(1, targets[rows, None])[:, 0]
        is_greedy[rows] = every.argmax(dim=1) == targets[rows]
    return list(map(Likelihood, log_probs.split(lengths), is_greedy.split(lengths)))
