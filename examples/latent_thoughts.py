"""Latent thoughts, after Coconut (Hao et al., 2024, arXiv 2412.06769): feeding states back in as embeddings.

A few slots follow each prompt. A slot reads no token, but the state of the position before it, so the model
passes on a whole vector where a chain of thought passes on one word. The paper's curriculum is left out.

python train.py config/reverse_cpu.py --model=examples/latent_thoughts.py --thoughts=2 --out_dir=out-thoughts
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_gpt import GPT
from nanobst.config import Config
from nanobst.keys import key
from nanobst.nn.attention import LayerCache


@dataclass(frozen=True)
class Keys:
    thoughts: int = key(
        2, "slots between a prompt and its answer; each costs one more pass", least=1, below=65
    )


class LatentThoughts(GPT):
    use_cache = False  # a slot's input is known only after a whole pass
    fused_loss = True  # its output layer is the GPT's

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.thoughts, self.thought_id = config.own(Keys).thoughts, config.vocab_size
        self.feedback = nn.Linear(config.n_embd, config.n_embd, bias=False)
        self.init_weights()

    def after_prompt(self, prompt: list[int]) -> list[int]:
        return [self.thought_id] * self.thoughts

    def encoder_context(self, reverse: bool = False) -> int:
        """Rotary positions have room for the slots beyond block_size. A table of positions has not."""
        return self.config.context_size + (0 if self.config.arch == "gpt2" else self.thoughts)

    def encode(
        self,
        tokens: Tensor,
        reverse: bool = False,
        positions: Tensor | None = None,
        cache: Sequence[LayerCache] | None = None,
        mask: Any = None,
        embedded: Tensor | None = None,
        encoder: Any = None,
    ) -> Tensor:
        """Pass n gives slot n its final input, in all rows at once, wherever their prompts end."""
        is_thought = tokens == self.thought_id
        x = self.embed(tokens.masked_fill(is_thought, 0)) if embedded is None else embedded
        for _ in range(self.thoughts):
            states = super().encode(tokens, reverse, positions, cache, mask, x, encoder)  # (B, T, C)
            x = torch.where(is_thought[..., None], self.feedback(F.pad(states, (0, 0, 1, -1))), x)
        return super().encode(tokens, reverse, positions, cache, mask, x, encoder)
