"""A key is a field of a dataclass. This gives a value its key's type and range."""

import ast
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, field, fields
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from nanobst.errors import UserError

TRUTH = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
_KIND_NAMES = {bool: "True or False", int: "a whole number", float: "a finite number", str: "text"}
_ITEM_NAMES = {
    int: "whole numbers, such as [10,20]",
    float: "numbers, such as [0.5,2]",
    str: "names, such as a,b",
}


class Setting(NamedTuple):
    """One flag, or one variable of a config file."""

    name: str
    value: Any
    file: str = ""  # empty for a flag
    line: int = 0  # 0 for what the file only imported
    is_helper: bool = False  # the file imported it, or goes on to use it


class Unsaved(NamedTuple):
    """The value of a key that a config.json cannot give. Another argument must, or this is the complaint."""

    complaint: str


def key(
    default: Any,
    meaning: str,
    least: float | None = None,
    below: float | None = None,
    heading: str = "",  # starts a group in --help
    replaces: str = "",  # another spelling of the same choice: whichever is set last holds
    most: float | None = None,
    traits: str = "",
) -> Any:
    """A dataclass field with its line of --help and, for numbers, its range. Its traits are any of these words:

    common    a plain --help shows it
    shape     it says what a set of weights means, and travels with them
    new_part  it shapes a part that a BST adds to the GPT that it starts from
    fixed     like the shape, it cannot change when a run is resumed
    launch    it describes one launch, so a resumed run does not inherit it
    output    it changes no result
    code      it holds Python objects, which come from a config file and are never saved
    """
    facts = {"meaning": meaning, "heading": heading, "replaces": replaces, "traits": traits.split()}
    return field(default=default, metadata=facts | {"least": least, "below": below, "most": most})


def keys_with(schema: type, trait: str) -> tuple[str, ...]:
    return tuple(spec.name for spec in fields(schema) if trait in spec.metadata.get("traits", ()))


def keys_of(schema: type) -> dict[str, Field]:
    specs = {spec.name: spec for spec in fields(schema)}
    if any(isinstance(spec.type, str) for spec in specs.values()):  # from __future__ import annotations
        for name, kind in typing.get_type_hints(schema).items():
            if name in specs:
                specs[name].type = kind
    return specs


def default_of(spec: Field) -> Any:
    return spec.default if spec.default_factory is MISSING else spec.default_factory()


def values_of(schema: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """A value for each key of the schema: that `given`, with the key's type, or else its default."""
    specs = keys_of(schema)
    own = schema(**{name: checked(spec, given[name]) for name, spec in specs.items() if name in given})
    return {name: getattr(own, name) for name in specs}


def check_fields(settings: Any) -> None:
    """Give each field of a frozen dataclass its declared type, or refuse it by name."""
    for spec in keys_of(type(settings)).values():
        object.__setattr__(settings, spec.name, checked(spec, getattr(settings, spec.name)))


def checked(spec: Field, value: Any) -> Any:
    try:
        converted = _convert(spec.type, value)
    except (ValueError, TypeError, SyntaxError, ArithmeticError):
        raise UserError(f"{spec.name}={value!r} is not valid; it takes {describe(spec.type)}") from None
    least, below, most = map(spec.metadata.get, ("least", "below", "most"))
    for number in converted if isinstance(converted, tuple | list) else [converted]:
        if number is not None and least is not None and number < least:
            raise UserError(f"{spec.name}={number} is too small; use {least} or more")
        if number is not None and below is not None and number >= below:
            raise UserError(f"{spec.name}={number} is too large; use less than {below}")
        if number is not None and most is not None and number > most:
            raise UserError(f"{spec.name}={number} is too large; use a value up to {most}")
    return converted


def _convert(kind: Any, value: Any) -> Any:
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if type(None) in options and (value is None or value in ("None", "none")):
            return None
        try:
            return _convert(options[0], value)
        except ValueError:
            return _convert(options[1], value)
    if origin in (tuple, list):
        return origin(_convert(options[0], item) for item in _items(options[0], value))
    if kind is Any:
        return _plain(value)
    if kind is bool and str(value).lower() in TRUTH:
        return TRUTH[str(value).lower()]
    if kind in (int, float) and isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        number = Decimal(str(value))  # exact, so that 1e4 is whole and a 60-bit seed keeps its digits
        if math.isfinite(number) and (kind is float or number == int(number)):
            return kind(number)
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if (origin is Literal and value in options) or (origin is Callable and callable(value)):
        return value
    if kind in (list, tuple, dict):
        return kind(ast.literal_eval(value) if isinstance(value, str) else value)
    if origin is dict and isinstance(value, dict | str):
        return _named_values(value) if isinstance(value, str) else dict(value)
    raise ValueError


def _named_values(text: str) -> dict[str, Any]:
    """{'a': 1, 'b': 2} or a=1,b=2. In the second form the values stay text, for their own keys to convert."""
    if text.lstrip().startswith("{"):
        return dict(ast.literal_eval(text.strip()))
    return dict(item.strip().split("=", 1) for item in re.split(r",(?=\s*\w+=)", text) if item)


def _items(kind: Any, value: Any) -> Any:
    if isinstance(value, str) and kind is str:  # a,b or ['a', 'b']
        value = [
            name
            for word in value.split(",")
            if (name := word.strip("[]() '\"" if value[:1] in "[(" else " "))
        ]
    elif isinstance(value, str) and kind is not Any:
        value = ast.literal_eval(value) if value else ()
    items = value if isinstance(value, list | tuple | set | range) else [value]
    if kind is Any and any(isinstance(item, str) for item in items):
        raise ValueError
    return items


def _plain(value: Any) -> Any:
    """Paths become strings, at any depth, so that the value can be saved."""
    if type(value) in (list, tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def describe(kind: Any) -> str:
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return ", or ".join("None" if option is type(None) else describe(option) for option in options)
    if origin is Literal:
        return f"one of {', '.join(map(str, options))}"
    if origin in (tuple, list) and options[0] in _ITEM_NAMES:
        return f"a list of {_ITEM_NAMES[options[0]]}"
    if origin is dict:
        return "keys with values, such as a=1,b=2"
    return _KIND_NAMES.get(kind, "Python objects, so set it in a config file")
