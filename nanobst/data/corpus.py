"""One source of data (a prepared folder, token files or raw files), and the tokenizer for a set of them."""

import difflib
import glob
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from nanobst.config import Config
from nanobst.data import describing, prepared
from nanobst.data.failed_downloads import refuse_failed_download
from nanobst.data.prepared import Part
from nanobst.data.token_files import LLAMA3_MAGIC, TokenStream, id_type, open_token_file, shard_magic
from nanobst.errors import UserError, say, warn
from nanobst.ingest import finding, recipes, tokenizing
from nanobst.ingest.holdout import Shares, cuts_by_position
from nanobst.ingest.raw_file import RawFile, common_layout, line_format_of
from nanobst.ingest.split_names import File, by_split, meant_for
from nanobst.tasks import task
from nanobst.tasks.line_format import LineFormat
from nanobst.tokenizer.chat import for_chats
from nanobst.tokenizer.kinds import (
    Tokenizer,
    char_tokenizer,
    ids_tokenizer,
    load_tokenizer,
    tokenizer_from_state,
)
from nanobst.tokenizer.meta_pkl import read_meta_pkl
from nanobst.tokenizer.vocabularies import is_made_from_text

GPT2_SIZES = range(50257, 50305)  # nanoGPT pads the vocabulary


@dataclass
class Corpus:
    paths: list[str]
    weight: float | None
    folder: Path | None = None  # prepared by us; or else one of the next two
    tokens: dict[str, list[Path]] = field(default_factory=dict)
    raw: tokenizing.RawSplits = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.paths[0] + (f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else "")

    @property
    def raw_files(self) -> list[RawFile]:
        return [file for files in self.raw.values() for file in files]

    @cached_property
    def meta(self) -> dict[str, Any]:
        """Our meta.json, or the facts in nanoGPT's meta.pkl, in or beside this data."""
        folder = self.folder or (self.tokens["train"][0].parent if self.tokens else None)
        if folder and prepared.is_ours(folder):
            return prepared.read_meta(folder)
        return read_meta_pkl(folder / "meta.pkl") if folder and (folder / "meta.pkl").is_file() else {}

    @property
    def layout(self) -> str:
        return common_layout(self.raw_files) if self.raw else self.meta["layout"] if self.folder else "text"

    @property
    def line_format(self) -> LineFormat | None:
        return line_format_of(self.layout)

    @property
    def has_chats(self) -> bool:
        return any(file.has_chats for file in self.raw_files) or bool(self.meta.get("has_chats"))

    def notes(self, part: Part) -> list[str]:
        """For the user: how this data is read, or was when it was prepared."""
        read = describing.how_files_are_read(self.raw) if self.raw else part.meta.get("read", [])
        return [*read, *describing.what_preparing_found(part.meta)]

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The one that is stored with the data."""
        if self.meta.get("format") == prepared.FORMAT:
            return tokenizer_from_state(self.meta["tokenizer"])
        if itos := self.meta.get("itos"):
            try:
                chars = [itos[token] for token in range(len(itos))]
            except (KeyError, TypeError):
                raise UserError(f"the itos in {self.name}'s meta.pkl has gaps; number it from 0") from None
            if all(isinstance(char, str) and len(char) == 1 for char in chars):
                return char_tokenizer(chars)
        return None

    def open(self, tokenizer: Tokenizer, shares: Shares) -> dict[str, Part]:
        """The splits that the data comes with, and `shares` of its training part for those it lacks."""

        def lacking(splits: Any) -> Shares:
            return 0.0 if "val" in splits else shares[0], 0.0 if "test" in splits else shares[1]

        size = tokenizer.plain_size
        if self.raw:
            paths = [finding.absolute(path) for path in self.paths]
            folder = tokenizing.cached_folder(self.raw, paths, tokenizer, lacking(self.raw))
            return prepared.open_parts(folder, prepared.read_meta(folder), size)
        if self.folder:
            parts = prepared.open_parts(self.folder, self.meta, size)
        else:
            flat_type = id_type((self.tokenizer or tokenizer).plain_size)
            files = {
                split: [open_token_file(p, flat_type) for p in paths] for split, paths in self.tokens.items()
            }
            parts = {split: Part(TokenStream(own, size)) for split, own in files.items()}
        whole, wanted = parts["train"], lacking(parts)
        val, test = cuts_by_position(len(whole), wanted)
        carved = zip(("val", "test"), (whole[val:test], whole[test:]), wanted, strict=True)
        return parts | {"train": whole[:val]} | {split: part for split, part, share in carved if share}


def find_corpora(value: Any, config: Config, role: str = "train") -> list[Corpus]:
    """`role` is the split whose key gave this value, or "whole" to take no notice of splits."""

    def grouped(files: list[File]) -> dict[str, list[File]]:
        if role == "train" or (role != "whole" and config.rules_version == 1):
            return by_split(files, config.rules_version)
        return {"train": files if role == "whole" else meant_for(role, files)}

    if config.prompt_template and config.rules_version == 1:
        raise UserError("this run began under rules_version=1, which has no prompt_template; drop it")
    corpora = []
    for paths, weight in finding.parse(value):
        paths = [_located(path) for path in paths]
        folders = [path for path in paths if prepared.is_ours(Path(path))]
        if folders and len(paths) > 1 and weight is not None:
            raise UserError(f"{folders[0]} is a prepared folder; give it a weight of its own")
        corpora += [Corpus([path], weight, folder=Path(path)) for path in folders]
        if paths := [path for path in paths if path not in folders]:
            files, skipped = finding.find_files(paths)
            if config.rules_version > 1 and not finding.token_files_among(files):
                files = finding.without_wrapping(files, skipped)
            if tokens := finding.token_files_among(files):
                corpora.append(Corpus(paths, weight, tokens=grouped(tokens)))
            else:
                options = (
                    config.text_field,
                    config.encoding,
                    paths,
                    config.prompt_template,
                    config.rules_version,
                )
                corpora.append(
                    Corpus(paths, weight, raw=grouped(finding.raw_files(files, skipped, *options)))
                )
    return corpora


def _located(path: str) -> str:
    """A path that exists is itself; else it is a name under data/, or a glob."""
    literal = Path(os.path.expanduser(path))
    if path in task.BUILT_IN:
        raise UserError(
            f"the generated rows of {path} mix with no other data; use --dataset={path} by itself"
        )
    if (literal / "prepare.py").is_file() and literal.absolute().parent.name == "data":
        for lines in task.LINE_FORMATS:
            if any(literal.glob(lines.files)):
                return os.path.join(glob.escape(str(literal)), lines.files)
        if not recipes.is_ready(literal):  # its script is not the data
            return str(recipes.find_named(literal.name) or literal)
    elif not os.path.exists(literal) and finding.absolute(path) == path and not any(c in path for c in "*?["):
        if len(path) < 200 and not literal.is_absolute() and (named := recipes.find_named(path)):
            return str(named)
        near = difflib.get_close_matches(path, [*recipes.RECIPES, *task.BUILT_IN], 1, 0.75)
        hint = f"did you mean {near[0]}?" if near else "give a file, a folder, a glob or a name under data/"
        raise UserError(f"there is no dataset {path}; {hint}")
    return str(literal)


def choose_tokenizer(corpora: list[Corpus], config: Config, given: Tokenizer | None) -> Tokenizer:
    """The checkpoint's, else the data's own, else the one that the config names. All data must fit it."""
    tokenizer = given or _new_tokenizer(corpora, config)
    for corpus in corpora:
        if corpus.tokenizer and not _fits(corpus.tokenizer, tokenizer):
            owner = "the model" if given else "this run"
            raise UserError(
                f"{corpus.name} was prepared with another tokenizer ({_described(corpus.tokenizer)}) than "
                f"{owner} has ({_described(tokenizer)}); point --dataset at its raw text instead"
            )
        for lines in task.LINE_FORMATS if corpus.raw else ():
            if (corpus.layout == lines.layout) != (tokenizer.kind == lines.tokenizer_kind):
                raise UserError(
                    f"{corpus.name} does not suit the {tokenizer.name} tokenizer; {lines.noun}s mix with no text"
                )
        if corpus.has_chats:
            tokenizer = for_chats(tokenizer)
            if (
                corpus.tokenizer
                and corpus.tokenizer.conventions.chat_template != tokenizer.conventions.chat_template
            ):
                raise UserError(
                    f"{corpus.name} was prepared with another chat template than the model has; "
                    "point --dataset at its raw chats instead"
                )
    return tokenizer


def _new_tokenizer(corpora: list[Corpus], config: Config) -> Tokenizer:
    name = config.tokenizer
    from_text = is_made_from_text(name)
    if stored := next((corpus for corpus in corpora if corpus.tokenizer), None):
        assert stored.tokenizer
        if name in ("auto", stored.tokenizer.name):
            return stored.tokenizer
        if from_text:
            raise UserError(
                f"{stored.name} was prepared with tokenizer {stored.tokenizer.name}, not {name}; "
                "drop --tokenizer, or prepare it again"
            )
    if lines := corpora[0].line_format:
        return lines.tokenizer(config)
    if not from_text:
        return load_tokenizer(name)
    if bare := next((corpus for corpus in corpora if corpus.tokens), None):
        if name != "auto":
            raise UserError(
                f"{bare.name} holds tokens, and tokenizer={name} is made from text; drop --tokenizer"
            )
        return _presumed_tokenizer(bare, config)
    files = [file for corpus in corpora for file in corpus.raw_files]
    sources = [[finding.absolute(path) for path in corpus.paths] for corpus in corpora]
    return tokenizer_from_state(
        tokenizing.cached_tokenizer("char" if name == "auto" else name, files, sources)
    )


def _presumed_tokenizer(corpus: Corpus, config: Config) -> Tokenizer:
    """Token files that name no tokenizer are GPT-2's, as in nanoGPT, unless a size or a header says no."""
    refuse_failed_download(corpus.tokens["train"][0])  # before a download of our own
    stated = corpus.meta.get("vocab_size")
    size, eos_id = stated if isinstance(stated, int) else config.vocab_size, config.eos_id
    if shard_magic(corpus.tokens["train"][0]) == LLAMA3_MAGIC:
        return ids_tokenizer(size or 128256, eos_id if eos_id >= 0 else 128000)
    if size and size not in GPT2_SIZES:
        if eos_id >= size:
            raise UserError(f"eos_id={eos_id} is outside the vocabulary of {size}; lower it")
        return ids_tokenizer(size, eos_id)
    try:
        tokenizer = load_tokenizer("gpt2")
    except UserError as error:
        warn(f"samples will be ids, not text: {error}")
        return ids_tokenizer(50257, 50256)
    say(f"{corpus.name} names no tokenizer, so its ids are taken to be GPT-2's")
    return tokenizer


def _fits(data: Tokenizer, model: Tokenizer) -> bool:
    """Whether the data's ids mean the same to the model. A model from nanoGPT has no id for our EOS."""
    if data.identity() == model.identity():
        return True
    size = data.plain_size - (model.eos_id < 0 and data.eos_id == model.plain_size)
    if size > model.plain_size or "ids" in (data.kind, model.kind):
        return size <= model.plain_size
    return all(data.token_bytes(token) == model.token_bytes(token) for token in range(size))


def _described(tokenizer: Tokenizer) -> str:
    return f"{tokenizer.name}, {tokenizer.plain_size} ids"
