"""Choose the fastest way to lay a model on the ranks that fits in memory, and refuse a run that cannot fit."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np
import torch

from nanobst import hardware
from nanobst.batch import unpadded_lengths
from nanobst.config import Config
from nanobst.data.splits import Split
from nanobst.errors import UserError, first_line, say, warn
from nanobst.memory.costs import Costs, Spread, share_of_step
from nanobst.world import World, choose_parallelism

USABLE_SHARE = 0.85  # of a device's memory; the rest is for kernels, buffers and fragmentation
# Compiled blocks hold less than the estimate, so a run is refused only at this many times the memory.
HOPELESS = 2
HOST_BYTES_PER_TOKEN = 18  # ids and masks, of this step and of the next


def candidates(config: Config, world: World, node_size: int = 0) -> list[Spread]:
    """What the config leaves open, the fastest first."""
    parallel, shard_size = choose_parallelism(config, world, node_size)
    if parallel in ("single", "ddp"):
        return [Spread(parallel)]
    sharded = [Spread(parallel, shard_size, reshard) for reshard in (False, True)]
    if config.parallel == "auto" and parallel == "hsdp" and not config.shard_size:
        sharded.append(Spread("fsdp", world.size, reshard=True))  # too large for one node
    if config.reshard is not None:
        return [spread for spread in sharded if spread.reshard == config.reshard]
    if config.parallel == "auto" and not config.shard_size:
        return [Spread("ddp"), *sharded]
    # Whoever asks for shards wants the memory, and with one pass a step, keeping blocks whole saves little.
    return sharded if share_of_step(config, world.size)[0] > 1 else sharded[1:]


def usable_memory(config: Config, total: float) -> float:
    return config.memory_limit * 1e9 or USABLE_SHARE * total


def fastest_that_fits(costs: Costs, spreads: list[Spread], ranks: int, memory: float) -> Spread:
    """If none does, the smallest."""
    passes, rows = share_of_step(costs.config, ranks)
    return next((s for s in spreads if costs.peak_bytes(s, passes, rows) <= memory), spreads[-1])


def largest_batch(costs: Costs, spread: Spread, passes: int, memory: float) -> int:
    """The most rows that a pass can have, or 0."""
    too_many = 1
    while too_many < 2**40 and costs.peak_bytes(spread, passes, too_many) <= memory:
        too_many *= 8
    sizes = range(too_many // 8 + 1, too_many)
    return too_many // 8 + bisect_left(
        sizes, True, key=lambda n: costs.peak_bytes(spread, passes, n) > memory
    )


def describe(spread: Spread) -> str:
    if not spread.is_sharded:
        return "one process" if spread.parallel == "single" else "ddp"
    return f"{spread.parallel}, " + (
        "gathering a block at a time" if spread.reshard else "gathering once a step"
    )


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.0f} GB" if size >= 1e11 else f"{size / 1e9:.3g} GB"


def settle(config: Config, data: Split, world: World, dtype: torch.dtype) -> Config:
    """The config with `parallel` and `reshard` decided, and alike on all ranks."""
    spread = world.from_rank_0(lambda: _choose(config, data, world, dtype))
    if config.cuda_graphs and (spread.is_sharded or not config.compile):
        warn("cuda_graphs is ignored, since it needs compile=True and weights that are not sharded")
        config = replace(config, cuda_graphs=False)
    if world.size == 1:
        return config
    shard_size = spread.shard_size if spread.is_sharded else config.shard_size
    return replace(config, parallel=spread.parallel, shard_size=shard_size, reshard=spread.reshard)  # type: ignore[arg-type]


def _choose(config: Config, data: Split, world: World, dtype: torch.dtype) -> Spread:
    spreads, memory = candidates(config, world), usable_memory(config, hardware.total_memory(world.device))
    passes, rows = share_of_step(config, world.size)
    try:
        costs = Costs(config, dtype, for_gpu=world.device.type != "cpu")
        if not config.eval_only:
            _refuse_large_weights(costs, spreads[-1], memory)
        if costs.surely_enough(rows) <= memory:
            spread, reason = spreads[0], "the fastest layout, since memory is ample"
        else:
            costs.length = _row_length(data, config)
            spread = fastest_that_fits(costs, spreads, world.size, memory)
            needed = costs.peak_bytes(spread, passes, rows)
            reason = (
                f"the fastest layout that fits: about {gigabytes(needed)} of a rank's {gigabytes(memory)}"
            )
            if needed > memory and not config.eval_only:
                reason = "the layout that needs the least memory"
                _object_to_batch(costs, spread, needed, memory)
    except UserError:
        raise
    except Exception as error:  # a model of the user's may need real numbers to be built or run
        spread = spreads[-1]
        reason = f"since its memory cannot be worked out beforehand ({first_line(error)})"
    _refuse_long_step(config, passes * rows)
    if len(spreads) > 1:
        say(f"chose {describe(spread)}, {reason}")
    return spread


def _row_length(data: Split, config: Config) -> int:
    """Rows of prompts and answers are often far shorter than block_size."""
    rows = data.training_rows(config.seed, np.arange(16))
    return max(
        config.context_length + 1, int(unpadded_lengths(rows.tokens, rows.scored, config.eos_id).max())
    )


def _refuse_large_weights(costs: Costs, smallest: Spread, memory: float) -> None:
    if (needed := costs.peak_bytes(smallest, 1, rows=0)) > memory / USABLE_SHARE:
        fix = "lower n_layer, n_embd or vocab_size" if costs.config.init_from == "scratch" else "use freeze"
        raise UserError(
            f"training {costs.parameters:,} parameters takes {gigabytes(needed)} a rank before any batch, and there "
            f"are {gigabytes(memory)}; {fix}, or shard over more ranks (memory_limit overrides this)"
        )


def _object_to_batch(costs: Costs, spread: Spread, needed: float, memory: float) -> None:
    most = largest_batch(costs, spread, 2, memory)
    fix = (
        f"lower batch_size to {most} and raise gradient_accumulation_steps to match"
        if most
        else "lower block_size"
    )
    fix += "" if costs.config.activation_checkpointing else ", or set activation_checkpointing=True"
    problem = f"a step needs about {gigabytes(needed)} a rank, and there are {gigabytes(memory)}"
    if needed > HOPELESS * memory:
        raise UserError(f"{problem}; {fix} (memory_limit overrides this)")
    warn(f"{problem}; if memory runs out, {fix}")


def _refuse_long_step(config: Config, sequences: int) -> None:
    """All the passes of a step are read before the first one runs."""
    needed = HOST_BYTES_PER_TOKEN * sequences * config.block_size
    if needed > hardware.total_memory(torch.device("cpu")) and not config.eval_only:
        raise UserError(
            f"the {sequences:,} sequences of a rank's step take {gigabytes(needed)} just to hold; "
            "lower gradient_accumulation_steps or batch_size"
        )
