"""Spare an uncompiled GPT the work on positions that nothing reads.

The columns after a batch's last scored token are dropped. Of those before its first one, such as the rows' prompts,
the last block needs only keys and values.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanobst.batch import Inputs
from nanobst.fast import check
from nanobst.hardware import compute_dtype
from nanobst.nn.attention import LastQueries

SKIPS = "skips the positions that nothing reads"


def scored_states(model: Any, inputs: Inputs) -> Tensor:
    """`model.states(inputs)` wherever a token is scored. Elsewhere there may be zeros."""
    config = model.config
    # The compiler wants few shapes, dropout draws by shape, and a recomputed block must run as it did before.
    needs_all = config.compile or config.dropout or config.activation_checkpointing
    # Finding the columns would wait for a GPU.
    if needs_all or not (inputs.may_skip_unread and inputs.scored.is_cpu):
        return model.states(inputs)
    columns = inputs.scored.any(dim=0).nonzero()[:, 0].tolist()
    parts = [type(model), model.states, model.next_token_loss, *model.modules()]
    if len(columns) in (0, inputs.scored.size(1)) or not check.is_unchanged(parts, home="model_gpt"):
        return model.states(inputs)

    first, end = columns[0], columns[-1] + 1
    if (question := (SKIPS, first > 0)) not in check.answers(model):
        check.answers(model)[question] = _agrees(model, inputs, first, end)
    return _between(model, inputs, first, end) if check.answers(model)[question] else model.states(inputs)


def _between(model: Any, inputs: Inputs, first: int, end: int) -> Tensor:
    def ask_from_first(_: Any, given: tuple) -> tuple:
        x, layout, *rest = given
        causal = x.new_full((end, end), -torch.inf, dtype=compute_dtype(x)).triu(1)
        mask = LastQueries((causal if layout.mask is None else layout.mask)[..., first:, :])
        return (x, layout._replace(mask=mask), *rest) if first else given

    cut = replace(inputs, tokens=inputs.tokens[:, : end + 1], scored=inputs.scored[:, :end])
    with model.encoder.blocks[-1].register_forward_pre_hook(ask_from_first):
        return F.pad(model.states(cut), (0, 0, first, inputs.scored.size(1) - end))


def _agrees(model: Any, inputs: Inputs, first: int, end: int) -> bool:
    with torch.no_grad(), check.rehearsal(model), check.exact_products(inputs.tokens.device):
        plain = model.states(inputs)[inputs.scored]
        try:
            return check.agree(_between(model, inputs, first, end)[inputs.scored], plain, 1e-5)
        except Exception:  # an edited block may need all its positions, or a plain mask
            return False
