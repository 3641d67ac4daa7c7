"""compare.py and the report replace no file of the user's."""

import os
import shutil
from pathlib import Path

import pytest
from runs import fit, flags
from tiny_checkpoints import refusal

import compare
from nanobst.experiments import outputs, report

pytest.importorskip("scipy")
pytest.importorskip("matplotlib")
GRID, EXPERIMENT = ["--vary", "n_layer=1"], ["--vary", "n_layer=1", "--trials=0"]


@pytest.fixture
def run(tmp_path, stories, monkeypatch, runs_in_process):
    monkeypatch.chdir(tmp_path)
    return lambda *more: compare.main([*flags("paper", stories, max_iters=1), "--seeds=0", *more])


def mine(name):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text('{"mine": 1}')
    return path


@pytest.mark.parametrize(
    "kind, name",
    [(EXPERIMENT, "results.tex"), (EXPERIMENT, "experiment.json"), (GRID, "summary.csv")]
    + [(GRID, f"n_layer=1,seed=0/{name}") for name in ("compare.json", "config.json")],
)
def test_a_users_file_is_refused_before_any_training(run, runs_in_process, kind, name):
    path = mine(f"paper/{name}")
    assert f"would replace {path}" in refusal(run, *kind, "--overwrite")
    assert path.read_text() == '{"mine": 1}' and not runs_in_process.arguments


@pytest.mark.slow
def test_our_own_files_are_replaced_until_they_are_edited(run):
    kind, names = EXPERIMENT, (*compare.FILES, "experiment.json")
    run(*kind)
    assert {path.name for path in Path("paper").glob("[!.]*") if path.is_file()} == set(names)
    os.remove(f"paper/{outputs.WRITTEN}")  # as earlier releases left it, so an edit cannot be told
    with open("paper/results.md", "a") as file:
        file.write("My guess.\n")
    run(*kind, "--seeds=0,1")
    assert set(os.listdir("paper/earlier_results_1")) == set(names)
    assert Path("paper/earlier_results_1/results.md").read_text("utf-8").endswith("My guess.\n")
    with open("paper/results.md", "a") as file:
        file.write("My conclusion.\n")
    assert "has been edited since" in refusal(run, *kind)
    assert Path("paper/results.md").read_text("utf-8").endswith("My conclusion.\n")

    shutil.copytree("paper", "tables", ignore=shutil.ignore_patterns(".*", "*seed=*"))
    assert "would replace" in refusal(run, *kind, "--out_dir=tables")


def test_a_file_that_appears_during_training_stays(run, runs_in_process):
    runs_in_process.after.append(lambda: mine("paper/results.png"))
    assert "would replace" in refusal(run, *GRID) and Path("paper/results.png").read_text() == '{"mine": 1}'


@pytest.mark.slow
def test_the_report_replaces_only_its_own_files(tmp_path, stories, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit("out", stories, max_iters=1)
    command = ["out", "--table=t.tex", "--summary=s.csv", "--panels=lr"]
    for name in "report.png", "t.tex", "s.csv":
        path = mine(name)
        assert f"would replace {name}" in refusal(report.main, command)
        assert set(os.listdir()) == {"out", name} and path.read_text() == '{"mine": 1}'
        path.unlink()
    report.main(command)
    report.main([*command, "--labels=Other"])
    assert "Other" in Path("t.tex").read_text()
    Path("out/run_info.json").write_text('{"finished": tr')
    assert "run_info.json is damaged" in refusal(report.main, command)
