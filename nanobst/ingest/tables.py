"""CSV and TSV as spreadsheets save them: any delimiter, titles above the header, empty rows and columns."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nanobst.errors import UserError
from nanobst.ingest.chats import is_chat
from nanobst.ingest.fields import (
    ABOUT_THE_ROW,
    ANSWER_FIELDS,
    PROMPT_FIELDS,
    PUZZLE_FIELDS,
    USUAL_FIELDS,
    Record,
    listed,
    plain,
)
from nanobst.ingest.text_files import MAX_LINE_CHARS, OnRead, all_lines

SUFFIXES = (".csv", ".tsv", ".tab")
DELIMITERS = ",\t;|"
SAMPLE_LINES, SAMPLE_CHARS = 200, 1 << 24
MAX_TITLE_ROWS = 20
MAX_ROW_BREAKS = 1_000_000  # delimiters and line ends, so that an unclosed quotation mark is soon found


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool  # False for tab-separated files in which a quotation mark is only a character
    padded: bool = False  # a space follows each delimiter
    header: int = 0  # rows before it, not counting the empty ones


def starts_with_a_header(line: str, asked: Sequence[str]) -> bool:
    """For a table under another name, as Excel's "Unicode text" is a .txt. `asked` are names that the user gave."""
    names = {plain(name).strip('"') for name in re.split("[,;\t]", line)}
    has_asked = asked and names.issuperset(map(plain, asked))
    return bool(has_asked or (names & set(PROMPT_FIELDS) and names & set(ANSWER_FIELDS)))


def find_dialect(path: Path, encoding: str, asked: Sequence[str], tabs_first: bool) -> Dialect:
    """The one under which the first lines have a header with known names, and rows that fit it."""
    lines, room = [], SAMPLE_CHARS
    for line in itertools.islice(all_lines(path, encoding), SAMPLE_LINES):
        lines.append(line[:room])
        if (room := room - len(line)) <= 0:
            break
    is_cut = len(lines) == SAMPLE_LINES or room <= 0
    known = {*USUAL_FIELDS, *map(plain, asked)}
    delimiters = sorted(DELIMITERS, key=lambda each: each != "\t") if tabs_first else DELIMITERS
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):
        delimiters = stated[1]

    def judged(delimiter: str, quoted: bool) -> tuple[tuple[float, ...], Dialect]:
        rows, is_valid = [], True
        try:
            for _, cells in rows_in(lines, Dialect(delimiter, quoted)):
                rows.append(cells)
        except csv.Error as error:
            is_valid = "end of data" in str(error) and is_cut  # the sample ends in a cell
        if not rows:  # if this is the header's delimiter, reading the table will say what is wrong with it
            first = "".join(lines[:1]).split(delimiter, SAMPLE_LINES)
            return (len(known.intersection(map(plain, first))), 0, 0, 0), Dialect(delimiter, quoted)
        filled = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
        names = [sum(plain(cell).strip('"') in known for cell in cells) for cells in rows[:MAX_TITLE_ROWS]]
        # A title fills fewer cells than the rows below it do.
        is_wide = sum(count > 1 for count in filled) > len(filled) / 2
        top = [n for n, count in enumerate(filled[:MAX_TITLE_ROWS]) if count > is_wide] or [0]
        header = next((n for n in top if names[n] and (n == top[0] or names[n] > is_wide)), top[0])
        fitting = sum(len(cells) == len(rows[header]) for cells in rows[header:]) / len(rows[header:])
        padded = len(rows[header]) > 1 and all(name[:1] == " " != name[1:2] for name in rows[header][1:])
        merit = (names[header], len(rows[header]) > 1 and is_wide, quoted and is_valid, fitting)
        return merit, Dialect(delimiter, quoted, padded, header)

    def best_with(delimiter: str) -> tuple[tuple[float, ...], Dialect]:
        merit, dialect = judged(delimiter, True)
        return judged(delimiter, False) if delimiter == "\t" and not merit[2] else (merit, dialect)

    return max(map(best_with, delimiters), key=lambda pair: pair[0])[1]


def is_a_name(cell: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d]\w*([ .-]\w+)?", cell))


def require_known_column(path: Path, record: Record, asked: Sequence[str]) -> None:
    """`record` is the first row under the header, and `asked` are the names that the user gave."""
    names = [name for name in record if not re.fullmatch(r"column \d+", name)]
    known = {*USUAL_FIELDS, *itertools.chain(*PUZZLE_FIELDS), *map(plain, asked)}
    if names[1:] and not any(
        plain(name) in known or _is_usual(name) or is_chat(record[name]) for name in names
    ):
        raise UserError(
            f"{path} starts with {listed(names)}, so its header seems to be missing; add a first line such as "
            "prompt,answer, or if that is the header, pass --text_field=NAME or --text_field=PROMPT,ANSWER"
        )


def _is_usual(name: str) -> bool:
    words = plain(name).split()
    return is_a_name(name) and bool(set(words) & set(USUAL_FIELDS) or ABOUT_THE_ROW.fullmatch(plain(name)))


def check_header(path: Path, name: str, fix: str, below: Sequence[str] = ()) -> None:
    """For a column that was not asked for by name. An unknown word heads it only if the cells `below` are no words."""
    stands_out = is_a_name(name) and " " not in name and 10 * sum(map(is_a_name, below)) < len(below)
    if not (_is_usual(name) or stands_out):
        raise UserError(f"{path} starts with {name!r:.40}, so its header seems to be missing; {fix}")


def table_rows(
    path: Path, encoding: str, dialect: Dialect, progress: OnRead
) -> Iterator[tuple[str, dict[str, str]]]:
    rows = itertools.islice(rows_in(all_lines(path, encoding, progress), dialect), dialect.header, None)
    try:
        _, header = next(rows, (0, []))
        names = [name.strip() or f"column {n}" for n, name in enumerate(header, 1)]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise UserError(
                f"{path}: two columns are named {repeated[0]!r:.30}; give each its own name, "
                "or add a header if it is missing"
            )
        unnamed = {name for name, cell in zip(names, header, strict=True) if not cell.strip()}
        for line, cells in rows:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise UserError(
                    f"{path}, line {line}: {len(cells)} cells are under the header {listed(names)}; "
                    f"put a cell that holds {dialect.delimiter!r} in double quotes"
                )
            if cells != header:  # joined files repeat it
                record = dict(zip(names, cells, strict=False))
                yield f"line {line}", {k: v for k, v in record.items() if v or k not in unnamed}
    except csv.Error as error:
        raise UserError(f'{path}, {error}; quote whole cells, and write a " inside one as ""') from None


def rows_in(
    lines: Iterable[str], dialect: Dialect, with_empty: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The rows, each with its first line's number. An empty one has no cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    line, breaks = 1, 0

    def counted(text: str) -> str:
        nonlocal breaks
        if (breaks := breaks + 1 + text.count(dialect.delimiter)) > MAX_ROW_BREAKS:
            raise csv.Error(f"a row has over {MAX_ROW_BREAKS:,} delimiters and lines, which needs JSON Lines")
        return text

    reader = csv.reader(
        map(counted, lines),
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.padded,
        strict=True,
    )
    try:
        for cells in reader:
            if "".join(cells).strip() and not (line == 1 and cells[0].startswith("sep=")):
                yield line, cells
            elif with_empty:
                yield line, []
            line, breaks = reader.line_num + 1, 0
    except csv.Error as error:
        raise csv.Error(f"line {line}: bad quoting ({error})") from None
