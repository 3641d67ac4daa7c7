"""A grid of compare.py: its plan, and real runs of it that are killed."""

import csv
import signal
import time
from pathlib import Path

import pytest
import torch
from runs import assert_same_run, finish, fit, flags, start
from tiny_checkpoints import refusal

import compare
from nanobst.checkpoint.run_folder import is_finished_run, newest_checkpoint
from nanobst.experiments import launching, local
from nanobst.experiments.runs import add_data, check_folders
from nanobst.tasks import task_rows

TASK = """\
def example(rng):
    n = rng.randrange(1000)
    return f"{n}=", "ab"[n % 2]

def check(prompt, answer):
    return answer == "ab"[int(prompt[:-1]) % 2]

HELD_OUT_ROWS = 20
"""
# While the file `hold` exists, a run stands still at step 3 until it is told to stop.
HOLD = """\
import os
import signal
import time

class Hold:
    def on_train_batch_end(self, step, **_):
        if step == 3 and os.path.exists({hold!r}) and os.environ.get("RANK", "0") == "0":
            loop_handler, told = signal.getsignal(signal.SIGTERM), []
            for number in signal.SIGTERM, signal.SIGUSR1:
                signal.signal(number, lambda *details: told.append(loop_handler(*details)))
            os.rename({hold!r}, {hold!r} + "ing")
            while not told:
                time.sleep(0.02)

callbacks = [Hold()]
"""
KEYS = dict(max_iters=1000, max_flops=1e7, eval_iters=0)


def wait_for(path, process):
    deadline = time.monotonic() + 300
    while not path.exists():
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()
        time.sleep(0.05)


def table(out):
    with open(out / "results.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_killed_grid_goes_on_to_the_same_results(tmp_path, capsys, request):
    task, config, out, hold = (tmp_path / name for name in ("task.py", "hold.py", "grid", "hold"))
    task.write_text(TASK)
    config.write_text(HOLD.format(hold=str(hold)))
    command = [str(config), *flags(out, task, **KEYS), "--vary", "model=gpt,bst", "--seeds=4"]
    gpt, bst = out / "model=gpt,seed=4", out / "model=bst,seed=4"

    hold.touch()
    process = start("compare.py", *command, "--jobs=1", "--threads=1")
    wait_for(tmp_path / "holding", process)
    assert "another process" in refusal(compare.main, command)
    process.send_signal(signal.SIGKILL)
    finish(process, ok=False)
    with launching.claim(out):  # this waits for the orphan, which saves and leaves
        assert 3 <= newest_checkpoint(gpt).step <= 4 and not is_finished_run(gpt)

    compare.main([*command, "--jobs=2"])
    assert "model=gpt,seed=4: resuming" in capsys.readouterr().err
    rows = table(out)
    assert [(row["model"], row["seed"], row["status"]) for row in rows] == [
        ("gpt", "4", "finished"), ("bst", "4", "finished"),
    ]  # fmt: skip
    for row, folder in zip(rows, (gpt, bst), strict=True):
        alone = fit(tmp_path / row["model"], task, model=row["model"], seed=4, **KEYS)
        assert_same_run(folder, tmp_path / row["model"])
        assert [float(row[name]) for name in ("val_accuracy", "flops")] == [
            alone["val_accuracy"],
            alone["flops"],
        ]
    assert (out / "results.png").read_bytes().startswith(b"\x89PNG")
    assert f"{float(rows[1]['val_accuracy']):.1%}" in (out / "results.md").read_text()

    # Comments change nothing; keys and code do.
    logs = [(folder / "train.log").read_bytes() for folder in (gpt, bst)]
    command[-2] = "model=bst,gpt"
    task.write_text(f'"""A docstring."""\n# A comment.\n{TASK}')
    compare.main([*command, "--log_interval=7", "--dropout=0", "--profile_steps=1", "--memory_limit=9"])
    assert table(out) == [rows[1], rows[0]]
    assert "learning_rate 0.01 -> 0.5" in refusal(compare.main, [*command, "--learning_rate=0.5"])
    task.write_text(TASK.replace('"ab"', '"ba"'))
    assert "the code of its dataset changed" in refusal(compare.main, command)
    assert logs == [(folder / "train.log").read_bytes() for folder in (gpt, bst)]

    # Only with --overwrite does the old run go. The new one fails inside train.py, and says why.
    command[-2] = "model=gpt"
    request.getfixturevalue("runs_in_process")
    assert "longer than block_size=3" in refusal(compare.main, [*command, "--block_size=3", "--overwrite"])
    assert newest_checkpoint(gpt) is None and is_finished_run(bst) and not (out / "results.png").exists()


def planned(*arguments):
    _, arms, seeds = compare.read_arguments(list(arguments))
    return [run for arm in arms for run in arm.runs({}, 0, seeds, Path("D"))]


def test_the_grid_holds_every_combination():
    runs = planned("--n_layer", "1", "--vary", "model=gpt,bst", "goal_range=[1,2],[3,4]", "--seeds", "5,2")
    assert [(*run.varied.values(), run.seed) for run in runs] == [
        (model, goals, seed) for model in ("gpt", "bst") for goals in ("[1,2]", "[3,4]") for seed in (5, 2)
    ]
    assert runs[6].arguments[:5] == ["--n_layer", "1", "--model=bst", "--goal_range=[3,4]", "--seed=5"]
    assert [run.folder for run in planned("--seed=3", "--vary=n_layer=1")] == [Path("D/n_layer=1,seed=3")]


def test_config_files_see_the_varied_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.py").write_text("model = 'gpt'\nn_embd = 8 * n_head\n")
    Path("b.py").write_text("n_layer = 2 if model == 'mtp' else 1\nlearning_rate = mtp_horizon / 8\n")
    runs = planned(
        "a.py", "--arch", "llama", "--compile", "b.py", "--vary", "model=mtp", "n_head=1,2", "mtp_horizon=4"
    )
    found = [[run.facts[name] for name in ("n_embd", "n_layer", "learning_rate")] for run in runs]
    assert found == [[8, 2, 0.5], [16, 2, 0.5]]


def test_any_value_gets_one_folder_of_its_own():
    values = ["../../up", "/root", "a/b", "a_b", "A_b", "a b", "$(x);`y`", "\udcff", "é" * 300, "é" * 301]
    folders = [run.folder for run in planned("--vary", f"dataset={','.join(values)}")]
    assert len({folder.name.lower() for folder in folders}) == len(values)
    assert all(f.parent == Path("D") and f.name.isascii() and len(f.name) < 200 for f in folders)


@pytest.mark.parametrize(
    "arguments, named",
    [
        ([], "nothing to compare"),
        (["--vary", "model"], "--vary model=gpt,bst"),
        (["--vary", "model=gpt,"], "--vary model=gpt,bst"),
        (["--vary", "model=gpt,gpt"], "twice"),
        (["--vary", "seed=1,2"], "--seeds"),
        (["--vary", "n_layre=1,2"], "did you mean --n_layer"),
        (["--seed=1", "--seeds=1,2"], "drop --seed"),
        (["--log_to_file=False"], "log_to_file=True"),
        (["--n_layer=1", "--solved_at=90"], "up to 1"),
        (["--vary", "model=gpt,gone.py"], "the arm model=gone.py: there is no file"),
        (["--n_layer=1", "--seeds=a"], "whole numbers"),
        (["--vary", "n_layer=1,2", f"--seeds={list(range(5001))}"], "limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(arguments, named):
    assert named in refusal(planned, *arguments)


def test_a_folder_that_holds_someone_elses_run_is_left_alone(tmp_path, stories):
    fit(tmp_path / "seed=0", stories, max_iters=1)
    assert "no compare.json" in refusal(compare.main, [*flags(tmp_path, stories), "--seeds=0"])
    assert newest_checkpoint(tmp_path / "seed=0").step == 1


def test_cores_and_gpus_are_shared_out(monkeypatch, tmp_path):
    monkeypatch.setattr(local, "cores", lambda: 16)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.chdir(tmp_path)
    runs = planned("--n_layer=1", "--seeds=0,1,2")
    launching.choose_threads(runs, 0, local.Machine(0, []).usual_threads(3))
    assert [run.threads for run in runs] == [5] * 3 and local.choose_slots(runs, 0) == [{}] * 3

    runs[0].write_plan()
    (runs[0].folder / "recovery_ckpt_iter_1.pt").touch()
    for asked, expected in [(0, [5] * 8), (1, [5] + [1] * 7)]:
        more = planned("--n_layer=1", f"--seeds={list(range(8))}")
        check_folders(more)
        launching.choose_threads(more, asked, 2)
        assert [run.threads for run in more] == expected

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(local.hardware, "total_memory", lambda _: 80e9)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,3")
    for jobs, gpus in [(0, "63"), (3, "636")]:
        assert local.choose_slots(runs, jobs) == [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus]
    monkeypatch.setattr(torch.version, "hip", "7.0")
    for inherited, gpus in [("4,5", "45"), ("", "63")]:
        monkeypatch.setenv("HIP_VISIBLE_DEVICES", inherited)
        assert [slot["HIP_VISIBLE_DEVICES"] for slot in local.choose_slots(runs, 0)] == list(gpus)


@pytest.mark.parametrize(
    "more, slots",
    [([], 16), (["--max_seconds=9"], 1), (["--n_layer=24", "--n_embd=2048", "--batch_size=256"], 1)],
)
def test_small_runs_share_a_gpu(monkeypatch, more, slots):
    monkeypatch.setattr(local, "cores", lambda: 16)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(local.hardware, "total_memory", lambda _: 80e9)
    monkeypatch.setattr(task_rows, "SURVEY_ROWS", 400)
    runs = planned("config/suite.py", "--dataset=tasks/reverse.py", "--block_size=64", "--seeds=0", *more)
    add_data(runs, {})
    launching.choose_threads(runs, 1, 1)
    assert len(local.choose_slots(runs, 0)) == slots


@pytest.mark.slow
def test_one_worker_trains_many_runs_and_none_leaves_anything_to_the_next(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "leaky.py").write_text(
        "import atexit, os, sys, torch\n"
        "if sys.argv[0].endswith('train.py'):\n"
        "    torch.runs = getattr(torch, 'runs', 0) + 1\n"
        f"    _unclosed = open({str(tmp_path / 'seen')!r}, 'a')\n"
        "    atexit.register(print, torch.runs, os.getppid(), file=_unclosed)\n"
    )
    keys = flags(tmp_path / "out", tmp_path / "task.py", max_iters=1)
    compare.main([str(tmp_path / "leaky.py"), *keys, "--seeds=0,1,2", "--jobs=1"])
    seen = (tmp_path / "seen").read_text().splitlines()
    assert len(seen) == 3 and len(set(seen)) == 1 and seen[0].startswith("1 ")
