"""The layer that makes logits. GPT-2's lie near -100, where bfloat16 steps by 0.5 and so picks other tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanobst.hardware import compute_dtype


class OutputLayer(nn.Linear):
    """Outside training it computes in float32, whatever its input, its weights and autocast are in."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return super().forward(x.to(compute_dtype(self.weight)))
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.float(), self.weight.float(), None if self.bias is None else self.bias.float())
