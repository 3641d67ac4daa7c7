"""Find the task that a dataset's value names. This is all that other code needs to know of tasks."""

from nanobst import user_files
from nanobst.config import Config
from nanobst.data.dataset_keys import BUILT_IN, is_task
from nanobst.errors import UserError
from nanobst.tasks.gap_rows import GapTask
from nanobst.tasks.interface import Task
from nanobst.tasks.task_file import TaskFile
from nanobst.tasks.task_rows import ExampleTask
from nanobst.tokenizer.base import Tokenizer


def open_task(value: str, config: Config, key: str = "dataset") -> Task:
    """The task that `--key=value` names. This runs its file."""
    path = user_files.from_checkpoint(f"tasks/{value}.py") if value in BUILT_IN else value
    module = user_files.load(path, key)
    if hasattr(module, "example") or not hasattr(module, "make_task"):
        file = TaskFile(module, value, config)
        return GapTask(file, config, "document") if file.has_documents else ExampleTask(file, config)
    if not isinstance(task := module.make_task(config), Task):
        raise UserError(f"make_task in {value} gave a {type(task).__name__}; return a {__name__}.Task")
    return task


def example_prompt(config: Config, tokenizer: Tokenizer, seed: int) -> str | None:
    """An unseen prompt for a model that was trained on a task, unless that needs a file that may not be run."""
    # A model that was imported, or trained on files of star graphs, is known by its tokenizer.
    value = "stargraph" if tokenizer.kind == "stargraph" else config.dataset
    if not is_task(value) or value.startswith(user_files.SAVED):
        return None
    return open_task(value, config).unseen_prompt(tokenizer, seed)
