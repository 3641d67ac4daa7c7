"""Earlier releases held documents out by their place in the file, and prompts by their rank. This lists them."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nanobst.config import Config
from nanobst.data import spelling
from nanobst.data.contents import key_of
from nanobst.data.corpus import find_corpora
from nanobst.data.datasets import load_dataset
from nanobst.data.prepared import Part
from nanobst.data.sides import Lists, Shares, numbered, packed, source_name
from nanobst.data.split_keys import is_same_data
from nanobst.errors import UserError
from nanobst.ingest.corpora import RawCorpus
from nanobst.tokenizer.base import Tokenizer
from nanobst.upgrade import OLD_SPLIT


def held_out_lists(config: Config, tokenizer: Tokenizer) -> Lists:
    """`config.split_like` as lists. `upgrade.config` has left there what an earlier run read, and how."""
    if not (old := config.split_like.get(OLD_SPLIT)):
        return config.split_like
    then = replace(config, **old["keys"], checker="", gpt_mode="next_token", eval_only=True)
    now = replace(config, block_size=then.block_size, eval_only=True)
    is_same_file = is_same_data(then.dataset, now.dataset)
    is_there = all(os.path.isabs(path) for paths, _ in spelling.parse(then.dataset) for path in paths)
    unproven = None
    for keys in [then, now] if is_there else [now]:  # the data may have been moved
        with suppress(UserError):
            lists = _lists(keys, tokenizer, old["is_first_release"])
            if load_dataset(replace(keys, split_like=lists), tokenizer).fingerprint == old["fingerprint"]:
                return lists
            if unproven is None and (keys is then or is_same_file or not old["fingerprint"]):
                unproven = lists
    # Resuming and scoring refuse other data by themselves. A rank of a prompt hardly moves, but a place does.
    if is_same_file and old["fingerprint"] and config.init_from != "resume" and not config.eval_only:
        _refuse_edited_documents(config, unproven or {})
    return unproven or {}


def _refuse_edited_documents(config: Config, lists: Lists) -> None:
    """Of the files that every release has read alike, so that other tokens mean an edit."""
    files = [
        f for own in find_corpora(config.dataset, config) if isinstance(own, RawCorpus) for f in own.raw_files
    ]
    are_documents = all(file.layout == "text" and file.format in ("plain", "jsonl") for file in files)
    if are_documents and not config.val_dataset and any("val" in own for own in lists.values()):
        raise UserError(
            f"{config.dataset} has changed since an earlier release split it by the order of its documents, so those "
            f"that {config.init_from} never saw cannot be found; restore it, or name new ones with --val_dataset"
        )


def _lists(config: Config, tokenizer: Tokenizer, is_first_release: bool) -> Lists:
    lists: Lists = {}
    for corpus in find_corpora(config.dataset, config):
        if isinstance(corpus, RawCorpus) and corpus.raw:
            named = [split for split in ("val", "test") if getattr(config, f"{split}_dataset")]
            shares = Shares(config.val_fraction, config.test_fraction).unless_in([*named, *corpus.raw])
            part = corpus.open(tokenizer, Shares())["train"]
            by_layout = _documents if part.rows is None else _rows
            sides, keys = by_layout(part, (shares.val, shares.test), is_first_release), part.items["key"]
            own: dict[str, Any] = {"tail": True}
            if sides is not None:
                own = {split: packed(numbered(keys)[sides == n]) for n, split in ((1, "val"), (2, "test"))}
            lists[source_name(keys)] = own
    return lists


def _rows(part: Part, shares: tuple[float, float], is_first_release: bool) -> np.ndarray:
    keys = part.items["key"]
    if is_first_release and part.texts:  # the spaces at a prompt's end counted
        keys = np.array([key_of(part.texts.of(start)[0]) for start in part.items["start"]], np.uint64)
    distinct, ranks = np.unique(keys, return_inverse=True)
    val, test = (max(round(len(distinct) * share), 1) if share else 0 for share in shares)
    return np.select([ranks < val, ranks < val + test], [1, 2], 0)


def _documents(part: Part, shares: tuple[float, float], is_first_release: bool) -> np.ndarray | None:
    """None if the tail was held out."""
    starts, numbers = part.items["start"].tolist(), np.arange(len(part.items))
    ids = np.memmap(part.tokens.files[0].path, part.tokens.files[0].dtype, "r")
    if ids[-1] != part.meta["eos_id"]:  # a single text
        return None
    texts = np.split(np.asarray(ids[:-1]), starts[1:])
    texts = [text[int(text[0] == part.meta["eos_id"]) :] for text in texts]
    lengths, keys = (
        [len(text) + 1 for text in texts],
        np.array([key_of(t.tobytes()) for t in texts], np.uint64),
    )
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    tries = [(numbers, _evenly)]
    if len(first) < len(numbers) and not is_first_release:  # a repeat went with its first appearance
        tries[:0] = [(first.argsort().argsort()[which], choose) for choose in (_evenly, _smallest_first)]
    for groups, choose in tries:
        sizes = np.bincount(groups, lengths)
        sides = choose(sizes, shares)
        due = sizes.sum() * np.array([(1 - sum(shares)) / 2, shares[0] / 10, shares[1] / 10])
        if np.all(np.bincount(sides, sizes, 3) >= due):
            return sides[groups]
    return None


def _evenly(sizes: np.ndarray, shares: tuple[float, float]) -> np.ndarray:
    draws = (np.arange(len(sizes)) - 1) * ((math.sqrt(5) - 1) / 2) % 1
    sides = np.select([draws < shares[0], draws < sum(shares)], [1, 2], 0)
    if shares[1]:
        sides[2:3] = 2
    return sides


def _smallest_first(sizes: np.ndarray, shares: tuple[float, float]) -> np.ndarray:
    sides, left = np.zeros(len(sizes), int), sizes.argsort(kind="stable")[:-1]
    for side, share in enumerate(shares, 1):
        before = sizes[left].cumsum() - sizes[left]
        taken = min(np.count_nonzero(before < share * sizes.sum()), len(left) - (side == 1 and shares[1] > 0))
        sides[left[:taken]], left = side, left[taken:]
    return sides
