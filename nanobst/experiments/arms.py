"""The arms of an experiment or a grid: what each passes to train.py, and which keys it tunes."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nanobst import models
from nanobst.config import ALIASES, Config
from nanobst.disk_cache import digest
from nanobst.errors import UserError
from nanobst.experiments import tuning
from nanobst.experiments.experiment import Experiment
from nanobst.experiments.results import require_accuracy, spelled
from nanobst.experiments.runs import Run, given_by, planned_facts
from nanobst.key_help import groups_of
from nanobst.keys import checked, keys_of
from nanobst.overrides import IGNORE, declared_keys, nearest

MAX_RUNS = MAX_CHOICES = 10_000
TARGET_INTERVAL = 25  # steps between validations, if a target needs some and the config has none
ONLY_ARM = "all"  # of a grid that varies nothing
NO_OTHER_LIMIT = {"max_iters": 10**9, "max_epochs": 0, "max_tokens": 0, "max_seconds": 0}


@dataclass
class Arm:
    name: str
    arguments: list[str]  # of train.py
    own: dict[str, Any]  # the keys that set it apart
    known: set[str]  # the keys of train.py, and of the arm's model, architecture and tasks
    in_grid: bool
    choices: tuning.Choices = field(default_factory=dict)  # of the keys that it tunes
    keys_by_budget: dict[float, dict[str, Any]] = field(default_factory=dict)

    def runs(
        self,
        tuned: dict[str, Any],
        budget: float,
        seeds: Sequence[int],
        out_dir: Path,
        is_trial: bool = False,
    ) -> list[Run]:
        """One for each seed, or with no seeds for the config's own."""
        brought = {key: x for key, x in self.keys_by_budget.get(budget, {}).items() if key not in self.own}
        arguments = self.arguments + _flags(brought | tuned | ({"max_flops": budget} if budget else {}))
        arguments += ["--skip_test=True"] * is_trial
        at_budget = {"max_flops": f"{budget:g}"} if budget else {}
        # The folder's name holds the tuned keys, so that a new winner does not displace the old one's runs.
        named = self.own if self.in_grid else {"arm": self.name} | tuned | at_budget
        varied = {name: str(value) for name, value in (self.own | named).items()}
        label = ", ".join(filter(None, [self.name, spelled(tuned if is_trial else {}), spelled(at_budget)]))
        arguments = _shown_to_config_files(arguments, brought | varied)
        with _blaming(self.name):
            facts = planned_facts(arguments)
        return [
            Run(label, varied, tuned, seed, out_dir / _folder_name(named, seed), arguments, facts, self.known)
            for seed in seeds or [facts.get("seed", Config.seed)]
        ]


def read_arms(
    experiment: Experiment,
    shared: list[str],
    seeds: int = 1,
    vary: Mapping[str, Sequence[str]] | None = None,  # each combination is an arm, if the experiment has none
    in_grid: bool = False,
) -> list[Arm]:
    """Later ones win: config files, `keys`, the `shared` flags, a budget's keys, an arm's, the tuned ones."""
    specs = _combinations(vary or {}) if vary or in_grid else experiment.arms or {}
    are_arms = [isinstance(name, str) and name.strip() and isinstance(x, dict) for name, x in specs.items()]
    if not (specs and all(are_arms)):
        raise UserError(
            'an experiment needs arms: write arms = {"GPT": dict(model="gpt"), "BST": dict(model="bst")} in its '
            "file, or use --vary model=gpt,bst"
        )
    _refuse_too_many_runs(experiment, specs, seeds)
    leading = list(itertools.takewhile(lambda word: not word.startswith("-"), shared))
    files, flags = _files(experiment.config) + leading, _flags(experiment.keys or {}) + shared[len(leading) :]

    drafts = []
    for name, spec in specs.items():
        own = {key: value for key, value in spec.items() if key not in ("config", "tune")}
        with _blaming(name):
            arguments = files + _files(spec.get("config")) + flags + _flags(own)
            declared = declared_keys(Config, _shown_to_config_files(arguments, own), ALIASES)
        drafts.append(Arm(name, arguments, own, {*keys_of(Config), *ALIASES, *declared}, in_grid))

    arms: dict[str, Arm] = {}
    everyones, unused = set().union(*(arm.known for arm in drafts)), names_in(experiment.tune or {})
    for arm, spec in zip(drafts, specs.values(), strict=True):
        foreign = everyones - arm.known  # the keys of the other arms' files
        if vary:  # combinations that differ only in those are one arm
            arm.own = {key: value for key, value in spec.items() if key not in foreign}
            arm.name = spelled(arm.own) or ONLY_ARM
        if ignored := foreign - arm.own.keys():
            arm.arguments.append(f"--{IGNORE}={','.join(sorted(ignored))}")
        if not in_grid:
            with _blaming(arm.name):
                unused -= _add_protocol(arm, experiment, spec.get("tune") or {})
        arms.setdefault(arm.name, arm)

    for name in unused:
        near = nearest(str(name), everyones - {name}, cutoff=0.8)
        fix = f"did you mean {near}?" if near else "drop it"
        raise UserError(f"tune names {name}, which no arm has; {fix}")
    if experiment.target:
        require_accuracy(experiment.metric)
    if experiment.baseline not in ("", *arms):
        names = ", ".join(map(repr, arms))
        raise UserError(f"there is no arm {experiment.baseline!r} for a baseline; use one of {names}")
    return list(arms.values())


def _add_protocol(arm: Arm, experiment: Experiment, own_choices: Mapping[str, Any]) -> set[str]:
    """Give the arm its trials, and the keys that make its runs comparable. Returns the keys that it can tune."""
    usable = arm.known - _keys_with_no_effect(_shown_to_config_files(arm.arguments, arm.own))
    replaced = names_in(own_choices) - own_choices.keys()  # by keys of its own that change together
    shared = {key: x for key, x in (experiment.tune or {}).items() if names_in([key]) <= usable - replaced}
    arm.choices = shared | dict(own_choices) if experiment.trials else {}
    arm.keys_by_budget = budgets = experiment.keys_by_budget
    varying = names_in(arm.choices).union(*budgets.values())

    flags = [word[2:].partition("=")[0].replace("-", "_") for word in arm.arguments if word.startswith("--")]
    names = {ALIASES.get(name, name) for name in (*flags, *varying)}
    for name in names & {"seed", "out_dir", "experiment_name", "save_best_checkpoint"}:
        raise UserError(f"an experiment sets each run's {name} itself; drop it, or use --seeds or --out_dir")
    if "max_flops" in (names if budgets else varying):
        raise UserError("max_flops is an experiment's budget; give its values in `budgets` alone")
    if experiment.target and given_by(arm.arguments).get("eval_interval", 0) == 0:
        arm.arguments.append(f"--eval_interval={TARGET_INTERVAL}")
    if budgets:  # a config's own limit would end the larger runs early
        arm.arguments += _flags({key: value for key, value in NO_OTHER_LIMIT.items() if key not in names})
    arm.arguments.append("--save_best_checkpoint=False")  # so the test split is scored at the last step
    return usable


def names_in(choices: Iterable[str]) -> set[str]:
    return {name.strip() for names in choices for name in str(names).split(",")}


def _keys_with_no_effect(arguments: list[str]) -> set[str]:
    """Those that every config has, but that would change nothing for this arm."""
    given = given_by(arguments)
    model = models.model_class(Config(model=given.get("model", ""), use_bst=given.get("use_bst", False)))
    of_muon = {name for name in keys_of(Config) if name.startswith("muon_")}
    of_bst = set() if model.reads_both_ways else {spec.name for spec in groups_of(Config)["BST"]}
    return of_bst if given.get("optimizer") == "muon" else of_bst | of_muon


def _combinations(vary: Mapping[str, Sequence[str]]) -> dict[str, dict[str, Any]]:
    first_ones = itertools.islice(itertools.product(*vary.values()), MAX_RUNS + 1)
    specs = [dict(zip(vary, values, strict=True)) for values in first_ones]
    return {spelled(spec) or ONLY_ARM: spec for spec in specs}


def _refuse_too_many_runs(experiment: Experiment, specs: Mapping[str, Any], seeds: int) -> None:
    """Before any arm's files are read, so each counts as having every key of `tune`."""
    budgets, runs = max(len(experiment.keys_by_budget), 1), 0
    for spec in specs.values():
        choices = _checked_choices(experiment.tune) | _checked_choices(spec.get("tune"))
        trials = experiment.trials * tuning.has_a_choice(choices, experiment.trials)
        runs += seeds * budgets + trials * (1 if experiment.tune_once else budgets)
        if runs > MAX_RUNS:
            raise UserError(f"this makes over {MAX_RUNS:,} runs, the limit; use fewer arms, seeds or trials")


def _checked_choices(choices: Any) -> dict[str, Any]:
    if not isinstance(choices := choices or {}, dict):
        raise UserError(f'tune={choices!r:.100} is no dict; write it as {{"learning_rate": [0.1, 0.3]}}')
    for name, values in choices.items():
        is_a_list, together = isinstance(values, list | tuple | range), len(names_in([name]))
        if is_a_list and values[MAX_CHOICES:]:
            raise UserError(f"tune gives {name} over {MAX_CHOICES:,} values, the limit; list fewer")
        if not (is_a_list and 0 < len(values) == len(set(map(repr, values)))):
            raise UserError(f"tune gives {name} {values!r:.100}; list its values once each, as in [0.1, 0.3]")
        if not isinstance(name, str) or (
            "," in name and not all(isinstance(x, list | tuple) and len(x) == together for x in values)
        ):
            raise UserError(f'tune cannot read {name!r}; write keys that change together as "a,b": [(1, 2)]')
    return choices


@contextlib.contextmanager
def _blaming(arm: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(error if arm == ONLY_ARM else f"the arm {arm}: {error}") from error.__cause__


def _files(config: Any) -> list[str]:
    return [str(name) for name in (config if isinstance(config, list | tuple) else [config]) if name]


def _flags(keys: Mapping[str, Any]) -> list[str]:
    specs = keys_of(Config)
    for name, value in keys.items():
        is_code = callable(value) or isinstance(value, range) or name == "callbacks"
        if is_code or (name in specs and checked(specs[name], value) != checked(specs[name], str(value))):
            raise UserError(f"{name}={value!r} cannot be a flag; set it in a config file, and name that")
    return [f"--{name}={value}" for name, value in keys.items()]


def _shown_to_config_files(arguments: list[str], keys: Mapping[str, Any]) -> list[str]:
    """With the flags of these keys once more in front of each .py file, so that a config file can read them."""
    flags = [word for word in arguments if word.startswith(tuple(f"--{name}=" for name in keys))]
    shown: list[str] = []
    for word in arguments:
        if word.endswith(".py") and not word.startswith("-"):
            may_be_a_value = bool(shown) and shown[-1].startswith("-") and "=" not in shown[-1]
            place = len(shown) - may_be_a_value  # as in `--model mine.py`
            shown[place:place] = flags
        shown.append(word)
    return shown


def _folder_name(keys: Mapping[str, Any], seed: int) -> str:
    """Readable where the values are plain, and never a path. A digest tells apart those that had to be changed."""
    parts = [f"{name}={value}" for name, value in sorted(keys.items())]
    name = ",".join(re.sub(r"[^A-Za-z0-9_.=+-]", "_", part) for part in parts)[:120]
    has_capitals = any(x != x.lower() and x not in ("True", "False") for x in map(str, keys.values()))
    if name != ",".join(parts) or has_capitals:  # some file systems ignore case
        name += f"-{digest(parts)[:8]}"
    return f"{name},seed={seed}".removeprefix(",")
