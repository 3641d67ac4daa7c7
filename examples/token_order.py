"""A new objective: token order prediction (Zuhri et al., 2025, arXiv 2508.19228).

python train.py config/text_cpu.py --model=examples/token_order.py --order_weight=0.5 --out_dir=out-order
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_gpt import GPT
from nanobst.batch import Batch, Inputs
from nanobst.config import Config
from nanobst.keys import key
from nanobst.nn.chunked import sum_in_chunks

TUNE = {"order_weight": [0.3, 1.0]}  # for `compare.py --suite`, beside the learning rate


@dataclass(frozen=True)
class Keys:
    order_weight: float = key(1.0, "weight of the token order loss", least=0)
    order_window: int = key(16, "coming tokens to rank; the 17th would weigh under 1e-6", least=1)


class TokenOrder(GPT):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.keys = config.own(Keys)
        self.order_lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.init_weights()

    def coming(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Each position's next W tokens, and their weights: exp(-k) for a token first seen k places on."""
        W = self.keys.order_window
        ids, scored = (F.pad(t, (0, W - 1)).unfold(1, W, 1) for t in (inputs.tokens[:, 1:], inputs.scored))
        is_eos = (ids == self.config.eos_id).long()
        counts = scored & (is_eos.cumsum(-1) == is_eos)  # (B, T, W); nothing beyond an EOS counts
        is_repeat = ((ids[..., None] == ids[..., None, :]) & counts[..., None, :]).tril(-1).any(-1)
        weights = (counts & ~is_repeat) * torch.arange(0, -W, -1, device=ids.device).exp()
        return ids.flatten(0, 1), F.normalize(weights, p=1, dim=-1).flatten(0, 1)

    def plan(self, batch: Batch, seeds: np.ndarray) -> Inputs:
        inputs = super().plan(batch, seeds)  # a position in a prompt can have an order loss too
        return replace(inputs, counts={"order": int(self.coming(inputs)[1].any(-1).sum())})

    def order_loss(self, states: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return -(self.order_lm_head(states).float().log_softmax(-1).gather(1, ids) * weights).sum()

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> dict[str, Tensor]:
        states, (ids, weights) = self.states(inputs), self.coming(inputs)
        next_token = self.next_token_loss(states, inputs, scale)
        rows = [states.flatten(0, 1), ids, weights * inputs.scale_for("order", scale)]
        order = sum_in_chunks(self, self.order_loss, rows, size=1024)
        return {"loss": next_token + self.keys.order_weight * order, "next_token": next_token, "order": order}
