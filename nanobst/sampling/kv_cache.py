"""Read a batch of growing texts with one encoder, computing each token's keys and values once.

Each row remembers which tokens its slots hold, and what is not there is encoded afresh. That one
rule covers the prompt, a branch of a search, a new document and a window that has moved on.
"""

import functools
import weakref
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nanobst.errors import warn
from nanobst.hardware import compute_dtype
from nanobst.nn import attention
from nanobst.sampling.windows import Network, Passage, Window, padded, passes, read_passages

FIRST_SLOTS = 32
_UNCACHED: weakref.WeakSet[Network] = weakref.WeakSet()  # the models that `check_cache` found it wrong for


class Snapshot(NamedTuple):
    """The start of one row, kept so that a branch can go on from it."""

    tokens: list[int]
    memory: Tensor  # (n_layer, 2, kv_heads, len(tokens), D)


class _Fill(NamedTuple):
    """One layer's cache while whole texts are encoded, each into the first slots of its row."""

    memory: Tensor  # (2, B, kv_heads, slots, D)
    rows: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.memory[0, self.rows, :, : k.size(2)] = k
        self.memory[1, self.rows, :, : v.size(2)] = v
        return attention.attend(q, k, v, None, 0.0)


class _Append(NamedTuple):
    """One layer's cache while each row gains the same number of tokens."""

    memory: Tensor  # (2, B, kv_heads, slots in use, D)
    rows: Tensor  # (B, 1)
    slots: Tensor  # (B, T) where the new tokens go
    mask: Tensor | None  # (B, 1, T, slots in use); None if every token sees every slot

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self.memory
        keys[self.rows, :, self.slots] = k.transpose(1, 2)
        values[self.rows, :, self.slots] = v.transpose(1, 2)
        return attention.attend_to_any(q, keys, values, self.mask)


class CachedReader:
    """One encoder and its cache, for `rows` texts of up to `length` tokens."""

    def __init__(self, model: Network, reverse: bool, window: Window, rows: int, length: int) -> None:
        self.model, self.reverse, self.window = model, reverse, window
        config, weight = model.config, next(model.parameters())
        self.most_slots = min(length, window.size)
        shape = (len(model.encoders()[reverse].blocks), 2, rows, config.kv_heads, 0, config.head_size)
        # Zeros, because a masked slot is still multiplied by its weight of 0.
        self.memory = torch.zeros(shape, dtype=compute_dtype(weight), device=weight.device)
        self.held: list[list[int]] = [[] for _ in range(rows)]

    def read(self, texts: list[list[int]], count: int = 1) -> Tensor:
        """(B, count, C) states at each text's last `count` tokens. Text i takes row i.

        A `count` of one more than a text's length starts with the state of the empty text.
        """
        if self.model in _UNCACHED:
            passages = [Passage(self.window, text, count) for text in texts]
            return torch.stack(read_passages(self.model, self.reverse, passages))
        parts = []
        while count:
            run, windows = self._next_run(texts, count)
            parts.append(self._encode(windows, run))
            count -= run
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def save(self, row: int, length: int) -> Snapshot:
        tokens = self.held[row][:length]
        return Snapshot(tokens, self.memory[:, :, row, :, : len(tokens)].clone())

    def restore(self, row: int, snapshot: Snapshot) -> None:
        self.memory[:, :, row, :, : len(snapshot.tokens)] = snapshot.memory
        self.held[row] = snapshot.tokens

    def swap(self, a: int, b: int) -> None:
        """Exchange two rows, so that those still being written stay together at the front."""
        if a != b:
            first, second = (self.save(row, self.window.size) for row in (a, b))
            self.restore(a, second)
            self.restore(b, first)

    def _make_room(self, slots: int) -> None:
        """Grow by doubling: most texts end long before their limit, and need not pay for it."""
        if slots > self.memory.size(4):
            wanted = max(slots, min(max(2 * slots, FIRST_SLOTS), self.most_slots))
            self.memory = F.pad(self.memory, (0, 0, 0, wanted - self.memory.size(4)))

    def _next_run(self, texts: list[list[int]], count: int) -> tuple[int, list[list[int]]]:
        """How many of the last `count` tokens can be read before some row's window moves, and the windows."""
        run, windows = 1, [self.window.of(text, len(text) - count + 1) for text in texts]
        while run < count:
            longer = [self.window.of(text, len(text) - count + run + 1) for text in texts]
            if any(len(new) <= len(old) for new, old in zip(longer, windows, strict=True)):
                break
            run, windows = run + 1, longer
        return run, windows

    def _encode(self, windows: list[list[int]], run: int) -> Tensor:
        """(B, run, C) states at the end of each window."""
        stale = [row for row, w in enumerate(windows) if self.held[row][: len(w) - run] != w[:-run]]
        self.held[: len(windows)] = windows
        self._make_room(max(map(len, windows)))
        if stale:
            states = self._fill(stale, run)
            if len(stale) == len(windows):
                return states

        device, lengths = self.memory.device, [len(w) for w in windows]
        B, used = len(windows), max(lengths)
        shown = run + self.model.config.token_shift  # a shifted token is half the one before it
        tokens = torch.tensor([[0, *w[-shown:]][-shown:] for w in windows], device=device)
        slots = torch.tensor(lengths, device=device)[:, None] + torch.arange(-run, 0, device=device)
        rows, mask = torch.arange(B, device=device)[:, None], None
        if run > 1 or min(lengths) < used:
            mask = torch.arange(used, device=device) <= slots[:, None, :, None]
        cache = [_Append(layer, rows, slots, mask) for layer in self.memory[:, :, :B, :, :used]]
        return self.model.encode(tokens, self.reverse, slots, cache)

    def _fill(self, rows: list[int], run: int) -> Tensor:
        """Encode all that these rows should hold. Rows with the same text, as at a prompt, share the work."""
        texts = [tuple(self.held[row]) for row in rows]
        owners, device = dict(zip(texts, rows, strict=True)), self.memory.device
        states: dict[tuple[int, ...], Tensor] = {}
        for group in passes(list(owners)):
            tokens, index = (
                padded(group, device),
                torch.tensor([owners[text] for text in group], device=device),
            )
            positions = torch.arange(tokens.size(1), device=device)[None]
            encoded = self.model.encode(
                tokens, self.reverse, positions, [_Fill(x, index) for x in self.memory]
            )
            states |= {text: x[: len(text)][-run:] for text, x in zip(group, encoded, strict=True)}
        for text, row in zip(texts, rows, strict=True):
            if row != owners[text]:
                self.memory[:, :, row, :, : len(text)] = self.memory[:, :, owners[text], :, : len(text)]
        return torch.stack([states[text] for text in texts])


@torch.no_grad()
def check_cache(model: Network) -> None:
    """An edited model may mix positions in a way that the cache knows nothing of. It then writes without one."""
    config = model.config
    text = [token for token in range(min(7, config.vocab_size)) if token != config.eos_id][
        : config.block_size
    ]
    if model in _UNCACHED or len(text) < 2:
        return
    window = Window(len(text))
    for reverse in (False, True)[: len(model.encoders())]:
        [plain] = read_passages(model, reverse, [Passage(window, text, 1)])
        try:
            reader = CachedReader(model, reverse, window, 1, len(text))
            reader.read([text[:-1]])
            error = (reader.read([text])[0] - plain).float().norm() / plain.float().norm()
        except (RuntimeError, IndexError):  # its keys and values have shapes of their own
            error = torch.tensor(torch.inf)
        if error > (0.01 if plain.dtype == torch.float32 else 0.1):  # rounding stays far below this
            _warn_once(type(model))
            _UNCACHED.add(model)
            return


@functools.cache  # training checks a new copy of the model at each validation
def _warn_once(kind: type) -> None:
    warn(
        f"the KV cache does not fit the layers of {kind.__name__}, so it writes without one, which is slower"
    )
