"""What a run shows: on a real terminal, in --help, and to TensorBoard."""

import contextlib
import json
import os
import pty
import re
import signal
import termios

import pytest
from runs import At, column, finish, fit, flags, start

from nanobst.checkpoint.run_folder import read_info
from nanobst.errors import UserError

NO_TORCH = """
import runpy, sys
sys.modules["torch"] = None
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("script", ["train.py", "sample.py", "evaluate.py", "convert.py", "compare.py"])
def test_help_needs_no_torch(script):
    out, _ = finish(start("-c", NO_TORCH, script, "--help", env={"COLUMNS": "80"}))
    assert "  --" in out and (
        script != "train.py" or ("\nModel:\n" in out and max(map(len, out.splitlines())) <= 80)
    )


def test_ctrl_c_during_the_imports_gives_one_line(tmp_path):
    (tmp_path / "torch.py").write_text(
        "import os, signal, time\nos.kill(os.getpid(), signal.SIGINT)\ntime.sleep(99)"
    )
    process = start("train.py", env={"PYTHONPATH": str(tmp_path)})
    assert finish(process, ok=False) == ("", "interrupted\n") and process.returncode == 130


@pytest.mark.slow
def test_at_80_columns_and_with_no_compiler_the_bar_keeps_loss_and_time_and_no_number_wraps(
    tmp_path, stories
):
    ours, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    arguments = flags(tmp_path, stories, use_bst=True, compile=True)
    env = {"COLUMNS": "80", "CXX": "/no/compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    process = start("train.py", *arguments, stdout=terminal, stderr=terminal, env=env)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # how a terminal ends
        while block := os.read(ours, 1 << 16):
            shown += block
    assert process.wait() == 0 and shown.count(b"warning: running without torch.compile") == 1
    lines = re.split("[\r\n]+", shown.decode())
    assert lines[0] == "loading PyTorch" and any(
        re.match(r"10/10 \|.+\| 00:00 left, loss \d\.\d{4}", line) for line in lines
    )
    figures = [line for line in lines if "loss" in line]
    assert max(map(len, figures)) <= 80 and any("val_bits_per_byte" in line for line in figures)


@pytest.mark.slow
def test_metrics_that_mean_nothing_on_prompts_stay_off_the_terminal(tmp_path, capsys):
    rows = (json.dumps({"prompt": f"{n}=", "completion": "x" * (2 + n % 3)}) + "\n" for n in range(50))
    (tmp_path / "rows.jsonl").write_text("".join(rows))
    fit(tmp_path / "run", tmp_path / "rows.jsonl", use_bst=True, max_iters=1)
    out = capsys.readouterr().out
    assert "val_loss_next_token" in out and "prev_token" not in out
    assert (
        column(tmp_path / "run", "val_loss_prev_token")
        and "val_loss_prev_token" in read_info(tmp_path / "run")["meaningless_metrics"]
    )
    with pytest.raises(UserError, match="never learns to end an answer"):
        fit(tmp_path / "run", tmp_path / "rows.jsonl", use_bst=True, bst_pair_minimum_gap=2, overwrite=True)
    assert read_info(tmp_path / "run")["finished"]


@pytest.mark.parametrize("ending", ["killed", "stopped", "finished"])
@pytest.mark.mostly_slow(2)
def test_tensorboards_own_reader_gets_each_value_once_across_launches(tmp_path, stories, ending):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def crash(**_):
        raise KeyboardInterrupt

    keys = dict(tensorboard_log=True, test_fraction=0.1, print_samples=True, log_interval=2)
    if ending == "killed":
        with pytest.raises(KeyboardInterrupt):
            fit(tmp_path, stories, callbacks=[At([9], crash)], **keys)
    elif ending == "stopped":  # at step 4
        fit(tmp_path, stories, callbacks=[At([3], lambda **_: signal.raise_signal(signal.SIGTERM))], **keys)
    else:
        fit(tmp_path, stories, max_iters=6, **keys)
    fit(tmp_path, stories, init_from="resume", **keys)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("test_loss")] == [6] * (ending == "finished") + [10]
    assert 5 in [event.step for event in events.Tensors("samples/text_summary")]
    for name in ("train_loss", "val_loss", "lr", "flops", *["test_loss"] * (ending != "finished")):
        expected = column(tmp_path, name)
        assert [event.step for event in events.Scalars(name)] == list(expected)
        assert [event.value for event in events.Scalars(name)] == pytest.approx(list(expected.values()))
