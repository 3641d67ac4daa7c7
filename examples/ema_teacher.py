"""An EMA teacher, after data2vec (Baevski et al., 2022, arXiv 2202.03555): acting after each update.

Besides the next token, each state predicts the next state of a slowly moving copy of the encoder.

python train.py config/text_cpu.py --model=examples/ema_teacher.py --out_dir=out-ema
"""

import copy
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_gpt import GPT
from nanobst.batch import Batch, Inputs
from nanobst.config import Config
from nanobst.keys import key
from nanobst.nn.lookahead import reaches, shifted


@dataclass(frozen=True)
class Keys:
    teacher_decay: float = key(0.99, "share of itself that the teacher keeps at each step", least=0, most=1)
    teacher_weight: float = key(1.0, "weight of the distance to the teacher's states", least=0)


class EMATeacher(GPT):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.keys = config.own(Keys)
        self.predictor = nn.Linear(config.n_embd, config.n_embd, bias=False)
        self.init_weights()

    def after_load(self) -> None:
        """Here and not in `__init__`, so that the teacher starts from pretrained weights too."""
        self.teacher = copy.deepcopy(self.encoder).requires_grad_(False)

    @torch.no_grad()
    def after_step(self) -> None:
        for teacher, student in zip(self.teacher.parameters(), self.encoder.parameters(), strict=True):
            teacher.lerp_(student, 1 - self.keys.teacher_decay)

    def counted(self, inputs: Inputs) -> Tensor:
        return reaches(inputs, 1, self.config.eos_id, inputs.scored)

    def plan(self, batch: Batch, seeds: np.ndarray) -> Inputs:
        inputs = super().plan(batch, seeds)
        return replace(inputs, counts={"latent": int(self.counted(inputs).sum())})

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> dict[str, Tensor]:
        states, tokens = self.states(inputs), inputs.tokens[:, :-1]
        with torch.no_grad():
            targets = self.encode(tokens, encoder=self.teacher.eval())
        distances = F.smooth_l1_loss(
            self.predictor(states).float(), shifted(targets, 1).float(), reduction="none"
        )
        latent = (distances.mean(dim=-1) * self.counted(inputs)).sum() * inputs.scale_for("latent", scale)
        next_token = self.next_token_loss(states, inputs, scale)
        return {
            "loss": next_token + self.keys.teacher_weight * latent,
            "next_token": next_token,
            "latent": latent,
        }
