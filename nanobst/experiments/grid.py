"""The runs that a compare.py command asks for, and whether their folders hold those very runs."""

import contextlib
import io
import itertools
import json
import math
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from nanobst import code_files, run_record
from nanobst.atomic import write_text
from nanobst.checkpoint import run_folder
from nanobst.config import ALIASES, Config
from nanobst.disk_cache import digest
from nanobst.errors import UserError, say, warn
from nanobst.experiments.results import RECORD, read_json_object
from nanobst.file_keys import shipped_schemas
from nanobst.key_help import groups_of
from nanobst.keys import keys_of
from nanobst.overrides import IGNORE, Given, declared_keys, read_overrides
from nanobst.run_record import DATA, Facts, differences, in_words
from nanobst.training.startup import foreseen_data
from nanobst.upgrade.grids import facts_of, split_arguments

MAX_RUNS = 10_000
NEEDED = {"log_to_file": True, "eval_only": False, "dry_run": False}  # the table is read from metrics.csv
_OPENED = (DATA, run_record.TEST_DATA, run_record.BASE)  # facts that only opening the files can tell
_NOT_OF_THE_DATA = {
    spec.name for name in ("Optimizer and schedule", "Stopping") for spec in groups_of(Config)[name]
}


@dataclass
class Run:
    varied: dict[str, str]  # as the user spelled them
    seed: int
    folder: Path
    arguments: list[str]  # of train.py
    # All that the user set and that decides the result, and digests of its code and data.
    keys: dict[str, Any]
    threads: int = 0  # they decide the order in which a CPU adds numbers up, so a run keeps its count
    finished: bool = False
    failure: str = ""
    name: str = ""  # its label, if that is not made from `varied`
    diverged: bool = False  # training stopped because the loss was not finite

    @property
    def label(self) -> str:
        return self.name or ", ".join(f"{name}={value}" for name, value in self.varied.items()) or "all"

    @property
    def shared(self) -> list[str]:
        """The arguments that its other seeds have too."""
        return self.arguments[: -len(_place(self.seed, self.folder))]

    def record(self) -> None:
        facts = {name: getattr(self, name) for name in ("label", "varied", "seed", "threads", "keys")}
        self.folder.mkdir(parents=True, exist_ok=True)
        write_text(self.folder / RECORD, json.dumps(facts | {"format_version": 2}, indent=2) + "\n")


def parse_vary(specs: Sequence[str]) -> dict[str, list[str]]:
    """KEY=A,B,... for each key. Commas inside brackets belong to their value."""
    varied: dict[str, list[str]] = {}
    for spec in specs:
        name, equals, text = spec.partition("=")
        name, values, depth = name.strip().replace("-", "_"), [""], 0
        for char in text:
            depth += (char in "[({") - (char in "])}")
            if char == "," and depth <= 0:
                values.append("")
            else:
                values[-1] += char
        values = [value.strip() for value in values]
        if not (equals and name.isidentifier() and all(values)):
            raise UserError(f"--vary {spec} is not a key with its values; write it as --vary model=gpt,bst")
        if name in ("seed", "out_dir", "experiment_name"):
            raise UserError(f"compare.py sets each run's {name} itself; use --seeds and --out_dir")
        if name in varied or len(set(values)) < len(values):
            raise UserError(f"--vary names {name} or one of its values twice; give each once")
        varied[name] = values
    return varied


def own_keys(arguments: list[str]) -> set[str]:
    """The keys of train.py, with those of the model, architecture and task files that these arguments name."""
    return {*keys_of(Config), *ALIASES, *declared_keys(Config, arguments, ALIASES)}


def make_run(
    arguments: list[str], varied: Mapping[str, str], seed: int, folder: Path, label: str = ""
) -> Run:
    """One run of train.py with these arguments. `varied` only describes it, in the tables.

    Config files can read each `--key=value` of the arguments whose key is in `varied`, wherever it stands.
    """
    arguments = _shown_to_config_files(arguments, varied)
    keys = {name: value for name, value in _deciding_keys(arguments).items() if name != "seed"}
    return Run(dict(varied), seed, folder, arguments + _place(seed, folder), keys, name=label)


def _place(seed: int, folder: Path) -> list[str]:
    return [f"--seed={seed}", f"--out_dir={folder}", "--experiment_name="]


def _shown_to_config_files(arguments: list[str], names: Collection[str]) -> list[str]:
    """With the flags of these keys once more in front of each config file."""
    flags = [word for word in arguments if word.startswith(tuple(f"--{name}=" for name in names))]
    take_a_value = {name for name, spec in keys_of(Config).items() if spec.type not in (bool, bool | None)}
    shown = []
    for before, word in itertools.pairwise(["", *arguments]):
        is_value = before.startswith("-") and before.lstrip("-").replace("-", "_") in take_a_value
        is_config_file = word.endswith(".py") and not word.startswith("-") and not is_value
        shown += [*flags, word] if is_config_file else [word]
    return shown


def plan(shared: list[str], vary: Mapping[str, list[str]], seeds: Sequence[int], out_dir: Path) -> list[Run]:
    """Seed by seed, so that half of the grid is already a comparison."""
    if math.prod(map(len, vary.values())) * max(len(seeds), 1) > MAX_RUNS:
        raise UserError(f"this grid has over {MAX_RUNS:,} runs, which is the limit; vary less at a time")
    runs, errors = [], []
    arms = _arms(shared, vary)
    for varied, arguments in arms:
        try:
            own_seed = given_by(_shown_to_config_files(arguments, varied)).get("seed", Config.seed)
            first = make_run(arguments, varied, own_seed, out_dir)
            for seed in dict.fromkeys(seeds or [own_seed]):
                folder = out_dir / folder_name(varied, seed)
                runs.append(
                    replace(first, seed=seed, folder=folder, arguments=first.shared + _place(seed, folder))
                )
        except UserError as error:  # the rest of the grid can still run
            errors.append(error)
            for seed in dict.fromkeys(seeds or [Config.seed]):
                runs.append(
                    Run(varied, seed, out_dir / folder_name(varied, seed), [], {}, failure=str(error))
                )
    if len(errors) == len(arms):
        raise errors[0]
    places = {seed: place for place, seed in enumerate(dict.fromkeys(seeds))}
    return sorted(runs, key=lambda run: places.get(run.seed, 0))


def _arms(shared: list[str], vary: Mapping[str, list[str]]) -> list[tuple[dict[str, str], list[str]]]:
    """What each combination varies, and its arguments. It ignores the keys of the others' own files."""
    combinations = []
    for values in itertools.product(*vary.values()):
        varied, own = dict(zip(vary, values, strict=True)), set()
        arguments = [*shared, *(f"--{name}={value}" for name, value in varied.items())]
        with contextlib.suppress(UserError):  # make_run reports it
            own = own_keys(_shown_to_config_files(arguments, varied))
        combinations.append((varied, arguments, own))
    # train.py itself forgives the keys of the files that ship with it.
    known = {name for schema in shipped_schemas().values() for name in keys_of(schema)}
    everyones = {name for _, _, own in combinations for name in own} - known
    arms: dict[str, tuple[dict[str, str], list[str]]] = {}
    for varied, arguments, own in combinations:
        foreign = sorted(everyones - own) if own else []
        kept = {name: value for name, value in varied.items() if name not in foreign}
        arms.setdefault(repr(kept), (kept, arguments + [f"--{IGNORE}={','.join(foreign)}"] * bool(foreign)))
    return list(arms.values())


def folder_name(varied: Mapping[str, str], seed: int) -> str:
    """Readable where the values are plain, and never a path. A digest tells apart those that had to be changed."""
    parts = [f"{name}={value}" for name, value in sorted(varied.items())]
    name = ",".join(re.sub(r"[^A-Za-z0-9_.=+-]", "_", part) for part in parts)[:120]
    has_capitals = any(value != value.lower() and value not in ("True", "False") for value in varied.values())
    if name != ",".join(parts) or has_capitals:  # some file systems ignore case
        name += f"-{digest(parts)[:8]}"
    return f"{name},seed={seed}".removeprefix(",")


def given_by(arguments: list[str]) -> Given:
    with contextlib.redirect_stderr(io.StringIO()):  # each run's log has the same warnings
        return read_overrides(Config, arguments, aliases=ALIASES)


def _deciding_keys(arguments: list[str]) -> Facts:
    given = given_by(arguments)
    for name, value in NEEDED.items():
        if given.get(name, value) != value:
            raise UserError(f"compare.py needs {name}={value}; add --{name}={value}")
    sources = code_files.sources(given, given.files, as_imported=False)
    return run_record.given_keys(given) | code_files.digests(given, sources, as_imported=False)


def add_data(runs: Sequence[Run]) -> None:
    """Open each arm's data and base model as train.py will. If that fails, train.py will say why."""
    found: dict[str, Facts] = {}
    for run in runs:
        arm = repr({name: value for name, value in run.keys.items() if name not in _NOT_OF_THE_DATA})
        if not run.failure and arm not in found:
            found[arm] = {}
            # Only the first arm shows how its data is prepared.
            with (
                contextlib.suppress(UserError, OSError),
                contextlib.redirect_stderr(sys.stderr if len(found) == 1 else io.StringIO()),
            ):
                found[arm] = foreseen_data(given_by(run.arguments))
        run.keys = run.keys | found.get(arm, {})


def change_since_planned(run: Run) -> str:
    """How the config files and the code have been edited since the run was planned, if they have."""
    try:
        now = _deciding_keys(run.shared) | {name: run.keys[name] for name in _OPENED if name in run.keys}
    except UserError as error:
        return str(error)
    return in_words(differences(run.keys, now | {"seed": Config.seed}).values())


def changes_of(folder: Path, planned: Facts, plan_first: bool = False) -> list[tuple[str, str]]:
    """How the run in the folder differs from one with these facts: each fact's name, and some words that say so."""
    record, launches = read_json_object(folder / RECORD), run_record.launches(folder)
    if not isinstance(record.get("keys"), dict):
        return [(RECORD, f"it has no {RECORD}")]
    ran_with = facts_of(folder, record, launches, planned)
    if DATA not in planned:  # the data is not at hand, and the table of finished runs does not need it
        ran_with = {name: value for name, value in ran_with.items() if name not in _OPENED}
    before, now = (planned, ran_with) if plan_first else (ran_with, planned)
    changes = differences(before | {"seed": 0}, now | {"seed": 0})
    return [*changes.items(), *run_record.changes_on_the_way(launches)]


def look_at_folders(runs: Sequence[Run], overwrite: bool, accept_changes: bool = False) -> None:
    """Note which runs have finished, and their thread counts. Nothing is changed unless all can go ahead."""
    for run, split in zip(runs, split_arguments(runs[0].folder.parent, [r.keys for r in runs]), strict=True):
        run.arguments = split + run.arguments
    add_data(runs)
    outdated, accepted = [], []
    for run in runs:
        is_finished = run_folder.is_finished_run(run.folder)
        if (run.folder / RECORD).exists() and "keys" not in read_json_object(run.folder / RECORD):
            _refuse_to_replace(run.folder / RECORD)
        if run.failure or not (is_finished or run_folder.holds_a_run(run.folder)):
            continue
        seed = read_json_object(run.folder / "config.json").get("seed", run.seed)
        changes = [
            *differences({"seed": seed}, {"seed": run.seed}).items(),
            *changes_of(run.folder, run.keys),
        ]
        change = in_words(text for _, text in changes)
        is_acceptable = all(run_record.is_acceptable(name) for name, _ in changes)
        if not changes or (accept_changes and is_acceptable):
            run.threads, run.finished = read_json_object(run.folder / RECORD).get("threads", 0), is_finished
            accepted += [(run, changes)] if changes else []
        elif overwrite:
            if stranger := run_folder.foreign_file(run.folder):
                _refuse_to_replace(stranger)
            outdated.append((run, change))
        else:
            raise UserError(
                f"{run.folder} holds a run of another command ({change}); use "
                + "--accept_changes if that cannot change the result, " * is_acceptable
                + "another --out_dir, or --overwrite=True to start the runs that differ afresh"
            )
    for run, changes in accepted:
        say(f"{run.folder.name}: accepting that {in_words(text for _, text in changes)}")
        for launch in run_record.launches(run.folder):
            launch.accept({name: run_record.value_in(run.keys, name) for name, _ in changes})
        run.record()
    _warn_of_other_seeds(runs)
    for run, change in outdated:
        say(f"{run.folder.name}: starting afresh ({change})")
        with run_folder.claimed(run.folder):
            (run.folder / RECORD).unlink(missing_ok=True)
            run_folder.clear(run.folder)


def _refuse_to_replace(path: Path) -> NoReturn:
    raise UserError(f"a run would replace {path}, which nanoBST did not write; use another --out_dir")


def _warn_of_other_seeds(runs: Sequence[Run]) -> None:
    """This command leaves them alone, but the user may take them for more seeds of the same arm."""
    ours, keys = {run.folder for run in runs}, {run.label: run.keys for run in runs if not run.failure}
    for path in sorted(runs[0].folder.parent.glob(f"*/{RECORD}")):
        label = None if path.parent in ours else run_record.read_json(path).get("label")
        if label in keys and (change := in_words(text for _, text in changes_of(path.parent, keys[label]))):
            warn(
                f"{path.parent} is from another command ({change}) and is not in these results; move it elsewhere"
            )
