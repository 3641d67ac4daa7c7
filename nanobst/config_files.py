"""Run a config file, and notice the variables in it that are not keys."""

import ast
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from nanobst import user_files
from nanobst.errors import UserError


class Setting(NamedTuple):
    """One flag, or one variable of a config file."""

    name: str
    value: Any
    file: str = ""  # empty for a flag
    line: int = 0  # 0 for what the file only imported
    is_read: bool = False  # the file itself goes on to use it


class Unsaved(NamedTuple):
    """The value of a key that a config.json cannot give. Another argument must, or this is the complaint."""

    complaint: str


def refuse_yaml(name: str) -> None:
    if name.lower().endswith((".yaml", ".yml")):
        raise UserError(
            f"{name} is YAML, and a config file here is Python; docs/migrating.md gives our key for each of "
            "microsoft/BST's"
        )


def run_config_file(name: str, current: Mapping[str, Any]) -> list[Setting]:
    """What the file assigns. As in nanoGPT, it can read the `current` value of each key."""
    refuse_yaml(name)
    path = user_files.locate(name)
    if not path.is_file():
        hint = f"a key is set as --{name}" if "=" in name else "check the path"
        raise UserError(f"there is no config file {name}; {hint}")
    if path.stat().st_size > user_files.MAX_SOURCE_BYTES:
        raise UserError(f"{name} is over 1 MiB, too large for a config file; data goes in --dataset={name}")

    source = user_files.read_source(path)
    home = user_files.home_of(path) if user_files.is_a_copy(path.resolve()) else path
    assigned: dict[str, Any] = {"__name__": "config", "__file__": str(home)}
    assigned["__builtins__"] = (
        vars(sys.modules["builtins"]) | dict(current) | {"compile": current.get("compile")}
    )
    with user_files.neighbours_of(path.resolve()):
        user_files.run_source(source, str(path), assigned, "a config file is Python in UTF-8")

    tree = ast.parse(source)
    read = {
        node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    }
    lines = dict(_assignments(tree, name))
    return [
        Setting(variable, value, name, lines.get(variable, 0), variable in read)
        for variable, value in assigned.items()
        if not variable.startswith("_")
    ]


def _assignments(node: ast.AST, file: str) -> Iterator[tuple[str, int]]:
    """The name and line of each variable, function and class that the file's top level sets."""
    if isinstance(node, ast.AnnAssign) and node.value is None:
        raise UserError(f"{file}, line {node.lineno}: this sets nothing; write key = value, not key: value")
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id, node.lineno
    elif isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name, node.lineno
    elif not isinstance(node, ast.Lambda | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _assignments(child, file)
