"""Find where a template puts each part of a chat, by having it write the chat again with a mark in each."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nanobst.tokenizer.base import shared_start

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # transformers' names, the usual one first
_MARK = "9071542863350248"  # digits pass unchanged through tojson, repr and a change of case
_NUMBERED_MARK = re.compile(_MARK + r"(\d{8})")


class Part(NamedTuple):
    turn: int  # -1 for the list of tools
    kind: str  # tools, reasoning, call, argument, or the role of the turn whose content it is
    text: str  # up to its mark


class MarkedChat:
    """A copy of a chat and its tools, in which the text of `parts[n]` is followed by mark number n."""

    def __init__(self, messages: Sequence[Mapping[str, Any]], tools: list[Any] | None) -> None:
        self.parts: list[Part] = []
        self.tools = tools and [self._function(-1, "tools", tool) for tool in tools]
        self.messages = [self._message(turn, message) for turn, message in enumerate(messages)]

    def _message(self, turn: int, message: Mapping[str, Any]) -> dict[str, Any]:
        marked, role, content = dict(message), message["role"], message.get("content") or ""
        if role != "assistant":  # before the last word, as some templates look at how a question ends
            words = content.rsplit(None, 1)
            return marked | {"content": self._text(turn, role, content, words[0] if words[1:] else "")}
        if keys := [key for key in REASONING_KEYS if message.get(key)]:
            marked |= dict.fromkeys(keys, self._text(turn, "reasoning", message[keys[0]]))
        reasoning, tag, answer = content.rpartition("</think>")
        if reasoning.replace("<think>", "").strip():
            reasoning = self._text(turn, "reasoning", reasoning)
        before_calls = len(self.parts)
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._function(turn, "call", call) for call in calls]
        if answer.strip() or len(self.parts) == before_calls:  # every answer needs a mark to be found by
            answer = self._text(turn, role, answer)
        return marked | {"content": reasoning + tag + answer}

    def _function(self, turn: int, kind: str, function: Any) -> Any:
        """A tool or a call of one."""
        if not isinstance(function, Mapping):
            return function
        marked = dict(function)
        if "function" in function:
            marked["function"] = self._function(turn, kind, function["function"])
        if isinstance(function.get("name"), str):
            marked["name"] = self._text(turn, kind, function["name"])
        if kind == "call" and isinstance(function.get("arguments"), Mapping):
            marked["arguments"] = self._argument(turn, function["arguments"])
        return marked

    def _argument(self, turn: int, value: Any) -> Any:
        """An end token that an argument spells must not be taken for the turn's end."""
        if isinstance(value, Mapping):
            return {key: self._argument(turn, inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._argument(turn, inner) for inner in value]
        return self._text(turn, "argument", value) if isinstance(value, str) and value.strip() else value

    def _text(self, turn: int, kind: str, text: str, start: str = "") -> str:
        """The mark follows `start`, or else stays inside the spaces that a template may trim."""
        start = start or text.rstrip()
        self.parts.append(Part(turn, kind, start))
        return f"{start}{_MARK}{len(self.parts) - 1:08}{text[len(start) :]}"

    def places(self, marked_text: str, text: str) -> dict[int, int]:
        """Where each part that was written ends in `text`, which is the same chat without marks."""
        places: dict[int, int] = {}
        pieces, at = _NUMBERED_MARK.split(marked_text), 0
        for before, number in zip(pieces[::2], map(int, pieces[1::2]), strict=False):
            same = shared_start(before, text[at : at + len(before)])
            if same < len(before):  # a mark has changed the template's mind, as by filling an empty turn
                words = self.parts[number].text.strip()
                found = text.find(words, max(at, at + same - len(words)))
                same = found + len(words) - at if words and found >= 0 else same
            at += same
            places.setdefault(number, at)
        return places


def after_mark(marked_text: str, number: int) -> str | None:
    """What follows a mark, less other marks. None if it was not written."""
    _, mark, rest = marked_text.partition(f"{_MARK}{number:08}")
    return _NUMBERED_MARK.sub("", rest) if mark else None
