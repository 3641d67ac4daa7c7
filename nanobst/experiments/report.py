"""Draw the curves in the metrics.csv of one or several runs, and print how they ended, with verdicts.

    python -m nanobst report RUN... [--out=report.png] [--labels=BST,GPT] [--against=flops] [--table=results.csv]

A RUN is a run folder, its metrics.csv, or a folder of runs. Runs of one label are drawn as one band.
"""

import json
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanobst.errors import UserError, run_script, say, warn
from nanobst.experiments import outputs, pictures, tables
from nanobst.experiments.experiment import SOLVED_AT, Axis
from nanobst.experiments.results import EXPERIMENT, Result, choose_metric, read_json_object, read_result
from nanobst.experiments.summary import summarise
from nanobst.keys import checked, key, keys_of
from nanobst.overrides import read_command
from nanobst.run_record import are_acceptable, changes_on_the_way, describe, differences, settings_of


@dataclass(frozen=True)
class Options:
    out: str = key("report.png", "the picture; .svg and .pdf work too")
    labels: str = key("", "a name for each run or each RUN, separated by commas; equal names make one band")
    panels: str = key("", f"some of {', '.join(pictures.PANELS)} or any column; by default those with data")
    title: str = key("", "a heading above the panels")
    against: Axis = key("steps", "what goes along the x axis")
    table: str = key("", "also write the table to this .md or .tex file, or a row a run to this .csv")
    summary: str = key("", "also write the intervals and verdicts to this .csv file")
    baseline: str = key("", "the label that the others are compared with; left out, the first")
    metric: str = key("", "a score without its val_; left out, accuracy or else the next-token loss")
    higher_is_better: bool | None = key(None, "for that score; None = for an accuracy or belief_r2")
    target: float = key(0.0, "judge by the FLOPs to reach this accuracy; 0 = off", least=0, most=1)
    solved_at: float = key(SOLVED_AT, "a seed has solved the task at this accuracy", least=0, most=1)
    accept_changes: bool = key(False, "let runs share a row though their code differs")


def main(argv: list[str]) -> None:
    folders, options = read_command(Options, argv, __doc__)
    out, table, verdicts = (Path(name).expanduser() for name in (options.out, options.table, options.summary))
    pictures.check_name(out)
    if options.table and table.suffix.lower() not in (".md", ".csv", ".tex"):
        raise UserError(f"--table={table} must end in .md, .csv or .tex")
    if options.summary and verdicts.suffix.lower() != ".csv":
        raise UserError(f"--summary={verdicts} must end in .csv; --table writes .md and .tex")
    paths = [find_metrics(folder) for folder in folders or ["out"]]
    outputs.claim(path for path in (out, table, verdicts) if path.name)
    if len(folders) == 1:
        paths[0], options = _as_in_its_experiment(Path(folders[0]).expanduser(), paths[0], options)

    results = read_runs(paths, options.labels, options.accept_changes)
    metric = choose_metric(results, options.metric, options.higher_is_better, target=options.target)
    summary = summarise(results, metric, options.baseline, options.solved_at)
    tables.show(summary)
    forms = {
        ".md": tables.as_markdown(summary),
        ".tex": tables.as_latex(summary),
        ".csv": tables.as_csv(tables.run_records(results, metric, options.solved_at)),
    }
    if options.table:
        outputs.write({table: forms[table.suffix.lower()]})
    if options.summary:
        outputs.write({verdicts: tables.as_csv(tables.summary_records(summary))})
    figure = pictures.draw_curves(results, options.panels, options.title, options.against)
    outputs.write({out: pictures.rendered(figure, out.suffix)})


def find_metrics(run: str) -> list[Path]:
    path = Path(run).expanduser()
    found = [path] if path.is_file() else list(path.glob("metrics.csv")) or sorted(path.glob("*/metrics.csv"))
    if not found:
        raise UserError(f"there is no metrics.csv in {run}; give the folder of a run with log_to_file=True")
    return found


def _as_in_its_experiment(folder: Path, paths: list[Path], options: Options) -> tuple[list[Path], Options]:
    """An experiment's folder says which of its runs count and how they were judged. Flags come first."""
    facts, by_name = read_json_object(folder / EXPERIMENT), {path.parent.name: path for path in paths}
    runs = [name for name in facts.get("runs", []) if (folder / name).is_dir()]
    # A run that failed before it logged a row counts too, or the table would give a verdict without it.
    if not (counted := [by_name.pop(name, folder / name / "metrics.csv") for name in runs]):
        return paths, options
    if by_name:
        say(f"leaving out {len(by_name)} runs that this experiment does not count, such as {min(by_name)}")
    names = ["solved_at"] + ([] if options.labels else ["baseline"])
    names += [] if options.metric else ["metric", "higher_is_better", "target"]
    unset = [name for name in names if name in facts and getattr(options, name) == getattr(Options, name)]
    return counted, replace(options, **{name: checked(keys_of(Options)[name], facts[name]) for name in unset})


# ---- Which runs share a label, and so a row and a band: only those that differ in nothing but their seed


def read_runs(paths: list[list[Path]], labels: str = "", accept_changes: bool = False) -> list[Result]:
    """From the metrics files of each RUN on the command line."""
    found: dict[Any, tuple[int, Result]] = {}
    for place, own in enumerate(paths):
        for path in own:  # a run may be named twice, lie in a folder that is named too, or have been copied
            result = read_result(path)
            run_id = result.launches[-1].info["run_id"] if result.launches else path.resolve()
            if found.setdefault((run_id, result.last("seconds", 0)), (place, result))[1] is not result:
                say(f"{path.parent} is a run that has been read already, and counts once")
    results = [result for _, result in found.values()]
    _label_by_keys(results)
    if labels:
        names = [name.strip() for name in labels.split(",")]
        if len(names) == len(paths) > 1:
            names = [names[place] for place, _ in found.values()]
        if len(names) != len(results):
            raise UserError(f"--labels has {len(names)} names for {len(results)} runs; give one each")
        for result, name in zip(results, names, strict=True):
            result.label = name
    for result in results:
        if result.status == "finished" and result.shortfall:
            warn(f"{result.folder}: {result.shortfall}")
            result.label += " (short of its budget)"
    _keep_apart(results, accept_changes)
    return results


def _settings(result: Result) -> dict[str, Any]:
    return {name: value for name, value in settings_of(result.config).items() if name != "seed"}


def _label_by_keys(results: list[Result]) -> None:
    """Give runs whose keys differ only in the seed one label, and say which keys tell the others apart."""
    has_several_homes = len({result.folder.resolve().parent for result in results}) > 1
    settings, firsts = list(map(_settings, results)), dict[str, Result]()
    reference = next(filter(None, settings), {})
    differing = dict.fromkeys(
        name for own in settings for name, x in own.items() if x != reference.get(name, x)
    )
    for result, own in zip(results, settings, strict=True):
        if result.config and result.label != str(result.folder):  # compare.py named it
            result.label = f"{result.folder.parent}: {result.label}" if has_several_homes else result.label
        elif result.seed is not None:
            first = firsts.setdefault(json.dumps(own, sort_keys=True), result)
            result.label = result.label if result.seed == first.seed else first.label
        result.varied = {name: own.get(name) for name in differing} | result.varied


def _keep_apart(results: list[Result], accept_changes: bool) -> None:
    """Split each label into rows of runs that agree. A row after the first is named after a folder of its own."""
    rows_of: dict[str, list[list[Result]]] = defaultdict(list)  # by the label that they came with
    seeds = set()  # (label, seed)

    def obstacles(result: Result, row: list[Result]) -> dict[str, str]:
        if result.seed is not None and (row[0].label, result.seed) in seeds:
            return {"seed": f"both have seed {result.seed}"}
        changes = _changes(next((run for run in row if run.launches), row[0]), result)
        return {} if accept_changes and are_acceptable(changes) else changes

    for result in results:
        rows = rows_of[result.label]
        if row := next((row for row in rows if not obstacles(result, row)), None):
            result.label = row[0].label
            row.append(result)
        else:
            if rows:
                changes = obstacles(result, rows[0])
                hint = "; add --accept_changes if that cannot change the result" * are_acceptable(changes)
                warn(f"{result.folder} is not averaged with {rows[0][0].folder} ({describe(changes)}){hint}")
                result.label = f"{result.label} ({result.folder})"
            rows.append([result])
        seeds.add((result.label, result.seed))


def _changes(one: Result, other: Result) -> dict[str, str]:
    """Why two runs are not two seeds of one arm, as far as their folders tell."""
    if not (one.launches and other.launches):
        shared = _settings(one).keys() & _settings(other).keys()
        return differences(*({name: _settings(run)[name] for name in sorted(shared)} for run in (one, other)))
    ours, theirs = changes_on_the_way(one.launches), changes_on_the_way(other.launches)
    found = {name: text for name, text in (ours | theirs).items() if ours.get(name) != theirs.get(name)}
    for place in 0, -1:
        found = differences(*(run.launches[place].facts | {"seed": 0} for run in (one, other))) | found
    return found


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
