"""One source of data, and the splits that it comes with."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nanobst.data import prepared
from nanobst.data.holdout import Fractions
from nanobst.data.prepared import Part
from nanobst.tokenizer.kinds import Tokenizer, tokenizer_from_state


@dataclass
class Corpus:
    """A prepared folder. `nanobst.ingest.corpora` has the other kinds: raw files, and other tools' tokens."""

    paths: list[str]
    weight: float | None
    meta: dict[str, Any]  # its meta.json, or as much of one as is known

    @property
    def name(self) -> str:
        return self.paths[0] + (f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else "")

    @property
    def layout(self) -> str:
        """text, rows or graphs."""
        return self.meta["layout"]

    @property
    def has_chats(self) -> bool:
        return bool(self.meta.get("has_chats"))

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The one that is stored with the data."""
        return tokenizer_from_state(self.meta["tokenizer"]) if "tokenizer" in self.meta else None

    def stored_parts(self, tokenizer: Tokenizer) -> dict[str, Part]:
        parts = prepared.open_parts(Path(self.paths[0]), self.meta, tokenizer.plain_size)
        if not len(parts["train"].items):
            from nanobst.upgrade.folders import with_items

            return {split: with_items(part, self.tokenizer or tokenizer) for split, part in parts.items()}
        return parts

    def open(self, tokenizer: Tokenizer, fractions: Fractions) -> dict[str, Part]:
        """The splits that the data comes with. Those that it lacks are the tail of its training part."""
        parts = self.stored_parts(tokenizer)
        whole, fractions = parts["train"], fractions.unless_in(parts)
        val, test = fractions.tail(len(whole))
        parts["train"] = whole[:val]
        if fractions.val:
            parts["val"] = whole[val:test]
        if fractions.test:
            parts["test"] = whole[test:]
        return parts
