"""The runs that a compare.py command asks for, and whether their folders hold those very runs."""

import ast
import contextlib
import io
import itertools
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanobst import user_files
from nanobst.atomic import write_text
from nanobst.checkpoint import run_folder
from nanobst.compat.grid_records import upgraded
from nanobst.config import ALIASES, Config
from nanobst.disk_cache import digest
from nanobst.errors import UserError, say, warn
from nanobst.experiments.results import RECORD, read_json_object
from nanobst.file_keys import DATA_KEYS, shipped_schemas
from nanobst.keys import keys_of, keys_with
from nanobst.overrides import IGNORE, declared_keys, read_overrides
from nanobst.paths import checkout_root

MAX_RUNS = 10_000
NEEDED = {"log_to_file": True, "eval_only": False, "dry_run": False}  # the table is read from metrics.csv
# These change no result, so they may differ from one launch to the next.
FREE_KEYS = keys_with(Config, "output")


@dataclass
class Run:
    varied: dict[str, str]  # as the user spelled them
    seed: int
    folder: Path
    arguments: list[str]  # of train.py
    keys: dict[str, Any]  # all that the user set and that decides the result, and digests of the code
    threads: int = 0  # they decide the order in which a CPU adds numbers up, so a run keeps its count
    finished: bool = False
    failure: str = ""
    name: str = ""  # its label, if that is not made from `varied`
    diverged: bool = False  # training stopped because the loss was not finite

    @property
    def label(self) -> str:
        return self.name or ", ".join(f"{name}={value}" for name, value in self.varied.items()) or "all"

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
            own_seed = _deciding_keys(_shown_to_config_files(arguments, varied)).get("seed", Config.seed)
            for seed in dict.fromkeys(seeds or [own_seed]):
                runs.append(make_run(arguments, varied, seed, out_dir / _folder_name(varied, seed)))
        except UserError as error:  # the rest of the grid can still run
            errors.append(error)
            for seed in dict.fromkeys(seeds or [Config.seed]):
                runs.append(
                    Run(varied, seed, out_dir / _folder_name(varied, seed), [], {}, failure=str(error))
                )
    if len(errors) == len(arms):
        raise errors[0]
    return sorted(runs, key=lambda run: seeds.index(run.seed) if seeds else 0)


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


def _folder_name(varied: Mapping[str, str], seed: int) -> str:
    """Readable where the values are plain, and never a path. A digest tells apart those that had to be changed."""
    parts = [f"{name}={value}" for name, value in sorted(varied.items())]
    name = ",".join(re.sub(r"[^A-Za-z0-9_.=+-]", "_", part) for part in parts)[:120]
    has_capitals = any(value != value.lower() and value not in ("True", "False") for value in varied.values())
    if name != ",".join(parts) or has_capitals:  # some file systems ignore case
        name += f"-{digest(parts)[:8]}"
    return f"{name},seed={seed}".removeprefix(",")


def _deciding_keys(arguments: list[str]) -> dict[str, Any]:
    with contextlib.redirect_stderr(io.StringIO()):  # each run's log has the same warnings
        given = read_overrides(Config, arguments, aliases=ALIASES)
    for name, value in NEEDED.items():
        if given.get(name, value) != value:
            raise UserError(f"compare.py needs {name}={value}; add --{name}={value}")
    files = {"model": given.get("model") or ("bst" if given.get("use_bst") else "gpt")}
    if files["model"] in user_files.shipped_models():
        files["model"] = str(checkout_root() / f"model_{files['model']}.py")
    files |= {"arch": given["arch"]} if given.get("arch", "").lower().endswith(".py") else {}
    files |= {name: given[name] for name in DATA_KEYS if user_files.is_task_file(given.get(name))}
    files |= {"checker": given["checker"]} if given.get("checker") else {}
    keys = {f"the code of its {name}": _code_digest(path) for name, path in files.items()}

    # Functions and callbacks have no value to save, so the config files that define them stand in.
    configs = [word for word in arguments if word.endswith(".py") and user_files.locate(word).is_file()]
    values = given.pop("file_keys", None) or {}
    values |= {name: value for name, value in given.items() if name not in FREE_KEYS}
    return keys | json.loads(
        json.dumps(values, default=lambda _: f"code {digest([*map(_code_digest, configs)])}")
    )


def _code_digest(name: str) -> str:
    """The same whatever a file's comments, docstrings and layout."""
    tree = ast.parse(user_files.read_source(user_files.locate(name)))
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
            and ast.get_docstring(node) is not None
        ):
            del node.body[0]
    return digest(ast.unparse(tree))


def look_at_folders(runs: Sequence[Run], overwrite: bool, accept_changes: bool = False) -> None:
    """Note which runs have finished, and their thread counts. Nothing is deleted unless all can go ahead."""
    outdated = []
    for run in runs:
        record = upgraded(read_json_object(run.folder / RECORD), run.keys, run.folder)
        is_finished = run_folder.is_finished_run(run.folder)
        if run.failure or not (is_finished or run_folder.holds_a_run(run.folder)):
            continue
        if change := _change(record.get("keys"), run.keys):
            if not overwrite:
                raise UserError(
                    f"{run.folder} holds a run of another command ({change}); use another --out_dir, or "
                    "--overwrite=True to start the runs that differ afresh"
                )
            outdated.append((run, change))
        else:
            run.threads, run.finished = record.get("threads", 0), is_finished
    _warn_of_other_seeds(runs)
    for run, change in outdated:
        say(f"{run.folder.name}: starting afresh ({change})")
        with run_folder.claimed(run.folder):
            (run.folder / RECORD).unlink(missing_ok=True)
            run_folder.clear(run.folder)


def _warn_of_other_seeds(runs: Sequence[Run]) -> None:
    """This command leaves them alone, but a report on the whole folder would put them in the same bands."""
    ours, keys = {run.folder for run in runs}, {run.label: run.keys for run in runs if not run.failure}
    for path in sorted(runs[0].folder.parent.glob(f"*/{RECORD}")):
        record = {} if path.parent in ours else read_json_object(path)
        if record.get("label") not in keys:
            continue
        own = keys[record["label"]]
        if change := _change(upgraded(record, own, path.parent).get("keys"), own):
            warn(
                f"{path.parent} is from another command ({change}) and is not in these results; move it elsewhere"
            )


def _change(old: dict[str, Any] | None, new: dict[str, Any]) -> str:
    if old is None:
        return f"it has no {RECORD}"
    changes = []
    for name in [name for name in old | new if name not in FREE_KEYS]:  # an older record may hold one
        default = getattr(Config, name, "left out")
        before, now = (
            keys.get(name, list(default) if isinstance(default, tuple) else default) for keys in (old, new)
        )
        if before != now:
            changes.append(f"{name} changed" if " " in name else f"{name} {before!r} -> {now!r}")
    return ", ".join(changes)
