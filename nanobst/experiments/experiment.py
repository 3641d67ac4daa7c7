"""The names that an experiment file sets, and compare.py's flags. No torch is imported, so --help comes at once."""

from dataclasses import dataclass
from typing import Any, Literal

from nanobst.errors import UserError
from nanobst.keys import checked, key, keys_of
from nanobst.overrides import literal

USUAL_SEEDS = tuple(range(6))
SOLVED_AT = 0.9
Axis = Literal["steps", "tokens", "flops", "seconds"]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    experiment: str = key("", "a .py file that sets `arms` and any of these flags", heading="An experiment")
    config: Any = key("", "a config file for every arm, or a list of them")
    keys: dict | None = key(None, "KEY=VALUE of train.py for every arm; repeat the flag for several")
    arms: dict | None = key(None, "each arm's name and keys, in the file; or else --vary gives the arms")
    tune: dict | None = key(None, "KEY=A,B,...: an arm tunes those that it has; repeat the flag for several")
    trials: int = key(8, "tuning runs for each arm and budget; 0 = no tuning", least=0)
    tune_metric: str = key("", "the score that tuning chooses by; left out, the metric")
    tune_once: bool = key(False, "tune at the smallest budget alone, and keep those keys for the others")
    budgets: Any = key(
        (), "values of max_flops, or a dict of each one's keys; left out, the config ends a run"
    )
    baseline: str = key("", "the arm that the others are compared with; left out, the first")
    metric: str = key("", "a score without its val_; left out, accuracy or else the next-token loss")
    higher_is_better: bool | None = key(None, "for that score; None = for an accuracy or belief_r2")
    target: float = key(0.0, "judge by the FLOPs to reach this accuracy; 0 = off", least=0, most=1)

    @property
    def keys_by_budget(self) -> dict[float, dict[str, Any]]:
        """From the smallest budget up."""
        budgets = literal(self.budgets)
        own = list(budgets.values()) if isinstance(budgets, dict) else []
        if not all(isinstance(keys, dict) for keys in own):
            raise UserError("a budget's keys are a dict; write budgets = {6e11: dict(n_embd=64)}")
        flops = checked(keys_of(_Budgets)["budgets"], list(budgets) if own else budgets or ())
        return dict(sorted(zip(flops, own or [{}] * len(flops), strict=True), key=lambda pair: pair[0]))


@dataclass
class _Budgets:
    budgets: tuple[float, ...] = key((), "", least=1)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    out_dir: str = key("out-compare", "where the run folders and the results go", heading="The runs")
    jobs: int = key(0, "runs at once; 0 = as many as the cores and the GPUs have room for", least=0)
    threads: int = key(0, "CPU threads of a run; 0 = OMP_NUM_THREADS, or its share of the cores", least=0)
    slurm: dict[str, Any] | None = key(
        None, "run on a cluster, with submitit's parameters, as in partition=gpu,timeout_min=60"
    )
    overwrite: bool = key(False, "start afresh those runs whose folder holds a run of another command")
    accept_changes: bool = key(False, "keep the runs whose code has been edited, as that cannot change them")


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions, Experiment):
    vary: str = key("", "KEY=A,B,... of train.py; repeat the flag to vary several keys")
    seeds: tuple[int, ...] = key((), "each arm's; left out, 0 to 5, or in a grid the config's", least=0)
    solved_at: float = key(SOLVED_AT, "a seed has solved the task at this accuracy", least=0, most=1)
    against: Axis | None = key(None, "steps, tokens, flops or seconds, for a grid's plot; None = its budget")


@dataclass(frozen=True, kw_only=True)
class SuiteOptions(RunOptions):
    """Tune a model of your own on the leaderboard's tasks, and judge it against the arms that are stored there.

        python compare.py --suite --model=examples/token_order.py
        python compare.py --suite --arch=examples/arch_recurrent.py --tasks=maze --out_dir=out-recurrent
        python compare.py --suite --tasks=examples/sort_task.py

    The last trains those arms on a task of your own. All other --key=value flags go to your model. The same
    command again skips finished runs and resumes the rest. docs/comparing.md has the details.
    """

    out_dir: str = key("out-suite", "where the run folders and the results go", heading="The runs")
    threads: int = key(1, "CPU threads of a run; the stored runs had one", least=1)
    suite: bool = key(True, "use the leaderboard's tasks", heading="The suite")
    tasks: str = key(
        "", "some of them, as in maze,stargraph, or .py files of your own; left out, the standard ones"
    )
    store: bool = key(False, "keep the new model or task, with its runs, on this checkout's leaderboard")
    rerun: str = key("", "train this stored arm again, and set its scores beside the stored ones")
    longer: bool = key(False, "with --rerun or --remake, only the runs at the larger budgets")
    remake: bool = key(False, "tune and train all the arms, and replace the stored results")
