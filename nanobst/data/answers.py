"""A prompt and its answer as one row of ids, and whether a generated answer is right. Files and tasks share this."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import TypeVar

import numpy as np

from nanobst import user_files
from nanobst.config import Config
from nanobst.data.splits import Rows
from nanobst.errors import UserError
from nanobst.tokenizer.kinds import Tokenizer

Item = TypeVar("Item")
CHECKED_ROWS = 300  # the data's own answers that are put to a `check` before any model's
CHECKING_SECONDS = 2  # after which a slow `check` gets no more of them


def opening(tokenizer: Tokenizer) -> list[int]:
    """What goes before a prompt: what a pretrained model is used to, which may be nothing, or else an EOS."""
    return list(tokenizer.bos_ids) if tokenizer.conventions.pretrained else [tokenizer.eos_id]


def encode_row(tokenizer: Tokenizer, prompt: str, answer: str) -> tuple[list[int], int]:
    """The ids, and the place of the answer among them. A BOS or an end that the text spells is not repeated."""
    asked, answered = tokenizer.encode_pair(prompt, answer)
    first = opening(tokenizer)
    if asked[: len(first)] != first:
        asked = first + asked
    asked = asked or [tokenizer.eos_id]  # the answer's first token needs one before it
    ends = [n for n, token in enumerate(answered) if token in tokenizer.end_ids]
    if ends and not tokenizer.decode(answered[ends[-1] + 1 :]).strip():
        return asked + answered[: ends[-1] + 1], len(asked)
    return [*asked, *answered, tokenizer.eos_id], len(asked)


def document_opening(tokenizer: Tokenizer) -> list[int]:
    """What stands between an EOS and the next document, and in place of a split's first EOS."""
    return [token for token in opening(tokenizer) if token != tokenizer.eos_id]


def some_to_check(examples: Sequence[Item]) -> Iterator[Item]:
    deadline = time.monotonic() + CHECKING_SECONDS
    return takewhile(lambda _: time.monotonic() <= deadline, examples[:CHECKED_ROWS])


def lead_of(written: str, answer: str) -> str:
    """The prompt's last characters, such as a space, with which the answer's tokens begin when they are `written`."""
    return written.removesuffix(answer) if written.endswith(answer) else ""


def check_for(rows: Rows, tokenizer: Tokenizer, config: Config) -> Callable[[int, str], bool]:
    """A `Split.check`, by a row's list of answers or by the user's checker, which must accept those."""
    checker = load_checker(config)

    def texts(index: int) -> tuple[str, list[str], str]:
        """The row's prompt and right answers, and the first of those as its tokens spell it."""
        batch = rows.rows(np.array([index]))
        assert batch.graded is not None
        ids, graded = batch.tokens[0].tolist(), np.flatnonzero(batch.graded[0].numpy()) + 1
        asked, answered = ids[: graded[0]], [ids[n] for n in graded if ids[n] not in tokenizer.end_ids]
        own = tokenizer.decode_between(asked, answered)
        if rows.texts:
            prompt, *answers = rows.texts.of(int(rows.index[index]["start"]))
            return prompt, answers, own
        return tokenizer.decode(asked[asked[0] == tokenizer.eos_id :]), [own], own

    def check(index: int, generated: str) -> bool:
        prompt, answers, own = texts(index)
        generated = generated.removeprefix(lead_of(own, answers[0]))
        if checker:
            return checker(prompt, generated)
        return generated.strip() in map(str.strip, [own, *answers])

    for index in some_to_check(np.flatnonzero(rows.asks).tolist() if checker else []):
        prompt, answers, own = texts(index)
        if rejected := [answer for answer in (own, *answers[1:]) if not check(index, answer)]:
            raise UserError(
                f"check in {config.checker} rejects the answer {rejected[0]!r:.80} that the data gives to "
                f"{prompt!r:.80}; it must return True for a right answer, so one of the two is wrong"
            )
    return check


def for_decoded_rows(
    check: Callable[..., bool], tokenizer: Tokenizer, prompt: str, answer: str
) -> Callable[[str, str], bool]:
    """For texts that are cut where their tokens are. An answer's may hold its prompt's end, as in this example."""
    asked, answered = tokenizer.encode_pair(prompt, answer)
    kept, written = tokenizer.decode(asked), tokenizer.decode_between(asked, answered)
    moved = prompt.removeprefix(kept) if prompt.startswith(kept) else ""
    lead = lead_of(written, answer)
    return lambda start, text: check(start.removesuffix(moved) + moved, text.removeprefix(lead))


def load_checker(
    config: Config, parameters: tuple[str, ...] = ("prompt", "answer")
) -> Callable[..., bool] | None:
    """The `check` of the file that `--checker` names."""
    if not config.checker:
        return None
    from nanobst.tasks.task_file import checker_in

    check = checker_in(user_files.load(config.checker, "checker"), config.checker, config, parameters)
    if check is None:
        raise UserError(f"{config.checker} has no check; add `def check({', '.join(parameters)}):` to it")
    return check
