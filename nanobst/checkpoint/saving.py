"""Write a live run to a checkpoint, in either format, while training goes on."""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import nn

from nanobst.atomic import partial_path, publish
from nanobst.checkpoint.format import OptimizerState, Weights, finish_folder, flatten, write_file
from nanobst.errors import UserError
from nanobst.world import World, local, whole


def gather(tensors: Weights, world: World, copy: bool = False) -> Weights:
    """Whole CPU tensors on rank 0, nothing elsewhere. All ranks call it. Tied weights stay one tensor."""
    gathered = {}
    for key, tensor in {id(tensor): tensor for tensor in tensors.values()}.items():
        tensor = whole(tensor.detach())
        if world.rank == 0:
            gathered[key] = tensor.to("cpu", copy=copy)
    return {name: gathered[id(tensor)] for name, tensor in tensors.items()} if world.rank == 0 else {}


class Saver:
    """Copies the run, and writes the copy on another thread, one save at a time."""

    def __init__(self, checkpoint_format: str, world: World) -> None:
        self.format, self.world = checkpoint_format, world
        self.background = ThreadPoolExecutor(1)
        self.pending: Future | None = None
        self.saved_at = monotonic()

    @property
    def minutes_since_save(self) -> float:
        return (monotonic() - self.saved_at) / 60

    def save(
        self,
        path: Path,
        header: dict[str, Any],
        model: nn.Module,
        optimizer: OptimizerState,
        then: Callable[[], None],
    ) -> None:
        """All ranks call it. `then` runs on rank 0, once the checkpoint is safely on disk."""
        self.wait()
        self.saved_at = monotonic()
        broken = torch.stack([~local(p.detach()).sum().isfinite() for p in model.parameters()]).sum()
        if self.world.sum(broken).item():
            raise UserError(
                f"the weights at step {header['step']} are not finite and were not saved; "
                "lower learning_rate and use --init_from=resume"
            )
        snapshot = _snapshot_shards if self.format == "sharded" else _snapshot_whole
        write = snapshot(path, header, model.state_dict(keep_vars=True), optimizer, self.world)

        def finish() -> None:
            write()
            if self.world.rank == 0:
                then()

        self.pending = self.background.submit(finish)

    def check(self) -> None:
        """Raise the failure of a background save now, not at the next save."""
        if self.pending is not None and self.pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        """If the run is failing, its save is still finished, unless that would count on other ranks."""
        self.background.shutdown(wait=self.world.size == 1 or self.format == "single")


def _snapshot_whole(
    path: Path, header: dict[str, Any], weights: Weights, optimizer: OptimizerState, world: World
) -> Callable[[], None]:
    weights = gather(weights, world, copy=True)
    optimizer = {name: gather(state, world, copy=True) for name, state in optimizer.items()}
    contents = header | {"model": weights, "optimizer": optimizer}
    return lambda: write_file(path, contents) if world.rank == 0 else None


def _snapshot_shards(
    path: Path, header: dict[str, Any], weights: Weights, optimizer: OptimizerState, world: World
) -> Callable[[], None]:
    from nanobst.checkpoint.sharded import start_saving  # torch.distributed.checkpoint is slow to import

    tensors = {name: x.detach() for name, x in flatten({"model": weights, "optimizer": optimizer}).items()}
    folder = partial_path(path)
    wait_for_shards = start_saving(folder, tensors, world.saving_group)

    def write() -> None:
        try:
            wait_for_shards()
            if world.rank == 0:
                finish_folder(folder, header)
                publish(folder, path)
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)  # the disk may be full
            error.filename = str(path)
            raise

    return write
