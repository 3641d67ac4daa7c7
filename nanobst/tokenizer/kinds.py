"""The kinds of tokenizer. Each is rebuilt from its `state()` alone, with no network."""

import base64
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nanobst.errors import UserError, first_line, require
from nanobst.tokenizer.base import (
    BYTE_OF_CHAR,
    EOS,
    FIM,
    FORMAT_VERSION,
    Conventions,
    Tokenizer,
    is_made_from_text,
    well_formed,
)


class CharTokenizer(Tokenizer):
    kind = "char"

    def __init__(self, chars: Sequence[str], eos: bool = True, added: str = "") -> None:
        """Ids in the order of `chars`, then an EOS if asked, and then the characters that a later run `added`."""
        self.chars = "".join(chars) + added
        self._pieces = [text.encode(errors="replace") for text in (*chars, *[EOS] * eos, *added)]
        definition = {"chars": "".join(chars), "eos": eos} | ({"added": added} if added else {})
        super().__init__("char", len(self._pieces), len(chars) if eos else -1, **definition)
        points = _code_points(self.chars)
        self._ids = np.full(int(points.max(initial=0)) + 2, -1, np.int32)  # the last stands for all above
        self._ids[points] = [token for token in range(self.vocab_size) if token != self.eos_id]

    def with_more(self, chars: Iterable[str], eos: bool) -> Tokenizer:
        """One that has these characters too, and an EOS if asked. Only <|fim|> gets another id."""
        state, missing = self.state(), "".join(sorted(set(chars) - set(self.chars)))
        grown = {"eos": state["eos"] or eos, "added": state.get("added", "") + missing}
        if not grown["eos"]:  # a later EOS goes between the two
            grown = {"chars": self.chars + missing}
        return tokenizer_from_state(state | grown)

    def encode_array(self, text: str, continued: bool = False) -> np.ndarray:
        text = well_formed(text)
        parts = text.split(EOS) if self.eos_id >= 0 else [text]
        ids = self._ids.take(_code_points("".join(parts)), mode="clip")
        if ids.min(initial=0) < 0:
            missing = _listed(sorted(set("".join(parts)) - set(self.chars)))
            raise UserError(f"the char tokenizer has no {missing}; use only the characters it was made from")
        return _join_with_eos(ids, parts, self.eos_id)


class ByteTokenizer(Tokenizer):
    kind = "byte"
    _pieces = [bytes([byte]) for byte in range(256)]

    def __init__(self) -> None:
        super().__init__("byte", 257, 256)

    def encode_array(self, text: str, continued: bool = False) -> np.ndarray:
        parts = well_formed(text).encode().split(EOS.encode())
        return _join_with_eos(np.frombuffer(b"".join(parts), np.uint8).astype(np.int32), parts, self.eos_id)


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


class JsonTokenizer(Tokenizer):
    """A tokenizer.json, as pretrained models bring and bpe:N learns, run by the `tokenizers` library."""

    kind = "json"

    def __init__(self, json: str, eos_token: str | None = None, name: str = "tokenizer.json") -> None:
        library = require("tokenizers", "hub")
        try:
            self.backend = backend = library.Tokenizer.from_str(json)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{name} is not a tokenizer.json ({first_line(error)}); check the file") from None
        backend.no_truncation()
        backend.no_padding()
        usual = (eos_token, EOS, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
        eos_token = next((t for t in usual if t and backend.token_to_id(t) is not None), EOS)
        if backend.token_to_id(eos_token) is None:
            backend.add_special_tokens([eos_token])
        size = max(backend.get_vocab().values()) + 1
        super().__init__(name, size, backend.token_to_id(eos_token), json=json, eos_token=eos_token)
        self.definition["name"] = name
        self._added = {i: token.content for i, token in backend.get_added_tokens_decoder().items()}
        self._byte_level = isinstance(backend.decoder, library.decoders.ByteLevel)
        framed = backend.encode("a")
        self._anchor = backend.encode("a", add_special_tokens=False).ids
        self.bos_ids = framed.ids[: [*framed.special_tokens_mask, 0].index(0)]
        self.prompt_prefix = list(self.bos_ids)
        self.makes_up_space = b"".join(map(self._bytes, self._anchor)).startswith(b" ")

    def encode_array(self, text: str, continued: bool = False) -> np.ndarray:
        parts = well_formed(text).split(EOS)
        # Some tokenizers start each text with a space. Encode after a lead-in, and then take that off.
        lead = "a" if parts[0].startswith(" ") else "a\n"
        texts = [*parts, lead, lead + parts[0]] if continued else parts
        ids = [one.ids for one in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        if continued:
            *ids, lead_ids, led = ids
            if led[: len(lead_ids)] == lead_ids:
                ids[0] = led[len(lead_ids) :]
        return _join_with_eos(np.concatenate([np.array(i, np.int32) for i in ids]), ids, self.eos_id)

    def encode_located(self, text: str) -> tuple[list[int], np.ndarray]:
        encoded = self.backend.encode_batch([text], add_special_tokens=False)[0]  # a batch frees the GIL
        return encoded.ids, np.array(encoded.offsets).reshape(-1, 2)

    def decode(self, ids: Iterable[int]) -> str:
        return self._decode(ids, EOS)

    def spell(self, ids: Iterable[int]) -> str:
        return self._decode(ids, self.definition["eos_token"])

    def is_special(self, token: int) -> bool:
        return bool(self._added.get(token, "").strip()) or token in self.end_ids

    def _decode(self, ids: Iterable[int], eos_text: str) -> str:
        text, run = "", list[int]()
        for token in map(int, ids):
            if token in (self.eos_id, self.fim_id):
                text += self._decode_run(run) + (eos_text if token == self.eos_id else FIM)
                run = []
            elif 0 <= token < self.vocab_size:
                run.append(token)
        return text + self._decode_run(run)

    def _decode_run(self, ids: list[int]) -> str:
        text = self.backend.decode(ids, skip_special_tokens=False)
        # For one stray byte the library replaces a whole run of byte tokens, whole characters and all.
        return super().decode(ids) if "\ufffd" in text and not self._byte_level else text

    def _bytes(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        piece = self.backend.id_to_token(token) or ""
        if self._byte_level:
            return b"".join(bytes([BYTE_OF_CHAR[c]]) if c in BYTE_OF_CHAR else c.encode() for c in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        before, after = (self.backend.decode(self._anchor + more, False) for more in ([], [token]))
        return after.removeprefix(before).encode()


class WordTokenizer(Tokenizer):
    """A task's own tokens, in their order, then an EOS. At each place, the longest one that fits is read."""

    kind = "words"

    def __init__(self, words: Sequence[str], spaced: bool = False) -> None:
        """If `spaced`, spaces only separate words, and decoding puts one between each two."""
        super().__init__("words", len(words) + 1, len(words), words=list(words), spaced=spaced)
        self.words, self.makes_up_space, self.spells_text = list(words), spaced, not spaced
        self._pieces = [(" " * spaced + word).encode(errors="replace") for word in words]
        self._ids = {word: token for token, word in enumerate([*words, EOS])}
        self._lengths = sorted({len(word) for word in self._ids}, reverse=True)
        # A text of only these can be read in one way, a character at a time, which is faster.
        initials = {word[0] for word in self._ids if len(word) > 1}
        self._letters = {word for word in words if len(word) == 1} - initials

    def encode_array(self, text: str, continued: bool = False) -> np.ndarray:
        if self._letters.issuperset(text):
            return np.array([self._ids[letter] for letter in text], np.int32)
        ids, place = [], 0
        while place < len(text):
            for length in self._lengths:
                if (word := text[place : place + length]) in self._ids:
                    ids.append(self._ids[word])
                    break
            else:
                word = text[place]
                if self.spells_text or word != " ":
                    rest = text[place : place + 20]
                    raise UserError(f"no token matches {rest!r}; the tokens are {_listed(self.words)}")
            place += len(word)
        return np.array(ids, np.int32)

    def encode_pair(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        """No word spans the cut: a prompt that ends in 1 and the answer 2 do not make the word 12."""
        cut = len(prompt.rstrip(" ")) if " " in self._ids else len(prompt)
        return self.encode(prompt[:cut]), self.encode(prompt[cut:] + answer)


class IdsTokenizer(Tokenizer):
    """For token files whose tokenizer is unknown: the text is the ids, separated by spaces."""

    kind = "ids"
    makes_up_space = True
    spells_text = False

    def __init__(self, vocab_size: int, eos: int) -> None:
        if eos >= vocab_size:
            raise UserError(f"eos_id={eos} is outside the vocabulary of {vocab_size}; lower it")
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


class StarGraphTokenizer(Tokenizer):
    """Lines like `3,1|3,2/3,2=3,2`. A node is its own id, then come | = / $ and EOS. Commas have none."""

    kind = "stargraph"
    rows_fill_context = True
    spells_text = False

    def __init__(self, max_nodes: int) -> None:
        super().__init__("stargraph", max_nodes + 6, max_nodes + 4, max_nodes=max_nodes)
        self.max_nodes = max_nodes
        words = [*map(str, range(max_nodes)), *"|=/$", EOS, ""]
        self._ids = {word: token for token, word in enumerate(words)}
        self._pieces = [(f"{word}," if word.isdecimal() else word).encode() for word in words]

    def encode_array(self, text: str, continued: bool = False) -> np.ndarray:
        words = re.findall(r"[0-9]+|<\|endoftext\|>|[^,\s]", text)
        try:
            return np.array([self._ids[word] for word in words], np.int32)
        except KeyError as error:
            raise UserError(
                f"a star graph has no {error}; it takes nodes below stargraph_max_nodes={self.max_nodes}, "
                "written as in 3,1|3,2/3,2="
            ) from None

    def decode(self, ids: Iterable[int]) -> str:
        return re.sub(r",(?!\d)", "", super().decode(ids))


def tokenizer_from_state(state: dict[str, Any]) -> Tokenizer:
    kinds: dict[str, Any] = {kind.kind: kind for kind in Tokenizer.__subclasses__()}
    definition = dict(state)
    name = definition.pop("kind", None)
    if definition.pop("format_version", 1) > FORMAT_VERSION or name not in kinds:
        raise UserError("this tokenizer was saved by a newer nanoBST; upgrade to read it")
    fim, prefix = definition.pop("fim", False), definition.pop("prompt_prefix", [])
    try:
        conventions = Conventions(**definition.pop("conventions", {}))
        tokenizer = kinds[name](**definition)
    except (TypeError, KeyError, AttributeError, ValueError):
        raise UserError(f"the saved {name} tokenizer is damaged; use another copy of the file") from None
    tokenizer.prompt_prefix, tokenizer.conventions = list(prefix), conventions
    return tokenizer.with_fim() if fim else tokenizer


def load_tokenizer(name: str) -> Tokenizer:
    """`byte`, a tiktoken name, a tokenizer.json or its folder, or a hub name."""
    if name == "byte":
        return ByteTokenizer()
    if is_made_from_text(name):
        raise UserError(f"tokenizer={name} is made from text; name one that exists, such as gpt2 or byte")
    import tiktoken

    from nanobst.tokenizer import vocabularies  # a run on prepared data downloads nothing

    if name in tiktoken.list_encoding_names():
        return TiktokenTokenizer(**vocabularies.tiktoken_definition(name))
    json, conventions = vocabularies.json_definition(name)
    tokenizer = JsonTokenizer(json, conventions.special_tokens.get("eos_token"), name)
    tokenizer.conventions = conventions
    return tokenizer


def _join_with_eos(ids: np.ndarray, parts: Sequence[Any], eos_id: int) -> np.ndarray:
    """`ids` holds the parts end to end."""
    return np.insert(ids, np.cumsum([len(part) for part in parts[:-1]]), eos_id) if len(parts) > 1 else ids


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _listed(words: Sequence[str]) -> str:
    return " ".join(map(repr, words[:20])) + (" and more" if len(words) > 20 else "")
