"""Count the FLOPs of whatever a model runs: matrix products, with attention in full."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils.flop_counter import flop_registry


class FlopCounter(TorchDispatchMode):
    """torch's FlopCounterMode, but it sees every attention kernel and leaves out recomputed activations."""

    def __init__(self) -> None:
        super().__init__()
        self.total, self.in_backward = 0, False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = function.overloadpacket, kwargs or {}
        is_attention = "scaled_dot_product" in operator.__name__
        if torch.is_inference_mode_enabled() and not is_attention and operator not in flop_registry:
            with self:  # in this mode a linear layer arrives whole, and not as its matrix product
                if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = function(*args, **kwargs)
        if self.in_backward and torch.is_grad_enabled():
            return result
        if is_attention:
            is_backward = "backward" in operator.__name__
            q, k, v = args[is_backward : is_backward + 3]
            self.total += (
                (4 if is_backward else 2) * q.shape[:-1].numel() * k.size(-2) * (q.size(-1) + v.size(-1))
            )
        elif operator in flop_registry:
            self.total += flop_registry[operator](*args, **kwargs, out_val=result)
        return result


def is_counting() -> bool:
    return any(isinstance(mode, FlopCounter) for mode in _get_current_dispatch_mode_stack())


@contextmanager
def counting(model: Any) -> Iterator[FlopCounter]:
    with ExitStack() as undo:
        if any(isinstance(layer, torch.nn.RNNBase) for layer in model.modules()):  # their kernels are opaque
            undo.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
            undo.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield undo.enter_context(FlopCounter())
