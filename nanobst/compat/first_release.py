"""Functions that only programs written for the first release call."""

from typing import Any


def is_stargraph(tokenizer: Any) -> bool:
    return tokenizer.kind == "stargraph"
