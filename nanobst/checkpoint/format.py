"""The checkpoint format: one file for torch.load, or a folder of shards. docs/checkpoints.md describes both."""

import json
import math
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanobst import upgrade
from nanobst.atomic import atomic_file, write_text
from nanobst.config import Config
from nanobst.disk_cache import digest
from nanobst.errors import UserError, first_line
from nanobst.saved_config import without_code
from nanobst.tokenizer.kinds import Tokenizer, tokenizer_from_state
from nanobst.tokenizer.model_files import refuse_stand_in
from nanobst.world import fill

FORMAT_VERSION = 2
HEADER, CHECKSUMS = "header.pt", "checksums.json"  # what a folder holds beside its shards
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
        path: Path | None = None,  # only a checkpoint in our own format has one
    ) -> None:
        self.config, self.tokenizer, self.step = without_code(config), tokenizer, step
        self.model, self.optimizer, self.loop, self.path = model, optimizer or {}, loop or {}, path

    def shapes(self, section: str = "model") -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in flatten(getattr(self, section)).items()}

    def hold_weights(self) -> Weights:
        """Have them at hand, since a live run may delete the checkpoint."""
        return self.model

    def fingerprint(self) -> str:
        """Tells other weights, wherever the file lies. The checksums in our own files spare reading them."""
        if self.path is not None:
            with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(self.path) as archive:
                return digest([entry.CRC for entry in archive.infolist() if "/data/" in entry.filename])
        as_bytes = (tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in self.model.values())
        return digest([zlib.crc32(tensor.numpy().data) for tensor in as_bytes])

    def load_into(self, model: Weights, optimizer: OptimizerState) -> None:
        """Fill live tensors, sharded or not. Weights that the checkpoint lacks keep their values."""
        missing = flatten(optimizer).keys() - self.shapes("optimizer").keys() if optimizer else None
        if missing and self.path is not None:  # an imported model may come without its optimizer
            raise UserError(
                f"{self.path} lacks the optimizer's {min(missing)}, so it cannot be resumed exactly; use another "
                f"copy, or start a new run from its weights with --init_from={self.path}"
            )
        self._fill("model", model)
        self._fill("optimizer", flatten(optimizer))

    def _fill(self, section: str, targets: Weights) -> None:
        saved, touched = flatten(getattr(self, section)), math.inf
        for name in filter(saved.__contains__, targets):
            # Pages of a map count as our memory until it is dropped, so a large file is mapped many times.
            if self.path is not None and touched > REMAP_AFTER_BYTES:
                with suppress(UserError):  # a live run has just deleted it
                    saved, touched = flatten(load_file(self.path, verify=False)[section]), 0
            fill(targets[name], cropped(name, saved[name], targets[name]))
            touched += saved[name].nbytes


class ShardedCheckpoint(Checkpoint):
    """Its tensors are read only when asked for, so that a rank need never hold more than its own shards."""

    def __init__(self, config: Config, tokenizer: Tokenizer, header: dict[str, Any], path: Path) -> None:
        from nanobst.checkpoint.sharded import ShardReader  # torch.distributed.checkpoint is slow to import

        super().__init__(config, tokenizer, {}, header["step"], None, header["loop"], path)
        del self.model, self.optimizer  # they would hide the two properties below
        self.shards, self.checksums = ShardReader(path), json.loads((path / CHECKSUMS).read_bytes())

    @cached_property
    def model(self) -> Weights:  # type: ignore[override]
        return self.shards.read_whole("model")

    @cached_property
    def optimizer(self) -> OptimizerState:  # type: ignore[override]
        state: OptimizerState = {}
        for key, tensor in self.shards.read_whole("optimizer").items():
            parameter, _, name = key.partition("/")
            state.setdefault(parameter, {})[name] = tensor
        return state

    def shapes(self, section: str = "model") -> dict[str, tuple[int, ...]]:
        return {name: tuple(saved.size) for name, saved in self.shards.section(section).items()}

    def fingerprint(self) -> str:
        return digest(sorted(self.checksums.items()))

    def _fill(self, section: str, targets: Weights) -> None:
        if section in vars(self):  # it has been read whole, and its files may be gone
            saved = flatten(getattr(self, section))
        else:
            shapes = self.shapes(section)
            targets = {name: target for name, target in targets.items() if name in shapes}
            to_crop = [name for name in targets if targets[name].shape != shapes[name]]
            saved = {name: torch.empty(shapes[name]) for name in to_crop}
            self.shards.read_into(section, targets | saved)
        for name in filter(saved.__contains__, targets):
            fill(targets[name], cropped(name, saved[name], targets[name]))


def cropped(name: str, saved: Tensor, target: Tensor) -> Tensor:
    """A run with a shorter context than its base's takes only the first positions."""
    return saved[: len(target)] if name.endswith("position_embedding.weight") else saved


def flatten(tree: dict[str, Any], prefix: str = "") -> Weights:
    """Keys such as model/lm_head.weight and optimizer/lm_head.weight/exp_avg."""
    flat: Weights = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}/") if isinstance(value, dict) else {prefix + name: value}
    return flat


# ---- Writing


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


def finish_folder(folder: Path, header: dict[str, Any]) -> None:
    """Once all ranks have written their shards."""
    write_file(folder / HEADER, header)
    write_text(folder / CHECKSUMS, json.dumps({path.name: checksum(path) for path in folder.iterdir()}))


def checksum(path: Path) -> int:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


# ---- Reading


def read_checkpoint(path: Path | str, verify: bool = True) -> Checkpoint:
    """`verify` first reads every byte, to compare it with its checksum."""
    path = Path(path)
    header = read_header(path, verify)
    with _naming_damage(path):
        header = upgrade.checkpoint(header)
        config, tokenizer = _saved_config(header["config"], path), tokenizer_from_state(header["tokenizer"])
        if "model" not in header:
            return ShardedCheckpoint(config, tokenizer, header, path)
        # These tensors are mapped, which costs no memory and outlives the file's name.
        weights, optimizer = header["model"], header.get("optimizer")
        return Checkpoint(config, tokenizer, weights, header["step"], optimizer, header["loop"], path)


def read_header(path: Path, verify: bool) -> dict[str, Any]:
    if verify and path.is_dir():
        with _naming_damage(path):
            for name, expected in json.loads((path / CHECKSUMS).read_bytes()).items():
                if checksum(path / Path(name).name) != expected:
                    raise ValueError(f"wrong checksum of {name}")
    header = load_file(path / HEADER if path.is_dir() else path, verify)
    if not isinstance(header, dict) or not isinstance(header.get("format_version"), int):
        raise UserError(f"{path} is not a nanoBST checkpoint; --init_from=PATH starts from others' weights")
    if header["format_version"] > FORMAT_VERSION:
        raise NewerFormat(f"{path} has format {header['format_version']}, newer than this nanoBST; update it")
    return header


def load_file(path: Path | str, verify: bool = True) -> Any:
    """Map a torch.save file without running any code from it."""
    path = Path(path)
    if not path.is_file():
        raise UserError(f"there is no checkpoint {path}; check the path")
    refuse_stand_in(path)
    with _naming_damage(path), open(path, "rb") as file:
        is_zip = file.peek(2)[:2] != b"\x80\x02"  # torch before 1.6 wrote bare pickles
        if is_zip and verify:
            with zipfile.ZipFile(path) as archive:
                if record := archive.testzip():
                    raise ValueError(f"wrong checksum in {record}")
        can_map = is_zip and str(path).isprintable()  # torch opens only a path that is valid UTF-8
        return torch.load(path if can_map else file, map_location="cpu", weights_only=True, mmap=can_map)


def is_sharded(path: Path | str) -> bool:
    return any((Path(path) / name).is_file() for name in (HEADER, CHECKSUMS, ".metadata"))


def _saved_config(saved: dict[str, Any], path: Path) -> Config:
    try:
        return Config(**saved)
    except (TypeError, UserError) as error:  # the first is for a key that Config lacks
        raise NewerFormat(
            f"{path} has a setting that this nanoBST refuses ({error}); use the code that wrote it"
        ) from None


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
