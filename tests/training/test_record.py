"""What a run folder says of how it was made, and repeating the run from that."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from runs import ROOT, At, assert_same_run, column, fit, flags, keys_for
from tiny_checkpoints import refusal

import nanobst
import train
from nanobst import run_record
from nanobst.checkpoint.run_folder import newest_checkpoint
from nanobst.training import recording

MODEL = """\
from dataclasses import dataclass
from model_gpt import GPT
from helper import scale

@dataclass
class Keys:
    mine_weight: float = 1.0

class Mine(GPT):
    def initial_weight(self, name, shape):
        return super().initial_weight(name, shape) * scale() * self.config.mine_weight
"""
TASK = """\
from pathlib import Path
import helper

LETTERS = Path(__file__).with_name("letters.txt").read_text()
HELD_OUT_ROWS = 20

def example(rng):
    n = rng.randrange(1000)
    return f"{n}=", LETTERS[n % helper.BASE]
"""
CONFIG = """\
from pathlib import Path
exec(Path(__file__).with_name("base.py").read_text())
_secret = Path(__file__).with_name("password.txt")
mine_weight = 3

def lr_schedule(step):
    return _RATE / (1 + step)
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def repeat(run, *more, cwd):
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT)}
    command = ["sh", run / "record/repeat.sh", *more]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="repeat.sh is for a POSIX shell")
def test_a_copied_folder_repeats_an_extended_run_without_the_named_files(tmp_path, monkeypatch):
    mine, run, copy = tmp_path / "mine", tmp_path / "run", tmp_path / "it's $elsewhere"
    write(mine / "a", {"mine.py": MODEL, "helper.py": "def scale():\n    return 2\n"})
    write(mine / "b", {"mine.py": TASK, "helper.py": "BASE = 3\n", "letters.txt": "xyz"})
    write(mine, {"config.py": CONFIG, "base.py": "_RATE = 0.02\n", "password.txt": "hunter2"})
    monkeypatch.setenv("SOME_TOKEN", "hunter2")
    command = [
        str(mine / "config.py"),
        *flags(run, mine / "b/mine.py", model=mine / "a/mine.py", max_iters=3),
    ]
    train.main([*command, "--mine_weight=0.5"])
    train.main([*command, "--mine_weight=0.5", "--init_from=resume", "--max_iters=6", "--weight_decay=1"])

    assert not any(b"hunter2" in path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert json.loads((run / "config.json").read_text())["lr_schedule"] == "function"
    assert newest_checkpoint(run).config.lr_schedule == "function"
    first, second = run_record.launches(run)
    assert (first.step, second.step) == (0, 3) and second.info["command"].endswith("--weight_decay=1")
    assert first.info["packages"]["torch"] == torch.__version__ and first.info["hardware"]["ranks"] == 1

    shutil.move(run, copy)
    for name in "config.py", "a/mine.py", "b/mine.py":
        (mine / name).unlink()
    write(tmp_path, {"helper.py": "raise SystemExit('those beside the originals come first')"})
    done = repeat(copy, cwd=tmp_path)
    assert done.returncode == 0 and "may differ" not in done.stderr, done.stderr
    assert_same_run(tmp_path / "it's $elsewhere-repeat", copy)


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_only_named_files_are_copied_and_with_their_modes(tmp_path):
    uses = "import lab_settings\nfrom pathlib import Path\n_key = Path(__file__).with_name('key.txt')\n"
    files = {"config.py": uses, "task.py": uses + TASK, "helper.py": "BASE = 3\n", "letters.txt": "xyz"}
    write(tmp_path, files | {"lab_settings.py": "_TOKEN = 'hunter2'\n", "key.txt": "hunter2"})
    modes = {"config.py": 0o600, "task.py": 0o440}
    for name, mode in modes.items():
        (tmp_path / name).chmod(mode)
    run = tmp_path / "run"
    # The file of a function that is given from Python is not named either, and this one has the password.
    nanobst.train(
        tmp_path / "config.py", **keys_for(run, tmp_path / "task.py"), prepare_batch=lambda batch: None
    )
    copies = {path.name: path.stat().st_mode & 0o777 for path in run.glob("record/*/files/*/*")}
    assert copies == modes | {"model_gpt.py": (ROOT / "model_gpt.py").stat().st_mode & 0o777}
    assert not any(b"hunter2" in path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert "the code of its config's lab_settings.py" in run_record.launches(run)[0].facts


@pytest.mark.parametrize(
    "keys",
    [
        dict(model="bst", max_iters=4, test_fraction=0.1),
        dict(model="mtp", mtp_horizon=2, max_iters=1000, max_tokens=1400, tokenizer="byte"),
    ],
    ids=["steps", "budget"],
)
@pytest.mark.mostly_slow
def test_config_json_repeats_the_run_beside_it(tmp_path, stories, keys):
    keys = keys_for(tmp_path, stories, experiment_name="run", overwrite=True, init_from="resume", **keys)
    nanobst.train(
        {name: value for name, value in keys.items() if name not in ("warmup_iters", "lr_decay_iters")}
    )
    run = tmp_path / "run"
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    train.main([str(run / "config.json")])
    assert_same_run(tmp_path / "run-repeat", run)
    assert column(tmp_path / "run-repeat", "lr") == column(run, "lr")
    assert "already holds a run" in refusal(train.main, [str(run / "config.json")])
    assert before == {path: path.stat().st_mtime_ns for path in run.rglob("*")}


@pytest.mark.slow
def test_a_resumed_run_repeats_from_its_base_and_other_data_is_pointed_out(
    tmp_path, stories, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    fit("base", stories, max_iters=1)
    stop = At([2], lambda **_: os.kill(os.getpid(), 15))
    keys = dict(max_iters=4, init_from="base")
    fit(tmp_path / "run", stories, **keys, callbacks=[stop])
    fit(tmp_path / "run", stories, **keys | dict(init_from="resume"), callbacks=[stop])
    monkeypatch.chdir("run")
    assert "callbacks was code" in refusal(train.main, ["config.json"])
    assert "from Python" in (tmp_path / "run/record/repeat.sh").read_text()
    nanobst.train("config.json", callbacks=[])
    assert_same_run(tmp_path / "run-repeat", tmp_path / "run")

    (tmp_path / "other.txt").write_text(stories.read_text().replace("cat", "act"))
    nanobst.train("config.json", callbacks=[], dataset="../other.txt", overwrite=True, max_iters=1)
    assert "the data changed" in capsys.readouterr().err
    assert len(run_record.launch_folders(tmp_path / "run-repeat")) == 1


@pytest.mark.parametrize("key", ["model", "arch", "dataset", "val_dataset", "test_dataset", "checker"])
def test_config_json_runs_no_code(tmp_path, key):
    trap = tmp_path / "trap.py"
    trap.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef example(rng): ...\n")
    saved = json.loads((ROOT / "tests/fixtures/checkpoint_v1_single/config.json").read_text()) | {
        key: str(trap)
    }
    (tmp_path / "config.json").write_text(json.dumps(saved))
    assert f"name it with --{key}=" in refusal(train.main, [str(tmp_path / "config.json")])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "edit, named",
    [
        (lambda text: "", "not the config.json"),
        (lambda text: '{"model_type": "llama"}', "not the config.json"),
        (lambda text: text.replace('"n_layer"', '"n_lair"'), "has the key n_lair"),
        (lambda text: text.replace("{", '{"lr_schedule": "function",', 1), "lr_schedule was code"),
        (lambda text: text.replace('"scratch"', '"resume"'), "add --init_from=scratch, or name its base"),
        (lambda text: text.replace('"llama"', "3"), "config.json: arch=3"),
    ],
)
def test_other_json_is_refused(tmp_path, edit, named):
    text = (ROOT / "tests/fixtures/checkpoint_v1_single/config.json").read_text()
    (tmp_path / "config.json").write_text(edit(text))
    assert named in refusal(train.main, [str(tmp_path / "config.json")])


def test_the_mark_of_a_function_is_no_schedule(tmp_path, stories):
    assert "is a function" in refusal(train.main, flags(tmp_path, stories, lr_schedule="function"))


def test_a_change_after_a_stop_is_repeated_at_its_step(tmp_path, stories, monkeypatch):
    keys = keys_for(tmp_path / "run", stories, max_iters=20, eval_interval=0)
    del keys["warmup_iters"], keys["lr_decay_iters"]
    with monkeypatch.context() as patch:
        patch.setattr(train.Callbacks, "call", lambda *a: a[2]["step"] == 4 and os.kill(os.getpid(), 15))
        train.main([f"--{name}={value}" for name, value in keys.items()])
    nanobst.train(out_dir=tmp_path / "run", init_from="resume", learning_rate=1e-3, device="cpu")
    script = (tmp_path / "run/record/repeat.sh").read_text().replace("\\\n", "")
    for line in script.splitlines()[-2:]:  # in this process, to save two starts
        words = line.partition(" train ")[2].replace('"$record"', str(tmp_path / "run/record")).split()
        train.main([word for word in words if word != '"$@"'])
    assert column(tmp_path / "run-repeat", "train_loss") == column(tmp_path / "run", "train_loss")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_and_a_diff_up_to_the_limit(tmp_path, monkeypatch, capsys):
    def git(*words):
        who = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.run(["git", *who, *words], cwd=tmp_path, check=True, capture_output=True, text=True)

    write(tmp_path, {"train.py": "old = 1\n", "env/_scripts/train.py": "", "config/lab.py": ""})
    monkeypatch.setattr(recording, "checkout_root", lambda: tmp_path)
    assert recording._git_state() == ("", b"")
    git("init"), git("add", "train.py", "config"), git("commit", "-m", "first")
    write(
        tmp_path,
        {"train.py": "new = 1\n", "model_mine.py": "", ".env": "hunter2", "config/lab.py": "hunter2"},
    )
    commit, diff = recording._git_state()
    assert (
        commit == git("rev-parse", "HEAD").stdout.strip() and diff.decode() == git("diff", "train.py").stdout
    )
    write(tmp_path, {"train.py": "new = 1\n" * 300_000})
    assert len(recording._git_state()[1]) == recording.MAX_DIFF_BYTES and "1 MiB" in capsys.readouterr().err
    monkeypatch.setattr(recording, "checkout_root", lambda: tmp_path / "env/_scripts")  # as a wheel has it
    assert recording._git_state() == ("", b"")


def test_runs_of_a_notebooks_code_are_not_taken_for_the_same(tmp_path, stories, monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    for name in "ab":
        fit(tmp_path / name, stories, max_iters=1, prepare_batch=lambda batch: None)
    one, other = (run_record.launches(tmp_path / name)[0].facts for name in "ab")
    assert list(run_record.differences(one, other)) == ["the code of its program"]
