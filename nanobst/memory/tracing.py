"""Run one forward and backward pass on tensors that have shapes and no contents, and see what it holds at once.

This follows any model, a user's too. Blocks are alike, so only two of each encoder are run.
"""

import weakref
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

from nanobst import hardware, models
from nanobst.batch import Batch, Inputs
from nanobst.config import Config
from nanobst.fast import fused
from nanobst.nn import attention
from nanobst.training.counting import named_terms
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


def pass_bytes(model: Any, rows: int, length: int, dtype: torch.dtype, for_gpu: bool) -> int:
    """The most that an uncompiled pass holds at once, beyond the weights and the untraced blocks' gradients."""
    config: Config = model.config
    depths = {name: min(getattr(config, name), TRACED_BLOCKS) for name in ("n_layer", "bst_backward_layers")}
    twin = models.blank_model(replace(config, compile=False, **depths))[0]  # type: ignore[arg-type]
    frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
    freeze(twin, [name for name, _ in twin.named_parameters() if name in frozen])
    inputs, live, kept = sample_inputs(twin, rows, length), LiveBytes(), dict[nn.Module, int]()
    # Finding these out takes real numbers.
    twin._predict_is_plain, twin._fused_loss_is_right = model._predict_is_plain, model._fused_loss_is_right
    for encoder in twin.encoders():
        _note_growth(encoder.blocks[-1], live, kept)
    with _kernels_of(for_gpu), FakeTensorMode(allow_non_fake_inputs=True) as fake:
        for layer in twin.modules():  # a real parameter would be given a real gradient
            for name, parameter in layer.named_parameters(recurse=False):
                layer._parameters[name] = fake.from_tensor(parameter)  # type: ignore[assignment]
        with live:
            with hardware.autocast(torch.device("cpu"), dtype):
                loss = named_terms(twin(inputs, 1.0))["loss"]
            loss.backward()
    return live.peak + sum(
        (len(whole.blocks) - len(part.blocks)) * kept.get(part.blocks[-1], 0)
        for whole, part in zip(model.encoders(), twin.encoders(), strict=True)
    )


def _note_growth(block: nn.Module, live: LiveBytes, kept: dict[nn.Module, int]) -> None:
    """Note what the block's forward pass leaves behind for the backward one."""
    before: list[int] = []

    def after(*_: Any) -> None:
        kept.setdefault(block, live.now - before[0])

    block.register_forward_pre_hook(lambda *_: before.append(live.now))
    block.register_forward_hook(after)


@contextmanager
def _kernels_of(gpu: bool) -> Iterator[None]:
    """The tensors claim to be on the CPU, whose fused attention holds what a GPU's does. Its chunks are smaller."""
    usual = fused.LOGITS_PER_CHUNK["cpu"], fused.PAIRS_PER_CHUNK["cpu"], attention.MATMUL_UP_TO_LENGTH
    wanted = (fused.LOGITS_PER_CHUNK["other"], fused.PAIRS_PER_CHUNK["other"], 0) if gpu else usual
    fused.LOGITS_PER_CHUNK["cpu"], fused.PAIRS_PER_CHUNK["cpu"], attention.MATMUL_UP_TO_LENGTH = wanted
    try:
        yield
    finally:
        fused.LOGITS_PER_CHUNK["cpu"], fused.PAIRS_PER_CHUNK["cpu"], attention.MATMUL_UP_TO_LENGTH = usual
