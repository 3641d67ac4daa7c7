"""What only a GPU can show. With `python bench.py gpu_configs --check`, this is the check to run on one.

Run this file alone, or conftest.py hides the GPU. With TEST_DEVICE=cpu it is rehearsed without one.
"""

import os
import sys

import pytest
import torch
from runs import EXAMPLES, ROOT, column, finish, fit, flags, keys_for, start

import nanobst
import sample
import train
from nanobst.nn import attention

DEVICE = os.environ.get("TEST_DEVICE", "cuda")
GPUS = torch.cuda.device_count() if DEVICE == "cuda" else 2
SHAPE = dict(n_embd=64, n_head=2, block_size=128, learning_rate=1e-3)
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a CUDA GPU, and to be run alone")


@pytest.fixture(autouse=True)
def flex_on_short_rows(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(attention, "FLEX_FROM_LENGTH", 128)


def assert_close_to_cpu(folder, data, keys, tolerance=0.05):
    fit(folder / "cpu", data, **keys)
    assert column(folder / "gpu", "train_loss") == pytest.approx(
        column(folder / "cpu", "train_loss"), abs=tolerance
    )


@pytest.mark.parametrize("use_bst", [False, True])
@pytest.mark.parametrize(
    "dtype, compile", [("float32", False), ("bfloat16", True), ("bfloat16", False), ("float16", True)]
)
def test_a_run_follows_the_cpu_and_samples(tmp_path, stories, capsys, use_bst, dtype, compile):
    keys = SHAPE | dict(use_bst=use_bst, optimizer="muon")
    train.main(flags(tmp_path / "gpu", stories, **keys, device=DEVICE, dtype=dtype, compile=compile))
    assert_close_to_cpu(tmp_path, stories, keys)
    writing = ["--start=the cat", f"--device={DEVICE}", f"--dtype={dtype}", "--json", "--num_samples=2"]
    sample.main([f"--out_dir={tmp_path / 'gpu'}", *writing])
    assert capsys.readouterr().out.count('"generated"') == 2


def test_float32_gives_the_cpus_losses(tmp_path, stories):
    keys = SHAPE | dict(init_std=0.3, max_iters=2)
    train.main(flags(tmp_path / "gpu", stories, **keys, device=DEVICE))
    assert_close_to_cpu(tmp_path, stories, keys, tolerance=1e-4)


@pytest.mark.parametrize(
    "dtype, size", [("float32", 64), ("float32", 128), ("bfloat16", 128), ("bfloat16", 256)]
)
def test_heads_on_both_sides_of_the_limit_of_flex_attention_train(tmp_path, stories, dtype, size):
    keys = SHAPE | dict(attention_head_size=size)
    train.main(flags(tmp_path / "gpu", stories, **keys, device=DEVICE, dtype=dtype, compile=True))
    assert_close_to_cpu(tmp_path, stories, keys)


@pytest.mark.parametrize("use_bst", [False, True])
def test_cuda_graphs_accumulate_and_follow_the_cpu(tmp_path, stories, use_bst):
    keys = SHAPE | dict(use_bst=use_bst, gradient_accumulation_steps=3)
    train.main(flags(tmp_path / "gpu", stories, **keys, device=DEVICE, compile=True, cuda_graphs=True))
    assert_close_to_cpu(tmp_path, stories, keys)
    assert column(tmp_path / "gpu", "grad_norm") == pytest.approx(
        column(tmp_path / "cpu", "grad_norm"), rel=0.05
    )


@pytest.mark.parametrize("name", [*EXAMPLES, "joint_bst", "nextlat", "mtp", "diffusion"])
def test_other_models_follow_the_cpu_and_are_charged_alike(tmp_path, stories, name):
    shipped = {"model": name, "file_keys": {"mtp_heads": "sequential"} if name == "mtp" else None}
    keys = SHAPE | EXAMPLES.get(name, shipped)
    on_gpu = dict(device=DEVICE, dtype="bfloat16", compile=True, print_samples=True)
    nanobst.train(keys_for(tmp_path / "gpu", stories, **keys | on_gpu))
    assert_close_to_cpu(tmp_path, stories, keys)
    assert column(tmp_path / "gpu", "flops") == pytest.approx(column(tmp_path / "cpu", "flops"), rel=0.05)
    model = nanobst.load(tmp_path / "gpu", DEVICE, **{k: keys[k] for k in ("model", "arch") if k in keys})
    assert len(model.generate("the cat", length=5)[0].tokens) == 5


@pytest.mark.parametrize("model, dtype", [("joint_bst", "bfloat16"), ("diffusion", "float16")])
def test_speedrun_with_recomputed_blocks_follows_the_cpu(tmp_path, stories, model, dtype):
    keys = SHAPE | dict(model=model, arch="speedrun")
    on_gpu = dict(device=DEVICE, dtype=dtype, compile=True, activation_checkpointing=True)
    train.main(flags(tmp_path / "gpu", stories, **keys, **on_gpu))
    assert_close_to_cpu(tmp_path, stories, keys)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there are no workers")
def test_workers_can_be_forked_beside_a_gpu(tmp_path):
    task = ROOT / "tasks/reverse.py"
    train.main(flags(tmp_path / "gpu", task, **SHAPE, device=DEVICE, dtype="bfloat16", data_workers=2))
    assert_close_to_cpu(tmp_path, task, SHAPE)


@pytest.mark.parametrize(
    "ranks, parallel, kind", [(1, "auto", "sharded"), (2, "ddp", "single"), (2, "fsdp", "sharded")]
)
def test_a_run_resumes_and_follows_the_cpu(tmp_path, stories, ranks, parallel, kind):
    if ranks > GPUS:
        pytest.skip("needs two GPUs")
    keys = SHAPE | dict(use_bst=True, optimizer="muon", checkpoint_format=kind)
    for steps in (4, 10):
        launch = dict(device=DEVICE, dtype="bfloat16", parallel=parallel, init_from="resume", max_iters=steps)
        finish(start("train.py", *flags(tmp_path / "gpu", stories, **keys, **launch), ranks=ranks))
    assert_close_to_cpu(tmp_path, stories, keys)
