"""Choose the device, the precision and the compiler, and know how fast the device can be."""

import ctypes
import os
import platform
import re
import shutil
import time
from pathlib import Path
from typing import get_args

import torch

from nanobst.config import Precision
from nanobst.errors import UserError, first_line, warn

# From the makers' data sheets: dense 16-bit FLOP/s, so that MFU means what it does in papers, and bytes of memory.
_DATA_SHEETS = {
    "H100 PCIe": (756e12, 80e9),
    "H100 NVL": (835e12, 94e9),
    "H100": (989e12, 80e9),
    "H200 NVL": (835e12, 141e9),
    "H200": (989e12, 141e9),
    "A100": (312e12, 80e9),  # the larger of its two kinds
}
DATA_SHEET_FLOPS = {name: flops for name, (flops, _) in _DATA_SHEETS.items()}
DATA_SHEET_MEMORY = {name: memory for name, (_, memory) in _DATA_SHEETS.items()}


def pick_device(name: str, local_rank: int | None = None) -> torch.device:
    """`local_rank` is given under torchrun, where each rank takes the GPU of that number."""
    if name == "auto":
        name = os.environ.get("NANOBST_DEVICE") or _best_device(is_alone=local_rank is None)
    kind, _, number = name.partition(":")
    if kind not in ("cpu", "mps", "cuda") or (number and not number.isdecimal()):
        raise UserError(f"device={name!r} is not valid; it takes auto, cpu, mps, cuda or cuda:N")
    if kind == "mps" and (local_rank is not None or not torch.backends.mps.is_available()):
        raise UserError("device=mps needs an Apple GPU and a single process; use --device=cpu")
    if kind == "mps" and torch.__version__ < "2.13":
        raise UserError("before torch 2.13, attention is wrong on Apple GPUs; update it, or use --device=cpu")
    if kind != "cuda":
        return torch.device(kind)
    index, count = int(number or 0) if local_rank is None else local_rank, torch.cuda.device_count()
    if not count:
        raise UserError(f"device={name}, but PyTorch finds no CUDA GPU; use --device=cpu")
    if index >= count:
        raise UserError(f"there is no GPU {index}, only {count} in all; lower --nproc_per_node or --device")
    try:  # it fails if the driver is too old for this build of torch, or if that has no kernels for the chip
        torch.ones(1, device=f"cuda:{index}")
    except RuntimeError as error:
        raise UserError(
            f"torch {torch.__version__} cannot use GPU {index} ({first_line(error)}); install the build for your "
            "driver and GPU from pytorch.org, or use --device=cpu"
        ) from None
    return torch.device("cuda", index)


def _best_device(is_alone: bool) -> str:
    if torch.cuda.device_count():  # unlike is_available, this also sees a GPU whose driver is too old
        return "cuda"
    if shutil.which("nvidia-smi") and not torch.backends.cuda.is_built():
        warn(f"torch {torch.__version__} was built without CUDA, so this runs on the CPU; see pytorch.org")
    return "mps" if is_alone and torch.backends.mps.is_available() else "cpu"


def claim_device(name: str) -> torch.device:
    """This process's device, set up for training. Under torchrun, each rank takes a GPU of its own."""
    alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    device = pick_device(name, None if alone else int(os.environ.get("LOCAL_RANK", 0)))
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # float32 is to mean float32, as it does for matrix products
    if device.type == "cpu":
        tune_allocator(for_speed=alone)
    return device


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        name = os.environ.get("NANOBST_DTYPE") or name
        if name not in get_args(Precision):
            raise UserError(f"NANOBST_DTYPE={name} is not valid; it takes {', '.join(get_args(Precision))}")
    if name != "auto":
        if name != "float32" and device.type == "cpu" and not has_fast_bfloat16(device):
            warn(f"this CPU emulates {name}, which can be many times slower; leave dtype at auto")
        return getattr(torch, name)
    if has_fast_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


def has_fast_bfloat16(device: torch.device) -> bool:
    """Without these instructions, as on most CPUs and on a T4, bfloat16 is emulated and far slower than float32."""
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled=enabled)


def training_clock() -> float:
    """Seconds on a clock that stands still while torch compiles, which would otherwise count as training."""
    return time.perf_counter() - torch._dynamo.utils.calculate_time_spent()["total_wall_time"]


def can_compile(device: torch.device) -> bool:
    """Try torch.compile on a tiny layer, forward and backward, and warn if this machine lacks what it needs."""
    if device.type == "mps":
        warn("running without torch.compile, which is a prototype on Apple GPUs; --compile=False hides this")
        return False
    try:
        with torch.inference_mode(False), torch.enable_grad():
            weight = torch.ones(16, 16, device=device, requires_grad=True)
            torch.compile(lambda w: (w @ w).log_softmax(dim=1), dynamic=False)(weight).sum().backward()
    except Exception as error:
        warn(f"running without torch.compile ({first_line(error)}); --compile=False skips this check")
        return False
    # Rows come in up to a dozen widths, each with and without a mask and for either encoder.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    # In a graph for any width, only the tensors' sizes are to vary, and not the config's numbers.
    torch._dynamo.config.specialize_int = torch._dynamo.config.specialize_float = True
    return True


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def matmul_peak(device: torch.device, dtype: torch.dtype, size: int, repeats: int) -> float:
    """The best FLOP/s measured on a product of two square matrices."""
    a = torch.rand(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    best = float("inf")
    for _ in range(repeats):
        synchronize(device)
        start = time.perf_counter()
        a @ a
        synchronize(device)
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


def data_sheet_name(name: str) -> str:
    """Which of the known GPUs this is, or "". An RTX A1000 is no A100, and neither is a MIG slice of one."""
    words = set(re.split(r"[ -]", name.upper()))
    known = (known for known in DATA_SHEET_FLOPS if set(known.upper().split()) <= words)
    return "" if "MIG" in words else next(known, "")


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """What MFU is a share of: the data sheet's figure for a GPU that we know, else a quick measurement."""
    if device.type == "cuda" and dtype != torch.float32 and (known := data_sheet_name(device_name(device))):
        return DATA_SHEET_FLOPS[known]
    return matmul_peak(device, dtype, 4096 if device.type == "cuda" else 512, repeats=20)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def total_memory(device: torch.device) -> float:
    """The bytes that one rank may fill: its GPU's, or its share of the machine's. Infinite if that is unknown."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return float("inf")
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdecimal():
        sizes.append(int(limit))
    return min(sizes) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held so far: in tensors on a CUDA GPU, else resident."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    status = Path("/proc/self/status")
    if status.exists() and (rest := status.read_bytes().partition(b"VmHWM:")[2]):
        return 1024 * int(rest.split()[0])  # on Linux, getrusage starts from the peak of the parent
    if os.name != "posix":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def tune_allocator(for_speed: bool) -> None:
    """Tell glibc what to do with freed CPU tensors.

    One process keeps them, since faulting them back in slows each step. Ranks that share a machine return
    them, or the holes that FSDP's gathered blocks leave in the heap would undo what sharding saves.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        # glibc 2.34 and older refuse over 32 MiB, and a trim threshold with no mmap threshold is slower than neither.
        if any(libc.mallopt(mmap_threshold, size) for size in ((2**28, 2**25) if for_speed else (2**19,))):
            libc.mallopt(trim_threshold, 2**30 if for_speed else 2**24)
