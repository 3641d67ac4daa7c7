"""What the value of a dataset key spells: a task, or paths with weights."""

import ast
import glob
import math
import os
import re
from contextlib import suppress
from typing import Any

from nanobst import user_files
from nanobst.errors import UserError

BUILT_IN = ("stargraph",)  # NAME is short for tasks/NAME.py


def is_task(value: Any) -> bool:
    return value in BUILT_IN or user_files.is_task_file(value)


def parse(value: Any) -> list[tuple[list[str], float | None]]:
    """(paths, weight) of each source. Paths with no weights are one source, and so is `[[a, b], weight]`."""
    if isinstance(value, str):
        value = _from_command_line(value)
    if _is_paths(value):
        return [(list(value), None)]
    items = value if isinstance(value, list | tuple) else [value]
    sources = [_weighted([item, 1] if isinstance(item, str) else item) for item in items]
    if None in sources or not any(source and source[1] for source in sources):
        raise UserError(
            f"{str(value)[:100]} is not a dataset; give a path, a list of paths, or paths with positive "
            "weights as in a.txt:3,b.txt:1 or [['a.txt', 3], ['b.txt', 1]]"
        )
    return [source for source in sources if source and source[1]]


def _is_paths(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(v and isinstance(v, str) for v in value)


def _weighted(item: Any) -> tuple[list[str], float] | None:
    match item:
        case [paths, int() | float() as weight] if 0 <= weight < math.inf:
            paths = [paths] if isinstance(paths, str) else paths
            return (list(paths), weight) if _is_paths(paths) else None
    return None


def _from_command_line(text: str) -> Any:
    if os.path.exists(os.path.expanduser(text)):
        return [text]
    if text.lstrip().startswith(("[", "(")):
        with suppress(ValueError, SyntaxError):  # else it may be a glob
            return ast.literal_eval(text.strip())
    items: list[Any] = []
    for item in map(str.strip, text.split(",")):
        weighted = re.fullmatch(r"(.+):(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)", item)
        items.append([weighted[1], float(weighted[2])] if weighted and not os.path.exists(item) else item)
    return items


def absolute(path: str) -> str:
    """A path or glob that means the same from any folder. Anything else, such as a name, is unchanged."""
    expanded = os.path.expanduser(path)
    if os.path.exists(expanded):
        return os.path.abspath(expanded)
    return os.path.join(glob.escape(os.getcwd()), expanded) if re.search(r"[*?\[]", path) else path


def anchored(value: Any) -> Any:
    """The same dataset, spelt so that it is found from any working directory."""
    if not value or value in BUILT_IN:
        return value
    if is_task(value):
        return value if value.startswith(user_files.SAVED) else user_files.spelled(value)
    sources = [([absolute(path) for path in paths], weight) for paths, weight in parse(value)]
    spelt = [paths[0] if len(paths) == 1 else paths for paths, _ in sources]
    if sources[0][1] is None:
        return spelt[0] if isinstance(value, str) else sources[0][0]
    return [[paths, weight] for paths, (_, weight) in zip(spelt, sources, strict=True)]
