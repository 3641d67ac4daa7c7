"""Where the assistant's turns lie in a rendered chat, and what the template has left out of it.

Few templates say so themselves. So the chat is rendered again with a numbered mark in each of its parts.
"""

import bisect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from nanobst.errors import UserError
from nanobst.tokenizer.base import shared_start

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # transformers' names, the usual one first
# The kinds of part, in words for the user.
TOOLS, REASONING, CALL, ANSWER = "the list of tools", "reasoning", "a tool call", "some of an answer"
ROLES = {"system": "a system prompt", "user": "a user's turn", "tool": "a tool's result"}
MARK = "9071542863350248"  # digits pass unchanged through tojson, repr and a change of case
NUMBERED_MARK = re.compile(MARK + r"(\d{8})")


class Part(NamedTuple):
    turn: int  # -1 for the list of tools
    kind: str  # empty for a role of the user's own
    text: str  # up to its mark


class RenderedChat:
    """`render(messages, tools, asks)` runs the template. Places count the characters of `text`.

    The whole chat is rendered twice, and a few turns of it for each answer, so the cost is linear.
    """

    def __init__(
        self, render: Callable[..., str], messages: Sequence[Mapping[str, Any]], tools: list[Any] | None
    ) -> None:
        self.render, self.messages, self.tools, self.text = render, messages, tools, render(messages, tools)
        self.answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        self.parts: list[Part] = []  # the text of parts[n] is followed by mark number n
        self.marked_tools = tools and [self._mark_function(-1, TOOLS, tool) for tool in tools]
        self.marked = [self._mark_message(turn, message) for turn, message in enumerate(messages)]
        self.places = self._find_marks()
        self.parts_of: dict[int, list[int]] = {}  # of each turn that was written, in the text's order
        for number in self.places:
            self.parts_of.setdefault(self.parts[number].turn, []).append(number)
        self.turns = sorted(self.parts_of.keys() - {-1})

    def _mark(self, turn: int, kind: str, text: str, start: str = "") -> str:
        """The mark follows `start`, or else stays inside the spaces that a template may trim."""
        start = start or text.rstrip()
        self.parts.append(Part(turn, kind, start))
        return f"{start}{MARK}{len(self.parts) - 1:08}{text[len(start) :]}"

    def _mark_message(self, turn: int, message: Mapping[str, Any]) -> dict[str, Any]:
        marked, role, content = dict(message), message["role"], message.get("content") or ""
        if role != "assistant":  # before the last word, as some templates look at how a question ends
            words = content.rsplit(None, 1)
            start = words[0] if len(words) == 2 else ""
            return marked | {"content": self._mark(turn, ROLES.get(role, ""), content, start)}
        if keys := [key for key in REASONING_KEYS if message.get(key)]:
            marked |= dict.fromkeys(keys, self._mark(turn, REASONING, message[keys[0]]))
        reasoning, tag, answer = content.rpartition("</think>")
        if reasoning.replace("<think>", "").strip():
            reasoning = self._mark(turn, REASONING, reasoning)
        before_calls = len(self.parts)
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._mark_function(turn, CALL, call) for call in calls]
        if answer.strip() or len(self.parts) == before_calls:  # every answer needs a mark to be found by
            answer = self._mark(turn, ANSWER, answer)
        return marked | {"content": reasoning + tag + answer}

    def _mark_function(self, turn: int, kind: str, function: Any) -> Any:
        """A tool, or a call of one."""
        if not isinstance(function, Mapping):
            return function
        marked = dict(function)
        if "function" in function:
            marked["function"] = self._mark_function(turn, kind, function["function"])
        if isinstance(function.get("name"), str):
            marked["name"] = self._mark(turn, kind, function["name"])
        if kind == CALL and isinstance(function.get("arguments"), Mapping):
            marked["arguments"] = self._mark_argument(turn, function["arguments"])
        return marked

    def _mark_argument(self, turn: int, value: Any) -> Any:
        """An end token that an argument spells must not be taken for the turn's end."""
        if isinstance(value, Mapping):
            return {key: self._mark_argument(turn, inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._mark_argument(turn, inner) for inner in value]
        return self._mark(turn, CALL, value) if isinstance(value, str) and value.strip() else value

    def _find_marks(self) -> dict[int, int]:
        """Where each part that was written ends in `text`, which has no marks."""
        places: dict[int, int] = {}
        pieces, at = NUMBERED_MARK.split(self.render(self.marked, self.marked_tools)), 0
        for before, number in zip(pieces[::2], map(int, pieces[1::2]), strict=False):
            same = self._matches_at(at, before)
            if same < len(before):  # a mark has changed the template's mind, as by filling an empty turn
                words = self.parts[number].text.strip()
                found = self.text.find(words, max(at, at + same - len(words)))
                same = found + len(words) - at if words and found >= 0 else same
            at += same
            places.setdefault(number, at)
        return places

    def span(self, turn: int, ends: list[int]) -> tuple[int, int]:
        """From where the prompt for this turn would stop to the first of `ends`, the places after end tokens."""
        if turn not in self.parts_of:
            return 0, 0
        later, limit = bisect.bisect_right(self.turns, turn), len(self.text)
        if later < len(self.turns):
            limit = self.places[self.parts_of[self.turns[later]][0]]
        # Some templates write a tool's result inside the turn that called it.
        own = [n for n in self.parts_of[turn] if self.places[n] <= limit] or self.parts_of[turn]
        last = self.places[own[-1]]
        end = bisect.bisect_right(ends, last)
        if end < len(ends) and not last < limit < ends[end]:
            return self._start(turn), ends[end]
        closing = self._text_after(own[-1], self.marked[turn : turn + 1], asks=False) or ""
        return self._start(turn), last + self._matches_at(last, closing)

    def _start(self, turn: int) -> int:
        nth, number, start = bisect.bisect_left(self.answers, turn), self.parts_of[turn][0], 0
        previous = self.answers[nth - 1] if nth else 0
        before = [n for earlier in range(previous, turn) for n in self.parts_of.get(earlier, ())]
        if before := [n for n in before if self.places[n] <= self.places[number]]:  # a system prompt may move
            anchor = max(before, key=lambda n: (self.places[n], n))
            prompt = self._text_after(anchor, self.marked[previous:turn] if nth else [], asks=True)
            same = self._matches_at(self.places[anchor], prompt or "")
            if prompt is not None and same == len(prompt):
                return self.places[anchor] + same
            # Some templates write a turn differently once others follow it, or ask with a tag that it lacks.
            start = self.places[anchor] + len(re.sub(r"<[^<>]*$", "", (prompt or "")[:same]))
        first = self.parts[number]
        return start if first.kind == CALL else max(start, self.places[number] - len(first.text))

    def _text_after(self, number: int, turns: list[dict[str, Any]], asks: bool) -> str | None:
        """What the template writes after a part, in a chat of only the opening and these turns."""
        with suppress(UserError):
            text = self.render(self.marked[: self.answers[0]] + turns, self.marked_tools, asks)
            _, mark, rest = text.partition(f"{MARK}{number:08}")
            return NUMBERED_MARK.sub("", rest) if mark else None
        return None

    def _matches_at(self, place: int, text: str) -> int:
        return shared_start(text, self.text[place : place + len(text)])

    def lost(self, last_turn: int) -> set[str]:
        """The kinds of part, up to this turn, that the template has no place for."""
        said = [n for n, part in enumerate(self.parts) if part.text.strip() and part.turn <= last_turn]
        lost = {self.parts[n].kind for n in said if self._is_lost(n)} - {""}
        has_calls = any(message.get("tool_calls") for message in self.messages)
        # Calls in a form of their own have no marks. They are lost if the text is the same without them.
        if has_calls and all(part.kind != CALL for part in self.parts):
            without = [{**message, "tool_calls": None} for message in self.messages]
            with suppress(UserError):
                lost |= {CALL} if self.render(without, self.tools) == self.text else set()
        return lost

    def _is_lost(self, number: int) -> bool:
        """Whether a part is not written, or is an answer that has lost more than spaces before its mark."""
        part, first = self.parts[number], self.messages[0]
        if number not in self.places:  # some chats list their tools in the system prompt as well
            system = first["role"] == "system" and first.get("content") or ""
            return not (part.kind == TOOLS and part.text in system)
        words, end = part.text.strip(), self.places[number]
        if part.kind != ANSWER or self.text.endswith(words, 0, end):
            return False
        return "".join(words.split()) not in "".join(self.text[max(end - 2 * len(words), 0) : end].split())
