"""A config file for train.py. At the end, each rank prints its training thread's time a step and its peak memory."""

import json
import os
import time
from typing import Any

import numpy as np
import torch

import train  # noqa: F401  (what it imports is not part of a run's memory)
from nanobst.hardware import peak_memory


class _Probe:
    def __init__(self) -> None:
        self.idle, self.peak, self.clock = peak_memory(torch.device("cpu")), 0, list[float]()

    def on_train_batch_end(self, model: torch.nn.Module, **_: Any) -> None:
        device = next(model.parameters()).device
        self.clock.append(time.thread_time())
        self.peak = peak_memory(device) - (0 if device.type == "cuda" else self.idle)

    def on_train_end(self, **_: Any) -> None:
        report = {"seconds": np.median(np.diff(self.clock[-20:])), "bytes": self.peak}
        os.write(1, f"probe {json.dumps(report)}\n".encode())  # in one piece, since ranks share the pipe


callbacks = [_Probe()]
