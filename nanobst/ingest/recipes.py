"""The named datasets under data/, and the command line that their scripts share with data/prepare.py."""

import argparse
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from nanobst.atomic import PARTIAL, publish, remove
from nanobst.data import describing, prepared
from nanobst.data.sides import Shares
from nanobst.data.spelling import parse
from nanobst.data.token_files import id_type, open_token_file
from nanobst.disk_cache import cache_root, locked
from nanobst.errors import UserError, say
from nanobst.ingest import finding, tokenizing
from nanobst.ingest.downloads import Remote, download, hub_files
from nanobst.ingest.raw_file import RawFile, common_layout, how_files_are_read
from nanobst.ingest.split_names import meant_for, split_in_name
from nanobst.paths import checkout_root
from nanobst.tasks import task

SHAKESPEARE = Remote(
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    size=1_115_394,
    sha256="86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)


@dataclass(frozen=True)
class Recipe:
    tokenizer: str
    remotes: Callable[[], list[Remote]]
    val_fraction: float = 0.1  # unless a file's name says that it is for validation
    small: bool = False  # prepares itself on first use
    test_fraction: float = 0.0


RECIPES = {
    "shakespeare_char": Recipe("char", lambda: [SHAKESPEARE], small=True),
    "shakespeare_suite": Recipe("char", lambda: [SHAKESPEARE], 0.05, small=True, test_fraction=0.05),
    "shakespeare": Recipe("gpt2", lambda: [SHAKESPEARE], small=True),
    "tinystories": Recipe("bpe:1000", lambda: hub_files("roneneldan/TinyStories", "", "TinyStories-*.txt")),
    "openwebtext": Recipe(
        "gpt2", lambda: hub_files("Skylion007/openwebtext", "plain_text", "*.parquet"), 5e-4
    ),
    "fineweb": Recipe("gpt2", lambda: hub_files("kjj0/fineweb10B-gpt2", "", "fineweb_*.bin"), 1e-3),
}


class PrepareParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")


def default_folder(name: str) -> Path:
    """Beside the script in a checkout. An installed package, or a read-only checkout, uses the cache."""
    beside = checkout_root() / "data" / name
    installed = checkout_root().name == "_scripts"
    return cache_root() / "data" / name if installed or not os.access(beside, os.W_OK) else beside


def command(name: str) -> str:
    script = checkout_root() / "data" / name / "prepare.py"
    return f"python {script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script}"


def text_parser(
    description: str | None, tokenizer: str = "char", val_fraction: float = 0.1, test_fraction: float = 0.0
) -> PrepareParser:
    parser = PrepareParser(description=description, allow_abbrev=False)
    add = parser.add_argument
    add("--tokenizer", default=tokenizer, help=f"char, byte, gpt2, bpe:N, a tokenizer.json... ({tokenizer})")
    add("--val_fraction", type=float, default=val_fraction, help=f"share for validation ({val_fraction})")
    add("--test_fraction", type=float, default=test_fraction, help=f"share for the test ({test_fraction:g})")
    add("--val_dataset", default="", help="validation files; replaces val_fraction")
    add("--test_dataset", default="", help="test files; replaces test_fraction")
    add("--text_field", default="", help="the field with the text or the chats, or PROMPT,ANSWER")
    add("--prompt_template", default="", help="makes each row's prompt, as in '{context} Q: {question} A:'")
    add("--encoding", default="", help="of files that are neither UTF-8 nor marked by a BOM")
    for name, default, meaning in (option for lines in task.LINE_FORMATS for option in lines.options):
        add(f"--{name}", type=int, default=default, help=f"{meaning} ({default})")
    add("--overwrite", action="store_true", help="replace token files that another tool made")
    return parser


def prepare_paths(paths: list[str], out: Path, options: argparse.Namespace) -> None:
    """Prepare raw files into `out`, with the options of `text_parser`."""
    out = Path(os.path.abspath(out.expanduser()))
    val, test = options.val_fraction, options.test_fraction
    if not (val >= 0 and test >= 0 and val + test < 1):
        raise UserError(
            "val_fraction and test_fraction are shares; make them 0 or more, and under 1 together"
        )
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file; --out takes a folder")
    foreign = [name for name in prepared.FILE_NAMES if (out / name).exists() and not prepared.is_ours(out)]
    if foreign and not options.overwrite:
        raise UserError(
            f"{out / foreign[0]} was not made by nanoBST; choose another --out, or pass --overwrite"
        )

    def raw(paths: list[str]) -> list[RawFile]:
        files, skipped = finding.find_files(paths)
        files = finding.without_wrapping(files, skipped)
        return finding.raw_files(
            files, skipped, options.text_field, options.encoding, paths, options.prompt_template
        )

    files = finding.grouped(raw(paths), "train")
    for split, value in ("val", options.val_dataset), ("test", options.test_dataset):
        if value:
            files[split] = meant_for(split, raw([path for paths, _ in parse(value) for path in paths]))
    everything = [file for split in files.values() for file in split]
    for line in how_files_are_read(files):
        say(line)
    common_layout(everything)  # refuses a mix of kinds before any slow work
    if lines := everything[0].line_format:
        tokenizer = lines.tokenizer(options)
    else:
        tokenizer = tokenizing.make_tokenizer(options.tokenizer, everything)
    with locked(out / "meta.json"):
        tokenizing.prepare(files, out, tokenizer, Shares(val, test).unless_in(files))
    meta = prepared.read_meta(out)
    for line in describing.what_preparing_found(meta):
        say(line)
    counts = ", ".join(f"{split} {facts['tokens']:,}" for split, facts in meta["splits"].items())
    say(f"{out}: tokens in {counts}; vocabulary {tokenizer.vocab_size:,}")


def run_recipe(name: str, argv: list[str], description: str | None = None) -> None:
    recipe = RECIPES[name]
    parser = text_parser(description, recipe.tokenizer, recipe.val_fraction, recipe.test_fraction)
    parser.add_argument("--input", nargs="+", help="a local copy to use instead of downloading")
    parser.add_argument("--out", type=Path, default=default_folder(name), help="the folder to write")
    parser.add_argument("--shards", type=int, default=0, help="download only this many training files")
    options = parser.parse_args(argv)
    out = options.out.expanduser()
    with locked(out / "download"):
        paths = options.input or [
            str(download(r, out / ".downloads")) for r in _remotes(recipe, options.shards)
        ]
        if shards := finding.token_files_among(finding.find_files(paths)[0]):
            if options.tokenizer != recipe.tokenizer:
                raise UserError(f"these files hold {recipe.tokenizer} tokens already; drop --tokenizer")
            _install_shards(shards, out)
        else:
            prepare_paths(paths, out, options)


def _remotes(recipe: Recipe, shards: int) -> list[Remote]:
    remotes = recipe.remotes()
    held_out = [remote for remote in remotes if split_in_name(Path(remote.name)) == "val"]
    return [remote for remote in remotes if remote not in held_out][: max(shards, 0) or None] + held_out


def _install_shards(shards: list[Path], out: Path) -> None:
    """Token files need no preparing. They appear in out/shards all at once, as hard links where possible."""
    staging = out / PARTIAL
    remove(staging)
    staging.mkdir()
    total = sum(open_token_file(path, id_type(50257)).count for path in shards)
    for path in shards:
        try:
            os.link(path, staging / path.name)
        except OSError:
            shutil.copyfile(path, staging / path.name)
    publish(staging, out / "shards")
    for name in prepared.FILE_NAMES if prepared.is_ours(out) else ():  # or an earlier preparation would win
        remove(out / name)
    say(f"{out}: {total:,} tokens in {len(shards)} files")


def find_named(name: str) -> Path | None:
    """The folder of a dataset under data/, if `name` is one. A small one is prepared if need be."""
    folders = [root / "data" / name for root in (Path.cwd(), checkout_root(), cache_root())]
    for folder in folders:
        if is_ready(folder):
            return folder
    if name in RECIPES and RECIPES[name].small:
        with locked(folders[-1]):
            if not is_ready(folders[-1]):
                run_recipe(name, ["--out", str(folders[-1])])
        return folders[-1]
    if name not in RECIPES and (folders[0] / "prepare.py").is_file():
        raise UserError(f"the dataset {name} is not prepared yet; run python data/{name}/prepare.py")
    if name in RECIPES or (folders[1] / "prepare.py").is_file():
        raise UserError(f"the dataset {name} is not prepared yet; run {command(name)}")
    return None


def is_ready(folder: Path) -> bool:
    """A folder with a script is ready once it has training tokens. Any other just needs some content."""
    if not folder.is_dir():
        return folder.is_file()
    if folder.name in RECIPES or (folder / "prepare.py").exists():
        files = [*folder.glob("*.bin"), *folder.glob("*.npy")]
        return (folder / "shards").is_dir() or any(split_in_name(f) in ("train", None) for f in files)
    return any(not path.name.startswith(".") for path in folder.iterdir())
