"""The opened parts of all sources, put together as splits."""

from dataclasses import dataclass, replace

import numpy as np

from nanobst.config import Config
from nanobst.data.checking import check_for, load_checker
from nanobst.data.corpus import Corpus
from nanobst.data.fim import Fim
from nanobst.data.prepared import ROW, Part
from nanobst.data.splits import Chain, Mixture, Rows, Split, Windows
from nanobst.disk_cache import digest
from nanobst.errors import UserError, say
from nanobst.tokenizer.kinds import Tokenizer

WHOLE = "whole"  # in place of a split's name: every row and token, in order


@dataclass
class Source:
    corpus: Corpus
    part: Part
    # These two describe the data as it was read, before any of it is left out or cut.
    fingerprint: str
    size: int  # whole windows, or rows that fit one

    @classmethod
    def of(cls, corpus: Corpus, part: Part, block_size: int | None) -> "Source":
        count = len(part)
        if part.rows is not None and block_size:
            count = int(np.count_nonzero(part.rows["length"] <= block_size + 1))
        size = count if part.rows is not None else (count - 1) // (block_size or 1)
        return cls(corpus, part, digest(part.tokens.fingerprint(), part.checksum, count), size)


Sources = list[Source]  # of one split


def eos_of(config: Config, tokenizer: Tokenizer) -> int:
    eos_id = config.eos_id if config.eos_id >= 0 else tokenizer.eos_id
    if eos_id < 0 and config.needs_eos:
        raise UserError(
            "this model needs an EOS, and the data has none; set eos_id, to an unused id if need be"
        )
    return eos_id


def fitted(split: str, source: Source, block_size: int) -> Source:
    """Training leaves out the rows that are too long. A held-out one is scored in windows, whatever the block_size."""
    part = source.part
    if part.rows is None or not len(part) or (needed := part.rows["length"] - 1).max() <= block_size:
        return source
    count = f"{np.count_nonzero(needed > block_size):,} of the {len(needed):,} {'' if split == WHOLE else f'{split} '}"
    news = f"{count}rows of {source.corpus.name} are longer than block_size={block_size}"
    if split == "train" and needed.min() > block_size:
        raise UserError(f"{news}; raise it to {needed.max()}")
    fate = "left out" if split == "train" else "read a window at a time"
    say(f"{news} and are {fate}; block_size={needed.max()} would fit them all")
    return replace(
        source, part=part[needed <= block_size] if split == "train" else _in_windows(part, block_size)
    )


def _in_windows(part: Part, block_size: int) -> Part:
    """Each scored token stays scored once. The last window asks for the answer, if that fits in it."""
    assert part.rows is not None
    rows, asks = [], []
    for start, answer, length in part.rows.tolist():
        is_scored = (
            np.arange(length) >= answer if part.scored is None else part.scored[start : start + length]
        )
        end = length if length <= block_size + 1 else int(np.flatnonzero(is_scored)[-1]) + 1
        fits = end <= block_size + 1 or not is_scored[end - block_size - 1 : end].all()
        for stop in range(end, answer, -block_size):
            first = max(stop - block_size - 1, 0)
            if is_scored[first + 1 : stop].any():
                rows.append((start + first, int(is_scored[first + 1 : stop].argmax()) + 1, stop - first))
                asks.append(fits and stop == end)
    return replace(part, rows=np.array(rows, ROW), asks=np.array(asks))


@dataclass
class Assembler:
    config: Config
    tokenizer: Tokenizer
    fim: Fim | None = None
    grade_eos: bool = True

    def splits(self, sources: dict[str, Sources]) -> dict[str, Split]:
        indexes = [
            source.part.rows for own in sources.values() for source in own if source.part.rows is not None
        ]
        width = max((int(rows["length"].max(initial=0)) for rows in indexes), default=0)
        return {name: self._joined(name, own, width) for name, own in sources.items()}

    def _joined(self, name: str, sources: Sources, width: int) -> Split:
        eos_id, checker = eos_of(self.config, self.tokenizer), load_checker(self.config)
        if checker and name != "train" and all(source.part.rows is None for source in sources):
            raise UserError(
                f"{sources[0].corpus.name} is running text, with no answers for --checker to check; drop it"
            )
        splits = [self._split(name, source, width) for source in sources]
        if name != "train" and (checker or any(own.part.meta.get("several_answers") for own in sources)):
            for split, source in zip(splits, sources, strict=True):
                if isinstance(split, Rows):
                    split.check = check_for(split, source.part, self.tokenizer, checker, self.config.checker)
        if len(splits) == 1:
            return splits[0]
        if name == WHOLE:
            return Chain(splits, eos_id)
        weights = [source.corpus.weight or max(source.size, 1) for source in sources]
        return Mixture(splits, weights, eos_id, name == "train")

    def _split(self, name: str, source: Source, width: int) -> Split:
        config, eos_id, part = self.config, eos_of(self.config, self.tokenizer), source.part
        split: Split
        if part.rows is None:
            padding = max(eos_id, 0) if name == WHOLE else None
            split = Windows(part.tokens, config.block_size, config.shift_windows, self.fim, padding)
        else:
            grade_eos = self.grade_eos and not source.corpus.line_format
            split = Rows(part.tokens, part.rows, width, eos_id, grade_eos, part.scored, part.asks)
            split.unasked = 0 if part.asks is None else len(part.items) - int(part.asks.sum())
        if split.size < 1:
            more = "add data" if name in ("train", WHOLE) else f"raise {name}_fraction or add data"
            raise UserError(
                f"the {name} split of {source.corpus.name} has {len(part):,} tokens, and one window needs "
                f"block_size + 1 = {config.block_size + 1}; lower block_size, or {more}"
            )
        split.fingerprint, split.holds_eos = source.fingerprint, part.meta.get("holds_eos", False)
        return split
