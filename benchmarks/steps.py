"""The speed and memory of a pass or a step: against the reference's way, a GPT's, and other libraries'."""

import multiprocessing
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import train
from benchmarks import timing
from benchmarks.reference import head_loss, reference_step
from benchmarks.timing import GPT2, Contender, Figure, Figures, Setup, Skipped, race, ratio, shipped
from nanobst import hardware, models
from nanobst.batch import Batch, named_losses
from nanobst.config import Config
from nanobst.data.datasets import load_dataset
from nanobst.errors import require
from nanobst.training.optimizers import build_optimizers, sort_parameters
from nanobst.world import World

TEXT_MODEL: dict[str, Any] = dict(n_layer=4, n_head=4, n_embd=256, vocab_size=1000, eos_id=0, block_size=256)
SPEEDRUN_STEPS = {"text_cpu": 290, "speedrun_cpu": 160}  # of the runs in docs/findings.md


def make_model(setup: Setup, **keys: Any) -> Any:
    """As train.py builds it."""
    keys |= setup.keys
    keys["compile"] = keys.get("compile", True) and hardware.can_compile(setup.device)
    return train.build(models.with_default_keys(keys), World(setup.device), torch.float32)[0]


def random_documents(config: Config, rows: int, mean_length: int = 0) -> Batch:
    """Of random tokens. Unless they have a `mean_length`, each row is one whole document."""
    shape, generator = (rows, config.block_size + 1), torch.Generator().manual_seed(0)
    tokens = torch.randint(1, config.vocab_size, shape, generator=generator)
    ends = torch.rand(shape, generator=generator) < 1 / mean_length if mean_length else (..., [0, -1])
    tokens[ends] = config.eos_id
    return Batch(tokens, torch.ones(rows, config.block_size, dtype=torch.bool))


def one_pass(model: Any, batch: Batch, dtype: torch.dtype) -> Tensor:
    """Forward and backward. Choosing the pairs is part of the work."""
    device = model.lm_head.weight.device
    model.zero_grad()
    inputs = model.plan(batch, np.arange(len(batch.tokens)))
    with hardware.autocast(device, dtype):
        loss = named_losses(model(inputs.to(device), 1 / inputs.count))["loss"]
    loss.backward()
    return loss.detach()


def with_update(run_pass: Contender, optimizers: list[Any]) -> Contender:
    return lambda: (run_pass(), [optimizer.step() for optimizer in optimizers])


def fastest_dtype(setup: Setup) -> torch.dtype:
    """Emulated bfloat16 would take hours, and time nothing but the emulation."""
    return hardware.pick_dtype("auto", setup.device)


# ---- A BST against the method of microsoft/BST


def against_reference(model: Any, batch: Batch, dtype: torch.dtype, chunks: list[int], rounds: int) -> Figure:
    """The rival shares our compiled blocks, has its head compiled too, and takes its best chunk size."""
    if not model.config.compile:
        raise Skipped("the rival is compiled, which needs a C++ compiler")
    head, tokens = head_loss(model, compile=True), batch.tokens.to(model.lm_head.weight.device)

    def theirs(chunk: int) -> Tensor:
        model.zero_grad()
        with hardware.autocast(tokens.device, dtype):
            return reference_step(model, tokens, head, chunk)

    ours = partial(one_pass, model, batch, dtype)
    torch.testing.assert_close(ours(), theirs(chunks[0]), rtol=0.01, atol=0)  # the same work
    chunk = timing.fastest({size: partial(theirs, size) for size in chunks})
    return race(partial(theirs, chunk), ours, rounds, warmup=0, their_chunk=chunk, dtype=str(dtype))


def all_pairs(setup: Setup) -> Figures:
    """The headline is in float32 on every device, so that its bar means one thing."""
    is_cpu, figures = setup.device.type == "cpu", {}
    chunks = [1024, 2048, 4096, 8192, 16384] if is_cpu else [8192, 16384, 32768]
    for dtype in dict.fromkeys([torch.float32, fastest_dtype(setup)]):
        torch.compiler.reset()
        model = make_model(setup, **TEXT_MODEL, use_bst=True, bst_pairs_per_token=0)
        suffix, rounds = ("", 9) if dtype == torch.float32 else ("_16bit", 5)
        batch = random_documents(model.config, 1 if is_cpu else 32)
        figure = against_reference(model, batch, dtype, chunks, rounds)
        figures[f"bst_all_pairs_speedup_vs_compiled{suffix}"] = figure
    return figures


def stargraph(setup: Setup) -> Figures:
    keys: dict[str, Any] = dict(dataset="stargraph", stargraph_degree=5, use_bst=True)
    keys |= dict(n_layer=4, n_head=4, n_embd=128)
    data = load_dataset(Config(**keys))
    keys |= data.defaults | data.required
    keys |= dict(vocab_size=data.tokenizer.vocab_size, eos_id=data.tokenizer.eos_id)
    model, batch = make_model(setup, **keys), data.train.training_rows(0, np.arange(256))
    chunks = [1024]  # a graph has 15 pairs, so every size is the same to the rival
    figure = against_reference(model, batch, fastest_dtype(setup), chunks, rounds=5)
    return {"bst_stargraph_speedup_vs_compiled": figure}


# ---- Other objectives against a GPT


def against_gpt(
    setup: Setup, keys: dict[str, Any], rows: int, rounds: int, update: bool = True, **shape: Any
) -> Figure:
    """The cost of a step, or with no `update` of a pass, over a GPT's. `rows` are of 256 tokens, on a CPU."""
    torch.compiler.reset()
    contenders = []
    for own in keys, {}:
        model = make_model(setup, **TEXT_MODEL | shape | own)
        tokens = 256 * (rows if setup.device.type == "cpu" else 256)
        batch = random_documents(model.config, tokens // (TEXT_MODEL | shape)["block_size"])
        run_pass = partial(one_pass, model, batch, fastest_dtype(setup))
        contenders.append(with_update(run_pass, build_optimizers(model, model.config) if update else []))
    return race(contenders[0], contenders[1], rounds, warmup=2)


def step_vs_gpt(setup: Setup) -> Figures:
    compare = partial(against_gpt, setup, {"model": "bst"}, rows=16, rounds=5, update=False)
    return {"bst_step_vs_gpt": compare(), "bst_step_vs_gpt_long": compare(block_size=2048)}


def lean_bst_step(setup: Setup) -> Figures:
    """The BST keys of config/fill_in_cpu.py, with its head scaled to this model's width."""
    keys = shipped("fill_in_cpu")
    lean = {name: value for name, value in keys.items() if name.startswith("bst_")} | {"model": "bst"}
    lean["bst_head_width"] = keys["bst_head_width"] * TEXT_MODEL["n_embd"] // keys["n_embd"]
    compare = partial(against_gpt, setup, lean, rows=8, rounds=7)
    return {"lean_bst_step_vs_gpt": compare(), "lean_bst_step_vs_gpt_large_vocab": compare(vocab_size=50257)}


def joint_bst_step(setup: Setup) -> Figures:
    return {"joint_bst_step_vs_gpt": against_gpt(setup, {"model": "joint_bst"}, rows=8, rounds=15)}


def nextlat_step(setup: Setup) -> Figures:
    return {"nextlat_step_vs_gpt": against_gpt(setup, {"model": "nextlat"}, rows=16, rounds=9)}


def speedrun(setup: Setup) -> Figures:
    """The CPU time of config/speedrun_cpu.py's steps over that of config/text_cpu.py's, on one thread."""
    on_cpu = Setup(torch.device("cpu"), None, setup.scratch, keys=setup.keys)

    def run_seconds(name: str) -> timing.Measure:
        model = make_model(on_cpu, **shipped(name), vocab_size=1024, eos_id=0)  # as in those runs' stories
        config, parameters = model.config, list(model.parameters())
        batch = random_documents(config, config.batch_size, mean_length=290)
        clip = partial(torch.nn.utils.clip_grad_norm_, parameters, config.grad_clip, foreach=True)
        optimizers = build_optimizers(model, config)
        step = with_update(lambda: (one_pass(model, batch, torch.float32), clip()), optimizers)
        return lambda: SPEEDRUN_STEPS[name] * timing.seconds(step, time.process_time)

    measures = list(map(run_seconds, SPEEDRUN_STEPS))
    with timing.one_thread():
        theirs, ours = timing.take_turns(measures, rounds=30, warmup=2)
    return {"speedrun_time_vs_text_cpu": ratio(ours, theirs)}


# ---- Against other libraries


def step_vs_transformers(setup: Setup) -> Figures:
    """Whole steps of GPT-2, with the same fused AdamW. transformers is raced both as it comes and compiled."""
    transformers, dtype = require("transformers", "dev"), fastest_dtype(setup)
    ours = make_model(setup, **GPT2, block_size=256)
    keys = {name: getattr(ours.config, name) for name in ("n_layer", "n_head", "n_embd", "vocab_size")}
    keys |= dict(n_positions=ours.config.block_size, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    their_config = transformers.GPT2Config(**keys, use_cache=False)
    theirs = transformers.GPT2LMHeadModel(their_config).to(setup.device).train()
    batch = random_documents(ours.config, 4)
    tokens = batch.tokens[:, :-1].to(setup.device)

    def their_pass(model: Callable[..., Any]) -> None:
        theirs.zero_grad()
        with hardware.autocast(setup.device, dtype):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()

    def timed(model: Any, run_pass: Contender) -> timing.Measure:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        return partial(timing.seconds, with_update(run_pass, [optimizer]))

    # We run between the two rivals, and so next to each.
    steps = [timed(theirs, lambda: their_pass(theirs)), timed(ours, lambda: one_pass(ours, batch, dtype))]
    if ours.config.compile:
        steps.append(timed(theirs, partial(their_pass, torch.compile(theirs))))
    plain, our_times, *compiled = timing.take_turns(steps, rounds=7, warmup=2)
    figures = {"gpt_step_vs_transformers": ratio(plain, our_times)}
    if compiled:
        figures["gpt_step_vs_compiled_transformers"] = ratio(compiled[0], our_times)
    return figures


def muon_step(setup: Setup) -> Figures:
    """torch's Muon always works in bfloat16, which a CPU without those instructions emulates."""
    model = make_model(setup, **shipped("stargraph_cpu") | dict(vocab_size=17, eos_id=16, compile=False))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    hidden, *others = sort_parameters(model, model.config)
    theirs = [
        torch.optim.Muon(hidden, 3e-3, momentum=model.config.muon_momentum, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([p for group in others for p in group], fused=True),
    ]
    ours = build_optimizers(model, model.config)
    figure = race(lambda: [o.step() for o in theirs], lambda: [o.step() for o in ours], rounds=15, warmup=2)
    return {"muon_step_speedup": figure}


# ---- Memory


def pass_bytes(setup: Setup, rows: int, keys: dict[str, Any]) -> int:
    hardware.claim_device(str(setup.device))  # for the allocator's settings
    model = make_model(setup, **TEXT_MODEL | keys, compile=False)
    batch, idle = random_documents(model.config, rows), hardware.peak_memory(setup.device)
    one_pass(model, batch, fastest_dtype(setup))
    return hardware.peak_memory(setup.device) - idle


def loss_memory(setup: Setup) -> Figures:
    def peak(rows: int, **keys: Any) -> list[int]:
        with multiprocessing.get_context("spawn").Pool(1) as fresh:  # since a peak cannot be reset
            return [fresh.apply(pass_bytes, (setup, rows, keys))]

    fused, plain = (peak(32, vocab_size=50257, use_fused_kernels=on) for on in (True, False))
    long, short = (peak(2, use_bst=True, bst_pairs_per_token=0, block_size=T) for T in (1024, 256))
    return {"fused_loss_memory_share": ratio(fused, plain), "all_pairs_memory_growth": ratio(long, short)}


BENCHMARKS = [all_pairs, stargraph, step_vs_gpt, lean_bst_step, joint_bst_step, nextlat_step]
BENCHMARKS += [step_vs_transformers, muon_step, speedrun, loss_memory]
