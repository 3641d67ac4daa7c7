"""Keep held-out documents and prompts out of training, whichever files, folders and tasks they came from."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F

from nanobst.batch import Batch
from nanobst.data.assembling import Source, Sources
from nanobst.data.contents import ITEM, as_items
from nanobst.data.prepared import Part
from nanobst.data.splits import Split
from nanobst.errors import UserError
from nanobst.randomness import derive_seed

ROWS_PER_READ, MOST_DRAWS = 4096, 2000
NONE_LEFT = (
    "val_dataset and test_dataset hold nearly every prompt of the training data, which leaves none to train on; "
    "give them fewer"
)


def held_out_items(sources: Mapping[str, Sources], keys: Mapping[str, list[int]]) -> dict[str, np.ndarray]:
    """Of val and test: the items of their files, or the `keys` of their generated rows."""
    held = {split: as_items(np.zeros(len(own)), own) for split, own in keys.items()}
    held |= {split: np.concatenate([source.part.items for source in own]) for split, own in sources.items()}
    return {split: items for split, items in held.items() if split != "train"}


def training_items(sources: Mapping[str, Sources], held: Mapping[str, np.ndarray]) -> np.ndarray:
    none = np.empty(0, ITEM)
    items = np.concatenate([none, *(source.part.items for source in sources.get("train", []))])
    return items[~np.isin(items["key"], whole_keys(np.concatenate([none, *held.values()])))]


def whole_keys(items: np.ndarray) -> np.ndarray:
    """Without the document that a tail shares with training."""
    return items["key"][items["start"] >= 0]


def overlaps(train: Sources, held: Mapping[str, np.ndarray]) -> Counter[str]:
    """For each held-out split, how many rows or documents of the training files are in it too."""
    return Counter(
        {split: sum(len(_held_in(own.part, items)[0]) for own in train) for split, items in held.items()}
    )


def without_held_out(source: Source, held: Mapping[str, np.ndarray]) -> Source:
    part = source.part
    places, kept_tokens = _held_in(part, np.concatenate([part.items[:0], *held.values()]))
    if not len(places):
        return source
    if part.rows is not None:
        part = part[np.delete(np.arange(len(part)), places)]
    else:
        starts, ends = _spans(part)
        is_last = places == len(starts) - 1  # its first EOS stays, to end the document before it
        edges = np.stack([starts[places] + np.maximum(kept_tokens, is_last), ends[places]], axis=1).ravel()
        spans = np.concatenate([[0], edges, [len(part)]]).reshape(-1, 2)
        part = replace(part, tokens=part.tokens.pieces(spans.tolist()))
    if len(part) <= (part.rows is None):
        raise UserError(
            f"all of {source.corpus.name} is held out, which leaves nothing to train on; give it more "
            f"{'documents' if part.rows is None else 'prompts'} that differ, or other validation and test data"
        )
    return replace(source, part=part)


def _held_in(part: Part, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of a part's items are held out, and how many tokens at the start of each are not.

    Where a split is a tail, its first document began in training, and only the rest of it is held out.
    """
    places = np.flatnonzero(np.isin(part.items["key"], held["key"]))
    keys = part.items["key"][places]
    held = np.sort(held[np.isin(held["key"], keys)], order=["key", "start"])  # records are slow to sort
    latest = held["start"][np.searchsorted(held["key"], keys, "right") - 1]
    before = np.maximum(-latest, 0)
    if part.rows is not None:
        return places, before
    starts, ends = _spans(part)
    reaches = (ends - starts)[places] > before
    return places[reaches], before[reaches]


def _spans(text: Part) -> tuple[np.ndarray, np.ndarray]:
    return text.items["start"], np.append(text.items["start"][1:], len(text))


def prompts_of(batch: Batch) -> list[tuple[int, ...] | None]:
    """The ids before each row's answer; None for running text."""
    if batch.graded is None:
        return [None] * len(batch.tokens)
    rows = zip(batch.tokens.tolist(), batch.graded.tolist(), strict=True)
    return [tuple(tokens[: graded.index(True) + 1]) if any(graded) else None for tokens, graded in rows]


class Without(Split):
    """For a task that makes ids and no texts: a training row with a prompt of the `held_out` splits is drawn again."""

    def __init__(self, whole: Split, held_out: list[Split], eos_id: int) -> None:
        self.whole, self.held_out, self.eos_id = whole, held_out, eos_id
        self.size, self.width, self.endless = whole.size, whole.width, whole.endless
        self.fingerprint, self.first_answer = whole.fingerprint, whole.first_answer
        self.longest_answer = whole.longest_answer

    @cached_property
    def prompts(self) -> set[tuple[int, ...]]:
        batches = (
            split.rows(np.arange(first, min(first + ROWS_PER_READ, split.size)))
            for split in self.held_out
            for first in range(0, split.size, ROWS_PER_READ)
        )
        return {prompt for batch in batches for prompt in prompts_of(batch) if prompt}

    def rows(self, indices: np.ndarray) -> Batch:
        return self.whole.rows(indices)

    def training_rows(self, seed: int, numbers: np.ndarray) -> Batch:
        numbers = np.asarray(numbers)
        batch = self.whole.training_rows(seed, numbers)
        for draw in range(MOST_DRAWS):
            taken = [row for row, prompt in enumerate(prompts_of(batch)) if prompt and prompt in self.prompts]
            if not taken:
                return batch
            again = self.whole.training_rows(derive_seed(seed, "again", draw), numbers[taken])
            width = max(batch.tokens.size(1), again.tokens.size(1))
            old, new = self._widened(batch, width), self._widened(again, width)
            for field, rows in zip(old, new, strict=True):
                field[taken] = rows
            batch = Batch(*old)
        raise UserError(NONE_LEFT)

    def _widened(self, batch: Batch, width: int) -> list[torch.Tensor]:
        assert batch.graded is not None
        more = 0, width - batch.tokens.size(1)
        return [
            F.pad(batch.tokens, more, value=self.eos_id),
            F.pad(batch.scored, more),
            F.pad(batch.graded, more),
        ]
