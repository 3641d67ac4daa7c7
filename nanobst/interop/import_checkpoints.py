"""Read the checkpoints of nanoGPT and of microsoft/BST, with the files that they keep beside them."""

import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from nanobst.checkpoint.format import Checkpoint
from nanobst.config import Config
from nanobst.errors import UserError, first_line, require, warn
from nanobst.interop import weight_names as names
from nanobst.paths import checkout_root
from nanobst.tokenizer import kinds
from nanobst.tokenizer.base import Tokenizer
from nanobst.tokenizer.model_files import read_json, read_meta_pkl

GPT2_VOCAB_SIZES = (50257, 50304)  # without a meta.pkl, nanoGPT pads GPT-2's vocabulary to a multiple of 64
# Saved keys that mean the same here. Those about the machine (device, dtype, compile) stay behind, and so
# does always_save_checkpoint: there it keeps the latest checkpoint, which is our default.
NANOGPT_KEYS = (
    "dataset", "batch_size", "gradient_accumulation_steps", "dropout", "learning_rate", "weight_decay",
    "beta1", "beta2", "grad_clip", "max_iters", "decay_lr", "warmup_iters", "lr_decay_iters", "min_lr",
    "eval_interval", "eval_iters", "log_interval", "wandb_project", "wandb_run_name",
)  # fmt: skip
MICROSOFT_SETTINGS = "materialized_config.yaml"
# The keys of its `model` section that mean the same here and cannot be told from the tensors.
MICROSOFT_KEYS = (
    "n_head", "block_size", "context_length", "bst_pair_minimum_gap", "bst_pair_maximum_gap",
    "bst_single_gap_prediction_mode",
)  # fmt: skip


def read_nanogpt(path: Path, saved: dict[str, Any], tokenizer: Tokenizer | None) -> Checkpoint:
    """Its weights, tokenizer, settings, step and AdamW state."""
    tensors = names.without_wrappers(saved["model"])
    keys = {name: value for name, value in saved.get("config", {}).items() if name in NANOGPT_KEYS}
    # data/<dataset> may be in the checkout that holds the run, in the working folder, or in ours.
    roots = [*path.resolve().parents[:4], Path.cwd(), checkout_root()] if keys.get("dataset") else []
    folders = [root / "data" / str(keys["dataset"]) for root in roots]
    if prepared := _first_file(folders, "train.bin"):
        keys["dataset"] = str(prepared.parent)
    vocab_size = len(tensors["transformer.wte.weight"])
    tokenizer = tokenizer or _nanogpt_tokenizer(path, folders, vocab_size)
    tokenizer.prompt_prefix = []  # nanoGPT samples from the bare prompt
    config = Config(
        **keys,
        **{name: saved["model_args"][name] for name in ("n_layer", "n_head", "n_embd", "block_size")},
        arch="gpt2",
        vocab_size=vocab_size,
        eos_id=tokenizer.eos_id,
        bias="transformer.ln_f.bias" in tensors,
        tie_embeddings=None if names.head_is_embedding(tensors, names.GPT2) else False,
        document_mask=False,
    )
    weights = names.from_theirs(tensors, names.GPT2, config, str(path))
    step, optimizer = int(saved.get("iter_num", 0)), _adamw_state(saved.get("optimizer"), weights, config)
    resumes = "best_val_loss" in saved and (optimizer or not step)  # or it would not be the same run
    loop = {"best_val_loss": float(saved["best_val_loss"]), "keeps_schedule": True} if resumes else {}
    return Checkpoint(config, tokenizer, weights, step, optimizer, loop)


def _nanogpt_tokenizer(path: Path, folders: list[Path], vocab_size: int) -> Tokenizer:
    if meta_path := _first_file([path.parent, *folders], "meta.pkl"):
        meta = read_meta_pkl(meta_path)
        pieces = [meta["itos"][i] for i in range(len(meta.get("itos", ())))]
        if (size := len(pieces) or meta.get("vocab_size")) != vocab_size:
            raise UserError(
                f"{meta_path} has {size} tokens but {path} has {vocab_size}; put the meta.pkl that it was "
                "trained with beside it"
            )
        if pieces and all(isinstance(piece, str) and len(piece) == 1 for piece in pieces):
            return kinds.CharTokenizer(pieces, eos=False)
    if vocab_size in GPT2_VOCAB_SIZES:
        return kinds.load_tokenizer("gpt2")
    if not meta_path:
        raise UserError(f"{path} has {vocab_size} tokens and no meta.pkl; copy its dataset's beside it")
    warn(f"{meta_path} is not a table of characters, so text is read and written as token ids")
    return kinds.IdsTokenizer(vocab_size, -1)


def _adamw_state(saved: Any, weights: dict[str, Tensor], config: Config) -> dict[str, Any]:
    """The optimizer knows parameters only by their place in its groups. A fork's other optimizer is left out."""
    if not isinstance(saved, dict) or "param_groups" not in saved:
        return {}
    ours = [name for name in weights if name != "lm_head.weight" or not config.tied]
    states = [saved["state"].get(index) for group in saved["param_groups"] for index in group["params"]]
    orders = [
        sorted(ours, key=lambda name: weights[name].dim() < 2),  # matrices, then vectors, in module order
        # Before spring 2023: linear weights, then the rest, each sorted by name.
        sorted(
            ours, key=lambda n: (weights[n].dim() < 2 or "embedding" in n, names.their_names(n, names.GPT2))
        ),
    ]
    shapes = [state["exp_avg_sq"].shape if state and "exp_avg_sq" in state else None for state in states]
    fitting = (order for order in orders if shapes == [weights[name].shape for name in order])
    return dict(zip(next(fitting, []), states, strict=False))


def best_of_microsoft(folder: Path) -> Path | None:
    """In one of its run folders, or the out_dir above them: the newest run's best checkpoint, else its last."""
    runs = [*folder.glob(MICROSOFT_SETTINGS)] or folder.glob(f"run*/{MICROSOFT_SETTINGS}")
    for settings in sorted(runs, reverse=True):  # they are named after their start time
        ranked = []
        for path in settings.parent.iterdir():
            if found := re.fullmatch(r"(?:recovery_)?ckpt_iter_(\d+)(?:_loss_(\d+\.\d+))?\.pt", path.name):
                ranked.append((float(found[2] or "inf"), -int(found[1]), path))
        if ranked:
            return min(ranked)[2]
    return None


def read_microsoft(path: Path, saved: dict[str, Any], n_head: int, tokenizer: Tokenizer | None) -> Checkpoint:
    use_bst, file = "encoder" in saved, path.with_name(MICROSOFT_SETTINGS)
    tensors = names.without_wrappers(saved["encoder"] | saved["text_head"] if use_bst else saved["model"])
    model, data = _read_yaml(file) if file.is_file() else ({}, {})
    keys = {"block_size": 256, **{name: model[name] for name in MICROSOFT_KEYS if name in model}}
    if n_head and keys.setdefault("n_head", n_head) != n_head:
        raise UserError(f"n_head={n_head}, but {file} says {keys['n_head']}; drop the flag")
    if "n_head" not in keys:
        raise UserError(
            f"{path} does not store its head count; put its {file.name} beside it, or pass --n_head"
        )

    vocab_size, n_embd = tensors["token_embedding.weight"].shape
    if data.get("dataset") == "stargraph":
        keys["stargraph_max_nodes"] = vocab_size - 6  # there are five marks and one spare id
        tokenizer = tokenizer or kinds.StarGraphTokenizer(vocab_size - 6)
    tokenizer = tokenizer or _microsoft_tokenizer(path, data, vocab_size)
    if not use_bst and model.get("gpt_mode") == "fim":
        keys |= {"gpt_mode": "fim", "goal_range": data.get("goal_range", Config.goal_range)}
        tokenizer = tokenizer.with_fim()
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
    weights = names.from_theirs(tensors, names.MICROSOFT, config, str(path))
    return Checkpoint(config, tokenizer, weights, int(saved.get("training_steps", 0)))


def _read_yaml(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The sections `model` and `data`."""
    if path.stat().st_size > 1 << 20:
        raise UserError(f"{path} is over 1 MiB, too large for a run's settings; restore it from the run")
    yaml = require("yaml", "hub")
    try:
        settings = yaml.safe_load(path.read_bytes())
        return dict(settings.get("model") or {}), dict(settings.get("data") or {})
    except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is damaged ({first_line(error)}); restore it, or remove it and pass --n_head"
        ) from None


def _microsoft_tokenizer(path: Path, data: dict[str, Any], vocab_size: int) -> Tokenizer:
    is_stories = data.get("dataset") == "tinystories"  # its checkout ships that tokenizer
    folders = [root / "data/tinystories" for root in [*path.resolve().parents[:5], Path.cwd()] if is_stories]
    tokenizer: Tokenizer
    if file := _first_file([path.parent, *folders], "tokenizer.json"):
        description = read_json(file)
        # Its vocabulary marks pieces inside a word with ##, which its decoder leaves in the text.
        mark = description["model"].get("continuing_subword_prefix")
        decoder = description.get("decoder") or {}
        if mark and decoder.get("type") == "ByteLevel":
            strip = {"type": "Replace", "pattern": {"Regex": f"^{re.escape(mark)}"}, "content": ""}
            description["decoder"] = {"type": "Sequence", "decoders": [strip, decoder]}
        tokenizer = kinds.JsonTokenizer(json.dumps(description, ensure_ascii=False), "<|eos|>")
    elif is_stories:
        raise UserError(f"{path} needs microsoft/BST's data/tinystories/tokenizer.json beside it; copy it")
    elif data.get("tokenizer_name_or_path"):
        tokenizer = kinds.load_tokenizer(str(data["tokenizer_name_or_path"]))
    else:
        tokenizer = kinds.IdsTokenizer(vocab_size, int(data.get("tokenizer_eos_id", -1)))
    tokenizer.prompt_prefix = [tokenizer.eos_id]  # its documents are packed with an EOS between them
    return tokenizer


def _first_file(folders: list[Path], name: str) -> Path | None:
    return next((folder / name for folder in folders if (folder / name).is_file()), None)
