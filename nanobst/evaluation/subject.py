"""Put a checkpoint together with the rows that it is to be measured on, which it may never have seen."""

from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch

from nanobst.checkpoint.format import Checkpoint
from nanobst.config import RULES_VERSION, Config
from nanobst.data.corpus import find_corpora
from nanobst.data.datasets import load_dataset, load_whole
from nanobst.data.spelling import is_task
from nanobst.data.splits import Split
from nanobst.errors import UserError, say
from nanobst.evaluation.data_keys import DataKeys
from nanobst.models import model_from_weights, with_model
from nanobst.tokenizer.chat import for_chats
from nanobst.tokenizer.kinds import Tokenizer
from nanobst.user_files import SAVED, is_task_file

MAX_ROW_TOKENS = 1 << 14  # of a row that is longer than those of training


class Subject(NamedTuple):
    model: Any  # in float32 and ready for rows as long as the split's
    tokenizer: Tokenizer
    split: Split
    name: str  # val, test or all


def open_subject(checkpoint: Checkpoint, model: str, keys: DataKeys, device: torch.device) -> Subject:
    trained = with_model(checkpoint.config, model, getattr(keys, "arch", ""))
    if not keys.dataset and not checkpoint.loop and trained.dataset == Config.dataset:
        raise UserError("this checkpoint does not say what it was trained on; name the data with --dataset")
    config, tokenizer = _with_keys(trained, keys), checkpoint.tokenizer
    # Learned positions end where their table does. Rotary ones go on.
    has_table = any(name.endswith("position_embedding.weight") for name in checkpoint.model)
    corpora = [] if is_task(config.dataset) else find_corpora(config.dataset, config, "whole")
    if any(corpus.has_chats for corpus in corpora):
        tokenizer = for_chats(tokenizer)
    # Text is cut to fit the context, whereas a row with a prompt is as long as it is.
    if keys.block_size is None and all(corpus.layout != "text" for corpus in corpora):
        config = replace(config, block_size=max(config.context_size, 0 if has_table else MAX_ROW_TOKENS))
    name: str = keys.split if keys.split != "auto" else "all" if keys.dataset else "val"
    split, name, answer_length = _open_split(config, tokenizer, name)

    longest = split.width - 1
    _report_length(longest, trained, has_table)
    if corpora and split.check is None and is_task_file(trained.dataset):
        say(
            f"if its task has a check, --checker={trained.dataset.removeprefix(SAVED)} judges these rows by it"
        )
    config = replace(
        config,
        block_size=max(trained.block_size, longest),
        context_length=min(config.context_length, (split.first_answer or longest) - 1),
        answer_length=answer_length,
        document_mask=config.document_mask and not split.holds_eos,  # or a chat's EOS would hide its question
    )
    network = model_from_weights(config, checkpoint.model).to(device, torch.float32)
    return Subject(network.requires_grad_(False), tokenizer, split, name)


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


def _with_keys(config: Config, keys: DataKeys) -> Config:
    given = {spec.name: value for spec in fields(DataKeys) if (value := getattr(keys, spec.name)) is not None}
    del given["split"]
    given["file_keys"] = (config.file_keys or {}) | given.get("file_keys", {}) or None
    if not given.get("dataset", True):
        raise UserError("dataset is empty; name the data, or leave the key out for the run's own")
    if keys.dataset:
        given |= {"val_dataset": "", "test_dataset": ""}
        if (keys.rules_version or config.rules_version) < RULES_VERSION and not is_task(keys.dataset):
            say(
                f"files are read by this run's older rules; --rules_version={RULES_VERSION} reads chats and tables"
            )
    return replace(config, **given, compile=False, prepare_batch=None)


def _open_split(config: Config, tokenizer: Tokenizer, name: str) -> tuple[Split, str, int]:
    """The rows, their name, and the length of their answers if that is declared."""
    if name == "all" and not is_task(config.dataset):
        return load_whole(config, tokenizer), name, config.answer_length
    dataset = load_dataset(config, tokenizer)
    length = dataset.required.get("answer_length", 0 if is_task(config.dataset) else config.answer_length)
    if name != "test":  # a task has no end, so all of it means all that it holds out
        return dataset.val, "val", length
    if dataset.test is None:
        raise UserError("this data has no test split; use --split=val, or name a test file with --dataset")
    return dataset.test, name, length
