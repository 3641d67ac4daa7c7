"""A tokenizer made from a list of words, such as the tokens that a task declares."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from nanobst.errors import UserError
from nanobst.tokenizer.base import EOS, Tokenizer


class WordTokenizer(Tokenizer):
    """Ids in the order of `words`, then an EOS. At each place in a text, the longest word that fits is read."""

    kind = "words"

    def __init__(self, words: Sequence[str], spaced: bool = False) -> None:
        """If `spaced`, spaces only separate words, and decoding puts one between each two."""
        super().__init__("words", len(words) + 1, len(words), words=list(words), spaced=spaced)
        self.words, self.spaced, self.spells_text = list(words), spaced, not spaced
        self._ids = {word: token for token, word in enumerate([*words, EOS])}
        self._lengths = sorted({len(word) for word in self._ids}, reverse=True)
        # A text of only these can be read in one way, a character at a time, which is faster.
        self._letters = {word for word in words if len(word) == 1} - {
            word[0] for word in self._ids if word[1:]
        }
        self._word_bytes = {token: self._bytes(token) for token in range(len(words))}

    @property
    def pattern(self) -> re.Pattern[str]:
        """Finds the same words as `encode`, for other libraries. With thousands of words it is much slower."""
        return re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))))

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
                if not (self.spaced and word == " "):
                    listed = " ".join(map(repr, self.words[:20])) + (
                        " and more" if len(self.words) > 20 else ""
                    )
                    raise UserError(f"no token matches {text[place : place + 20]!r}; the tokens are {listed}")
            place += len(word)
        return np.array(ids, np.int32)

    def encode_pair(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        """No word spans the cut: a prompt that ends in 1 and the answer 2 do not make the word 12."""
        cut = len(prompt.rstrip(" ")) if " " in self._ids else len(prompt)
        return self.encode(prompt[:cut]), self.encode(prompt[cut:] + answer)

    def _bytes(self, token: int) -> bytes:
        return (" " * self.spaced + self.words[token]).encode(errors="replace")

    def decode(self, ids: Iterable[int]) -> str:
        parts = [self._word_bytes.get(token) or self.token_bytes(int(token)) for token in ids]
        return b"".join(parts).decode(errors="replace").removeprefix(" " * self.spaced)
