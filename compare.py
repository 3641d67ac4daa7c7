"""Compare models fairly: tune each one, run the winners on fresh seeds, and give a verdict with its interval.

    python compare.py --experiment=experiments/maze.py --out_dir=out-maze

Or set a model of your own against the leaderboard's stored arms (`--suite --help` says more):

    python compare.py --suite --model=examples/token_order.py

Or just train every combination of some keys for several seeds, with no tuning, for a picture of their curves:

    python compare.py config/maze_cpu.py --vary model=gpt,bst --seeds=0,1,2 --out_dir=out-grid

Config files and all other --key=value flags go to train.py. Each run gets a folder under out_dir, beside the
results. The same command again skips finished runs and resumes the rest. docs/comparing.md has the details.
"""

import inspect
import json
import sys
from pathlib import Path
from typing import Any

from nanobst.errors import UserError, require, run_script, warn
from nanobst.experiments.experiment import USUAL_SEEDS, Axis, Experiment, Options, SuiteOptions
from nanobst.keys import TRUTH, keys_of
from nanobst.prelude import before_imports


def asks_for_suite(argv: list[str]) -> bool:
    return any(word.lower() in ("--suite", "--suite=true") for word in argv)


if __name__ == "__main__" and asks_for_suite(sys.argv):
    before_imports(SuiteOptions, inspect.getdoc(SuiteOptions))
elif __name__ == "__main__":
    before_imports(Options, __doc__)

from nanobst.experiments import outputs, pictures, runner, suite, tables
from nanobst.experiments.arms import Arm, read_arms
from nanobst.experiments.inference import scipy_stats
from nanobst.experiments.results import EXPERIMENT, Result
from nanobst.experiments.summary import summarise
from nanobst.overrides import literal, read_overrides

FILES = ("results.md", "results.tex", "results.csv", "summary.csv", "results.png")


def main(argv: list[str]) -> None:
    if asks_for_suite(argv):
        ours, shared, _ = split_arguments(SuiteOptions, argv)
        return suite.main(SuiteOptions(**read_overrides(SuiteOptions, ours)), shared)
    options, arms, seeds = read_arguments(argv)
    out_dir, is_grid, with_picture = Path(options.out_dir).expanduser(), arms[0].in_grid, can_draw()
    outputs.claim(out_dir / name for name in (FILES if is_grid else (*FILES, EXPERIMENT)))
    if not is_grid:
        scipy_stats()  # to ask for it now, and not after the runs

    results, metric, trials, tune_metric = runner.run(arms, options, seeds, out_dir, options)
    summary = summarise(results, metric, options.baseline, options.solved_at)
    if trials and summary.split == "val":
        summary.notes.append(
            "There is no test split, so these rows also chose the keys; test_dataset gives one."
        )

    files: dict[str, str | bytes | None] = {
        "results.md": tables.with_trials(summary, trials, results, tune_metric),
        "results.tex": tables.as_latex(summary),
        "results.csv": tables.as_csv(tables.run_records(results, metric, options.solved_at)),
        "summary.csv": tables.as_csv(tables.summary_records(summary)),
        "results.png": None,
    }
    if with_picture and (finished := [result for result in results if result.status == "finished"]):
        figure = draw_grid(finished, options.against) if is_grid else pictures.draw_scores(summary)
        files["results.png"] = pictures.rendered(figure)
    if not is_grid:  # from these, `nanobst report` gives the same table
        facts = {
            "baseline": options.baseline,
            "metric": metric.name,
            "higher_is_better": metric.higher_is_better,
            "target": metric.target,
        }
        facts |= {"solved_at": options.solved_at, "runs": [result.folder.name for result in results]}
        files[EXPERIMENT] = json.dumps(facts, indent=2) + "\n"
    outputs.write({out_dir / name: content for name, content in files.items()})
    tables.show(summary)
    runner.refuse_failures(results)


def read_arguments(argv: list[str]) -> tuple[Options, list[Arm], list[int]]:
    """Our own flags, the arms and the seeds. With none of an experiment's flags, the arms are a plain grid."""
    ours, shared, lists = split_arguments(Options, argv)
    given: dict[str, Any] = read_overrides(Options, ours, __doc__)
    if file := given.get("experiment"):
        given = {**read_overrides(Options, [file]), **given}
    if lists["tune"]:
        given["tune"] = parse_keys("tune", lists["tune"])
    if lists["keys"]:
        given["keys"] = (given.get("keys") or {}) | parse_keys("keys", lists["keys"])
    options, vary = Options(**given), parse_keys("vary", lists["vary"])
    is_grid = not given.keys() & keys_of(Experiment).keys()

    if is_grid and not shared and not vary:
        raise UserError("there is nothing to compare; try --experiment=experiments/maze.py")
    if vary and options.arms:
        raise UserError("an experiment's arms are in its file; drop --vary, or add the arms there")
    for name in vary.keys() & {"seed", "out_dir", "experiment_name"}:
        raise UserError(f"compare.py sets each run's {name} itself; use --seeds and --out_dir")
    if options.seeds and any(word.partition("=")[0] == "--seed" for word in shared):
        raise UserError("--seeds gives each run its seed; drop --seed")
    if options.against and not is_grid:
        warn("--against is ignored, as an experiment's picture has no curves; `nanobst report` draws those")
    seeds = list(dict.fromkeys(options.seeds or (() if is_grid else USUAL_SEEDS)))
    return options, read_arms(options, shared, len(seeds) or 1, vary, is_grid), seeds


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


def parse_keys(flag: str, words: list[str]) -> dict[str, Any]:
    """KEY=VALUE for --keys, and KEY=A,B,... for --vary and --tune. --keys and --tune also take a dict."""
    keys: dict[str, Any] = {}
    for word in words:
        if flag != "vary" and isinstance(whole := literal(word), dict):
            keys |= whole
            continue
        name, _, text = word.partition("=")
        name, values = name.strip().replace("-", "_"), [text] if flag == "keys" else split_values(text)
        if not (name.isidentifier() and all(values)):
            example = "model=bst" if flag == "keys" else "model=gpt,bst"
            raise UserError(f"--{flag} {word} is not a key with a value; write it as --{flag} {example}")
        if flag != "keys" and (name in keys or len(set(values)) < len(values)):
            raise UserError(f"--{flag} names {name} or one of its values twice; give each once")
        keys[name] = text if flag == "keys" else values if flag == "vary" else list(map(literal, values))
    return keys


def split_values(text: str) -> list[str]:
    """Commas inside brackets belong to their value."""
    values, depth = [""], 0
    for char in text:
        depth += (char in "[({") - (char in "])}")
        if char == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += char
    return [value.strip() for value in values]


def draw_grid(results: list[Result], against: Axis | None) -> Any:
    axes: tuple[Axis, ...] = ("flops", "tokens", "seconds")
    budgets = [axis for axis in axes if results[0].config.get(f"max_{axis}")]
    panels = "loss,accuracy" if any("val_accuracy" in result.curves for result in results) else "loss"
    return pictures.draw_curves(results, panels, against=against or (budgets[0] if budgets else "steps"))


def can_draw() -> bool:
    try:
        require("matplotlib", "plot")
    except UserError as error:
        warn(f"there will be no results.png, since {error}")
        return False
    return True


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
