"""The sources of data behind a dataset key, the splits that each comes with, and the tokenizer that they share."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nanobst.config import Config
from nanobst.data import dataset_keys, prepared
from nanobst.data.holdout import Fractions
from nanobst.data.prepared import Part
from nanobst.errors import UserError
from nanobst.paths import checkout_root
from nanobst.tokenizer.kinds import Tokenizer, tokenizer_from_state


@dataclass
class Corpus:
    """A prepared folder. `nanobst.ingest.corpora` has the other kinds: raw files, and other tools' tokens."""

    paths: list[str]
    weight: float | None
    meta: dict[str, Any]  # its meta.json, or as much of one as is known

    @property
    def name(self) -> str:
        return self.paths[0] + (f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else "")

    @property
    def layout(self) -> str:
        """text, rows or graphs."""
        return self.meta["layout"]

    @property
    def has_chats(self) -> bool:
        return bool(self.meta.get("has_chats"))

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The one that is stored with the data."""
        return tokenizer_from_state(self.meta["tokenizer"]) if "tokenizer" in self.meta else None

    def stored_parts(self, tokenizer: Tokenizer) -> dict[str, Part]:
        parts = prepared.open_parts(Path(self.paths[0]), self.meta, tokenizer.plain_size)
        if not len(parts["train"].items):
            from nanobst.upgrade.folders import with_items

            return {split: with_items(part, self.tokenizer or tokenizer) for split, part in parts.items()}
        return parts

    def open(self, tokenizer: Tokenizer, fractions: Fractions) -> dict[str, Part]:
        """The splits that the data comes with. Those that it lacks are the tail of its training part."""
        parts = self.stored_parts(tokenizer)
        whole, fractions = parts["train"], fractions.unless_in(parts)
        val, test = fractions.tail(len(whole))
        parts["train"] = whole[:val]
        if fractions.val:
            parts["val"] = whole[val:test]
        if fractions.test:
            parts["test"] = whole[test:]
        return parts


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
