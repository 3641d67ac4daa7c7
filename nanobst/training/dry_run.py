"""train.py --dry_run: what a run would cost, found with no data, no GPU and no writes."""

import json
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanobst import hardware, models
from nanobst.batch import Batch
from nanobst.checkpoint.format import Checkpoint
from nanobst.config import Config
from nanobst.data.spelling import BUILT_IN
from nanobst.errors import UserError, say
from nanobst.interop.opening import hub_name, open_model
from nanobst.memory import layouts, tracing
from nanobst.memory.costs import Costs, share_of_step
from nanobst.tokenizer.kinds import ids_tokenizer
from nanobst.training.flops import count, without_tiles
from nanobst.training.pretrained import shape_keys
from nanobst.training.startup import with_data, with_file_keys
from nanobst.world import World

GPT2_VOCABULARY = 50257
GPT2_SHAPES = {"gpt2": (12, 768), "gpt2-medium": (24, 1024), "gpt2-large": (36, 1280), "gpt2-xl": (48, 1600)}
RANKS_PER_NODE = 8  # unless shard_size says otherwise


def dry_run(given: dict[str, Any]) -> dict[str, Any]:
    """Prints a table and then one line of JSON, and returns the same figures."""
    config, row = _without_data(given)
    ranks = config.dry_run_ranks or int(os.environ.get("WORLD_SIZE", 1))
    name, dtype, peak, total, for_gpu = _device(config)
    memory, costs = layouts.usable_memory(config, total), Costs(config, dtype, for_gpu)
    world = World(torch.device("cpu"), size=ranks)
    node_size = math.gcd(ranks, RANKS_PER_NODE) if ranks > RANKS_PER_NODE else ranks
    spreads = layouts.candidates(config, world, node_size)
    passes, rows = share_of_step(config, ranks)
    if weights_fit := costs.peak_bytes(spreads[-1], 1, rows=0) <= memory:
        spread = layouts.fastest_that_fits(costs, spreads, ranks, memory)
    else:  # such a model may be too large even to trace
        spread, rows = spreads[-1], 0
    needed = costs.peak_bytes(spread, passes, rows)
    flops = _flops_per_step(costs, row) if weights_fit else _plain_flops(costs)
    steps = _steps(config, flops)
    figures = {
        "parameters": costs.parameters,
        "flops_per_step": flops,
        "memory_per_rank": int(needed),
        "memory_limit": int(min(memory, 2**62)),
        "fits": needed <= memory,
        "largest_batch_size": layouts.largest_batch(costs, spreads[-1], passes, memory) if weights_fit else 0,
        "parallel": spread.parallel,
        "reshard": spread.reshard,
        "ranks": ranks,
        "device": name,
        "collectives_per_step": costs.collectives(spread, passes),
        "steps": steps,
        "mfu": config.dry_run_mfu,
        "hours": steps * flops / (config.dry_run_mfu * peak * ranks) / 3600,
    }
    if os.environ.get("RANK", "0") == "0":
        print(_table(figures, layouts.describe(spread), dtype))
        print(json.dumps(figures))
    return figures


def _without_data(given: dict[str, Any]) -> tuple[Config, Batch | None]:
    """The config, with what data and weights would decide assumed; and a row, if one can be made."""
    keys, start = shape_keys(given, source) if (source := _source(given)) else (given, None)
    config = models.with_default_keys(with_file_keys(keys))
    if config.dataset in BUILT_IN:  # it is made on the fly
        config, dataset = with_data(keys, start)
        return config, dataset.val.rows(np.arange(1))
    if not config.vocab_size:
        config = replace(config, vocab_size=(guess := _likely_vocabulary(config.tokenizer)))
        say(f"assuming a vocabulary of {guess:,}, since the data is not read; set vocab_size to correct that")
    return replace(config, eos_id=max(config.eos_id, 0)), None


def _likely_vocabulary(tokenizer: str) -> int:
    kind, _, size = tokenizer.partition(":")
    if kind == "bpe" and size.isdecimal():
        return int(size)
    return 257 if kind in ("char", "byte") else GPT2_VOCABULARY


def _source(given: dict[str, Any]) -> Checkpoint | None:
    """The model that init_from names. GPT-2's shapes are known, so it needs no download."""
    source = given.get("init_from", "scratch")
    if source in GPT2_SHAPES:
        (layers, width), eos = GPT2_SHAPES[source], GPT2_VOCABULARY - 1
        config = Config(
            arch="gpt2", bias=True, gelu="tanh", document_mask=False, vocab_size=GPT2_VOCABULARY, eos_id=eos
        )
        config = replace(config, n_layer=layers, n_embd=width, n_head=width // 64)
        weights = {
            name: torch.empty(shape, device="meta") for name, shape in models.tensor_shapes(config).items()
        }
        return Checkpoint(config, ids_tokenizer(GPT2_VOCABULARY, eos), weights)
    if source == "resume":
        say("a dry run goes by the keys given, and not by those of the run to resume")
    if source in ("scratch", "resume"):
        return None
    if (name := hub_name(source)) and not Path(name).expanduser().is_dir():
        raise UserError(
            f"a dry run downloads nothing; give a local folder of {name} as --init_from=hf:FOLDER"
        )
    return open_model(source, given.get("n_head", 0))


def _device(config: Config) -> tuple[str, torch.dtype, float, float, bool]:
    """Its name, the dtype, its peak FLOP/s, its memory, and whether it is a GPU."""
    if not config.dry_run_gpu:
        device = hardware.pick_device(config.device)
        dtype, total = hardware.pick_dtype(config.dtype, device), hardware.total_memory(device)
        return (
            hardware.device_name(device),
            dtype,
            hardware.peak_flops(device, dtype),
            total,
            device.type != "cpu",
        )
    if not (name := hardware.data_sheet_name(config.dry_run_gpu)):
        raise UserError(
            f"dry_run_gpu={config.dry_run_gpu} is not known; use one of {', '.join(hardware.DATA_SHEET_FLOPS)}, "
            "and memory_limit for another size"
        )
    dtype = getattr(torch, "bfloat16" if config.dtype == "auto" else config.dtype)
    peak = hardware.DATA_SHEET_FLOPS[name] / (16 if dtype == torch.float32 else 1)  # no tensor cores
    return name, dtype, peak, hardware.DATA_SHEET_MEMORY[name], True


def _flops_per_step(costs: Costs, row: Batch | None) -> int:
    """If every row is like this one or, by default, a full window of running text."""
    model, config = costs.model, costs.config
    inputs = model.plan(row, np.arange(1)) if row else tracing.sample_inputs(model, 1, config.block_size)
    inputs = without_tiles(inputs)
    with tracing.fake_twin(model) as twin:
        return config.sequences_per_step * max(count(twin, inputs), model.flops(inputs))


def _plain_flops(costs: Costs) -> int:
    return 6 * costs.parameters * costs.config.sequences_per_step * costs.config.block_size


def _steps(config: Config, flops: int) -> int:
    tokens = config.sequences_per_step * config.block_size
    budgets = [config.max_flops / flops, config.max_tokens / tokens]
    if config.max_epochs:
        say("max_epochs depends on the data, so the hours are for max_iters steps")
    return min([config.max_iters, *(math.ceil(steps) for steps in budgets if steps)])


def _table(figures: dict[str, Any], layout: str, dtype: torch.dtype) -> str:
    sizes = [layouts.gigabytes(figures[name]) for name in ("memory_per_rank", "memory_limit")]
    collectives = [f"{count} {name}" for name, count in figures["collectives_per_step"].items() if count]
    rows = {
        "ranks": f"{figures['ranks']} x {figures['device']}, {str(dtype).removeprefix('torch.')}",
        "parameters": f"{figures['parameters']:,}",
        "layout": layout,
        "memory of a rank": f"{sizes[0]} of {sizes[1]}: "
        + ("it fits" if figures["fits"] else "it does not fit"),
        "largest batch_size": f"{figures['largest_batch_size']:,}",
        "FLOPs a step": f"{figures['flops_per_step']:.3g}",
        "collectives a step": ", ".join(collectives) or "none",
        "time": f"{figures['hours']:,.2f} hours for {figures['steps']:,} steps, at {figures['mfu']:.0%} MFU",
    }
    return "\n".join(f"{name:20}{value}" for name, value in rows.items())
