"""Choose the fastest way to lay a model on the ranks that fits in memory, and refuse a run that cannot fit."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from nanobst import hardware
from nanobst.batch import unpadded_lengths
from nanobst.config import Config
from nanobst.data.feed import passes_and_rows
from nanobst.data.splits import Split
from nanobst.errors import UserError, first_line, say, warn
from nanobst.world import World, choose_parallelism

if TYPE_CHECKING:
    from nanobst.memory.costs import Costs

USABLE_SHARE = 0.85  # of a device's memory; the rest is for kernels, buffers and fragmentation
HOPELESS = 2  # a run is refused only at this many times the memory, since compiled blocks need less
HOST_BYTES_PER_TOKEN = 18  # ids and masks, of this step and of the next


class Layout(NamedTuple):
    parallel: str  # single, ddp, fsdp or hsdp
    shard_size: int = 1
    reshard: bool = False

    @property
    def is_sharded(self) -> bool:
        return self.parallel in ("fsdp", "hsdp")

    def __str__(self) -> str:
        gathering = ", gathering a block at a time" if self.reshard else ", gathering once a step"
        return "one process" if self.parallel == "single" else self.parallel + gathering * self.is_sharded


def settle(config: Config, data: Split, world: World, dtype: torch.dtype) -> Config:
    """The config with `parallel` and `reshard` decided, and alike on all ranks."""
    layout = world.from_rank_0(lambda: choose(config, data, world, dtype))
    if config.cuda_graphs and (layout.is_sharded or not config.compile):
        warn("cuda_graphs is ignored, since it needs compile=True and weights that are not sharded")
        config = replace(config, cuda_graphs=False)
    if world.size == 1:
        return config
    shard_size = layout.shard_size if layout.is_sharded else config.shard_size
    return replace(config, parallel=layout.parallel, shard_size=shard_size, reshard=layout.reshard)  # type: ignore[arg-type]


def choose(config: Config, data: Split, world: World, dtype: torch.dtype) -> Layout:
    layouts, memory = candidates(config, world), usable_memory(config, hardware.total_memory(world.device))
    passes, rows = passes_and_rows(config.sequences_per_step, config.batch_size, world.size)
    layout, reason = layouts[0], "the fastest layout, since memory is ample"
    if ample_bytes(config, rows) > memory:
        from nanobst.memory.costs import Costs

        sample = data.training_rows(config.seed, np.arange(16))  # answers are often shorter than block_size
        longest = int(unpadded_lengths(sample.tokens, sample.scored, config.eos_id).max())
        try:
            costs = Costs(config, dtype, world.device.type != "cpu", max(longest, config.context_length + 1))
            layout, needed = costs.fastest_that_fits(layouts, passes, rows, memory)
            reason = f"which needs about {gigabytes(needed)} of a rank's {gigabytes(memory)}"
            if needed > memory and not config.eval_only:
                object_to_size(costs, layout, needed, memory)
        except UserError:
            raise
        except Exception as error:  # a model of the user's may need real numbers to be built or run
            layout, reason = layouts[-1], f"since its memory cannot be estimated ({first_line(error)})"
    held = HOST_BYTES_PER_TOKEN * passes * rows * config.block_size  # all passes are read before one runs
    if held > hardware.total_memory(torch.device("cpu")) and not config.eval_only:
        raise UserError(
            f"the {passes * rows:,} sequences of a rank's step take {gigabytes(held)} just to hold; "
            "lower gradient_accumulation_steps or batch_size"
        )
    if len(layouts) > 1:
        say(f"chose {layout}, {reason}")
    return layout


def ample_bytes(config: Config, rows: int) -> float:
    """Several times what the run needs. If there is that much, it is spared the seconds that an estimate takes."""
    C, blocks = config.n_embd, 2 * config.n_layer + 2  # two encoders, and heads
    widths = blocks * (4 * C + config.mlp_width) + config.vocab_size
    scores = blocks * config.n_head * config.block_size / 4  # of attention, for each token
    return 64 * C * widths + 32 * rows * config.block_size * (widths + scores)


def candidates(config: Config, world: World, node_size: int = 0) -> list[Layout]:
    """What the config leaves open, the fastest first."""
    parallel, shard_size = choose_parallelism(config, world, node_size)
    if parallel in ("single", "ddp"):
        return [Layout(parallel)]
    is_open = config.parallel == "auto" and not config.shard_size
    sharded = [Layout(parallel, shard_size, reshard) for reshard in (False, True)]
    if is_open and parallel == "hsdp":
        sharded.append(Layout("fsdp", world.size, reshard=True))  # too large for one node
    if config.reshard is not None:
        return [layout for layout in sharded if layout.reshard == config.reshard]
    if is_open:
        return [Layout("ddp"), *sharded]
    # Whoever asks for shards wants the memory, and with one pass a step, keeping blocks whole saves little.
    passes, _ = passes_and_rows(config.sequences_per_step, config.batch_size, world.size)
    return sharded if passes > 1 else sharded[1:]


def usable_memory(config: Config, total: float) -> float:
    return config.memory_limit * 1e9 or USABLE_SHARE * total


def object_to_size(costs: "Costs", layout: Layout, needed: float, memory: float) -> None:
    config, there = costs.model.config, f"there are {gigabytes(memory)}"
    if (weights := costs.peak_bytes(layout, 1, rows=0)) > memory / USABLE_SHARE:
        fix = "lower n_layer, n_embd or vocab_size" if config.init_from == "scratch" else "use freeze"
        raise UserError(
            f"training {costs.parameters:,} parameters takes {gigabytes(weights)} a rank before any batch, and "
            f"{there}; {fix}, or shard over more ranks (memory_limit overrides this)"
        )
    fix = "lower block_size"
    if most := costs.largest_batch(layout, 2, memory):
        fix = f"lower batch_size to {most} and raise gradient_accumulation_steps to match"
    fix += "" if config.activation_checkpointing else ", or set activation_checkpointing=True"
    problem = f"a step needs about {gigabytes(needed)} a rank, and {there}"
    if needed > HOPELESS * memory:
        raise UserError(f"{problem}; {fix} (memory_limit overrides this)")
    warn(f"{problem}; if memory runs out, {fix}")


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.0f} GB" if size >= 1e11 else f"{size / 1e9:.3g} GB"
