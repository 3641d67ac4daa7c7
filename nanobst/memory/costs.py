"""What a step will cost one rank, worked out before any weight exists.

The model runs on fake tensors, which have shapes and no contents, so this follows a user's model too.
"""

import math
import weakref
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nanobst import check, hardware, models
from nanobst.batch import Batch, Inputs, named_losses
from nanobst.config import Config
from nanobst.nn.chunked import LOGITS_PER_CHUNK
from nanobst.nn.fused_pairs import PAIRS_PER_CHUNK
from nanobst.training.optimizers import freeze, sort_parameters

if TYPE_CHECKING:
    from nanobst.memory.layouts import Layout

# From twice this many tokens, or twice this many chunks of pairs, a pass's memory grows in a straight line.
TRACED_TOKENS, TRACED_CHUNKS = 2**14, 16


class Costs:
    def __init__(self, config: Config, dtype: torch.dtype, for_gpu: bool, length: int = 0) -> None:
        self.dtype, self.for_gpu, self.length = dtype, for_gpu, length or config.block_size
        if for_gpu and not config.pair_batch_size:  # fake tensors pass for a CPU's, whose chunks are smaller
            pairs = min(PAIRS_PER_CHUNK["other"], LOGITS_PER_CHUNK["other"] // (2 * config.vocab_size))
            config = replace(config, pair_batch_size=pairs)
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.model = fake_model(replace(config, compile=False), self.fake)
        freeze(self.model, config.freeze)
        self.parameters, self.blocks = count(self.model.parameters()), self.model.blocks()
        self.muon, *adamw = sort_parameters(self.model, config)
        self.trained = count(self.muon) + sum(map(count, adamw))
        self.traced = {0: 0}  # rows -> bytes

    def fastest_that_fits(
        self, layouts: list["Layout"], passes: int, rows: int, memory: float
    ) -> tuple["Layout", float]:
        """With the bytes that it needs. If none fits, the smallest."""
        if (weights := self.peak_bytes(layouts[-1], 1, rows=0)) > memory:  # no pass need be run to know that
            return layouts[-1], weights
        for layout in layouts:
            if (needed := self.peak_bytes(layout, passes, rows)) <= memory:
                break
        return layout, needed

    def largest_batch(self, layout: "Layout", passes: int, memory: float) -> int:
        """The most rows that a pass can have, or 0."""
        return bisect_left(range(1, 2**40), True, key=lambda n: self.peak_bytes(layout, passes, n) > memory)

    def peak_bytes(self, layout: "Layout", passes: int, rows: int) -> float:
        """The most bytes of tensors that a rank holds at once in a step. With no rows: what any batch needs."""
        shards, width, activations = layout.shard_size, self.dtype.itemsize, self.pass_bytes(rows)
        state = 4 * (self.parameters + 2 * self.trained - count(self.muon)) / shards  # weights and moments
        gradients = 4 * self.trained
        # Muon works on five copies of each stack of like matrices.
        stacks = [n * shape.numel() for shape, n in Counter(p.shape for p in self.muon).items()]
        updating = (gradients + 5 * 4 * max(stacks, default=0)) / shards
        if not layout.is_sharded:
            grow_late = passes == 1 and layout.parallel == "single"  # gradients come as the activations go
            return state + max(activations + (0 if grow_late else gradients), updating)

        blocks = [count(block.parameters(), shards) for block in self.blocks]
        root = count(self.model.parameters(), shards) - sum(blocks)  # the embedding and the head
        if width == 2:  # blocks are gathered in 16 bits, so autocast keeps no copies of them
            activations = max(0, activations - width * sum(blocks))
        gathered = width * (2 * max(blocks, default=0) if layout.reshard else sum(blocks))
        held = 0 if passes == 1 else gradients / shards if layout.reshard else gradients  # of earlier passes
        in_backward = gathered + held + activations
        at_the_end = gradients / shards + 8 * root + held * layout.reshard  # the root's, and a copy to send
        return state + max(4 * root + max(in_backward, at_the_end), updating)

    def pass_bytes(self, rows: int) -> float:
        """The most that an uncompiled forward and backward pass holds at once, beyond weights and gradients."""
        if rows not in self.traced:
            pairs = sample_inputs(self.model, 1, self.length).pairs
            chunk = self.model.config.pair_batch_size or PAIRS_PER_CHUNK["cpu"]
            chunks = pairs.weights.numel() / 2 / chunk if pairs else 0  # of a row
            few = math.ceil(1 / max(self.length / TRACED_TOKENS, chunks / TRACED_CHUNKS))
            if rows > 2 * few:
                low, high = self.pass_bytes(few), self.pass_bytes(2 * few)
                return high + (rows - 2 * few) * (high - low) / few
            self.traced[rows] = self._at_full_depth(rows)
        return self.traced[rows]

    def _at_full_depth(self, rows: int) -> int:
        """Blocks are alike, and each takes time to run. So the second layer's cost stands for all later ones."""
        with suppress(Exception):  # a user's model may refuse to be shallow
            one, two = (len(model.blocks()) for model in self._shallow_models)
            if one < two < len(self.blocks):
                low, high = (self._trace(model, rows) for model in self._shallow_models)
                return high + (high - low) * (len(self.blocks) - two) // (two - one)
        return self._trace(self.model, rows)

    @cached_property
    def _shallow_models(self) -> list[Any]:
        config, shallow = self.model.config, []
        frozen = {name for name, p in self.model.named_parameters() if not p.requires_grad}
        for depth in 1, 2:
            depths = {name: min(getattr(config, name), depth) for name in ("n_layer", "bst_backward_layers")}
            shallow.append(model := fake_model(replace(config, **depths), self.fake))
            for name, p in model.named_parameters():
                p.requires_grad_(name not in frozen)
        return shallow

    def _trace(self, model: Any, rows: int) -> int:
        # A CPU's attention holds what a GPU's does, except in bfloat16, for which float16 stands in.
        dtype = torch.float16 if self.for_gpu and self.dtype.itemsize == 2 else self.dtype
        inputs = sample_inputs(model, rows, self.length)
        with self.fake:
            for p in model.parameters():  # so that new gradients are added to these, and freed
                p.grad = torch.empty_like(p) if p.requires_grad else None
            with LiveBytes() as live:
                with hardware.autocast(torch.device("cpu"), dtype):
                    loss = named_losses(model(inputs, 1.0))["loss"]
                loss.backward()
        # A GPU makes more logits at once. Each is held in float32, and in 16 bits twice over.
        cpu, gpu = (min(rows * self.length * model.config.vocab_size, n) for n in LOGITS_PER_CHUNK.values())
        return live.peak + self.for_gpu * (gpu - cpu) * (8 if dtype.itemsize == 2 else 4)


class LiveBytes(TorchDispatchMode):
    """Adds up the storages that operators make inside it, for as long as each one lives."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given, made = (
            {x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, Tensor)}
            for tree in ((args, kwargs), result)
        )
        for storage in made - given:
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def fake_model(config: Config, fake: FakeTensorMode) -> Any:
    with torch.device("meta"):
        model = models.blank_model(config)
    model.checked = dict.fromkeys(check.declared_losses(model), True)  # the check itself needs numbers
    with fake:
        twins = {x: torch.empty(x.shape, dtype=x.dtype) for x in (*model.parameters(), *model.buffers())}
        twins |= {p: nn.Parameter(twins[p], p.requires_grad) for p in model.parameters()}
    for layer in model.modules():
        for name, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
            setattr(layer, name, twins[tensor])
    return model


def sample_inputs(model: Any, rows: int, length: int) -> Inputs:
    """The plan for full rows of one long text."""
    tokens = torch.full((rows, length + 1), int(model.config.eos_id == 0))
    return model.plan(Batch(tokens, torch.ones(rows, length, dtype=torch.bool)), np.arange(rows))


def count(parameters: Iterable[Tensor], shards: int = 1) -> int:
    """Their numbers. FSDP pads each one's rows to a multiple of the shards."""
    return sum((len(p) + -len(p) % shards) * p.shape[1:].numel() for p in parameters)
