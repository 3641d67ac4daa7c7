"""Pause tokens (Goyal et al., 2023, arXiv 2310.02226): adding tokens to a prompt, in training and in sampling.

A few learned tokens stand between each prompt and its answer. No loss asks for them, so they only give the model
more positions to compute in.

python train.py config/reverse_cpu.py --model=examples/pause.py --pauses=4 --out_dir=out-pause
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from model_gpt import GPT
from nanobst.config import Config
from nanobst.keys import key


@dataclass(frozen=True)
class Keys:
    pauses: int = key(4, "tokens between a prompt and its answer", least=0, below=1025)


class Pause(GPT):
    fused_loss = True  # its output layer is the GPT's

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.pauses, self.pause_id = config.own(Keys).pauses, config.vocab_size
        self.pause_embedding = nn.Embedding(1, config.n_embd)
        self.init_weights()

    def after_prompt(self, prompt: list[int]) -> list[int]:
        return [self.pause_id] * self.pauses

    def encoder_context(self, reverse: bool = False) -> int:
        """Rotary positions have room for the pauses beyond block_size. A table of positions has not."""
        return self.config.context_size + (0 if self.config.arch == "gpt2" else self.pauses)

    def embed(self, tokens: Tensor) -> Tensor:
        is_pause = tokens == self.pause_id
        embedded = self.token_embedding(tokens.masked_fill(is_pause, 0))
        return torch.where(is_pause[..., None], self.pause_embedding.weight, embedded)
