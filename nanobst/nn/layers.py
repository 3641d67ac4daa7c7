"""torch's norms, output layer and GELU, in forms that stay exact in mixed precision and run fast on a CPU."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEAST_NUMBERS = 2**14  # under this many, the time goes to calling the operators and not to running them
aten = torch.ops.aten


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a matrix product of x would run in."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


class OutputLayer(nn.Linear):
    """Outside training it computes in float32: GPT-2's logits lie near -100, where bfloat16 steps by 0.5."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return super().forward(x.to(compute_dtype(self.weight)))
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.float(), self.weight.float(), None if self.bias is None else self.bias.float())


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, _like(self.weight, x), self.eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, _like(self.weight, x), _like(self.bias, x), self.eps)


def _like(parameter: Tensor | None, x: Tensor) -> Tensor | None:
    """FSDP gathers a block's gains in 16 bits, and the residual has 32. A float32 gain is never narrowed."""
    return parameter if parameter is None or x.itemsize <= parameter.itemsize else parameter.to(x.dtype)


def replace_norms(block: nn.Module) -> None:
    """Put these norms in place of torch's own, which refuse 16-bit gains. They take over the same parameters."""
    ours: dict[type, Any] = {nn.RMSNorm: RMSNorm, nn.LayerNorm: LayerNorm}
    for name, norm in list(block.named_modules()):
        if name and type(norm) in ours:
            twin = ours[type(norm)](norm.normalized_shape, norm.eps, elementwise_affine=False)
            for own_name, parameter in norm.named_parameters():
                setattr(twin, own_name, parameter)
            block.set_submodule(name, twin)


def llama3_frequencies(frequencies: Tensor, factor: float, few: float, many: float, context: float) -> Tensor:
    """Llama 3 slows the rotary waves that make only a few turns in the context that it first learned."""
    kept = ((context * frequencies / (2 * math.pi) - few) / (many - few)).clamp(0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh" and x.is_cpu and torch.compiler.is_compiling():
        # (1 + tanh(u)) / 2 is sigmoid(2u), which the compiler's CPU code works out in under half the time.
        return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return F.gelu(x, approximate=approximate)


def rms_norm(x: Tensor, shape: tuple[int, ...], gain: Tensor | None, eps: float | None) -> Tensor:
    """On a CPU torch has no kernel for it, and the operators that stand in take a fifth of a small model's step."""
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
