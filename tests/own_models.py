"""Model files as users write them, with no thought for the sampler or the FLOP count."""

import json
import random
import textwrap

IMPORTS = """
import copy
from dataclasses import dataclass, replace
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from model_bst import BST, PairHead
from model_gpt import GPT, Block, Encoder
from nanobst.batch import Inputs
"""
SOURCES = {
    "repeated": """
        class Thrice(Encoder):
            def run(self, block, x, layout, cache=None):
                for _ in range(3):
                    x = super().run(block, x, layout, cache)
                return x

        class Mine(GPT):
            def __init__(self, config):
                super().__init__(config)
                self.encoder = Thrice(config)
    """,
    "side_head": """
        class Mine(BST):
            def __init__(self, config):
                super().__init__(config)
                self.side = nn.Linear(config.n_embd, 2000)

            def forward(self, inputs, scale=1.0):
                f, b = self.states(inputs)
                return self.pair_loss(f, b, inputs.pairs, scale) + 1e-6 * scale * self.side(b).square().sum()
    """,
    "lstm": """
        class Cell(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.lstm = nn.LSTM(width, width, batch_first=True)

            def forward(self, x, layout, cache=None):
                return x + self.lstm(x)[0]

        class Mine(GPT):
            def __init__(self, config):
                super().__init__(config)
                self.encoder.blocks = nn.ModuleList(Cell(config.n_embd) for _ in range(config.n_layer))
    """,
    "first_third": """
        class Mine(GPT):
            def scored(self, batch):
                return batch.scored & (batch.scored.cumsum(1) <= 1 + batch.scored.sum(1, keepdim=True) // 3)
    """,
    "doubled_states": """
        class Mine(GPT):
            def states(self, inputs):
                return 2 * super().states(inputs)
    """,
    "sees_ahead": """
        class Mine(GPT):
            def encode(self, tokens, reverse=False, positions=None, cache=None, mask=None):
                return super().encode(tokens, reverse, positions, cache, mask=lambda b, h, q, k: k <= q + 1)
    """,
    "denoiser": """
        @dataclass
        class Holed(Inputs):
            holes: torch.Tensor | None = None

        class Mine(GPT):
            def plan(self, batch, seeds):
                inputs = super().plan(batch, seeds)
                return Holed(**vars(inputs), holes=inputs.scored & (torch.arange(inputs.scored.size(1)) % 2 == 0))

            def losses(self, inputs):
                x = self.token_embedding(inputs.tokens[:, 1:]) * ~inputs.holes[:, :, None]
                x, layout = self.encoder.begin(x, torch.arange(x.size(1))[None], False)
                for block in self.encoder.blocks:
                    x = block(x, layout._replace(mask=x.new_zeros(x.size(1), x.size(1))))
                logits = self.lm_head(self.encoder.norm(x)).mT
                return F.cross_entropy(logits, inputs.tokens[:, 1:], reduction="none") * inputs.holes

            def forward(self, inputs, scale=1.0):
                return self.losses(inputs).sum() * scale

            def measure(self, inputs):
                loss = torch.stack([self.losses(inputs).sum(), inputs.holes.sum()])
                return {"loss": loss, "accuracy": torch.tensor([1.0, 4.0])}
    """,
}


def model_file(folder, source, name="mine.py"):
    """`source` is code, or the name of one of the SOURCES."""
    (folder / name).write_text(IMPORTS + textwrap.dedent(SOURCES.get(source, source)))
    return str(folder / name)


def rows_file(folder, longest=24):
    """Prompts of very unequal length, each with itself in reverse as its answer."""
    draw = random.Random(0)
    words = (
        "".join(draw.choices("abcdef", k=draw.choice([2, 3, 4, 5, draw.randint(2, longest)])))
        for _ in range(200)
    )
    lines = [json.dumps({"prompt": f"{word}=", "completion": word[::-1]}) + "\n" for word in words]
    (folder / "rows.jsonl").write_text("".join(lines))
    return folder / "rows.jsonl"
