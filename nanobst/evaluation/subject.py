"""Put a checkpoint together with the rows that it is to be measured on, which it may never have seen."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from nanobst import check
from nanobst.checkpoint.format import Checkpoint
from nanobst.config import Config
from nanobst.data.corpus import find_corpora
from nanobst.data.datasets import load_dataset, load_whole
from nanobst.data.spelling import is_task
from nanobst.data.splits import Split
from nanobst.data.unseen import require_held_out
from nanobst.errors import UserError, say
from nanobst.evaluation.data_keys import DataKeys
from nanobst.evaluation.which_data import data_to_score
from nanobst.models import model_from_weights, with_keys_for_data, with_model
from nanobst.tasks.task import open_task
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
    (config, name), tokenizer = data_to_score(trained, keys), checkpoint.tokenizer
    # Learned positions end where their table does. Rotary ones go on.
    has_table = any(name.endswith("position_embedding.weight") for name in checkpoint.model)
    corpora = [] if is_task(config.dataset) else find_corpora(config.dataset, config, "whole")
    if any(corpus.has_chats for corpus in corpora):
        tokenizer = for_chats(tokenizer)
    # Text is cut to fit the context, whereas a row with a prompt is as long as it is.
    is_text = any(corpus.layout == "text" for corpus in corpora)
    if keys.block_size is None and not (
        is_text or (not corpora and open_task(config.dataset, config).has_documents)
    ):
        config = replace(config, block_size=max(config.context_size, 0 if has_table else MAX_ROW_TOKENS))
    split, answer_length = _open_split(config, checkpoint, tokenizer, name)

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
    config = with_keys_for_data(config, [split])
    network = model_from_weights(config, checkpoint.model).to(device, torch.float32)
    if network.reads_both_ways:  # its pair loss is scored too
        check.choose_losses(network)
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


def _open_split(config: Config, checkpoint: Checkpoint, tokenizer: Tokenizer, name: str) -> tuple[Split, int]:
    """The rows, and the length of their answers if that is declared."""
    if name == "all":
        return load_whole(config, tokenizer), config.answer_length
    dataset = load_dataset(config, tokenizer)
    if (split := getattr(dataset, name)) is None:
        raise UserError("this data has no test split; use --split=val, or name test data with --test_dataset")
    require_held_out(config, dataset, checkpoint.config, checkpoint.loop, name)
    return split, dataset.required.get(
        "answer_length", 0 if is_task(config.dataset) else config.answer_length
    )
