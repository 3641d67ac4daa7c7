"""Checkpoints as folders that all ranks write together, through torch.distributed.checkpoint."""

import errno
import json
import pickle
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nanobst.atomic import write_text
from nanobst.errors import UserError
from nanobst.world import fill

HEADER = "header.pt"  # the config, tokenizer and loop state
CHECKSUMS = "checksums.json"
_FAILED_WRITE = ("unexpected pos", "file write failed", "failed writing file")


@contextmanager
def _library() -> Iterator[Any]:
    """torch.distributed.checkpoint, imported late because that is slow, and with its failures unwrapped."""
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    try:
        yield dcp
    except dcp.CheckpointException as failure:  # it holds each failed rank's own exception
        error = next(iter(failure.failures.values()))[0]
        if isinstance(error, RuntimeError) and any(sign in str(error) for sign in _FAILED_WRITE):
            # torch.save buries the OSError, and its context does not travel between ranks.
            buried = error.__context__
            error = (
                buried
                if isinstance(buried, OSError)
                else OSError(errno.EIO, "the write failed, as on a full disk")
            )
        raise error from None


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Tensor]:
    """Keys such as model/lm_head.weight and optimizer/lm_head.weight/exp_avg."""
    flat: dict[str, Tensor] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}/") if isinstance(value, dict) else {prefix + name: value}
    return flat


def start_saving(
    folder: Path, tensors: dict[str, Any], group: dist.ProcessGroup | None
) -> Callable[[], None]:
    """Snapshot this rank's shards and write them in the background. The result waits for all ranks' writes."""
    with _library() as dcp:
        # Copying ahead would happen on a new thread, where every rank's device is GPU 0.
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        future = dcp.async_save(
            flatten(tensors), storage_writer=writer, process_group=group, no_dist=group is None
        )

    def wait() -> None:
        with _library():
            future.result()

    return wait


def _checksum(path: Path) -> int:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def write_checksums(folder: Path) -> None:
    write_text(folder / CHECKSUMS, json.dumps({path.name: _checksum(path) for path in folder.iterdir()}))


def verify(folder: Path) -> None:
    for name, expected in json.loads((folder / CHECKSUMS).read_bytes()).items():
        if _checksum(folder / Path(name).name) != expected:
            raise ValueError(f"wrong checksum of {name}")
    _reader(folder)


def _reader(folder: Path) -> Any:
    from nanobst.checkpoint.shard_index import Reader  # it imports the library

    return Reader(folder)


def _load(reader: Any, targets: dict[str, Tensor], alone: bool) -> None:
    try:
        with _library() as dcp:
            dcp.load(targets, storage_reader=reader, no_dist=alone)
    except pickle.UnpicklingError:  # torch reads each tensor with weights_only=True
        raise UserError(
            f"{reader.path} is not plain tensors, and loading it could run code; use another copy"
        ) from None


def shapes(folder: Path, section: str) -> dict[str, tuple[int, ...]]:
    saved, prefix = _reader(folder).tensors, f"{section}/"
    return {name.removeprefix(prefix): tuple(saved[name].size) for name in saved if name.startswith(prefix)}


def load_into(folder: Path, tensors: dict[str, Any]) -> None:
    """Each rank reads just the pieces that it holds, whichever ranks wrote them."""
    reader = _reader(folder)
    saved = reader.tensors
    targets = {name: tensor for name, tensor in flatten(tensors).items() if name in saved}
    if not targets:
        return
    cropped = {
        name: torch.empty(saved[name].size) for name, t in targets.items() if t.shape != saved[name].size
    }
    _load(reader, targets | cropped, alone=not dist.is_initialized())
    for name, table in cropped.items():
        fill(targets[name], table[: len(targets[name])])


def read_section(folder: Path, section: str) -> dict[str, Any]:
    """The whole model or the whole optimizer state, in this process alone."""
    reader = _reader(folder)
    flat = {
        name: torch.empty(saved.size, dtype=saved.properties.dtype)
        for name, saved in reader.tensors.items()
        if name.startswith(f"{section}/")
    }
    if flat:
        _load(reader, flat, alone=True)
    tree: dict[str, Any] = {}
    for name, tensor in flat.items():
        _, *parent, leaf = name.split("/")
        (tree.setdefault(parent[0], {}) if parent else tree)[leaf] = tensor
    return tree
