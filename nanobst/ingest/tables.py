"""Tables: CSV and TSV as spreadsheets save them, with any delimiter and titles above the header; Parquet and Arrow."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanobst.disk_cache import digest, remembered
from nanobst.errors import UserError, first_line, require, say
from nanobst.ingest import fields
from nanobst.ingest.chats import is_chat
from nanobst.ingest.fields import Record, listed, plain
from nanobst.ingest.text_files import all_lines, suffix

SUFFIXES, ARROW_SUFFIXES = (".csv", ".tsv", ".tab"), (".parquet", ".arrow")
MAX_MIB = 16  # of a line or a cell, so that an unclosed quotation mark is soon found
SAMPLE_LINES, MAX_TITLE_ROWS = 200, 20
SMALL_FILE_BYTES = 1 << 20  # the quoting of a larger TSV is not judged again at every start
ROWS_AT_ONCE = 1024
Row = tuple[int, list[str], list[str]]  # its first line's number, its cells, and its lines that are not blank


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    header: int  # rows before it, not counting the empty ones
    padded: bool  # a space follows each delimiter
    quoted: bool = True  # False for tab-separated files in which a quotation mark is only a character


def starts_with_a_header(line: str, asked: Sequence[str]) -> bool:
    """For a table under another name, as Excel's "Unicode text" is a .txt. `asked` are names that the user gave."""
    names = {plain(name).strip('"') for name in re.split("[,;\t]", line)}
    has_asked = asked and names.issuperset(map(plain, asked))
    return bool(has_asked or (names & set(fields.PROMPT_FIELDS) and names & set(fields.ANSWER_FIELDS)))


def find_dialect(path: Path, encoding: str, asked: Sequence[str]) -> Dialect:
    """The one under which the first lines have a header with known names, and rows that fit it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_MIB << 20))
    lines = [line[: 1 << 16] for line in itertools.islice(all_lines(path, encoding, MAX_MIB), SAMPLE_LINES)]
    known = {*fields.USUAL_FIELDS, *map(plain, asked)}
    delimiters = ",\t;|" if suffix(path) == ".csv" else "\t,;|"
    if stated := re.fullmatch(r'"?sep=(.)"?\s*', "".join(lines[:1])):  # Excel's way to name it
        delimiters, lines = stated[1], lines[1:]

    def judged(delimiter: str) -> tuple[tuple[float, ...], Dialect]:
        rows, is_valid = [], True
        try:
            for cells in csv.reader(lines, delimiter=delimiter, strict=True):
                rows += [cells] if "".join(cells).strip() else []
        except csv.Error as error:
            is_valid = "end of data" in str(error)  # the sample may end inside a cell
        rows = rows or [[]]
        filled = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
        names = [sum(plain(cell).strip('"') in known for cell in cells) for cells in rows[:MAX_TITLE_ROWS]]
        # A title fills fewer cells than the rows below it do.
        is_wide = sum(count > 1 for count in filled) > len(filled) / 2
        top = [n for n, count in enumerate(filled[:MAX_TITLE_ROWS]) if count > is_wide] or [0]
        at = next((n for n in top if names[n] and (n == top[0] or names[n] > is_wide)), top[0])
        header, fitting = rows[at], [len(cells) == len(rows[at]) for cells in rows[at:]]
        padded = len(header) > 1 and all(name[:1] == " " != name[1:2] for name in header[1:])
        merit = names[at], is_wide, is_valid, sum(fitting) / len(fitting)
        return merit, Dialect(delimiter, at + bool(stated), padded)

    _, dialect = max(map(judged, delimiters), key=lambda pair: pair[0])
    if dialect.header:
        say(f"{path}: rows above the header are passed over ({dialect.header})")
    if dialect.delimiter == "\t" and (fault := _quoting_fault(path, encoding, dialect)):
        say(f"{path}, {fault}, so quotation marks are read as text, and each line is a row")
        return replace(dialect, quoted=False)
    return dialect


def _quoting_fault(path: Path, encoding: str, dialect: Dialect) -> str:
    def find() -> str:
        try:
            for _ in _rows(path, encoding, dialect):
                pass
        except csv.Error as error:
            return str(error)
        return ""

    stat = path.stat()
    stamp = digest(encoding, repr(dialect), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    name = f"quoting/{digest(str(path.absolute()))}.json"
    return remembered(name, find, stamp) if stat.st_size > SMALL_FILE_BYTES else find()


def _rows(path: Path, encoding: str, dialect: Dialect) -> Iterator[Row]:
    """All but the empty ones."""
    number, lines = 1, list[str]()

    def noted(line: str) -> str:
        if line.strip(f" \t\n{dialect.delimiter}"):
            lines.append(line)
        return line

    reader = csv.reader(
        map(noted, all_lines(path, encoding, MAX_MIB)),
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.padded,
        strict=True,
    )
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield number, cells, lines
            number, lines = reader.line_num + 1, []
    except csv.Error as error:
        raise csv.Error(f"line {number}: bad quoting ({error})") from None


def table_rows(path: Path, encoding: str, dialect: Dialect) -> Iterator[tuple[str, Record]]:
    rows: Iterator[Row] = itertools.islice(_rows(path, encoding, dialect), dialect.header, None)
    try:
        _, header, header_lines = next(rows, (0, [], []))
        names = [name.strip() or f"column {n}" for n, name in enumerate(header, 1)]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise UserError(f"{path}: two columns are named {repeated[0]!r:.30}; add a header, or rename one")
        unnamed = {name for name, cell in zip(names, header, strict=True) if not cell.strip()}
        if len(names) > 1 and '"' not in header_lines[0]:
            rows = _without_stray_quotes(rows, header_lines[0], dialect.delimiter, path)
        for number, cells, _ in rows:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise UserError(
                    f"{path}, line {number}: {len(cells)} cells are under the header {listed(names)}; "
                    f"put a cell that holds {dialect.delimiter!r} in double quotes"
                )
            if cells != header:  # joined files repeat it
                pairs = zip(names, cells, strict=False)
                yield f"line {number}", {name: cell for name, cell in pairs if cell or name not in unnamed}
    except csv.Error as error:
        raise UserError(f'{path}, {error}; quote whole cells, and write a " inside one as ""') from None


def _without_stray_quotes(rows: Iterator[Row], header: str, delimiter: str, path: Path) -> Iterator[Row]:
    """Two stray marks make one cell of all between them. So most lines inside cells must not look like rows."""

    def shape(line: str) -> tuple[int, int, bool]:
        """Its delimiters, those before a space as in prose, and if one starts it as in code or ends it as in verse."""
        return line.count(delimiter), line.count(delimiter + " "), delimiter in (line[0], line[-2])

    usual, suspects, joined, longest = {shape(header)}, Counter[tuple[int, int, bool]](), 0, (0, 0)
    for number, cells, lines in rows:
        shapes = list(map(shape, lines))
        if len(lines) < 2:
            usual.update(shapes)
        else:
            joined += len(lines)
            ends = shapes[0], shapes[-1]
            if all(header.count(delimiter) in (n, n - in_prose) for n, in_prose, _ in ends):
                suspects.update(shapes)
                longest = max(longest, (len(lines), number))
        yield number, cells, lines
    if 2 * sum(suspects[own] for own in usual) > joined:
        raise UserError(
            f"{path}, line {longest[1]}: a quotation mark joins what look like rows into one cell; "
            'if it is part of the text, write it as "" inside a quoted cell, '
            'and if that is one cell, say so by quoting the header, as in "prompt"'
        )


def require_known_column(path: Path, record: Record, asked: Sequence[str]) -> None:
    """`record` is the first row under the header, and `asked` are the names that the user gave."""
    names = [name for name in record if not re.fullmatch(r"column \d+", name)]
    known = {*itertools.chain(*fields.PUZZLE_FIELDS), *map(plain, asked)}
    if names[1:] and not any(plain(name) in known or is_chat(record[name]) for name in names):
        usual = next(filter(_is_usual, names), ",".join(names))
        check_header(path, usual, "add a first line such as prompt,answer, or pass --text_field")


def check_header(path: Path, name: str, fix: str, below: Sequence[str] = ()) -> None:
    """For a column that was not asked for by name. An unknown word heads it only if the cells `below` are no words."""
    stands_out = is_a_name(name) and " " not in name and 10 * sum(map(is_a_name, below)) < len(below)
    if not (_is_usual(name) or stands_out):
        raise UserError(f"{path} starts with {name!r:.40}, so its header seems to be missing; {fix}")


def is_a_name(cell: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d]\w*([ .-]\w+)?", cell))


def _is_usual(name: str) -> bool:
    has_usual_word = any(word in fields.USUAL_FIELDS for word in plain(name).split())
    return is_a_name(name) and (has_usual_word or bool(fields.ABOUT_THE_ROW.fullmatch(plain(name))))


def arrow_rows(path: Path, columns: Sequence[str], decode: Callable[[str], Any]) -> Iterator[Record]:
    """Of a Parquet or Arrow file, as they were before Arrow gave them all one shape. `decode` reads JSON."""
    parquet, arrow = require("pyarrow.parquet", "parquet"), require("pyarrow", "parquet")
    types = arrow.types

    def restored(value: Any, kind: Any) -> Any:
        """A struct has every key that any row has, as a null. `datasets` stores what varies more as JSON."""
        if value is None:
            return None
        if getattr(kind, "extension_name", "") == "arrow.json":
            return value and decode(value)
        if types.is_struct(kind):
            return {key: restored(part, kind[key].type) for key, part in value.items() if part is not None}
        if types.is_map(kind):
            return {key: restored(part, kind.item_type) for key, part in value}
        if types.is_list(kind) or types.is_large_list(kind):
            return [restored(part, kind.value_type) for part in value]
        return value

    try:
        if suffix(path) == ".parquet":
            batches = parquet.ParquetFile(path).iter_batches(ROWS_AT_ONCE, columns=list(columns) or None)
        else:
            batches = _arrow_batches(path, columns, arrow)
        for batch in batches:
            kinds = {field.name: field.type for field in batch.schema if not types.is_struct(field.type)}
            for row in batch.to_pylist():
                yield row | {name: restored(row[name], kind) for name, kind in kinds.items()}
    except (ValueError, OSError, OverflowError, RecursionError, arrow.ArrowException) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}); save it again, as Parquet") from None


def _arrow_batches(path: Path, columns: Sequence[str], arrow: Any) -> Iterator[Any]:
    data = arrow.memory_map(str(path)).read_buffer()
    # The library takes a stream that stops between two batches for a shorter one.
    if data[-8:].to_pybytes() != b"\xff\xff\xff\xff\0\0\0\0":
        raise ValueError("it is not a whole Arrow stream, as `datasets` saves")
    for batch in arrow.ipc.open_stream(data):
        batch = batch.select([name for name in batch.schema.names if name in columns or not columns])
        batch.validate(full=True)  # or a damaged offset would crash the process
        yield from (batch.slice(start, ROWS_AT_ONCE) for start in range(0, len(batch), ROWS_AT_ONCE))
