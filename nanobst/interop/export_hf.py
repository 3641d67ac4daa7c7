"""Write a folder that `transformers` loads, model and tokenizer, with no custom code."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanobst import atomic
from nanobst.checkpoint.format import Checkpoint
from nanobst.errors import UserError, first_line, require, say
from nanobst.interop import weight_names as names
from nanobst.tokenizer.base import BYTE_OF_CHAR, EOS, FIM, Tokenizer
from nanobst.tokenizer.vocabularies import listed_ids

# The last three are only removed: if an earlier model left them, they would count for more than ours.
HF_FILES = (
    "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "generation_config.json",
    "chat_template.jinja", "special_tokens_map.json", "added_tokens.json",
)  # fmt: skip


def write_hf(out: Path, checkpoint: Checkpoint) -> None:
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    gpt2 = config.arch == "gpt2"
    for broken, reason in [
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
    if config.gpt_mode == "fim":
        end, opening = tokenizer.spell([config.eos_id]), tokenizer.spell(tokenizer.prompt_prefix)
        prompt = settings[names.FIM_FORMAT] = f"{end}{{goal}}{FIM}{opening.removeprefix(end)}{{start}}"
        say(f"prompt it with {prompt} and add_special_tokens=False; the middle ends at {end}")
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

    out.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", *HF_FILES[-3:]):
        (out / name).unlink(missing_ok=True)
    atomic.write_text(out / "tokenizer.json", converted.to_str())
    _write_safetensors(out / "model.safetensors", tensors, mode_of=out / "tokenizer.json")
    # config.json comes last, so that a folder that was cut short does not pass for a model.
    for name, content in ("tokenizer_", tokenizer_settings), ("generation_", generation), ("", settings):
        atomic.write_text(out / f"{name}config.json", json.dumps(content, indent=2) + "\n")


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


def _gpt2(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = checkpoint.config
    tensors = names.to_theirs(checkpoint.model, names.GPT2, config)
    for name, weight in list(tensors.items()):  # its layers always have biases
        if name.endswith(".weight") and (".h." in name or ".ln_f." in name):
            tensors.setdefault(name.removesuffix("weight") + "bias", torch.zeros(len(weight)))
    settings = {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_layer": config.n_layer,
        "n_head": config.n_head,
        "n_embd": config.n_embd,
        "n_inner": names.mlp_width(checkpoint.model),
        "n_positions": config.block_size,
        "activation_function": "gelu_new" if config.gelu == "tanh" else "gelu",
        "layer_norm_epsilon": config.norm_eps,
        **dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], config.dropout),
    }
    return settings, names.transpose_conv1d(tensors)


def _llama(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = checkpoint.config
    tensors = names.to_theirs(checkpoint.model, names.LLAMA, config)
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
        "intermediate_size": names.mlp_width(checkpoint.model),
        "max_position_embeddings": config.context_size,
        "attention_bias": attention_bias,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_base,
    }
    if config.rope_scaling:
        *factors, context = config.rope_scaling
        numbers = zip(names.LLAMA3_ROPE, [*map(float, factors), int(context)], strict=True)
        settings["rope_scaling"] = {"rope_type": "llama3", **dict(numbers)}
    return settings, tensors


def _write_safetensors(path: Path, tensors: dict[str, Tensor], mode_of: Path) -> None:
    safetensors, partial = require("safetensors", "hub"), atomic.partial_path(path)
    try:
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        require("safetensors.torch", "hub").save_file(tensors, partial, metadata={"format": "pt"})
        shutil.copymode(mode_of, partial)  # the library makes a file that only its owner can read
        atomic.publish(partial, path)
    except safetensors.SafetensorError as error:
        raise UserError(f"cannot write {path} ({first_line(error)}); check the free space") from None
    finally:
        partial.unlink(missing_ok=True)


def to_tokenizers(tokenizer: Tokenizer) -> Any:
    """The same ids in the `tokenizers` library. A pretrained one frames a text as it did, any other as we do."""
    library, eos = require("tokenizers", "hub"), tokenizer.definition.get("eos_token", EOS)
    specials = {eos: tokenizer.eos_id} if tokenizer.eos_id >= 0 else {}
    if tokenizer.kind == "json":
        converted = library.Tokenizer.from_str(tokenizer.definition["json"])
        converted.no_truncation()
        converted.no_padding()
    else:
        build = _byte_pairs if tokenizer.kind in ("byte", "tiktoken") else _word_list
        converted = build(library, tokenizer, specials)
    for text, i in (specials | ({} if tokenizer.fim_id is None else {FIM: tokenizer.fim_id})).items():
        if i not in converted.get_added_tokens_decoder():  # adding it again would reset how it takes spaces
            converted.add_special_tokens([text])
        if converted.token_to_id(text) != i:
            raise UserError(f"a tokenizer.json cannot give {text} its id of {i}; use --to=single")

    if tokenizer.conventions.pretrained and tokenizer.kind == "json":
        return converted
    converted.post_processor = None
    if ids := tokenizer.prompt_prefix:
        prefix = {"id": "prefix", "ids": ids, "tokens": list(map(converted.id_to_token, ids))}
        forms = "prefix $A", "prefix $A prefix:1 $B:1"
        converted.post_processor = library.processors.TemplateProcessing(*forms, special_tokens=[prefix])
    return converted


def _byte_pairs(library: Any, tokenizer: Tokenizer, specials: dict[str, int]) -> Any:
    char_of_byte = {byte: char for char, byte in BYTE_OF_CHAR.items()}
    ids = [i for i in range(tokenizer.plain_size) if i != tokenizer.eos_id]
    pieces = {i: tokenizer.token_bytes(i).decode("latin-1").translate(char_of_byte) for i in ids}
    known = set(pieces.values())
    # tiktoken joins the neighbours that make the lowest rank, so every way to cut a token is a merge.
    cuts = ((piece[:cut], piece[cut:]) for piece in pieces.values() for cut in range(1, len(piece)))
    merges = [pair for pair in cuts if known.issuperset(pair)]
    vocab = {piece or f"<|unused {i}|>": i for i, piece in pieces.items()} | specials
    converted = library.Tokenizer(library.models.BPE(vocab, merges, ignore_merges=bool(merges)))
    steps = [library.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    if pattern := tokenizer.definition.get("pattern"):
        # In the library's dialect {1,3}+ repeats where tiktoken's is possessive, and $ also ends a line.
        pattern = pattern.replace("{1,3}+", "{1,3}").replace("+$", r"+\z")
        steps.insert(0, library.pre_tokenizers.Split(library.Regex(pattern), "isolated"))
    converted.pre_tokenizer = library.pre_tokenizers.Sequence(steps)
    converted.decoder = library.decoders.ByteLevel()
    return converted


def _word_list(library: Any, tokenizer: Tokenizer, specials: dict[str, int]) -> Any:
    """Characters, a task's tokens, bare ids and star graphs."""
    words = {i: tokenizer.decode([i]) for i in range(tokenizer.plain_size) if i != tokenizer.eos_id}
    vocab = {word or f"<|unused {i}|>": i for i, word in words.items()} | specials
    if tokenizer.kind in ("ids", "stargraph"):
        patterns = ["[0-9]+", r"[^,\s]"]
    else:
        longest_first = sorted((word for word in words.values() if len(word) > 1), key=len, reverse=True)
        patterns = [*map(re.escape, longest_first), "(?m:.)" if tokenizer.spells_text else "[^ ]"]
    # An unknown token that is not in the vocabulary makes unknown text an error, as it is here.
    converted = library.Tokenizer(library.models.WordLevel(vocab, unk_token="<not in the vocabulary>"))
    word = library.Regex("|".join(patterns))
    converted.pre_tokenizer = library.pre_tokenizers.Split(word, "removed", invert=True)
    if tokenizer.spells_text:  # the others decode with spaces between their tokens, and read that back
        converted.decoder = library.decoders.Fuse()
    return converted
