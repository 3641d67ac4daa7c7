"""Send a run's figures to Weights & Biases or TensorBoard. If either fails, training goes on without it."""

import html
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nanobst.checkpoint.run_folder import TENSORBOARD
from nanobst.config import Config
from nanobst.errors import first_line, warn


class Wandb:
    def __init__(self, config: Config, resolved: dict[str, Any], run_id: str) -> None:
        import wandb

        self.library = wandb
        project, name = config.wandb_project, config.wandb_run_name
        self.run = wandb.init(project=project, name=name, id=run_id, resume="allow", dir=config.run_dir)
        self.run.config.update(resolved, allow_val_change=True)
        # wandb's own counter cannot go back to the step of a checkpoint, so ours is the x axis.
        self.run.define_metric("*", step_metric="step")

    def row(self, metrics: Mapping[str, float]) -> None:
        self.run.log(dict(metrics))

    def sync(self) -> None:
        """wandb's own process has the rows already."""

    def samples(self, step: int, texts: list[str]) -> None:
        page = "".join(f"<pre>{html.escape(text)}</pre>" for text in texts)
        self.run.log({"step": step, "samples": self.library.Html(page)})

    def final_checkpoint(self, path: Path, metrics: Mapping[str, float]) -> None:
        artifact = self.library.Artifact(f"model-{self.run.id}", type="model", metadata=dict(metrics))
        add = artifact.add_dir if path.is_dir() else artifact.add_file
        add(str(path), name=path.name, policy="immutable", skip_cache=True)  # or it is copied under $HOME
        self.run.log_artifact(artifact)

    def close(self) -> None:
        self.run.finish(exit_code=int(sys.exc_info()[0] is not None))


class TensorBoard:
    def __init__(self, config: Config, first_step: int, resumed: Mapping[str, float] | None = None) -> None:
        """`resumed` is the metrics of the checkpoint that this launch starts from."""
        from torch.utils.tensorboard import SummaryWriter

        # Readers drop what an earlier launch logged after that checkpoint. Only a validated step is logged before.
        is_logged = resumed is None or "val_loss" in resumed
        self.writer = SummaryWriter(str(config.run_dir / TENSORBOARD), purge_step=first_step + is_logged)
        self.last = dict(resumed) if resumed and is_logged else {}

    def row(self, metrics: Mapping[str, float]) -> None:
        done = self.last if self.last.get("step") == metrics["step"] else {"step"}
        for name, value in metrics.items():
            if name not in done:
                self.writer.add_scalar(name, value, int(metrics["step"]))
        self.last = dict(metrics)

    def sync(self) -> None:
        self.writer.flush()

    def samples(self, step: int, texts: list[str]) -> None:
        self.writer.add_text("samples", "".join(f"<pre>{html.escape(text)}</pre>" for text in texts), step)

    def final_checkpoint(self, path: Path, metrics: Mapping[str, float]) -> None:
        """TensorBoard stores no files."""

    def close(self) -> None:
        self.writer.close()


@contextmanager
def never_fatal(name: str, trackers: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"{name} failed ({first_line(error)}); training goes on without it")
        trackers.pop(name, None)
