"""Merge LoRA adapters into their layers, for a model of another kind. The base alone would be another model."""

import torch

from nanobst.checkpoint.format import Checkpoint

NEW_ROWS = "new_token_embedding.weight", "new_lm_head.weight"  # what LoRA adds to the rows of new_token_ids


def lora_layers(source: Checkpoint) -> list[str]:
    """The adapted layers of a run that states how they merge, as one of examples/lora.py does."""
    if not (source.config.file_keys or {}).get("lora_merge_scale"):
        return []
    return [name.removesuffix(".a.weight") for name in source.shapes() if name.endswith(".a.weight")]


def with_lora_merged(source: Checkpoint) -> Checkpoint:
    if not (layers := lora_layers(source)):
        return source
    weights = {name.replace(".base.", "."): tensor for name, tensor in source.model.items()}
    scale = (source.config.file_keys or {})["lora_merge_scale"]
    for layer in layers:
        update = weights.pop(f"{layer}.b.weight") @ weights.pop(f"{layer}.a.weight")
        weights[f"{layer}.weight"] = weights[f"{layer}.weight"] + scale * update
    for name in filter(weights.__contains__, NEW_ROWS):
        table, ids = name.removeprefix("new_"), torch.tensor(source.config.new_token_ids)
        weights[table] = weights[table].index_add(0, ids, weights.pop(name))
    return Checkpoint(source.config, source.tokenizer, weights)
