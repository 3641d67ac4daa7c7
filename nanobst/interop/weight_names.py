"""What other projects call our tensors, and how they cut them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.models import tensor_shapes

FIM_FORMAT = "nanobst_fim_format"  # in config.json: how to prompt a model that fills in the middle

# A naming maps parts of our names to theirs, applied in order. A list is one of our fused
# matrices that they keep as several: ours is theirs stacked.
Naming = Mapping[str, str | list[str]]

_NANOGPT_BLOCK = {
    "attn_norm": "ln_1",
    "mlp_norm": "ln_2",
    "attn.qkv": "attn.c_attn",
    "attn.out": "attn.c_proj",
}
GPT2: Naming = {
    "token_embedding": "transformer.wte",
    "encoder.position_embedding": "transformer.wpe",
    "encoder.blocks": "transformer.h",
    "encoder.norm": "transformer.ln_f",
    **_NANOGPT_BLOCK,
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}
LLAMA: Naming = {
    "token_embedding": "model.embed_tokens",
    "encoder.blocks": "model.layers",
    "encoder.norm": "model.norm",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attn.q_norm": "self_attn.q_norm",
    "attn.k_norm": "self_attn.k_norm",
    "attn.out": "self_attn.o_proj",
    "attn.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "mlp.down": "mlp.down_proj",
    "mlp.up": ["mlp.gate_proj", "mlp.up_proj"],
}
MICROSOFT: Naming = {
    "forward_encoder": "transformer_f",
    "backward_encoder": "transformer_b",
    "encoder": "transformer",  # a GPT's
    **_NANOGPT_BLOCK,
    "mlp.up": "mlp.up.gate_up",
    "head.up": "mlp.0.gate_up",
    "head.down": "mlp.2",
    "head.norm": "norm",
}
# transformers' names for the four numbers of our rope_scaling.
LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
# What torch.compile, DDP and the like put into names.
WRAPPERS = {"_orig_mod", "module", "_forward_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def their_names(name: str, naming: Naming) -> list[str]:
    names = [name]
    for ours, theirs in naming.items():
        if ours in names[0]:
            parts = [theirs] if isinstance(theirs, str) else theirs
            names = [names[0].replace(ours, part) for part in parts]
    return names


def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The model's own shapes, with the output layer last as in other projects' models."""
    return dict(sorted(tensor_shapes(config).items(), key=lambda item: item[0].startswith("lm_head.")))


def _part_rows(name: str, rows: int, parts: int, config: Config) -> list[int]:
    if parts > 1 and ".qkv." in name:
        return [config.n_head * config.head_size] + 2 * [config.kv_heads * config.head_size]
    return parts * [rows // parts]


def from_theirs(
    tensors: Mapping[str, Tensor], naming: Naming, config: Config, source: str
) -> dict[str, Tensor]:
    """Our float32 state dict. Every tensor must be there, fit and be used: nothing is dropped silently."""
    left = dict(tensors)
    weights: dict[str, Tensor] = {}
    for name, (rows, *columns) in weight_shapes(config).items():
        if name == "lm_head.weight" and config.tied:
            weights[name] = weights["token_embedding.weight"]
            left.pop(name, None)
            continue
        names, parts = their_names(name, naming), []
        for theirs, part_rows in zip(names, _part_rows(name, rows, len(names), config), strict=True):
            part = left.pop(theirs, None)
            if part is None:
                raise UserError(f"{source} has no tensor {theirs}; it is incomplete or another architecture")
            if part.shape != (part_rows, *columns) or not part.is_floating_point():
                heads = f" (head_dim={config.head_size})" if ".attn." in name else ""
                raise UserError(
                    f"{source}: {theirs} is {part.dtype} {tuple(part.shape)}, but its settings{heads} call for "
                    f"floats of shape {(part_rows, *columns)}; use the matching, unquantized weights"
                )
            parts.append(part.float())
        weights[name] = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
    if left:
        raise UserError(f"{source} has a tensor {min(left)} that our models lack, so it cannot be imported")
    return weights


def to_theirs(weights: Mapping[str, Tensor], naming: Naming, config: Config) -> dict[str, Tensor]:
    """The inverse of `from_theirs`. A tied output layer is left out."""
    tensors: dict[str, Tensor] = {}
    for name, weight in weights.items():
        if name != "lm_head.weight" or not config.tied:
            names = their_names(name, naming)
            parts = weight.float().split(_part_rows(name, len(weight), len(names), config))
            tensors.update(zip(names, parts, strict=True))
    return tensors


def mlp_width(weights: Mapping[str, Tensor]) -> int:
    return weights["encoder.blocks.0.mlp.down.weight"].size(1)


def transpose_conv1d(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Hugging Face's GPT-2 stores a block's matrices as (in, out)."""
    return {name: t.T if ".h." in name and t.dim() == 2 else t for name, t in tensors.items()}


def without_wrappers(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Also without the causal masks and RoPE tables that some models store."""
    return {
        ".".join(part for part in name.split(".") if part not in WRAPPERS): tensor
        for name, tensor in state.items()
        if not name.endswith((".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"))
    }


def head_is_embedding(tensors: Mapping[str, Tensor], naming: Naming) -> bool:
    head, embedding = tensors.get("lm_head.weight"), tensors.get(f"{naming['token_embedding']}.weight")
    return head is None or (embedding is not None and torch.equal(head, embedding))
