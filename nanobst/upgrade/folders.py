"""A prepared folder of an earlier release has no SPLIT.keys, so its documents or prompts are read from its tokens."""

import re
from dataclasses import replace
from datetime import datetime

import numpy as np

from nanobst.data.contents import as_items, documents_in, kept_for, key_of
from nanobst.data.prepared import Part
from nanobst.errors import UserError
from nanobst.tokenizer.base import Tokenizer
from nanobst.tokenizer.chat import chat_text

MARK = "\ue000"


def with_items(part: Part, tokenizer: Tokenizer) -> Part:
    if len(part.items):
        return part
    if part.rows is not None and "holds_eos" not in part.meta:
        start, _, length = part.rows[0].tolist()
        first_row = part.tokens.files[0].read(start, start + length)
        part = replace(part, meta=part.meta | {"holds_eos": tokenizer.eos_id in first_row[1:-1]})
    if part.rows is None and part.meta.get("holds_eos"):  # then an EOS does not say where a document ends
        return replace(part, items=as_items(np.zeros(1), [key_of(part.checksum)]))
    if part.rows is None:
        return replace(part, items=documents_in(part.tokens.files, tokenizer))
    return replace(
        part,
        items=kept_for(part.tokens.files[0], tokenizer, tokenizer.eos_id, lambda: _prompts(part, tokenizer)),
    )


def _prompts(part: Part, tokenizer: Tokenizer) -> np.ndarray:
    from nanobst.tasks.task import line_format_of

    assert part.rows is not None
    lines, keys = line_format_of(part.meta["layout"]), []
    openings = _chat_openings(tokenizer) if part.scored is not None else []
    for start, answer, _ in part.rows.tolist():
        ids = part.tokens.gather([start], [answer], np.empty((1, answer), np.int64))[0].tolist()
        if lines:
            prompt = lines.key(tokenizer.decode(ids))
        elif openings:
            prompt = tokenizer.spell(ids)
            prompt = next(("\n".join(m.groups()) for each in openings if (m := each.match(prompt))), prompt)
        else:
            prompt = (part.texts.of(start)[0] if part.texts else tokenizer.decode(ids[1:])).rstrip(" ")
        keys.append(key_of(prompt))
    return as_items(part.rows["start"], keys)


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
