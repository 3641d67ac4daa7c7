"""What all models share. Training, validation, sampling and export use these methods and no others.

A model is defined once, by `embed`, `encode` and `predict`. docs/extending.md says what else it may supply.
Shapes: B rows, T positions, C = n_embd, V = vocab_size. An EOS starts a document, and is its position 0.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanobst.batch import Batch, Inputs, Loss, token_sums
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.nn import attention, chunked
from nanobst.nn.attention import Causal, LayerCache, MaskFunction
from nanobst.nn.flop_counter import is_counting
from nanobst.nn.layers import OutputLayer
from nanobst.randomness import derive_seed


class LanguageModel(nn.Module):
    reads_both_ways = False  # it has a backward encoder too, and needs an EOS to stand for an empty side
    left_to_right = True  # False if `predict` is no next-token distribution; then generate_batch must write
    use_cache = True  # False if `embed` or `encode` mixes positions in a way that a KV cache cannot follow
    fused_loss = False  # True if its last layers are the shipped ones; check.py ignores an inherited True
    bounds: tuple[str, ...] = ()  # the names in `measure` that are only upper bounds on the next-token loss
    tokenizer: Any = None  # the data's, during training
    checker: Any = None  # likewise its check(prompt, answer), if it has one

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.vocab_size < 1:
            raise UserError("a model needs its vocabulary's size; set vocab_size")
        self.config = config
        self.checked: dict[str, bool] = {}  # which faster paths equal the definition; check.py fills it
        self.token_embedding = nn.Embedding(config.vocab_size, config.n_embd)
        self.lm_head: nn.Linear = OutputLayer(config.n_embd, config.vocab_size, bias=False)
        if config.tied:
            self.lm_head.weight = self.token_embedding.weight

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
        mask: MaskFunction | Causal | None = None,
        embedded: Tensor | None = None,
        encoder: Any = None,
    ) -> Tensor:
        """(B, T) tokens -> (B, T, C) states. With `reverse`, pass the text's last token first.

        A document starts where `positions` is 0. Inside it, attention is causal unless `mask` is a function.
        With a cache, the tokens and their positions are only the new ones.
        `embedded` stands in for `embed(tokens)`, and `encoder` for the model's own stack.
        """
        if positions is None:
            positions = self.positions(tokens, reverse)
        if mask is None:
            mask = Causal(crosses_documents=cache is None and bool((positions[:, 1:] == 0).any()))
        if encoder is None:
            encoder = self.encoders()[reverse]
        x = self.embed(tokens) if embedded is None else embedded
        ids = {"tokens": tokens} if getattr(encoder, "reads_tokens", False) else {}
        if callable(mask):
            return encoder(x, positions, mask, cache=cache, **ids)
        return encoder(x, positions, mask.crosses_documents, mask.lone_last, cache=cache, **ids)

    def predict(self, forward: Tensor, backward: Tensor | None = None, reverse: bool = False) -> Tensor:
        """Logits (..., V) of the token after the prefix or, if `reverse`, of the one before the suffix."""
        raise NotImplementedError

    def encoders(self) -> list[Any]:
        """The forward encoder, then the backward one if there is one."""
        raise NotImplementedError

    def after_prompt(self, prompt: list[int]) -> list[int]:
        """Ids that stand between a prompt and its answer, such as pauses, in training and in sampling alike."""
        return []

    # ---- Training: `plan` turns a batch into Inputs, and `forward` turns those into a loss

    def plan(self, batch: Batch, seeds: np.ndarray) -> Inputs:
        """Do on the CPU, a step ahead, all that depends on a batch's contents, so that a GPU never waits for it.

        `batch.tokens` is (B, T + 1), and `batch.scored` (B, T) says whether token t + 1 counts in the loss.
        """
        scored = self.scored(batch)
        masked = self.needs_mask(batch.tokens[:, :-1], scored)
        return Inputs(batch.tokens, scored, batch.graded, count=int(scored.sum()), masked=(masked,))

    def forward(self, inputs: Inputs, scale: Tensor | float = 1.0) -> Loss:
        """`scale` times the summed loss of `inputs.count` terms; or a dict of that "loss" and other terms to log."""
        raise NotImplementedError

    def states(self, inputs: Inputs) -> Any:
        """`encode` for a batch: (B, T, C). State t has read the tokens up to and including t."""
        return self.encode(inputs.tokens[:, :-1], False, None, None, Causal(inputs.masked[0]))

    def scored_states(self, inputs: Inputs) -> Tensor:
        """`states`, with zeros before the first scored column if that is known to be safe and saves time."""
        if not (self.checked.get("skips prompts") and inputs.scored.is_cpu) or is_counting():
            return self.states(inputs)
        encoder, first = self.encoders()[0], int(inputs.scored.any(dim=0).byte().argmax())
        try:
            encoder.first_read = first
            return F.pad(self.states(inputs), (0, 0, first, 0))
        finally:
            encoder.first_read = 0

    def next_token_loss(self, states: Tensor, inputs: Inputs, scale: Tensor | float) -> Tensor:
        x, targets, scored = self.flat(states, inputs.tokens[:, 1:], inputs.scored)
        return self.prediction_loss(x, targets, scored * scale)

    def prediction_loss(self, x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """sum(weights * cross_entropy(predict(x), targets)) for (N, C) states, a chunk of logits at a time."""
        config, V = self.config, self.config.vocab_size
        targets = targets.clamp(max=V - 1)  # a model's own ids are never scored
        if self.checked.get("fused tokens"):
            return chunked.linear_cross_entropy(x, self.lm_head.weight, targets, weights, config.compile)

        if not config.use_fused_kernels:
            return chunked.cross_entropy(self.predict(x), targets, weights, compile=False)

        def loss(x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
            return chunked.cross_entropy(self.predict(x), targets, weights, config.compile)

        return chunked.sum_in_chunks(self, loss, [x, targets, weights], chunked.rows_per_chunk(x, V))

    def measure(self, inputs: Inputs) -> dict[str, Tensor]:
        """Validation metrics, each as a (sum, count) pair. Those that compare models come from the referee."""
        return self.next_token_sums(self.states(inputs), inputs)

    def next_token_sums(self, states: Tensor, inputs: Inputs, name: str = "loss") -> dict[str, Tensor]:
        x, targets = self.flat(states, inputs.tokens[:, 1:])
        return token_sums(
            name, inputs, *chunked.score_predictions(self.predict, x, targets, self.config.vocab_size)
        )

    def flat(self, *tensors: Tensor) -> list[Tensor]:
        """Each (B, T, ...) -> (N, ...), from context_length on."""
        return [t[:, self.config.context_length :].flatten(0, 1) for t in tensors]

    def after_step(self) -> None:
        """Runs on every rank after each update of the weights."""

    def flops(self, inputs: Inputs) -> int:
        """FLOPs are counted by running the model. An override can raise the charge, for work that torch cannot see."""
        return 0

    @classmethod
    def default_keys(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Its own defaults for keys of `Config`. Those `given` by the user, the data or a checkpoint hold."""
        return {}

    @classmethod
    def keys_for_data(cls, config: Config, splits: Sequence[Any]) -> dict[str, Any]:
        """Values for its own keys that depend on the data. The first split is the one to train on, or to score."""
        return {}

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

    def with_longer_prompts(self, batch: Batch) -> Batch:
        """The batch as `plan` and the referee get it."""
        if type(self).after_prompt is LanguageModel.after_prompt:
            return batch
        return batch.with_longer_prompts(self.after_prompt, self.config.eos_id, self.encoder_context())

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

    @torch.no_grad()
    def init_weights(self) -> None:
        """Call it at the end of `__init__`. The standard layers that still hold torch's default get our values."""
        for path, layer in self.named_modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                for name, p in layer.named_parameters(path, recurse=False):
                    # torch counts the writes to a tensor, and its default is the first.
                    if p._version == 1 and not p.is_meta and p.any():
                        p.copy_(self.initial_weight(name, p.shape))

    def initial_weight(self, name: str, shape: torch.Size) -> Tensor:
        """One parameter, from the seed and its name alone: a new layer changes no other's values."""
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

    def num_parameters(self, embeddings: bool = True) -> int:
        """With `embeddings=False`, leaves out the token and position tables and the output layer."""
        tables = ("embedding.weight", "lm_head.weight")
        return sum(
            p.numel() for name, p in self.named_parameters() if embeddings or not name.endswith(tables)
        )
