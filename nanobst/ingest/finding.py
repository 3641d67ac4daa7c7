"""The files behind a dataset's paths: which of them are data, and which split their names put them in."""

import glob
import json
import os
import re
import shutil
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanobst.atomic import partial_path, publish, remove
from nanobst.data.dataset_keys import absolute
from nanobst.data.prepared import SPLITS, is_prepared
from nanobst.disk_cache import cache_root, digest, locked
from nanobst.errors import UserError, first_line, say
from nanobst.ingest import token_files
from nanobst.ingest.fields import listed
from nanobst.ingest.raw_file import ROW_SUFFIXES, RawFile, format_of, inspect
from nanobst.ingest.text_files import check_encoding, refuse_failed_download, suffix
from nanobst.ingest.writing import FILE_NAMES, RawSplits

Found = dict[Path, bool]  # each file in order, and whether it was named by itself
SAMPLE_ROWS, SAMPLE_ROWS_IN_ALL = 1000, 20_000  # the fields are chosen from so many: of one file, of all
_BESIDE_TOKENS = re.compile(r"readme.*|license.*|meta\..*|.*\.(py|json|idx)")
_DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e|copying|citation|changelog|notice)([.-].*)?"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|croissant)\.json"
)
_NOT_ROWS = re.compile(_DOCUMENTATION.pattern + r"|.*\.(md|py|sh|ya?ml|toml|cff|ipynb|png|jpe?g|svg|pdf)")
_SPLIT_OF = {"train": "train", "training": "train", "test": "test"}
_SPLIT_OF |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_WEAKER_WORDS = {"eval": "val", "evaluation": "val", "testing": "test"}
_FILLER = {"of", "part", "shard", "set", "data", "split"}


def find_files(paths: Sequence[str]) -> tuple[Found, Counter[str]]:
    """Out of their zip archives and without their READMEs; and counts of what was passed over."""
    files: Found = {}
    skipped: Counter[str] = Counter()
    for path in map(absolute, paths):
        is_literal = os.path.exists(path)
        matches = [path] if is_literal else sorted(glob.glob(_any_case_extension(path), recursive=True))
        if not matches:
            raise UserError(f"nothing matches {path}; check the path")
        for match in map(Path, matches):
            if match.is_file():
                files[match] = is_literal
            elif match.is_dir() and (is_literal or "**" not in path):  # ** has found the files inside already
                files |= dict.fromkeys(_walk(match, skipped, set()), False)
            elif is_literal:
                raise UserError(f"{match} is not a regular file; save it first, as it is read more than once")
    if token_files_among(files):
        return files, skipped

    files, found = _without_documentation(files), Found()
    only_archives = all(path.suffix.lower() == ".zip" for path in files)
    for file, named in files.items():
        if file.suffix.lower() == ".zip" and (named or only_archives):  # else it may be a copy of the rest
            inside = list(_walk(_unzipped(file), skipped, set()))
            found |= _without_documentation(dict.fromkeys(inside, named and len(inside) == 1))
        else:
            found[file] = named
    return found, skipped


def _any_case_extension(pattern: str) -> str:
    """*.txt becomes *.[tT][xX][tT]."""
    extension = match[0] if (match := re.search(r"(\.[A-Za-z0-9]+)+$", pattern)) else ""
    either = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in extension)
    return pattern.removesuffix(extension) + either


def _walk(folder: Path, skipped: Counter[str], seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    with suppress(OSError, ValueError, LookupError, TypeError):
        # `save_to_disk` lists its files. Any others beside them are caches of the rows, mapped or shuffled.
        if shards := json.loads((folder / "state.json").read_bytes())["_data_files"]:
            yield from [folder / Path(shard["filename"]).name for shard in shards]
            return
    for path in sorted(folder.iterdir(), key=lambda path: os.fsencode(path.name)):
        if path.name.startswith("."):
            skipped["hidden"] += 1
        elif path.is_file():
            yield path
        elif not path.is_dir():
            skipped["unreadable"] += 1
        elif not is_prepared(path):
            leads_back = path.resolve() in seen or folder.resolve().is_relative_to(path.resolve())  # a link
            yield from () if leads_back else _walk(path, skipped, seen)


def _unzipped(path: Path) -> Path:
    """A folder in the cache. It has the archive's name, which may say what split it is."""
    refuse_failed_download(path)
    home, stat = cache_root() / "unzipped" / digest(str(path)), path.stat()
    folder = home / digest(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) / path.name
    with locked(home):
        if folder.is_dir():
            return folder
        remove(home)  # what an earlier archive of this name held
        partial_path(folder).mkdir(parents=True)
        try:
            with zipfile.ZipFile(path) as archive:
                members = [each for each in archive.infolist() if not each.filename.startswith("__MACOSX/")]
                if sum(member.file_size for member in members) > shutil.disk_usage(home).free:
                    raise OSError("the disk of NANOBST_CACHE has too little room")
                archive.extractall(partial_path(folder), members)  # which keeps every name inside the folder
        except Exception as error:  # each kind of compression has its own
            raise UserError(f"{path} cannot be unpacked ({first_line(error)}); unpack it by hand") from None
        publish(partial_path(folder), folder)
    return folder


def _without_documentation(files: Found) -> Found:
    """It is left out beside rows or named splits. Among plain documents, a README is one more."""

    def other_than(names: re.Pattern[str]) -> list[Path]:
        return [path for path, named in files.items() if named or not names.fullmatch(path.name.lower())]

    data, texts = other_than(_NOT_ROWS), other_than(_DOCUMENTATION)
    # A table or a package.json among many notes or programs does not make the folder a dataset of rows.
    are_few = sum(path.suffix in (".md", ".py") for path in set(texts) - set(data)) <= max(len(data), 5)
    are_rows = all(suffix(path) in ROW_SUFFIXES for path in data)
    are_rows = are_rows and any(suffix(path) != ".json" or format_of(path, "") for path in data)
    are_splits = all(map(split_in_name, data)) and "train" in map(split_in_name, data)
    if not (are_few and (are_rows or are_splits)):
        data = texts if texts and len(by_split(texts)) > 1 else list(files)
    if left_out := [path.name for path in files.keys() - set(data)]:
        say(f"left out, as not part of the data: {listed(sorted(left_out))}")
    return {path: files[path] for path in data}


def token_files_among(files: Found) -> list[Path]:
    """The token files, if they are what is meant: a stray .bin in a folder of text is only a binary file."""
    tokens = [path for path in files if path.suffix.lower() in token_files.SUFFIXES]
    others = [path for path in files if path.suffix.lower() not in token_files.SUFFIXES]
    if any(map(files.get, tokens)) and any(map(files.get, others)):
        raise UserError(f"{tokens[0]} has tokens and {others[0]} has text; give each a weight to mix them")
    only_tokens = all(_BESIDE_TOKENS.fullmatch(path.name.lower()) for path in others)
    return tokens if only_tokens or any(files[path] or split_in_name(path) for path in tokens) else []


def raw_files(files: Found, skipped: Counter[str], where: str, keys: Any, role: str) -> RawSplits:
    """Those that hold text, as `by_split` groups them. `keys` has text_field, prompt_template and encoding."""
    check_encoding(keys.encoding)
    found: dict[Path, RawFile] = {}
    sample_rows = min(max(SAMPLE_ROWS_IN_ALL // max(len(files), 1), 20), SAMPLE_ROWS)
    for path, named in files.items():
        kind = suffix(path)
        if not named and path.name in FILE_NAMES and is_prepared(path.parent):
            continue
        refuse_failed_download(path, may_be_a_page=kind == path.suffix.lower() and kind not in ROW_SUFFIXES)
        file = inspect(path, keys.text_field, keys.encoding, keys.prompt_template, sample_rows)
        if file and (file.choice or (file.format in ("plain", "graphs") and path.stat().st_size)):
            found[path] = file
        elif file or not named:
            skipped["empty" if file else "non-row JSON" if kind == ".json" else "binary"] += 1
        elif kind == ".json":
            raise UserError(f"{path} is not a list of rows; start it with [, or write one JSON object a line")
        else:
            raise UserError(f"{path} is binary; save it as UTF-8 text, CSV or Parquet, or pass --encoding")
    counts = ", ".join(f"{count} {kind}" for kind, count in sorted(skipped.items()))
    if not found:
        raise UserError(f"there is no text in {where}{counts and f' (files: {counts})'}; check the path")
    if counts:
        say(f"skipped files in {where}: {counts}")
    return {split: [found[path] for path in paths] for split, paths in by_split(list(found), role).items()}


def split_in_name(path: Path, words: dict[str, str] = _SPLIT_OF) -> str | None:
    """`val` for valid.jsonl or fineweb_val_000000.bin."""
    named = {words[word] for word in re.findall("[a-z]+", path.name.lower()) if word in words}
    return named.pop() if len(named) == 1 else None


def by_split(paths: list[Path], role: str = "train") -> dict[str, list[Path]]:
    """`role` is the split whose key named these files, or "whole". But for "train", all that count are `train`."""
    # A folder that holds them all tells none apart. Any other outranks the names inside it: train/test_cases.txt.
    shared = len(os.path.commonprefix([path.parent.parts for path in paths]))
    own = [path.parts[shared:] for path in paths]
    names = [_split_in(parts[0]) or _bare_split(parts[1:-1]) or _split_in(parts[-1]) for parts in own]
    if role != "train":  # of a set of named splits, only the one that is meant
        meant = (role, "val") if "train" in names else (role,) if all(names) else ()
        wanted = next((split for split in meant if split in names and role != "whole"), None)
        return {"train": [path for path, name in zip(paths, names, strict=True) if wanted in (None, name)]}
    if "train" not in names or 2 * names.count(None) > len(names):  # then the_test.txt is only a title
        names = [_bare_split(parts) for parts in own]
        if "train" not in names:  # test/ or test.py alone is as likely to be part of a body of code
            suffixes = (*ROW_SUFFIXES, *token_files.SUFFIXES, ".txt")
            names = [_bare_split(parts[:1]) if suffix(Path(parts[0])) in suffixes else None for parts in own]
    if not {None, "train"} & set(names):
        return {"train": paths}
    names = [name or "train" for name in names]
    splits = {s: [path for path, name in zip(paths, names, strict=True) if name == s] for s in SPLITS}
    return {split: files for split, files in splits.items() if files}


def _split_in(name: str) -> str | None:
    return split_in_name(Path(name)) or split_in_name(Path(name), _WEAKER_WORDS)


def _bare_split(parts: tuple[str, ...]) -> str | None:
    """The split, if a file or folder is named for it and for nothing else."""
    for part in parts:
        words = set(re.findall("[a-z]+", part.lower().partition(".")[0])) - _FILLER
        if len(words) == 1 and (split := _split_in(words.pop())):
            return split
    return None
