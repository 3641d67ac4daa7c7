"""bench.py's verdicts, and the benchmarks that only a GPU would start. Nothing here is timed."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import bench
from benchmarks import bars, runs, timing
from benchmarks.timing import Figure, Setup
from nanobst.errors import UserError
from nanobst.models import build_model
from nanobst.training.startup import with_data


def test_a_miss_names_the_figure_and_its_bar():
    values = dict(gpt2_mfu=0.39, stargraph_steps_per_sec=10, shared_cores_slowdown=2.6, plan_speedup=0.1)
    assert bars.misses({name: Figure(value) for name, value in values.items()}) == [
        "shared_cores_slowdown is 2.6, and should be at most 2.5",
        "gpt2_mfu is 0.39, and should be at least 0.4",
    ]
    assert bars.misses({"gpt2_mfu": Figure(float("nan"))})


def test_each_rival_is_set_against_our_time_in_the_same_round(monkeypatch):
    monkeypatch.setattr(timing, "seconds", lambda run: run())
    slow, ours, level = (iter(times).__next__ for times in ([99, 4, 12, 6], [99, 2, 4, 1], [99, 2, 4, 1]))
    figures = timing.race_rivals({"slow": slow, "level": level}, ours, rounds=3, warmup=1)
    assert (figures["slow"].value, figures["slow"].spread) == (3, (2, 6))
    assert (figures["level"].value, figures["level"].spread) == (1, (1, 1))


def test_the_gpu_check_does_not_pass_without_a_gpu():
    bench.main(["gpu_configs", "--device=cpu"])
    with pytest.raises(UserError, match="gpu_configs was left out, since it needs a CUDA GPU"):
        bench.main(["gpu_configs", "--device=cpu", "--check"])


def test_the_mfu_bar_needs_no_tokenizer_and_has_a_mask_in_every_pass(tmp_path, capsys):
    keys = runs._random_documents(tmp_path) | dict(vocab_size=50304, n_layer=1, n_embd=8, n_head=2)
    config, dataset = with_data(keys, None)
    assert dataset.tokenizer.kind == "ids" and "warning" not in capsys.readouterr().err
    model, passes = build_model(config), np.arange(150 * 12).reshape(150, 12)
    assert all(model.plan(dataset.train.training_rows(0, rows), rows).masked[0] for rows in passes)


@pytest.mark.slow
def test_the_gpu_configs_run_at_a_tiny_size(tmp_path):
    tiny = dict(n_layer=1, n_embd=8, n_head=2, batch_size=1, compile=False, device="cpu", dtype="float32")
    figures = runs._gpu_configs(Setup(torch.device("cpu"), None, tmp_path), "", **tiny, block_size=4)
    assert figures.keys() & bars.BARS.keys() == {"gpt2_mfu", "stargraph_steps_per_sec"}
    assert all(figure.value > 0 for figure in figures.values())


def test_processes_that_take_turns_all_get_to_their_end_and_a_failure_is_raised(tmp_path):
    def writer(name):
        code = f"import time; time.sleep(0.1); open({str(tmp_path / name)!r}, 'w')"
        return lambda: subprocess.Popen([sys.executable, "-S", "-c", code])

    assert len(timing.processes_take_turns([writer("a"), writer("b")], turn=0.02)) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
    with pytest.raises(subprocess.CalledProcessError):
        timing.processes_take_turns(
            [lambda: subprocess.Popen([sys.executable, "-S", "-c", "raise SystemExit(3)"])]
        )
