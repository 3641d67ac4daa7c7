"""Score a model on a split: the same rows and pairs every time, on any number of ranks."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from nanobst.batch import Inputs
from nanobst.data.datasets import Split
from nanobst.data.feed import deal
from nanobst.errors import UserError
from nanobst.evaluation.answers import Prediction, predict, rows_per_batch
from nanobst.hardware import autocast
from nanobst.models import model_from_weights
from nanobst.randomness import reseed
from nanobst.sampling.kv_cache import check_cache
from nanobst.tokenizer.kinds import Tokenizer
from nanobst.world import World, whole

Item = TypeVar("Item")


def spread_rows(split: Split, count: int) -> np.ndarray:
    """`count` indices spread evenly over a split; all of it if count <= 0 or is too many."""
    count = min(count, split.size) if count > 0 else split.size
    return np.arange(count) * split.size // count


def uncompiled(compile: bool) -> AbstractContextManager:
    """Validation and sampling are brief and have their own shapes: compiling them costs more than it saves."""
    return torch.compiler.set_stance("force_eager") if compile else nullcontext()


class Stopped(Exception):
    """`should_stop` said so on some rank. Every rank raises this, with the model ready to train or be saved."""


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

    reseed(world.device, "validation", world.rank)
    model.eval()
    try:
        with uncompiled(model.config.compile):
            passes = -(-len(indices) // (world.size * model.config.batch_size))
            dealt = watched(deal(indices, split.rows, model, 0, world), passes, f"scoring {name}")
            with autocast(world.device, dtype):
                metrics = _measure(model, (inputs for _, inputs in dealt), tokenizer, world)
            if "loss" not in metrics:
                raise UserError(
                    f"the {name} split has nothing to score; lower context_length or bst_pair_minimum_gap"
                )
            if split.check is None and not predictions:
                return Scores(metrics, [])
            if not math.isfinite(metrics["loss"]):  # a diverged model can write nothing
                return Scores(metrics | {"accuracy": 0.0}, [])

            # The batches are the same on any number of ranks, so even their rounding errors are.
            size = rows_per_batch(model, split)
            firsts = range(world.rank * size, len(indices) + world.rank * size, world.size * size)
            plain, answered = _unsharded(model), {}
            check_cache(plain)
            for first in watched(firsts, len(firsts), f"answering {name}"):
                if first < len(indices):
                    answered[first] = predict(plain, tokenizer, split, indices[first : first + size])
    finally:
        model.train()
        _reshard(model)
    ordered = _from_all_ranks(answered, world)
    if ordered:
        metrics["accuracy"] = sum(prediction.right for prediction in ordered) / len(ordered)
    return Scores(metrics, ordered)


def _measure(model: Any, passes: Iterable[Inputs], tokenizer: Tokenizer, world: World) -> dict[str, float]:
    """The means over all ranks of what the model measures with the true text in front of it."""
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    text_bytes = torch.zeros(1, dtype=torch.float64)
    byte_lengths = _byte_lengths(tokenizer, model.config.vocab_size)
    for inputs in passes:
        for name, pair in model.measure(inputs.to(world.device)).items():
            sums[name] += pair.cpu()
        text_bytes += byte_lengths[inputs.tokens[:, 1:]][inputs.scored].sum()

    totals = dict(zip(sums, world.sum(torch.stack(list(sums.values()))).tolist(), strict=True))
    metrics = {name: total / count for name, (total, count) in totals.items() if count}
    if world.sum(text_bytes).item():
        nats = totals.get("loss_next_token", totals["loss"])[0]
        metrics["bits_per_byte"] = nats / math.log(2) / text_bytes.item()
    return metrics


def _reshard(model: Any) -> None:
    """With no backward pass, FSDP would keep stale whole copies of the weights."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()


def _unsharded(model: Any) -> Any:
    """Answers differ in length, so ranks cannot gather weights in step. Each writes with a whole copy."""
    if not hasattr(model, "reshard"):
        return model
    _reshard(model)
    weights = {name: whole(tensor) for name, tensor in model.state_dict().items()}
    return model_from_weights(model.config, weights).to(next(model.parameters()).device)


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
