"""Windows, emulated: no open or mapped file can be deleted or renamed, and os.kill runs no handler."""

import builtins
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
from runs import ROOT, At, assert_same_run, column, fit, names

import nanobst
from nanobst.checkpoint.metrics_file import last_row
from nanobst.errors import UserError
from nanobst.experiments import worker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def refuse_if_open(path):
    if not os.path.exists(path):
        return
    held = Path("/proc/self/maps").read_text()
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            held += f" {os.readlink(f'/proc/self/fd/{descriptor}')}\n"
    if f" {path}\n" in held or f" {path}/" in held:
        raise PermissionError(13, "The file is being used by another process", str(path))


@pytest.fixture
def in_excel(monkeypatch):
    """Brings in the rule. A path that is added to this set cannot be written either."""
    in_excel = set()

    def guard(module, name, refuse):
        def guarded(*arguments, **options):
            refuse(*arguments, **options)
            return usual(*arguments, **options)

        usual = getattr(module, name)
        monkeypatch.setattr(module, name, guarded)

    def write(path, mode="r", *_, **__):
        if mode not in ("r", "rb", "rt") and path in in_excel:
            raise PermissionError(13, "Permission denied", str(path))

    def move(*paths, dir_fd=None, **_):
        for path in paths:
            write(Path(path), "w")
            refuse_if_open(os.path.realpath(path if dir_fd is None else f"/proc/self/fd/{dir_fd}/{path}"))

    for name in "remove", "unlink", "rename", "replace":
        guard(os, name, move)
    guard(os, "truncate", write)
    guard(builtins, "open", write)
    return in_excel


@pytest.mark.parametrize("kind", ["single", "sharded"])
@pytest.mark.mostly_slow(2)
def test_a_run_rotates_beside_readers_and_resumes(tmp_path, stories, in_excel, kind):
    run, readers, keys = tmp_path / "run", [], dict(eval_interval=2, checkpoint_format=kind)
    fit(run, stories, max_iters=2, **keys)
    [first] = names(run)
    readers.append(nanobst.load(run, "cpu") if kind == "single" else open(run / first / "header.pt"))  # noqa: SIM115

    def read_a_pointer_slowly(**_):
        threading.Timer(0.3, open(run / "latest_ckpt").close).start()  # noqa: SIM115

    fit(run, stories, max_iters=8, init_from="resume", callbacks=[At([4], read_a_pointer_slowly)], **keys)
    assert first in names(run) and len(names(run)) == 2
    readers.pop().generate("the", max_new_tokens=2) if kind == "single" else readers.pop().close()

    fit(run, stories, init_from="resume", **keys)
    fit(tmp_path / "alone", stories, **keys)
    assert_same_run(run, tmp_path / "alone")
    assert names(run) == names(tmp_path / "alone")
    # It replaces what it has mapped.
    fit(run, stories, init_from=str(run), overwrite=True, max_iters=2, **keys)
    assert [name for name in names(run) if "_iter_10_" in name] == []


def test_no_row_is_lost_while_excel_holds_the_metrics(tmp_path, stories, in_excel, capsys, monkeypatch):
    monkeypatch.setattr("nanobst.atomic.PAUSES", ())
    metrics, keys = tmp_path / "metrics.csv", dict(log_interval=1, eval_interval=2)
    fit(tmp_path, stories, max_iters=4, callbacks=[At([1], lambda **_: in_excel.add(metrics))], **keys)
    assert last_row(metrics)["step"] == "4" and len(metrics.read_text().splitlines()) == 2
    assert capsys.readouterr().err.count("metrics.newer.csv") == 1
    fit(tmp_path, stories, init_from="resume", callbacks=[At([7], lambda **_: in_excel.clear())], **keys)
    assert [path.name for path in tmp_path.glob("*.csv")] == ["metrics.csv"]
    assert list(column(tmp_path, "train_loss")) == list(range(1, 11))
    assert list(column(tmp_path, "val_loss")) == list(range(0, 11, 2))


def test_a_mistyped_dataset_is_reported_as_that_and_leaves_no_folder(tmp_path, in_excel):
    with pytest.raises(UserError, match="storeis.txt"):
        fit(tmp_path / "run", tmp_path / "storeis.txt")
    assert not (tmp_path / "run").exists()


def test_a_run_whose_launcher_is_gone_gets_to_save(tmp_path):
    (tmp_path / "run.py").write_text(
        "import os, signal, sys, time\n"
        "os.kill = lambda pid, number: os._exit(number)\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(print('saved')))\n"
        "print('ready', flush=True)\n"
        "for _ in range(3000): time.sleep(0.01)\n"
    )
    log = tmp_path / "log"
    job = dict(
        script=f"{tmp_path}/run.py", folder=f"{tmp_path}", log=f"{log}", arguments=[], environment={}, ranks=1
    )
    with subprocess.Popen(
        [sys.executable, "-P", worker.__file__],
        stdin=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    ) as process:
        print(json.dumps(job | {"forks": False}), file=process.stdin, flush=True)
        while process.poll() is None and not (log.exists() and "ready" in log.read_text()):
            time.sleep(0.05)
    assert log.read_text().endswith("ready\nsaved\n")
