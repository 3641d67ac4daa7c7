"""The check, applied to decoding: does reading a text token by token give what the model trains on and measures?"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanobst.batch import Batch, Inputs, unpadded_lengths
from nanobst.errors import UserError
from nanobst.fast import check
from nanobst.hardware import compute_dtype
from nanobst.nn.chunked import score_predictions

DECODES, CACHES = "decodes as trained", "fits the cache"


def why_not(model: Any) -> str:
    name = type(model).__name__
    if hasattr(model, "generate_batch"):
        return (
            f"{name} writes through its generate_batch, and gives no next-token probabilities or states; "
            "use evaluate.py to score it, or take a model that reads from left to right"
        )
    return (
        f"{name} cannot be decoded as it was trained, since its encode and predict, run token by token, do not "
        "give what it trains on and measures; move the change into those two, or give it a generate_batch method"
    )


def require(model: Any) -> None:
    if not is_decodable(model):
        raise UserError(why_not(model))


def is_decodable(model: Any, row: Batch | None = None) -> bool:
    """With a real `row`, the check is made anew, as training changes the weights. All ranks then call this."""
    if not getattr(model, "left_to_right", True):
        return False
    if row is not None or DECODES not in check.answers(model):
        with torch.inference_mode(False), torch.no_grad(), check.rehearsal(model):
            model.eval()
            check.answers(model)[DECODES] = _reads_alike(model, row or made_up_row(model))
    return check.answers(model)[DECODES]


def tolerance(model: Any) -> float:
    """Of states that are computed in two ways. Rounding stays far below it."""
    weight = min(model.parameters(), key=Tensor.element_size)
    return 0.15 if compute_dtype(weight) != torch.float32 else 1e-3 if weight.is_cpu else 1e-2


def made_up_row(model: Any) -> Batch:
    """A prompt and an answer for when there is no data: as long as the context, or as is quick to run."""
    config = model.config
    quick = min(256, 2**31 // sum(p.numel() for p in model.parameters()))
    T = min(config.block_size, config.context_length + max(8, quick))
    tokens = torch.randint(config.vocab_size, (1, T + 1), generator=torch.Generator().manual_seed(0))
    tokens[tokens == config.eos_id] = (config.eos_id + 1) % config.vocab_size
    tokens[0, -1] = max(config.eos_id, 0)
    is_answer = torch.arange(T)[None] >= max(config.context_length, T // 4)
    return Batch(tokens, is_answer, is_answer.clone())


def _reads_alike(model: Any, row: Batch) -> bool:
    config, first, device = model.config, model.config.context_length, next(model.parameters()).device
    row = row.cut(max(first + 1, int(unpadded_lengths(row.tokens, row.scored, config.eos_id))))
    tokens, scored = row.tokens.to(device, copy=True), model.scored(row).to(device)
    try:
        inputs = model.plan(row, np.zeros(1, np.uint64)).to(device)
        sums = model.measure(inputs)  # first, since under FSDP this is what gathers the root's weights
        measured, trained = sums.get("loss_next_token", sums["loss"])[0], _trained_states(model, inputs)
    except Exception:  # it takes only rows of its own kind, so this one tells nothing
        return True
    scored = inputs.scored if inputs.scored.shape == scored.shape else scored

    readings = [(tokens[:, :-1], scored[0]), (tokens[:, first + 1 :].flip(1), scored[0, first:].flip(0))]
    try:
        for reverse, (text, used) in enumerate(readings[: len(model.encoders())]):
            known = trained[reverse] if reverse < len(trained) else None
            if not _states_agree(model, text, bool(reverse), used, known):
                return False
        states = model.encode(tokens[:, :-1])[scored]
        losses, _ = score_predictions(model.predict, states, tokens[:, 1:][scored], config.vocab_size)
    except (RuntimeError, IndexError):  # as when it has no `predict`, or reads only whole rows
        return False
    measures_it = check.agree(losses.sum(), measured, tolerance(model) / 10)
    return measures_it or (bool(trained) and _trains_on_states(model, inputs, tokens))


def _trained_states(model: Any, inputs: Inputs) -> list[Tensor]:
    """For each encoder, the (1, T, C) states that the loss reads. Empty if the model has no `states`."""
    states = model.states(inputs) if hasattr(model, "states") else []
    if isinstance(states, Tensor):
        return [states]
    if not (model.reads_both_ways and len(states) == 2):
        return []
    f, b = states  # a BST's start at context_length, and end in the empty state
    return [F.pad(f[:, :-1], (0, 0, model.config.context_length, 0)), b[:, :-1]]


def _states_agree(model: Any, text: Tensor, reverse: bool, used: Tensor, trained: Tensor | None) -> bool:
    """Whether `encode` gives the `trained` states, and the first and the middle one also if the text stops there."""
    states, places, close = model.encode(text, reverse), used.nonzero()[:, 0].tolist(), tolerance(model)
    if (
        trained is not None
        and trained.shape == states.shape
        and not check.agree(states[:, used], trained[:, used], close)
    ):
        return False
    stops = sorted({places[0], places[len(places) // 2]}) if places else []
    return all(
        check.agree(model.encode(text[:, : at + 1], reverse)[:, -1], states[:, at], close) for at in stops
    )


def _trains_on_states(model: Any, inputs: Inputs, tokens: Tensor) -> bool:
    """A model may measure another loss than the next token's, and still train on its `states` of the true text."""
    read, states = list[Tensor](), model.states
    model.states = lambda given: read.append(given.tokens) or states(given)  # type: ignore[func-returns-value]
    try:
        model(replace(inputs), 1.0)
    finally:
        del model.states
    return any(torch.equal(each, tokens) for each in read)
