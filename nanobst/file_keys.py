"""The config keys that the file of a model, an architecture or a task declares, as a dataclass named `Keys`."""

import sys
from collections.abc import Mapping
from dataclasses import MISSING, is_dataclass
from types import ModuleType
from typing import Any

from nanobst import user_files
from nanobst.config import BUILT_IN_ARCHS
from nanobst.errors import UserError
from nanobst.keys import default_of, keys_of
from nanobst.paths import checkout_root

DATA_KEYS = ("dataset", "val_dataset", "test_dataset")


def schema_of(module: ModuleType) -> type | None:
    schema = getattr(module, "Keys", None)
    if schema is None:
        return None
    file = getattr(module, "__file__", module.__name__)
    if not (isinstance(schema, type) and is_dataclass(schema)):
        raise UserError(f"Keys in {file} is not a dataclass; put @dataclass above the class")
    for name, spec in keys_of(schema).items():
        if default_of(spec) is MISSING:
            raise UserError(f"the key {name} in {file} has no default; give it one")
    return schema


def model_schemas(model: str, arch: str) -> dict[str, type]:
    """By file, the `Keys` of a model, of its architecture, and of the files that their classes build on."""
    classes = (
        user_files.classes_in(arch, "arch")
        if arch not in BUILT_IN_ARCHS and user_files.is_arch_file(arch)
        else []
    )
    classes += user_files.classes_in(model, "model") if model else []
    own = [sys.modules.get(kind.__module__) for kind in classes]
    parents = [sys.modules.get(parent.__module__) for kind in classes for parent in reversed(kind.__mro__)]
    # A library's `Keys` may be anything. The file's own come last, so that their defaults win.
    modules = [
        module for module in parents if module not in own and is_dataclass(getattr(module, "Keys", None))
    ]
    return {
        getattr(module, "__file__", None) or module.__name__: schema
        for module in modules + own
        if module and (schema := schema_of(module))
    }


def named_schemas(values: Mapping[str, Any]) -> dict[str, type]:
    """By file, the `Keys` of the model, its architecture, the tasks and the checker that these config values name."""
    files = [(values[key], key) for key in DATA_KEYS if user_files.is_task_file(values.get(key))]
    files += [(values["checker"], "checker")] if values.get("checker") else []
    schemas = model_schemas(values.get("model") or "", values.get("arch") or "")
    return schemas | {
        name: schema for name, key in files if (schema := schema_of(user_files.load(name, key)))
    }


def shipped_schemas() -> dict[str, type]:
    """By file, of every shipped model, architecture and task. Only files that declare keys are run."""
    root, schemas = checkout_root(), {}
    for path in (
        path for pattern in ("model_*.py", "arch_*.py", "tasks/*.py") for path in sorted(root.glob(pattern))
    ):
        if b"class Keys" in path.read_bytes():
            is_model = path.name.startswith("model_")
            module = (
                user_files.load_model_file(str(path)) if is_model else user_files.load(str(path), "dataset")
            )
            schemas[path.relative_to(root).as_posix()] = schema_of(module)
    return {file: schema for file, schema in schemas.items() if schema}
