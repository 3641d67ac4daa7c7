"""Put a checkpoint together with the rows that it is to be measured on, which it may never have seen."""

from dataclasses import replace
from typing import Any

import torch

from nanobst import check
from nanobst.api import Source, open_source
from nanobst.checkpoint.format import Checkpoint
from nanobst.config import Config
from nanobst.data import dataset_keys
from nanobst.data.contamination import require_held_out
from nanobst.data.dataset_keys import DATA_KEY, HELD_OUT, is_same_data, is_task
from nanobst.data.datasets import load_dataset, load_whole
from nanobst.data.sources import find_corpora
from nanobst.data.splits import Split
from nanobst.errors import UserError, say
from nanobst.evaluation.data_keys import DataKeys
from nanobst.models import model_from_weights, own_keys, with_keys_for_data, with_model
from nanobst.tasks.task import open_task
from nanobst.tokenizer.base import Tokenizer
from nanobst.tokenizer.chat import for_chats
from nanobst.user_files import SAVED, is_task_file

MAX_ROW_TOKENS = 1 << 14  # of a row that is longer than those of training


def load_with_data(source: Source, keys: DataKeys, device: torch.device) -> tuple[Any, Tokenizer, Split, str]:
    """The model, in float32 and ready for rows as long as the split's, and the split's name: val, test or all."""
    checkpoint = open_source(source, keys.n_head, keys.tokenizer)
    trained = with_model(checkpoint.config, keys.model, keys.arch)
    if not keys.dataset and not checkpoint.loop and trained.dataset == Config.dataset:
        raise UserError("this checkpoint does not say what it was trained on; name the data with --dataset")
    (config, name), tokenizer = _data_to_score(trained, keys), checkpoint.tokenizer
    # Learned positions end where their table does. Rotary ones go on.
    has_table = any(name.endswith("position_embedding.weight") for name in checkpoint.model)
    corpora = [] if is_task(config.dataset) else find_corpora(config.dataset, config, "whole")
    if any(corpus.has_chats for corpus in corpora):
        tokenizer = for_chats(tokenizer)
    # Text is cut to fit the context, whereas a row with a prompt is as long as it is.
    is_text = any(corpus.layout == "text" for corpus in corpora)
    is_text = is_text or (not corpora and open_task(config.dataset, config).has_documents)
    if keys.block_size is None and not is_text:
        config = replace(config, block_size=max(config.context_size, 0 if has_table else MAX_ROW_TOKENS))
    split, answer_length = _open_split(config, checkpoint, tokenizer, name)

    longest = split.width - 1
    _report_length(longest, trained, has_table)
    if corpora and split.check is None and is_task_file(trained.dataset):
        task = trained.dataset.removeprefix(SAVED)
        say(f"if its task has a check, --checker={task} judges these rows by it")
    config = replace(
        config,
        block_size=max(trained.block_size, longest),
        context_length=min(config.context_length, (split.first_answer or longest) - 1),
        answer_length=answer_length,
        document_mask=config.document_mask and not split.holds_eos,  # or a chat's EOS would hide its question
    )
    config = with_keys_for_data(config, [split])
    network = model_from_weights(config, checkpoint.model).to(device, torch.float32)
    if network.reads_both_ways:  # its pair loss is scored too
        check.choose_losses(network)
    return network.requires_grad_(False), tokenizer, split, name


def _report_length(longest: int, trained: Config, has_table: bool) -> None:
    if longest > trained.block_size and has_table:
        raise UserError(
            f"these rows have {longest} tokens, and this model has learned only {trained.block_size} "
            "positions; score shorter ones"
        )
    if longest > trained.context_size:
        say(
            f"rows of up to {longest} tokens are scored whole, past the {trained.context_size} that this model "
            f"was trained on; --block_size={trained.context_size} sets that as the limit"
        )


def _open_split(config: Config, checkpoint: Checkpoint, tokenizer: Tokenizer, name: str) -> tuple[Split, int]:
    """The rows, and the length of their answers if that is declared."""
    if name == "all":
        return load_whole(config, tokenizer), config.answer_length
    dataset = load_dataset(config, tokenizer)
    if (split := getattr(dataset, name)) is None:
        raise UserError("this data has no test split; use --split=val, or name test data with --test_dataset")
    require_held_out(config, dataset, checkpoint.config, checkpoint.loop, name)
    declared = 0 if is_task(config.dataset) else config.answer_length
    return split, dataset.required.get("answer_length", declared)


def _data_to_score(trained: Config, keys: DataKeys) -> tuple[Config, str]:
    """The config, and the split's name: val, test or all. A task that is scored becomes the config's only data."""
    given = {name: value for name in DataKeys.__annotations__ if (value := getattr(keys, name)) is not None}
    name, flags, named = given.pop("split"), given.pop("file_keys", {}), keys.dataset
    if not given.get("dataset", True):
        raise UserError("dataset is empty; name the data, or leave the key out for the run's own")
    if name == "auto":
        asked = [split for split in HELD_OUT if given.get(f"{split}_keys") or given.get(DATA_KEY[split])]
        name = asked[0] if asked else "all" if named else "val"
    roles = [split for split, key in DATA_KEY.items() if is_same_data(named, getattr(trained, key))]
    is_whole_task = name == "all" and is_task(named or trained.dataset)
    if is_whole_task:  # a task has no end, so all of it means all that it holds out
        name = "test" if roles == ["test"] else "val"

    is_own = (is_task(named) and name in roles) or ("train" in roles and name != "all")
    if named and is_own:
        del given["dataset"]
        trained = replace(trained, **{DATA_KEY[split]: named for split in roles})
    elif named:
        trained = replace(trained, val_dataset="", test_dataset="", val_keys=None, test_keys=None)
    if is_whole_task and name == "val" and name not in roles and trained.val_dataset:
        trained = replace(trained, val_dataset="", val_keys=None)

    file_keys = (trained.file_keys or {}) | flags
    if named and not roles:
        file_keys |= dataset_keys.own_defaults(named, "dataset", but=[*flags, *own_keys(trained)])
    for split in HELD_OUT:  # a key that is given now holds against those that the run had
        kept = dataset_keys.keys_after(trained, split, given.get(DATA_KEY[split]), but=[*flags, *given])
        given[f"{split}_keys"] = kept | given.get(f"{split}_keys", {}) or None
    config = replace(
        trained, **given, file_keys=file_keys or None, compile=False, prepare_batch=None, eval_only=True
    )
    return (config if name == "all" else _alone(config, name)), name


def _alone(config: Config, name: str) -> Config:
    """If the split comes from a task, a config that runs no other file."""
    value, key = dataset_keys.source_of(config, name)
    own = dataset_keys.for_split(config, name)
    if not is_task(value):
        return config
    has_test = name == "test" and (key == "test_dataset" or config.test_keys or config.test_fraction)
    alone: dict[str, Any] = {"val_dataset": "", "val_keys": None, "test_keys": None}
    return replace(own, dataset=value, test_dataset=value if has_test else "", **alone)
