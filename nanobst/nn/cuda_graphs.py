"""With cuda_graphs=True, an encoder's forward pass is one launch, and its backward pass is another.

Off CUDA the encoder is still compiled whole, which is the part of this that has been tested.
"""

from typing import Any

import torch


def compile_encoders(model: Any) -> None:
    for encoder in model.encoders():
        encoder.compile(dynamic=False, mode="reduce-overhead")


def begin_pass(model: Any) -> None:
    """Each replay overwrites the outputs of the last, so gradients must add up in memory of their own.

    Autograd would keep the graph's own output as the gradient of a weight that has none yet.
    """
    torch.compiler.cudagraph_mark_step_begin()
    weights = [p for encoder in model.encoders() for p in encoder.parameters()]
    if weights := [p for p in weights if p.requires_grad and p.grad is None]:
        sizes = [p.numel() for p in weights]
        for p, zeros in zip(weights, weights[0].new_zeros(sum(sizes)).split(sizes), strict=True):
            p.grad = zeros.view_as(p)
