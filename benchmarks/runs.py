"""Whole runs of train.py: time to a loss, a model to draft with, the GPU configs, and the ways to use several ranks."""

import json
import os
import pickle
import statistics
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import train
from benchmarks.timing import (
    Figure,
    Setup,
    Skipped,
    median_of,
    one_thread,
    processes_take_turns,
    race,
    run_python,
    seconds,
)
from nanobst import hardware
from nanobst.api import load
from nanobst.checkpoint.metrics_file import read_rows
from nanobst.config import Config
from nanobst.overrides import read_overrides
from nanobst.paths import checkout_root
from nanobst.world import World

NANOGPT_CPU_RECIPE = """config/train_shakespeare_char.py --compile=False --eval_iters=20 --log_interval=1
    --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 --max_iters=2000 --lr_decay_iters=2000
    --dropout=0.0 --arch=gpt2 --optimizer=adamw --dtype=float32"""
OUR_RECIPE = "config/shakespeare_char_cpu.py"
DRAFTER = """config/text_cpu.py --model=nextlat --nextlat_horizon=2 --n_embd=96 --batch_size=8 --max_iters=400
    --lr_decay_iters=400 --eval_interval=0 --eval_iters=8"""
REFERENCE_STEPS_PER_SECOND = 1.2  # microsoft/BST's own figure for G(5,5) on an H100


def _time_and_loss(setup: Setup, *arguments: str) -> tuple[float, float]:
    """The wall time of the whole command, Python's start included; then, untimed, the whole split's loss."""
    folder = [f"--out_dir={setup.scratch / 'run'}", f"--dataset={setup.text}", "--device=cpu"]
    wall = seconds(lambda: run_python("train.py", *arguments, *folder, "--overwrite"))
    scoring = ["--init_from=resume", "--eval_only", "--eval_iters=0", "--dtype=float32", "--batch_size=64"]
    return wall, json.loads(run_python("train.py", *folder, *scoring).splitlines()[-1])["val_loss"]


def time_to_loss(setup: Setup) -> dict[str, Figure]:
    if setup.text is None:
        raise Skipped("it needs Tiny Shakespeare; pass --text=PATH")
    _time_and_loss(setup, OUR_RECIPE, "--max_iters=0")  # so that neither side pays for preparing the text
    seeds = []
    for seed in range(setup.seeds):
        their_wall, target = _time_and_loss(setup, *NANOGPT_CPU_RECIPE.split(), f"--seed={seed}")
        steps = read_overrides(Config, [OUR_RECIPE])["max_iters"]
        while True:
            length = [f"--max_iters={steps}", f"--lr_decay_iters={steps}"]
            wall, loss = _time_and_loss(setup, OUR_RECIPE, f"--seed={seed}", *length)
            if loss <= target:
                break
            if wall > their_wall:
                raise RuntimeError(
                    f"{OUR_RECIPE} did not reach {target:.4f} in the time that the recipe took"
                )
            steps += steps // 8  # it fell short, so a longer run is the one that counts
        seeds.append(
            dict(recipe_seconds=their_wall, recipe_loss=target, seconds=wall, loss=loss, steps=steps)
        )
    return {
        "time_to_loss_speedup": median_of([s["recipe_seconds"] / s["seconds"] for s in seeds], seeds=seeds)
    }


def small_run(setup: Setup) -> dict[str, Figure]:
    """config/maze_cpu.py as a whole command on one thread in float32: another checkout's time over this one's."""
    if not setup.before:
        raise Skipped("it needs a checkout to compare with; pass --before=PATH")
    roots, found = {"before": Path(setup.before).resolve(), "now": checkout_root()}, {}
    command = [sys.executable, "train.py", "config/maze_cpu.py", "--device=cpu", "--dtype=float32"]
    starts = [
        partial(
            subprocess.Popen,
            [*command, f"--out_dir={setup.scratch / name}"],
            cwd=root,
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(root)},
            stdout=subprocess.DEVNULL,
        )
        for name, root in roots.items()
    ]
    times = processes_take_turns(starts)
    with one_thread():
        peak = hardware.peak_flops(torch.device("cpu"), torch.float32)
    for name, wall in zip(roots, times, strict=True):
        last = read_rows(setup.scratch / name / "metrics.csv")[-1]
        found[name] = {key: float(last[key]) for key in ("step", "val_accuracy")}
        found[name] |= {"seconds": wall, "share_of_peak": float(last["flops"]) / wall / peak}
    return {"small_run_speedup": Figure(times[0] / times[1], details=found)}


def speculative(setup: Setup, draft_tokens: int = 6, length: int = 96) -> dict[str, Figure]:
    """Greedy text after eight prompts from the end of the text, which is held out. One sample at a time."""
    if setup.text is None:
        raise Skipped("it needs a text to train on; pass --text=PATH")
    run_python(
        "train.py",
        *DRAFTER.split(),
        f"--dataset={setup.text}",
        f"--out_dir={setup.scratch}",
        f"--device={setup.device}",
    )
    model, tail = load(setup.scratch, str(setup.device)), setup.text.read_text(errors="replace")[-8000:]
    prompts, written = [tail[start : start + 24] for start in range(0, len(tail), 1000)], {}

    def write(drafted: int) -> None:
        keys: dict[str, Any] = dict(
            temperature=0, min_new_tokens=length, max_new_tokens=length, draft_tokens=drafted
        )
        written[drafted] = [model.generate(prompt, **keys)[0] for prompt in prompts]

    figure = race(lambda: write(0), lambda: write(draft_tokens))
    figure.details |= {
        "tokens_per_pass": length * len(prompts) / sum(sample.passes for sample in written[draft_tokens]),
        "same_text": [sample.tokens for sample in written[0]]
        == [sample.tokens for sample in written[draft_tokens]],
    }
    return {"speculative_speedup": figure}


def _steady(column: str, world: World, folder: Path, arguments: list[str], **keys: Any) -> float:
    """The median of a metrics.csv column over a short run, once compiling is over. 0 on other ranks than 0."""
    keys |= dict(out_dir=str(folder), overwrite=True, max_iters=30, log_interval=1, eval_iters=1)
    keys |= dict(save_last_checkpoint=False, save_best_checkpoint=False, print_samples=False)
    torch.compiler.reset()
    with ExitStack() as cleanup, redirect_stdout(sys.stderr):
        train.launch(read_overrides(Config, arguments) | keys, world, cleanup)
    rows = read_rows(folder / "metrics.csv")[10:] if world.rank == 0 else [{column: "0"}]
    return statistics.median(float(row[column]) for row in rows)


def gpu_configs(setup: Setup) -> dict[str, Figure]:
    if setup.device.type != "cuda":
        raise Skipped("it needs a CUDA GPU")
    return _gpu_configs(setup, "")


def cuda_graphs(setup: Setup) -> dict[str, Figure]:
    """Apart from `gpu_configs`, so that a failure here does not cost those figures."""
    if setup.device.type != "cuda":
        raise Skipped("it needs a CUDA GPU")
    return _gpu_configs(setup, "_with_cuda_graphs", cuda_graphs=True)


def _random_documents(folder: Path) -> dict[str, Any]:
    """The keys of a folder of tokens. Its documents are as long as OpenWebText's, so every pass needs a mask."""
    draw = np.random.default_rng(0)
    for split, count in ("train", 2_000_000), ("val", 100_000):
        tokens = draw.integers(1, 50_000, count, dtype=np.uint16) * (draw.random(count) > 1 / 1100)
        tokens.tofile(folder / f"{split}.bin")
    # With GPT-2's own size here, its tokenizer would be downloaded. The model's size is the config's.
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 50_000}))
    return dict(dataset=str(folder), eos_id=0)


def _gpu_configs(setup: Setup, suffix: str, **keys: Any) -> dict[str, Figure]:
    """GPT-2 on random tokens, with one rank's share of a step on eight; and the paper's star graph."""
    world, folder, data = World(setup.device), setup.scratch / "run", _random_documents(setup.scratch)
    mfu = _steady(
        "mfu", world, folder, ["config/train_gpt2.py"], gradient_accumulation_steps=5, **data | keys
    )
    rate = _steady("tokens_per_sec", world, folder, ["config/stargraph.py"], **keys)
    last = read_rows(folder / "metrics.csv")[-1]
    rate *= float(last["step"]) / float(last["tokens"])
    return {
        f"gpt2_mfu{suffix}": Figure(mfu),
        f"stargraph_steps_per_sec{suffix}": Figure(rate),
        f"stargraph_vs_published{suffix}": Figure(
            rate / REFERENCE_STEPS_PER_SECOND, details={"steps_per_sec": rate}
        ),
    }


def parallel_speed(setup: Setup, world: World) -> dict[str, Figure]:
    """The one benchmark that all ranks run together."""
    if world.size == 1:
        raise Skipped("it needs several ranks; start bench.py with torchrun")
    config = "config/stargraph.py" if world.device.type == "cuda" else "config/stargraph_cpu.py"
    speed = {
        kind: _steady("tokens_per_sec", world, setup.scratch / kind, [config], parallel=kind)
        for kind in ("fsdp", "ddp")
    }
    details = {f"{kind}_tokens_per_sec": value for kind, value in speed.items()} | {"ranks": world.size}
    return (
        {"fsdp_speed_vs_ddp": Figure(speed["fsdp"] / speed["ddp"], details=details)}
        if world.rank == 0
        else {}
    )
