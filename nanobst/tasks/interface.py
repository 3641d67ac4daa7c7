"""What the data code asks of anything that generates its own rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nanobst.data.splits import Split
from nanobst.tokenizer.base import Tokenizer


class Settings(NamedTuple):
    required: dict[str, Any]  # config keys that the task decides
    defaults: dict[str, Any]  # keys that it suggests, unless the user set them


class Task(ABC):
    has_documents = False  # it trains on running text, and not on prompts with answers

    @abstractmethod
    def tokenizer(self, given: Tokenizer | None) -> Tokenizer:
        """The task's own tokenizer or, once it is seen to fit, the `given` one of a checkpoint."""

    @abstractmethod
    def split(self, name: str, tokenizer: Tokenizer) -> Split:
        """`train`, `val` or `test`. No held-out problem is ever a training row."""

    @abstractmethod
    def settings(self, splits: Mapping[str, Split]) -> Settings:
        """`splits` are all of a run's, and some may have been read from files."""

    @abstractmethod
    def unseen_prompt(self, tokenizer: Tokenizer, seed: int) -> str:
        """A prompt that training never shows."""

    def checker(self, tokenizer: Tokenizer) -> Callable[[str, str], bool] | None:
        """For a model that judges its own answers to the prompts that it decodes from its rows."""
        return None

    def characters(self) -> set[str]:
        """Those of its texts, if it makes any. A model that reads characters gets a row for each that it lacks."""
        return set()

    # A task that makes texts has these two. Of any other, the ids of prompts are compared as rows are drawn.

    def keys(self, split: Split, tokenizer: Tokenizer) -> list[int] | None:
        """Of the prompts or documents in one of its held-out splits, as `nanobst.data.holdout` makes them."""
        return None

    def leave_out(self, keys: set[int], tokenizer: Tokenizer) -> bool:
        """From now on, train on nothing with these keys. False if it cannot tell them."""
        return False
