"""The checkpoint format: one file for torch.load, or a folder of shards. docs/checkpoints.md describes both."""

import functools
import json
import math
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanobst import upgrade
from nanobst.atomic import atomic_file
from nanobst.checkpoint import sharded
from nanobst.config import Config
from nanobst.disk_cache import digest
from nanobst.errors import UserError, first_line
from nanobst.saved_config import without_code
from nanobst.tokenizer.kinds import Tokenizer, tokenizer_from_state
from nanobst.tokenizer.model_files import refuse_stand_in
from nanobst.world import fill

FORMAT_VERSION = 2
REMAP_AFTER_BYTES = 1 << 26

Weights = dict[str, Tensor]
OptimizerState = dict[str, dict[str, Tensor]]  # parameter name -> exp_avg and so on


class NewerFormat(UserError):
    """Not damage, so never a reason to fall back to an older checkpoint."""


class Checkpoint:
    """A model with all that is needed to use it and, if `optimizer` and `loop` are there, to resume it."""

    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer,
        model: Weights,
        step: int = 0,
        optimizer: OptimizerState | None = None,
        loop: dict[str, Any] | None = None,
        path: Path | None = None,  # if set, tensors that are not given are read from here when asked for
    ) -> None:
        self.config, self.tokenizer, self.step = without_code(config), tokenizer, step
        self.loop, self.path = loop or {}, path
        self._held: dict[str, Any] = {"model": model, "optimizer": optimizer or {}}

    def _section(self, name: str) -> dict[str, Any]:
        if self.path is None or self._held.get(name):
            return self._held[name]
        if is_sharded(self.path):
            return sharded.read_section(self.path, name)
        return load_file(self.path, verify=False).get(name, {})

    def hold_weights(self) -> None:
        """Keep the weights at hand, since a live run may delete the file. A single file is held in any case."""
        self._held["model"] = self._section("model")

    def shapes(self, section: str = "model") -> dict[str, tuple[int, ...]]:
        """Of the saved tensors, without reading them."""
        if self.path is not None and not self._held.get(section) and is_sharded(self.path):
            return sharded.shapes(self.path, section)
        return {name: tuple(tensor.shape) for name, tensor in sharded.flatten(self._section(section)).items()}

    def fingerprint(self) -> str:
        """Tells other weights, wherever the file lies. The checksums that our own files hold spare reading them."""
        if self.path is not None and is_sharded(self.path):
            with suppress(OSError):  # a live run has just deleted it
                return digest(sorted(json.loads((self.path / sharded.CHECKSUMS).read_bytes()).items()))
        elif self.path is not None:
            with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(self.path) as archive:
                return digest([entry.CRC for entry in archive.infolist() if "/data/" in entry.filename])
        as_bytes = (tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in self.model.values())
        return digest([zlib.crc32(tensor.numpy().data) for tensor in as_bytes])

    @functools.cached_property
    def model(self) -> Weights:
        return self._section("model")

    @functools.cached_property
    def optimizer(self) -> OptimizerState:
        return self._section("optimizer")

    def load_into(self, model: Weights, optimizer: OptimizerState) -> None:
        """Fill live tensors, sharded or not. Rows beyond a table's end (cropped positions) are dropped.

        Weights that the checkpoint lacks keep their values: `models.check_tensors` is what refuses those.
        """
        missing = sharded.flatten(optimizer).keys() - (self.shapes("optimizer") if optimizer else {}).keys()
        if missing and self.path is not None:  # an imported model may come without its optimizer
            raise UserError(
                f"{self.path} lacks the optimizer's {min(missing)}, so it cannot be resumed exactly; use another "
                f"copy, or start a new run from its weights with --init_from={self.path}"
            )
        for section, targets in ("model", model), ("optimizer", optimizer):
            if targets and self.path is not None and not self._held.get(section) and is_sharded(self.path):
                sharded.load_into(self.path, {section: targets})
            else:
                self._fill(section, targets)

    def _mapped_anew(self, section: str) -> dict[str, Any]:
        """Mapped pages count as our memory until their map is dropped, which that of `_held` never is."""
        if self.path is not None and self.path.is_file():
            with suppress(UserError):  # a live run has just deleted it
                return load_file(self.path, verify=False).get(section, {})
        return self._section(section)

    def _fill(self, section: str, targets: dict[str, Any]) -> None:
        saved: Weights = {}
        touched = math.inf
        for name, target in sharded.flatten(targets).items():
            if touched > REMAP_AFTER_BYTES:
                saved, touched = sharded.flatten(self._mapped_anew(section)), 0
            if name in saved:  # a warm start leaves some weights at their initial values
                cropped = name.endswith("position_embedding.weight")
                fill(target, saved[name][: len(target)] if cropped else saved[name])
                touched += saved[name].nbytes


def make_header(config: Config, tokenizer: Tokenizer, step: int, loop: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's contents, but for the tensors."""
    return {
        "format_version": FORMAT_VERSION,
        "step": step,
        "config": config.to_dict(),
        "tokenizer": tokenizer.state(),
        "loop": loop,
        "random": {"seed": config.seed, "step": step},  # every generator is seeded from these at each step
    }


def write_file(path: Path, contents: dict[str, Any]) -> None:
    with atomic_file(path) as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # torch buries a full disk under a complaint of its own
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def write_weights(path: Path | str, checkpoint: Checkpoint) -> None:
    """A single file with no optimizer: enough to sample from or to fine-tune."""
    header = make_header(checkpoint.config, checkpoint.tokenizer, checkpoint.step, {})
    write_file(Path(path), header | {"model": checkpoint.model})


def is_sharded(path: Path | str) -> bool:
    return any((Path(path) / name).is_file() for name in (sharded.HEADER, sharded.CHECKSUMS, ".metadata"))


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError, PermissionError):
        raise
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is not plain tensors and values, and loading it could run code; use another file"
        ) from None
    except Exception as error:  # broken bytes can surface as nearly any exception
        raise UserError(
            f"{path} is damaged, cut off or not a checkpoint ({first_line(error)}); use another copy"
        ) from None


def load_file(path: Path | str, verify: bool = True) -> Any:
    """Map a torch.save file without running any code from it. `verify` first checks each record's CRC."""
    path = Path(path)
    if not path.is_file():
        raise UserError(f"there is no checkpoint {path}; check the path")
    refuse_stand_in(path)
    with _naming_damage(path):
        with open(path, "rb") as file:
            is_zip = file.read(2) != b"\x80\x02"  # torch before 1.6 wrote bare pickles
        if is_zip and verify:
            with zipfile.ZipFile(path) as archive:
                if record := archive.testzip():
                    raise ValueError(f"wrong checksum in {record}")
        with open(path, "rb") as file:  # torch can open, and so map, only a path that is valid UTF-8
            can_map = is_zip and not any("\ud800" <= char <= "\udfff" for char in str(path))
            return torch.load(path if can_map else file, map_location="cpu", weights_only=True, mmap=can_map)


def read_header(path: Path, verify: bool) -> dict[str, Any]:
    if verify and path.is_dir():
        with _naming_damage(path):
            sharded.verify(path)
    header = load_file(path / sharded.HEADER if path.is_dir() else path, verify)
    if not isinstance(header, dict) or not isinstance(header.get("format_version"), int):
        raise UserError(
            f"{path} is not a nanoBST checkpoint; --init_from=PATH starts from other projects' weights"
        )
    if header["format_version"] > FORMAT_VERSION:
        raise NewerFormat(f"{path} has format {header['format_version']}, newer than this nanoBST; update it")
    return header


def read_checkpoint(path: Path | str, verify: bool = True) -> Checkpoint:
    path = Path(path)
    header = read_header(path, verify)
    with _naming_damage(path):
        header = upgrade.checkpoint(header)
        config, tokenizer = _saved_config(header["config"], path), tokenizer_from_state(header["tokenizer"])
        # A single file's tensors are mapped, which costs no memory and outlives the file's name.
        weights, optimizer = header.get("model", {}), header.get("optimizer")
        return Checkpoint(config, tokenizer, weights, header["step"], optimizer, header["loop"], path)


def _saved_config(saved: dict[str, Any], path: Path) -> Config:
    if unknown := sorted(saved.keys() - {spec.name for spec in fields(Config)}):
        raise NewerFormat(
            f"{path} has the config key {', '.join(unknown)}, which this nanoBST lacks; use the code that wrote "
            "it, or add the key to Config in nanobst/config.py"
        )
    try:
        return Config(**saved)
    except UserError as error:
        raise NewerFormat(
            f"{path} has a setting that this nanoBST refuses ({error}); use the code that wrote it"
        ) from None
