"""The stored leaderboard is still what this code would give."""

from dataclasses import replace

import pytest
from runs import ROOT
from test_tuning import tuned_by

import train
from nanobst import run_record
from nanobst.experiments import arms, board, board_page, suite, tuning
from nanobst.experiments.experiment import USUAL_SEEDS
from nanobst.overrides import Setting

BOARDS = {task: board.read(task) for task in board.TASKS}
GENERATED = [(task, arm) for task, stored in BOARDS.items() if task != "text" for arm in stored.arms]
OUTDATED = "this outdates the leaderboard; undo it, or see docs/leaderboard.md#changing-the-suite"
ROUNDING = 2e-4  # another processor's is under a tenth of this


class Enough(Exception):
    pass


def first_steps(folder, task, arm, *flags):
    """The stored figures of the arm's first seed, and the new ones."""
    run, found = BOARDS[task].reported(BOARDS[task].budgets[0], arm)[0], {}

    class Stop:
        def on_train_batch_end(self, step, metrics, **_):
            if step == board.FIRST_STEPS:
                found.update(train_loss=metrics["train_loss"], flops=metrics["flops"])
                raise Enough

    [own] = arms.read_arms(suite.with_stored_keys(task, [run], run.budget), [])
    arguments = own.runs(run.tuned, run.budget, [run.seed], folder)[0].arguments
    with pytest.raises(Enough), pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "validation_is_due", lambda _: False)
        train.main([*arguments, "--device=cpu", *flags, Setting("callbacks", [Stop()])])
    return run.first_steps, found


@pytest.mark.mostly_slow(7)  # another arm in each task
@pytest.mark.parametrize("task, arm", GENERATED)
def test_an_arm_starts_as_it_did(tmp_path, task, arm):
    stored, now = first_steps(tmp_path, task, arm)
    assert now == pytest.approx(stored, rel=ROUNDING), OUTDATED


def test_a_small_change_of_the_optimizer_is_noticed(tmp_path):
    stored, now = first_steps(tmp_path, *GENERATED[0], "--muon_momentum=0.85")
    assert now != pytest.approx(stored, rel=ROUNDING)


def rank(keys, trials, metric):
    return tuning.rank([trial for trial in trials if trial.tuned == keys], metric)


@pytest.mark.parametrize("task", BOARDS)
def test_the_suite_is_the_one_that_was_run(task, monkeypatch):
    stored, experiment = BOARDS[task], suite.experiment_of(task)
    if task == "text":  # its data is a download
        monkeypatch.setattr(suite, "add_data", lambda *_: None)
        stored = replace(stored, shared={k: x for k, x in stored.shared.items() if " " not in k})
    assert not run_record.differences(stored.shared, suite.shared_facts(task)), OUTDATED
    assert stored.budgets == sorted(experiment.budgets) and stored.arms == list(experiment.arms), OUTDATED
    for arm in arms.read_arms(experiment, []):
        runs = [run for run in stored.runs if run.arm == arm.name]
        own = {name: value for name, value in experiment.arms[arm.name].items() if name != "tune"}
        trials = [run.result({}) for run in runs if run.is_trial]
        tried, best = tuned_by(arm.choices, experiment.trials, lambda keys: rank(keys, trials, stored.metric))  # noqa: B023
        assert [trial.tuned for trial in trials] == tried, OUTDATED
        assert all(run.keys == own for run in runs), OUTDATED
        assert all(run.tuned == best for run in runs if not run.is_trial), OUTDATED
        assert tuple(run.seed for run in stored.reported(stored.budgets[0], arm.name)) == USUAL_SEEDS
        for budget in stored.budgets[1:]:
            assert tuple(run.seed for run in stored.reported(budget, arm.name)) == suite.LONGER_SEEDS


def test_the_page_and_the_readme_show_the_stored_results():
    pytest.importorskip("scipy")
    boards = list(BOARDS.values())
    page, readme = ((ROOT / name).read_text(encoding="utf-8") for name in ("docs/results.md", "README.md"))
    assert page == board_page.page(boards), "run: python -m nanobst leaderboard"
    assert board_page.overview(boards) in readme, "copy the table that this command prints into the README"
