"""A document or a prompt is known by a 64-bit key of its text, whatever the file and the tokenizer."""

import functools
import hashlib
from collections.abc import Callable

import numpy as np
from tqdm import trange

from nanobst.atomic import atomic_file
from nanobst.data.token_files import TokenFile, TokenStream
from nanobst.disk_cache import cache_root, digest, locked
from nanobst.tokenizer.base import Tokenizer

# A row or a document of a split. A document that began in the split before has a negative start.
ITEM = np.dtype([("start", "<i8"), ("key", "<u8")])
KEY_BYTES = 1 << 16  # documents that are alike for this long count as one
BLOCK_TOKENS = 1 << 20
SMALL_FILE_TOKENS = 1 << 22  # such a file is read again at each start, which spares it a cache
HUGE_FILE_TOKENS = 1 << 30  # such a file is not searched for EOSs if a sample has none


def key_of(text: str | bytes) -> int:
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


EMPTY = key_of("")


def as_items(starts: np.ndarray, keys: np.ndarray | list[int]) -> np.ndarray:
    items = np.empty(len(starts), ITEM)
    items["start"], items["key"] = starts, keys
    return items


def items_between(documents: np.ndarray, first: int, end: int) -> np.ndarray:
    """The documents that reach into a span of tokens, with their starts counted from it."""
    starts = documents["start"]
    own = documents[max(int(np.searchsorted(starts, first, "right")) - 1, 0) : np.searchsorted(starts, end)]
    return as_items(own["start"] - first, own["key"])


@functools.lru_cache(maxsize=1)
def _token_texts(tokenizer: Tokenizer) -> np.ndarray:
    marks = {tokenizer.eos_id, *tokenizer.bos_ids}
    return np.array(
        [b"" if n in marks else tokenizer.token_bytes(n) for n in range(tokenizer.plain_size)], object
    )


def document_key(ids: np.ndarray | list[int], tokenizer: Tokenizer) -> int:
    pieces = _token_texts(tokenizer).take(np.asarray(ids, np.int64), mode="clip")
    return key_of(b"".join(pieces.tolist()).strip()[:KEY_BYTES])


def documents_at(
    file: TokenFile, starts: np.ndarray, last_end: int, tokenizer: Tokenizer, eos_id: int = -1
) -> np.ndarray:
    """Each ends where the next starts."""
    keys, block, at = [], np.empty(0, int), 0
    for start, end in zip(starts.tolist(), [*starts[1:].tolist(), last_end], strict=True):
        end = min(end, start + 2 * KEY_BYTES)
        if end > at + len(block):
            at, block = start, file.read(start, end if len(starts) == 1 else start + BLOCK_TOKENS)
        ids = block[start - at : end - at]
        keys.append(document_key(ids[int(ids[0] == eos_id) :] if len(ids) else ids, tokenizer))
    return as_items(starts, keys)


def documents_in(files: list[TokenFile], tokenizer: Tokenizer, eos_id: int = -1) -> np.ndarray:
    """Of token files that come with no list of them. One starts at each EOS, and at the start of each file."""
    found, at, eos_id = [np.empty(0, ITEM)], 0, tokenizer.eos_id if eos_id < 0 else eos_id
    for file in (file for file in files if file.count):
        is_eos = TokenStream([file], tokenizer.plain_size).sample() == eos_id
        if eos_id < 0 or (
            file.count > HUGE_FILE_TOKENS and (is_eos.all() or not is_eos.any())
        ):  # it is a single text
            items = documents_at(file, np.zeros(1, int), file.count, tokenizer)
        else:
            items = kept_for(file, tokenizer, eos_id, functools.partial(_scan, file, tokenizer, eos_id))
        found.append(as_items(items["start"] + at, items["key"]))
        at += file.count
    return np.concatenate(found)


def _scan(file: TokenFile, tokenizer: Tokenizer, eos_id: int) -> np.ndarray:
    found, starts = [], np.zeros(1, int)
    for at in trange(
        1, file.count, BLOCK_TOKENS, desc=f"reading {file.path.name} once", delay=2, leave=False
    ):
        starts = np.append(starts[-1], at + np.flatnonzero(file.read(at, at + BLOCK_TOKENS) == eos_id))
        if len(starts) > 1:  # the last one's end is not known yet
            found.append(documents_at(file, starts[:-1], starts[-1], tokenizer, eos_id))
    items = np.concatenate([*found, documents_at(file, starts[-1:], file.count, tokenizer, eos_id)])
    return items[items["key"] != EMPTY]


def kept_for(
    file: TokenFile, tokenizer: Tokenizer, eos_id: int, make: Callable[[], np.ndarray]
) -> np.ndarray:
    """A file's items, from the cache unless the file has changed."""
    if file.count <= SMALL_FILE_TOKENS:
        return make()
    stat = file.path.stat()
    name = digest(repr(file), stat.st_size, stat.st_mtime_ns, tokenizer.identity(), eos_id)
    path = cache_root() / "contents" / f"{name}.keys"
    if not path.exists():
        with locked(path):
            if not path.exists():
                with atomic_file(path) as out:
                    out.write(make().tobytes())
    return np.fromfile(path, ITEM)
