"""A raw file: what kind it is, and its records, examples or documents. Memory does not grow with its size."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from nanobst.errors import UserError
from nanobst.ingest import fields, tables
from nanobst.ingest.chats import Numeral, is_chat
from nanobst.ingest.examples import Example, example_of, text_of
from nanobst.ingest.fields import Choice, Record
from nanobst.ingest.text_files import BLOCK_BYTES, all_lines, head, suffix, text_blocks
from nanobst.tasks.stargraph import GRAPH_EXAMPLE, graph_key, parse_graph
from nanobst.tokenizer.base import EOS

ROW_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", *tables.ARROW_SUFFIXES, ".zip")
MAX_ARRAY_MIB = 256
SAMPLE_CHARS = 1 << 24  # of the rows from which the fields are chosen
PIECE_CHARS = BLOCK_BYTES
Taken = TypeVar("Taken")
_CONSTANTS = {name: Numeral(name) for name in ("Infinity", "-Infinity")}  # NaN is how pandas writes no value
# A tab typed inside a string is a tab, and numbers keep their spelling.
_DECODER = json.JSONDecoder(
    strict=False, parse_float=Numeral, parse_int=Numeral, parse_constant=_CONSTANTS.get
)


@dataclass(frozen=True)
class RawFile:
    path: Path
    format: str  # plain, graphs, jsonl, array, table, or parquet, which stands for Arrow too
    encoding: str = ""
    dialect: tables.Dialect | None = None
    choice: Choice | None = None  # what to take from its records, if it has any

    @property
    def layout(self) -> str:
        if self.choice:
            return "text" if self.choice.kind == "text" else "rows"
        return "graphs" if self.format == "graphs" else "text"

    @property
    def has_chats(self) -> bool:
        return self.choice is not None and self.choice.has_chats

    def __str__(self) -> str:
        return "one star graph a line" if self.format == "graphs" else str(self.choice or "plain text")


def common_layout(files: Iterable[RawFile]) -> str:
    found = {file.layout: file.path for file in files}
    if len(found) > 1:
        kinds = {"text": "running text", "rows": "prompt/answer rows", "graphs": "star graphs"}
        listed = " and ".join(f"{path} has {kinds[layout]}" for layout, path in found.items())
        raise UserError(f"{listed}; pick one kind with a glob such as '*.jsonl', or give each a weight")
    return next(iter(found))


def inspect(path: Path, text_field: str, encoding: str, template: str, sample_rows: int) -> RawFile | None:
    """How to read a file. None if it holds no text: it is binary, or JSON that is not a list of rows."""
    asked = [*filter(None, text_field.split(",")), *(fields.fields_in(template) if template else ())]
    kind = format_of(path, encoding, asked)
    if kind is None:
        return None
    if kind in ("plain", "graphs"):
        return RawFile(path, kind, encoding)
    dialect = tables.find_dialect(path, encoding, asked) if kind == "table" else None
    file, sample, size = RawFile(path, kind, encoding, dialect), [], 0
    for _, record in itertools.islice(records_in(file), sample_rows):
        sample.append(record)
        if (size := size + len(str(record))) > SAMPLE_CHARS:
            break
    if not sample:
        return file
    if kind == "table":
        tables.require_known_column(path, sample[0], [*asked, text_field])
    choice = fields.choose(sample, text_field, template, str(path))
    name = choice.main[0]
    if kind == "table" and not text_field and (choice.kind == "text" or not tables.is_a_name(name)):
        below = [record.get(name, "") for record in sample]
        tables.check_header(path, name, "add a row that names the columns, or pass --text_field", below)
    return replace(file, choice=choice)


def format_of(path: Path, encoding: str, asked: Sequence[str] = ()) -> str | None:
    """A file that starts with the fields that were `asked` for has rows, whatever its name."""
    if suffix(path) in tables.ARROW_SUFFIXES:
        return "parquet"
    if (start := head(path, encoding)) is None:
        return None
    lines = [line for line in map(str.strip, start.lstrip().split("\n", 8)[:8]) if line] or [""]
    if suffix(path) in (".json", ".jsonl", ".ndjson"):
        if re.match(r'\[\s*\{\s*"(role|from)"\s*:\s*"(system|user|human)"', lines[0]):  # a bare list of turns
            return "jsonl"
        if re.match(r'\s*\[\s*([{"]|\[\s*\{)', start) and (suffix(path) == ".json" or "{" in start[:80]):
            return "array"
        return "jsonl" if suffix(path) != ".json" or re.match(r'\{\s*"', lines[0]) else None
    if asked and re.match(r'\s*\[\s*\{\s*"', start) and f'"{fields.plain(asked[0])}"' in start.lower():
        return "array"
    are_graphs = [bool(parse_graph(line)) for line in lines]
    if are_graphs[0] or 2 * sum(are_graphs) >= len(lines):
        return "graphs"
    if suffix(path) in tables.SUFFIXES or tables.starts_with_a_header(lines[0], asked):
        return "table"
    with suppress(ValueError, RecursionError):
        if all(isinstance(json.loads(line), dict) for line in lines[:2]):
            return "jsonl"
    return "plain"


def records_in(file: RawFile) -> Iterator[tuple[str, Record]]:
    """(where, record). A bare string stands for {"text": string}, and a bare chat for {"messages": chat}."""
    records: Iterable[tuple[str, Any]]
    if file.dialect:
        records = tables.table_rows(file.path, file.encoding, file.dialect)
    elif file.format == "jsonl":
        records = ((f"line {number}", _parse(line, file, number)) for number, line in _filled_lines(file))
    elif file.format == "array":
        records = ((f"row {number}", row) for number, row in enumerate(_array(file), 1))
    else:
        columns = file.choice.used if file.choice else ()
        rows = tables.arrow_rows(file.path, columns, _DECODER.decode)
        records = ((f"row {number}", row) for number, row in enumerate(rows, 1))
    for where, record in records:
        if isinstance(record, list) and is_chat(record):
            record = {"messages": record}
        if not isinstance(record, dict | str):
            raise UserError(f'{file.path}, {where}: a row must be an object; write it as {{"text": "..."}}')
        yield where, {"text": record} if isinstance(record, str) else record


def _filled_lines(file: RawFile) -> Iterator[tuple[int, str]]:
    lines = enumerate(map(str.strip, all_lines(file.path, file.encoding)), 1)
    return ((number, line) for number, line in lines if line)


def _array(file: RawFile) -> list[Any]:
    blocks = text_blocks(file.path, file.encoding)
    text = "".join(itertools.islice(blocks, (MAX_ARRAY_MIB << 20) // BLOCK_BYTES))
    if any(blocks):
        raise UserError(f"{file.path} is one JSON array of over {MAX_ARRAY_MIB} MiB; save it as JSON Lines")
    return _parse(text, file, 1)


def _parse(text: str, file: RawFile, line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        fix = "mend it there" if file.format == "array" else "write one whole object a line"
        raise UserError(f"{file.path}, line {line}: bad JSON ({cause}); {fix}") from None


def _from_each_record(file: RawFile, take: Callable[[Record, Choice], Taken]) -> Iterator[Taken]:
    assert file.choice
    for where, record in records_in(file):
        try:
            taken = take(record, file.choice)
            fields.require_no_surprise(record, file.choice)
        except (UserError, RecursionError, ValueError) as error:  # JSON may be too deep, or a number too long
            raise UserError(f"{file.path}, {where}: {error}; fix the row, or pass --text_field") from None
        yield taken


def examples_in(file: RawFile) -> Iterator[Example]:
    if file.choice:
        yield from _from_each_record(file, example_of)
        return
    for number, line in _filled_lines(file):
        if not (graph := parse_graph(line)):
            raise UserError(f"{file.path}, line {number}: write a star graph as {GRAPH_EXAMPLE}")
        yield Example(graph[0], [graph[1]], graph_key(graph[0]))


class Documents:
    """Chunks of text that add up to EOS + document for each document, cut where tokenizers cut anyway."""

    def __init__(self, files: Sequence[RawFile]) -> None:
        self.files = files
        self.single_text = len(files) == 1 and files[0].format == "plain"  # until a marker turns up

    def __iter__(self) -> Iterator[str]:
        chunk: list[str] = []
        length = 0
        for file in tqdm(self.files, unit="file", leave=False, delay=1, disable=len(self.files) < 2 or None):
            for piece in self._plain(file) if file.format == "plain" else self._from_records(file):
                if length >= PIECE_CHARS:
                    yield "".join(chunk)
                    chunk, length = [], 0
                chunk.append(piece)
                length += len(piece)
        if chunk:
            yield "".join(chunk)

    def _from_records(self, file: RawFile) -> Iterator[str]:
        for whole in _from_each_record(file, text_of):
            for text in whole.split(EOS):
                if text and not text.isspace():
                    start, text = 0, EOS + text
                    while len(text) - start > 2 * PIECE_CHARS:
                        cut = start + _safe_cut(text[start : start + 2 * PIECE_CHARS])
                        yield text[start:cut]
                        start = cut
                    yield text[start:]

    def _plain(self, file: RawFile) -> Iterator[str]:
        """Blank lines at a document's edges belong to the file's layout, and are dropped."""
        pending, begun = "", False  # text not yet given out, and whether its document has begun

        def piece(text: str, end: str = "") -> list[str]:
            return [text + end] if begun else [EOS + _from_first_line(text) + end] if text.strip() else []

        for block in text_blocks(file.path, file.encoding):
            *finished, pending = (pending + block).split(EOS)
            for text in finished:
                yield from piece(_to_last_line(text))
                begun = self.single_text = False
            if len(pending) > PIECE_CHARS:
                cut = _safe_cut(pending)
                given = piece(pending[:cut])
                yield from given
                pending, begun = pending[cut:], begun or bool(given)
        yield from piece(_to_last_line(pending), end="\n" if self.single_text else "")


def _from_first_line(text: str) -> str:
    return text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]


def _to_last_line(text: str) -> str:
    end = text.find("\n", len(text.rstrip()))
    return text if end < 0 else text[:end]


_BOUNDARIES = (re.compile(r".*\S(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\w)", re.DOTALL))


def _safe_cut(text: str) -> int:
    """A late place that no token or marker spans: before a word's space, else after a lone line end."""
    for boundary in _BOUNDARIES:
        if match := boundary.match(text, len(text) // 2):
            return match.end()
    return len(text[: -len(EOS)].rstrip()) or len(text) - len(EOS)
