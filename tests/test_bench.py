"""bench.py's arithmetic and verdicts, on a clock that the tests move; and that its rivals do our work."""

import re
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from runs import ROOT

import bench
from benchmarks import bars, runs, sampling, steps, timing
from benchmarks.timing import Figure, Setup
from nanobst.errors import UserError
from nanobst.models import build_model
from nanobst.training.startup import with_data

TINY = dict(n_layer=1, n_head=2, n_embd=16, block_size=64, compile=False)


@pytest.fixture
def setup(tmp_path):
    return Setup(torch.device("cpu"), None, tmp_path, keys=dict(TINY))


@pytest.fixture
def spend(monkeypatch):
    """Time passes only when this is called."""
    spent = []
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(spent))
    monkeypatch.setattr(steps, "time", SimpleNamespace(process_time=lambda: sum(spent)))
    return spent.append


def test_a_race_is_the_median_of_its_rounds_ratios_without_the_warmup(spend):
    slow, fast = iter([99, 4, 12, 6]), iter([1, 2, 4, 1])
    figure = timing.race(lambda: spend(next(slow)), lambda: spend(next(fast)), rounds=3, warmup=1)
    assert (figure.value, figure.spread, figure.details["medians"]) == (3, (2, 6), [6, 2])


def test_a_rival_runs_at_its_best_setting_though_its_first_run_was_slow(spend):
    times = {"a": iter([5, 5]), "b": iter([6, 3]), "c": iter([4, 4]), "d": iter([9])}
    assert timing.fastest({name: lambda own=own: spend(next(own)) for name, own in times.items()}) == "b"


@pytest.mark.parametrize(
    "name, seconds, expected",
    [
        ("step_vs_gpt", {"BST": 6, "GPT": 2}, {"bst_step_vs_gpt": 3, "bst_step_vs_gpt_long": 3}),
        (
            "lean_bst_step",
            {"BST": 4, "GPT": 2},
            {"lean_bst_step_vs_gpt": 2, "lean_bst_step_vs_gpt_large_vocab": 2},
        ),
        ("joint_bst_step", {"JointBST": 3, "GPT": 2}, {"joint_bst_step_vs_gpt": 1.5}),
        ("nextlat_step", {"NextLat": 5, "GPT": 4}, {"nextlat_step_vs_gpt": 1.25}),
        ("speedrun", {"speedrun": 3, "llama": 4}, {"speedrun_time_vs_text_cpu": 3 * 160 / (4 * 290)}),
    ],
)
def test_each_figure_has_the_right_model_on_top(setup, spend, monkeypatch, name, seconds, expected):
    def one_pass(model, *_):
        spend(seconds.get(type(model).__name__) or seconds[model.config.arch])

    monkeypatch.setattr(steps, "one_pass", one_pass)
    figures = bench.BENCHMARKS[name](setup)
    assert {label: figure.value for label, figure in figures.items()} == pytest.approx(expected)


def test_the_time_to_a_loss_is_that_of_the_first_run_that_reaches_it(setup, spend, monkeypatch):
    # Each run is followed by its scoring: one to prepare the text, nanoGPT's recipe, and ours twice.
    seconds, losses = iter([50, 7, 90, 7, 8, 7, 10, 7]), iter([4, 4, 1.9, 1.9, 1.91, 1.91, 1.89, 1.89])
    monkeypatch.setattr(
        runs, "run_python", lambda *_: spend(next(seconds)) or f'{{"val_loss": {next(losses)}}}'
    )
    setup.text = setup.scratch
    assert runs.time_to_loss(setup)["time_to_loss_speedup"].value == 9


def test_a_miss_names_the_figure_and_its_bar():
    values = dict(gpt2_mfu=0.39, stargraph_steps_per_sec=10, shared_cores_slowdown=2.6, plan_speedup=0.1)
    assert bars.misses({name: Figure(value) for name, value in values.items()}) == [
        "shared_cores_slowdown is 2.6, and should be at most 2.5",
        "gpt2_mfu is 0.39, and should be at least 0.4",
    ]
    assert bars.misses({"gpt2_mfu": Figure(float("nan"))})


def test_the_help_and_the_manual_name_the_benchmarks_that_there_are():
    assert set(bench.__doc__.partition("The names:")[2].split()) == bench.BENCHMARKS.keys()
    cited = set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/findings.md").read_text(encoding="utf-8"), re.M))
    assert bench.BENCHMARKS.keys() ^ cited == {
        "gpu_configs",
        "cuda_graphs",
        "speedrun",
        "small_run",
    }  # these are in its text


def test_the_gpu_check_does_not_pass_without_a_gpu():
    bench.main(["gpu_configs", "--device=cpu"])
    with pytest.raises(UserError, match="gpu_configs was left out, since it needs a CUDA GPU"):
        bench.main(["gpu_configs", "--device=cpu", "--check"])


def test_torchrun_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="drop torchrun"):
        bench.main(["parallel_speed"])


def test_the_gpu_figures_leave_out_the_steps_that_compile(setup, monkeypatch):
    def train(*_, **__):
        rows = [f"{step},{0.5 if step >= 10 else 0},{100 * min(step, 10) + step / 8}\n" for step in range(16)]
        (setup.scratch / "run").mkdir(exist_ok=True)
        (setup.scratch / "run/metrics.csv").write_text("".join(["step,mfu,seconds\n", *rows]))

    monkeypatch.setattr(setup, "brief_run", train)
    setup.device = torch.device("cuda")
    assert bars.misses(runs.gpu_configs(setup)) == ["stargraph_steps_per_sec is 8, and should be at least 10"]


def test_the_mfu_bar_needs_no_tokenizer_and_has_a_mask_in_every_pass(tmp_path, capsys):
    keys = runs.random_tokens(tmp_path) | dict(vocab_size=50304, n_layer=1, n_embd=8, n_head=2)
    config, dataset = with_data(keys, None)
    assert dataset.tokenizer.kind == "ids" and "warning" not in capsys.readouterr().err
    model, passes = build_model(config), np.arange(150 * 12).reshape(150, 12)
    assert all(model.plan(dataset.train.training_rows(0, rows), rows).masked[0] for rows in passes)


def test_processes_that_take_turns_all_get_to_their_end_and_a_failure_is_raised(tmp_path):
    def write(name):
        return ["-S", "-c", f"import time; time.sleep(0.1); open({str(tmp_path / name)!r}, 'w')"]

    setup = timing.Setup(torch.device("cpu"), None, tmp_path, before=str(tmp_path))
    assert len(runs.checkouts_take_turns(setup, write, turn=0.02)) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["before", "now"]
    with pytest.raises(subprocess.CalledProcessError):
        runs.checkouts_take_turns(setup, lambda _: ["-S", "-c", "raise SystemExit(3)"])


@pytest.mark.parametrize(
    "name, sizes",
    [
        ("cached_generation", dict(length=12)),
        ("batched_prompts", dict(count=6, length=3)),
        ("planning", dict(rollouts=9, length=5, rollout_batch_size=1)),
    ],
)
def test_the_rivals_of_the_sampler_write_its_tokens(setup, name, sizes):
    pytest.importorskip("transformers")
    setup.keys |= dict(n_layer=2, vocab_size=300, eos_id=0, init_std=0.2)
    assert {figure.details["same_tokens"] for figure in bench.BENCHMARKS[name](setup, **sizes).values()} == {
        True
    }


def test_other_tokens_are_noticed():
    assert not sampling.race_writers(lambda: [1], lambda: [2], rounds=1).details["same_tokens"]
