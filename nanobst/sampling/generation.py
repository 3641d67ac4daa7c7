"""Carry out WritingTasks in any mode, in padded batches, and turn their tokens into text as they come."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import torch
from tqdm import tqdm

from nanobst.errors import UserError
from nanobst.sampling import requests
from nanobst.sampling.drafts import Draft, add_tokens, reader_for, steps
from nanobst.sampling.healing import heal
from nanobst.sampling.joining import is_weighed, join
from nanobst.sampling.search import search
from nanobst.sampling.speculation import speculate
from nanobst.sampling.writing_task import Ending, WritingTask, decodes_itself

PROGRESS_AFTER_SECONDS = 2
BATCHES_PER_ROUND = 8  # this many are sorted by length together, and then come out in order
MOST_GAPS = 1000


@dataclass(frozen=True)
class Sample:
    prompt: str
    goal: str
    tokens: list[int]  # the generated ids in reading order, with the EOS that ended them
    generated: str  # their text, without that EOS
    score: float  # their log-probability, or a plan's score; NaN from a model's own generate_batch
    ending: Ending  # why it ended: "eos", "stop" or "length"
    passes: int = field(default=0, compare=False)  # of the model, with draft_tokens; else 0
    prompt_tokens: list[int] = field(default_factory=list, compare=False)  # the ids that `tokens` follow
    reaches_goal: bool | None = field(default=None, compare=False)  # None unless tries were weighed

    @property
    def text(self) -> str:
        return self.prompt + self.generated + self.goal


def generate(
    tasks: Sequence[WritingTask], numbers: Sequence[int] = (), progress: bool = False
) -> list[Sample]:
    """A sample for each task. With `numbers`, those decide the tasks' random draws, and not their prompts."""
    return [event for _, event in stream(tasks, 1, False, progress, numbers) if isinstance(event, Sample)]


@torch.no_grad()
def stream(
    tasks: Sequence[WritingTask],
    count: int,
    live: bool = False,
    progress: bool = False,
    numbers: Sequence[int] = (),
) -> Iterator[tuple[WritingTask, str | Sample]]:
    """For each of `count` samples of each task: pieces that add up to its text, then the Sample itself.

    The tasks share a model and a mode, and each gets the samples that it would get alone.
    If `live`, a lone task's text that grows rightward comes as it is written. Any other is one piece.
    """
    if not tasks:
        return
    decoding = tasks[0].decoding
    live = live and len(tasks) == 1 and decoding.sampling_mode == "AR"
    each, unit = (decoding.rollout_count, " rollouts") if decoding.searches else (count, " samples")
    total, hidden, delay = len(tasks) * each, live or not progress, PROGRESS_AFTER_SECONDS
    with tqdm(total=total, unit=unit, disable=hidden, delay=delay, leave=False, miniters=0) as bar:
        drafts, at_once = _numbered(tasks, count, numbers), BATCHES_PER_ROUND * decoding.rollout_batch_size
        if decoding.searches:  # a search fills its batches with its own rollouts, and gives finished drafts
            drafts, at_once = (draft for task in tasks for draft in search(task, count, bar.update)), 1
        while group := list(islice(drafts, at_once)):
            writing = iter(()) if decoding.searches else _write(group, bar.update)
            for draft in group:  # the others are written alongside, so their turn is soon over
                task, said = draft.task, 0
                while not (draft.ending or draft.look_for_end()):
                    # A character that the next token will complete decodes as U+FFFD for now.
                    if live and len(text := draft.task.text_of(draft.tokens).rstrip("\ufffd")) > said:
                        yield task, text[said:]
                        said = len(text)
                    next(writing)
                if not hidden and bar.format_dict["elapsed"] >= delay:
                    bar.clear()  # or the caller's output would run into it
                sample = _sample(draft)
                yield task, sample.generated[said:]
                yield task, sample
            list(writing)  # which counts the last batch


def _numbered(tasks: Sequence[WritingTask], count: int, numbers: Sequence[int]) -> Iterator[Draft]:
    seen: Counter[int] = Counter()  # a repeated prompt goes on to new samples
    for index, task in enumerate(tasks):
        first = numbers[index] if numbers else task.first_number + seen[task.first_number]
        seen[task.first_number] += count
        yield from (Draft(task, first + n) for n in range(count))


def _write(drafts: list[Draft], advance: Callable[[int], object]) -> Iterator[None]:
    """Fill the drafts, pausing after each step. A batch shares a cache, and has prompts of like length."""
    by_window = defaultdict(list)
    for draft in sorted(drafts, key=lambda draft: len(draft.task.near)):
        by_window[draft.task.window].append(draft)
    model, decoding = drafts[0].task.model, drafts[0].task.decoding
    for alike in by_window.values():
        for first in range(0, len(alike), decoding.rollout_batch_size):
            batch = alike[first : first + decoding.rollout_batch_size]
            if decodes_itself(model):
                requests.write(batch)
                yield
            else:
                if single := [draft for draft in batch if not is_weighed(draft.task)]:
                    yield from _draw(single)
                if weighed := [draft for draft in batch if is_weighed(draft.task)]:
                    yield from join(weighed)
            advance(len(batch))


def _draw(drafts: list[Draft]) -> Iterator[None]:
    if drafts[0].task.decoding.draft_tokens:  # each text accepts its own number of drafted tokens
        for draft in (draft for draft in drafts if draft.task.near):  # no text gives no state to draft from
            yield from speculate(draft)
        if not (drafts := [draft for draft in drafts if not draft.task.near]):
            return
    reader = reader_for(drafts, len(drafts))
    heal(reader, drafts)
    for step, (unfinished, log_probs) in enumerate(steps(reader, list(drafts))):
        add_tokens(unfinished, log_probs, step)
        yield
    yield  # a healed token may be all that there is to write


def _sample(draft: Draft) -> Sample:
    task, ending = draft.task, draft.ending or draft.task.ending(draft.tokens)
    text = task.text_of(task.in_reading_order(draft.without_eos), task.goal)
    for stop in task.stops:
        if ending == "stop" and stop in text:  # the last token may reach past it
            text = text[text.rindex(stop) :] if task.reverse else text[: text.index(stop) + len(stop)]
    tokens = task.in_reading_order(draft.tokens)
    details = draft.passes, task.prompt, draft.reaches_goal
    return Sample(task.prompt_text, task.goal_text, tokens, text, draft.score, ending, *details)


# ---- Templates, such as "Tom ___ the ball. ___ The end."


@dataclass(frozen=True)
class Filled:
    pieces: list[str]  # the template's own text: before, between and after the gaps
    gaps: list[str]  # what the model wrote in each
    reaches_goals: list[bool | None] = field(default_factory=list, compare=False)  # as in a Sample

    @property
    def text(self) -> str:
        return "".join(piece + gap for piece, gap in zip(self.pieces, [*self.gaps, ""], strict=True))


def template_pieces(template: str) -> list[str]:
    pieces = re.split("_{3,}", template)
    if len(pieces) == 1:
        raise UserError("this template has no gap; mark each with underscores, as in 'Tom ___ the ball.'")
    if len(pieces) > MOST_GAPS + 1:
        raise UserError(f"this template's gaps are over the limit of {MOST_GAPS:,}; split it")
    if not all(piece.strip() for piece in pieces[1:-1]):
        raise UserError("two gaps of this template have no words between them; make them one")
    return pieces
