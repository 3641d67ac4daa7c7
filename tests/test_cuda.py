"""What only a GPU can show. With `python bench.py gpu_configs --check`, this is the check to run on one."""

import pytest
import torch
from runs import EXAMPLES, column, finish, fit, flags, keys_for, start

import nanobst
import sample
import train
from nanobst.nn import attention

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SHAPE = dict(n_embd=64, n_head=2, block_size=128, learning_rate=1e-3)


def assert_close_to_cpu(folder, stories, keys):
    fit(folder / "cpu", stories, **keys)
    assert column(folder / "cuda", "train_loss") == pytest.approx(
        column(folder / "cpu", "train_loss"), abs=0.05
    )


@pytest.mark.parametrize("use_bst", [False, True])
@pytest.mark.parametrize("dtype, compile", [("float32", False), ("bfloat16", True), ("bfloat16", False)])
def test_a_run_follows_the_cpu_and_samples(tmp_path, stories, monkeypatch, capsys, use_bst, dtype, compile):
    torch.compiler.reset()
    monkeypatch.setattr(attention, "FLEX_FROM_LENGTH", 128)
    keys = SHAPE | dict(use_bst=use_bst, optimizer="muon")
    train.main(flags(tmp_path / "cuda", stories, **keys, device="cuda", dtype=dtype, compile=compile))
    assert_close_to_cpu(tmp_path, stories, keys)
    sample.main(
        [f"--out_dir={tmp_path / 'cuda'}", "--start=the cat", "--device=cuda", "--json", "--num_samples=2"]
    )
    assert capsys.readouterr().out.count('"generated"') == 2


@pytest.mark.parametrize("use_bst", [False, True])
def test_cuda_graphs_accumulate_and_follow_the_cpu(tmp_path, stories, use_bst):
    torch.compiler.reset()
    keys = SHAPE | dict(use_bst=use_bst, gradient_accumulation_steps=3)
    train.main(flags(tmp_path / "cuda", stories, **keys, device="cuda", compile=True, cuda_graphs=True))
    assert_close_to_cpu(tmp_path, stories, keys)
    assert column(tmp_path / "cuda", "grad_norm") == pytest.approx(
        column(tmp_path / "cpu", "grad_norm"), rel=0.05
    )


@pytest.mark.parametrize("name", [*EXAMPLES, "joint_bst", "nextlat", "mtp", "diffusion"])
def test_other_models_follow_the_cpu_and_are_charged_alike(tmp_path, stories, monkeypatch, name):
    torch.compiler.reset()
    monkeypatch.setattr(attention, "FLEX_FROM_LENGTH", 128)
    shipped = {"model": name, "file_keys": {"mtp_heads": "sequential"} if name == "mtp" else None}
    keys = SHAPE | EXAMPLES.get(name, shipped)
    on_gpu = dict(device="cuda", dtype="bfloat16", compile=True, print_samples=True)
    nanobst.train(keys_for(tmp_path / "cuda", stories, **keys | on_gpu))
    assert_close_to_cpu(tmp_path, stories, keys)
    assert column(tmp_path / "cuda", "flops") == pytest.approx(column(tmp_path / "cpu", "flops"), rel=0.05)
    model = nanobst.load(tmp_path / "cuda", "cuda", **{k: keys[k] for k in ("model", "arch") if k in keys})
    assert len(model.generate("the cat", length=5)[0].tokens) == 5


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("parallel, kind", [("ddp", "single"), ("fsdp", "sharded")])
def test_two_gpus_resume_and_follow_the_cpu(tmp_path, stories, parallel, kind):
    keys = SHAPE | dict(use_bst=True, optimizer="muon", checkpoint_format=kind)
    for steps in (4, 10):
        launch = dict(device="cuda", dtype="bfloat16", parallel=parallel, init_from="resume", max_iters=steps)
        finish(start("train.py", *flags(tmp_path / "cuda", stories, **keys, **launch), ranks=2))
    assert_close_to_cpu(tmp_path, stories, keys)
