"""The referee: every score that compares models is computed here, in the same way for all of them.

A model's own `measure` is logged beside these scores, and cannot change them:

- The next-token loss comes from `predict(encode(tokens))`, on the tokens that the data scores.
- An answer is right only if the model writes it from the prompt alone.
- A model that cannot be decoded has only its own word for its loss, which is marked `self_reported`.

All ranks call these functions together, and get the same result as one process would.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from nanobst import check
from nanobst.batch import Batch, Inputs, token_sums
from nanobst.data import feed
from nanobst.data.splits import Split
from nanobst.errors import UserError, warn
from nanobst.hardware import autocast
from nanobst.language_model import LanguageModel
from nanobst.models import model_from_weights
from nanobst.nn.chunked import score_predictions
from nanobst.randomness import reseed
from nanobst.tokenizer.base import Tokenizer
from nanobst.world import World, whole

TESTED_BOUNDS = ("diffusion",)  # the models whose bound on the loss our tests compare with the exact loss
MOST_ROWS_PER_BATCH, MOST_CACHED_VALUES = 256, 1 << 28  # for writing; the KV cache then takes up to 1 GiB

Row = tuple[list[int], list[int]]  # its tokens, and the places of those that must be right


class Stopped(Exception):
    """`should_stop` said so on some rank. Every rank raises this, with the model ready to train or be saved."""


class Scores(NamedTuple):
    metrics: dict[str, float]
    predictions: list[Any]  # in the rows' order; empty unless the answers were written as text
    tried: list[Any]  # likewise, with each row's further tries in turn


def spread_rows(split: Split, count: int) -> np.ndarray:
    """`count` indices spread evenly over a split; all of it if count <= 0 or is too many."""
    count = min(count, split.size) if count > 0 else split.size
    return np.arange(count) * split.size // count


@torch.no_grad()
def score_rows(
    model: Any,
    split: Split,
    indices: np.ndarray,
    tokenizer: Tokenizer,
    dtype: torch.dtype,
    world: World,
    name: str,
    should_stop: Callable[[], bool] | None = None,
    predictions: bool = False,
    progress: bool = False,
    tries: Any = None,
) -> Scores:
    """The model reads these rows for its losses, and then writes their answers, and any further `answers.Tries`."""
    config, has_own_decoding = model.config, hasattr(model, "generate_batch")
    needs_text = split.has_answers and bool(split.check or predictions or tries or has_own_decoding)

    def watched(batches: Iterable[Any], total: int) -> Iterator[Any]:
        hidden = None if progress and world.rank == 0 else True  # None hides it unless this is a terminal
        for batch in tqdm(batches, f"scoring {name}", total, unit=" batches", leave=False, disable=hidden):
            if should_stop is not None and _on_any_rank(should_stop(), world):
                raise Stopped
            yield batch

    def in_batches(write: Callable[[Any], list[Any]], items: Any, ranks: World) -> list[Any]:
        """The ranks take turns. A batch is the same on any number of them, so even its rounding errors are."""
        per_row = 2 * config.n_layer * config.kv_heads * config.head_size * split.width
        size = max(1, min(MOST_ROWS_PER_BATCH, MOST_CACHED_VALUES // per_row))
        firsts = range(ranks.rank * size, len(items) + ranks.rank * size, ranks.size * size)
        own = [(n, write(items[n : n + size])) for n in watched(firsts, len(firsts)) if n < len(items)]
        return [result for _, batch in sorted(_gathered(own, ranks)) for result in batch]

    model.eval()
    try:
        with check.uncompiled(config.compile), autocast(world.device, dtype):
            is_decodable = _is_decodable(model, model.with_longer_prompts(split.rows(indices[:1])))
            reseed(world.device, "validation", world.rank)
            passes = math.ceil(len(indices) / (world.size * config.batch_size))
            batches = watched(feed.batches(indices, split.rows, model, 0, world), passes)
            metrics, candidates = _read(model, batches, is_decodable, tokenizer, world)
            if "loss" not in metrics:
                raise UserError(
                    f"the {name} split has nothing to score; lower context_length or bst_pair_minimum_gap"
                )
            if candidates and not needs_text:
                # Its steps depend on the rows alone, so sharded ranks take them together and need no whole copy.
                ranks = World(world.device) if _is_sharded(model) else world
                written = in_batches(functools.partial(_writes_exactly, model), candidates, ranks)
                metrics["accuracy"] *= sum(written) / len(written)

        answered, tried = list[Any](), list[Any]()
        if needs_text and (is_decodable or has_own_decoding):
            from nanobst.evaluation.answers import predict  # a run on text never loads the sampler

            if math.isfinite(metrics["loss"]):  # a diverged model can write nothing
                with check.uncompiled(config.compile):
                    write = functools.partial(predict, _unsharded(model), tokenizer, split)
                    answered = in_batches(write, indices, world)
                    tried = in_batches(functools.partial(write, tries=tries), indices, world) if tries else []
            if answered or not math.isfinite(metrics["loss"]):
                metrics.pop("exact_match", None)
                metrics |= _means_of(answered)
    finally:
        model.train()
        _reshard(model)

    if split.unasked:  # a row whose answer outgrows the context counts as wrong
        for share in metrics.keys() & {"accuracy", "exact_match"}:
            metrics[share] *= split.asked / (split.asked + split.unasked)
        if not split.asked:
            metrics["accuracy"] = 0.0
    return Scores(metrics, answered, tried)


def last_scores(model: Any, split: Any, indices: np.ndarray, tokenizer: Tokenizer) -> dict[str, float]:
    """Those that are too slow for every validation: what an answer costs, and how well the beliefs are held."""
    scores: dict[str, float] = {}
    if split.has_answers:
        from nanobst.evaluation.answers import count_costs

        scores |= count_costs(_unsharded(model), tokenizer, split)
    if split.has_beliefs:
        from nanobst.evaluation.beliefs import belief_scores

        scores |= belief_scores(_unsharded(model), split, indices)
    return scores


def _is_decodable(model: Any, row: Batch) -> bool:
    """Checked anew, since the weights have changed. Under FSDP, this also gathers the root's weights."""
    model.checked.pop("cache", None)
    is_decodable = check.is_decodable(model, row)
    if not (is_decodable or hasattr(model, "generate_batch") or model.checked.get("warned")):
        model.checked["warned"] = True
        warn(f"{check.why_not_decodable(model)}. Until then its scores are self-reported, and get no verdict")
    return is_decodable


# ---- Reading


def _read(
    model: Any,
    batches: Iterable[tuple[Batch, Inputs]],
    is_decodable: bool,
    tokenizer: Tokenizer,
    world: World,
) -> tuple[dict[str, float], list[Row]]:
    """The means of all metrics, and the rows in which every graded token was the model's top choice."""
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    text_bytes, candidates = torch.zeros(1, dtype=torch.float64), list[Row]()
    # The base class's `measure` is the referee's own pass, so long as the plan leaves the batch as it is.
    one_pass = type(model).measure is LanguageModel.measure and model.checked.get("one validation pass", True)
    for batch, inputs in batches:
        scored = LanguageModel.scored(model, batch)
        is_changed = not (torch.equal(inputs.tokens, batch.tokens) and torch.equal(inputs.scored, scored))
        one_pass = one_pass and is_decodable and not _on_any_rank(is_changed, world)
        own = {} if one_pass else dict(model.measure(inputs.to(world.device)))
        if "accuracy" in own and not (is_decodable and batch.graded is not None):
            own["own_accuracy" if is_decodable else "exact_match"] = own.pop("accuracy")
        if is_decodable:
            refereed, rows = _next_token_sums(model, batch, scored, world.device)
            own = ({"loss": refereed["loss_next_token"]} if one_pass else own) | refereed
            candidates += rows
        for name, pair in own.items():
            sums[name] += pair.cpu()
        text_bytes += _byte_lengths(tokenizer, model.config.vocab_size)[batch.tokens[:, 1:][scored]].sum()
    if is_decodable:
        model.checked["one validation pass"] = one_pass  # once a run has loss_next_token, it keeps it
    if one_pass:
        del sums["loss_next_token"]

    totals = dict(zip(sums, world.sum(torch.stack(list(sums.values()))).tolist(), strict=True))
    metrics = {name: total / count for name, (total, count) in totals.items() if count}
    likelihood = "loss_next_token" if "loss_next_token" in totals else "loss"
    if world.sum(text_bytes).item() and (is_decodable or likelihood in model.bounds):
        metrics["bits_per_byte"] = totals[likelihood][0] / math.log(2) / text_bytes.item()
    if not (is_decodable or model.config.model_name in TESTED_BOUNDS):
        metrics["self_reported"] = 1.0
    return metrics, sorted(_gathered(candidates, world), key=lambda row: (-len(row[1]), row))


def _next_token_sums(
    model: Any, batch: Batch, scored: Tensor, device: torch.device
) -> tuple[dict[str, Tensor], list[Row]]:
    first, masked = model.config.context_length, model.needs_mask(batch.tokens[:, :-1], scored)
    inputs = Inputs(batch.tokens, scored, batch.graded, count=0, masked=(masked,)).to(device)
    states, targets = LanguageModel.states(model, inputs)[:, first:], inputs.tokens[:, first + 1 :]
    losses, is_top = score_predictions(
        _with_no_goal(model), states.flatten(0, 1), targets.flatten(), model.config.vocab_size
    )
    rows = []
    if batch.graded is not None:
        graded = batch.graded[:, first:]
        is_solved = graded.any(dim=1) & (is_top.cpu().view_as(graded) | ~graded).all(dim=1)
        for tokens, marks in zip(batch.tokens[is_solved], graded[is_solved], strict=True):
            places = (first + 1 + marks.nonzero()[:, 0]).tolist()
            rows.append((tokens[: places[-1] + 1].tolist(), places))
    return token_sums("loss_next_token", inputs, losses, is_top), rows


def _with_no_goal(model: Any) -> Callable[[Tensor], Tensor]:
    """`predict` of the next token. A BST's empty suffix is encoded once, so that sharded ranks stay in step."""
    if len(model.encoders()) == 1:
        return model.predict
    eos = torch.tensor([[model.config.eos_id]], device=next(model.parameters()).device)
    nothing = model.encode(eos, True)[0, 0]
    return lambda states: model.predict(states, nothing)


@functools.lru_cache(maxsize=1)
def _byte_lengths(tokenizer: Tokenizer, vocab_size: int) -> Tensor:
    """Bytes of text that each id stands for: none for EOS and padding."""
    silent = tokenizer.eos_id, tokenizer.fim_id
    return torch.tensor([0 if n in silent else len(tokenizer.token_bytes(n)) for n in range(vocab_size)])


# ---- Writing


def _writes_exactly(model: Any, rows: list[Row]) -> list[bool]:
    """Whether greedy decoding gives each row's answer, with no later token in the input. Longer answers go first.

    A row with a wrong top choice while its answer was in sight is wrong already, so only the others come here.
    """
    from nanobst.sampling.kv_cache import CachedReader
    from nanobst.sampling.windows import Window

    longest, predict = max(len(tokens) for tokens, _ in rows), _with_no_goal(model)
    reader = CachedReader(model, False, Window(longest, 1, model.document_boundary()), len(rows), longest)
    is_right = torch.ones(len(rows), dtype=torch.bool, device=reader.device)
    for step in range(len(rows[0][1])):
        texts = [tokens[: places[step] + 1] for tokens, places in rows if step < len(places)]
        wanted = torch.tensor([text.pop() for text in texts], device=reader.device)
        _, is_top = score_predictions(predict, reader.read(texts)[:, 0], wanted, model.config.vocab_size)
        is_right[: len(texts)] &= is_top
    return is_right.tolist()


def _means_of(answered: list[Any]) -> dict[str, float]:
    means = {"accuracy": sum(answer.right for answer in answered) / max(len(answered), 1)}
    for loss in "middle_loss", "best_middle_loss":  # of a task with gaps
        if known := [x for answer in answered if (x := getattr(answer, loss, None)) is not None]:
            means[loss] = sum(known) / len(known)
    return means


# ---- Ranks


def _on_any_rank(condition: bool, world: World) -> bool:
    return bool(world.sum(torch.tensor(int(condition))))


def _gathered(items: list[Any], world: World) -> list[Any]:
    shares = [items] * world.size
    if world.size > 1:
        dist.all_gather_object(shares, items, group=world.host_group)
    return [item for share in shares for item in share]


def _is_sharded(model: Any) -> bool:
    return hasattr(model, "reshard")


def _reshard(model: Any) -> None:
    """With no backward pass, FSDP would keep stale whole copies of the weights."""
    for module in filter(_is_sharded, model.modules()):
        module.reshard()


def _unsharded(model: Any) -> Any:
    """Free text differs in length, so ranks cannot gather weights in step. Each writes with a whole copy."""
    if not _is_sharded(model):
        return model
    _reshard(model)
    weights = {name: whole(tensor) for name, tensor in model.state_dict().items()}
    plain = model_from_weights(model.config, weights).to(next(model.parameters()).device)
    plain.checked.update(model.checked)
    return plain
