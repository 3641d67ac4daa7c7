import re
from dataclasses import dataclass, fields, replace

import pytest
from runs import ROOT

from nanobst import user_files
from nanobst.config import ALIASES, Config
from nanobst.errors import UserError
from nanobst.key_help import markdown
from nanobst.overrides import read_overrides


def parse(*argv):
    return Config(**read_overrides(Config, [str(argument) for argument in argv], aliases=ALIASES))


@pytest.mark.parametrize(
    "argv, name, value",
    [
        (["--learning_rate=1"], "learning_rate", 1.0),
        (["--max_iters=1e4"], "max_iters", 10000),
        (["--max-iters", "7"], "max_iters", 7),
        (["--eval_iters", "-1"], "eval_iters", -1),
        (["--compile=false"], "compile", False),
        (["--compile", "False"], "compile", False),
        (["--use_bst", "--seed=1"], "use_bst", True),
        (["--wandb_run_name=a=b"], "wandb_run_name", "a=b"),
        (["--experiment_name=007"], "experiment_name", "007"),
        (["--keep_checkpoint_steps=[3, 1e1]"], "keep_checkpoint_steps", (3, 10)),
        (["--keep_checkpoint_steps=3"], "keep_checkpoint_steps", (3,)),
        (["--train_batches=9"], "max_iters", 9),
        (["--freeze=a.*, b"], "freeze", ("a.*", "b")),
        (["--freeze=['a', 'b']"], "freeze", ("a", "b")),
        (["--use_bst", "--model=gpt"], "use_bst", False),
        (["--model=gpt", "--use_bst"], "model_name", "bst"),
        (["--model=bst", "--use_bst=False"], "model_name", "gpt"),
        (["--tie_embeddings=None"], "tie_embeddings", None),
    ],
)
def test_values_are_read_by_type(argv, name, value):
    got = getattr(parse(*argv), name)
    assert got == value and type(got) is type(value)


@pytest.mark.parametrize(
    "argument, message",
    [
        ("--learning_rat=1", "did you mean --learning_rate"),
        ("--arch=lama", "one of llama, gpt2"),
        ("--max_iters=1.5", "whole number"),
        ("--learning_rate=nan", "finite number"),
        ("--batch_size=0", "1 or more"),
        ("--dropout=1", "less than 1"),
        ("--compile=maybe", "True or False"),
        ("--n_head=7", "n_embd=768 is not divisible by n_head=7"),
        ("--max_iters", "needs a value"),
        ("--callbacks=x", "config file"),
        ("max_iters=3", "--max_iters=3"),
        ("missing.py", "no config file"),
    ],
)
def test_bad_arguments_name_the_fix(argument, message):
    with pytest.raises(UserError, match=message):
        parse(argument)


def test_files_and_flags_apply_left_to_right(tmp_path):
    path = tmp_path / "a.py"
    path.write_text(
        "import math\nwidth = 6\nn_layer = n_layer + math.isqrt(width)\nseed = 5\nval_batches = 3\n"
    )
    config = parse("--n_layer=1", "--seed=4", path, "--eval_iters=8")
    assert (config.n_layer, config.seed, config.eval_iters) == (3, 5, 8)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a.py").write_bytes(f"# é{newline}out_dir = 'café'{newline}seed = 3".encode(encoding))
    assert parse(tmp_path / "a.py") == Config(out_dir="café", seed=3)


@pytest.mark.parametrize(
    "text, message",
    [
        (b"seed = 1\nlearning_rte = 0.1", "line 2: learning_rte is not a key; did you mean learning_rate"),
        (b"if True:\n    n_layers = 2", "did you mean n_layer"),
        (b"seed: 3", "write key = value"),
        (b"\nseed = (", "line 2: SyntaxError"),
        (b"\n\nseed = 1 / 0", "line 3: ZeroDivisionError"),
        (b"seed = 'x'", "a.py: seed='x'"),
        (b"out_dir = 'caf\xe9'", "UTF-8"),
    ],
)
def test_bad_files_name_the_line(tmp_path, text, message):
    (tmp_path / "a.py").write_bytes(text)
    with pytest.raises(UserError, match=message):
        parse(tmp_path / "a.py")


def test_variables_that_nothing_uses_are_named(tmp_path, capsys):
    (tmp_path / "a.py").write_text(
        "import math\nlora_rank = 8\nwide = 2\nseed = wide\n_mine = 1\ndef lr_shedule(s): pass"
    )
    assert parse(tmp_path / "a.py").seed == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "line 2: lora_rank is not a key" in first and "did you mean lr_schedule" in second


def test_keys_of_another_shipped_model_are_accepted(tmp_path, monkeypatch, capsys):
    source = "from dataclasses import dataclass\n@dataclass\nclass Keys:\n    rival_depth: int = 1\n"
    (tmp_path / "model_rival.py").write_text(source)
    (tmp_path / "a.py").write_text("rival_depth = 4")
    monkeypatch.setattr(user_files, "checkout_root", lambda: tmp_path)
    assert parse(tmp_path / "a.py").file_keys == {"rival_depth": 4} and not capsys.readouterr().err
    with pytest.raises(UserError, match="whole number"):
        parse("--rival_depth=x")


def test_a_plain_field_is_a_key_like_any_other(capsys):
    @dataclass(frozen=True)
    class Mine(Config):
        foo: int = 3

    assert Mine(**read_overrides(Mine, ["--foo=4"])).foo == 4
    with pytest.raises(SystemExit):
        read_overrides(Mine, ["--help"])
    assert "--foo=3" in capsys.readouterr().out


def test_either_spelling_of_the_model_can_be_replaced():
    assert replace(Config(model="bst"), use_bst=False).model_name == "gpt"
    assert replace(Config(use_bst=True), model="gpt").model_name == "gpt"


def test_a_yaml_config_is_pointed_to_the_guide(tmp_path):
    (tmp_path / "a.yaml").write_text("trainer:\n  train_batches: 5\n")
    for arguments in (
        [tmp_path / "a.yaml"],
        ["--config", tmp_path / "a.yaml"],
        [f"--config={tmp_path / 'a.yaml'}"],
    ):
        with pytest.raises(UserError, match="docs/convert.md"):
            parse(*arguments)


def shown_keys(capsys, *arguments):
    with pytest.raises(SystemExit):
        parse(*arguments)
    return re.findall(r"^  --(\w+)=", capsys.readouterr().out, re.MULTILINE)


def test_help_shows_the_common_keys_and_its_groups_show_each_key_once(capsys):
    assert 20 <= len(common := shown_keys(capsys, "--help")) <= 26 and "learning_rate" in common
    with pytest.raises(UserError, match="use one of (.*), all") as refusal:
        parse("--help=nothing")
    groups = re.search("one of (.*), all", str(refusal.value))[1].split(", ")
    in_groups = [name for group in groups for name in shown_keys(capsys, f"--help={group}")]
    assert (
        sorted(in_groups)
        == sorted(shown_keys(capsys, "--help=all"))
        == sorted(f.name for f in fields(Config))
    )
    assert shown_keys(capsys, "--help=beta2") == ["beta2"]


def test_the_page_of_keys_is_current():
    assert (ROOT / "docs/keys.md").read_text() == markdown() + "\n", (
        "run: python -m nanobst keys > docs/keys.md"
    )


@pytest.mark.parametrize("path", sorted((ROOT / "config").glob("*.py")), ids=lambda path: path.name)
def test_shipped_configs_load_from_any_folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = parse(f"config/{path.name}")
    assert config.experiment_name == "" and config.out_dir.startswith("out-")
