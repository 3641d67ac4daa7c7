"""Where sample.py's prompt and goal come from: an argument, a file, or a default that suits the model."""

import codecs
from pathlib import Path

import numpy as np

from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.sampling_task import Decoding, is_stargraph
from nanobst.stargraph import StarGraphs
from nanobst.tokenizer import Tokenizer

MAX_PROMPT_BYTES = 16 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text_argument(value: str) -> str:
    """The value itself or, for FILE:path, what that file holds, with its line ends as \\n."""
    if not value.startswith("FILE:"):
        return value
    path = Path(value.removeprefix("FILE:")).expanduser()
    try:
        with path.open("rb") as file:
            data = file.read(MAX_PROMPT_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check the path after FILE:") from None
    if len(data) > MAX_PROMPT_BYTES:
        raise UserError(f"{path} is over 16 MiB, too long for a prompt; keep only the part that matters")
    try:
        text = data.decode(
            next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
        )
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def default_texts(tokenizer: Tokenizer, config: Config, decoding: Decoding) -> tuple[str, str]:
    """The prompt and the goal to use where the user gave none."""
    if is_stargraph(tokenizer):
        return _unseen_graph(tokenizer, config, decoding.seed), ""
    if tokenizer.prompt_prefix:  # the model knows how documents begin and end
        return "", ""
    try:  # one long text has no beginning, so start where a line does, as nanoGPT does
        line_end = "\n" if tokenizer.encode("\n") else ""
    except UserError:
        line_end = ""
    return ("", line_end) if decoding.reverse else (line_end, "")


def _unseen_graph(tokenizer: Tokenizer, config: Config, seed: int) -> str:
    graphs = StarGraphs(config, "val")
    if (graphs.context_length, graphs.labels + 4) != (config.context_length, tokenizer.eos_id):
        raise UserError("this model answers star graphs; give one, as in --start='3,1|3,2/3,2='")
    row = graphs.rows(np.array([seed % graphs.size])).tokens[0]
    return tokenizer.decode(row[: graphs.context_length + 1].tolist())
