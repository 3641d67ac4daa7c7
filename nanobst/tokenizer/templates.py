"""Run a chat template as transformers would, but with Jinja alone, so that sampling needs no extra.

A template comes with a download. Jinja's sandbox keeps it from running code, and the limits here keep it
from running for ever or filling the memory.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, MappingView, Sized
from datetime import datetime
from typing import Any, NoReturn

import jinja2  # comes with torch
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from nanobst.errors import UserError, first_line

MAX_SECONDS = 5  # of the processor's time
MAX_CHARS = 1 << 24  # of a rendered chat, and of any value made on the way
# Filters and methods that repeat one argument, or as often as one says, for each line or item of another.
_REPEATING = {
    "center", "ljust", "rjust", "zfill", "expandtabs", "indent", "wordwrap", "translate", "join", "batch",
    "slice", "round", "to_bytes", "tojson", "urlize", "fromkeys", "replace", "format", "format_map",
}  # fmt: skip


def render(template: str, now: datetime, **variables: Any) -> str:
    variables |= {"strftime_now": now.strftime, "_deadline": time.thread_time() + MAX_SECONDS}
    try:
        return "".join(_limited(_compile(template).generate(variables)))
    except (OverflowError, RecursionError) as error:
        raise UserError(
            f"the model's chat template does not come to an end ({first_line(error)}); mend it, or shorten the chat"
        ) from None
    except Exception as error:  # a template is a program, and can raise anything
        raise UserError(
            f"the model's chat template failed ({first_line(error)}); check the roles and their order"
        ) from None


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML

    # Some templates mark the assistant's text with {% generation %}, which prints what it holds, as {% with %} does.
    template = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template)
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.globals["raise_exception"] = raise_exception
    del sandbox.globals["lipsum"]  # random words, as many as it is asked for
    filters = sandbox.filters | {"tojson": tojson}
    sandbox.filters = {name: _limited_filter(name, own) for name, own in filters.items()}
    sandbox.filters.update(check_time=_check_time, check_value=_check_value)
    return sandbox.from_string(_AddChecks().visit(sandbox.parse(template)).set_environment(sandbox))


class _AddChecks(NodeTransformer):
    """Has a template check the time at each step of a loop, and the size of each value that it makes."""

    def generic_visit(self, node: Any, *args: Any, **keywords: Any) -> Any:
        def through(name: str, value: Any) -> Any:
            return nodes.Filter(value, name, [], [], None, None, lineno=node.lineno)

        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.test = node.test and through("check_time", node.test)
            node.body.insert(0, nodes.ExprStmt(through("check_time", nodes.Const(0)), lineno=node.lineno))
        elif isinstance(node, nodes.CallBlock):  # whose call must stay bare
            node.call = node.call.node  # type: ignore[assignment]
        is_made = isinstance(node, nodes.BinExpr | nodes.Concat | nodes.Call | nodes.List | nodes.Dict)
        is_made |= isinstance(node, nodes.Filter) or (isinstance(node, nodes.Tuple) and node.ctx == "load")
        return through("check_value", node) if is_made else node


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**", "%"])
    concat = staticmethod(lambda pieces: "".join(_limited(pieces)))  # what a macro or a block has written

    def call(self, context: Any, function: Any, /, *args: Any, **keywords: Any) -> Any:
        _check_time(context, None)  # a macro can call itself
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if (name := getattr(method, "__name__", "")) in _REPEATING:
            args = tuple(list(one) if isinstance(one, Iterator) else one for one in args)
            own = [value for key, value in keywords.items() if not key.startswith("_")]  # not Jinja's
            _check_growth(name, method.__self__, *args, *own)
        return super().call(context, function, *args, **keywords)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            _check_size((int(left).bit_length() * int(right)) ** 2 // 16)
        elif operator == "%" and isinstance(left, str):
            _check_growth("format", left, *(right if isinstance(right, tuple) else [right]))
        elif isinstance(left, Sized) != isinstance(right, Sized):
            _check_size(_size(left) * right if isinstance(left, Sized) else left * _size(right))
        return super().call_binop(context, operator, left, right)


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = hasattr(function, "jinja_pass_arg")  # Jinja gives some filters a context first

    @functools.wraps(function)
    def limited(*given: Any, **keywords: Any) -> Any:
        if name in _REPEATING:
            given = tuple(list(one) if isinstance(one, Iterator) else one for one in given)
            _check_growth(name, *given[skipped:], *keywords.values())
        return _limited(function(*given, **keywords)) if name == "map" else function(*given, **keywords)

    return limited


def _check_growth(name: str, value: Any, *arguments: Any) -> None:
    """Refuse a call whose result could be far too large, before it asks for the memory."""
    times, sizes = _size(value), [abs(one) if isinstance(one, int) else _size(one) for one in arguments]
    if name == "replace":
        times, sizes = str(value).count(str(arguments[0])), [_size(arguments[1])]
    elif name.startswith("format"):
        fields = re.findall(r"%(?:\(\w*\))?[-+ #*.\d]*|\{[^{}]*\{?", str(value))
        takes_widths = any("*" in field or field[1:].endswith("{") for field in fields)
        widths = map(int, re.findall(r"\d+", " ".join(fields)))
        times, sizes = len(fields), [*widths, *(sizes if takes_widths else map(_size, arguments))]
    _check_size(max(times, 16) * max(sizes, default=0) // 16)  # the product is rough, so it gets some room


def _size(value: Any) -> int:
    """In characters. A list counts a part as often as it holds it, and arithmetic takes a length's square."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict | list | tuple | range | MappingView):
        size = 0
        for item in value.items() if isinstance(value, dict) else value:  # type: ignore[union-attr]
            size = _check_size(size + 16 + _size(item))
        return size
    return value.bit_length() ** 2 // 16 if isinstance(value, int) else 0


def _limited(items: Iterable[Any]) -> Iterator[Any]:
    size = 0
    for item in items:
        size = _check_size(size + _size(item))
        yield item


def _check_size(size: int) -> int:
    if size > MAX_CHARS:
        raise OverflowError(f"it writes over {MAX_CHARS:,} characters")
    return size


def _check_value(value: Any) -> Any:
    _check_size(_size(value))
    return value


@jinja2.pass_context
def _check_time(context: Any, value: Any) -> Any:
    if time.thread_time() > context["_deadline"]:
        raise OverflowError(f"its loops and macros take over {MAX_SECONDS} seconds")
    return value
