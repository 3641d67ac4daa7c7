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
from nanobst.data.dataset_keys import BUILT_IN
from nanobst.data.feed import passes_and_rows
from nanobst.errors import UserError, first_line, say
from nanobst.interop.opening import hub_name, open_model
from nanobst.memory import layouts
from nanobst.memory.costs import Costs, sample_inputs
from nanobst.memory.layouts import Layout, gigabytes
from nanobst.tokenizer.kinds import IdsTokenizer
from nanobst.training import flops
from nanobst.training.pretrained import shape_keys
from nanobst.training.startup import with_data, with_file_keys
from nanobst.world import World

GPT2_VOCABULARY = 50257
GPT2_SHAPES = {"gpt2": (12, 768), "gpt2-medium": (24, 1024), "gpt2-large": (36, 1280), "gpt2-xl": (48, 1600)}
RANKS_PER_NODE = 8  # unless shard_size says otherwise
DDP_BUCKET_BYTES = 25 * 2**20


def dry_run(given: dict[str, Any]) -> dict[str, Any]:
    """Prints a table and then one line of JSON, and returns the same figures."""
    config, row = config_without_data(given)
    ranks = config.dry_run_ranks or int(os.environ.get("WORLD_SIZE", 1))
    device, dtype, peak_flops, total_memory, is_gpu = describe_device(config)
    memory = layouts.usable_memory(config, total_memory)
    node_size = math.gcd(ranks, RANKS_PER_NODE) if ranks > RANKS_PER_NODE else ranks
    candidates = layouts.candidates(config, World(torch.device("cpu"), size=ranks), node_size)
    passes, rows = passes_and_rows(config.sequences_per_step, config.batch_size, ranks)
    try:
        costs = Costs(config, dtype, is_gpu)
        layout, needed = costs.fastest_that_fits(candidates, passes, rows, memory)
        largest_batch = costs.largest_batch(candidates[-1], passes, memory)
        step_flops = config.sequences_per_step * flops_of_a_row(costs, row)
    except UserError:
        raise
    except Exception as error:  # as from a model that samples, or that branches on a tensor's value
        raise UserError(
            f"a dry run has no data and no values in its tensors, and {config.model_name} fails on that "
            f"({type(error).__name__}: {first_line(error)}); measure a real run with --max_iters=2 instead"
        ) from None

    tokens = config.sequences_per_step * config.block_size
    budgets = config.max_flops / step_flops, config.max_tokens / tokens
    steps = min([config.max_iters, *(math.ceil(steps) for steps in budgets if steps)])
    if config.max_epochs:
        say("max_epochs depends on the data, so the hours are for max_iters steps")
    hours = steps * step_flops / (config.dry_run_mfu * peak_flops * ranks) / 3600

    counts, verdict = collectives(costs, layout, passes), "it fits" if needed <= memory else "it does not fit"
    table = {
        "ranks": f"{ranks} x {device}, {str(dtype).removeprefix('torch.')}",
        "parameters": f"{costs.parameters:,}",
        "layout": layout,
        "memory of a rank": f"{gigabytes(needed)} of {gigabytes(memory)}: {verdict}",
        "largest batch_size": f"{largest_batch:,}",
        "FLOPs a step": f"{step_flops:.3g}",
        "collectives a step": ", ".join(f"{n} {name}" for name, n in counts.items() if n) or "none",
        "time": f"{hours:,.2f} hours for {steps:,} steps, at {config.dry_run_mfu:.0%} MFU",
    }
    figures = {
        "parameters": costs.parameters,
        "flops_per_step": step_flops,
        "memory_per_rank": int(needed),
        "memory_limit": int(min(memory, 2**62)),
        "fits": needed <= memory,
        "largest_batch_size": largest_batch,
        "parallel": layout.parallel,
        "reshard": layout.reshard,
        "ranks": ranks,
        "device": device,
        "collectives_per_step": counts,
        "steps": steps,
        "mfu": config.dry_run_mfu,
        "hours": hours,
    }
    if os.environ.get("RANK", "0") == "0":
        print(*(f"{name:20}{value}" for name, value in table.items()), json.dumps(figures), sep="\n")
    return figures


def flops_of_a_row(costs: Costs, row: Batch | None) -> int:
    """Of this one, or else of one that fills block_size."""
    model = costs.model
    inputs = model.plan(row, np.arange(1)) if row else sample_inputs(model, 1, costs.length)
    inputs = flops.without_tiles(inputs)  # that reads their contents, so it cannot wait
    with costs.fake:
        return max(flops.count(model, inputs), model.flops(inputs))


def config_without_data(given: dict[str, Any]) -> tuple[Config, Batch | None]:
    """With what data and weights would decide assumed. A task that is made on the fly also gives a row."""
    keys, start = shape_keys(given, base) if (base := base_model(given)) else (given, None)
    config = models.with_default_keys(with_file_keys(keys))
    if config.dataset in BUILT_IN:
        config, dataset = with_data(keys, start)
        return config, dataset.val.rows(np.arange(1))
    if not config.vocab_size:
        kind, _, size = config.tokenizer.partition(":")
        likely = 257 if kind in ("char", "byte") else GPT2_VOCABULARY
        config = replace(config, vocab_size=int(size) if kind == "bpe" and size.isdecimal() else likely)
        say(f"assuming a vocabulary of {config.vocab_size:,}, as no data is read; vocab_size corrects that")
    return replace(config, eos_id=max(config.eos_id, 0)), None


def base_model(given: dict[str, Any]) -> Checkpoint | None:
    """The one that init_from names. GPT-2's shapes are known, so it needs no download."""
    source = given.get("init_from", "scratch")
    if source == "resume":
        say("a dry run goes by the keys given, and not by those of the run to resume")
    if source in ("scratch", "resume"):
        return None
    if source in GPT2_SHAPES:
        (layers, width), size = GPT2_SHAPES[source], GPT2_VOCABULARY
        config = Config(arch="gpt2", bias=True, gelu="tanh", document_mask=False, vocab_size=size)
        config = replace(config, n_layer=layers, n_embd=width, n_head=width // 64, eos_id=size - 1)
        with torch.device("meta"):
            return Checkpoint(config, IdsTokenizer(size, size - 1), models.blank_model(config).state_dict())
    if (name := hub_name(source)) and not Path(name).expanduser().is_dir():
        raise UserError(f"a dry run downloads nothing; give a copy of {name} as --init_from=hf:FOLDER")
    return open_model(source, given.get("n_head", 0))


def describe_device(config: Config) -> tuple[str, torch.dtype, float, float, bool]:
    """Its name, the dtype, its peak FLOP/s, its memory, and whether it is a GPU."""
    if not config.dry_run_gpu:
        device = hardware.pick_device(config.device)
        name, dtype = hardware.device_name(device), hardware.pick_dtype(config.dtype, device)
        peak, memory = hardware.peak_flops(device, dtype), hardware.total_memory(device)
        return name, dtype, peak, memory, device.type != "cpu"
    if not (name := hardware.data_sheet_name(config.dry_run_gpu)):
        raise UserError(
            f"dry_run_gpu={config.dry_run_gpu} is not known; use one of {', '.join(hardware.DATA_SHEET_FLOPS)}, "
            "and memory_limit for another size"
        )
    dtype = getattr(torch, "bfloat16" if config.dtype == "auto" else config.dtype)
    peak = hardware.DATA_SHEET_FLOPS[name] / (16 if dtype == torch.float32 else 1)  # no tensor cores
    return name, dtype, peak, hardware.DATA_SHEET_MEMORY[name], True


def collectives(costs: Costs, layout: Layout, passes: int) -> dict[str, int]:
    """Those of a step that carry weights or gradients. It also adds up a handful of scalars."""
    counts = dict.fromkeys(("all_gather", "reduce_scatter", "all_reduce", "all_to_all"), 0)
    if layout.parallel == "ddp":  # one for each bucket that the gradients fill
        filled = math.inf
        for p in filter(lambda p: p.requires_grad, costs.model.parameters()):
            counts["all_reduce"] += filled >= DDP_BUCKET_BYTES
            filled = 4 * p.numel() + (filled if filled < DDP_BUCKET_BYTES else 0)
    if layout.is_sharded:  # the root is one more group beside the blocks
        blocks = len(costs.blocks)
        trained = 1 + sum(any(p.requires_grad for p in block.parameters()) for block in costs.blocks)
        counts["all_gather"] = passes * (blocks + trained) if layout.reshard else blocks + 1
        counts["reduce_scatter"] = passes * trained if layout.reshard else trained
        counts["all_reduce"] = trained if layout.parallel == "hsdp" else 0
        counts["all_to_all"] = 2 * len({p.shape for p in costs.muon})
    return counts
