"""What a step will cost one rank, in memory and in collectives, worked out before any weight exists."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanobst import models
from nanobst.config import Config
from nanobst.data.feed import passes_and_rows
from nanobst.memory import tracing
from nanobst.nn.fused_pairs import PAIRS_PER_CHUNK
from nanobst.training.optimizers import freeze, sort_parameters

TRACED_TOKENS = 2**14  # from twice this on, a pass's memory is taken to grow in a straight line
TRACED_CHUNKS = 16  # and likewise from twice this many chunks of pairs
DDP_BUCKET_BYTES = 25 * 2**20


class Spread(NamedTuple):
    """How a model lies on the ranks."""

    parallel: str  # single, ddp, fsdp or hsdp
    shard_size: int = 1
    reshard: bool = False

    @property
    def is_sharded(self) -> bool:
        return self.parallel in ("fsdp", "hsdp")


def share_of_step(config: Config, ranks: int) -> tuple[int, int]:
    """A rank's forward passes in a step, and the rows of each."""
    return passes_and_rows(config.sequences_per_step, config.batch_size, ranks)


class Costs:
    def __init__(self, config: Config, dtype: torch.dtype, for_gpu: bool) -> None:
        self.config, self.dtype, self.for_gpu, self.length = config, dtype, for_gpu, config.block_size
        with torch.device("meta"):
            self.model: Any = models.blank_model(config)
        freeze(self.model, config.freeze)
        self._traced: dict[int, int] = {}
        # In numbers, not bytes.
        self.parameters = _count(self.model.parameters())
        self.blocks = [_count(block.parameters()) for block in self.model.blocks()]
        self.root = self.parameters - sum(self.blocks)
        self.muon, *adamw = sort_parameters(self.model, config)
        self.trained = _count(self.muon) + sum(map(_count, adamw))

    def state_bytes(self, spread: Spread) -> float:
        """Weights and optimizer state."""
        return 4 * (self.parameters + 2 * self.trained - _count(self.muon)) / spread.shard_size

    def surely_enough(self, rows: int) -> float:
        """A crude ceiling on any spread's bytes, which spares small runs the seconds that a trace takes."""
        config = self.config
        per_block = 4 * config.n_embd + config.mlp_width + config.n_head * self.length / 4
        return 40 * self.parameters + 32 * rows * self.length * (
            len(self.blocks) * per_block + config.vocab_size
        )

    def peak_bytes(self, spread: Spread, passes: int, rows: int) -> float:
        """The most bytes of tensors that a rank holds at once in a step. With no rows: what any batch needs."""
        gradients, width = 4.0 * self.trained, self.dtype.itemsize
        activations, shard = self._pass_bytes(rows) if rows else 0, gradients / spread.shard_size
        # Muon works on a few copies of each stack of like matrices.
        stacks = Counter(p.shape for p in self.muon)
        updating = max((4 * 5 * count * shape.numel() for shape, count in stacks.items()), default=0.0)
        updating = shard + updating / spread.shard_size
        if not spread.is_sharded:
            # In one process's only pass, the gradients grow as the activations go.
            held = gradients if passes > 1 or spread.parallel == "ddp" else 0
            return self.state_bytes(spread) + max(held + activations, updating)

        if rows and width == 2:  # blocks are gathered in 16 bits, so autocast keeps no copies of them
            activations = max(0, activations - width * sum(self.blocks))
        blocks = [_count(block.parameters(), spread.shard_size) for block in self.model.blocks()]
        root = _count(self.model.parameters(), spread.shard_size) - sum(blocks)
        gathered = width * (2 * max(blocks, default=0) if spread.reshard else sum(blocks))
        held = 0 if passes == 1 else shard if spread.reshard else gradients
        # The traced gradients of two blocks stand for one block's own and the last one's on their way.
        in_backward = gathered + held + activations
        # The root holds its whole gradients, and a copy of them to send.
        at_the_root = shard + 4 * (self.root + root) + (held if spread.reshard else 0)
        return self.state_bytes(spread) + max(4 * root + max(in_backward, at_the_root), updating)

    def collectives(self, spread: Spread, passes: int) -> dict[str, int]:
        """Those that carry weights or gradients. A step also adds up a handful of scalars."""
        counts = dict.fromkeys(("all_gather", "reduce_scatter", "all_reduce", "all_to_all"), 0)
        if spread.parallel == "ddp":
            counts["all_reduce"] = _buckets(p for p in self.model.parameters() if p.requires_grad)
        if not spread.is_sharded:
            return counts
        blocks = self.model.blocks()
        trained = 1 + sum(any(p.requires_grad for p in block.parameters()) for block in blocks)
        counts["all_gather"] = passes * (len(blocks) + trained) if spread.reshard else len(blocks) + 1
        counts["reduce_scatter"] = passes * trained if spread.reshard else trained
        counts["all_reduce"] = trained if spread.parallel == "hsdp" else 0
        counts["all_to_all"] = 2 * len({p.shape for p in self.muon})
        return counts

    @cached_property
    def _traced_rows(self) -> int:
        pairs = tracing.sample_inputs(self.model, 1, self.length).pairs
        chunk = self.config.pair_batch_size or PAIRS_PER_CHUNK["other" if self.for_gpu else "cpu"]
        by_pairs = math.inf if pairs is None else TRACED_CHUNKS * chunk / max(1, pairs.weights.numel() / 2)
        return math.ceil(min(TRACED_TOKENS / self.length, by_pairs))

    def _pass_bytes(self, rows: int) -> float:
        if rows > 2 * (known := self._traced_rows):
            few, many = self._pass_bytes(known), self._pass_bytes(2 * known)
            return many + (rows - 2 * known) * (many - few) / known
        if rows not in self._traced:
            self._traced[rows] = tracing.pass_bytes(self.model, rows, self.length, self.dtype, self.for_gpu)
        return self._traced[rows]


def _count(parameters: Iterable[Tensor], shards: int = 1) -> int:
    """FSDP pads each one's rows to a multiple of the shards."""
    rows = [(p.shape[0] if p.ndim else 1, p.shape[1:].numel()) for p in parameters]
    return sum((count + -count % shards) * width for count, width in rows)


def _buckets(parameters: Iterable[Tensor]) -> int:
    """About how many buckets DDP fills with their gradients."""
    buckets, size = 1, 0
    for parameter in parameters:
        buckets, size = (buckets + 1, 0) if size >= DDP_BUCKET_BYTES else (buckets, size)
        size += 4 * parameter.numel()
    return buckets
