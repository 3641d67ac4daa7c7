"""Whether a table's quotation marks enclose cells. Two stray ones would make one row of all the lines between."""

import csv
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nanobst.disk_cache import digest, remembered
from nanobst.errors import UserError, say
from nanobst.ingest.tables import Dialect, rows_in
from nanobst.ingest.text_files import all_lines

REMEMBERED_BYTES = 1 << 20  # a larger file is not gone through again at every start
AS_PLAIN = "so quotation marks are read as text, and each line is a row"
# A line's delimiters, those before a space as in prose, and whether one starts it as in code or ends it as in verse.
Shape = tuple[int, int, bool, bool]


def with_quoting(path: Path, encoding: str, dialect: Dialect) -> Dialect:
    """Decided from the whole file. Only in a tab-separated one can a quotation mark be a plain character."""
    quoted, stat = replace(dialect, quoted=True), path.stat()
    if stat.st_size > REMEMBERED_BYTES:
        stamp = digest(encoding, repr(quoted), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        name = f"quoting/{digest(str(path.absolute()))}.json"
        why_plain = remembered(name, lambda: _why_plain(path, encoding, quoted), stamp)
    else:
        why_plain = _why_plain(path, encoding, quoted)
    if why_plain:
        say(f"{path}, {why_plain}, {AS_PLAIN}")
    return replace(dialect, quoted=not why_plain)


def _why_plain(path: Path, encoding: str, dialect: Dialect) -> str:
    """Empty if cells are quoted. The marks are in doubt if most lines that they join have the shape of a row."""
    may_be_plain, width, joined = dialect.delimiter == "\t", 0, 0
    has_quoted_header = needs_quotes = False
    usual: set[Shape] = set()  # of the rows that take one line
    suspects: dict[int, Counter[Shape]] = {}  # by their first line

    try:
        for number, (line, cells, shapes, first, last) in enumerate(_shaped_rows(path, encoding, dialect)):
            if number <= dialect.header:
                width, has_quoted_header, usual = len(cells), '"' in first, set(shapes)
            elif shapes.total() == 1 and (len(cells) >= width or '"' not in first):
                usual.update(shapes)
                needs_quotes |= first.count(dialect.delimiter) >= len(cells)
            else:
                joined += shapes.total()
                ends = (_shape(end, dialect.delimiter) for end in (first, last))
                if all(width - 1 in (count, count - in_prose) for count, in_prose, *_ in ends):
                    suspects[line] = shapes
                needs_quotes |= line not in suspects or '"' in "".join(cells)
    except csv.Error as error:  # where it cannot be plain, reading the rows will report it
        return str(error) if may_be_plain else ""

    swallowed = {line: sum(own[shape] for shape in usual & own.keys()) for line, own in suspects.items()}
    if has_quoted_header or width == 1 or 2 * sum(swallowed.values()) <= joined:
        return ""
    cause = f"line {max(swallowed, key=swallowed.__getitem__)}: a quotation mark joins what look like rows"
    if may_be_plain and not needs_quotes:
        return cause
    raise UserError(
        f'{path}, {cause} into one cell; if it is part of the text, write it as "" inside a quoted cell, '
        'and if that is one cell, say so by quoting the header, as in "prompt"'
    )


def _shape(line: str, delimiter: str) -> Shape:
    return line.count(delimiter), line.count(delimiter + " "), line[0] == delimiter, line[-2:-1] == delimiter


def _shaped_rows(
    path: Path, encoding: str, dialect: Dialect
) -> Iterator[tuple[int, list[str], Counter[Shape], str, str]]:
    """Each row with its line's number, the shapes of its lines, and the first and the last of those."""
    shapes: Counter[Shape] = Counter()
    first = last = ""

    def lines() -> Iterator[str]:
        nonlocal first, last
        for line in all_lines(path, encoding):
            if line.strip(f" \t\n{dialect.delimiter}"):
                shapes[_shape(line, dialect.delimiter)] += 1
                first, last = first or line, line
            yield line

    for number, cells in rows_in(lines(), dialect, with_empty=True):
        if cells:
            yield number, cells, shapes, first or "\n", last or "\n"
        shapes, first, last = Counter(), "", ""
