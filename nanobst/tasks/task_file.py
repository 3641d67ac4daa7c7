"""The functions and constants of a task's file, with what they give checked on the way out."""

import inspect
import random
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from numbers import Real
from types import ModuleType
from typing import Any, NamedTuple

from nanobst.config import Config
from nanobst.errors import UserError, first_line, say
from nanobst.file_keys import schema_of
from nanobst.tokenizer.base import EOS

Check = Callable[..., bool]
ANSWERED = ("prompt", "answer")
HELD_OUT_ROWS = 1000
MAX_HELD_OUT_ROWS = 1_000_000
QUIET_SECONDS, QUIET_CALLS = 1.0, 200  # a check that takes this long for fewer answers is called slow


class Example(NamedTuple):
    prompt: str
    answer: str  # the one to train on
    right_answers: tuple[str, ...]


class TaskFile:
    maker = "example"  # the function that draws one
    checked: tuple[str, ...] = ANSWERED  # what `check` takes

    def __init__(self, module: ModuleType, name: str, config: Config) -> None:
        self.name, self._find = name, partial(function_in, module, name, config)
        self._module, self._example = module, self._find(self.maker, "rng")
        if self._example is None:
            raise UserError(f"{name} has no {self.maker}; add `def {self.maker}(rng):` to it")
        self._hold_out_key = self._find("hold_out_key", "prompt") or str
        self.check = checker_in(module, name, config, self.checked)

        schema = schema_of(module)
        keys, usual = (asdict(config.own(schema)), asdict(schema())) if schema else ({}, {})
        self.changed_keys = {key: repr(value) for key, value in keys.items() if value != usual[key]}

        self.tokens = self._checked_tokens(self.declared("TOKENS"))
        self.answer_length = self._checked_count("ANSWER_LENGTH", self.declared("ANSWER_LENGTH"))
        self.held_out_rows = (
            self._checked_count("HELD_OUT_ROWS", self.declared("HELD_OUT_ROWS")) or HELD_OUT_ROWS
        )
        if self.held_out_rows > MAX_HELD_OUT_ROWS:
            raise UserError(f"HELD_OUT_ROWS in {name} is over the limit of {MAX_HELD_OUT_ROWS:,}; lower it")

    def declared(self, constant: str) -> Any:
        """A constant that depends on the keys is written as a function."""
        value = getattr(self._module, constant, None)
        return self._find(constant)() if callable(value) else value

    def example(self, rng: random.Random) -> Example:
        result = self._example(rng)
        prompt, answers = result if isinstance(result, tuple | list) and len(result) == 2 else (None, None)
        if isinstance(prompt, str) and isinstance(answers, str):
            return Example(prompt, answers, (answers,))
        is_list = isinstance(answers, tuple | list | set | frozenset) and len(answers) > 0
        if not (isinstance(prompt, str) and is_list and all(isinstance(one, str) for one in answers or ())):
            raise UserError(
                f"example in {self.name} returned {result!r:.80}; return (prompt, answer) as two strings, "
                "or a prompt and a list of right answers"
            )
        right = tuple(sorted(set(answers or ())))  # a set's own order differs from one process to the next
        return Example(prompt, rng.choice(right), right)

    def hold_out_key(self, prompt: str) -> str:
        key = self._hold_out_key(prompt)
        if not isinstance(key, str | int):
            raise UserError(
                f"hold_out_key in {self.name} returned {key!r:.80}; return a string or an integer"
            )
        return str(key)

    def require_repeatable(self) -> None:
        """Resuming, and running on several ranks, make a row again from its seed."""
        for seed in range(50):
            before = random.getstate()
            first, again = (self.example(random.Random(seed)) for _ in range(2))
            if first != again or random.getstate() != before:
                raise UserError(
                    f"{self.maker} in {self.name} depends on more than its rng; draw with rng.choice, rng.randint and "
                    "so on, not from the global random or numpy.random, and keep no state between calls"
                )

    def _checked_tokens(self, tokens: Any) -> list[str] | None:
        if tokens is None:
            return None
        words = list(tokens) if isinstance(tokens, Iterable) else []
        if not words or not all(isinstance(word, str) and word for word in words):
            raise UserError(f"TOKENS in {self.name} is {tokens!r:.80}; make it a list of non-empty strings")
        words = sorted(words) if isinstance(tokens, set | frozenset) else words
        return [word for word in dict.fromkeys(words) if word != EOS]

    def _checked_count(self, constant: str, value: Any) -> int:
        if value is not None and (type(value) is not int or value < 1):
            raise UserError(f"{constant} in {self.name} is {value!r:.80}; make it a whole number above 0")
        return value or 0


def checker_in(
    module: ModuleType, name: str, config: Config, parameters: tuple[str, ...] = ANSWERED
) -> Check | None:
    """The file's `check`, if it has one."""
    own = function_in(module, name, config, "check", *parameters)
    if own is None:
        return None

    seconds, calls = 0.0, 0

    def check(*texts: str) -> bool:
        nonlocal seconds, calls
        started = time.monotonic()
        try:
            verdict = own(*texts)
        except Exception as error:
            given = ", ".join(f"{text!r:.80}" for text in texts)
            raise UserError(
                f"check({given}) in {name} raised {type(error).__name__}: "
                f"{first_line(error)}; a model may write anything, so return False for a malformed answer"
            ) from error
        was_quiet, seconds, calls = seconds < QUIET_SECONDS, seconds + time.monotonic() - started, calls + 1
        if was_quiet and seconds >= QUIET_SECONDS and calls < QUIET_CALLS:
            say(
                f"check in {name} takes {seconds / calls:.2g} s an answer, and a validation puts each of its rows "
                "to it; eval_iters, or max_rows in evaluate.py, sets how many"
            )
        return _as_boolean(verdict, name)

    return check


def _as_boolean(verdict: Any, file: str) -> bool:
    """Also what `re.fullmatch(...)` and `answer and ...` give, whose truth is never in doubt."""
    # NumPy's and torch's scalars count as their values.
    value = verdict.item() if getattr(verdict, "shape", None) == () else verdict
    if (
        value is None
        or isinstance(value, re.Match)
        or (isinstance(value, Real | str) and value in (0, 1, ""))
    ):
        return bool(value)
    if inspect.iscoroutine(verdict):
        verdict.close()  # or Python adds a warning of its own
        raise UserError(f"check in {file} is async; make it a plain function that returns True or False")
    raise UserError(f"check in {file} returned {verdict!r:.80}; return True or False")


def function_in(module: ModuleType, file: str, config: Config, name: str, *parameters: str) -> Any:
    """The file's function `name`, or None. If it has a parameter `keys`, that is filled in."""
    function = getattr(module, name, None)
    if function is None:
        return None
    try:
        if "keys" in inspect.signature(function).parameters:
            schema = schema_of(module)
            if schema is None:
                raise UserError(f"{name} in {file} takes keys, and the file has no dataclass Keys; add one")
            function = partial(function, keys=config.own(schema))
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError):
        plain, with_keys = ", ".join(parameters), ", ".join([*parameters, "keys"])
        raise UserError(
            f"{name} in {file} must be a function {name}({plain}) or {name}({with_keys})"
        ) from None
    return function
