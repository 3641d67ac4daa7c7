"""The common spellings of a chat, read as messages that each have a `role` and a `content`."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from nanobst.errors import UserError
from nanobst.tokenizer.chat import as_calls, as_tools, calls_in_words
from nanobst.tokenizer.turns import REASONING_KEYS

Message = dict[str, Any]
SPEAKER_KEYS = ("role", "from", "speaker")
WORDS_KEYS = ("content", "value", "text", "message", "parts")
CALL_KEYS = ("tool_calls", "function_call", "function_calls")
WEIGHT_KEYS = ("weight", "train", "training", "loss", "masked")  # each says whether a turn is to be learnt
TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_PARTS = ("thinking", "reasoning")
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
    if isinstance(value, Numeral):
        return json.loads(value)
    return value if isinstance(value, str | int | float | None) else str(value)  # such as Parquet's dates


def truth(value: Any) -> bool | None:
    """True or false as JSON, Python or a spreadsheet spells it, or else None."""
    return {"true": True, "false": False}.get(str(value).strip().lower())


def unpacked(value: Any) -> Any:
    """A table's cell holds a list as JSON or, from pandas, as Python. Anything else is unchanged."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["']""", value):
        for parse in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def as_turns(value: Any) -> list[dict[str, Any]] | None:
    """The turns of a chat with their keys in lower case, or None if the value is no chat."""
    value = unpacked(value)
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, turn, strict=True)) for turn in zip(*value.values(), strict=False)]
    if not (value and isinstance(value, list) and all(isinstance(turn, dict) for turn in value)):
        return None
    turns = [{str(key).lower(): part for key, part in turn.items()} for turn in value]
    return turns if _first(turns[0], SPEAKER_KEYS) else None


def is_chat(value: Any) -> bool:
    return any(_speaker(turn) in _ROLE_OF for turn in as_turns(value) or ())


def _first(turn: dict[str, Any], keys: tuple[str, ...]) -> str:
    return next((key for key in keys if turn.get(key) is not None), "")


def _speaker(turn: dict[str, Any]) -> str:
    return str(turn.get(_first(turn, SPEAKER_KEYS), "")).strip().lower()


def messages_in(value: Any, field: str) -> list[Message]:
    """Keys that mean nothing here are kept for the template. A turn that is not to be learnt has weight 0."""
    if (turns := as_turns(value)) is None:
        raise UserError(f'{field!r} is not a list of turns such as {{"role": "user", "content": "..."}}')
    padded = _is_padded(turns)
    return [_message(turn, number, padded) for number, turn in enumerate(turns, 1)]


def tools_in(value: Any, chat: Any = None) -> list[Any] | None:
    """`chat` is the list of turns beside them, as it was saved."""
    return as_tools(with_numbers(unpacked(value)), _is_padded(as_turns(chat) or [])) or None


def _is_padded(turns: list[dict[str, Any]]) -> bool:
    """Only a table, as of `datasets` or pandas, gives a question null tool calls."""
    return any(turn.get("tool_calls", "") is None and _speaker(turn) in ROLES["user"] for turn in turns)


def _message(turn: dict[str, Any], number: int, padded: bool) -> Message:
    if (speaker := _speaker(turn)) not in _ROLE_OF:
        raise UserError(f"turn {number} has the role {speaker!r:.30}, which is none of {', '.join(ROLES)}")
    role, words = _ROLE_OF[speaker], turn.get(_first(turn, WORDS_KEYS))
    calls: Any = next((turn[key] for key in CALL_KEYS if turn.get(key)), [])
    known = (*SPEAKER_KEYS, _first(turn, WORDS_KEYS), *CALL_KEYS, *WEIGHT_KEYS)
    rest = {key: with_numbers(part) for key, part in turn.items() if key not in known and part is not None}
    if speaker == "function_call" and not calls:
        words, calls = calls_in_words(words) if isinstance(words, str) else ("", words)
    if role == "tool" and isinstance(words, dict | list) and not _are_parts(words):
        words = json.dumps(with_numbers(words), ensure_ascii=False)
    has_more = calls or _first(turn, REASONING_KEYS)
    content, reasoning = _texts("" if words is None and has_more else words, number)
    message = {"role": role, "content": content, **rest}
    if reasoning:
        message["reasoning_content"] = reasoning
    if not all(isinstance(message.get(key, ""), str) for key in REASONING_KEYS):
        raise UserError(f"the reasoning of turn {number} is not text")
    if calls := calls and as_calls(with_numbers(calls), padded):
        message["tool_calls"] = calls
    if role == "assistant" and not _is_wanted(turn, number):
        message["weight"] = 0
    return message


def _are_parts(words: Any) -> bool:
    """Whether a tool's result is a list of text parts, and not the tool's own JSON."""
    parts = words if isinstance(words, list) else [words]
    are_texts = (isinstance(p, dict) and (p.get("type") in TEXT_PARTS or list(p) == ["text"]) for p in parts)
    return bool(parts) and all(are_texts)


def _texts(words: Any, number: int) -> tuple[str, str]:
    """The content and the reasoning in a text or a list of parts."""
    texts: dict[bool, list[str]] = {False: [], True: []}
    for part in words if isinstance(words, list) else [words]:
        part = part if isinstance(part, dict) else {"text": part}
        kind, text = part.get("type") or "text", part.get(_first(part, (*WORDS_KEYS, *REASONING_PARTS)))
        if kind not in (*TEXT_PARTS, *REASONING_PARTS):
            raise UserError(f"turn {number} has a part of the type {kind!r:.30}, and only text is read")
        if not isinstance(text, str):
            raise UserError(f"the content of turn {number} is missing or is not text")
        texts[kind in REASONING_PARTS or part.get("thought") is True].append(text)
    return "".join(texts[False]), "".join(texts[True])


def _is_wanted(turn: dict[str, Any], number: int) -> bool:
    if not (key := _first(turn, WEIGHT_KEYS)):
        return True
    spelt = str(turn[key]).strip().removesuffix(".0")
    if (value := {"0": False, "1": True}.get(spelt, truth(spelt))) is None:
        raise UserError(f"turn {number} has the {key} {spelt:.30}, and a turn is learnt (1) or not (0)")
    return value != (key == "masked")
