"""Which values a task's keys take in each split: its file's defaults, the run's keys, then val_keys or test_keys."""

from collections.abc import Collection
from dataclasses import Field, replace
from pathlib import Path
from typing import Any

from nanobst import user_files
from nanobst.config import Config
from nanobst.data.spelling import BUILT_IN, anchored, is_task
from nanobst.errors import UserError
from nanobst.file_keys import schema_of
from nanobst.keys import checked, default_of, keys_of

DATA_KEY = {"train": "dataset", "val": "val_dataset", "test": "test_dataset"}
HELD_OUT = ("val", "test")


def source_of(config: Config, split: str) -> tuple[Any, str]:
    """The data that a split comes from, and the key that names it."""
    key = DATA_KEY[split] if getattr(config, DATA_KEY[split]) else "dataset"
    return getattr(config, key), key


def is_same_data(one: Any, other: Any) -> bool:
    """Files are known by their paths. A task is known by its file's name, as a model is, so it may be moved."""
    if is_task(one) and is_task(other):
        return (
            Path(one.removeprefix(user_files.SAVED)).stem == Path(other.removeprefix(user_files.SAVED)).stem
        )
    return bool(one and other) and anchored(one) == anchored(other)


def declared_keys(value: Any, key: str) -> dict[str, Field]:
    """Those of the task that `--key=value` names. Star graphs have theirs in `Config`."""
    if not is_task(value):
        return {}
    if value not in BUILT_IN and (schema := schema_of(user_files.load(value, key))):
        return keys_of(schema)
    return {name: spec for name, spec in keys_of(Config).items() if name.startswith(f"{Path(value).stem}_")}


def own_defaults(value: Any, key: str, but: Collection[str]) -> dict[str, Any]:
    specs = declared_keys(value, key).items()
    return {name: default_of(spec) for name, spec in specs if name not in but and name not in keys_of(Config)}


def keys_after(saved: Config, split: str, named: Any, but: Collection[str]) -> dict[str, Any]:
    """A saved run's val_keys or test_keys, less those given now. A task that is `named` anew keeps its defaults."""
    if (
        named is None
        or is_same_data(named, source_of(saved, split)[0])
        or named == getattr(saved, DATA_KEY[split])
    ):
        return {name: x for name, x in (getattr(saved, f"{split}_keys") or {}).items() if name not in but}
    return {} if is_same_data(named, saved.dataset) else own_defaults(named, DATA_KEY[split], but)


def changed_keys(config: Config, split: str) -> dict[str, Any]:
    """val_keys or test_keys, each with the type that its task declares."""
    changes = getattr(config, f"{split}_keys") if split in HELD_OUT else None
    if not changes:
        return {}
    value, key = source_of(config, split)
    specs = declared_keys(value, key)
    for name in changes.keys() - specs.keys():
        has = f"its keys are {', '.join(specs)}" if specs else "it is no task with keys, so drop it"
        raise UserError(f"{split}_keys sets {name}, which {value} does not declare; {has}")
    return {name: checked(specs[name], new) for name, new in changes.items()}


def for_split(config: Config, split: str) -> Config:
    """The config that this split's task reads."""
    changes = changed_keys(config, split)
    ours = {name: changes.pop(name) for name in list(changes) if name in keys_of(Config)}
    return replace(config, **ours, file_keys=(config.file_keys or {}) | changes or None)


def task_keys(config: Config, split: str) -> dict[str, Any]:
    """Every key of this split's task, with the value that it has there."""
    own = for_split(config, split)
    specs = declared_keys(*source_of(config, split))
    return {name: checked(spec, getattr(own, name, default_of(spec))) for name, spec in specs.items()}


def spelt(keys: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in keys.items())
