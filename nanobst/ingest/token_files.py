"""Other tools' tokens: flat .bin files, llm.c's shards and .npy arrays. They are read in place."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from tqdm import trange

from nanobst.atomic import atomic_file
from nanobst.data.holdout import document_hash, text_hash
from nanobst.data.prepared import ITEM, TokenFile, TokenStream, as_items, check_size
from nanobst.disk_cache import cache_root, digest, locked
from nanobst.errors import UserError
from nanobst.ingest.text_files import refuse_failed_download
from nanobst.tokenizer.base import Tokenizer

SUFFIXES = (".bin", ".npy")
SHARD_HEADER_BYTES = 1024
GPT2_MAGIC, LLAMA3_MAGIC = 20240520, 20240801
SHARD_FORMATS = {GPT2_MAGIC: (1, "<u2"), LLAMA3_MAGIC: (7, "<u4")}  # llm.c's version and id type
BLOCK_TOKENS = 1 << 20
SMALL_FILE_TOKENS = 1 << 22  # such a file is searched for documents at each start, which spares it a cache
HUGE_FILE_TOKENS = 1 << 30  # such a file is not searched at all if a sample has no documents


def id_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def shard_header(path: Path) -> list[int]:
    """The magic number, version and count, if it is one of llm.c's shards."""
    return [*np.fromfile(path, "<i4", 3).tolist(), 0, 0, 0][:3]


def open_token_file(path: Path, flat_type: np.dtype) -> TokenFile:
    """`flat_type` is the id type of a file with no header to say so."""
    refuse_failed_download(path)
    if path.suffix.lower() == ".npy":
        return _open_npy(path)
    size, (magic, version, count) = path.stat().st_size, shard_header(path)
    if magic in SHARD_FORMATS:
        known, dtype = SHARD_FORMATS[magic][0], np.dtype(SHARD_FORMATS[magic][1])
        check_size(path, SHARD_HEADER_BYTES + count * dtype.itemsize)
        if version != known:
            raise UserError(f"{path} is an llm.c shard of version {version}; only {known} can be read")
        return TokenFile(path, dtype, count, SHARD_HEADER_BYTES)
    check_size(path, size + -size % flat_type.itemsize)  # whole ids
    start = np.fromfile(path, flat_type, 4096)
    if flat_type.itemsize == 2 and len(start) >= 64 and start[::2].max() > 1 >= start[1::2].max():
        raise UserError(f"{path} seems to hold ids wider than uint16; save them as a .npy file instead")
    return TokenFile(path, flat_type, size // flat_type.itemsize)


def _open_npy(path: Path) -> TokenFile:
    try:
        array = np.lib.format.open_memmap(path, mode="r")  # never unpickles
    except Exception as error:  # a damaged header can raise nearly anything
        raise UserError(f"{path} is cut off or is not an array of ids; write it with numpy.save") from error
    if array.dtype.kind not in "iu" or array.squeeze().ndim > 1:
        raise UserError(
            f"{path} holds {array.dtype} {array.shape}, and a token file is one flat array of integers; save "
            "prompts and answers as JSON Lines, or running text with numpy.ravel"
        )
    return TokenFile(path, array.dtype, array.size, array.offset)


def documents_in(tokens: TokenStream, tokenizer: Tokenizer, eos_id: int) -> np.ndarray:
    """The items of whole files. A document starts at each EOS, and at the start of each file."""
    found = [np.empty(0, ITEM)]
    for file, at in zip(tokens.files, tokens.starts, strict=False):
        is_eos = TokenStream([file], tokens.vocab_size).sample() == eos_id
        if eos_id < 0 or (file.count > HUGE_FILE_TOKENS and (is_eos.all() or not is_eos.any())):
            items = as_items([0], [document_hash(_ids(file), tokenizer)])
        else:
            find = functools.partial(_documents, file, tokenizer, eos_id)
            items = cached_items(file, tokenizer, eos_id, find)
        found.append(as_items(items["start"] + at, items["hash"]))
    return np.concatenate(found)


def _ids(file: TokenFile) -> np.ndarray:
    return np.asarray(np.memmap(file.path, file.dtype, "r", file.offset, file.count))


def _documents(file: TokenFile, tokenizer: Tokenizer, eos_id: int) -> Iterator[tuple[int, int]]:
    ids, empty = _ids(file), text_hash("")
    blocks = trange(1, file.count, BLOCK_TOKENS, desc=f"reading {file.path.name} once", delay=2, leave=False)
    places = (at + n for at in blocks for n in np.flatnonzero(ids[at : at + BLOCK_TOKENS] == eos_id).tolist())
    for start, end in itertools.pairwise(itertools.chain([0], places, [file.count])):
        if (own := document_hash(ids[start + int(ids[start] == eos_id) : end], tokenizer)) != empty:
            yield start, own


def cached_items(
    file: TokenFile, tokenizer: Tokenizer, eos_id: int, find: Callable[[], Iterator[tuple[int, int]]]
) -> np.ndarray:
    """The (start, hash) pairs that `find` gives, from the cache unless the file has changed."""
    if file.count <= SMALL_FILE_TOKENS:
        return np.fromiter(find(), ITEM)
    stat = file.path.stat()
    name = digest(repr(file), stat.st_size, stat.st_mtime_ns, tokenizer.identity(), eos_id)
    path = cache_root() / "contents" / f"{name}.keys"
    if not path.exists():
        with locked(path):
            if not path.exists():
                with atomic_file(path) as out:
                    out.write(np.fromiter(find(), ITEM).tobytes())
    return np.fromfile(path, ITEM)
