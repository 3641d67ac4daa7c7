"""Run one forward and backward pass on tensors that have shapes and no contents, and see what it holds at once.

This follows any model, a user's too. Blocks are alike, so only two of each encoder are run.
"""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nanobst import check, hardware, models
from nanobst.batch import Batch, Inputs, named_losses
from nanobst.nn import attention, chunked
from nanobst.nn import fused_pairs as pair_loss
from nanobst.training.optimizers import freeze

TRACED_BLOCKS = 2


class LiveBytes(TorchDispatchMode):
    """Adds up the storages that operators make inside it, for as long as each one lives."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)):
            if id(storage) not in given and storage not in self._seen:
                self._seen.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, size: int) -> None:
        self.now -= size


def sample_inputs(model: Any, rows: int, length: int) -> Inputs:
    """The plan for full rows of one long text."""
    tokens = torch.full((rows, length + 1), int(model.config.eos_id == 0))
    return model.plan(Batch(tokens, torch.ones(rows, length, dtype=torch.bool)), np.arange(rows))


@contextmanager
def fake_twin(model: Any, **changes: Any) -> Iterator[Any]:
    """A model like this one, whose tensors have shapes and no contents. Use it inside the block."""
    twin = models.blank_model(replace(model.config, compile=False, **changes))
    twin.checked = dict.fromkeys(check.declared_losses(twin), True)
    frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
    freeze(twin, [name for name, _ in twin.named_parameters() if name in frozen])
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    for layer in twin.modules():  # a real parameter would be given a real gradient
        for name, parameter in layer.named_parameters(recurse=False):
            layer._parameters[name] = fake.from_tensor(parameter)  # type: ignore[assignment]
    with fake:
        yield twin


def pass_bytes(model: Any, rows: int, length: int, dtype: torch.dtype, for_gpu: bool) -> int:
    """The most that an uncompiled pass holds at once, beyond the weights and the untraced blocks' gradients."""
    depths = {
        name: min(getattr(model.config, name), TRACED_BLOCKS) for name in ("n_layer", "bst_backward_layers")
    }
    inputs, live, kept = sample_inputs(model, rows, length), LiveBytes(), Counter[nn.Module]()
    with _kernels_of(for_gpu), fake_twin(model, **depths) as twin:
        stacks = [
            (whole.blocks, part.blocks) for whole, part in zip(model.encoders(), twin.encoders(), strict=True)
        ]
        hooks = [hook for _, blocks in stacks for hook in _note_growth(blocks[-1], live, kept)]
        with live:
            with hardware.autocast(torch.device("cpu"), dtype):
                loss = named_losses(twin(inputs, 1.0))["loss"]
            for hook in hooks:  # or they would count what the backward pass recomputes
                hook.remove()
            loss.backward()
    return live.peak + sum((len(whole) - len(part)) * kept[part[-1]] for whole, part in stacks)


def _note_growth(block: nn.Module, live: LiveBytes, kept: Counter[nn.Module]) -> list[Any]:
    """Note what the block leaves behind for the backward pass, however often it is run."""
    return [
        block.register_forward_pre_hook(lambda *_: kept.subtract({block: live.now})),
        block.register_forward_hook(lambda *_: kept.update({block: live.now})),
    ]


@contextmanager
def _kernels_of(gpu: bool) -> Iterator[None]:
    """The tensors claim to be on the CPU, whose fused attention holds what a GPU's does. Its chunks are smaller."""
    usual = chunked.LOGITS_PER_CHUNK["cpu"], pair_loss.PAIRS_PER_CHUNK["cpu"], attention.MATMUL_UP_TO_LENGTH
    wanted = (chunked.LOGITS_PER_CHUNK["other"], pair_loss.PAIRS_PER_CHUNK["other"], 0) if gpu else usual
    chunked.LOGITS_PER_CHUNK["cpu"], pair_loss.PAIRS_PER_CHUNK["cpu"], attention.MATMUL_UP_TO_LENGTH = wanted
    try:
        yield
    finally:
        chunked.LOGITS_PER_CHUNK["cpu"], pair_loss.PAIRS_PER_CHUNK["cpu"], attention.MATMUL_UP_TO_LENGTH = (
            usual
        )
