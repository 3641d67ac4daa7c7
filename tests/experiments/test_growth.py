"""Input past a limit is refused before it is expanded, and the work grows in step with the runs."""

import json
import sys

import pytest
from runs import finish, fit, start

from nanobst.experiments import report, tables
from nanobst.experiments.results import LOSS
from nanobst.experiments.summary import summarise

pytest.importorskip("scipy")
PAST_A_LIMIT = {
    "seeds = range(10**9)": "over 100,000 values",
    "seeds = range(10**30)": "over 100,000 values",
    "budgets = range(1, 10**9)": "over 100,000 values",
    "seeds = range(10_001)": "over 10,000 runs",
    "arms = {str(n): {} for n in range(40_000)}": "over 10,000 runs",
    "arms = {str(n): {} for n in range(1_500)}; tune = {'beta1': [0.1, 0.2]}": "over 10,000 runs",
    "trials = 10**9; tune = {'warmup_iters': range(10_000)}": "over 10,000 runs",
    "tune = {'warmup_iters': range(10**30)}": "over 10,000 values",
    "arms = {'A': {'tune': {'beta1': range(10_001)}}}": "over 10,000 values",
}
REFUSE_EACH = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
import compare, json
from nanobst.errors import UserError
from nanobst.experiments import report
for main, *words in json.loads(sys.argv[1]):
    try:
        globals()[main].main(words)
    except UserError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits the memory")
def test_input_past_a_limit_is_refused_before_any_config_is_read(tmp_path):
    commands = []
    for number, line in enumerate(PAST_A_LIMIT):
        (tmp_path / f"{number}.py").write_text(f"config = 'missing.py'\narms = {{'A': {{}}}}\n{line}\n")
        commands.append(["compare", f"--experiment={number}.py"])
    vary = ["--vary", *(f"key{n}=0,1,2,3,4,5,6,7,8,9" for n in range(12))]
    commands += [["compare", *vary], ["compare", *vary, "--trials=0"], ["report", "huge.csv"]]
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(1 << 32)
    lines = finish(start("-c", REFUSE_EACH, json.dumps(commands), cwd=tmp_path))[0].splitlines()
    expected = [*PAST_A_LIMIT.values(), "over 10,000 runs", "over 10,000 runs", "over 1 GiB"]
    assert [words for words, line in zip(expected, lines, strict=True) if words not in line] == []


def lines_run(function, *arguments):
    """Of our own code, as a measure of work that no other process disturbs."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        return trace if "experiments" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(None)
    return count


@pytest.mark.slow
@pytest.mark.parametrize("key", ["weight_decay", "seed"])
def test_ten_times_the_finished_runs_is_ten_times_the_work(tmp_path, stories, key):
    fit(run := tmp_path / "run", stories, max_iters=1)
    texts = {path.relative_to(run): path.read_text() for path in [*run.rglob("*.json"), run / "metrics.csv"]}
    for number in range(100):
        for name, text in texts.items():
            if name.suffix == ".json":
                text = json.dumps(json.loads(text) | {"run_id" if name.stem == "launch" else key: number + 1})
            (path := tmp_path / f"runs/{number}" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def read_and_judge(count):
        results = report.read_runs([report.find_metrics(str(tmp_path / "runs"))[:count]])
        assert len({result.label for result in results}) == (1 if key == "seed" else count)
        tables.run_records(results, LOSS, 0.9), tables.as_markdown(summarise(results, LOSS))

    assert lines_run(read_and_judge, 100) < 11 * lines_run(read_and_judge, 10)
