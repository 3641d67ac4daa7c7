"""Where sample.py's prompts come from: an argument, a default that suits the model, or a file of many."""

import itertools
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nanobst.config import Config
from nanobst.errors import UserError, say
from nanobst.ingest import chats, fields, tables, text_files
from nanobst.ingest.fields import as_text
from nanobst.ingest.raw_file import RawFile, format_of, records_in
from nanobst.sampling.decoding import Decoding
from nanobst.tasks.task import example_prompt
from nanobst.tokenizer.base import Tokenizer

MAX_PROMPT_CHARS, MAX_PROMPTS, MAX_FILE_BYTES = 1 << 24, 1_000_000, 1 << 28
CONTEXT_FIELDS = (*fields.CONTEXT_FIELDS, "input")
GOAL_FIELDS = ("goal", "suffix")
BESIDE_CHATS = (*fields.SYSTEM_FIELDS, *fields.TOOL_FIELDS)


def read_text_argument(value: str, encoding: str = "") -> str:
    """The value itself or, for FILE:path, what that file holds, with its line ends as \\n."""
    if not value.startswith("FILE:"):
        return value
    text_files.check_encoding(encoding)
    path, text = Path(os.path.expanduser(value.removeprefix("FILE:"))), ""
    try:
        for block in text_files.text_blocks(path, encoding):
            text += block
            if "\0" in block:
                raise UserError(f"{path} is not text; save the prompt as a plain UTF-8 file")
            if len(text) > MAX_PROMPT_CHARS:
                raise UserError(f"{path} is over 16 million characters, too long for a prompt; shorten it")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check the path after FILE:") from None
    return text


def default_texts(tokenizer: Tokenizer, config: Config, decoding: Decoding) -> tuple[str, str]:
    """The prompt and the goal to use where the user gave none."""
    if (example := example_prompt(config, tokenizer, decoding.seed)) is not None:
        return example, ""
    if tokenizer.prompt_prefix or tokenizer.has_documents:  # the model knows how documents begin and end
        return "", ""
    try:  # one long text has no beginning, so start where a line does, as nanoGPT does
        line_end = "\n" if tokenizer.encode("\n") else ""
    except UserError:
        line_end = ""
    return ("", line_end) if decoding.reverse else (line_end, "")


# ---- A file of prompts: one on each line, or rows as training reads them


class Prompt(NamedTuple):
    start: str | list[chats.Message] | dict[str, Any]  # a chat with tools is {"messages": ..., "tools": ...}
    goal: str = ""


def read_prompts(path: Path, encoding: str, chat: bool, template: str, config: Config) -> list[Prompt]:
    """In the file's order. `config` is the model's, whose own template is used for rows that it fits."""
    text_files.check_encoding(encoding)
    if not path.is_file():
        raise UserError(f"there is no file {path}; check --prompts, and save piped prompts in a file first")
    if any(size > MAX_FILE_BYTES for size in itertools.accumulate(map(len, text_files.byte_blocks(path)))):
        raise UserError(f"{path} is over 256 MiB, too large for prompts; cut it into several files")
    text_files.refuse_failed_download(path)
    kind = format_of(path, encoding)
    if kind is None:
        raise UserError(f"{path} holds no prompts; save them as text, one a line, or as JSON Lines")
    is_table = kind == "table" and text_files.suffix(path) in tables.SUFFIXES
    if is_table or kind in ("jsonl", "array", "parquet"):
        dialect = tables.find_dialect(path, encoding, []) if is_table else None
        rows = _limited(records_in(RawFile(path, kind, encoding, dialect)), path)
        if is_table and rows and len(names := list(rows[0][1])) == 1:
            _check_header(path, names[0], template or config.prompt_template)
        prompts = _from_rows(path, rows, chat, template, config.prompt_template) if rows else []
    elif template:
        raise UserError(f"prompt_template needs rows with fields, and {path} has plain lines; drop it")
    else:  # a prompt keeps the spaces at its ends
        lines = _limited((line.removesuffix("\n") for line in text_files.all_lines(path, encoding)), path)
        while lines and not lines[-1].strip():
            lines.pop()
        prompts = [Prompt(line) for line in lines if line.strip()]
        if len(prompts) < len(lines):
            say(f"{path}: blank lines are skipped ({len(lines) - len(prompts):,})")
    if not prompts:
        raise UserError(f"{path} is empty; write a prompt on each line")
    return prompts


def _check_header(path: Path, name: str, template: str) -> None:
    if fields.plain(name) not in ("start", *(_fields_in(template) if template else ())):
        tables.check_header(path, name, "add a first line `prompt`, or save the prompts as a .txt file")


def _limited(items: Iterator[Any], path: Path) -> list[Any]:
    kept = list(itertools.islice(items, MAX_PROMPTS + 1))
    if len(kept) > MAX_PROMPTS:
        raise UserError(f"{path} has over {MAX_PROMPTS:,} prompts; cut it into several files")
    return kept


def _from_rows(
    path: Path, rows: list[tuple[str, fields.Record]], chat: bool, template: str, trained_template: str
) -> list[Prompt]:
    names = dict.fromkeys(fields.plain(name) for _, record in rows for name in record)
    if not template and trained_template and set(_fields_in(trained_template)) <= set(names):
        template = trained_template
    used = _fields_in(template) if template else _prompt_fields(path, names, chat)
    beside = [name for name in (*GOAL_FIELDS, *(BESIDE_CHATS if chat else ())) if name in names]
    left_out = [name for name in names if name not in used + beside]
    source = repr(template) if template else fields.listed(used, " + ")
    say(
        f"{path}: prompts from {source}{f', with {fields.listed(beside)}' if beside else ''}; "
        f"left out: {fields.listed(left_out)}"
    )
    prompts = []
    for where, record in rows:
        try:
            record = {fields.plain(name): value for name, value in record.items()}
            prompts.append(_prompt(record, used, template, chat))
        except UserError as error:
            raise UserError(f"{path}, {where}: {error}; mend that row") from None
    return prompts


def _fields_in(template: str) -> list[str]:
    return [fields.plain(name) for name in fields.fields_in(template)]


def _prompt_fields(path: Path, names: Collection[str], chat: bool) -> list[str]:
    """In the order in which training joins them."""
    if conversations := [name for name in fields.CHAT_FIELDS if name in names]:
        if not chat:
            raise UserError(f"{path} holds chats, in {conversations[0]!r}; add --chat")
        return conversations[:1]
    asked = [name for name in (*fields.PROMPT_FIELDS, "start") if name in names]
    if asked[:1] == ["instruction"]:
        used = ["instruction", *(name for name in ("input", *fields.CONTEXT_FIELDS) if name in names)]
    elif asked[:1] == ["prompt"]:  # it holds its context already
        return asked[:1]
    else:
        used = [name for name in fields.CONTEXT_FIELDS if name in names and asked] + asked[:1]
    used = used or [name for name in (*fields.TEXT_FIELDS, "prefix") if name in names][:1] or list(names)
    if set(asked) - set(used) or (not asked and len(used) != 1):
        raise UserError(
            f"{path}: cannot tell which of {fields.listed(names)} is the prompt; call it 'prompt', "
            "or pass --prompt_template='{FIELD}'"
        )
    return used


def _prompt(record: fields.Record, used: list[str], template: str, chat: bool) -> Prompt:
    goal = next((as_text(record[name], name) for name in GOAL_FIELDS if record.get(name) is not None), "")
    needed = [name for name in used if len(used) == 1 or name not in CONTEXT_FIELDS]
    if missing := [name for name in needed if record.get(name) is None]:
        raise UserError(f"there is no {missing[0]!r}")
    if chat and not template and chats.is_chat(record[needed[0]]):
        messages = chats.messages_in(record[needed[0]], needed[0])
        if messages[-1]["role"] == "assistant":  # the answer that the model is to write itself
            messages.pop()
    else:
        if template:
            text = fields.fill(template, [record.get(name) for name in used])
        else:
            filled = [name for name in used if name in needed or not fields.is_blank(record.get(name))]
            text = "\n\n".join(as_text(record[name], name) for name in filled)
        if not chat:
            return Prompt(text, goal)
        messages = [{"role": "user", "content": text}]
    for name in fields.SYSTEM_FIELDS:
        if messages and messages[0]["role"] != "system" and not fields.is_blank(record.get(name)):
            messages.insert(0, {"role": "system", "content": as_text(record[name], name)})
    for name in fields.TOOL_FIELDS:
        if not fields.is_blank(record.get(name)) and (
            tools := chats.tools_in(record[name], record.get(used[0]))
        ):
            return Prompt({"messages": messages, "tools": tools}, goal)
    return Prompt(messages, goal)
