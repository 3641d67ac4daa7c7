"""Where a run's figures go: the terminal, the run folder, wandb and TensorBoard. Silent on every rank but 0."""

import json
import shutil
import sys
import time
from collections.abc import Mapping
from typing import Any

import torch
from tqdm import tqdm

from nanobst._text import encodable
from nanobst.atomic import write_text
from nanobst.checkpoint import run_folder
from nanobst.checkpoint.metrics_file import MetricsFile
from nanobst.config import Config
from nanobst.data.datasets import Dataset
from nanobst.errors import first_line, say, warn
from nanobst.evaluation.referee import spread_rows
from nanobst.training import recording
from nanobst.training.progress import Progress
from nanobst.world import World

_FORMATS = {"lr": "lr {:.2e}", "tokens_per_sec": "{:,.0f} tok/s", "mfu": "mfu {:.1%}"}
_BAR = "{n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"


class Log:
    """A terminal gets a progress bar, and any other output a line for each logged step."""

    def __init__(self, config: Config, world: World, progress: Progress) -> None:
        self.config, self.world, self.progress, self.on = config, world, progress, world.rank == 0
        self.first_step, self.started = progress.step, time.monotonic()
        self.has_bar = self.on and sys.stderr is not None and sys.stderr.isatty()
        self.bar: tqdm | None = None
        self.file: MetricsFile | None = None
        self.trackers: list[Any] = []
        self.hidden: list[str] = []  # metrics that mean nothing for this data
        self.bounds: list[str] = []  # metrics that are only upper bounds

    def begin(self, given: Mapping[str, Any], model: Any, dataset: Dataset, dtype: torch.dtype) -> None:
        """Say what trains on what, and write config.json, run_info.json and the launch's record."""
        if not self.on:
            return
        config, world, progress, folder = self.config, self.world, self.progress, self.config.run_dir
        device, precision = world.device.type, str(dtype).removeprefix("torch.")
        schedule = progress.schedule(config, progress.last_step)
        resolved = config.to_dict() | {name: getattr(schedule, name) for name in config.fitted_keys}
        resolved |= {"model": config.model_name, "device": device, "dtype": precision}
        write_text(folder / "config.json", json.dumps(resolved, indent=2) + "\n")
        recording.write(given, config, dataset, progress, world)
        if config.log_to_file:
            self.file = MetricsFile(folder / "metrics.csv", progress.step)

        meaningless = model.meaningless_metrics(dataset.val.has_prompts)
        self.hidden = [f"{split}_{name}" for split in ("val", "test") for name in meaningless]
        self.bounds = model.bounded_metrics("val", "test")
        info = {
            "model": config.model_name,
            "parameters": model.num_parameters(),
            "trained_parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
            "val_rows": len(spread_rows(dataset.val, config.eval_iters * config.batch_size)),
            "meaningless_metrics": self.hidden,
            "bounds": self.bounds,
            "finished": False,
        }
        run_folder.write_info(folder, info)

        ranks = f"{world.size} ranks ({config.parallel})" if world.size > 1 else "one process"
        _print_parts([f"training in {folder} on {device}", precision, ranks])
        if dataset.description:
            say(dataset.description)
        _print_parts([_size_in_words(model), f"{config.sequences_per_step} sequences a step"])
        if config.wandb_log or config.tensorboard_log:
            from nanobst.training.trackers import TensorBoard, Wandb

            self.trackers = [Wandb()] * config.wandb_log + [TensorBoard()] * config.tensorboard_log
            self._send("open", config, resolved, progress)

    def show_progress(self) -> None:
        if not self.has_bar:
            return
        last_step = self.progress.expected_last_step(self.config)
        if self.bar is None:
            self.bar = tqdm(initial=self.first_step, total=last_step, bar_format=_BAR, dynamic_ncols=True)
        # Whole figures go from the end until the rest fit. tqdm would cut the line in the middle of one.
        room = (self.bar.ncols or 80) - len(f"{last_step}/{last_step} |----------| 00:00:00 left, ")
        figures = _training_figures(self.progress.metrics)
        while len(figures) > 1 and len(", ".join(figures)) > room:
            figures.pop()
        self.bar.total = last_step
        self.bar.set_postfix_str(", ".join(figures), refresh=False)
        self.bar.update()

    def row(self, metrics: Mapping[str, float]) -> None:
        """Logging a step again replaces its row."""
        if not self.on:
            return
        if self.file is not None:
            self.file.write(metrics)
        self._send("row", metrics)
        step, last_step = self.progress.step, self.progress.expected_last_step(self.config)
        parts = [
            f"{name} {'<= ' if name in self.bounds else ''}{figure(name, value)}"
            for name, value in metrics.items()
            if name.startswith(("val_", "test_")) and name not in self.hidden
        ]
        if not self.has_bar and step > self.first_step:
            pace = (time.monotonic() - self.started) / (step - self.first_step)
            left = f"{tqdm.format_interval(pace * (last_step - step))} left"
            parts = [*_training_figures(metrics), left, *parts]
        if parts:
            _print_parts(parts, f"step {step}/{last_step}: " if step else "step 0: ")

    def samples(self, step: int, texts: list[str]) -> None:
        for text in texts:
            tqdm.write(encodable(text))
        self._send("samples", step, texts)

    def sync(self) -> None:
        if self.file is not None:
            self.file.sync()
        self._send("sync")

    def finish(self) -> None:
        """The run has trained to its end, and been tested."""
        config, progress, spent = self.config, self.progress, self.progress.budget_spent(self.config)
        if config.has_budget and spent < 1 and progress.step >= progress.last_step:
            warn(f"max_iters or max_epochs ended this run with {spent:.0%} of its budget spent; raise it")
        elif config.has_budget and config.decay_lr and (config.warmup_iters or 0) >= progress.step:
            warn(f"warmup_iters={config.warmup_iters} outlasted this run of {progress.step} steps; lower it")
        if self.on:
            if path := run_folder.read_pointer(config.run_dir, run_folder.LATEST):
                self._send("final_checkpoint", path, progress.metrics)
            run_folder.mark_finished(config.run_dir)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self._send("close")

    def _send(self, method: str, *arguments: Any) -> None:
        for tracker in list(self.trackers):
            try:
                if hasattr(tracker, method):
                    getattr(tracker, method)(*arguments)
            except Exception as error:
                warn(f"{tracker.name} failed ({first_line(error)}); training goes on without it")
                self.trackers.remove(tracker)


def figure(name: str, value: float) -> str:
    return f"{value:.3g}" if name.endswith("per_answer") else f"{value:.4f}"


def _size_in_words(model: Any) -> str:
    name, count = type(model).__name__, model.num_parameters()
    if frozen := sum(p.numel() for p in model.parameters() if not p.requires_grad):
        return f"{name} with {count - frozen:,} parameters that train and {frozen:,} frozen"
    return f"{name} with {count:,} parameters ({model.num_parameters(embeddings=False):,} without embeddings)"


def _training_figures(metrics: Mapping[str, float]) -> list[str]:
    """The loss, then its terms, then the rest."""
    names = sorted((name for name in metrics if name.startswith("train_")), key="train_loss".__ne__)
    losses = [f"{name.removeprefix('train_')} {metrics[name]:.4f}" for name in names]
    return losses + [form.format(metrics[name]) for name, form in _FORMATS.items() if name in metrics]


def _print_parts(parts: list[str], start: str = "") -> None:
    """On a terminal, a long line breaks between its parts and never inside one."""
    lines = [start + parts[0]]
    for part in parts[1:]:
        if sys.stdout.isatty() and len(lines[-1]) + len(part) + 3 >= shutil.get_terminal_size().columns:
            lines.append(f"  {part}")
        else:
            lines[-1] += f", {part}"
    tqdm.write(encodable(",\n".join(lines)))
