"""The transformer block, a stack of them, and the GPT.

    arch='llama'   RMSNorm (LayerNorm if bias), rotary positions, SwiGLU, untied output layer
    arch='gpt2'    LayerNorm, learned positions, GELU, output layer tied to the embedding
    arch=FILE.py   your own stack, which starts from llama's pieces

Attention and positions stay inside a document: an EOS is position 0 of the next one, and so is a
row's first token. Shapes: B rows, T positions, C = n_embd, D = a head's size, V = vocab_size.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanobst import models
from nanobst.batch import Batch, Inputs, Loss, token_sums
from nanobst.config import Config
from nanobst.fast import check
from nanobst.fast.activations import gelu
from nanobst.fast.rms_norm import rms_norm
from nanobst.fast.scored_states import scored_states
from nanobst.fast.token_loss import linear_cross_entropy
from nanobst.hardware import compute_dtype
from nanobst.language_model import LanguageModel, matrix_size
from nanobst.nn import attention, norms
from nanobst.nn.attention import LayerCache, Mask, MaskFunction
from nanobst.nn.chunked import rows_per_chunk, score_predictions, sum_in_chunks


def make_norm(config: Config, width: int) -> nn.LayerNorm | nn.RMSNorm:
    if config.arch == "gpt2" or config.bias:
        return norms.LayerNorm(width, eps=config.norm_eps, bias=config.bias)
    return norms.RMSNorm(width, eps=config.norm_eps)


def swiglu_width(width: int) -> int:
    """8/3 of the input, which costs what a 4x GELU MLP does, to the nearest 128."""
    return 128 * max(1, round(8 * width / 3 / 128))


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


def rotary_tables(positions: Tensor, config: Config, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """cos and sin, (B, T, 1, D), for `rotate`. Dimension k turns together with k + D/2."""
    exponents = torch.arange(0, config.head_size, 2, device=positions.device) / config.head_size
    frequencies = config.rope_base**-exponents
    if config.rope_scaling:  # Llama 3 slows the waves that are long beside the context that it first learned
        factor, few_turns, many_turns, first_context = config.rope_scaling
        kept = ((first_context * frequencies / (2 * math.pi) - few_turns) / (many_turns - few_turns)).clamp(
            0, 1
        )
        frequencies = frequencies * (kept + (1 - kept) / factor)
    angles = positions[:, :, None, None] * frequencies
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.addcmul(x * cos, torch.cat([second, first], dim=-1), sin)


def shift_tokens(x: Tensor, sees_previous: Tensor) -> Tensor:
    """Each position takes half of its channels from the token before, so no layer has to learn to fetch it.

    x is (B, T, C), or (B, T + 1, C) if it starts with a token that a cache has read already.
    """
    T, (own, passed_on) = sees_previous.size(1), x.tensor_split(2, dim=-1)
    passed_on = F.pad(passed_on, (0, 0, 1, 0))[:, -T - 1 : -1] * sees_previous[:, :, None]
    return torch.cat([own[:, -T:], passed_on], dim=-1)


class Layout(NamedTuple):
    """Where the tokens of one forward pass stand. All its blocks share this."""

    rotary: tuple[Tensor, Tensor] | None
    mask: Mask
    lone_last: bool  # the last column is a lone EOS: how a BST encodes "nothing" in the same pass


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        C, D = config.n_embd, config.head_size
        self.qkv = nn.Linear(
            C, (config.n_head + 2 * config.kv_heads) * D, bias=config.bias or config.qkv_bias
        )
        self.out = nn.Linear(config.n_head * D, C, bias=config.bias)
        if config.qk_norm_gain:
            self.q_norm, self.k_norm = nn.RMSNorm(D, config.norm_eps), nn.RMSNorm(D, config.norm_eps)

    def forward(
        self, x: Tensor, layout: Layout, cache: LayerCache | None, values: Tensor | None = None
    ) -> Tensor:
        B, T, _ = x.shape
        heads, kv_heads, D = self.config.n_head, self.config.kv_heads, self.config.head_size
        qk, v = self.qkv(x).view(B, T, -1, D).split([heads + kv_heads, kv_heads], dim=2)
        if values is not None:  # (B, T, kv_heads * D), from an architecture's value embedding
            v = v + values.view_as(v).to(v.dtype)
        if self.config.qk_norm_gain:
            q, k = qk.to(self.q_norm.weight.dtype).split([heads, kv_heads], dim=2)
            qk = torch.cat([self.q_norm(q), self.k_norm(k)], dim=2).to(v.dtype)
        elif self.config.qk_norm:
            qk = rms_norm(qk, (D,), None, self.config.norm_eps).to(v.dtype)
        if layout.rotary is not None:
            qk = rotate(qk, *layout.rotary).to(v.dtype)
        q, k, v = (t.transpose(1, 2) for t in (*qk.split([heads, kv_heads], dim=2), v))  # (B, heads, T, D)

        dropout = self.config.dropout if self.training else 0.0
        if cache is not None:
            if layout.mask is not None:
                raise NotImplementedError("the cache knows only causal attention")
            y = cache.attend(q, k, v).transpose(1, 2)
        elif layout.lone_last:  # a token that sees only itself gets its own value
            y = attention.attend(q[:, :, :-1], k[:, :, :-1], v[:, :, :-1], layout.mask, dropout)
            lone = v[:, :, -1:].repeat_interleave(heads // kv_heads, dim=1)
            y = torch.cat([y.transpose(1, 2), lone.transpose(1, 2)], dim=1)
        else:
            y = attention.attend(q, k, v, layout.mask, dropout).transpose(1, 2)
        return self.out(y.flatten(2))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        C, self.gated = config.n_embd, config.arch != "gpt2"
        self.approximate = "tanh" if config.gelu == "tanh" else "none"
        width = config.mlp_width or (swiglu_width(C) if self.gated else 4 * C)
        self.up = nn.Linear(C, 2 * width if self.gated else width, bias=config.bias)  # gate rows first
        self.down = nn.Linear(width, C, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        return self.down(swiglu(x) if self.gated else gelu(x, self.approximate))


class Block(nn.Module):
    is_block = True  # compiled and sharded by itself, wherever in a model it stands

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attn_norm = make_norm(config, config.n_embd)
        self.attn = Attention(config)
        self.mlp_norm = make_norm(config, config.n_embd)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, layout: Layout, cache: LayerCache | None = None) -> Tensor:
        y = self.attn(self.attn_norm(x), layout, cache)  # shorter than x under a LastQueries mask
        x = x[:, x.size(1) - y.size(1) :] + self.dropout(y)
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Encoder(nn.Module):
    """A causal stack of blocks. A BST's backward encoder is one of these, fed the tokens in reverse."""

    reads_tokens = False  # True in a subclass whose forward also takes `tokens`, the (B, T) ids
    notes_last_block = False  # if True, `last_block_inputs` holds what the latest block to run was given
    last_block_inputs: tuple[Tensor, Layout] | None = None

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        learned = config.arch == "gpt2"
        self.position_embedding = nn.Embedding(config.block_size, config.n_embd) if learned else None
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.norm = make_norm(config, config.n_embd)

    def forward(
        self,
        x: Tensor,  # (B, T, C) embedded tokens
        positions: Tensor,  # (B, T) inside each document
        masked: bool | MaskFunction,  # False promises that plain causal attention is right
        lone_last: bool = False,
        cache: Sequence[LayerCache] | None = None,
    ) -> Tensor:
        x, layout = self.begin(x, positions, masked, lone_last)
        for layer, block in enumerate(self.blocks):
            x = self.run(block, x, layout, None if cache is None else cache[layer])
        return self.norm(x)

    def begin(
        self, x: Tensor, positions: Tensor, masked: bool | MaskFunction, lone_last: bool = False
    ) -> tuple[Tensor, Layout]:
        """What the first block reads."""
        if self.config.token_shift:
            x = shift_tokens(
                x, attention.sees_previous(positions.expand(len(x), -1), masked, self.config.n_head)
            )
        layout = self.layout(x, positions, masked, lone_last)
        if self.position_embedding is not None:
            x = x + self.position_embedding(positions)
        return self.dropout(x), layout

    def layout(
        self, x: Tensor, positions: Tensor, masked: bool | MaskFunction, lone_last: bool = False
    ) -> Layout:
        config, dtype, (B, T, _) = self.config, compute_dtype(x), x.shape
        rotary = rotary_tables(positions, config, dtype) if self.position_embedding is None else None
        # FlexAttention is fast only when compiled, and has no dropout.
        flex = self.training and config.compile and config.dropout == 0
        flex = flex and attention.suits_flex(x.device, dtype, T, config.head_size)
        if callable(masked):
            mask = attention.custom_mask(masked, positions.expand(B, T), config.n_head, dtype, flex)
            return Layout(rotary, mask, lone_last=False)
        mask = (
            attention.document_mask(positions[:, :-1] if lone_last else positions, dtype, flex)
            if masked
            else None
        )
        return Layout(rotary, mask, lone_last)

    def run(
        self, block: nn.Module, x: Tensor, layout: Layout, cache: LayerCache | None = None, **more: Any
    ) -> Tensor:
        if self.notes_last_block:
            self.last_block_inputs = x, layout
        if self.config.activation_checkpointing and self.training:
            return checkpoint(block, x, layout, use_reentrant=False, **more)
        return block(x, layout, cache, **more)

    def cache_size(self) -> int:
        """How many LayerCaches `forward` uses."""
        return len(self.blocks)


def make_encoder(config: Config) -> Encoder:
    """Every objective gets its stacks here, so that any of them runs on any `arch`."""
    return (models.encoder_class(config) or Encoder)(config)


class GPT(LanguageModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.encoder = make_encoder(config)
        self.reset_parameters()

    def encoders(self) -> list[Encoder]:
        return [self.encoder]

    def predict(self, forward: Tensor, backward: Tensor | None = None, reverse: bool = False) -> Tensor:
        return self.lm_head(forward)

    def plan(self, batch: Batch, seeds: np.ndarray) -> Inputs:
        scored = self.scored(batch)
        masked = self.needs_mask(batch.tokens[:, :-1], scored)
        return Inputs(batch.tokens, scored, batch.graded, count=int(scored.sum()), masked=(masked,))

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> Loss:
        return self.next_token_loss(scored_states(self, inputs), inputs, scale)

    def states(self, inputs: Inputs) -> Tensor:
        """`encode` for a batch: (B, T, C). State t has read the tokens up to and including t."""
        tokens = inputs.tokens[:, :-1]
        # A subclass with both a `states` and an `encode` makes its change in each, and must not get it twice.
        encode = self.encode if type(self).states is GPT.states else super().encode
        return encode(tokens, False, attention.planned(self.positions(tokens), inputs.masked[0]))

    def next_token_loss(self, states: Tensor, inputs: Inputs, scale: Tensor | float) -> Tensor:
        first = self.config.context_length
        x, targets, scored = (
            t[:, first:].flatten(0, 1) for t in (states, inputs.tokens[:, 1:], inputs.scored)
        )
        return self.prediction_loss(x, targets, scored * scale)

    def prediction_loss(self, x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of the cross-entropies of `predict` on (N, C) states."""

        def plain(x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
            return (F.cross_entropy(self.predict(x).float(), targets, reduction="none") * weights).sum()

        def fused(x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
            return linear_cross_entropy(x, self.lm_head.weight, targets, weights, self.config.compile)

        if not self.config.use_fused_kernels:
            return plain(x, targets, weights)
        if check.token_loss(self, fused, plain, x, targets):
            return fused(x, targets, weights)
        return sum_in_chunks(self, plain, [x, targets, weights], rows_per_chunk(x, self.config.vocab_size))

    def measure(self, inputs: Inputs) -> dict[str, Tensor]:
        first = self.config.context_length
        x, targets = (t[:, first:].flatten(0, 1) for t in (scored_states(self, inputs), inputs.tokens[:, 1:]))
        return token_sums(
            "loss", inputs, *score_predictions(self.predict, x, targets, self.config.vocab_size)
        )

    def flops(self, inputs: Inputs) -> int:
        B, T = inputs.scored.shape
        heads = matrix_size(*(layer for layer in self.children() if layer is not self.encoder))
        return self.encoder_flops(B, T) + 6 * B * (T - self.config.context_length) * heads
