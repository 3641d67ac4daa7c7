"""One text to write: its settings, and its prompt and goal as the model's encoders read them.

Writing leftward is writing rightward with the encoders exchanged, so this file turns "prompt" and
"goal" into "near", the text that grows, and "far", the text that it grows toward. Both are in the order
in which their encoder reads them. Decoding and search then need no direction.
"""

import copy
import functools
import typing
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from nanobst import check
from nanobst.config import SamplingMode
from nanobst.errors import UserError
from nanobst.randomness import derive_seed
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.kv_cache import CachedReader
from nanobst.sampling.windows import Network, Window, long_stride
from nanobst.tokenizer.kinds import Tokenizer

Ending = Literal["", "eos", "stop", "length"]  # "" while a text is still being written
STEERED_TOKENS = 12  # in a range of lengths, a text that comes this near to the longest is steered to it


def reads_both_ways(model: Network) -> bool:
    return len(model.encoders()) == 2


def decodes_itself(model: Network) -> bool:
    return hasattr(model, "generate_batch")


def takes_goal(model: Network) -> bool:
    return reads_both_ways(model) or model.config.gpt_mode == "fim"


def takes_length(model: Network) -> bool:
    """Whether it can be told how far away its goal is. A GPT's config may hold a BST's keys."""
    return reads_both_ways(model) and model.config.bst_told_gaps > 0


def check_request(model: Network, mode: str, has_goal: bool) -> None:
    if decodes_itself(model):
        if mode != "AR":
            raise UserError(f"this model writes through its own generate_batch; drop sampling_mode={mode}")
        return
    check.require_decodable(model)
    modes = typing.get_args(SamplingMode) if reads_both_ways(model) else ("AR", "beam")
    if mode not in modes:
        raise UserError(f"sampling_mode={mode} needs a BST; this GPT can use {' or '.join(modes)}")
    if mode.startswith("reverse_") and not model.learns_to_write_leftward():
        raise UserError(
            f"this model never learned the previous token, so it cannot use {mode}; use AR or beam"
        )
    if has_goal and not takes_goal(model):
        raise UserError(
            "a goal needs a BST or a GPT trained with gpt_mode=fim; this GPT can use AR or beam with no goal"
        )


class WritingTask:
    """Write between `prompt` and `goal`, both ids in reading order. The prompt has its prefix, if any."""

    def __init__(
        self, model: Network, tokenizer: Tokenizer, prompt: list[int], goal: list[int], decoding: Decoding
    ) -> None:
        check_request(model, decoding.sampling_mode, bool(goal))
        if decoding.draft_tokens and (decodes_itself(model) or not hasattr(model, "draft")):
            raise UserError(
                "draft_tokens needs a model with a `draft` method, such as nextlat or mtp; drop it"
            )
        self.model, self.tokenizer, self.decoding, self.reverse = model, tokenizer, decoding, decoding.reverse
        config, eos = model.config, model.config.eos_id
        self.prompt, self.goal, self.limit = prompt, goal, decoding.max_new_tokens
        least, needs_length = decoding.min_new_tokens, decodes_itself(model) or not model.learns_to_stop()
        if decoding.length:
            self.limit = decoding.length[-1]
        elif needs_length and (length := self._answer_length()) is not None:
            self.limit = min(self.limit, max(0, length - len(goal)))
            least = self.limit if decodes_itself(model) else least
        self.stops = [decoding.stop] if decoding.stop else []  # texts that end a sample
        self.spaces_given = 0  # spaces that the prompt's text ends in, but that the model is left to write

        # What each encoder reads before the text. A goal ends a document, if training had documents.
        self.opening, self.closing = tokenizer.prompt_prefix, [eos] if tokenizer.goal_suffix else []
        if decoding.open_goal and goal:
            self.closing = []
        sides, T, pinned = (
            [prompt + model.after_prompt(prompt), self.closing + goal[::-1]],
            config.context_size,
            0,
        )
        self.too_long = False
        if tokenizer.fim_id is not None and config.gpt_mode == "fim":
            if decoding.open_goal and goal and tokenizer.has_documents:
                raise UserError(
                    "a gpt_mode=fim model learned only goals that end a text; use a BST for others"
                )
            goal, room = first_document(goal, eos), max(0, 3 * T // 4 - 2)  # the text keeps a quarter
            self.opening, self.too_long = [eos, *goal[:room], tokenizer.fim_id], len(goal) > room
            sides, pinned = [self.opening + last_document(prompt, eos), []], min(len(self.opening), T - 1)
        self.too_long |= len(sides[0]) > model.encoder_context() or len(sides[1]) > model.encoder_context(
            reverse=True
        )

        near, far = sides[::-1] if self.reverse else sides
        near_size, far_size = model.encoder_context(self.reverse), model.encoder_context(not self.reverse)
        exact = Window(near_size, 1, model.document_boundary(self.reverse), pinned, nothing=eos)
        far_exact = Window(far_size, 1, model.document_boundary(not self.reverse), nothing=eos)
        if not near and exact.boundary < 0:  # an imported model needs some token to start from
            near = [max(eos, 0)]
        self.near = exact.of(near) if near else []
        self.far = far_exact.of(far) if reads_both_ways(model) else []
        stride = decoding.window_stride or (long_stride(config) if decoding.searches else 1)
        self.window, self.far_window = replace(exact, stride=stride), replace(far_exact, stride=stride)

        # Whether there is text to write toward. Two whole sentences often join best with nothing between them,
        # which is never what was asked for.
        self.fills_in = self.far[-1] != eos if self.far else bool(goal)
        self.least = max(least, decoding.length[0] if decoding.length else int(self.fills_in))

    def _answer_length(self) -> int | None:
        """How many tokens follow the prompt, if the data says."""
        if self.tokenizer.rows_fill_context and not self.model.config.stargraph_min_path_length:
            return self.model.config.block_size - 1 - len(self.prompt)
        return self.model.config.answer_length or None

    @functools.cached_property
    def first_number(self) -> int:
        """Its samples are numbered from here, so that their random draws are no other prompt's."""
        return derive_seed(*self.prompt, "goal", *self.goal) // 2  # which leaves room to count on

    @functools.cached_property
    def end_ids(self) -> list[int]:
        """The EOS that the model was trained with, which may not be the tokenizer's, and its other end tokens."""
        others = [token for token in self.tokenizer.end_ids if token != self.tokenizer.eos_id]
        return [token for token in (self.model.config.eos_id, *others) if token >= 0]

    @functools.cached_property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @functools.cached_property
    def banned(self) -> Tensor:
        """(V,) True for the ids that no text holds: the vocabulary's padding and <|fim|>."""
        return torch.arange(self.model.config.vocab_size, device=self.device) >= self.tokenizer.plain_size

    def continuing(self, written: list[int]) -> "WritingTask":
        """The task of going on after these tokens, with nothing to write toward."""
        task = copy.copy(self)
        task.near, task.far, task.fills_in = self.near + written, [self.model.config.eos_id], False
        vars(task).pop("far_states", None)  # those of this task's goal
        return task

    def overflows(self, written: int) -> bool:
        """Was the last of this many tokens written without all of the text in sight?"""
        return len(self.near) + written - 1 > self.window.size

    def reader(self, rows: int, new_tokens: int) -> CachedReader:
        return CachedReader(self.model, self.reverse, self.window, rows, len(self.near) + new_tokens + 1)

    def encode_far(self, tokens: list[int]) -> Tensor:
        """(len(tokens), C) states of the encoder that is not writing."""
        return self.model.encode(torch.tensor([tokens], device=self.device), not self.reverse)[0]

    @functools.cached_property
    def far_states(self) -> Tensor | None:
        return self.encode_far(self.far) if self.far else None

    def gap(self, written: list[int], count: int | None = None) -> int:
        """The j - i to tell the head after the first `count` written tokens, or 0 to tell it nothing."""
        count = len(written) if count is None else count
        last = written[count - 1] if count else self.near[-1] if self.near else self.model.config.eos_id
        if not (self.decoding.length and self.fills_in) or last == self.model.config.eos_id:
            return 0  # training tells no gap beside an empty side
        may_end_freely = self.least <= count < self.limit - STEERED_TOKENS
        return 0 if may_end_freely else max(0, self.limit - count + 1)

    def log_probs(
        self, near: Tensor, far: Tensor | None = None, other_head: bool = False, gaps: Sequence[int] = ()
    ) -> Tensor:
        """(..., V) for the token beside `near` or, with `other_head`, the one beside `far`."""
        if far is None and self.far_states is not None:
            far = self.far_states[-1]
        if self.reverse:
            assert far is not None
            near, far = far, near
        if far is not None and any(gaps) and takes_length(self.model):
            near, far = self.model.tell_gap(near, far, torch.tensor(gaps, device=self.device))  # type: ignore[attr-defined]
        return self.model.predict(near, far, self.reverse != other_head).float().log_softmax(dim=-1)

    def allowed(self, log_probs: Tensor, lengths: list[int], tasks: Sequence["WritingTask"] = ()) -> Tensor:
        """(B, V) with -inf for what texts of these lengths may not write next. Each may have its own task."""
        log_probs = log_probs.masked_fill(self.banned, -torch.inf)
        short = [row for row, length in enumerate(lengths) if length < (tasks[row] if tasks else self).least]
        for token in self.end_ids if short else []:
            log_probs[short, token] = -torch.inf
        return log_probs

    def counted(self, written: list[int]) -> int:
        """The length to hold against `least`. Unless a length was asked for, spaces alone do not make a fill-in."""
        needs_words = self.fills_in and not self.decoding.length
        return (
            0
            if needs_words and all(self.tokenizer.token_bytes(t).isspace() for t in written)
            else len(written)
        )

    def ending(self, written: list[int]) -> Ending:
        if written and written[-1] in self.end_ids:
            return "eos"
        for stop in (text.encode(errors="replace") for text in self.stops):
            recent = self.in_reading_order(written[-len(stop) :])  # a token is at least one byte
            if stop in b"".join(map(self.tokenizer.token_bytes, recent)):
                return "stop"
        return "length" if len(written) >= self.limit else ""

    def text_of(self, tokens: list[int], goal: Sequence[int] = ()) -> str:
        """The text that `tokens` add between the prompt and this goal."""
        text = self.tokenizer.decode_between(self.prompt, tokens, goal)
        return text[: self.spaces_given].lstrip(" ") + text[self.spaces_given :]

    def in_reading_order(self, written: list[int]) -> list[int]:
        return written[::-1] if self.reverse else written


def first_document(tokens: list[int], eos: int) -> list[int]:
    return tokens[: [*tokens, eos].index(eos)]


def last_document(tokens: list[int], eos: int) -> list[int]:
    return first_document(tokens[::-1], eos)[::-1]
