"""What the releases promised. fixtures/release_N holds their scripts, names and runs, and is never rewritten."""

import functools
import importlib
import inspect
import json
import re
import runpy
import shutil
import sys

import pytest
import torch
from runs import ROOT, assert_same_run, column, finish, fit, flags, start
from small_models import SMALL, our_loss, random_batch

import nanobst
import train
from nanobst.config import Config
from nanobst.models import build_model
from nanobst.overrides import read_overrides

FIRST, SECOND = RELEASES = [ROOT / f"tests/fixtures/release_{number}" for number in (1, 2)]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def files(pattern):
    paths = [path for release in RELEASES for path in sorted(release.glob(pattern))]
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(FIRST.parent)))


@each_release
def test_every_name_imports_and_takes_its_arguments(release):
    broken = []
    for line in (release / "names.txt").read_text().splitlines():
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
        only_keywords = name in ("Config", "Settings", "Options", "Request", "Decoding", "ModelKeys")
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
    monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
    monkeypatch.setattr(sys, "path", list(sys.path))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as exit:
        assert not exit.code


@pytest.mark.parametrize("use_bst", [False, True])
@each_release
@pytest.mark.slow
def test_its_scripts_train_resume_sample_and_convert(
    release, tmp_path, stories, monkeypatch, capsys, use_bst
):
    keys = dict(use_bst=use_bst, optimizer="muon", print_samples=True, test_fraction=0.1)
    run_copy(release / "train.py", monkeypatch, *flags(tmp_path / "old", stories, max_iters=5, **keys))
    run_copy(release / "train.py", monkeypatch, *flags(tmp_path / "old", stories, init_from="resume", **keys))
    fit(tmp_path / "new", stories, **keys)
    assert_same_run(tmp_path / "old", tmp_path / "new")
    run_copy(release / "convert.py", monkeypatch, tmp_path / "old", f"--out={tmp_path / 'a.pt'}")
    capsys.readouterr()
    sampling = ["--start=the", "--num_samples=1", "--max_new_tokens=4", "--json"]
    run_copy(release / "sample.py", monkeypatch, f"--checkpoint={tmp_path / 'a.pt'}", *sampling)
    assert json.loads(capsys.readouterr().out)["prompt"] == "the"
    sizes = [f"--{part}_tokens=3" for part in ("start", "middle", "ending", "max_new")]
    run_copy(
        release / "evaluate_fill_in.py",
        monkeypatch,
        f"--checkpoint={tmp_path / 'old'}",
        *sizes,
        "--documents=2",
        "--json",
    )
    assert json.loads(capsys.readouterr().out)["documents"] == 2


@each_release
@pytest.mark.slow
def test_its_train_script_runs_on_two_ranks(release, tmp_path, stories):
    finish(start(release / "train.py", *flags(tmp_path / "old", stories, use_bst=True), ranks=2))
    fit(tmp_path / "new", stories, use_bst=True)
    assert column(tmp_path / "old", "train_loss") == pytest.approx(
        column(tmp_path / "new", "train_loss"), abs=1e-4
    )


@files("config/*.py")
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
    assert "val_accuracy" in train.main([str(FIRST / "config/stargraph_cpu.py"), *small])


@files("data/**/prepare.py")
@pytest.mark.mostly_slow(5)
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
@pytest.mark.mostly_slow(3)
def test_the_first_releases_runs_resume_on_their_own_curve(tmp_path, name, dataset):
    """curves.json has the rate and loss of steps 4 to 8 as that release went on. The text has repeats."""
    runs = shutil.copytree(FIRST / "runs", tmp_path / "runs")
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
        assert rates[int(step)] == pytest.approx(expected[0], rel=1e-9)
        assert losses[int(step)] == pytest.approx(expected[1], abs=1e-5)
    assert list(losses) == list(range(1, 9))


def second_curves(name):
    curves = json.loads((SECOND / "runs/curves.json").read_text())[name]
    return {metric: {int(step): value for step, value in curve.items()} for metric, curve in curves.items()}


@pytest.mark.parametrize("model", ["gpt", "bst", "nextlat", "mtp"])
@pytest.mark.mostly_slow(3)
def test_each_objective_has_the_second_releases_losses(tmp_path, monkeypatch, model):
    # The losses were taken on a processor without it.
    monkeypatch.setattr("nanobst.training.optimizers.has_fast_bfloat16", lambda _: False)
    small = "--n_layer=2 --n_embd=32 --block_size=32 --batch_size=4 --max_iters=20 --log_interval=1 --eval_iters=2"
    where = [
        f"--dataset={SECOND / 'runs/text.txt'}",
        f"--out_dir={tmp_path}",
        "--dtype=float32",
        "--device=cpu",
    ]
    train.main([str(SECOND / "config/text_cpu.py"), f"--model={model}", *small.split(), *where])
    for metric, expected in second_curves(model).items():
        assert column(tmp_path, metric) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "name, dataset",
    [
        ("bst_on_a_budget", "text.txt"),
        ("twice_on_a_budget", "text.txt"),
        ("nextlat_on_chats", "prepared_chats"),
    ],
)
@pytest.mark.mostly_slow(3)
def test_the_second_releases_runs_resume_on_their_own_curve_and_keep_their_count(tmp_path, name, dataset):
    runs = shutil.copytree(SECOND / "runs", tmp_path / "runs")
    own = [f"--model={runs / 'twice.py'}"] if name.startswith("twice") else []
    train.main(
        [
            f"--out_dir={runs / name}",
            f"--dataset={runs / dataset}",
            "--init_from=resume",
            "--device=cpu",
            *own,
        ]
    )
    for metric, expected in second_curves(name).items():
        assert column(runs / name, metric) == pytest.approx(
            expected, rel=1e-5 if metric == "train_loss" else 1e-12
        )


@pytest.mark.parametrize("name", ["bst", "mtp", "nextlat"])
@pytest.mark.mostly_slow(3)
def test_a_copy_of_its_model_file_trains_and_samples_as_ours(tmp_path, stories, name):
    copy = str(shutil.copy(SECOND / f"models/model_{name}.py", tmp_path / "mine.py"))
    keys = dict(max_iters=3, bst_told_gaps=4, file_keys={"mtp_heads": "parallel"} if name == "mtp" else None)
    fit(tmp_path / "copy", stories, model=copy, **keys)
    fit(tmp_path / "ours", stories, model=name, **keys)
    assert column(tmp_path / "copy", "train_loss") == pytest.approx(
        column(tmp_path / "ours", "train_loss"), abs=1e-5
    )
    drafts = dict(temperature=0, length=9, draft_tokens=0 if name == "bst" else 2)
    models = nanobst.load(tmp_path / "copy", model=copy), nanobst.load(tmp_path / "ours")
    assert len({model.generate("the", **drafts)[0].generated for model in models}) == 1


def test_a_copy_of_its_model_gpt_works_by_itself():
    theirs = runpy.run_path(str(SECOND / "models/model_gpt.py"))["GPT"](SMALL)
    torch.testing.assert_close(*(our_loss(model, random_batch(0)) for model in (theirs, build_model(SMALL))))


@pytest.mark.parametrize(
    "flag", ["--model={}/token_order.py", "--model={}/gated_head.py", "--dataset={}/sort_task.py"]
)
@pytest.mark.mostly_slow(3)
def test_its_examples_train(tmp_path, stories, flag):
    assert train.main([*flags(tmp_path, stories, max_iters=2), flag.format(SECOND / "examples")])["step"] == 2


@pytest.mark.slow
def test_its_evaluate_script_scores_its_run_on_its_task(monkeypatch, capsys, tmp_path):
    fit(tmp_path, SECOND / "tasks/reverse.py", max_iters=1, block_size=32)
    capsys.readouterr()
    data = f"--dataset={SECOND / 'tasks/reverse.py'}"
    run_copy(SECOND / "evaluate.py", monkeypatch, f"--checkpoint={tmp_path}", data, "--max_rows=4", "--json")
    assert json.loads(capsys.readouterr().out)["rows"] == 4


@pytest.mark.parametrize("script", [SECOND / "compare.py", ROOT / "compare.py"], ids=["its own", "ours"])
@pytest.mark.mostly_slow(2)
def test_its_comparison_is_kept_and_not_trained_again(tmp_path, monkeypatch, capsys, script):
    monkeypatch.chdir(runs := shutil.copytree(SECOND / "runs", tmp_path / "runs"))
    keys = json.loads((runs / "grid/model=gpt,seed=0/compare.json").read_text())["keys"]
    shared = [f"--{name}={value}" for name, value in keys.items() if "model" not in name]
    run_copy(script, monkeypatch, *shared, "--vary", "model=gpt,bst", "--seeds=0", "--out_dir=grid")
    assert capsys.readouterr().err.count("finished already") == 2
    assert (runs / "grid/results.csv").read_text() == (SECOND / "runs/grid/results.csv").read_text()
