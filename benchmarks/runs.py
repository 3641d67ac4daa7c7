"""Whole runs of train.py: the time to a loss, shared cores, several ranks, and the GPU configs."""

import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median
from time import perf_counter
from typing import Any

import numpy as np
import torch

from benchmarks import timing
from benchmarks.timing import Figure, Figures, Setup, Skipped, ratio, run_python, shipped, take_turns
from nanobst import hardware
from nanobst.checkpoint.metrics_file import last_row
from nanobst.paths import checkout_root

NANOGPT_CPU_RECIPE = """config/train_shakespeare_char.py --compile=False --eval_iters=20 --log_interval=1
    --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 --max_iters=2000 --lr_decay_iters=2000
    --dropout=0.0 --arch=gpt2 --optimizer=adamw --dtype=float32""".split()  # noqa: SIM905
OUR_RECIPE = "config/shakespeare_char_cpu.py"
PASSES_ON_EIGHT_RANKS = {"train_gpt2": 5, "tinystories_bst": 1, "stargraph": 1}  # a step of each GPU config


def time_to_loss(setup: Setup) -> Figures:
    """The wall time of whole commands, Python's start included. Scoring the whole split afterwards is not timed."""
    if setup.text is None:
        raise Skipped("it needs Tiny Shakespeare; pass --text=PATH")

    def run(*recipe: str, **keys: Any) -> tuple[float, float]:
        flags = setup.flags(dataset=setup.text, device="cpu", overwrite=True, **keys)
        wall = timing.seconds(lambda: run_python("train.py", *recipe, *flags))
        flags = setup.flags(dataset=setup.text, device="cpu", dtype="float32", batch_size=64, eval_iters=0)
        scores = run_python("train.py", *flags, "--init_from=resume", "--eval_only")
        return wall, json.loads(scores.splitlines()[-1])["val_loss"]

    run(OUR_RECIPE, max_iters=0)  # so that neither side pays for preparing the text
    theirs, ours, ends = [], [], []
    for seed in range(setup.seeds):
        their_wall, target = run(*NANOGPT_CPU_RECIPE, seed=seed)
        steps = shipped("shakespeare_char_cpu")["max_iters"]
        while True:
            wall, loss = run(OUR_RECIPE, seed=seed, max_iters=steps, lr_decay_iters=steps)
            if loss <= target:
                break
            if wall > their_wall:
                raise RuntimeError(f"{OUR_RECIPE} did not reach {target:.4f} in the time of nanoGPT's recipe")
            steps += steps // 8  # it fell short, so a longer run is the one that counts
        theirs.append(their_wall)
        ours.append(wall)
        ends.append(dict(recipe_loss=target, loss=loss, steps=steps))
    return {"time_to_loss_speedup": ratio(theirs, ours, seeds=ends)}


def small_run(setup: Setup) -> Figures:
    """config/maze_cpu.py as a whole command on one thread in float32: another checkout's time over this one's."""
    if not setup.before:
        raise Skipped("it needs a checkout to compare with; pass --before=PATH")

    def command(name: str) -> list[str]:
        keys = setup.flags(out_dir=setup.scratch / name, device="cpu", dtype="float32")
        return ["train.py", "config/maze_cpu.py", *keys]

    before, now = checkouts_take_turns(setup, command)
    flops = float(last_row(setup.scratch / "now/metrics.csv")["flops"])
    with timing.one_thread():
        peak = hardware.peak_flops(torch.device("cpu"), torch.float32)
    return {"small_run_speedup": ratio([before], [now], share_of_peak=flops / now / peak)}


def checkouts_take_turns(setup: Setup, command: Callable[[str], list[str]], turn: float = 0.5) -> list[float]:
    """The seconds of a whole command, "before" and "now". One runs while the other is paused, as speeds wander."""

    def start(name: str, root: Path) -> subprocess.Popen:
        env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(root)}
        words = [sys.executable, *command(name)]
        return subprocess.Popen(words, cwd=root, env=env, stdout=subprocess.DEVNULL, process_group=0)

    roots, processes = {"before": Path(setup.before).resolve(), "now": checkout_root()}, {}
    spent, going = dict.fromkeys(roots, 0.0), list(roots)
    try:
        while going:
            name, began = going.pop(0), perf_counter()
            if name not in processes:
                processes[name] = start(name, roots[name])
            os.killpg(processes[name].pid, signal.SIGCONT)
            try:
                if status := processes[name].wait(turn):
                    raise subprocess.CalledProcessError(status, processes[name].args)
            except subprocess.TimeoutExpired:
                os.killpg(processes[name].pid, signal.SIGSTOP)
                going.append(name)
            spent[name] += perf_counter() - began
    finally:
        for process in processes.values():
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return list(spent.values())


def shared_cores(setup: Setup) -> Figures:
    def step_seconds() -> float:
        setup.brief_run("config/stargraph_cpu.py", device="cpu")
        return fmean(setup.step_seconds())

    def beside_a_busy_process() -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                return step_seconds()
            finally:
                busy.kill()

    return {"shared_cores_slowdown": ratio(*take_turns([beside_a_busy_process, step_seconds], rounds=3))}


# ---- Several ranks


def probed(setup: Setup, figure: str, *configs: str, **keys: Any) -> list[float]:
    """One figure of probe.py, from each rank."""
    lines = setup.brief_run(*configs, "benchmarks/probe.py", **keys).splitlines()
    return [json.loads(line.removeprefix("probe "))[figure] for line in lines if line.startswith("probe ")]


def host_time(setup: Setup) -> Figures:
    """The training thread's CPU time for a step, on two ranks over one process with a rank's share of the rows.

    The models have the GPU configs' depth and a tiny width, so that this time is Python's.
    """
    tiny: dict[str, Any] = dict(n_embd=24, n_head=2, bst_head_width=24, vocab_size=0, compile=False)
    tiny |= dict(dataset="stargraph", device="cpu", dtype="float32", max_epochs=0, max_iters=25, batch_size=2)

    def step_seconds(name: str, ranks: int) -> float:
        keys = tiny | {"gradient_accumulation_steps": PASSES_ON_EIGHT_RANKS[name] * ranks}
        return median(probed(setup, "seconds", f"config/{name}.py", ranks=ranks, **keys))

    return {
        f"host_time_{name}": ratio(*take_turns([partial(step_seconds, name, n) for n in (2, 1)], rounds=3))
        for name in PASSES_ON_EIGHT_RANKS
    }


def parallel_speed(setup: Setup) -> Figures:
    """On all the GPUs, or else on two ranks of the CPU."""
    gpus = torch.cuda.device_count() if setup.device.type == "cuda" else 0
    config, ranks, device = ("stargraph", gpus, "cuda") if gpus > 1 else ("stargraph_cpu", 2, "cpu")

    def speed(parallel: str) -> list[float]:
        setup.brief_run(f"config/{config}.py", ranks=ranks, parallel=parallel, device=device)
        return [median(setup.logged("tokens_per_sec"))]

    return {"fsdp_speed_vs_ddp": ratio(speed("fsdp"), speed("ddp"), ranks=ranks)}


def sharding_memory(setup: Setup) -> Figures:
    """The largest peak of four ranks with 106M parameters, from before the model exists to the end of two steps."""
    device = "cuda" if torch.cuda.device_count() >= 4 else "cpu"
    common: dict[str, Any] = dict(n_layer=15, n_head=12, n_embd=768, compile=False, device=device)
    common |= dict(dataset="stargraph", batch_size=4, gradient_accumulation_steps=1)

    def peak(parallel: str, steps: int, **keys: Any) -> list[float]:
        return [max(probed(setup, "bytes", ranks=4, parallel=parallel, max_iters=steps, **common, **keys))]

    # Each FSDP run ends by saving what the next one resumes from. By then its peak has been taken.
    ddp, fresh = peak("ddp", 2), peak("fsdp", 2, save_last_checkpoint=True)
    single = peak("fsdp", 4, init_from="resume", save_last_checkpoint=True, checkpoint_format="sharded")
    return {
        "fsdp4_memory_share": ratio(fresh, ddp),
        "resume_memory_single": ratio(single, fresh),
        "resume_memory_sharded": ratio(peak("fsdp", 6, init_from="resume"), fresh),
    }


# ---- One GPU


def gpu_configs(setup: Setup, **keys: Any) -> Figures:
    """GPT-2 on random tokens, with one rank's share of a step on eight; and the paper's star graph."""
    if setup.device.type != "cuda":
        raise Skipped("it needs a CUDA GPU")
    tokens = random_tokens(setup.scratch)
    setup.brief_run("config/train_gpt2.py", gradient_accumulation_steps=5, **tokens, **keys)
    mfu = median(setup.logged("mfu"))
    setup.brief_run("config/stargraph.py", **keys)
    return {"gpt2_mfu": Figure(mfu), "stargraph_steps_per_sec": Figure(1 / median(setup.step_seconds()))}


def cuda_graphs(setup: Setup) -> Figures:
    """Apart from `gpu_configs`, so that a failure here does not cost those figures."""
    figures = gpu_configs(setup, cuda_graphs=True)
    return {f"{name}_with_cuda_graphs": figure for name, figure in figures.items()}


def random_tokens(folder: Path) -> dict[str, Any]:
    """The keys of a folder of tokens. Its documents are as long as OpenWebText's, so every pass needs a mask."""
    draw = np.random.default_rng(0)
    for split, count in ("train", 2_000_000), ("val", 100_000):
        tokens = draw.integers(1, 50_000, count, dtype=np.uint16) * (draw.random(count) > 1 / 1100)
        tokens.tofile(folder / f"{split}.bin")
    # With GPT-2's own size here, its tokenizer would be downloaded. The model's size is the config's.
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 50_000}))
    return dict(dataset=str(folder), eos_id=0)


BENCHMARKS = [time_to_loss, small_run, shared_cores, host_time, parallel_speed, sharding_memory]
BENCHMARKS += [gpu_configs, cuda_graphs]
