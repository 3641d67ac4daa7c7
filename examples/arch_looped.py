"""A looped transformer (Dehghani et al., 2018, arXiv 1807.03819): the same blocks, several times over.

python train.py config/text_cpu.py --arch=examples/arch_looped.py --n_layer=2 --model=bst --out_dir=out-looped
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from model_gpt import Encoder
from nanobst.config import Config
from nanobst.keys import key
from nanobst.nn.attention import LayerCache, MaskFunction


@dataclass(frozen=True)
class Keys:
    loops: int = key(2, "times that the stack is run; it can be changed when sampling", least=1)


class Looped(Encoder):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.loops = config.own(Keys).loops

    def cache_size(self) -> int:
        return self.loops * len(self.blocks)  # a block has other keys and values each time

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        masked: bool | MaskFunction,
        lone_last: bool = False,
        cache: Sequence[LayerCache] | None = None,
    ) -> Tensor:
        x, layout = self.begin(x, positions, masked, lone_last)
        for layer, block in enumerate(self.loops * list(self.blocks)):
            x = self.run(block, x, layout, None if cache is None else cache[layer])
        return self.norm(x)
