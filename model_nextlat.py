"""Next-latent prediction (Teoh et al., 2025, arXiv 2511.05963): a GPT that also predicts its own next states.

A small dynamics model g takes a state and the token that follows, and guesses the state after that token.
From each position t it is unrolled: s_0 = h[t] and s_i = g(s_(i-1), x[t+i]). Each s_i should be near h[t+i] and
predict the same next token as it. Generation is a plain GPT's, and g can draft tokens for it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_gpt import GPT, make_norm
from nanobst.batch import Batch, Inputs
from nanobst.config import Config
from nanobst.keys import key
from nanobst.nn.chunked import compiled, of_any_length, rows_per_chunk, sum_in_chunks
from nanobst.nn.lookahead import Past, held_still, reaches, shifted


@dataclass(frozen=True)
class Keys:
    nextlat_horizon: int = key(1, "states to predict from each position", least=1, below=65)
    nextlat_width: int = key(0, "hidden width of the dynamics model; 0 = n_embd", least=0)
    nextlat_state_weight: float = key(1.0, "weight of the distance to the true states", least=0)
    nextlat_kl_weight: float = key(1.0, "weight of the divergence from their predictions", least=0)


class Dynamics(nn.Module):
    def __init__(self, config: Config, width: int) -> None:
        super().__init__()
        self.norm = make_norm(config, 2 * config.n_embd)
        self.up = nn.Linear(2 * config.n_embd, width, bias=config.bias)
        self.middle = nn.Linear(width, width, bias=config.bias)
        self.down = nn.Linear(width, config.n_embd, bias=config.bias)

    def forward(self, state: Tensor, embedded: Tensor) -> Tensor:
        x = self.norm(torch.cat([embedded, state], dim=-1))
        return state + self.down(F.gelu(self.middle(F.gelu(self.up(x)))))


def _guess(
    dynamics: Dynamics, state: Tensor, embedded: Tensor, true: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The (B, T, C) states one token on, and the weighted sum of their distances from the true ones."""
    guessed = dynamics(state, embedded)
    distances = F.smooth_l1_loss(guessed.float(), true.float(), reduction="none").mean(dim=-1)
    return guessed, (distances * weights).sum()


def _kl(our_logits: Tensor, their_logits: Tensor, weights: Tensor) -> Tensor:
    ours, theirs = our_logits.float().log_softmax(-1), their_logits.float().log_softmax(-1)
    return ((theirs.exp() * (theirs - ours)).sum(dim=-1) * weights).sum()


class NextLat(GPT):
    fused_loss = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.keys = config.own(Keys)
        self.offsets = range(1, self.keys.nextlat_horizon + 1)
        self.dynamics = Dynamics(config, self.keys.nextlat_width or config.n_embd)
        self.init_weights()

    def counted(self, inputs: Inputs, i: int) -> dict[str, Tensor]:
        """(B, T): the positions t whose s_i counts. States count in a prompt too, but not in padding."""
        is_in_use = inputs.scored.flip(1).cumsum(dim=1).flip(1) > 0
        wanted = {f"state {i}": is_in_use, f"kl {i}": inputs.scored}
        return {name: reaches(inputs, i, self.config.eos_id, mask) for name, mask in wanted.items()}

    def plan(self, batch: Batch, seeds: np.ndarray) -> Inputs:
        inputs = super().plan(batch, seeds)
        counts = {
            name: int(mask.sum()) for i in self.offsets for name, mask in self.counted(inputs, i).items()
        }
        return replace(inputs, counts=counts)

    def divergence(self, guessed: Tensor, true: Tensor, weights: Tensor) -> Tensor:
        """It moves the guessed states only, and not the output layer that reads them."""
        with held_still(self.lm_head):
            rows = [self.predict(guessed), self.predict(true), weights]
        return compiled(_kl)(*of_any_length(rows)) if self.config.compile else _kl(*rows)

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> dict[str, Tensor]:
        h, embedded = self.states(inputs), self.embed(inputs.tokens[:, :-1])
        guessed, state, kl = h, torch.zeros((), device=h.device), torch.zeros((), device=h.device)
        guess = compiled(_guess) if self.config.compile else _guess
        for i in self.offsets:
            true = shifted(h.detach(), i)
            state_weights, kl_weights = (
                mask * inputs.scale_for(name, scale) / len(self.offsets)
                for name, mask in self.counted(inputs, i).items()
            )
            given = [guessed, shifted(embedded, i), true, state_weights]
            if self.config.compile and h.is_cpu:  # where each batch has a width of its own
                of_any_length(given, dim=1)
            guessed, distance = guess(self.dynamics, *given)
            state = state + distance
            first = max(self.config.context_length - i, 0)  # no earlier position reaches a scored one
            rows = [x[:, first:].flatten(0, 1) for x in (guessed, true, kl_weights)]
            kl = kl + sum_in_chunks(
                self, self.divergence, rows, rows_per_chunk(h, 4 * self.config.vocab_size)
            )
        next_token = self.next_token_loss(h, inputs, scale)
        loss = next_token + self.keys.nextlat_state_weight * state + self.keys.nextlat_kl_weight * kl
        return {"loss": loss, "next_token": next_token, "state": state, "kl": kl}

    def draft(self, past: Past) -> Iterator[Tensor]:
        state = past.states[0, -1]
        while True:
            state = self.dynamics(
                state, self.embed(torch.tensor([past.tokens[-1:]], device=state.device))[0, 0]
            )
            yield self.predict(state)
