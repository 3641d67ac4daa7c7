"""Find the task that a dataset's value names. This is all that other code needs to know of tasks."""

from collections.abc import Callable
from typing import Any

from nanobst import user_files
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.tasks import stargraph
from nanobst.tasks.interface import Task as Task
from nanobst.tasks.task_file import TaskFile, checker_in
from nanobst.tasks.task_rows import ExampleTask
from nanobst.tokenizer.kinds import Tokenizer

BUILT_IN = ("stargraph",)  # NAME is short for tasks/NAME.py
LINE_FORMATS = (stargraph.LINES,)


def is_task(value: Any) -> bool:
    return value in BUILT_IN or user_files.is_task_file(value)


def spelled(value: str) -> str:
    """How a task is saved in a config, to be found again from any folder."""
    return value if value in BUILT_IN or value.startswith(user_files.SAVED) else user_files.spelled(value)


def open_task(value: str, config: Config, key: str = "dataset") -> Task:
    """The task that `--key=value` names. This runs its file."""
    path = user_files.from_checkpoint(f"tasks/{value}.py") if value in BUILT_IN else value
    module = user_files.load(path, key)
    if hasattr(module, "example") or not hasattr(module, "make_task"):
        return ExampleTask(TaskFile(module, value, config), config, load_checker(config))
    task = module.make_task(config)
    if not isinstance(task, Task):
        raise UserError(
            f"make_task in {value} gave a {type(task).__name__}; return a nanobst.tasks.task.Task"
        )
    return task


def load_checker(config: Config) -> Callable[[str, str], bool] | None:
    """The `check(prompt, answer)` of the file that `--checker` names."""
    if not config.checker:
        return None
    check = checker_in(user_files.load(config.checker, "checker"), config.checker, config)
    if check is None:
        raise UserError(f"{config.checker} has no check; add `def check(prompt, answer):` to it")
    return check


def example_prompt(config: Config, tokenizer: Tokenizer, seed: int) -> str | None:
    """An unseen prompt for a model that was trained on a task, unless that needs a file that may not be run."""
    # A model that was imported, or trained on a task's text files, is known by its tokenizer.
    value = next(
        (lines.task for lines in LINE_FORMATS if lines.tokenizer_kind == tokenizer.kind), config.dataset
    )
    if not is_task(value) or value.startswith(user_files.SAVED):
        return None
    return open_task(value, config).unseen_prompt(tokenizer, seed)
