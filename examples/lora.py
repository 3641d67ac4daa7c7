"""LoRA (Hu et al., 2021, arXiv 2106.09685): wrapping pretrained layers, and exporting them merged.

python train.py config/finetune_shakespeare.py --model=examples/lora.py --learning_rate=1e-3 --out_dir=out-lora
python convert.py out-lora --model=examples/lora.py --to=hf --out=my-model
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from model_gpt import GPT
from nanobst.config import Config
from nanobst.keys import key


@dataclass(frozen=True)
class Keys:
    lora_rank: int = key(8, "rank of the update to each attention matrix", least=1)
    lora_alpha: float = key(16.0, "the update is scaled by this over the rank", least=0)
    lora_train_output: bool = key(False, "also train the output layer, for tokens that the base never saw")
    lora_merge_scale: float = key(0.0, "set by the run: --init_from merges its layers as base + this * b @ a")


def scale_of(keys: Keys) -> float:
    return keys.lora_alpha / keys.lora_rank


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear, keys: Keys) -> None:
        super().__init__()
        self.base, self.scale = base, scale_of(keys)
        self.a = nn.Linear(base.in_features, keys.lora_rank, bias=False)
        self.b = nn.Linear(keys.lora_rank, base.out_features, bias=False)
        nn.init.zeros_(self.b.weight)  # so the model starts as the pretrained one

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.scale * self.b(self.a(x))


class LoRA(GPT):
    fused_loss = True  # its output layer is the GPT's

    @classmethod
    def keys_for_data(cls, config: Config, splits: Sequence[Any]) -> dict[str, Any]:
        """A checkpoint runs no code, so it states how to merge it. Delete this if your update is another."""
        return {"lora_merge_scale": scale_of(config.own(Keys))}

    def after_load(self) -> None:
        self.requires_grad_(False)
        keys = self.config.own(Keys)
        for block in self.blocks():
            block.attn.qkv, block.attn.out = Adapted(block.attn.qkv, keys), Adapted(block.attn.out, keys)
        self.lm_head.requires_grad_(keys.lora_train_output)
        if ids := self.config.new_token_ids:  # such as <|fim|>. What is added to their frozen rows trains.
            self.new_token_embedding = nn.Embedding.from_pretrained(
                torch.zeros(len(ids), self.config.n_embd), False
            )
            self.new_lm_head = (
                self.new_token_embedding if self.config.tied else copy.deepcopy(self.new_token_embedding)
            )

    def embed(self, tokens: Tensor) -> Tensor:
        if not (ids := self.config.new_token_ids):
            return super().embed(tokens)
        is_new = (tokens >= ids[0])[..., None]
        return super().embed(tokens) + is_new * self.new_token_embedding(
            (tokens - ids[0]).clamp(0, len(ids) - 1)
        )

    def predict(self, forward: Tensor, backward: Tensor | None = None, reverse: bool = False) -> Tensor:
        logits = super().predict(forward)
        if ids := self.config.new_token_ids:
            logits[..., ids[0] : ids[-1] + 1] += forward @ self.new_lm_head.weight.T
        return logits

    def gpt_weights(self) -> dict[str, Tensor]:
        weights = {name.replace(".base.", "."): tensor for name, tensor in self.state_dict().items()}
        for name, layer in self.named_modules():
            if isinstance(layer, Adapted):
                update = weights.pop(f"{name}.b.weight") @ weights.pop(f"{name}.a.weight")
                weights[f"{name}.weight"] = layer.base.weight + layer.scale * update
        for table in ("token_embedding.weight", "lm_head.weight") if self.config.new_token_ids else ():
            ids = torch.tensor(self.config.new_token_ids, device=weights[table].device)
            weights[table] = weights[table].index_add(0, ids, weights.pop(f"new_{table}"))
        return weights
