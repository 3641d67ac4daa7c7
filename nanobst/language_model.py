"""What all models share. Training, validation, sampling and export use these methods and no others.

A model is defined once, by `encode` and `predict`. docs/extending.md says what else it may supply.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from nanobst import construction
from nanobst.batch import Batch, Inputs, Loss
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.nn import attention
from nanobst.nn.attention import LayerCache, MaskFunction
from nanobst.nn.output_layer import OutputLayer
from nanobst.randomness import derive_seed

if TYPE_CHECKING:
    from nanobst.data.splits import Split


def matrix_size(*modules: nn.Module) -> int:
    """Multiply-adds that the matrices of these modules cost for one input."""
    return sum(
        layer.weight.numel()
        for module in modules
        for layer in module.modules()
        if isinstance(layer, nn.Linear)
    )


class LanguageModel(nn.Module):
    reads_both_ways = False  # it has a backward encoder too, and needs an EOS to stand for an empty side
    # False if `predict` is no next-token distribution, so that only generate_batch can write.
    left_to_right = True
    bounds: tuple[str, ...] = ()  # the names in `measure` that are only upper bounds on the next-token loss

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.vocab_size < 1:
            raise UserError("a model needs its vocabulary's size; set vocab_size")
        self.config = config
        self.token_embedding = nn.Embedding(config.vocab_size, config.n_embd)
        self.lm_head: nn.Linear = OutputLayer(config.n_embd, config.vocab_size, bias=False)
        self.tie_weights()

    # ---- The definition

    def embed(self, tokens: Tensor) -> Tensor:
        """(B, T) tokens -> (B, T, C), as an encoder reads them."""
        return self.token_embedding(tokens)

    def encode(
        self,
        tokens: Tensor,
        reverse: bool = False,
        positions: Tensor | None = None,
        cache: Sequence[LayerCache] | None = None,
        mask: MaskFunction | None = None,
    ) -> Tensor:
        """(B, T) tokens -> (B, T, C) states. With `reverse`, pass the text's last token first.

        A document starts where `positions` is 0. Inside it, attention is causal unless a `mask` says otherwise.
        With a cache, the tokens and their positions are only the new ones.
        """
        if positions is None:
            positions = self.positions(tokens, reverse)
        masked, lone_last = getattr(positions, "plan", (None, False))
        if masked is None and cache is None and mask is None:
            everywhere = torch.ones_like(tokens, dtype=torch.bool)
            masked = self.needs_mask(tokens, everywhere, reverse) or bool((positions[:, 1:] == 0).any())

        encoder = self.encoders()[reverse]
        options: dict[str, Any] = {"cache": cache} | ({"lone_last": True} if lone_last else {})
        if getattr(encoder, "reads_tokens", False):
            options["tokens"] = tokens
        return encoder(self.embed(tokens), positions, mask or bool(masked), **options)

    def predict(self, forward: Tensor, backward: Tensor | None = None, reverse: bool = False) -> Tensor:
        """Logits (..., V) of the token after the prefix or, if `reverse`, of the one before the suffix."""
        raise NotImplementedError

    def encoders(self) -> list[Any]:
        """The forward encoder, then the backward one if there is one."""
        raise NotImplementedError

    # ---- Training

    @classmethod
    def default_keys(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Its own defaults for keys of `Config`. Those `given` by the user, the data or a checkpoint hold."""
        return {}

    @classmethod
    def keys_for_data(cls, config: Config, splits: Sequence["Split"]) -> dict[str, Any]:
        """Values for its own keys that depend on the data. The first split is the one to train on, or to score."""
        return {}

    def plan(self, batch: Batch, seeds: np.ndarray) -> Inputs:
        """Do on the host all that depends on a batch's contents, so that `forward` never waits for it."""
        raise NotImplementedError

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> Loss:
        """`scale` times the summed loss of `inputs.count` terms; or a dict of that "loss" and other terms to log."""
        raise NotImplementedError

    def measure(self, inputs: Inputs) -> dict[str, Tensor]:
        """Validation metrics, each as a (sum, count) pair."""
        raise NotImplementedError

    def after_step(self) -> None:
        """Runs on every rank after each update of the weights."""

    def flops(self, inputs: Inputs) -> int:
        """A formula for the matrix-product FLOPs of a forward and backward pass. Without one, they are counted."""
        raise NotImplementedError

    def encoder_flops(self, rows: int, length: int, reverse: bool = False) -> int:
        """One encoder's share of `flops`. Attention counts in full, as in the PaLM paper's MFU."""
        config = self.config
        layers = (reverse and config.bst_backward_layers) or config.n_layer
        attending = layers * 2 * length * config.n_head * config.head_size
        return 6 * rows * length * (matrix_size(self.encoders()[reverse]) + attending)

    # ---- Documents

    def document_boundary(self, reverse: bool = False) -> int:
        """The id at which an encoder starts afresh, or -1. A suffix always ends at the next EOS."""
        return self.config.eos_id if self.config.document_mask or reverse else -1

    def positions(self, tokens: Tensor, reverse: bool = False) -> Tensor:
        return attention.document_positions(tokens, self.document_boundary(reverse))

    def needs_mask(self, tokens: Tensor, used: Tensor, reverse: bool = False) -> bool:
        return attention.crosses_documents(tokens, used, self.document_boundary(reverse))

    def scored(self, batch: Batch) -> Tensor:
        return batch.scored & (torch.arange(batch.scored.size(1)) >= self.config.context_length)

    # ---- What the sampler and the logs ask

    def encoder_context(self, reverse: bool = False) -> int:
        """The most tokens that an encoder has learned to read at once."""
        return self.config.context_size

    def learns_to_write_leftward(self) -> bool:
        return len(self.encoders()) == 2

    def learns_to_stop(self) -> bool:
        """Whether its loss ever asks for the EOS that ends a text."""
        return True

    def meaningless_metrics(self, has_prompts: bool) -> list[str]:
        """Those of `measure` that say nothing on this kind of data, and so are not shown."""
        return []

    def bounded_metrics(self, *splits: str) -> list[str]:
        """The reported metrics that are only upper bounds, by their names on these splits or else by their own."""
        names = [*self.bounds, *["bits_per_byte"] * bool({"loss", "loss_next_token"} & {*self.bounds})]
        return [f"{split}_{name}" for split in splits for name in names] if splits else names

    # ---- Weights

    def blocks(self) -> list[Any]:
        """What is compiled and sharded by itself: each `Block`, and each member of a stack's `blocks`."""
        stacks = [getattr(module, "blocks", None) for module in self.modules()]
        members = {
            block for stack in stacks if isinstance(stack, nn.ModuleList | nn.Sequential) for block in stack
        }
        found = [
            module for module in self.modules() if module in members or getattr(module, "is_block", False)
        ]
        inner = {part for block in found for part in block.modules() if part is not block}
        return [block for block in found if block not in inner]

    def gpt_weights(self) -> dict[str, Tensor]:
        """For export: the tensors of the plain GPT that predicts as this model does. Others are left out."""
        return self.state_dict()

    def tie_weights(self) -> None:
        if self.config.tied:
            self.lm_head.weight = self.token_embedding.weight

    def initial_weight(self, name: str, shape: torch.Size) -> Tensor:
        """One whole parameter, from the seed and its name alone: the same however the model is sharded."""
        config = self.config
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
        std = config.init_std
        if "embedding" in name and config.embedding_init_std is not None:
            std = config.embedding_init_std
        if name.endswith(("out.weight", "down.weight")):  # these add to the residual, 2 n_layer times in all
            scaled = config.init_std / math.sqrt(2 * config.n_layer)
            std = scaled if config.residual_init_std is None else config.residual_init_std
        generator = torch.Generator().manual_seed(derive_seed(config.seed, name))
        return torch.randn(shape, generator=generator).mul_(std)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Give the standard layers their initial weights. Parameters of other kinds keep their values."""
        if construction.UNDER_WAY.get():  # then this happens later, once the model is sharded
            return
        for name, parameter in self.named_parameters():
            layer = self.get_submodule(name.rpartition(".")[0])
            if isinstance(layer, construction.STANDARD_LAYERS) and not parameter.is_meta:
                parameter.copy_(self.initial_weight(name, parameter.shape))

    def num_parameters(self, embeddings: bool = True) -> int:
        """With `embeddings=False`, leaves out the token and position tables and the output layer."""
        tables = ("embedding.weight", "lm_head.weight")
        return sum(
            p.numel() for name, p in self.named_parameters() if embeddings or not name.endswith(tables)
        )
