"""A new objective: joint multi-token prediction (Ahn et al., 2025, arXiv 2503.21801).

Later tokens are predicted through the one state h[t], with the true tokens in between given. Slot k of position t
reads token t + k and that state, and one attention layer runs over the slots. So all that the later tokens need
from the past must be in h[t]. The paper reads the next token through that layer too. Here it keeps the GPT's own
head, so that generation and exports are a plain GPT's.

python compare.py --suite --model=examples/jtp.py --tasks=stargraph
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from model_gpt import GPT, make_norm
from nanobst.batch import Batch, Inputs
from nanobst.config import Config
from nanobst.keys import key
from nanobst.nn.lookahead import reaches, shifted

TUNE = {"jtp_horizon": [2, 4], "jtp_weight": [0.3, 1.0]}  # for `compare.py --suite`, beside the learning rate


@dataclass(frozen=True)
class Keys:
    jtp_horizon: int = key(2, "tokens predicted beyond the next", least=1, below=65)
    jtp_weight: float = key(1.0, "weight of their mean loss", least=0)


class JTP(GPT):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        C, self.keys = config.n_embd, config.own(Keys)
        self.offsets = range(1, self.keys.jtp_horizon + 1)
        self.state_gain = nn.Parameter(torch.full((1,), 0.1))
        self.slot_norm, self.later_norm = make_norm(config, C), make_norm(config, C)
        self.qkv, self.out = nn.Linear(C, 3 * C, bias=False), nn.Linear(C, C, bias=False)
        self.init_weights()

    def plan(self, batch: Batch, seeds: np.ndarray) -> Inputs:
        inputs, eos = super().plan(batch, seeds), self.config.eos_id
        counts = {f"slot {k}": int(reaches(inputs, k, eos, inputs.scored).sum()) for k in self.offsets}
        return replace(inputs, counts=counts)

    def later_states(self, h: Tensor, tokens: Tensor) -> Tensor:
        """(B, T, horizon, C), in which [t, k - 1] predicts token t + k + 1."""
        embedded = self.embed(tokens)
        told = torch.stack([shifted(embedded, k) for k in (0, *self.offsets)], dim=2)  # (B, T, slots, C)
        slots = self.qkv(self.slot_norm(told + self.state_gain * h[:, :, None])).flatten(0, 1)
        q, k, v = slots.unflatten(-1, (3, self.config.n_head, -1)).permute(
            2, 0, 3, 1, 4
        )  # (B T, heads, slots, D)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        fetched = self.out(attended.transpose(1, 2).flatten(2).unflatten(0, h.shape[:2])[:, :, 1:])
        return self.later_norm(fetched + h[:, :, None])

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> dict[str, Tensor]:
        h, later = self.states(inputs), torch.zeros((), device=inputs.tokens.device)
        for k, states in zip(
            self.offsets, self.later_states(h, inputs.tokens[:, :-1]).unbind(2), strict=True
        ):
            weights = reaches(inputs, k, self.config.eos_id, inputs.scored) * inputs.scale_for(
                f"slot {k}", scale
            )
            rows = (x.flatten(0, 1) for x in (states, shifted(inputs.tokens[:, 1:], k), weights))
            later = later + self.prediction_loss(*rows) / len(self.offsets)
        next_token = self.next_token_loss(h, inputs, scale)
        return {
            "loss": next_token + self.keys.jtp_weight * later,
            "next_token": next_token,
            "later_tokens": later,
        }
