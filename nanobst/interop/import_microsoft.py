"""Read microsoft/BST's GPT and BST checkpoints, with the materialized_config.yaml beside them."""

import json
import re
from pathlib import Path
from typing import Any

from nanobst.checkpoint.format import Checkpoint
from nanobst.config import Config
from nanobst.errors import UserError, first_line, require
from nanobst.interop.weight_names import MICROSOFT_BST, MICROSOFT_GPT, from_theirs, without_wrappers
from nanobst.tokenizer.kinds import (
    Tokenizer,
    ids_tokenizer,
    json_tokenizer,
    load_tokenizer,
    stargraph_tokenizer,
)
from nanobst.tokenizer.model_files import read_json
from nanobst.user_files import MAX_SOURCE_BYTES

SETTINGS = "materialized_config.yaml"
DEFAULT_BLOCK_SIZE = 256
# The keys of its `model` section that mean the same here and cannot be told from the tensors.
MODEL_KEYS = (
    "n_head", "block_size", "context_length", "bst_pair_minimum_gap", "bst_pair_maximum_gap",
    "bst_single_gap_prediction_mode",
)  # fmt: skip


def find_checkpoint(folder: Path) -> Path | None:
    """In one of its run folders, or the out_dir above them: the newest run's best, else its last."""
    runs = [folder / SETTINGS] if (folder / SETTINGS).is_file() else folder.glob(f"run*/{SETTINGS}")
    for settings in sorted(runs, reverse=True):  # named after their start time
        ranked = []
        for path in settings.parent.iterdir():
            if found := re.fullmatch(r"(?:recovery_)?ckpt_iter_(\d+)(?:_loss_(\d+\.\d+))?\.pt", path.name):
                ranked.append((float(found[2] or "inf"), -int(found[1]), path))
        if ranked:
            return min(ranked)[2]
    return None


def read_microsoft(path: Path, saved: dict[str, Any], n_head: int, tokenizer: Tokenizer | None) -> Checkpoint:
    use_bst = "encoder" in saved
    tensors = without_wrappers(saved["encoder" if use_bst else "model"])
    if use_bst:
        tensors |= without_wrappers(saved["text_head"])
    model, data = _read_settings(path.with_name(SETTINGS))
    keys = {name: model[name] for name in MODEL_KEYS if name in model}
    keys.setdefault("block_size", DEFAULT_BLOCK_SIZE)
    if n_head and keys.setdefault("n_head", n_head) != n_head:
        raise UserError(
            f"n_head={n_head}, but {path.with_name(SETTINGS)} says {keys['n_head']}; drop the flag"
        )
    if "n_head" not in keys:
        raise UserError(
            f"{path} does not store its head count; put its {SETTINGS} beside it, or pass --n_head"
        )

    vocab_size, n_embd = tensors["token_embedding.weight"].shape
    if tokenizer is None:
        tokenizer = _find_tokenizer(path, data, vocab_size)
    if not use_bst and model.get("gpt_mode") == "fim":
        keys |= {"gpt_mode": "fim", "goal_range": data.get("goal_range", Config.goal_range)}
        tokenizer = tokenizer.with_fim() if tokenizer.fim_id is None else tokenizer
    if data.get("dataset") == "stargraph":
        keys |= {"stargraph_max_nodes": vocab_size - 6}
    stack = "transformer_f" if use_bst else "transformer"
    config = Config(
        **keys,
        use_bst=use_bst,
        n_layer=sum(name.startswith(stack) and name.endswith("ln_1.weight") for name in tensors),
        n_embd=n_embd,
        vocab_size=vocab_size,
        eos_id=tokenizer.eos_id,
        bias=f"{stack}.norm.bias" in tensors,
    )
    weights = from_theirs(tensors, MICROSOFT_BST if use_bst else MICROSOFT_GPT, config, str(path))
    return Checkpoint(config, tokenizer, weights, int(saved.get("training_steps", 0)))


def _read_settings(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `model` and `data` sections; empty if there is no such file."""
    if not path.is_file():
        return {}, {}
    if path.stat().st_size > MAX_SOURCE_BYTES:
        raise UserError(f"{path} is over 1 MiB, too large for a run's settings; restore it from the run")
    yaml = require("yaml", "hub")
    try:
        settings = yaml.safe_load(path.read_bytes())
        return dict(settings.get("model") or {}), dict(settings.get("data") or {})
    except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is damaged ({first_line(error)}); restore it, or remove it and pass --n_head"
        ) from None


def _find_tokenizer(path: Path, data: dict[str, Any], vocab_size: int) -> Tokenizer:
    dataset = data.get("dataset")
    if dataset == "stargraph":
        return stargraph_tokenizer(vocab_size - 6)  # the nodes, five marks and one spare id
    places = [path.with_name("tokenizer.json")]
    if dataset == "tinystories":  # its checkout ships this tokenizer
        places += [
            root / "data/tinystories/tokenizer.json" for root in [*path.resolve().parents[:5], Path.cwd()]
        ]
    if found := next((place for place in places if place.is_file()), None):
        tokenizer = _read_tokenizer(found)
    elif dataset == "tinystories":
        raise UserError(
            f"{path} needs its tokenizer; copy microsoft/BST's data/tinystories/tokenizer.json beside it"
        )
    elif data.get("tokenizer_name_or_path"):
        tokenizer = load_tokenizer(str(data["tokenizer_name_or_path"]))
    else:
        tokenizer = ids_tokenizer(vocab_size, int(data.get("tokenizer_eos_id", -1)))
    tokenizer.prompt_prefix = [tokenizer.eos_id]  # its documents are packed with an EOS between them
    return tokenizer


def _read_tokenizer(path: Path) -> Tokenizer:
    description = read_json(path)
    # Its TinyStories vocabulary marks pieces inside a word with ##, which its decoder leaves in the text.
    mark, decoder = description["model"].get("continuing_subword_prefix"), description.get("decoder") or {}
    if mark and decoder.get("type") == "ByteLevel":
        strip = {"type": "Replace", "pattern": {"Regex": f"^{re.escape(mark)}"}, "content": ""}
        description["decoder"] = {"type": "Sequence", "decoders": [strip, decoder]}
    return json_tokenizer(json.dumps(description, ensure_ascii=False), "<|eos|>")
