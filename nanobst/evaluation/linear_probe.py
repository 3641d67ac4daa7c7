"""Fit a linear classifier from a frozen state to a later token, and test it on rows that it has not seen."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanobst.data.splits import epoch_order
from nanobst.evaluation.subject import Subject
from nanobst.sampling.windows import encode_to_layer

FITTING, TUNING, TESTING = range(3)
# The part of each row, in turn.
PARTS = (FITTING, TESTING, FITTING, TUNING, FITTING, FITTING, TESTING, FITTING, FITTING, FITTING)
LEAST_ROWS = 100  # long rows give only some of their states, so that the examples come from this many
BATCH, STEPS_PER_ROUND, MOST_ROUNDS, PATIENCE = 256, 50, 60, 4


class Examples(NamedTuple):
    states: Tensor  # (N, C)
    targets: Tensor  # (N, K): the token each number of steps ahead, or -1 past the answer or document
    parts: Tensor  # (N,) FITTING, TUNING or TESTING; a row's examples stay together


class ProbeScore(NamedTuple):
    accuracy: float
    majority: float  # the accuracy of always guessing the commonest fitting token
    tested: int


def collect(subject: Subject, layer: int, ahead: Sequence[int], at_prompt_end: bool, most: int) -> Examples:
    """States of the forward encoder alone, since a backward one has read the tokens that are asked for."""
    model, split = subject.model, subject.split
    order, per_row = (
        epoch_order(0, np.arange(min(split.size, most)), split.size),
        most // min(split.size, LEAST_ROWS),
    )
    found, count, size = [], 0, model.config.batch_size
    for first in range(0, len(order), size):
        batch = split.rows(order[first : first + size])
        scored = model.scored(batch) if batch.graded is None else batch.graded
        targets = torch.stack(
            [_tokens_ahead(batch.tokens, scored, k, model.config.eos_id) for k in ahead], dim=2
        )
        place = scored.cumsum(dim=1) - 1  # among its row's scored positions
        stride = (-(-scored.sum(dim=1, keepdim=True) // per_row)).clamp(min=1)
        chosen = scored & (place == 0 if at_prompt_end else place % stride == 0)
        with torch.no_grad():
            states = encode_to_layer(
                model, batch.tokens[:, :-1].to(next(model.parameters()).device), False, layer
            )
        parts = torch.tensor(PARTS)[(first + chosen.nonzero()[:, 0]) % len(PARTS)]
        found.append((states[chosen].float(), targets[chosen].to(states.device), parts.to(states.device)))
        if (count := count + len(parts)) >= most:
            break
    return Examples(*(torch.cat(column)[:most] for column in zip(*found, strict=True)))


def _tokens_ahead(tokens: Tensor, scored: Tensor, k: int, eos: int) -> Tensor:
    """(B, T): token i + k, if all up to it are scored and no EOS lies between; else -1."""
    T = scored.size(1)
    later, scored = F.pad(tokens[:, 1:], (0, k), value=-1), F.pad(scored, (0, k))
    reached = scored[:, :T].clone()
    for step in range(1, k):
        reached &= scored[:, step : step + T] & (later[:, step - 1 : step - 1 + T] != eos)
    return torch.where(reached, later[:, k - 1 : k - 1 + T], -1)


@torch.enable_grad()
def fit_and_test(states: Tensor, targets: Tensor, parts: Tensor, seed: int) -> ProbeScore | None:
    """Logistic regression, stopped where it does best on the tuning rows. None if a part has no example."""
    fitting, tuning, testing = ((parts == part) & (targets >= 0) for part in (FITTING, TUNING, TESTING))
    if not (fitting.any() and tuning.any() and testing.any()):
        return None
    x = (states - states[fitting].mean(dim=0)) / states[fitting].std(dim=0, correction=0).clamp(min=1e-6)
    tokens, labels, counts = targets[fitting].unique(return_inverse=True, return_counts=True)
    weight = x.new_zeros(len(tokens), x.size(1), requires_grad=True)
    bias = counts.float().log().requires_grad_()  # so it starts as the majority guess
    optimizer = torch.optim.AdamW([weight, bias], lr=0.1 / x.size(1) ** 0.5, weight_decay=0)
    inputs, generator = x[fitting], torch.Generator().manual_seed(seed)

    @torch.no_grad()
    def accuracy(chosen: Tensor) -> float:
        guesses = torch.cat([F.linear(piece, weight, bias).argmax(dim=1) for piece in x[chosen].split(1024)])
        return int((tokens[guesses] == targets[chosen]).sum()) / len(guesses)

    majority = tested = accuracy(testing)
    best, best_round = accuracy(tuning), 0
    for done in range(1, MOST_ROUNDS + 1):
        for picks in torch.randint(len(inputs), (STEPS_PER_ROUND, BATCH), generator=generator).to(x.device):
            optimizer.zero_grad()
            F.cross_entropy(F.linear(inputs[picks], weight, bias), labels[picks]).backward()
            optimizer.step()
        if (tuned := accuracy(tuning)) > best:
            best, best_round, tested = tuned, done, accuracy(testing)
        if best == 1 or done - best_round >= PATIENCE:
            break
    return ProbeScore(tested, majority, int(testing.sum()))
