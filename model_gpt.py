"""The transformer block, a stack of them, and the GPT.

    arch='llama'   RMSNorm (LayerNorm if bias), rotary positions, SwiGLU, untied output layer
    arch='gpt2'    LayerNorm, learned positions, GELU, output layer tied to the embedding
    arch=FILE.py   your own stack, which starts from llama's pieces

Attention and positions stay inside a document: an EOS is position 0 of the next one, and so is a
row's first token. Shapes: B rows, T positions, C = n_embd, D = a head's size, V = vocab_size.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanobst import models
from nanobst.batch import Inputs, Loss
from nanobst.config import Config
from nanobst.language_model import LanguageModel
from nanobst.nn import attention, layers
from nanobst.nn.attention import LayerCache, Layout, MaskFunction


def make_norm(config: Config, width: int) -> nn.LayerNorm | nn.RMSNorm:
    if config.arch == "gpt2" or config.bias:
        return layers.LayerNorm(width, eps=config.norm_eps, bias=config.bias)
    return layers.RMSNorm(width, eps=config.norm_eps)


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
    if config.rope_scaling:
        frequencies = layers.llama3_frequencies(frequencies, *config.rope_scaling)
    angles = positions[:, :, None, None] * frequencies
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.addcmul(x * cos, torch.cat([second, first], dim=-1), sin)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        C, D, heads = config.n_embd, config.head_size, config.n_head
        self.qkv = nn.Linear(C, (heads + 2 * config.kv_heads) * D, bias=config.bias or config.qkv_bias)
        self.out = nn.Linear(heads * D, C, bias=config.bias)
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
            qk = layers.rms_norm(qk, (D,), None, self.config.norm_eps).to(v.dtype)
        if layout.rotary is not None:
            qk = rotate(qk, *layout.rotary).to(v.dtype)
        q, k, v = (t.transpose(1, 2) for t in (*qk.split([heads, kv_heads], dim=2), v))  # (B, heads, T, D)

        # softmax(q k^T / sqrt(D)) v, over the keys that the layout lets each query see
        y = attention.self_attention(q, k, v, layout, cache, self.config.dropout if self.training else 0.0)
        return self.out(y.flatten(2))  # y is (B, T, heads, D)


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
        return self.down(swiglu(x) if self.gated else layers.gelu(x, self.approximate))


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
        attended = self.attn(self.attn_norm(x), layout, cache)
        # This is all of x, unless the mask asks only for its end.
        x = x[:, -attended.size(1) :] + self.dropout(attended)
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Encoder(nn.Module):
    """A causal stack of blocks. A BST's backward encoder is one of these, fed the tokens in reverse."""

    reads_tokens = False  # True in a subclass whose forward also takes `tokens`, the (B, T) ids
    block_inputs: list[tuple[Tensor, Layout]] | None = None  # set it to a list to collect them
    skips_prompts = True  # its last block can leave out the positions before `first_read`
    first_read = 0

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
        masked: bool | MaskFunction,  # True if a row holds several documents; or who may attend to whom
        lone_last: bool = False,  # the last column is a document by itself, and needs no mask for that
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
            x = attention.shift_tokens(x, positions, masked, self.config.n_head)
        if self.position_embedding is not None:
            x = x + self.position_embedding(positions)
        return self.dropout(x), self.layout(x, positions, masked, lone_last)

    def layout(
        self, x: Tensor, positions: Tensor, masked: bool | MaskFunction, lone_last: bool = False
    ) -> Layout:
        """The rotary tables and the attention mask, which all blocks share."""
        config, dtype = self.config, layers.compute_dtype(x)
        rotary = rotary_tables(positions, config, dtype) if self.position_embedding is None else None
        if not masked:
            return Layout(rotary, None, lone_last)
        positions = positions.expand(x.shape[:2])[:, : x.size(1) - lone_last]
        return Layout(rotary, attention.make_mask(positions, masked, config, dtype, self.training), lone_last)

    def run(
        self, block: nn.Module, x: Tensor, layout: Layout, cache: LayerCache | None = None, **more: Any
    ) -> Tensor:
        if self.block_inputs is not None:
            self.block_inputs.append((x, layout))
        if self.first_read and block is self.blocks[-1]:
            layout = layout._replace(mask=attention.last_queries(layout.mask, x, self.first_read))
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
    fused_loss = True  # `predict` is one matrix, so the loss has a hand-written backward pass
    skips_prompts = True  # its loss reads no state that is not scored

    def __init__(self, config: Config) -> None:
        super().__init__(config)  # makes token_embedding and lm_head
        self.encoder = make_encoder(config)
        self.init_weights()

    def encoders(self) -> list[Encoder]:
        return [self.encoder]

    def predict(self, forward: Tensor, backward: Tensor | None = None, reverse: bool = False) -> Tensor:
        return self.lm_head(forward)

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> Loss:
        return self.next_token_loss(self.scored_states(inputs), inputs, scale)
