"""Weights that hold an adapter beside their base. The base alone is another model, so it is never taken for them."""

import os
from pathlib import Path

from nanobst import user_files
from nanobst.checkpoint.format import Checkpoint

# The lines of examples/lora.py that say what an adapter computes.
LORA_LINES = {
    b"self.base, self.scale = base, keys.lora_alpha / keys.lora_rank",
    b"return self.base(x) + self.scale * self.b(self.a(x))",
}


def lora_layers(source: Checkpoint) -> list[str]:
    """The adapted layers of a run of examples/lora.py or a copy. Its file was not named, so it is read, not run."""
    layers = [name.removesuffix(".a.weight") for name in source.shapes() if name.endswith(".a.weight")]
    file = Path(source.config.model.removeprefix(user_files.SAVED))
    if not os.path.isfile(file):  # the examples of a checkout that is gone are ours
        file = user_files.locate("/".join(file.parts[-2:]))
    if not (layers and os.path.isfile(file) and file.stat().st_size <= user_files.MAX_SOURCE_BYTES):
        return []
    return (
        layers if {line.strip() for line in user_files.read_source(file).splitlines()} >= LORA_LINES else []
    )


def with_lora_merged(source: Checkpoint) -> Checkpoint:
    if not (layers := lora_layers(source)):
        return source
    weights = {name.replace(".base.", "."): tensor for name, tensor in source.model.items()}
    scale = source.config.lora_alpha / source.config.lora_rank  # type: ignore[attr-defined]
    for layer in layers:
        update = weights.pop(f"{layer}.b.weight") @ weights.pop(f"{layer}.a.weight")
        weights[f"{layer}.weight"] = weights[f"{layer}.weight"] + scale * update
    return Checkpoint(source.config, source.tokenizer, weights)
