"""A trained model is only scored on what it never saw. Its checkpoint lists the hashes of what it did see."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nanobst.config import Config
from nanobst.data.dataset_keys import BUILT_IN, DATA_KEY, HELD_OUT, is_same_data, is_task
from nanobst.data.datasets import Dataset, load_dataset
from nanobst.data.holdout import packed, unpacked, whole_hashes
from nanobst.errors import UserError, warn

Loop = dict[str, Any]  # of a checkpoint
MOST_SEEN = 1 << 16  # of more documents and prompts than these, a checkpoint lists a sample


def split_keys_after(base: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The keys that a run takes from the one that it starts from, unless they are given.

    A larger fraction is refused here, since `refuse_seen` has no list of a task's generated prompts.
    """
    kept, dataset = {"split_like": base.split_like}, given.get("dataset")
    if dataset in BUILT_IN or not is_same_data(dataset, base.dataset):
        return kept
    for split in HELD_OUT:
        fraction, data = f"{split}_fraction", DATA_KEY[split]
        is_replaced = getattr(base, data) and not is_task(dataset)  # then none of `dataset` was held out
        most = 0 if is_replaced else getattr(base, fraction)
        if given.get(fraction, 0) > most and not (given.get(data) and not is_task(dataset)):
            raise UserError(
                f"{fraction}={given[fraction]} would hold out data that {given['init_from']} was trained on; "
                f"leave it out, or name new data with --{data}"
            )
        kept[fraction] = most
        kept |= {data: getattr(base, data)} if is_replaced and not is_task(getattr(base, data)) else {}
    return kept


def seen_after(dataset: Dataset, before: dict[str, Any]) -> dict[str, Any]:
    """The hashes of the documents and prompts that training meets, and the place at which it leaves a text."""
    hashes = dataset.items["train"]["hash"]
    for split in dataset.items.keys() - {"train"}:
        hashes = hashes[~np.isin(hashes, whole_hashes(dataset.items[split]))]
    hashes = np.concatenate([unpacked(before.get("keys", "")), hashes])
    sample = np.unique(hashes.byteswap())[:MOST_SEEN].byteswap()  # a hash's high bytes decide its split
    return {"keys": packed(sample), "tail": _tail(dataset)}


def _tail(dataset: Dataset) -> int:
    return -int(dataset.items["val"]["start"].min(initial=0)) if "val" in dataset.items else 0


def refuse_seen(
    config: Config, dataset: Dataset, trained: Config, loop: Loop, splits: Sequence[str] = HELD_OUT
) -> None:
    """Once a model has been trained, it is too late to keep a document or a prompt out of its training."""
    seen, is_own = loop.get("seen"), is_same_data(config.dataset, trained.dataset)
    for split in (split for split in splits if split in dataset.items):
        named = getattr(config, DATA_KEY[split])
        if seen:
            count = np.isin(whole_hashes(dataset.items[split]), unpacked(seen["keys"])).sum()
            count += is_own and split == "val" and 0 < _tail(dataset) < seen["tail"]  # the text has been cut
        else:  # with no list, as from nanoGPT, the training files stand for what it saw
            is_new = named and not is_same_data(named, getattr(trained, DATA_KEY[split]))
            count = dataset.overlaps[split] if is_own and is_new else 0
        if count:
            key, then = f"{split}_fraction", getattr(trained, f"{split}_fraction")
            fix = f"use its {key}={then}" if getattr(config, key) > then > 0 else "restore the data"
            raise UserError(
                f"the {split} split of {named or config.dataset} shares {count:,} rows or documents with what this "
                f"model was trained on; {'take them out of it' if named else fix}, "
                f"or name unseen data with --{DATA_KEY[split]}"
            )


def require_held_out(config: Config, dataset: Dataset, trained: Config, loop: Loop, name: str) -> None:
    """Refuse to score the split `name` if the data or the task has changed since the run."""
    refuse_seen(config, dataset, trained, loop, [name])
    known, is_own = loop.get("data_fingerprint"), is_same_data(config.dataset, trained.dataset)
    if not known or known == dataset.fingerprint:
        return
    if is_task(config.dataset):  # a hash of each prompt decides its split, whatever the keys
        if not is_own or trained.val_dataset:
            return
        as_trained = replace(trained, dataset=config.dataset, test_dataset="", test_keys=None, checker="")
    elif getattr(config, DATA_KEY[name]):
        return
    else:  # the fingerprint counts the rows that fit
        as_trained = replace(config, block_size=trained.block_size)
    if as_trained != config and known == load_dataset(as_trained, dataset.tokenizer).fingerprint:
        return
    if is_own:
        other = "a copy under another name" if is_task(config.dataset) else "other data"
        raise UserError(
            f"{config.dataset} or the keys that read and split it have changed since this run, so its {name} split "
            f"may hold text that was trained on; restore them, or score {other} with evaluate.py --dataset"
        )
    warn(
        f"this run was not trained on {config.dataset} as it is, so nothing kept its {name} split out of training"
    )
