"""The transformer block, a stack of them, and the GPT.

    arch='llama'   RMSNorm (LayerNorm if bias), rotary positions, SwiGLU, untied output layer
    arch='gpt2'    LayerNorm, learned positions, GELU, output layer tied to the embedding

Attention and positions stay inside a document: an EOS is position 0 of the next one, and so is a
row's first token. Shapes: B rows, T positions, C = n_embd, D = a head's size, V = vocab_size.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanobst import construction
from nanobst.batch import Batch, Inputs, Loss, token_sums
from nanobst.config import Config
from nanobst.errors import UserError, say
from nanobst.fast.activations import gelu
from nanobst.fast.fused import linear_cross_entropy, rows_per_chunk, score_predictions
from nanobst.hardware import compute_dtype
from nanobst.nn import agreement, attention, norms
from nanobst.nn.attention import LayerCache, Mask
from nanobst.nn.chunked import sum_in_chunks
from nanobst.randomness import derive_seed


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


def matrix_size(*modules: nn.Module) -> int:
    """Multiply-adds that the matrices of these modules cost for one input."""
    return sum(
        layer.weight.numel()
        for module in modules
        for layer in module.modules()
        if isinstance(layer, nn.Linear)
    )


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
    return x * cos + torch.cat([second, first], dim=-1) * sin


def shift_tokens(x: Tensor, positions: Tensor) -> Tensor:
    """Each position takes half of its channels from the token before, so no layer has to learn to fetch it.

    x is (B, T, C), or (B, T + 1, C) if it starts with a token that a cache has read already.
    """
    T, (own, lent) = positions.size(1), x.tensor_split(2, dim=-1)
    lent = F.pad(lent, (0, 0, 1, 0))[:, -T - 1 : -1] * (positions > 0)[:, :, None]
    return torch.cat([own[:, -T:], lent], dim=-1)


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

    def forward(self, x: Tensor, layout: Layout, cache: LayerCache | None) -> Tensor:
        B, T, _ = x.shape
        heads, kv_heads, D = self.config.n_head, self.config.kv_heads, self.config.head_size
        qk, v = self.qkv(x).view(B, T, -1, D).split([heads + kv_heads, kv_heads], dim=2)
        if self.config.qk_norm_gain:
            q, k = qk.to(self.q_norm.weight.dtype).split([heads, kv_heads], dim=2)
            qk = torch.cat([self.q_norm(q), self.k_norm(k)], dim=2).to(v.dtype)
        elif self.config.qk_norm:
            qk = F.rms_norm(qk, (D,), eps=self.config.norm_eps).to(v.dtype)
        if layout.rotary is not None:
            qk = rotate(qk, *layout.rotary)
        q, k, v = (t.transpose(1, 2) for t in (*qk.split([heads, kv_heads], dim=2), v))  # (B, heads, T, D)

        dropout = self.config.dropout if self.training else 0.0
        if cache is not None:
            y = cache.attend(q, k, v).transpose(1, 2)
        elif layout.lone_last:  # a token that sees only itself gets its own value
            y = attention.attend(q[:, :, :-1], k[:, :, :-1], v[:, :, :-1], layout.mask, dropout)
            lone = v[:, :, -1:].repeat_interleave(heads // kv_heads, dim=1)
            y = torch.cat([y.transpose(1, 2), lone.transpose(1, 2)], dim=1)
        else:
            y = attention.attend(q, k, v, layout.mask, dropout).transpose(1, 2)
        return self.out(y.reshape(B, T, heads * D))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        C, self.gated = config.n_embd, config.arch == "llama"
        self.approximate = "tanh" if config.gelu == "tanh" else "none"
        width = config.mlp_width or (swiglu_width(C) if self.gated else 4 * C)
        self.up = nn.Linear(C, 2 * width if self.gated else width, bias=config.bias)  # gate rows first
        self.down = nn.Linear(width, C, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        return self.down(swiglu(x) if self.gated else gelu(x, self.approximate))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attn_norm = make_norm(config, config.n_embd)
        self.attn = Attention(config)
        self.mlp_norm = make_norm(config, config.n_embd)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, layout: Layout, cache: LayerCache | None = None) -> Tensor:
        x = x + self.dropout(self.attn(self.attn_norm(x), layout, cache))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Encoder(nn.Module):
    """A causal stack of blocks. A BST's backward encoder is one of these, fed the tokens in reverse."""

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
        masked: bool,  # False promises that plain causal attention is right
        lone_last: bool = False,
        cache: Sequence[LayerCache] | None = None,
    ) -> Tensor:
        x, layout = self.begin(x, positions, masked, lone_last)
        for layer, block in enumerate(self.blocks):
            x = self.run(block, x, layout, None if cache is None else cache[layer])
        return self.norm(x)

    def begin(
        self, x: Tensor, positions: Tensor, masked: bool, lone_last: bool = False
    ) -> tuple[Tensor, Layout]:
        """What the first block reads."""
        if self.config.token_shift:
            x = shift_tokens(x, positions)
        layout = self.layout(x, positions, masked, lone_last)
        if self.position_embedding is not None:
            x = x + self.position_embedding(positions)
        return self.dropout(x), layout

    def layout(self, x: Tensor, positions: Tensor, masked: bool, lone_last: bool = False) -> Layout:
        config, dtype, mask = self.config, compute_dtype(x), None
        rotary = rotary_tables(positions, config, dtype) if self.position_embedding is None else None
        if masked:
            # FlexAttention is fast only when compiled, trains only on CUDA, and has no dropout.
            flex = x.is_cuda and self.training and config.compile and config.dropout == 0
            flex = flex and x.size(1) >= attention.FLEX_FROM_LENGTH and config.head_size >= 16
            mask = attention.document_mask(positions[:, :-1] if lone_last else positions, dtype, flex)
        return Layout(rotary, mask, lone_last)

    def run(self, block: nn.Module, x: Tensor, layout: Layout, cache: LayerCache | None = None) -> Tensor:
        if self.config.activation_checkpointing and self.training:
            return checkpoint(block, x, layout, use_reentrant=False)
        return block(x, layout, cache)


class LanguageModel(nn.Module):
    """What all models share. The training loop and the sampler use these methods and no others."""

    reads_both_ways = False  # it has a backward encoder too, and needs an EOS to stand for an empty side

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.vocab_size < 1:
            raise UserError("a model needs its vocabulary's size; set vocab_size")
        self.config = config
        self.token_embedding = nn.Embedding(config.vocab_size, config.n_embd)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.tie_weights()

    def plan(self, batch: Batch, seeds: np.ndarray) -> Inputs:
        """Do on the host all that depends on a batch's contents, so that `forward` never waits for it."""
        raise NotImplementedError

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> Loss:
        """`scale` times the summed loss of `inputs.count` terms; or a dict of that "loss" and other terms to log."""
        raise NotImplementedError

    def measure(self, inputs: Inputs) -> dict[str, Tensor]:
        """Validation metrics, each as a (sum, count) pair."""
        raise NotImplementedError

    def encoders(self) -> list[Encoder]:
        """The forward encoder, then the backward one if there is one."""
        raise NotImplementedError

    def predict(self, forward: Tensor, backward: Tensor | None = None, reverse: bool = False) -> Tensor:
        """Logits (..., V) of the token after the prefix or, if `reverse`, of the one before the suffix."""
        raise NotImplementedError

    def flops(self, inputs: Inputs) -> int:
        """Matrix-product FLOPs of a forward and backward pass, for MFU and max_flops."""
        raise NotImplementedError

    def encode(
        self,
        tokens: Tensor,
        reverse: bool = False,
        positions: Tensor | None = None,
        cache: Sequence[LayerCache] | None = None,
    ) -> Tensor:
        """(B, T) tokens -> (B, T, C) states. With `reverse`, pass the text's last token first.

        A cache decides what each token sees, and comes with the new tokens' `positions`.
        """
        if positions is None:
            positions = self.positions(tokens, reverse)
        masked = cache is None and self.needs_mask(tokens, torch.ones_like(tokens, dtype=torch.bool), reverse)
        return self.encoders()[reverse](self.token_embedding(tokens), positions, masked, cache=cache)

    def learns_to_write_leftward(self) -> bool:
        return len(self.encoders()) == 2

    def learns_to_stop(self) -> bool:
        """Whether its loss ever asks for the EOS that ends a text."""
        return True

    def meaningless_metrics(self, has_prompts: bool) -> list[str]:
        """Those of `measure` that say nothing on this kind of data, and so are not shown."""
        return []

    def document_boundary(self, reverse: bool = False) -> int:
        """The id at which an encoder starts afresh, or -1. A suffix always ends at the next EOS."""
        return self.config.eos_id if self.config.document_mask or reverse else -1

    def positions(self, tokens: Tensor, reverse: bool = False) -> Tensor:
        return attention.document_positions(tokens, self.document_boundary(reverse))

    def needs_mask(self, tokens: Tensor, used: Tensor, reverse: bool = False) -> bool:
        return attention.crosses_documents(tokens, used, self.document_boundary(reverse))

    def scored(self, batch: Batch) -> Tensor:
        return batch.scored & (torch.arange(batch.scored.size(1)) >= self.config.context_length)

    def blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    def tie_weights(self) -> None:
        if self.config.tied:
            self.lm_head.weight = self.token_embedding.weight

    def initial_weight(self, name: str, shape: torch.Size) -> Tensor:
        """One whole parameter, from the seed and its name alone: the same however the model is sharded."""
        config = self.config
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
        std = config.init_std
        if "embedding" in name and config.embedding_init_std is not None:
            std = config.embedding_init_std
        if name.endswith(("out.weight", "down.weight")):  # these add to the residual, 2 n_layer times in all
            scaled = config.init_std / math.sqrt(2 * config.n_layer)
            std = scaled if config.residual_init_std is None else config.residual_init_std
        generator = torch.Generator().manual_seed(derive_seed(config.seed, name))
        return torch.randn(shape, generator=generator).mul_(std)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Give the standard layers their initial weights. Parameters of other kinds keep their values."""
        if construction.UNDER_WAY.get():  # then this happens later, once the model is sharded
            return
        for name, parameter in self.named_parameters():
            layer = self.get_submodule(name.rpartition(".")[0])
            if isinstance(layer, construction.STANDARD_LAYERS) and not parameter.is_meta:
                parameter.copy_(self.initial_weight(name, parameter.shape))

    @cached_property
    def _predict_is_plain(self) -> bool:
        return agreement.predict_only_applies_lm_head(self)

    def _matches_fused_loss(self) -> bool:
        return self._predict_is_plain and agreement.is_bare_matrix(self.lm_head)

    @cached_property
    def _fused_loss_is_right(self) -> bool:
        """Checked once, when training starts, so that an edit to the last layers is what trains."""
        if not (matches := self._matches_fused_loss()):
            say(
                "this model's last layers differ from the hand-written loss, so they run in chunks under autograd"
            )
        return matches

    def num_parameters(self, embeddings: bool = True) -> int:
        """With `embeddings=False`, leaves out the token and position tables and the output layer."""
        tables = ("embedding.weight", "lm_head.weight")
        return sum(
            p.numel() for name, p in self.named_parameters() if embeddings or not name.endswith(tables)
        )

    @cached_property
    def _encoder_matrix_sizes(self) -> list[int]:
        return [matrix_size(encoder) for encoder in self.encoders()]

    def encoder_flops(self, rows: int, length: int, reverse: bool = False) -> int:
        """One encoder's share of `flops`. Attention counts in full, as in the PaLM paper's MFU."""
        config = self.config
        layers = (reverse and config.bst_backward_layers) or config.n_layer
        attending = layers * 2 * length * config.n_head * config.head_size
        return 6 * rows * length * (self._encoder_matrix_sizes[reverse] + attending)

    def crop_block_size(self, block_size: int) -> None:
        """Shorten the context, as when fine-tuning a pretrained model on shorter windows."""
        if block_size > self.config.block_size:
            raise UserError(f"block_size={block_size} exceeds the model's {self.config.block_size}; lower it")
        self.config = replace(self.config, block_size=block_size)
        for encoder in self.encoders():
            encoder.config = replace(encoder.config, block_size=block_size)
            if encoder.position_embedding is not None:
                table = encoder.position_embedding.weight.detach()[:block_size].clone()
                encoder.position_embedding = nn.Embedding.from_pretrained(table, freeze=False)


class GPT(LanguageModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.encoder = Encoder(config)
        self.reset_parameters()

    def plan(self, batch: Batch, seeds: np.ndarray) -> Inputs:
        scored = self.scored(batch)
        masked = self.needs_mask(batch.tokens[:, :-1], scored)
        return Inputs(batch.tokens, scored, batch.graded, count=int(scored.sum()), masked=(masked,))

    def states(self, inputs: Inputs) -> Tensor:
        """(B, T, C) after the last norm. State t has read the tokens up to and including t."""
        tokens = inputs.tokens[:, :-1]
        return self.encoder(self.token_embedding(tokens), self.positions(tokens), inputs.masked[0])

    def _with_targets(self, states: Tensor, inputs: Inputs) -> tuple[Tensor, ...]:
        """(N, C) states from context_length on, with their (N,) next tokens and which of them count."""
        first = self.config.context_length
        return tuple(t[:, first:].flatten(0, 1) for t in (states, inputs.tokens[:, 1:], inputs.scored))

    def next_token_loss(self, states: Tensor, inputs: Inputs, scale: Tensor | float) -> Tensor:
        def loss(x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
            return (F.cross_entropy(self.predict(x).float(), targets, reduction="none") * weights).sum()

        x, targets, scored = self._with_targets(states, inputs)
        if not self.config.use_fused_kernels:
            return loss(x, targets, scored * scale)
        if self._fused_loss_is_right:
            return linear_cross_entropy(x, self.lm_head.weight, targets, scored * scale, self.config.compile)
        return sum_in_chunks(
            self, loss, [x, targets, scored * scale], rows_per_chunk(x, self.config.vocab_size)
        )

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> Loss:
        return self.next_token_loss(self.states(inputs), inputs, scale)

    def measure(self, inputs: Inputs) -> dict[str, Tensor]:
        x, targets, _ = self._with_targets(self.states(inputs), inputs)
        return token_sums(
            "loss", inputs, *score_predictions(self.predict, x, targets, self.config.vocab_size)
        )

    def encoders(self) -> list[Encoder]:
        return [self.encoder]

    def predict(self, forward: Tensor, backward: Tensor | None = None, reverse: bool = False) -> Tensor:
        return self.lm_head(forward)

    def flops(self, inputs: Inputs) -> int:
        """Layers that a subclass adds count as if each ran once on every state, as the output layer does."""
        B, T = inputs.scored.shape
        heads = matrix_size(*(layer for layer in self.children() if layer is not self.encoder))
        return self.encoder_flops(B, T) + 6 * B * (T - self.config.context_length) * heads
