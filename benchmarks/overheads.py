"""What a step costs besides its matrix products: the optimizer, shared cores, and the host's work for several ranks."""

import json
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

import train
from benchmarks.steps import make_model
from benchmarks.timing import Figure, Setup, Skipped, median_of, race, run_python
from nanobst.checkpoint.metrics_file import read_rows
from nanobst.config import Config
from nanobst.overrides import read_overrides
from nanobst.paths import checkout_root
from nanobst.training.optimizers import build_optimizers, sort_parameters
from nanobst.training.startup import launch_config

UNSAVED = [
    "--save_last_checkpoint=False",
    "--save_best_checkpoint=False",
    "--print_samples=False",
    "--overwrite",
]
BRIEF = ["--eval_interval=0", "--eval_iters=1", "--log_interval=1", *UNSAVED]
# Each GPU config, and its forward passes a step on one of eight ranks.
GPU_CONFIGS = {"train_gpt2": 5, "tinystories_bst": 1, "stargraph": 1}
TINY = "--dataset=stargraph --n_embd=24 --batch_size=2 --compile=False --device=cpu --dtype=float32 --max_epochs=0"


def muon_step(setup: Setup) -> dict[str, Figure]:
    """torch's Muon always works in bfloat16, which a CPU without those instructions emulates."""
    keys = read_overrides(Config, [str(checkout_root() / "config/stargraph_cpu.py")])
    config = replace(Config(**keys), file_keys=None, vocab_size=17, eos_id=16, compile=False)
    model = make_model(config, setup.device)
    hidden, *others = sort_parameters(model, config)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    ours = build_optimizers(model, config)
    theirs = [
        torch.optim.Muon(hidden, 3e-3, momentum=config.muon_momentum, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([p for group in others for p in group], fused=True),
    ]
    figure = race(lambda: [o.step() for o in theirs], lambda: [o.step() for o in ours], rounds=15, warmup=2)
    return {"muon_step_speedup": figure}


def shared_cores(setup: Setup) -> dict[str, Figure]:
    def step_seconds() -> float:
        flags = [f"--out_dir={setup.scratch}", "--max_iters=30", "--device=cpu", *BRIEF]
        run_python("train.py", "config/stargraph_cpu.py", *flags)
        rows = read_rows(setup.scratch / "metrics.csv")
        return (float(rows[-1]["seconds"]) - float(rows[5]["seconds"])) / (len(rows) - 6)

    def beside_a_busy_process() -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                return step_seconds()
            finally:
                busy.kill()

    rounds = [(beside_a_busy_process(), step_seconds()) for _ in range(3)]
    alone = statistics.median(seconds for _, seconds in rounds)
    return {"shared_cores_slowdown": median_of([a / b for a, b in rounds], alone_seconds=alone)}


def host_time(setup: Setup) -> dict[str, Figure]:
    """The training thread's CPU time for a step, on two ranks over one process with a rank's share of the rows.

    The models have the GPU configs' depth and a tiny width, so that this time is Python's.
    """
    if not torch.distributed.is_gloo_available():
        raise Skipped("it needs gloo")

    def seconds(ranks: int) -> dict[str, float]:
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
        output = run_python(*launcher, "-m", "benchmarks.overheads", setup.scratch)
        return json.loads(output.splitlines()[-1])

    rounds = [(seconds(2), seconds(1)) for _ in range(3)]
    return {
        f"host_time_{name}": median_of(
            [two[name] / one[name] for two, one in rounds],
            one_process_seconds=statistics.median(one[name] for _, one in rounds),
        )
        for name in GPU_CONFIGS
    }


def _report_host_seconds(folder: str) -> None:
    torch.set_num_threads(1)
    world, found = train.join_ranks(launch_config({"device": "cpu"})), {}
    clock: list[float] = []

    class Clock:
        def on_train_batch_end(self, **_: Any) -> None:
            clock.append(time.thread_time())

    for name, passes in GPU_CONFIGS.items():
        flags = [
            f"config/{name}.py",
            *TINY.split(),
            *BRIEF,
            f"--out_dir={folder}",
            "--vocab_size=0",
            "--n_head=2",
        ]
        flags += [
            f"--gradient_accumulation_steps={passes * world.size}",
            "--max_iters=25",
            "--bst_head_width=24",
        ]
        with ExitStack() as cleanup:
            train.launch(read_overrides(Config, flags) | {"callbacks": [Clock()]}, world, cleanup)
        found[name] = statistics.median(b - a for a, b in zip(clock[-20:], clock[-19:], strict=False))
    world.leave()
    if world.rank == 0:
        print(json.dumps(found))


if __name__ == "__main__":
    _report_host_seconds(sys.argv[1])
