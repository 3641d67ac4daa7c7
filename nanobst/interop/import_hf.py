"""Read a GPT-2, Llama, Mistral or Qwen model in Hugging Face's format, from a folder or the hub."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from nanobst.checkpoint.format import Checkpoint, load_file
from nanobst.errors import UserError, first_line, require, warn
from nanobst.interop.adapters import PEFT_SETTINGS, refuse_peft_adapter
from nanobst.interop.hf_config import config_from_hf
from nanobst.interop.weight_names import (
    GPT2,
    LLAMA,
    from_theirs,
    head_is_embedding,
    transpose_conv1d,
    without_wrappers,
)
from nanobst.tokenizer.conventions import Conventions, listed_ids, read_conventions
from nanobst.tokenizer.kinds import Tokenizer, ids_tokenizer, json_tokenizer, tokenizer_from_state
from nanobst.tokenizer.model_files import Repository, read_json, read_text, refuse_stand_in


def holds_model(folder: Path) -> bool:
    """Our run folders have a config.json too, but no model_type in it."""
    settings = folder / "config.json"
    return (folder / PEFT_SETTINGS).is_file() or (settings.is_file() and "model_type" in read_json(settings))


def read_hf(name: str, tokenizer: Tokenizer | None) -> Checkpoint:
    repository = Repository(name)
    if not repository.folder and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise UserError(f"there is no folder {name!r}, and it is no hub name such as OWNER/MODEL; check it")
    refuse_peft_adapter(repository)
    settings = read_json(repository.need("config.json"))
    config = config_from_hf(name, settings)  # refuses before the weights are downloaded
    if tokenizer is None:
        tokenizer = _tokenizer(repository, settings, config.vocab_size)

    gpt2 = config.arch == "gpt2"
    prefix = "transformer." if gpt2 else "model."  # a model saved without its head lacks it
    tensors = {
        key if key.startswith((prefix, "lm_head.")) else prefix + key: tensor
        for key, tensor in without_wrappers(_read_weights(repository)).items()
        if not key.endswith("rotary_emb.inv_freq")
    }
    if gpt2:
        tensors = transpose_conv1d(tensors)
    embedding = "transformer.wte.weight" if gpt2 else "model.embed_tokens.weight"
    tied = config.tied and head_is_embedding(tensors, embedding)
    config = replace(config, eos_id=tokenizer.eos_id, tie_embeddings=tied)
    return Checkpoint(config, tokenizer, from_theirs(tensors, GPT2 if gpt2 else LLAMA, config, name))


def _tokenizer(repository: Repository, settings: dict[str, Any], vocab_size: int) -> Tokenizer:
    if "nanobst_tokenizer" in settings:  # our own export
        return tokenizer_from_state(settings["nanobst_tokenizer"])
    conventions = read_conventions(repository)
    tokenizer = _vocabulary(repository, settings, conventions)
    if tokenizer is None:
        if repository.folder is None:
            raise UserError(
                f"found no tokenizer.json for {repository.name}; give one to convert.py --tokenizer"
            )
        warn(f"{repository.name} has no tokenizer.json, so text is read and written as token ids")
        eos_id = next((i for i in _ends(settings, conventions) if 0 <= i < vocab_size), -1)
        tokenizer = ids_tokenizer(vocab_size, eos_id)
    tokenizer.conventions = conventions
    return tokenizer


def _ends(settings: dict[str, Any], conventions: Conventions) -> list[int]:
    """Those in config.json come first."""
    return [*listed_ids(settings.get("eos_token_id")), *conventions.end_ids]


def _eos_token(texts: dict[int, str], settings: dict[str, Any], conventions: Conventions) -> str | None:
    """Of several end tokens, the one that the tokenizer calls its EOS."""
    ends = [texts[i] for i in _ends(settings, conventions) if i in texts]
    named = conventions.special_tokens.get("eos_token")
    return named if named in ends or not ends else ends[0]


def _vocabulary(
    repository: Repository, settings: dict[str, Any], conventions: Conventions
) -> Tokenizer | None:
    if path := repository.find("tokenizer.json"):
        description = read_json(path)
        added = {token["id"]: token["content"] for token in description.get("added_tokens", [])}
        return json_tokenizer(
            json.dumps(description, ensure_ascii=False), _eos_token(added, settings, conventions)
        )
    if settings["model_type"] == "gpt2" and (path := repository.find("vocab.json")):  # its older form
        vocab, text = read_json(path), read_text(repository.need("merges.txt"))
        lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#version")]
        try:
            built = require("tokenizers", "hub").ByteLevelBPETokenizer(
                vocab, [tuple(m.split()) for m in lines]
            )
        except Exception as error:  # the library raises nothing narrower
            raise UserError(
                f"{path} and merges.txt do not fit ({first_line(error)}); get them again"
            ) from None
        texts = {i: text for text, i in vocab.items()}
        return json_tokenizer(built.to_str(), _eos_token(texts, settings, conventions))
    return None


def _read_weights(repository: Repository) -> dict[str, Tensor]:
    for file in ("model.safetensors", "pytorch_model.bin"):
        if path := repository.find(file):
            return _read_tensors(path)
        if index := repository.find(f"{file}.index.json"):
            shards = sorted(set(read_json(index)["weight_map"].values()))
            if any(Path(shard).name != shard for shard in shards):
                raise UserError(f"{index} names a file outside the model's folder; get the model again")
            return {key: t for shard in shards for key, t in _read_tensors(repository.need(shard)).items()}
    raise UserError(
        f"found no model.safetensors or pytorch_model.bin for {repository.name}; check the folder or network"
    )


def _read_tensors(path: Path) -> dict[str, Tensor]:
    refuse_stand_in(path)
    if path.suffix != ".safetensors":
        return load_file(path)
    safetensors = require("safetensors", "hub")
    try:
        return require("safetensors.torch", "hub").load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path} is cut off or damaged ({first_line(error)}); copy or download it again"
        ) from None
