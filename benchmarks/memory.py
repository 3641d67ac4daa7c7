"""Peak memory. A peak cannot be reset, so each case runs in fresh processes: `python -m benchmarks.memory`."""

import json
import os
import sys
from contextlib import ExitStack
from typing import Any

import torch

import train
from benchmarks.steps import TEXT_MODEL, make_model, one_pass, random_documents
from benchmarks.timing import Figure, Setup, peak_memory, run_python
from nanobst.config import Config
from nanobst.hardware import pick_dtype
from nanobst.training.startup import launch_config

MIB = 2**20
LARGE_MODEL = dict(n_layer=15, n_head=12, n_embd=768)  # 106M parameters


def _peak(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated() if device.type == "cuda" else peak_memory()


def _measure_pass(rows: int, keys: dict[str, Any]) -> None:
    config, device = Config(**keys, compile=False), torch.device(keys["device"])
    train.join_ranks(config)  # for the allocator's settings
    model, batch = make_model(config, device), random_documents(config, rows)
    idle = _peak(device)
    one_pass(model, batch, pick_dtype("auto", device))()
    print(_peak(device) - idle)


def _measure_training(keys: dict[str, Any]) -> None:
    """The peak from before the model exists through loading, validation and two steps."""
    world = train.join_ranks(launch_config(keys))
    idle = _peak(world.device)

    class Report:
        def on_train_batch_end(self, step: int, **_: Any) -> None:
            if step == keys["max_iters"]:
                os.write(1, f"peak {_peak(world.device) - idle}\n".encode())

    with ExitStack() as cleanup:
        train.launch(keys | {"callbacks": [Report()]}, world, cleanup)
    world.leave()


def _pass_mib(rows: int, setup: Setup, **keys: Any) -> float:
    case = json.dumps({"rows": rows, "keys": TEXT_MODEL | keys | {"device": str(setup.device)}})
    return int(run_python("-m", "benchmarks.memory", case)) / MIB


def _ratio(**two: float) -> Figure:
    top, bottom = two.values()
    return Figure(top / bottom, details=two)


def loss_memory(setup: Setup) -> dict[str, Figure]:
    fused, plain = (_pass_mib(32, setup, vocab_size=50257, use_fused_kernels=on) for on in (True, False))
    long, short = (
        _pass_mib(2, setup, use_bst=True, bst_pairs_per_token=0, block_size=T) for T in (1024, 256)
    )
    return {
        "fused_loss_memory_share": _ratio(fused_mib=fused, plain_mib=plain),
        "all_pairs_memory_growth": _ratio(t1024_mib=long, t256_mib=short),
    }


def sharding_memory(setup: Setup) -> dict[str, Figure]:
    device = "cuda" if torch.cuda.device_count() >= 4 else "cpu"
    common = dict(
        dataset="stargraph", batch_size=4, gradient_accumulation_steps=1, eval_iters=1, compile=False
    )

    def rank_mib(name: str, **keys: Any) -> float:
        keys = LARGE_MODEL | common | {"device": device, "out_dir": str(setup.scratch / name)} | keys
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=4"]
        output = run_python(*launcher, "-m", "benchmarks.memory", json.dumps({"keys": keys}))
        return max(int(line.split()[1]) for line in output.splitlines() if line.startswith("peak ")) / MIB

    # Each FSDP run ends by saving what the next one resumes from. By then its peak has been taken.
    fsdp = dict(parallel="fsdp", save_best_checkpoint=False)
    ddp = rank_mib("ddp", parallel="ddp", max_iters=2, save_last_checkpoint=False, save_best_checkpoint=False)
    fresh = rank_mib("fsdp", **fsdp, max_iters=2, checkpoint_format="single")
    single = rank_mib("fsdp", **fsdp, max_iters=4, init_from="resume", checkpoint_format="sharded")
    sharded = rank_mib("fsdp", **fsdp, max_iters=6, init_from="resume", save_last_checkpoint=False)
    return {
        "fsdp4_memory_share": _ratio(fsdp_mib=fresh, ddp_mib=ddp),
        "resume_memory_single": _ratio(resumed_mib=single, fresh_mib=fresh),
        "resume_memory_sharded": _ratio(resumed_mib=sharded, fresh_mib=fresh),
    }


if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    if "rows" in case:
        _measure_pass(case["rows"], case["keys"])
    else:
        _measure_training(case["keys"])
