"""Compare models fairly: tune each one, run the winners on fresh seeds, and give a verdict with its interval.

    python compare.py --experiment=experiments/maze.py --out_dir=out-maze

Or set a model of your own against the leaderboard's stored arms (`--suite --help` says more):

    python compare.py --suite --model=examples/token_order.py

Or just train every combination of some keys for several seeds, for a table and a picture of their curves:

    python compare.py config/maze_cpu.py --vary model=gpt,bst --seeds=0,1,2 --out_dir=out-grid

Config files and all other --key=value flags go to train.py. Each run gets a folder under out_dir, beside the
results. The same command again skips finished runs and resumes the rest. docs/comparing.md has the details.
"""

import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanobst.errors import UserError, require, run_script, say, warn
from nanobst.experiments.curves import Axis
from nanobst.experiments.experiment import USUAL_SEEDS, Experiment, SuiteOptions
from nanobst.experiments.results import EXPERIMENT, SOLVED_AT, csv_table, markdown_table, result_of
from nanobst.keys import TRUTH, key, keys_of
from nanobst.prelude import before_imports


@dataclass(frozen=True)
class Options(Experiment):
    vary: str = key("", "KEY=A,B,... of train.py; repeat the flag to vary several keys", heading="The runs")
    seeds: tuple[int, ...] = key(
        (), "each arm runs once for each; left out, 0 to 5, or in a plain grid the config's", least=0
    )
    out_dir: str = key("out-compare", "where the run folders and the results go")
    jobs: int = key(0, "runs at once; 0 = one on each GPU, or as many as the cores have room for", least=0)
    threads: int = key(
        0, "CPU threads of a run; 0 = OMP_NUM_THREADS, or the cores divided by the runs", least=0
    )
    solved_at: float = key(SOLVED_AT, "a seed has solved the task if it ends with this val_accuracy", least=0)
    against: Axis | None = key(
        None, "steps, tokens, flops or seconds, for the picture; None = the runs' budget"
    )
    overwrite: bool = key(False, "start afresh those runs whose folder holds a run of another command")
    accept_changes: bool = key(
        False, "keep the runs whose code has been edited, as the edit cannot change them"
    )


def asks_for_suite(argv: list[str]) -> bool:
    return any(word.lower() in ("--suite", "--suite=true") for word in argv)


if __name__ == "__main__" and asks_for_suite(sys.argv):
    before_imports(SuiteOptions, inspect.getdoc(SuiteOptions))
elif __name__ == "__main__":
    before_imports(Options, __doc__)

from nanobst.experiments import (
    arms,
    grid,
    intervals,
    launching,
    outputs,
    pictures,
    protocol,
    report,
    suite,
    summary_files,
    tuning,
)
from nanobst.experiments.summary import summarise
from nanobst.overrides import read_overrides

GRID_FILES = ("results.csv", "results.md", "results.png")
EXPERIMENT_FILES = (*GRID_FILES, "results.tex", "summary.csv", EXPERIMENT)


def main(argv: list[str]) -> None:
    if asks_for_suite(argv):
        ours, shared, _ = split_arguments(SuiteOptions, argv)
        return suite.main(SuiteOptions(**read_overrides(SuiteOptions, ours)), shared)
    options, vary, shared = read_arguments(argv)
    out_dir = Path(options.out_dir).expanduser()
    outputs.claim(out_dir / name for name in (GRID_FILES if options.arms is None else EXPERIMENT_FILES))
    if options.arms is None:
        run_grid(grid.plan(shared, vary, options.seeds, out_dir), out_dir, options)
    else:
        run_experiment(shared, out_dir, options)


def run_experiment(shared: list[str], out_dir: Path, options: Options) -> None:
    seeds = list(dict.fromkeys(options.seeds or USUAL_SEEDS))
    all_arms = arms.read_arms(options, shared, len(seeds))
    intervals.scipy_stats()  # to ask for it now, and not after the runs
    with_picture = can_draw()
    with launching.claim(out_dir) as held_files:
        how = launching.How(
            held_files, options.jobs, options.threads, options.overwrite, options.accept_changes
        )
        trials, searches, runs, results, metric = protocol.tune_and_run(
            all_arms, options, seeds, out_dir, how
        )

        # Judge them at their last step, on the test split if there is one.
        summary = summarise(results, metric, options.baseline, options.solved_at)
        if trials and summary.split == "val":
            summary.notes.append(
                "There is no test split, so these rows also chose the keys; test_dataset gives one."
            )
        files = protocol.tables(summary, results, searches, tuning.tuning_seed(seeds), options.solved_at)
        picture = pictures.rendered(summary_files.draw(summary)) if with_picture else None
        write_files(out_dir, {**files, "results.png": picture})
    report.print_table(summary_files.as_text(summary))
    protocol.refuse_failures(runs)


def run_grid(runs: list[grid.Run], out_dir: Path, options: Options) -> None:
    with_picture = can_draw()
    with launching.claim(out_dir) as held_files:
        launching.finish(
            runs, held_files, options.jobs, options.threads, options.overwrite, options.accept_changes
        )
        write_results(runs, out_dir, options, with_picture)
    if failed := [run for run in runs if run.failure]:
        raise UserError(
            f"{len(failed)} of {len(runs)} runs failed; {failed[0].folder.name}: {failed[0].failure}"
        )


def split_arguments(schema: type, argv: list[str]) -> tuple[list[str], list[str], dict[str, list[str]]]:
    """Our own flags, the arguments of train.py, and the values of the flags that may be repeated."""
    switches = [name for name, spec in keys_of(schema).items() if spec.type in (bool, bool | None)]
    lists: dict[str, list[str]] = {name: [] for name in ("vary", "tune", "keys") if name in keys_of(schema)}
    ours, shared, rest = [], [], list(argv)
    while rest:
        word = rest.pop(0)
        name, equals, value = word.lstrip("-").partition("=")
        name = name.replace("-", "_") if word.startswith("-") else ""
        if name in lists:
            lists[name].append(value if equals or not rest else rest.pop(0))
            while rest and "=" in rest[0] and not rest[0].startswith("-"):  # --vary a=1,2 b=3,4
                lists[name].append(rest.pop(0))
        elif name in (*keys_of(schema), "h", "help"):
            has_value = not equals and rest and (name not in switches or rest[0].lower() in TRUTH)
            ours += [word, rest.pop(0)] if has_value else [word]
        else:
            shared.append(word)
    return ours, shared, lists


def read_arguments(argv: list[str]) -> tuple[Options, dict[str, list[str]], list[str]]:
    """Our own flags, the values of each varied key, and the arguments that every run shares."""
    ours, shared, lists = split_arguments(Options, argv)
    given: dict[str, Any] = read_overrides(Options, ours, __doc__)
    vary = grid.parse_vary(lists["vary"])
    if file := given.get("experiment"):
        given = {**read_overrides(Options, [file]), **given}
    if lists["tune"]:
        given["tune"] = arms.from_flags("tune", lists["tune"])
    if lists["keys"]:
        given["keys"] = (given.get("keys") or {}) | arms.from_flags("keys", lists["keys"])
    if vary and given.get("arms"):
        raise UserError("an experiment's arms are in its file; drop --vary, or add the arms there")
    if given.keys() & keys_of(Experiment).keys():
        given["arms"] = arms.from_vary(vary) if vary else given.get("arms") or {}
    options = Options(**given)

    if not shared and not vary and options.arms is None:
        raise UserError("there is nothing to compare; try --experiment=experiments/maze.py")
    if options.seeds and any(word.partition("=")[0] == "--seed" for word in shared):
        raise UserError("--seeds gives each run its seed; drop --seed")
    if options.against and options.arms is not None:
        warn("--against is ignored, as an experiment's picture has no curves; `nanobst report` draws those")
    report.check_threshold(options.solved_at)
    return options, vary, shared


def write_results(runs: list[grid.Run], out_dir: Path, options: Options, with_picture: bool) -> None:
    results = [result_of(run) for run in runs]
    table = markdown_table(results, options.solved_at)
    finished, picture = [result for result in results if result.status == "finished"], None
    if finished and with_picture:
        axes: tuple[Axis, ...] = ("flops", "tokens", "seconds")
        budgets = [axis for axis in axes if finished[0].config.get(f"max_{axis}")]
        against = options.against or (budgets[0] if budgets else "steps")
        panels = "loss,accuracy" if any("val_accuracy" in result.curves for result in finished) else "loss"
        picture = pictures.rendered(report.figure_of(finished, panels, against=against))
    report.print_table(table)
    rows = csv_table(results, options.solved_at)
    write_files(out_dir, {"results.csv": rows, "results.md": table, "results.png": picture})


def write_files(out_dir: Path, files: dict[str, str | bytes | None]) -> None:
    outputs.write({out_dir / name: content for name, content in files.items()})
    say(f"wrote {', '.join(str(out_dir / name) for name, content in files.items() if content)}")


def can_draw() -> bool:
    try:
        require("matplotlib", "plot")
    except UserError as error:
        warn(f"there will be no results.png, since {error}")
        return False
    return True


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
