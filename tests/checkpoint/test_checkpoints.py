"""Resuming, rotation, and what damage and failing disks can do to a run folder."""

import errno
import itertools
import os
import random
import shutil
import threading
from pathlib import Path

import pytest
import torch
from runs import ROOT, At, assert_same_run, column, fit, names

import train
from nanobst.checkpoint import format, run_folder, saving
from nanobst.checkpoint.format import read_checkpoint
from nanobst.checkpoint.run_folder import POINTERS, newest_checkpoint, read_pointer, step_in_name
from nanobst.errors import UserError
from nanobst.models import model_from_weights

both_formats = pytest.mark.parametrize("kind", ["single", "sharded"])


class Crash(Exception):
    pass


def crash(**_):
    raise Crash


def steps_on_disk(folder):
    return sorted(step_in_name(folder / name) for name in names(folder))


@pytest.mark.parametrize(
    "use_bst, optimizer, kind",
    [(False, "adamw", "single"), (True, "muon", "single"), (True, "muon", "sharded")],
)
@pytest.mark.mostly_slow
def test_resume_is_exact(tmp_path, stories, use_bst, optimizer, kind):
    keys = dict(use_bst=use_bst, optimizer=optimizer, checkpoint_format=kind, dropout=0.1, log_interval=4)
    fit(tmp_path / "straight", stories, max_iters=12, **keys)
    fit(tmp_path / "broken", stories, max_iters=7, **keys)
    fit(tmp_path / "broken", stories, max_iters=12, init_from="resume", **keys)
    assert_same_run(tmp_path / "broken", tmp_path / "straight")


@pytest.mark.slow
def test_resume_after_a_crash_keeps_the_loss_scale_and_callback_state(tmp_path, stories):
    class Count:
        calls = 0

        def on_train_batch_end(self, metrics, **_):
            metrics["calls"] = self.calls = self.calls + 1

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    keys = dict(dtype="float16", init_std=1.0, arch="gpt2", save_recovery_checkpoint=3)
    fit(tmp_path / "straight", stories, **keys)
    with pytest.raises(Crash):
        fit(tmp_path / "broken", stories, callbacks=[Count(), At([9], crash)], **keys)
    final = fit(tmp_path / "broken", stories, init_from="resume", callbacks=[Count()], **keys)
    assert_same_run(tmp_path / "broken", tmp_path / "straight")
    assert final["calls"] == 10 and newest_checkpoint(tmp_path / "broken").loop["loss_scale"] < 2**16


def test_a_moved_folder_resumes_from_elsewhere_with_no_other_keys(tmp_path, stories, monkeypatch, capsys):
    fit(tmp_path / "straight", stories, max_iters=12)
    monkeypatch.chdir(stories.parent)
    fit(tmp_path / "old", stories.name)
    monkeypatch.chdir(tmp_path)
    os.rename("old", "new [1]")
    train.main(["--out_dir=new [1]", "--init_from=resume", "--max_iters=12", "--device=cpu"])
    assert "changed: max_iters 10 -> 12" in capsys.readouterr().err
    assert_same_run(tmp_path / "new [1]", tmp_path / "straight")


def test_resuming_a_finished_run_does_nothing_and_an_empty_folder_starts(tmp_path, stories, capsys):
    fit(tmp_path, stories, init_from="resume", test_fraction=0.1)
    assert "from scratch" in capsys.readouterr().err
    before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    fit(tmp_path, stories, init_from="resume")
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}


def test_a_conflicting_key_is_refused_by_name(tmp_path, stories):
    fit(tmp_path, stories, max_iters=1)
    for name, value in {"n_layer": 3, "use_bst": True, "tokenizer": "byte", "optimizer": "muon"}.items():
        with pytest.raises(UserError, match=f"{name}=.* conflicts"):
            fit(tmp_path, stories, init_from="resume", **{name: value})


def test_other_data_is_refused(tmp_path, stories):
    fit(tmp_path / "run", stories, max_iters=1)
    (tmp_path / "other.txt").write_bytes(stories.read_bytes().replace(b"cat", b"mat"))
    with pytest.raises(UserError, match="dataset=.*other.txt.* is not the data"):
        fit(tmp_path / "run", tmp_path / "other.txt", init_from="resume")


@pytest.mark.parametrize(
    "keys, kept",
    [
        ({}, [4, 8]),
        ({"save_best_checkpoint": False}, [8]),
        ({"save_last_checkpoint": False}, [4]),
        ({"save_last_checkpoint": False, "save_best_checkpoint": False}, []),
        ({"always_save_checkpoint": True}, [2, 4, 6, 8]),
        ({"keep_checkpoint_steps": (1, 6)}, [1, 4, 6, 8]),
        ({"save_recovery_checkpoint": 3}, [4, 6, 8]),
        ({"save_recovery_checkpoint": 3, "checkpoint_format": "sharded"}, [4, 6, 8]),
    ],
)
@pytest.mark.mostly_slow(3)
def test_rotation(tmp_path, stories, keys, kept):
    ruin = At([5], lambda model, **_: model.lm_head.weight.data.mul_(-9))  # so that step 4 stays the best
    fit(tmp_path, stories, max_iters=8, eval_interval=2, callbacks=[ruin], **keys)
    assert steps_on_disk(tmp_path) == kept
    if keys.get("save_best_checkpoint", True):
        assert step_in_name(read_pointer(tmp_path, "best_ckpt")) == 4


def test_rotation_spares_files_that_this_run_did_not_write(tmp_path, stories):
    fit(tmp_path / "other", stories, max_iters=3)
    fit(tmp_path / "run", stories, max_iters=5)
    shutil.copy(read_pointer(tmp_path / "other", "latest_ckpt"), tmp_path / "run")
    shutil.copy(read_pointer(tmp_path / "run", "latest_ckpt"), tmp_path / "run/ckpt_iter_4_loss_copy.pt")
    (tmp_path / "run/ckpt_iter_1_loss_9.0000.pt").write_text("not ours")
    fit(tmp_path / "run", stories, init_from="resume")
    assert steps_on_disk(tmp_path / "run") == [1, 3, 4, 10]


def largest_file(path):
    return max(path.iterdir(), key=lambda file: file.stat().st_size) if path.is_dir() else path


def cut(path):
    os.truncate(largest_file(path), largest_file(path).stat().st_size // 2)


def flip(path):
    weights = read_checkpoint(path).model["lm_head.weight"].numpy().tobytes()
    file = next(f for f in (path.iterdir() if path.is_dir() else [path]) if weights in f.read_bytes())
    data = bytearray(file.read_bytes())
    data[data.index(weights) + 8] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("kind, damage", [("single", cut), ("sharded", flip)])
@pytest.mark.mostly_slow
def test_a_damaged_checkpoint_falls_back_and_all_damaged_stops(tmp_path, stories, capsys, kind, damage):
    keys = dict(checkpoint_format=kind, save_recovery_checkpoint=4, max_iters=12)
    fit(tmp_path / "straight", stories, **keys)
    fit(tmp_path / "run", stories, **(keys | {"max_iters": 10}))
    newest = read_pointer(tmp_path / "run", "latest_ckpt")
    damage(newest)
    fit(tmp_path / "run", stories, init_from="resume", **keys)
    assert f"warning: {newest} is damaged" in capsys.readouterr().err
    assert_same_run(tmp_path / "run", tmp_path / "straight")

    before = names(tmp_path / "run")
    for name in before:
        damage(tmp_path / "run" / name)
    with pytest.raises(UserError, match="no checkpoint in .* loads"):
        fit(tmp_path / "run", stories, init_from="resume", **keys)
    assert names(tmp_path / "run") == before


def test_no_flipped_bit_loads_as_other_weights(tmp_path, stories):
    fit(tmp_path, stories, max_iters=1)
    path, draw = read_pointer(tmp_path, "latest_ckpt"), random.Random(0)
    good, weights = path.read_bytes(), read_checkpoint(path).model
    for trial in range(60):
        data = bytearray(good)
        data[draw.randrange(-4000 if trial % 2 else 0, 0 if trial % 2 else len(data))] ^= 1 << draw.randrange(
            8
        )
        (tmp_path / "flipped.pt").write_bytes(data)
        try:
            loaded = read_checkpoint(tmp_path / "flipped.pt").model
        except UserError:
            continue
        torch.testing.assert_close(loaded, weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "text, warns",
    [
        (None, False),
        ("gone.pt\n", True),
        ('\ufeff"C:\\runs/{}"\r\n', False),
    ],
)
@pytest.mark.mostly_slow
def test_any_state_of_a_pointer_resumes_and_is_repaired(tmp_path, stories, capsys, text, warns):
    fit(tmp_path, stories, always_save_checkpoint=True)
    newest = read_pointer(tmp_path, "latest_ckpt")
    (tmp_path / "latest_ckpt").unlink()
    if text is not None:
        (tmp_path / "latest_ckpt").write_bytes(text.format(newest.name).encode())
    assert fit(tmp_path, stories, init_from="resume")["step"] == 10
    assert ("latest_ckpt" in capsys.readouterr().err) == warns
    assert read_pointer(tmp_path, "latest_ckpt") == newest


def test_a_newer_format_is_refused_not_skipped(tmp_path, stories):
    fit(tmp_path, stories, always_save_checkpoint=True)
    path = read_pointer(tmp_path, "latest_ckpt")
    torch.save(torch.load(path, weights_only=True) | {"format_version": 99}, path)
    with pytest.raises(UserError, match="format 99"):
        fit(tmp_path, stories, init_from="resume")


def test_a_failed_last_validation_keeps_the_final_weights(tmp_path, stories):
    class FailsLast:
        def on_validation_end(self, step, **_):
            if step == 10:
                raise Crash

    fit(tmp_path / "straight", stories)
    with pytest.raises(Crash):
        fit(tmp_path / "run", stories, callbacks=[FailsLast()])
    assert newest_checkpoint(tmp_path / "run").step == 10
    fit(tmp_path / "run", stories, init_from="resume")
    assert_same_run(tmp_path / "run", tmp_path / "straight")
    assert names(tmp_path / "run") == names(tmp_path / "straight")


@both_formats
@pytest.mark.slow
def test_a_kill_before_any_file_operation_of_a_save_loses_nothing(tmp_path, stories, monkeypatch, kind):
    """What a kill would leave is a copy of the folder at that moment."""
    keys, run, left = (
        dict(checkpoint_format=kind, n_layer=1, eval_interval=1, eval_iters=1),
        tmp_path / "run",
        {},
    )
    fit(tmp_path / "straight", stories, max_iters=3, **keys)
    fit(run, stories, max_iters=1, **keys)
    one_thread = threading.Lock()

    def noted(function):
        def note_and_call(*arguments, **options):
            with one_thread:
                files = {
                    path.relative_to(run): path.read_bytes() for path in run.rglob("*") if path.is_file()
                }
                pointers = tuple(files.get(Path(name)) for name in POINTERS)
                left[frozenset(os.listdir(run)), pointers] = files
                return function(*arguments, **options)

        return note_and_call

    def watch(**_):
        for name in "fsync", "replace", "rename", "unlink", "rmdir":
            monkeypatch.setattr(os, name, noted(getattr(os, name)))

    fit(run, stories, max_iters=2, init_from="resume", callbacks=[At([2], watch)], **keys)
    monkeypatch.undo()
    assert len(left) >= 8
    for number, files in enumerate(left.values()):
        folder = tmp_path / str(number)
        for path, contents in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(contents)
        for pointer in POINTERS[:2]:
            assert read_checkpoint(read_pointer(folder, pointer)).step in (1, 2)
        fit(folder, stories, max_iters=3, init_from="resume", **keys)
        assert_same_run(folder, tmp_path / "straight")
        assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "straight"))


@both_formats
def test_a_full_disk_leaves_the_last_checkpoint_and_no_part_of_the_next(tmp_path, stories, monkeypatch, kind):
    fit(tmp_path, stories, max_iters=1, checkpoint_format=kind, log_to_file=False)
    before = sorted(os.listdir(tmp_path))

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fill_the_disk = At([2], lambda **_: monkeypatch.setattr(os, "fsync", full))
    with pytest.raises(OSError, match="No space left.*ckpt_iter_2"):
        fit(tmp_path, stories, max_iters=2, init_from="resume", callbacks=[fill_the_disk])
    assert sorted(os.listdir(tmp_path)) == before and newest_checkpoint(tmp_path).step == 1


def test_steps_go_on_while_a_slow_disk_takes_a_save(tmp_path, stories, monkeypatch):
    keys = dict(optimizer="muon", keep_checkpoint_steps=[5])
    fit(tmp_path / "short", stories, max_iters=5, **keys)
    is_free, write_file, pointers = threading.Event(), saving.write_file, []
    monkeypatch.setattr(saving, "write_file", lambda *what: is_free.wait(60) and write_file(*what))

    def free_the_disk(**_):
        pointers.append(read_pointer(tmp_path / "slow", "latest_ckpt"))
        is_free.set()

    fit(tmp_path / "slow", stories, callbacks=[At([8], free_the_disk)], **keys)
    assert pointers == [None] and newest_checkpoint(tmp_path / "slow").step == 10
    [path] = (tmp_path / "slow").glob("ckpt_iter_5_*")
    written, expected = read_checkpoint(path), newest_checkpoint(tmp_path / "short")
    torch.testing.assert_close(
        [written.model, written.optimizer], [expected.model, expected.optimizer], rtol=0, atol=0
    )


@both_formats
def test_a_run_loads_whenever_it_rotates(tmp_path, stories, monkeypatch, kind):
    """A whole rotation comes before each step of opening the checkpoint in turn, and again once it is open."""
    keys, steps = dict(checkpoint_format=kind, eval_interval=1, init_from="resume"), itertools.count(1)

    def rotate():
        old = run_folder.checkpoints_in(tmp_path)
        monkeypatch.undo()
        fit(tmp_path, stories, max_iters=next(steps), **keys)
        assert not any(path.exists() for path in old)

    rotate()
    for owner, name in (
        (run_folder, "read_checkpoint"),
        (format, "load_file"),
        (format.Checkpoint, "hold_weights"),
    ):
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments, usual=usual: rotate() or usual(*arguments))
        checkpoint = run_folder.best_checkpoint(tmp_path)
        rotate()
        targets = {name: torch.zeros_like(tensor) for name, tensor in checkpoint.model.items()}
        checkpoint.load_into(targets, {})
        assert all(tensor.any() for tensor in targets.values())


def test_a_second_run_in_a_live_folder_is_refused(tmp_path, stories):
    with run_folder.claimed(tmp_path), pytest.raises(UserError, match="another process is training"):
        fit(tmp_path, stories)
    assert fit(tmp_path, stories, max_iters=1)["step"] == 1


@both_formats
def test_checkpoints_of_format_1_still_open_and_resume(tmp_path, kind):
    """The fixtures are never rewritten. They are BSTs trained with Muon on star graphs for 2 steps."""
    folder = shutil.copytree(ROOT / f"tests/fixtures/checkpoint_v1_{kind}", tmp_path / "run")
    checkpoint, recorded = newest_checkpoint(folder), column(folder, "val_loss")[2]
    assert model_from_weights(checkpoint.config, checkpoint.model).num_parameters() > 0
    assert checkpoint.optimizer["head.up.weight"]["momentum_buffer"].abs().sum() > 0
    resume = [f"--out_dir={folder}", "--init_from=resume", "--device=cpu"]
    assert train.main([*resume, "--eval_only"])["val_loss"] == pytest.approx(recorded, abs=1e-5)
    assert train.main([*resume, "--max_iters=3"])["step"] == 3


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_bars_no_run(tmp_path, monkeypatch, capsys, code):
    def refuse(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with (
        run_folder.claimed(tmp_path),
        run_folder.claimed(tmp_path),
    ):  # as after a kill, which releases nothing
        assert capsys.readouterr().err.count("cannot be locked") == 2
