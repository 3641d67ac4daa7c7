"""What of a split's rows does not reach training, counted for the user."""

from collections import Counter

from nanobst.ingest.examples import Example
from nanobst.ingest.fields import listed
from nanobst.tokenizer.marks import REASONING_KEYS
from nanobst.tokenizer.turns import EMPTIED, REASONING

_USUAL_KEYS = {"role", "content", "tool_calls", "tool_call_id", "weight", *REASONING_KEYS}
_FIX = "start from a model whose template has one, or write that into the turns' text"


class Omissions:
    def __init__(self, template: str) -> None:
        self.template, self.rows = template, 0
        self.left_out: Counter[str] = Counter()  # rows, by the reason
        self.without_reasoning = 0  # chats that are kept
        self.keys: set[str] = set()  # of turns

    def admit(self, example: Example, lost: set[str]) -> bool:
        """Count a row, and say whether to keep it. Its answers may depend on anything that is lost, but reasoning."""
        self.rows += 1
        reason = example.unwanted
        if needed := lost - {REASONING}:
            what = " or ".join(sorted(needed - {EMPTIED} or needed))
            reason = f"the chat template has no place for {what}; {_FIX}"
        if reason:
            self.left_out[reason] += 1
        else:
            self.without_reasoning += REASONING in lost
            self.keys.update(*example.messages or ())
        return not reason

    def lines(self) -> list[str]:
        lines = [f"{n:,} of {self.rows:,} rows are left out: {why}" for why, n in self.left_out.items()]
        if n := self.without_reasoning:
            lines.append(
                f"{n:,} of {self.rows:,} chats lose reasoning, for which the chat template has no place"
            )
        if unread := sorted(key for key in self.keys - _USUAL_KEYS if not self._reads(key)):
            lines.append(f"the chat template does not read these keys of turns: {listed(unread)}")
        return lines

    def _reads(self, key: str) -> bool:
        return any(spelt in self.template for spelt in (f".{key}", f"'{key}'", f'"{key}"'))
