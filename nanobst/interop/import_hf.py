"""Read a GPT-2, Llama, Mistral or Qwen model in Hugging Face's format, from a folder or the hub."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from nanobst.checkpoint.format import Checkpoint, load_file
from nanobst.config import Config
from nanobst.errors import UserError, first_line, require, say, warn
from nanobst.interop import weight_names as names
from nanobst.tokenizer.base import FIM, Tokenizer
from nanobst.tokenizer.kinds import IdsTokenizer, JsonTokenizer, tokenizer_from_state
from nanobst.tokenizer.model_files import read_json, refuse_stand_in
from nanobst.tokenizer.vocabularies import TOKENIZER_FILES, download, listed_ids, read_conventions

PEFT_SETTINGS = "adapter_config.json"
GELUS = {"gelu": "exact", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh"}
# Settings that change the computation, each with the values that our models implement.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("gpt2", "llama", "mistral", "qwen2", "qwen3"),
    "quantization_config": (),
    "activation_function": tuple(GELUS),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_type": ("default", "llama3"),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "use_sliding_window": (False,),
    "use_mrope": (False,),
    "is_causal": (True,),
}


def holds_model(folder: Path) -> bool:
    """Our run folders have a config.json too, but no model_type in it."""
    return (folder / PEFT_SETTINGS).is_file() or "model_type" in read_json(folder / "config.json")


def read_hf(name: str, tokenizer: Tokenizer | None) -> Checkpoint:
    folder = Path(name).expanduser()
    if on_hub := not folder.is_dir():
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise UserError(
                f"there is no folder {name!r}, and it is no hub name such as OWNER/MODEL; check it"
            )
        folder = download(name, [*TOKENIZER_FILES, PEFT_SETTINGS, "vocab.json", "merges.txt", "*.index.json"])
    if (folder / PEFT_SETTINGS).is_file():  # peft has dozens of methods, so only peft can be trusted to merge
        raise UserError(
            f"{name} holds a peft adapter ({PEFT_SETTINGS}); to merge it, keep its adapter_* files in ADAPTER, "
            "apart from the model BASE, run peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM"
            ".from_pretrained(BASE), ADAPTER).merge_and_unload().save_pretrained('merged'), and add the tokenizer"
        )
    if not (settings := read_json(folder / "config.json")):
        raise UserError(f"found no config.json for {name}; copy the whole model folder")
    config = _config(name, settings)  # it refuses before the weights are downloaded
    tokenizer = tokenizer or _tokenizer(name, folder, settings)

    gpt2 = config.arch == "gpt2"
    prefix = "transformer." if gpt2 else "model."  # a model that was saved without its head lacks it
    tensors = {
        key if key.startswith((prefix, "lm_head.")) else prefix + key: tensor
        for key, tensor in names.without_wrappers(_read_weights(name, folder, on_hub)).items()
    }
    tensors, naming = (names.transpose_conv1d(tensors), names.GPT2) if gpt2 else (tensors, names.LLAMA)
    tied = config.tied and names.head_is_embedding(tensors, naming)
    config = replace(config, eos_id=tokenizer.eos_id, tie_embeddings=tied)
    if names.FIM_FORMAT in settings:  # our own export
        config, tokenizer = replace(config, gpt_mode="fim"), tokenizer.with_fim()
    return Checkpoint(config, tokenizer, names.from_theirs(tensors, naming, config, name))


def _config(name: str, settings: dict[str, Any]) -> Config:
    """What our models do not compute is refused here, by name."""
    # transformers 4 has rope_theta and rope_scaling, at first with a "type"; version 5 has rope_parameters.
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    settings = settings | {"rope_type": rope.get("type")} | rope
    for key, allowed in SUPPORTED.items():
        if settings.get(key) is not None and settings[key] not in allowed:
            fix = f"one with {' or '.join(map(repr, allowed))}" if allowed else "a model without it"
            raise UserError(f"{name} has {key}={settings[key]!r:.60}, which is not supported; use {fix}")
    for architecture in settings.get("architectures") or []:
        if "For" in architecture and not architecture.endswith("ForCausalLM"):
            raise UserError(f"{name} is a {architecture}, not a language model; use the one it was made from")

    if (kind := settings["model_type"]) == "gpt2":
        return Config(
            **{key: settings[key] for key in ("vocab_size", "n_layer", "n_head", "n_embd")},
            arch="gpt2",
            bias=True,
            block_size=settings["n_positions"],
            mlp_width=settings.get("n_inner") or 0,
            gelu=GELUS[settings.get("activation_function", "gelu_new")],  # type: ignore[arg-type]
            norm_eps=settings.get("layer_norm_epsilon", 1e-5),
            tie_embeddings=settings.get("tie_word_embeddings", True),
            document_mask=False,
        )
    context = settings.get("max_position_embeddings", 2048)
    window = settings.get("sliding_window", 4096) if kind == "mistral" else None
    if window and window < context:  # within its window, sliding attention is plain attention
        say(f"{name} has sliding_window={window}, so its context is cut to that")
        context = window
    width, heads = settings["hidden_size"], settings["num_attention_heads"]
    head_size = settings.get("head_dim", 128 if kind == "qwen3" else None) or 0
    return Config(
        vocab_size=settings["vocab_size"],
        n_layer=settings["num_hidden_layers"],
        n_head=heads,
        n_kv_head=settings.get("num_key_value_heads") or 0,
        attention_head_size=0 if head_size * heads == width else head_size,
        n_embd=width,
        mlp_width=settings["intermediate_size"],
        block_size=context,
        pretrained_block_size=context,
        qkv_bias=kind == "qwen2",
        qk_norm=kind == "qwen3",
        qk_norm_gain=kind == "qwen3",
        rope_base=settings.get("rope_theta", 10000.0),
        rope_scaling=tuple(rope[key] for key in names.LLAMA3_ROPE if settings["rope_type"] == "llama3"),
        norm_eps=settings.get("rms_norm_eps", 1e-6),
        tie_embeddings=settings.get("tie_word_embeddings", False),
        document_mask=False,
    )


def _tokenizer(name: str, folder: Path, settings: dict[str, Any]) -> Tokenizer:
    if "nanobst_tokenizer" in settings:  # our own export
        return tokenizer_from_state(settings["nanobst_tokenizer"])
    conventions = read_conventions(folder)
    ends = listed_ids(settings.get("eos_token_id")) + conventions.end_ids  # config.json's come first
    description = read_json(folder / "tokenizer.json")
    if names.FIM_FORMAT in settings and description:  # `with_fim` adds it
        description["added_tokens"] = [each for each in description["added_tokens"] if each["content"] != FIM]
    texts = {token["id"]: token["content"] for token in description.get("added_tokens", [])}
    if not description and settings["model_type"] == "gpt2" and (vocab := read_json(folder / "vocab.json")):
        description, texts = _from_gpt2s_files(folder), {i: text for text, i in vocab.items()}

    tokenizer: Tokenizer
    if description:
        end_tokens, eos = [texts[i] for i in ends if i in texts], conventions.special_tokens.get("eos_token")
        eos = eos if eos in end_tokens or not end_tokens else end_tokens[0]
        tokenizer = JsonTokenizer(json.dumps(description, ensure_ascii=False), eos)
    else:
        warn(f"{name} has no tokenizer.json, so text is read and written as token ids")
        size = settings["vocab_size"]
        tokenizer = IdsTokenizer(size, next((i for i in ends if i < size), -1))
    tokenizer.conventions = conventions
    return tokenizer


def _from_gpt2s_files(folder: Path) -> dict[str, Any]:
    library = require("tokenizers", "hub")
    try:
        built = library.ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(
            f"cannot read vocab.json and merges.txt in {folder} ({first_line(error)}); get them again"
        ) from None
    return json.loads(built.to_str())


def _read_weights(name: str, folder: Path, on_hub: bool) -> dict[str, Tensor]:
    for whole in ("model.safetensors", "pytorch_model.bin"):
        index = {} if (folder / whole).is_file() else read_json(folder / f"{whole}.index.json")
        files = sorted(set(index["weight_map"].values())) if index else [whole]
        if any(Path(file).name != file for file in files):
            raise UserError(f"the index of {name} names a file outside its folder; get the model again")
        if on_hub:
            download(name, files, commit=folder.name)
        if index or (folder / whole).is_file():
            return {key: tensor for file in files for key, tensor in _read_tensors(folder / file).items()}
    raise UserError(
        f"found no model.safetensors or pytorch_model.bin for {name}; check the folder or network"
    )


def _read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise UserError(f"found no {path.name} in {path.parent}; copy the whole model folder")
    if path.suffix != ".safetensors":
        return load_file(path)
    refuse_stand_in(path)
    safetensors = require("safetensors", "hub")
    try:
        return require("safetensors.torch", "hub").load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is cut off or damaged ({first_line(error)}); get it again") from None
