"""The named datasets under data/, and the command line that their scripts share with data/prepare.py."""

import argparse
import fnmatch
import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import torch

from nanobst.atomic import PARTIAL, publish, remove
from nanobst.data import prepared
from nanobst.data.dataset_keys import parse
from nanobst.data.holdout import Fractions
from nanobst.disk_cache import cache_root, locked
from nanobst.errors import UserError, first_line, require, say
from nanobst.ingest import finding, writing
from nanobst.ingest.finding import split_in_name
from nanobst.ingest.raw_file import common_layout
from nanobst.ingest.token_files import id_type, open_token_file
from nanobst.paths import checkout_root
from nanobst.tokenizer.base import Tokenizer, is_made_from_text
from nanobst.tokenizer.kinds import StarGraphTokenizer, load_tokenizer

SHAKESPEARE_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


@dataclass(frozen=True)
class Recipe:
    tokenizer: str
    repository: str = ""  # on the Hugging Face hub; with none it is Tiny Shakespeare, prepared on first use
    pattern: str = ""  # of the repository's files
    val_fraction: float = 0.1  # unless a file's name says that it is for validation
    test_fraction: float = 0.0


RECIPES = {
    "shakespeare_char": Recipe("char"),
    "shakespeare_suite": Recipe("char", val_fraction=0.05, test_fraction=0.05),
    "shakespeare": Recipe("gpt2"),
    "tinystories": Recipe("bpe:1000", "roneneldan/TinyStories", "TinyStories-*.txt"),
    "openwebtext": Recipe("gpt2", "Skylion007/openwebtext", "plain_text/*.parquet", val_fraction=5e-4),
    "fineweb": Recipe("gpt2", "kjj0/fineweb10B-gpt2", "fineweb_*.bin", val_fraction=1e-3),
}


class PrepareParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")


def default_folder(name: str) -> Path:
    """Beside the script in a checkout. An installed package, or a read-only checkout, uses the cache."""
    beside = checkout_root() / "data" / name
    installed = checkout_root().name == "_scripts"
    return cache_root() / "data" / name if installed or not os.access(beside, os.W_OK) else beside


def text_parser(description: str | None) -> PrepareParser:
    parser = PrepareParser(description=description, allow_abbrev=False)
    add = parser.add_argument
    add("--tokenizer", default="char", help="char, byte, gpt2, bpe:N, a tokenizer.json... (%(default)s)")
    add("--val_fraction", type=float, default=0.1, help="share for validation (%(default)g)")
    add("--test_fraction", type=float, default=0.0, help="share for the test (%(default)g)")
    add("--val_dataset", default="", help="validation files; replaces val_fraction")
    add("--test_dataset", default="", help="test files; replaces test_fraction")
    add("--text_field", default="", help="the field with the text or the chats, or PROMPT,ANSWER")
    add("--prompt_template", default="", help="makes each row's prompt, as in '{context} Q: {question} A:'")
    add("--encoding", default="", help="of files that are neither UTF-8 nor marked by a BOM")
    add("--stargraph_max_nodes", type=int, default=50, help="node labels in star-graph files (50)")
    add("--overwrite", action="store_true", help="replace token files that another tool made")
    return parser


def prepare_paths(paths: list[str], out: Path, options: argparse.Namespace) -> None:
    """Prepare raw files into `out`, with the options of `text_parser`."""
    out = Path(os.path.abspath(out.expanduser()))
    val, test = options.val_fraction, options.test_fraction
    if not (val >= 0 and test >= 0 and val + test < 1):
        raise UserError("make val_fraction and test_fraction 0 or more, and under 1 together")
    foreign = [name for name in writing.FILE_NAMES if (out / name).exists() and not prepared.is_prepared(out)]
    if foreign and not options.overwrite:
        raise UserError(f"{out / foreign[0]} is another tool's; choose another --out, or pass --overwrite")

    def raw(paths: list[str], role: str) -> writing.RawSplits:
        return finding.raw_files(*finding.find_files(paths), paths[0], options, role)

    files = raw(paths, "train")
    for split, value in ("val", options.val_dataset), ("test", options.test_dataset):
        if value:
            files[split] = raw([path for paths, _ in parse(value) for path in paths], split)["train"]
    everything = [file for own in files.values() for file in own]
    say("\n".join(writing.how_files_are_read(files)))
    tokenizer: Tokenizer
    if common_layout(everything) == "graphs":
        tokenizer = StarGraphTokenizer(options.stargraph_max_nodes)
    elif is_made_from_text(options.tokenizer):
        tokenizer = writing.learn_tokenizer(options.tokenizer, everything)
    else:
        tokenizer = load_tokenizer(options.tokenizer)
    with locked(out / "meta.json"):
        writing.prepare(files, out, tokenizer, Fractions(val, test).unless_in(files))
    meta = prepared.read_meta(out)
    for line in prepared.omissions(meta):
        say(line)
    counts = ", ".join(f"{split} {facts['tokens']:,}" for split, facts in meta["splits"].items())
    say(f"{out}: tokens in {counts}; vocabulary {tokenizer.vocab_size:,}")


def run_recipe(name: str, argv: list[str], description: str | None = None) -> None:
    recipe = RECIPES[name]
    parser = text_parser(description)
    parser.set_defaults(**vars(recipe))
    parser.add_argument("--input", nargs="+", help="a local copy to use instead of downloading")
    parser.add_argument("--out", type=Path, default=default_folder(name), help="the folder to write")
    parser.add_argument("--shards", type=int, default=0, help="download only this many training files")
    options = parser.parse_args(argv)
    out = options.out.expanduser()
    with locked(out / "download"):
        paths = options.input or _download(recipe, out / ".downloads", options.shards)
        if shards := finding.token_files_among(finding.find_files(paths)[0]):
            if options.tokenizer != recipe.tokenizer:
                raise UserError(f"these files hold {recipe.tokenizer} tokens already; drop --tokenizer")
            _install_shards(shards, out)
        else:
            prepare_paths(paths, out, options)


def _download(recipe: Recipe, folder: Path, shards: int) -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if recipe.repository:
            return _from_the_hub(recipe, folder, shards)
        if not (path := folder / "input.txt").exists():
            say(f"downloading {SHAKESPEARE_URL}")
            torch.hub.download_url_to_file(SHAKESPEARE_URL, str(path), SHAKESPEARE_SHA256, progress=False)
        return [str(path)]
    except UserError:
        raise
    except Exception as error:  # the hub's HTTP client differs between its versions, and so do the errors
        first = error.__cause__ or error  # the hub's library words most failures alike
        status = getattr(getattr(first, "response", None), "status_code", None)
        cause = f"HTTP Error {status}" if status else first_line(first)
        fix = "log in with `hf auth login` or set HF_TOKEN" if status in (401, 403) else "try again"
        raise UserError(
            f"cannot download {recipe.repository or SHAKESPEARE_URL} ({cause}); {fix}, "
            "or give prepare.py a local copy as --input=PATH"
        ) from None


def _from_the_hub(recipe: Recipe, folder: Path, shards: int) -> list[str]:
    """The files of the newest commit, checked against the hashes that the hub lists."""
    hub, paths = require("huggingface_hub", "hub"), []
    info = hub.HfApi().dataset_info(recipe.repository, files_metadata=True, timeout=30)
    hashes = {file.rfilename: file.lfs.sha256 for file in info.siblings if file.lfs}
    if not (names := sorted(fnmatch.filter(hashes, recipe.pattern))):
        raise ValueError(f"it no longer has files like {recipe.pattern}")
    held_out = [name for name in names if split_in_name(Path(name)) == "val"]
    for name in [name for name in names if name not in held_out][: max(shards, 0) or None] + held_out:
        path = hub.hf_hub_download(
            recipe.repository, name, repo_type="dataset", revision=info.sha, local_dir=folder
        )
        with open(path, "rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if found != hashes[name]:
            os.remove(path)
            raise ValueError(f"the SHA-256 of {name} is not the expected one")
        paths.append(path)
    return paths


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
    for name in writing.FILE_NAMES if prepared.is_prepared(out) else ():  # or the earlier tokens would win
        remove(out / name)
    say(f"{out}: {total:,} tokens in {len(shards)} files")


def find_named(name: str) -> Path | None:
    """The folder of a dataset under data/, if `name` is one. A small one is prepared if need be."""
    folders = [root / "data" / name for root in (Path.cwd(), checkout_root(), cache_root())]
    for folder in folders:
        if is_ready(folder):
            return folder
    if name in RECIPES and not RECIPES[name].repository:
        with locked(folders[-1]):
            if not is_ready(folders[-1]):
                run_recipe(name, ["--out", str(folders[-1])])
        return folders[-1]
    scripts = [folder / "prepare.py" for folder in folders[:2] if (folder / "prepare.py").is_file()]
    if name in RECIPES or scripts:
        script = folders[1] / "prepare.py" if name in RECIPES else scripts[0]
        shown = script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script
        raise UserError(f"the dataset {name} is not prepared yet; run python {shown}")
    return None


def is_ready(folder: Path) -> bool:
    """A folder with a script is ready once it has training tokens. Any other just needs some content."""
    if not folder.is_dir():
        return folder.is_file()
    if folder.name in RECIPES or (folder / "prepare.py").exists():
        files = [*folder.glob("*.bin"), *folder.glob("*.npy")]
        return (folder / "shards").is_dir() or any(split_in_name(f) in ("train", None) for f in files)
    return any(not path.name.startswith(".") for path in folder.iterdir())
