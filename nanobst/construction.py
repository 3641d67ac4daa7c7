"""Run a model's `__init__` as ordinary PyTorch, but leave its large weights blank until they are sharded.

A blank weight is memory from torch.empty that nothing has written to. The system lends no real memory for it,
so a rank never holds more than its share of a model. Whatever `__init__` itself sets is real, and stays.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from nanobst.randomness import derive_seed

# Left at torch's default values, these layers get the model's `initial_weight` instead.
STANDARD_LAYERS = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm)
UNDER_WAY = ContextVar("constructing", default=False)
_READS_NO_VALUES = ("__get__", "__len__", "dim", "size", "numel", "requires_grad_")

Model = TypeVar("Model", bound=nn.Module)


def construct(make: Callable[[], Model], seed: int) -> tuple[Model, list[str]]:
    """The model, the same on every rank, and the names of the parameters that still need `initial_weight`."""
    layers: dict[nn.Module, list[nn.Parameter]] = {}  # in the order in which they are made

    def note(layer: nn.Module) -> None:
        layers[layer] = list(layer.parameters(recurse=False))

    with seeded(seed), _layers_start_with(note), _Blanks() as blanks:
        model = make()

    # If __init__ used a blank layer, as in `self.out.weight.mul_(0.5)`, it runs again with that layer filled in.
    # It takes two runs because a weight's values depend on its name, which is known only at the end.
    used = [not all(map(blanks.holds, born_with)) for born_with in layers.values()]
    if any(used):
        first: Any = model
        names, earlier = (
            {id(layer): name for name, layer in first.named_modules()},
            zip(layers, used, strict=True),
        )
        default = {kind: kind.reset_parameters for kind in STANDARD_LAYERS}

        @torch.no_grad()
        def fill_if_used(layer: nn.Module) -> None:
            twin, is_used = next(earlier, (None, False))
            if is_used and id(twin) in names:
                for name, parameter in layer.named_parameters(names[id(twin)], recurse=False):
                    parameter.copy_(first.initial_weight(name, parameter.shape))
            elif is_used:  # a layer that is only copied from has no name
                next(reset for kind, reset in default.items() if isinstance(layer, kind))(layer)  # type: ignore[arg-type]

        with seeded(seed), _layers_start_with(fill_if_used), _Blanks() as blanks:
            model = make()

    for parameter in model.parameters():
        if parameter.dim() == 0:  # FSDP cannot shard a scalar, and one element broadcasts alike
            parameter.data = parameter.data.reshape(1)
    return model, [name for name, parameter in model.named_parameters() if blanks.holds(parameter)]


class _Blanks(TorchFunctionMode):
    """Knows which results of torch.empty have been neither written nor read."""

    def __init__(self) -> None:
        super().__init__()
        self.by_address: dict[int, Tensor] = {}  # holding a tensor keeps its address from being used again

    def holds(self, tensor: Tensor) -> bool:
        return tensor.is_meta or _address(tensor) in self.by_address

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.empty and _address(result):
            self.by_address[_address(result)] = result
        elif getattr(function, "__name__", "") not in _READS_NO_VALUES:
            for argument in tree_leaves((args, kwargs)):
                if isinstance(argument, Tensor):
                    self.by_address.pop(_address(argument), None)
        return result


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


@contextmanager
def _layers_start_with(start: Callable[[nn.Module], None]) -> Iterator[None]:
    """Inside, each new standard layer calls `start` instead of drawing torch's default values."""
    defaults: dict[Any, Any] = {kind: kind.reset_parameters for kind in STANDARD_LAYERS}
    token = UNDER_WAY.set(True)
    started: set[nn.Module] = set()

    def reset_parameters(layer: nn.Module) -> None:
        if layer not in started:
            started.add(layer)
            start(layer)

    for kind in defaults:
        kind.reset_parameters = reset_parameters
    try:
        yield
    finally:
        for kind, default in defaults.items():
            kind.reset_parameters = default
        UNDER_WAY.reset(token)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside, random draws depend on the seed alone. The caller's generators go on as if there had been none."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "__init__"))
        random.seed(seed)
        np.random.seed(derive_seed(seed, "__init__") % 2**32)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
