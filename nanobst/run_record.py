"""What identifies a run, and how two runs differ. training/recording.py writes this down at each launch.

A run's facts are one dict: its keys, and digests under names with a space, such as "the test data".
"""

import ast
import functools
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from nanobst import upgrade, user_files
from nanobst.atomic import write_text
from nanobst.config import CODE_KEYS, Config
from nanobst.disk_cache import digest, remembered
from nanobst.errors import UserError
from nanobst.keys import keys_with
from nanobst.paths import checkout_root
from nanobst.user_files import DATA_KEYS

Facts = dict[str, Any]
FOLDER, LAUNCH = "record", "launch.json"
CODE, DATA, TEST_DATA, BASE = "the code of ", "the data", "the test data", "the model of init_from"
OBJECT = "code"  # in place of a function or a callback
PACKAGE = Path(__file__).resolve().parent
MAX_JSON_BYTES = 1 << 24
MAX_FILES = 500  # that one named file brings with it
# These change no result. save_best_checkpoint is not among them: it picks the weights for the test split.
FREE_KEYS = (
    *keys_with(Config, "output"),
    *("save_last_checkpoint", "always_save_checkpoint", "checkpoint_format", "garbage_collect"),
)
# These change only the rounding.
SPEED_KEYS = (
    *("device", "backend", "parallel", "shard_size", "reshard"),
    *("compile", "cuda_graphs", "activation_checkpointing", "use_fused_kernels"),
)
# Where a file lies does not matter if a digest says what it holds.
_DIGEST_OF = {"dataset": DATA, "val_dataset": DATA, "test_dataset": TEST_DATA, "init_from": BASE}


# ---- The facts of a new run


def given_keys(given: Mapping[str, Any]) -> Facts:
    """Those of the user's keys that can change a result, as plain data."""
    keys = {name: value for name, value in given.items() if name not in (*FREE_KEYS, "file_keys")}
    return json.loads(json.dumps((given.get("file_keys") or {}) | keys, default=lambda _: OBJECT))


def object_keys(keys: Mapping[str, Any]) -> list[str]:
    """Those that hold functions, callbacks or classes, which cannot be saved."""
    hooks = [key for key in (*CODE_KEYS, "lr_schedule") if keys.get(key) and not isinstance(keys[key], str)]
    return hooks + [key for key in ("model", "arch") if user_files.class_named(keys.get(key))]


def named_files(keys: Mapping[str, Any], configs: Iterable[Path]) -> dict[str, Path]:
    """The Python files that the user named, by role: a key, or config, config_2 and so on."""
    scripts = [path for path in configs if path.suffix != ".json"]
    files = {f"config_{n}" if n > 1 else "config": path for n, path in enumerate(scripts, 1)}
    names = {key: keys[key] for key in DATA_KEYS if user_files.is_task_file(keys.get(key))}
    names |= {key: keys.get(key) or "" for key in ("model", "arch", "checker")}
    names["model"] = names["model"] or ("bst" if keys.get("use_bst") else "gpt")
    for key, shipped in ("model", user_files.shipped_models()), ("arch", user_files.shipped_archs()):
        if names[key] in shipped:
            names[key] = str(checkout_root() / f"{key}_{names[key]}.py")
    files |= {key: user_files.locate(name) for key, name in names.items() if name.lower().endswith(".py")}
    return {role: path.resolve() for role, path in files.items() if path.is_file()}


def code_digests(keys: Mapping[str, Any], configs: Iterable[Path]) -> Facts:
    """Of nanoBST and the user's code. A config file that gives only values is covered by the keys."""
    digests: Facts = {}
    for role, path in named_files(keys, configs if object_keys(keys) else []).items():
        digests |= digests_from(role, path)
    return digests | _library_digests()


def digests_from(role: str, main: Path) -> Facts:
    used = {f"its {role}'s {name}": path for name, path in files_used_by(main)[1:]}
    return _file_digests({f"its {role}": main} | used)


def files_used_by(main: Path) -> list[tuple[str, Path]]:
    """That file and the Python files that it uses, but for installed ones, each with its name.

    They are found by reading, so an import inside a function counts, and compare.py finds them before a run does.
    A name that is computed as the run goes is not followed.
    """
    folders = [checkout_root(), user_files.home_of(main).parent, *map(Path, sys.path), Path()]
    folders = [folder for folder in folders if folder.name not in ("site-packages", "dist-packages")]
    files = [(main.name, main)]
    for user, path in files:  # the list grows
        for name in _files_used(path.read_bytes(), Path(user).parent):
            found = next((folder / name for folder in folders if os.path.isfile(folder / name)), main)
            is_new = not any(found.samefile(known) for _, known in files)
            if is_new and len(files) < MAX_FILES and found.stat().st_size <= user_files.MAX_SOURCE_BYTES:
                files.append((name, found))
    return files


@functools.cache
def _files_used(source: bytes, package: Path) -> list[str]:
    """The .py files that it names, and those that `import a.b` may run: a.py, a/__init__.py, a/b.py and so on."""
    files: list[str] = []
    for node in ast.walk(_parsed(source) or ast.Pass()):
        modules = []
        match node:
            case ast.Import(names):
                modules = [alias.name.split(".") for alias in names]
            case ast.ImportFrom(module, names, level):
                parents = package.parts[: len(package.parts) + 1 - level] if level else ()
                modules = [[*parents, *(module.split(".") if module else ()), alias.name] for alias in names]
            case ast.Call(
                ast.Name("import_module") | ast.Attribute(_, "import_module"), [ast.Constant(str(text))]
            ):
                modules = [text.split(".")]
            case ast.Constant(str(text)) if text.endswith(".py"):
                files.append(text)
        for parts in modules:
            if parts[0] not in sys.stdlib_module_names and parts[0] not in ("nanobst", "torch"):
                for stem in accumulate(parts, "{}/{}".format):
                    files += f"{stem}.py", f"{stem}/__init__.py"
    return list(dict.fromkeys(files))


def _file_digests(files: Mapping[str, Path]) -> Facts:
    return {CODE + name: _digest(path.read_bytes()) for name, path in files.items()}


def _library_digests() -> Facts:
    """Parts of the package load only when a run first validates, so all count but the one that launches runs."""
    paths = {path.relative_to(PACKAGE.parent).as_posix(): path for path in sorted(PACKAGE.rglob("[!.]*.py"))}
    paths = {"train.py": checkout_root() / "train.py"} | {
        name: path for name, path in paths.items() if name.split("/")[1] not in ("experiments", "_scripts")
    }
    stamp = hashlib.sha256(b"".join([sys.version.encode(), *map(Path.read_bytes, paths.values())]))
    with suppress(UserError, OSError):  # parsing them all takes a second, but needs no cache folder
        return remembered(f"ast/{digest(str(PACKAGE))}.json", lambda: _file_digests(paths), stamp.hexdigest())
    return _file_digests(paths)


@functools.cache
def _digest(source: bytes) -> str:
    """The same whatever a file's comments, docstrings and layout."""
    tree = _parsed(source)
    return digest(ast.dump(tree) if tree else source.hex())


def _parsed(source: bytes) -> ast.Module | None:
    """Without docstrings. None if it is not Python."""
    try:
        tree = ast.parse(user_files.as_python_reads(source))
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return tree


# ---- The facts of a stored run


@dataclass
class Launch:
    """One start of train.py in a run folder."""

    folder: Path
    info: dict[str, Any]  # launch.json
    config: dict[str, Any]  # config.json as it was then

    @property
    def step(self) -> int:
        return self.info["from"]["step"]

    @property
    def asked(self) -> Facts:
        """The keys that the user gave, and the digests."""
        return self.info["keys"] | self.info["digests"] | self.info.get("accepted", {})

    @property
    def facts(self) -> Facts:
        """All settings, with those that were left out, and the digests."""
        settings = settings_of(self.config) | dict.fromkeys(self.info["objects"], OBJECT)
        return settings | self.info["digests"] | self.info.get("accepted", {})

    def accept(self, facts: Facts) -> None:
        """From now on it counts as having run with these."""
        self.info["accepted"] = self.info.get("accepted", {}) | facts
        write_text(self.folder / LAUNCH, json.dumps(self.info, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or holds no JSON object."""
    with suppress(OSError, ValueError, RecursionError):
        content = json.loads(path.read_bytes()) if path.stat().st_size < MAX_JSON_BYTES else None
        return content if isinstance(content, dict) else {}
    return {}


def launch_folders(run: Path) -> dict[int, Path]:
    found = (path for path in (run / FOLDER).glob("launch_*") if re.fullmatch(r"launch_[0-9]+", path.name))
    return dict(sorted((int(path.name.removeprefix("launch_")), path) for path in found))


def read_launch(folder: Path) -> Launch:
    info, config = read_json(folder / LAUNCH), read_json(folder / "config.json")
    if not (config and info.keys() >= {"from", "keys", "digests", "paths", "copies", "objects"}):
        raise UserError(f"the record in {folder} is damaged; restore it, or delete {folder.parent}")
    asked = upgrade.keys(info["keys"]) | upgrade.implied_keys(config)
    return Launch(folder, info | {"keys": asked}, upgrade.keys(config))


def launches(run: Path) -> list[Launch]:
    """The first launch and each later one whose steps were kept."""
    kept: list[Launch] = []
    for launch in map(read_launch, launch_folders(run).values()):
        while len(kept) > 1 and kept[-1].step >= launch.step:  # it was killed before it saved
            kept.pop()
        kept.append(launch)
    return kept


def settings_of(config: Mapping[str, Any]) -> Facts:
    """What a config.json holds that the launches of one run, and but for `seed` the seeds of one arm, must share."""
    left_out = (*FREE_KEYS, *keys_with(Config, "launch"), "file_keys")
    keys = {**config, **(config.get("file_keys") or {})}
    return {name: value for name, value in keys.items() if name not in left_out}


# ---- Differences


def value_in(facts: Facts, name: str) -> Any:
    default = None if " " in name else getattr(Config, name, "left out")
    return facts.get(name, list(default) if isinstance(default, tuple) else default)


def differences(before: Facts, now: Facts) -> dict[str, str]:
    """For each fact that differs, some words that say so. Keys come first."""
    found = {}
    for name in sorted(before | now, key=lambda name: " " in name):
        old, new = value_in(before, name), value_in(now, name)
        content = _DIGEST_OF.get(name, f"{CODE}its {name}")
        has_only_moved = content in before and before[content] == now.get(content)
        if old != new and not (name in FREE_KEYS or has_only_moved):
            found[name] = f"{name} changed" if " " in name else f"{name} {old!r} -> {new!r}"
    return found


def changes_on_the_way(own: list[Launch]) -> dict[str, str]:
    """What was changed when the run was resumed."""
    found: dict[str, str] = {}
    for earlier, later in pairwise(own):
        for name, change in differences(earlier.facts, later.facts).items():
            found[name] = f"{found.get(name, '')}, {change} at step {later.step}".removeprefix(", ")
    return found


def are_acceptable(changes: Iterable[str]) -> bool:
    """Whether --accept_changes covers changes of these facts. Other keys, data and weights make another run."""
    return all(name.startswith(CODE) or name in SPEED_KEYS for name in changes)


def describe(changes: Mapping[str, str], most: int = 5) -> str:
    listed = list(changes.values())
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
