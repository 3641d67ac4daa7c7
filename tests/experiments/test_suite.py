"""compare.py --suite and the leaderboard's page, on a tiny suite whose runs are real."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from runs import ROOT, TINY
from test_compare import TASK
from tiny_checkpoints import refusal

import compare
from nanobst.errors import UserError
from nanobst.experiments import board, board_page, launching, suite
from nanobst.experiments.results import Metric, Result
from nanobst.run_record import Launch

pytest.importorskip("scipy")
EXPERIMENT = '''\
"""Parity.

Is a number even?
"""
keys = {keys!r}
budgets = {{1.2e7: {{}}, 2.4e7: {{}}, 4.8e7: dict(n_layer=2)}}
metric = "loss"
arms = {{"GPT": dict(model="gpt"), "Slow GPT": dict(model="gpt", tune={{"learning_rate": [1e-9]}})}}
tune = {{"learning_rate": [1e-8, 1e-2]}}
trials = 2
seeds = [0, 1, 2, 3, 4]
'''
KEYS = TINY | dict(test_fraction=0.1, n_layer=1, eval_interval=0, eval_iters=1)
del KEYS["max_iters"], KEYS["lr_decay_iters"]
KEYS_OF_A_TASK = "import dataclasses\n@dataclasses.dataclass\nclass Keys:\n    digits: int = 3\n"
_made = {}


@pytest.fixture
def run(tiny_suite, tmp_path, monkeypatch, capsys):
    """Runs the command, on a suite whose one task is named maze and has been stored. Returns what it printed."""
    monkeypatch.setattr(board, "TASKS", ["maze"])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "task.py").write_text(TASK)
    (tiny_suite / "maze.py").write_text(EXPERIMENT.format(keys=KEYS | dict(dataset="task.py")))

    def command(*flags):
        compare.main(["--suite", "--jobs=1", *flags])
        return capsys.readouterr().out

    if not _made:
        command("--remake", "--tasks=maze", "--out_dir=first")
        _made["maze"] = (tiny_suite / "maze.json").read_text()
    (tiny_suite / "maze.json").write_text(_made["maze"])
    return command


def verdicts():
    with open("out-suite/summary.csv", newline="") as file:
        return {row["rival"]: row for row in csv.DictReader(file)}


def test_a_renamed_gpt_ties_with_the_stored_one_and_no_rival_is_trained(run, runs_in_process, tmp_path):
    shutil.copy(ROOT / "model_gpt.py", "mine.py")
    runs_in_process.arguments.clear()
    printed, rows = run("--model=mine.py"), verdicts()
    assert len(runs_in_process.arguments) == 7
    assert all(
        "--model=mine.py" in own and "--max_flops=12000000.0" in own for own in runs_in_process.arguments
    )
    assert rows["GPT"]["verdict"] == "undecided" and abs(float(rows["GPT"]["difference"])) < 1e-4
    stored = board.read("maze")
    slow = [own.scores["test_loss"] for own in stored.reported(1.2e7, "Slow GPT")]
    assert float(rows["Slow GPT"]["difference"]) == pytest.approx(float(rows["GPT"]["mean"]) - sum(slow) / 5)
    assert rows["Slow GPT"]["verdict"] == "better"
    assert printed.endswith(": better than Slow GPT; no detectable difference from GPT.\n")
    assert printed.endswith(run("--model=mine.py")) and len(runs_in_process.arguments) == 7

    # A second newcomer is sent to a folder of its own.
    shutil.copy("mine.py", "second.py")
    before = {path: path.read_bytes() for path in (tmp_path / "out-suite").glob("*.*")}
    assert refusal(run, "--model=second.py", "--overwrite").endswith("--out_dir=out-suite-second")
    assert before == {path: path.read_bytes() for path in before} and len(runs_in_process.arguments) == 7


def test_a_file_says_what_to_tune(run, monkeypatch):
    def refuse(runs, *_, **__):
        raise UserError([(own.facts["order_weight"], own.facts["order_window"]) for own in runs])

    monkeypatch.setattr(launching, "train", refuse)
    Path("mine.py").write_text(
        Path(ROOT / "examples/token_order.py").read_text() + "TUNE['learning_rate'] = [0.1]"
    )
    assert "[(0.3, 2), (1.0, 2)]" in refusal(run, "--model=mine.py", "--order_window=2")


def test_a_newcomer_that_reads_ahead_gets_no_verdict(run):
    source = "class Mine(GPT):\n    def embed(self, tokens): return super().embed(tokens.roll(-1, 1))"
    Path("mine.py").write_text(f"from model_gpt import GPT\n{source}")
    assert "mine.py on maze: no verdict, since mine.py reads ahead" in run("--model=mine.py")
    assert "since mine.py reads ahead" in Path("out-suite/results.md").read_text()
    for row in verdicts().values():
        assert (row["verdict"], row["mean"]) == ("no verdict", "") and "reads ahead" in row["cause"]


def test_stored_validation_scores_compare_on_the_same_rows_and_all_lines_agree(run):
    stored = board.read("maze")
    for own in stored.runs:
        own.scores = {name: x for name, x in own.scores.items() if not name.startswith("test_")}
    board.write(stored)
    assert run("--model=gpt").endswith(": better than Slow GPT; no detectable difference from GPT.\n")
    printed = run("--model=gpt", "--eval_iters=2", "--overwrite")
    assert "since they validate on other rows" in printed and "undecided" not in printed
    assert printed.endswith("gpt on maze: no verdict against GPT, Slow GPT.\n")
    assert {row["verdict"] for row in verdicts().values()} == {"no verdict"}


def test_a_stored_row_is_reproduced_and_a_changed_one_is_not(run, tiny_suite):
    assert run("--rerun=GPT", "--longer", "--device=cpu").endswith("Every seed has its stored score.\n")
    stored = board.read("maze")
    stored.reported(1.2e7, "GPT")[0].scores["test_loss"] += 0.5
    board.write(stored)
    assert "the stored runs: -0.1000" in run("--rerun=GPT")


def test_the_larger_budgets_are_remade_alone_from_the_stored_keys(run, runs_in_process, tiny_suite):
    before = board.read("maze")
    board.write(replace(before, runs=[own for own in before.runs if own.budget == 1.2e7]))
    runs_in_process.arguments.clear()
    run("--remake", "--longer", "--tasks=maze")
    after = board.read("maze")
    assert len(runs_in_process.arguments) == 2 * (2 + 2 + 1)
    assert [own.scores["val_loss"] for own in after.runs] == [own.scores["val_loss"] for own in before.runs]
    tried = [own.tuned for own in after.runs if own.is_trial and own.budget == 2.4e7 and own.arm == "GPT"]
    assert tried == [{"learning_rate": 0.01}, {"learning_rate": 0.02}]
    [largest] = after.reported(4.8e7, "GPT")
    assert largest.tuned == after.reported(2.4e7, "GPT")[0].tuned and largest.keys["n_layer"] == 2
    assert largest.scores["parameters"] > after.runs[0].scores["parameters"]
    board.TASKS.append("sudoku")
    (tiny_suite / "sudoku.py").write_text("budgets, arms = [1e7], {'GPT': {}}")
    assert "no larger budget in sudoku" in refusal(run, "--remake", "--longer", "--tasks=sudoku")


def test_the_page_has_the_stored_scores_and_the_tuned_keys(run, tmp_path):
    pytest.importorskip("matplotlib")
    board_page.main([f"--out_dir={tmp_path}"])
    stored, page = board.read("maze"), (tmp_path / "results.md").read_text()
    assert [len(stored.reported(budget)) for budget in stored.budgets] == [10, 4, 2]
    assert all(f"{own.scores['test_loss']:.4f}" in page for own in stored.runs if not own.is_trial)
    assert "learning_rate=0.01" in page and "--tasks=maze --rerun=GPT`" in page
    assert not any(name.startswith("test_") for own in stored.runs if own.is_trial for name in own.scores)
    for picture in "leaderboard.png", "maze_budgets.png":
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG") and f"]({picture})" in page


def test_a_task_that_fails_is_named_and_the_others_get_their_verdicts(run, tiny_suite, tmp_path):
    board.TASKS.append("walks")
    text = (tiny_suite / "maze.py").read_text()
    (tiny_suite / "walks.py").write_text(text)
    (tiny_suite / "walks.json").write_text(_made["maze"])
    (tmp_path / "mine.py").write_text(
        "from model_gpt import GPT\nfrom nanobst import UserError\n\nclass Mine(GPT):\n    def after_step(self):\n"
        "        if 'maze' in self.config.run_dir.parts:\n            raise UserError('no mazes')\n"
    )
    message = refusal(run, "--model=mine.py")
    assert "no verdict on 1 of 2 tasks; maze:" in message and "no mazes" in message
    assert verdicts()["GPT"]["task"] == "walks"


@pytest.mark.parametrize(
    "flags, message",
    [
        ([], "takes one of a newcomer"),
        (["--n_layer=1"], "needs a newcomer"),
        (["--model=mtp", "--tasks=mase"], "no task 'mase'"),
        (["--model=mtp", "--tasks=sudoku"], "no stored results of the task sudoku"),
        (["--model=mtp", "--max_flops=1e9"], "max_flops would change the suite's data or budget"),
        (["--model=mtp", "--maze_size=4"], "maze_size would change"),
        (["--model=mtp", "config/maze_cpu.py"], "would change"),
        (["--model=mtp", "--block_size=99"], "block_size would change"),
        (["--model=mtp", "hook.py"], "prepare_batch would change"),
        (["--model=bad.py"], "TUNE in bad.py is no dict"),
        (["--model=mtp", "--seed=3"], "sets each run's seed itself"),
        (["--rerun=Mine"], "has no arm 'Mine'"),
        (["--rerun=GPT", "--store"], "--store keeps a new model or task"),
        (["--model=mtp", "--store", "--dtype=bfloat16"], "only runs in float32"),
        (["--tasks=none.py"], "none.py is missing"),
        (["--tasks=hook.py"], "hook.py is missing, or defines no example"),
        (["--tasks=task.py", "--block_size=99"], "as SUITE = dict(block_size=...)"),
        (["--tasks=maze,sub/maze.py"], "have one name"),
        (["--model=a b.py", "--store"], "cannot be stored by that name"),
        (["--model=uses.py", "--store"], "uses.py uses hook.py"),
        (["--model=mtp", "rate.py", "--store"], "lr_schedule is code"),
        (["--model=mtp", "--longer"], "--longer goes with --rerun or --remake"),
    ],
)
def test_a_wrong_command_is_refused_before_any_training(run, runs_in_process, tmp_path, flags, message):
    if "--tasks=sudoku" in flags:
        board.TASKS.append("sudoku")
    (tmp_path / "bad.py").write_text("from model_gpt import GPT\nTUNE = [1]\nclass Bad(GPT): pass\n")
    (tmp_path / "hook.py").write_text("def prepare_batch(batch): ...\n")
    (tmp_path / "rate.py").write_text("def lr_schedule(step): return 0.1\n")
    shutil.copy(ROOT / "model_gpt.py", "a b.py")
    (tmp_path / "uses.py").write_text("import hook\nfrom model_gpt import GPT\nclass Uses(GPT): pass\n")
    runs_in_process.arguments.clear()
    assert message in refusal(run, *flags) and not runs_in_process.arguments
    assert not (tmp_path / "out-suite").exists()


def test_an_edited_task_is_refused(run, tiny_suite, tmp_path):
    (tmp_path / "task.py").write_text(TASK.replace("1000", "900"))
    assert "the data changed" in refusal(run, "--model=mtp")
    (tmp_path / "task.py").write_text(TASK)
    (tiny_suite / "maze.py").write_text(
        (tiny_suite / "maze.py").read_text().replace("'n_layer': 1", "'n_layer': 2")
    )
    assert "n_layer 1 -> 2" in refusal(run, "--rerun=GPT")


NEWCOMERS = {
    "a further loss": (False, "", ["--model=examples/jtp.py"]),
    "a second encoder": (False, "", ["--model=joint_bst"]),
    "another way to read": (False, "", ["--model=diffusion"]),
    "a key": (True, "", ["--model=gpt", "--qk_norm"]),
    "a default key": (True, "default_keys = classmethod(lambda *_: dict(token_shift=True))", []),
    "an architecture": (True, "", ["--arch=examples/arch_looped.py"]),
    "other code": (True, "def embed(self, tokens): return 2 * super().embed(tokens)", []),
}


@pytest.mark.parametrize("kind", NEWCOMERS)
def test_a_newcomer_that_changes_the_trunk_is_marked(run, tiny_suite, kind):
    changes, line, flags = NEWCOMERS[kind]
    with open(tiny_suite / "maze.py", "a") as file:
        file.write("seeds = [0]\n")
    Path("mine.py").write_text(f"from model_gpt import GPT\nclass Mine(GPT):\n    {line}")
    assert run(*flags or ["--model=mine.py"]).endswith(suite.TRUNK + "\n") == changes
    assert verdicts()["GPT"]["changes_trunk"] == str(int(changes))


def test_an_entry_is_kept_shown_and_trained_again(run, tiny_suite, tmp_path):
    source = "from model_gpt import GPT\nclass Mine(GPT):\n    pass\n"
    Path("mine.py").write_text(source)
    flags = ["--model=mine.py", "--qk_norm", "--learning_rate=0.5", "--store"]
    run(*flags, "--device=cpu")
    assert run(*flags)
    [entry] = board.entries(stored := board.read("maze"))
    assert entry.runs[0].keys == {"model": str(tiny_suite / "entries/mine.py"), "qk_norm": True}
    rows = board_page.overview([stored]).splitlines()[2:]
    assert [row.split("|")[1].strip() for row in rows] == ["GPT", "Slow GPT", "mine.py (changes the trunk)"]
    assert f"{float(verdicts()['GPT']['mean']):.3f}" in rows[-1]

    assert "with other keys" in refusal(run, "--model=mine.py", "--store")
    Path("mine.py").write_text(source.replace("pass", "use_cache = False"))
    assert "the board has another mine.py" in refusal(run, *flags)
    assert run("--rerun=mine.py").endswith("Every seed has its stored score.\n")
    assert not board.entries(replace(stored, suite_version=3))
    assert not board.entries(replace(stored, shared=stored.shared | {"n_layer": 2}))


def test_the_standard_arms_run_on_a_users_task_and_it_is_kept(run, runs_in_process, tiny_suite, monkeypatch):
    monkeypatch.setattr(board, "rivals", lambda: {"GPT": dict(model="gpt"), "MTP": dict(model="mtp")})
    keys = KEYS | dict(max_flops=1.2e7, metric="loss", tune={"muon_learning_rate": [0.01]})
    Path("parity.py").write_text(f"'<details>'\n{TASK}\nSUITE = {keys!r}\n{KEYS_OF_A_TASK}")
    runs_in_process.arguments.clear()
    assert "- MTP: " in run("--tasks=parity.py") and len(runs_in_process.arguments) == 10
    assert board.tasks() == ["maze"]

    printed = run("--tasks=parity.py", "--model=gpt", "--store")
    assert "gpt on parity.py: " in printed and len(runs_in_process.arguments) == 15
    assert abs(float(verdicts()["GPT"]["difference"])) < 1e-4
    run("--tasks=parity.py", "--store", "--out_dir=again")
    assert len(runs_in_process.arguments) == 15
    Path("easier.py").write_text("digits = 1")
    assert "digits would change the task" in refusal(run, "easier.py", "--tasks=parity.py", "--model=gpt")
    Path("parity.py").unlink()
    assert board.tasks() == ["maze", "parity"] and board.entries(board.read("parity"))[0].arms == ["gpt"]
    assert "## \\<details\\>" in board_page.page([board.read("parity")])
    printed = run("--tasks=parity", "--model=gpt", "--bigram_rows=64", "--out_dir=second")
    assert "gpt on parity: " in printed and printed.endswith(suite.TRUNK + "\n")
    assert len(runs_in_process.arguments) == 20


def test_a_stored_run_keeps_the_flops_at_which_it_reached_the_target():
    curves = {"val_accuracy": {0: 0.0, 5: 0.96, 10: 0.5}, "flops": {5: 50.0, 10: 100.0}, "step": {10: 10}}
    launch = Launch(Path(), {"hardware": {"device": "a CPU"}, "packages": {"torch": "2"}}, {})
    result = Result(
        Path(), "A", "finished", curves, dict(seed=0, dtype="float32"), {}, [launch], {"arm": "A"}
    )
    for target, flops in (0.95, 50), (0.99, float("inf")):
        again = board.stored_run(result, {}, False, target).result({})
        assert Metric("accuracy", True, target).flops_to_solve(again) == flops
        assert again.last("val_accuracy") == 0.5 and again.last("flops") == 100
