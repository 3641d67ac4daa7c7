"""compare.py --experiment: its plan, its tuning, and real runs of it."""

import csv
import re
import signal
from pathlib import Path

import pytest
from runs import ROOT, TINY, finish, start
from test_compare import HOLD, TASK, wait_for
from tiny_checkpoints import refusal

import compare
from nanobst.config import Config
from nanobst.experiments import launching, report, tuning
from nanobst.experiments.results import Result, read_metrics
from nanobst.experiments.runs import given_by

pytest.importorskip("scipy")
MINE = """\
from dataclasses import dataclass
from model_gpt import GPT

@dataclass(frozen=True)
class Keys:
    mine_weight: float = 1.0

class Mine(GPT):
    pass
"""


@pytest.fixture
def experiment(tmp_path):
    """Writes an experiment file of tiny runs, and gives the flags that run it."""
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "mine.py").write_text(MINE)
    keys = TINY | dict(dataset=str(tmp_path / "task.py"), n_layer=1, eval_iters=0)
    (tmp_path / "tiny.py").write_text("".join(f"{name} = {value!r}\n" for name, value in keys.items()))

    def write(**names):
        names = {"config": str(tmp_path / "tiny.py")} | names
        (tmp_path / "experiment.py").write_text("".join(f"{k} = {x!r}\n" for k, x in names.items()))
        return [f"--experiment={tmp_path / 'experiment.py'}", f"--out_dir={tmp_path / 'out'}"]

    return write


def arms_of(*command):
    return {arm.name: arm for arm in compare.read_arguments(list(command))[1]}


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_an_arm_tunes_only_the_keys_that_it_has(experiment, tmp_path):
    specs = {
        "GPT": {},
        "BST": dict(model="bst"),
        "Mine": dict(model=str(tmp_path / "mine.py"), mine_weight=0.5),
        "Muon": dict(optimizer="muon", tune={"learning_rate": [0.1, 0.2]}),
        "MTP": dict(model="mtp"),
    }
    tune = dict(learning_rate=[1e-3, 2e-3, 4e-3], bst_head_width=[8, 16], mine_weight=[0.2, 1.0])
    found = arms_of(*experiment(arms=specs, tune=tune | dict(muon_momentum=[0.8, 0.9], mtp_horizon=[1, 2])))
    assert {name: list(arm.choices)[1:] for name, arm in found.items()} == {
        "GPT": [], "BST": ["bst_head_width"], "Mine": ["mine_weight"],
        "Muon": ["muon_momentum"], "MTP": ["mtp_horizon"],
    }  # fmt: skip
    assert found["Muon"].choices["learning_rate"] == [0.1, 0.2]


def test_a_budget_brings_keys_that_an_arms_own_overrule(experiment, tmp_path):
    specs, budgets = {"A": {}, "B": dict(n_embd=24)}, {4e6: dict(n_embd=64, n_layer=2), 1e6: dict(n_embd=32)}
    for names, flags in (dict(budgets=budgets), []), ({}, [f"--budgets={budgets}"]):
        command = experiment(arms=specs, **names) + flags
        found = [
            arm.runs({}, flops, [0], tmp_path)[0].facts
            for arm in arms_of(*command).values()
            for flops in budgets
        ]
        assert [(facts["n_embd"], facts["n_layer"]) for facts in found] == [
            (64, 2),
            (32, 1),
            (24, 2),
            (24, 1),
        ]


def test_one_number_sizes_a_run(tmp_path):
    [arm] = arms_of("config/scaled.py", "--vary=model=gpt", "--budgets=1e11,1e13,1e15,1e17,3e19").values()
    sizes = []
    for flops in arm.keys_by_budget:
        config = Config(**given_by(arm.runs({}, flops, [0], tmp_path)[0].arguments))
        for flags in [f"--max_flops={flops}"], ["--max_flops", str(flops)]:
            assert Config(**given_by(["config/scaled.py", *flags])).n_embd == config.n_embd
        parameters = config.n_layer * config.n_embd * (4 * config.n_embd + 3 * config.mlp_width)
        assert 10 < flops / (6 * parameters) / parameters < 40  # tokens for each
        sizes.append((config.n_layer, config.n_embd, config.sequences_per_step, -config.muon_learning_rate))
    assert all(list(column) == sorted(set(column)) for column in zip(*sizes, strict=True))


def test_flags_and_arms_win_over_the_file(experiment, tmp_path):
    (tmp_path / "deep.py").write_text("n_layer = 3\nn_embd = 64")
    specs = {
        "A": dict(n_head=4),
        "B": dict(config=str(tmp_path / "deep.py"), model=str(tmp_path / "mine.py")),
    }
    command = experiment(
        arms=specs, keys=dict(n_embd=32, dropout=0.1, mine_weight=3), tune={"beta1": [0.5, 0.6]}
    )
    flags = ["--keys", "beta2=0.5", "--dropout=0.2", "--n_head=1", "--tune", "min_lr=0,1e-4", "--budgets=2e6"]
    a, b = (
        arm.runs(tuning.first_keys(arm.choices), 2e6, [0], tmp_path)[0].facts
        for arm in arms_of(*command, *flags).values()
    )
    shown = ("n_layer", "n_head", "n_embd", "dropout", "beta2", "min_lr", "max_flops", "mine_weight", "beta1")
    assert [a.get(name) for name in shown] == [1, 4, 32, 0.2, 0.5, 0, 2e6, None, None]
    assert [b.get(name) for name in shown] == [3, 1, 32, 0.2, 0.5, 0, 2e6, 3, None]
    assert a["max_iters"] > 1e6  # the config's 10 steps would not spend the budget
    varied = arms_of(str(tmp_path / "tiny.py"), "--vary", "model=gpt,bst", "--tune={'n_layer': [1, 2]}")
    assert list(varied) == ["model=gpt", "model=bst"] and varied["model=bst"].choices == {"n_layer": [1, 2]}


@pytest.mark.parametrize(
    "names, flags, message",
    [
        (dict(arms={}), [], "needs arms"),
        (dict(arms={"A": "gpt"}), [], "needs arms"),
        (dict(trails=3), [], "did you mean trials"),
        (dict(baseline="C"), [], "no arm 'C'"),
        (dict(tune={"learning_rat": [1, 2]}), [], "did you mean learning_rate"),
        (dict(tune={"bst_head_width": [1, 2]}), [], "which no arm has"),
        (dict(tune={"learning_rate": 0.1}), [], "list its values"),
        (dict(tune={"learning_rate": [0.1, -1]}), [], "too small"),
        (dict(tune={"seed": [1, 2]}), [], "sets each run's seed"),
        (dict(arms={"A": {}, "B": {"n_layers": 2}}), [], "the arm B: unknown key --n_layers"),
        (dict(arms={"A": {}, "B": {"model": "gone.py"}}), [], "the arm B: there is no file gone.py"),
        (dict(arms={"A": {"dataset": ["a", "b"]}}), [], "set it in a config file"),
        (dict(budgets={1e6: 64}), [], "a budget's keys are a dict"),
        (dict(budgets={1e6: dict(n_embed=64)}), [], "did you mean --n_embd"),
        (dict(budgets=["much"]), [], "a list of numbers"),
        (dict(tune={"beta1,beta2": [0.5, 0.6]}), [], "keys that change together"),
        (dict(target=0.9, metric="loss"), [], "target is an accuracy"),
        (dict(target=99), [], "up to 1"),
        (dict(budgets=[1e6]), ["--max_flops=1e7"], "in `budgets` alone"),
        ({}, ["--vary", "n_layer=1,2"], "drop --vary"),
        ({}, ["--tune", "learning_rate"], "is not a key with a value"),
    ],
)
def test_a_bad_experiment_is_refused_before_any_run(experiment, tmp_path, names, flags, message):
    assert message in refusal(compare.main, experiment(**{"arms": {"A": {}, "B": {}}} | names) + flags)
    assert not (tmp_path / "out").exists()


def test_an_arm_whose_every_trial_diverges_is_not_judged(experiment, tmp_path, runs_in_process):
    command = experiment(arms={"A": {}}, tune={"learning_rate": [1e30, 1e31]}, trials=2)
    assert "every trial of A diverged" in refusal(compare.main, command)
    assert len(runs_in_process.arguments) == 2 and not (tmp_path / "out/summary.csv").exists()


def test_tuning_reads_no_test_score_and_no_reported_seed(experiment, tmp_path, monkeypatch, capsys):
    """In place of training, each run gets scores by which the test split and the reported seeds would choose badly."""
    launched = []

    def made_up(run):
        rate, budget = run.facts["learning_rate"], run.facts["max_flops"]
        is_best = rate == (2 if budget == 1e6 else 1) and run.seed > 5
        curves = {
            "val_accuracy": {1: rate / 3, 2: 0.9 if is_best else 0.5},
            "val_loss": {2: rate / 10},
            "test_accuracy": {2: rate / 10 + run.seed % 6 / 100},
        }
        config = {"max_flops": budget, "seed": run.seed}
        return Result(run.folder, run.label, "finished", curves, config, varied=run.varied, tuned=run.tuned)

    def train(runs, *_, **__):
        launched.append([(run.label, run.facts["learning_rate"], run.seed) for run in runs])
        return list(map(made_up, runs))

    monkeypatch.setattr(launching, "train", train)
    monkeypatch.setattr(compare, "can_draw", lambda: False)
    command = experiment(arms={"A": {}, "B": {}}, tune={"learning_rate": [1, 2, 3]}, budgets=[4e6, 1e6])
    compare.main(command)
    *rounds, reported = launched
    assert sum(map(len, rounds)) == 32 and {seed for own in rounds for *_, seed in own} == {
        10**6 + n for n in range(3)
    }
    assert reported == [
        (f"{arm}, max_flops={budget:g}", rate, seed)
        for budget, rate in ((1e6, 2), (4e6, 1))
        for seed in range(6)
        for arm in "AB"
    ]
    means = [float(row["mean"]) for row in rows_of(tmp_path / "out/summary.csv")]
    assert means == pytest.approx([0.225, 0.225, 0.125, 0.125])
    out, err = capsys.readouterr()
    assert "makes 32 runs to tune, and 24 to report" in err and "no verdict" not in err
    assert err.count("learning_rate=1 is the lowest tried") == 2
    assert "| 90.0, 90.0, 90.0 " in (tmp_path / "out/results.md").read_text(encoding="utf-8")
    assert out.endswith("- B at 4e+06 FLOPs: no detectable difference from A: +0.0 points (-3.0 to +3.0).\n")

    launched.clear()
    compare.main([*command, "--tune_once", "--seeds=0,1,2"])
    assert sum(map(len, launched[:-1])) == 16 and {rate for _, rate, _ in launched[-1]} == {2}
    assert capsys.readouterr().err.startswith("there will be no verdict: with 2 arms that needs 4 seeds")

    compare.main([*command, "--tune_metric=loss"])
    assert {rate for _, rate, _ in launched[-1]} == {1}
    assert {row["metric"] for row in rows_of(tmp_path / "out/summary.csv")} == {"test_accuracy"}


def test_a_target_is_judged_by_real_validations_and_a_refused_value_only_loses(
    experiment, tmp_path, runs_in_process
):
    arms = {"A": dict(tune={"n_head": [1, 2, 4]}), "Frozen": dict(learning_rate=1e-9)}
    command = experiment(arms=arms, keys=dict(eval_interval=0, n_embd=8), seeds=[0], trials=4, target=0.3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "_beyond", lambda *_: 3)  # which does not divide the width
        compare.main([*command, "--max_iters=60", "--lr_decay_iters=60"])
    assert re.search(r"n_head=3 +\| failed", (tmp_path / "out/results.md").read_text())
    solved, frozen = rows_of(tmp_path / "out/summary.csv")
    curves = read_metrics(Path(rows_of(tmp_path / "out/results.csv")[0]["folder"]) / "metrics.csv")
    assert list(curves["val_accuracy"]) == [0, 25, 50, 60] and curves["val_accuracy"][25] >= 0.3
    assert (float(solved["flops_to_solve"]), frozen["flops_to_solve"]) == (curves["flops"][25], "inf")
    report.main([str(tmp_path / "out"), f"--out={tmp_path}/x.png", f"--summary={tmp_path}/x.csv"])
    assert (tmp_path / "x.csv").read_bytes() == (tmp_path / "out/summary.csv").read_bytes()


def test_a_config_that_is_edited_during_the_tuning_stops_the_experiment(
    experiment, tmp_path, runs_in_process
):
    def edit():
        with open(tmp_path / "tiny.py", "a") as file:
            file.write("n_layer = 2\n")

    runs_in_process.after += [edit, lambda: None]  # after the second trial
    command = experiment(arms={"A": {}}, tune={"learning_rate": [1e-3, 1e-2]})
    assert "edited during the tuning (n_layer 1 -> 2)" in refusal(compare.main, [*command, "--max_iters=1"])


@pytest.mark.slow
def test_an_experiment_that_is_stopped_ends_as_an_unbroken_one(experiment, tmp_path, capsys, runs_in_process):
    hold, out = tmp_path / "hold", tmp_path / "out"
    (tmp_path / "hold.py").write_text(HOLD.format(hold=str(hold)))
    command = experiment(
        config=[str(tmp_path / "tiny.py"), str(tmp_path / "hold.py")],
        keys=dict(test_dataset=str(tmp_path / "task.py")),
        arms={"G_1 & 5%": dict(tune={"learning_rate": [1e-2, 1e30]}), "Blows up": dict(learning_rate=1e30)},
        seeds=[3],
        trials=2,
        budgets=[2e6],
        metric="loss",
    )
    flags = ["--jobs=1", "--threads=1"]
    compare.main([*command, *flags, f"--out_dir={tmp_path / 'unbroken'}"])
    printed = capsys.readouterr().out

    hold.touch()
    process = start("compare.py", *command, *flags)
    wait_for(tmp_path / "holding", process)
    process.send_signal(signal.SIGTERM)
    assert "each run saves first" in finish(process, ok=False)[1] and not (out / "summary.csv").exists()
    compare.main([*command, *flags])
    err = capsys.readouterr().err
    assert "resuming" in err and " left" in err
    assert (out / "summary.csv").read_bytes() == (tmp_path / "unbroken/summary.csv").read_bytes()

    good, bad = rows_of(out / "summary.csv")
    assert (good["metric"], good["diverged"], bad["diverged"]) == ("test_loss", "0", "1")
    assert float(good["flops"]) >= 2e6 and float(bad["mean"]) > float(good["mean"])
    [run] = [row for row in rows_of(out / "results.csv") if row["status"] == "finished"]
    assert good["mean"] == run["test_loss"] and not (Path(run["folder"]) / "best_ckpt").exists()
    assert printed.endswith("; 1 of its 1 seeds diverged.\n")
    trials = [read_metrics(path) for path in out.glob("tuning/*/metrics.csv")]
    assert len(trials) == 2 and not any("test_loss" in curves for curves in trials)

    files = [f"--out={tmp_path}/x.png", f"--table={tmp_path}/x.tex", f"--summary={tmp_path}/x.csv"]
    report.main([str(out), *files])
    assert (tmp_path / "x.csv").read_bytes() == (out / "summary.csv").read_bytes()
    assert (tmp_path / "x.tex").read_bytes() == (out / "results.tex").read_bytes()
    assert (out / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["stargraph_5_5", "stargraph_7_7", "countdown"])
def test_the_papers_arms_look_as_far_ahead_as_was_published(name):
    _, arms, seeds = compare.read_arguments([f"--experiment={ROOT}/experiments/papers/{name}.py"])
    configs = {arm.name: Config(**given_by(arm.runs({}, 0, seeds, Path())[0].arguments)) for arm in arms}
    assert {config.model_name for config in configs.values()} == {"gpt", "bst", "mtp", "nextlat"}
    horizon = 1 if name == "countdown" else configs["GPT"].stargraph_path_length - 2
    assert configs["MTP"].mtp_horizon == configs["NextLat"].nextlat_horizon == horizon
    assert not any(arm.choices for arm in arms) and len({x.max_iters for x in configs.values()}) == 1
