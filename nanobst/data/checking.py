"""Whether a generated answer to a file's row is right: by the user's checker, or by its list of answers."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import TypeVar

import numpy as np

from nanobst import user_files
from nanobst.config import Config
from nanobst.data.prepared import Part
from nanobst.data.splits import Rows
from nanobst.errors import UserError
from nanobst.tokenizer.kinds import Tokenizer

Item = TypeVar("Item")
CHECKED_ROWS = 300  # the data's own answers that are put to a `check` before any model's
CHECKING_SECONDS = 2  # after which a slow `check` gets no more of them


def some_to_check(examples: Sequence[Item]) -> Iterator[Item]:
    deadline = time.monotonic() + CHECKING_SECONDS
    return takewhile(lambda _: time.monotonic() <= deadline, examples[:CHECKED_ROWS])


def check_for(
    rows: Rows, part: Part, tokenizer: Tokenizer, checker: Callable[[str, str], bool] | None, file: str
) -> Callable[[int, str], bool]:
    """A `Split.check`. The `checker`, which is that of `file`, must accept the rows' own answers."""

    def texts(index: int) -> tuple[str, list[str], str]:
        """The row's prompt and right answers, and the first of those as its tokens spell it."""
        batch = rows.rows(np.array([index]))
        assert batch.graded is not None
        ids, graded = batch.tokens[0].tolist(), np.flatnonzero(batch.graded[0].numpy()) + 1
        asked, answered = ids[: graded[0]], [ids[n] for n in graded if ids[n] not in tokenizer.end_ids]
        own = tokenizer.decode_between(asked, answered)
        if part.texts:
            prompt, *answers = part.texts.of(int(rows.index[index]["start"]))
            return prompt, answers, own
        return tokenizer.decode(asked[asked[0] == tokenizer.eos_id :]), [own], own

    def check(index: int, generated: str) -> bool:
        prompt, answers, own = texts(index)
        if own.endswith(answers[0]):  # the answer's tokens may begin with the prompt's last characters
            generated = generated.removeprefix(own.removesuffix(answers[0]))
        if checker:
            return checker(prompt, generated)
        return generated.strip() in map(str.strip, [own, *answers])

    for index in some_to_check(np.flatnonzero(rows.asks).tolist() if checker else []):
        prompt, answers, own = texts(index)
        if rejected := [answer for answer in (own, *answers[1:]) if not check(index, answer)]:
            raise UserError(
                f"check in {file} rejects the answer {rejected[0]!r:.80} that the data gives to {prompt!r:.80}; "
                "it must return True for a right answer, so one of the two is wrong"
            )
    return check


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
