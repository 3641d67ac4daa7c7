"""Tokenize the files of one split into one file, streaming on all cores."""

import itertools
import json
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np

from nanobst.data import prepared
from nanobst.data.contents import key_of
from nanobst.data.row_ids import document_opening, encode_row
from nanobst.data.token_files import id_type
from nanobst.errors import UserError
from nanobst.ingest import records
from nanobst.ingest.examples import Example
from nanobst.ingest.omissions import Omissions
from nanobst.ingest.raw_file import RawFile
from nanobst.ingest.text_files import OnRead
from nanobst.tokenizer.base import EOS
from nanobst.tokenizer.chat import ChatRow, chat_row
from nanobst.tokenizer.kinds import Tokenizer
from nanobst.tokenizer.turns import EMPTIED

In = TypeVar("In")
Out = TypeVar("Out")
ROWS_AT_ONCE = 256


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def write_text(
    files: list[RawFile], path: Path, tokenizer: Tokenizer, progress: OnRead, tally: Counter[str]
) -> np.ndarray | None:
    """Write an EOS and then the document, for each. Returns the places of those EOS, or None for a single text."""
    dtype, documents, eos = (
        id_type(tokenizer.plain_size),
        records.Documents(files, progress),
        tokenizer.eos_id,
    )
    bos = document_opening(tokenizer)
    # In plain text the model's own EOS, such as </s>, parts documents. In a record it is part of one.
    by_record = all(file.fields for file in files)

    def encode(numbered: tuple[int, str]) -> tuple[np.ndarray, np.ndarray]:
        number, chunk = numbered
        chunk = chunk if number else chunk.removeprefix(EOS)
        chunk = chunk if eos >= 0 else chunk.replace(EOS, "\n")
        with _blaming(files):
            ids = tokenizer.encode_array(chunk, continued=number > 0)
        starts = np.flatnonzero(ids == eos)
        if by_record and len(starts) > chunk.count(EOS):
            ids, starts = _each_document_alone(tokenizer, chunk, continued=number > 0)
        if not number:  # a slot for the first EOS, as a marker may come only at the very end
            ids, starts = np.append(max(eos, 0), ids), np.append(0, starts + 1)
        if bos:
            lacks = np.append(ids, bos[0])[starts + 1] != bos[0]
            ids = np.insert(ids, np.repeat(starts[lacks] + 1, len(bos)), bos * np.count_nonzero(lacks))
            starts = starts + len(bos) * (lacks.cumsum() - lacks)
        return ids.astype(dtype), starts

    places = [np.empty(0, np.int64)]
    with open(path, "wb") as out:
        for ids, starts in _on_all_cores(encode, enumerate(documents)):
            places.append(starts + out.tell() // dtype.itemsize)
            tally.update(documents=len(starts), inner_eos=int(np.count_nonzero(ids == eos)) - len(starts))
            out.write(ids.data)
    return None if documents.single_text or eos < 0 else np.concatenate(places)


def _each_document_alone(tokenizer: Tokenizer, chunk: str, continued: bool) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and the places of the EOS between documents. One that spells its own last EOS gets no second."""
    ids: list[int] = []
    starts = []
    for number, text in enumerate(chunk.split(EOS)):
        own = tokenizer.encode_array(text, continued and not number).tolist()
        if number:
            starts.append(len(ids))
        ids += [tokenizer.eos_id] * bool(number) + (own[:-1] if own[-1:] == [tokenizer.eos_id] else own)
    return np.array(ids, np.int64), np.array(starts, np.int64)


def write_rows(
    files: list[RawFile],
    path: Path,
    tokenizer: Tokenizer,
    progress: OnRead,
    tally: Counter[str],
    omissions: Omissions,
) -> tuple[np.ndarray, np.ndarray]:
    """Write each row's ids, and beside them its texts and a chat's scored flags. Returns their index and keys."""
    dtype, eos = id_type(tokenizer.plain_size), tokenizer.eos_id
    has_chats = any(file.has_chats for file in files)
    in_halves = files[0].line_format or tokenizer.conventions.answers_apart
    first = [] if files[0].line_format else [eos]

    def row(example: Example) -> ChatRow:
        if example.unwanted:
            return ChatRow([], [], set())
        if example.messages:
            ids, scored, lost = chat_row(tokenizer, example.messages, example.tools)
            if not (any(scored[1:]) or EMPTIED in lost):
                raise UserError(
                    f"the chat template writes no answer to {example.prompt!r:.60}; check the roles"
                )
            return ChatRow(ids, [False, *scored[1:]], lost)
        if in_halves:
            asked = first + tokenizer.encode(example.prompt)
            answered = tokenizer.encode_array(example.answers[0], continued=bool(example.prompt)).tolist()
            ids, start = [*asked, *answered, eos], len(asked)
        else:
            ids, start = encode_row(tokenizer, example.prompt, example.answers[0])
        return ChatRow(ids, [False] * start + [True] * (len(ids) - start), set())

    def encode(batch: list[Example]) -> list[tuple[Example, ChatRow]]:
        with _blaming(files):
            return [(example, row(example)) for example in batch]

    examples = records.examples(files, progress)
    batches = iter(lambda: list(itertools.islice(examples, ROWS_AT_ONCE)), [])
    indexes, keys = [np.empty(0, prepared.ROW)], bytearray()
    with ExitStack() as stack:
        out = stack.enter_context(open(path, "wb"))
        flags = stack.enter_context(open(path.with_suffix(".scored"), "wb")) if has_chats else None
        texts = None if files[0].line_format else stack.enter_context(open(path.with_suffix(".texts"), "wb"))
        for batch in _on_all_cores(encode, batches):
            kept = [(example, one) for example, one in batch if omissions.admit(example, one.lost)]
            out.write(np.fromiter(itertools.chain.from_iterable(one.ids for _, one in kept), dtype).data)
            indexes.append(
                np.array([(0, one.scored.index(True), len(one.ids)) for _, one in kept], prepared.ROW)
            )
            for example, (ids, scored, _) in kept:
                keys += key_of(example.key).to_bytes(8, "little")
                if flags:
                    flags.write(bytes(scored))
                if texts:
                    texts.write(json.dumps([example.prompt, *example.answers]).encode() + b"\n")
                    tally["several_answers"] += len(example.answers) > 1
                    tally["inner_eos"] += eos in ids[1:-1]
    if not keys and (reasons := omissions.lines()):
        raise UserError(f"{name_of(files)} has nothing left to learn: {reasons[0]}")
    return np.concatenate(indexes), np.frombuffer(keys, "<u8")


def name_of(files: list[RawFile]) -> str:
    return os.path.commonpath([file.path for file in files])


@contextmanager
def _blaming(files: list[RawFile]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{name_of(files)}: {error}") from None


def _on_all_cores(work: Callable[[In], Out], items: Iterable[In]) -> Iterator[Out]:
    """`map` on threads, as the tokenizers let go of the GIL. It reads only a few items ahead."""
    with ThreadPoolExecutor(cores()) as pool:
        running: deque[Future[Out]] = deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > 2 * cores():
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
