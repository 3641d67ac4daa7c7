"""Register tokens (Gerontopoulos et al., 2025, arXiv 2505.10518): an embedding, a mask and positions of our own.

In training, a register follows each token and predicts a later one. No token sees a register, so the model
writes as a plain GPT.

python train.py config/text_cpu.py --model=examples/registers.py --out_dir=out-registers
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from model_gpt import GPT
from nanobst.batch import Batch, Inputs
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.keys import key
from nanobst.nn.lookahead import reaches, shifted


@dataclass(frozen=True)
class Keys:
    register_ahead: int = key(1, "a register predicts the token this far beyond the next", least=1)
    register_weight: float = key(0.3, "weight of the registers' loss", least=0)


def tokens_and_itself(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Tokens stand in the even columns, and registers in the odd ones."""
    return (key == query) | ((key < query) & (key % 2 == 0))


class Registers(GPT):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.token_shift:
            raise UserError(
                "with token_shift, a register would cut each token off from the last; set it to False"
            )
        self.keys = config.own(Keys)
        self.register_id = config.vocab_size
        self.register_embedding = nn.Embedding(1, config.n_embd)
        self.init_weights()

    def embed(self, tokens: Tensor) -> Tensor:
        is_register = tokens == self.register_id
        embedded = self.token_embedding(tokens.masked_fill(is_register, 0))
        return torch.where(is_register[..., None], self.register_embedding.weight, embedded)

    def counted(self, inputs: Inputs) -> Tensor:
        return reaches(inputs, self.keys.register_ahead, self.config.eos_id, inputs.scored)

    def plan(self, batch: Batch, seeds: np.ndarray) -> Inputs:
        inputs = super().plan(batch, seeds)
        return replace(inputs, counts={"register": int(self.counted(inputs).sum())})

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> dict[str, Tensor]:
        tokens, ahead = inputs.tokens[:, :-1], self.keys.register_ahead
        positions = self.positions(tokens)
        later = (positions + ahead).clamp(max=self.config.block_size - 1)
        both = torch.stack([tokens, torch.full_like(tokens, self.register_id)], dim=2).flatten(1)  # (B, 2T)
        x = self.encode(
            both, positions=torch.stack([positions, later], dim=2).flatten(1), mask=tokens_and_itself
        )

        next_token = self.next_token_loss(x[:, 0::2], inputs, scale)
        weights = self.counted(inputs) * inputs.scale_for("register", scale)
        rows = x[:, 1::2], shifted(inputs.tokens[:, 1:], ahead), weights
        register = self.prediction_loss(*(t.flatten(0, 1) for t in rows))
        loss = next_token + self.keys.register_weight * register
        return {"loss": loss, "next_token": next_token, "register": register}
