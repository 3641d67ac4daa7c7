"""Read nanoGPT's ckpt.pt and meta.pkl: weights, tokenizer, settings, step and AdamW state."""

from pathlib import Path
from typing import Any

from torch import Tensor

from nanobst.checkpoint.format import Checkpoint
from nanobst.config import Config
from nanobst.errors import UserError, warn
from nanobst.interop.weight_names import GPT2, from_theirs, head_is_embedding, their_names, without_wrappers
from nanobst.paths import checkout_root
from nanobst.tokenizer.kinds import Tokenizer, char_tokenizer, ids_tokenizer, load_tokenizer
from nanobst.tokenizer.meta_pkl import read_meta_pkl

GPT2_VOCAB_SIZES = (50257, 50304)  # without a meta.pkl, nanoGPT pads GPT-2's vocabulary to a multiple of 64
# Saved keys that mean the same here. Those about the machine (device, dtype, compile) stay behind, and so
# does always_save_checkpoint: there it keeps the latest checkpoint, which is our default.
TRAINING_KEYS = (
    "dataset", "batch_size", "gradient_accumulation_steps", "dropout", "learning_rate", "weight_decay",
    "beta1", "beta2", "grad_clip", "max_iters", "decay_lr", "warmup_iters", "lr_decay_iters", "min_lr",
    "eval_interval", "eval_iters", "log_interval", "wandb_project", "wandb_run_name",
)  # fmt: skip


def read_nanogpt(path: Path, saved: dict[str, Any], tokenizer: Tokenizer | None) -> Checkpoint:
    tensors, shape = without_wrappers(saved["model"]), saved["model_args"]
    keys = {name: value for name, value in saved.get("config", {}).items() if name in TRAINING_KEYS}
    dataset_folders = _dataset_folders(path, str(keys.get("dataset", "")))
    keys["dataset"] = next(
        (str(folder) for folder in dataset_folders if (folder / "train.bin").is_file()),
        keys.get("dataset", Config.dataset),
    )
    vocab_size = len(tensors["transformer.wte.weight"])
    if tokenizer is None:
        tokenizer = _find_tokenizer(path, dataset_folders, vocab_size)
    tokenizer.prompt_prefix = []  # nanoGPT samples from the bare prompt
    config = Config(
        **keys,
        **{name: shape[name] for name in ("n_layer", "n_head", "n_embd", "block_size")},
        arch="gpt2",
        vocab_size=vocab_size,
        eos_id=tokenizer.eos_id,
        bias="transformer.ln_f.bias" in tensors,
        tie_embeddings=None if head_is_embedding(tensors, "transformer.wte.weight") else False,
        document_mask=False,
    )
    weights = from_theirs(tensors, GPT2, config, str(path))
    step, optimizer = int(saved.get("iter_num", 0)), _adamw_state(saved.get("optimizer"), weights, config)
    has_loop = "best_val_loss" in saved and (
        optimizer or not step
    )  # or a resumed run would not be the same run
    loop = {"best_val_loss": float(saved["best_val_loss"]), "keeps_schedule": True} if has_loop else {}
    return Checkpoint(config, tokenizer, weights, step, optimizer, loop)


def _dataset_folders(path: Path, dataset: str) -> list[Path]:
    """Where data/<dataset> may be: in the checkout that holds the run, in the working folder, or in ours."""
    roots = [*path.resolve().parents[:4], Path.cwd(), checkout_root()]
    return [root / "data" / dataset for root in roots] if dataset else []


def _find_tokenizer(path: Path, dataset_folders: list[Path], vocab_size: int) -> Tokenizer:
    places = [folder / "meta.pkl" for folder in [path.parent, *dataset_folders]]
    meta_path = next((place for place in places if place.is_file()), None)
    if meta_path is None:
        if vocab_size in GPT2_VOCAB_SIZES:
            return load_tokenizer("gpt2")
        raise UserError(
            f"{path} has a vocabulary of {vocab_size} and no meta.pkl; copy its dataset's beside it"
        )
    meta = read_meta_pkl(meta_path)
    pieces = [meta["itos"][i] for i in range(len(meta.get("itos", ())))]
    size = len(pieces) or meta.get("vocab_size")
    if size != vocab_size:
        raise UserError(
            f"{meta_path} has {size} tokens but {path} has {vocab_size}; put the meta.pkl that it was "
            "trained with beside it"
        )
    if pieces and all(isinstance(piece, str) and len(piece) == 1 for piece in pieces):
        return char_tokenizer(pieces, eos=False)
    if vocab_size in GPT2_VOCAB_SIZES:
        return load_tokenizer("gpt2")
    warn(f"{meta_path} is not a table of characters, so text is read and written as token ids")
    return ids_tokenizer(vocab_size, -1)


def _adamw_state(saved: dict[str, Any] | None, weights: dict[str, Tensor], config: Config) -> dict[str, Any]:
    """The optimizer knows parameters only by their place in its groups, so put our names in that order.

    That of a fork with another optimizer is left out.
    """
    if not isinstance(saved, dict) or "param_groups" not in saved:
        return {}
    names = [name for name in weights if name != "lm_head.weight" or not config.tied]
    states = [saved["state"].get(index) for group in saved["param_groups"] for index in group["params"]]
    orders = [
        sorted(names, key=lambda name: weights[name].dim() < 2),  # matrices, then vectors, in module order
        # Before spring 2023: linear weights, then the rest, each sorted by name.
        sorted(names, key=lambda n: (weights[n].dim() < 2 or "embedding" in n, their_names(n, GPT2))),
    ]
    shapes = [state["exp_avg_sq"].shape if state and "exp_avg_sq" in state else None for state in states]
    for order in orders:
        if shapes == [weights[name].shape for name in order]:
            return dict(zip(order, states, strict=True))
    return {}
