"""The Belief State Transformer (Hu et al., ICLR 2025, arXiv 2410.23506).

f[i] encodes a document up to and including token i, and b[j] encodes it from token j on. From a
pair (f[i], b[j]) the head predicts token i + 1 and token j - 1. A lone EOS encodes the empty prefix
or the empty suffix. nanobst/nn/pairs.py chooses the pairs; docs/bst.md explains the loss.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_gpt import GPT as GPT
from model_gpt import Encoder, LanguageModel, make_norm, matrix_size, swiglu, swiglu_width
from nanobst.batch import Batch, Inputs, Loss, Pairs, token_sums
from nanobst.config import Config
from nanobst.fast.fused import pair_cross_entropy, pairs_per_chunk, score_predictions
from nanobst.models import build_model as build_model
from nanobst.models import model_from_weights as model_from_weights
from nanobst.nn import agreement
from nanobst.nn.attention import LayerCache
from nanobst.nn.chunked import sum_in_chunks
from nanobst.nn.pairs import choose_pairs, open_goal_positions


class PairHead(nn.Module):
    """x = [f; b], then norm(x + mlp(x)). The first half goes on to the next token, the second to the previous.

    Change it freely. nanobst/fast/fused.py repeats it by hand for speed, and is used only while the two agree.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = 2 * config.n_embd
        hidden = config.bst_head_width or swiglu_width(width)
        self.up = nn.Linear(width, 2 * hidden, bias=config.bias)  # gate rows first
        self.down = nn.Linear(hidden, width, bias=config.bias)
        self.norm = make_norm(config, width) if config.bst_head_norm else None

    def forward(self, f: Tensor, b: Tensor) -> Tensor:
        """Two (..., C) -> (..., 2, C)."""
        x = torch.cat(torch.broadcast_tensors(f, b), dim=-1)
        x = x + self.down(swiglu(self.up(x)))
        return (x if self.norm is None else self.norm(x)).unflatten(-1, (2, -1))


class BST(LanguageModel):
    reads_both_ways = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.forward_encoder = Encoder(config)
        shallow = replace(config, n_layer=config.bst_backward_layers or config.n_layer)
        self.backward_encoder = Encoder(shallow) if config.bst_backward_encoder else None
        self.head = PairHead(config)
        self.gap_embedding = (
            nn.Embedding(config.bst_told_gaps, 2 * config.n_embd) if config.bst_told_gaps else None
        )
        self.reset_parameters()

    def _readings(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """What each encoder reads. No pair uses f[T], or b[j] up to j = context_length."""
        return tokens[:, :-1], tokens[:, self.config.context_length + 1 :].flip(1)

    def plan(self, batch: Batch, seeds: np.ndarray) -> Inputs:
        scored = self.scored(batch)
        rightward, leftward = self._readings(batch.tokens)
        used_leftward = scored[:, self.config.context_length :].flip(1)
        masked = self.needs_mask(rightward, scored), self.needs_mask(leftward, used_leftward, reverse=True)
        pairs, count, tallies = choose_pairs(batch.tokens.numpy(), scored.numpy(), seeds, self.config)
        inputs = Inputs(batch.tokens, scored, batch.graded, count, masked, pairs, tallies)
        if share := self.config.bst_open_goal_share:
            positions = open_goal_positions(self.positions(leftward, True).numpy(), seeds, share)
            inputs.backward_positions = torch.from_numpy(positions)
        return inputs

    def states(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Two (B, S + 1, C), S = T - context_length: f rightward, b leftward, and the empty state last."""
        states = []
        for reverse, encoder, tokens in zip(
            (False, True), self.encoders(), self._readings(inputs.tokens), strict=False
        ):
            positions, masked = self.positions(tokens, reverse), inputs.masked[reverse]
            if reverse and self.training and inputs.backward_positions is not None:
                positions, masked = inputs.backward_positions, True
            tokens = F.pad(tokens, (0, 1), value=self.config.eos_id)
            x = encoder(self.token_embedding(tokens), F.pad(positions, (0, 1)), masked, lone_last=True)
            states.append(self._zero_if_no_goal(x, tokens) if reverse else x)
        f = states[0][:, self.config.context_length :]
        return f, torch.zeros_like(f) if self.backward_encoder is None else states[1]

    _states = states  # the name that earlier subclasses call

    def encode(
        self,
        tokens: Tensor,
        reverse: bool = False,
        positions: Tensor | None = None,
        cache: Sequence[LayerCache] | None = None,
    ) -> Tensor:
        x = super().encode(tokens, reverse, positions, cache)
        return self._zero_if_no_goal(x, tokens[:, -x.size(1) :]) if reverse else x

    def _zero_if_no_goal(self, b: Tensor, tokens: Tensor) -> Tensor:
        """With bst_head_only_with_goal, the empty suffix is all zeros, which is how `predict` knows it."""
        return b * (tokens != self.config.eos_id)[:, :, None] if self.config.bst_head_only_with_goal else b

    def _gap_table(self) -> Tensor | None:
        """(G + 1, 2C). Row 0 is for a gap that is not told, and adds nothing."""
        return None if self.gap_embedding is None else F.pad(self.gap_embedding.weight, (0, 0, 1, 0))

    def tell_gap(self, forward: Tensor, backward: Tensor, gaps: Tensor) -> tuple[Tensor, Tensor]:
        """Two (..., C) states for `predict`, which now say that j - i is `gaps` (...), or nothing where it is 0."""
        if (table := self._gap_table()) is None:
            return forward, backward
        for_forward, for_backward = F.embedding(gaps.clamp(max=len(table) - 1), table).chunk(2, dim=-1)
        return forward + for_forward, backward + for_backward

    def _matches_fused_loss(self) -> bool:
        is_ours = type(self.head).forward is PairHead.forward  # another may change as training goes on
        return (
            super()._matches_fused_loss() and is_ours and agreement.head_matches_fused(self.head, self.config)
        )

    def _plain_loss(
        self,
        f: Tensor,
        b: Tensor,
        prefix: Tensor,
        suffix: Tensor,
        targets: Tensor,
        weights: Tensor,
        gaps: Tensor | None = None,
    ) -> Tensor:
        """The definition, for some tiles of pairs."""
        f, b = torch.broadcast_tensors(F.embedding(prefix, f)[:, :, None], F.embedding(suffix, b)[:, None])
        f, b = f.flatten(0, 2), b.flatten(0, 2)  # (P, C)
        if gaps is not None:
            f, b = self.tell_gap(f, b, gaps)
        if self._predict_is_plain:
            logits = self.lm_head(self.head(f, b))  # (P, 2, V)
        else:
            logits = torch.stack([self.predict(f, b, False), self.predict(f, b, True)], dim=1)
        losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten().long(), reduction="none")
        return (losses * weights.flatten()).sum()

    def pair_loss(self, f: Tensor, b: Tensor, pairs: Pairs | None, scale: Tensor | float) -> Tensor:
        assert pairs is not None
        f, b, head, config = f.flatten(0, 1), b.flatten(0, 1), self.head, self.config
        if config.use_fused_kernels and self._fused_loss_is_right:
            layers = head.up, head.down, head.norm, self.lm_head
            return pair_cross_entropy(f, b, pairs, scale, *layers, config, self._gap_table())
        rows = [*pairs._replace(weights=pairs.weights * scale)]
        rows += [] if (gaps := getattr(pairs, "gaps", None)) is None else [gaps]
        if not config.use_fused_kernels:
            return self._plain_loss(f, b, *rows)
        tiles = max(1, pairs_per_chunk(f, config) // pairs.prefix.size(1) ** 2)
        return sum_in_chunks(self, self._plain_loss, rows, tiles, whole=[f, b])

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> Loss:
        return self.pair_loss(*self.states(inputs), inputs.pairs, scale)

    def measure(self, inputs: Inputs) -> dict[str, Tensor]:
        f, b = self.states(inputs)
        loss = self.pair_loss(f, b, inputs.pairs, 1.0)
        # With nothing on the other side, the two halves are a GPT and its mirror image.
        tokens, V = inputs.tokens[:, self.config.context_length :], self.config.vocab_size
        no_prefix, no_suffix = f[0, -1], b[0, -1]
        next_losses, right = score_predictions(
            lambda x: self.predict(x, no_suffix), f[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), V
        )
        previous_losses, _ = score_predictions(
            lambda x: self.predict(no_prefix, x, True),
            b[:, :-1].flip(1).flatten(0, 1),
            tokens[:, :-1].flatten(),
            V,
        )
        return {
            "loss": torch.stack([loss, loss.new_tensor(inputs.count)]),
            **token_sums("loss_next_token", inputs, next_losses, right),
            **token_sums("loss_prev_token", inputs, previous_losses),
        }

    def encoders(self) -> list[Encoder]:
        return [encoder for encoder in (self.forward_encoder, self.backward_encoder) if encoder is not None]

    def predict(self, forward: Tensor, backward: Tensor | None = None, reverse: bool = False) -> Tensor:
        if not self.config.bst_backward_encoder:
            backward = torch.zeros_like(forward if backward is None else backward)
        elif backward is None:
            backward = self.encode(torch.full((1, 1), self.config.eos_id, device=forward.device), True)[0, 0]
        x = self.head(*torch.broadcast_tensors(forward, backward))[..., int(reverse), :]
        if self.config.bst_head_only_with_goal and not reverse:
            x = torch.where(backward.any(dim=-1, keepdim=True), x, forward)
        return self.lm_head(x)

    def learns_to_write_leftward(self) -> bool:
        return self.config.bst_backward_encoder and self.config.bst_previous_token_loss

    def learns_to_stop(self) -> bool:
        return self.config.bst_pair_minimum_gap == 1

    def meaningless_metrics(self, has_prompts: bool) -> list[str]:
        """After a prompt the prefix is never empty. A next-token loss on answers includes their EOS."""
        has_no_mirror = has_prompts or self.config.context_length or not self.learns_to_write_leftward()
        names = ["loss_prev_token"] if has_no_mirror else []
        return names + (
            ["loss_next_token", "bits_per_byte"] if has_prompts and not self.learns_to_stop() else []
        )

    def flops(self, inputs: Inputs) -> int:
        B, T = inputs.scored.shape
        S = T - self.config.context_length
        per_token = matrix_size(self.head.up) if self._fused_loss_is_right else 0  # see pair_cross_entropy
        per_pair = matrix_size(self.head) - per_token + 2 * matrix_size(self.lm_head)
        head = B * S * per_token + inputs.tallies["avg_sampled_pairs"] * per_pair
        head -= inputs.tallies.get("avg_half_pairs", 0) * matrix_size(self.lm_head)
        backward = 0 if self.backward_encoder is None else self.encoder_flops(B, S, reverse=True)
        return self.encoder_flops(B, T) + backward + 6 * head
