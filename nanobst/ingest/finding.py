"""The files behind a dataset's paths, and what kind they are."""

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from nanobst.data import prepared, token_files
from nanobst.data.failed_downloads import is_error_page, refuse_failed_download, refuse_pointer
from nanobst.data.spelling import absolute
from nanobst.errors import UserError, say
from nanobst.ingest.archives import unzipped
from nanobst.ingest.fields import listed
from nanobst.ingest.raw_file import ROW_SUFFIXES, SAMPLE_ROWS, RawFile, format_of, inspect, suffix
from nanobst.ingest.split_names import File, by_split, meant_for, split_in_name
from nanobst.ingest.text_files import check_encoding

SAMPLE_ROWS_IN_ALL = 20_000  # so that a start on thousands of files stays quick
_BESIDE_TOKENS = re.compile(r"readme.*|license.*|meta\..*|.*\.(py|json|idx)")
_DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e|copying|citation|changelog|notice)([.-].*)?"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|croissant)\.json"
)
_NOT_ROWS = re.compile(_DOCUMENTATION.pattern + r"|.*\.(md|py|sh|ya?ml|toml|cff|ipynb|png|jpe?g|svg|pdf)")


def find_files(paths: Sequence[str]) -> tuple[dict[Path, bool], Counter[str]]:
    """Each file in order, with whether it was named by itself; and counts of what was passed over."""
    files: dict[Path, bool] = {}
    skipped: Counter[str] = Counter()
    for path in map(absolute, paths):
        literal = os.path.exists(path)
        matches = [path] if literal else sorted(glob.glob(_any_case_extension(path), recursive=True))
        if not matches:
            raise UserError(f"nothing matches {path}; check the path")
        for match in map(Path, matches):
            if match.is_dir():
                if literal or "**" not in path:  # ** has found the files inside already
                    files |= dict.fromkeys(_walk(match, skipped, set()), False)
            elif match.is_file():
                files[match] = literal
            elif literal:
                raise UserError(
                    f"{match} is not a regular file, and data is read more than once; save it first"
                )
    return files, skipped


def _any_case_extension(pattern: str) -> str:
    def either(extension: re.Match[str]) -> str:
        return "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in extension[0])

    return re.sub(r"(\.[A-Za-z0-9]+)+$", either, pattern)


def _walk(folder: Path, skipped: Counter[str], seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    if shards := _saved_by_datasets(folder):
        yield from shards
        return
    for path in sorted(folder.iterdir(), key=lambda path: os.fsencode(path.name)):
        if path.name.startswith("."):
            skipped["hidden"] += 1
        elif path.is_dir():
            walked = path.resolve() in seen or folder.resolve().is_relative_to(path.resolve())  # via a link
            if not walked and not prepared.is_ours(path):
                yield from _walk(path, skipped, seen)
        elif path.is_file():
            yield path
        else:
            skipped["unreadable"] += 1


def _saved_by_datasets(folder: Path) -> list[Path]:
    """The files that `save_to_disk` wrote. Any others beside them are caches of the rows, mapped or shuffled."""
    try:
        return [
            folder / Path(file["filename"]).name
            for file in json.loads((folder / "state.json").read_bytes())["_data_files"]
        ]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def token_files_among(files: dict[Path, bool]) -> list[Path]:
    """The token files, if they are what is meant: a stray .bin in a folder of text is only a binary file."""
    tokens = [path for path in files if path.suffix.lower() in token_files.SUFFIXES]
    others = [path for path in files if path.suffix.lower() not in token_files.SUFFIXES]
    if any(map(files.get, tokens)) and any(map(files.get, others)):
        raise UserError(f"{tokens[0]} has tokens and {others[0]} has text; give each a weight to mix them")
    only_tokens = all(_BESIDE_TOKENS.fullmatch(path.name.lower()) for path in others)
    if only_tokens or any(files[path] or split_in_name(path) for path in tokens):
        return tokens
    return []


def without_wrapping(files: dict[Path, bool], skipped: Counter[str]) -> dict[Path, bool]:
    """A published dataset's own files: not its README and the like, and out of their zip archives."""
    data = _without_documentation(files)
    only_archives = all(path.suffix.lower() == ".zip" for path in data)
    found: dict[Path, bool] = {}
    for path, named in data.items():
        if path.suffix.lower() == ".zip" and (named or only_archives):  # else it may be a copy of the rest
            refuse_failed_download(path)
            inside = list(_walk(unzipped(path), skipped, set()))
            found |= _without_documentation(dict.fromkeys(inside, named and len(inside) == 1))
        else:
            found[path] = named
    return found


def _without_documentation(files: dict[Path, bool]) -> dict[Path, bool]:
    """It is left out beside rows or named splits. Among plain documents, a README is one more."""

    def other_than(names: re.Pattern[str]) -> list[Path]:
        return [path for path, named in files.items() if named or not names.fullmatch(path.name.lower())]

    data, texts = other_than(_NOT_ROWS), other_than(_DOCUMENTATION)
    # A table or a package.json among many notes or programs does not make the folder a dataset of rows.
    are_few = sum(path.suffix in (".md", ".py") for path in set(texts) - set(data)) <= max(len(data), 5)
    are_rows = all(suffix(path) in ROW_SUFFIXES for path in data) and any(map(_may_hold_rows, data))
    are_splits = all(map(split_in_name, data)) and "train" in map(split_in_name, data)
    if not (are_few and (are_rows or are_splits)):
        data = texts if texts and len(by_split(texts)) > 1 else list(files)
    if left_out := [path.name for path in files.keys() - set(data)]:
        say(f"left out, as not part of the data: {listed(sorted(left_out))}")
    return {path: files[path] for path in data}


def _may_hold_rows(path: Path) -> bool:
    return suffix(path) != ".json" or format_of(path, "") is not None


def _is_stray_error_page(path: Path, named: bool) -> bool:
    """One among scraped texts is passed over. In place of rows, or of a file that was named, it is refused."""
    refuse_pointer(path)
    if suffix(path) in (".html", ".htm", ".xhtml", ".xml"):
        return False
    is_packed = suffix(path) != path.suffix.lower()
    may_be_a_page = not (is_packed or suffix(path) in ROW_SUFFIXES)
    if named or split_in_name(path) or not (may_be_a_page or suffix(path) == ".json"):
        refuse_failed_download(path, may_be_a_page)
    return is_error_page(path, may_be_a_page)


def grouped(files: list[File], role: str) -> dict[str, list[File]]:
    """`role` is the split whose key named these files, or "whole" to take no notice of splits."""
    if role == "train":
        return by_split(files)
    return {"train": files if role == "whole" else meant_for(role, files)}


def raw_files(
    files: dict[Path, bool],
    skipped: Counter[str],
    text_field: str,
    encoding: str,
    paths: list[str],
    prompt_template: str = "",
) -> list[RawFile]:
    check_encoding(encoding)
    found, sample_rows = [], min(max(SAMPLE_ROWS_IN_ALL // max(len(files), 1), 20), SAMPLE_ROWS)
    for path, named in files.items():
        if not named and path.name in prepared.FILE_NAMES and prepared.is_ours(path.parent):
            continue
        if _is_stray_error_page(path, named):
            skipped["error page"] += 1
            continue
        file = inspect(path, text_field, encoding, prompt_template, sample_rows)
        is_json = suffix(path) == ".json"
        if file is None and named and is_json:
            raise UserError(f"{path} is not a list of rows; start it with [, or write one JSON object a line")
        if file is None and named and suffix(path) in (".xlsx", ".xls", ".ods", ".numbers"):
            raise UserError(f"{path} is a spreadsheet's binary file; save the sheet as CSV")
        if file is None and named:
            raise UserError(
                f"{path} is binary or has NUL bytes; unpack it, save it as UTF-8 or pass --encoding"
            )
        if file is None:
            skipped["non-row JSON" if is_json else "binary"] += 1
        elif file.fields or ((file.format == "plain" or file.line_format) and path.stat().st_size):
            found.append(file)
        else:
            skipped["empty"] += 1
    counts = ", ".join(f"{count} {kind}" for kind, count in sorted(skipped.items()))
    if not found:
        raise UserError(f"there is no text in {paths[0]}{counts and f' (files: {counts})'}; check the path")
    if (text_field or prompt_template) and not any(file.fields for file in found):  # as in a mixture
        say(f"{paths[0]} has no fields to choose from, so all of it is read")
    if counts:
        say(f"skipped files in {paths[0]}: {counts}")
    return found
