"""Where a run's figures go: the terminal, the run folder, wandb and TensorBoard. Silent on every rank but 0."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from nanobst.atomic import write_text
from nanobst.checkpoint import run_folder
from nanobst.checkpoint.metrics_file import MetricsFile
from nanobst.config import Config
from nanobst.data.datasets import Dataset
from nanobst.errors import say
from nanobst.evaluation.scoring import spread_rows
from nanobst.training.terminal import Terminal
from nanobst.training.trackers import TensorBoard, Wandb, never_fatal
from nanobst.world import World, choose_parallelism


class Log:
    def __init__(
        self,
        config: Config,
        world: World,
        dtype: torch.dtype,
        run_id: str,
        steps: range,
        resumed: Mapping[str, float] | None = None,
    ) -> None:
        """`steps` runs from this launch's first step, whose metrics are `resumed`, to the run's last."""
        self.config, self.steps, self.on = config, steps, world.rank == 0
        self.terminal = Terminal(steps)
        self.file: MetricsFile | None = None
        self.trackers: dict[str, Wandb | TensorBoard] = {}
        if not self.on:
            return
        parallel, shard_size = choose_parallelism(config, world)
        device, precision = world.device.type, str(dtype).removeprefix("torch.")
        resolved = config.to_dict() | {"model": config.model_name, "device": device, "dtype": precision}
        if world.size > 1:
            resolved |= {"parallel": parallel, "shard_size": shard_size}
        ranks = f"{world.size} ranks ({parallel})" if world.size > 1 else "one process"
        self.terminal.line("", [f"training in {config.run_dir} on {device}", precision, ranks])
        write_text(config.run_dir / "config.json", json.dumps(resolved, indent=2) + "\n")
        if config.log_to_file:
            self.file = MetricsFile(config.run_dir / "metrics.csv", steps.start)
        if config.wandb_log:
            with never_fatal("wandb", self.trackers):
                self.trackers["wandb"] = Wandb(config, resolved, run_id)
        if config.tensorboard_log:
            with never_fatal("TensorBoard", self.trackers):
                self.trackers["TensorBoard"] = TensorBoard(config, steps.start, resumed)

    def introduce(self, model: Any, dataset: Dataset) -> None:
        """Say what trains on what, and write run_info.json."""
        if not self.on:
            return
        config, count = self.config, model.num_parameters()
        if dataset.description:
            say(dataset.description)
        inner = model.num_parameters(embeddings=False)
        parts = [f"{type(model).__name__} with {count:,} parameters ({inner:,} without embeddings)"]
        if frozen := sum(p.numel() for p in model.parameters() if not p.requires_grad):
            parts.append(f"{frozen:,} of them frozen")
        self.terminal.line("", [*parts, f"{config.sequences_per_step} sequences a step"])

        has_prompts = dataset.val.rows(np.arange(1)).graded is not None
        hidden = [
            f"{split}_{name}" for split in ("val", "test") for name in model.meaningless_metrics(has_prompts)
        ]
        self.terminal.hidden, self.terminal.bounds = hidden, model.bounded_metrics("val", "test")
        info = {
            "model": config.model_name,
            "parameters": count,
            "val_rows": len(spread_rows(dataset.val, config.eval_iters * config.batch_size)),
            "meaningless_metrics": hidden,
            "bounds": self.terminal.bounds,
            "finished": False,
        }
        run_folder.write_info(config.run_dir, info)

    def text(self, message: str) -> None:
        if self.on:
            self.terminal.text(message)

    def advance(self, metrics: Mapping[str, float], last_step: int | None = None) -> None:
        """After each step. Under a budget, `last_step` is the latest estimate."""
        if self.on:
            self.terminal.advance(metrics, last_step)

    def row(self, metrics: Mapping[str, float]) -> None:
        """Logging a step again replaces its row."""
        if self.file is not None:
            self.file.write(metrics)
        self._send(lambda tracker: tracker.row(metrics))
        if self.on:
            self.terminal.row(metrics)

    def samples(self, step: int, texts: list[str]) -> None:
        for text in texts:
            self.text(text)
        self._send(lambda tracker: tracker.samples(step, texts))

    def final_checkpoint(self, metrics: Mapping[str, float]) -> None:
        if self.trackers and (path := run_folder.read_pointer(self.config.run_dir, run_folder.LATEST)):
            self._send(lambda tracker: tracker.final_checkpoint(path, metrics))

    def sync(self) -> None:
        if self.file is not None:
            self.file.sync()
        self._send(lambda tracker: tracker.sync())

    def close(self) -> None:
        self.terminal.close()
        self._send(lambda tracker: tracker.close())

    def _send(self, action: Callable[[Wandb | TensorBoard], None]) -> None:
        for name, tracker in list(self.trackers.items()):
            with never_fatal(name, self.trackers):
                action(tracker)
