"""The Belief State Transformer (Hu et al., ICLR 2025, arXiv 2410.23506).

f[i] encodes a document up to and including token i, and b[j] encodes it from token j on. From a pair
(f[i], b[j]) of one document, the head predicts token i + 1 and token j - 1. If j = i + 1, nothing lies between,
and both targets are EOS. A lone EOS encodes the empty prefix or the empty suffix. Where a row cuts a document
short, the missing side counts as empty, and only the target on the known side trains.

A document has about T^2 / 2 pairs, and `all_pairs_loss` is the paper's loss on all of them. By default, training
takes every pair that has an empty side, and draws one more suffix for each prefix, most often a near one
(bst_pairs_per_token=0 takes all). Nothing corrects for the draw: a row's chosen targets weigh alike and add up
to 1, and a step's loss is the mean over its rows. docs/models.md has the reasons, and the options, which are all off.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_gpt import Encoder, make_encoder, make_norm, swiglu, swiglu_width
from nanobst.batch import Batch, Inputs, Loss, Pairs, token_sums
from nanobst.config import Config
from nanobst.language_model import LanguageModel
from nanobst.nn import fused_pairs
from nanobst.nn.attention import Causal, LayerCache, MaskFunction
from nanobst.nn.chunked import score_predictions, sum_in_chunks
from nanobst.nn.pairs import choose_pairs, open_goal_positions


def all_pairs_loss(model: "BST", tokens: Tensor) -> Tensor:
    """The paper's loss on (B, T) documents, each with an EOS at both ends. Training never calls this."""
    f = model.encode(tokens)  # (B, T, C)
    b = model.encode(tokens.flip(1), reverse=True).flip(1)
    i, j = torch.triu_indices(tokens.size(1), tokens.size(1), offset=1)  # every i < j
    targets = torch.stack([tokens[:, i + 1], tokens[:, j - 1]], dim=-1)  # (B, P, 2)
    targets[:, j - i == 1] = model.config.eos_id  # nothing lies between: this is where a fill-in stops
    return pair_losses(model, f[:, i], b[:, j], targets).mean()


def pair_losses(model: "BST", f: Tensor, b: Tensor, targets: Tensor) -> Tensor:
    """(..., 2) cross-entropies of the next and the previous token. Change this, and the change is what trains."""
    if model.checked.get("one head pass"):  # the same logits as below, for half the work
        logits = model.lm_head(model.head(f, b))
    else:
        logits = torch.stack([model.predict(f, b, False), model.predict(f, b, True)], dim=-2)  # (..., 2, V)
    losses = F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="none")
    return losses.view_as(targets)


class PairHead(nn.Module):
    """x = [f; b], then norm(x + mlp(x)). The first half goes on to the next token, the second to the previous."""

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
    # nanobst/nn/fused_pairs.py repeats PairHead and pair_losses by hand, for speed. When a model is built,
    # nanobst/check.py compares the two. If you have edited either of these, it says so, and your code runs.
    fused_loss = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.forward_encoder = make_encoder(config)
        shallow = replace(config, n_layer=config.bst_backward_layers or config.n_layer)
        self.backward_encoder = make_encoder(shallow) if config.bst_backward_encoder else None
        self.head = PairHead(config)
        self.gap_embedding = (
            nn.Embedding(config.bst_told_gaps, 2 * config.n_embd) if config.bst_told_gaps else None
        )
        self.init_weights()

    def encoders(self) -> list[Encoder]:
        return [encoder for encoder in (self.forward_encoder, self.backward_encoder) if encoder is not None]

    def predict(self, forward: Tensor, backward: Tensor | None = None, reverse: bool = False) -> Tensor:
        if backward is None and self.config.bst_head_only_with_goal and not reverse:
            return self.lm_head(forward)
        if backward is None and self.backward_encoder is None:
            backward = torch.zeros_like(forward)
        elif backward is None:
            backward = self.encode(torch.full((1, 1), self.config.eos_id, device=forward.device), True)[0, 0]
        x = self.head(*torch.broadcast_tensors(forward, backward))[..., int(reverse), :]
        if self.config.bst_head_only_with_goal and not reverse:
            x = torch.where(backward.any(dim=-1, keepdim=True), x, forward)
        return self.lm_head(x)

    # ---- Training

    def plan(self, batch: Batch, seeds: np.ndarray) -> Inputs:
        """Choose the pairs, with their two targets and weights. `count` is the number of rows that have any."""
        config, scored = self.config, self.scored(batch)
        rightward, leftward = self._readings(batch.tokens)
        used_leftward = scored[:, config.context_length :].flip(1)
        masked = self.needs_mask(rightward, scored), self.needs_mask(leftward, used_leftward, reverse=True)
        pairs, count, tallies = choose_pairs(batch.tokens.numpy(), scored.numpy(), seeds, config)
        inputs = Inputs(batch.tokens, scored, batch.graded, count, masked, pairs, tallies)
        if share := config.bst_open_goal_share:
            positions, width = (
                self.positions(leftward, True).numpy(),
                config.block_size - config.context_length,
            )
            inputs.backward_positions = torch.from_numpy(open_goal_positions(positions, seeds, share, width))
        return inputs

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> Loss:
        return self.pair_loss(*self.states(inputs), inputs.pairs, scale)

    def _readings(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """What each encoder reads. No pair uses f[T], or b[j] up to j = context_length."""
        return tokens[:, :-1], tokens[:, self.config.context_length + 1 :].flip(1)

    def states(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Two (B, S + 1, C), S = T - context_length: f rightward, b leftward, and the empty state last."""
        states = []
        for reverse, tokens in enumerate(self._readings(inputs.tokens)[: len(self.encoders())]):
            positions, masked = self.positions(tokens, bool(reverse)), inputs.masked[reverse]
            if reverse and self.training and inputs.backward_positions is not None:
                positions, masked = inputs.backward_positions, True
            # One more column holds a lone EOS, so that the empty state needs no pass of its own.
            tokens, positions = F.pad(tokens, (0, 1), value=self.config.eos_id), F.pad(positions, (0, 1))
            states.append(self.encode(tokens, bool(reverse), positions, None, Causal(masked, lone_last=True)))
        f = states[0][:, self.config.context_length :]
        return f, torch.zeros_like(f) if self.backward_encoder is None else states[1]

    def pair_loss(self, f: Tensor, b: Tensor, pairs: Pairs | None, scale: Tensor | float) -> Tensor:
        """`scale` times the weighted sum of `pair_losses` over the chosen pairs, a chunk of them at a time."""
        assert pairs is not None
        f, b = f.flatten(0, 1), b.flatten(0, 1)  # (N, C), which pairs.prefix and pairs.suffix index
        if self.checked.get("fused pairs"):  # the usual case: the same loss and gradients as below, faster
            return fused_pairs.pair_cross_entropy(self, f, b, pairs, scale)

        def loss(f: Tensor, b: Tensor, prefix: Tensor, suffix: Tensor, *rest: Tensor) -> Tensor:
            """Pairs come in n tiles, of s prefixes by s suffixes. Unless all pairs of long rows train, s is 1."""
            targets, weights, *gaps = rest  # (n, s, s, 2), but for the gaps
            f, b = torch.broadcast_tensors(
                F.embedding(prefix, f)[:, :, None], F.embedding(suffix, b)[:, None]
            )
            f, b = f.flatten(0, 2), b.flatten(0, 2)  # (P, C)
            if gaps:
                f, b = self.tell_gap(f, b, *gaps)
            return (pair_losses(self, f, b, targets.flatten(0, 2).long()) * weights.flatten(0, 2)).sum()

        rows = [pairs.prefix, pairs.suffix, pairs.targets, pairs.weights * scale]
        rows += [] if (gaps := getattr(pairs, "gaps", None)) is None else [gaps]
        if not self.config.use_fused_kernels:
            return loss(f, b, *rows)
        tiles = max(1, fused_pairs.pairs_per_chunk(f, self.config) // pairs.prefix.size(1) ** 2)
        return sum_in_chunks(self, loss, rows, tiles, whole=[f, b])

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

    # ---- Options beyond the paper

    def encode(
        self,
        tokens: Tensor,
        reverse: bool = False,
        positions: Tensor | None = None,
        cache: Sequence[LayerCache] | None = None,
        mask: MaskFunction | Causal | None = None,
        embedded: Tensor | None = None,
        encoder: Any = None,
    ) -> Tensor:
        """With bst_head_only_with_goal, the empty suffix is all zeros, which is how `predict` knows it."""
        x = super().encode(tokens, reverse, positions, cache, mask, embedded, encoder)
        if reverse and self.config.bst_head_only_with_goal:
            x = x * (tokens[:, -x.size(1) :, None] != self.config.eos_id)
        return x

    def tell_gap(self, forward: Tensor, backward: Tensor, gaps: Tensor) -> tuple[Tensor, Tensor]:
        """Two (..., C) states for `predict`, which now say that j - i is `gaps` (...), or nothing where it is 0."""
        if self.gap_embedding is None:
            return forward, backward
        table = F.pad(self.gap_embedding.weight, (0, 0, 1, 0))  # row 0 adds nothing
        for_forward, for_backward = F.embedding(gaps.clamp(max=len(table) - 1), table).chunk(2, dim=-1)
        return forward + for_forward, backward + for_backward

    def has_own_predict(self) -> bool:
        """If so, the loss calls it for each of a pair's two tokens."""
        return type(self).predict is not BST.predict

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
