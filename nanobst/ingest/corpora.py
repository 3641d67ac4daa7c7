"""The sources of data that are no prepared folder: token files, and raw files, which are prepared into the cache."""

import glob
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanobst.config import Config
from nanobst.data import prepared
from nanobst.data.answers import document_opening
from nanobst.data.corpus import Corpus
from nanobst.data.dataset_keys import BUILT_IN, absolute
from nanobst.data.holdout import Fractions
from nanobst.data.prepared import Part, TokenStream
from nanobst.disk_cache import cache_root, digest, locked, remembered
from nanobst.errors import UserError, say, warn
from nanobst.ingest import finding, recipes, token_files, writing
from nanobst.ingest.raw_file import RawFile, common_layout
from nanobst.ingest.text_files import refuse_failed_download
from nanobst.tasks.stargraph import GRAPH_FILES
from nanobst.tokenizer import kinds
from nanobst.tokenizer.base import Tokenizer, is_made_from_text
from nanobst.tokenizer.model_files import read_meta_pkl

CACHE_VERSION = 3  # raise it when the same input would give another folder: it renews the cache
GPT2_SIZES = range(50257, 50305)  # nanoGPT pads the vocabulary


@dataclass
class TokenCorpus(Corpus):
    files: dict[str, list[Path]]
    eos_id: int  # the key of that name, which says where documents end

    def stored_parts(self, tokenizer: Tokenizer) -> dict[str, Part]:
        flat_type, parts = token_files.id_type((self.tokenizer or tokenizer).plain_size), {}
        eos_id = tokenizer.eos_id if self.eos_id < 0 else self.eos_id
        meta = {"opening": tokenizer.bos_ids} if document_opening(tokenizer) else {}
        for split, paths in self.files.items():
            files = [token_files.open_token_file(path, flat_type) for path in paths]
            tokens = TokenStream(files, tokenizer.plain_size)
            parts[split] = Part(tokens, token_files.documents_in(tokens, tokenizer, eos_id), meta)
        return parts


@dataclass
class RawCorpus(Corpus):
    files: writing.RawSplits

    @property
    def all_files(self) -> list[RawFile]:
        return [file for own in self.files.values() for file in own]

    def open(self, tokenizer: Tokenizer, fractions: Fractions) -> dict[str, Part]:
        """Of several ranks, one prepares and the others wait."""
        if (self.layout == "graphs") != (tokenizer.kind == "stargraph"):
            raise UserError(f"{self.name} does not suit the {tokenizer.name} tokenizer; give other data")
        fractions, stamp = fractions.unless_in(self.files), _stamp(self.all_files)
        made_with = tokenizer.identity(), tokenizer.conventions_identity(), vars(fractions)
        folder = cache_root() / "prepared" / digest(self.cache_key(), *made_with)

        def cached() -> dict[str, Part]:
            with suppress(OSError, UserError):  # missing or damaged: make it again
                if (meta := prepared.read_meta(folder))["input"] == stamp:
                    return prepared.open_parts(folder, meta, tokenizer.plain_size)
            return {}

        if parts := cached():
            return parts
        with locked(folder):
            if not cached():
                writing.prepare(self.files, folder, tokenizer, fractions, stamp)
            return prepared.open_parts(folder, prepared.read_meta(folder), tokenizer.plain_size)

    def cache_key(self) -> list[Any]:
        """Runs that read the same paths in other ways do not evict each other's cache."""
        choices = [(f.encoding, f.choice) for f in self.all_files]
        ways = {(encoding, *((c.template, *c.used) if c else ())) for encoding, c in choices}
        first_names = {split: own[0].path.name for split, own in self.files.items()}
        return [list(map(absolute, self.paths)), first_names, sorted(ways)]


def _stamp(files: Iterable[RawFile]) -> str:
    """Changes when a file does. ctime cannot be set back, as a copy can do with mtime."""
    stats = [(file, file.path.stat()) for file in files]
    return digest(CACHE_VERSION, [(repr(f), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in stats])


def corpora_in(paths: list[str], weight: float | None, config: Config, role: str) -> list[Corpus]:
    """Each prepared folder among the paths, and all the other files as one more source."""
    paths = [_located(path) for path in paths]
    folders = [path for path in paths if prepared.is_prepared(Path(path))]
    if folders and len(paths) > 1 and weight is not None:
        raise UserError(f"{folders[0]} is a prepared folder; give it a weight of its own")
    corpora = [Corpus([path], weight, prepared.read_meta(Path(path))) for path in folders]
    if not (paths := [path for path in paths if path not in folders]):
        return corpora
    found, skipped = finding.find_files(paths)
    if tokens := finding.token_files_among(found):
        files = finding.by_split(tokens, role)
        return [*corpora, TokenCorpus(paths, weight, _meta_beside(files["train"][0]), files, config.eos_id)]
    raw = finding.raw_files(found, skipped, paths[0], config, role)
    everything = [file for own in raw.values() for file in own]
    meta = {"layout": common_layout(everything), "has_chats": any(file.has_chats for file in everything)}
    return [*corpora, RawCorpus(paths, weight, meta, raw)]


def _located(path: str) -> str:
    """A path that exists is itself; else it is a name under data/, or a glob."""
    literal = Path(os.path.expanduser(path))
    if path in BUILT_IN:
        raise UserError(f"generated rows mix with no other data; use --dataset={path} by itself")
    if (literal / "prepare.py").is_file() and literal.absolute().parent.name == "data":
        if any(literal.glob(GRAPH_FILES)):
            return os.path.join(glob.escape(str(literal)), GRAPH_FILES)
        if not recipes.is_ready(literal):  # its script is not the data
            return str(recipes.find_named(literal.name) or literal)
    elif not os.path.exists(literal) and not any(c in path for c in "*?["):
        if len(path) < 200 and not literal.is_absolute() and (named := recipes.find_named(path)):
            return str(named)
        raise UserError(f"there is no dataset {path}; give a path or one of {', '.join(recipes.RECIPES)}")
    return str(literal)


def _meta_beside(path: Path) -> dict[str, Any]:
    """What our meta.json, or nanoGPT's meta.pkl, says of a token file's vocabulary."""
    if prepared.is_prepared(path.parent):
        return {"layout": "text", "tokenizer": prepared.read_meta(path.parent)["tokenizer"]}
    theirs = read_meta_pkl(path.parent / "meta.pkl") if (path.parent / "meta.pkl").is_file() else {}
    meta, itos = {"layout": "text", "vocab_size": theirs.get("vocab_size")}, theirs.get("itos") or {}
    try:
        chars = [itos[token] for token in range(len(itos))]
    except (KeyError, TypeError):
        raise UserError(f"the itos in {path.parent / 'meta.pkl'} has gaps; number it from 0") from None
    if chars and all(isinstance(char, str) and len(char) == 1 for char in chars):
        meta["tokenizer"] = kinds.CharTokenizer("".join(chars)).state()
    elif chars:  # words, which we know only by their ids
        meta["vocab_size"] = meta["vocab_size"] or len(chars)
    return meta


def new_tokenizer(corpora: list[Corpus], config: Config) -> Tokenizer:
    """For a new run, if the data does not bring the tokenizer that the config names."""
    name, raw = config.tokenizer, [corpus for corpus in corpora if isinstance(corpus, RawCorpus)]
    tokenized = [corpus for corpus in corpora if not isinstance(corpus, RawCorpus)]
    if corpora[0].layout == "graphs":
        return kinds.StarGraphTokenizer(config.stargraph_max_nodes)
    if not is_made_from_text(name):
        return kinds.load_tokenizer(name)
    if tokenized and name == "auto" and isinstance(tokenized[0], TokenCorpus):
        return _presumed_tokenizer(tokenized[0], config)
    if tokenized:
        raise UserError(f"{tokenized[0].name} holds the ids of a tokenizer, not {name}; drop --tokenizer")
    name, files = "char" if name == "auto" else name, [file for corpus in raw for file in corpus.all_files]
    key = f"tokenizers/made-{digest(name, [corpus.cache_key() for corpus in raw])}.json"
    state = remembered(key, lambda: writing.learn_tokenizer(name, files).state(), _stamp(files))
    return kinds.tokenizer_from_state(state)


def _presumed_tokenizer(corpus: TokenCorpus, config: Config) -> Tokenizer:
    """Token files that name no tokenizer are GPT-2's, as in nanoGPT, unless a size or a header says no."""
    refuse_failed_download(first := corpus.files["train"][0])  # before a download of our own
    stated = corpus.meta.get("vocab_size")
    size, eos_id = stated if isinstance(stated, int) else config.vocab_size, config.eos_id
    if token_files.shard_header(first)[0] == token_files.LLAMA3_MAGIC:
        return kinds.IdsTokenizer(size or 128256, eos_id if eos_id >= 0 else 128000)
    if size and size not in GPT2_SIZES:
        return kinds.IdsTokenizer(size, eos_id)
    try:
        tokenizer = kinds.load_tokenizer("gpt2")
    except UserError as error:
        warn(f"samples will be ids, not text: {error}")
        return kinds.IdsTokenizer(50257, 50256)
    say(f"{corpus.name} names no tokenizer, so its ids are taken to be GPT-2's")
    return tokenizer
