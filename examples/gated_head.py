"""A changed head: a BST that learns, channel by channel, how much of the suffix to mix into the prefix.

python train.py config/text_cpu.py --model=examples/gated_head.py --out_dir=out-gated
"""

import torch
from torch import Tensor, nn

from model_bst import BST, PairHead
from nanobst.config import Config


class GatedHead(PairHead):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.gate = nn.Parameter(torch.zeros(config.n_embd))  # at zero, this is the paper's head

    def forward(self, f: Tensor, b: Tensor) -> Tensor:
        return super().forward(f + self.gate * b, b)


class GatedBST(BST):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.head = GatedHead(config)
        self.init_weights()
