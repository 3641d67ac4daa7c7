"""`nanobst.train`: what train.py does, as a function."""

import functools
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from types import ModuleType
from typing import Any

from nanobst.config import Config
from nanobst.keys import Setting
from nanobst.paths import checkout_root
from nanobst.user_files import name_of

ConfigFile = str | os.PathLike[str]


def train(
    config: ConfigFile | Sequence[ConfigFile] | Mapping[str, Any] | Config = (), **keys: Any
) -> dict[str, float]:
    """Train, and return the metrics of the last step.

    `config` is a config file, a list of them, a dict of keys or a Config, and `keys` apply after it. They are those
    of train.py, except that `model` and `arch` may also be classes.
    """
    files = [config] if isinstance(config, str | os.PathLike) else config
    if isinstance(config, Config):  # a key at its default counts as left out, and so is fitted to the run
        config = {f.name: value for f in fields(config) if (value := getattr(config, f.name)) != f.default}
    if isinstance(config, Mapping):
        files, keys = [], {**config, **keys}
    keys |= {name: name_of(keys[name]) for name in ("model", "arch") if isinstance(keys.get(name), type)}
    return _script().main([*map(os.fspath, files), *(Setting(*item) for item in keys.items())])  # type: ignore[arg-type]


@functools.cache
def _script() -> ModuleType:
    """Our train.py, whatever else is called `train` where the caller works."""
    spec: Any = importlib.util.spec_from_file_location("nanobst_train", checkout_root() / "train.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
