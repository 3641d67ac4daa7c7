"""The stored leaderboard is still what this code would give."""

from dataclasses import replace

import pytest
from runs import ROOT
from test_tuning import tuned_by

import train
from nanobst import run_record
from nanobst.experiments import arms, board, board_page, suite, tuning
from nanobst.overrides import Setting

BOARDS = {task: board.read(task) for task in board.tasks()}
FIRST_SEEDS = {
    (task, arm): each.reported(each.budgets[0], arm)[0]
    for task, stored in BOARDS.items()
    for each in (stored, *board.entries(stored))
    for arm in each.arms
}
GENERATED = [(task, arm) for task, arm in FIRST_SEEDS if task != "text"]
OUTDATED = "this outdates the leaderboard; undo it, or see docs/comparing.md#changing-the-board"
ROUNDING = 2e-4  # another processor's is under a tenth of this


class Enough(Exception):
    pass


def first_steps(folder, task, arm, *flags):
    """The stored figures of the arm's first seed, and the new ones."""
    run, found = FIRST_SEEDS[task, arm], {}

    class Stop:
        def on_train_batch_end(self, step, metrics, **_):
            if step == board.FIRST_STEPS:
                found.update(train_loss=metrics["train_loss"], flops=metrics["flops"])
                raise Enough

    [own] = arms.read_arms(suite.with_stored_keys(task, [run]), [])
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


def replayed(choices, count, trials, metric):
    """The keys that tuning tries and keeps, if each round knows only the stored trials up to its own."""
    seen = []

    def rank(keys):
        return tuning.rank([trial for trial in seen if trial.tuned == keys], metric)

    return tuned_by(choices, count, rank, lambda _: seen.append(trials[len(seen)]))


def assert_was_run(experiment, stored):
    """At the experiment's one budget."""
    [(budget, brought)] = experiment.keys_by_budget.items()
    for arm in arms.read_arms(experiment, []):
        runs = [run for run in stored.runs if run.arm == arm.name and run.budget == budget]
        own = {name: value for name, value in experiment.arms[arm.name].items() if name != "tune"}
        trials = [run.result({}) for run in runs if run.is_trial]
        tried, best = replayed(arm.choices, experiment.trials, trials, stored.metric)
        assert [trial.tuned for trial in trials] == tried, OUTDATED
        assert all(run.keys == brought | own for run in runs), OUTDATED
        assert all(run.tuned == best for run in runs if not run.is_trial), OUTDATED
        assert tuple(run.seed for run in stored.reported(budget, arm.name)) == experiment.seeds


@pytest.mark.parametrize("task", BOARDS)
def test_the_suite_is_the_one_that_was_run(task, monkeypatch):
    stored, experiment = BOARDS[task], board.experiment_of(task)
    assert len(board.entries(stored)) == len(board.entry_files(task)), OUTDATED
    if task == "text":  # its data is a download
        monkeypatch.setattr(board, "add_data", lambda *_: None)
        stored = replace(stored, shared={k: x for k, x in stored.shared.items() if " " not in k})
    assert not run_record.differences(stored.shared, board.shared_facts(task)), OUTDATED
    assert stored.budgets == sorted(experiment.budgets) and stored.arms == list(experiment.arms), OUTDATED
    assert stored.metric.target == experiment.target, OUTDATED
    assert_was_run(suite.at_base_budget(task), stored)
    for place in range(1, len(stored.budgets)):
        assert_was_run(suite.at_larger_budget(stored, place), stored)


def test_the_page_and_the_readme_show_the_stored_results():
    pytest.importorskip("scipy")
    boards = list(BOARDS.values())
    page, readme = ((ROOT / name).read_text(encoding="utf-8") for name in ("docs/results.md", "README.md"))
    assert page == board_page.page(boards), "run: python -m nanobst leaderboard"
    assert board_page.overview(boards) in readme, "copy the table that this command prints into the README"
