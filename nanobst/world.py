"""This process's place among the ranks, and the few things that ranks tell each other."""

import math
import os
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from nanobst.config import Config
from nanobst.errors import UserError

Result = TypeVar("Result")
Model = TypeVar("Model", bound=torch.nn.Module)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    host_group: dist.ProcessGroup | None = None  # gloo, for CPU tensors and Python values
    saving_group: dist.ProcessGroup | None = None  # a background save must not share a group with training

    @staticmethod
    def of_process_group(device: torch.device, timeout: timedelta | None = None) -> "World":
        """Call it once `dist.init_process_group` has run."""
        groups = [dist.new_group(backend="gloo", timeout=timeout) for _ in range(2)]
        return World(device, dist.get_rank(), dist.get_world_size(), groups[0], groups[1])

    def leave(self) -> None:
        if self.size > 1:
            dist.barrier(self.host_group)
            dist.destroy_process_group()

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up over the ranks, in place. On a GPU the host does not wait for it."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.host_group if tensor.is_cpu else None)
        return tensor

    def sum_each(self, scalars: dict[str, Tensor]) -> dict[str, Tensor]:
        """`sum` for named scalars, in one collective. Every rank must bring the same names."""
        if self.size == 1 or not scalars:
            return dict(scalars)
        names = sorted(scalars)
        summed = dict(zip(names, self.sum(torch.stack([scalars[name] for name in names])), strict=True))
        return {name: summed[name] for name in scalars}

    def sum_counts(self, counts: Mapping[str, int]) -> dict[str, Tensor]:
        """`sum_each` for the host's numbers. The totals stay on the device, so that nothing waits for them."""
        exact = torch.float32 if self.device.type == "mps" else torch.float64
        values = torch.tensor(list(map(float, counts.values())), dtype=exact)
        values = values.to(self.device, non_blocking=self.device.type == "cuda")
        return self.sum_each(dict(zip(counts, values, strict=True)))

    def broadcast(self, value: Result) -> Result:
        """Rank 0's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0, group=self.host_group)
        return values[0]

    def from_rank_0(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Run `function` on rank 0 alone. Every rank gets its result, or its complaint."""
        outcome: Any = None
        try:
            outcome = function(*arguments) if self.rank == 0 else None
        except (UserError, OSError) as error:
            outcome = error
        if isinstance(outcome := self.broadcast(outcome), Exception):
            raise outcome
        return outcome

    def build_in_turns(self, build: Callable[[], Model], host_bytes: float) -> Model:
        """Rank 0 builds first and so learns the model's size. Then a node's ranks build, as many at once as fit.

        `host_bytes` is a rank's share of its node's memory. `build` must need no other rank.
        """
        built: list[Model] = []

        def count_turns() -> int:
            built.append(build())
            size = sum(tensor.numel() * tensor.element_size() for tensor in built[0].state_dict().values())
            return max(1, math.ceil(2 * size / host_bytes))  # twice, for the copies that building makes

        turns = min(self.from_rank_0(count_turns), self.size)
        for turn in range(turns if self.size > 1 else 0):
            if self.rank > 0 and int(os.environ.get("LOCAL_RANK", self.rank)) % turns == turn:
                built.append(build())
            dist.barrier(self.host_group)
        return built[0]


def is_one_of_several() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def backend_for(name: str, device: torch.device) -> str:
    if name == "nccl" and device.type != "cuda":
        raise UserError("backend=nccl needs CUDA GPUs; leave backend at auto")
    return name if name != "auto" else "nccl" if device.type == "cuda" else "gloo"


def rendezvous() -> dict[str, Any]:
    """Meet torchrun's other processes. Gives the arguments for `dist.init_process_group`."""
    store, rank, size = next(dist.rendezvous("env://"))
    return {"store": unused_part(store, rank, size), "rank": rank, "world_size": size}


def unused_part(store: dist.Store, rank: int, size: int) -> dist.Store:
    """torchrun keeps its store through restarts, dead workers' addresses included. Agree on a new prefix.

    Nodes count restarts differently, so each rank draws a ticket and rank 0 answers it with the prefix.
    """
    store.delete_key("exception_dump")  # NCCL leaves this outside any prefix, and workers that see it abort
    if rank > 0:
        prefix = store.get(f"answer/{store.add('tickets', 1)}").decode()
        store.add(f"{prefix}/joined", 1)
    else:
        prefix, answered = uuid.uuid4().hex, 0
        while store.add(f"{prefix}/joined", 0) < size - 1:
            while answered < store.add("tickets", 0):
                answered += 1
                store.set(f"answer/{answered}", prefix)
            time.sleep(0.01)
    return dist.PrefixStore(prefix, store)


def limit_waits(groups: list[dist.ProcessGroup], seconds: float) -> None:
    """A new group does not inherit the timeout of the first."""
    for group in groups:
        if dist.get_backend(group) in ("gloo", "nccl"):
            group.set_timeout(timedelta(seconds=seconds))


def choose_parallelism(config: Config, world: World, node_size: int = 0) -> tuple[str, int]:
    """ddp, fsdp, hsdp or single, and how many ranks share one copy of the model. An unsettled auto shards."""
    if world.size == 1:
        return "single", 1
    if config.parallel in ("ddp", "fsdp"):
        return config.parallel, 1 if config.parallel == "ddp" else world.size
    shard_size = config.shard_size or node_size or int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
    if world.size % shard_size:
        raise UserError(
            f"shard_size={shard_size} does not divide the {world.size} ranks; choose one that does"
        )
    return "fsdp" if config.parallel == "auto" and shard_size == world.size else "hsdp", shard_size


def whole(tensor: Tensor) -> Tensor:
    """A tensor with all its shards. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def fill(target: Tensor, source: Tensor) -> None:
    """Copy this rank's part of the whole tensor `source` into `target`, with no communication."""
    if isinstance(target, DTensor):
        source = distribute_tensor(source, target.device_mesh, target.placements, src_data_rank=None)
    local(target).copy_(local(source))
