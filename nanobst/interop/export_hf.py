"""Write a folder that `transformers` loads, model and tokenizer, with no custom code."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanobst import atomic
from nanobst.checkpoint.format import Checkpoint
from nanobst.errors import UserError, first_line, require, say
from nanobst.interop.export_tokenizer import to_tokenizers
from nanobst.interop.hf_config import LLAMA3_ROPE
from nanobst.interop.weight_names import GPT2, LLAMA, to_theirs, transpose_conv1d
from nanobst.tokenizer.conventions import listed_ids

# config.json comes last, so that a folder that was cut short does not pass for a model.
FILES = (
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "config.json",
)
# Left in the folder by an earlier model, these would count for more than what we write.
OUTRANKING_FILES = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json")


def hf_files(out: Path) -> list[Path]:
    return [out / name for name in FILES]


def write_hf(out: Path, checkpoint: Checkpoint) -> None:
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    gpt2 = config.arch == "gpt2"
    for broken, reason in [
        (config.use_bst, "a BST's second encoder and pair head"),
        (config.token_shift, "token_shift=True"),
        (gpt2 and config.qk_norm, "arch='gpt2' with qk_norm=True"),
        (gpt2 and config.kv_heads != config.n_head, "arch='gpt2' with fewer n_kv_head than n_head"),
        (gpt2 and config.head_size * config.n_head != config.n_embd, "arch='gpt2' with attention_head_size"),
        (not gpt2 and config.bias, "arch='llama' with bias=True, which brings LayerNorm"),
    ]:
        if broken:
            raise UserError(f"transformers has no model for {reason}; use --to=single")

    settings, tensors = _gpt2(checkpoint) if gpt2 else _llama(checkpoint)
    converted = to_tokenizers(tokenizer)
    ids, generation = _token_ids(checkpoint)
    settings |= ids | {
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tied,
        "dtype": "float32",
    }
    if tokenizer.kind in ("char", "words", "ids", "stargraph"):  # these refuse most text
        settings["nanobst_tokenizer"] = tokenizer.state()  # for importing it again
    if padding := list(range(tokenizer.vocab_size, config.vocab_size)):  # rows that stand for no token
        generation["suppress_tokens"] = sorted({*padding, *listed_ids(generation.get("suppress_tokens"))})
    tokenizer_settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # takes tokenizer.json as it is
        "model_max_length": config.context_size,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **_special_tokens(checkpoint, converted),
    }
    if tokenizer.conventions.chat_template:
        tokenizer_settings["chat_template"] = tokenizer.conventions.chat_template
    if tokenizer.conventions.pretrained and tokenizer.prompt_prefix != tokenizer.bos_ids:
        say(
            f"training put {tokenizer.spell(tokenizer.prompt_prefix)!r} before each text, and the exported "
            "tokenizer does as its base does; start a plain prompt with that to get sample.py's text"
        )

    weights_path, tokenizer_path, *json_paths = hf_files(out)
    out.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", *OUTRANKING_FILES):
        (out / name).unlink(missing_ok=True)
    atomic.write_text(tokenizer_path, converted.to_str())
    _write_safetensors(weights_path, tensors, mode_of=tokenizer_path)
    for path, content in zip(json_paths, [tokenizer_settings, generation, settings], strict=True):
        atomic.write_text(path, json.dumps(content, indent=2) + "\n")


def _token_ids(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Any]]:
    """The ids for config.json, and all of generation_config.json. A pretrained model's stay as they were."""
    tokenizer, conventions = checkpoint.tokenizer, checkpoint.tokenizer.conventions
    eos = checkpoint.config.eos_id if checkpoint.config.eos_id >= 0 else None
    ids = conventions.config_ids or {"bos_token_id": [*tokenizer.prompt_prefix, eos][0], "eos_token_id": eos}
    generation = dict(conventions.generation or ids | {"pad_token_id": ids.get("pad_token_id", eos)})
    ends = listed_ids(generation.get("eos_token_id"))
    if added := [i for i in dict.fromkeys(listed_ids([eos, *conventions.end_ids])) if i not in ends]:
        generation["eos_token_id"] = ends + added
    return ids, generation


def _special_tokens(checkpoint: Checkpoint, converted: Any) -> dict[str, Any]:
    tokenizer, eos = checkpoint.tokenizer, checkpoint.config.eos_id
    if tokenizer.conventions.pretrained and tokenizer.kind == "json":
        return tokenizer.special_tokens
    ids = {"bos_token": [*tokenizer.prompt_prefix, eos][0], "eos_token": eos, "pad_token": eos}
    return {name: converted.id_to_token(i) for name, i in ids.items() if i >= 0}


def _mlp_width(checkpoint: Checkpoint) -> int:
    return checkpoint.model["encoder.blocks.0.mlp.down.weight"].size(1)


def _gpt2(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = checkpoint.config
    tensors = to_theirs(checkpoint.model, GPT2, config)
    for name, weight in list(tensors.items()):  # its layers always have biases
        if name.endswith(".weight") and (".h." in name or ".ln_f." in name):
            tensors.setdefault(name.removesuffix("weight") + "bias", torch.zeros(len(weight)))
    settings = {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_layer": config.n_layer,
        "n_head": config.n_head,
        "n_embd": config.n_embd,
        "n_inner": _mlp_width(checkpoint),
        "n_positions": config.block_size,
        "activation_function": "gelu_new" if config.gelu == "tanh" else "gelu",
        "layer_norm_epsilon": config.norm_eps,
        **dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], config.dropout),
    }
    return settings, transpose_conv1d(tensors)


def _llama(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = checkpoint.config
    tensors = to_theirs(checkpoint.model, LLAMA, config)
    # Qwen3 is Llama with two more norms, and Qwen2 with three biases. transformers reads every Qwen2 with
    # Qwen's way of splitting words, so only a model that came in as one goes out as one.
    is_qwen2 = config.qkv_bias and config.pretrained_block_size > 0
    family = "Qwen3" if config.qk_norm else "Qwen2" if is_qwen2 else "Llama"
    attention_bias = config.qkv_bias and family != "Qwen2"
    for layer in range(config.n_layer):
        attention = f"model.layers.{layer}.self_attn"
        if config.qk_norm and not config.qk_norm_gain:
            tensors |= {f"{attention}.{letter}_norm.weight": torch.ones(config.head_size) for letter in "qk"}
        if attention_bias:
            tensors[f"{attention}.o_proj.bias"] = torch.zeros(config.n_embd)
    if family == "Llama" and config.n_embd % config.n_head:
        raise UserError("transformers has no Llama whose n_embd is not divisible by n_head; use --to=single")
    settings = {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "num_hidden_layers": config.n_layer,
        "num_attention_heads": config.n_head,
        "num_key_value_heads": config.kv_heads,
        "hidden_size": config.n_embd,
        "head_dim": config.head_size,
        "intermediate_size": _mlp_width(checkpoint),
        "max_position_embeddings": config.context_size,
        "attention_bias": attention_bias,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_base,
    }
    if config.rope_scaling:
        *factors, context = config.rope_scaling
        numbers = [*map(float, factors), int(context)]
        settings["rope_scaling"] = {"rope_type": "llama3", **dict(zip(LLAMA3_ROPE, numbers, strict=True))}
    return settings, tensors


def _write_safetensors(path: Path, tensors: dict[str, Tensor], mode_of: Path) -> None:
    safetensors, partial = require("safetensors", "hub"), atomic.partial_path(path)
    try:
        require("safetensors.torch", "hub").save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()},
            partial,
            metadata={"format": "pt"},
        )
        shutil.copymode(mode_of, partial)  # the library makes a file that only its owner can read
        atomic.publish(partial, path)
    except safetensors.SafetensorError as error:
        raise UserError(f"cannot write {path} ({first_line(error)}); check the free space") from None
    finally:
        partial.unlink(missing_ok=True)
