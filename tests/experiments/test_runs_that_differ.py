"""Neither compare.py nor the report averages runs that differ. The runs are real, but trained in this process."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from runs import ROOT, fit, flags
from tiny_checkpoints import refusal

import compare
import train
from nanobst import run_record
from nanobst.experiments.report import find_metrics, read_runs

MODEL = """\
from dataclasses import dataclass
from model_gpt import GPT
import own_helper

@dataclass
class Keys:
    mine_dropout: float = 1.0

class Mine(GPT):
    pass
"""


@pytest.fixture(autouse=True)
def launches(tmp_path, monkeypatch, stories, runs_in_process):
    monkeypatch.setattr(compare, "can_draw", lambda: False)
    monkeypatch.chdir(tmp_path)
    shutil.copy(stories, "text.txt")
    (tmp_path / "mine.py").write_text(MODEL)
    (tmp_path / "own_helper.py").write_text("SCALE = 1\n")
    return runs_in_process


def command(*more, **keys):
    return [*flags("grid", "text.txt", **dict(max_iters=2, n_layer=1) | keys), "--jobs=1", *more]


def rows(*folders, **options):
    """The seeds of each label."""
    found = {}
    for result in read_runs([find_metrics(str(folder)) for folder in folders], **options):
        found.setdefault(result.label, []).append(result.seed)
    return list(found.values())


def test_an_edit_to_a_helper_is_refused_until_it_is_accepted(tmp_path, launches):
    compare.main(command("--model=mine.py", "--seeds=0"))
    more = command("--model=mine.py", "--seeds=0,1")
    (tmp_path / "own_helper.py").write_text("SCALE = 2\n")
    assert "(the code of its model's own_helper.py changed); use --accept_changes" in refusal(
        compare.main, more
    )
    compare.main(command("--model=mine.py", "--seeds=1"))
    assert rows("grid") == [[0], [1]] and rows("grid", accept_changes=True) == [[0, 1]]
    assert "n_head 2 -> 1" in refusal(compare.main, [*more, "--accept_changes", "--n_head=1"])
    compare.main([*more, "--accept_changes"])
    (tmp_path / "own_helper.py").write_text('"""Words."""\nSCALE = 2  # more\n')
    compare.main([*more, "--checkpoint_format=sharded"])
    assert rows("grid") == [[0, 1]] and len(launches.arguments) == 2


def test_a_helper_is_the_one_beside_the_file_that_is_named_now(launches):
    for folder, scale in ("first", 1), ("moved", 1), ("other", 2):
        Path(folder).mkdir()
        shutil.copy("mine.py", folder)
        Path(folder, "own_helper.py").write_text(f"SCALE = {scale}\n")
    Path("own_helper.py").unlink()
    compare.main(command("--model=first/mine.py"))
    assert "own_helper.py changed" in refusal(compare.main, command("--model=other/mine.py"))
    shutil.rmtree("first")
    compare.main(command("--model=moved/mine.py"))
    assert len(launches.arguments) == 1


@pytest.mark.parametrize(
    "use",
    [
        "import late.inner",
        "from late import inner",
        "import late.outer",
        "importlib.import_module('late.inner')",
        "exec(open('late/inner.py').read())",
    ],
)
def test_a_file_that_is_used_only_late_in_a_run_has_a_digest_and_is_not_run_for_it(use):
    Path("late").mkdir()
    Path("late/__init__.py").write_text("raise SystemExit")
    Path("late/outer.py").write_text("from .inner import SCALE")
    Path("mine.py").write_text(f"def measure():\n    {use}\n")
    digests = []
    for scale in 1, 2:
        Path("late/inner.py").write_text(f"SCALE = {scale}")
        digests.append(run_record.code_digests({"model": "mine.py"}, []))
    assert list(run_record.differences(*digests)) == ["the code of its model's late/inner.py"]


def test_a_second_config_file_that_replaces_a_hook_makes_another_run():
    for name, rate in ("one.py", 0.01), ("two.py", 0.02):
        Path(name).write_text(f"def lr_schedule(step):\n    return {rate}\n")
    compare.main(command("one.py"))
    assert "the code of its config_2 changed" in refusal(compare.main, command("one.py", "two.py"))


def test_a_run_whose_helper_was_edited_during_its_start_is_not_taken_for_the_new_code(monkeypatch):
    def build_and_edit(*arguments, build=train.build):
        built = build(*arguments)
        Path("own_helper.py").write_text("SCALE = 2\n")
        return built

    monkeypatch.setattr(train, "build", build_and_edit)
    for _ in range(2):
        assert "own_helper.py changed" in refusal(compare.main, command("--model=mine.py"))


def test_an_edit_to_the_projects_own_code_is_noticed(monkeypatch):
    compare.main(command("--model=bst"))
    read = type(ROOT).read_bytes
    monkeypatch.setattr(run_record, "remembered", lambda name, make, stamp: make())  # the others' cache stays
    for edited in "model_bst.py", "model_gpt.py", "nanobst/errors.py":
        monkeypatch.setattr(
            type(ROOT), "read_bytes", lambda p, name=edited: read(p) + b"\nx = 1" * (p == ROOT / name)
        )
        name = {"model_bst.py": "its model", "model_gpt.py": "its model's model_gpt.py"}.get(edited, edited)
        assert f"(the code of {name} changed)" in refusal(compare.main, command("--model=bst"))


@pytest.mark.parametrize(
    "when, file, complaint",
    [
        ("before", "config.py", "seed=0 holds a run of another command (n_layer 4 -> 1)"),
        (
            "after",
            "config.py",
            "1 of 2 runs failed; seed=1: it is not the run that was planned (n_layer 1 -> 4)",
        ),
        (
            "after",
            "own_helper.py",
            "seed=1: it is not the run that was planned (the code of its model's own_helper.py changed)",
        ),
    ],
)
def test_a_file_edited_while_the_grid_runs(launches, when, file, complaint):
    Path("config.py").write_text("n_layer = 1\n")
    getattr(launches, when).append(lambda: Path(file).write_text("n_layer = 4\n"))
    assert complaint in refusal(compare.main, command("config.py", "--model=mine.py", "--seeds=0,1"))


@pytest.mark.slow
def test_a_seed_after_the_data_or_the_base_changed(tmp_path, stories):
    fit("base", stories, max_iters=1)
    compare.main(command("--seeds=0", init_from="base"))
    more = command("--seeds=0,1", "--accept_changes", init_from="base")
    (tmp_path / "text.txt").write_text(stories.read_text().replace("cat", "act", 1))
    assert "(the data changed)" in refusal(compare.main, more)
    compare.main(command("--seeds=2", init_from="base"))

    shutil.copy(stories, "text.txt")
    shutil.copytree("base", "moved")
    compare.main(command("--seeds=0,3", init_from="moved"))
    fit("base", stories, max_iters=1, seed=5, overwrite=True)
    assert "(the model of init_from changed)" in refusal(compare.main, more)
    compare.main(command("--seeds=4", init_from="base"))
    assert rows("grid", accept_changes=True) == [[0, 3], [2], [4]]

    (tmp_path / "text.txt").unlink()  # the table of finished runs needs no data
    compare.main(command("--seeds=3", init_from="moved"))


def test_a_run_that_was_extended_by_hand_and_one_that_is_named_twice(capsys):
    compare.main(command("--seeds=0,1,2"))
    shutil.copytree("grid/seed=1", "copy")
    assert rows("grid", "grid/seed=1", "copy") == [[0, 1, 2]] and "counts once" in capsys.readouterr().err
    train.main(["--out_dir=grid/seed=1", "--init_from=resume", "--max_iters=3"])
    assert "(max_iters 2 -> 3 at step 2)" in refusal(
        compare.main, command("--seeds=0,1,2", "--accept_changes")
    )
    assert rows("grid") == rows("grid", labels="A,A,A") == [[0, 2], [1]]
    assert "seed=1 is not averaged with" in capsys.readouterr().err


def test_only_the_keys_that_change_a_score_keep_runs_apart(stories):
    for seed, keys in enumerate(
        [{}, dict(log_interval=2, always_save_checkpoint=True), dict(save_best_checkpoint=False)]
    ):
        fit(f"runs/{seed}", stories, max_iters=1, test_fraction=0.1, seed=seed, **keys)
    assert rows("runs") == rows("runs", labels="A,A,A") == [[0, 1], [2]]


def test_an_arm_that_falls_short_of_its_budget_fails(launches):
    for _ in range(2):
        complaint = refusal(compare.main, command("--vary", "max_iters=2,50", max_tokens=412))
        assert (
            "1 of 2 runs failed" in complaint
            and "max_iters=2 ended it with 31% of max_tokens=412" in complaint
        )
    assert len(launches.arguments) == 2
    assert read_runs([find_metrics("grid")])[0].label == "max_iters=2 (short of its budget)"


def test_a_run_that_diverges_is_a_result_and_one_that_fails_is_not():
    complaint = refusal(compare.main, command("--vary", "learning_rate=1e30", "n_head=2,3", max_iters=9))
    assert complaint.startswith("1 of 2 runs failed; learning_rate=1e30,n_head=3")
    assert "1 of its 1 seeds diverged" in Path("grid/results.md").read_text()


@pytest.mark.parametrize("way", [["config.py"], ["--vary", "mine_dropout=2,3"]])
@pytest.mark.mostly_slow
def test_an_arm_ignores_the_keys_of_another_arms_model(launches, way):
    Path("config.py").write_text("mine_dropout = 2\n")
    both = ["--vary", "model=gpt,mine.py"]
    compare.main(command(*both, *way))
    own = [(run.config["file_keys"] or {}).get("mine_dropout") for run in read_runs([find_metrics("grid")])]
    assert set(own) == {None, 2, len(way) + 1} and len(launches.arguments) == len(own) == len(way) + 1
    assert "unknown key --mine_dropuot" in refusal(compare.main, command(*both, "--mine_dropuot=2"))


def test_a_key_that_a_run_has_no_use_for_does_not_outdate_it(launches):
    for flag in "--mtp_horizon=2", "--mtp_horizon=3":
        compare.main(command("--model=gpt", flag))
    assert len(launches.arguments) == 1


def test_a_released_grid_notices_other_data_and_a_run_that_was_extended(tmp_path, monkeypatch):
    monkeypatch.setattr(train.hardware, "has_fast_bfloat16", lambda _: False)  # as where its runs were made
    shutil.copytree(ROOT / "tests/fixtures/release_2/runs", tmp_path / "old")
    with contextlib.chdir("old"):
        keys = json.loads(Path("grid/model=gpt,seed=0/compare.json").read_text())["keys"]
        shared = [f"--{name}={value}" for name, value in keys.items() if "model" not in name]
        arguments = [*shared, "--vary", "model=gpt", "--seeds=0,1", "--out_dir=grid"]
        text, config = Path("text.txt"), Path("grid/model=gpt,seed=0/config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"dataset": str(text.resolve())}))
        compare.main(arguments)
        assert rows("grid") == [[0], [0, 1]]
        before = text.read_bytes()
        text.write_bytes(before[200:])
        assert "seed=0 holds a run of another command (the data changed)" in refusal(compare.main, arguments)
        text.write_bytes(before)
        train.main(
            ["--out_dir=grid/model=gpt,seed=0", "--dataset=text.txt", "--init_from=resume", "--max_iters=3"]
        )
        assert "max_iters 3 -> 2" in refusal(compare.main, arguments)
