"""What the first release promised. fixtures/release_1 holds its scripts, names and runs, and is never rewritten."""

import functools
import importlib
import inspect
import json
import re
import runpy
import shutil
import sys

import pytest
from runs import ROOT, assert_same_run, column, finish, fit, flags, start

import train
from nanobst.config import Config
from nanobst.overrides import read_overrides

RELEASE = ROOT / "tests/fixtures/release_1"


def test_every_name_imports_and_takes_its_arguments():
    broken = []
    for line in (RELEASE / "names.txt").read_text().splitlines():
        module, name, arguments = re.fullmatch(r"(.+):([\w.]+)(?:\((.*)\))?", line).groups()
        try:
            value = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        except (ImportError, AttributeError):
            broken.append(line)
            continue
        if arguments is None:
            continue
        old = arguments.split(",") if arguments else []
        new = {n: p for n, p in inspect.signature(value).parameters.items() if n != "self"}
        # These have too many fields to be counted off.
        only_keywords = name in ("Config", "Settings", "Options", "Request", "Decoding")
        old = [n for n in old if n not in new or new[n].kind != new[n].VAR_KEYWORD]
        has_them = set(old) <= set(new) if only_keywords else list(new)[: len(old)] == old
        needs_more = any(
            p.default is p.empty and p.kind < p.VAR_POSITIONAL for n, p in new.items() if n not in old
        )
        if not has_them or needs_more:
            broken.append(f"{line} is now {list(new)}")
    assert not broken, "\n".join(broken)


def test_an_old_path_is_the_new_module(monkeypatch):
    old, new = importlib.import_module("nanobst.pairs"), importlib.import_module("nanobst.nn.pairs")
    monkeypatch.setattr(old, "GAP_SHIFT", 3)
    assert new.GAP_SHIFT == 3 and "choose_pairs" in dir(old)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("nanobst.never_there")


def run_copy(script, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    monkeypatch.setattr(sys, "path", list(sys.path))
    try:
        runpy.run_path(str(RELEASE / script), run_name="__main__")
    except SystemExit as exit:
        assert not exit.code


@pytest.mark.parametrize("use_bst", [False, True])
def test_its_scripts_train_resume_sample_and_convert(tmp_path, stories, monkeypatch, capsys, use_bst):
    keys = dict(use_bst=use_bst, optimizer="muon", print_samples=True, test_fraction=0.1)
    run_copy("train.py", monkeypatch, *flags(tmp_path / "old", stories, max_iters=5, **keys))
    run_copy("train.py", monkeypatch, *flags(tmp_path / "old", stories, init_from="resume", **keys))
    fit(tmp_path / "new", stories, **keys)
    assert_same_run(tmp_path / "old", tmp_path / "new")
    run_copy("convert.py", monkeypatch, tmp_path / "old", f"--out={tmp_path / 'a.pt'}")
    capsys.readouterr()
    sampling = ["--start=the", "--num_samples=1", "--max_new_tokens=4", "--json"]
    run_copy("sample.py", monkeypatch, f"--checkpoint={tmp_path / 'a.pt'}", *sampling)
    assert json.loads(capsys.readouterr().out)["prompt"] == "the"
    sizes = [f"--{part}_tokens=3" for part in ("start", "middle", "ending", "max_new")]
    run_copy(
        "evaluate_fill_in.py",
        monkeypatch,
        f"--checkpoint={tmp_path / 'old'}",
        *sizes,
        "--documents=2",
        "--json",
    )
    assert json.loads(capsys.readouterr().out)["documents"] == 2


def test_its_train_script_runs_on_two_ranks(tmp_path, stories):
    finish(start(RELEASE / "train.py", *flags(tmp_path / "old", stories, use_bst=True), ranks=2))
    fit(tmp_path / "new", stories, use_bst=True)
    assert column(tmp_path / "old", "train_loss") == pytest.approx(
        column(tmp_path / "new", "train_loss"), abs=1e-4
    )


@pytest.mark.parametrize("path", sorted(RELEASE.glob("config/*.py")), ids=lambda path: path.name)
def test_its_configs_load_without_a_warning(path, capsys):
    assert Config(**read_overrides(Config, [str(path)])).out_dir.startswith("out-")
    assert not capsys.readouterr().err


def test_its_star_graph_config_trains(tmp_path):
    small = [
        "--n_layer=1",
        "--n_embd=16",
        "--max_iters=2",
        "--eval_iters=1",
        "--device=cpu",
        f"--out_dir={tmp_path}",
    ]
    assert "val_accuracy" in train.main([str(RELEASE / "config/stargraph_cpu.py"), *small])


@pytest.mark.parametrize(
    "path", sorted(RELEASE.glob("data/**/prepare.py")), ids=lambda path: path.parent.name
)
def test_its_prepare_scripts_make_data(path, tmp_path, stories, monkeypatch):
    options = {"data": [stories], "reverse": ["--rows=200"], "stargraph": ["--num_samples=20"]}
    arguments = options.get(
        path.parent.name, [f"--input={stories}", "--tokenizer=char", "--val_fraction=0.1"]
    )
    run_copy(str(path), monkeypatch, *arguments, f"--out={tmp_path / 'data'}")
    assert fit(tmp_path / "run", tmp_path / "data", max_iters=1, block_size=24)["step"] == 1


@pytest.mark.parametrize(
    "name, dataset",
    [("gpt_on_text", "text.txt"), ("bst_on_rows", "rows.jsonl"), ("gpt_on_prepared", "prepared")],
)
def test_its_runs_resume_on_their_own_curve(tmp_path, name, dataset):
    """curves.json has the rate and loss of steps 4 to 8 as that release went on. The text has repeats."""
    runs = shutil.copytree(RELEASE / "runs", tmp_path / "runs")
    train.main(
        [
            f"--out_dir={runs / name}",
            f"--dataset={runs / dataset}",
            "--init_from=resume",
            "--max_iters=8",
            "--device=cpu",
        ]
    )
    rates, losses = column(runs / name, "lr"), column(runs / name, "train_loss")
    for step, expected in json.loads((runs / "curves.json").read_text())[name].items():
        assert [rates[int(step)], losses[int(step)]] == pytest.approx(
            expected, abs=1e-5 if name != "bst_on_rows" else 0.02
        )
    assert list(losses) == list(range(1, 9))
