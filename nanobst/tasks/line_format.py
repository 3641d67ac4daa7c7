"""What a task tells the file readers, if it has a text format of its own with one row on each line."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nanobst.tokenizer.kinds import Tokenizer


@dataclass(frozen=True)
class LineFormat:
    """A row is prompt, answer and EOS, with nothing before it. Its EOS is scored and is not graded."""

    layout: str  # its name in a prepared folder's meta.json
    noun: str  # one row, for messages
    example: str  # one line, for messages
    task: str  # the value of `dataset` that generates the same kind of rows, and settles the config for them
    files: str  # a glob for the files that the task's prepare.py writes
    parse: Callable[[str], tuple[str, str] | None]  # a line -> (prompt, answer), or None if it is not one
    key: Callable[[str], str]  # of a prompt: rows with the same key stay in one split
    tokenizer_kind: str
    tokenizer: Callable[[Any], Tokenizer]  # from a Config, or from the options of data/prepare.py
    options: tuple[tuple[str, int, str], ...]  # (name, default, help) of the keys that `tokenizer` reads
