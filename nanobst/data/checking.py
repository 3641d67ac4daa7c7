"""Whether a generated answer to a file's row is right: by the user's checker, or by its list of answers."""

from collections.abc import Callable

import numpy as np

from nanobst import user_files
from nanobst.config import Config
from nanobst.data.prepared import Part
from nanobst.data.splits import Rows
from nanobst.errors import UserError
from nanobst.tokenizer.kinds import Tokenizer


def check_for(
    rows: Rows, part: Part, tokenizer: Tokenizer, checker: Callable[[str, str], bool] | None
) -> Callable[[int, str], bool]:
    """A `Split.check`."""

    def check(index: int, generated: str) -> bool:
        batch = rows.rows(np.array([index]))
        assert batch.graded is not None
        ids, graded = batch.tokens[0].tolist(), np.flatnonzero(batch.graded[0].numpy()) + 1
        asked, answered = ids[: graded[0]], [ids[n] for n in graded if ids[n] not in tokenizer.end_ids]
        own = tokenizer.decode_between(asked, answered)
        if part.texts:
            prompt, *answers = part.texts.of(int(rows.index[index]["start"]))
        else:
            prompt, answers = tokenizer.decode(asked[asked[0] == tokenizer.eos_id :]), [own]
        if own.endswith(answers[0]):  # the answer's tokens may begin with the prompt's last characters
            generated = generated.removeprefix(own.removesuffix(answers[0]))
        if checker:
            return checker(prompt, generated)
        return generated.strip() in map(str.strip, [own, *answers])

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
