"""Send a run's figures to Weights & Biases or TensorBoard. log.py goes on without one that fails."""

import html
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nanobst.checkpoint.run_folder import TENSORBOARD
from nanobst.config import Config
from nanobst.training.progress import Progress


class Wandb:
    name = "wandb"

    def open(self, config: Config, resolved: dict[str, Any], progress: Progress) -> None:
        import wandb

        self.library, project, name = wandb, config.wandb_project, config.wandb_run_name
        self.run = wandb.init(
            project=project, name=name, id=progress.run_id, resume="allow", dir=config.run_dir
        )
        self.run.config.update(resolved, allow_val_change=True)
        # wandb's own counter cannot go back to the step of a checkpoint, so ours is the x axis.
        self.run.define_metric("*", step_metric="step")

    def row(self, metrics: Mapping[str, float]) -> None:
        self.run.log(dict(metrics))

    def samples(self, step: int, texts: list[str]) -> None:
        self.run.log({"step": step, "samples": self.library.Html(_as_html(texts))})

    def final_checkpoint(self, path: Path, metrics: Mapping[str, float]) -> None:
        artifact = self.library.Artifact(f"model-{self.run.id}", type="model", metadata=dict(metrics))
        add = artifact.add_dir if path.is_dir() else artifact.add_file
        add(str(path), name=path.name, policy="immutable", skip_cache=True)  # or it is copied under $HOME
        self.run.log_artifact(artifact)

    def close(self) -> None:
        self.run.finish(exit_code=int(sys.exc_info()[0] is not None))


class TensorBoard:
    name = "TensorBoard"

    def open(self, config: Config, resolved: dict[str, Any], progress: Progress) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Readers drop what an earlier launch logged after the checkpoint that this one starts from.
        self.writer = SummaryWriter(str(config.run_dir / TENSORBOARD), purge_step=progress.step + 1)
        self.last = dict(progress.metrics) if progress.is_validated else {}

    def row(self, metrics: Mapping[str, float]) -> None:
        """The test's row repeats that of the last validation, and adds to it."""
        done = self.last if self.last.get("step") == metrics["step"] else {"step"}
        for name, value in metrics.items():
            if name not in done:
                self.writer.add_scalar(name, value, int(metrics["step"]))
        self.last = dict(metrics)

    def samples(self, step: int, texts: list[str]) -> None:
        self.writer.add_text("samples", _as_html(texts), step)

    def sync(self) -> None:
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


def _as_html(texts: list[str]) -> str:
    return "".join(f"<pre>{html.escape(text)}</pre>" for text in texts)
