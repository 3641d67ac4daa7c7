"""torch's GELU, in the form that runs fastest."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh" and x.is_cpu and torch.compiler.is_compiling():
        # (1 + tanh(u)) / 2 is sigmoid(2u), which the compiler's CPU code works out in under half the time.
        return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return F.gelu(x, approximate=approximate)
