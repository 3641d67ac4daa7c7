"""The arms of an experiment: what each passes to train.py, and which keys it tunes."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanobst import models
from nanobst.config import ALIASES, Config
from nanobst.errors import UserError, say
from nanobst.experiments import grid, tuning
from nanobst.experiments.experiment import Experiment
from nanobst.key_help import groups_of
from nanobst.keys import checked, keys_of
from nanobst.overrides import IGNORE, literal, nearest

OURS = ("seed", "out_dir", "experiment_name", "save_best_checkpoint")
MAX_COMBINATIONS = 10_000
NO_OTHER_LIMIT = {"max_iters": 10**9, "max_epochs": 0, "max_tokens": 0, "max_seconds": 0}


@dataclass
class Arm:
    name: str
    arguments: list[str]  # of train.py
    shown: dict[str, str]  # the keys that are its own
    candidates: list[dict[str, Any]]  # values of the keys that it tunes, one for each trial

    def run(
        self, tuned: Mapping[str, Any], budget: float, seed: int, out_dir: Path, is_trial: bool = False
    ) -> grid.Run:
        """The folder's name holds the tuned keys, so that a new winner does not displace the old one's runs."""
        chosen = dict(tuned) | ({"max_flops": budget} if budget else {})
        named = {"arm": self.name} | {k: f"{x:g}" if k == "max_flops" else str(x) for k, x in chosen.items()}
        # With no best checkpoint, the test split is scored at the last step.
        arguments = [*self.arguments, *_flags(chosen), "--save_best_checkpoint=False"]
        shown = named.keys() - {"arm"} if is_trial else {"max_flops"}
        label = ", ".join([self.name, *(f"{name}={value}" for name, value in named.items() if name in shown)])
        folder = (out_dir / "tuning" if is_trial else out_dir) / grid.folder_name(named, seed)
        with _blaming(self.name):
            return grid.make_run(arguments, self.shown | named, seed, folder, label)


@contextlib.contextmanager
def _blaming(arm: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"the arm {arm}: {error}") from error.__cause__


def read_arms(experiment: Experiment, shared: list[str], seeds: int = 1) -> list[Arm]:
    """Later ones win: config files, `keys`, the `shared` flags, an arm's own keys, then the tuned ones."""
    specs = experiment.arms or {}
    if not specs or not all(
        isinstance(n, str) and n.strip() and isinstance(own, dict) for n, own in specs.items()
    ):
        raise UserError(
            'an experiment needs arms: write arms = {"GPT": dict(model="gpt"), "BST": dict(model="bst")} in its '
            "file, or use --vary model=gpt,bst"
        )
    if experiment.baseline not in ("", *specs):
        raise UserError(
            f"there is no arm {experiment.baseline!r} for a baseline; use one of {', '.join(map(repr, specs))}"
        )
    _refuse_too_many_runs(experiment, seeds)

    owns = {
        name: {k: x for k, x in spec.items() if k not in ("config", "tune")} for name, spec in specs.items()
    }
    leading = list(itertools.takewhile(lambda word: not word.startswith("-"), shared))
    files, flags = _files(experiment.config) + leading, _flags(experiment.keys or {}) + shared[len(leading) :]
    arguments = {
        name: files + _files(specs[name].get("config")) + flags + _flags(owns[name]) for name in specs
    }
    accepted = {}
    for name, words in arguments.items():
        with _blaming(name):
            accepted[name] = grid.own_keys(words)
    arms, has_key, everyones = [], {}, set().union(*accepted.values())
    for name, words in arguments.items():
        if foreign := everyones - accepted[name] - set(owns[name]):
            words.append(f"--{IGNORE}={','.join(sorted(foreign))}")
        with _blaming(name):
            has_key[name] = accepted[name] - _unread_keys(words)
        choices = {k: values for k, values in (experiment.tune or {}).items() if k in has_key[name]}
        choices |= specs[name].get("tune") or {}
        candidates = _candidates(name, choices, experiment.trials)
        _check_names(_names_in(words) | set(choices), has_budgets=bool(experiment.budgets))
        if replaced := [k for k in candidates[0] if k in _names_in(words)]:
            say(f"{name} tunes {' and '.join(replaced)}, in place of the value that it was given")
        if experiment.budgets:  # a config's own limit would end the larger runs early
            words += _flags({k: x for k, x in NO_OTHER_LIMIT.items() if k not in _names_in(words)})
        arms.append(Arm(name, words, {k: str(x) for k, x in owns[name].items()}, candidates))

    known = set().union(*has_key.values())
    for name in (experiment.tune or {}).keys() - known:
        near = nearest(str(name), known, cutoff=0.8)
        raise UserError(
            f"tune names {name}, which no arm has; " + (f"did you mean {near}?" if near else "drop it")
        )
    return arms


def _refuse_too_many_runs(experiment: Experiment, seeds: int) -> None:
    """Before any arm's files are read, so each counts as having every key of `tune`."""
    budgets, runs = max(len(set(experiment.budgets)), 1), 0
    shared = _counts(experiment.tune)
    for spec in (experiment.arms or {}).values():
        if (combinations := math.prod((shared | _counts(spec.get("tune"))).values())) > MAX_COMBINATIONS:
            raise UserError(
                f"tune has over {MAX_COMBINATIONS:,} combinations, which is the limit; list fewer values"
            )
        trials = min(experiment.trials, combinations)
        runs += seeds * budgets + (trials if trials > 1 else 0) * (1 if experiment.tune_once else budgets)
        if runs > grid.MAX_RUNS:
            raise UserError(
                f"this experiment has over {grid.MAX_RUNS:,} runs, which is the limit; use fewer arms, seeds or trials"
            )


def _counts(choices: Mapping[str, Any] | None) -> dict[str, int]:
    """How many values each key has, counted only to just past the limit."""
    counts = {}
    for name, values in (choices or {}).items():
        first = values[: MAX_COMBINATIONS + 1] if isinstance(values, list | tuple | range) else ()
        if not 0 < len(first) == len(set(map(repr, first))):
            raise UserError(
                f"tune gives {name} {values!r:.100}; list its values once each, as in [1e-3, 3e-3]"
            )
        counts[name] = len(first)
    return counts


def from_vary(vary: Mapping[str, Sequence[str]]) -> dict[str, dict[str, str]]:
    """An arm for each combination."""
    combinations = itertools.islice(itertools.product(*vary.values()), grid.MAX_RUNS + 1)
    specs = [dict(zip(vary, values, strict=True)) for values in combinations]
    return {", ".join(f"{name}={value}" for name, value in spec.items()): spec for spec in specs}


def from_flags(flag: str, specs: Sequence[str]) -> dict[str, Any]:
    """The value of `tune` or `keys`, from words such as KEY=A,B or from a dict as Python writes it."""
    values: dict[str, Any] = {}
    for spec in specs:
        name, equals, text = spec.partition("=")
        if isinstance(whole := literal(spec), dict):
            values |= whole
        elif not (equals and text and name.replace("-", "_").isidentifier()):
            raise UserError(
                f"--{flag} {spec} is not a key with a value; write it as --{flag} learning_rate=1e-3"
            )
        elif flag == "keys":
            values[name.replace("-", "_")] = text
        else:
            values |= {name: list(map(literal, own)) for name, own in grid.parse_vary([spec]).items()}
    return values


def _candidates(arm: str, choices: Mapping[str, Any], trials: int) -> list[dict[str, Any]]:
    if choices and not trials:
        say(f"with trials=0, {arm} does not tune {', '.join(choices)}")
    return tuning.spread(choices, trials) or [{}]


def _unread_keys(arguments: list[str]) -> set[str]:
    """Keys that every config has, but that would change nothing for this arm."""
    given = grid.given_by(arguments)
    model = models.model_class(Config(model=given.get("model", ""), use_bst=given.get("use_bst", False)))
    unread = set() if model.reads_both_ways else {spec.name for spec in groups_of(Config)["BST"]}
    return unread | {
        name for name in keys_of(Config) if name.startswith("muon_") and given.get("optimizer") != "muon"
    }


def _check_names(names: set[str], has_budgets: bool) -> None:
    for name in names & set(OURS):
        raise UserError(
            f"an experiment sets each run's {name} itself; drop it (there are --seeds and --out_dir)"
        )
    if has_budgets and "max_flops" in names:
        raise UserError("budgets gives each run its max_flops; drop one of the two")


def _names_in(arguments: Sequence[str]) -> set[str]:
    flags = [
        word.lstrip("-").partition("=")[0].replace("-", "_") for word in arguments if word.startswith("--")
    ]
    return {ALIASES.get(name, name) for name in flags}


def _files(config: Any) -> list[str]:
    return [str(name) for name in (config if isinstance(config, list | tuple) else [config]) if name]


def _flags(keys: Mapping[str, Any]) -> list[str]:
    specs = keys_of(Config)
    for name, value in keys.items():
        is_code = callable(value) or isinstance(value, range)
        if is_code or (name in specs and checked(specs[name], value) != _as_a_flag(name, value)):
            raise UserError(
                f"{name}={value!r} cannot be a flag; set it in a config file, and name that as a `config`"
            )
    return [f"--{name}={value}" for name, value in keys.items()]


def _as_a_flag(name: str, value: Any) -> Any:
    with contextlib.suppress(UserError):
        return checked(keys_of(Config)[name], str(value))
