"""A recurrent stack: minGRU (Feng et al., 2024, arXiv 2410.01201) in place of attention, with its own cache.

python train.py config/text_cpu.py --arch=examples/arch_recurrent.py --model=nextlat --out_dir=out-recurrent
"""

import torch.nn.functional as F
from torch import Tensor, nn

from model_gpt import Encoder, Layout
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.nn.attention import LayerCache, MaskFunction


def scan(a: Tensor, b: Tensor) -> Tensor:
    """h[t] = a[t] * h[t - 1] + b[t] along (B, T, C), in log T steps that each look twice as far back."""
    for step in range((a.size(1) - 1).bit_length()):
        back = (0, 0, 2**step, -(2**step))
        a, b = a * F.pad(a, back), b + a * F.pad(b, back)
    return b


class MinGRU(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.up = nn.Linear(config.n_embd, 2 * config.n_embd, bias=config.bias)
        self.out = nn.Linear(config.n_embd, config.n_embd, bias=config.bias)

    def forward(self, x: Tensor, layout: Layout, cache: LayerCache | None) -> Tensor:
        gate, candidate = self.up(x).float().chunk(2, dim=-1)
        kept, added = (1 - gate.sigmoid()) * layout.mask, gate.sigmoid() * candidate
        if cache is not None and (before := cache.recall("state")) is not None:
            added[:, :1] += kept[:, :1] * before
        h = scan(kept, added)
        if cache is not None:
            cache.keep("state", h)
        return self.out(h.to(x.dtype))


class Recurrent(Encoder):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for block in self.blocks:
            block.attn = MinGRU(config)

    def layout(
        self, x: Tensor, positions: Tensor, masked: bool | MaskFunction, lone_last: bool = False
    ) -> Layout:
        """Our mask is (B, T, 1): whether the state carries on. A document starts afresh at position 0."""
        if callable(masked):
            raise UserError("a recurrent stack cannot follow this model's attention mask; use another arch")
        return Layout(rotary=None, mask=(positions > 0)[:, :, None], lone_last=False)
