"""Write a live run to a checkpoint, in either format."""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import Tensor, nn

from nanobst.atomic import partial_path, publish
from nanobst.checkpoint import sharded
from nanobst.checkpoint.format import OptimizerState, Weights, write_file
from nanobst.errors import UserError
from nanobst.world import World, local, whole


def gather(tensors: dict[str, Tensor], world: World, copy: bool = False) -> Weights:
    """Whole CPU tensors on rank 0, nothing elsewhere. All ranks call it. Tied weights stay one tensor."""
    gathered: dict[int, Tensor] = {}
    for key, tensor in {id(tensor): tensor for tensor in tensors.values()}.items():
        tensor = whole(tensor.detach())
        if world.rank == 0:
            gathered[key] = tensor.to("cpu", copy=copy)
    return {name: gathered[id(tensor)] for name, tensor in tensors.items()} if world.rank == 0 else {}


class Saver:
    """Writes a copy of the run in the background, one at a time. `then` runs on rank 0 once that is safely on disk."""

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
        self.wait()
        self.saved_at = monotonic()
        broken = torch.stack([~local(p.detach()).sum().isfinite() for p in model.parameters()]).sum()
        if self.world.sum(broken).item():
            raise UserError(
                f"the weights at step {header['step']} are not finite and were not saved; "
                "lower learning_rate and use --init_from=resume"
            )
        if self.format == "sharded":
            tensors = {"model": model.state_dict(), "optimizer": optimizer}
            wait_for_shards = sharded.start_saving(partial_path(path), tensors, self.world.saving_group)
            self.pending = self.background.submit(self._finish_sharded, wait_for_shards, path, header, then)
            return
        weights = gather(model.state_dict(keep_vars=True), self.world, copy=True)
        optimizer = {name: gather(state, self.world, copy=True) for name, state in optimizer.items()}
        if self.world.rank == 0:
            contents = header | {"model": weights, "optimizer": optimizer}
            self.pending = self.background.submit(self._write_single, path, contents, then)

    def _write_single(self, path: Path, contents: dict[str, Any], then: Callable[[], None]) -> None:
        write_file(path, contents)
        then()

    def _finish_sharded(
        self,
        wait_for_shards: Callable[[], None],
        path: Path,
        header: dict[str, Any],
        then: Callable[[], None],
    ) -> None:
        try:
            wait_for_shards()
            if self.world.rank == 0:
                write_file(partial_path(path) / sharded.HEADER, header)
                sharded.write_checksums(partial_path(path))
        except OSError as error:
            shutil.rmtree(partial_path(path), ignore_errors=True)  # the disk may be full
            error.filename = str(path)
            raise
        if self.world.rank == 0:
            publish(partial_path(path), path)
            then()

    def check(self) -> None:
        """Raise the failure of a background save now, not at the next save."""
        if self.pending is not None and self.pending.done():
            self.wait()

    def close(self) -> None:
        """If the run is failing, its save is still finished, unless that would count on other ranks."""
        self.background.shutdown(wait=self.world.size == 1 or self.format == "single")

    def wait(self) -> None:
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.result()
