"""Raw files to a prepared folder: tokenize each split on all cores, then move what is held out to files of its own."""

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
from nanobst.data import holdout, prepared
from nanobst.data.answers import document_opening, encode_row, opening
from nanobst.data.holdout import Fractions, document_hash, text_hash
from nanobst.data.prepared import ROW, SPLITS, as_items
from nanobst.errors import UserError, say
from nanobst.ingest.examples import Example, Omissions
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
BPE_TRAINING_CHARS = 100_000_000
ROWS_AT_ONCE, COPIED_BYTES, MAX_READINGS = 256, 1 << 20, 4


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def learn_tokenizer(name: str, files: Sequence[RawFile]) -> Tokenizer:
    """`bpe:N` learns from the start of the first files, and `char` takes the characters of all."""

    def texts() -> Iterator[str]:
        for file in files:
            for chunk in Documents([file]) if file.layout == "text" else ():
                yield from chunk.split(EOS)
            for row in examples_in(file) if file.layout != "text" else ():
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


def prepare(
    files: RawSplits, folder: Path, tokenizer: Tokenizer, fractions: Fractions, stamp: str = ""
) -> None:
    """Write `folder`, whose lock the caller holds. `fractions` are taken out of the training files."""
    everything = [file for own in files.values() for file in own]
    layout, has_chats = common_layout(everything), any(file.has_chats for file in everything)
    if layout == "rows" and tokenizer.eos_id < 0:
        raise UserError("prompt/answer rows end in an EOS, and this model has none; start from another")
    tokenizer, dtype = for_chats(tokenizer) if has_chats else tokenizer, id_type(tokenizer.plain_size)
    staging, tally, omitted = folder / PARTIAL, Counter[str](), []
    shutil.rmtree(staging, ignore_errors=True)  # what a killed run left
    staging.mkdir(parents=True)
    try:
        for split, own in files.items():
            say(f"tokenizing {_name_of(own)}")
            path, own_fractions = staging / f"{split}.bin", fractions if split == "train" else Fractions()
            if layout == "text":
                _write_text(own, path, tokenizer, own_fractions, tally)
            else:
                lines = _write_rows(own, path, tokenizer, own_fractions, tally)
                omitted += [f"{Path(_name_of(own)).name}: {line}" for line in lines]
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


def _write_text(
    files: list[RawFile], path: Path, tokenizer: Tokenizer, fractions: Fractions, tally: Counter[str]
) -> None:
    """Write an EOS and then the document, for each. A single text loses that EOS again."""
    dtype, documents, eos = id_type(tokenizer.plain_size), Documents(files), tokenizer.eos_id
    # In plain text the model's own EOS, such as </s>, parts documents. In a record it is part of one.
    by_record, found = all(file.choice for file in files), [np.empty(0, prepared.ITEM)]
    with open(path, "wb") as out:
        encoded = _on_all_cores(
            lambda each: _encode_chunk(*each, tokenizer, by_record), enumerate(documents), files
        )
        for ids, items in encoded:
            found.append(as_items(items["start"] + out.tell() // dtype.itemsize, items["hash"]))
            tally.update(documents=len(items), inner_eos=int(np.count_nonzero(ids == eos)) - len(items))
            out.write(ids.data)
        count = out.tell() // dtype.itemsize
    if count <= 1:
        raise UserError(f"there is no text in {_name_of(files)}; check the path")
    is_single = documents.single_text or eos < 0
    items = as_items([1], [0]) if is_single else np.concatenate(found)
    lengths = np.diff(items["start"], append=count)
    for n in np.flatnonzero(items["hash"] == 0).tolist():  # the last one of each chunk
        size, offset = min(lengths[n], 2 * holdout.HASHED_BYTES), items["start"][n] * dtype.itemsize
        items["hash"][n] = document_hash(np.fromfile(path, dtype, size, offset=offset), tokenizer)

    used = [n for n, fraction in enumerate((1, fractions.val, fractions.test)) if fraction]
    if not is_single and (splits := fractions.assign(items["hash"], lengths)) is not None:
        own_lengths, ended = {n: lengths[splits == n] for n in used}, used
        own = {
            n: as_items(each.cumsum() - each, items["hash"][splits == n]) for n, each in own_lengths.items()
        }
    else:
        if not is_single:
            say("the documents are too few or too uneven to split by document, so the tail is held out")
        edges = is_single + np.array([0, *fractions.tail(count - is_single), count - is_single])
        lengths, splits, ended = np.diff(edges), np.arange(3), [] if is_single else used[-1:]
        own = {n: prepared.items_between(items, *edges[n : n + 2]) for n in used}
    eos_bytes = np.array([max(eos, 0)], dtype).tobytes()
    never_first = eos_bytes if document_opening(tokenizer) else b""  # a BOS opens the split instead
    _deal_out(path, lengths * dtype.itemsize, splits, is_single * dtype.itemsize, never_first)
    for n in used:
        with open(_path_for(path, n), "ab") as file:
            lost = lengths[splits == n].sum() - file.tell() // dtype.itemsize
            file.write(eos_bytes * (n in ended))
        own[n]["start"][own[n]["start"] > 0] -= lost
        _path_for(path, n).with_suffix(".keys").write_bytes(own[n].tobytes())


def _encode_chunk(
    number: int, chunk: str, tokenizer: Tokenizer, by_record: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Its ids, and the documents that start in it. The last may go on, so its hash is left at 0."""
    eos, bos, text = (
        tokenizer.eos_id,
        document_opening(tokenizer),
        chunk if number else chunk.removeprefix(EOS),
    )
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


def _write_rows(
    files: list[RawFile], path: Path, tokenizer: Tokenizer, fractions: Fractions, tally: Counter[str]
) -> list[str]:
    """Write each row's ids, and beside them its texts and a chat's scored flags. Returns what was left out."""
    dtype, are_graphs = id_type(tokenizer.plain_size), files[0].format == "graphs"
    suffixes = [".bin"] + [".texts"] * (not are_graphs) + [".scored"] * any(file.has_chats for file in files)
    examples, omissions = (
        itertools.chain(*map(examples_in, files)),
        Omissions(tokenizer.conventions.chat_template),
    )
    batches = iter(lambda: list(itertools.islice(examples, ROWS_AT_ONCE)), [])

    def encode(batch: list[Example]) -> list[tuple[Example, ChatRow]]:
        return [(example, _encode_example(example, tokenizer, are_graphs)) for example in batch]

    def written() -> Iterator[tuple[int, int, int, int]]:
        for example, (ids, scored, lost) in itertools.chain.from_iterable(
            _on_all_cores(encode, batches, files)
        ):
            if omissions.admit(example, lost):
                out[".bin"].write(np.array(ids, dtype).data)
                line = b"" if are_graphs else json.dumps([example.prompt, *example.answers]).encode() + b"\n"
                if line:
                    out[".texts"].write(line)
                    tally["several_answers"] += len(example.answers) > 1
                    tally["inner_eos"] += tokenizer.eos_id in ids[1:-1]
                if ".scored" in out:
                    out[".scored"].write(bytes(scored))
                yield scored.index(True), len(ids), len(line), text_hash(example.key)

    with ExitStack() as stack:
        out = {suffix: stack.enter_context(open(path.with_suffix(suffix), "wb")) for suffix in suffixes}
        rows = np.fromiter(written(), [("answer", "i4"), ("length", "i4"), ("line", "i4"), ("hash", "u8")])
    if not len(rows):
        raise UserError(f"{_name_of(files)} has nothing left to learn: {'; '.join(omissions.lines()[:1])}")
    if (splits := fractions.assign(rows["hash"])) is None:
        raise UserError(
            f"{len(np.unique(rows['hash']))} different prompts are too few to split; add rows with other prompts, "
            "or move the turns that all chats open with into a system prompt"
        )
    sizes = {".bin": rows["length"] * dtype.itemsize, ".scored": rows["length"], ".texts": rows["line"]}
    for suffix in suffixes:
        _deal_out(path.with_suffix(suffix), sizes[suffix], splits)
    for n in np.unique(splits):
        own, index = rows[splits == n], np.empty(np.count_nonzero(splits == n), ROW)
        index["answer"], index["length"] = own["answer"], own["length"]
        index["start"] = own["length"].cumsum() - own["length"]
        _path_for(path, n).with_suffix(".rows").write_bytes(index.tobytes())
        _path_for(path, n).with_suffix(".keys").write_bytes(as_items(index["start"], own["hash"]).tobytes())
    return omissions.lines()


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


def _on_all_cores(work: Callable[[In], Out], items: Iterable[In], files: list[RawFile]) -> Iterator[Out]:
    """`map` on threads, as the tokenizers let go of the GIL. It reads only a few items of the `files` ahead."""

    def named_work(item: In) -> Out:
        try:
            return work(item)
        except UserError as error:
            raise UserError(f"{_name_of(files)}: {error}") from None

    with ThreadPoolExecutor(cores()) as pool:
        running: deque[Future[Out]] = deque()
        for item in items:
            running.append(pool.submit(named_work, item))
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
    with open(path, "rb") as source, ExitStack() as stack:
        files: dict[int, BinaryIO] = {0: stack.enter_context(open(path, "r+b"))}
        source.seek(start)
        for split, size in zip(
            splits[runs].tolist(), np.add.reduceat(sizes, runs, dtype=int).tolist(), strict=True
        ):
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
