"""The commands of the README and the tutorial run as they are written, only shorter; and the docs' links hold."""

import importlib
import re
import shlex

import pytest
from runs import ROOT, finish, start

import compare
import evaluate
import sample
import train
from nanobst.ingest import recipes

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


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_its_commands_run(page, tmp_path, monkeypatch, tiny_suite, capsys):
    pytest.importorskip("scipy")
    monkeypatch.chdir(tmp_path)
    letters = "ROMEO: My lord, I will go with the king, and die. Come, good sir, to me!\n"
    (tmp_path / "input.txt").write_text(letters * 100)  # in place of the download
    recipes.run_recipe("shakespeare_char", ["--input=input.txt", "--out=data/shakespeare_char"])
    for code in blocks(ROOT / page, "python"):  # each names its file in its first line
        (tmp_path / code.split()[1]).write_text(code)

    assert len(commands(ROOT / page)) > 3
    for steps, (program, script, *arguments) in enumerate(commands(ROOT / page), start=2):
        shorter = [*SHORT, f"--max_iters={steps}"]  # more each time, so that a resumed run has work to do
        if program == "torchrun":
            places = [f"--dataset={tmp_path / 'input.txt'}", f"--out_dir={tmp_path / 'ranks'}"]
            finish(start(*arguments, *shorter, *SMALL, *places, ranks=2))
            continue
        if "--suite" in arguments:
            [tasks] = [word for word in arguments if word.startswith("--tasks=")]
            store_a_short_suite(tiny_suite, tasks.removeprefix("--tasks="))
        capsys.readouterr()
        SCRIPTS[script].main(arguments + shorter * (script == "train.py"))
        assert capsys.readouterr().out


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
