"""One record of a file as a text, a prompt with its answers, or a chat."""

import datetime
import decimal
import json
from typing import Any, NamedTuple

import numpy as np

from nanobst.errors import UserError
from nanobst.ingest import chats
from nanobst.ingest.fields import (
    CONTEXT_FIELDS,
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
    value = needed(record, choice.main[0])
    return "" if value == [] else as_text(value, choice.main[0])


def example_of(record: Record, choice: Choice) -> Example:
    if choice.kind == "chats":
        example = chat_example(record, choice, _turns(record, choice.main))
    else:
        example = answered_prompt(record, choice)
    for name, value in record.items():  # the rows that made the choice may have lacked these
        if plain(name) in TOOL_FIELDS and choice.has_chats and not is_blank(value):
            example = example._replace(tools=chats.tools_in(value, record[choice.main[0]]))
        is_label = plain(name) in LABEL_FIELDS and name not in (*choice.prompt, *choice.left_out)
        if is_label and choice.heeds_labels and chats.truth(value) is False:
            example = example._replace(unwanted=f"their {name!r} is false, which marks a bad answer")
    return example


def _turns(record: Record, names: tuple[str, ...]) -> list[chats.Message]:
    """Of a chat, or of a prompt and its completion. Either of those may be a text, and only the second is learnt."""

    def half(name: str, role: str) -> list[chats.Message]:
        value = needed(record, name)
        is_text = len(names) == 2 and not chats.as_turns(value)
        return (
            [{"role": role, "content": as_text(value, name)}] if is_text else chats.messages_in(value, name)
        )

    completion = half(names[-1], "assistant")
    prompt = half(names[0], "user") if len(names) == 2 else []
    if completion[: len(prompt)] == prompt:  # some completions repeat their prompt
        completion = completion[len(prompt) :]
    elif completion[0]["role"] != "assistant" and not chats.as_turns(record[names[0]]):  # a whole chat
        prompt = []
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt] + completion


def answered_prompt(record: Record, choice: Choice) -> Example:
    asks_in_a_list = False
    if choice.template:
        prompt = fill(choice.template, [record.get(name) for name in choice.prompt], as_text)
    else:
        names = [
            name for name in choice.prompt if not (name in choice.optional and is_blank(record.get(name)))
        ]
        prompt = "\n\n".join(as_text(needed(record, name), name) for name in names)
        asks_in_a_list = any(
            isinstance(record[name], list) for name in names if plain(name) not in CONTEXT_FIELDS
        )
    answers = _answers(needed(record, choice.main[0]), choice.main[0], asks_in_a_list)
    if choice.kind == "instructions":
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answers[0]}]
        return chat_example(record, choice, turns)._replace(answers=answers)
    prompt = prompt.removeprefix(EOS)
    return Example(prompt, [answer.removesuffix(EOS) for answer in answers], prompt.rstrip(" "))


def as_text(value: Any, name: str) -> str:
    """Numbers in JSON and CSV arrive as they were spelt. Those of Parquet have no spelling to keep."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return np.format_float_positional(value, trim="0") if isinstance(value, float) else json.dumps(value)
    if isinstance(value, decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, list) and not chats.is_chat(value):
        return "\n".join(value) if _are_texts(value) else _as_json(value, name)
    raise UserError(f"{name!r} is not text")


def _are_texts(items: list[Any]) -> bool:
    return set(map(type, items)) == {str}  # a Numeral is no text


def _as_json(value: Any, name: str) -> str:
    """As json.dumps writes it, but with each number as it was spelt."""
    if isinstance(value, list):
        return f"[{', '.join(_as_json(item, name) for item in value)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_as_json(k, name)}: {_as_json(v, name)}' for k, v in value.items())}}}"
    if value is None or type(value) is str:
        return json.dumps(value, ensure_ascii=False)
    return as_text(value, name)


def needed(record: Record, name: str) -> Any:
    if name not in record:
        raise UserError(f"there is no {name!r}, only {listed(record)}")
    return record[name]


def _answers(value: Any, name: str, asks_in_a_list: bool) -> list[str]:
    """A flat list holds several right answers, unless it answers a list, as in sorting."""
    if isinstance(value, dict) and "text" in value:  # as in SQuAD
        value = value["text"]
    elif (
        value
        and isinstance(value, list)
        and all(isinstance(one, dict) and "answer_start" in one for one in value)
    ):
        value = [needed(one, "text") for one in value]
    if not isinstance(value, list) or any(isinstance(item, list | dict) for item in value):
        return [as_text(value, name)]
    if asks_in_a_list and not _are_texts(value):
        return [as_text(value, name)]
    if asks_in_a_list and value[1:] and plain(name) != "answers":
        raise UserError(
            f"{name!r} may be one answer's lines or several right answers, as the prompt is a list too "
            "(join the lines with \\n, or call the field 'answers')"
        )
    if not value:
        raise UserError(f"{name!r} is an empty list")
    return list(dict.fromkeys(as_text(answer, name) for answer in value))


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
