"""Measure speed and memory, each as a ratio between two contenders in the same run.

    python bench.py [NAME...] [--text=tinyshakespeare.txt] [--json] [--check]
    torchrun --nproc_per_node=8 bench.py parallel_speed

With no name, every benchmark runs. docs/performance.md explains each figure. The names:

    all_pairs  stargraph  step_vs_gpt  step_vs_transformers  cached_generation  batched_prompts  planning
    preparing  first_batch  loading  time_to_loss  gpu_configs  loss_memory  sharding_memory  parallel_speed
    nextlat_step  lean_bst_step  speculative  muon_step  shared_cores  host_time  cuda_graphs  speedrun
    joint_bst_step  slow_rows  small_run
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nanobst.errors import UserError, run_script, say
from nanobst.keys import key
from nanobst.overrides import read_command
from nanobst.prelude import before_imports


@dataclass(frozen=True)
class Options:
    text: str = key("", "a local copy of Tiny Shakespeare")
    device: str = key("auto", "auto (CUDA, else MPS, else CPU), cpu, mps, cuda or cuda:N")
    seeds: int = key(1, "time_to_loss trains this many, at about three minutes each", least=1)
    before: str = key("", "another checkout of nanoBST, for small_run to time this one against")
    json: bool = key(False, "end with one JSON object of all the ratios")
    check: bool = key(False, "fail if a figure misses its bar, or if a benchmark that was named is left out")


if __name__ == "__main__":
    before_imports(Options, __doc__)

import torch

import train
from benchmarks import bars, data, memory, overheads, runs, sampling, speedrun, steps
from benchmarks.timing import Figure, Setup, Skipped
from nanobst.config import Config
from nanobst.hardware import device_name

BENCHMARKS: list[Callable[[Setup], dict[str, Figure]]] = [
    steps.all_pairs,
    steps.stargraph,
    steps.step_vs_gpt,
    steps.lean_bst_step,
    steps.joint_bst_step,
    steps.nextlat_step,
    steps.step_vs_transformers,
    overheads.muon_step,
    overheads.shared_cores,
    overheads.host_time,
    sampling.cached_generation,
    sampling.batched_prompts,
    sampling.planning,
    runs.speculative,
    data.preparing,
    data.first_batch,
    data.loading,
    data.slow_rows,
    runs.time_to_loss,
    speedrun.speedrun,
    runs.small_run,
    runs.gpu_configs,
    memory.loss_memory,
    memory.sharding_memory,
    runs.cuda_graphs,
]
ON_ALL_RANKS = runs.parallel_speed.__name__


def main(argv: list[str]) -> None:
    known = [ON_ALL_RANKS, *(benchmark.__name__ for benchmark in BENCHMARKS)]
    names, options = read_command(Options, argv, __doc__)
    text = Path(options.text).expanduser().resolve() if options.text else None
    if unknown := [name for name in names if name not in known]:
        raise UserError(f"there is no benchmark {unknown[0]}; choose from {', '.join(known)}")
    if text and not text.is_file():
        raise UserError(f"there is no file {options.text}; check --text")

    world = train.join_ranks(Config(device=options.device))
    figures: dict[str, Figure] = {}
    skipped: dict[str, str] = {}
    seconds: dict[str, int] = {}

    def run(name: str, benchmark: Callable[[Setup], dict[str, Figure]]) -> None:
        if names and name not in names:
            return
        say(f"running {name}")
        started = time.perf_counter()
        try:
            with tempfile.TemporaryDirectory() as scratch:
                found = benchmark(Setup(world.device, text, Path(scratch), options.seeds, options.before))
        except Skipped as reason:
            say(f"{name} is left out: {reason}")
            skipped[name] = str(reason)
            return
        for label, figure in found.items():
            spread = f"  ({figure.spread[0]:.3g} to {figure.spread[1]:.3g})" if figure.spread else ""
            print(f"{label:39} {figure.value:8.3g}{spread}  {json.dumps(figure.details)}", flush=True)
        figures.update(found)
        seconds[name] = round(time.perf_counter() - started)

    run(ON_ALL_RANKS, lambda setup: runs.parallel_speed(setup, world))
    world.leave()
    if world.rank > 0:
        return
    for name in [name for name in os.environ if name in ("RANK", "WORLD_SIZE") or "TORCHELASTIC" in name]:
        del os.environ[name]  # from here on, this process and those it starts are on their own
    for benchmark in BENCHMARKS:
        run(benchmark.__name__, benchmark)

    hardware = {
        "device": device_name(world.device),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
    say(
        f"on {hardware['device']}, {hardware['threads']} threads, torch {hardware['torch']}: {sum(seconds.values())} s"
    )
    if options.json:
        spreads = {label: figure.spread for label, figure in figures.items() if figure.spread}
        details = {label: figure.details for label, figure in figures.items()}
        rest = {
            "spread": spreads,
            "details": details,
            "skipped": skipped,
            "hardware": hardware,
            "seconds": seconds,
        }
        print(json.dumps({label: figure.value for label, figure in figures.items()} | rest))
    left_out = [f"{name} was left out, since {reason}" for name, reason in skipped.items() if names]
    if options.check and (failures := bars.misses(figures) + left_out):
        raise UserError("; ".join(failures))


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
