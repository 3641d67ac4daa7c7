"""Run standard benchmarks on any of our models, through lm-evaluation-harness.

    python -m nanobst harness --checkpoint=RUN --tasks=hellaswag,lambada_openai [--limit=200] [--json]

A task is one of the harness's names, or the path of your own task's .yaml file.
"""

import json
import re
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanobst.errors import UserError, first_line, require, run_script
from nanobst.keys import key
from nanobst.overrides import nearest, read_overrides
from nanobst.prelude import before_imports
from nanobst.sampling.decoding import ModelKeys


@dataclass(frozen=True)
class Options(ModelKeys):
    checkpoint: str = key("out", "a run folder, or any other model that sample.py takes")
    tasks: tuple[str, ...] = key((), "names or .yaml files, separated by commas", heading="Benchmarks")
    include_path: str = key("", "a folder of your own tasks, which can then be named")
    num_fewshot: int | None = key(
        None, "worked examples before each question; None = the task's own", least=0
    )
    limit: int = key(0, "questions to take from the start of each task; 0 = all", least=0)
    chat: bool = key(False, "ask through the model's chat template")
    batch_size: int = key(32, "texts generated at once", least=1)
    json: bool = key(False, "print the harness's results as one JSON object")


def find_tasks(options: Options) -> tuple[list[str], Any]:
    """The tasks as the harness wants them, and its index of those with names."""
    if not options.tasks:
        raise UserError("there is no task to run; name some, as in --tasks=hellaswag,piqa")
    folder = Path(options.include_path).expanduser() if options.include_path else None
    if folder and not folder.is_dir():
        raise UserError(f"there is no folder {folder}; check --include_path")
    files = {name: Path(name).expanduser() for name in options.tasks if name.endswith((".yaml", ".yml"))}
    names = [name for name in options.tasks if name not in files]
    for path in files.values():
        if not path.is_file():
            raise UserError(f"there is no file {path}; check --tasks")
    # Listing the harness's own thousands of tasks takes seconds.
    manager = require("lm_eval.tasks", "harness").TaskManager(
        include_path=folder, include_defaults=bool(names)
    )
    for name in names:
        if name not in manager.all_tasks:
            near = nearest(name, manager.all_tasks, cutoff=0.7)
            fix = f"did you mean {near}?" if near else "see lm-eval ls tasks"
            raise UserError(f"there is no task {name}; {fix}")
        if _runs_code(name, manager.task_index):  # some of these fail as soon as they are loaded
            raise _refusal_of_code(name)
    return [str(files.get(name, name)) for name in options.tasks], manager


def _runs_code(task: Any, index: dict[str, Any]) -> bool:
    """Of a task, a group or a tag, given by its name or its settings, or of a list of them."""
    if isinstance(task, list):
        return any(_runs_code(member, index) for member in task)
    if isinstance(task, dict):
        return bool(task.get("unsafe_code")) or _runs_code(task.get("task"), index)
    if task not in index:
        return False
    settings = index[task].cfg or {"task": list(index[task].tags)}  # a tag has only members
    return bool(settings.get("unsafe_code")) if settings.get("task") == task else _runs_code(settings, index)


def _refusal_of_code(task: str) -> UserError:
    return UserError(
        f"{task} would run code that the model writes; drop it, or call the harness from Python in a sandbox, "
        "with confirm_run_unsafe_code=True"
    )


def main(argv: list[str]) -> dict[str, Any]:
    options = Options(**read_overrides(Options, argv, __doc__))
    # These import torch, which --help should not wait for.
    from nanobst.api import load
    from nanobst.evaluation.harness_adapter import for_harness

    tasks, manager = find_tasks(options)
    model = for_harness(load(options.checkpoint, **options.loading()), options.chat, options.batch_size)
    try:
        with redirect_stdout(sys.stderr):  # the harness prints its progress
            results = require("lm_eval", "harness").simple_evaluate(
                model,
                tasks=tasks,
                task_manager=manager,
                num_fewshot=options.num_fewshot,
                limit=options.limit or None,
                apply_chat_template=options.chat,
                log_samples=False,
            )
    except (ConnectionError, FileNotFoundError) as error:
        raise UserError(
            f"a task's data is out of reach ({first_line(error)}); check the network or its path"
        ) from None
    except ValueError as error:
        if unsafe := re.search(r"task: (.+) which is marked as unsafe", str(error)):
            raise _refusal_of_code(unsafe[1]) from None
        raise
    utils = require("lm_eval.utils", "harness")
    if options.json:
        print(json.dumps(results["results"], default=utils.handle_non_serializable))
    else:
        print(utils.make_table(results))
    return results["results"]


if __name__ == "__main__":
    before_imports(Options, __doc__)
    run_script(lambda: main(sys.argv[1:]), "lower batch_size")
