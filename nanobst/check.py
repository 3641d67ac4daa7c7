"""The one check: a faster way to run a model is used only if it gives what the model's definition gives.

Its answers are kept in `model.checked`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanobst.batch import Batch, PlannedPairs, unpadded_lengths
from nanobst.errors import UserError, say
from nanobst.nn.layers import compute_dtype

ROWS = 8  # of states, on which a loss is checked


def agree(fast: Tensor, plain: Tensor, tolerance: float) -> bool:
    """Up to a relative error. A model that has diverged agrees with anything."""
    if fast.shape != plain.shape:
        return False
    return bool(
        (fast - plain).float().norm() <= tolerance * plain.float().norm() or not plain.isfinite().all()
    )


def uncompiled(compile: bool) -> AbstractContextManager:
    """Checks, validation and sampling are brief and have their own shapes: compiling them costs more than it saves."""
    return torch.compiler.set_stance("force_eager") if compile else nullcontext()


@contextmanager
def no_side_effects(model: Any) -> Iterator[None]:
    """Inside, the model runs uncompiled. Afterwards its buffers, attributes and random state are as they were."""
    device = next(model.parameters()).device
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    buffers = [(name, buffer.clone()) for name, buffer in model.named_buffers()]
    try:
        with (
            uncompiled(model.config.compile),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
        ):
            yield
    finally:
        for module, before in attributes:
            vars(module).update(before)
        for name, before in buffers:
            model.get_buffer(name).data = before


@contextmanager
def _without_zeros(parameters: Iterable[Tensor]) -> Iterator[None]:
    """A layer that starts at zero would hide an edit for now. Afterwards each has its own values again."""
    real = {p: p.data for p in parameters}
    try:
        for p in real:
            p.data = p.data if p.any() else 0.1 * torch.randn_like(p)
        yield
    finally:
        for p, data in real.items():
            p.data = data


# ---- The fused losses


def declared_losses(model: Any) -> list[str]:
    config, has_pairs = model.config, hasattr(model, "pair_loss")
    if not (vars(type(model)).get("fused_loss") and config.use_fused_kernels):
        return []
    has_tokens = not has_pairs or config.bst_head_only_with_goal  # the next token comes straight from lm_head
    return ["fused tokens"] * has_tokens + ["fused pairs"] * has_pairs


def choose_losses(model: Any) -> None:
    """Turn on the faster losses that the model's own class declares, unless its file has been edited past them."""
    config, device = model.config, next(model.parameters()).device
    targets, weights = (
        torch.arange(2 * ROWS, device=device) % config.vocab_size,
        torch.ones(2 * ROWS, device=device),
    )
    index = torch.arange(ROWS, device=device)[:, None]
    pairs = PlannedPairs(index, index, targets.view(ROWS, 1, 1, 2), weights.view(ROWS, 1, 1, 2))
    pairs.gaps = index[:, 0] % (config.bst_told_gaps + 1) if config.bst_told_gaps else None

    def pair_loss(x: Tensor) -> Tensor:
        return model.pair_loss(x[None, :ROWS], x[None, ROWS:], pairs, 1.0)

    def token_loss(x: Tensor) -> Tensor:
        return model.prediction_loss(x, targets, weights)

    declared = declared_losses(model)
    if not all(
        [_try_path(model, name, pair_loss if name == "fused pairs" else token_loss) for name in declared]
    ):
        say("this model's last layers differ from the fused loss, so they run in chunks under autograd")
    if hasattr(model, "pair_loss") and not model.checked.get("fused pairs"):
        if config.use_fused_kernels and not declared:
            say("this model's pairs run under autograd; if its head is the BST's, declare fused_loss = True")
        if not model.has_own_predict():
            _try_path(model, "one head pass", pair_loss)


def choose_to_skip_prompts(model: Any) -> None:
    """Let the last block leave out the prompts, if the model and its stack declare that and no state moves."""
    if not vars(type(model)).get("skips_prompts") or model.config.dropout:
        return
    if not vars(type(model.encoders()[0])).get("skips_prompts"):
        return
    inputs = model.plan(made_up_row(model), np.zeros(1, np.uint64))
    is_answer, model.checked["skips prompts"] = inputs.scored, True
    with no_side_effects(model), torch.no_grad(), _without_zeros(model.parameters()):
        try:
            is_same = agree(model.scored_states(inputs)[is_answer], model.states(inputs)[is_answer], 1e-4)
        except Exception:  # an edited block may need all its positions
            is_same = False
    model.checked["skips prompts"] = is_same


def _try_path(model: Any, name: str, loss: Callable[[Tensor], Tensor]) -> bool:
    """Keep the path on if it changes neither the loss of some (N, C) states nor any gradient."""
    output = next(model.lm_head.parameters())

    def results(x: Tensor, is_on: bool) -> list[Any]:
        model.checked[name] = is_on
        leaves = [x.requires_grad_(), *(p for p in model.parameters() if p.requires_grad)]
        value = loss(x)
        return [value, *torch.autograd.grad(value, leaves, allow_unused=True)]

    def alike(x: Tensor, tolerance: float) -> bool:
        both = zip(results(x, True), results(x, False), strict=True)
        return all(a is b if a is None or b is None else agree(a, b, tolerance) for a, b in both)

    in_encoders = {p for encoder in model.encoders() for p in encoder.parameters()}
    precision = torch.get_float32_matmul_precision()
    with (
        no_side_effects(model),
        torch.enable_grad(),
        torch.autocast(output.device.type, enabled=False),
        _without_zeros(p for p in model.parameters() if p not in in_encoders),
    ):
        try:
            torch.set_float32_matmul_precision("highest")
            x = torch.randn(2 * ROWS, model.config.n_embd, device=output.device)
            is_same = alike(x, 1e-4)
            output.data = 256 * output.data  # a clamp or a soft cap shows only on large numbers
            is_same = is_same and alike(256 * x.detach(), 1e-2)
        except (AttributeError, RuntimeError, TypeError, ValueError):  # it lacks a layer that the path reads
            is_same = False
        finally:
            torch.set_float32_matmul_precision(precision)
    model.checked[name] = is_same
    return is_same


# ---- Decoding


def is_decodable(model: Any, row: Batch | None = None) -> bool:
    """Whether `encode` gives the states that the model trains on, and gives them without reading ahead.

    With a real `row` the check is made anew, since training changes the weights. All ranks then call this.
    """
    if not model.left_to_right:
        return False
    if row is not None or "decodable" not in model.checked:
        with torch.inference_mode(False), torch.no_grad(), no_side_effects(model):
            model.checked["decodable"] = _reads_as_trained(model.eval(), row or made_up_row(model))
    return model.checked["decodable"]


def require_decodable(model: Any) -> None:
    if not is_decodable(model):
        raise UserError(why_not_decodable(model))


def why_not_decodable(model: Any) -> str:
    name = type(model).__name__
    if hasattr(model, "generate_batch"):
        return (
            f"{name} writes through its generate_batch, and gives no next-token probabilities or states; "
            "use evaluate.py to score it, or take a model that reads from left to right"
        )
    return (
        f"{name} cannot be decoded as it was trained, since it reads ahead, or trains on other states than its "
        "encode gives; move the change into encode and keep that causal, or give it a generate_batch method"
    )


def tolerance(model: Any) -> float:
    """Of states that are computed in two ways. Rounding stays far below it."""
    weight = min(model.parameters(), key=Tensor.element_size)
    return 0.15 if compute_dtype(weight) != torch.float32 else 1e-3 if weight.is_cpu else 1e-2


def made_up_row(model: Any) -> Batch:
    """A prompt and an answer for when there is no data: as long as the context, or as is quick to run."""
    config = model.config
    quick = min(256, 2**30 // sum(p.numel() for p in model.parameters()))
    T = min(config.block_size, config.context_length + max(8, quick))
    tokens = torch.randint(config.vocab_size, (1, T + 1), generator=torch.Generator().manual_seed(0))
    tokens[tokens == config.eos_id] = (config.eos_id + 1) % config.vocab_size
    tokens[0, -1] = max(config.eos_id, 0)
    is_answer = torch.arange(T)[None] >= max(config.context_length, T // 4)
    return Batch(tokens, is_answer, is_answer.clone())


def _reads_as_trained(model: Any, row: Batch) -> bool:
    config, first, device = model.config, model.config.context_length, next(model.parameters()).device
    row = row.cut(max(first + 1, int(unpadded_lengths(row.tokens, row.scored, config.eos_id))))
    tokens, scored, trained = row.tokens.to(device), model.scored(row).to(device), _trained_states(model, row)
    readings = [(tokens[:, :-1], scored[0]), (tokens[:, first + 1 :].flip(1), scored[0, first:].flip(0))]
    for reverse, (text, used) in enumerate(readings[: len(model.encoders())]):
        states = model.encode(text, bool(reverse))
        for theirs in trained[reverse : reverse + 1]:
            if theirs.shape != states.shape or not agree(theirs[:, used], states[:, used], tolerance(model)):
                return False
        if not _is_causal(model, text, bool(reverse), states, used.nonzero()[:, 0].tolist()):
            return False
    return True


def _trained_states(model: Any, row: Batch) -> list[Tensor]:
    """For each encoder, the (1, T, C) states that the loss reads."""
    try:
        inputs = model.plan(row, np.zeros(1, np.uint64)).to(next(model.parameters()).device)
        if hasattr(model, "reshard"):  # under FSDP, this is what gathers the root's weights
            model.measure(inputs)
        states = model.states(inputs)
    except (IndexError, RuntimeError, ValueError):  # it takes only rows of its own kind
        return []
    if isinstance(states, Tensor):
        return [states]
    f, b = states  # a BST's start at context_length, and end in the empty state
    return [F.pad(f[:, :-1], (0, 0, model.config.context_length, 0)), b[:, :-1]]


def _is_causal(model: Any, text: Tensor, reverse: bool, states: Tensor, places: list[int]) -> bool:
    """Whether the states up to the first and to the middle place stay as they are when what follows changes."""
    if not places:
        return True
    V, eos = model.config.vocab_size, model.config.eos_id
    others = (text + 1) % V
    others = torch.where((text == eos) | (others == eos), text, others)  # the documents stay where they are
    for end in places[0] + 1, places[len(places) // 2] + 1:
        # The shapes stay the same, and so does the rounding: even in 16 bits, a faint leak shows.
        changed = model.encode(torch.cat([text[:, :end], others[:, end:]], dim=1), reverse)
        if not agree(changed[:, end - 1], states[:, end - 1], tolerance(model) / 10):
            return False
    return agree(model.encode(text[:, :end], reverse)[:, -1], states[:, end - 1], tolerance(model))
