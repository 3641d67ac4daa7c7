"""F.rms_norm, in the form that runs fastest.

On a CPU torch has no kernel for it, and the operators that stand in take a fifth of a small model's step.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LEAST_NUMBERS = 2**14  # under this many, the time goes to calling the operators and not to running them
aten = torch.ops.aten


def rms_norm(x: Tensor, shape: tuple[int, ...], gain: Tensor | None, eps: float | None) -> Tensor:
    is_eager = type(x) is Tensor and x.is_cpu and not torch.compiler.is_compiling()
    if not (is_eager and x.dtype == torch.float32 and x.numel() >= LEAST_NUMBERS and len(shape) == 1 and eps):
        return F.rms_norm(x, shape, gain, eps)
    x = x.contiguous()
    squares = torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True).square_()
    return _RMSNorm.apply(x, gain, squares.div_(shape[0]).add_(eps).rsqrt_())


class _RMSNorm(torch.autograd.Function):
    """The backward pass borrows the kernels of two other norms."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, gain: Tensor | None, scale: Tensor) -> Tensor:
        return x * scale if gain is None else (x * scale).mul_(gain)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, gain, scale), d_y, C = ctx.saved_tensors, d_y.contiguous(), d_y.size(-1)
        if gain is None:  # it is weight normalization, with eps under the root
            lengths = C**0.5 / scale.view(-1, 1)
            rows = d_y.view(-1, C), x.view(-1, C), torch.full_like(lengths, C**0.5), lengths
            return aten._weight_norm_interface_backward(*rows, 0)[0].view_as(x), None, None
        # It is a LayerNorm whose mean is 0. That kernel also takes the mean out of the gradient, so put it back.
        wanted, mean = [True, True, False], torch.zeros_like(scale)
        d_x, d_gain, _ = aten.native_layer_norm_backward(d_y, x, [C], mean, scale, gain, None, wanted)
        return d_x.add_(d_y.view(-1, C).mv(gain / C).view_as(scale) * scale), d_gain, None
