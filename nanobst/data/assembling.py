"""The opened parts of all sources, put together as splits."""

from dataclasses import dataclass, replace

import numpy as np

from nanobst.config import Config
from nanobst.data.checking import check_for, load_checker
from nanobst.data.corpus import Corpus
from nanobst.data.fim import Fim
from nanobst.data.prepared import Part
from nanobst.data.splits import Chain, Mixture, Rows, Split, Windows
from nanobst.disk_cache import digest
from nanobst.errors import UserError, warn
from nanobst.tokenizer.kinds import Tokenizer

Sources = list[tuple[Corpus, Part]]  # of one split
WHOLE = "whole"  # in place of a split's name: every row and token, in order


def eos_of(config: Config, tokenizer: Tokenizer) -> int:
    eos_id = config.eos_id if config.eos_id >= 0 else tokenizer.eos_id
    if eos_id < 0 and config.needs_eos:
        raise UserError(
            "this model needs an EOS, and the data has none; set eos_id, to an unused id if need be"
        )
    return eos_id


def rows_that_fit(split: str, sources: Sources, block_size: int) -> Sources:
    kept = []
    for corpus, part in sources:
        if part.rows is not None and len(part) and (needed := part.rows["length"] - 1).max() > block_size:
            fits = needed <= block_size
            rows = "rows" if split == WHOLE else f"{split} rows"
            count = f"{np.count_nonzero(~fits):,} of the {len(fits):,}"
            news = f"{count} {rows} of {corpus.name} are longer than block_size={block_size}"
            if not fits.any():
                raise UserError(f"{news}; raise it to {needed.max()}")
            warn(f"{news} and are left out; block_size={needed.max()} would fit them all")
            part = replace(part, rows=part.rows[fits])
        kept.append((corpus, part))
    return kept


@dataclass
class Assembler:
    config: Config
    tokenizer: Tokenizer
    fim: Fim | None = None
    grade_eos: bool = True

    def splits(self, sources: dict[str, Sources]) -> dict[str, Split]:
        indexes = [part.rows for own in sources.values() for _, part in own if part.rows is not None]
        width = max((int(rows["length"].max(initial=0)) for rows in indexes), default=0)
        return {name: self._joined(name, own, width) for name, own in sources.items()}

    def _joined(self, name: str, sources: Sources, width: int) -> Split:
        eos_id, checker = eos_of(self.config, self.tokenizer), load_checker(self.config)
        if checker and name != "train" and all(part.rows is None for _, part in sources):
            raise UserError(
                f"{sources[0][0].name} is running text, with no answers for --checker to check; drop it"
            )
        splits = [self._split(name, corpus, part, width) for corpus, part in sources]
        if checker or any(part.meta.get("several_answers") for _, part in sources):
            for split, (_, part) in zip(splits, sources, strict=True):
                if isinstance(split, Rows):
                    split.check = check_for(split, part, self.tokenizer, checker)
        if len(splits) == 1:
            return splits[0]
        if name == WHOLE:
            return Chain(splits, eos_id)
        weights = [corpus.weight or split.size for (corpus, _), split in zip(sources, splits, strict=True)]
        return Mixture(splits, weights, eos_id, name == "train")

    def _split(self, name: str, corpus: Corpus, part: Part, width: int) -> Split:
        config, eos_id = self.config, eos_of(self.config, self.tokenizer)
        split: Split
        if part.rows is None:
            padding = max(eos_id, 0) if name == WHOLE else None
            split = Windows(part.tokens, config.block_size, config.shift_windows, self.fim, padding)
        else:
            grade_eos = self.grade_eos and not corpus.line_format
            split = Rows(part.tokens, part.rows, width, eos_id, grade_eos, part.scored)
        if split.size < 1:
            more = "add data" if name in ("train", WHOLE) else f"raise {name}_fraction or add data"
            raise UserError(
                f"the {name} split of {corpus.name} has {len(part):,} tokens, and one window needs "
                f"block_size + 1 = {config.block_size + 1}; lower block_size, or {more}"
            )
        split.fingerprint = digest(part.tokens.fingerprint(), part.checksum, len(part))
        split.holds_eos = part.holds_eos(eos_id)
        return split
