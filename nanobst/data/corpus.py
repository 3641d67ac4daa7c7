"""One source of data: a prepared folder or token files. `nanobst.ingest` adds raw files, and finds them."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanobst.config import Config
from nanobst.data import describing, prepared, spelling
from nanobst.data.contents import documents_in
from nanobst.data.prepared import Part
from nanobst.data.sides import Shares
from nanobst.data.token_files import TokenStream, id_type, open_token_file
from nanobst.errors import UserError
from nanobst.paths import checkout_root
from nanobst.tokenizer.kinds import Tokenizer, char_tokenizer, tokenizer_from_state
from nanobst.tokenizer.meta_pkl import read_meta_pkl
from nanobst.upgrade.folders import with_items

if TYPE_CHECKING:
    from nanobst.tasks.line_format import LineFormat


@dataclass
class Corpus:
    paths: list[str]
    weight: float | None
    folder: Path | None = None  # prepared by us; or else the token files of each split
    tokens: dict[str, list[Path]] = field(default_factory=dict)
    eos_id: int = -1  # the key of that name, which says where the documents of token files end

    @property
    def name(self) -> str:
        return self.paths[0] + (f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else "")

    @cached_property
    def meta(self) -> dict[str, Any]:
        """Our meta.json, or the facts in nanoGPT's meta.pkl, in or beside this data."""
        folder = self.folder or (self.tokens["train"][0].parent if self.tokens else None)
        if folder and prepared.is_ours(folder):
            return prepared.read_meta(folder)
        return read_meta_pkl(folder / "meta.pkl") if folder and (folder / "meta.pkl").is_file() else {}

    @property
    def layout(self) -> str:
        return self.meta["layout"] if self.folder else "text"

    @property
    def line_format(self) -> "LineFormat | None":
        if self.layout in ("text", "rows"):
            return None
        from nanobst.tasks.task import line_format_of

        return line_format_of(self.layout)

    @property
    def has_chats(self) -> bool:
        return bool(self.meta.get("has_chats"))

    def readings(self) -> list[str]:
        """For the user: how raw files are about to be read."""
        return []

    def notes(self, part: Part) -> list[str]:
        """For the user: how this data is read, or was when it was prepared."""
        return [*(self.readings() or part.meta.get("read", [])), *describing.what_preparing_found(part.meta)]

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

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Refuse one that cannot read this data's raw files."""

    def open(self, tokenizer: Tokenizer, shares: Shares) -> dict[str, Part]:
        """The splits that the data comes with, and `shares` of its training part for those it lacks."""
        size = tokenizer.plain_size
        if self.folder:
            parts = prepared.open_parts(self.folder, self.meta, size)
            parts = {split: with_items(part, self.tokenizer or tokenizer) for split, part in parts.items()}
        else:
            flat_type = id_type((self.tokenizer or tokenizer).plain_size)
            files = {
                split: [open_token_file(p, flat_type) for p in paths] for split, paths in self.tokens.items()
            }
            parts = {
                split: Part(TokenStream(own, size), documents_in(own, tokenizer, self.eos_id))
                for split, own in files.items()
            }
        whole, wanted = parts["train"], shares.unless_in(parts)
        val, test = wanted.cuts(len(whole))
        carved = zip(("val", "test"), (whole[val:test], whole[test:]), (wanted.val, wanted.test), strict=True)
        return parts | {"train": whole[:val]} | {split: part for split, part, share in carved if share}


def find_corpora(value: Any, config: Config, role: str = "train") -> list[Corpus]:
    """`role` is the split whose key gave this value, or "whole" to take no notice of splits."""
    corpora = []
    for paths, weight in spelling.parse(value):
        if len(paths) == 1 and (folder := _prepared_folder(paths[0])):
            corpora.append(Corpus([str(folder)], weight, folder))
        else:
            from nanobst.ingest.corpora import corpora_in  # a run on a prepared folder never loads this

            corpora += corpora_in(paths, weight, config, role)
    return corpora


def _prepared_folder(path: str) -> Path | None:
    places = Path(os.path.expanduser(path)), Path.cwd() / "data" / path, checkout_root() / "data" / path
    found = next(filter(os.path.exists, places), None)
    is_a_task_too = found and found.name in spelling.BUILT_IN  # whose own files come first
    return found if found and not is_a_task_too and prepared.is_ours(found) else None
