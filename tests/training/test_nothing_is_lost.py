"""Ways in which a run, or somebody's files, could be lost."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout

import pytest
import torch
from runs import At, assert_same_run, column, finish, fit, flags, keys_for, names, start

import nanobst
import train
from nanobst.checkpoint import format, run_folder, saving
from nanobst.checkpoint.run_folder import newest_checkpoint, read_pointer
from nanobst.errors import UserError
from nanobst.world import World

both_formats = pytest.mark.parametrize("kind", ["single", "sharded"])


def crash(**_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "kind, spelling",
    [("single", ""), ("sharded", "best_ckpt"), ("sharded", "the file"), ("single", "a link")],
)
@pytest.mark.slow
def test_overwriting_the_run_that_we_start_from_keeps_its_weights(tmp_path, stories, kind, spelling):
    folder = tmp_path / "run"
    fit(folder, stories, checkpoint_format=kind)
    best = read_pointer(folder, "best_ckpt")
    weights = {name: tensor.clone() for name, tensor in format.read_checkpoint(best).model.items()}
    (tmp_path / "link.pt").symlink_to(best)
    source = {"the file": best, "a link": tmp_path / "link.pt"}.get(spelling, folder / spelling)
    keys = dict(overwrite=True, checkpoint_format=kind)
    with pytest.raises(KeyboardInterrupt):
        fit(folder, stories, init_from=str(source), callbacks=[At([2], crash)], **keys)
    torch.testing.assert_close(newest_checkpoint(folder).model, weights, rtol=0, atol=0)
    assert names(folder) == ["recovery_ckpt_iter_0.pt"]
    assert (
        fit(folder, stories, init_from="resume", max_iters=3)["step"] == 3 and len(column(folder, "lr")) == 3
    )


@pytest.mark.parametrize("keys", [{}, {"overwrite": True}, {"init_from": "resume"}])
@pytest.mark.parametrize(
    "name, text",
    [
        ("config.json", '{"model_type": "llama"}'),
        ("metrics.csv", "step,loss\n1,2\n"),
        ("run_info.json", "[]"),
    ],
)
def test_files_that_are_not_ours_are_never_replaced(tmp_path, stories, name, text, keys):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=f"would replace .*{name}"):
        fit(tmp_path, stories, **keys)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_text() == text


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM, signal.SIGINT])
@pytest.mark.mostly_slow(3)
def test_a_signal_cuts_a_validation_short_and_saves(tmp_path, stories, number):
    batches = []

    def prepare_batch(batch):
        if not torch.is_grad_enabled() and column(tmp_path / "run", "train_loss"):
            batches.append(batch)
            if len(batches) == 2:
                os.kill(os.getpid(), number)

    fit(tmp_path / "run", stories, eval_iters=9, prepare_batch=prepare_batch)
    assert len(batches) == 2 and names(tmp_path / "run") == ["recovery_ckpt_iter_5.pt"]
    fit(tmp_path / "run", stories, eval_iters=9, init_from="resume")
    fit(tmp_path / "straight", stories, eval_iters=9)
    assert_same_run(tmp_path / "run", tmp_path / "straight")


FRAGILE_TASK = """\
import os
HELD_OUT_ROWS = 20

def example(rng):
    n = rng.randrange(1000)
    return f"{n}=", "ab"[n % 2]

def check(prompt, answer):
    assert "BREAK_THE_CHECK" not in os.environ, "a slip"
    return answer == "ab"[int(prompt[:-1]) % 2]
"""


@both_formats
@pytest.mark.mostly_slow
def test_a_validation_that_raises_loses_no_step(tmp_path, monkeypatch, kind):
    (task := tmp_path / "task.py").write_text(FRAGILE_TASK)
    keys = dict(eval_interval=3, checkpoint_format=kind)
    with monkeypatch.context() as patch, pytest.raises(Exception, match="a slip"):
        fit(
            tmp_path / "run",
            task,
            callbacks=[At([6], lambda **_: patch.setenv("BREAK_THE_CHECK", "1"))],
            **keys,
        )
    assert newest_checkpoint(tmp_path / "run").step == 6
    task.write_text(FRAGILE_TASK.replace("assert", "_ ="))
    fit(tmp_path / "run", task, init_from="resume", **keys)
    fit(tmp_path / "straight", task, **keys)
    assert_same_run(tmp_path / "run", tmp_path / "straight")
    assert names(tmp_path / "run") == names(tmp_path / "straight")


@pytest.mark.parametrize(
    "start_from, keys, last_saved",
    [(0, {}, 9), (0, {"eval_interval": 4}, 8), (0, {"save_recovery_minutes": 0}, None), (2, {}, 8)],
)
def test_the_clock_saves_a_run(tmp_path, stories, monkeypatch, start_from, keys, last_saved):
    """Each step takes two minutes. The last case resumes a checkpoint that lacks the key."""
    clock, keys = [0], dict(max_iters=99, eval_interval=0) | keys
    if start_from:
        fit(tmp_path, stories, max_iters=start_from)
        saved = torch.load(path := read_pointer(tmp_path, "latest_ckpt"), weights_only=True)
        del saved["config"]["save_recovery_minutes"]
        torch.save(saved, path)

    def prepare_batch(batch):
        clock[0] += 120 * torch.is_grad_enabled()

    monkeypatch.setattr(saving, "monotonic", lambda: clock[0])
    with pytest.raises(KeyboardInterrupt):
        fit(
            tmp_path,
            stories,
            init_from="resume",
            prepare_batch=prepare_batch,
            callbacks=[At([10], crash)],
            **keys,
        )
    assert getattr(newest_checkpoint(tmp_path), "step", None) == last_saved and len(names(tmp_path)) <= 2


def test_under_nohup_a_hangup_is_ignored(tmp_path, stories):
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert (
            fit(tmp_path, stories, callbacks=[At([2], lambda **_: os.kill(os.getpid(), signal.SIGHUP))])[
                "step"
            ]
            == 10
        )
    finally:
        signal.signal(signal.SIGHUP, usual)


@pytest.mark.slow
def test_a_run_whose_output_is_closed_saves_and_leaves(tmp_path, stories):
    process = start(
        "train.py", *flags(tmp_path, stories, max_iters=10**6, eval_interval=0), stderr=subprocess.STDOUT
    )
    assert any(line.startswith("step 2/") for line in process.stdout)
    process.stdout.close()
    assert process.wait(timeout=200) == 0
    assert newest_checkpoint(tmp_path).step == max(column(tmp_path, "train_loss")) >= 2


def test_a_callers_own_redirection_ends_when_it_says(tmp_path, stories):
    before = sys.stdout
    with ExitStack() as cleanup, redirect_stdout(sys.stderr):
        train.launch(keys_for(tmp_path, stories, max_iters=0), World(torch.device("cpu")), cleanup)
    assert sys.stdout is before


@pytest.mark.slow
def test_a_disk_that_fills_inside_a_large_shard_gets_one_line(tmp_path, stories):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))"
    (tmp_path / "full.py").write_text(limit)
    arguments = flags(tmp_path / "run", stories, checkpoint_format="sharded", n_embd=256, max_iters=1)
    _, err = finish(start("train.py", tmp_path / "full.py", *arguments), ok=False)
    assert "Traceback" not in err and "free space" in err and not list(tmp_path.glob("run/.*partial"))


def test_a_kept_checkpoint_is_read_once_however_many_saves_follow(tmp_path, stories, monkeypatch):
    reads, original = [], run_folder.read_header
    monkeypatch.setattr(
        run_folder, "read_header", lambda path, **keys: reads.append(path) or original(path, **keys)
    )
    fit(tmp_path, stories, always_save_checkpoint=True, eval_interval=1, max_iters=20)
    assert len(names(tmp_path)) == 20 and len(reads) == len(set(reads))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
@both_formats
@pytest.mark.slow
def test_a_folder_name_that_is_not_utf8(tmp_path, stories, kind):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    with open(os.devnull, "w", errors="backslashreplace") as sink, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", sink)
        fit(folder, stories, max_iters=5, checkpoint_format=kind)
        assert fit(folder, stories, init_from="resume")["step"] == 10 and len(names(folder)) == 1
    assert nanobst.load(folder).generate("the", max_new_tokens=2)


def test_eval_only_scores_a_run_or_says_why_not(tmp_path, stories, capsys):
    with pytest.raises(UserError, match="no checkpoint to score"):
        fit(tmp_path / "typo", stories, eval_only=True, init_from="resume")
    fit(tmp_path / "run", stories)
    with pytest.raises(UserError, match="add --init_from=resume"):
        fit(tmp_path / "run", stories, eval_only=True)
    (tmp_path / "hard.txt").write_text("tac eht " * 40 + "<|endoftext|>")
    train.main(
        [
            f"--out_dir={tmp_path / 'run'}",
            "--init_from=resume",
            "--eval_only",
            f"--test_dataset={tmp_path / 'hard.txt'}",
        ]
    )
    out, err = capsys.readouterr()
    scores = json.loads(out.splitlines()[-1])
    assert scores["test_loss"] > scores["val_loss"] + 0.2 and (scores["val_rows"], scores["test_rows"]) == (
        8,
        20,
    )
    assert "20 test rows" in err and not (tmp_path / "typo").exists()
