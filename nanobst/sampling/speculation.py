"""Self-speculative decoding: a model's cheap heads draft some tokens, and one pass of the model checks them all.

A drafted token is kept with probability min(1, p / q), where p is the model's distribution and q the draft's. The
first that fails is drawn again from what p has beyond q. So the text has the model's own distribution, however
poor the drafts are (Leviathan et al., 2023; Chen et al., 2023).
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanobst.nn.lookahead import Past
from nanobst.randomness import derive_seed
from nanobst.sampling.drafts import Draft, check_finite, odds, pick, reader_for
from nanobst.sampling.healing import heal
from nanobst.sampling.kv_cache import threads_for
from nanobst.sampling.writing_task import WritingTask, far_states


def speculate(text: Draft) -> Iterator[None]:
    """Write one text, pausing after each pass of the model."""
    reader = reader_for([text], 1)
    heal(reader, [text])
    yield
    task, model, far = text.task, text.task.model, far_states([text.task])
    draws = np.random.default_rng(derive_seed(task.decoding.seed, "speculate", text.number))
    nothing = torch.empty(1, 0, model.config.n_embd, dtype=next(model.parameters()).dtype, device=task.device)
    past, unread = Past([], nothing, nothing), len(task.near) + len(text.tokens)
    guesses: list[int] = []
    guessed_from: list[Tensor] = []
    while not task.ending(text.tokens):
        states, below = _read(model, reader, task.near + text.tokens + guesses, unread + len(guesses))
        may_end = [task.may_end(text.tokens + guesses[:n]) for n in range(len(guesses) + 1)]
        with threads_for(len(may_end), model.config):
            log_probs = check_finite(task.log_probs(states[0, -len(may_end) :], far))
            log_probs = task.allowed(log_probs, may_end).cpu()
            tokens = _checked(log_probs, guesses, guessed_from, task, draws)
        for token, log_prob in zip(tokens, log_probs[range(len(tokens)), tokens].tolist(), strict=True):
            if not task.ending(text.tokens):
                text.add(token, log_prob)
        text.passes += 1
        yield

        # Once the window moves, every state changes, and there is nothing to draft from.
        room = min(task.limit - len(text.tokens) - 1, task.window.size - len(task.near) - len(text.tokens))
        kept, unread, guesses, guessed_from = unread + len(tokens) - 1, 1, [], []
        if room > 0 and not task.ending(text.tokens):
            past.tokens = task.near + text.tokens
            past.states = torch.cat([past.states, states[:, :kept]], dim=1)
            past.below_last_block = torch.cat([past.below_last_block, below[:, :kept]], dim=1)
            with threads_for(1, model.config):
                guesses, guessed_from = _guess(text, past, min(room, task.decoding.draft_tokens), draws)


def _guess(text: Draft, past: Past, count: int, draws: np.random.Generator) -> tuple[list[int], list[Tensor]]:
    """Up to `count` drafted tokens and, unless they are greedy, the distributions that they were drawn from."""
    task, guesses, guessed_from = text.task, list[int](), list[Tensor]()
    for logits in islice(task.model.draft(past), count):
        if task.decoding.temperature == 0:
            guesses.append(int(logits.argmax()))
        else:
            allowed = task.allowed(logits[None].float(), [task.may_end(text.tokens + guesses)])
            guessed_from.append(_distribution(allowed.cpu(), task)[0])
            guesses.append(pick(guessed_from[-1], draws.random()))
        if guesses[-1] in task.end_ids:  # what follows it would be another document
            break
        past.tokens.append(guesses[-1])
    return guesses, guessed_from


def _read(model: Any, reader: Any, tokens: list[int], count: int) -> tuple[Tensor, Tensor]:
    """Two (1, count, C) for the last tokens: their states, and what the last block made those from."""
    seen = []
    with model.encoders()[0].blocks[-1].register_forward_pre_hook(lambda _, given: seen.append(given[0][:1])):
        states = reader.read([tokens], count)
    return states, torch.cat(seen, dim=1)[:, -count:]


def _checked(
    log_probs: Tensor,
    guesses: list[int],
    guessed_from: list[Tensor],
    task: WritingTask,
    draws: np.random.Generator,
) -> list[int]:
    """The guesses that pass, and then one token of the model's own."""
    if task.decoding.temperature == 0:
        best = log_probs.argmax(dim=1).tolist()
        return best[: next((n for n, guess in enumerate(guesses) if guess != best[n]), len(guesses)) + 1]
    p = _distribution(log_probs, task)
    for n, (guess, q) in enumerate(zip(guesses, guessed_from, strict=True)):
        if not draws.random() * q[guess] < p[n, guess]:
            beyond = (p[n] - q).clamp(min=0)
            return [*guesses[:n], pick(beyond if beyond.sum() > 0 else p[n], draws.random())]
    return [*guesses, pick(p[-1], draws.random())]


def _distribution(log_probs: Tensor, task: WritingTask) -> Tensor:
    """(B, V) probabilities after temperature, top_k and top_p."""
    weights, tokens = odds(log_probs, task.decoding)
    return torch.zeros_like(log_probs).scatter_(1, tokens, weights / weights.sum(dim=1, keepdim=True))
