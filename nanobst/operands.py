"""Command lines of the form `PATH... [--key=value ...]`, whose bare words are not config files."""

from collections.abc import Sequence
from dataclasses import fields
from typing import TypeVar

from nanobst.overrides import read_overrides

Options = TypeVar("Options")


def read_command(schema: type[Options], argv: Sequence[str], usage: str | None) -> tuple[list[str], Options]:
    """The bare words, wherever they stand, and the flags as an instance of the dataclass `schema`."""
    switches = {f.name for f in fields(schema) if f.type is bool}  # type: ignore[arg-type]
    operands: list[str] = []
    flags: list[str] = []
    wants_value = False
    for word in argv:
        is_flag = word.startswith("-")
        (flags if is_flag or wants_value else operands).append(word)
        wants_value = is_flag and "=" not in word and word.lstrip("-") not in switches
    return operands, schema(**read_overrides(schema, flags, usage or ""))
