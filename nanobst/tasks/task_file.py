"""The functions and constants of a task's file, with what they give checked on the way out."""

import inspect
import math
import random
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import cache, partial
from numbers import Real
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from nanobst.config import Config
from nanobst.errors import UserError, first_line
from nanobst.tokenizer.base import EOS
from nanobst.user_files import schema_of

HELD_OUT_ROWS = 1000
MAX_COUNT = 1_000_000  # of HELD_OUT_ROWS and ANSWER_LENGTH


class Example(NamedTuple):
    prompt: str
    answer: str  # the one to train on
    right_answers: tuple[str, ...]


class GapText(NamedTuple):
    start: str
    middle: str
    goal: str

    @property
    def prompt(self) -> str:
        """What decides its split, so that a gap that is cut from a document falls where that document does."""
        return "".join(self)


class TaskFile:
    """It has an `example` or, if it `has_documents`, a `document` and perhaps a `gap` and `beliefs`."""

    def __init__(self, module: ModuleType, name: str, config: Config) -> None:
        self.name, self._module = name, module
        self._find = cache(partial(function_in, module, name, config))
        has = partial(hasattr, module)
        self.has_documents = not has("example") and (has("document") or has("gap"))
        self.has_gaps = self.has_documents and has("gap") and self._constant("TESTS_GAPS") is not False
        self.has_beliefs, self.has_next_tokens = has("beliefs"), has("next_tokens")
        self.has_longer_documents = has("longer_document")
        for maker in ["document", *["gap"] * self.has_gaps] if self.has_documents else ["example"]:
            if self._find(maker, "rng") is None:
                raise UserError(f"{name} has no {maker}; add `def {maker}(rng):` to it")
        self.check_parameters = GapText._fields if self.has_documents else ("prompt", "answer")
        self.check = checker_in(module, name, config, self.check_parameters)
        self._hold_out_key = self._find("hold_out_key", "prompt") or str
        self._probability = self.has_gaps and self._find("probability", *GapText._fields)

        schema = schema_of(module)
        keys, usual = (asdict(config.own(schema)), asdict(schema())) if schema else ({}, {})
        self.changed_keys = {key: repr(value) for key, value in keys.items() if value != usual[key]}

        self.tokens, self.answer_length = self._tokens(), self._count("ANSWER_LENGTH")
        self.held_out_rows = self._count("HELD_OUT_ROWS") or HELD_OUT_ROWS
        self.temperature, self.answer_flops = self._of_gaps("TEMPERATURE"), self._of_gaps("ANSWER_FLOPS")

    def example(self, rng: random.Random) -> Example:
        match result := self._find("example", "rng")(rng):
            case [str(prompt), str(answer)]:
                return Example(prompt, answer, (answer,))
            case [str(prompt), tuple() | list() | set() | frozenset() as answers]:
                if answers and all(isinstance(answer, str) for answer in answers):
                    right = tuple(sorted(set(answers)))  # a set's order differs from one process to the next
                    return Example(prompt, rng.choice(right), right)
        self._refuse("example", result, "two strings, or a prompt and a list of right answers")

    def document(self, rng: random.Random, maker: str = "document") -> Example:
        """As a prompt with no answer."""
        text = self._find(maker, "rng")(rng)
        if not (isinstance(text, str) and text):
            self._refuse(maker, text, "a string that is not empty")
        return Example(text, "", ())

    def gap(self, rng: random.Random) -> GapText:
        match result := self._find("gap", "rng")(rng):
            case [str(start), str(middle), str(goal)] if middle:
                return GapText(start, middle, goal)
        self._refuse("gap", result, "(start, middle, goal) as three strings, with a middle that is not empty")

    def hold_out_key(self, prompt: str) -> str:
        if not isinstance(key := self._hold_out_key(prompt), str | int):
            self._refuse("hold_out_key", key, "a string or an integer")
        return str(key)

    def probability(self, gap: GapText) -> float | None:
        """Of the middle among all of its length, if the file can tell."""
        if not self._probability:
            return None
        chance = self._probability(*gap)
        if not (isinstance(chance, Real) and 0 < float(chance) <= 1 + 1e-9):
            self._refuse("probability", chance, f"a number above 0 and up to 1 for {tuple(gap)!r:.80}")
        return float(chance)

    def arrays(self, name: str, texts: Sequence[str], encode: Callable, width: int = 0) -> list[np.ndarray]:
        """What `beliefs` or `next_tokens` gives for these texts: a row of one width for each token."""
        arrays = []
        for text in texts:
            count, given = len(encode(text)), self._find(name, "text")(text)
            try:
                array = np.array(given.tolist() if hasattr(given, "tolist") else given, float)
            except (TypeError, ValueError):
                self._refuse(name, given, "an array of numbers, with a row for each token")
            width, is_finite = width or (array.shape[1] if array.ndim == 2 else 0), np.isfinite(array).all()
            if array.shape != (count, width) or not width or not is_finite:
                found = f"the shape {array.shape}" if is_finite else "a value that is not finite"
                raise UserError(
                    f"{name} in {self.name} gives {found} for {text!r:.80}; return a row of "
                    f"{width or 'finite'} numbers for each of its {count} tokens"
                )
            arrays.append(array)
        return arrays

    def _constant(self, name: str) -> Any:
        """One that depends on the keys is written as a function."""
        value = getattr(self._module, name, None)
        return self._find(name)() if callable(value) else value

    def _tokens(self) -> list[str] | None:
        if (tokens := self._constant("TOKENS")) is None:
            return None
        words = list(tokens) if isinstance(tokens, Iterable) else []
        if not words or not all(isinstance(word, str) and word for word in words):
            self._refuse("TOKENS", tokens, "a list of non-empty strings")
        words = sorted(words) if isinstance(tokens, set | frozenset) else words
        return [word for word in dict.fromkeys(words) if word != EOS]

    def _count(self, name: str) -> int:
        value = self._constant(name)
        if value is not None and not (type(value) is int and 1 <= value <= MAX_COUNT):
            self._refuse(name, value, f"a whole number from 1 to {MAX_COUNT:,}")
        return value or 0

    def _of_gaps(self, name: str) -> float:
        value = (self.has_gaps and self._constant(name)) or 0.0
        if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            self._refuse(name, value, "a number from 0 up")
        return float(value)

    def _refuse(self, name: str, value: Any, wanted: str) -> NoReturn:
        fix = "make it" if name.isupper() else "return"
        raise UserError(f"{name} in {self.name} gives {value!r:.80}; {fix} {wanted}")


def checker_in(
    module: ModuleType, name: str, config: Config, parameters: tuple[str, ...]
) -> Callable[..., bool] | None:
    """The file's `check`, if it has one."""
    own = function_in(module, name, config, "check", *parameters)

    def check(*texts: str) -> bool:
        try:
            verdict = own(*texts)
        except Exception as error:
            given = ", ".join(f"{text!r:.80}" for text in texts)
            raise UserError(
                f"check({given}) in {name} raised {type(error).__name__}: "
                f"{first_line(error)}; a model may write anything, so return False for a malformed answer"
            ) from error
        value = verdict.item() if getattr(verdict, "shape", None) == () else verdict  # NumPy's or torch's
        # `re.fullmatch(...)` and `answer and ...` leave no doubt, where "wrong" or -1 would count as true.
        if isinstance(value, re.Match | None) or (isinstance(value, Real | str) and value in (0, 1, "")):
            return bool(value)
        raise UserError(f"check in {name} returned {verdict!r:.80}; return True or False")

    return own and check


def function_in(module: ModuleType, file: str, config: Config, name: str, *parameters: str) -> Any:
    """The file's function `name`, or None. If it has a parameter `keys`, that is filled in."""
    if (function := getattr(module, name, None)) is None:
        return None
    if inspect.iscoroutinefunction(function):
        raise UserError(f"{name} in {file} is async; make it a plain function")
    try:
        if "keys" in inspect.signature(function).parameters:
            if (schema := schema_of(module)) is None:
                raise UserError(f"{name} in {file} takes keys, and the file has no dataclass Keys; add one")
            function = partial(function, keys=config.own(schema))
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError):
        call = f"{name}({', '.join(parameters)})"
        raise UserError(f"{name} in {file} must be a function {call}, which may also take keys") from None
    return function
