"""Which split a file belongs to, by its name or its folder's."""

import os
import re
from pathlib import Path
from typing import TypeVar

from nanobst.data.prepared import SPLITS
from nanobst.ingest.raw_file import ROW_SUFFIXES, RawFile, suffix

File = TypeVar("File", Path, RawFile)
_SPLIT_OF = {"train": "train", "training": "train", "test": "test"} | dict.fromkeys(
    ("val", "valid", "validation", "dev"), "val"
)
_MORE_WORDS = {"eval": "val", "evaluation": "val", "testing": "test"}
_FILLER = {"of", "part", "shard", "set", "data", "split"}
_DATA_SUFFIXES = (*ROW_SUFFIXES, ".txt", ".bin", ".npy")


def split_in_name(path: Path, words: dict[str, str] = _SPLIT_OF) -> str | None:
    """`val` for valid.jsonl or fineweb_val_000000.bin."""
    named = {words[word] for word in re.findall("[a-z]+", path.name.lower()) if word in words}
    return named.pop() if len(named) == 1 else None


def by_split(files: list[File]) -> dict[str, list[File]]:
    """A file that names no split is trained on."""
    pairs = [
        (file, name or "train") for file, name in zip(files, _deciding_names(_paths(files)), strict=True)
    ]
    splits = {split: [file for file, name in pairs if name == split] for split in SPLITS}
    return {split: own for split, own in splits.items() if own}


def meant_for(split: str, files: list[File]) -> list[File]:
    """Of the files of a val_dataset or test_dataset: those named for it, if it is a set of named splits."""
    names = _names(_paths(files))
    if "train" in names or all(names):
        for wanted in (split, "val") if "train" in names else (split,):
            if wanted in names:
                return [file for file, name in zip(files, names, strict=True) if name == wanted]
    return files


def _paths(files: list[File]) -> list[Path]:
    return [file if isinstance(file, Path) else file.path for file in files]


def _own_parts(paths: list[Path]) -> list[tuple[str, ...]]:
    """Each path from where they differ: a folder that holds them all tells none apart."""
    shared = len(os.path.commonprefix([path.parent.parts for path in paths]))
    return [path.parts[shared:] for path in paths]


def _names(paths: list[Path]) -> list[str | None]:
    """A folder outranks the names inside it, as in train/test_cases.txt."""

    def named(parts: tuple[str, ...]) -> str | None:
        return _split_in(parts[0]) or _bare_split(parts[1:-1]) or _split_in(parts[-1])

    return [named(parts) for parts in _own_parts(paths)]


def _deciding_names(paths: list[Path]) -> list[str | None]:
    """Among many files that name no split, the_test.txt is only a title, and test.txt is a split."""
    names = _names(paths)
    if "train" in names and 2 * names.count(None) <= len(names):
        return names
    own = _own_parts(paths)
    names = [_bare_split(parts) for parts in own]
    if "train" not in names:  # test/ or test.py alone is as likely to be part of a body of code
        names = [
            _bare_split(parts[:1]) if suffix(Path(parts[0])) in _DATA_SUFFIXES else None for parts in own
        ]
    return names if {None, "train"} & set(names) else [None] * len(paths)


def _split_in(name: str) -> str | None:
    return split_in_name(Path(name)) or split_in_name(Path(name), _MORE_WORDS)


def _bare_split(parts: tuple[str, ...]) -> str | None:
    """The split, if a file or folder is named for it and for nothing else."""
    for part in parts:
        words = set(re.findall("[a-z]+", part.lower().partition(".")[0])) - _FILLER
        if len(words) == 1 and (split := _split_in(words.pop())):
            return split
    return None
