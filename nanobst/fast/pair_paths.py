"""Three ways to compute a BST's pair loss. The fastest that equals the model's own definition is used."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanobst.batch import Pairs
from nanobst.fast import check
from nanobst.fast.pair_loss import pair_cross_entropy, pairs_per_chunk
from nanobst.nn.chunked import sum_in_chunks

PairLosses = Callable[[Any, Tensor, Tensor, Tensor], Tensor]  # as model_bst.pair_losses


def fastest_pair_loss(
    model: Any, definition: PairLosses, f: Tensor, b: Tensor, pairs: Pairs, scale: Tensor | float
) -> Tensor:
    """`scale` times the weighted sum of `definition` over the pairs of (N, C) states f and b."""
    plain = partial(_under_autograd, model, definition)
    faster: dict[str, check.Loss] = (
        {check.FUSED: partial(_fused, model)} if model.config.use_fused_kernels else {}
    )
    faster[check.ONE_HEAD_PASS] = partial(_under_autograd, model, _both_from_one_head_pass)
    for name, loss in faster.items():
        if check.pair_loss(model, name, loss, plain, definition.__module__, f, b, pairs):
            return loss(f, b, pairs, scale)
    return plain(f, b, pairs, scale)


def _fused(model: Any, f: Tensor, b: Tensor, pairs: Pairs, scale: Tensor | float) -> Tensor:
    gap_table = None if model.gap_embedding is None else F.pad(model.gap_embedding.weight, (0, 0, 1, 0))
    layers = model.head.up, model.head.down, model.head.norm, model.lm_head
    return pair_cross_entropy(f, b, pairs, scale, *layers, model.config, gap_table)


def _both_from_one_head_pass(model: Any, f: Tensor, b: Tensor, targets: Tensor) -> Tensor:
    logits = model.lm_head(model.head(f, b)).flatten(0, 1)  # (2P, V)
    return F.cross_entropy(logits.float(), targets.flatten(), reduction="none").view_as(targets)


def _under_autograd(
    model: Any, pair_losses: PairLosses, f: Tensor, b: Tensor, pairs: Pairs, scale: Tensor | float
) -> Tensor:
    def loss(
        f: Tensor, b: Tensor, prefix: Tensor, suffix: Tensor, targets: Tensor, weights: Tensor, *gaps: Tensor
    ) -> Tensor:
        f, b = torch.broadcast_tensors(F.embedding(prefix, f)[:, :, None], F.embedding(suffix, b)[:, None])
        f, b = f.flatten(0, 2), b.flatten(0, 2)  # (P, C)
        if gaps:
            f, b = model.tell_gap(f, b, *gaps)
        return (pair_losses(model, f, b, targets.flatten(0, 2).long()) * weights.flatten(0, 2)).sum()

    rows = [pairs.prefix, pairs.suffix, pairs.targets, pairs.weights * scale]
    rows += [] if (gaps := getattr(pairs, "gaps", None)) is None else [gaps]
    if not model.config.use_fused_kernels:
        return loss(f, b, *rows)
    tiles = max(1, pairs_per_chunk(f, model.config) // pairs.prefix.size(1) ** 2)
    return sum_in_chunks(model, loss, rows, tiles, whole=[f, b])
