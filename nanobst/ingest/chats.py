"""The common spellings of a chat, read as messages that each have a `role` and a `content`."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from nanobst.errors import UserError

Message = dict[str, Any]
SPEAKER_KEYS = ("role", "from", "speaker")
WORDS_KEYS = ("content", "value", "text", "message", "parts")
TOOL_KEYS = ("name", "tool_calls", "tool_call_id")  # passed on to the chat template
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
_ROLE_OF = {spelling: role for role, spellings in ROLES.items() for spelling in spellings}


class Numeral(str):
    """A JSON number as it was spelt."""


def with_numbers(value: Any) -> Any:
    """For tools and their calls, which a template writes out as JSON again."""
    if isinstance(value, dict):
        return {key: with_numbers(part) for key, part in value.items()}
    if isinstance(value, list):
        return [with_numbers(part) for part in value]
    return json.loads(value) if isinstance(value, Numeral) else value


def unpacked(value: Any) -> Any:
    """A table's cell holds a list as JSON or, from pandas, as Python. Anything else is unchanged."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["']""", value):
        for parse in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _as_turns(value: Any) -> list[dict[str, Any]] | None:
    """The turns of a chat with their keys in lower case, or None if the value is no chat."""
    value = unpacked(value)
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, turn, strict=True)) for turn in zip(*value.values(), strict=False)]
    if not (value and isinstance(value, list) and all(isinstance(turn, dict) for turn in value)):
        return None
    turns = [{str(key).lower(): part for key, part in turn.items() if part is not None} for turn in value]
    return turns if turns[0].keys() & SPEAKER_KEYS else None


def is_chat(value: Any) -> bool:
    return any(_speaker(turn).strip().lower() in _ROLE_OF for turn in _as_turns(value) or ())


def _speaker(turn: dict[str, Any]) -> str:
    return next((str(turn[key]) for key in SPEAKER_KEYS if key in turn), "")


def messages_in(value: Any, field: str) -> list[Message]:
    turns = _as_turns(value)
    if turns is None:
        raise UserError(f'{field!r} is not a list of turns such as {{"role": "user", "content": "..."}}')
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def _message(turn: dict[str, Any], number: int) -> Message:
    speaker = _speaker(turn)
    role = _ROLE_OF.get(speaker.strip().lower())
    if role is None:
        raise UserError(f"turn {number} has the role {speaker!r:.30}, which is none of {', '.join(ROLES)}")
    words = next((turn[key] for key in WORDS_KEYS if key in turn), "" if turn.get("tool_calls") else None)
    parts = words if isinstance(words, list) else [words]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"the content of turn {number} is missing or is not text")
    tools = {key: with_numbers(turn[key]) for key in TOOL_KEYS if turn.get(key)}
    return {"role": role, "content": "".join(map(str, texts)), **tools}
