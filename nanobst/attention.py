"""Who may attend to whom, and which attention kernel does it."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

FLEX_FROM_LENGTH = 1024  # below this a dense mask is small
Mask = Tensor | BlockMask | None  # None is plain causal attention


class LayerCache(Protocol):
    """One layer's keys and values so far, for generation."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store the new k, v (B, kv_heads, T, D) and answer q (B, heads, T, D) from all that it may see."""


def document_positions(tokens: Tensor, eos_id: int) -> Tensor:
    """(B, T) distances from the start of each token's document: the last EOS, or the row's first token."""
    index = torch.arange(tokens.size(1), device=tokens.device)
    return index - torch.where(tokens == eos_id, index, 0).cummax(dim=1).values


def crosses_documents(tokens: Tensor, used: Tensor, eos_id: int) -> bool:
    """Would plain causal attention let a `used` position see an earlier document? Both are (B, T)."""
    past_an_eos = (tokens[:, 1:] == eos_id).cumsum(dim=1) > 0
    return bool((past_an_eos & used[:, 1:]).any())


def document_mask(positions: Tensor, dtype: torch.dtype, flex: bool) -> Mask:
    """Each token sees its own document up to itself. Built once and shared by all layers."""
    B, T = positions.shape
    index = torch.arange(T, device=positions.device)
    start = index - positions  # (B, T)
    if flex:

        def visible(b: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (key >= start[b, query])

        return _block_mask_builder()(visible, B, None, T, T, device=positions.device)
    hidden = (index > index[:, None]) | (index < start[:, :, None])  # (B, T, T)
    return torch.zeros(B, T, T, dtype=dtype, device=index.device).masked_fill_(hidden, -torch.inf)[:, None]


@functools.cache
def _block_mask_builder() -> Callable[..., Any]:
    return torch.compile(create_block_mask)  # uncompiled, it would build the dense mask first


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, dropout: float) -> Tensor:
    """q (B, heads, T, D) and k, v (B, kv_heads, T, D) -> (B, heads, T, D)."""
    grouped = q.size(1) != k.size(1)
    if isinstance(mask, BlockMask):
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped)
    return F.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, dropout_p=dropout, is_causal=mask is None, enable_gqa=grouped
    )
