"""Tensors in a folder that all ranks write together, through torch.distributed.checkpoint.

torch's own reader unpickles the folder's `.metadata` freely, and so runs whatever code it holds. Ours loads that
file's classes as inert stand-ins, and takes from them only the shapes and places of tensors.
"""

import errno
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

from nanobst.errors import UserError, first_line

_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
# How a tensor's layout, an enum (in Python 3.11.2) and the folder's first path are pickled.
_OTHER_NAMES = ("_get_layout", "getattr", "PosixPath", "WindowsPath")
# How torch.save words an OSError.
_FAILED_WRITE = ("unexpected pos", "file write failed", "failed writing file")


def start_saving(
    folder: Path, tensors: dict[str, Tensor], group: dist.ProcessGroup | None
) -> Callable[[], None]:
    """Copy this rank's shards and write them in the background. The result waits for all ranks' writes."""
    with _plain_errors(folder):
        # Copying ahead would happen on a new thread, where every rank's device is GPU 0.
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        future: Any = dcp.async_save(
            tensors, storage_writer=writer, process_group=group, no_dist=group is None
        )
    return _plain_errors(folder)(future.result)


class ShardReader(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with open(folder / ".metadata", "rb") as file:
            try:
                saved = _Unpickler(file).load().state
                self.tensors = {name: _tensor(x.state) for name, x in saved["state_dict_metadata"].items()}
                self.places = {
                    MetadataIndex(index.state["fqn"], index.state["offset"]): _place(place.state)
                    for index, place in saved["storage_data"].items()
                }
            except Exception as error:  # a damaged pickle can raise nearly anything
                raise UserError(
                    f"{file.name} is damaged, or not a plain list of tensors ({first_line(error)}); use another copy"
                ) from None

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return dcp.Metadata(dict(self.tensors), storage_data=self.places)

    def section(self, section: str) -> dict[str, dcp.TensorStorageMetadata]:
        """The sizes and dtypes of the model's tensors, or of the optimizer's."""
        prefix = f"{section}/"
        return {name.removeprefix(prefix): x for name, x in self.tensors.items() if name.startswith(prefix)}

    def read_into(self, section: str, targets: dict[str, Tensor], alone: bool = False) -> None:
        """Each rank reads just the pieces that it holds, whichever ranks wrote them."""
        if targets:
            with _plain_errors(self.path):
                named = {f"{section}/{name}": target for name, target in targets.items()}
                dcp.load(named, storage_reader=self, no_dist=alone or not dist.is_initialized())

    def read_whole(self, section: str) -> dict[str, Tensor]:
        saved = self.section(section)
        whole = {name: torch.empty(x.size, dtype=x.properties.dtype) for name, x in saved.items()}
        self.read_into(section, whole, alone=True)
        return whole


class _StandIn:
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        if module in _MODULES or name in _OTHER_NAMES:
            # A new class each time, since a pickle can alter the one that it gets.
            return type(name, (_StandIn,), {})
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _tensor(saved: dict[str, Any]) -> dcp.TensorStorageMetadata:
    chunks = [dcp.ChunkStorageMetadata(x.state["offsets"], x.state["sizes"]) for x in saved["chunks"]]
    properties = TensorProperties(dtype=saved["properties"].state[0])
    return dcp.TensorStorageMetadata(properties, saved["size"], chunks)


def _place(saved: dict[str, Any]) -> _StorageInfo:
    if Path(file := saved["relative_path"]).name != file:
        raise ValueError(f"{file} is outside the folder")
    return _StorageInfo(file, saved["offset"], saved["length"])


@contextmanager
def _plain_errors(folder: object) -> Iterator[None]:
    """The library wraps the exception of each rank that failed in one of its own."""
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    try:
        yield
    except dcp.CheckpointException as failure:
        error = next(iter(failure.failures.values()))[0]
        if isinstance(error, pickle.UnpicklingError):  # torch reads each tensor with weights_only=True
            error = UserError(f"{folder} is not plain tensors, so loading could run code; use another copy")
        elif any(sign in str(error) for sign in _FAILED_WRITE):
            error = OSError(errno.EIO, "the write failed, as on a full disk")
        raise error from None
