"""Turn a file's `example(rng)` into splits. A hash of the prompt decides which split an example belongs to."""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from tqdm import tqdm

from nanobst.batch import Batch
from nanobst.config import Config
from nanobst.data.answers import encode_row, for_decoded_rows, lead_of, load_checker, opening, some_to_check
from nanobst.data.holdout import NONE_LEFT, text_hash
from nanobst.data.splits import SHORT_ANSWER_TOKENS, Split, as_batch
from nanobst.disk_cache import digest, drawn_once
from nanobst.errors import UserError
from nanobst.randomness import derive_seed, row_seeds
from nanobst.tasks.interface import Settings, Task
from nanobst.tasks.task_file import Example, TaskFile
from nanobst.tokenizer.base import EOS, Tokenizer, is_made_from_text
from nanobst.tokenizer.kinds import CharTokenizer, JsonTokenizer, WordTokenizer, load_tokenizer
from nanobst.tokenizer.vocabularies import bpe_size, train_bpe

SURVEY_ROWS = 10_000  # the examples that the alphabet, the width and the fingerprint come from
PATIENCE = 5000  # examples in a row that are of no use to a split, before we stop looking


class ExampleTask(Task):
    def __init__(self, file: TaskFile, config: Config, maker: str = "example") -> None:
        """`maker` is the file's function that draws the examples."""
        self.file, self.config, self.maker = file, config, maker
        self.make: Callable[[random.Random], Any] = getattr(file, maker)
        self.check = load_checker(config, file.check_parameters) or file.check
        self.is_left_out: Callable[[str], bool] = lambda _: False  # a prompt that other data holds out

    def tokenizer(self, given: Tokenizer | None) -> Tokenizer:
        tokenizer = (given or self._new_tokenizer()).with_conventions(writes_own_space=True)
        if tokenizer.eos_id < 0:
            raise UserError("a task's rows end in an EOS, and this model has none; start from another")
        if tokenizer.conventions.pretrained:  # a goal then ends in an EOS, as a row does
            tokenizer = tokenizer.with_conventions(has_documents=True)
        tokenizer.prompt_prefix = opening(tokenizer)
        return tokenizer

    def _new_tokenizer(self) -> Tokenizer:
        name, tokens = self.config.tokenizer, self.file.tokens
        if not is_made_from_text(name):
            return load_tokenizer(name)
        if name.startswith("bpe:"):
            return JsonTokenizer(train_bpe(self._texts(), bpe_size(name)), EOS, name)
        if name == "char" or tokens is None:
            return CharTokenizer(sorted(self.characters()))
        return WordTokenizer(tokens, " " in self.characters() and not any(" " in token for token in tokens))

    def _texts(self) -> list[str]:
        return [text for example in self.survey for text in (example.prompt, *example.right_answers)]

    def characters(self) -> set[str]:
        return set("".join(self._texts()).replace(EOS, "")).union(*self.file.tokens or ())

    def split(self, name: str, tokenizer: Tokenizer) -> Split:
        return TaskRows(self, tokenizer, name, self.examples(name))

    def settings(self, splits: Mapping[str, Split]) -> Settings:
        own = [split for split in splits.values() if isinstance(split, TaskRows)]
        required = {"answer_length": own[0].answer_length} if own[0].answer_length else {}
        is_short = max(split.longest_answer for split in own) <= SHORT_ANSWER_TOKENS
        return Settings(required, {"bst_pairs_per_token": 0} if is_short else {})

    def unseen_prompt(self, tokenizer: Tokenizer, seed: int) -> str:
        """With val_fraction=0 nothing is unseen, and any prompt has to do."""
        rng = random.Random(derive_seed(seed, "prompt"))
        prompts = (self.make(rng).prompt for _ in range(PATIENCE))
        unseen = next((prompt for prompt in prompts if self.side(prompt) == "val"), None)
        return self.make(rng).prompt if unseen is None else unseen

    def checker(self, tokenizer: Tokenizer) -> Callable[[str, str], bool] | None:
        if self.check is None or self.has_documents:
            return None
        return for_decoded_rows(self.check, tokenizer, self.survey[0].prompt, self.survey[0].answer)

    def keys(self, split: Any, tokenizer: Tokenizer) -> list[int]:
        return [self._key(prompt, tokenizer) for prompt in split.prompts]

    def leave_out(self, keys: set[int], tokenizer: Tokenizer) -> bool:
        self.is_left_out = lambda prompt: self._key(prompt, tokenizer) in keys
        return True

    def _key(self, prompt: str, tokenizer: Tokenizer) -> int:
        return text_hash(prompt.rstrip(" "))

    def side(self, prompt: str) -> str:
        """Validation takes the low hashes and the test the high ones, so that neither moves the other."""
        key = self.file.hold_out_key(prompt).encode(errors="replace").decode()
        place = derive_seed("hold out", key) / 2**63
        if place < self.config.val_fraction:
            return "val"
        return "test" if place > 1 - self.config.test_fraction else "train"

    def training_example(self, rng: random.Random) -> Example:
        for _ in range(PATIENCE):
            example = self.make(rng)
            if self.side(example.prompt) == "train" and not self.is_left_out(example.prompt):
                return example
        raise UserError(NONE_LEFT)

    @cached_property
    def survey(self) -> list[Any]:
        """The same examples in every run, whatever its seed."""
        for seed in range(50):  # resuming, and running on several ranks, make a row again from its seed
            before = random.getstate()
            once, again = (self.make(random.Random(seed)) for _ in range(2))
            if once != again or random.getstate() != before:
                raise UserError(
                    f"{self.maker} in {self.file.name} depends on more than its rng; draw with rng.choice, rng.randint "
                    "and so on, not from the global random or numpy.random, and keep no state between calls"
                )
        return drawn_once(self._name_of("survey"), self._draw_survey)

    def _draw_survey(self) -> list[Any]:
        seed = derive_seed("task", "val")
        numbers = tqdm(range(SURVEY_ROWS), f"reading {self.file.name}", leave=False, delay=2, disable=None)
        return [self.make(random.Random(seed + number)) for number in numbers]

    def _name_of(self, part: str) -> str:
        shares = self.config.val_fraction, self.config.test_fraction
        return digest(self.file.name, self.file.changed_keys, shares, self.maker, part)

    def examples(self, name: str) -> list[Any]:
        """Those of a held-out split or, for training, a sample to measure."""
        # A test that has no share of its own borrows validation's, which is not trained on either.
        side = "val" if name == "test" and not self.config.test_fraction else name
        if side == "val" and not self.config.val_fraction:
            raise UserError(f"val_fraction=0 holds out no prompts of {self.file.name}; raise it")
        if name == "train":
            examples = self.survey
        else:
            examples = drawn_once(self._name_of(name), lambda: self._held_out(name, side))
        if not any(self.side(example.prompt) == side for example in examples):
            fix = "lower val_fraction" if side == "train" else f"raise {side}_fraction"
            raise UserError(
                f"{self.file.name} has too few different prompts to hold some out, and none falls in the {side} "
                f"split; make {self.maker} vary more, or {fix}"
            )
        return examples

    def _held_out(self, name: str, side: str) -> list[Any]:
        """Examples with different prompts: as many as the file asks for, or all that turn up."""
        seed, known = derive_seed("task", name), self.survey if name == "val" else []
        found: dict[str, Any] = {}
        number = last_find = 0
        while len(found) < self.file.held_out_rows and number - last_find < PATIENCE:
            example = known[number] if number < len(known) else self.make(random.Random(seed + number))
            number += 1
            if example.prompt not in found and self.side(example.prompt) == side:
                found[example.prompt], last_find = example, number
        return list(found.values())


class TaskRows(Split):
    """Rows of BOS or EOS, prompt, answer, EOS. Training draws a new one for each number; held-out rows are fixed."""

    def __init__(self, task: ExampleTask, tokenizer: Tokenizer, name: str, examples: list[Example]) -> None:
        """For training, `examples` are only a sample to measure."""
        self.task, self.file, self.tokenizer, self.examples = task, task.file, tokenizer, examples
        self.size, self.endless = len(examples), name == "train"
        self.prompts, self.answer_length = [example.prompt for example in examples], 0
        if self.file.answer_length and tokenizer.kind == ("words" if self.file.tokens else "char"):
            prompt, answer, _ = examples[0]
            spaces = len(tokenizer.encode_pair(prompt, answer)[1]) - len(tokenizer.encode(answer))
            self.answer_length = self.file.answer_length + spaces  # those at a prompt's end go to its answer
        rows = self._encode(examples)
        self.width = max(len(ids) for ids, _ in rows)
        self.holds_eos = any(tokenizer.eos_id in ids[1:-1] for ids, _ in rows)
        self.first_answer = min(start for _, start in rows)
        self.longest_answer = max(len(ids) - start for ids, start in rows)
        shares = [task.config.val_fraction, task.config.test_fraction] if self.endless else []
        keys = list(map(self.file.hold_out_key, self.prompts))
        self.fingerprint = digest("task", name, examples, keys, shares, self.file.changed_keys)

        if task.check or any(len(example.right_answers) > 1 for example in examples):
            self.check = lambda index, text: self._written_is_right(self._example(index), text)
        for example in some_to_check(examples):
            self._require_own_answers_pass(example)

    def rows(self, indices: np.ndarray) -> Batch:
        return self._batch([self._example(index) for index in indices.tolist()])

    def training_rows(self, seed: int, numbers: np.ndarray) -> Batch:
        seeds = row_seeds(derive_seed(seed, "task"), numbers)
        return self._batch([self.task.training_example(random.Random(own)) for own in seeds.tolist()])

    def _example(self, index: int) -> Example:
        if self.endless:
            return self.task.training_example(random.Random(derive_seed("train", index)))
        return self.examples[index]

    def _is_right(self, example: Example, answer: str) -> bool:
        return self.task.check(example.prompt, answer) if self.task.check else answer in example.right_answers

    def _as_written(self, example: Example) -> str:
        """The example's answer, as the text that a model's right tokens would give."""
        asked, answered = self.tokenizer.encode_pair(example.prompt, example.answer)
        return self.tokenizer.decode_between(asked, answered)

    def _written_is_right(self, example: Example, text: str) -> bool:
        """A model's first token may hold the end of the prompt, such as a space, which is not the answer's."""
        lead = lead_of(self._as_written(example), example.answer)
        return self._is_right(example, text.removeprefix(lead))

    def _require_own_answers_pass(self, example: Example) -> None:
        for answer in example.right_answers:
            if not self._is_right(example, answer):
                raise UserError(
                    f"check rejects the answer {answer!r:.80} that example in {self.file.name} gives to "
                    f"{example.prompt!r:.80}; one of the two is wrong"
                )
        decoded = self._as_written(example)
        if self.check and not self._written_is_right(example, decoded):
            raise UserError(
                f"the answer {example.answer!r:.80} of {self.file.name} comes back from the {self.tokenizer.name} "
                f"tokenizer as {decoded!r:.80}, which does not count as right; write it that way, or accept both"
            )

    def _encode(self, examples: Sequence[Example]) -> list[tuple[list[int], int]]:
        """Each row's ids, and the place of its answer among them."""
        rows = []
        for prompt, answer, _ in examples:
            try:
                ids, start = encode_row(self.tokenizer, prompt, answer)
            except UserError as error:
                raise UserError(
                    f"{self.file.name} gave the row {prompt + answer!r:.80}, and {error} "
                    "(a new run reads any row whose tokens the file lists in TOKENS)"
                ) from None
            if self.answer_length not in (0, len(ids) - start - 1):
                raise UserError(
                    f"{self.file.name} declares ANSWER_LENGTH = {self.file.answer_length}, and its answer "
                    f"{answer!r:.80} takes {len(self.tokenizer.encode(answer))} tokens; correct it or leave it out"
                )
            rows.append((ids, start))
        needed, block_size = max(len(ids) for ids, _ in rows) - 1, self.task.config.block_size
        if needed > block_size:
            raise UserError(
                f"{self.file.name} gave a row of {needed} tokens, longer than block_size={block_size}; "
                "raise block_size, or keep the task's rows shorter"
            )
        return rows

    def _batch(self, examples: Sequence[Example]) -> Batch:
        """A training row that is longer than any in the survey widens its own batch, up to block_size."""
        rows = self._encode(examples)
        starts, ends = np.array([[start, len(ids)] for ids, start in rows]).T[:, :, None]  # (B, 1) each
        tokens = np.full((len(rows), max(self.width, ends.max())), self.tokenizer.eos_id, np.int64)
        for row, (ids, _) in zip(tokens, rows, strict=True):
            row[: len(ids)] = ids
        target = np.arange(1, tokens.shape[1])
        scored = (target >= starts) & (target < ends)
        graded = scored & (target < ends - 1) if self.answer_length else scored  # no need to stop in time
        return as_batch(tokens, scored, graded)
