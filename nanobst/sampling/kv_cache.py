"""Read a batch of growing texts with one encoder, computing each token's keys and values once.

Each row remembers which tokens its slots hold, and what is not there is encoded afresh. That one
rule covers the prompt, a branch of a search, a new document and a window that has moved on.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nanobst import check
from nanobst.config import Config
from nanobst.errors import warn
from nanobst.language_model import LanguageModel
from nanobst.nn import attention
from nanobst.sampling.windows import Passage, Window, padded, passes, read_passages
from nanobst.tokenizer.base import shared_start

FIRST_SLOTS, FEW_TOKENS = 32, 16
SMALL_PRODUCT = 2**22  # multiply-adds, which take about as long as waking the threads
LEAST_ROWS = 8  # reading a matrix from memory takes about as long as multiplying this many rows by it


class Snapshot(NamedTuple):
    """The start of one row, kept so that a branch can go on from it."""

    tokens: list[int]
    memory: dict[Any, Tensor]  # each (layers, heads, len(tokens), D)


class _Layer(NamedTuple):
    """One layer's LayerCache, while the given rows each gain T tokens."""

    reader: "CachedReader"
    layer: int
    rows: Tensor  # (B, 1)
    slots: Tensor  # (B, T) where the new tokens go
    used: int = 0  # slots that the texts fill afterwards; 0 if they are encoded whole, from their starts
    mask: Tensor | None = None  # (B, 1, T, used); None if every token sees every slot

    def _store(self, name: str, x: Tensor) -> Tensor:
        """x is (B, heads, T, D). Returns (B, heads, used, D), which is of use only if the rows are the first B."""
        memory = self.reader.memory_for(name, self.layer, x)
        memory[self.rows, :, self.slots] = x.transpose(1, 2)
        return memory[: len(x), :, : self.used]

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self._store("keys", k), self._store("values", v)
        if self.used:
            return attention.attend_to_any(q, keys, values, self.mask)
        return attention.attend(q, k, v, None, 0.0)

    def keep(self, name: str, x: Tensor) -> None:
        self._store(name, x[:, None])

    def recall(self, name: str, count: int = 1) -> Tensor | None:
        if not self.used or (kept := self.reader.kept.get((name, self.layer))) is None:
            return None
        before = self.slots[:, :1] + torch.arange(-count, 0, device=self.slots.device)
        recalled = self.reader.memory[kept][self.layer, self.rows, 0, before.clamp(min=0)]
        return recalled * (before >= 0)[:, :, None]


class CachedReader:
    """One encoder and its cache, for `rows` texts of up to `length` tokens."""

    def __init__(self, model: LanguageModel, reverse: bool, window: Window, rows: int, length: int) -> None:
        self.model, self.reverse, self.window = model, reverse, window
        self.device, self.layers = next(model.parameters()).device, _cache_size(model.encoders()[reverse])
        self.slots, self.most_slots = 0, min(length, window.size)
        self.memory: dict[Any, Tensor] = {}  # by name and shape, each (layers, rows, heads, slots, D)
        self.kept: dict[tuple[str, int], Any] = {}  # for a name and a layer, its key in `memory`
        self.held: list[list[int]] = [[] for _ in range(rows)]

    def memory_for(self, name: str, layer: int, x: Tensor) -> Tensor:
        """(rows, heads, slots, D), for tensors like x. It is made when a layer first asks for it."""
        key = self.kept[name, layer] = name, x.size(1), x.size(3), x.dtype
        if key not in self.memory:  # zeros, because a masked slot is still multiplied by its weight of 0
            self.memory[key] = x.new_zeros(self.layers, len(self.held), x.size(1), self.slots, x.size(3))
        return self.memory[key][layer]

    def read(self, texts: list[list[int]], count: int = 1) -> Tensor:
        """(B, count, C) states at each text's last `count` tokens. Text i takes row i.

        A `count` of one more than a text's length starts with the state of the empty text.
        """
        if not fits_cache(self.model):
            passages = [Passage(self.window, text, count) for text in texts]
            return torch.stack(read_passages(self.model, self.reverse, passages))
        return self._read_cached(texts, count)

    def read_along(self, starts: list[list[int]], texts: list[list[int]]) -> list[Tensor]:
        """For each row, (len(text) + 1, C) states: after its start, and after each token of its text."""
        longest, filler = max(map(len, texts)), int(self.window.boundary == 0)  # anything but an EOS
        if longest and any(
            held[: len(start) - 1] != start[:-1] for held, start in zip(self.held, starts, strict=False)
        ):
            self.read(starts)  # rows with the same start then share its work
        rows = [
            start + text + [filler] * (longest - len(text)) for start, text in zip(starts, texts, strict=True)
        ]
        return [x[: len(text) + 1] for x, text in zip(self.read(rows, longest + 1), texts, strict=True)]

    def _read_cached(self, texts: list[list[int]], count: int) -> Tensor:
        parts = []
        while count:
            run, windows = self._next_run(texts, count)
            parts.append(self._encode(windows, run))
            count -= run
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def save(self, row: int, length: int) -> Snapshot:
        tokens = self.held[row][:length]
        return Snapshot(tokens, {key: x[:, row, :, : len(tokens)].clone() for key, x in self.memory.items()})

    def restore(self, row: int, snapshot: Snapshot) -> None:
        for key, x in snapshot.memory.items():
            self.memory[key][:, row, :, : len(snapshot.tokens)] = x
        self.held[row] = snapshot.tokens

    def swap(self, a: int, b: int) -> None:
        """Exchange two rows, so that those still being written stay together at the front."""
        if a != b:
            first, second = (self.save(row, self.window.size) for row in (a, b))
            self.restore(a, second)
            self.restore(b, first)

    def _make_room(self, slots: int) -> None:
        """Grow by doubling: most texts end long before their limit, and need not pay for it."""
        if slots > self.slots:
            more = max(slots, min(max(2 * slots, FIRST_SLOTS), self.most_slots)) - self.slots
            self.memory = {key: F.pad(x, (0, 0, 0, more)) for key, x in self.memory.items()}
            self.slots += more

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
        unread = max(
            (len(windows[row]) - shared_start(self.held[row], windows[row]) for row in stale), default=0
        )
        if stale and unread <= min(FEW_TOKENS, min(map(len, windows)) - 1):  # only their ends have changed
            return self._encode(windows, unread)[:, -run:]
        self.held[: len(windows)] = windows
        self._make_room(max(map(len, windows)))
        if stale:
            states = self._fill(stale, run)
            if len(stale) == len(windows):
                return states

        device, lengths = self.device, [len(w) for w in windows]
        B, used = len(windows), max(lengths)
        shown = run + self.model.config.token_shift  # a shifted token is half the one before it
        tokens = torch.tensor([[0, *w[-shown:]][-shown:] for w in windows], device=device)
        slots = torch.tensor(lengths, device=device)[:, None] + torch.arange(-run, 0, device=device)
        rows, mask = torch.arange(B, device=device)[:, None], None
        if run > 1 or min(lengths) < used:
            mask = torch.arange(used, device=device) <= slots[:, None, :, None]
        cache = [_Layer(self, layer, rows, slots, used, mask) for layer in range(self.layers)]
        with threads_for(B * run, self.model.config):
            return self.model.encode(tokens, self.reverse, slots, cache)

    def _fill(self, rows: list[int], run: int) -> Tensor:
        """Encode all that these rows should hold. Rows with the same text, as at a prompt, share the work."""
        texts = [tuple(self.held[row]) for row in rows]
        owners, device = dict(zip(texts, rows, strict=True)), self.device
        states: dict[tuple[int, ...], Tensor] = {}
        for group in passes(list(owners)):
            tokens = padded(group, device)
            index = torch.tensor([owners[text] for text in group], device=device)
            positions = torch.arange(tokens.size(1), device=device)[None]
            cache = [_Layer(self, layer, index[:, None], positions) for layer in range(self.layers)]
            encoded = self.model.encode(tokens, self.reverse, positions, cache)
            states |= {text: x[: len(text)][-run:] for text, x in zip(group, encoded, strict=True)}
        for text, row in zip(texts, rows, strict=True):
            if row != owners[text]:
                for x in self.memory.values():
                    x[:, row, :, : len(text)] = x[:, owners[text], :, : len(text)]
        return torch.stack([states[text] for text in texts])


def _cache_size(encoder: Any) -> int:
    """An encoder of the user's need not have `blocks`, and is then found not to fit the cache."""
    if not hasattr(encoder, "blocks"):
        return 0
    return encoder.cache_size() if hasattr(encoder, "cache_size") else len(encoder.blocks)


def fits_cache(model: Any) -> bool:
    """A model may mix positions in a way that the cache knows nothing of. It then writes without one."""
    if not model.use_cache:
        return False
    answers = model.checked
    if "cache" not in answers:
        with torch.inference_mode(False), torch.no_grad(), check.no_side_effects(model):
            text = check.made_up_row(model.eval()).tokens[0, :-1].tolist()
            answers["cache"] = all(_reads_alike(model, bool(n), text) for n in range(len(model.encoders())))
        if not answers["cache"]:
            _warn_once(model.__class__)
    return answers["cache"]


def _reads_alike(model: LanguageModel, reverse: bool, text: list[int]) -> bool:
    """Whether the last three states are the same if their tokens come one and then two at a time."""
    if len(text) < 4:
        return False
    window = Window(len(text))
    [plain] = read_passages(model, reverse, [Passage(window, text, 3)])
    try:
        reader = CachedReader(model, reverse, window, 1, len(text))
        reader._read_cached([text[:-3]], 1)
        cached = torch.cat([reader._read_cached([text[:-2]], 1)[0], reader._read_cached([text], 2)[0]])
    except (RuntimeError, IndexError, TypeError):  # it has a mask or shapes of its own, or takes no cache
        return False
    return check.agree(cached, plain, check.tolerance(model))


@functools.cache  # training checks a new copy of the model at each validation
def _warn_once(kind: type) -> None:
    warn(f"the KV cache does not fit the layers of {kind.__name__}, so it writes without one, more slowly")


@contextmanager
def threads_for(tokens: int, config: Config) -> Iterator[None]:
    """A small model reads a few tokens faster on one thread than on several.

    Waking the others takes longer than such an operator runs. On an AMD processor, MKL wakes them twice for any
    product of two rows or more, which would cost speculative decoding all that it gains.
    """
    usual = torch.get_num_threads()
    product = max(tokens, LEAST_ROWS) * config.n_embd * max(4 * config.n_embd, config.vocab_size)
    if usual == 1 or product > SMALL_PRODUCT or not torch.backends.openmp.is_available():
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
