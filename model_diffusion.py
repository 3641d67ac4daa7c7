"""Masked diffusion (Sahoo et al., 2024, arXiv 2406.07524): hide some tokens, and predict them from both sides.

State t predicts token t + 1, as in a GPT, so a GPT's weights are a good start (Gong et al., arXiv 2410.17891).
A slot is a token that may be hidden: any token of running text, or a place on a canvas, which is padded with EOS.
Shapes: B rows, T positions. docs/models.md explains the loss and the canvas.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_gpt import GPT
from nanobst.batch import Batch, Inputs, Loss
from nanobst.config import Config
from nanobst.data.splits import Split
from nanobst.errors import UserError, warn
from nanobst.keys import key
from nanobst.nn.chunked import score_predictions
from nanobst.randomness import uniform
from nanobst.sampling.requests import Request

PADDING_CHANCE = 0.3  # of an EOS, from which a slot looks like padding; a higher one gives longer samples
warn_once = functools.cache(warn)


@dataclass(frozen=True)
class Keys:
    diffusion_order: Literal["margin", "confidence", "random"] = key(
        "margin", "which slots come first: those whose top token leads by most, the likeliest, or any"
    )
    diffusion_passes: int = key(0, "passes in which to reveal all slots; 0 = one for each", least=0)
    diffusion_canvas: int = key(0, "slots for an answer and its EOS; raised to fit the longest", least=0)
    diffusion_row: int = key(0, "slots for a row of a task's documents; raised to fit the longest", least=0)
    diffusion_mixed: bool = key(False, "whether it learned running text beside answers; set from the data")
    diffusion_val_masks: int = key(4, "masks for each row over which validation averages the bound", least=1)


@dataclass(kw_only=True)
class Noise(Inputs):
    """`scored` marks the slots. `count` leaves out a canvas's padding, so that the loss compares with a GPT's."""

    order: Tensor  # (B, T) each slot's rank in a random order; the first k are hidden
    share: Tensor  # (B, 1) in [0, 1): decides k
    lengths: Tensor  # (B, 1) positions before the padding
    is_text: Tensor  # (B, 1) False for a prompt with its answer
    turns: Tensor  # (B, 1) how many answers of a chat the drawn one stands for


class Window(NamedTuple):
    tokens: list[int]
    length: int  # how many of them are read
    is_text: bool


def rows_per_pass(width: int) -> int:
    return max(1, 2**22 // width**2)  # each row has a (width, width) mask


def both_ways(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return key >= 0


class Diffusion(GPT):
    left_to_right = False
    fused_loss = True
    bounds = ("loss",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.gpt_mode == "fim":
            raise UserError("diffusion fills in without rearranged text; use gpt_mode=next_token")
        self.keys, self.mask_id = config.own(Keys), config.vocab_size
        self.mask_embedding = nn.Embedding(1, config.n_embd)
        self.end_embedding = nn.Embedding(1, config.n_embd)
        self.init_weights()

    @classmethod
    def keys_for_data(cls, config: Config, splits: Sequence[Split]) -> dict[str, Any]:
        own, first = config.own(Keys), splits[0]
        canvas = max(own.diffusion_canvas, *(split.longest_answer for split in splits))
        row = max(own.diffusion_row, *(split.longest_documents for split in splits))
        return {
            "diffusion_canvas": canvas if first.longest_answer else 0,
            "diffusion_row": row if any(split.longest_documents for split in splits) else 0,
            "diffusion_mixed": first.is_mixed,
        }

    def embed(self, tokens: Tensor) -> Tensor:
        """An EOS belongs to the next document, so the token before it carries the news that its own ends."""
        is_hidden, is_last = tokens == self.mask_id, F.pad(tokens == self.config.eos_id, (-1, 1))
        x = self.token_embedding(tokens.masked_fill(is_hidden, 0))
        x = torch.where(is_hidden[..., None], self.mask_embedding.weight, x)
        return x + is_last[..., None] * self.end_embedding.weight

    def read(self, tokens: Tensor, lengths: Tensor, is_text: Tensor) -> Tensor:
        """(B, T, C) states. Only an EOS that shows divides a text: a hidden one would give itself away."""
        place = torch.arange(tokens.size(1), device=tokens.device)
        tokens = tokens.masked_fill(place >= lengths, self.mask_id)
        positions = torch.where(is_text, self.positions(tokens), place) * (place < lengths)
        return self.encode(tokens, False, positions, mask=both_ways)

    # ---- The loss

    def plan(self, batch: Batch, seeds: np.ndarray) -> Noise:
        tokens, slots, turns, has_answer, count = self.on_canvas(batch, uniform(~seeds, 1))
        draws = torch.from_numpy(uniform(seeds, 1 + slots.size(1)))
        order = draws[:, 1:].masked_fill(~slots, 1).argsort(dim=1).argsort(dim=1)
        lengths = (slots * torch.arange(1, slots.size(1) + 1)).amax(dim=1)
        return Noise(
            tokens, slots, None, count, masked=(True,), unpadded_lengths=lengths, order=order,
            share=draws[:, :1].float(), lengths=lengths[:, None], is_text=~has_answer, turns=turns,
        )  # fmt: skip

    def on_canvas(self, batch: Batch, draws: np.ndarray) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
        """Pad with EOS to a fixed number of slots, or their number would tell the model where a text ends.

        Of a chat's answers one is drawn, and what follows it is dropped. Running text needs no padding.
        """
        scored, size, eos = self.scored(batch), self.config.block_size, self.config.eos_id
        (B, T), is_used = scored.shape, scored.any(dim=1, keepdim=True)
        is_graded = has_answer = torch.zeros_like(is_used)
        # A piece of a long row may have no graded token. Unlike a mixture's text, it does not fill its row.
        if batch.graded is not None:
            is_graded = (scored & batch.graded).any(dim=1, keepdim=True)
            has_answer = is_graded | (is_used & ~batch.scored.all(dim=1, keepdim=True))
        turn = (scored & ~F.pad(scored, (1, -1))).cumsum(dim=1)
        turns = torch.where(has_answer, turn[:, -1:], 1)
        chosen = 1 + (torch.from_numpy(draws) * turns).long()
        start = (turn < chosen).sum(dim=1, keepdim=True)
        end = torch.where(has_answer, start + (self.keys.diffusion_canvas or size), self.keys.diffusion_row)
        end = end.clamp(max=size) * is_used
        width = max(T, int(end.max()))
        # The compiler wants few shapes, but FLOPs are counted on lone rows, which must stay unpadded.
        if width > T and B > 1 and self.config.compile:
            width = min(size, 1 << (width - 1).bit_length())
        place, more = torch.arange(width), (0, width - T)
        real = F.pad(scored & ((turn == chosen) | ~has_answer), more)
        slots = ((place >= start) & (place < end)) | (real & ~is_graded)
        tokens = F.pad(batch.tokens, more, value=eos).masked_fill(F.pad(slots & ~real, (1, 0)), eos)
        return tokens, slots, turns, has_answer, int(scored.sum() - (real & ~slots).sum())

    def terms(self, inputs: Noise, share: Tensor) -> list[Tensor]:
        """Flat states, targets and weights. With k of n slots hidden, n / k times their loss estimates the bound."""
        n = inputs.scored.sum(dim=1, keepdim=True)
        k = ((share * n).long() + 1).minimum(n)
        hidden = inputs.order < k
        tokens = inputs.tokens[:, :-1].masked_fill(F.pad(hidden, (1, -1)), self.mask_id)
        states = self.read(tokens, inputs.lengths, inputs.is_text)
        weights = hidden * n * inputs.turns / k.clamp(min=1)
        first = self.config.context_length
        return [t[:, first:].flatten(0, 1) for t in (states, inputs.tokens[:, 1:], weights)]

    def forward(self, inputs: Any, scale: Tensor | float = 1.0) -> Loss:
        x, targets, weights = self.terms(inputs, inputs.share)
        return self.prediction_loss(x, targets, weights * scale)

    def measure(self, inputs: Any) -> dict[str, Tensor]:
        masks, sums = self.keys.diffusion_val_masks, []
        for number in range(masks):  # their k are spread evenly over 1..n
            x, targets, weights = self.terms(inputs, (number + inputs.share) / masks)
            losses, _ = score_predictions(self.predict, x, targets, self.config.vocab_size)
            sums.append((losses * weights).sum())
        return {"loss": F.pad(torch.stack(sums).mean()[None], (0, 1), value=inputs.count)}

    def state_after(self, prefixes: list[list[int]]) -> Tensor:
        """(N, C), for a probe: the state that predicts the next token, while all the rest of the row is hidden."""
        rows = [
            prefix + [self.mask_id] * max(1, self.keys.diffusion_row - len(prefix)) for prefix in prefixes
        ]
        states = self.read_rows(*self.stacked([Window(row, len(row), True) for row in rows]))
        return torch.stack([x[len(prefix) - 1].clone() for x, prefix in zip(states, prefixes, strict=True)])

    # ---- Writing

    def generate_batch(self, requests: list[Request]) -> list[list[int]]:
        """A text that does not fit the context is written a window at a time."""
        rows, written = [self.lay_out(request) for request in requests], [list[int]() for _ in requests]
        while busy := [
            n for n, text in enumerate(written) if len(text) < rows[n][1] and self.config.eos_id not in text
        ]:
            windows = [self.window(*rows[n], written[n]) for n in busy]
            filled = self.reveal(windows, [requests[n] for n in busy], [len(written[n]) for n in busy])
            for n, new in zip(busy, filled, strict=True):
                written[n] += new
        return written

    def score_batch(self, requests: list[Request], texts: list[list[int]]) -> list[Tensor]:
        """The exact log-probability of each text, if its slots are revealed from left to right."""
        scores, step = [], rows_per_pass(self.config.block_size)
        for request, text in zip(requests, texts, strict=True):
            row, parts = self.lay_out(request), []
            for first in range(0, len(text), step):
                part = text[first : first + step]
                windows = [self.window(*row, text[: first + n]) for n in range(len(part))]
                before_slots = [window.tokens.index(self.mask_id) - 1 for window in windows]
                states = torch.stack([*self.read_rows(*self.stacked(windows))])[
                    range(len(part)), before_slots
                ]
                parts.append(request.score(self.predict(states), part))
            scores.append(torch.stack(parts).sum())
        return scores

    def lay_out(self, request: Request) -> tuple[list[int], int, list[int]]:
        """The tokens before the slots, the number of slots, and the tokens after them."""
        size, eos = self.config.block_size, self.config.eos_id
        canvas = 0 if self.keys.diffusion_mixed else self.keys.diffusion_canvas
        least, most = request.min_new_tokens, request.max_new_tokens
        before = request.opening + request.prompt or [max(eos, 0)]
        room = size - len(before) if size > len(before) else size // 2
        room = min(room, canvas - 1) if canvas else room  # a canvas's last slot is an EOS, and is never read
        if request.goal and least < most:  # the goal has to stand somewhere
            warn_once("diffusion needs to know how long a gap is, and draws that at random; length=N sets it")
            most = max(least, min(most, room - len(request.goal)))
            least = most = int(torch.randint(least, most + 1, (), generator=request.generator))
        if canvas:
            slots = most if least == most else max(least, room)
            return before, slots, request.goal + [eos] * (room - slots - len(request.goal))
        if request.goal:
            return before, most, request.goal + request.closing
        return (
            before,
            max(most, self.keys.diffusion_row - len(before)),
            [],
        )  # a short row would look like padding

    def window(self, before: list[int], slots: int, after: list[int], written: list[int]) -> Window:
        """What the next passes read. Where not all fits, the text so far keeps half of the context."""
        size, left, canvas = self.config.block_size, slots - len(written), self.keys.diffusion_canvas
        if self.keys.diffusion_mixed and not (after or written) and len(before) <= size:
            # Only the model can tell a question from a text, which goes on if no EOS comes on the canvas.
            tokens = (before + [self.mask_id] * (canvas or size))[: size + 1]
            return Window(tokens, len(tokens) - 1, False)
        before = (before + written)[-max(1, size // 2, size - left - len(after)) :]
        if after and len(before) + left + len(after) > size and left > max(1, size // 4):
            left, after = left - max(1, size // 4), []  # the gap's end waits for a window that shows its goal
        tokens = (before + [self.mask_id] * min(left, size) + after)[: max(2, size)]
        return Window(tokens, len(tokens), self.keys.diffusion_mixed or not canvas)

    def stacked(self, windows: list[Window]) -> list[Tensor]:
        """As the arguments of `read`."""
        rows, *others = zip(*windows, strict=True)
        tokens = nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], batch_first=True)
        columns = tokens, *(torch.tensor(each)[:, None] for each in others)
        return [column.to(self.lm_head.weight.device) for column in columns]

    def read_rows(self, tokens: Tensor, lengths: Tensor, is_text: Tensor) -> Iterator[Tensor]:
        """Each row's states, read in passes whose memory does not grow with the batch."""
        step = rows_per_pass(tokens.size(1))
        for part in zip(tokens.split(step), lengths.split(step), is_text.split(step), strict=True):
            yield from self.read(*part)

    def reveal(self, windows: list[Window], requests: list[Request], done: list[int]) -> list[list[int]]:
        """What fills the hidden slots of each window. Its request has `done` tokens from earlier windows."""
        tokens, lengths, is_text = self.stacked(windows)
        slots, passes = tokens == self.mask_id, self.keys.diffusion_passes or tokens.size(1)
        while len(busy := (tokens == self.mask_id).any(dim=1).nonzero()[:, 0]):
            rows = self.read_rows(tokens[busy], lengths[busy], is_text[busy])
            for n, states in zip(busy.tolist(), rows, strict=True):
                request, hidden = requests[n], (tokens[n] == self.mask_id).nonzero()[:, 0]
                written_before = done[n] + hidden - windows[n].tokens.index(self.mask_id)
                may_end = ((written_before >= request.min_new_tokens) & (not request.goal)).tolist()
                log_probs = request.log_probs(self.predict(states[hidden - 1]), may_end)
                drawn = self.choose(request, log_probs)
                first = self.in_order(request, log_probs, drawn)[: -(-len(hidden) // passes)]
                tokens[n, hidden[first]] = drawn[first]
            passes -= 1
        return [row[own].tolist() for row, own in zip(tokens, slots, strict=True)]

    def choose(self, request: Request, log_probs: Tensor) -> Tensor:
        """Whether a slot is an EOS is drawn apart: temperature and top_k would favour it over any one word."""
        eos = self.config.eos_id
        if not request.temperature or eos < 0 or log_probs[:, eos].isinf().all():
            return request.choose(log_probs)
        words = log_probs.clone()
        words[:, eos] = -torch.inf
        ends = request.choose(torch.stack([words.logsumexp(dim=1), log_probs[:, eos]], dim=1))
        return request.choose(words).masked_fill(ends == 1, eos)

    def in_order(self, request: Request, log_probs: Tensor, drawn: Tensor) -> Tensor:
        """The hidden slots, with those first that are to be revealed first."""

        def shuffled() -> Tensor:
            return torch.randperm(len(drawn), generator=request.generator).to(drawn.device)

        if self.keys.diffusion_order == "random":
            return shuffled()
        if self.keys.diffusion_order == "margin":  # the lead of the likeliest token over the second
            merit = -log_probs.topk(2).values.exp().diff()[:, 0]
        else:
            merit = log_probs.gather(1, drawn[:, None])[:, 0]
        order = merit.argsort(descending=True, stable=True)
        # Padding is the surest of all, and a model that is shown nothing else pads on until little text is left.
        # So when sampling, padding and text take turns at random, as they show in training.
        is_padding = log_probs[order, self.config.eos_id].exp() > PADDING_CHANCE
        if request.temperature and self.config.eos_id >= 0 and is_padding.any():
            pads, ranked = is_padding[shuffled()], order.clone()
            order[pads], order[~pads] = ranked[is_padding], ranked[~is_padding]
        return order
