"""A task's file, turned into splits."""

import shutil

import numpy as np
import pytest
import torch
from data_helpers import all_rows, load, refusal, write
from runs import ROOT, assert_same_run, column, fit

import train
from nanobst import user_files
from nanobst.config import Config
from nanobst.errors import UserError, run_script
from nanobst.tasks import task_file, task_rows
from nanobst.tasks.task import example_prompt
from nanobst.tokenizer.kinds import EOS, load_tokenizer

ADD = """\
from dataclasses import dataclass

@dataclass
class Keys:
    below: int = 20

def example(rng, keys):
    a, b = rng.randrange(keys.below), rng.randrange(keys.below)
    return f"{a}+{b}=", str(a + b)
"""


@pytest.fixture(autouse=True)
def short_survey(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(task_rows, "SURVEY_ROWS", 400)
    monkeypatch.setattr(task_rows, "PATIENCE", 400)
    monkeypatch.setattr(task_file, "HELD_OUT_ROWS", 150)


@pytest.fixture
def task(tmp_path):
    return lambda source, name="task.py": write(tmp_path / name, source)


def returning(expression, more=""):
    return f"{more}\ndef example(rng):\n    n = rng.randrange(1000)\n    return {expression}\n"


def pairs(data, batch):
    """(prompt, scored text) of each row."""
    found = []
    for tokens, scored in zip(batch.tokens, batch.scored, strict=True):
        prompt = tokens[: int(scored.int().argmax()) + 1]
        found.append(
            (data.tokenizer.decode(prompt.tolist()), data.tokenizer.decode(tokens[1:][scored].tolist()))
        )
    return found


def test_rows_depend_on_the_seed_and_their_number_alone(task):
    data, again = (load(task(ADD), block_size=16, seed=seed) for seed in (0, 1))
    batch = data.train.training_rows(3, np.arange(200))
    for prompt, answer in pairs(data, batch):
        assert answer == f"{sum(map(int, prompt.removeprefix(EOS)[:-1].split('+')))}{EOS}"
    assert torch.equal(batch.graded, batch.scored) and data.val.check is None and data.train.endless
    assert torch.equal(again.train.training_rows(3, np.array([150, 7])).tokens, batch.tokens[[150, 7]])
    assert not torch.equal(data.train.training_rows(4, np.arange(200)).tokens, batch.tokens)
    assert torch.equal(all_rows(data.val).tokens, all_rows(again.val).tokens)
    assert data.tokenizer.chars == "+0123456789=" and data.tokenizer.prompt_prefix == [data.tokenizer.eos_id]


def test_held_out_prompts_are_never_trained_on(task):
    data = load(task(ADD), block_size=16, test_fraction=0.2)
    batches = data.train.training_rows(0, np.arange(2000)), all_rows(data.val), all_rows(data.test)
    train, val, test = ({prompt for prompt, _ in pairs(data, batch)} for batch in batches)
    assert len(train) + len(val) + len(test) == len(train | val | test) > 350
    assert 20 < len(val) == data.val.size < 60 < len(test) < 100

    borrowed = load(task(ADD), block_size=16, test_dataset=task(ADD))
    trained = pairs(borrowed, borrowed.train.training_rows(0, np.arange(2000)))
    assert not set(trained) & set(pairs(borrowed, all_rows(borrowed.test)))


def test_countdown_holds_out_whole_targets():
    data = load("tasks/countdown.py", block_size=64, file_keys={"countdown_numbers": 3})
    batches = data.train.training_rows(0, np.arange(1000)), all_rows(data.val)
    train, val = ({prompt.split(",")[-1] for prompt, _ in pairs(data, batch)} for batch in batches)
    assert not train & val and 5 <= len(val) <= 14 and len(train) > 70
    assert len(data.tokenizer.encode("3,15,99,24||15*3=45")) == 14


def test_any_of_a_list_of_answers_is_right_and_is_trained_on(task):
    data = load(task(returning('f"{n}=", {f"a{n}", f"b{n}"}')), block_size=16)
    firsts = [answer[0] for _, answer in pairs(data, data.train.training_rows(0, np.arange(200)))]
    assert 70 < firsts.count("a") < 130
    n = pairs(data, all_rows(data.val))[5][0].removeprefix(EOS)[:-1]
    assert [data.val.check(5, text) for text in (f"a{n}", f"b{n}", f"a{n}b", "")] == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    "declared, tokenizer",
    [("", "auto"), ("", "byte"), ("", "bpe:300"), ("TOKENS = ['twice', 'is', *'0123456789']", "auto")],
)
def test_check_gets_the_answer_without_the_space_that_ends_the_prompt(task, declared, tokenizer):
    check = "def check(prompt, answer):\n    return answer == str(2 * int(prompt.split()[1]) % 10)\n"
    source = returning('f"twice {n} is ", str(2 * n % 10)', f"{declared}\nANSWER_LENGTH = 1\n{check}")
    data = load(task(source), block_size=32, tokenizer=tokenizer)
    batch = all_rows(data.val)
    for index, (_, answer) in enumerate(pairs(data, batch)):
        digit = int(answer.removesuffix(EOS))
        assert data.val.check(index, f" {digit}") and not data.val.check(index, f" {digit + 1}")
    length = data.required.get("answer_length")
    assert length == (None if tokenizer != "auto" else 1 if declared else 2)
    assert (batch.graded.sum(dim=1) == (length or batch.scored.sum(dim=1))).all()


def test_a_checkpoints_tokenizer_and_another_checker_are_used(task):
    checker = task("def check(prompt, answer):\n    return answer.isdecimal()\n", "lenient.py")
    data = load(task(ADD), load_tokenizer("byte"), block_size=16, checker=checker)
    assert data.tokenizer.kind == "byte" and data.val.check(0, "999") and not data.val.check(0, "x")


def test_the_fingerprint_follows_rows_and_keys_and_not_comments(task):
    def fingerprint(source, name="task.py", **keys):
        return load(task(source, name), block_size=16, **keys).fingerprint

    assert fingerprint(ADD) == fingerprint("# a comment\n" + ADD, "moved.py", file_keys={"below": 20}, seed=5)
    changed = [fingerprint(ADD.replace("(a + b)", "(a + b + 1)")), fingerprint(ADD, file_keys={"below": 21})]
    changed += [
        fingerprint(ADD, test_fraction=0.1),
        fingerprint(ADD + "def hold_out_key(p):\n    return p[:-1]"),
    ]
    assert len({fingerprint(ADD), *changed}) == 5


@pytest.mark.parametrize(
    "source, named",
    [
        (returning('"always=", "this"'), "too few different prompts"),
        (returning('f"{n}="'), "two strings"),
        (returning('f"{n}=", n'), "two strings"),
        (returning('f"{n}=", []'), "two strings"),
        (returning('f"{random.random():.2}=", "x"', "import random"), "global random"),
        (returning('f"{numpy.random.randint(99)}=", "x"', "import numpy"), "more than its rng"),
        (returning('f"{n}=", "x"', "def check(prompt, answer):\n    pass"), "check rejects the answer 'x'"),
        (returning('f"{n}=", "x"', "def check(answer):\n    pass"), "check(prompt, answer)"),
        (returning('f"{n}=", "x"', "def check(p, a):\n    return False, 'why'"), "return True or False"),
        (returning('f"{n}=", "x"', "def check(p, a):\n    return int(a)"), "malformed answer"),
        (returning('f"{n}=", "x"', "def check(p, a, keys):\n    pass"), "no dataclass Keys"),
        (
            returning('f"{n}=", "x"', "def hold_out_key(prompt):\n    return {prompt}"),
            "a string or an integer",
        ),
        (returning('f"{n}=", "x"', "TOKENS = range(10)"), "non-empty strings"),
        (returning('f"{n}=", "x"', "TOKENS = '0123456789='"), "no token matches 'x'"),
        (returning('f"{n}=", str(n)', "ANSWER_LENGTH = 3"), "declares ANSWER_LENGTH = 3"),
        (returning('f"{n}=", "x"', "ANSWER_LENGTH = '1'"), "whole number"),
        (returning('f"{n}=", "x" * 20'), "longer than block_size=16"),
    ],
    ids=lambda value: value[:30].strip(),
)
def test_a_faulty_task_gets_its_cause(task, source, named):
    assert named in refusal(task(source), block_size=16)


def test_rows_that_the_survey_missed(task):
    source = returning('f"{n}=", rare if n % 2 and rare else "x"', "rare = ''")
    data = load(task(source), block_size=16)
    variables = vars(user_files.load(task(source), "dataset"))
    variables["rare"] = "x" * 10
    assert ("x" * 10 + EOS) in dict(pairs(data, data.train.training_rows(0, np.arange(20)))).values()
    for variables["rare"], named in [("x" * 20, "raise block_size"), ("y", "no 'y'.*TOKENS")]:
        with pytest.raises(UserError, match=named):
            data.train.training_rows(0, np.arange(20))


def test_an_error_in_the_file_keeps_its_frames(task, capsys):
    path = task(returning("f'{n}=', str(1 // (n - n))"))
    with pytest.raises(SystemExit):
        run_script(lambda: load(path))
    assert 'task.py", line 4, in example' in capsys.readouterr().err


@pytest.mark.slow
def test_a_task_trains_by_its_check_and_resumes_on_its_curve(task, tmp_path, monkeypatch):
    path = task(returning('f"{n}=", "ab"[n % 2] * 2', "def check(p, a):\n    return a in ('aa', 'bb')"))
    monkeypatch.setattr(task_file, "HELD_OUT_ROWS", 24)
    keys = dict(max_iters=30, lr_decay_iters=30, eval_interval=15, eval_iters=0)
    fit(tmp_path / "whole", path, **keys)
    accuracy = column(tmp_path / "whole", "val_accuracy")
    assert accuracy[0] == 0 and accuracy[30] > 0.8  # exact match would give about a half
    fit(tmp_path / "halves", path, **keys | {"max_iters": 15})
    fit(tmp_path / "halves", path, init_from="resume", **keys)
    assert_same_run(tmp_path / "halves", tmp_path / "whole")
    task(returning('f"{n}=", "ba"[n % 2] * 2'))
    with pytest.raises(UserError, match="not the data"):
        fit(tmp_path / "halves", path, init_from="resume", **keys | {"max_iters": 40})


@pytest.mark.parametrize("name", ["reverse", "maze", "countdown"])
@pytest.mark.slow
def test_the_shipped_configs_train(name, tmp_path, monkeypatch):
    monkeypatch.setattr(task_file, "HELD_OUT_ROWS", 2)
    flags = [
        "--max_iters=1",
        "--n_layer=1",
        "--n_embd=16",
        "--batch_size=4",
        "--eval_iters=1",
        "--print_samples=False",
    ]
    metrics = train.main([f"config/{name}_cpu.py", f"--out_dir={tmp_path}/run", *flags])
    assert metrics["step"] == 1 and metrics["val_accuracy"] == 0


def test_the_default_prompt_is_unseen_and_never_runs_a_saved_file(task, tmp_path):
    path = task(ADD)
    data = load(path, block_size=16)
    trained = {prompt for prompt, _ in pairs(data, data.train.training_rows(0, np.arange(2000)))}
    prompts = {EOS + example_prompt(Config(dataset=path), data.tokenizer, seed) for seed in range(20)}
    assert len(prompts) > 10 and not prompts & trained
    trap = task("open('ran', 'w').close()\n" + ADD, "trap.py")
    assert example_prompt(Config(dataset=f"saved:{trap}"), data.tokenizer, 0) is None
    assert example_prompt(Config(dataset="text.txt"), data.tokenizer, 0) is None
    assert not (tmp_path / "ran").exists()


def test_star_graphs_are_the_same_task_by_any_name(tmp_path):
    copy = shutil.copy(ROOT / "tasks/stargraph.py", tmp_path / "mine.py")
    short, *others = (load(name) for name in ("stargraph", "tasks/stargraph.py", str(copy)))
    assert short.fingerprint == "0c0876acd112247d"  # of the first release
    for other in others:
        assert (other.fingerprint, other.required) == (short.fingerprint, short.required)
        assert torch.equal(*(data.train.training_rows(0, np.arange(9)).tokens for data in (short, other)))


def test_a_fixed_set_of_star_graphs_is_met_once_an_epoch():
    keys = dict(stargraph_path_length=3, stargraph_max_nodes=6)
    data = load("stargraph", stargraph_fixed_graphs=50, **keys)
    epochs = [
        data.train.training_rows(seed, np.arange(start, start + 50)).tokens.tolist()
        for seed, start in [(0, 0), (0, 50), (1, 0)]
    ]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == sorted(epochs[2])
    assert not data.train.endless and data.fingerprint != load("stargraph", **keys).fingerprint

    def graphs(rows):
        return {frozenset(zip(row[0:12:3], row[1:12:3], strict=True)) for row in rows}

    assert not graphs(epochs[0]) & graphs(data.val.rows(np.arange(500)).tokens.tolist())
    assert "drop one" in refusal("stargraph", stargraph_fixed_graphs=50, stargraph_curriculum=10)
