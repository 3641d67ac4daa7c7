"""Measure how well a model writes between the true start and the true ending of held-out documents."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from nanobst.check import is_decodable
from nanobst.data.splits import Split
from nanobst.evaluation.answers import gets_goal
from nanobst.randomness import derive_seed
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.generation import generate_many
from nanobst.sampling.likelihood import token_log_probs
from nanobst.sampling.windows import Network, long_stride
from nanobst.sampling.writing_task import WritingTask, takes_goal, takes_length
from nanobst.tokenizer.kinds import Tokenizer

ROWS_PER_READ = 64
SENTENCE_END = re.compile(rb"[.!?][\"']?\Z")
Reading = tuple[Network, Tokenizer]


class Gap(NamedTuple):
    """Three neighbouring pieces of one document, as ids."""

    start: list[int]
    middle: list[int]
    ending: list[int]


def held_out_gaps(
    split: Split, tokenizer: Tokenizer, sizes: tuple[int, int, int], count: int, inside: bool = False
) -> list[Gap]:
    """The last tokens of the first `count` documents that are long enough; of one long text, piece by piece.

    With `inside`, the tokens at each document's centre instead. The choice does not depend on block_size,
    so models with the same data and tokenizer get the same gaps.
    """
    start, middle, total = sizes[0], sizes[1], sum(sizes)
    gaps = []
    for document in islice((d for d in _documents(split, tokenizer, total) if len(d) >= total), count):
        part = document[(len(document) - total) // (2 if inside else 1) :][:total]
        gaps.append(Gap(part[:start], part[start : start + middle], part[start + middle :]))
    return gaps


def gaps_between_sentences(
    split: Split, tokenizer: Tokenizer, piece: int, count: int, inside: bool
) -> list[Gap]:
    """As `held_out_gaps`, but each of the three parts is one whole sentence."""
    gaps = []
    for document in _documents(split, tokenizer, piece):
        spelled = [tokenizer.token_bytes(token) for token in document]
        cuts = [
            n
            for n in range(1, len(document))
            if SENTENCE_END.search(b"".join(spelled[max(0, n - 2) : n])) and spelled[n][:1].isspace()
        ]
        if tokenizer.has_documents:
            cuts = [0, *(n for n in cuts if b"".join(spelled[n:]).strip()), len(document)]
        if len(cuts) >= 4:
            chosen = cuts[(len(cuts) - 4) // (2 if inside else 1) :][:4]
            gaps.append(Gap(*(document[a:b] for a, b in pairwise(chosen))))
        if len(gaps) == count:
            break
    return gaps


def _documents(split: Split, tokenizer: Tokenizer, piece: int) -> Iterator[list[int]]:
    """Without their EOS. One long text is cut into pieces of this many tokens."""
    document: list[int] = []
    for token in _tokens(split):
        if token != tokenizer.eos_id:
            document.append(token)
        if token == tokenizer.eos_id or (len(document) == piece and not tokenizer.has_documents):
            yield document
            document = []


def _tokens(split: Split) -> Iterator[int]:
    """The split's text in order. Each row begins with the token that ended the one before."""
    for first in range(0, split.size, ROWS_PER_READ):
        batch = split.rows(np.arange(first, min(first + ROWS_PER_READ, split.size)))
        yield from batch.tokens[:, 1:][batch.scored].tolist()


@torch.inference_mode()
def score_fill_ins(
    writer: Reading, judge: Reading | None, gaps: list[Gap], last: int, decoding: Decoding
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Means over the gaps, with losses in nats per token; and what was written for each."""
    model, tokenizer = writer
    measures, samples = [], []
    for number, gap in enumerate(tqdm(gaps, unit=" documents", disable=None, leave=False)):
        measured = (
            _middle_losses(writer, gap, gaps[number - 1], last, decoding) if is_decodable(model) else {}
        )
        goal = gap.ending if gets_goal(model) else []
        own = replace(decoding, seed=derive_seed(decoding.seed, "gap", number))
        task = WritingTask(model, tokenizer, gap.start, goal, own)
        [[sample]] = generate_many([task], numbers=[0])  # the same draws with a goal and without
        # Diffusion's text ends where its slots do, which is no choice to stop.
        stopped = task.ending(task.in_reading_order(sample.tokens)) == "eos"
        written = [token for token in sample.tokens if token != tokenizer.eos_id]
        measured |= {"stop_rate": stopped, "generated_tokens": len(written)}
        measured["empty_rate"] = not sample.generated.strip()
        if judge is not None:
            for name, middle in (("generated", written), ("true", gap.middle)):
                measured[f"ending_loss_after_{name}"] = _ending_loss(
                    judge, tokenizer, gap._replace(middle=middle)
                )
        measures.append(measured)
        texts = {name: tokenizer.decode(tokens) for name, tokens in gap._asdict().items()}
        samples.append(texts | {"generated": sample.generated, "stopped": stopped})
    return {name: fmean(measured[name] for measured in measures) for name in measures[0]}, samples


def _middle_losses(writer: Reading, gap: Gap, other: Gap, last: int, decoding: Decoding) -> dict[str, float]:
    """The true middle's loss, given the text that it is written toward, nothing, or another document's.

    A model that can be told the middle's length is scored with that too.
    In a reverse mode the start is that text, and the middle's last tokens are those written last.
    """
    if decoding.reverse:
        middle = gap.middle[::-1]
        sides = {
            "with": (gap.start, gap.ending),
            "without": ([], gap.ending),
            "wrong": (other.start, gap.ending),
        }
    else:
        middle = gap.middle
        sides = {
            "with": (gap.start, gap.ending),
            "without": (gap.start, []),
            "wrong": (gap.start, other.ending),
        }
    untold = replace(decoding, length=())
    cases = {f"{name}_goal": (*texts, untold) for name, texts in sides.items()}
    if takes_length(writer[0]):
        told = replace(decoding, length=(len(middle),), min_new_tokens=0)
        cases |= {"with_length": (*sides["with"], told), "wrong_goal_with_length": (*sides["wrong"], told)}
    losses = {}
    for name, (prompt, goal, reading) in cases.items():
        if takes_goal(writer[0]) or not goal:
            each = -token_log_probs(WritingTask(*writer, prompt, goal, reading), middle)
            losses[f"middle_loss_{name}"] = each.mean().item()
            losses[f"last_tokens_loss_{name}"] = each[-last:].mean().item()
    return losses


def _ending_loss(judge: Reading, tokenizer: Tokenizer, gap: Gap) -> float:
    """The judge's loss on the ending, after the start and this middle."""
    own, before, ending = judge[1], gap.start + gap.middle, gap.ending
    if own.definition != tokenizer.definition:
        before = own.encode(tokenizer.decode(before))
        ending = own.encode_continued(tokenizer.decode_between(gap.middle, ending))
    reading = Decoding(window_stride=long_stride(judge[0].config))
    return -token_log_probs(WritingTask(*judge, before, [], reading), ending).mean().item()
