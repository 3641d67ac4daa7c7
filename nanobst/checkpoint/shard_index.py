"""Read a sharded checkpoint without running code from it.

torch's own reader unpickles `.metadata` freely, and likewise each entry that this file calls bytes. Here its classes
are loaded as inert stand-ins, from which only the tensors' shapes and places are taken.
"""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from nanobst.errors import UserError, first_line

_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
# How a tensor's layout, an enum (in Python 3.11.2) and the folder's first path are pickled.
_OTHER_NAMES = ("_get_layout", "getattr", "PosixPath", "WindowsPath")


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
            return type(
                name, (_StandIn,), {}
            )  # a new class each time, since a pickle can alter the one it gets
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _tensor(saved: dict[str, Any]) -> TensorStorageMetadata:
    chunks = [ChunkStorageMetadata(chunk.state["offsets"], chunk.state["sizes"]) for chunk in saved["chunks"]]
    return TensorStorageMetadata(TensorProperties(dtype=saved["properties"].state[0]), saved["size"], chunks)


def _place(saved: dict[str, Any]) -> _StorageInfo:
    if Path(file := saved["relative_path"]).name != file:
        raise ValueError(f"{file} is outside the folder")
    return _StorageInfo(file, saved["offset"], saved["length"])


class Reader(FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with open(folder / ".metadata", "rb") as file:
            try:
                saved = _Unpickler(file).load().state
                tensors = {name: _tensor(entry.state) for name, entry in saved["state_dict_metadata"].items()}
                places = {
                    MetadataIndex(index.state["fqn"], index.state["offset"]): _place(place.state)
                    for index, place in saved["storage_data"].items()
                }
            except Exception as error:  # a damaged pickle can raise nearly anything
                raise UserError(
                    f"{file.name} is damaged, or not a plain list of tensors ({first_line(error)}); use another copy"
                ) from None
        self.tensors: dict[str, Any] = tensors
        self.places = places

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return Metadata(self.tensors, storage_data=self.places)
