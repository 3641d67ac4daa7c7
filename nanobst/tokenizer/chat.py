"""Chats to ids, through the model's own template or a plain one."""

import functools
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from typing import Any

import numpy as np

from nanobst.errors import UserError
from nanobst.tokenizer.base import Tokenizer, shared_start, well_formed
from nanobst.tokenizer.templates import render

Messages = Sequence[Mapping[str, Any]]  # each has a "role" and a "content"
Tools = list[Any] | None  # JSON schemas, for the templates that list them

DEFAULT_TEMPLATE = (
    "{{ bos_token or eos_token }}"
    "{% for message in messages %}"
    "{{ message.role + ':\\n' + (message.content or '') }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
_MARK = "\ue000"  # a character for private use, to find where a template puts a message


def for_chats(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that records its template, and ends generations at the token that ends an assistant's turn."""
    template = tokenizer.conventions.chat_template or DEFAULT_TEMPLATE
    today = date.today().isoformat() if "strftime_now" in template else ""
    tokenizer = tokenizer.with_conventions(
        chat_template=template, chat_date=tokenizer.conventions.chat_date or today
    )
    added = [token for token in _turn_ends(tokenizer) if token not in tokenizer.end_ids]
    return tokenizer.with_conventions(end_ids=tokenizer.end_ids + added) if added else tokenizer


def default_chat_text(messages: Messages) -> str:
    """What the default template writes, less its special tokens: the text to make a vocabulary from."""
    return render(
        DEFAULT_TEMPLATE, datetime.now(), messages=messages, eos_token="", add_generation_prompt=True
    )


def chat_prompt(tokenizer: Tokenizer, messages: Messages, tools: Tools = None) -> list[int]:
    """The whole prompt for the assistant's next turn. It needs no prefix."""
    return tokenizer.encode_located(_text(tokenizer, datetime.now(), messages, tools, asks=True))[0]


def prompt_text(tokenizer: Tokenizer, messages: Messages, begun: bool = False) -> str:
    """The text of `chat_prompt`. If the last message is an answer that has `begun`, the text ends with that."""
    if not begun:
        return _text(tokenizer, datetime.now(), messages, None, asks=True)
    marked = [*messages[:-1], {**messages[-1], "content": f"{messages[-1]['content']}{_MARK} "}]
    text, mark, rest = _text(tokenizer, datetime.now(), marked, None).rpartition(_MARK)
    if not mark:
        raise UserError("the model's chat template has no place for a begun answer; ask without --chat")
    return text if rest.startswith(" ") else text.rstrip()  # as the template trims a message


def encode_chat(
    tokenizer: Tokenizer, messages: Messages, tools: Tools = None
) -> tuple[list[int], list[bool]]:
    """A chat's ids, and which of them are scored: each of the assistant's turns, with its end token."""
    day = tokenizer.conventions.chat_date
    text_of = functools.partial(_text, tokenizer, datetime.fromisoformat(day) if day else datetime.now())
    whole = text_of(messages, tools)
    ids, places = tokenizer.encode_located(whole)
    turn_ends = _turn_ends(tokenizer)
    all_ends = np.flatnonzero(np.isin(ids, turn_ends))
    scored = np.zeros(len(ids), bool)
    for n, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        if n and whole.startswith(prompt := text_of(messages[:n], tools, asks=True)):
            start = len(prompt)
        else:  # some templates write a turn differently once others follow it
            marked = [*messages[:n], {**message, "content": _MARK}, *messages[n + 1 :]]
            start = shared_start(whole, text_of(marked, tools))
        first = int(np.searchsorted(places[:, 1], start, side="right"))
        ends = all_ends[all_ends >= first]
        quoted = sum(str(message.get("content")).count(tokenizer.spell([token])) for token in turn_ends)
        if len(ends) > quoted:
            scored[first : ends[quoted] + 1] = True
        else:
            end = shared_start(whole, text_of(messages[: n + 1], tools))
            scored[first : np.searchsorted(places[:, 0], end)] = True
    return ids, scored.tolist()


def _text(tokenizer: Tokenizer, now: datetime, messages: Messages, tools: Tools, asks: bool = False) -> str:
    if not tokenizer.spells_text:
        raise UserError(
            f"a chat is text, which the {tokenizer.name} tokenizer cannot read; use another model"
        )
    if tokenizer.eos_id < 0:
        raise UserError("a chat's turns end in an EOS, and this model has none; start from another")
    text = render(
        tokenizer.conventions.chat_template or DEFAULT_TEMPLATE,
        now,
        messages=[{key: value for key, value in one.items() if value is not None} for one in messages],
        tools=tools,
        documents=None,
        add_generation_prompt=asks,
        **tokenizer.special_tokens,
    )
    return well_formed(text)


@functools.lru_cache(maxsize=4)
def _turn_ends(tokenizer: Tokenizer) -> list[int]:
    """The first special token after the assistant's words. Some templates have another for the last turn."""
    chat = [{"role": role, "content": _MARK} for role in ("user", "assistant", "user", "assistant")]
    ends = []
    for closing in _text(tokenizer, datetime.now(), chat, None).split(_MARK)[2::2]:
        ends += list(filter(tokenizer.is_special, tokenizer.encode_located(closing)[0]))[:1]
    return list(dict.fromkeys(ends))
