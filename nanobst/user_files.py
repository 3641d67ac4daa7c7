"""Find and run the Python files that a user names, and read the keys that they declare.

They are configs, models, architectures, tasks and checkers. A checkpoint never causes one to run.
"""

import importlib
import importlib.util
import json
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import MISSING, is_dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from nanobst._text import is_utf16
from nanobst.disk_cache import digest
from nanobst.errors import USER_FILES, UserError, first_line
from nanobst.keys import default_of, keys_of
from nanobst.paths import checkout_root

DATA_KEYS = ("dataset", "val_dataset", "test_dataset")
MAX_SOURCE_BYTES = 1 << 20
SHIPPED_FOLDERS = ("config", "tasks", "examples", "experiments")
CLASS = "class "  # starts the name of a model or an architecture that is no file
SAVED = "saved:"  # marks a path that came from a checkpoint, and so may not be run
_DEFINES_EXAMPLE = re.compile(
    rb"^(def (example|make_task)\b|def (document|gap)\(\s*rng\b|example *[=:]|from .* import .*\b(example|gap)\b)",
    re.MULTILINE,
)
_loaded: dict[tuple[Path, bytes], ModuleType] = {}
_latest: dict[Path, ModuleType] = {}
_pinned: dict[Path, ModuleType] = {}
_classes: dict[str, type] = {}  # given from Python, in place of a file
_our_models: dict[str, ModuleType] = {}
# The modules that were imported from beside a user's file, each with its own file's name and text.
_neighbours: dict[str, tuple[Path, bytes]] = {}


def shipped_models() -> list[str]:
    """gpt, bst, and whatever other model_NAME.py stands beside them."""
    return sorted(path.stem.removeprefix("model_") for path in checkout_root().glob("model_*.py"))


def shipped_archs() -> list[str]:
    """Whatever arch_NAME.py stands beside them."""
    return sorted(path.stem.removeprefix("arch_") for path in checkout_root().glob("arch_*.py"))


def is_arch_file(name: str) -> bool:
    """Whether this value of `arch` stands for code, and not for llama, gpt2 or a mistake."""
    return name.lower().endswith(".py") or name.startswith((CLASS, SAVED)) or name in shipped_archs()


def locate(name: str) -> Path:
    """A path as it is or, for config/NAME.py and the like that is not here, the shipped file of that name."""
    path = Path(os.path.expanduser(name))
    may_be_shipped = len(path.parts) > 1 and path.parts[0] in SHIPPED_FOLDERS and not path.exists()
    return checkout_root() / path if may_be_shipped and ".." not in path.parts else path


def spelled(name: str) -> str:
    """How a file is saved in a config, to be found from any folder and, if it is a shipped task, any checkout."""
    path = locate(name).resolve()
    short = f"tasks/{path.name}"  # the working folder may have another file of that name, which nobody named
    return short if path == checkout_root() / short == locate(short).resolve() else str(path)


def is_task_file(value: Any) -> bool:
    """Whether a dataset's value is a task. A .py file that defines no `example` or `gap` is text like any other."""
    if not isinstance(value, str) or not value.lower().endswith(".py"):
        return False
    if value.startswith(SAVED):
        return True
    path = locate(value)
    if not os.path.isfile(path) or path.stat().st_size > MAX_SOURCE_BYTES:
        return False
    return bool(
        _DEFINES_EXAMPLE.search(b"\n".join(read_source(path).removeprefix(b"\xef\xbb\xbf").splitlines()))
    )


def from_checkpoint(name: str) -> str:
    """The path of a file that a checkpoint names, such that `load` runs it only if it ships with the project."""
    if name.startswith(SAVED):
        return name
    shipped = checkout_root() / "tasks" / Path(name).name
    is_shipped = name in (f"tasks/{shipped.name}", str(shipped)) and shipped.is_file()
    return str(shipped) if is_shipped else SAVED + name


def read_source(path: Path) -> bytes:
    return as_python_reads(path.read_bytes())


def as_python_reads(source: bytes) -> bytes:
    if is_utf16(source):  # Python reads every other ordinary encoding itself
        return source.decode("utf-16", errors="replace").encode()
    return source


def load(name: str, key: str) -> ModuleType:
    """The module of the file that `--key=name` names. It runs once, unless the file changes."""
    if name.startswith(SAVED + CLASS):
        raise UserError(
            f"this run used the {name.removeprefix(SAVED)}, and a checkpoint holds no code; pass that class as "
            f"{key}= in Python, or name a file that defines it with --{key}"
        )
    if name.startswith(SAVED):
        raise UserError(
            f"this run used the file {name.removeprefix(SAVED)}, and a saved run never runs code by itself; "
            f"if you trust that file, name it with --{key}={name.removeprefix(SAVED)}"
        )
    path = locate(name).resolve()
    if path in _pinned:
        return _pinned[path]
    if not path.is_file():
        raise UserError(f"there is no file {name}; check --{key}")
    if path.stat().st_size > MAX_SOURCE_BYTES:
        raise UserError(f"{name} is over 1 MiB, too large for a Python file; check --{key}")
    source = read_source(path)
    if (path, source) not in _loaded:
        module = ModuleType(f"{path.stem}_{digest(str(path))}")  # a name that shadows no other module
        sys.modules[module.__name__] = module  # dataclasses and pickle look for it there
        with _our_model_files():
            run_source(source, path, vars(module))
        _loaded[path, source] = module
    _latest[path] = _loaded[path, source]
    return _latest[path]


@contextmanager
def pinned() -> Iterator[None]:
    """Inside, files stay as they were last loaded, so that a copy of a model is built from the same code."""
    paths = _latest.keys() - _pinned.keys()
    _pinned.update({path: _latest[path] for path in paths})
    try:
        yield
    finally:
        for path in paths:
            del _pinned[path]


def is_a_copy(path: Path) -> bool:
    """Whether the file is one of those in a run's record: launch_N/files/ROLE/FILE."""
    return path.parent.parent.name == "files" and (path.parents[2] / "launch.json").is_file()


def home_of(path: Path) -> Path:
    """A file's `__file__`. The files that a copy uses were not copied, so it stands where its original did."""
    if not is_a_copy(path := path.resolve()):
        return path
    with suppress(ValueError, LookupError, TypeError):
        launch = json.loads((path.parents[2] / "launch.json").read_bytes())
        return Path(launch["homes"][f"{path.parent.name}/{path.name}"])
    return path


def run_source(source: bytes, path: Path, variables: dict[str, Any]) -> None:
    """Execute a user's file. A failure names its line, and `run_script` shows the frames that are theirs."""
    USER_FILES.add(name := str(path))
    variables["__file__"] = str(home_of(path)) if is_a_copy(path.resolve()) else name
    try:
        with _neighbours_of(path.resolve()):
            exec(compile(source, name, "exec"), variables)
    except UserError:
        raise
    except Exception as error:
        own = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == name]
        line = own[-1] if own else getattr(error, "lineno", None) or 1
        hint = "; the file must be Python, in UTF-8" if isinstance(error, SyntaxError) else ""
        raise UserError(f"{name}, line {line}: {type(error).__name__}: {first_line(error)}{hint}") from error


@contextmanager
def _neighbours_of(path: Path) -> Iterator[None]:
    """Inside, the files beside this one can be imported, as in a script. Those of a copy go before all others."""
    folder = home_of(path).parent
    outdated = {  # two folders may each have a helper.py
        name.partition(".")[0]
        for name, (file, text) in _neighbours.items()
        if (folder / file).is_file() and (folder / file).read_bytes() != text
    }
    for name in [name for name in _neighbours if name.partition(".")[0] in outdated]:
        del _neighbours[name]
        sys.modules.pop(name, None)
    known, is_added = set(sys.modules), is_a_copy(path) or str(folder) not in sys.path
    if is_added:
        sys.path.insert(0 if is_a_copy(path) else len(sys.path), str(folder))
    try:
        yield
    finally:
        if is_added:
            sys.path.remove(str(folder))
        for name in sys.modules.keys() - known:
            file = Path(getattr(sys.modules[name], "__file__", None) or "")
            is_beside = file.is_relative_to(folder / name.partition(".")[0]) or file == folder / f"{name}.py"
            if is_beside and file.is_file() and folder != checkout_root():
                _neighbours[name] = file.relative_to(folder), file.read_bytes()


def shipped_name(name: str) -> str | None:
    """`bst` for bst and for the path of our model_bst.py; None for a model of the user's."""
    path = locate(name).resolve()
    if path.parent == checkout_root() and path.suffix == ".py" and path.stem.startswith("model_"):
        name = path.stem.removeprefix("model_")
    return name if name in shipped_models() else None


def load_model_file(name: str) -> ModuleType:
    """model_NAME.py of this project, or the user's own file."""
    if shipped := shipped_name(name):
        with _our_model_files():
            return importlib.import_module(f"model_{shipped}")
    if not name.lower().endswith(".py") and not name.startswith(SAVED):
        raise UserError(
            f"there is no model {name}; use {', '.join(shipped_models())} or the path of a .py file"
        )
    return load(name, "model")


def classes_in(name: str, key: str) -> list[type]:
    """Those that the file of `--model=name` or `--arch=name` defines."""
    if name in _classes:
        return [_classes[name]]
    if key == "model":
        module = load_model_file(name)
    else:
        module = load(str(checkout_root() / f"arch_{name}.py") if name in shipped_archs() else name, key)
    found = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__
    ]
    return list(dict.fromkeys(found))


def class_named(name: Any) -> type | None:
    return _classes.get(name)


def name_of(value: Any) -> str:
    """How a config spells a model or an architecture that is given as a path or as a class."""
    if not isinstance(value, type):
        return os.fspath(value)
    for name in shipped_models():
        if value.__name__.lower() == name.replace("_", "") and value in classes_in(name, "model"):
            return name
    _classes[CLASS + value.__name__] = value
    return CLASS + value.__name__


@contextmanager
def _our_model_files() -> Iterator[None]:
    """Inside, `import model_gpt` finds ours, from any folder. Another project's module of that name is untouched."""
    root, names = checkout_root(), [f"model_{name}" for name in shipped_models()]

    def is_foreign(name: str) -> bool:
        if name in sys.modules:
            origin = getattr(sys.modules[name], "__file__", None)
        elif spec := importlib.util.find_spec(name):
            origin = spec.origin
        else:
            return False
        return origin is None or Path(origin).resolve().parent != root

    foreign = [name for name in names if is_foreign(name)]
    set_aside = {name: sys.modules.pop(name) for name in foreign if name in sys.modules}
    sys.modules.update({name: module for name, module in _our_models.items() if name not in sys.modules})
    sys.path.insert(0, str(root))
    try:
        yield
    finally:
        sys.path.remove(str(root))
        _our_models.update({name: sys.modules[name] for name in names if name in sys.modules})
        for name in foreign:
            sys.modules.pop(name, None)
        sys.modules.update(set_aside)


# ---- The config keys that a file declares, as a dataclass named `Keys`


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
    classes = classes_in(arch, "arch") if is_arch_file(arch) else []
    classes += classes_in(model, "model") if model else []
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
    files = [(values[key], key) for key in DATA_KEYS if is_task_file(values.get(key))]
    files += [(values["checker"], "checker")] if values.get("checker") else []
    schemas = model_schemas(values.get("model") or "", values.get("arch") or "")
    return schemas | {name: schema for name, key in files if (schema := schema_of(load(name, key)))}


def shipped_schemas() -> dict[str, type]:
    """By file, of every shipped model, architecture and task. Only files that declare keys are run."""
    root, schemas = checkout_root(), {}
    for path in (
        path for pattern in ("model_*.py", "arch_*.py", "tasks/*.py") for path in sorted(root.glob(pattern))
    ):
        if b"class Keys" in path.read_bytes():
            is_model = path.name.startswith("model_")
            module = load_model_file(str(path)) if is_model else load(str(path), "dataset")
            schemas[path.relative_to(root).as_posix()] = schema_of(module)
    return {file: schema for file, schema in schemas.items() if schema}
