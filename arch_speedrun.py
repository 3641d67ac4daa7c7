"""The best small trunk that we have found: llama's, with three parts that cost no matrix product.

    short convolutions   attention's input also holds the positions just before (Allen-Zhu's Canon layers, 2025)
    a bigram table       a row for each token and the one before it joins the embedding (modded-nanogpt)
    value embeddings     each block adds a row for the token to its values (modded-nanogpt)

python train.py config/speedrun_cpu.py --dataset=my_text.txt

docs/findings.md says what each part buys. In one run each, these gained nothing: embedding and U-net skips, ReLU
squared, an embedding norm, a second convolution, a zero output layer, a logit cap and a momentum warm-up.
Shapes: B rows, T positions, C = n_embd, N earlier positions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_gpt import Block, Encoder
from nanobst.config import Config
from nanobst.keys import key
from nanobst.nn.attention import LastQueries, LayerCache, Mask, MaskFunction

REACH = 16  # under a model's own mask, the earlier positions are sought among this many columns
HASH_PRIME = 1_000_003


@dataclass(frozen=True)
class Keys:
    conv_taps: int = key(3, "earlier positions that a convolution reads; 0 = none", least=0, below=REACH + 1)
    bigram_rows: int = key(8192, "rows of the bigram table; 0 = none", least=0)
    value_embeddings: bool = key(True, "give each block a table of values")


class Earlier(NamedTuple):
    """For each position, the N nearest before it that attention would let it see."""

    exists: Tensor  # (B, T, N)
    columns: Tensor | None  # (B, T, N); None if they are simply the N columns before

    def read(self, x: Tensor, count: int, cache: LayerCache | None, name: str) -> Iterator[Tensor]:
        """(B, T, W) x at the nearest `count` of them in turn, with zeros where there is none."""
        T, past = x.size(1), None
        if cache is not None:
            past = cache.recall(name, count)
            cache.keep(name, x)
        x = F.pad(x, (0, 0, count, 0)) if past is None else torch.cat([past, x], dim=1)
        for n in range(count):
            if self.columns is None:
                found = x.narrow(1, count - 1 - n, T)
            else:
                found = x.take_along_dim(count + self.columns[:, :, n, None], dim=1)
            yield found * self.exists[:, :, n, None]


def find_earlier(positions: Tensor, count: int, masked: bool | MaskFunction, heads: int) -> Earlier:
    (B, T), device, reach = positions.shape, positions.device, REACH if callable(masked) else count
    query = torch.arange(T, device=device)[:, None]
    columns = query - torch.arange(1, reach + 1, device=device)  # (T, reach); those below 0 are in the cache
    document = F.pad((positions == 0).cumsum(dim=1), (reach, 0))
    exists = document[:, reach + columns] == document[:, reach + query]
    if not callable(masked):
        return Earlier(exists, None)
    row, head = torch.arange(B, device=device)[:, None, None, None], torch.arange(heads, device=device)
    allowed = masked(row, head[:, None, None], query, columns.clamp(min=0)) & (columns >= 0)
    exists = (exists[:, None] & allowed).all(dim=1)  # what one head may not see, none gets this way
    nearest = exists.byte().argsort(dim=2, descending=True, stable=True)[:, :, :count]
    return Earlier(exists.gather(2, nearest), (query - 1 - nearest).clamp(min=0))


class SpeedrunLayout(NamedTuple):
    """A `Layout`, and one more field."""

    rotary: tuple[Tensor, Tensor] | None
    mask: Mask | LastQueries
    lone_last: bool
    earlier: Earlier


class SpeedrunBlock(Block):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.taps = config.own(Keys).conv_taps
        # A weight for each tap and channel. It is flat, since Muon would take a matrix.
        self.conv = nn.Parameter(torch.zeros(self.taps * config.n_embd)) if self.taps else None

    def forward(
        self, x: Tensor, layout: Any, cache: LayerCache | None = None, values: Tensor | None = None
    ) -> Tensor:
        mixed = self.attn_norm(x)
        if self.conv is not None:
            taps = layout.earlier.read(mixed, self.taps, cache, "normed")
            for earlier, weight in zip(taps, self.conv.view(self.taps, -1), strict=True):
                mixed = mixed.addcmul(earlier, weight)
        attended = self.attn(mixed, layout, cache, values)
        x = x[:, -attended.size(1) :] + self.dropout(attended)
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Speedrun(Encoder):
    reads_tokens = True  # as the objective left them, so a hidden token is hidden from the tables too
    skips_prompts = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.keys, self.bigram_embedding = config.own(Keys), None
        self.blocks = nn.ModuleList(SpeedrunBlock(config) for _ in range(config.n_layer))
        if self.keys.bigram_rows:
            zeros = torch.zeros(self.keys.bigram_rows, config.n_embd)
            self.bigram_embedding = nn.Embedding.from_pretrained(zeros, freeze=False)
        # A row holds the values of all blocks. The last stands for any id of a model's own, such as a mask.
        shape = config.vocab_size + 1, config.n_layer * config.kv_heads * config.head_size
        self.value_embedding = nn.Embedding(*shape) if self.keys.value_embeddings else None

    def layout(
        self, x: Tensor, positions: Tensor, masked: bool | MaskFunction, lone_last: bool = False
    ) -> Any:
        count, rows = max(self.keys.conv_taps, 1), positions.expand(x.shape[:2])
        earlier = find_earlier(rows, count, masked, self.config.n_head)
        return SpeedrunLayout(*super().layout(x, positions, masked, lone_last), earlier)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        masked: bool | MaskFunction,
        lone_last: bool = False,
        cache: Sequence[LayerCache] | None = None,
        tokens: Any = None,
    ) -> Tensor:
        layout: Any
        x, layout = self.begin(x, positions, masked, lone_last)
        tokens = tokens[:, -x.size(1) :]  # with token_shift, a cache shows one more
        if self.bigram_embedding is not None:
            [before] = layout.earlier.read(1 + tokens[:, :, None], 1, cache and cache[0], "tokens")
            rows = (HASH_PRIME * before[:, :, 0] + tokens) % self.keys.bigram_rows
            x = x + self.dropout(self.bigram_embedding(rows))
        values = [None] * len(self.blocks)
        if self.value_embedding is not None:
            values = self.value_embedding(tokens.clamp(max=self.config.vocab_size)).chunk(len(values), dim=2)
        for layer, block in enumerate(self.blocks):
            x = self.run(block, x, layout, None if cache is None else cache[layer], values=values[layer])
        return self.norm(x)
