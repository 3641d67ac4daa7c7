"""Read `[config.py ...] [--key=value ...]` into the keys of a typed dataclass."""

import ast
import difflib
import math
import numbers
import os
import sys
import textwrap
import traceback
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field, field, fields
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from nanobst.errors import UserError, first_line
from nanobst.paths import checkout_root

MAX_CONFIG_BYTES = 1 << 20
_TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
_KIND_NAMES = {bool: "True or False", int: "a whole number", float: "a finite number", str: "text"}


def key(default: Any, meaning: str, least: float | None = None, below: float | None = None) -> Any:
    """A dataclass field with its line of --help and, for numbers, its range."""
    return field(default=default, metadata={"meaning": meaning, "least": least, "below": below})


def read_overrides(
    schema: type, argv: Sequence[str], usage: str = "", aliases: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """The keys of `schema` that the arguments set, applied left to right."""
    keys = {f.name: f for f in fields(schema)}
    keys |= {alias: keys[name] for alias, name in (aliases or {}).items()}
    given: dict[str, Any] = {}
    rest = list(argv)
    while rest:
        argument = rest.pop(0)
        if argument in ("-h", "--help"):
            print(_help(schema, usage, aliases or {}))
            sys.exit(0)
        if not argument.startswith("-"):
            given |= _run_config_file(argument, keys, given)
            continue
        name, equals, text = argument.lstrip("-").partition("=")
        spec = keys.get(name.replace("-", "_"))
        if spec is None:
            near = _nearest(name, keys, cutoff=0.5)
            raise UserError(f"unknown key --{name}; " + (f"did you mean --{near}?" if near else "see --help"))
        if not equals:
            is_switch = spec.type in (bool, bool | None)
            if rest and (rest[0].lower() in _TRUTH if is_switch else not rest[0].startswith("--")):
                text = rest.pop(0)
            elif is_switch:
                text = "true"
            else:
                raise UserError(f"--{name} needs a value, as in --{name}={spec.default}")
        given[spec.name] = _checked(spec, text)
    return given


def check_fields(settings: Any) -> None:
    """Give each field of a frozen dataclass its declared type, or refuse it by name."""
    for spec in fields(settings):
        object.__setattr__(settings, spec.name, _checked(spec, getattr(settings, spec.name)))


def _checked(spec: Field, value: Any) -> Any:
    try:
        converted = _convert(spec.type, value)
    except (ValueError, TypeError, SyntaxError, ArithmeticError):
        raise UserError(f"{spec.name}={value!r} is not valid; it takes {_describe(spec.type)}") from None
    least, below = spec.metadata.get("least"), spec.metadata.get("below")
    for number in converted if isinstance(converted, tuple) else [converted]:
        if number is not None and least is not None and number < least:
            raise UserError(f"{spec.name}={number} is too small; use {least} or more")
        if number is not None and below is not None and number >= below:
            raise UserError(f"{spec.name}={number} is too large; use less than {below}")
    return converted


def _convert(kind: Any, value: Any) -> Any:
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None or value in ("None", "none") else _convert(options[0], value)
    if origin is tuple:
        if isinstance(value, str) and options[0] is not Any:
            value = ast.literal_eval(value) if value else ()
        items = value if isinstance(value, list | tuple | set | range) else [value]
        if options[0] is Any and any(isinstance(item, str) for item in items):
            raise ValueError
        return tuple(_convert(options[0], item) for item in items)
    if kind is Any:
        return _plain(value)
    if kind is bool and str(value).lower() in _TRUTH:
        return _TRUTH[str(value).lower()]
    if kind in (int, float) and isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        number = Decimal(str(value))  # exact, so that 1e4 is whole and a 60-bit seed keeps its digits
        if math.isfinite(number) and (kind is float or number == int(number)):
            return kind(number)
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if (origin is Literal and value in options) or (origin is Callable and callable(value)):
        return value
    raise ValueError


def _plain(value: Any) -> Any:
    """Paths become strings, at any depth, so that the value can be saved."""
    if type(value) in (list, tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _describe(kind: Any) -> str:
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return f"{_describe(options[0])}, or None"
    if origin is Literal:
        return f"one of {', '.join(options)}"
    if origin is tuple and options[0] is int:
        return "a list of whole numbers, such as [10,20]"
    return _KIND_NAMES.get(kind, "Python objects, so set it in a config file")


def _run_config_file(name: str, keys: Mapping[str, Field], given: Mapping[str, Any]) -> dict[str, Any]:
    path = Path(name)
    if not path.exists() and path.parent == Path("config"):
        path = checkout_root() / path  # the shipped config of that name
    if not path.is_file():
        hint = f"a key is set as --{name}" if "=" in name else "check the path"
        raise UserError(f"there is no config file {name}; {hint}")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{name} is over 1 MiB, too large for a config file; data goes in --dataset={name}")
    source = path.read_bytes()
    if source.startswith((b"\xff\xfe", b"\xfe\xff")):  # Python reads every other ordinary encoding itself
        source = source.decode("utf-16", errors="replace").encode()

    # As in nanoGPT, a file can read the keys set so far. Only what it assigns lands in `assigned`.
    current = {n: given.get(spec.name, spec.default) for n, spec in keys.items()}
    assigned: dict[str, Any] = {"__name__": "config", "__file__": str(path)}
    assigned["__builtins__"] = vars(sys.modules["builtins"]) | current | {"compile": current.get("compile")}
    try:
        tree = ast.parse(source, name)
        exec(compile(tree, name, "exec"), assigned)
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == name
        ]
        line = lines[-1] if lines else getattr(error, "lineno", None) or 1
        raise UserError(
            f"{name}, line {line}: {type(error).__name__}: {first_line(error)}; a config file is Python in UTF-8"
        ) from None

    _refuse_near_misses(name, tree, keys)
    try:
        return {keys[n].name: _checked(keys[n], value) for n, value in assigned.items() if n in keys}
    except UserError as error:
        raise UserError(f"{name}: {error}") from None


def _refuse_near_misses(name: str, tree: ast.Module, keys: Mapping[str, Field]) -> None:
    """Helper variables are welcome, but one that looks like a key is most likely a typo."""
    read = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
    statements: list[ast.AST] = list(tree.body)
    while statements:
        node = statements.pop(0)
        if isinstance(node, ast.AnnAssign) and node.value is None:
            raise UserError(
                f"{name}, line {node.lineno}: this sets nothing; write key = value, not key: value"
            )
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id not in keys:
            # A name that the file goes on to use is probably a helper, so it has to be closer.
            near = _nearest(node.id, keys, cutoff=0.92 if node.id in read else 0.8)
            if near and not node.id.startswith("_"):
                raise UserError(
                    f"{name}, line {node.lineno}: {node.id} is not a key; did you mean {near}? "
                    "(start a helper's name with _)"
                )
        if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.comprehension):
            statements += ast.iter_child_nodes(node)


def _nearest(name: str, keys: Iterable[str], cutoff: float) -> str | None:
    name = "learning_rate" if name == "lr" else name.lower()
    return next(iter(difflib.get_close_matches(name, list(keys), n=1, cutoff=cutoff)), None)


def _help(schema: type, usage: str, aliases: Mapping[str, str]) -> str:
    lines = [usage.strip(), ""]
    for spec in fields(schema):
        meaning = spec.metadata["meaning"]
        if typing.get_origin(spec.type) is Literal:
            meaning += f" ({', '.join(typing.get_args(spec.type))})"
        meaning += "".join(f"; alias --{alias}" for alias, name in aliases.items() if name == spec.name)
        flag = f"  --{spec.name}={spec.default!r}".ljust(39) + " "
        lines.append(textwrap.fill(meaning, 110, initial_indent=flag, subsequent_indent=" " * 40))
    return "\n".join(lines)
