"""What of a split's rows does not reach training, counted for the user."""

from collections import Counter

from nanobst.ingest.examples import Example
from nanobst.ingest.fields import listed
from nanobst.tokenizer.marks import REASONING_KEYS
from nanobst.tokenizer.turns import EMPTIED

_USUAL_KEYS = {"role", "content", "tool_calls", "tool_call_id", "weight", *REASONING_KEYS}
_FIX = "start from a model whose chat template has one"


class Omissions:
    def __init__(self, template: str) -> None:
        self.template, self.rows = template, 0
        self.left_out: Counter[str] = Counter()  # rows, by the reason
        self.lost: Counter[str] = Counter()  # chats that are kept, by what they have lost
        self.keys: set[str] = set()  # of turns

    def admit(self, example: Example, lost: set[str]) -> bool:
        """Count a row, and say whether to keep it. An emptied answer would teach a model to say nothing."""
        self.rows += 1
        reason = example.unwanted
        if EMPTIED in lost:
            what = "a tool call" if "a tool call" in lost else "their words"
            reason = f"an answer would be empty, as the chat template has no place for {what}; {_FIX}"
        if reason:
            self.left_out[reason] += 1
        else:
            self.lost.update(lost)
            self.keys.update(*example.messages or ())
        return not reason

    def lines(self) -> list[str]:
        lines = [f"{n:,} of {self.rows:,} rows are left out: {why}" for why, n in self.left_out.items()]
        for what, n in sorted(self.lost.items()):
            lines.append(
                f"{n:,} of {self.rows:,} chats lose {what}, for which the chat template has no place"
            )
        if unread := sorted(key for key in self.keys - _USUAL_KEYS if not self._reads(key)):
            lines.append(f"the chat template does not read these keys of turns: {listed(unread)}")
        return lines

    def _reads(self, key: str) -> bool:
        return any(spelt in self.template for spelt in (f".{key}", f"'{key}'", f'"{key}"'))
