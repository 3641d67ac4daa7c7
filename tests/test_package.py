"""Build the wheel, install it away from the checkout, and use it from an empty folder."""

import graphlib
import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from tiny_checkpoints import QUICK_RUN, TEXT

ROOT = Path(__file__).resolve().parents[1]
TINY = [*QUICK_RUN, "--n_layer=1", "--n_head=2", "--n_embd=16", "--max_iters=2"]
SOURCES = [
    f"{folder}/**/*.py"
    for folder in ("benchmarks", "config", "data", "examples", "experiments", "nanobst", "tasks")
]

pytestmark = pytest.mark.skipif(os.name != "posix", reason="written for a POSIX virtual environment")


def run(*command, cwd, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def install(folder, *what):
    """Into a new environment that borrows torch and the rest from this one. Gives its site-packages."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(folder / "bin/python", "-m", "pip", "install", *offline, *what, cwd=folder)
    return packages


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, with a prepared dataset in it, so that building leaves nothing in ours."""
    pytest.importorskip("pip")
    copy = tmp_path_factory.mktemp("source")
    for pattern in ("*.py", "*.md", "*.toml", "LICENSE", *SOURCES):
        for path in ROOT.glob(pattern):
            (copy / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy / path.relative_to(ROOT))
    (copy / "data/shakespeare_char/train.bin").write_bytes(b"\0\0")
    return copy


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # an sdist, then the wheel from that
    return next(source.glob("dist/*.whl"))


def test_the_wheel_has_one_top_level_name_and_no_data(wheel):
    names = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    assert all(name.startswith("nanobst/") and name.endswith(".py") for name in names)
    shipped = [*ROOT.glob("*.py"), *ROOT.glob("config/*.py"), *ROOT.glob("data/**/prepare.py")]
    assert {f"nanobst/_scripts/{path.relative_to(ROOT)}" for path in shipped} <= set(names)


@pytest.mark.slow
def test_every_command_works_from_an_empty_folder(wheel, tmp_path):
    packages = install(tmp_path / "env", wheel)
    before = set(packages.rglob("*"))
    python, nanobst, work = tmp_path / "env/bin/python", tmp_path / "env/bin/nanobst", tmp_path / "work"
    work.mkdir()
    (work / "cats.txt").write_text(TEXT)

    run(nanobst, "prepare", "cats.txt", "--out=cats", "--tokenizer=char", cwd=work)
    run(nanobst, "train", "--dataset=cats", "--block_size=16", *TINY, cwd=work)
    run(nanobst, "convert", "out", "--to=single", "--out=cats.pt", cwd=work)
    flags = ["--checkpoint=cats.pt", "--start=The", "--num_samples=1", "--max_new_tokens=5", "--json"]
    assert json.loads(run(nanobst, "sample", *flags, cwd=work).stdout)["prompt"] == "The"

    torchrun = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    shipped = ["config/stargraph_cpu.py", "--out_dir=graphs", *TINY]
    run(*torchrun, "--nproc_per_node=2", "-m", "nanobst", "train", *shipped, cwd=work)
    assert json.loads((work / "graphs/config.json").read_text())["dataset"] == "stargraph"
    run(python, "-m", "nanobst", "report", "out", "graphs", cwd=work)
    assert (work / "report.png").read_bytes().startswith(b"\x89PNG")

    own = ["--model=examples/token_order.py", "--dataset=tasks/reverse.py", "--block_size=32"]
    run(nanobst, "compare", *own, *TINY, "--seeds=1", "--out_dir=grid", cwd=work)
    [folder] = work.glob("grid/*seed=1")
    scored = run(nanobst, "score", f"--checkpoint={folder}", own[0], "--max_rows=3", "--json", cwd=work)
    assert json.loads(scored.stdout)["rows"] == 3

    assert run(nanobst, "trian", cwd=work, status=1).stderr.count("\n") == 1
    assert set(packages.rglob("*")) == before


@pytest.mark.slow
def test_an_editable_install_runs_the_checkout(source, tmp_path):
    install(tmp_path, "--editable", source)
    code = "from nanobst.paths import checkout_root as r; from importlib.util import find_spec as f"
    printed = run(tmp_path / "bin/python", "-c", f"{code}; print(r(), f('model_gpt'))", cwd=tmp_path).stdout
    assert printed.split() == [str(source.resolve()), "None"]


def test_no_files_import_each_other_in_a_circle():
    graph = pytest.importorskip("grimp").build_graph(
        "nanobst", exclude_type_checking_imports=True, cache_dir=None
    )
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 50  # a circle raises CycleError
