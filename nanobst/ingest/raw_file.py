"""What kind of file a path is, and the records of JSON, Parquet, Arrow and CSV files."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanobst.data.describing import on_one_line
from nanobst.errors import UserError, say
from nanobst.ingest import parquet, quoting, tables
from nanobst.ingest.chats import Numeral, is_chat
from nanobst.ingest.fields import Choice, Record, choose, plain
from nanobst.ingest.prompt_template import fields_in
from nanobst.ingest.text_files import BLOCK_BYTES, OnRead, head, numbered_lines, text_blocks
from nanobst.tasks.line_format import LineFormat
from nanobst.tasks.task import LINE_FORMATS, line_format_of

Format = str  # plain, jsonl, array, parquet (or Arrow), table, or the layout of a task's LineFormat
DataLayout = str  # text, rows, or the layout of a task's LineFormat

ROW_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", *parquet.SUFFIXES, ".zip")
MAX_ARRAY_CHARS = 1 << 28
SAMPLE_ROWS = 1000  # the fields are chosen from this many
SAMPLE_BYTES = 1 << 24
MAX_READINGS = 4  # sets of fields that are described to the user
_CONSTANTS = {name: Numeral(name) for name in ("Infinity", "-Infinity")}  # NaN is how pandas writes no value
# A tab typed inside a string is a tab, and numbers keep their spelling.
_DECODER = json.JSONDecoder(
    strict=False, parse_float=Numeral, parse_int=Numeral, parse_constant=_CONSTANTS.get
)


@dataclass(frozen=True)
class RawFile:
    path: Path
    format: Format
    encoding: str = ""
    fields: tuple[str, ...] = ()  # those of a record that are read
    choice: Choice | None = None  # what they are; if None, the text, or a prompt and its answer
    dialect: tables.Dialect | None = None

    @property
    def line_format(self) -> LineFormat | None:
        return line_format_of(self.format)

    @property
    def layout(self) -> DataLayout:
        has_rows = self.choice.kind != "text" if self.choice else len(self.fields) == 2
        return self.format if self.line_format else "rows" if has_rows else "text"

    @property
    def has_chats(self) -> bool:
        return self.choice is not None and self.choice.has_chats

    def __str__(self) -> str:
        return f"one {self.line_format.noun} a line" if self.line_format else str(self.choice or "plain text")


def common_layout(files: Iterable[RawFile]) -> DataLayout:
    found = {file.layout: file.path for file in files}
    if len(found) > 1:
        kinds = {"text": "running text", "rows": "prompt/answer rows"}
        kinds |= {lines.layout: f"{lines.noun}s" for lines in LINE_FORMATS}
        listed = " and ".join(f"{path} has {kinds[layout]}" for layout, path in found.items())
        raise UserError(f"{listed}; pick one kind with a glob such as '*.jsonl', or give each a weight")
    return next(iter(found))


def suffix(path: Path) -> str:
    """The extension in lower case, under that of any compression."""
    return Path(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", path.name.lower())).suffix


def inspect(
    path: Path,
    text_field: str = "",
    encoding: str = "",
    prompt_template: str = "",
    sample_rows: int = SAMPLE_ROWS,
) -> RawFile | None:
    """How to read a file. None if it holds no text: it is binary, or JSON that is not a list of rows."""
    asked = [*filter(None, text_field.split(",")), *(fields_in(prompt_template) if prompt_template else ())]
    found = format_of(path, encoding, asked)
    if found is None:
        return None
    file = RawFile(path, found, encoding)
    if found == "plain" or file.line_format:
        return file
    if found == "table":
        file = with_dialect(file, asked)
    sample = first_records(file, sample_rows)
    if not sample:
        return file
    if found == "table":
        tables.require_known_column(path, sample[0], [*asked, text_field])
    choice = choose(sample, text_field, prompt_template, str(path))
    name = choice.main[0]
    if found == "table" and not text_field and (choice.kind == "text" or not tables.is_a_name(name)):
        below = [record.get(name, "") for record in sample]
        tables.check_header(path, name, "add a row that names the columns, or pass --text_field", below)
    return replace(file, fields=choice.used, choice=choice)


def with_dialect(table: RawFile, asked: list[str]) -> RawFile:
    """`asked` are names that the header is expected to have."""
    path, encoding = table.path, table.encoding
    dialect = tables.find_dialect(path, encoding, asked, suffix(path) != ".csv")
    if dialect.header:
        say(f"{path}: rows above the header are passed over ({dialect.header})")
    return replace(table, dialect=quoting.with_quoting(path, encoding, dialect))


def first_records(file: RawFile, count: int) -> list[Record]:
    read: list[int] = []
    records: Any = records_in(file, read.append)
    sample = []
    with closing(records):
        for _, record in itertools.islice(records, count):
            sample.append(record)
            if file.format != "array" and sum(read) > SAMPLE_BYTES:
                break
    return sample


def format_of(path: Path, encoding: str, asked: Sequence[str] = ()) -> Format | None:
    """A file that starts with the fields that were `asked` for has rows, whatever its name."""
    if suffix(path) in parquet.SUFFIXES:
        return "parquet"
    start = head(path, encoding)
    if start is None:
        return None
    lines = [line for line in map(str.strip, start.lstrip().split("\n", 8)[:8]) if line] or [""]
    if suffix(path) in (".json", ".jsonl", ".ndjson"):
        if _starts_a_chat(lines[0]):
            return "jsonl"
        if re.match(r'\s*\[\s*[{"]', start) and (suffix(path) == ".json" or "{" in start[:80]):
            return "array"
        if re.match(r"\s*\[\s*\[\s*\{", start):
            return "array"
        is_object = re.match(r'\{\s*"', lines[0])
        return None if suffix(path) == ".json" and not is_object else "jsonl"
    if asked and re.match(r'\s*\[\s*\{\s*"', start) and f'"{plain(asked[0])}"' in start.lower():
        return "array"
    for line_format in LINE_FORMATS:
        parsed = [bool(line_format.parse(line)) for line in lines]
        if parsed[0] or 2 * sum(parsed) >= len(lines):
            return line_format.layout
    if suffix(path) in tables.SUFFIXES or tables.starts_with_a_header(lines[0], asked):
        return "table"
    with suppress(ValueError, RecursionError):
        if all(isinstance(json.loads(line), dict) for line in lines[:2]):
            return "jsonl"
    return "plain"


def _starts_a_chat(line: str) -> bool:
    """Whether a line, which may be cut off, starts a bare list of turns."""
    return bool(re.match(r'\[\s*\{\s*"(role|from)"\s*:\s*"(system|user|human)"', line))


def records_in(file: RawFile, progress: OnRead) -> Iterator[tuple[str, Record]]:
    """(where, record). A bare string stands for {"text": string}, and a bare chat for {"messages": chat}."""
    if file.dialect:
        yield from tables.table_rows(file.path, file.encoding, file.dialect, progress)
        return
    read = {"jsonl": _json_lines, "array": _json_array, "parquet": _parquet_rows}[file.format]
    for where, record in read(file, progress):
        if isinstance(record, list) and is_chat(record):
            record = {"messages": record}
        if not isinstance(record, dict | str):
            raise UserError(
                f'{file.path}, {where}: a row must be an object such as {{"text": "..."}}; fix it'
            )
        yield where, {"text": record} if isinstance(record, str) else record


def _json_lines(file: RawFile, progress: OnRead) -> Iterator[tuple[str, Any]]:
    for number, line in numbered_lines(file.path, file.encoding, progress):
        yield f"line {number}", _parse(line, file, number)


def _json_array(file: RawFile, progress: OnRead) -> Iterator[tuple[str, Any]]:
    blocks = []
    for block in text_blocks(file.path, file.encoding, progress):
        blocks.append(block)
        if len(blocks) * BLOCK_BYTES > MAX_ARRAY_CHARS:
            raise UserError(f"{file.path} is one JSON array of over 256 MiB; save it as JSON Lines")
    for number, record in enumerate(_parse("".join(blocks), file, 1), 1):
        yield f"row {number}", record


def _parquet_rows(file: RawFile, progress: OnRead) -> Iterator[tuple[str, Any]]:
    rows = parquet.rows(file.path, file.fields, _DECODER.decode)
    for number, row in enumerate(rows, 1):
        yield f"row {number}", row
    progress(file.path.stat().st_size)


def _parse(text: str, file: RawFile, line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        cause = (
            f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
        )
        fix = "mend it there" if file.format == "array" else "write one whole object a line"
        raise UserError(f"{file.path}, line {line}: bad JSON ({cause}); {fix}") from None


def how_files_are_read(files: Mapping[str, list[RawFile]]) -> list[str]:
    readings: dict[str, list[str]] = {}
    for file in itertools.chain(*files.values()):
        readings.setdefault(str(file), []).append(file.path.name)
    lines = [f"{_some(names)}: {reading}" for reading, names in readings.items()]
    if len(lines) > MAX_READINGS:
        lines[MAX_READINGS:] = [f"and {len(lines) - MAX_READINGS} more sets of fields"]
    if len(files) > 1:
        root = os.path.commonpath([file.path.parent for own in files.values() for file in own])
        names = {split: [str(file.path.relative_to(root)) for file in own] for split, own in files.items()}
        lines.append("; ".join(f"{split} is {_some(own)}" for split, own in names.items()))
    return lines


def _some(names: list[str]) -> str:
    return on_one_line(", ".join(names[:3])) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
