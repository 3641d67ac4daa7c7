"""Which runs share a label, and so a row and a band: only those that differ in nothing but their seed."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from nanobst.errors import UserError, say, warn
from nanobst.experiments.results import Result, read_result
from nanobst.run_record import changes_on_the_way, differences, in_words, is_acceptable


def read_runs(paths: list[list[Path]], labels: str = "", accept_changes: bool = False) -> list[Result]:
    """From the metrics files of each RUN on the command line."""
    results_of_each = _each_once(paths)
    results = [result for own in results_of_each for result in own]
    _label(results)
    if labels:
        _relabel(results_of_each, labels)
    for result in results:
        if result.status == "finished" and result.shortfall:
            warn(f"{result.folder}: {result.shortfall}")
            result.label += " (short of its budget)"
    _keep_apart(results, accept_changes)
    return results


def _each_once(paths: list[list[Path]]) -> list[list[Result]]:
    """A run may be named twice, lie in a folder that is named too, or have been copied."""
    seen: set[object] = set()
    results_of_each: list[list[Result]] = []
    for own in paths:
        results_of_each.append([])
        for path in own:
            result = read_result(path)
            run_id = result.launches[-1].info.get("run_id") if result.launches else None
            marks = {path.resolve(), *([(str(run_id), result.figures().get("seconds"))] if run_id else [])}
            if marks & seen:
                say(f"{path.parent} is a run that has been read already, and counts once")
            else:
                results_of_each[-1].append(result)
            seen |= marks
    return results_of_each


def _label(results: list[Result]) -> None:
    """Give runs whose keys differ only in the seed one label, and say which keys tell the others apart."""
    has_several_homes = len({result.folder.resolve().parent for result in results}) > 1
    firsts: dict[str, tuple[str, set[int]]] = {}  # by settings: the label, and the seeds that have it
    for result in results:
        if result.label != str(result.folder) and result.config:  # compare.py named it
            result.label = f"{result.folder.parent}: {result.label}" if has_several_homes else result.label
        elif result.seed is not None:
            label, seeds = firsts.setdefault(
                json.dumps(result.settings, sort_keys=True), (result.label, set())
            )
            result.label = result.label if result.seed in seeds else label
            seeds.add(result.seed)
    settings = [result.settings for result in results]
    known = [own for own in settings if own]
    differing = dict.fromkeys(name for own in known for name, x in own.items() if x != known[0].get(name, x))
    for result, own in zip(results, settings, strict=True):
        result.varied = {name: own.get(name) for name in differing} | result.varied


def _relabel(results_of_each: list[list[Result]], text: str) -> None:
    labels = [label.strip() for label in text.split(",")]
    results = [result for own in results_of_each for result in own]
    if len(labels) == len(results_of_each) > 1:
        labels = [label for label, own in zip(labels, results_of_each, strict=True) for _ in own]
    if len(labels) != len(results):
        raise UserError(f"--labels has {len(labels)} names for {len(results)} runs; give one each")
    for result, label in zip(results, labels, strict=True):
        result.label = label


@dataclass
class _Row:
    first: Result
    seeds: set[int | None] = field(default_factory=set)
    kinds: dict[str, Result] = field(default_factory=dict)  # one run for all that differ only in their seed


def _keep_apart(results: list[Result], accept_changes: bool) -> None:
    """Split each label into rows of runs that agree. A row after the first is named after a folder of its own."""

    def stands_between(result: Result, row: _Row) -> list[tuple[str, str]]:
        found = [("seed", f"both have seed {result.seed}")] * (
            result.seed is not None and result.seed in row.seeds
        )
        found += [change for other in row.kinds.values() for change in _changes(other, result)]
        return [(name, text) for name, text in found if not (accept_changes and is_acceptable(name))]

    rows_of: dict[str, list[_Row]] = {}
    for result in results:
        rows = rows_of.setdefault(result.label, [_Row(result)])
        row = next((row for row in rows if not stands_between(result, row)), None)
        if row is None:
            changes = stands_between(result, rows[0])
            is_only_code = all(is_acceptable(name) for name, _ in changes)
            warn(
                f"{result.folder} is not averaged with {rows[0].first.folder} ({in_words(text for _, text in changes)})"
                + "; add --accept_changes if that cannot change the result" * is_only_code
            )
            rows.append(row := _Row(result))
            result.label = f"{result.label} ({result.folder})"
        elif accept_changes and (accepted := _changes(row.first, result)):
            say(f"{result.folder}: accepting that {in_words(text for _, text in accepted)}")
        result.label = row.first.label
        row.seeds.add(result.seed)
        kind = [result.settings, *((launch.step, launch.facts | {"seed": 0}) for launch in result.launches)]
        row.kinds.setdefault(repr(kind), result)


def _changes(one: Result, other: Result) -> list[tuple[str, str]]:
    """Why two runs are not two seeds of one experiment, as far as their folders tell."""
    if one.launches and other.launches:
        found = list(differences(*(run.launches[0].facts | {"seed": 0} for run in (one, other))).items())
        ours, theirs = (changes_on_the_way(run.launches) for run in (one, other))
        found += [change for change in ours + theirs if (change in ours) != (change in theirs)]
        return found + list(differences(*(run.launches[-1].digests for run in (one, other))).items())
    shared = sorted(one.settings.keys() & other.settings.keys())
    ours_and_theirs = (run.settings for run in (one, other))
    return list(differences(*({key: own[key] for key in shared} for own in ours_and_theirs)).items())
