"""Chats to ids, through the model's own template or a plain one."""

import functools
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any, NamedTuple

import numpy as np

from nanobst.errors import UserError
from nanobst.tokenizer.base import Tokenizer, well_formed
from nanobst.tokenizer.templates import render
from nanobst.tokenizer.turns import REASONING_KEYS, RenderedChat

Messages = Sequence[Mapping[str, Any]]  # each has a "role" and a "content"
Tools = list[Any] | None  # JSON schemas, for the templates that list them

DEFAULT_TEMPLATE = (
    "{{ bos_token or eos_token }}"
    "{% if tools %}{{ 'tools:\\n' + tools | tojson + '\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message.role + ':\\n' }}"
    "{% if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ message.content or '' }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
ARGUMENT_KEYS = ("arguments", "parameters", "args")
_MARK = "\ue000"  # a character for private use, to find where a template puts a message


class ChatRow(NamedTuple):
    ids: list[int]
    scored: list[bool]
    lost: set[str]  # what the template has no place for, in words for the user


def for_chats(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that records its template, and ends generations at the token that ends an assistant's turn."""
    template = tokenizer.conventions.chat_template or DEFAULT_TEMPLATE
    today = date.today().isoformat() if "strftime_now" in template else ""
    tokenizer = tokenizer.with_conventions(
        chat_template=template, chat_date=tokenizer.conventions.chat_date or today
    )
    added = [token for token in turn_ends(tokenizer) if token not in tokenizer.end_ids]
    return tokenizer.with_conventions(end_ids=tokenizer.end_ids + added) if added else tokenizer


def default_chat_text(messages: Messages, tools: Tools = None) -> str:
    """What the default template writes, less its special tokens: the text to make a vocabulary from."""
    chat = {"messages": list(map(_for_template, messages)), "tools": tools}
    return render(DEFAULT_TEMPLATE, datetime.now(), **chat, eos_token="", add_generation_prompt=True)


def chat_prompt(tokenizer: Tokenizer, messages: Messages, tools: Tools = None) -> list[int]:
    """The whole prompt for the assistant's next turn. It needs no prefix."""
    return tokenizer.encode_located(chat_text(tokenizer, datetime.now(), messages, tools, asks=True))[0]


def lost_from_prompt(tokenizer: Tokenizer, messages: Messages, tools: Tools = None) -> set[str]:
    """What the template has no place for, in words for the user."""
    chat = RenderedChat(functools.partial(chat_text, tokenizer, datetime.now()), messages, tools)
    return chat.lost(len(messages))


def prompt_text(tokenizer: Tokenizer, messages: Messages, begun: bool = False) -> str:
    """The text of `chat_prompt`. If the last message is an answer that has `begun`, the text ends with that."""
    if not begun:
        return chat_text(tokenizer, datetime.now(), messages, None, asks=True)
    marked = [*messages[:-1], {**messages[-1], "content": f"{messages[-1]['content']}{_MARK} "}]
    text, mark, rest = chat_text(tokenizer, datetime.now(), marked, None).rpartition(_MARK)
    if not mark:
        raise UserError("the model's chat template has no place for a begun answer; ask without --chat")
    return text if rest.startswith(" ") else text.rstrip()  # as the template trims a message


def encode_chat(
    tokenizer: Tokenizer, messages: Messages, tools: Tools = None
) -> tuple[list[int], list[bool]]:
    """A chat's ids, and which of them are scored."""
    return chat_row(tokenizer, messages, tools)[:2]


def chat_row(tokenizer: Tokenizer, messages: Messages, tools: Tools = None) -> ChatRow:
    """Each of the assistant's turns is scored with its end token, unless it has a `weight` of 0."""
    day = tokenizer.conventions.chat_date
    write = functools.partial(chat_text, tokenizer, datetime.fromisoformat(day) if day else datetime.now())
    chat = RenderedChat(write, messages, tools)
    ids, places = tokenizer.encode_located(chat.text)
    starts, stops = np.ascontiguousarray(places.T)
    ends = stops[np.isin(ids, turn_ends(tokenizer) + tokenizer.end_ids)].tolist()
    wanted = [turn for turn in chat.answers if messages[turn].get("weight") != 0]
    scored = np.zeros(len(ids), bool)
    for turn in wanted:
        start, end = chat.span(turn, ends)
        scored[np.searchsorted(stops, start, side="right") : np.searchsorted(starts, end)] = True
    return ChatRow(ids, scored.tolist(), chat.lost(max(wanted, default=len(messages))))


def chat_text(
    tokenizer: Tokenizer, now: datetime, messages: Messages, tools: Tools, asks: bool = False
) -> str:
    if not tokenizer.spells_text:
        raise UserError(f"the {tokenizer.name} tokenizer cannot read a chat's text; use another model")
    if tokenizer.eos_id < 0:
        raise UserError("a chat's turns end in an EOS, and this model has none; start from another")
    template = tokenizer.conventions.chat_template or DEFAULT_TEMPLATE
    keys = {"tools": tools, "documents": None, "add_generation_prompt": asks, **tokenizer.special_tokens}
    turns = list(map(_for_template, messages))
    try:
        return well_formed(render(template, now, messages=turns, **keys))
    except UserError:
        if any(turn.get("tool_calls") for turn in turns):  # DeepSeek's templates take arguments only as text
            with suppress(UserError, KeyError, TypeError):
                turns = list(map(_arguments_as_text, turns))
                return well_formed(render(template, now, messages=turns, **keys))
        raise


def _for_template(message: Mapping[str, Any]) -> dict[str, Any]:
    """As transformers passes it: with no nulls, and with its reasoning under both names that templates read."""
    turn = {key: value for key, value in message.items() if value is not None}
    if reasoning := [turn[key] for key in REASONING_KEYS if key in turn]:
        return {"thinking": reasoning[0], **turn, "reasoning_content": reasoning[0]}
    return turn


def _arguments_as_text(turn: dict[str, Any]) -> dict[str, Any]:
    def with_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return turn | {"tool_calls": list(map(with_text, turn["tool_calls"]))} if "tool_calls" in turn else turn


@functools.lru_cache(maxsize=4)
def turn_ends(tokenizer: Tokenizer) -> list[int]:
    """The first special token after the assistant's words. Some templates have another for the last turn."""
    chat = [{"role": role, "content": _MARK} for role in ("user", "assistant", "user", "assistant")]
    ends = []
    for closing in chat_text(tokenizer, datetime.now(), chat, None).split(_MARK)[2::2]:
        ends += list(filter(tokenizer.is_special, tokenizer.encode_located(closing)[0]))[:1]
    return list(dict.fromkeys(ends))


# Tools and their calls, in the one form that templates expect, however they were saved.


def as_calls(value: Any, padded: bool = False) -> list[Any]:
    """Each as {"type": "function", "function": {"name": ..., "arguments": {...}}}, after any id.

    `padded` ones have been through a table, which gives each the keys of all the others, as nulls.
    """
    return [_call(call) for call in _objects(value, padded, "a tool call is not a JSON object")]


def as_tools(value: Any, padded: bool = False) -> list[Any]:
    """Each function as {"type": "function", "function": its schema}."""
    return [_tool(tool) for tool in _objects(value, padded, "the tools are not a list of JSON schemas")]


def calls_in_words(words: str) -> tuple[str, list[Any]]:
    """ShareGPT's `function_call` turn: any reasoning, then its calls as JSON. Other words stay words."""
    thinks = words.lstrip().startswith("<think>")
    thought, tag, rest = words.rpartition("</think>") if thinks else ("", "", words)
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
