"""Find the task that a dataset's value names. This is all that other code needs to know of tasks."""

from types import ModuleType

from nanobst import user_files
from nanobst.config import Config
from nanobst.data.checking import load_checker
from nanobst.data.spelling import BUILT_IN, is_task
from nanobst.errors import UserError
from nanobst.tasks import stargraph
from nanobst.tasks.gap_rows import GapTask
from nanobst.tasks.interface import Task
from nanobst.tasks.line_format import LineFormat
from nanobst.tasks.task_file import TaskFile
from nanobst.tasks.task_rows import ExampleTask
from nanobst.tokenizer.kinds import Tokenizer

LINE_FORMATS = (stargraph.LINES,)


def open_task(value: str, config: Config, key: str = "dataset") -> Task:
    """The task that `--key=value` names. This runs its file."""
    path = user_files.from_checkpoint(f"tasks/{value}.py") if value in BUILT_IN else value
    module = user_files.load(path, key)
    if has_gaps(module):
        return GapTask(module, value, config)
    if hasattr(module, "example") or not hasattr(module, "make_task"):
        return ExampleTask(TaskFile(module, value, config), config, load_checker(config))
    task = module.make_task(config)
    if not isinstance(task, Task):
        raise UserError(
            f"make_task in {value} gave a {type(task).__name__}; return a nanobst.tasks.task.Task"
        )
    return task


def has_gaps(module: ModuleType) -> bool:
    names = vars(module).keys()
    return bool(names & {"document", "gap"}) and not names & {"example", "make_task"}


def example_prompt(config: Config, tokenizer: Tokenizer, seed: int) -> str | None:
    """An unseen prompt for a model that was trained on a task, unless that needs a file that may not be run."""
    # A model that was imported, or trained on a task's text files, is known by its tokenizer.
    value = next(
        (lines.task for lines in LINE_FORMATS if lines.tokenizer_kind == tokenizer.kind), config.dataset
    )
    if not is_task(value) or value.startswith(user_files.SAVED):
        return None
    return open_task(value, config).unseen_prompt(tokenizer, seed)


def line_format_of(layout: str) -> LineFormat | None:
    return next((lines for lines in LINE_FORMATS if lines.layout == layout), None)
