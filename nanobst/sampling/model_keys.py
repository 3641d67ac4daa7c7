"""The keys with which every command opens a model. This file imports no torch, so that --help comes at once."""

from dataclasses import dataclass, fields
from typing import Any

from nanobst.config import Precision
from nanobst.keys import key


@dataclass(frozen=True)
class ModelKeys:
    model: str = key("", "the FILE.py that it was trained with, if that is your own", heading="The model")
    arch: str = key("", "likewise, its architecture's FILE.py")
    file_keys: dict[str, Any] | None = key(
        None, "holds the keys that your files declare; set each by its name"
    )
    n_head: int = key(0, "attention heads of a microsoft/BST checkpoint that has lost its config", least=0)
    tokenizer: str = key(
        "", "for another project's checkpoint that has none: gpt2, a tokenizer.json, a hub name"
    )
    device: str = key("auto", "auto (CUDA, else MPS, else CPU), cpu, mps, cuda or cuda:N")
    dtype: Precision = key("auto", "precision of the model; auto is float32 on a CPU")

    def loading(self) -> dict[str, Any]:
        """As arguments for `nanobst.load`."""
        keys = {spec.name: getattr(self, spec.name) for spec in fields(ModelKeys)}
        return (keys.pop("file_keys") or {}) | keys
