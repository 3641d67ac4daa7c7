"""Where the assistant's turns lie in a written chat, and what the template has left out of it."""

import bisect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from nanobst.errors import UserError
from nanobst.tokenizer.base import shared_start
from nanobst.tokenizer.marks import MarkedChat, after_mark

EMPTIED, REASONING = "a whole answer", "reasoning"
_LOSSES = {
    "tools": "the list of tools",
    "reasoning": REASONING,
    "call": "a tool call",
    "argument": "a tool call",
    "system": "a system prompt",
    "user": "a user's turn",
    "tool": "a tool's result",
    "assistant": "some of an answer",
}


class WrittenChat:
    """`write(messages, tools, asks)` runs the template. Places count the characters of `text`.

    The whole chat is written twice, and a few turns of it for each answer, so the cost is linear.
    """

    def __init__(
        self, write: Callable[..., str], messages: Sequence[Mapping[str, Any]], tools: list[Any] | None
    ) -> None:
        self.write, self.text, self.marked = write, write(messages, tools), MarkedChat(messages, tools)
        self.parts, self.messages, self.tools = self.marked.parts, messages, tools
        self.places = self.marked.places(write(self.marked.messages, self.marked.tools), self.text)
        self.answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        self.parts_of: dict[int, list[int]] = {}  # of each turn that was written, in the text's order
        for number in self.places:
            self.parts_of.setdefault(self.parts[number].turn, []).append(number)
        self.turns = sorted(self.parts_of.keys() - {-1})

    def span(self, turn: int, ends: list[int]) -> tuple[int, int]:
        """From where the prompt for this turn would stop to the first of `ends`, the places after end tokens."""
        if turn not in self.parts_of:
            return 0, 0
        later = bisect.bisect_right(self.turns, turn)
        limit = (
            self.places[self.parts_of[self.turns[later]][0]] if later < len(self.turns) else len(self.text)
        )
        # Some templates write a tool's result inside the turn that called it.
        own = [n for n in self.parts_of[turn] if self.places[n] <= limit] or self.parts_of[turn]
        last = self.places[own[-1]]
        end = bisect.bisect_right(ends, last)
        if end < len(ends) and not last < limit < ends[end]:
            return self._start(turn), ends[end]
        closing = self._following(own[-1], self.marked.messages[turn : turn + 1], asks=False) or ""
        return self._start(turn), last + self._written_at(last, closing)

    def _start(self, turn: int) -> int:
        nth, number, start = bisect.bisect_left(self.answers, turn), self.parts_of[turn][0], 0
        previous = self.answers[nth - 1] if nth else 0
        before = [n for earlier in range(previous, turn) for n in self.parts_of.get(earlier, ())]
        if before := [n for n in before if self.places[n] <= self.places[number]]:  # a system prompt may move
            anchor = max(before, key=lambda n: (self.places[n], n))
            prompt = self._following(anchor, self.marked.messages[previous:turn] if nth else [], asks=True)
            same = self._written_at(self.places[anchor], prompt or "")
            if prompt is not None and same == len(prompt):
                return self.places[anchor] + same
            # Some templates write a turn differently once others follow it, or ask with a tag that it lacks.
            start = self.places[anchor] + len(re.sub(r"<[^<>]*$", "", (prompt or "")[:same]))
        first = self.parts[number]
        return (
            start if first.kind in ("call", "argument") else max(start, self.places[number] - len(first.text))
        )

    def _following(self, number: int, turns: list[dict[str, Any]], asks: bool) -> str | None:
        """What the template writes after a part, in a chat of only the opening and these turns."""
        with suppress(UserError):
            opening = self.marked.messages[: self.answers[0]]
            return after_mark(self.write(opening + turns, self.marked.tools, asks), number)
        return None

    def _written_at(self, place: int, text: str) -> int:
        return shared_start(text, self.text[place : place + len(text)])

    def losses(self, wanted: Sequence[int]) -> set[str]:
        """Up to the last of the `wanted` turns, in words for the user. EMPTIED if nothing is left of one of them."""
        last = max(wanted, default=len(self.messages))
        said = [
            n
            for n, part in enumerate(self.parts)
            if part.kind in _LOSSES and part.text.strip() and part.turn <= last
        ]
        lost = {_LOSSES[self.parts[n].kind] for n in said if self._is_lost(n)}
        if any(message.get("tool_calls") for message in self.messages) and "call" not in {
            p.kind for p in self.parts
        }:
            # Calls in a form of their own take no mark.
            without = [{**message, "tool_calls": None} for message in self.messages]
            with suppress(UserError):
                lost |= {_LOSSES["call"]} if self.write(without, self.tools) == self.text else set()
        answers = [n for n in said if self.parts[n].kind in ("assistant", "call")]
        emptied = {self.parts[n].turn for n in answers} - {
            self.parts[n].turn for n in answers if n in self.places
        }
        return lost | {EMPTIED} if emptied.intersection(wanted) else lost

    def _is_lost(self, number: int) -> bool:
        """Whether a part is not written, or is an answer that has lost more than spaces before its mark."""
        part, first = self.parts[number], self.messages[0]
        if number not in self.places:  # some chats list their tools in the system prompt as well
            return not (
                part.kind == "tools"
                and first["role"] == "system"
                and part.text in (first.get("content") or "")
            )
        words, end = part.text.strip(), self.places[number]
        if part.kind != "assistant" or self.text.endswith(words, 0, end):
            return False
        return "".join(words.split()) not in "".join(self.text[max(end - 2 * len(words), 0) : end].split())
