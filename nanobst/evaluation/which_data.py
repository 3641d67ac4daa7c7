"""From a run's config and the keys given now to the data that is scored."""

from dataclasses import fields, replace
from typing import Any

from nanobst.config import Config
from nanobst.data import split_keys
from nanobst.data.spelling import is_task
from nanobst.data.split_keys import DATA_KEY, HELD_OUT, is_same_data
from nanobst.errors import UserError
from nanobst.evaluation.data_keys import DataKeys
from nanobst.models import own_keys


def data_to_score(trained: Config, keys: DataKeys) -> tuple[Config, str]:
    """The config, and the split's name: val, test or all. A task that is scored becomes the config's only data."""
    given = {spec.name: value for spec in fields(DataKeys) if (value := getattr(keys, spec.name)) is not None}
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
        file_keys |= split_keys.own_defaults(named, "dataset", but=[*flags, *own_keys(trained)])
    for split in HELD_OUT:  # a key that is given now holds against those that the run had
        kept = split_keys.keys_after(trained, split, given.get(DATA_KEY[split]), but=[*flags, *given])
        given[f"{split}_keys"] = kept | given.get(f"{split}_keys", {}) or None
    config = replace(
        trained, **given, file_keys=file_keys or None, compile=False, prepare_batch=None, eval_only=True
    )
    return (config if name == "all" else _alone(config, name)), name


def _alone(config: Config, name: str) -> Config:
    """If the split comes from a task, a config that runs no other file."""
    value, key = split_keys.source_of(config, name)
    own = split_keys.for_split(config, name)
    if not is_task(value):
        return config
    has_test = name == "test" and (key == "test_dataset" or config.test_keys or config.test_fraction)
    alone: dict[str, Any] = {"val_dataset": "", "val_keys": None, "test_keys": None}
    return replace(own, dataset=value, test_dataset=value if has_test else "", **alone)
