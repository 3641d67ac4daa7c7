"""Earlier releases held documents out by their place in the file, and prompts by their rank. This lists them."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nanobst import run_record, upgrade
from nanobst.config import Config
from nanobst.data.corpus import Corpus
from nanobst.data.dataset_keys import is_same_data, parse
from nanobst.data.holdout import TEST, VAL, Fractions, packed, text_hash, unpacked
from nanobst.data.prepared import Part
from nanobst.data.sources import find_corpora
from nanobst.errors import UserError
from nanobst.ingest.corpora import RawCorpus
from nanobst.tokenizer.base import Tokenizer

# By `_source_name`: the `packed` hashes of that source's "val" and "test" items, or that its "tail" is held out.
Lists = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class ListedFractions(Fractions):
    """What the lists name is held out, whatever its hash."""

    lists: Lists = field(default_factory=dict)

    def assign(self, hashes: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray | None:
        exact = self.lists.get(_source_name(hashes))
        wanted = np.array([1 - self.val - self.test, self.val, self.test])
        if exact and exact.get("tail") and wanted[1:].any():
            return None
        listed, copies = np.zeros(len(hashes), int), _numbered(hashes)
        for own in [exact] if exact else self.lists.values():
            for n, split in (TEST, "test"), (VAL, "val"):
                listed[np.isin(copies, unpacked(own.get(split, ""))) & (wanted[n] > 0)] = n
        # A few listed items among many others are a chance overlap with other data, which needs a split of its own.
        if np.all(np.bincount(listed, minlength=3) >= wanted * (1e-9 if exact else len(hashes) / 10)):
            return listed
        by_hash = super().assign(hashes, lengths)
        return None if by_hash is None else np.where(listed, listed, by_hash)


def _source_name(hashes: np.ndarray) -> str:
    return f"{text_hash(hashes.tobytes()):016x}"


def _numbered(hashes: np.ndarray) -> np.ndarray:
    """Each hash plus the number of its copies before it, so that a list can name one copy."""
    order, copies = hashes.argsort(kind="stable"), np.empty_like(hashes)
    copies[order] = np.arange(len(hashes)) - np.searchsorted(hashes[order], hashes[order])
    return hashes + copies


def like_earlier_run(
    config: Config, tokenizer: Tokenizer, train: list[Corpus], load_dataset: Callable
) -> tuple[Fractions, Any]:
    """How `config.split_like` splits raw files, and the value that the key is saved with."""
    value, fractions = config.split_like, (config.val_fraction, config.test_fraction)
    if isinstance(value, str):
        if not (saved := run_record.read_json(Path(value).expanduser() / "config.json")):
            raise UserError(f"split_like={value} has no config.json; name a run's folder")
        value = upgrade.config(saved).get("split_like")
    if not (value and any(isinstance(corpus, RawCorpus) for corpus in train)):
        return Fractions(*fractions), value
    if old := value.get(upgrade.OLD_SPLIT):
        value = _held_out_lists(config, tokenizer, old, load_dataset)
    return ListedFractions(*fractions, value), value or None


def _held_out_lists(
    config: Config, tokenizer: Tokenizer, old: dict[str, Any], load_dataset: Callable
) -> Lists:
    """`old` is what an earlier run read, and how, as `upgrade.config` has noted it."""
    then = replace(config, **old["keys"], checker="", gpt_mode="next_token", eval_only=True)
    as_split = {name: getattr(then, name) for name in ("block_size", "val_fraction", "test_fraction")}
    now = replace(config, **as_split, eval_only=True)
    is_same_file = is_same_data(then.dataset, now.dataset)
    is_there = all(os.path.isabs(path) for paths, _ in parse(then.dataset) for path in paths)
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
        # Every release has read these formats alike, so other tokens mean an edit.
        files = [file for corpus in _raw_corpora(config) for file in corpus.all_files]
        are_documents = all(file.layout == "text" and file.format in ("plain", "jsonl") for file in files)
        held_some_out = any("val" in own for own in (unproven or {}).values())
        if are_documents and held_some_out and not config.val_dataset:
            raise UserError(
                f"{config.dataset} has changed since an earlier release split it by the order of its documents, so "
                f"those that {config.init_from} never saw cannot be found; "
                "restore it, or name new ones with --val_dataset"
            )
    return unproven or {}


def _raw_corpora(config: Config) -> list[RawCorpus]:
    return [corpus for corpus in find_corpora(config.dataset, config) if isinstance(corpus, RawCorpus)]


def _lists(config: Config, tokenizer: Tokenizer, is_first_release: bool) -> Lists:
    lists: Lists = {}
    named = [split for split in ("val", "test") if getattr(config, f"{split}_dataset")]
    for corpus in _raw_corpora(config):
        fractions = Fractions(config.val_fraction, config.test_fraction).unless_in([*named, *corpus.files])
        part = corpus.open(tokenizer, Fractions())["train"]
        by_layout, hashes = _documents if part.rows is None else _rows, part.items["hash"]
        sides = by_layout(part, (fractions.val, fractions.test), is_first_release)
        own = {split: packed(_numbered(hashes)[sides == n]) for n, split in ((VAL, "val"), (TEST, "test"))}
        lists[_source_name(hashes)] = {"tail": True} if sides is None else own
    return lists


def _rows(part: Part, shares: tuple[float, float], is_first_release: bool) -> np.ndarray:
    keys = part.items["hash"]
    if is_first_release and part.texts:  # the spaces at a prompt's end counted
        keys = np.array([text_hash(part.texts.of(start)[0]) for start in part.items["start"]], np.uint64)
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
    lengths = [len(text) + 1 for text in texts]
    keys = np.array([text_hash(text.tobytes()) for text in texts], np.uint64)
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
