"""What the dataset keys say: a task or weighted paths for each split, and the values of a task's own keys."""

import ast
import glob
import math
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import Field, replace
from pathlib import Path
from typing import Any

from nanobst import user_files
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.keys import checked, default_of, keys_of
from nanobst.user_files import schema_of

BUILT_IN = ("stargraph",)  # NAME is short for tasks/NAME.py
DATA_KEY = {"train": "dataset", "val": "val_dataset", "test": "test_dataset"}
HELD_OUT = ("val", "test")


def is_task(value: Any) -> bool:
    return value in BUILT_IN or user_files.is_task_file(value)


def parse(value: Any) -> list[tuple[list[str], float | None]]:
    """(paths, weight) of each source. Paths with no weights are one source, and so is `[[a, b], weight]`."""
    if isinstance(value, str):
        value = _from_command_line(value)
    if _is_paths(value):
        return [(list(value), None)]
    items = value if isinstance(value, list | tuple) else [value]
    sources = [_weighted([item, 1] if isinstance(item, str) else item) for item in items]
    if None in sources or not any(source and source[1] for source in sources):
        raise UserError(
            f"{str(value)[:100]} is not a dataset; give a path, a list of paths, or paths with positive "
            "weights as in a.txt:3,b.txt:1 or [['a.txt', 3], ['b.txt', 1]]"
        )
    return [source for source in sources if source and source[1]]


def _is_paths(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(v and isinstance(v, str) for v in value)


def _weighted(item: Any) -> tuple[list[str], float] | None:
    match item:
        case [paths, int() | float() as weight] if 0 <= weight < math.inf:
            paths = [paths] if isinstance(paths, str) else paths
            return (list(paths), weight) if _is_paths(paths) else None
    return None


def _from_command_line(text: str) -> Any:
    if os.path.exists(os.path.expanduser(text)):
        return [text]
    if text.lstrip().startswith(("[", "(")):
        with suppress(ValueError, SyntaxError):  # else it may be a glob
            return ast.literal_eval(text.strip())
    items: list[Any] = []
    for item in map(str.strip, text.split(",")):
        weighted = re.fullmatch(r"(.+):(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)", item)
        items.append([weighted[1], float(weighted[2])] if weighted and not os.path.exists(item) else item)
    return items


def absolute(path: str) -> str:
    """A path or glob that means the same from any folder. Anything else, such as a name, is unchanged."""
    expanded = os.path.expanduser(path)
    if os.path.exists(expanded):
        return os.path.abspath(expanded)
    return os.path.join(glob.escape(os.getcwd()), expanded) if re.search(r"[*?\[]", path) else path


def anchored(value: Any) -> Any:
    """The same dataset, spelt so that it is found from any working directory."""
    if not value or value in BUILT_IN:
        return value
    if is_task(value):
        return value if value.startswith(user_files.SAVED) else user_files.spelled(value)
    sources = [([absolute(path) for path in paths], weight) for paths, weight in parse(value)]
    spelt = [paths[0] if len(paths) == 1 else paths for paths, _ in sources]
    if sources[0][1] is None:
        return spelt[0] if isinstance(value, str) else sources[0][0]
    return [[paths, weight] for paths, (_, weight) in zip(spelt, sources, strict=True)]


def source_of(config: Config, split: str) -> tuple[Any, str]:
    """The data that a split comes from, and the key that names it."""
    key = DATA_KEY[split] if getattr(config, DATA_KEY[split]) else "dataset"
    return getattr(config, key), key


def is_same_data(one: Any, other: Any) -> bool:
    """Files are known by their paths. A task is known by its file's name, as a model is, so it may be moved."""
    if is_task(one) and is_task(other):
        return len({Path(task.removeprefix(user_files.SAVED)).stem for task in (one, other)}) == 1
    return bool(one and other) and anchored(one) == anchored(other)


# A task's keys have its file's defaults, then the run's values, and in a held-out split those of val_keys or test_keys.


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
    is_new = named is not None and named != getattr(saved, DATA_KEY[split])
    if not is_new or is_same_data(named, source_of(saved, split)[0]):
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
