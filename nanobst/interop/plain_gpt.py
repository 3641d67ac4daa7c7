"""Find the plain GPT inside a model of another kind, for the formats that can hold nothing else."""

from dataclasses import replace
from typing import Any

import torch

from nanobst import check, models
from nanobst.checkpoint.format import Checkpoint
from nanobst.config import BUILT_IN_ARCHS
from nanobst.errors import UserError, say

CHECKED_TOKENS = 4096  # the two are compared over the whole context, up to this length
TOLERANCE = 1e-5


def plain_gpt(checkpoint: Checkpoint, model: str = "", arch: str = "") -> Checkpoint:
    """The GPT that predicts as this checkpoint does. `model` and `arch` are the user's flags."""
    config = checkpoint.config
    if not (model or arch or config.model or config.arch not in BUILT_IN_ARCHS):
        models.check_tensors(
            models.shapes_of(checkpoint.model), models.tensor_shapes(config), "the checkpoint", config
        )
        return checkpoint
    config = models.with_model(config, model, arch)
    own, kind = models.model_from_weights(config, checkpoint.model), models.kind_of(config)
    plain_arch = config.arch if config.arch in BUILT_IN_ARCHS else "llama"
    plain_config = replace(config, model="gpt", arch=plain_arch, file_keys=None)
    with torch.no_grad():
        offered = own.gpt_weights()
    shapes, saved = models.tensor_shapes(plain_config), models.shapes_of(offered)
    if changed := [name for name, shape in shapes.items() if saved.get(name) != shape]:
        raise UserError(
            f"{kind} holds no plain GPT: it lacks or reshapes {models.listed(changed, 3)}; use --to=single, or give "
            "it a gpt_weights method"
        )
    if hasattr(own, "generate_batch") and models.is_ours(type(own).gpt_weights):
        raise UserError(
            f"{kind} writes through its generate_batch, which this format cannot hold; use --to=single"
        )
    if not check.is_decodable(own):
        raise UserError(
            f"this format would give other logits than training did: {check.why_not_decodable(own)}"
        )
    weights = {name: offered[name].detach() for name in shapes}
    if not _predict_alike(own, models.model_from_weights(plain_config, weights)):
        raise UserError(
            f"{kind} gives other logits than the plain GPT inside it, which is all that this format can hold; "
            "use --to=single"
        )
    if left_out := saved.keys() - shapes.keys():
        say(f"exporting the plain GPT, which gives the same logits; left out: {models.listed(left_out, 40)}")
    return Checkpoint(plain_config, checkpoint.tokenizer, weights, checkpoint.step)


@torch.no_grad()
def _predict_alike(own: Any, plain: Any) -> bool:
    config, generator = plain.config, torch.Generator().manual_seed(0)
    tokens = torch.randint(
        config.vocab_size, (1, min(config.block_size, CHECKED_TOKENS)), generator=generator
    )
    pieces = [model.encode(tokens).split(256, dim=1) for model in (own, plain)]  # (T, V) can be gigabytes
    return all(
        check.agree(own.predict(ours).log_softmax(-1), plain.predict(theirs).log_softmax(-1), TOLERANCE)
        for ours, theirs in zip(*pieces, strict=False)
    )
