"""Check what a caller hands to the Python API, where one text and a list of texts are both welcome."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, TypeVar

from nanobst.errors import UserError
from nanobst.keys import keys_of
from nanobst.overrides import nearest
from nanobst.sampling.decoding import Decoding
from nanobst.tokenizer.tool_calls import as_calls

Result = TypeVar("Result")
Texts = str | Iterable[str]


def as_text(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    fix = "decode it first" if isinstance(value, bytes) else "give a text, or a list of texts"
    if isinstance(value, int) or hasattr(value, "ndim"):
        fix += " (model.tokenizer.decode turns ids into text)"
    raise UserError(f"{name} must be text, not the {type(value).__name__} {reprlib.repr(value)}; {fix}")


def check_count(num_samples: Any) -> None:
    if not isinstance(num_samples, Integral) or num_samples < 1:
        raise UserError(f"num_samples={num_samples!r} is too small or no whole number; use 1 or more")


def as_messages(value: Any) -> list[dict[str, Any]]:
    """A question, or a conversation that waits for the assistant."""
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    for message in value if isinstance(value, list | tuple) and value else [None]:
        if not (
            isinstance(message, Mapping) and "role" in message and message.keys() & {"content", "tool_calls"}
        ):
            raise UserError(
                f"a chat is a question or a list of dicts with a role and a content, not {reprlib.repr(value)}"
            )
        as_text("a message's content", message.get("content") or "")
    if value[-1]["role"] == "assistant":
        raise UserError(
            "this chat ends with the assistant's turn, so there is nothing to answer; drop that turn"
        )
    return [
        {**turn, "content": turn.get("content") or "", "tool_calls": as_calls(turn["tool_calls"])}
        if turn.get("tool_calls")
        else dict(turn)
        for turn in value
    ]


def is_list(value: Any) -> bool:
    """Whatever can be gone through in order: a tuple, a generator or a table's column will do."""
    unordered = isinstance(value, str | bytes | Mapping | set | frozenset)
    return isinstance(value, Iterable) and not unordered and getattr(value, "ndim", 1) > 0


def for_each(function: Callable[..., Result], **arguments: Any) -> list[Result]:
    """Call it for each place in the lists, which must be equally long. Other arguments serve every place."""
    lists = {name: list(value) for name, value in arguments.items() if is_list(value)}
    if not lists:
        return [function(**arguments)]
    if len({len(items) for items in lists.values()}) > 1:
        sizes = " and ".join(f"{name} has {len(items)}" for name, items in lists.items())
        raise UserError(f"the lists differ in length: {sizes}; give as many of each, or one text for all")
    results = []
    for items in zip(*lists.values(), strict=True):
        try:
            results.append(function(**arguments | dict(zip(lists, items, strict=True))))
        except UserError as error:
            raise UserError(f"text number {len(results) + 1}: {error}") from None
    return results


def as_decoding(keys: dict[str, Any]) -> Decoding:
    known = keys_of(Decoding)
    for name in keys.keys() - known.keys():
        near = nearest(name, known, cutoff=0.6)
        raise UserError(
            f"{name} is not a key; " + (f"did you mean {near}?" if near else f"use {', '.join(known)}")
        )
    return Decoding(**keys)
