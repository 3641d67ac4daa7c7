"""One text to write or to score: its settings, and its prompt and goal as the model's encoders read them.

Writing leftward is writing rightward with the encoders exchanged, so this file turns "prompt" and
"goal" into "near", the text that grows, and "far", the text that it grows toward. Both are in the order
in which their encoder reads them. Decoding and search then need no direction.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from nanobst import check
from nanobst.errors import UserError
from nanobst.language_model import LanguageModel
from nanobst.randomness import derive_seed
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.windows import Passage, Window, long_stride, read_passages
from nanobst.tokenizer.base import Tokenizer
from nanobst.tokenizer.edges import Cut

Ending = Literal["", "eos", "stop", "length"]  # "" while a text is still being written
NEW_TOKENS, NEW_TOKENS_WITHOUT_HEAD = 500, 32  # a model that cannot see its goal would wander far from it
STEERED_TOKENS = 12  # in a range of lengths, a text that comes this near to the longest is steered to it
SCORED_TEXTS, SCORED_LOGITS = 64, 512  # at a time, which bounds the memory that scoring takes


def reads_both_ways(model: LanguageModel) -> bool:
    return len(model.encoders()) == 2


def decodes_itself(model: LanguageModel) -> bool:
    return hasattr(model, "generate_batch")


def is_fim(model: LanguageModel) -> bool:
    return model.config.gpt_mode == "fim"


def takes_goal(model: LanguageModel) -> bool:
    """Whether its predictions depend on a goal. Any other model reaches one by choosing among its draws."""
    return reads_both_ways(model) or is_fim(model)


def takes_length(model: LanguageModel) -> bool:
    """Whether it can be told how far away its goal is. A GPT's config may hold a BST's keys."""
    return reads_both_ways(model) and model.config.bst_told_gaps > 0


def check_request(model: LanguageModel, decoding: Decoding, has_goal: bool) -> None:
    mode = decoding.sampling_mode
    if decoding.draft_tokens and (decodes_itself(model) or not hasattr(model, "draft")):
        raise UserError("draft_tokens needs a model with a `draft` method, such as nextlat or mtp; drop it")
    if decodes_itself(model):
        if mode != "AR":
            raise UserError(f"this model writes through its own generate_batch; drop sampling_mode={mode}")
        return
    check.require_decodable(model)
    if mode not in ("AR", "beam") and not reads_both_ways(model):
        raise UserError(f"sampling_mode={mode} needs a BST; this GPT can use AR or beam")
    if decoding.reverse and not model.learns_to_write_leftward():
        raise UserError(f"this model never learned the previous token, so {mode} is out; use AR or beam")
    if has_goal and mode != "AR" and not takes_goal(model):
        raise UserError(
            f"{mode} toward a goal needs a BST or a GPT trained with gpt_mode=fim; this GPT can use AR"
        )


class WritingTask:
    """Write between `prompt` and `goal`, both ids in reading order. The prompt has its prefix, if any."""

    prompt_text = goal_text = ""  # as a Sample shows them
    spaces_given = 0  # spaces that the prompt's text ends in, but that the model is left to write
    heals = False  # a token may reach across the prompt's end or the goal's start
    prompt_part = goal_part = ""  # what such a token holds of them; `prompt` and `goal` are without it

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        prompt: list[int],
        goal: list[int],
        decoding: Decoding,
    ) -> None:
        check_request(model, decoding, bool(goal))
        self.model: Any = model  # it may have any of the optional methods
        self.tokenizer, self.decoding, self.reverse = tokenizer, decoding, decoding.reverse
        self.prompt, self.goal, self.eos = prompt, goal, model.config.eos_id
        self.stops = [decoding.stop] if decoding.stop else []  # texts that end a sample
        self._lay_out()
        # Whether there is text to write toward. Two whole sentences often join best with nothing between them,
        # which is never what was asked for.
        self.fills_in = self.far[-1] != self.eos if self.far else bool(first_document(goal, self.eos))
        self.least, self.limit = self._lengths()

    def _lay_out(self) -> None:
        """Set what each encoder reads before the text, and the windows through which it does."""
        model, tokenizer, decoding, eos = self.model, self.tokenizer, self.decoding, self.eos
        is_open = decoding.open_goal and (self.goal or self.goal_part)
        self.opening = tokenizer.prompt_prefix
        self.closing = [eos] if tokenizer.goal_suffix and not is_open else []  # the goal ends a document
        left, right, pinned, self.too_long = self.prompt, self.closing + self.goal[::-1], 0, False
        if tokenizer.fim_id is not None and is_fim(model):  # EOS goal <|fim|> text
            if is_open and tokenizer.has_documents:
                raise UserError("a fim GPT learned only goals that end a text; use a BST for others")
            goal, T = first_document(self.goal, eos), model.config.context_size
            room = max(0, 3 * T // 4 - 2)  # the text keeps a quarter
            self.opening, self.too_long = [eos, *goal[:room], tokenizer.fim_id], len(goal) > room
            left, right = self.opening + last_document(self.prompt, eos), []
            pinned = min(len(self.opening), T - 1)
        self.added = list(model.after_prompt(list(left)))
        if self.added and self.reverse:
            raise UserError("this model adds tokens after a prompt, so it writes only rightward; use AR")
        left = left + self.added
        self.too_long |= len(left) > model.encoder_context() or len(right) > model.encoder_context(True)

        def window(reverse: bool, pinned: int = 0) -> Window:
            return Window(model.encoder_context(reverse), 1, model.document_boundary(reverse), pinned, eos)

        near, far = (right, left) if self.reverse else (left, right)
        near_window, far_window = window(self.reverse, pinned), window(not self.reverse)
        if not near and near_window.boundary < 0:  # an imported model needs some token to start from
            near = [max(eos, 0)]
        self.near = near_window.of(near) if near else []
        self.far = far_window.of(far) if reads_both_ways(model) else []
        stride = decoding.window_stride or (long_stride(model.config) if decoding.searches else 1)
        self.window, self.far_window = replace(near_window, stride=stride), replace(far_window, stride=stride)

    def _lengths(self) -> tuple[int, int]:
        """The fewest and the most tokens to write. A model that cannot stop is held to the data's length."""
        config, decoding = self.model.config, self.decoding
        if decoding.length:
            return max(decoding.min_new_tokens, decoding.length[0]), decoding.length[-1]
        least, limit, answer = decoding.min_new_tokens, decoding.max_new_tokens, config.answer_length or None
        if limit is None:
            is_blind = self.fills_in and not (takes_goal(self.model) or decodes_itself(self.model))
            limit = max(least, NEW_TOKENS_WITHOUT_HEAD) if is_blind else NEW_TOKENS
        if self.tokenizer.rows_fill_context and not config.stargraph_min_path_length:
            answer = config.block_size - 1 - len(self.prompt)
        if answer is not None and (decodes_itself(self.model) or not self.model.learns_to_stop()):
            limit = min(limit, max(0, answer - len(self.goal)))
            least = limit if decodes_itself(self.model) else least
        return max(least, int(self.fills_in)), limit

    @functools.cached_property
    def first_number(self) -> int:
        """Its samples are numbered from here, so that their random draws are no other prompt's."""
        return derive_seed(*self.prompt, "goal", *self.goal) // 2  # which leaves room to count on

    @functools.cached_property
    def end_ids(self) -> list[int]:
        """The EOS that the model was trained with, which may not be the tokenizer's, and its other end tokens."""
        others = [token for token in self.tokenizer.end_ids if token != self.tokenizer.eos_id]
        return [token for token in (self.eos, *others) if token >= 0]

    @functools.cached_property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @functools.cached_property
    def banned(self) -> Tensor:
        """(V,) True for the ids that no text holds: the vocabulary's padding and <|fim|>."""
        return torch.arange(self.model.config.vocab_size, device=self.device) >= self.tokenizer.plain_size

    @property
    def ahead(self) -> list[int]:
        """The text that it writes toward, in the order of writing, up to and including the first EOS."""
        text = self.prompt[::-1] if self.reverse else self.goal + self.closing
        return text[: len(first_document(text, self.eos)) + 1]

    def changed(self, **changes: Any) -> "WritingTask":
        """With another prompt, goal or decoding, and the same lengths."""
        task = copy.copy(self)
        vars(task).update(changes)
        task._lay_out()
        return task

    def without(self, cut: Cut, of_prompt: bool) -> "WritingTask":
        """With the end of its prompt, or the start of its goal, left for the model to write."""
        if of_prompt:
            return self.changed(prompt=cut.of(self.prompt, at_end=True), prompt_part=cut.part)
        return self.changed(goal=cut.of(self.goal, at_end=False), goal_part=cut.part)

    def with_nothing_ahead(self) -> "WritingTask":
        task = copy.copy(self)
        task.far, task.fills_in = [self.eos], False
        return task

    def before_last(self, count: int) -> list[int]:
        """What the encoder reads before the last `count` tokens of `near`."""
        return self.near[: len(self.near) - count] or [max(self.eos, 0)] * bool(count)

    def overflows(self, written: int) -> bool:
        """Was the last of this many tokens written without all of the text in sight?"""
        return self.too_long or len(self.near) + written - 1 > self.window.size

    def gap(self, written: list[int], count: int | None = None) -> int:
        """The j - i to tell the head after the first `count` written tokens, or 0 to tell it nothing."""
        count = len(written) if count is None else count
        last = written[count - 1] if count else self.near[-1] if self.near else self.eos
        if not (self.decoding.length and self.fills_in) or last == self.eos:
            return 0  # training tells no gap beside an empty side
        may_end_freely = self.least <= count < self.limit - STEERED_TOKENS
        return 0 if may_end_freely else max(0, self.limit - count + 1)

    def log_probs(
        self, near: Tensor, far: Tensor | None, other_head: bool = False, gaps: Sequence[int] = ()
    ) -> Tensor:
        """(..., V) for the token beside `near` or, with `other_head`, the one beside `far`."""
        states = (far, near) if self.reverse else (near, far)
        if any(gaps) and takes_length(self.model):
            states = self.model.tell_gap(*states, torch.tensor(gaps, device=self.device))
        return self.model.predict(*states, self.reverse != other_head).float().log_softmax(dim=-1)

    def allowed(self, log_probs: Tensor, may_end: Sequence[bool]) -> Tensor:
        """(B, V) with -inf for the ids that no text holds, and for the end tokens in the rows that may not end."""
        log_probs = log_probs.masked_fill(self.banned, -torch.inf)
        short = [row for row, may in enumerate(may_end) if not may]
        for token in self.end_ids if short else []:
            log_probs[short, token] = -torch.inf
        return log_probs

    @property
    def needs_words(self) -> bool:
        """Unless a length was asked for, spaces alone do not make a fill-in."""
        return self.fills_in and not self.decoding.length

    def is_blank(self, written: list[int]) -> bool:
        later = (self.tokenizer.token_bytes(token) for token in written[1:])
        return self.needs_words and not self.spelling(written[:1]).strip() and all(map(bytes.isspace, later))

    def may_end(self, written: list[int]) -> bool:
        return (0 if self.is_blank(written) else len(written)) >= self.least

    def spelling(self, written: list[int], is_whole: bool = False) -> bytes:
        """Of a text's first tokens, less what they hold of the near text or, if they are all of it, of both."""
        data = b"".join(map(self.tokenizer.token_bytes, self.in_reading_order(written)))
        start = len(self.prompt_part.encode()) * (is_whole or not self.reverse)
        return data[start : max(start, len(data) - len(self.goal_part.encode()) * (is_whole or self.reverse))]

    def ending(self, written: list[int]) -> Ending:
        if written and written[-1] in self.end_ids:
            return "eos"
        for stop in (text.encode(errors="replace") for text in self.stops):
            recent = self.in_reading_order(written[-len(stop) :])  # a token is at least one byte
            data = b"".join(map(self.tokenizer.token_bytes, recent))
            if stop in (data if len(recent) < len(written) else self.spelling(written)):
                return "stop"
        return "length" if len(written) >= self.limit else ""

    def text_of(self, tokens: list[int], goal: Sequence[int] = ()) -> str:
        """The text that `tokens` add between the prompt and this goal."""
        text, part = self.tokenizer.decode_between(self.prompt, tokens, goal), self.prompt_part
        # At a text's start, some tokenizers leave out a token's space.
        part = part if text.startswith(part) else part.lstrip(" ")
        text = text.removeprefix(part).removesuffix(self.goal_part)
        return text[: self.spaces_given].lstrip(" ") + text[self.spaces_given :]

    def in_reading_order(self, written: list[int]) -> list[int]:
        return written[::-1] if self.reverse else written


def first_document(tokens: list[int], eos: int) -> list[int]:
    return tokens[: [*tokens, eos].index(eos)]


def last_document(tokens: list[int], eos: int) -> list[int]:
    return first_document(tokens[::-1], eos)[::-1]


def far_states(tasks: Sequence[WritingTask]) -> Tensor | None:
    """(B, C) states of the texts that these tasks write toward; None if the model has one encoder."""
    if not tasks[0].far:
        return None
    passages = [Passage(task.far_window, task.far, 1) for task in tasks]
    return torch.cat(read_passages(tasks[0].model, not tasks[0].reverse, passages))


# ---- The probability of texts that are given


class Likelihood(NamedTuple):
    log_probs: Tensor  # (N,) of each token, given those written before it
    is_greedy: Tensor  # (N,) whether it was the likeliest one


def likelihoods(
    tasks: Sequence[WritingTask], texts: Sequence[list[int]], advance: Callable[[int], object] = int
) -> list[Likelihood]:
    """Of each text, in the order of writing, as its task's continuation. The tasks share a model and a mode."""
    if tasks:
        check.require_decodable(tasks[0].model)
    if any(task.goal and not takes_goal(task.model) for task in tasks):
        raise UserError("this model's probabilities take no goal; drop it, or score it as part of the text")
    found: dict[int, Likelihood] = {}
    order = sorted(range(len(tasks)), key=lambda n: (len(tasks[n].near) + len(texts[n]), tasks[n].near))
    for first in range(0, len(order), SCORED_TEXTS):
        chosen = order[first : first + SCORED_TEXTS]
        found.update(zip(chosen, _score_batch([(tasks[n], texts[n]) for n in chosen]), strict=True))
        advance(len(chosen))
    return [found[n] for n in range(len(tasks))]


def _score_batch(pairs: list[tuple[WritingTask, list[int]]]) -> list[Likelihood]:
    first, lengths = pairs[0][0], [len(text) for _, text in pairs]
    passages = [Passage(task.window, task.near + text[:-1], len(text)) for task, text in pairs]
    near = torch.cat(read_passages(first.model, first.reverse, passages))
    if (far := far_states([task for task, _ in pairs])) is not None:
        far = far.repeat_interleave(torch.tensor(lengths, device=first.device), dim=0)
    gaps = [task.gap(text, n) for task, text in pairs for n in range(len(text))]
    return score_states(first, near, far, [text for _, text in pairs], gaps)


def score_states(
    task: WritingTask, near: Tensor, far: Tensor | None, texts: list[list[int]], gaps: Sequence[int] = ()
) -> list[Likelihood]:
    """`near` and `far` are (N, C), for all the tokens of the texts in turn."""
    targets, lengths = torch.tensor([*chain(*texts)], device=task.device), list(map(len, texts))
    log_probs, is_greedy = torch.zeros(len(targets)), torch.zeros(len(targets), dtype=torch.bool)
    for start in range(0, len(targets), SCORED_LOGITS):
        rows = slice(start, start + SCORED_LOGITS)
        every = task.log_probs(near[rows], None if far is None else far[rows], gaps=gaps[rows])
        log_probs[rows] = every.gather(1, targets[rows, None])[:, 0]
        is_greedy[rows] = every.argmax(dim=1) == targets[rows]
    return list(map(Likelihood, log_probs.split(lengths), is_greedy.split(lengths)))
