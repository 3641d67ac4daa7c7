"""How chats and tables are read under rules_version=2, which a run of the second release keeps."""

import functools
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from nanobst.errors import UserError
from nanobst.ingest import chats, raw_file
from nanobst.ingest.examples import Example, answered_prompt, chat_example, needed
from nanobst.ingest.fields import LABEL_FIELDS, USUAL_FIELDS, Choice, Record, is_blank, plain
from nanobst.ingest.finding import Rules
from nanobst.ingest.raw_file import SAMPLE_ROWS, RawFile
from nanobst.ingest.tables import Dialect, is_a_name
from nanobst.tokenizer import chat
from nanobst.tokenizer.base import Tokenizer, shared_start

TOOL_KEYS = ("name", "tool_calls", "tool_call_id")  # the only other keys of a turn that are passed on


def _example(record: Record, choice: Choice) -> Example:
    if choice.kind == "chats":
        fields = [chats.turns_in(needed(record, name), name) for name in choice.main]
        messages = [_message(turn, number) for turns in fields for number, turn in enumerate(turns, 1)]
        example = chat_example(record, choice, messages)
    else:
        example = answered_prompt(record, choice)
    for name in choice.optional:
        if plain(name) == "tools" and not is_blank(value := record.get(name)) and value != "[]":
            example = example._replace(tools=chats.with_numbers(chats.unpacked(value)))
            if not isinstance(example.tools, list):
                raise UserError(f"{name!r} is not a list of JSON schemas")
    return example


def _message(turn: dict[str, Any], number: int) -> chats.Message:
    role, keys = chats.role_of(turn, number), [key for key in chats.WORDS_KEYS if turn.get(key) is not None]
    words = turn[keys[0]] if keys else "" if turn.get("tool_calls") else None
    parts = words if isinstance(words, list) else [words]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"the content of turn {number} is missing or is not text")
    tools = {key: chats.with_numbers(turn[key]) for key in TOOL_KEYS if turn.get(key)}
    return {"role": role, "content": "".join(map(str, texts)), **tools}


def _chat_row(tokenizer: Tokenizer, messages: chat.Messages, tools: chat.Tools = None) -> chat.ChatRow:
    if tokenizer.conventions.chat_template == chat.DEFAULT_TEMPLATE:
        tools = None  # that release's plain template did not list them
    day = tokenizer.conventions.chat_date
    now = datetime.fromisoformat(day) if day else datetime.now()
    text_of = functools.partial(chat.chat_text, tokenizer, now)
    whole = text_of(messages, tools)
    ids, places = tokenizer.encode_located(whole)
    turn_ends = chat.turn_ends(tokenizer)
    all_ends = np.flatnonzero(np.isin(ids, turn_ends))
    scored = np.zeros(len(ids), bool)
    for n, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        if n and whole.startswith(prompt := text_of(messages[:n], tools, asks=True)):
            start = len(prompt)
        else:
            marked = [*messages[:n], {**message, "content": "\ue000"}, *messages[n + 1 :]]
            start = shared_start(whole, text_of(marked, tools))
        first = int(np.searchsorted(places[:, 1], start, side="right"))
        ends = all_ends[all_ends >= first]
        quoted = sum(str(message.get("content")).count(tokenizer.spell([token])) for token in turn_ends)
        if len(ends) > quoted:
            scored[first : ends[quoted] + 1] = True
        else:
            end = shared_start(whole, text_of(messages[: n + 1], tools))
            scored[first : np.searchsorted(places[:, 0], end)] = True
    return chat.ChatRow(ids, scored.tolist(), set())


class SecondRulesFile(RawFile):
    rules_version = 2
    example = staticmethod(_example)
    chat_row = staticmethod(_chat_row)
    restores_parquet = False

    @staticmethod
    def chat_text(messages: chat.Messages, tools: chat.Tools = None) -> str:
        return chat.default_chat_text(messages)

    @staticmethod
    def with_quoting(path: Path, encoding: str, dialect: Dialect) -> Dialect:
        return dialect  # as its first lines suggest

    @staticmethod
    def check_header(path: Path, name: str, fix: str) -> None:
        if plain(name) not in USUAL_FIELDS and not is_a_name(name):
            raise UserError(
                f"{path} starts with {name!r:.40}, which is no header; add a row that names the columns"
            )


class SecondRules(Rules):
    @staticmethod
    def inspect(
        path: Path,
        text_field: str = "",
        encoding: str = "",
        prompt_template: str = "",
        sample_rows: int = SAMPLE_ROWS,
    ) -> RawFile | None:
        file = raw_file.inspect(path, text_field, encoding, prompt_template, sample_rows, SecondRulesFile)
        if file is None or (choice := file.choice) is None:
            return file
        unread = tuple(name for name in choice.optional if plain(name) in (*LABEL_FIELDS, "functions"))
        optional = tuple(name for name in choice.optional if name not in unread)
        choice = replace(choice, optional=optional, left_out=choice.left_out + unread)
        return replace(file, fields=choice.used, choice=choice)
