"""compare.py --slurm and the manual's batch script, on the one-node Slurm that .ci/run starts when CI=true."""

import os
import re
import shutil
import signal
import subprocess
import time

import pytest
import test_experiment
from runs import ROOT, TINY, column, finish, fit, start
from test_compare import HOLD, TASK, wait_for
from tiny_checkpoints import refusal

import compare
from nanobst.checkpoint.run_folder import is_finished_run
from nanobst.experiments.slurm import Cluster
from nanobst.run_record import launches

pytest.importorskip("submitit")
experiment = test_experiment.experiment  # a fixture


def on_slurm(test):
    needs = pytest.mark.skipif(not os.environ.get("NANOBST_TEST_SLURM"), reason="it needs .ci/slurm.sh")
    return pytest.mark.slow(pytest.mark.xdist_group("slurm")(needs(test)))


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()


def until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, slurm("squeue")
        time.sleep(0.2)


@pytest.fixture
def held(tmp_path):
    """Config files with which the first run to reach step 3 waits there, once `hold` exists."""
    (tmp_path / "hold.py").write_text(HOLD.format(hold=str(tmp_path / "hold")))
    yield [str(tmp_path / "tiny.py"), str(tmp_path / "hold.py")]
    slurm("scancel", "--me")


@pytest.mark.parametrize(
    "value, message",
    [
        ("partiton=gpu", "did you mean partition?"),
        ("nodes=2", "drop nodes"),
        ("timeout_min=soon", "submitit cannot use --slurm"),
        ("cpus_per_task=many", "submitit cannot use --slurm"),
        ("gpu", "keys with values"),
    ],
)
def test_bad_parameters_are_refused_before_anything_is_written(
    experiment, tmp_path, monkeypatch, value, message
):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assert message in refusal(compare.main, [*experiment(arms={"A": {}}), f"--slurm={value}"])
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert "needs sbatch" in refusal(compare.main, [*experiment(arms={"A": {}}), "--slurm=partition=gpu"])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "keys, ranks",
    [
        (dict(gpus_per_node="4"), 4), (dict(gres="gpu:rtx-3090:2"), 2), (dict(gres="gpu:4,lscratch:100"), 4),
        (dict(gres="lscratch:100"), 1), ({}, 1),
    ],
)  # fmt: skip
def test_a_job_has_a_rank_for_each_gpu(monkeypatch, tmp_path, keys, ranks):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assert Cluster(keys, tmp_path).ranks == ranks


@on_slurm
def test_a_cancelled_job_and_a_killed_command_change_no_result(experiment, held, tmp_path, monkeypatch):
    arms = {"A": dict(tune={"learning_rate": [1e-2, 1e-6]}), "B": dict(model="mtp")}
    command = experiment(config=held, arms=arms, seeds=[0, 1], trials=2, budgets=[4e6], metric="loss")
    compare.main([*command, "--threads=1", f"--out_dir={tmp_path / 'local'}"])
    command.append("--slurm=partition=usual,array_parallelism=1,name=my test")

    (tmp_path / "hold").touch()
    process = start("compare.py", *command)
    wait_for(tmp_path / "holding", process)
    process.send_signal(signal.SIGKILL)
    finish(process, ok=False)
    [running], [waiting] = (slurm("squeue", "-hr", "-o%i", f"-t{state}") for state in ("R", "PD"))
    slurm("scontrol", "hold", waiting)
    slurm("scancel", running)
    until(lambda: slurm("squeue", "-hr", "-o%i") == [waiting])

    monkeypatch.setenv("SQUEUE_NAMES", "another")  # a filter of the user's must hide no job
    process = start("compare.py", *command)
    monkeypatch.delenv("SQUEUE_NAMES")
    until(lambda: len(slurm("squeue", "-hr", "-o%i")) == 2)
    slurm("scontrol", "release", waiting)
    err = finish(process)[1]
    assert err.count("attached to job") == 1 and err.count("submitted as job") == 1 + 4
    assert (tmp_path / "out/summary.csv").read_bytes() == (tmp_path / "local/summary.csv").read_bytes()
    starts = [
        [launch.step > 0 for launch in launches(log.parent)] for log in tmp_path.glob("out/**/train.log")
    ]
    assert sorted(starts) == [[False]] * 5 + [[False, True]]


@on_slurm
@pytest.mark.parametrize("cause", ["preempted", "out of time"])
def test_a_run_that_is_stopped_resumes_by_itself(experiment, held, tmp_path, cause):
    experiment()
    (tmp_path / "hold").touch()
    gpus = "gpus_per_node=2" if cause == "out of time" else "cpus_per_task=2"  # either takes the whole node
    process = start(
        "compare.py", *held, "--seeds=0", "--threads=1", f"--out_dir={tmp_path}/out", f"--slurm={gpus}"
    )
    wait_for(tmp_path / "holding", process)
    if cause == "preempted":
        slurm("srun", "--partition=urgent", "true")
    else:  # the warning that Slurm gives shortly before the limit
        slurm("scancel", "--signal=USR1", *slurm("squeue", "-h", "-o%i"))
    finish(process)
    run = tmp_path / "out/seed=0"
    assert len(launches(run)) == 2 and is_finished_run(run)
    assert {launch.info["hardware"]["ranks"] for launch in launches(run)} == {
        1 if cause == "preempted" else 2
    }
    fit(tmp_path / "alone", tmp_path / "task.py", seed=0, n_layer=1, eval_iters=0)
    assert column(run, "train_loss") == pytest.approx(column(tmp_path / "alone", "train_loss"), abs=1e-5)


@on_slurm
def test_a_refused_or_failed_job_gets_one_line(experiment, tmp_path):
    command = experiment(arms={"A": {}}, seeds=[0])
    assert "invalid partition" in refusal(compare.main, [*command, "--slurm=partition=none"]).lower()
    message = refusal(compare.main, [*command, "--slurm=setup=['exit 3']"])
    assert "ended as FAILED" in message and os.path.isfile(re.search(r"log is (\S+)", message)[1])
    message = refusal(compare.main, [*command, "--slurm=partition=usual", "--block_size=3"])
    assert "longer than block_size=3" in message and message.endswith("train.log)")


@on_slurm
def test_the_manuals_batch_script_saves_on_the_warning_and_requeues(held, tmp_path):
    [script] = re.findall(
        r"```sh\n(#!/bin/bash.*?)```", (ROOT / "docs/checkpoints.md").read_text("utf-8"), re.S
    )
    (tmp_path / "task.py").write_text(TASK)
    keys = TINY | dict(dataset=str(tmp_path / "task.py"), out_dir="out-gpt2")
    (tmp_path / "tiny.py").write_text("".join(f"{name} = {value!r}\n" for name, value in keys.items()))
    smaller = {"nodes=2": "nodes=1", "node=8": "node=2", "task=64": "task=2", "23 * 3600": "0"}
    for old, new in (
        smaller | {"train.py config/train_gpt2.py": f"{ROOT}/train.py {' '.join(held)}"}
    ).items():
        assert old in script
        script = script.replace(old, new)
    (tmp_path / "job.sh").write_text(script)
    (tmp_path / "hold").touch()
    [job] = slurm("sbatch", "--parsable", f"--chdir={tmp_path}", tmp_path / "job.sh")
    until((tmp_path / "holding").exists)
    slurm("scancel", "--signal=USR1", job)
    until(lambda: not slurm("squeue", "-h"))
    assert is_finished_run(tmp_path / "out-gpt2") and len(launches(tmp_path / "out-gpt2")) == 2
