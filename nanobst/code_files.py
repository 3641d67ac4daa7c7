"""The source files that decide a run, found by reading their imports, and digests that ignore comments."""

import ast
import functools
import hashlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nanobst import user_files
from nanobst.config import CODE_KEYS
from nanobst.disk_cache import digest, remembered
from nanobst.errors import UserError
from nanobst.file_keys import DATA_KEYS
from nanobst.paths import checkout_root
from nanobst.run_record import CODE

MAX_FILES = 500  # that one model, task or config brings with it
OURS = "project"  # the role of a shipped model file that another file imports
_PACKAGE = Path(__file__).resolve().parent
_first_read: dict[Path, tuple[Any, bytes]] = {}


class Source(NamedTuple):
    role: str  # the key that names it or the file that imports it, or config, config_2 and so on
    name: str  # its place beside the role's own file
    path: Path
    text: bytes
    is_main: bool = False
    is_named: bool = False  # by a key or on the command line


def objects_in(keys: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The functions, callbacks and classes among a run's keys."""
    values = {key: keys.get(key) for key in (*CODE_KEYS, "lr_schedule")}
    values |= {key: user_files.class_named(keys.get(key)) for key in ("model", "arch")}
    return {
        key: list(value) if isinstance(value, list | tuple) else [value]
        for key, value in values.items()
        if value and not isinstance(value, str)
    }


def sources(keys: Mapping[str, Any], configs: Mapping[Path, bytes], as_imported: bool = True) -> list[Source]:
    """The files that the keys name, the config files, and all of the user's that those import or mention.

    Python imports a file once, so one that has been edited since is taken `as_imported`, or else as it is now.
    """
    roles = {_numbered("config", n): path for n, path in enumerate(p for p in configs if p.suffix != ".json")}
    roles |= _named_files(keys)
    found = [
        source._replace(is_named=source.is_main)
        for role, path in roles.items()
        for source in _with_helpers(role, path, configs, as_imported)
    ]
    for key, objects in objects_in(keys).items():  # given from Python, so no file of theirs is named
        known = {source.path for source in found}
        paths = dict.fromkeys(path for path in map(_file_of, objects) if path and path not in known)
        for number, path in enumerate(paths):
            found += _with_helpers(_numbered(key, number), path, configs, as_imported)
    return found


def digests(keys: Mapping[str, Any], found: Sequence[Source], as_imported: bool = True) -> dict[str, str]:
    """Of these sources and of nanoBST itself. Config files count only if they give more than values."""
    objects, facts = objects_in(keys), {}
    for source in found:
        if source.path.suffix.lower() == ".py" and (
            not is_config(source.role) or objects.keys() - {"model", "arch"}
        ):
            owner = "" if source.role == OURS else f"its {source.role}'s "
            facts[f"{CODE}its {source.role}" if source.is_main else CODE + owner + source.name] = _digest(
                source.text
            )
    for key, own in objects.items():
        if unfiled := [_bytecode(one) for one in own if not _file_of(one)]:  # as in a notebook
            facts[f"{CODE}its {key}"] = digest(unfiled)
    return facts | _library_digests(library_as_imported() if as_imported else _library())


def is_config(role: str) -> bool:
    return role.partition("_")[0] == "config"


def _numbered(role: str, number: int) -> str:
    return f"{role}_{number + 1}" if number else role


def _named_files(keys: Mapping[str, Any]) -> dict[str, Path]:
    names = {key: keys[key] for key in DATA_KEYS if user_files.is_task_file(keys.get(key))}
    names |= {key: keys.get(key) or "" for key in ("model", "arch", "checker")}
    names["model"] = names["model"] or ("bst" if keys.get("use_bst") else "gpt")
    for key, shipped in ("model", user_files.shipped_models()), ("arch", user_files.shipped_archs()):
        if names[key] in shipped:
            names[key] = str(checkout_root() / f"{key}_{names[key]}.py")
    paths = {key: user_files.locate(name) for key, name in names.items() if name.lower().endswith(".py")}
    return {key: path.resolve() for key, path in paths.items() if path.is_file()}


def _with_helpers(role: str, main: Path, configs: Mapping[Path, bytes], as_imported: bool) -> list[Source]:
    def read(path: Path, module: str = "") -> bytes:
        spec = getattr(sys.modules.get(module), "__spec__", None)  # a reload makes a new one
        if not (as_imported and spec and spec.origin and Path(spec.origin).resolve() == path):
            return configs.get(path) or path.read_bytes()
        if path not in _first_read or _first_read[path][0] is not spec:
            _first_read[path] = spec, path.read_bytes()
        return _first_read[path][1]

    found = [Source(role, main.name, main, read(main, main.stem if _is_shipped_model(main) else ""), True)]
    for source in found:  # it grows
        for name, path in _used_by(source, main):
            is_new = all(path != other.path for other in found) and len(found) < MAX_FILES
            if is_new and path.stat().st_size <= user_files.MAX_SOURCE_BYTES:
                module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
                found.append(
                    Source(OURS if _is_shipped_model(path) else role, name, path, read(path, module))
                )
    return found


def _is_shipped_model(path: Path) -> bool:
    return path.parent == checkout_root() and path.name.startswith("model_")


def _used_by(source: Source, main: Path) -> Iterator[tuple[str, Path]]:
    """The name and path of each file of the user's that this one imports, or names in a string."""
    if source.path.suffix.lower() != ".py":
        return
    imports, strings = _mentions(source.text)
    package, beside = Path(source.name).parent, user_files.home_of(source.path).parent
    for level, module in imports:
        parts = [*package.parts[: max(len(package.parts) - level + 1, 0)]] if level else []
        yield from _modules([*parts, *filter(None, module.split("."))], main)
    for text in strings:
        # A config may read a password from a file, so only its Python files are taken.
        is_python = text.endswith(".py")
        for folder in [beside, Path()] if is_python else [beside] * (not is_config(source.role)):
            if os.path.isfile(folder / text) and _is_users(path := (folder / text).resolve()):
                is_inside = not (Path(text).is_absolute() or any(part[0] == "." for part in Path(text).parts))
                if is_inside or is_python:
                    yield (
                        (package / text).as_posix() if is_inside else f"_{digest(text)[:8]}/{path.name}",
                        path,
                    )
                break


def _modules(parts: list[str], main: Path) -> Iterator[tuple[str, Path]]:
    """The files that `import a.b.c` runs."""
    if not parts or parts[0] in sys.stdlib_module_names or parts[0] == "nanobst":
        return
    folders = [checkout_root(), *map(Path, sys.path)]
    folders.insert(0 if user_files.is_a_copy(main) else len(folders), user_files.home_of(main).parent)
    for count in range(1, len(parts) + 1):
        stem = "/".join(parts[:count])
        places = [
            (name, folder / name) for folder in folders for name in (f"{stem}/__init__.py", f"{stem}.py")
        ]
        # It may have been imported by a path of its own.
        if file := getattr(sys.modules.get(".".join(parts[:count])), "__file__", None):
            places.append(
                (f"{stem}/__init__.py" if file.endswith("__init__.py") else f"{stem}.py", Path(file))
            )
        if place := next((place for place in places if os.path.isfile(place[1])), None):
            if place[1].suffix != ".py" or not _is_users(place[1].resolve()):
                return
            yield place[0], place[1].resolve()


def _is_users(path: Path) -> bool:
    if _is_shipped_model(path):
        return True
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    libraries = _PACKAGE, Path(sysconfig.get_path("stdlib")).resolve(), checkout_root() / "train.py"
    return not (is_installed or any(map(path.is_relative_to, libraries)))


def _parsed(text: bytes) -> ast.Module | None:
    """Without docstrings."""
    try:
        tree = ast.parse(user_files.as_python_reads(text))
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
            and ast.get_docstring(node) is not None
        ):
            del node.body[0]
    return tree


@functools.lru_cache(maxsize=1024)
def _mentions(text: bytes) -> tuple[list[tuple[int, str]], list[str]]:
    """What may be modules, each with the dots of a relative import, and the strings that may be names of files."""
    imports, strings = [], []
    for node in ast.walk(_parsed(text) or ast.Pass()):
        match node:
            case ast.Import(names):
                imports += [(0, alias.name) for alias in names]
            case ast.ImportFrom(module, names, level):
                imports += [(level, f"{module or ''}.{alias.name}") for alias in names]
            case ast.Call(
                ast.Name("import_module") | ast.Attribute(_, "import_module"), [ast.Constant(str(name)), *_]
            ):
                imports.append((0, name))
            case ast.Constant(str(string)) if "." in string and len(string) < 250:
                strings.append(string)
    return list(dict.fromkeys(imports)), list(dict.fromkeys(strings))


@functools.lru_cache(maxsize=1024)
def _digest(text: bytes) -> str:
    """The same whatever a file's comments, docstrings and layout."""
    tree = _parsed(text)
    return digest(ast.unparse(tree) if tree else text.hex())


def _functions(value: Any) -> list[Any]:
    """The function itself, or the methods of a class or of an object's class."""
    value = value.func if isinstance(value, functools.partial) else getattr(value, "__func__", value)
    if inspect.isfunction(value):
        return [value]
    return list(filter(inspect.isfunction, vars(value if isinstance(value, type) else type(value)).values()))


def _file_of(value: Any) -> Path | None:
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    files = [function.__code__.co_filename for function in _functions(value)] or [
        getattr(module, "__file__", "")
    ]
    return next(
        (Path(f).resolve() for f in files if f and os.path.isfile(f) and _is_users(Path(f).resolve())), None
    )


def _bytecode(value: Any) -> list[Any]:
    def plain(code: Any) -> Any:
        if not inspect.iscode(code):
            return repr(sorted(map(repr, code)) if isinstance(code, frozenset) else code)
        return [code.co_code.hex(), code.co_names, [*map(plain, code.co_consts)]]

    return [plain(function.__code__) for function in _functions(value)]


def _library() -> dict[str, bytes]:
    """train.py and the package, but for the part that only launches runs and draws them."""
    paths = {
        f"nanobst/{path.relative_to(_PACKAGE).as_posix()}": path
        for path in sorted(_PACKAGE.rglob("[!.]*.py"))
    }
    paths = {"train.py": checkout_root() / "train.py"} | paths
    left_out = ("nanobst/experiments/", "nanobst/_scripts/")
    return {name: path.read_bytes() for name, path in paths.items() if not name.startswith(left_out)}


library_as_imported = functools.cache(_library)


def _library_digests(texts: Mapping[str, bytes]) -> dict[str, str]:
    def make() -> dict[str, str]:
        return {CODE + name: _digest(text) for name, text in texts.items()}

    stamp = hashlib.sha256(b"\0".join([sys.version.encode(), *map(os.fsencode, texts), *texts.values()]))
    with suppress(UserError, OSError):  # parsing them all takes a second, but needs no cache folder
        return remembered(f"code/{digest(str(_PACKAGE))}.json", make, stamp.hexdigest())
    return make()
