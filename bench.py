"""Measure speed and memory, each as a ratio between two contenders in the same run.

    python bench.py [NAME...] [--text=tinyshakespeare.txt] [--json] [--check]

With no name, every benchmark runs. docs/findings.md gives the main figures. The names:

    all_pairs  stargraph  step_vs_gpt  lean_bst_step  joint_bst_step  nextlat_step  step_vs_transformers
    muon_step  speedrun  loss_memory  time_to_loss  small_run  shared_cores  host_time
    parallel_speed  sharding_memory  gpu_configs  cuda_graphs  preparing  first_batch  loading  slow_rows
    cached_generation  batched_prompts  planning  speculative
"""

import json
import sys
import tempfile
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

from benchmarks import bars, data, runs, sampling, steps
from benchmarks.timing import Figure, Setup, Skipped
from nanobst import hardware
from nanobst.world import is_one_of_several

BENCHMARKS = {each.__name__: each for module in (steps, runs, data, sampling) for each in module.BENCHMARKS}


def main(argv: list[str]) -> None:
    names, options = read_command(Options, argv, __doc__)
    text = Path(options.text).expanduser().resolve() if options.text else None
    if unknown := [name for name in names if name not in BENCHMARKS]:
        raise UserError(f"there is no benchmark {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    if text and not text.is_file():
        raise UserError(f"there is no file {options.text}; check --text")
    if is_one_of_several():
        raise UserError("the benchmarks start the ranks that they need; drop torchrun")

    device, figures, skipped = hardware.claim_device(options.device), dict[str, Figure](), {}
    for name in names or BENCHMARKS:
        say(f"running {name}")
        torch.compiler.reset()
        try:
            with tempfile.TemporaryDirectory() as scratch:
                found = BENCHMARKS[name](Setup(device, text, Path(scratch), options.seeds, options.before))
        except Skipped as reason:
            say(f"{name} is left out: {reason}")
            found, skipped[name] = {}, str(reason)
        for label, figure in found.items():
            spread = f"  ({figure.spread[0]:.3g} to {figure.spread[1]:.3g})" if figure.spread else ""
            print(f"{label:39} {figure.value:8.3g}{spread}  {json.dumps(figure.details)}", flush=True)
        figures |= found

    chip, threads = hardware.device_name(device), torch.get_num_threads()
    say(f"on {chip}, {threads} threads, torch {torch.__version__}")
    if options.json:
        machine = dict(device=chip, threads=threads, torch=torch.__version__)
        values = {label: figure.value for label, figure in figures.items()}
        spreads = {label: figure.spread for label, figure in figures.items() if figure.spread}
        details = {label: figure.details for label, figure in figures.items()}
        print(json.dumps(values | dict(spread=spreads, details=details, skipped=skipped, hardware=machine)))
    left_out = [f"{name} was left out, since {reason}" for name, reason in skipped.items() if names]
    if options.check and (failures := bars.misses(figures) + left_out):
        raise UserError("; ".join(failures))


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
