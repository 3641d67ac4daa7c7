"""One record of a file as a text, a prompt with its answers, or a chat."""

import datetime
import decimal
import json
from typing import Any, NamedTuple

import numpy as np

from nanobst.errors import UserError
from nanobst.ingest import chats
from nanobst.ingest.fields import (
    LABEL_FIELDS,
    SYSTEM_FIELDS,
    TOOL_FIELDS,
    Choice,
    Record,
    is_blank,
    listed,
    plain,
)
from nanobst.ingest.prompt_template import fill
from nanobst.tokenizer.base import EOS


class Example(NamedTuple):
    prompt: str  # of a chat: the turn that its last answer follows
    answers: list[str]  # each is right, and the first is trained on
    key: str  # examples with the same key stay in one split
    messages: list[chats.Message] | None = None
    tools: list[Any] | None = None
    unwanted: str = ""  # why it is not to be learnt, in words that follow a count of rows


def text_of(record: Record, choice: Choice) -> str:
    return as_text(needed(record, choice.main[0]), choice.main[0])


def example_of(record: Record, choice: Choice) -> Example:
    if choice.kind == "chats":
        turns = [turn for name in choice.main for turn in chats.messages_in(needed(record, name), name)]
        example = chat_example(record, choice, turns)
    else:
        example = answered_prompt(record, choice)
    for name, value in record.items():  # the rows that made the choice may have lacked these
        if plain(name) in TOOL_FIELDS and choice.has_chats and not is_blank(value):
            example = example._replace(tools=chats.tools_in(value, record[choice.main[0]]))
        is_label = plain(name) in LABEL_FIELDS and name not in (*choice.prompt, *choice.left_out)
        if is_label and choice.heeds_labels and chats.truth(value) is False:
            example = example._replace(unwanted=f"their {name!r} is false, which marks a bad answer")
    return example


def answered_prompt(record: Record, choice: Choice) -> Example:
    if choice.template:
        prompt = fill(choice.template, [record.get(name) for name in choice.prompt], as_text)
    else:
        names = [
            name for name in choice.prompt if not (name in choice.optional and is_blank(record.get(name)))
        ]
        prompt = "\n\n".join(as_text(needed(record, name), name) for name in names)
    answers = _answers(needed(record, choice.main[0]), choice.main[0])
    if choice.kind == "instructions":
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answers[0]}]
        return chat_example(record, choice, turns)._replace(answers=answers)
    prompt = prompt.removeprefix(EOS)
    return Example(prompt, [answer.removesuffix(EOS) for answer in answers], prompt.rstrip(" "))


def _positional(number: float) -> str:
    return np.format_float_positional(number, trim="0")


def as_text(value: Any, name: str, spell_float: Any = _positional) -> str:
    """Numbers in JSON and CSV arrive as they were spelt. Those of Parquet have no spelling to keep."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return spell_float(value) if isinstance(value, float) else json.dumps(value)
    if isinstance(value, decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    raise UserError(f"{name!r} is not text")


def needed(record: Record, name: str) -> Any:
    if name not in record:
        raise UserError(f"there is no {name!r}, only {listed(record)}")
    return record[name]


def _answers(value: Any, name: str) -> list[str]:
    if isinstance(value, dict) and "text" in value:  # as in SQuAD
        value = value["text"]
    if value == []:
        raise UserError(f"{name!r} is an empty list")
    answers = value if isinstance(value, list) else [value]
    return list(dict.fromkeys(as_text(answer, name) for answer in answers))


def chat_example(record: Record, choice: Choice, messages: list[chats.Message]) -> Example:
    for name in choice.optional:
        if (
            plain(name) in SYSTEM_FIELDS
            and not is_blank(record.get(name))
            and messages[0]["role"] != "system"
        ):
            messages = [{"role": "system", "content": as_text(record[name], name)}, *messages]
    answered = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    if not answered:
        raise UserError("this chat has no turn of the assistant's to learn")
    wanted = [n for n in answered if messages[n].get("weight") != 0]
    texts, last = [message["content"] for message in messages], (wanted or answered)[-1]
    # Chats that open alike, such as the beginnings of one long chat, stay in one split.
    first = next((n for n in answered if n and messages[n - 1]["role"] == "user"), answered[-1])
    example = Example(texts[last - 1] if last else "", [texts[last]], "\n".join(texts[:first]), messages)
    return example if wanted else example._replace(unwanted="each of their answers has the weight 0")
