"""The kinds of tokenizer. Each is rebuilt from its `state()` alone, with no network."""

import base64
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nanobst.errors import UserError
from nanobst.tokenizer import vocabularies
from nanobst.tokenizer.base import EOS, FORMAT_VERSION, Tokenizer, well_formed, with_eos_between
from nanobst.tokenizer.conventions import Conventions, conventions_of
from nanobst.tokenizer.json_kind import JsonTokenizer
from nanobst.tokenizer.words import WordTokenizer


class CharTokenizer(Tokenizer):
    kind = "char"

    def __init__(self, chars: str, eos: bool = True) -> None:
        super().__init__("char", len(chars) + eos, len(chars) if eos else -1, chars=chars, eos=eos)
        self.chars = chars
        points = _code_points(chars)
        self._ids = np.full(int(points.max(initial=0)) + 2, -1, np.int32)  # the last stands for all above
        self._ids[points] = np.arange(len(chars))

    def encode_array(self, text: str, continued: bool = False) -> np.ndarray:
        text = well_formed(text)
        parts = text.split(EOS) if self.eos_id >= 0 else [text]
        ids = self._ids.take(_code_points("".join(parts)), mode="clip")
        if ids.min(initial=0) < 0:
            missing = sorted(set("".join(parts)) - set(self.chars))
            listed = " ".join(map(repr, missing[:20])) + (" and more" if len(missing) > 20 else "")
            raise UserError(f"the char tokenizer has no {listed}; use only the characters it was made from")
        return with_eos_between(ids, parts, self.eos_id)

    def _bytes(self, token: int) -> bytes:
        return self.chars[token].encode(errors="replace")


class ByteTokenizer(Tokenizer):
    kind = "byte"

    def __init__(self) -> None:
        super().__init__("byte", 257, 256)

    def encode_array(self, text: str, continued: bool = False) -> np.ndarray:
        parts = well_formed(text).encode().split(EOS.encode())
        return with_eos_between(np.frombuffer(b"".join(parts), np.uint8).astype(np.int32), parts, self.eos_id)

    def _bytes(self, token: int) -> bytes:
        return bytes([token])


class TiktokenTokenizer(Tokenizer):
    kind = "tiktoken"

    def __init__(self, name: str, pattern: str, tokens: str, specials: dict[str, int]) -> None:
        """`tokens` is each id's bytes in base64, separated by spaces; an id with no token has none."""
        size = max(tokens.count(" "), *specials.values()) + 1
        super().__init__(name, size, specials[EOS], pattern=pattern, tokens=tokens, specials=specials)
        self.definition["name"] = name

    @cached_property
    def _tokens(self) -> list[bytes]:
        return [base64.b64decode(token) for token in self.definition["tokens"].split(" ")]

    @cached_property
    def encoding(self) -> Any:
        import tiktoken

        return tiktoken.Encoding(
            self.name,
            pat_str=self.definition["pattern"],
            mergeable_ranks={token: rank for rank, token in enumerate(self._tokens) if token},
            special_tokens={EOS: self.eos_id},
        )

    def encode_array(self, text: str, continued: bool = False) -> np.ndarray:
        return self.encoding.encode_to_numpy(well_formed(text), allowed_special={EOS}, disallowed_special=())

    def _bytes(self, token: int) -> bytes:
        return self._tokens[token] if token < len(self._tokens) else b""


class IdsTokenizer(Tokenizer):
    """For token files whose tokenizer is unknown: the text is the ids, separated by spaces."""

    kind = "ids"
    spells_text = False

    def __init__(self, vocab_size: int, eos: int) -> None:
        super().__init__("ids", vocab_size, eos, vocab_size=vocab_size, eos=eos)

    def encode_array(self, text: str, continued: bool = False) -> np.ndarray:
        words = text.replace(EOS, f" {self.eos_id} ").replace(",", " ").split()
        for word in words:
            if not (word.isdecimal() and len(word) < 12 and int(word) < self.plain_size):
                raise UserError(
                    f"{word[:20]!r} is not a token id; this model has no tokenizer, so its text is "
                    f"ids below {self.plain_size} separated by spaces"
                )
        return np.array([int(word) for word in words], np.int64)

    def _bytes(self, token: int) -> bytes:
        return f" {token}".encode()

    def decode(self, ids: Iterable[int]) -> str:
        return super().decode(ids).removeprefix(" ")


class StarGraphTokenizer(Tokenizer):
    """Lines like `3,1|3,2/3,2=3,2`. A node is its own id, then come | = / $ and EOS. Commas have none."""

    kind = "stargraph"
    rows_fill_context = True
    spells_text = False
    SIGNS = "|=/$"

    def __init__(self, max_nodes: int) -> None:
        super().__init__("stargraph", max_nodes + 6, max_nodes + 4, max_nodes=max_nodes)
        self.max_nodes = max_nodes
        self._words = [*map(str, range(max_nodes)), *self.SIGNS, EOS, ""]
        self._ids = {word: token for token, word in enumerate(self._words)}

    def encode_array(self, text: str, continued: bool = False) -> np.ndarray:
        words = re.findall(r"[0-9]+|<\|endoftext\|>|[^,\s]", text)
        try:
            return np.array([self._ids[word] for word in words], np.int32)
        except KeyError as error:
            raise UserError(
                f"a star graph has no {error}; it takes nodes below stargraph_max_nodes={self.max_nodes}, "
                "written as in 3,1|3,2/3,2="
            ) from None

    def _bytes(self, token: int) -> bytes:
        return self._words[token].encode() + (b"," if token < self.max_nodes else b"")

    def decode(self, ids: Iterable[int]) -> str:
        return re.sub(r",(?!\d)", "", super().decode(ids))


_KINDS: tuple[Any, ...] = (
    CharTokenizer, ByteTokenizer, TiktokenTokenizer, JsonTokenizer, IdsTokenizer, StarGraphTokenizer,
    WordTokenizer,
)  # fmt: skip


def tokenizer_from_state(state: dict[str, Any]) -> Tokenizer:
    definition = dict(state)
    name = definition.pop("kind", None)
    kind = next((kind for kind in _KINDS if kind.kind == name), None)
    if definition.pop("format_version", 1) > FORMAT_VERSION or kind is None:
        raise UserError("this tokenizer was saved by a newer nanoBST; upgrade to read it")
    fim, prefix = definition.pop("fim", False), definition.pop("prompt_prefix", [])
    try:
        conventions = Conventions(**definition.pop("conventions", {}))
        tokenizer = kind(**definition)
    except (TypeError, KeyError, AttributeError):
        raise UserError(f"the saved {name} tokenizer is damaged; use another copy of the file") from None
    tokenizer.prompt_prefix, tokenizer.conventions = list(prefix), conventions
    return tokenizer.with_fim() if fim else tokenizer


def load_tokenizer(name: str) -> Tokenizer:
    """`byte`, a tiktoken name, a tokenizer.json or its folder, or a hub name."""
    if name == "byte":
        return ByteTokenizer()
    if vocabularies.is_made_from_text(name):
        raise UserError(f"tokenizer={name} is made from text; name one that exists, such as gpt2 or byte")
    if vocabularies.is_tiktoken_name(name):
        return TiktokenTokenizer(**vocabularies.tiktoken_definition(name))
    tokenizer = JsonTokenizer(*vocabularies.json_definition(name), name=name)
    tokenizer.conventions = conventions_of(name)
    return tokenizer


def char_tokenizer(chars: Sequence[str], eos: bool = True) -> Tokenizer:
    """Ids in the order of `chars`, then an EOS if asked."""
    if not all(isinstance(char, str) and len(char) == 1 for char in chars):
        raise UserError("this vocabulary holds more than single characters; pass its --tokenizer instead")
    return CharTokenizer("".join(chars), eos)


def json_tokenizer(text_of_tokenizer_json: str, eos_token: str | None = None) -> Tokenizer:
    return JsonTokenizer(text_of_tokenizer_json, eos_token)


def ids_tokenizer(vocab_size: int, eos_id: int) -> Tokenizer:
    return IdsTokenizer(vocab_size, eos_id)


def stargraph_tokenizer(max_nodes: int) -> Tokenizer:
    return StarGraphTokenizer(max_nodes)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
