"""REINFORCE (Williams, 1992): improve a trained model on its task's check, and on nothing else.

For each prompt it draws a group of answers, and raises the likelihood of those that beat the group's mean reward.

python train.py config/maze_cpu.py --max_flops=6e11 --out_dir=out-start
python train.py config/maze_cpu.py --init_from=out-start --model=examples/reinforce.py --batch_size=16 \
    --learning_rate=5e-4 --min_lr=1e-5 --max_flops=6e11 --out_dir=out-reinforce
python evaluate.py --checkpoint=out-reinforce --model=examples/reinforce.py --tries=8
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import nanobst
from model_gpt import GPT
from nanobst.batch import Batch, Inputs, Loss
from nanobst.keys import key


@dataclass(frozen=True)
class Keys:
    reinforce_group: int = key(8, "answers that are drawn for each prompt", least=2)
    reinforce_tokens: int = key(32, "most tokens in one of them", least=1)


class Reinforce(GPT):
    @classmethod
    def default_keys(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"best_metric": "val_accuracy"}  # the loss on the data's own answers may well rise

    def plan(self, batch: Batch, seeds: np.ndarray) -> Inputs:
        return replace(super().plan(batch, seeds), count=len(batch.tokens))  # the loss is a mean over prompts

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> Loss:
        if inputs.graded is None or self.checker is None:
            raise nanobst.UserError(
                "REINFORCE needs prompts and a check; use a task that has one, or --checker"
            )
        keys, opening = self.config.own(Keys), self.tokenizer.decode(self.tokenizer.prompt_prefix)
        ends = (1 + inputs.scored.byte().argmax(dim=1)).tolist()
        prompts = [
            self.tokenizer.decode(row[:end]) for row, end in zip(inputs.tokens.tolist(), ends, strict=True)
        ]
        samples = nanobst.Model(self, self.tokenizer).generate(
            [prompt.removeprefix(opening) for prompt in prompts], num_samples=keys.reinforce_group, temperature=1,
            top_k=None, max_new_tokens=keys.reinforce_tokens, token_healing=False, seed=int(torch.randint(2**62, ())),
        )  # fmt: skip
        rewards = [float(self.checker(sample.prompt, sample.generated)) for sample in samples]
        groups = torch.tensor(rewards, device=inputs.tokens.device).view(-1, keys.reinforce_group)
        advantages = (groups - groups.mean(dim=1, keepdim=True)).view(-1, 1)

        # (B * group, T + 1) rows of a prompt and a drawn answer, and where the answers' tokens are
        rows = [torch.tensor(sample.prompt_tokens + sample.tokens) for sample in samples]
        drawn = [
            torch.arange(len(row)) >= len(each.prompt_tokens) for row, each in zip(rows, samples, strict=True)
        ]
        tokens, is_drawn = (pad_sequence(x, batch_first=True).to(groups.device) for x in (rows, drawn))
        T = self.config.block_size  # what outgrows the context is not trained on
        tokens, is_drawn = tokens[:, : T + 1], is_drawn[:, 1 : T + 1]
        weights = advantages.expand_as(is_drawn)[is_drawn] * scale / keys.reinforce_group
        loss = self.prediction_loss(self.encode(tokens[:, :-1])[is_drawn], tokens[:, 1:][is_drawn], weights)
        return {"loss": loss, "reward": groups.mean(dim=1).sum() * scale}
