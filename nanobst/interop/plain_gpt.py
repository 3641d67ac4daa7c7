"""Find the plain GPT inside a model of another kind, for the formats that can hold nothing else."""

from dataclasses import replace
from typing import NoReturn

import torch

from nanobst import check, models
from nanobst.checkpoint.format import Checkpoint
from nanobst.config import BUILT_IN_ARCHS
from nanobst.errors import UserError, say

CHECKED_TOKENS = 4096  # the two are compared over the whole context, up to this length
TOLERANCE = 1e-5


@torch.no_grad()
def plain_gpt(checkpoint: Checkpoint, model: str = "", arch: str = "") -> Checkpoint:
    """The GPT that predicts as this checkpoint does. `model` and `arch` are the user's flags."""

    def refuse(reason: str) -> NoReturn:
        raise UserError(
            f"{models.kind_of(config)} {reason}, and this format holds only a plain GPT; use --to=single"
        )

    config = checkpoint.config
    if not (model or arch or config.model) and config.arch in BUILT_IN_ARCHS:
        if config.use_bst:
            refuse("predicts with a BST's pair head")
        models.check_tensors(checkpoint.shapes(), models.tensor_shapes(config), "the checkpoint", config)
        return checkpoint
    config = models.with_model(config, model, arch)
    own = models.model_from_weights(config, checkpoint.model)
    plain_arch = config.arch if config.arch in BUILT_IN_ARCHS else "llama"
    plain_config = replace(config, model="gpt", arch=plain_arch, file_keys=None)
    offered, shapes = own.gpt_weights(), models.tensor_shapes(plain_config)
    if changed := [name for name in shapes if name not in offered or offered[name].shape != shapes[name]]:
        refuse(f"has no gpt_weights method that gives a plain GPT's {models.listed(changed, 3)}")
    if hasattr(own, "generate_batch") and "gpt_weights" not in vars(type(own)):
        refuse("writes through its generate_batch")
    if own.after_prompt([0]):
        refuse("adds tokens to each prompt")
    if not check.is_decodable(own):
        refuse("trains on other logits than its encode and predict give")

    weights = {name: offered[name].detach() for name in shapes}
    plain = models.model_from_weights(plain_config, weights)
    length = min(config.block_size, CHECKED_TOKENS)
    tokens = torch.randint(config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    pieces = [each.encode(tokens).split(256, dim=1) for each in (own, plain)]  # (T, V) can be gigabytes
    for ours, theirs in zip(*pieces, strict=True):
        expected, found = own.predict(ours).log_softmax(-1), plain.predict(theirs).log_softmax(-1)
        if not check.agree(expected, found, TOLERANCE):
            refuse("gives other logits than the GPT inside it")
    if left_out := offered.keys() - shapes.keys():
        say(f"exporting the plain GPT, which gives the same logits; left out: {models.listed(left_out, 40)}")
    return Checkpoint(plain_config, checkpoint.tokenizer, weights, checkpoint.step)
