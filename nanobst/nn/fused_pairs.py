"""The BST's pair loss, fused: the head's forward and backward passes by hand, a chunk of pairs at a time.

It repeats model_bst.py's PairHead and pair_losses, and is used only where check.py finds that it equals them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanobst.batch import Pairs, PlannedPairs
from nanobst.config import Config
from nanobst.nn.chunked import (
    WithGradients,
    compiled,
    cross_entropy_and_gradient,
    of_any_length,
    padded_logits,
    padded_weight,
    rows_per_chunk,
)
from nanobst.nn.pairs import without_padding

PAIRS_PER_CHUNK = {"cpu": 1024, "other": 32768}


def pairs_per_chunk(x: Tensor, config: Config, halves: int = 2, tiled: bool = False) -> int:
    # Eager operators want their chunk in the cache. Fused ones make few trips to memory, and gain by larger products.
    most = PAIRS_PER_CHUNK["cpu" if x.is_cpu else "other"] * (
        (8 if tiled else 4) if config.compile and x.is_cpu else 1
    )
    return config.pair_batch_size or min(most, rows_per_chunk(x, halves * config.vocab_size))


class _HeadWeights(NamedTuple):
    """What the head applies to each pair, or the gradients of that. G is the width of its MLP."""

    down: Tensor  # (2C, G)
    down_bias: Tensor | None
    gain: Tensor | None  # (2C,) of the norm; None if there is no norm
    norm_bias: Tensor | None
    lm_head: Any  # (V, C); its gradient is None if it is frozen


def _pair_chunk(
    h: Tensor,  # (P, G) output of the head's SwiGLU
    x: Tensor,  # (P, 2C) the joined states, float32
    targets: Tensor,
    weights: Tensor,
    half: int | None,  # the only one with any weight, whose logits are then the only ones made
    w: _HeadWeights,
    vocab_size: int,
    eps: float,
    centred: bool,  # LayerNorm rather than RMSNorm
    backward: bool,
    trains_lm_head: bool,
) -> tuple[Tensor, tuple[Tensor, Tensor, _HeadWeights] | None]:
    """The rest of PairHead.forward and the loss; then the chain rule back to h, x and the weights."""
    dtype = h.dtype
    y = z = x + F.linear(h, w.down, w.down_bias)
    if w.gain is not None:
        y = y - y.mean(dim=1, keepdim=True) if centred else y
        inverse_rms = (y.square().mean(dim=1, keepdim=True) + eps).rsqrt()
        y = y * inverse_rms
        z = y * w.gain if w.norm_bias is None else y * w.gain + w.norm_bias
    wanted = slice(None) if half is None else slice(half, half + 1)
    halves = z.view(len(z), 2, -1)[:, wanted].flatten(0, 1).to(dtype)  # (2P, C): next, previous, next, ...
    targets, weights = (t.reshape(-1, 2)[:, wanted].flatten() for t in (targets, weights))
    loss, d_logits = cross_entropy_and_gradient(
        padded_logits(halves, w.lm_head, vocab_size), targets, weights
    )
    if not backward:
        return loss, None

    d_z, C = (d_logits @ w.lm_head).view(len(z), -1).float(), halves.size(1)
    d_x = d_z = d_z if half is None else F.pad(d_z, (half * C, C - half * C))
    if w.gain is not None:
        d_y = d_z * w.gain
        d_x = (d_y - y * (d_y * y).mean(dim=1, keepdim=True)) * inverse_rms
        d_x = d_x - d_x.mean(dim=1, keepdim=True) if centred else d_x
    d_out = d_x.to(dtype)
    d_h = d_out @ w.down
    d_w = _HeadWeights(
        down=d_out.T @ h,
        down_bias=None if w.down_bias is None else d_x.sum(dim=0),
        gain=None if w.gain is None else (d_z * y).sum(dim=0),
        norm_bias=None if w.norm_bias is None else d_z.sum(dim=0),
        lm_head=(d_logits.T @ halves)[:vocab_size] if trains_lm_head else None,
    )
    return loss, (d_h, d_x, d_w)


def _tile_chunk(tables: list[Tensor], prefix: Tensor, suffix: Tensor, gaps: Tensor | None, *rest: Any) -> Any:
    """Spread per-token rows over n tiles of pairs, run the head, and sum the gradients back to those rows."""
    n, side = prefix.shape
    up_f, f = (F.embedding(prefix, table)[:, :, None] for table in tables[:2])  # (n, side, 1, width)
    up_b, b = (F.embedding(suffix, table)[:, None] for table in tables[2:4])  # (n, 1, side, width)
    hidden = (up_f + up_b).flatten(0, 2)
    x = torch.cat(torch.broadcast_tensors(f, b), dim=-1).float().flatten(0, 2)
    if gaps is not None:
        hidden, x = hidden + F.embedding(gaps, tables[4]), x + F.embedding(gaps, tables[5])
    gate, value = hidden.chunk(2, dim=1)
    sigmoid = gate.sigmoid() if side > 1 and torch.compiler.is_compiling() else None
    opened = F.silu(gate) if sigmoid is None else gate * sigmoid
    loss, gradients = _pair_chunk(opened * value, x, *rest)
    if gradients is None:
        return loss, []
    d_h, d_x, d_w = gradients

    def summed(d: Tensor, over: int) -> Tensor:
        """Over a tile's prefixes (1) or suffixes (2)."""
        return d.float().view(n, side, side, -1).sum(over).flatten(0, 1) if side > 1 else d.float()

    if sigmoid is None:
        d_hidden = torch.cat([torch.ops.aten.silu_backward(d_h * value, gate), d_h * opened], dim=1).float()
        d_up = [summed(d_hidden, over) for over in (2, 1)]
    else:  # each sum has terms of its own, so that the compiler never writes the (P, 2G) gradient to memory
        d_gate = [summed(d_h * value * sigmoid * (1 + gate * (1 - sigmoid)), over) for over in (2, 1)]
        d_value = [summed(d_h * gate * sigmoid, over) for over in (2, 1)]
        d_up = [torch.cat(halves, dim=1) for halves in zip(d_gate, d_value, strict=True)]
    d_f, d_b = d_x.chunk(2, dim=1)
    d_rows = [d_up[0], summed(d_f, 2), d_up[1], summed(d_b, 1)]
    d_gaps = [] if gaps is None else [d_up[0], d_x]  # pairs with gaps come singly
    return loss, [*d_rows, *d_gaps, *(d for d in d_w if d is not None)]


def _chunks(pairs: Pairs, x: Tensor, config: Config) -> Iterator[tuple[Pairs, slice, int | None]]:
    """Runs of tiles of about equal length, each with the one half that it trains, if it is only one."""
    compiles_tiles_on_cpu = config.compile and x.is_cpu and pairs.prefix.size(1) > 1
    for own in without_padding(pairs) if compiles_tiles_on_cpu else [pairs]:
        halves = (own.next_only, own.previous_only) if isinstance(own, PlannedPairs) else (0, 0)
        start, side = 0, own.prefix.size(1)
        for count, half in zip((len(own.prefix) - sum(halves), *halves), (None, 0, 1), strict=True):
            most = pairs_per_chunk(x, config, 2 if half is None else 1, tiled=side > 1) // side**2
            chunks = -(-count // max(1, most))
            for n in range(chunks):
                yield own, slice(start + n * count // chunks, start + (n + 1) * count // chunks), half
            start += count


def pair_cross_entropy(model: Any, f: Tensor, b: Tensor, pairs: Pairs, scale: Tensor | float) -> Tensor:
    """The weighted loss of a BST's head over `pairs` of (N, C) states."""
    config, lm_head, up, down, norm = (
        model.config,
        model.lm_head,
        model.head.up,
        model.head.down,
        model.head.norm,
    )
    # The first layer is linear in [f; b]: two products per token here, and only an addition per pair.
    C = f.size(1)
    tables = [F.linear(f, up.weight[:, :C], up.bias), f, F.linear(b, up.weight[:, C:]), b]
    gaps = None if model.gap_embedding is None else getattr(pairs, "gaps", None)
    if gaps is not None:
        gap_table = F.pad(
            model.gap_embedding.weight, (0, 0, 1, 0)
        )  # row g is added to [f; b] where the gap is g
        tables += [F.linear(gap_table, up.weight), gap_table]
    gain, norm_bias = getattr(norm, "weight", None), getattr(norm, "bias", None)
    trained_lm_head = lm_head.weight if lm_head.weight.requires_grad else None
    parameters = _HeadWeights(down.weight, down.bias, gain, norm_bias, trained_lm_head)
    inputs = [*tables, *(p for p in parameters if p is not None)]
    backward, dtype = torch.is_grad_enabled(), tables[0].dtype

    step = compiled(_tile_chunk) if config.compile else _tile_chunk
    if config.compile and (f.is_cpu or len(f) != len(b)):  # widths vary, or f has only the prefixes drawn
        of_any_length(tables[:4])
    with torch.no_grad(), torch.autocast(f.device.type, enabled=False):
        w = parameters._replace(
            down=down.weight.to(dtype),
            down_bias=None if down.bias is None else down.bias.to(dtype),
            lm_head=padded_weight(lm_head.weight, dtype),
        )
        options = (
            len(lm_head.weight),
            config.norm_eps,
            isinstance(norm, nn.LayerNorm),
            backward,
            trained_lm_head is not None,
        )
        loss = torch.zeros((), device=f.device)
        gradients = [torch.zeros_like(t, dtype=torch.float32) for t in inputs] if backward else []
        for own, chunk, half in _chunks(pairs, f, config):
            prefix, suffix, targets, weights = (t[chunk] for t in own)
            told, weights = None if gaps is None else gaps[chunk], weights * scale
            rows = [prefix, prefix, suffix, suffix, *([] if told is None else [told, told])]  # of each table
            if config.compile:
                of_any_length([*rows, targets, weights])
            part, parts = step(tables, prefix, suffix, told, targets, weights, half, w, *options)
            loss += part
            for total, gradient, index in zip(gradients, parts, rows, strict=False):
                total.index_add_(0, index.flatten().long(), gradient)
            for total, gradient in zip(gradients[len(rows) :], parts[len(rows) :], strict=True):
                total += gradient
    return WithGradients.apply(loss, gradients, *inputs) if backward else loss
