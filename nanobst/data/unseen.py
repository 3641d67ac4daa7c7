"""A trained model is only ever validated and tested on what its run never saw."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from nanobst import run_record, upgrade
from nanobst.config import Config
from nanobst.data.datasets import Dataset, load_dataset
from nanobst.data.spelling import BUILT_IN, is_task
from nanobst.data.split_keys import DATA_KEY, HELD_OUT, is_same_data
from nanobst.errors import UserError, warn

Loop = dict[str, Any]  # of a checkpoint


def split_of(run: str) -> Any:
    """The `split_like` of the run in this folder."""
    if not (saved := run_record.read_json(Path(run).expanduser() / "config.json")):
        raise UserError(f"split_like={run} has no config.json; name a run's folder")
    return upgrade.config(saved).get("split_like")


def split_keys_after(base: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The keys that a run takes from the one that it starts from, unless they are given."""
    kept, dataset = {"split_like": base.split_like}, given.get("dataset")
    is_same_task = (given.get("file_keys") or {}).items() <= (base.file_keys or {}).items()
    if (
        dataset in BUILT_IN
        or not is_same_data(dataset, base.dataset)
        or (is_task(dataset) and not is_same_task)
    ):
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


def refuse_trained_files(config: Config, dataset: Dataset, trained: Config, loop: Loop) -> None:
    """A val_dataset or test_dataset that is named after training can no longer be kept out of it."""
    for split, count in (+dataset.overlaps).items() if is_same_data(config.dataset, trained.dataset) else ():
        named = getattr(config, DATA_KEY[split])
        is_known = getattr(dataset, split).fingerprint in loop.get("held_out_fingerprints", ())
        if named and not (is_known or is_same_data(named, getattr(trained, DATA_KEY[split]))):
            raise UserError(
                f"{named} shares {count:,} rows or documents with {config.dataset}, which this model was trained on; "
                "take them out of it, or score it as any other data with evaluate.py --dataset"
            )


def require_held_out(config: Config, dataset: Dataset, trained: Config, loop: Loop, name: str) -> None:
    """Refuse to score the split `name` if the data or the task has changed since the run."""
    refuse_trained_files(config, dataset, trained, loop)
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
