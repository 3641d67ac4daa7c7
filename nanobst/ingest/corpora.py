"""From a dataset's paths to its sources of data, of which raw files are prepared on first use."""

import difflib
import glob
import os
from dataclasses import dataclass, field
from pathlib import Path

from nanobst.config import Config
from nanobst.data import prepared
from nanobst.data.corpus import Corpus
from nanobst.data.prepared import Part
from nanobst.data.sides import Shares
from nanobst.data.spelling import BUILT_IN, absolute
from nanobst.errors import UserError
from nanobst.ingest import finding, recipes, tokenizing
from nanobst.ingest.raw_file import RawFile, common_layout, how_files_are_read
from nanobst.tasks import task
from nanobst.tokenizer.kinds import Tokenizer, tokenizer_from_state


@dataclass
class RawCorpus(Corpus):
    raw: tokenizing.RawSplits = field(default_factory=dict)

    @property
    def raw_files(self) -> list[RawFile]:
        return [file for files in self.raw.values() for file in files]

    @property
    def layout(self) -> str:
        return common_layout(self.raw_files) if self.raw else super().layout

    @property
    def has_chats(self) -> bool:
        return any(file.has_chats for file in self.raw_files) or super().has_chats

    def readings(self) -> list[str]:
        return how_files_are_read(self.raw)

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        for lines in task.LINE_FORMATS if self.raw else ():
            if (self.layout == lines.layout) != (tokenizer.kind == lines.tokenizer_kind):
                raise UserError(
                    f"{self.name} does not suit the {tokenizer.name} tokenizer; {lines.noun}s mix with no text"
                )

    def open(self, tokenizer: Tokenizer, shares: Shares) -> dict[str, Part]:
        if not self.raw:
            return super().open(tokenizer, shares)
        paths = [absolute(path) for path in self.paths]
        folder = tokenizing.cached_folder(self.raw, paths, tokenizer, shares.unless_in(self.raw))
        return prepared.open_parts(folder, prepared.read_meta(folder), tokenizer.plain_size)


def corpora_in(paths: list[str], weight: float | None, config: Config, role: str) -> list[Corpus]:
    """Each prepared folder among the paths, and all the other files as one more source."""
    paths = [_located(path) for path in paths]
    folders = [path for path in paths if prepared.is_ours(Path(path))]
    if folders and len(paths) > 1 and weight is not None:
        raise UserError(f"{folders[0]} is a prepared folder; give it a weight of its own")
    corpora = [Corpus([path], weight, folder=Path(path)) for path in folders]
    if paths := [path for path in paths if path not in folders]:
        files, skipped = finding.find_files(paths)
        if not finding.token_files_among(files):
            files = finding.without_wrapping(files, skipped)
        if tokens := finding.token_files_among(files):
            return [
                *corpora,
                Corpus(paths, weight, tokens=finding.grouped(tokens, role), eos_id=config.eos_id),
            ]
        options = config.text_field, config.encoding, paths, config.prompt_template
        corpora.append(
            RawCorpus(paths, weight, raw=finding.grouped(finding.raw_files(files, skipped, *options), role))
        )
    return corpora


def tokenizer_from_text(name: str, corpora: list[Corpus]) -> Tokenizer:
    files = [file for corpus in corpora if isinstance(corpus, RawCorpus) for file in corpus.raw_files]
    sources = [[absolute(path) for path in corpus.paths] for corpus in corpora]
    return tokenizer_from_state(tokenizing.cached_tokenizer(name, files, sources))


def _located(path: str) -> str:
    """A path that exists is itself; else it is a name under data/, or a glob."""
    literal = Path(os.path.expanduser(path))
    if path in BUILT_IN:
        raise UserError(
            f"the generated rows of {path} mix with no other data; use --dataset={path} by itself"
        )
    if (literal / "prepare.py").is_file() and literal.absolute().parent.name == "data":
        for lines in task.LINE_FORMATS:
            if any(literal.glob(lines.files)):
                return os.path.join(glob.escape(str(literal)), lines.files)
        if not recipes.is_ready(literal):  # its script is not the data
            return str(recipes.find_named(literal.name) or literal)
    elif not os.path.exists(literal) and absolute(path) == path and not any(c in path for c in "*?["):
        if len(path) < 200 and not literal.is_absolute() and (named := recipes.find_named(path)):
            return str(named)
        near = difflib.get_close_matches(path, [*recipes.RECIPES, *BUILT_IN], 1, 0.75)
        hint = f"did you mean {near[0]}?" if near else "give a file, a folder, a glob or a name under data/"
        raise UserError(f"there is no dataset {path}; {hint}")
    return str(literal)
