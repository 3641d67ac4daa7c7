"""Who may attend to whom, and which attention kernel does it."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from nanobst.config import Config
from nanobst.nn.flop_counter import is_counting
from nanobst.nn.layers import compute_dtype

FLEX_FROM_LENGTH = 1024  # below this a dense mask is small
MATMUL_UP_TO_LENGTH = 256
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class LastQueries(NamedTuple):
    rows: Tensor  # of a dense mask, for the last queries. Only those are answered.


Mask = Tensor | BlockMask | None  # None is plain causal attention
# (batch, head, query, key) -> may it attend?
MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Causal:
    """What `plan` has found out about a batch, so that `encode` need not wait for the device to look."""

    crosses_documents: bool
    lone_last: bool = False  # the last column is a lone EOS: how a BST encodes "nothing" in the same pass

    def __bool__(self) -> bool:
        """It only saves work, so an override of `encode` may pass on `mask or its_own`."""
        return False


class Layout(NamedTuple):
    """Where the tokens of one forward pass stand. All its blocks share this."""

    rotary: tuple[Tensor, Tensor] | None
    mask: Mask | LastQueries
    lone_last: bool


class LayerCache(Protocol):
    """What one layer remembers of the texts so far, for generation."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store the new k, v (B, kv_heads, T, D) and answer q (B, heads, T, D) from all that it may see."""

    def keep(self, name: str, x: Tensor) -> None:
        """Store any other (B, T, W) state of the new positions."""

    def recall(self, name: str, count: int = 1) -> Tensor | None:
        """What was kept at the `count` positions before the new ones: (B, count, W), with zeros before a text's
        start. None if all the texts start here.
        """


def document_positions(tokens: Tensor, eos_id: int) -> Tensor:
    """(B, T) distances from the start of each token's document: the last EOS, or the row's first token."""
    index = torch.arange(tokens.size(1), device=tokens.device)
    return index - torch.where(tokens == eos_id, index, 0).cummax(dim=1).values


def crosses_documents(tokens: Tensor, used: Tensor, eos_id: int) -> bool:
    """Would plain causal attention let a `used` position see an earlier document? Both are (B, T)."""
    past_an_eos = (tokens[:, 1:] == eos_id).cumsum(dim=1) > 0
    return bool((past_an_eos & used[:, 1:]).any())


def suits_flex(device: torch.device, dtype: torch.dtype, length: int, head_size: int) -> bool:
    """Otherwise a dense mask is used. FlexAttention trains only on CUDA, and its kernel must fit in shared memory.

    That of an RTX 4090, an L4 or an A10 holds heads of 256 bytes, and a T4 has a third less.
    """
    if device.type != "cuda" or length < FLEX_FROM_LENGTH or head_size < 16:
        return False
    return head_size * dtype.itemsize <= 256 and torch.cuda.get_device_properties(device).major >= 8


def shift_tokens(x: Tensor, positions: Tensor, masked: bool | MaskFunction, heads: int) -> Tensor:
    """Each position takes half of its channels from the token before it, if every head may attend to that one.

    x is (B, T, C), or (B, T + 1, C) if it starts with a token that a cache has read already.
    """
    B, T = len(x), positions.size(1)
    sees_previous = (positions > 0).expand(B, T)
    if callable(masked):
        row, head, query = (torch.arange(n, device=x.device) for n in (B, heads, T))
        allowed = masked(row[:, None, None], head[:, None], query, (query - 1).clamp(min=0))
        sees_previous = (sees_previous[:, None] & allowed).all(dim=1)
    own, passed_on = x.tensor_split(2, dim=-1)
    passed_on = F.pad(passed_on, (0, 0, 1, 0))[:, -T - 1 : -1] * sees_previous[:, :, None]
    return torch.cat([own[:, -T:], passed_on], dim=-1)


def make_mask(
    positions: Tensor, masked: bool | MaskFunction, config: Config, dtype: torch.dtype, training: bool
) -> Mask:
    """Each token sees its own document, which starts where `positions` (B, T) is 0: up to itself, or what the
    function `masked` allows of it.
    """
    (B, T), device = positions.shape, positions.device
    document, heads = (positions == 0).cumsum(dim=1), config.n_head if callable(masked) else None

    def visible(b: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        allowed = masked(b, head, query, key) if callable(masked) else key <= query
        return (document[b, query] == document[b, key]) & allowed

    # FlexAttention is fast only when compiled, has no dropout, and hides its FLOPs from the counter.
    flex = (
        training and config.compile and not config.dropout and suits_flex(device, dtype, T, config.head_size)
    )
    if flex and (torch.compiler.is_compiling() or not is_counting()):
        return _block_mask_builder()(visible, B, heads, T, T, device=device)
    b, head, index = (torch.arange(size, device=device) for size in (B, heads or 1, T))
    seen = visible(
        b[:, None, None, None], head[:, None, None], index[:, None], index
    )  # (B, 1 or heads, T, T)
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)


def last_queries(mask: Any, x: Tensor, first: int) -> LastQueries:
    """For the (B, T, C) x, the queries from `first` on."""
    if mask is None:
        mask = x.new_full((x.size(1), x.size(1)), -torch.inf, dtype=compute_dtype(x)).triu(1)
    return LastQueries(mask.expand(*mask.shape[:-2], x.size(1), -1)[..., first:, :].clone())


@functools.cache
def _block_mask_builder() -> Callable[..., Any]:
    return torch.compile(create_block_mask)  # uncompiled, it would build the dense mask first


def self_attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, cache: LayerCache | None, dropout: float
) -> Tensor:
    """q (B, heads, T, D) and k, v (B, kv_heads, T, D) -> (B, T, heads, D)."""
    if cache is not None:
        if layout.mask is not None:
            raise NotImplementedError("the cache knows only causal attention")
        return cache.attend(q, k, v).transpose(1, 2)
    if isinstance(layout.mask, LastQueries):
        return attend(q[:, :, -layout.mask.rows.size(-2) :], k, v, layout.mask.rows, dropout).transpose(1, 2)
    if not layout.lone_last:
        return attend(q, k, v, layout.mask, dropout).transpose(1, 2)
    y = attend(q[:, :, :-1], k[:, :, :-1], v[:, :, :-1], layout.mask, dropout)
    lone = v[:, :, -1:].repeat_interleave(q.size(1) // v.size(1), dim=1)  # it sees only itself
    return torch.cat([y.transpose(1, 2), lone.transpose(1, 2)], dim=1)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, dropout: float) -> Tensor:
    """q (B, heads, T, D) and k, v (B, kv_heads, T, D) -> (B, heads, T, D)."""
    grouped = q.size(1) != k.size(1)
    if isinstance(mask, BlockMask):
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped)
    if q.is_cpu and not grouped and _is_quicker_by_matmul(q, mask):
        return _attend_by_matmul(q, k, v, mask, dropout)
    if mask is not None:
        return attend_to_any(q, k, v, mask, dropout)
    # Without gradients, as in sampling and scoring, lengths vary, and cuDNN would plan anew for each.
    with sdpa_kernel(_NOT_CUDNN) if q.is_cuda and not torch.is_grad_enabled() else nullcontext():
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=grouped)


def attend_to_any(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float = 0.0) -> Tensor:
    """Attention to all the keys that a dense mask, if any, leaves: for documents in a row, and for a cache."""
    groups = q.size(1) // k.size(1)
    if q.is_cpu:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=False, enable_gqa=groups > 1)
    # No fast kernel takes both a mask and groups, and the slow one holds (B, heads, T, T) scores.
    if mask is not None and groups > 1:
        k, v, groups = k.repeat_interleave(groups, dim=1), v.repeat_interleave(groups, dim=1), 1
    # cuDNN plans anew for each number of keys, and its masked backward pass has given NaN on an H100.
    with sdpa_kernel(_NOT_CUDNN):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, enable_gqa=groups > 1)


def _is_quicker_by_matmul(q: Tensor, mask: Tensor | None) -> bool:
    """On short rows, SDPA's CPU kernel takes three to six times as long in bfloat16.

    In float32 it takes up to 1.4 times as long, on many rows that end in the middle of a vector register.
    """
    B, heads, T, _ = q.shape
    is_ragged = T < 64 and B * heads >= 128 and (T % 16 > 0 if mask is None else mask.size(-1) > T)
    return T <= MATMUL_UP_TO_LENGTH and (q.dtype == torch.bfloat16 or is_ragged)


def _attend_by_matmul(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    B, heads, T, D = q.shape
    q, k, v = (t.reshape(B * heads, -1, D) for t in (q, k, v))
    if mask is None:
        scores = torch.baddbmm(q.new_full((T, T), -torch.inf).triu(1), q, k.mT, alpha=D**-0.5)
    else:
        scores = ((q * D**-0.5) @ k.mT).view(B, heads, T, -1).add(mask).flatten(0, 1)
    return (F.dropout(scores.softmax(dim=-1), dropout) @ v).view(B, heads, T, D)
