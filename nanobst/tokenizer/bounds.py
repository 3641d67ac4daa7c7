"""How much a chat template may make. Sizes are in characters, and are checked before the memory is asked for."""

import functools
import re
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, ValuesView
from typing import Any

MAX_CHARS = 1 << 24  # of a rendered chat, and of any value made on the way
CHARS_PER_ITEM = 16
# Filters and methods that repeat one argument, or as often as one says, for each line or item of another.
_REPEATING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "wordwrap", "translate", "join"}
_REPEATING |= {"batch", "slice", "round", "to_bytes", "tojson", "urlize", "fromkeys", "replace"}
_FORMATTING = {"format", "format_map", "%"}
_PLACEHOLDER = re.compile(r"%(?:\(\w*\))?[-+ #*.\d]*|\{[^{}]*\{?")
GROWING = _REPEATING | _FORMATTING


class TooMuch(Exception):
    """The template has passed one of the bounds."""


def check_size(size: int) -> int:
    if size > MAX_CHARS:
        raise TooMuch(f"it writes over {MAX_CHARS:,} characters")
    return size


def size_of(value: Any) -> int:
    """A list counts a part as often as it holds it. Arithmetic takes the square of a number's length."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict | list | tuple | range | KeysView | ValuesView | ItemsView):
        size = 0
        for item in value.items() if isinstance(value, dict) else value:
            size = check_size(size + CHARS_PER_ITEM + size_of(item))
        return size
    return value.bit_length() ** 2 // 16 if isinstance(value, int) else 0


def within_bounds(items: Iterable[Any]) -> Iterator[Any]:
    size = 0
    for item in items:
        size = check_size(size + size_of(item))
        yield item


def check_growth(name: str, value: Any, *arguments: Any) -> None:
    """Refuse a call of this filter, method or operator whose result could be far too large."""
    numbers = [abs(one) for one in arguments if isinstance(one, int)]
    times, largest = size_of(value), max([*map(size_of, arguments), 0])
    if name == "replace":
        times, largest = str(value).count(str(arguments[0])), size_of(arguments[1])
    elif name in _FORMATTING:
        places = _PLACEHOLDER.findall(str(value))
        widths = [int(width) for place in places for width in re.findall(r"[-+ #%:<>^=.](\d+)", place)]
        takes_widths = any("*" in place or place[1:].endswith("{") for place in places)
        times, largest = len(places), max(largest, *widths, *numbers * takes_widths, 0)
    else:
        largest = max(largest, *numbers, 0)
    check_size(largest)
    check_size(times * largest // 16)  # the product is a rough bound, so it gets some room


def bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = hasattr(function, "jinja_pass_arg")  # Jinja gives some filters a context first

    @functools.wraps(function)
    def bounded(*given: Any, **keywords: Any) -> Any:
        if name in GROWING:
            given = tuple(list(one) if isinstance(one, Iterator) else one for one in given)
            check_growth(name, *given[skipped:], *keywords.values())
        result = function(*given, **keywords)
        if name == "map":
            return within_bounds(result)
        if isinstance(result, str) or name == "list":
            check_size(len(result) * (CHARS_PER_ITEM if name == "list" else 1))
        return result

    return bounded
