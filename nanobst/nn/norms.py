"""torch's norms, in the dtype of their input. FSDP gathers a block's gains in 16 bits, and the residual has 32."""

import torch.nn.functional as F
from torch import Tensor, nn

from nanobst.fast.rms_norm import rms_norm


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, _like(self.weight, x), self.eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, _like(self.weight, x), _like(self.bias, x), self.eps)


def adopt(block: nn.Module) -> None:
    """Turn torch's own norms in a user's block into these. Their weights and names stay as they are."""
    ours: dict[type, type] = {nn.RMSNorm: RMSNorm, nn.LayerNorm: LayerNorm}
    for layer in block.modules():
        layer.__class__ = ours.get(type(layer), type(layer))


def _like(parameter: Tensor | None, x: Tensor) -> Tensor | None:
    """Only ever widened: a float32 gain stays as it is beside a 16-bit input."""
    return parameter if parameter is None or x.itemsize <= parameter.itemsize else parameter.to(x.dtype)
