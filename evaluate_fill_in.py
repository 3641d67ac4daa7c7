"""Score a model's fill-ins on held-out documents, whose last tokens give a start, a middle and an ending.

python evaluate_fill_in.py --checkpoint=out/bst [--judge=out/gpt] [--sampling_mode=M] [--key=value ...]

docs/evaluating.md explains each figure.
"""

import json
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Any, NamedTuple

from nanobst.errors import UserError, run_script, warn
from nanobst.keys import key
from nanobst.overrides import read_overrides
from nanobst.prelude import before_imports
from nanobst.sampling.decoding import Decoding, ModelKeys


@dataclass(frozen=True)
class Settings(ModelKeys, Decoding):
    max_new_tokens: int = key(96, "a fill-in of this many tokens has not stopped by itself", least=1)
    rollout_count: int = key(16, "texts that a search tries", least=1)
    join_tries: int = key(
        1, "weigh this many draws by the goal; with 1, a plain GPT gets none", least=1, below=4097
    )
    checkpoint: str = key("out", "the model: a run folder or any other source that sample.py takes")
    judge: str = key("", "a separately trained GPT, to score the ending after each generated middle")
    dataset: str = key("", "its validation split is used; left out, the model's own", heading="Fill-ins")
    documents: int = key(100, "held-out documents to score", least=1)
    start_tokens: int = key(32, "length of the start", least=1)
    middle_tokens: int = key(32, "length of the true middle", least=1)
    ending_tokens: int = key(24, "length of the ending, which is the goal", least=1)
    last_tokens: int = key(4, "the middle's last tokens, whose loss is also given apart", least=1)
    samples: int = key(0, "print the first N fill-ins, unedited", least=0)
    json: bool = key(False, "print one JSON object")
    sentences: bool = key(False, "take three whole sentences as the start, the middle and the ending")


if __name__ == "__main__":
    before_imports(Settings, __doc__)

import numpy as np
import torch
from tqdm import tqdm

from nanobst.api import Model, load, open_source
from nanobst.check import is_decodable
from nanobst.data.contamination import require_held_out
from nanobst.data.dataset_keys import is_same_data
from nanobst.data.datasets import load_dataset
from nanobst.data.splits import Split
from nanobst.evaluation.answers import gets_goal
from nanobst.randomness import derive_seed
from nanobst.sampling.generation import generate
from nanobst.sampling.printing import GOAL_STYLE, PROMPT_STYLE, SEPARATOR, show
from nanobst.sampling.windows import long_stride
from nanobst.sampling.writing_task import (
    WritingTask,
    check_request,
    decodes_itself,
    likelihoods,
    takes_goal,
    takes_length,
)
from nanobst.tokenizer.base import Tokenizer

ROWS_PER_READ = 64
SENTENCE_END = re.compile(rb"[.!?][\"']?\Z")


class Gap(NamedTuple):
    """Three neighbouring pieces of one document, as ids."""

    start: list[int]
    middle: list[int]
    ending: list[int]


def held_out_gaps(split: Split, tokenizer: Tokenizer, settings: Settings) -> list[Gap]:
    """The last tokens or sentences of the first documents that are long enough; with open_goal, their central ones.

    The choice does not depend on block_size, so models with the same data and tokenizer get the same gaps.
    """
    sizes = settings.start_tokens, settings.middle_tokens, settings.ending_tokens
    piece, enough, fix = sum(sizes), f"{sum(sizes)} tokens", "lower start_tokens or middle_tokens"
    if settings.sentences:
        sizes, piece, enough, fix = (1, 1, 1), 4 * piece, "three sentences", "drop sentences"
    gaps = []
    for document in _documents(split, tokenizer, piece):
        cuts = _sentence_edges(document, tokenizer) if settings.sentences else range(len(document) + 1)
        if (spare := len(cuts) - 1 - sum(sizes)) >= 0:
            chosen = accumulate(sizes, initial=spare // 2 if settings.open_goal else spare)
            gaps.append(Gap(*(document[cuts[a] : cuts[b]] for a, b in pairwise(chosen))))
        if len(gaps) == settings.documents:
            return gaps
    if not gaps:
        raise UserError(f"no held-out document has {enough}; {fix}")
    warn(f"only {len(gaps)} held-out documents have {enough}")
    return gaps


def _sentence_edges(document: list[int], tokenizer: Tokenizer) -> list[int]:
    spelled = [tokenizer.token_bytes(token) for token in document]
    cuts = [
        n
        for n in range(1, len(document))
        if SENTENCE_END.search(b"".join(spelled[max(0, n - 2) : n])) and spelled[n][:1].isspace()
    ]
    if not tokenizer.has_documents:  # a piece of one long text begins and ends inside a sentence
        return cuts
    return [0, *(n for n in cuts if b"".join(spelled[n:]).strip()), len(document)]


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
    model: Model, judge: Model | None, gaps: list[Gap], settings: Settings
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Means over the gaps, with losses in nats per token; and what was written for each."""
    network, tokenizer, measures, samples = model.network, model.tokenizer, [], []
    for number, gap in enumerate(tqdm(gaps, unit=" documents", disable=None, leave=False)):
        measured = _middle_losses(model, gap, gaps[number - 1], settings) if is_decodable(network) else {}
        own = replace(settings, seed=derive_seed(settings.seed, "gap", number))
        goal, started = gap.ending if gets_goal(network, settings.join_tries) else [], time.perf_counter()
        # The number gives it the same draws with a goal and without.
        [sample] = generate([WritingTask(network, tokenizer, gap.start, goal, own)], numbers=[0])
        measured["seconds_per_answer"] = time.perf_counter() - started
        # Diffusion's text ends where its slots do, which is no choice to stop.
        chose_to = tokenizer.eos_id in sample.tokens or not decodes_itself(network)
        stopped = sample.ending == "eos" and chose_to
        written = [token for token in sample.tokens if token != tokenizer.eos_id]
        measured |= {"stop_rate": stopped, "generated_tokens": len(written)}
        measured["empty_rate"] = not sample.generated.strip()
        measured["overlap"] = 2 * (Counter(written) & Counter(gap.middle)).total() / len(written + gap.middle)
        for name, middle in [("generated", written), ("true", gap.middle)] if judge else []:
            losses = _judged(judge, tokenizer, gap._replace(middle=middle))
            measured[f"ending_loss_after_{name}"], measured[f"text_loss_with_{name}"] = losses
        measures.append(measured)
        texts = {name: tokenizer.decode(tokens) for name, tokens in gap._asdict().items()}
        samples.append(texts | {"generated": sample.generated, "stopped": stopped})
    return {name: fmean(measured[name] for measured in measures) for name in measures[0]}, samples


def _middle_losses(model: Model, gap: Gap, other: Gap, settings: Settings) -> dict[str, float]:
    """The true middle's loss, given the text that it is written toward, nothing, or another document's.

    In a reverse mode the start is that text, and the middle's last tokens are those written last.
    """
    true, wrong = (gap.start, other.start) if settings.reverse else (gap.ending, other.ending)
    untold = replace(settings, length=())
    cases = {"with_goal": (true, untold), "without_goal": ([], untold), "wrong_goal": (wrong, untold)}
    if takes_length(model.network):
        told = replace(settings, length=(len(gap.middle),), min_new_tokens=0)
        cases |= {"with_length": (true, told), "wrong_goal_with_length": (wrong, told)}
    losses = {}
    for name, (far, reading) in cases.items():
        if takes_goal(model.network) or not far:
            prompt, goal = (far, gap.ending) if settings.reverse else (gap.start, far)
            task = WritingTask(model.network, model.tokenizer, prompt, goal, reading)
            each = -likelihoods([task], [task.in_reading_order(gap.middle)])[0].log_probs
            losses[f"middle_loss_{name}"] = each.mean().item()
            losses[f"last_tokens_loss_{name}"] = each[-settings.last_tokens :].mean().item()
    return losses


def _judged(judge: Any, tokenizer: Tokenizer, gap: Gap) -> tuple[float, float]:
    """The judge's loss on the ending, after the start and this middle; and on all three but for the first token."""
    own, before, ending = judge.tokenizer, gap.start + gap.middle, gap.ending
    if own.definition != tokenizer.definition:
        before = own.encode(tokenizer.decode(before))
        ending = own.encode_continued(tokenizer.decode_between(gap.middle, ending))
    task = WritingTask(judge.network, own, before[:1], [], Decoding(window_stride=long_stride(judge.config)))
    losses = -likelihoods([task], [before[1:] + ending])[0].log_probs
    return losses[-len(ending) :].mean().item(), losses.mean().item()


def main(argv: list[str]) -> dict[str, Any]:
    settings = Settings(**read_overrides(Settings, argv, __doc__))
    checkpoint = open_source(settings.checkpoint, settings.n_head, settings.tokenizer)
    model = load(checkpoint, **settings.loading())
    check_request(model.network, settings, has_goal=False)
    judge = load(settings.judge, settings.device, settings.dtype) if settings.judge else None
    if judge is not None and judge.config.gpt_mode == "fim":
        raise UserError("a gpt_mode=fim model never learned to write endings; use a plain GPT as the judge")

    config = replace(model.config, gpt_mode="next_token", prepare_batch=None)  # documents as they are written
    if settings.dataset and not is_same_data(settings.dataset, config.dataset):
        config = replace(config, val_dataset="", test_dataset="", val_keys=None, test_keys=None)
    config = replace(config, dataset=settings.dataset or config.dataset, eval_only=True)
    dataset = load_dataset(config, model.tokenizer)
    require_held_out(config, dataset, checkpoint.config, checkpoint.loop, "val")
    gaps = held_out_gaps(dataset.val, dataset.tokenizer, settings)
    if (longest := max(sum(map(len, gap)) for gap in gaps)) > config.block_size:
        warn(f"these {longest} tokens are more than the model's context of {config.block_size}")

    means, samples = score_fill_ins(model, judge, gaps, settings)
    figures = {"sampling_mode": settings.sampling_mode, "documents": len(gaps), **means}
    report = figures | {"samples": samples[: settings.samples]}
    if settings.json:
        show(json.dumps(report) + "\n")
        return report
    for sample in samples[: settings.samples]:
        show(sample["start"], PROMPT_STYLE)
        show(f"[{sample['generated']}{']' if sample['stopped'] or settings.length else '...]'}")
        show(sample["ending"], GOAL_STYLE)
        show(SEPARATOR)
    for name, value in figures.items():
        show(f"{name:40} {value:.3f}\n" if isinstance(value, float) else f"{name:40} {value}\n")
    return report


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]), "lower rollout_batch_size or max_new_tokens")
