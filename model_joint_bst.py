"""The joint BST: a GPT with its ordinary loss, plus a BST's pair loss from a small backward encoder and head.

With no goal it predicts from f[i] alone, so it writes and exports as a plain GPT. With a goal it uses the head.
The backward encoder reads one span of each row, and only the pairs whose suffix starts there are trained.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model_bst import BST
from nanobst.batch import Batch, Inputs
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.keys import key
from nanobst.language_model import LanguageModel
from nanobst.nn.attention import Causal
from nanobst.nn.flop_counter import is_counting
from nanobst.nn.pairs import choose_pairs, choose_spans, open_goal_positions

SHORTEST_SPAN = 32  # a short answer fits whole


@dataclass(frozen=True)
class Keys:
    joint_weight: float | None = key(
        None, "weight of the pair loss; None = 1 with all pairs, else 0.5", least=0
    )
    joint_span: int = key(
        0, "tokens that the backward encoder reads; 0 = 3/16 of block_size, at least 32", least=0
    )


def span_of(config: Config) -> int:
    return min(
        config.own(Keys).joint_span or max(SHORTEST_SPAN, 3 * config.block_size // 16), config.block_size
    )


@dataclass
class JointInputs(Inputs):
    span: Tensor = field(kw_only=True)  # (B, W) what the backward encoder reads, the last token first
    prefixes: Tensor = field(kw_only=True)  # the flattened forward states that `pairs.prefix` counts through


class JointBST(BST):
    fused_loss = True

    def __init__(self, config: Config) -> None:
        if not config.bst_backward_encoder:
            raise UserError("a joint BST needs its backward encoder; drop bst_backward_encoder=False")
        super().__init__(replace(config, bst_head_only_with_goal=True))
        usual = 0.5 if config.bst_pairs_per_token else 1.0  # a draw of pairs is noisier than all of them
        self.pair_weight = usual if (weight := config.own(Keys).joint_weight) is None else weight

    @classmethod
    def default_keys(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        C = given.get("n_embd", Config.n_embd)
        small = dict(bst_backward_layers=1, bst_head_width=C, bst_told_gaps=64)
        if given.get("bst_pairs_per_token") == 0:  # short answers, where the previous tokens teach it to plan
            return small
        return small | dict(
            bst_near_pair_share=float(given.get("bst_told_gaps") != 0),
            bst_inner_previous_share=0.125,
            bst_backward_pair_share=0.125,
            bst_whole_edge_pairs=False,
            bst_head_norm=False,  # so that the head starts as the GPT, and learns only what the goal changes
        )

    @classmethod
    def keys_for_data(cls, config: Config, splits: Sequence[Any]) -> dict[str, Any]:
        """The span is saved with the weights, since they may be used with another block_size."""
        return {"joint_span": span_of(config)}

    def encoder_context(self, reverse: bool = False) -> int:
        return span_of(self.config) if reverse else self.config.context_size

    def plan(self, batch: Batch, seeds: np.ndarray) -> JointInputs:
        config, scored, most = self.config, self.scored(batch), span_of(self.config)
        # The compiler wants few shapes, but the rows on which FLOPs are counted must stay unpadded.
        few_widths = config.compile and not is_counting()
        spans = choose_spans(scored[:, config.context_length :].numpy(), seeds, most, few_widths)
        pairs, rows, tallies = choose_pairs(batch.tokens.numpy(), scored.numpy(), seeds, config, spans)
        prefixes, places = pairs.prefix.unique(return_inverse=True)  # the head's first layer reads no others
        pairs.prefix.copy_(places)
        n = spans.end - spans.start
        sizes = {"_span": int(n.sum()), "_span squared": int(n @ n), "_prefixes": len(prefixes)}  # for FLOPs

        back = torch.from_numpy(spans.end)[:, None] - torch.arange(most)  # (B, most) columns, leftward
        span = batch.tokens[:, config.context_length :].gather(1, back.clamp(min=0))
        positions = self.positions(span, reverse=True)
        if share := config.bst_open_goal_share:
            positions = torch.from_numpy(open_goal_positions(positions.numpy(), seeds, share))
        is_used = back > torch.from_numpy(spans.start)[:, None]
        starts_afresh = bool((is_used & (positions == 0))[:, 1:].any())
        masked = self.needs_mask(batch.tokens[:, :-1], scored), starts_afresh
        return JointInputs(
            *(batch.tokens, scored, batch.graded, int(scored.sum()), masked, pairs, sizes | tallies),
            counts={"pairs": rows},
            backward_positions=positions[:, : spans.width],
            span=span[:, : spans.width],
            prefixes=prefixes,
        )

    def states(self, inputs: Inputs) -> Any:
        """The GPT's (B, T, C) states."""
        return LanguageModel.states(self, inputs)

    def span_loss(self, states: Tensor, inputs: Any, scale: Tensor | float) -> Tensor:
        """The sum over the rows of their mean pair loss."""
        # Validation reads whole suffixes, with none of bst_open_goal_share's cuts.
        positions = inputs.backward_positions if self.training else self.positions(inputs.span, reverse=True)
        b = self.encode(inputs.span, True, positions, None, Causal(inputs.masked[1]))
        f = states[:, self.config.context_length :].flatten(0, 1).index_select(0, inputs.prefixes)
        return self.pair_loss(f[None], b, inputs.pairs, scale)

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> dict[str, Tensor]:
        states = self.states(inputs)
        next_token = self.next_token_loss(states, inputs, scale)
        pairs = self.span_loss(states, inputs, inputs.scale_for("pairs", scale))
        return {"loss": next_token + self.pair_weight * pairs, "next_token": next_token, "pairs": pairs}

    def measure(self, inputs: Inputs) -> dict[str, Tensor]:
        states = self.states(inputs)
        sums, pairs = self.next_token_sums(states, inputs), self.span_loss(states, inputs, 1.0)
        return sums | {"loss_pairs": torch.stack([pairs, pairs.new_tensor(inputs.counts["pairs"])])}

    def gpt_weights(self) -> dict[str, Tensor]:
        return {name.removeprefix("forward_"): tensor for name, tensor in self.state_dict().items()}

    def meaningless_metrics(self, has_prompts: bool) -> list[str]:
        return []
