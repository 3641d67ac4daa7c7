"""Run a chat template as transformers would. It comes with a download, so it is sandboxed and bounded."""

import functools
import json
import time
from collections.abc import Iterable, Iterator, Sized
from datetime import datetime
from typing import Any, NoReturn

import jinja2  # comes with torch
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.runtime import BlockReference, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from nanobst.errors import UserError, first_line
from nanobst.tokenizer import bounds
from nanobst.tokenizer.bounds import TooMuch, check_size, size_of

MAX_LOOP_STEPS = 1 << 21
STEPS_PER_CALL = 16  # a macro's call takes about as long as this many steps of a loop
MAX_SECONDS = 5  # of the processor's time, for steps that are few but each work on a long text


def render(template: str, now: datetime, **variables: Any) -> str:
    spent = {"steps": 0, "deadline": time.thread_time() + MAX_SECONDS}
    try:
        return _joined(_compiled(template).generate(strftime_now=now.strftime, _spent=spent, **variables))
    except (TooMuch, RecursionError) as error:
        raise UserError(
            f"the model's chat template does not come to an end ({first_line(error)}); mend it, or shorten the chat"
        ) from None
    except Exception as error:  # a template is a program, and can raise anything
        raise UserError(
            f"the model's chat template failed ({first_line(error)}); check the roles and their order"
        ) from None


def _joined(pieces: Iterable[str]) -> str:
    return "".join(bounds.within_bounds(pieces))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**", "%"])
    concat = staticmethod(_joined)  # it joins what a macro or a block has written

    def call(self, context: Any, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if isinstance(function, Macro | LoopContext | BlockReference):  # each of these can call itself
            items = args[0] if isinstance(function, LoopContext) and args else ()  # of a recursive loop
            _count(context, STEPS_PER_CALL + (len(items) if isinstance(items, Sized) else 0))
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if (name := getattr(method, "__name__", "")) in bounds.GROWING:
            args = tuple(list(one) if isinstance(one, Iterator) else one for one in args)
            own = [value for key, value in keywords.items() if not key.startswith("_")]  # not Jinja's
            bounds.check_growth(name, method.__self__, *args, *own)
        return super().call(context, function, *args, **keywords)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            bounds.check_growth("%", left, *(right if isinstance(right, tuple) else [right]))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            check_size((left.bit_length() * right) ** 2 // 16)
        for value, times in [(left, right), (right, left)] if operator == "*" else ():
            if isinstance(times, int) and isinstance(value, Sized):
                check_size(size_of(value) * times)
        return super().call_binop(context, operator, left, right)


class _Bounding(NodeTransformer):
    """Has a template count the steps of its loops, and check the size of each value that it makes."""

    def generic_visit(self, node: Any, *args: Any, **keywords: Any) -> Any:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter, node.test = _through("counted", node.iter), node.test and _through("timed", node.test)
            node.body.insert(0, nodes.ExprStmt(_through("timed", nodes.Const(0))))
        elif isinstance(node, nodes.CallBlock):  # whose call must stay bare
            node.call = node.call.node  # type: ignore[assignment]
        makers = (
            nodes.Add,
            nodes.Mul,
            nodes.Mod,
            nodes.Concat,
            nodes.Call,
            nodes.List,
            nodes.Dict,
            nodes.Tuple,
        )
        is_made = isinstance(node, makers) and getattr(node, "ctx", "load") == "load"
        return _through("bounded", node) if is_made else node


def _through(name: str, node: Any) -> Any:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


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
    del sandbox.globals["lipsum"]  # random words, as many as it is asked for
    filters = sandbox.filters | {"tojson": _to_json}
    sandbox.filters = {name: bounds.bounded_filter(name, own) for name, own in filters.items()}
    sandbox.filters.update(counted=_counted, timed=_timed, bounded=_bounded)
    tree = _Bounding().visit(sandbox.parse(template)).set_lineno(1)
    return sandbox.from_string(tree.set_environment(sandbox))


@jinja2.pass_context
def _counted(context: Any, items: Any) -> list[Any]:
    items = list(items)
    _count(context, len(items) + 1)
    return items


@jinja2.pass_context
def _timed(context: Any, value: Any) -> Any:
    _count(context, 0)
    return value


def _count(context: Any, steps: int) -> None:
    spent = context["_spent"]
    spent["steps"] += steps
    if spent["steps"] > MAX_LOOP_STEPS or time.thread_time() > spent["deadline"]:
        raise TooMuch(f"its loops and macros take over {MAX_LOOP_STEPS:,} steps or {MAX_SECONDS} seconds")


def _bounded(value: Any) -> Any:
    check_size(size_of(value))
    return value


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)
