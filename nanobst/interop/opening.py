"""Open a model from wherever it comes, recognised by content, and grow a BST out of a GPT."""

import os
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from nanobst.checkpoint import run_folder
from nanobst.checkpoint.format import Checkpoint, is_sharded, load_file, read_checkpoint
from nanobst.errors import UserError, first_line
from nanobst.interop.import_checkpoints import best_of_microsoft, read_microsoft, read_nanogpt
from nanobst.interop.import_hf import holds_model, read_hf
from nanobst.interop.weight_names import weight_shapes
from nanobst.tokenizer.base import Tokenizer
from nanobst.tokenizer.kinds import CharTokenizer, IdsTokenizer

GPT2_NAMES = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")


def open_model(
    source: str, n_head: int = 0, tokenizer: Tokenizer | None = None, eos_id: int = -1
) -> Checkpoint:
    """A run folder, a checkpoint (ours, nanoGPT's or microsoft/BST's), gpt2*, or hf:NAME_OR_FOLDER.

    `n_head`, `tokenizer` and `eos_id` stand in for what a foreign checkpoint does not hold.
    """
    try:
        checkpoint = _open(source, n_head, tokenizer)
    except (KeyError, TypeError, AttributeError, IndexError) as error:  # a file's contents can be anything
        problem = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"{source} is incomplete or from a modified project ({problem}); check it") from error
    if tokenizer is not None and checkpoint.path is not None:  # only ours are read from a path
        raise UserError(f"{source} holds its own tokenizer; drop --tokenizer")
    if checkpoint.tokenizer.vocab_size > checkpoint.config.vocab_size:
        raise UserError(
            f"the tokenizer has {checkpoint.tokenizer.vocab_size} tokens but {source} has only "
            f"{checkpoint.config.vocab_size}; use the tokenizer that it was trained with"
        )
    if eos_id not in (-1, checkpoint.config.eos_id):
        return _with_eos_id(checkpoint, eos_id, source)
    if checkpoint.path is None and checkpoint.config.document_mask and checkpoint.config.eos_id < 0:
        raise UserError(
            f"{source} does not say which id ends a document; put its tokenizer.json beside it, or run "
            f"convert.py {source} {f'--n_head={n_head} ' * bool(n_head)}--eos_id=N --out=model.pt"
        )
    return checkpoint


def _with_eos_id(checkpoint: Checkpoint, eos_id: int, source: str) -> Checkpoint:
    if checkpoint.tokenizer.kind != "ids":
        raise UserError(f"the tokenizer of {source} already decides its EOS; drop --eos_id")
    tokenizer = IdsTokenizer(checkpoint.tokenizer.vocab_size, eos_id)
    tokenizer.prompt_prefix = [eos_id] if checkpoint.tokenizer.prompt_prefix else []
    return Checkpoint(replace(checkpoint.config, eos_id=eos_id), tokenizer, checkpoint.model, checkpoint.step)


def hub_name(source: str) -> str:
    """What a source that is spelled as a Hugging Face model stands for: a name on the hub, or a folder."""
    if source in GPT2_NAMES:  # for a folder of that name, say ./gpt2
        return f"openai-community/{source}"
    return source.removeprefix("hf:") if source.startswith("hf:") else ""


def _open(source: str, n_head: int, tokenizer: Tokenizer | None) -> Checkpoint:
    if name := hub_name(source):
        return read_hf(name, tokenizer)
    path = Path(source).expanduser()
    if path.name in run_folder.POINTERS and path.is_file():
        return _open_pointed(path, n_head, tokenizer)
    if not source or not path.exists():
        raise UserError(
            f"there is no checkpoint or run folder {source!r}; give a path, one of {', '.join(GPT2_NAMES)}, "
            "or hf:NAME"
        )
    if path.is_file() or is_sharded(path):
        return _open_file(path, n_head, tokenizer)
    if found := best_of_microsoft(path):  # first, since its files are named as ours are
        return _open_file(found, n_head, tokenizer)
    if (ours := run_folder.best_checkpoint(path)) is not None:
        return ours
    if (found := path / run_folder.NANOGPT_CHECKPOINT).is_file():
        return _open_file(found, n_head, tokenizer)
    if holds_model(path):
        return read_hf(str(path), tokenizer)
    fix = f"did you mean {newest}?" if (newest := run_folder.newest_run(path)) else "check the path"
    raise UserError(f"{source} holds no checkpoint; {fix}")


def _open_pointed(pointer: Path, n_head: int, tokenizer: Tokenizer | None) -> Checkpoint:
    """The run may be live. It moves a pointer before it deletes a checkpoint, so a second look finds the new one."""
    while path := run_folder.read_pointer(pointer.parent, pointer.name):
        try:
            checkpoint = _open_file(path, n_head, tokenizer)
            if checkpoint.path is not None and not dist.is_initialized():  # ranks each read their own part
                checkpoint.hold_weights()
            return checkpoint
        except (UserError, OSError):
            if os.path.lexists(path):
                raise
    raise UserError(f"{pointer} names no checkpoint in its folder; give the run's folder or a checkpoint")


def _open_file(path: Path, n_head: int, tokenizer: Tokenizer | None) -> Checkpoint:
    if path.is_dir():
        return read_checkpoint(path)
    if path.suffix == ".safetensors":
        raise UserError(f"{path} holds weights alone; give its folder, with config.json and the tokenizer")
    saved = load_file(path)
    keys = set(saved) if isinstance(saved, dict) else set()
    if "format_version" in keys:
        return read_checkpoint(path, verify=False)  # load_file just did
    if {"model", "model_args"} <= keys:
        return read_nanogpt(path, saved, tokenizer)
    if {"encoder", "text_head"} <= keys or {"model", "training_steps"} <= keys:
        return read_microsoft(path, saved, n_head, tokenizer)
    raise UserError(
        f"{path} is not a checkpoint of nanoBST, nanoGPT or microsoft/BST; for Hugging Face, give the folder"
    )


def warm_start(gpt: Checkpoint) -> Checkpoint:
    """A BST whose next-token predictions start as the GPT's. Both encoders are copies of the GPT.

    A shallower backward encoder takes the GPT's first blocks.

    The head is [f; b] + down(swiglu(up([f; b]))). With `down` at zero and no norm it hands f to the
    output layer unchanged. `up` is left out and so keeps its random start, or no gradient would flow.
    """
    gpt = _with_eos(gpt)
    config = replace(gpt.config, model="bst", bst_head_norm=False, document_mask=True, gpt_mode="next_token")
    if config.bst_backward_layers > config.n_layer:
        raise UserError(f"the GPT has only {config.n_layer} blocks to copy; lower bst_backward_layers")
    weights = {}
    for name, shape in weight_shapes(config).items():
        old = name.removeprefix("forward_").removeprefix("backward_")
        if name.startswith(("head.down.", "gap_embedding.")):
            weights[name] = torch.zeros(shape)
        elif old in gpt.model and not name.startswith("head."):
            weights[name] = gpt.model[old].clone() if name.startswith("backward_") else gpt.model[old]
    return Checkpoint(config, gpt.tokenizer, weights)


def _with_eos(gpt: Checkpoint) -> Checkpoint:
    """A BST needs an EOS, and nanoGPT's character models have none.

    Its row is the mean of the others, so its logit is their mean, and it adds under 1 / V to the loss.
    """
    if gpt.config.eos_id >= 0:
        return gpt
    if not isinstance(gpt.tokenizer, CharTokenizer):
        raise UserError("a BST needs an EOS token and this GPT has none; name one with convert.py --eos_id")
    size, tokenizer = gpt.tokenizer.vocab_size, gpt.tokenizer.with_more("", eos=True)
    weights = dict(gpt.model)
    for name in ("token_embedding.weight", "lm_head.weight"):
        weights[name] = torch.cat([weights[name][:size], weights[name][:size].mean(dim=0, keepdim=True)])
    return Checkpoint(replace(gpt.config, vocab_size=size + 1, eos_id=size), tokenizer, weights)
