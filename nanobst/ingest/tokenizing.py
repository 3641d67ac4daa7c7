"""Raw files to a prepared folder, and the cache that makes it a one-time cost."""

import hashlib
import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from nanobst.atomic import PARTIAL
from nanobst.data import prepared, row_ids
from nanobst.data.sides import Shares
from nanobst.data.token_files import id_type
from nanobst.disk_cache import cache_root, digest, locked, remembered
from nanobst.errors import UserError
from nanobst.ingest import holdout, records, writing
from nanobst.ingest.omissions import Omissions
from nanobst.ingest.raw_file import RawFile, common_layout, how_files_are_read
from nanobst.ingest.records import Documents
from nanobst.ingest.text_files import OnRead
from nanobst.tokenizer.base import EOS
from nanobst.tokenizer.chat import default_chat_text, for_chats
from nanobst.tokenizer.kinds import CharTokenizer, JsonTokenizer, Tokenizer, load_tokenizer, well_formed
from nanobst.tokenizer.vocabularies import bpe_size, is_made_from_text, train_bpe

CACHE_VERSION = 3  # raise it when the same input would give another folder: it renews the cache
BPE_TRAINING_CHARS = 100_000_000
RawSplits = dict[str, list[RawFile]]


def make_tokenizer(name: str, files: Sequence[RawFile]) -> Tokenizer:
    """`char` takes the characters of all the files, and `bpe:N` learns from the start of the first ones."""
    if not is_made_from_text(name):
        return load_tokenizer(name)
    size = bpe_size(name) if name.startswith("bpe:") else 0
    with _progress(files, "learning the vocabulary") as bar:
        texts = _texts(files, bar.update)
        if size:
            return JsonTokenizer(train_bpe(_at_most(texts, BPE_TRAINING_CHARS), size), EOS, name)
        chars: set[str] = set()
        for text in texts:
            chars.update(text)
    return CharTokenizer("".join(sorted(set(well_formed(char) for char in chars))))


def _texts(files: Sequence[RawFile], progress: OnRead) -> Iterator[str]:
    for file in files:
        if file.layout == "text":
            for chunk in Documents([file], progress):
                yield from chunk.split(EOS)
        else:
            for example in records.examples([file], progress):
                yield (
                    default_chat_text(example.messages, example.tools) if example.messages else example.prompt
                )
                yield from example.answers


def _at_most(texts: Iterable[str], chars: int) -> Iterator[str]:
    for text in texts:
        yield well_formed(text)
        if (chars := chars - len(text)) <= 0:
            return


def prepare(files: RawSplits, folder: Path, tokenizer: Tokenizer, shares: Shares, stamp: str = "") -> None:
    """Write `folder`, whose lock the caller holds. `shares` are taken out of the training files."""
    everything = [file for split in files.values() for file in split]
    layout, dtype = common_layout(everything), id_type(tokenizer.plain_size)
    if layout == "rows" and tokenizer.eos_id < 0:
        raise UserError("prompt/answer rows end in an EOS, and this model has none; start from another")
    if any(file.has_chats for file in everything):
        tokenizer = for_chats(tokenizer)
    staging = folder / PARTIAL
    shutil.rmtree(staging, ignore_errors=True)  # what a killed run left
    staging.mkdir(parents=True)
    try:
        tally: Counter[str] = Counter()
        omitted = []
        with _progress(everything, "tokenizing") as bar:
            for split, own in files.items():
                path, own_shares = staging / f"{split}.bin", shares if split == "train" else Shares()
                omissions = Omissions(tokenizer.conventions.chat_template)
                _write_split(own, path, tokenizer, own_shares, bar.update, tally, omissions)
                omitted += [f"{Path(writing.name_of(own)).name}: {line}" for line in omissions.lines()]
        paths = [staging / f"{split}.bin" for split in prepared.SPLITS]
        findings = _findings(files, tokenizer, tally)
        first = np.fromfile(paths[0], dtype, 1).tolist()
        prefix = findings.get("opening", first if first == [tokenizer.eos_id] else [])
        meta = {
            "layout": layout,
            "dtype": dtype.name,
            "vocab_size": tokenizer.plain_size,
            "eos_id": tokenizer.eos_id,
            "splits": {path.stem: _seal(path, dtype) for path in paths if path.exists()},
            "input": stamp,
            **findings,
            **({"omitted": omitted} if omitted else {}),
            "tokenizer": tokenizer.state() | {"fim": False, "prompt_prefix": prefix},
        }
        prepared.publish_prepared(staging, folder, meta)
    except OSError as error:
        error.filename = error.filename or str(folder)
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write_split(
    files: list[RawFile],
    path: Path,
    tokenizer: Tokenizer,
    shares: Shares,
    progress: OnRead,
    tally: Counter[str],
    omissions: Omissions,
) -> None:
    """Write `path`, and move `shares` of it to files of their own."""
    dtype = id_type(tokenizer.plain_size)
    if is_text := files[0].layout == "text":
        starts = writing.write_text(files, path, tokenizer, progress, tally)
    else:
        rows, keys = writing.write_rows(files, path, tokenizer, progress, tally, omissions)
    if path.stat().st_size <= dtype.itemsize:
        raise UserError(f"there is no text in {writing.name_of(files)}; check the path")
    if is_text:
        holdout.split_text(path, dtype, tokenizer, shares, starts, not row_ids.document_opening(tokenizer))
    else:
        holdout.split_rows(path, dtype, rows, keys, shares)


def _findings(files: RawSplits, tokenizer: Tokenizer, tally: Counter[str]) -> dict[str, Any]:
    """What meta.json records beyond the tokens: how they were made, and what a run should be told."""
    first, has_chats = files["train"][0], any(file.has_chats for own in files.values() for file in own)
    findings = {
        "read": how_files_are_read(files),
        "has_chats": has_chats,
        # One stray </s> in a large corpus is no reason to let all documents see each other.
        "holds_eos": has_chats or 2 * tally["inner_eos"] > tally["documents"],
        "several_answers": tally["several_answers"],
    }
    if first.layout == "rows" or row_ids.document_opening(tokenizer):
        findings["opening"] = row_ids.opening(tokenizer)
    return findings


def _seal(path: Path, dtype: np.dtype) -> dict[str, Any]:
    """Make a split's files durable, and return its entry in meta.json."""
    checksum, index = hashlib.sha256(), path.with_suffix(".rows")
    facts: dict[str, Any] = {"tokens": path.stat().st_size // dtype.itemsize}
    if index.exists():
        facts["rows"] = index.stat().st_size // prepared.ROW.itemsize
    for each in filter(Path.exists, map(path.with_suffix, (".bin", ".rows", ".scored", ".texts", ".keys"))):
        with open(each, "r+b") as file:
            if each.suffix not in (".texts", ".keys"):  # they change nothing that is trained on
                hashlib.file_digest(file, lambda: checksum)
            os.fsync(file.fileno())
        if each not in (path, index):
            facts[f"{each.suffix[1:]}_bytes"] = each.stat().st_size
    return facts | {"sha256": checksum.hexdigest()}


def _progress(files: Sequence[RawFile], doing: str) -> tqdm:
    total = sum(file.path.stat().st_size for file in files)
    if not sys.stderr.isatty():
        print(f"{doing}: {tqdm.format_sizeof(total, 'B')} of text", file=sys.stderr)
    return tqdm(total=total, desc=doing, unit="B", unit_scale=True, leave=False, disable=None)


def _stamp(files: Iterable[RawFile]) -> str:
    """Changes when a file does. ctime cannot be set back, as a copy can do with mtime."""
    stats = [(file, file.path.stat()) for file in files]
    return digest(CACHE_VERSION, [(repr(f), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in stats])


def _reading(files: Iterable[RawFile]) -> list[Any]:
    """The options that the files are read with. Runs that differ in them do not evict each other's cache."""
    return sorted({(f.fields, f.encoding, f.choice.template if f.choice else "") for f in files})


def cached_tokenizer(name: str, files: Sequence[RawFile], sources: list[list[str]]) -> dict[str, Any]:
    """The state of a tokenizer made from the files that `sources` stand for."""
    key = f"tokenizers/made-{digest(name, sources, _reading(files))}.json"
    return remembered(key, lambda: make_tokenizer(name, files).state(), _stamp(files))


def cached_folder(files: RawSplits, paths: list[str], tokenizer: Tokenizer, shares: Shares) -> Path:
    """The prepared folder for these files. Of several ranks, one makes it and the others wait."""
    everything = [file for split in files.values() for file in split]
    stamp, splits = _stamp(everything), {split: own[0].path.name for split, own in files.items()}
    key = digest(
        paths,
        splits,
        _reading(everything),
        tokenizer.identity(),
        tokenizer.conventions_identity(),
        vars(shares),
    )
    folder = cache_root() / "prepared" / key

    def is_fresh() -> bool:
        with suppress(OSError, UserError):  # missing or damaged: make it again
            meta = prepared.read_meta(folder)
            return meta["input"] == stamp and bool(prepared.open_parts(folder, meta, tokenizer.plain_size))
        return False

    if not is_fresh():
        with locked(folder):
            if not is_fresh():
                prepare(files, folder, tokenizer, shares, stamp)
    return folder
