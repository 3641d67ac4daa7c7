"""The ways in which a token could reach across an edge of a text, as " Wednesday" does across the end of "on Wedn"."""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from nanobst.tokenizer.base import NEIGHBOURS, Tokenizer, shared_start

LONGEST_PART = 32  # characters


class Cut(NamedTuple):
    """A text less the `part` at its edge has `ids` in place of its outermost `replaced` ones."""

    part: str
    replaced: int
    ids: list[int]
    tokens: list[int]  # those that hold the part, and more beyond the edge

    def of(self, ids: list[int], at_end: bool) -> list[int]:
        return ids[: len(ids) - self.replaced] + self.ids if at_end else self.ids + ids[self.replaced :]


def cuts(tokenizer: Tokenizer, ids: Sequence[int], at_end: bool) -> list[Cut]:
    """At the end of these ids, or at their start. Only a subword vocabulary has any."""
    if tokenizer.kind not in ("tiktoken", "json"):
        return []
    inward = ids[: -NEIGHBOURS - 1 : -1] if at_end else ids[:NEIGHBOURS]
    return _cuts(tokenizer, tuple(takewhile(lambda token: not tokenizer.is_special(token), inward)), at_end)


@functools.lru_cache(maxsize=4096)
def _cuts(tokenizer: Tokenizer, inward: tuple[int, ...], at_end: bool) -> list[Cut]:
    if not inward:
        return []
    step = -1 if at_end else 1  # [::step] puts the edge first, or back again
    text = tokenizer.running_text(inward[::step])
    if tokenizer.encode_continued(text) != list(inward[::step]):  # they begin or end inside a character
        return _cuts(tokenizer, inward[:-1], at_end)
    (spellings, tokens), found = _sorted_spellings(tokenizer, at_end), []
    for size in range(1, min(len(text), LONGEST_PART) + 1):
        part, rest = text[::step][:size][::step], text[::step][size:][::step]
        spelling = part.encode()[::-step]
        ends = bisect_right(spellings, spelling), bisect_left(spellings, spelling + b"\xff\xff")
        if longer := sorted(tokens[slice(*ends)]):
            beside = _beside(tokenizer, rest, longer[:4], at_end)
            ids = beside or (tokenizer.encode_continued(rest) if rest else [])
            kept = shared_start(ids[::-step], list(inward[::-1]))
            found.append(Cut(part, len(inward) - kept, ids[::-step][kept:][::-step], longer))
    return found


def _beside(tokenizer: Tokenizer, text: str, tokens: list[int], at_end: bool) -> list[int] | None:
    """The text's ids beside the first of these tokens that stays whole there. Spaces depend on what follows them."""
    for token in tokens:
        own = tokenizer.running_text([token])
        ids = tokenizer.encode_continued(text + own if at_end else own + text)
        if ids[-1 if at_end else 0] == token:
            return ids[:-1] if at_end else ids[1:]
    return None


@functools.lru_cache(maxsize=4)
def _sorted_spellings(tokenizer: Tokenizer, at_end: bool) -> tuple[list[bytes], list[int]]:
    """The tokens that begin alike are neighbours or, for a text's start, those that end alike."""
    plain = (token for token in range(tokenizer.plain_size) if not tokenizer.is_special(token))
    pairs = sorted((tokenizer.token_bytes(token)[:: 1 if at_end else -1], token) for token in plain)
    return [spelling for spelling, _ in pairs], [token for _, token in pairs]


def is_usual(tokenizer: Tokenizer, cut: Cut, at_end: bool) -> bool:
    """Whether the tokenizer itself would ever cut there. Its commonest tokens are tried, which have the low ids."""
    return _beside(tokenizer, tokenizer.running_text(cut.ids), cut.tokens[:200], at_end) is not None
