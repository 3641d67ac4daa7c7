"""Tell the user what is about to be trained on: the splits' sizes, and one row."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from nanobst._text import escaped
from nanobst.data.splits import Rows, Split, Windows
from nanobst.tokenizer.kinds import Tokenizer

MAX_SPAN_CHARS = 240
MAX_SPANS = 8


def omissions(meta: Mapping[str, Any]) -> list[str]:
    return [f"warning: {line}" for line in meta.get("omitted", [])]


def what_preparing_found(meta: Mapping[str, Any]) -> list[str]:
    lines = omissions(meta)
    if count := meta.get("several_answers"):
        lines.append(f"{count:,} rows list several answers: the first is trained on, and any counts as right")
    return lines


def sizes(splits: Mapping[str, Split]) -> str:
    def size(split: Split) -> str:
        noun = "windows" if isinstance(split, Windows) else "rows" if isinstance(split, Rows) else "sequences"
        return "generated without end" if split.endless else f"{split.size:,} {noun}"

    return ", ".join(f"{name} {size(split)}" for name, split in splits.items())


def marked_row(split: Split, tokenizer: Tokenizer, context_length: int = 0) -> str:
    """The split's first row on one line, with [[ ]] around each scored part."""
    batch = split.rows(np.array([0]))
    ids, scored = batch.tokens[0].tolist(), [False, *batch.scored[0].tolist()]
    scored[: context_length + 1] = [False] * len(scored[: context_length + 1])
    while len(ids) > 1 and not scored[len(ids) - 1] and ids[-1] == tokenizer.eos_id:  # padding
        ids.pop()
    spans, end = [], 0
    for is_scored, run in itertools.groupby(scored[: len(ids)]):
        start, end = end, end + len(list(run))
        text = on_one_line(_spelt(tokenizer, ids[start:end]))
        spans.append(f"[[{text}]]" if is_scored else text)
    return "".join(spans if len(spans) <= MAX_SPANS else [*spans[:MAX_SPANS], " ..."])


def _spelt(tokenizer: Tokenizer, ids: list[int]) -> str:
    if not tokenizer.spells_text:
        return tokenizer.spell(ids) + " " * (tokenizer.kind == "ids")
    # Token by token, as decoding a part on its own may lose its leading space.
    end = tokenizer.spell([tokenizer.eos_id]).encode()
    pieces = [end if token == tokenizer.eos_id else tokenizer.token_bytes(token) for token in ids]
    return b"".join(pieces).decode(errors="replace")


def on_one_line(text: str) -> str:
    if len(text) > MAX_SPAN_CHARS:
        text = f"{text[: MAX_SPAN_CHARS // 2]} ... {text[-MAX_SPAN_CHARS // 2 :]}"
    return escaped(text)
