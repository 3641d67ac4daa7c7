"""A prepared folder of an earlier release has no SPLIT.keys, so its documents or prompts are read from its tokens."""

import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

import numpy as np

from nanobst.data.holdout import text_hash
from nanobst.data.prepared import Part, as_items
from nanobst.errors import UserError
from nanobst.ingest.token_files import cached_items, documents_in
from nanobst.tasks.stargraph import graph_key
from nanobst.tokenizer.base import Tokenizer
from nanobst.tokenizer.chat import chat_text

MARK = "\ue000"


def with_items(part: Part, tokenizer: Tokenizer) -> Part:
    eos_id = tokenizer.eos_id
    if part.rows is None and part.meta.get("holds_eos"):  # then an EOS does not say where a document ends
        return replace(part, items=as_items([0], [text_hash(part.checksum)]))
    if part.rows is None:
        return replace(part, items=documents_in(part.tokens, tokenizer, eos_id))
    first_row = _ids(part, part.rows["start"][0], part.rows["length"][0])
    items = cached_items(part.tokens.files[0], tokenizer, eos_id, lambda: _prompts(part, tokenizer))
    return replace(part, items=items, meta={"holds_eos": eos_id in first_row[1:-1]} | part.meta)


def _ids(part: Part, start: int, count: int) -> list[int]:
    return part.tokens.gather([start], [count], np.empty((1, count), np.int64))[0].tolist()


def _prompts(part: Part, tokenizer: Tokenizer) -> Iterator[tuple[int, int]]:
    assert part.rows is not None
    openings = _chat_openings(tokenizer) if part.scored is not None else []
    for start, answer, _ in part.rows.tolist():
        ids = _ids(part, start, answer)
        if part.has_graphs:
            prompt = graph_key(tokenizer.decode(ids))
        elif openings:
            prompt = tokenizer.spell(ids)
            prompt = next(("\n".join(m.groups()) for each in openings if (m := each.match(prompt))), prompt)
        else:
            prompt = (part.texts.of(start)[0] if part.texts else tokenizer.decode(ids[1:])).rstrip(" ")
        yield start, text_hash(prompt)


def _chat_openings(tokenizer: Tokenizer) -> list[re.Pattern[str]]:
    """Patterns that find the words of the turns before a chat's first answer."""
    day, patterns = tokenizer.conventions.chat_date, []
    for roles in ["user"], ["system", "user"]:
        turns = [{"role": role, "content": MARK} for role in roles]
        try:
            text = chat_text(tokenizer, datetime.fromisoformat(day or "2000-01-01"), turns, None, asks=True)
        except UserError:  # the template takes no system turn
            continue
        patterns.append(re.compile("(.*?)".join(map(re.escape, text.rstrip().split(MARK))), re.DOTALL))
    return patterns
