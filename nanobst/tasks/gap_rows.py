"""A task that trains on whole documents, and may be tested on gaps. A hash of its text decides a document's split."""

import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np

from nanobst.batch import Batch
from nanobst.data.answers import document_opening, some_to_check
from nanobst.data.fim import Fim
from nanobst.data.holdout import document_hash
from nanobst.data.splits import Split, as_batch
from nanobst.disk_cache import digest
from nanobst.errors import UserError
from nanobst.randomness import derive_seed, row_seeds
from nanobst.tasks.interface import Settings
from nanobst.tasks.task_file import GapText
from nanobst.tasks.task_rows import ExampleTask
from nanobst.tokenizer.base import Tokenizer

CHECKED_DOCUMENTS = 50


class GapTask(ExampleTask):
    has_documents = True

    def split(self, name: str, tokenizer: Tokenizer) -> Split:
        return (Gaps if self.file.has_gaps and name != "train" else Documents)(self, tokenizer, name)

    def settings(self, splits: Mapping[str, Split]) -> Settings:
        return Settings({}, {})

    def unseen_prompt(self, tokenizer: Tokenizer, seed: int) -> str:
        return ""  # the model then writes a whole document

    def _key(self, prompt: str, tokenizer: Tokenizer) -> int:
        return document_hash(tokenizer.encode(prompt), tokenizer)


class Documents(Split):
    """Rows of as many whole documents as fit, each after an EOS. Of one that is too long, a row holds a window."""

    def __init__(self, task: GapTask, tokenizer: Tokenizer, name: str) -> None:
        config, texts = task.config, [example.prompt for example in task.examples(name)]
        self.task, self.file, self.tokenizer = task, task.file, tokenizer
        self.texts = self.prompts = texts
        self.size, self.width, self.endless = len(texts), config.block_size + 1, name == "train"
        self.fim = Fim(tokenizer.eos_id, tokenizer.plain_size, config.goal_range, True)
        shares = [config.val_fraction, config.test_fraction] if self.endless else []
        self.fingerprint = digest("documents", name, texts, [*map(task.file.hold_out_key, texts)], shares)
        self.has_beliefs = self.file.has_beliefs and len(texts) > 1  # one to fit a probe, and one to score it
        if self.has_beliefs:  # a mistake must not wait for the end of training
            self.beliefs(texts[:CHECKED_DOCUMENTS])
            if self.file.has_next_tokens:
                self.next_tokens(texts[:CHECKED_DOCUMENTS])

    def beliefs(self, texts: Sequence[str]) -> list[np.ndarray]:
        return self.file.arrays("beliefs", texts, self.encode)

    def next_tokens(self, texts: Sequence[str]) -> list[np.ndarray]:
        """(tokens, V) for each text, with a column for each id of the tokenizer."""
        if self.file.tokens is None:
            raise UserError(f"next_tokens in {self.file.name} has a column for each of its TOKENS; list them")
        ids = [self.encode(token)[0] for token in self.file.tokens]
        columns = np.equal.outer(ids, np.arange(max(ids) + 1))
        return [rows @ columns for rows in self.file.arrays("next_tokens", texts, self.encode, len(ids))]

    @cached_property
    def longest_documents(self) -> int:
        are_alike = len({len(self.encode(text)) for text in self.texts}) == 1
        return int(self.rows(np.arange(1)).scored.sum()) if are_alike else self.width - 1

    def rows(self, indices: np.ndarray) -> Batch:
        return self.training_rows(0, indices)

    def training_rows(self, seed: int, numbers: np.ndarray) -> Batch:
        seeds = row_seeds(derive_seed(seed, "documents"), numbers)
        pairs = zip(numbers.tolist(), seeds.tolist(), strict=True)
        rows = [self._row(number, random.Random(own)) for number, own in pairs]
        tokens = np.array([row + [self.tokenizer.eos_id] * (self.width - len(row)) for row in rows])
        if self.task.config.gpt_mode == "fim":
            return as_batch(*self.fim.apply(tokens, seed, numbers))
        return as_batch(tokens, np.arange(1, self.width) < np.array([[len(row)] for row in rows]))

    def _row(self, number: int, rng: random.Random) -> list[int]:
        """Each document keeps room for a fim GPT's extra token, so that all models get the same ones, uncut."""
        row, room = [self.tokenizer.eos_id], self.width - 1
        for place in count(number):
            text = self.texts[place % len(self.texts)]
            text = self.task.training_example(rng).prompt if self.endless else text
            ids = document_opening(self.tokenizer) + self.encode(text)
            if len(ids) + 2 <= room or len(row) == 1:
                row += [*ids, self.tokenizer.eos_id]
            room -= len(ids) + 2
            if room < 3:
                break
        if len(row) <= self.width:
            return row
        # The draw reaches past both ends, so that they get their turn.
        first = rng.randrange(1 - self.width // 2, len(row) - self.width // 2)
        return row[min(max(first, 0), len(row) - self.width) :][: self.width]

    def encode(self, text: str) -> list[int]:
        try:
            return self.tokenizer.encode(text)
        except UserError as error:
            raise UserError(
                f"{self.file.name} gave the text {text!r:.80}, and {error} "
                "(a new run reads any text whose tokens the file lists in TOKENS)"
            ) from None


class Gap(NamedTuple):
    text: GapText
    start: list[int]  # after the prompt's prefix
    middle: list[int]
    goal: list[int]


class Gaps(Documents):
    """Row n is held-out documents, for the loss, and comes with gap n, for the accuracy."""

    join_tries = 0  # draws weighed for one answer; 0 until they are fitted to the file's ANSWER_FLOPS

    def __init__(self, task: GapTask, tokenizer: Tokenizer, name: str) -> None:
        super().__init__(task, tokenizer, name)
        gaps = ExampleTask(task.file, task.config, "gap").examples(name)
        self.gaps, self.size = [*map(self._encode_gap, gaps)], len(gaps)
        self.prompts = self.texts + [gap.prompt for gap in gaps]
        self.fingerprint, self.check = digest(self.fingerprint, gaps), self._check
        for index, gap in some_to_check([*enumerate(self.gaps)]):
            if (decoded := self.middle_text(gap, gap.middle)) != gap.text.middle:
                raise UserError(
                    f"the middle of the gap {tuple(gap.text)!r:.80} of {self.file.name} comes back from the "
                    f"{tokenizer.name} tokenizer as {decoded!r:.80}; make start + middle + goal read as one text"
                )
            if not self._check(index, decoded):
                raise UserError(
                    f"check rejects the gap {tuple(gap.text)!r:.80} that {self.file.name} gives; correct one of them"
                )

    def middle_text(self, gap: Gap, ids: list[int]) -> str:
        """The text that these ids put between the start and the goal, to which a token may have given a space."""
        whole = self.tokenizer.decode([*gap.start, *ids, *gap.goal])
        return whole.removeprefix(gap.text.start).removesuffix(gap.text.goal)

    def _check(self, index: int, middle: str) -> bool:
        start, own, goal = self.gaps[index].text
        return self.task.check(start, middle, goal) if self.task.check else middle == own

    def _encode_gap(self, text: GapText) -> Gap:
        self.encode(text.prompt)  # for its message
        stem = text.middle.rstrip(" ") or text.middle  # a space belongs to the word after it
        start, middle = self.tokenizer.encode_pair(text.start, stem)
        return Gap(text, start, middle, self.tokenizer.encode_continued(text.middle[len(stem) :] + text.goal))
