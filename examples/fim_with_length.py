"""A fill-in-the-middle GPT (Bavarian et al., 2022, arXiv 2207.14255) that is told how far away its goal is.

A row is `EOS goal <|fim|> text EOS`. Each token from <|fim|> on also carries the number of tokens that are
still to come before the goal, so this is the fair rival of a BST with bst_told_gaps. It always writes as many
tokens as it may, so give it a length.

python train.py config/walks_cpu.py --model=examples/fim_with_length.py --gpt_mode=fim --out_dir=out-told
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from model_gpt import GPT
from nanobst import Request, UserError
from nanobst.batch import Inputs
from nanobst.config import Config
from nanobst.keys import key
from nanobst.sampling.kv_cache import CachedReader
from nanobst.sampling.windows import Passage, Window, read_passages


@dataclass(frozen=True)
class Keys:
    fim_told_gaps: int = key(32, "distances from this on are told alike", least=1)


class FimWithLength(GPT):
    """A token that is told the distance d has the id token + d * vocab_size."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.gpt_mode != "fim":
            raise UserError("this model reads rows that have their goal in front; add --gpt_mode=fim")
        self.farthest = config.own(Keys).fim_told_gaps
        self.distance_embedding = nn.Embedding(1 + self.farthest, config.n_embd)
        self.init_weights()

    def embed(self, tokens: Tensor) -> Tensor:
        V = self.config.vocab_size
        return self.token_embedding(tokens % V) + self.distance_embedding(tokens // V)

    def states(self, inputs: Inputs) -> Tensor:
        tokens, T = inputs.tokens, inputs.scored.size(1)
        place = torch.arange(T + 1, device=tokens.device)
        next_eos = torch.where(tokens == self.config.eos_id, place, T).flip(1).cummin(dim=1).values.flip(1)
        distances = (next_eos - place)[:, :-1].clamp(max=self.farthest) * inputs.scored  # (B, T)
        return self.encode(tokens[:, :-1] + distances * self.config.vocab_size)

    def told(self, request: Request, written: list[int]) -> list[int]:
        """The row so far, as training would show it if the gap had max_new_tokens. A long text loses its front."""
        size, V = self.config.block_size, self.config.vocab_size
        goal = [self.config.eos_id, *request.goal[: size * 3 // 4]]
        text = [request.fim_id or 0, *(request.prompt + written)[::-1][: size - len(goal) - 1][::-1]]
        end = len(text) + request.max_new_tokens - len(written)
        return goal + [token + min(end - n, self.farthest) * V for n, token in enumerate(text)]

    def generate_batch(self, requests: list[Request]) -> list[list[int]]:
        size, written = self.config.block_size, [list[int]() for _ in requests]
        reader = CachedReader(self, False, Window(size), len(requests), size)
        for step in range(max(request.max_new_tokens for request in requests)):
            rows = [self.told(request, text) for request, text in zip(requests, written, strict=True)]
            logits = self.predict(reader.read(rows))  # (B, 1, V)
            for request, text, own in zip(requests, written, logits, strict=True):
                if step < request.max_new_tokens:
                    text += request.choose(request.log_probs(own, [False])).tolist()
        return written

    def score_batch(self, requests: list[Request], texts: list[list[int]]) -> list[Tensor]:
        window, pairs = Window(self.config.block_size), list(zip(requests, texts, strict=True))
        passages = [Passage(window, self.told(request, text[:-1]), len(text)) for request, text in pairs]
        states = read_passages(self, False, passages)
        return [
            request.score(self.predict(x), text) for (request, text), x in zip(pairs, states, strict=True)
        ]
