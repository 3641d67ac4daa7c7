"""The speed of a forward and backward pass: against the reference's way, a GPT's, and transformers'."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import train
from benchmarks.reference import HeadLoss, head_loss, reference_step
from benchmarks.timing import Figure, Setup, fastest, race, race_rivals
from model_bst import BST
from nanobst import hardware, models
from nanobst.batch import Batch, named_losses
from nanobst.config import Config
from nanobst.data.datasets import load_dataset
from nanobst.errors import require, say
from nanobst.language_model import LanguageModel
from nanobst.overrides import read_overrides
from nanobst.paths import checkout_root
from nanobst.training.flops import count
from nanobst.training.optimizers import build_optimizers
from nanobst.world import World

TEXT_MODEL: dict[str, Any] = dict(n_layer=4, n_head=4, n_embd=256, vocab_size=1000, eos_id=0, block_size=256)


def random_documents(config: Config, rows: int) -> Batch:
    """Each row is one whole document of random tokens."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, config.vocab_size, (rows, config.block_size + 1), generator=generator)
    tokens[:, [0, -1]] = config.eos_id
    return Batch(tokens, torch.ones(rows, config.block_size, dtype=torch.bool))


def make_model(config: Config, device: torch.device) -> LanguageModel:
    """As train.py builds it."""
    config = replace(config, compile=config.compile and hardware.can_compile(device))
    return train.build(config, World(device), torch.float32)[0]


def one_pass(model: LanguageModel, batch: Batch, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """Choosing the pairs is part of the work."""
    device = model.lm_head.weight.device

    def run() -> torch.Tensor:
        model.zero_grad()
        inputs = model.plan(batch, np.arange(len(batch.tokens)))
        with hardware.autocast(device, dtype):
            loss = named_losses(model(inputs.to(device), 1 / inputs.count))["loss"]
        loss.backward()
        return loss.detach()

    return run


def _add_share_of_peak(
    figure: Figure, model: LanguageModel, batch: Batch, dtype: torch.dtype, key: str
) -> None:
    device = model.lm_head.weight.device
    peak = hardware.matmul_peak(device, dtype, 8192 if device.type == "cuda" else 2048, repeats=8)
    flops = count(model, model.plan(batch, np.arange(len(batch.tokens))), dtype)
    figure.details |= {"share_of_matmul_peak": flops / figure.details[key] / peak, "peak_gflops": peak / 1e9}
    figure.details["dtype"] = str(dtype).removeprefix("torch.")


def _fastest_dtype(setup: Setup) -> torch.dtype:
    """Emulated bfloat16 would take hours, and time nothing but the emulation."""
    dtype = hardware.pick_dtype("auto", setup.device)
    if dtype == torch.float32:
        say("this device has no fast bfloat16, so both contenders run in float32")
    return dtype


def _against_reference(
    config: Config, batch: Batch, dtype: torch.dtype, setup: Setup, chunks: list[int], rounds: int = 5
) -> dict[str, Figure]:
    """The baseline shares our compiled blocks. Its head is raced as plain autograd, then compiled as well."""
    torch.compiler.reset()
    model, figures = make_model(config, setup.device), {}
    assert isinstance(model, BST)
    ours = one_pass(model, batch, dtype)

    def baseline(head: HeadLoss, chunk: int) -> torch.Tensor:
        model.zero_grad()
        with hardware.autocast(setup.device, dtype):
            return reference_step(model, batch.tokens.to(setup.device), head, chunk)

    for name in ["plain", "compiled"] if model.config.compile else ["plain"]:
        head = head_loss(model, compile=name == "compiled")
        torch.testing.assert_close(ours(), baseline(head, chunks[0]), rtol=0.01, atol=0)  # the same work
        chunk = fastest({size: functools.partial(baseline, head, size) for size in chunks})
        at_its_best = functools.partial(baseline, head, chunk)
        figures[name] = race(at_its_best, ours, rounds if name == "compiled" else 3, warmup=0)
        figures[name].details["baseline_chunk"] = chunk
        _add_share_of_peak(figures[name], model, batch, dtype, "fast_seconds")
    return figures


def _named(figures: dict[str, Figure], **keys: str) -> dict[str, Figure]:
    return {keys[name]: figure for name, figure in figures.items()}


def all_pairs(setup: Setup) -> dict[str, Figure]:
    """The headline is in float32 on every device, so that its bar means one thing."""
    config = Config(**TEXT_MODEL, use_bst=True, bst_pairs_per_token=0)
    rows, chunks = (
        (1, [1024, 2048, 4096, 8192, 16384]) if setup.device.type == "cpu" else (32, [8192, 16384, 32768])
    )
    key, batch, dtype = "bst_all_pairs_speedup", random_documents(config, rows), _fastest_dtype(setup)
    wide = _against_reference(config, batch, torch.float32, setup, chunks, rounds=9)
    figures = _named(wide, plain=f"{key}_fp32", compiled=f"{key}_vs_compiled")
    if dtype == torch.float32:
        return figures | {key: wide["plain"]}
    narrow = _against_reference(config, batch, dtype, setup, chunks)
    return figures | _named(narrow, plain=key, compiled=f"{key}_vs_compiled_16bit")


def stargraph(setup: Setup) -> dict[str, Figure]:
    config = Config(dataset="stargraph", stargraph_degree=5, use_bst=True, n_layer=4, n_head=4, n_embd=128)
    dataset = load_dataset(config)
    vocabulary: dict[str, Any] = {
        "vocab_size": dataset.tokenizer.vocab_size,
        "eos_id": dataset.tokenizer.eos_id,
    }
    config = replace(config, **dataset.defaults, **dataset.required, **vocabulary)
    batch = dataset.train.training_rows(0, np.arange(256))
    # A graph has 15 pairs, so every chunk size is the same to the baseline.
    figures = _against_reference(config, batch, _fastest_dtype(setup), setup, [1024])
    return _named(figures, plain="bst_stargraph_speedup", compiled="bst_stargraph_speedup_vs_compiled")


def step_vs_gpt(setup: Setup) -> dict[str, Figure]:
    figures, dtype = {}, _fastest_dtype(setup)
    for key, length in (("bst_step_vs_gpt", 256), ("bst_step_vs_gpt_long", 2048)):
        torch.compiler.reset()
        config = replace(Config(**TEXT_MODEL), block_size=length)
        batch = random_documents(config, (4096 if setup.device.type == "cpu" else 65536) // length)
        bst, gpt = make_model(replace(config, use_bst=True), setup.device), make_model(config, setup.device)
        figures[key] = race(one_pass(bst, batch, dtype), one_pass(gpt, batch, dtype), warmup=2)
        _add_share_of_peak(figures[key], bst, batch, dtype, "slow_seconds")
    return figures


def whole_step(config: Config, batch: Batch, setup: Setup, dtype: torch.dtype) -> Callable[[], object]:
    """A pass and the optimizer's update."""
    model = make_model(config, setup.device)
    run_pass, [optimizer] = one_pass(model, batch, dtype), build_optimizers(model, config)
    return lambda: (run_pass(), optimizer.step())


def nextlat_step(setup: Setup) -> dict[str, Figure]:
    torch.compiler.reset()
    config, dtype = Config(**TEXT_MODEL), _fastest_dtype(setup)
    batch = random_documents(config, 16 if setup.device.type == "cpu" else 256)
    nextlat, gpt = (
        whole_step(replace(config, model=name), batch, setup, dtype) for name in ("nextlat", "gpt")
    )
    return {"nextlat_step_vs_gpt": race(nextlat, gpt, rounds=9, warmup=2)}


def lean_bst_step(setup: Setup) -> dict[str, Figure]:
    """The BST keys of config/fill_in_cpu.py, with its head scaled to this model's width."""
    shipped = read_overrides(Config, [str(checkout_root() / "config/fill_in_cpu.py")])
    lean = {name: value for name, value in shipped.items() if name.startswith("bst_")}
    lean["bst_head_width"] = shipped["bst_head_width"] * TEXT_MODEL["n_embd"] // shipped["n_embd"]
    figures, dtype = {}, _fastest_dtype(setup)
    for key, vocab_size in (("lean_bst_step_vs_gpt", 1000), ("lean_bst_step_vs_gpt_large_vocab", 50257)):
        torch.compiler.reset()
        config = replace(Config(**TEXT_MODEL), vocab_size=vocab_size)
        batch = random_documents(config, 8 if setup.device.type == "cpu" else 256)
        bst, gpt = (
            whole_step(c, batch, setup, dtype) for c in (replace(config, use_bst=True, **lean), config)
        )
        figures[key] = race(bst, gpt, rounds=7, warmup=2)
    return figures


def joint_bst_step(setup: Setup) -> dict[str, Figure]:
    """With its own defaults for text, at the shape of `lean_bst_step`."""
    torch.compiler.reset()
    configs = [models.with_default_keys(TEXT_MODEL | {"model": name}) for name in ("joint_bst", "gpt")]
    batch, dtype = (
        random_documents(configs[0], 8 if setup.device.type == "cpu" else 256),
        _fastest_dtype(setup),
    )
    joint, gpt = (whole_step(config, batch, setup, dtype) for config in configs)
    return {"joint_bst_step_vs_gpt": race(joint, gpt, rounds=15, warmup=2)}


def step_vs_transformers(setup: Setup) -> dict[str, Figure]:
    """Whole steps, with the same fused AdamW. transformers is raced both as it comes and compiled."""
    torch.compiler.reset()
    transformers, dtype = require("transformers", "dev"), _fastest_dtype(setup)
    config = Config(arch="gpt2", bias=True, gelu="tanh", vocab_size=50257, eos_id=50256, block_size=256)
    batch, ours = random_documents(config, 4), make_model(config, setup.device)
    no_dropout = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    their_config = transformers.GPT2Config(n_positions=256, use_cache=False, **no_dropout)
    theirs = transformers.GPT2LMHeadModel(their_config).to(setup.device).train()
    tokens = batch.tokens[:, :-1].to(setup.device)

    def their_pass(model: Any) -> None:
        theirs.zero_grad()
        with hardware.autocast(setup.device, dtype):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()

    def with_update(model: torch.nn.Module, run_pass: Callable[[], object]) -> Callable[[], object]:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        return lambda: (run_pass(), optimizer.step())

    models = {"gpt_step_vs_transformers": theirs}
    if ours.config.compile:
        models["gpt_step_vs_compiled_transformers"] = torch.compile(theirs)
    rivals = {key: with_update(theirs, functools.partial(their_pass, model)) for key, model in models.items()}
    figures = race_rivals(rivals, with_update(ours, one_pass(ours, batch, dtype)), rounds=7, warmup=2)
    for figure in figures.values():
        _add_share_of_peak(figure, ours, batch, dtype, "fast_seconds")
    return figures
