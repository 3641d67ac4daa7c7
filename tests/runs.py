"""Start tiny training runs, in this process or as real ones, and read what they leave."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import torch

import train
from nanobst.checkpoint.metrics_file import read_rows
from nanobst.checkpoint.run_folder import checkpoints_in, newest_checkpoint
from nanobst.world import World

ROOT = Path(__file__).resolve().parent.parent
TINY = dict(
    n_layer=2, n_head=2, n_embd=16, mlp_width=24, block_size=16, batch_size=4, gradient_accumulation_steps=1,
    max_iters=10, warmup_iters=2, lr_decay_iters=20, learning_rate=1e-2, eval_interval=5, eval_iters=2,
    compile=False, device="cpu", dtype="float32",
)  # fmt: skip
# The torchrun command, which starts a second sooner if no garbage is collected.
TORCHRUN = "import gc; gc.disable(); from torch.distributed.run import main; gc.freeze(); main()"
EXAMPLES = {
    **{
        name: {"model": str(ROOT / f"examples/{name}.py")}
        for name in ("registers", "teacherless", "ema_teacher", "lora")
    },
    **{name: {"arch": str(ROOT / f"examples/arch_{name}.py")} for name in ("looped", "recurrent")},
}


def keys_for(folder, dataset, **keys):
    return TINY | {"out_dir": str(folder), "dataset": str(dataset)} | keys


def flags(folder, dataset, **keys):
    return [f"--{name}={value}" for name, value in keys_for(folder, dataset, **keys).items()]


def fit(folder, dataset, **keys):
    """Train in this process. Unlike flags, the keys may hold callbacks."""
    with ExitStack() as cleanup:
        return train.launch(keys_for(folder, dataset, **keys), World(torch.device("cpu")), cleanup)


def start(*arguments, ranks=1, launcher=("--standalone",), env=None, **options):
    torchrun = ["-c", TORCHRUN, *launcher, f"--nproc_per_node={ranks}"] if ranks > 1 else []
    command = [sys.executable, *torchrun, *map(str, arguments)]
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)} | (env or {})
    options = dict(cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) | options
    return subprocess.Popen(command, env=env, **options)


def finish(process, ok=True, timeout=400):
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.terminate()  # torchrun passes this on to its workers; SIGKILL would orphan them
        process.communicate(timeout=60)
        raise
    assert ok is None or (process.returncode == 0) == ok, f"{out}\n{err}"
    return out, err


def column(folder, name):
    return {int(row["step"]): float(row[name]) for row in read_rows(folder / "metrics.csv") if name in row}


def names(folder):
    return sorted(path.name for path in checkpoints_in(folder))


def assert_same_run(folder, other):
    """Bit for bit: the final weights, the optimizer and every logged loss."""
    ours, theirs = newest_checkpoint(folder), newest_checkpoint(other)
    assert ours.step == theirs.step
    torch.testing.assert_close(ours.model, theirs.model, rtol=0, atol=0)
    torch.testing.assert_close(ours.optimizer, theirs.optimizer, rtol=0, atol=0)
    expected = column(other, "train_loss")
    assert expected and {step: column(folder, "train_loss")[step] for step in expected} == expected
    assert column(folder, "val_loss").items() >= column(other, "val_loss").items()
    steps = [int(row["step"]) for row in read_rows(folder / "metrics.csv")]
    assert steps == sorted(set(steps))


class At:
    """A callback that calls `action` with the hook's arguments after the given steps."""

    def __init__(self, steps, action):
        self.steps, self.action = steps, action

    def on_train_batch_end(self, step, **arguments):
        if step in self.steps:
            self.action(step=step, **arguments)
