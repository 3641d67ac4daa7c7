"""Which tokens of a text an encoder sees, and its states along texts that are known in full.

Texts are lists of ids in the order in which the encoder reads them, so nothing here knows left from right.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.language_model import LanguageModel

TOKENS_PER_PASS = 4096  # bounds the activations when many texts are encoded


def long_stride(config: Config) -> int:
    """For searches and given texts, where a window for each token would be slow to no purpose."""
    return max(1, config.context_size // 4)


@dataclass(frozen=True)
class Window:
    """Which tokens of a text the encoder sees."""

    size: int
    stride: int = 1  # a text that overflows loses this many of its oldest tokens at a time
    boundary: int = -1  # the id that starts a new document, if any
    pinned: int = 0  # leading tokens that never drop out: a fill-in GPT's goal
    nothing: int = -1  # the id that stands for the empty text, if there is no boundary

    def of(self, text: list[int], end: int | None = None) -> list[int]:
        """The context of text[end - 1], that token included. Its positions count from 0."""
        end = len(text) if end is None else end
        if end == 0:
            return [self.boundary if self.boundary >= 0 else self.nothing]  # a lone EOS stands for "nothing"
        if end <= self.size:
            seen = text[:end]
        else:
            stride = min(self.stride, self.size - self.pinned)
            dropped = -((self.size - end) // stride) * stride
            seen = text[: self.pinned] + text[self.pinned + dropped : end]
        if self.boundary in seen[1:]:  # earlier documents are out of sight, so no mask is ever needed
            return seen[-1 - seen[::-1].index(self.boundary) :]
        return seen


class Passage(NamedTuple):
    """A text, of whose last `wanted` tokens the states are wanted."""

    window: Window
    text: list[int]
    wanted: int  # one more than its length starts with the state of the empty text


def read_passages(
    model: LanguageModel, reverse: bool, passages: Sequence[Passage], layer: int | None = None
) -> list[Tensor]:
    """(wanted, C) states for each passage, from padded batches and with no cache."""
    pieces = [list(_pieces(passage)) for passage in passages]
    longest_runs: dict[tuple[int, ...], int] = {}  # a piece that several passages share is encoded once
    for tokens, run in (piece for own in pieces for piece in own):
        longest_runs[tokens] = max(run, longest_runs.get(tokens, 0))
    weight, states = next(model.parameters()), {}
    for group in passes(list(longest_runs)):
        encoded = encode_to_layer(model, padded(group, weight.device), reverse, layer)
        for tokens, x in zip(group, encoded, strict=True):
            states[tokens] = x[len(tokens) - longest_runs[tokens] : len(tokens)].clone()
    empty = weight.new_zeros(0, model.config.n_embd)
    return [torch.cat([states[tokens][-run:] for tokens, run in own]) if own else empty for own in pieces]


def passes(texts: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    """Groups that fit in one forward pass, the longest text first. Like lengths keep the padding small."""
    waiting = sorted(texts, key=len)
    while waiting:
        group = [waiting.pop()]
        tokens = longest = len(group[0])
        while waiting and (len(group) + 1) * longest <= min(TOKENS_PER_PASS, 1.1 * tokens + 64 + longest):
            group.append(waiting.pop())
            tokens += len(group[-1])
        yield group


def padded(texts: list[tuple[int, ...]], device: torch.device) -> Tensor:
    """(B, T). Attention is causal, so what follows a text's end changes none of its states."""
    T = max(map(len, texts))
    return torch.tensor([text + text[-1:] * (T - len(text)) for text in texts], device=device)


def _pieces(passage: Passage) -> Iterator[tuple[tuple[int, ...], int]]:
    """Each window that the text is read through, and how many of the wanted states are at its end."""
    window, text, count = passage
    if 0 < count <= len(text) == len(window.of(text)):  # the usual case: all of it is in sight
        yield tuple(text), count
        return
    seen, run = list[int](), 0
    for end in range(len(text) - count + 1, len(text) + 1):
        longer = window.of(text, end)
        if run and len(longer) <= len(seen):  # the window has moved
            yield tuple(seen), run
            run = 0
        seen, run = longer, run + 1
    if run:
        yield tuple(seen), run


def checked_layer(model: LanguageModel, layer: object, reverse: bool = False) -> int:
    """0 is the embeddings and n the output of block n, the last one normalised. Negative ones count back."""
    depth = len(model.encoders()[reverse].blocks)
    if isinstance(layer, bool) or not isinstance(layer, Integral) or not -depth - 1 <= int(layer) <= depth:
        raise UserError(f"there is no layer {layer!r}; use 0 (the embeddings) to {depth}, or -1 for the last")
    return int(layer) % (depth + 1)


def encode_to_layer(model: LanguageModel, tokens: Tensor, reverse: bool, layer: int | None) -> Tensor:
    """(B, T) tokens -> (B, T, C) states of that layer, or of the last."""
    if layer is None or (layer := checked_layer(model, layer, reverse)) == checked_layer(model, -1, reverse):
        return model.encode(tokens, reverse)
    blocks, inputs = model.encoders()[reverse].blocks, list[Tensor]()
    with blocks[layer].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        model.encode(tokens, reverse)
    return inputs[0]
