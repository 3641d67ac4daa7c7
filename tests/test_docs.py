"""The commands of the README and the tutorial do what is said of them, in shorter runs; and the links hold."""

import importlib
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from runs import ROOT, column, finish, start

import compare
import evaluate
import sample
import train
from nanobst.checkpoint.run_folder import newest_checkpoint, read_pointer
from nanobst.config import Config
from nanobst.ingest import recipes
from nanobst.overrides import read_overrides

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORT = ["--warmup_iters=0", "--eval_iters=1", "--device=cpu", "--dtype=float32", "--compile=False"]
SMALL = ["--n_layer=1", "--n_head=2", "--n_embd=16", "--block_size=16", "--gradient_accumulation_steps=2"]
SCRIPTS = {"train.py": train, "sample.py": sample, "evaluate.py": evaluate, "compare.py": compare}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    """Less those that install, or that run these tests: .ci/run does both."""
    lines = [
        part for block in blocks(page, "sh") for line in block.splitlines() for part in line.split(" && ")
    ]
    words = [shlex.split(line, comments=True) for line in lines]
    return [own for own in words if own and own[0] not in ("python3", ".", "pip", "pytest")]


def store_a_short_suite(folder, task):
    """The task's own file, with two rivals, one trial and a few steps."""
    text = (ROOT / f"experiments/suite/{task}.py").read_text(encoding="utf-8")
    text += "\nkeys |= dict(eval_iters=1, test_fraction=0, warmup_iters=0, device='cpu')\nbudgets, trials = [3e9], 1\n"
    (folder / f"{task}.py").write_text(
        text + "arms = {name: arms[name] for name in ('GPT', 'MTP')}\n", encoding="utf-8"
    )
    compare.main(["--suite", "--remake", f"--tasks={task}", "--out_dir=out-rivals"])


def flag(arguments, name, default=None):
    return next((word.partition("=")[2] for word in arguments if word.startswith(f"--{name}=")), default)


def shown_after(page, arguments):
    """The output that the page shows for a command, as lines."""
    pairs = re.findall(r"```sh\n([^`]*)```\s*```text\n([^`]*)```", page.read_text(encoding="utf-8"))
    return next(
        (out.splitlines() for sh, out in pairs if shlex.split(sh.splitlines()[-1])[2:] == arguments), []
    )


def check_training(arguments, steps, err, shown):
    config = Config(**read_overrides(Config, arguments))
    saved = newest_checkpoint(config.run_dir)
    assert saved.step == steps and list(column(config.run_dir, "val_loss"))[0] == 0  # resuming keeps the log
    assert saved.config.model_name == flag(arguments, "model", saved.config.model_name)
    if shown:  # its closing sentence, with other numbers
        assert re.sub(r"[\d.]+", "N", shown[-1]) == re.sub(r"[\d.]+", "N", err.splitlines()[-1])


def check_samples(arguments, out):
    template = flag(arguments, "template") or f"{flag(arguments, 'start')}___{flag(arguments, 'goal')}"
    before, after = map(re.escape, template.split("___"))
    middles = re.findall(f"{before}(.*?){after}\n-----", out, re.DOTALL)
    assert len(middles) >= int(flag(arguments, "num_samples", 1))
    assert {len(middle) for middle in middles} == {
        int(flag(arguments, "length"))
    }  # its tokens are characters


def check_scores(arguments, out):
    """They are those that training gives the same weights on the whole split."""
    best = read_pointer(Path(flag(arguments, "checkpoint")), "best_ckpt")
    scoring = ["--dataset=data/shakespeare_char", "--eval_only", *SHORT, "--eval_iters=0"]
    expected = train.main([f"--init_from={best}", *scoring])
    assert float(re.search(r"^loss +(\S+)$", out, re.MULTILINE)[1]) == pytest.approx(
        expected["val_loss"], abs=1e-4
    )


def check_verdicts(arguments, out):
    rows = [line for line in out.splitlines() if line.startswith(f"| {Path(flag(arguments, 'model')).name} ")]
    rivals = [re.findall(r"\| (\w+) +\| [-+].*?\| (?:better|worse|undecided)", row) for row in rows]
    assert rivals == [["GPT"], ["MTP"]], out


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_its_commands_do_what_it_says(page, tmp_path, monkeypatch, tiny_suite, capsys):
    pytest.importorskip("scipy")
    monkeypatch.chdir(tmp_path)
    letters = "ROMEO: My lord, I will go with the king, and die. Come, good sir, to me!\n"
    (tmp_path / "input.txt").write_text(letters * 100)  # in place of the download
    recipes.run_recipe("shakespeare_char", ["--input=input.txt", "--out=data/shakespeare_char"])
    for code in blocks(ROOT / page, "python"):  # each names its file in its first line
        (tmp_path / code.split()[1]).write_text(code)

    assert len(commands(ROOT / page)) >= 3
    for steps, (program, script, *arguments) in enumerate(commands(ROOT / page), start=2):
        shorter = [*SHORT, f"--max_iters={steps}"]  # more each time, so that a resumed run has work to do
        if program == "torchrun":
            places = [f"--dataset={tmp_path / 'input.txt'}", f"--out_dir={tmp_path / 'ranks'}"]
            finish(start(*arguments, *shorter, *SMALL, *places, ranks=2))
            assert newest_checkpoint(tmp_path / "ranks").step == steps
            continue
        if "--suite" in arguments:
            store_a_short_suite(tiny_suite, flag(arguments, "tasks"))
        capsys.readouterr()
        SCRIPTS[script].main(arguments + shorter * (script == "train.py"))
        out, err = capsys.readouterr()
        if script == "train.py":
            check_training(arguments, steps, err, shown_after(ROOT / page, arguments))
        else:
            checks = {"sample.py": check_samples, "evaluate.py": check_scores, "compare.py": check_verdicts}
            checks[script](arguments, out)


@pytest.mark.slow
@pytest.mark.parametrize("shell", ["bash --norc --noediting", "zsh -f"])
def test_every_command_can_be_pasted(shell, tmp_path):
    """An interactive shell expands more than a script does. Each program here only prints its arguments."""
    if not shutil.which(shell.split()[0]):
        pytest.skip("that shell is not installed")
    pasted = "".join(block for page in PAGES for block in blocks(page, "sh") if not block.startswith("#!"))
    words = shlex.split(pasted.replace("\\\n", "").replace(". .venv/bin/activate", ""))
    programs = "python python3 pip pytest torchrun nanobst curl awk mkdir sh".split()  # noqa: SIM905
    stubs = "".join(f"{name}() {{ printf '%s\\0' {name} \"$@\" >> words; }}\n" for name in programs)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/activate").touch()
    keys = dict(cwd=tmp_path, env={"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}, start_new_session=True)
    done = subprocess.run(
        [*shell.split(), "-i"], input=(stubs + pasted).encode(), capture_output=True, **keys
    )
    assert (tmp_path / "words").read_text().split("\0")[:-1] == [x for x in words if x != "&&"], done.stderr


def anchors(page):
    headings = re.findall(
        r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL), re.MULTILINE
    )
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^) ]+)\)", page.read_text(encoding="utf-8")):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_every_public_name_can_be_imported():
    table = (ROOT / "docs/extending.md").read_text(encoding="utf-8").partition("## What is public")[2]
    rows = re.findall(r"^\| (`nanobst.*?) \| (.*) \|$", table, re.MULTILINE)
    assert len(rows) > 5
    for modules, names in rows:
        for module in re.findall(r"`(.*?)`", modules):
            for name in re.findall(r"`(.*?)`", names):
                assert hasattr(importlib.import_module(module), name), f"{module}.{name}"
