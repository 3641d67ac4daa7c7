"""Signals, kills and failing ranks, on real processes."""

import resource
import signal
import time

import pytest
from runs import assert_same_run, column, finish, fit, flags, names, start

from nanobst.checkpoint.run_folder import newest_checkpoint, read_pointer
from nanobst.errors import UserError

ENDLESS = dict(max_iters=10**6, eval_interval=0, dropout=0.1)


def wait_for_steps(process, folder):
    deadline = time.monotonic() + 200
    while len(column(folder, "train_loss")) < 2:
        assert process.poll() is None and time.monotonic() < deadline, process.communicate(timeout=5)
        time.sleep(0.02)


@pytest.mark.slow
def test_a_signal_saves_and_leaves_and_a_live_folder_is_refused(tmp_path, stories):
    process = start("train.py", *flags(tmp_path / "run", stories, **ENDLESS))
    try:
        wait_for_steps(process, tmp_path / "run")
        with pytest.raises(UserError, match="another process"):
            fit(tmp_path / "run", stories, overwrite=True)
    finally:
        process.terminate()
    _, err = finish(process)
    step = newest_checkpoint(tmp_path / "run").step
    assert read_pointer(tmp_path / "run", "recovery_ckpt").name == f"recovery_ckpt_iter_{step}.pt"
    assert f"saved at step {step}" in err and step == max(column(tmp_path / "run", "train_loss"))
    for name in ("run", "straight"):
        fit(tmp_path / name, stories, **(ENDLESS | {"max_iters": step + 2}), init_from="resume")
    assert_same_run(tmp_path / "run", tmp_path / "straight")


@pytest.mark.parametrize("number, kind", [(signal.SIGUSR1, "sharded"), (signal.SIGKILL, "single")])
@pytest.mark.slow
def test_all_ranks_save_when_torchrun_is_signalled_or_killed(tmp_path, stories, number, kind):
    launcher = ["--standalone", "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1"]
    arguments = flags(tmp_path, stories, checkpoint_format=kind, parallel="fsdp", **ENDLESS)
    process = start("train.py", *arguments, ranks=2, launcher=launcher)
    wait_for_steps(process, tmp_path)
    process.send_signal(number)
    _, err = finish(process, ok=None)  # its pipes close only when the workers have left too
    assert f"saved at step {newest_checkpoint(tmp_path).step}" in err
    assert read_pointer(tmp_path, "recovery_ckpt")


def on_rank_1(tmp_path, action):
    (tmp_path / "fault.py").write_text(
        f"""
import os, signal, time

class Fault:
    def on_train_batch_end(self, step, **_):
        if step == 7 and os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            {action}

callbacks = [Fault()]
"""
    )
    return tmp_path / "fault.py"


@pytest.mark.slow
def test_torchrun_heals_a_killed_worker(tmp_path, stories):
    fault = on_rank_1(tmp_path, "os.kill(os.getpid(), signal.SIGKILL)")
    arguments = flags(tmp_path / "run", stories, init_from="resume")
    _, err = finish(
        start("train.py", fault, *arguments, ranks=2, launcher=["--standalone", "--max-restarts=1"])
    )
    fit(tmp_path / "straight", stories)
    assert "at step 5" in err
    assert column(tmp_path / "run", "train_loss") == pytest.approx(
        column(tmp_path / "straight", "train_loss"), abs=1e-4
    )


@pytest.mark.slow
def test_an_error_on_one_rank_ends_all_with_its_cause(tmp_path, stories):
    fault = on_rank_1(tmp_path, "raise OSError(5, 'Input/output error', 'tokens.bin')")
    _, err = finish(start("train.py", fault, *flags(tmp_path / "run", stories), ranks=2), ok=False)
    assert "error: tokens.bin: Input/output error" in err and 'train.py", line' not in err
    assert newest_checkpoint(tmp_path / "run").step == 5


@pytest.mark.slow
def test_one_ranks_clock_saves_all_and_its_failed_validation_loses_no_step(tmp_path, stories):
    clock = "train.Saver.minutes_since_save = property(lambda _, at_steps=[9, 0, 0]: at_steps.pop(0))"
    fault = on_rank_1(tmp_path, f"import __main__ as train; {clock}; train.Validator.score = None")
    keys = flags(tmp_path / "run", stories, checkpoint_format="sharded", max_iters=99, eval_interval=5)
    _, err = finish(start("train.py", fault, *keys, ranks=2), ok=False)
    assert "not callable" in err and newest_checkpoint(tmp_path / "run").step == 10
    assert read_pointer(tmp_path / "run", "recovery_ckpt").name == "recovery_ckpt_iter_8.pt"


@pytest.mark.slow
def test_a_rank_that_stops_answering_is_reported(tmp_path, stories):
    keys = flags(tmp_path / "run", stories, rank_timeout=10, parallel="hsdp")  # it has groups of its own
    arguments = on_rank_1(tmp_path, "time.sleep(12)"), *keys
    _, err = finish(start("train.py", *arguments, ranks=2), ok=False)
    assert "error: another rank stopped answering" in err and 'train.py", line' not in err


@pytest.mark.parametrize("kind, ranks", [("single", 1), ("sharded", 2)])
@pytest.mark.slow
def test_a_disk_that_takes_no_more_leaves_the_previous_checkpoint(tmp_path, stories, kind, ranks):
    fit(tmp_path, stories, max_iters=5, checkpoint_format=kind)
    before = names(tmp_path)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    arguments = flags(tmp_path, stories, init_from="resume", parallel="fsdp")
    process = start(
        "train.py", *arguments, ranks=ranks, preexec_fn=limit, env={"PYTHONDONTWRITEBYTECODE": "1"}
    )
    _, err = finish(process, ok=False)
    assert "ckpt_iter_10.pt: File too large" in err and 'train.py", line' not in err
    assert names(tmp_path) == before and newest_checkpoint(tmp_path).step == 5


@pytest.mark.slow
def test_short_soak():
    out, _ = finish(start("tests/soak.py", "--kills=8", "--seed=1"))
    assert out.startswith("8 kills") and " 0 of them" not in out
