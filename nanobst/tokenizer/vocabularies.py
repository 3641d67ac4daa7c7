"""Where a tokenizer comes from: tiktoken, a Hugging Face folder, the hub, or training."""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nanobst.disk_cache import digest, remembered
from nanobst.errors import UserError, first_line, require
from nanobst.tokenizer.base import BYTE_OF_CHAR, EOS, Conventions
from nanobst.tokenizer.model_files import read_json, read_text

TOKENIZER_FILES = [
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
    "config.json", "generation_config.json",
]  # fmt: skip
GPT2_EOS_ID = 50256


def download(name: str, files: list[str], commit: str | None = None) -> Path:
    """A folder, named after one commit, with those of the `files` that a repository on the hub has."""
    hub, quiet = require("huggingface_hub", "hub"), partial(tqdm, delay=2, disable=None)
    try:
        return Path(hub.snapshot_download(name, revision=commit, allow_patterns=files, tqdm_class=quiet))
    except Exception as error:  # its HTTP client's errors share no base class with its own
        raise UserError(
            f"{name} is no folder and cannot be downloaded ({first_line(error)}); check the name and the "
            "network, log in with `hf auth login` if it is gated, or give the path of a copy"
        ) from None


def tiktoken_definition(name: str) -> dict[str, Any]:
    """The arguments of a `TiktokenTokenizer`. They are downloaded once, and then read from our cache."""
    return remembered(f"tokenizers/{name}.json", lambda: _download_encoding(name))


def _download_encoding(name: str) -> dict[str, Any]:
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str  # type: ignore[import-untyped]

    try:
        encoding = tiktoken.get_encoding(name)
        pattern, ranks, specials = encoding._pat_str, encoding._mergeable_ranks, encoding._special_tokens
    except (OSError, ValueError):  # no network, or something else came instead of the file
        vocabulary = {}
        with suppress(UserError):  # many clusters reach only the hub, where GPT-2's ids are its merge ranks
            if name in ("gpt2", "r50k_base"):
                vocabulary = read_json(download("openai-community/gpt2", ["vocab.json"]) / "vocab.json")
        if not vocabulary:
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


def json_definition(name: str) -> tuple[str, Conventions]:
    """The text of a tokenizer.json, named by its path, its folder or a hub name, and what is said beside it."""

    def read(file: Path) -> tuple[str, dict[str, Any]]:
        if not file.is_file():
            raise UserError(f"found no tokenizer.json for {name}; pass --tokenizer=PATH/tokenizer.json")
        has_settings = file.with_name("tokenizer_config.json").is_file()  # or the others may be anyone's
        return read_text(file), asdict(read_conventions(file.parent)) if has_settings else {}

    path, repository = Path(name).expanduser(), name.removeprefix("hf:")
    if path.exists():
        text, conventions = read(path / "tokenizer.json" if path.is_dir() else path)
    elif re.fullmatch(r"(hf:)?\w[\w.-]*/[\w.-]+|hf:[\w.-]+", name) and path.suffix.lower() != ".json":
        text, conventions = remembered(  # so that a resumed run has the same template, and needs no network
            f"tokenizers/repository-{digest(repository)}.json",
            lambda: read(download(repository, TOKENIZER_FILES) / "tokenizer.json"),
        )
    else:
        raise UserError(
            f"there is no tokenizer {name}; use char, byte, bpe:N, a tiktoken name such as gpt2, "
            "the path of a tokenizer.json, or a hub name such as OWNER/MODEL"
        )
    return text, Conventions(**conventions)


def read_conventions(folder: Path) -> Conventions:
    """What a Hugging Face folder says of a model's special tokens, its ends and its chat template."""
    model, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
    settings = read_json(folder / "special_tokens_map.json")
    settings |= {k: v for k, v in read_json(folder / "tokenizer_config.json").items() if v is not None}
    if model.get("model_type") == "gpt2" and model.get("eos_token_id") == GPT2_EOS_ID:
        settings = dict.fromkeys(["bos_token", "eos_token", "unk_token"], EOS) | settings  # it names none

    template = settings.get("chat_template") or ""
    if (file := folder / "chat_template.jinja").is_file():
        template = read_text(file).replace("\r\n", "\n") or None  # a failed download may be empty
    if isinstance(template, list):  # several, by name
        template = {one.get("name"): one.get("template") for one in template if isinstance(one, dict)}
        template = template.get("default")
    if not isinstance(template, str):
        raise UserError(f"the chat_template in {folder} is no text and has no default; mend it")

    ends = listed_ids(generation.get("eos_token_id")) + listed_ids(model.get("eos_token_id"))
    return Conventions(
        pretrained=True,
        end_ids=list(dict.fromkeys(ends)),
        special_tokens=_special_tokens(settings),
        chat_template=template,
        config_ids={key: model.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id") if model},
        generation={k: v for k, v in generation.items() if k[:1] != "_" and k != "transformers_version"},
    )


def listed_ids(value: Any) -> list[int]:
    """An eos_token_id may be one id, a list of them, or null."""
    return [i for i in (value if isinstance(value, list) else [value]) if isinstance(i, int) and i >= 0]


def _special_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    def text_of(token: Any) -> str:
        text = token.get("content") if isinstance(token, dict) else token
        return text if isinstance(text, str) else ""

    extra = settings.get("extra_special_tokens") or []  # transformers 5's name; a dict gives them names
    named, unnamed = (settings | extra, []) if isinstance(extra, dict) else (settings, extra)
    tokens: dict[str, Any] = {name: text_of(named[name]) for name in named if name.endswith("_token")}
    unnamed = settings.get("additional_special_tokens") or unnamed
    tokens["additional_special_tokens"] = list(filter(None, map(text_of, unnamed)))
    return {name: value for name, value in tokens.items() if value}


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
