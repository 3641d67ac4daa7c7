"""Raw files as one stream of documents, or as examples. Memory does not grow with a file's size."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from nanobst.errors import UserError
from nanobst.ingest import fields
from nanobst.ingest.examples import Example, example_of, text_of
from nanobst.ingest.raw_file import RawFile, records_in
from nanobst.ingest.text_files import BLOCK_BYTES, OnRead, numbered_lines, text_blocks
from nanobst.tokenizer.base import EOS

PIECE_CHARS = BLOCK_BYTES
Taken = TypeVar("Taken")


def examples(files: Iterable[RawFile], progress: OnRead = int) -> Iterator[Example]:
    for file in files:
        if lines := file.line_format:
            for number, line in numbered_lines(file.path, file.encoding, progress):
                if not (row := lines.parse(line)):
                    raise UserError(
                        f"{file.path}, line {number}: this is not a {lines.noun}; write it as {lines.example}"
                    )
                yield Example(row[0], [row[1]], lines.key(row[0]))
        elif file.fields:
            yield from _taken(file, progress, example_of)


def _taken(
    file: RawFile, progress: OnRead, take: Callable[[fields.Record, fields.Choice], Taken]
) -> Iterator[Taken]:
    choice = file.choice or fields.named(file.fields)
    for where, record in records_in(file, progress):
        try:
            taken = take(record, choice)
            fields.require_no_surprise(record, choice)
        except (UserError, RecursionError, ValueError) as error:  # JSON may be too deep, or a number too long
            raise UserError(f"{file.path}, {where}: {error}; fix the row, or pass --text_field") from None
        yield taken


class Documents:
    """Chunks of text that add up to EOS + document for each document, cut where tokenizers cut anyway."""

    def __init__(self, files: Sequence[RawFile], progress: OnRead = int) -> None:
        self.files, self.progress = files, progress
        self.single_text = len(files) == 1 and files[0].format == "plain"  # until a marker turns up

    def __iter__(self) -> Iterator[str]:
        chunk: list[str] = []
        length = 0
        for file in self.files:
            for piece in self._plain(file) if file.format == "plain" else self._from_records(file):
                if length >= PIECE_CHARS:
                    yield "".join(chunk)
                    chunk, length = [], 0
                chunk.append(piece)
                length += len(piece)
        if chunk:
            yield "".join(chunk)

    def _from_records(self, file: RawFile) -> Iterator[str]:
        for whole in _taken(file, self.progress, text_of):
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

        for block in text_blocks(file.path, file.encoding, self.progress):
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
