"""Train every combination of some keys for several seeds, and write a table and a picture of the results.

    python compare.py config/maze_cpu.py --vary model=gpt,bst --seeds=0,1,2 --out_dir=out-maze

Config files and all other --key=value flags go to train.py. Each run gets a folder under out_dir, beside
results.csv, results.md and results.png. The same command again skips finished runs and resumes the rest.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from nanobst.errors import UserError, require, run_script, say, warn
from nanobst.experiments.curves import Axis
from nanobst.experiments.results import SOLVED_AT, csv_table, markdown_table, result_of
from nanobst.keys import TRUTH, key, keys_of
from nanobst.prelude import before_imports


@dataclass(frozen=True)
class Options:
    vary: str = key("", "KEY=A,B,... of train.py; repeat the flag to vary several keys")
    seeds: tuple[int, ...] = key(
        (), "each combination runs once for each; left out, the config's seed", least=0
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


if __name__ == "__main__":
    before_imports(Options, __doc__)

from nanobst.atomic import write_text
from nanobst.experiments import grid, launching, report
from nanobst.overrides import read_overrides


def read_arguments(argv: list[str]) -> tuple[Options, dict[str, list[str]], list[str]]:
    """Our own flags, the values of each varied key, and the arguments that every run shares."""
    ours, specs, shared, rest = [], [], [], list(argv)
    while rest:
        word = rest.pop(0)
        name, equals, value = word.lstrip("-").partition("=")
        name = name.replace("-", "_") if word.startswith("-") else ""
        if name == "vary":
            specs.append(value if equals or not rest else rest.pop(0))
            while rest and "=" in rest[0] and not rest[0].startswith("-"):  # --vary a=1,2 b=3,4
                specs.append(rest.pop(0))
        elif name in (*keys_of(Options), "h", "help"):
            has_value = (
                not equals
                and rest
                and (name not in ("overwrite", "accept_changes") or rest[0].lower() in TRUTH)
            )
            ours += [word, rest.pop(0)] if has_value else [word]
        else:
            shared.append(word)
    options = Options(**read_overrides(Options, ours, __doc__))
    vary = grid.parse_vary(specs)
    if not shared and not vary:
        raise UserError(
            "there is nothing to compare; try config/maze_cpu.py --vary model=gpt,bst --seeds=0,1,2"
        )
    if options.seeds and any(word.partition("=")[0] == "--seed" for word in shared):
        raise UserError("--seeds gives each run its seed; drop --seed")
    report.check_threshold(options.solved_at)
    return options, vary, shared


def write_results(runs: list[grid.Run], out_dir: Path, options: Options, with_picture: bool) -> None:
    results = [result_of(run) for run in runs]
    table = markdown_table(results, options.solved_at)
    write_text(out_dir / "results.csv", csv_table(results, options.solved_at))
    write_text(out_dir / "results.md", table)
    finished = [result for result in results if result.status == "finished"]
    (out_dir / "results.png").unlink(missing_ok=True)  # an older picture would not match the table
    if finished and with_picture:
        axes: tuple[Axis, ...] = ("flops", "tokens", "seconds")
        budgets = [axis for axis in axes if finished[0].config.get(f"max_{axis}")]
        against = options.against or (budgets[0] if budgets else "steps")
        panels = "loss,accuracy" if any("val_accuracy" in result.curves for result in finished) else "loss"
        report.save_picture(finished, out_dir / "results.png", panels, against=against)
    report.print_table(table)
    say(f"wrote {', '.join(str(path) for path in sorted(out_dir.glob('results.*')))}")


def can_draw() -> bool:
    try:
        require("matplotlib", "plot")
    except UserError as error:
        warn(f"there will be no results.png, since {error}")
        return False
    return True


def main(argv: list[str]) -> None:
    options, vary, shared = read_arguments(argv)
    out_dir = Path(options.out_dir).expanduser()
    runs = grid.plan(shared, vary, options.seeds, out_dir)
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


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
