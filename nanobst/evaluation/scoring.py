"""Score a model on a split: the same rows and pairs every time, on any number of ranks."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from nanobst import check
from nanobst.batch import Batch
from nanobst.check import uncompiled
from nanobst.data.feed import Planned
from nanobst.data.feed import batches as planned_batches
from nanobst.data.splits import Split
from nanobst.errors import UserError, warn
from nanobst.evaluation import referee
from nanobst.hardware import autocast
from nanobst.models import model_from_weights
from nanobst.randomness import reseed
from nanobst.tokenizer.kinds import Tokenizer
from nanobst.world import World, whole

Item = TypeVar("Item")


def spread_rows(split: Split, count: int) -> np.ndarray:
    """`count` indices spread evenly over a split; all of it if count <= 0 or is too many."""
    count = min(count, split.size) if count > 0 else split.size
    return np.arange(count) * split.size // count


class Stopped(Exception):
    """`should_stop` said so on some rank. Every rank raises this, with the model ready to train or be saved."""


class Prediction(NamedTuple):
    prompt: str
    expected: str
    generated: str
    right: bool


class Scores(NamedTuple):
    metrics: dict[str, float]  # loss, accuracy and so on
    predictions: list[Prediction]  # in the rows' order; empty unless they were asked for or needed


def evaluate(
    model: Any,
    split: Split,
    batches: int,
    tokenizer: Tokenizer,
    dtype: torch.dtype,
    world: World,
    prefix: str,
    should_stop: Callable[[], bool] | None = None,
) -> dict[str, float]:
    """The model's metrics on `batches` batches in all (<= 0: the whole split), named `prefix`_loss and so on."""
    indices = spread_rows(split, batches * model.config.batch_size)
    scores = score_rows(model, split, indices, tokenizer, dtype, world, prefix, should_stop)
    return {f"{prefix}_{name}": value for name, value in scores.metrics.items()}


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
) -> Scores:
    """All ranks call this and get the same result. If the split has a `check`, that decides the accuracy."""

    def watched(batches: Iterable[Item], total: int, doing: str) -> Iterator[Item]:
        hidden = None if progress and world.rank == 0 else True  # None hides it unless this is a terminal
        for batch in tqdm(batches, doing, total, unit=" batches", leave=False, disable=hidden):
            if should_stop is not None and world.sum(torch.tensor(int(should_stop()))).item():
                raise Stopped
            yield batch

    model.eval()
    try:
        with uncompiled(model.config.compile):
            with autocast(world.device, dtype):
                row = model.with_longer_prompts(split.rows(indices[:1]))
                reads_as_trained = _check(model, row)
                reseed(world.device, "validation", world.rank)
                passes = -(-len(indices) // (world.size * model.config.batch_size))
                planned = watched(
                    planned_batches(indices, split.rows, model, 0, world), passes, f"scoring {name}"
                )
                metrics = _measure(model, planned, tokenizer, world, reads_as_trained)
            if "loss" not in metrics:
                raise UserError(
                    f"the {name} split has nothing to score; lower context_length or bst_pair_minimum_gap"
                )

            has_own_decoding = hasattr(model, "generate_batch")
            if not (reads_as_trained or has_own_decoding):
                return Scores(_with_unasked(metrics, split), [])
            if not (split.check or predictions or (has_own_decoding and row.graded is not None)):
                return Scores(_with_unasked(metrics, split), [])
            if not math.isfinite(metrics["loss"]):  # a diverged model can write nothing
                return Scores(metrics | {"accuracy": 0.0}, [])
            answered = _answer(
                unsharded(model), tokenizer, split, indices, world, watched, f"answering {name}"
            )
    finally:
        model.train()
        _reshard(model)
    ordered = _from_all_ranks(answered, world)
    if ordered:
        metrics.pop("exact_match", None)
        metrics["accuracy"] = sum(prediction.right for prediction in ordered) / len(ordered)
    for loss in "middle_loss", "best_middle_loss":  # of a task with gaps
        if known := [x for prediction in ordered if (x := getattr(prediction, loss, None)) is not None]:
            metrics[loss] = sum(known) / len(known)
    return Scores(_with_unasked(metrics, split), ordered)


def _with_unasked(metrics: dict[str, float], split: Split) -> dict[str, float]:
    """A row whose answer outgrows the context counts as wrong."""
    if not split.unasked:
        return metrics
    if not split.asked:
        return metrics | {"accuracy": 0.0}
    share = split.asked / (split.asked + split.unasked)
    return metrics | {name: share * metrics[name] for name in ("accuracy", "exact_match") if name in metrics}


def _check(model: Any, row: Batch) -> bool:
    """Whether the model can be decoded as it was trained. If it has no other way to write, this says so once."""
    model.checked.pop("cache", None)  # the weights have changed since
    is_decodable = check.is_decodable(model, row)
    if not (is_decodable or hasattr(model, "generate_batch") or model.checked.get("warned")):
        model.checked["warned"] = True
        warn(f"{check.why_not_decodable(model)}. Until then its scores are self-reported, and get no verdict")
    return is_decodable


def _answer(
    model: Any,
    tokenizer: Tokenizer,
    split: Split,
    indices: np.ndarray,
    world: World,
    watched: Any,
    doing: str,
) -> dict[int, list[Prediction]]:
    """This rank's batches of answers. They are the same on any number of ranks, so even their rounding errors are."""
    from nanobst.evaluation.answers import predict, rows_per_batch  # only this needs the sampler

    size = rows_per_batch(model, split)
    firsts = range(world.rank * size, len(indices) + world.rank * size, world.size * size)
    return {
        first: predict(model, tokenizer, split, indices[first : first + size])
        for first in watched(firsts, len(firsts), doing)
        if first < len(indices)
    }


def _measure(
    model: Any, passes: Iterable[Planned], tokenizer: Tokenizer, world: World, is_decodable: bool
) -> dict[str, float]:
    """The means over all ranks of what the model measures with the true text in front of it."""
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    text_bytes = torch.zeros(1, dtype=torch.float64)
    byte_lengths = _byte_lengths(tokenizer, model.config.vocab_size)
    for batch, inputs in passes:
        pairs, ids = referee.measured(model, batch, inputs, is_decodable)
        for name, pair in pairs.items():
            sums[name] += pair.cpu()
        text_bytes += byte_lengths[ids].sum()

    totals = dict(zip(sums, world.sum(torch.stack(list(sums.values()))).tolist(), strict=True))
    metrics = {name: total / count for name, (total, count) in totals.items() if count}
    likelihood = "loss_next_token" if "loss_next_token" in totals else "loss"
    if world.sum(text_bytes).item() and (is_decodable or likelihood in model.bounds):
        metrics["bits_per_byte"] = totals[likelihood][0] / math.log(2) / text_bytes.item()
    return metrics if referee.is_trusted(model, is_decodable) else metrics | {referee.SELF_REPORTED: 1.0}


def _reshard(model: Any) -> None:
    """With no backward pass, FSDP would keep stale whole copies of the weights."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()


def unsharded(model: Any) -> Any:
    """Answers differ in length, so ranks cannot gather weights in step. Each writes with a whole copy."""
    if not hasattr(model, "reshard"):
        return model
    _reshard(model)
    weights = {name: whole(tensor) for name, tensor in model.state_dict().items()}
    plain = model_from_weights(model.config, weights).to(next(model.parameters()).device)
    plain.checked.update(model.checked)
    return plain


def _from_all_ranks(answered: dict[int, list[Prediction]], world: World) -> list[Prediction]:
    shares = [answered] * world.size
    if world.size > 1:
        dist.all_gather_object(shares, answered, group=world.host_group)
    batches = {first: batch for share in shares for first, batch in share.items()}
    return [prediction for first in sorted(batches) for prediction in batches[first]]


@functools.lru_cache(maxsize=1)
def _byte_lengths(tokenizer: Tokenizer, vocab_size: int) -> Tensor:
    """Bytes of text that each id stands for: none for EOS and padding."""
    lengths = torch.zeros(vocab_size, dtype=torch.int64)
    for token in set(range(min(tokenizer.vocab_size, vocab_size))) - {tokenizer.eos_id, tokenizer.fim_id}:
        lengths.numpy()[token] = len(tokenizer.token_bytes(token))
    return lengths
