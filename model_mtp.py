"""Multi-token prediction: a GPT with extra heads, of which head k predicts the token k places after the next.

    linear       head k is an output matrix of its own on the GPT's state
    parallel     head k is a block beside the GPT's last one (Gloeckle et al., 2024, arXiv 2404.19737)
    sequential   head k is a block after head k - 1, and is told the token before its target (DeepSeek-V3)

Generation is a plain GPT's, and the heads can draft tokens for it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from model_gpt import GPT, Layout, make_encoder, make_norm
from nanobst.batch import Batch, Inputs
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.keys import key
from nanobst.nn.attention import LayerCache
from nanobst.nn.chunked import linear_cross_entropy
from nanobst.nn.lookahead import Past, reaches, shifted


@dataclass(frozen=True)
class Keys:
    mtp_heads: Literal["linear", "parallel", "sequential"] = key("linear", "what an extra head is")
    mtp_horizon: int = key(1, "extra heads, and so tokens predicted beyond the next", least=1, below=65)
    mtp_weight: float = key(1.0, "weight of the extra heads' mean loss", least=0)


class Head(nn.Module):
    def __init__(self, config: Config, kind: str) -> None:
        super().__init__()
        C = config.n_embd
        if kind == "linear":
            self.lm_head = nn.Linear(C, config.vocab_size, bias=False)
        else:
            self.block, self.norm = make_encoder(replace(config, n_layer=1)).blocks[0], make_norm(config, C)
            self.block.is_block = True  # type: ignore[assignment]
        if kind == "sequential":
            self.state_norm, self.token_norm = make_norm(config, C), make_norm(config, C)
            self.join = nn.Linear(2 * C, C, bias=False)


class MTP(GPT):
    fused_loss = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.keys = config.own(Keys)
        self.offsets = range(1, self.keys.mtp_horizon + 1)
        self.heads: Any = nn.ModuleList(Head(config, self.keys.mtp_heads) for _ in self.offsets)
        self.init_weights()

    def plan(self, batch: Batch, seeds: np.ndarray) -> Inputs:
        inputs, eos = super().plan(batch, seeds), self.config.eos_id
        return replace(
            inputs,
            counts={f"head {k}": int(reaches(inputs, k, eos, inputs.scored).sum()) for k in self.offsets},
        )

    def run_head(
        self,
        k: int,
        below: Tensor,
        earlier: Tensor,
        told: Tensor,
        layout: Layout,
        cache: LayerCache | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Head k's (B, T, C) states, the matrix that reads them, and the next head's `earlier`.

        `below` is the input of the GPT's last block, and the first `earlier` its states. `told` is tokens t + k.
        """
        head, x = self.heads[k - 1], below
        if self.keys.mtp_heads == "linear":
            return earlier, head.lm_head.weight, earlier
        if self.keys.mtp_heads == "sequential":
            joined = torch.cat([head.state_norm(earlier), head.token_norm(self.embed(told))], dim=-1)
            x = head.join(joined).to(below.dtype)
        x = self.encoder.run(head.block, x, layout, cache)
        return head.norm(x), self.lm_head.weight, x

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> dict[str, Tensor]:
        config, tokens, is_linear = self.config, inputs.tokens[:, :-1], self.keys.mtp_heads == "linear"
        earlier, below, layout = self.states_and_below(inputs)
        next_token, later = (
            self.next_token_loss(earlier, inputs, scale),
            torch.zeros((), device=tokens.device),
        )

        for k in self.offsets:
            states, matrix, earlier = self.run_head(k, below, earlier, shifted(tokens, k), layout)
            weights = reaches(inputs, k, config.eos_id, inputs.scored) * inputs.scale_for(f"head {k}", scale)
            first = max(config.context_length - k, 0)  # no earlier position reaches a scored one
            x, targets, weights = (
                t[:, first:].flatten(0, 1)
                for t in (states, shifted(inputs.tokens[:, 1:], k), weights / len(self.offsets))
            )
            if is_linear:
                targets = targets.clamp(max=config.vocab_size - 1)  # a model's own ids are never scored
                later = later + linear_cross_entropy(x, matrix, targets, weights, config.compile)
            else:
                later = later + self.prediction_loss(x, targets, weights)
        return {
            "loss": next_token + self.keys.mtp_weight * later,
            "next_token": next_token,
            "later_tokens": later,
        }

    def states_and_below(self, inputs: Inputs) -> tuple[Tensor, Tensor, Layout]:
        """The GPT's states, and the input and the layout of its last block."""
        given: list[tuple[Tensor, Layout]] = []
        self.encoder.block_inputs = None if self.keys.mtp_heads == "linear" else given
        states, self.encoder.block_inputs = self.states(inputs), None
        if not given and self.keys.mtp_heads != "linear":
            raise UserError(
                "these heads need an encoder that calls its blocks through `run`; use mtp_heads=linear"
            )
        return states, *(given[-1] if given else (states, Layout(None, None, False)))

    def draft(self, past: Past) -> Iterator[Tensor]:
        # The blocks read what is new since the last draft. Before that, a few positions were told drafted tokens.
        end, has_blocks = past.states.size(1), self.keys.mtp_heads != "linear"
        start = (
            max(min(past.caches[k].length for k in self.offsets) - len(self.offsets), 0)
            if has_blocks
            else end - 1
        )
        below, earlier = past.below_last_block[:, start:], past.states[:, start:]
        layout = self.encoder.layout(below, torch.arange(start, end, device=below.device)[None], masked=False)
        for k in self.offsets:
            past.caches[k].length = start
            told = torch.tensor([past.tokens[start + k : end + k]], device=below.device)
            states, matrix, earlier = self.run_head(k, below, earlier, told, layout, past.caches[k])
            past.caches[k].length = end
            yield matrix @ states[0, -1].to(matrix.dtype)
