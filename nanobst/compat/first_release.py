"""Functions that only programs written for the first release call."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from nanobst.config import Config
from nanobst.data.datasets import Dataset
from nanobst.nn.chunked import score_predictions
from nanobst.training import schedule
from nanobst.training.progress import Progress


def is_stargraph(tokenizer: Any) -> bool:
    return tokenizer.kind == "stargraph"


def score_tokens(x: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """For x (N, C): each target's cross-entropy, and whether it was the top choice."""
    return score_predictions(lambda rows: F.linear(rows, weight), x, targets, len(weight))


def is_finished(config: Config, dataset: Dataset, progress: Progress) -> bool:
    """The stopping rule of a train.py that knows no budgets."""
    out_of_patience = 0 < config.early_stopping_patience <= progress.validations_since_best
    solved = 0 < config.early_stopping_accuracy <= progress.metrics.get("val_accuracy", 0)
    return out_of_patience or solved or progress.step >= schedule.last_step(config, dataset, progress)
