"""What every kind of tokenizer can do: encode texts so that they join, and decode them where they stand."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from nanobst.disk_cache import digest

FORMAT_VERSION = 1
EOS = "<|endoftext|>"
FIM = "<|fim|>"
NEIGHBOURS = 16  # tokens on each side that are enough to decode a text in its place

# Byte-level vocabularies spell a printable byte as itself, and the other bytes as U+0100 onwards.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF_CHAR = {chr(b): b for b in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_OTHERS)}


@dataclass(frozen=True)
class Conventions:
    """What a model expects beyond its vocabulary. A pretrained one says so in the files beside its weights."""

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


class Tokenizer(ABC):
    kind: str
    _pieces: list[bytes]  # each id's bytes, unless the kind has a `_bytes` of its own
    rows_fill_context = False  # a prompt, its answer and an EOS always take exactly block_size tokens
    makes_up_space = False  # it puts a space before each text, as SentencePiece does
    spells_text = True  # its tokens are pieces of the text, where others' are numbers with gaps between

    def __init__(self, name: str, size: int, eos_id: int, **definition: Any) -> None:
        self.name, self.vocab_size, self.eos_id = name, size, eos_id
        self.definition = definition  # the arguments that make this tokenizer again
        self.fim_id: int | None = None
        self.bos_ids: list[int] = []  # what the vocabulary's own model puts before a text
        self.prompt_prefix: list[int] = []  # what the sampler does: bos_ids, unless training chose otherwise
        self.conventions = Conventions()

    @abstractmethod
    def encode_array(self, text: str, continued: bool = False) -> np.ndarray:
        """`encode` as an array. `continued` text follows other text, so no space is made up before it."""

    def _bytes(self, token: int) -> bytes:
        return self._pieces[token]

    def encode(self, text: str) -> list[int]:
        """`<|endoftext|>` gives eos_id. Nothing is added before or after."""
        return self.encode_array(text).tolist()

    def with_prefix(self, ids: list[int]) -> list[int]:
        """`ids` after the prompt prefix, which is not repeated if the text has spelled it."""
        return ids if ids[: len(self.prompt_prefix)] == self.prompt_prefix else self.prompt_prefix + ids

    def encode_prompt(self, text: str) -> list[int]:
        return self.with_prefix(self.encode(text))

    def encode_continued(self, text: str) -> list[int]:
        """For a goal, or any other text that follows text that is not known yet."""
        return self.encode_array(text, continued=True).tolist()

    def encode_pair(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        """The ids of `prompt + answer`, cut in two. Nothing is added before or after.

        The answer gets any token that holds some of both, and the spaces at the prompt's end. So it does
        not matter on which side of the cut a space was written.
        """
        if not self.spells_text:
            return self.encode(prompt), self.encode(answer)
        whole = self.encode(prompt + answer)
        cut = shared_start(whole, self.encode(prompt.rstrip(" ")))
        return whole[:cut], whole[cut:]

    def encode_located(self, text: str) -> tuple[list[int], np.ndarray]:
        """The ids of a well-formed text in the model's own spelling, and (N, 2): each one's slice of it."""
        ids, data = self.encode(text), np.frombuffer(text.encode(), np.uint8)
        char_of_byte = np.cumsum(data & 0xC0 != 0x80) - 1  # UTF-8 continues a character with 10xxxxxx
        edges = np.cumsum([0, *(len(self.token_bytes(token)) for token in ids)])
        return ids, np.stack([char_of_byte[edges[:-1]], char_of_byte[edges[1:] - 1] + 1], axis=1)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to running text. It may be part of a character."""
        if token == self.fim_id:
            return FIM.encode()
        if not 0 <= token < self.vocab_size:
            return b""
        return EOS.encode() if token == self.eos_id else self._bytes(token)

    def running_text(self, ids: Iterable[int]) -> str:
        """What these tokens add to running text, with any space at its start."""
        return b"".join(self.token_bytes(int(token)) for token in ids).decode(errors="replace")

    def decode(self, ids: Iterable[int]) -> str:
        return self.running_text(ids).removeprefix(" " if self.makes_up_space else "")

    def decode_between(self, before: Sequence[int], ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text of `ids` where they stand: some tokenizers put a space or a comma between neighbours."""
        if list(before[: len(self.prompt_prefix)]) == self.prompt_prefix:
            before = before[len(self.prompt_prefix) :]
        before, after = before[-NEIGHBOURS:], after[:NEIGHBOURS]
        left, right, whole = self.decode(before), self.decode(after), self.decode([*before, *ids, *after])
        if self.spells_text and after:  # on their own they would lose a leading space
            right = self.running_text(after)
        if whole.startswith(left) and whole.endswith(right):
            return whole[len(left) : len(whole) - len(right)]
        return self.decode(ids)  # a character lies partly in a neighbour

    def spell(self, ids: Iterable[int]) -> str:
        """`decode`, but with the EOS as the model itself writes it, such as </s>."""
        return self.decode(ids)

    @property
    def end_ids(self) -> list[int]:
        """Each of these ends a generation. The first is eos_id, if there is one."""
        ends = dict.fromkeys([self.eos_id, *self.conventions.end_ids])
        return [token for token in ends if 0 <= token < self.vocab_size]

    @property
    def special_tokens(self) -> dict[str, Any]:
        """Their texts by transformers' names, which chat templates use too."""
        known = {"eos_token": self.spell([self.eos_id])} if self.eos_id >= 0 else {}
        if self.bos_ids:
            known["bos_token"] = self.spell(self.bos_ids[:1])
        return known | self.conventions.special_tokens

    def is_special(self, token: int) -> bool:
        return token in self.end_ids

    def with_conventions(self, **changes: Any) -> "Tokenizer":
        other = copy.copy(self)
        other.conventions = replace(self.conventions, **changes)
        return other

    @property
    def has_documents(self) -> bool:
        """Whether the model has learned how texts begin and end."""
        return self.conventions.has_documents or self.prompt_prefix == [self.eos_id]

    @property
    def goal_suffix(self) -> list[int]:
        """Goes after a goal that ends a text: an EOS, if training had documents."""
        return [self.eos_id] if self.has_documents or self.rows_fill_context else []

    @property
    def plain_size(self) -> int:
        """The ids that data can hold: all but <|fim|>."""
        return self.vocab_size if self.fim_id is None else self.fim_id

    def with_fim(self) -> "Tokenizer":
        other = copy.copy(self)
        other.fim_id, other.vocab_size = self.plain_size, self.plain_size + 1
        return other

    def identity(self) -> str:
        """The same for tokenizers with the same definition, whatever their names and conventions."""
        return digest(self.kind, self.definition | {"name": ""})

    def conventions_identity(self) -> str:
        """With `identity`, it decides the ids of rows and chats."""
        return digest(asdict(replace(self.conventions, has_documents=False, writes_own_space=False)))

    def state(self) -> dict[str, Any]:
        conventions = {name: value for name, value in asdict(self.conventions).items() if value}
        return {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "fim": self.fim_id is not None,
            "prompt_prefix": list(self.prompt_prefix),
            **({"conventions": conventions} if conventions else {}),
            **self.definition,
        }


def shared_start(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many items at their start two sequences have in common."""
    size = min(len(one), len(other))
    if one[:size] == other[:size]:
        return size
    return next(n for n in range(size) if one[n] != other[n])


def well_formed(text: str) -> str:
    """Half of a surrogate pair, as JSON or a shell can deliver, becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def is_made_from_text(name: str) -> bool:
    """Whether this value of the key `tokenizer` asks for a new vocabulary."""
    return name in ("auto", "char") or name.startswith("bpe:")
