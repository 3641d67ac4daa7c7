"""What a new and a resumed run both do to their config: fill in the files' keys, and fit the model to the data."""

import json
from dataclasses import replace
from typing import Any

from nanobst import models, user_files
from nanobst.config import Config
from nanobst.data.assembling import eos_of
from nanobst.data.datasets import Dataset
from nanobst.data.spelling import anchored
from nanobst.errors import UserError, say
from nanobst.file_keys import DATA_KEYS, named_schemas
from nanobst.keys import keys_of


def with_file_keys(config: Config) -> Config:
    """With a value for each key that the run's model, tasks and checker declare, and for no other."""
    config = models.choose_model(config, config.model_name)
    values: dict[str, Any] = {}
    for schema in [*models.model_schemas(config), *named_schemas(config.to_dict(), keys_of(Config)).values()]:
        values |= config.values_of(schema)
    if ignored := (config.file_keys or {}).keys() - values.keys():
        say(f"this model and data have no use for {models.listed(ignored)}")
    for name, value in values.items():
        try:
            json.dumps(value)
        except TypeError:
            raise UserError(
                f"the key {name} is saved with the weights; make it a number, text or a list"
            ) from None
    return replace(config, file_keys=values or None)


def fit_to_data(config: Config, dataset: Dataset) -> Config:
    tokenizer = dataset.tokenizer
    if 0 < config.vocab_size < tokenizer.vocab_size:
        raise UserError(
            f"vocab_size={config.vocab_size} is too small for this data's {tokenizer.vocab_size} tokens; "
            "leave it out, or use data and a gpt_mode that fit the model"
        )
    vocab_size = config.vocab_size or tokenizer.vocab_size
    eos_id = eos_of(config, tokenizer)
    if eos_id >= vocab_size:
        raise UserError(
            f"eos_id={eos_id} is not a token of this vocabulary; set it to one below {vocab_size}"
        )
    paths = {name: anchored(getattr(config, name)) for name in DATA_KEYS}  # to resume from anywhere
    checker = config.checker and user_files.spelled(config.checker)
    return replace(config, vocab_size=vocab_size, eos_id=eos_id, checker=checker, **paths)
