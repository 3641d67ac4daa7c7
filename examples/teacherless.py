"""Teacherless training (Bachmann and Nagarajan, 2024, arXiv 2403.06963): a model that decodes in its own way.

It reads blanks in place of its answer, so it must work out every token from the prompt, and it writes them
all in one pass.

python train.py config/reverse_cpu.py --model=examples/teacherless.py --out_dir=out-teacherless
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_gpt import GPT
from nanobst import Request, UserError
from nanobst.batch import Inputs
from nanobst.config import Config


class Teacherless(GPT):
    takes_goal = False  # so a task with gaps gives it only the start

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.blank_id = config.vocab_size
        self.blank_embedding = nn.Embedding(1, config.n_embd)
        self.init_weights()

    def embed(self, tokens: Tensor) -> Tensor:
        is_blank = tokens == self.blank_id
        embedded = self.token_embedding(tokens.masked_fill(is_blank, 0))
        return torch.where(is_blank[..., None], self.blank_embedding.weight, embedded)

    def states(self, inputs: Inputs) -> Tensor:
        is_answer = F.pad(inputs.scored, (1, -1))  # a token that the position before it is asked for
        return self.encode(inputs.tokens[:, :-1].masked_fill(is_answer, self.blank_id))

    def generate_batch(self, requests: list[Request]) -> list[list[int]]:
        if any(request.goal for request in requests):
            raise UserError("a teacherless model takes no goal; drop it")
        size, device = self.config.block_size, self.lm_head.weight.device
        prompts = [(request.opening + request.prompt)[-size:] or [self.blank_id] for request in requests]
        T = min(
            size,
            max(len(prompt) + each.max_new_tokens for prompt, each in zip(prompts, requests, strict=True)),
        )
        states = self.encode(
            torch.tensor([p + [self.blank_id] * (T - len(p)) for p in prompts], device=device)
        )
        return [
            request.draw(self.predict(x[len(prompt) - 1 :][: request.max_new_tokens])).tolist()
            for request, prompt, x in zip(requests, prompts, states, strict=True)
        ]
