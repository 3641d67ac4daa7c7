"""Tools and their calls in the one form that chat templates expect, however they were saved."""

import json
from contextlib import suppress
from typing import Any

from nanobst.errors import UserError

ARGUMENT_KEYS = ("arguments", "parameters", "args")


def as_calls(value: Any, padded: bool = False) -> list[Any]:
    """Each as {"type": "function", "function": {"name": ..., "arguments": {...}}}, after any id.

    `padded` ones have been through a table, which gives each the keys of all the others, as nulls.
    """
    return [_call(call) for call in _objects(value, padded, "a tool call is not a JSON object")]


def as_tools(value: Any, padded: bool = False) -> list[Any]:
    """Each function as {"type": "function", "function": its schema}."""
    tools = _objects(value, padded, "the tools are not a list of JSON schemas")
    return [_tool(tool) for tool in tools]


def calls_in_words(words: str) -> tuple[str, list[Any]]:
    """ShareGPT's `function_call` turn: any reasoning, then its calls as JSON. Other words stay words."""
    thought, tag, rest = (
        words.rpartition("</think>") if words.lstrip().startswith("<think>") else ("", "", words)
    )
    with suppress(UserError):
        return thought + tag + rest.removesuffix(rest.lstrip()), as_calls(rest)
    return words, []


def _objects(value: Any, padded: bool, complaint: str) -> list[dict[str, Any]]:
    """One or a list of them, of which either may be saved as text."""
    value = _parsed(value)
    objects = [_parsed(item) for item in (value if isinstance(value, list | tuple) else [value])]
    if not all(isinstance(item, dict) for item in objects):
        raise UserError(complaint)
    return _without_nulls(objects) if padded else objects


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function") or call
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        return call  # a form of its own, which its template may know
    arguments: Any = next((function[key] for key in ARGUMENT_KEYS if function.get(key)), {})
    rest = {k: v for k, v in function.items() if k not in ("id", "type", *ARGUMENT_KEYS) and v is not None}
    own = {"name": function["name"], "arguments": _parsed(arguments), **rest}
    return {**({"id": call["id"]} if call.get("id") else {}), "type": "function", "function": own}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "name" not in tool or tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "function": {key: part for key, part in tool.items() if key != "type"}}


def _parsed(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value, strict=False)
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(part) for key, part in value.items() if part is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
