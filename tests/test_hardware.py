"""The code that only a GPU would reach, as far as it can be run without one."""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from runs import finish, start
from small_models import LEAN, is_fused, make, random_batch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop
from torch._subclasses import FakeTensorMode
from torch.torch_version import TorchVersion

from nanobst import hardware, world
from nanobst.batch import named_losses
from nanobst.errors import UserError
from nanobst.nn import attention
from nanobst.nn import chunked as token_loss


@pytest.mark.parametrize(
    "name, known",
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("NVIDIA H200 NVL", "H200 NVL"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA RTX A1000", ""),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", ""),
    ],
)
def test_a_gpu_is_known_by_whole_words(name, known):
    assert hardware.data_sheet_name(name) == known


@pytest.mark.parametrize("capability, dtype", [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_no_gpu_is_given_a_bfloat16_that_it_emulates(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.delenv("NANOBST_DTYPE")
    assert hardware.pick_dtype("auto", torch.device("cuda")) == dtype
    assert hardware.has_fast_bfloat16(torch.device("cuda")) == (dtype == torch.bfloat16)


def pretend_gpu(monkeypatch, failure=None):
    """One GPU is listed, as torch finds through NVML whatever the driver. A kernel on it raises `failure`."""

    def ones(*_, device):
        if failure:
            raise RuntimeError(failure)

    monkeypatch.delenv("NANOBST_DEVICE")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch, "ones", ones)


@pytest.mark.parametrize("failure", ["The NVIDIA driver on your system is too old", "no kernel image"])
def test_auto_does_not_pass_over_a_gpu_that_this_torch_cannot_use(monkeypatch, failure):
    pretend_gpu(monkeypatch, failure)
    with pytest.raises(UserError, match=f"{failure}.*pytorch.org.*--device=cpu"):
        hardware.pick_device("auto")
    assert hardware.pick_device("cpu").type == "cpu"


def test_a_torch_without_cuda_beside_an_nvidia_driver_is_named(monkeypatch, capsys):
    monkeypatch.delenv("NANOBST_DEVICE")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    for program in (None, "/bin/nvidia-smi"):
        monkeypatch.setattr(hardware.shutil, "which", lambda _, found=program: found)
        assert hardware.pick_device("auto").type == "cpu"
        assert ("without CUDA" in capsys.readouterr().err) == bool(program)


def test_float32_on_a_gpu_is_not_tf32(monkeypatch):
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert hardware.claim_device("auto") == torch.device("cuda", 0)
    assert not (torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)


@pytest.mark.parametrize("name", ["auto", "mps"])
def test_an_apple_gpu_is_refused_where_its_attention_is_wrong(monkeypatch, name):
    monkeypatch.delenv("NANOBST_DEVICE")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.13.0"))
    assert hardware.pick_device(name).type == "mps"
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.12.1"))
    with pytest.raises(UserError, match="before torch 2.13"):
        hardware.pick_device(name)


@pytest.mark.slow
def test_a_process_that_a_test_starts_takes_no_accelerator():
    code = (
        "import torch; from nanobst import hardware as h; torch.backends.mps.is_available = lambda: True\n"
        "h.has_fast_bfloat16 = lambda _: True; print(d := h.pick_device('auto'), h.pick_dtype('auto', d))\n"
        "print(torch.cuda._parse_visible_devices())"
    )
    assert finish(start("-c", code))[0].split() == ["cpu", "torch.float32", "[]"]


@pytest.mark.parametrize(
    "major, dtype, sizes",
    [(8, torch.bfloat16, [16, 64, 128]), (8, torch.float32, [16, 64]), (7, torch.float16, [])],
)
def test_flex_attention_is_used_only_where_its_kernel_fits(monkeypatch, major, dtype, sizes):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    suits = partial(attention.suits_flex, torch.device("cuda"), dtype, 1024)
    assert list(filter(suits, [8, 16, 64, 128, 192, 256])) == sizes


@pytest.mark.parametrize(
    "most, settings", [(2**30, {-3: 2**28, -1: 2**30}), (2**25, {-3: 2**25, -1: 2**30}), (0, {})]
)
def test_the_trim_threshold_is_never_set_alone(monkeypatch, most, settings):
    accepted = {}

    def mallopt(option, size):
        return (option != -3 or size <= most) and accepted.setdefault(option, size)

    monkeypatch.setattr(hardware.platform, "libc_ver", lambda: ("glibc", "2.34"))
    monkeypatch.setattr(hardware.ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=mallopt))
    hardware.tune_allocator(for_speed=True)
    assert accepted == settings


def test_off_the_cpu_a_mask_meets_neither_grouped_heads_nor_cudnn(monkeypatch):
    calls, sdpa = [], F.scaled_dot_product_attention
    q, k, v = torch.randn(2, 8, 6, 4).split([4, 2, 2], dim=1)
    mask = attention.make_mask(torch.tensor([[0, 1, 0, 1, 2, 3]] * 2), True, None, torch.float32, False)
    expected = attention.attend(q, k, v, mask, 0.0)

    def noting(*given, **keys):
        calls.append((keys["enable_gqa"], torch.backends.cuda.cudnn_sdp_enabled()))
        return sdpa(*given, **keys)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    found = attention.attend(q, k, v, mask, 0.0)
    monkeypatch.undo()
    torch.testing.assert_close(found, expected)
    assert calls == [(False, False)]


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.slow
def test_a_large_odd_vocabulary_gives_the_plain_loss_and_gradients(compile):
    torch.manual_seed(0)
    x, weight = torch.randn(5, 8, requires_grad=True), torch.randn(8193, 8, requires_grad=True)
    targets, shares = torch.tensor([0, 7, 8192, 99, 8191]), torch.rand(5)
    plain = F.cross_entropy(x @ weight.T, targets, reduction="none") @ shares
    fast = token_loss.linear_cross_entropy(x, weight, targets, shares, compile)
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, [x, weight])] for loss in (fast, plain)))


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 0.01), (torch.float32, 1e-5)])
@pytest.mark.parametrize("keys", [{}, LEAN])
def test_a_padded_vocabulary_changes_no_loss_and_no_gradient(monkeypatch, keys, dtype, tolerance):
    results, large = [], {"vocab_size": 8193} if dtype == torch.float32 else {}
    for multiple in (1, 64):
        monkeypatch.setattr(token_loss, "VOCABULARY_MULTIPLE", multiple)
        model = make(**keys | large)
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = model(model.plan(random_batch(0), torch.arange(4).numpy()))
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    assert len(token_loss.padded_weight(model.lm_head.weight, dtype)) == (8256 if large else 64)
    assert all((a - b).norm() <= tolerance * a.norm() for a, b in zip(*results, strict=True))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"use_bst": True},
        LEAN,
        LEAN | {"model": "joint_bst"},
        {"model": "nextlat"},
        {"model": "mtp", "file_keys": {"mtp_heads": "sequential"}},
    ],
)
@pytest.mark.mostly_slow
def test_a_pass_stays_on_its_device_and_never_waits_for_it(keys, monkeypatch):
    """On the meta device a tensor left on the CPU is an error, and so is reading any value."""
    model, meta = make(**keys, token_shift=True), torch.device("meta")
    inputs = model.plan(random_batch(0), torch.arange(4).numpy()).to(meta)
    assert is_fused(model)
    autocast, is_enabled = torch.autocast, torch.is_autocast_enabled
    monkeypatch.setattr(torch, "autocast", lambda _, **keys: autocast("cpu", **keys))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: is_enabled("cpu"))
    model.to(meta)
    with FakeTensorMode(allow_non_fake_inputs=True):
        named_losses(model(inputs, torch.ones((), device=meta)))["loss"].backward()
        with torch.no_grad():
            measured = model.eval().measure(inputs)
    assert all(
        tensor.device == meta for tensor in [*measured.values(), *(p.grad for p in model.parameters())]
    )


def test_restarted_workers_do_not_see_the_failure_that_nccl_noted():
    store = torch.distributed.HashStore()
    store.set("exception_dump", "0")
    world.unused_part(store, rank=0, size=1)
    assert not store.check(["exception_dump"])


@pytest.mark.slow
def test_nothing_is_compiled_on_a_mac_or_where_a_backward_pass_cannot_be(monkeypatch, capsys):
    def refuse(graph, inputs):
        raise RuntimeError("no kernel")

    def compile_with(backward):
        backend = aot_autograd(fw_compiler=nop, bw_compiler=backward)
        monkeypatch.setattr(torch, "compile", partial(compile, backend=backend))
        with torch.inference_mode():
            return hardware.can_compile(torch.device("cpu"))

    compile = torch.compile
    assert compile_with(nop) and not hardware.can_compile(torch.device("mps"))
    assert not compile_with(refuse)
    assert re.search("Apple GPUs.*\\n.*no kernel", capsys.readouterr().err)
