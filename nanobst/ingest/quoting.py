"""Whether a table's quotation marks enclose cells. Two stray ones would make one row of all the lines between."""

import csv
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nanobst.disk_cache import digest, remembered
from nanobst.errors import say, warn
from nanobst.ingest.tables import Dialect, rows_in
from nanobst.ingest.text_files import all_lines

REMEMBERED_BYTES = 1 << 20  # a larger file is not gone through again at every start


def with_quoting(path: Path, encoding: str, dialect: Dialect) -> Dialect:
    """Decided from the whole file. Only in a tab-separated one can a quotation mark be a plain character."""
    quoted, stat = replace(dialect, quoted=True), path.stat()
    if stat.st_size > REMEMBERED_BYTES:
        stamp = digest(encoding, repr(quoted), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        name = f"tables/{digest(str(path.absolute()))}.json"
        is_quoted, note = remembered(name, lambda: _judged(path, encoding, quoted), stamp)
    else:
        is_quoted, note = _judged(path, encoding, quoted)
    if note:
        (warn if is_quoted else say)(f"{path}, {note}")
    return replace(dialect, quoted=is_quoted)


def _judged(path: Path, encoding: str, dialect: Dialect) -> tuple[bool, str]:
    """Whether cells are quoted, and what to tell the user."""
    may_be_plain, width, needs_quotes = dialect.delimiter == "\t", 0, False
    as_plain = "so quotation marks are read as text, and each line is a row"
    merges, first = 0, ""
    try:
        for number, (line, cells, lines) in enumerate(_rows_with_their_lines(path, encoding, dialect)):
            if number <= dialect.header:
                width, needs_quotes = len(cells), lines[0].startswith('"')
            elif len(lines) > 1 or lines[0].count(dialect.delimiter) >= len(cells):
                if _look_like_rows(lines, dialect.delimiter, width):
                    merges, first = merges + 1, first or f"line {line}"
                else:
                    needs_quotes = True
    except csv.Error as error:  # where it cannot be plain, reading the rows will report it
        return (False, f"{error}, {as_plain}") if may_be_plain else (True, "")
    if not merges:
        return True, ""
    if may_be_plain and width > 1 and not needs_quotes:
        return False, f"{first}: a quoted cell would swallow others, {as_plain}"
    return True, (
        f"{first}: a quoted cell holds lines that look like rows, and is read as one cell ({merges:,} in all); "
        'if its quotation marks are part of the text, quote the cell and write each as ""'
    )


def _look_like_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """A line that starts with a tab is indented code, and only a program that quotes writes a doubled mark."""
    fitting = sum(line.count(delimiter) + 1 == width and line[0] != delimiter for line in lines)
    return 2 * fitting > len(lines) and not any('""' in line for line in lines)


def _rows_with_their_lines(
    path: Path, encoding: str, dialect: Dialect
) -> Iterator[tuple[int, list[str], list[str]]]:
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for line in all_lines(path, encoding):
            taken.extend([line] if line.strip(f" \t\n{dialect.delimiter}") else [])
            yield line

    for number, cells in rows_in(lines(), dialect):
        yield number, cells, taken or [""]
        taken.clear()
