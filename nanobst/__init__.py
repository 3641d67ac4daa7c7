"""Train and sample GPTs and Belief State Transformers.

import nanobst
nanobst.train("config/text_cpu.py", model="joint_bst", out_dir="out")
model = nanobst.load("out")
print(model.generate("My lord, ", goal=" and go with me.", length=24)[0].text)
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nanobst.api import BeliefStates, Filled, Model, Sample, UserError, load
    from nanobst.sampling.requests import Request
    from nanobst.training.from_python import train

__all__ = ["BeliefStates", "Filled", "Model", "Request", "Sample", "UserError", "load", "train"]
_HOMES = {"train": "nanobst.training.from_python", "Request": "nanobst.sampling.requests"}


def __getattr__(name: str) -> Any:
    """Import the API, and torch with it, on first use."""
    if name not in __all__:
        raise AttributeError(f"module 'nanobst' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "nanobst.api")), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
