"""What a run shows while it trains: a bar on a terminal, and a line for each logged step elsewhere."""

import shutil
import sys
import time
from collections.abc import Collection, Mapping

from tqdm import tqdm

from nanobst._text import encodable

_FORMATS = {"lr": "lr {:.2e}", "tokens_per_sec": "{:,.0f} tok/s", "mfu": "mfu {:.1%}"}
_BAR = "{n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"
_BAR_ITSELF = len(" |----------| 00:00:00 left")


class Terminal:
    def __init__(self, steps: range) -> None:
        """`steps` runs from the step that this launch starts at to the run's last."""
        self.steps, self.started = steps, time.monotonic()
        self.hidden: Collection[str] = ()  # metrics that mean nothing for this data
        self.bounds: Collection[str] = ()  # metrics that are only upper bounds
        self.has_bar = sys.stderr.isatty()
        self.bar: tqdm | None = None

    def text(self, message: str) -> None:
        tqdm.write(encodable(message))
        sys.stdout.flush()

    def advance(self, metrics: Mapping[str, float], last_step: int | None) -> None:
        self.steps = range(self.steps.start, self.steps.stop if last_step is None else last_step)
        if not self.has_bar:
            return
        if self.bar is None:
            self.bar = tqdm(
                initial=self.steps.start, total=self.steps.stop, bar_format=_BAR, dynamic_ncols=True
            )
        # Whole figures go from the end until the rest fit. tqdm would cut the line in the middle of one.
        room = (self.bar.ncols or 80) - _BAR_ITSELF - 2 * len(str(self.steps.stop)) - 3
        figures = _training_figures(metrics)
        while len(figures) > 1 and len(", ".join(figures)) > room:
            figures.pop()
        self.bar.total = self.steps.stop
        self.bar.set_postfix_str(", ".join(figures), refresh=False)
        self.bar.update()

    def row(self, metrics: Mapping[str, float]) -> None:
        step, scores = int(metrics["step"]), [name for name in metrics if name.startswith(("val_", "test_"))]
        parts = [
            f"{name} {'<= ' * (name in self.bounds)}{figure(name, metrics[name])}"
            for name in scores
            if name not in self.hidden
        ]
        if self.bar is None and step > self.steps.start:
            pace = (time.monotonic() - self.started) / (step - self.steps.start)
            left = f"{tqdm.format_interval(pace * (self.steps.stop - step))} left"
            parts = [*_training_figures(metrics), left, *parts]
        if parts:
            self.line(f"step {step}/{self.steps.stop}: " if step else "step 0: ", parts)

    def line(self, start: str, parts: list[str]) -> None:
        """On a terminal, a long line breaks between its parts and never inside one."""
        lines, width = [start + parts[0]], shutil.get_terminal_size().columns
        for part in parts[1:]:
            if sys.stdout.isatty() and len(lines[-1]) + len(part) + 3 >= width:
                lines.append(f"  {part}")
            else:
                lines[-1] += f", {part}"
        self.text(",\n".join(lines))

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def figure(name: str, value: float) -> str:
    return f"{value:.3g}" if name.endswith("per_answer") else f"{value:.4f}"


def _training_figures(metrics: Mapping[str, float]) -> list[str]:
    """The loss, then its terms, then the rest."""
    names = sorted(
        (name for name in metrics if name.startswith("train_")), key=lambda name: name != "train_loss"
    )
    losses = [f"{name.removeprefix('train_')} {metrics[name]:.4f}" for name in names]
    return losses + [form.format(metrics[name]) for name, form in _FORMATS.items() if name in metrics]
