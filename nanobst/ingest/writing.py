"""Raw files to a prepared folder: tokenize each split on all cores, then move what is held out to files of its own."""

import functools
import hashlib
import itertools
import json
import os
import shutil
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from nanobst._text import escaped
from nanobst.atomic import PARTIAL, publish, write_text
from nanobst.data import prepared
from nanobst.data.answers import document_opening, encode_row, opening
from nanobst.data.holdout import HASHED_BYTES, Fractions, document_hash, text_hash
from nanobst.data.prepared import ROW, SPLITS, as_items
from nanobst.errors import UserError, say
from nanobst.hardware import cores
from nanobst.ingest.examples import Example, omission
from nanobst.ingest.raw_file import Documents, RawFile, common_layout, examples_in
from nanobst.ingest.token_files import id_type
from nanobst.tokenizer.base import EOS, Tokenizer, well_formed
from nanobst.tokenizer.chat import ChatRow, chat_row, default_chat_text, for_chats
from nanobst.tokenizer.kinds import CharTokenizer, JsonTokenizer
from nanobst.tokenizer.turns import REASONING
from nanobst.tokenizer.vocabularies import bpe_size, train_bpe

In = TypeVar("In")
Out = TypeVar("Out")
RawSplits = dict[str, list[RawFile]]
SUFFIXES = (".bin", ".rows", ".scored", ".texts", ".keys")
FILE_NAMES = (*(split + suffix for split in SPLITS for suffix in SUFFIXES), "meta.json")
WRITTEN_ROW = np.dtype([("answer", "i4"), ("length", "i4"), ("text_bytes", "i4"), ("hash", "u8")])
BPE_TRAINING_CHARS = 100_000_000
ROWS_AT_ONCE, COPIED_BYTES = 256, 1 << 20
MAX_READINGS = 4  # sets of fields that are described to the user


def learn_tokenizer(name: str, files: Sequence[RawFile]) -> Tokenizer:
    """`bpe:N` learns from the start of the first files, and `char` takes the characters of all."""

    def texts() -> Iterator[str]:
        for file in files:
            if file.layout == "text":
                yield from (text for chunk in Documents([file]) for text in chunk.split(EOS))
                continue
            for row in examples_in(file):
                yield default_chat_text(row.messages, row.tools) if row.messages else row.prompt
                yield from row.answers

    def first_texts(room: int) -> Iterator[str]:
        for text in texts():
            yield well_formed(text)
            if (room := room - len(text)) <= 0:
                return

    say(f"learning the vocabulary of {_name_of(files)}")
    if name.startswith("bpe:"):
        return JsonTokenizer(train_bpe(first_texts(BPE_TRAINING_CHARS), bpe_size(name)), EOS, name)
    chars = set(itertools.chain.from_iterable(texts()))
    return CharTokenizer("".join(sorted({well_formed(char) for char in chars})))


def prepare(files: RawSplits, folder: Path, tokenizer: Tokenizer, held: Fractions, stamp: str = "") -> None:
    """Write `folder`, whose lock the caller holds. The fractions `held` come out of the training files."""
    everything = [file for own in files.values() for file in own]
    layout, has_chats = common_layout(everything), any(file.has_chats for file in everything)
    if layout == "rows" and tokenizer.eos_id < 0:
        raise UserError("prompt/answer rows end in an EOS, and this model has none; start from another")
    tokenizer, dtype = for_chats(tokenizer) if has_chats else tokenizer, id_type(tokenizer.plain_size)
    staging, tally, omitted = folder / PARTIAL, Counter[str](), list[str]()
    shutil.rmtree(staging, ignore_errors=True)  # what a killed run left
    staging.mkdir(parents=True)
    try:
        for split, own in files.items():
            say(f"tokenizing {_name_of(own)}")
            path, fractions = staging / f"{split}.bin", held if split == "train" else Fractions()
            if layout == "text":
                _split_text(path, _write_text(own, path, tokenizer, tally), tokenizer, fractions)
            else:
                rows = np.fromiter(_write_rows(own, path, tokenizer, tally, omitted), WRITTEN_ROW)
                _split_rows(path, rows, dtype, fractions)
        paths = [path for split in SPLITS if (path := staging / f"{split}.bin").exists()]
        meta = {
            "format": prepared.FORMAT,
            "format_version": prepared.CHATS_FORMAT_VERSION if has_chats else prepared.FORMAT_VERSION,
            "layout": layout,
            "dtype": dtype.name,
            "vocab_size": tokenizer.plain_size,
            "eos_id": tokenizer.eos_id,
            "splits": {path.stem: _seal(path, dtype) for path in paths},
            "input": stamp,
            "read": how_files_are_read(files),
            "omitted": omitted,
            "has_chats": has_chats,
            # One stray </s> in a large corpus is no reason to let all documents see each other.
            "holds_eos": has_chats or 2 * tally["inner_eos"] > tally["documents"],
            "several_answers": tally["several_answers"],
        }
        prefix = [token for token in np.fromfile(paths[0], dtype, 1).tolist() if token == tokenizer.eos_id]
        if layout == "rows" or document_opening(tokenizer):
            meta["opening"] = prefix = opening(tokenizer)
        meta["tokenizer"] = tokenizer.state() | {"fim": False, "prompt_prefix": prefix}
        write_text(staging / "meta.json", json.dumps(meta, indent=1) + "\n")

        for name in FILE_NAMES:  # train.bin leaves first and comes last, so no mix of old and new loads
            (folder / name).unlink(missing_ok=True)
        for name in reversed(FILE_NAMES):
            if (staging / name).exists():
                publish(staging / name, folder / name)
    except OSError as error:
        error.filename = error.filename or str(folder)
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write_text(files: list[RawFile], path: Path, tokenizer: Tokenizer, tally: Counter[str]) -> np.ndarray:
    """Write an EOS and then the document, for each, and return their items. A single text starts after its EOS."""
    dtype, documents, found = id_type(tokenizer.plain_size), Documents(files), []
    # In plain text the model's own EOS, such as </s>, parts documents. In a record it is part of one.
    encode = functools.partial(_encode_chunk, tokenizer, all(file.choice for file in files))
    with open(path, "wb") as out:
        for ids, own in _on_all_cores(encode, enumerate(documents)):
            found.append(as_items(own["start"] + out.tell() // dtype.itemsize, own["hash"]))
            tally["documents"] += len(own)
            tally["inner_eos"] += int(np.count_nonzero(ids == tokenizer.eos_id)) - len(own)
            out.write(ids.data)
        count = out.tell() // dtype.itemsize
    if count <= 1:
        raise UserError(f"there is no text in {_name_of(files)}; check the path")
    items = as_items([1], [0]) if documents.single_text or tokenizer.eos_id < 0 else np.concatenate(found)
    lengths = np.minimum(np.diff(items["start"], append=count), 2 * HASHED_BYTES)
    for n in np.flatnonzero(items["hash"] == 0):  # the last one of each chunk
        ids = np.fromfile(path, dtype, lengths[n], offset=items["start"][n] * dtype.itemsize)
        items["hash"][n] = document_hash(ids, tokenizer)
    return items


def _encode_chunk(
    tokenizer: Tokenizer, by_record: bool, numbered: tuple[int, str]
) -> tuple[np.ndarray, np.ndarray]:
    """Its ids, and the documents that start in it. The last may go on, so its hash is left at 0."""
    (number, chunk), eos, bos = numbered, tokenizer.eos_id, document_opening(tokenizer)
    text = chunk if number else chunk.removeprefix(EOS)
    ids = tokenizer.encode_array(text if eos >= 0 else text.replace(EOS, "\n"), continued=number > 0)
    starts = np.flatnonzero(ids == eos)
    if by_record and len(starts) > text.count(EOS):  # some documents spell the model's own EOS
        alone = [tokenizer.encode_array(own, number > 0 and not n) for n, own in enumerate(text.split(EOS))]
        alone = [np.append(eos, own[:-1] if own[-1:].tolist() == [eos] else own) for own in alone]
        ids, starts = np.concatenate(alone)[1:], np.cumsum([len(own) for own in alone])[:-1] - 1
    if not number:  # a slot for the first EOS, as a marker may come only at the very end
        ids, starts = np.append(max(eos, 0), ids), np.append(0, starts + 1)
    if bos:
        lacks = np.append(ids, bos[0])[starts + 1] != bos[0]
        ids = np.insert(ids, np.repeat(starts[lacks] + 1, len(bos)), bos * np.count_nonzero(lacks))
        starts = starts + len(bos) * (lacks.cumsum() - lacks)
    whole: list[Any]
    if tokenizer.kind in ("char", "byte", "tiktoken"):  # they lose nothing, so decoding can be spared
        whole = [well_formed(own).encode() for own in chunk.split(EOS)[1 : len(starts)]]
    else:
        whole = np.split(ids, starts)[1:-1]
    hashes = [document_hash(document, tokenizer) for document in whole] + [0]
    return ids.astype(id_type(tokenizer.plain_size)), as_items(starts, hashes[: len(starts)])


def _split_text(path: Path, documents: np.ndarray, tokenizer: Tokenizer, fractions: Fractions) -> None:
    """By document if there are enough of them, and else by position. Each split of documents ends in an EOS."""
    dtype, first = id_type(tokenizer.plain_size), int(documents["start"][0])
    count, is_single = path.stat().st_size // dtype.itemsize, first > 0
    lengths = np.diff(documents["start"], append=count)
    used = [n for n, fraction in enumerate((1, fractions.val, fractions.test)) if fraction]
    if not is_single and (splits := fractions.assign(documents["hash"], lengths)) is not None:
        ended, masks = used, {n: splits == n for n in used}
        items = {n: as_items(_starts(lengths[own]), documents["hash"][own]) for n, own in masks.items()}
    else:
        if not is_single:
            say("the documents are too few or too uneven to split by document, so the tail is held out")
        edges = first + np.array([0, *fractions.tail(count - first), count - first])
        lengths, splits, ended = np.diff(edges), np.arange(3), [] if is_single else used[-1:]
        items = {n: prepared.items_between(documents, *edges[n : n + 2]) for n in used}

    eos = np.array([max(tokenizer.eos_id, 0)], dtype).tobytes()
    never_first = eos if document_opening(tokenizer) else b""  # a BOS opens the split instead
    _deal_out(path, lengths * dtype.itemsize, splits, first * dtype.itemsize, never_first)
    for n in used:
        with open(_path_for(path, n), "ab") as file:
            lost = lengths[splits == n].sum() - file.tell() // dtype.itemsize
            file.write(eos if n in ended else b"")
        items[n]["start"][items[n]["start"] > 0] -= lost
        _path_for(path, n).with_suffix(".keys").write_bytes(items[n].tobytes())


def _write_rows(
    files: list[RawFile], path: Path, tokenizer: Tokenizer, tally: Counter[str], omitted: list[str]
) -> Iterator[tuple[int, int, int, int]]:
    """Write each row's ids, and beside them its texts and a chat's scored flags. Yields a WRITTEN_ROW for each."""
    dtype, are_graphs = id_type(tokenizer.plain_size), files[0].format == "graphs"
    has_chats, notes = any(file.has_chats for file in files), Counter[str]()
    examples = itertools.chain.from_iterable(map(examples_in, files))
    batches = iter(lambda: list(itertools.islice(examples, ROWS_AT_ONCE)), [])

    def encode(batch: list[Example]) -> list[tuple[Example, ChatRow]]:
        return [(example, _encode_example(example, tokenizer, are_graphs)) for example in batch]

    with ExitStack() as stack:
        suffixes = [".bin"] + [".scored"] * has_chats + [".texts"] * (not are_graphs)
        out = {suffix: stack.enter_context(open(path.with_suffix(suffix), "wb")) for suffix in suffixes}
        for example, (ids, scored, lost) in itertools.chain.from_iterable(_on_all_cores(encode, batches)):
            is_kept, note = omission(example, lost)
            notes[note] += 1
            if is_kept:
                texts = json.dumps([example.prompt, *example.answers]).encode() + b"\n"
                data = {".bin": np.array(ids, dtype).tobytes(), ".scored": bytes(scored), ".texts": texts}
                for suffix, file in out.items():
                    file.write(data[suffix])
                tally["several_answers"] += len(example.answers) > 1
                tally["inner_eos"] += tokenizer.eos_id in ids[1:-1]
                yield scored.index(True), len(ids), len(texts), text_hash(example.key)
    lines = [f"{count:,} of {notes.total():,} {note}" for note, count in notes.items() if note]
    if not path.stat().st_size:
        raise UserError(f"{_name_of(files)} has nothing left to learn: {'; '.join(lines[:1])}")
    omitted += [f"{Path(_name_of(files)).name}: {line}" for line in lines]


def _encode_example(example: Example, tokenizer: Tokenizer, is_graph: bool) -> ChatRow:
    if example.unwanted:
        return ChatRow([], [], set())
    if example.messages:
        ids, scored, lost = chat_row(tokenizer, example.messages, example.tools)
        if not (any(scored[1:]) or lost - {REASONING}):
            raise UserError(f"the chat template writes no answer to {example.prompt!r:.60}; check the roles")
        return ChatRow(ids, [False, *scored[1:]], lost)
    if is_graph or tokenizer.conventions.answers_apart:
        asked = ([] if is_graph else [tokenizer.eos_id]) + tokenizer.encode(example.prompt)
        answered = tokenizer.encode_array(example.answers[0], continued=bool(example.prompt)).tolist()
        ids, start = [*asked, *answered, tokenizer.eos_id], len(asked)
    else:
        ids, start = encode_row(tokenizer, example.prompt, example.answers[0])
    return ChatRow(ids, [False] * start + [True] * (len(ids) - start), set())


def _split_rows(path: Path, rows: np.ndarray, dtype: np.dtype, fractions: Fractions) -> None:
    """Rows with the same prompt have the same hash, and so stay together."""
    if (splits := fractions.assign(rows["hash"])) is None:
        raise UserError(
            f"{len(np.unique(rows['hash']))} different prompts are too few to split; add rows with other prompts, "
            "or move the turns that all chats open with into a system prompt"
        )
    sizes = {".bin": rows["length"] * dtype.itemsize, ".scored": rows["length"], ".texts": rows["text_bytes"]}
    for each in filter(Path.exists, map(path.with_suffix, sizes)):
        _deal_out(each, sizes[each.suffix], splits)
    for n in np.unique(splits):
        own = rows[splits == n]
        index = np.rec.fromarrays([_starts(own["length"]), own["answer"], own["length"]], dtype=ROW)
        _path_for(path, n).with_suffix(".rows").write_bytes(index.tobytes())
        _path_for(path, n).with_suffix(".keys").write_bytes(as_items(index["start"], own["hash"]).tobytes())


def _starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum(dtype=np.int64) - lengths


def _on_all_cores(work: Callable[[In], Out], items: Iterable[In]) -> Iterator[Out]:
    """`map` on threads, as the tokenizers let go of the GIL. It reads only a few items ahead."""
    with ThreadPoolExecutor(cores()) as pool:
        running: deque[Future[Out]] = deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > 2 * cores():
                yield running.popleft().result()
        yield from (future.result() for future in running)


def _path_for(path: Path, split: int) -> Path:
    """What is not held out stays under the file's own name."""
    return path.with_stem(SPLITS[split]) if split else path


def _deal_out(
    path: Path, sizes: np.ndarray, splits: np.ndarray, start: int = 0, never_first: bytes = b""
) -> None:
    """From byte `start` on, `path` holds items of these `sizes`. Move each to the file of its split.

    What stays is packed in place, behind the reader, so no second copy needs disk space.
    """
    runs = np.flatnonzero(np.diff(splits, prepend=-1))  # neighbours in one split move together
    run_sizes = np.add.reduceat(sizes, runs, dtype=int)
    with open(path, "rb") as source, ExitStack() as stack:
        files: dict[int, BinaryIO] = {0: stack.enter_context(open(path, "r+b"))}
        source.seek(start)
        for split, size in zip(splits[runs].tolist(), run_sizes.tolist(), strict=True):
            for at in range(0, size, COPIED_BYTES):
                if split not in files:
                    files[split] = stack.enter_context(open(_path_for(path, split), "wb"))
                data = source.read(min(size - at, COPIED_BYTES))
                files[split].write(data if files[split].tell() else data.removeprefix(never_first))
        files[0].truncate()


def _seal(path: Path, dtype: np.dtype) -> dict[str, Any]:
    """Make a split's files durable, and return its entry in meta.json."""
    checksum, facts = hashlib.sha256(), dict[str, Any]()
    for each in filter(Path.exists, map(path.with_suffix, SUFFIXES)):
        with open(each, "r+b") as file:
            if each.suffix not in (".texts", ".keys"):  # they change nothing that is trained on
                hashlib.file_digest(file, lambda: checksum)
            os.fsync(file.fileno())
        counted = {".bin": ("tokens", dtype.itemsize), ".rows": ("rows", ROW.itemsize)}
        name, unit = counted.get(each.suffix, (f"{each.suffix[1:]}_bytes", 1))
        facts[name] = each.stat().st_size // unit
    return facts | {"sha256": checksum.hexdigest()}


def how_files_are_read(files: RawSplits) -> list[str]:
    def some(names: list[str]) -> str:
        return escaped(", ".join(names[:3])) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")

    readings: dict[str, list[str]] = {}
    for file in itertools.chain(*files.values()):
        readings.setdefault(str(file), []).append(file.path.name)
    lines = [f"{some(names)}: {reading}" for reading, names in readings.items()]
    if len(lines) > MAX_READINGS:
        lines[MAX_READINGS:] = [f"and {len(lines) - MAX_READINGS} more sets of fields"]
    if len(files) > 1:
        root = os.path.commonpath([file.path.parent for own in files.values() for file in own])
        names = {split: [str(file.path.relative_to(root)) for file in own] for split, own in files.items()}
        lines.append("; ".join(f"{split} is {some(own)}" for split, own in names.items()))
    return lines


def _name_of(files: Sequence[RawFile]) -> str:
    return os.path.commonpath([file.path for file in files])
