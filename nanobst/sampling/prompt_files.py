"""Read the file that `sample.py --prompts` names: a prompt on each line, or rows as training reads them."""

import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nanobst.config import Config
from nanobst.data.failed_downloads import refuse_failed_download
from nanobst.errors import UserError, say
from nanobst.ingest import chats, fields, prompt_template, tables
from nanobst.ingest.examples import as_text
from nanobst.ingest.raw_file import RawFile, format_of, records_in, suffix, with_dialect
from nanobst.ingest.text_files import all_lines, byte_blocks, check_encoding

MAX_PROMPTS, MAX_FILE_BYTES = 1_000_000, 1 << 28
CONTEXT_FIELDS = (*fields.CONTEXT_FIELDS, "input")
BESIDE_CHATS = (*fields.SYSTEM_FIELDS, *fields.TOOL_FIELDS)


class Prompt(NamedTuple):
    start: str | list[chats.Message] | dict[str, Any]  # a chat with tools is {"messages": ..., "tools": ...}
    goal: str = ""


def read_prompts(path: Path, encoding: str, chat: bool, template: str, config: Config) -> list[Prompt]:
    """In the file's order. `config` is the model's, whose own template is used for rows that it fits."""
    check_encoding(encoding)
    if not path.is_file():
        raise UserError(f"there is no file {path}; check --prompts, and save piped prompts in a file first")
    if any(size > MAX_FILE_BYTES for size in itertools.accumulate(map(len, byte_blocks(path)))):
        raise UserError(f"{path} is over 256 MiB, too large for prompts; cut it into several files")
    refuse_failed_download(path)
    kind = format_of(path, encoding)
    if kind is None:
        raise UserError(f"{path} holds no prompts; save them as text, one a line, or as JSON Lines")
    if kind in ("jsonl", "array", "parquet") or (kind == "table" and suffix(path) in tables.SUFFIXES):
        file = RawFile(path, kind, encoding)
        rows = _limited(records_in(with_dialect(file, []) if kind == "table" else file, int), path)
        if kind == "table" and rows and len(names := list(rows[0][1])) == 1:
            _check_header(path, names[0], template or config.prompt_template)
        prompts = _from_rows(path, rows, chat, template, config.prompt_template) if rows else []
    elif template:
        raise UserError(f"prompt_template needs rows with fields, and {path} has plain lines; drop it")
    else:  # a prompt keeps the spaces at its ends
        lines = _limited((line.removesuffix("\n") for line in all_lines(path, encoding)), path)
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
    beside = [name for name in ("goal", *(BESIDE_CHATS if chat else ())) if name in names]
    left_out = [name for name in names if name not in used + beside]
    source = repr(template) if template else fields.listed(used, " + ")
    say(
        f"{path}: prompts from {source}{f', with {fields.listed(beside)}' if beside else ''}; "
        f"left out: {fields.listed(left_out)}"
    )
    prompts = []
    for where, record in rows:
        try:
            prompts.append(
                _prompt({fields.plain(name): x for name, x in record.items()}, used, template, chat)
            )
        except UserError as error:
            raise UserError(f"{path}, {where}: {error}; mend that row") from None
    return prompts


def _fields_in(template: str) -> list[str]:
    return [fields.plain(name) for name in prompt_template.fields_in(template)]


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
    used = used or [name for name in fields.TEXT_FIELDS if name in names][:1] or list(names)
    if set(asked) - set(used) or (not asked and len(used) != 1):
        raise UserError(
            f"{path}: cannot tell which of {fields.listed(names)} is the prompt; call it 'prompt', "
            "or pass --prompt_template='{FIELD}'"
        )
    return used


def _prompt(record: fields.Record, used: list[str], template: str, chat: bool) -> Prompt:
    goal = "" if record.get("goal") is None else as_text(record["goal"], "goal")
    needed = [name for name in used if len(used) == 1 or name not in CONTEXT_FIELDS]
    if missing := [name for name in needed if record.get(name) is None]:
        raise UserError(f"there is no {missing[0]!r}")
    if chat and not template and chats.is_chat(record[needed[0]]):
        messages = chats.messages_in(record[needed[0]], needed[0])
        if messages[-1]["role"] == "assistant":  # the answer that the model is to write itself
            messages.pop()
    else:
        if template:
            text = prompt_template.fill(template, [record.get(name) for name in used], as_text)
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
