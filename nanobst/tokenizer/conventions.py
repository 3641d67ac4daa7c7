"""What a model expects beyond its vocabulary. A pretrained one says so in the files beside its tokenizer.json."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nanobst.disk_cache import digest, remembered
from nanobst.errors import UserError
from nanobst.tokenizer.model_files import Repository, read_json, read_text

# GPT-2's files name no special tokens, because transformers knows them by heart.
GPT2_EOS_ID = 50256
GPT2_SPECIAL_TOKENS = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")


@dataclass(frozen=True)
class Conventions:
    pretrained: bool = False  # they came with a model or its tokenizer, and were not made up here
    end_ids: list[int] = field(default_factory=list)  # each ends a generation
    special_tokens: dict[str, Any] = field(default_factory=dict)  # by transformers' names, as in pad_token
    chat_template: str = ""  # Jinja
    chat_date: str = ""  # "today" for a template during training, so that a resumed run has the same rows
    has_documents: bool = False  # its training texts ended in an EOS, whatever they began with
    writes_own_space: bool = False  # it learned rows cut by `encode_pair`, whose answers hold that space
    answers_apart: bool = False  # it learned rows whose prompt and answer were each encoded alone
    config_ids: dict[str, Any] = field(default_factory=dict)  # bos_token_id and so on, from config.json
    generation: dict[str, Any] = field(default_factory=dict)  # generation_config.json, kept for exports


def read_conventions(repository: Repository) -> Conventions:
    def settings(file: str) -> dict[str, Any]:
        return read_json(path) if (path := repository.find(file)) else {}

    tokenizer = settings("special_tokens_map.json")
    tokenizer |= {key: value for key, value in settings("tokenizer_config.json").items() if value is not None}
    model, generation = settings("config.json"), settings("generation_config.json")
    ends = listed_ids(generation.get("eos_token_id")) + listed_ids(model.get("eos_token_id"))
    if model.get("model_type") == "gpt2" and model.get("eos_token_id") == GPT2_EOS_ID:
        tokenizer = GPT2_SPECIAL_TOKENS | tokenizer
    template = tokenizer.get("chat_template") or ""
    if path := repository.find("chat_template.jinja"):
        template = read_text(path).replace("\r\n", "\n") or None  # a failed download may be empty
    if isinstance(template, list):  # several, by name
        template = next((one.get("template") for one in template if _is_default(one)), None)
    if not isinstance(template, str):
        raise UserError(f"the chat_template of {repository.name} is no text and has no default; mend it")
    return Conventions(
        pretrained=True,
        end_ids=list(dict.fromkeys(ends)),
        special_tokens=_special_tokens(tokenizer),
        chat_template=template,
        config_ids={key: model.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id") if model},
        generation={k: v for k, v in generation.items() if k[:1] != "_" and k != "transformers_version"},
    )


def conventions_of(name: str) -> Conventions:
    """For a `--tokenizer` that is a tokenizer.json, its folder or a hub name."""
    path = Path(name).expanduser()
    if path.exists():
        folder = path if path.is_dir() else path.parent
        if not (folder / "tokenizer_config.json").is_file():  # other files there may be anyone's
            return Conventions()
        return read_conventions(Repository(str(folder)))
    repository = Repository(name.removeprefix("hf:"))

    def download() -> dict[str, Any]:
        return asdict(
            read_conventions(repository) if repository.has("tokenizer_config.json") else Conventions()
        )

    return Conventions(**remembered(f"tokenizers/conventions-{digest(repository.name)}.json", download))


def listed_ids(value: Any) -> list[int]:
    """An eos_token_id may be one id, a list of them, or null."""
    return [token for token in _listed(value) if isinstance(token, int) and token >= 0]


def _special_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    def spelled(token: Any) -> Any:
        return token.get("content") if isinstance(token, dict) else token

    extra = settings.get("extra_special_tokens") or []  # transformers 5's name; a dict gives them names
    named = settings | extra if isinstance(extra, dict) else settings
    tokens = {name: spelled(token) for name, token in named.items() if name.endswith("_token")}
    tokens = {name: text for name, text in tokens.items() if isinstance(text, str)}
    unnamed = _listed(settings.get("additional_special_tokens") or extra)
    if texts := [text for text in map(spelled, unnamed) if isinstance(text, str)]:
        tokens["additional_special_tokens"] = texts
    return tokens


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_default(template: Any) -> bool:
    return isinstance(template, dict) and template.get("name") == "default"
