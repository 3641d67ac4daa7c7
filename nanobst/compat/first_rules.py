"""How files are found and read under rules_version=1, which a run of the first release keeps."""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nanobst.data.prepared import SPLITS
from nanobst.errors import UserError
from nanobst.ingest.examples import Example, as_text, needed
from nanobst.ingest.fields import TEXT_FIELDS, Choice, Record, listed, named, names_in
from nanobst.ingest.finding import Rules
from nanobst.ingest.raw_file import RawFile, first_records, suffix
from nanobst.ingest.split_names import File, split_in_name
from nanobst.ingest.text_files import head, is_zstd
from nanobst.tasks.task import LINE_FORMATS
from nanobst.tokenizer.base import EOS

LABEL_FIELD = re.compile(r"(.*_)?(id|uuid|url|title|name|source|date|timestamp|lang|language|author|label)")
ROW_FIELDS = (
    ("prompt", "completion"), ("prompt", "answer"), ("prompt", "response"), ("question", "answer"),
)  # fmt: skip


def _example(record: Record, choice: Choice) -> Example:
    prompt, answer = (as_text(needed(record, name), name, json.dumps) for name in choice.prompt + choice.main)
    prompt, answer = prompt.removeprefix(EOS), answer.removesuffix(EOS)
    if EOS in prompt or EOS in answer:
        raise UserError(f"{EOS} would end this row early")
    return Example(prompt, [answer], prompt)


class FirstRulesFile(RawFile):
    rules_version = 1
    restores_parquet = False
    decode = staticmethod(json.JSONDecoder(strict=False).decode)
    example = staticmethod(_example)


class FirstRules(Rules):
    @staticmethod
    def without_wrapping(files: dict[Path, bool], skipped: Counter[str]) -> dict[Path, bool]:
        return files

    @staticmethod
    def is_stray_error_page(path: Path, named: bool) -> bool:
        return False

    @staticmethod
    def inspect(
        path: Path, text_field: str = "", encoding: str = "", prompt_template: str = "", sample_rows: int = 1
    ) -> RawFile | None:
        if prompt_template:
            raise UserError("rules_version=1, which an older run keeps, has no prompt_template; drop it")
        if (found := _format_of(path, encoding)) is None:
            return None
        file = FirstRulesFile(path, found, encoding)
        if found == "plain" or file.line_format or not (sample := first_records(file, 1)):
            return file
        choice = _from_first_row(sample[0], text_field, str(path))
        return replace(file, fields=choice.used, choice=choice)

    def grouped(self, files: list[File], role: str) -> dict[str, list[File]]:
        """Names decide only if each file has one."""
        names = [split_in_name(file if isinstance(file, Path) else file.path) for file in files]
        if role == "whole" or not all(names) or "train" not in names:
            return {"train": files}
        pairs = list(zip(files, names, strict=True))
        return {split: [file for file, name in pairs if name == split] for split in SPLITS if split in names}

    def meant_for(self, split: str, files: list[File]) -> list[File]:
        return files


def _format_of(path: Path, encoding: str) -> str | None:
    if is_zstd(path):
        return None
    if suffix(path) == ".parquet":
        return "parquet"
    if (start := head(path, encoding)) is None:
        return None
    lines = [line for line in map(str.strip, start.lstrip().split("\n", 8)[:8]) if line] or [""]
    if suffix(path) in (".json", ".jsonl", ".ndjson"):
        if re.match(r'\s*\[\s*[{"]', start) and (suffix(path) == ".json" or "{" in start[:80]):
            return "array"
        return None if suffix(path) == ".json" and not lines[0].startswith('{"') else "jsonl"
    for line_format in LINE_FORMATS:
        parsed = [bool(line_format.parse(line)) for line in lines]
        if parsed[0] or 2 * sum(parsed) >= len(lines):
            return line_format.layout
    with suppress(ValueError, RecursionError):
        if all(isinstance(json.loads(line), dict) for line in lines[:2]):
            return "jsonl"
    return "plain"


def _from_first_row(record: Record, text_field: str, where: str) -> Choice:
    names = {name.lower(): name for name in record}
    strings = [name for name in names if isinstance(record[names[name]], str)]
    usual = [name for name in names if name in TEXT_FIELDS]
    unlabelled = [name for name in strings if not LABEL_FIELD.fullmatch(name)]
    texts = ["text"] if "text" in names else usual or unlabelled or strings
    pair = next((pair for pair in ROW_FIELDS if names.keys() >= set(pair)), None)
    if not (text_field or pair or len(texts) == 1):
        raise UserError(
            f"{where}: cannot tell which field is the text among {listed(record)}; "
            "pass --text_field=NAME, or --text_field=PROMPT,ANSWER"
        )
    choice = named(names_in(text_field, record) or [names[name] for name in pair or texts])
    return replace(choice, left_out=tuple(name for name in record if name not in choice.used))
