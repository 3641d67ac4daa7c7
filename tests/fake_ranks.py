"""Be rank 0 of many in this one process, with collectives that move nothing, and watch a real training step.

`PYTHONPATH=. python tests/fake_ranks.py` measures accumulation with 1.4B parameters on 64 ranks. It takes 13 GB.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import train
from nanobst.config import Config
from nanobst.data.feed import passes_and_rows
from nanobst.memory.costs import Costs, sample_inputs
from nanobst.training.optimizers import build_optimizers
from nanobst.training.progress import Progress
from nanobst.world import World

# Every objective, at 8, 64 and 512 ranks.
MODELS = {
    "gpt": {},
    "bst": {"model": "bst"},
    "joint_bst": {"model": "joint_bst", "bst_backward_layers": 1, "bst_told_gaps": 4},
    "nextlat": {"model": "nextlat"},
    "mtp": {"model": "mtp", "file_keys": {"mtp_heads": "parallel"}},
    "diffusion": {"model": "diffusion"},
}
LAYOUTS = {
    8: dict(parallel="fsdp", shard_size=8, reshard=False),
    64: dict(parallel="fsdp", shard_size=64, reshard=True),
    512: dict(parallel="hsdp", shard_size=8, reshard=True),
}
COLLECTIVES = {"_allgather_base_": "all_gather", "_reduce_scatter_base_": "reduce_scatter"}


@contextmanager
def fake_world(ranks):
    if ranks == 1:
        yield World(torch.device("cpu"))
        return
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield World(torch.device("cpu"), 0, ranks)
    finally:
        dist.destroy_process_group()


class AnyUpdate(Progress):
    """Fake collectives leave rubbish in the gradients."""

    def accept_update(self, *_, **__):
        return True


def prepared_step(config, world, dtype=torch.float32):
    """The model as train.py builds it, and a function that runs train.py's step on it."""
    model, wrapped = train.build(config, world, dtype)
    passes, rows = passes_and_rows(config.sequences_per_step, config.batch_size, world.size)
    inputs = [sample_inputs(model, rows, config.block_size) for _ in range(passes)]
    parts = dict(
        model=model, wrapped=wrapped, optimizers=build_optimizers(model, config), progress=AnyUpdate()
    )
    saver = SimpleNamespace(minutes_since_save=0)
    run = SimpleNamespace(config=config, world=world, dtype=dtype, wants_to_stop=bool, saver=saver, **parts)
    return model, lambda: (train.train_step(run, inputs), model.zero_grad())


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back as plain tensors
        name = function.overloadpacket.__name__
        self.counts[COLLECTIVES.get(name, name)] += 1
        return function(*args, **(kwargs or {}))


def allocator_peak(function):
    """The most bytes that torch's CPU allocator has out at once during the call, by the profiler's records."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def accumulation_peaks(config):
    """A rank's peak bytes among 64, beyond weights and optimizer: with one pass, and with two in both ways."""

    def peak(passes, reshard):
        keys = dict(parallel="fsdp", gradient_accumulation_steps=64 * passes, reshard=reshard)
        with fake_world(64) as world:
            return allocator_peak(prepared_step(replace(config, **keys), world)[1])

    return peak(1, reshard=True), peak(2, reshard=True), peak(2, reshard=False)


if __name__ == "__main__":
    sizes = dict(n_layer=24, n_embd=2048, n_head=16, vocab_size=50304, block_size=8, batch_size=1)
    large = Config(**sizes, eos_id=0, compile=False)
    state = 12 * Costs(large, torch.float32, False).parameters / 64  # weights, and AdamW's two moments
    one, resharded, whole = (state + peak for peak in accumulation_peaks(large))
    print(
        f"one pass {one / 1e9:.2f} GB; two {resharded / one:.2f} times that, or {whole / one:.2f} with reshard=False"
    )
