"""The functions of a task with gaps: `document`, `gap`, and a `check` of three texts."""

import random
from numbers import Real
from types import ModuleType
from typing import Any, NamedTuple

from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.tasks.task_file import Example, TaskFile, function_in

PARTS = ("start", "middle", "goal")


class GapText(NamedTuple):
    start: str
    middle: str
    goal: str

    @property
    def prompt(self) -> str:
        """What decides its split, so that a gap that is cut from a document falls where that document does."""
        return "".join(self)


class DocumentFile(TaskFile):
    """Its examples are documents, each as a prompt with no answer."""

    maker, checked = "document", PARTS

    def example(self, rng: random.Random) -> Example:
        text = self._example(rng)
        if not (isinstance(text, str) and text):
            raise UserError(
                f"document in {self.name} returned {text!r:.80}; return a string that is not empty"
            )
        return Example(text, "", ())


class GapFile(TaskFile):
    maker, checked = "gap", PARTS

    def __init__(self, module: ModuleType, name: str, config: Config) -> None:
        super().__init__(module, name, config)
        self._probability = function_in(module, name, config, "probability", *PARTS)
        self.temperature = self.declared("TEMPERATURE") or 0.0
        if not (isinstance(self.temperature, Real) and 0 <= float(self.temperature) < float("inf")):
            raise UserError(f"TEMPERATURE in {name} is {self.temperature!r:.80}; make it a number from 0 up")

    def example(self, rng: random.Random) -> Any:
        parts = self._example(rng)
        is_three_texts = isinstance(parts, tuple | list) and [type(part) for part in parts] == [str] * 3
        if not (is_three_texts and parts[1]):
            raise UserError(
                f"gap in {self.name} returned {parts!r:.80}; return (start, middle, goal) as three strings, "
                "with a middle that is not empty"
            )
        return GapText(*parts)

    def probability(self, gap: GapText) -> float | None:
        """Of the middle among all of its length, if the file can tell."""
        if self._probability is None:
            return None
        chance = self._probability(*gap)
        if not (isinstance(chance, Real) and 0 < float(chance) <= 1 + 1e-9):
            raise UserError(
                f"probability in {self.name} returned {chance!r:.80} for its own gap {tuple(gap)!r:.80}; "
                "return a number above 0 and up to 1"
            )
        return float(chance)
