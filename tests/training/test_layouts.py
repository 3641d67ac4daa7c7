"""How a model is laid on the ranks, what that costs, and the dry run that says so beforehand."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from fake_ranks import (
    LAYOUTS,
    MODELS,
    Operators,
    accumulation_peaks,
    allocator_peak,
    fake_world,
    prepared_step,
)
from runs import ROOT, fit
from runs import flags as flags_for
from small_models import random_batch

import train
from nanobst.config import Config
from nanobst.data.feed import passes_and_rows
from nanobst.errors import UserError
from nanobst.memory.costs import Costs
from nanobst.memory.layouts import Layout, ample_bytes
from nanobst.nn import fused_pairs as pair_loss
from nanobst.nn.pairs import choose_pairs
from nanobst.overrides import read_overrides
from nanobst.training.dry_run import collectives

KEPT_WHOLE = dict(parallel="fsdp", shard_size=512, reshard=False)
SMALL = Config(
    n_layer=2, n_head=2, n_embd=16, mlp_width=16, block_size=8, vocab_size=32, eos_id=0, batch_size=2, compile=False,
    device="cpu", dtype="float32",
)  # fmt: skip
ON_H100S = ["--dry_run", "--dry_run_gpu=H100"]
LARGE = ["--n_layer=24", "--n_embd=2048", "--n_head=16", "--vocab_size=50304"]  # 1.4B parameters


def dry_run(capsys, *flags):
    train.main(list(flags))
    return json.loads(capsys.readouterr().out.splitlines()[-1])


@pytest.mark.parametrize("model, ranks", list(zip(MODELS, [8, 64, 512] * 2, strict=True)))
@pytest.mark.mostly_slow
def test_the_predicted_collectives_are_those_of_a_step(model, ranks):
    layout = LAYOUTS[ranks] | ({"reshard": False} if model == "diffusion" else {})
    config = replace(SMALL, **MODELS[model], **layout, gradient_accumulation_steps=3 * ranks)
    expected = collectives(Costs(config, torch.float32, False), Layout(**layout), 3)
    with fake_world(ranks) as world:
        _, step = prepared_step(config, world)
        step()
        with Operators() as seen:
            step()
    assert [seen.counts[name] for name in ("all_gather", "reduce_scatter")] == [
        expected["all_gather"],
        expected["reduce_scatter"],
    ]
    assert seen.counts["allreduce_"] - expected["all_reduce"] in (3, 4)  # of counts, losses and the stop flag


@pytest.mark.slow
def test_gpt2_gathers_each_block_once_a_step_if_memory_allows(capsys):
    flags = ["config/train_gpt2.py", "--parallel=fsdp"]
    report = dry_run(capsys, *flags, *ON_H100S, "--dry_run_ranks=8")
    narrow = dict(n_embd=24, block_size=4, vocab_size=32, compile=False, reshard=report["reshard"])
    with fake_world(8) as world, Operators() as seen:
        prepared_step(Config(**read_overrides(Config, flags) | narrow), world)[1]()
    assert seen.counts["all_gather"] == report["collectives_per_step"]["all_gather"] == 13


@pytest.mark.parametrize(
    "model, ranks, arch",
    [*((model, 8, "llama") for model in MODELS), ("bst", 1, "llama"), ("bst", 8, "gpt2")],
)
def test_the_residual_stream_is_float32_under_every_layout(model, ranks, arch):
    config, seen = (
        replace(SMALL, model=model, arch=arch, parallel="fsdp", gradient_accumulation_steps=1),
        set(),
    )
    with fake_world(ranks) as world:
        network, step = prepared_step(config, world, torch.bfloat16)
        for block in network.blocks():
            block.register_forward_hook(lambda _, given, x: seen.update([given[0].dtype, x.dtype]))
        step()
    assert seen == {torch.float32}


@pytest.mark.parametrize("norm", ["LayerNorm", "RMSNorm"])
def test_torchs_own_norms_in_a_block_work_with_16_bit_gains(norm, tmp_path):
    (tmp_path / "plain.py").write_text(
        "from torch import nn\nfrom model_gpt import GPT\n"
        "class Plain(GPT):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        for block in self.blocks():\n"
        f"            block.mlp = nn.Sequential(nn.{norm}(config.n_embd), block.mlp)\n"
    )
    config, seen = replace(SMALL, model=str(tmp_path / "plain.py"), parallel="fsdp"), set()
    with fake_world(8) as world, warnings.catch_warnings():
        warnings.filterwarnings("error", "Mismatch dtype")  # RMSNorm would fall back to its slow way
        network, step = prepared_step(replace(config, gradient_accumulation_steps=8), world, torch.bfloat16)
        for block in network.blocks():
            block.mlp[0].register_forward_hook(lambda own, _, x: seen.add((own.weight.dtype, x.dtype)))
        step()
    assert seen == {(torch.bfloat16, torch.float32)}


@pytest.mark.parametrize(
    "ranks, keys",
    [
        (1, dict(gradient_accumulation_steps=1, arch="gpt2", vocab_size=2000)),
        (
            1,
            dict(
                gradient_accumulation_steps=2,
                model="nextlat",
                activation_checkpointing=True,
                optimizer="muon",
            ),
        ),
        (8, dict(gradient_accumulation_steps=8, model="bst", parallel="fsdp", shard_size=8, reshard=True)),
        (512, dict(gradient_accumulation_steps=1024, n_layer=2, n_embd=512) | KEPT_WHOLE),
        (64, MODELS["diffusion"] | LAYOUTS[64] | {"gradient_accumulation_steps": 128}),
        (512, MODELS["joint_bst"] | LAYOUTS[512] | {"gradient_accumulation_steps": 1024}),
    ],
)
@pytest.mark.slow
def test_the_estimate_is_near_the_measured_peak(ranks, keys):
    sizes = dict(n_layer=4, n_embd=128, mlp_width=0, block_size=64, batch_size=4, vocab_size=500)
    config = replace(SMALL, **sizes | keys)
    layout = Layout(config.parallel, config.shard_size, config.reshard) if ranks > 1 else Layout("single")
    costs, (passes, rows) = (
        Costs(config, torch.float32, False),
        passes_and_rows(config.sequences_per_step, config.batch_size, ranks),
    )
    with fake_world(ranks) as world:
        measured = allocator_peak(lambda: prepared_step(config, world)[1]())
    assert costs.peak_bytes(layout, passes, rows) == pytest.approx(measured, rel=0.15)
    assert ample_bytes(config, rows) > measured


@pytest.mark.slow
def test_resharding_accumulates_in_little_more_than_the_memory_of_one_pass():
    one, resharded, whole = accumulation_peaks(replace(SMALL, n_layer=6, n_embd=128, mlp_width=0))
    assert resharded < 1.2 * one < whole


@pytest.mark.parametrize(
    "ranks, limit, layout",
    [(8, 0, ("ddp", False)), (8, 20, ("fsdp", False)), (64, 12, ("hsdp", True)), (64, 5, ("fsdp", True))],
)
@pytest.mark.mostly_slow(4)
def test_auto_takes_the_fastest_layout_that_fits(capsys, ranks, limit, layout):
    flags = [f"--dry_run_ranks={ranks}", f"--memory_limit={limit}", "--gradient_accumulation_steps=128"]
    report = dry_run(capsys, *ON_H100S, *LARGE, *flags, "--batch_size=1", "--block_size=512")
    assert (report["parallel"], report["reshard"], report["fits"]) == (*layout, True)


@pytest.mark.slow
def test_the_largest_batch_fits_and_the_next_does_not(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = [
        str(ROOT / "config/text_cpu.py"),
        "--dry_run",
        "--memory_limit=0.05",
        "--dataset=missing.txt",
        "--tokenizer=byte",
    ]
    report = dry_run(capsys, *flags)
    most = report["largest_batch_size"]
    assert [dry_run(capsys, *flags, f"--batch_size={n}")["fits"] for n in (most, most + 1)] == [True, False]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_dry_run_counts_as_the_real_run_does(capsys, tmp_path):
    flags = [
        "config/quickstart.py",
        "--max_iters=2",
        "--eval_iters=1",
        "--device=cpu",
        f"--out_dir={tmp_path}",
    ]
    flags.append("--stargraph_path_curriculum=0")  # a dry run takes rows at their full length
    metrics, report = train.main(flags), dry_run(capsys, *flags, *ON_H100S, "--dry_run_mfu=0.5")
    assert report["parameters"] == json.loads((tmp_path / "run_info.json").read_text())["parameters"]
    assert 2 * report["flops_per_step"] == metrics["flops"]
    assert report["hours"] == pytest.approx(2 * report["flops_per_step"] / (0.5 * 989e12) / 3600)


@pytest.mark.slow
def test_in_a_dry_run_too_the_weights_decide_the_shape(capsys, tmp_path, stories):
    gpt2 = dry_run(capsys, *ON_H100S, "--init_from=gpt2", "--n_layer=3", "--block_size=8", "--batch_size=1")
    assert gpt2["parameters"] == 124_439_808 - (1024 - 8) * 768
    fit(tmp_path / "gpt", stories, max_iters=1)
    keys = dict(init_from=tmp_path / "gpt", model="bst", bst_backward_layers=1, n_embd=32, max_iters=1)
    train.main(arguments := flags_for(tmp_path / "bst", stories, **keys))
    info = json.loads((tmp_path / "bst/run_info.json").read_text())
    assert dry_run(capsys, *arguments, *ON_H100S)["parameters"] == info["parameters"]


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*.py")), ids=lambda path: path.stem)
def test_few_of_a_ranks_pairs_are_padding(path):
    keys = read_overrides(Config, [str(path)]) | dict(
        model="bst", gpt_mode="next_token", eos_id=0, vocab_size=1000
    )
    all_pairs = {"bst_pairs_per_token": 0} if "paper" in path.stem else {}  # these come in tiles
    config = Config(**keys | all_pairs)
    batch = random_batch(
        0,
        min(4, passes_and_rows(config.sequences_per_step, config.batch_size, 8)[1]),
        config.block_size,
        eos_rate=1 / 200,
    )
    pairs = choose_pairs(batch.tokens.numpy(), batch.scored.numpy(), np.arange(len(batch.tokens)), config)[0]
    computed = torch.cat(
        [
            own.weights[chunk]
            for own, chunk, _ in pair_loss._chunks(pairs, torch.empty(0, device="meta"), config)
        ]
    )
    assert computed.sum() == pytest.approx(len(batch.tokens), rel=1e-3)
    assert (computed.sum(dim=-1) == 0).float().mean() <= 0.25


def test_a_dry_run_of_what_cannot_fit_still_ends_well(capsys):
    report = dry_run(capsys, *ON_H100S, "--n_embd=120000", "--n_layer=2")
    assert (report["fits"], report["largest_batch_size"]) == (False, 0)


def model_file(folder, body):
    head = "from model_gpt import GPT\nfrom nanobst.errors import UserError\nclass Mine(GPT):\n"
    (folder / "mine.py").write_text(head + body)
    return f"--model={folder / 'mine.py'}"


def test_a_dry_run_refuses_a_model_that_reads_values(capsys, tmp_path):
    body = "    def predict(self, x):\n        return super().predict(x) if x.sum() else x\n"
    with pytest.raises(UserError, match="no values in its tensors.*--max_iters=2"):
        dry_run(capsys, "config/text_cpu.py", "--dry_run", model_file(tmp_path, body))


def test_a_model_that_refuses_to_be_shallow_is_estimated_at_its_own_depth(tmp_path):
    body = (
        "    def __init__(self, config):\n"
        "        if config.n_layer < 3:\n"
        "            raise UserError('too shallow')\n"
        "        super().__init__(config)\n"
    )
    plain = replace(SMALL, n_layer=4)
    own = replace(plain, model=model_file(tmp_path, body).removeprefix("--model="))
    deep, usual = (Costs(config, torch.float32, False).pass_bytes(2) for config in (own, plain))
    assert deep == pytest.approx(usual, rel=0.15)


@pytest.mark.parametrize(
    "keys, named",
    [
        ({"n_layer": 100000}, "n_layer=100000 is too large"),
        ({"dry_run_ranks": 8}, "add --dry_run"),
        ({"n_embd": 10**6}, "lower n_layer, n_embd"),
        ({"batch_size": 10**7, "block_size": 256}, "lower batch_size to"),
        ({"gradient_accumulation_steps": 10**12}, "lower gradient_accumulation_steps"),
    ],
)
def test_absurd_sizes_are_refused_by_the_key_to_change(tmp_path, stories, keys, named):
    with pytest.raises(UserError, match=named):
        fit(tmp_path / "run", stories, **keys)
    assert not list(tmp_path.glob("run/*.csv"))


def test_a_profile_holds_the_steps_asked_for(tmp_path, stories):
    fit(tmp_path, stories, profile_steps=2)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "Optimizer.step#AdamW.step" for event in events) == 2
