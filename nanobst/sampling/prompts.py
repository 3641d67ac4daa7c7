"""Where sample.py's prompt and goal come from: an argument, a file, or a default that suits the model."""

import os
from pathlib import Path

from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.ingest.text_files import check_encoding, text_blocks
from nanobst.sampling.decoding import Decoding
from nanobst.tasks.task import example_prompt
from nanobst.tokenizer.kinds import Tokenizer

MAX_PROMPT_CHARS = 1 << 24


def read_text_argument(value: str, encoding: str = "") -> str:
    """The value itself or, for FILE:path, what that file holds, with its line ends as \\n."""
    if not value.startswith("FILE:"):
        return value
    check_encoding(encoding)
    path, text = Path(os.path.expanduser(value.removeprefix("FILE:"))), ""
    try:
        for block in text_blocks(path, encoding):
            text += block
            if "\0" in block:
                raise UserError(f"{path} is not text; save the prompt as a plain UTF-8 file")
            if len(text) > MAX_PROMPT_CHARS:
                raise UserError(f"{path} is over 16 million characters, too long for a prompt; shorten it")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check the path after FILE:") from None
    return text


def default_texts(tokenizer: Tokenizer, config: Config, decoding: Decoding) -> tuple[str, str]:
    """The prompt and the goal to use where the user gave none."""
    if (example := example_prompt(config, tokenizer, decoding.seed)) is not None:
        return example, ""
    if tokenizer.prompt_prefix or tokenizer.has_documents:  # the model knows how documents begin and end
        return "", ""
    try:  # one long text has no beginning, so start where a line does, as nanoGPT does
        line_end = "\n" if tokenizer.encode("\n") else ""
    except UserError:
        line_end = ""
    return ("", line_end) if decoding.reverse else (line_end, "")
