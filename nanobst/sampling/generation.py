"""Carry out a WritingTask in any mode, and turn its tokens into text as they come."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from tqdm import tqdm

from nanobst.sampling import joining, requests
from nanobst.sampling.drafts import Draft, draw
from nanobst.sampling.search import search
from nanobst.sampling.speculation import speculate
from nanobst.sampling.windows import Window
from nanobst.sampling.writing_task import Ending, WritingTask, decodes_itself

PROGRESS_AFTER_SECONDS = 2
BATCHES_PER_ROUND = 8  # this many are sorted by length together, and then come out in order


@dataclass(frozen=True)
class Sample:
    prompt: str
    goal: str
    tokens: list[int]  # the generated ids in reading order, with the EOS that ended them
    generated: str  # their text, without that EOS
    score: float  # their log-probability, or a plan's score; NaN from a model's own generate_batch
    ending: Ending  # why it ended: "eos", "stop" or "length"
    passes: int = field(default=0, compare=False)  # of the model, with draft_tokens; else 0

    @property
    def text(self) -> str:
        return self.prompt + self.generated + self.goal


@torch.inference_mode()
def stream(
    task: WritingTask, count: int, prompt: str = "", goal: str = "", progress: bool = False
) -> Iterator[str | Sample]:
    """For each sample in turn: pieces that add up to its generated text, then the Sample itself.

    Only text that grows rightward, with no search and no tries to choose from, comes in more than one piece.
    """
    said = 0
    for event in _events(task, count, progress):
        if isinstance(event, str):
            if len(event) > said:
                yield event[said:]
                said = len(event)
        else:
            sample = _sample(task, event, prompt, goal)
            yield sample.generated[said:]
            yield sample
            said = 0


def generate(task: WritingTask, count: int = 1) -> list[Sample]:
    return [event for event in stream(task, count) if isinstance(event, Sample)]


def generate_many(
    tasks: Sequence[WritingTask],
    count: int = 1,
    advance: Callable[[int], object] = int,
    numbers: Sequence[int] = (),
) -> Iterator[list[Sample]]:
    """`count` samples for each task in turn, written as padded batches. All share one model and `Decoding`.

    A task gets the samples that it would get alone. `advance` hears how many more samples are done.
    With `numbers`, those decide the tasks' random draws, and not their prompts.
    """
    if tasks and tasks[0].decoding.searches:  # a search fills its batches with its own rollouts
        for task in tasks:
            yield generate(task, count)
            advance(count)
        return
    drafts = []
    seen: Counter[int] = Counter()  # a repeated prompt goes on to new samples
    for index, task in enumerate(tasks):
        first = numbers[index] if numbers else task.first_number + seen[task.first_number]
        drafts.append([Draft(first + number, task=task) for number in range(count)])
        seen[task.first_number] += count
    size = tasks[0].decoding.rollout_batch_size if tasks else 1
    per_round = max(1, BATCHES_PER_ROUND * size // count)
    for first in range(0, len(tasks), per_round):
        for task, batch in _batches(
            [draft for own in drafts[first : first + per_round] for draft in own], size
        ):
            with torch.no_grad():
                for _ in _write(task, batch):
                    pass
            advance(len(batch))
        for index in range(first, min(first + per_round, len(tasks))):
            yield [_sample(tasks[index], draft, "", "") for draft in drafts[index]]


def _write(task: WritingTask, drafts: list[Draft]) -> Iterator[None]:
    """As one batch or, since each text accepts its own number of drafted tokens, one after another."""
    if decodes_itself(task.model):
        return requests.write(task, drafts)
    if task.decoding.draft_tokens:
        return chain.from_iterable(speculate(draft.task or task, draft) for draft in drafts)
    has_choice = any(joining.tries(draft.task or task) > 1 for draft in drafts)
    return joining.draw_best(task, drafts) if has_choice else draw(task, drafts)


def _batches(drafts: list[Draft], size: int) -> Iterator[tuple[WritingTask, list[Draft]]]:
    """Drafts that can share a cache, with prompts of like length together; and one of their tasks."""
    by_window: dict[Window, list[tuple[WritingTask, Draft]]] = defaultdict(list)
    for draft in drafts:
        assert draft.task is not None
        by_window[draft.task.window].append((draft.task, draft))
    for group in by_window.values():
        group.sort(key=lambda pair: len(pair[0].near))
        for first in range(0, len(group), size):
            yield group[first][0], [draft for _, draft in group[first : first + size]]


def progress_bar(total: int, unit: str, shown: bool) -> tqdm:
    delay = PROGRESS_AFTER_SECONDS
    return tqdm(
        total=total, unit=unit, disable=not shown, delay=delay, leave=False, miniters=0, mininterval=0.5
    )


def _events(task: WritingTask, count: int, progress: bool) -> Iterator[str | Draft]:
    """Finished drafts in order, each after its text so far at every step, where that is known."""
    if task.decoding.searches:
        with progress_bar(task.decoding.rollout_count, " rollouts", progress) as rollouts:
            best = search(task, count, rollouts.update)
        yield from best
        return
    size = task.decoding.rollout_batch_size
    for first in range(0, count, size):
        drafts = [Draft(task.first_number + number) for number in range(first, min(first + size, count))]
        ticks = _write(task, drafts)
        if task.reverse:
            with progress_bar(task.limit, " tokens", progress) as tokens:
                for _ in ticks:
                    tokens.update()
        for draft in drafts:  # the others are written alongside, so their turn is soon over
            while not (draft.ending or task.ending(draft.tokens)):
                # A character that the next token will complete decodes as U+FFFD for now.
                yield task.text_of(draft.tokens).rstrip("\ufffd")
                next(ticks)
            yield draft


def _sample(task: WritingTask, draft: Draft, prompt: str, goal: str) -> Sample:
    own_ending = task.ending(draft.tokens)  # none if generate_batch stopped without writing an EOS
    ending, written = own_ending or draft.ending, draft.tokens[:-1] if own_ending == "eos" else draft.tokens
    text = task.text_of(task.in_reading_order(written), task.goal)
    for stop in task.stops:
        if ending == "stop" and stop in text:  # the last token may reach past it
            text = text[text.rindex(stop) :] if task.reverse else text[: text.index(stop) + len(stop)]
    return Sample(prompt, goal, task.in_reading_order(draft.tokens), text, draft.score, ending, draft.passes)
