"""What each release stored still opens. fixtures/release_N holds what it wrote, without its copies of code.

expected.json has each run's last validation loss and a greedy text, as that release gave them.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from runs import ROOT, column
from tiny_checkpoints import refusal

import compare
import nanobst
import train
from nanobst.checkpoint.metrics_file import read_rows
from nanobst.experiments import report

each_release = pytest.mark.parametrize("release", [1, 2, 3])
SMALL = [
    "--batch_size=4",
    "--gradient_accumulation_steps=1",
    "--eval_iters=50",
    "--compile=False",
    "--dtype=float32",
]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    monkeypatch.setattr(train.hardware, "has_fast_bfloat16", lambda _: False)
    monkeypatch.setattr(compare, "can_draw", lambda: False)
    return lambda name: monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures" / name, tmp_path / "moved"))


def expected(run):
    return json.loads(Path("expected.json").read_text())[run]


def greedy(run):
    return nanobst.load(run).generate(expected(run)["start"], temperature=0, max_new_tokens=12)[0].generated


def untrained_loss(*arguments):
    return train.main([*SMALL, *arguments, "--max_iters=0", "--overwrite=True"])["val_loss"]


@each_release
@pytest.mark.parametrize("run", ["single", "sharded", "on_prepared"])
@pytest.mark.mostly_slow(4)
def test_a_run_gives_its_text_and_its_score_and_goes_on(enter, release, run):
    enter(f"release_{release}/stored")
    data, loss = f"--dataset={expected(run)['dataset']}", pytest.approx(expected(run)["val_loss"], abs=1e-5)
    resume = [f"--out_dir={run}", "--init_from=resume", data]
    assert greedy(run) == expected(run)["text"] != ""
    assert train.main([*resume, "--eval_only"])["val_loss"] == loss
    # The same loss means the same held-out documents, which are not those of today's split.
    assert untrained_loss(f"--init_from={run}", data, "--out_dir=child") == loss
    if run == "single":
        assert untrained_loss("--init_from=child", data, "--out_dir=grandchild") == loss
    assert train.main([*resume, "--max_iters=42", "--learning_rate=0", "--min_lr=0"])["val_loss"] == loss
    assert train.main([*resume, "--max_iters=44", "--learning_rate=0.01"])["val_loss"] != loss
    assert {40, 42, 44} <= column(Path(run), "val_loss").keys()


def test_a_run_on_a_table_that_was_read_as_one_text_says_how_to_go_on(enter):
    enter("release_1/stored")
    assert greedy("misread") == expected("misread")["text"]
    line = refusal(train.main, ["--out_dir=misread", "--init_from=resume", "--dataset=table.csv"])
    start = line[line.index("--init_from=") :].strip()
    assert train.main([*SMALL, start, "--dataset=table.csv", "--out_dir=new", "--max_iters=1"])["step"] == 1


@pytest.mark.parametrize(
    "run, flags",
    [
        ("bst_on_a_budget", ["--dataset=text.txt"]),
        ("twice_on_a_budget", ["--dataset=text.txt", "--model=twice.py"]),
        ("nextlat_on_chats", ["--dataset=prepared_chats"]),
    ],
)
@pytest.mark.mostly_slow
def test_an_interrupted_run_is_finished(enter, run, flags):
    enter("release_2/runs")
    before = read_rows(Path(run, "metrics.csv"))[:2]
    assert train.main([f"--out_dir={run}", "--init_from=resume", *flags])["step"] > 3
    assert read_rows(Path(run, "metrics.csv"))[:2] == before
    assert json.loads(Path(run, "run_info.json").read_text())["finished"]


def test_a_grid_keeps_its_results(enter, runs_in_process, capsys):
    enter("release_2/runs")
    keys, before = json.loads(Path("grid/model=gpt,seed=0/compare.json").read_text())["keys"], scores("grid")
    shared = [f"--{name}={value}" for name, value in keys.items() if "model" not in name]
    compare.main([*shared, "--vary", "model=gpt,bst", "--seeds=0", "--out_dir=grid"])
    assert capsys.readouterr().err.count("finished already") == 2
    assert scores("grid") == before


def scores(folder):
    with open(Path(folder, "results.csv")) as file:
        return [(row["label"], row["seed"], row["val_loss"]) for row in csv.DictReader(file)]


def test_an_experiment_keeps_its_results_and_gains_a_seed_on_its_own_split(enter, runs_in_process, capsys):
    enter("release_3/stored")
    before, plan = scores("experiment"), Path("experiment.py")
    report.main(["experiment"])
    assert f"{float(before[0][2]):.4f}" in capsys.readouterr().out
    plan.write_text(plan.read_text().replace("seeds = [0]", "seeds = [0, 1]"))
    compare.main(["--experiment=experiment.py", "--out_dir=experiment", "--accept_changes"])
    assert capsys.readouterr().err.count("finished already") == 3
    old, new = scores("experiment")
    assert [old] == before and new[:2] == (old[0], "1")
    launches = Path("experiment").glob("arm=*/record/launch_1/launch.json")
    first, second = (json.loads(path.read_text())["digests"]["the data"] for path in launches)
    assert first == second
