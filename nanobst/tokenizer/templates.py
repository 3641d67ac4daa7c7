"""Run a chat template as transformers would. It comes with a download, so it is sandboxed and bounded."""

import functools
import json
from collections.abc import Iterable, Sized
from datetime import datetime
from typing import Any, NoReturn

import jinja2  # comes with torch
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.runtime import BlockReference, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nanobst.errors import UserError, first_line

MAX_CHARS = 1 << 24  # of a rendered chat, and of any text made on the way
MAX_LOOP_STEPS = 1 << 21
STEPS_PER_CALL = 16  # a macro's call takes about as long as this many steps of a loop


class _TooMuch(Exception):
    """The template has passed one of the bounds."""


def render(template: str, now: datetime, **variables: Any) -> str:
    try:
        return _joined(_compiled(template).generate(strftime_now=now.strftime, _steps=[0], **variables))
    except (_TooMuch, RecursionError) as error:
        raise UserError(
            f"the model's chat template does not come to an end ({first_line(error)}); mend it, or shorten the chat"
        ) from None
    except Exception as error:  # a template is a program, and can raise anything
        raise UserError(
            f"the model's chat template failed ({first_line(error)}); check the roles and their order"
        ) from None


def _joined(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        _check_size(size := size + len(piece))
    return "".join(kept)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])
    concat = staticmethod(_joined)  # it joins what a macro or a block has written

    def call(self, context: Any, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if isinstance(function, Macro | LoopContext | BlockReference):  # each of these can call itself
            items = args[0] if isinstance(function, LoopContext) and args else ()  # of a recursive loop
            _count(context, STEPS_PER_CALL + (len(items) if isinstance(items, Sized) else 0))
            for value in *args, *keywords.values():
                _bounded(value)
        return super().call(context, function, *args, **keywords)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for value, times in [(left, right), (right, left)] if operator == "*" else [(left, right)]:
            if isinstance(times, int) and isinstance(value, Sized):
                _check_size(len(value) * times)
            elif isinstance(times, int) and isinstance(value, int) and operator == "**":
                _check_size(value.bit_length() * times)
        return super().call_binop(context, operator, left, right)


class _GenerationTag(Extension):
    """Some templates mark the assistant's text with {% generation %}. It prints what it holds."""

    tags = {"generation"}

    def parse(self, parser: Any) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.filters.update(tojson=_to_json, counted=_counted, bounded=_bounded)
    tree = sandbox.parse(template)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = nodes.Filter(
            assignment.node, "bounded", [], [], None, None, lineno=assignment.lineno
        )
    return sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]


@jinja2.pass_context
def _counted(context: Any, items: Any) -> list[Any]:
    items = list(items)
    _count(context, len(items) + 1)
    return items


def _count(context: Any, steps: int) -> None:
    context["_steps"][0] += steps
    if context["_steps"][0] > MAX_LOOP_STEPS:
        raise _TooMuch(f"its loops and macros take over {MAX_LOOP_STEPS:,} steps")


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list):
        _check_size(len(value))
    return value


def _check_size(size: int) -> None:
    if size > MAX_CHARS:
        raise _TooMuch(f"it writes over {MAX_CHARS:,} characters")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)
