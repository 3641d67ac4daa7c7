"""Where a tokenizer's definition comes from: tiktoken, a file, the Hugging Face hub, or training."""

import base64
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanobst.disk_cache import digest, remembered
from nanobst.errors import UserError, first_line, require
from nanobst.tokenizer.base import EOS
from nanobst.tokenizer.model_files import Repository, read_text

GPT2_ON_THE_HUB = "openai-community/gpt2"

# Byte-level vocabularies spell a printable byte as itself, and the other bytes as U+0100 onwards.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF_CHAR = {chr(b): b for b in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_OTHERS)}


def is_made_from_text(name: str) -> bool:
    return name in ("auto", "char") or name.startswith("bpe:")


def is_tiktoken_name(name: str) -> bool:
    import tiktoken

    return name in tiktoken.list_encoding_names()


def tiktoken_definition(name: str) -> dict[str, Any]:
    """Downloaded once, then read from our cache."""
    return remembered(f"tokenizers/{name}.json", lambda: _download_encoding(name))


def _download_encoding(name: str) -> dict[str, Any]:
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str  # type: ignore[import-untyped]

    try:
        encoding = tiktoken.get_encoding(name)
        pattern, ranks, specials = encoding._pat_str, encoding._mergeable_ranks, encoding._special_tokens
    except (OSError, ValueError):  # no network, or something else came instead of the file
        vocabulary = _gpt2_vocabulary_from_the_hub() if name in ("gpt2", "r50k_base") else None
        if vocabulary is None:
            raise UserError(
                f"cannot download the {name} tokenizer; pass --tokenizer=PATH/tokenizer.json, set "
                "TIKTOKEN_CACHE_DIR to a copy of tiktoken's cache, or use --tokenizer=byte"
            ) from None
        pattern, specials = r50k_pat_str, {EOS: vocabulary.pop(EOS)}
        ranks = {bytes(BYTE_OF_CHAR[char] for char in token): rank for token, rank in vocabulary.items()}
    tokens = [b""] * (max(ranks.values()) + 1)
    for token, rank in ranks.items():
        tokens[rank] = base64.b64encode(token)
    specials = {EOS: max([len(tokens) - 1, *specials.values()]) + 1} | specials
    return {"name": name, "pattern": pattern, "tokens": b" ".join(tokens).decode(), "specials": specials}


def _gpt2_vocabulary_from_the_hub() -> dict[str, int] | None:
    try:
        return json.loads(_hub_file(GPT2_ON_THE_HUB, "vocab.json").read_bytes())  # its ids are merge ranks
    except (UserError, ValueError):
        return None


def json_definition(name: str) -> tuple[str, str | None]:
    """The text of a tokenizer.json, and the EOS that the tokenizer_config.json beside it names."""
    path = Path(name).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    if path.is_file():
        return read_text(path), _named_eos(path.with_name("tokenizer_config.json"))
    if name.lower().endswith(".json") or not re.fullmatch(r"(hf:)?\w[\w.-]*/[\w.-]+|hf:[\w.-]+", name):
        raise UserError(
            f"there is no tokenizer {name}; use char, byte, bpe:N, a tiktoken name such as gpt2, "
            "the path of a tokenizer.json, or a hub name such as OWNER/MODEL"
        )
    repository = name.removeprefix("hf:")

    def download() -> list[str | None]:
        text = read_text(first := _hub_file(repository, "tokenizer.json"))  # at snapshots/COMMIT/FILE
        files, settings = Repository(repository, first.parent.name), "tokenizer_config.json"
        return [text, _named_eos(files.need(settings)) if files.has(settings) else None]

    text, eos_token = remembered(f"tokenizers/hub-{digest(repository)}.json", download)
    return text, eos_token


def _named_eos(path: Path) -> str | None:
    try:
        token = json.loads(path.read_bytes())["eos_token"]
        return token["content"] if isinstance(token, dict) else token
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _hub_file(repository: str, name: str) -> Path:
    hub = require("huggingface_hub", "hub")
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, name))  # fails at once; a download would retry
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # its HTTP client's errors share no base class with its own
        with suppress(OSError, ValueError):
            return Path(hub.hf_hub_download(repository, name, local_files_only=True))
        raise UserError(
            f"cannot get {name} of {repository} from the hub ({first_line(error)}); "
            "check the name, or pass --tokenizer=PATH/tokenizer.json"
        ) from None


def bpe_size(name: str) -> int:
    size = name.removeprefix("bpe:")
    if not size.isdecimal() or not 257 <= int(size) <= 1 << 22:
        raise UserError(
            f"tokenizer={name} needs a size from 257 (all bytes and the EOS) to {1 << 22}, as in bpe:1000"
        )
    return int(size)


def train_bpe(texts: Iterable[str], size: int) -> str:
    """The tokenizer.json of a byte-level BPE with up to `size` ids. It can encode any text."""
    library = require("tokenizers", "hub")
    byte_level = library.pre_tokenizers.ByteLevel
    backend = library.Tokenizer(library.models.BPE())
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = library.decoders.ByteLevel()
    trainer = library.trainers.BpeTrainer(
        vocab_size=size, special_tokens=[EOS], initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return backend.to_str()
