"""A model that asks to be judged on the leaderboard, and the copies of files that `--store` keeps there."""

import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from nanobst import api, check, models, run_record, user_files
from nanobst.atomic import atomic_file
from nanobst.config import BUILT_IN_ARCHS, SHAPE_KEYS, Config
from nanobst.errors import UserError, say
from nanobst.experiments import board
from nanobst.experiments.arms import names_in
from nanobst.experiments.results import Result
from nanobst.experiments.runs import given_by
from nanobst.key_help import groups_of
from nanobst.keys import keys_of
from nanobst.paths import checkout_root

MACHINE_KEYS = ("device", "dtype", "compile", "data_workers")  # they go with any command of the suite


@dataclass
class Newcomer:
    name: str
    files: dict[str, str]  # the values of `model` and `arch`
    keys: dict[str, Any]  # all that it was given, but for the machine's
    choices: dict[str, Any]  # what its files ask to have tuned
    objects: list[str]  # the keys that hold functions or callbacks

    def entry_file(self, task: str) -> Path:
        return board.FOLDER / "entries" / f"{board.name_of(task)}.{self.name.replace(' ', '_')}.json"


def read_newcomer(flags: list[str], tasks: list[str]) -> Newcomer:
    given = given_by(flags)
    keys = {name: x for name, x in run_record.given_keys(given).items() if name not in MACHINE_KEYS}
    files = {key: given[key] for key in ("model", "arch") if given.get(key)}
    choices: dict[str, Any] = {}
    for key, file in files.items():
        for kind in user_files.classes_in(file, key)[:1] if file not in BUILT_IN_ARCHS else ():
            if not isinstance(own := getattr(sys.modules[kind.__module__], "TUNE", {}), dict):
                raise UserError(f'TUNE in {file} is no dict; write it as TUNE = {{"my_weight": [0.3, 1.0]}}')
            choices |= own

    groups = groups_of(Config)
    fixed = {spec.name for heading in ("Data", "Stopping", "Stargraph") for spec in groups[heading]}
    schemas = [own for file, own in user_files.shipped_schemas().items() if file.startswith("tasks/")]
    fixed |= {"init_from", *models.SCORING_KEYS, *(name for schema in schemas for name in keys_of(schema))}
    for name in sorted({*given, *keys, *names_in(choices)} & fixed):
        fix = f"set it in the task's file, as SUITE = dict({name}=...)"
        raise UserError(
            f"{name} would change the suite's data or budget, so no verdict would hold; "
            + (fix if any(map(board.is_users, tasks)) else "drop it")
        )
    if not files:
        raise UserError("--suite needs a newcomer; add --model=mine.py or --arch=mine.py")
    name = " on ".join(Path(file).name for file in files.values())
    return Newcomer(name, files, keys, choices, run_record.object_keys(given))


def refuse_easier_terms(newcomer: Newcomer, flags: list[str], stored: board.Board) -> None:
    """The task's own keys, and those that decide when a target counts as reached."""
    dataset = stored.shared["dataset"]
    # With the task named, its keys are seen in a config file too.
    given = run_record.given_keys(given_by([f"--dataset={dataset}", *flags]))
    schemas = user_files.named_schemas({"dataset": dataset}).values()
    fixed = {name for schema in schemas for name in keys_of(schema)}
    fixed |= {"eval_interval", "eval_iters", "eval_each_epoch"} if stored.metric.target else set()
    for name in sorted({*given, *names_in(newcomer.choices)} & fixed):
        raise UserError(f"{name} would change the task, so no verdict would hold; drop it")


@torch.no_grad()
def changes_the_trunk(newcomer: Newcomer, run: Result, shared: run_record.Facts) -> bool:
    """Unless the suite's GPT, given the run's trained weights, turns tokens into the same states."""
    keys: dict[str, Any] = dict(device="cpu") | newcomer.files
    own = api.load(run.folder, **keys).network
    trunk = {spec.name for spec in groups_of(Config)["Model"]} & {*SHAPE_KEYS}
    trunk -= {"vocab_size", "new_token_ids", "eos_id", "tie_embeddings"}  # of the data, and of the output
    keys = {name: run_record.value_in(shared, name) for name in trunk}
    plain = models.blank_model(replace(own.config, **keys, model="gpt", file_keys=shared)).eval()
    try:
        plain.encoders()[0].load_state_dict(own.encoders()[0].state_dict())
        plain.token_embedding.load_state_dict(own.token_embedding.state_dict())
    except RuntimeError:  # other weights
        return True
    tokens = check.made_up_row(plain).tokens[:, :-1]
    return not check.agree(own.encode(tokens), plain.encode(tokens), 1e-4)


def copies_to_store(newcomer: Newcomer | None, tasks: list[str]) -> dict[str, Path]:
    """The place on the board of each file that the user named. What cannot be kept is refused, before any training."""
    copies = {task: board.file_of(board.name_of(task)) for task in tasks if board.is_users(task)}
    for file in newcomer.files.values() if newcomer else ():
        is_shipped = user_files.locate(file).resolve().parent == checkout_root() / "examples"
        if board.is_users(file) and not (is_shipped or user_files.shipped_name(file)):
            copies[file] = board.FOLDER / "entries" / Path(file).name
    for file, copy in copies.items():
        path = board.file_of(file)
        if not re.fullmatch(r"[\w-]+\.py", path.name):
            raise UserError(f"{file} cannot be stored by that name; use only letters, digits, _ and -")
        if copy.exists() and copy.read_bytes() != path.read_bytes():
            raise UserError(f"the board has another {copy.name}, as {copy}; rename yours")
        for name, used in run_record.files_used_by(path)[1:]:
            is_ours = name.startswith(("model_", "arch_", *(f"{x}/" for x in user_files.SHIPPED_FOLDERS)))
            if not (is_ours and used == checkout_root() / name):
                raise UserError(f"only one file is stored, and {file} uses {name}; move that code into it")
    if newcomer:
        for name in newcomer.objects:
            raise UserError(f"{name} is code, which an entry cannot keep; move it into the model's file")
        for path in map(newcomer.entry_file, board.tasks()):
            if path.exists() and board.read("", path).given != stored_keys(newcomer, copies):
                raise UserError(
                    f"the board has {newcomer.name} with other keys; rename yours, or delete {path}"
                )
    return copies


def stored_keys(newcomer: Newcomer, copies: dict[str, Path]) -> dict[str, Any]:
    files = {key: file for key, file in newcomer.files.items() if board.is_users(file)}
    return newcomer.keys | {
        key: board.from_root(copies.get(x) or board.file_of(x)) for key, x in files.items()
    }


def store_copy(file: str, copy: Path) -> None:
    copy.parent.mkdir(exist_ok=True)
    with atomic_file(copy) as target:
        target.write(board.file_of(file).read_bytes())
    say(f"copied {file} to {copy}")
