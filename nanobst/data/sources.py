"""Find the sources of data behind a dataset key, and the one tokenizer that they share."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanobst.config import Config
from nanobst.data import dataset_keys, prepared
from nanobst.data.corpus import Corpus
from nanobst.errors import UserError
from nanobst.paths import checkout_root
from nanobst.tokenizer.kinds import Tokenizer


def find_corpora(value: Any, config: Config, role: str = "train") -> list[Corpus]:
    """`role` is the split whose key gave this value, or "whole" to take no notice of splits."""
    corpora = []
    for paths, weight in dataset_keys.parse(value):
        named = [Path.cwd() / "data" / paths[0], checkout_root() / "data" / paths[0]]
        folder = next(filter(os.path.exists, [Path(os.path.expanduser(paths[0])), *named]), None)
        is_one = len(paths) == 1 and folder and folder.name not in dataset_keys.BUILT_IN
        if folder and is_one and prepared.is_prepared(folder):
            corpora.append(Corpus([str(folder)], weight, prepared.read_meta(folder)))
        else:
            from nanobst.ingest.corpora import corpora_in  # a run on a prepared folder never loads this

            corpora += corpora_in(paths, weight, config, role)
    return corpora


def characters_in(corpora: list[Corpus], config: Config) -> set[str]:
    """Those of the raw files among them."""
    from nanobst.ingest.corpora import RawCorpus, new_tokenizer

    raw: list[Corpus] = [corpus for corpus in corpora if isinstance(corpus, RawCorpus)]
    return set(getattr(new_tokenizer(raw, replace(config, tokenizer="char")), "chars", "")) if raw else set()


def choose_tokenizer(corpora: list[Corpus], config: Config, given: Tokenizer | None) -> Tokenizer:
    """The checkpoint's, else the data's own, else the one that the config names. All data must fit it."""
    tokenizer = given or next((corpus.tokenizer for corpus in corpora if corpus.tokenizer), None)
    if tokenizer is None or not (given or config.tokenizer in ("auto", tokenizer.name)):
        from nanobst.ingest.corpora import new_tokenizer

        tokenizer = new_tokenizer(corpora, config)
    for corpus in corpora:
        stored = corpus.tokenizer
        if stored and not _means_the_same(stored, tokenizer):
            raise UserError(
                f"{corpus.name} was prepared with another tokenizer ({stored.name}, {stored.plain_size} ids) than "
                f"{'the model' if given else 'this run'} has ({tokenizer.name}, {tokenizer.plain_size} ids); "
                "point --dataset at its raw text instead"
            )
        if corpus.has_chats:
            from nanobst.tokenizer.chat import for_chats

            tokenizer = for_chats(tokenizer)
            if stored and stored.conventions.chat_template != tokenizer.conventions.chat_template:
                raise UserError(
                    f"{corpus.name} was prepared with another chat template than the model has; "
                    "point --dataset at its raw chats instead"
                )
    return tokenizer


def _means_the_same(data: Tokenizer, model: Tokenizer) -> bool:
    """Whether the data's ids mean the same to the model. A model from nanoGPT has no id for our EOS."""
    if data.identity() == model.identity():
        return True
    size = data.plain_size - (model.eos_id < 0 and data.eos_id == model.plain_size)
    if size > model.plain_size or "ids" in (data.kind, model.kind):
        return size <= model.plain_size
    return all(data.token_bytes(token) == model.token_bytes(token) for token in range(size))
