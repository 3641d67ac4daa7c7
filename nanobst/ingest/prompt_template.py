"""`--prompt_template`: text with a row's {field}, {field[0]} or {field.key} in it. It runs no code."""

import functools
import re
import string
from collections.abc import Callable
from typing import Any

from nanobst.errors import UserError


@functools.lru_cache(maxsize=8)
def _pieces(template: str) -> list[tuple[str, list[str]]]:
    """Each literal text, and the path to the value after it: a field's name, then keys and indices."""
    if "\n" not in template:  # a shell passes \n on as two characters
        template = template.replace("\\n", "\n")
    try:
        parsed = list(string.Formatter().parse(template))
        if any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
            raise ValueError("braces take a field's name and nothing else")
    except ValueError as error:
        raise UserError(
            f"prompt_template is not valid ({error}); write a field as {{name}} and a brace as {{{{ or }}}}"
        ) from None
    return [(text, re.findall(r"[^.\[\]]+", name or "")) for text, name, _, _ in parsed]


def fields_in(template: str) -> list[str]:
    names = list(dict.fromkeys(path[0] for _, path in _pieces(template) if path))
    if not names:
        raise UserError("prompt_template names no field; write it as in 'Q: {question} A:'")
    return names


def fill(template: str, values: list[Any], as_text: Callable[[Any, str], str]) -> str:
    """`values` are those of `fields_in(template)`. A list is written with one item on each line."""
    by_name, written = dict(zip(fields_in(template), values, strict=True)), []
    for text, path in _pieces(template):
        value: Any = by_name if path else ""
        for step in path:
            try:
                value = value[int(step)] if isinstance(value, list) else value[step]
            except (ValueError, LookupError, TypeError):
                raise UserError(f"there is no {'.'.join(path)!r} for prompt_template") from None
        items = value if isinstance(value, list) else [value]
        written += [text, "\n".join("" if item is None else as_text(item, ".".join(path)) for item in items)]
    return "".join(written)
