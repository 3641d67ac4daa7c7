"""What reaches into a run from outside: a config file's callbacks and schedule, and signals."""

import gc
import inspect
import io
import math
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, TextIO

import torch

from nanobst.batch import Batch
from nanobst.config import Config
from nanobst.errors import UserError, say
from nanobst.world import World

EVENTS = ("on_train_batch_end", "on_validation_end", "on_train_end")
SIGNALS = ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP")


class Callbacks:
    def __init__(self, config: Config, model: Any, optimizers: list[Any], states: Sequence[Any]) -> None:
        """Checks the config's callbacks, and hands back the `states` that they saved."""
        self.config, self.model, self.optimizers = config, model, optimizers
        self.all = list(config.callbacks)
        self.batch: Batch | None = None  # of this rank's latest forward pass
        for callback in self.all:
            if isinstance(callback, type) or not any(hasattr(callback, event) for event in EVENTS):
                raise UserError(
                    f"callbacks holds {callback!r}; each must be an instance with {' or '.join(EVENTS)}"
                )
        for callback, state in zip(self.all, states, strict=False):
            if state is not None and hasattr(callback, "load_state_dict"):
                callback.load_state_dict(state)
        self.states()  # one that cannot be saved is refused now, not at the first checkpoint

    def call(self, event: str, metrics: dict[str, Any]) -> None:
        shown = {"step": metrics["step"], "batch": self.batch, "model": self.model}
        for callback in self.all:
            if hasattr(callback, event):
                getattr(callback, event)(**shown, optimizers=self.optimizers, metrics=metrics)
        for name, value in metrics.items():
            try:  # a NumPy number would make the checkpoint a file that we refuse to load
                metrics[name] = value if type(value) is int else float(value)
            except (TypeError, ValueError):
                raise UserError(f"a callback set metrics[{name!r}] to {value!r}; use one number") from None

    def states(self) -> list[Any]:
        """Copies, made by saving and loading as a checkpoint would."""
        states = [
            each.state_dict() if hasattr(each, "state_dict") else None for each in self.config.callbacks
        ]
        try:
            torch.save(states, buffer := io.BytesIO())
            return torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError):
            raise UserError(
                "a callback's state_dict() must hold only tensors and plain Python values; convert the rest"
            ) from None

    @contextmanager
    def with_our_own(self, world: World) -> Iterator[None]:
        """Inside, there are callbacks for the keys garbage_collect and profile_steps too."""
        interval, traced = self.config.garbage_collect, self.config.profile_steps
        with ExitStack() as undo:
            if interval > 0:  # all ranks then pause at the same step, not each at its own
                gc.disable()
                undo.callback(gc.enable)
                self._after_each_step(lambda step: step % interval == 0 and gc.collect())
            if traced and world.rank == 0:
                path = str(self.config.run_dir / "trace.json")
                say(f"the steps that follow three of warm-up will be traced in {path}")
                profiler = torch.profiler.profile(
                    schedule=torch.profiler.schedule(wait=2, warmup=1, active=traced, repeat=1),
                    on_trace_ready=lambda done: done.export_chrome_trace(path),
                    acc_events=True,
                )
                undo.enter_context(profiler)
                self._after_each_step(lambda _: profiler.step())
            yield

    def _after_each_step(self, action: Callable[[int], object]) -> None:
        self.all.append(SimpleNamespace(on_train_batch_end=lambda step, **_: action(step)))


def call_lr_schedule(
    function: Callable[..., Any], step: int, config: Config, fitted: Mapping[str, Any]
) -> float:
    """It takes the step and, if it has a second parameter, the config with its `fitted` keys filled in."""
    parameters = inspect.signature(function).parameters.values()
    wanted = sum(parameter.default is inspect.Parameter.empty for parameter in parameters)
    if wanted not in (1, 2):
        raise UserError("lr_schedule must be a function of (step) or of (step, config) that returns the rate")
    rate = function(step) if wanted == 1 else function(step, replace(config, **fitted))
    if not (hasattr(rate, "__float__") and 0 <= float(rate) < math.inf):
        raise UserError(f"lr_schedule gave {rate!r} at step {step}; it must return a rate, from 0 up")
    return float(rate)


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether a signal came or the output was closed. A second Ctrl-C stops at once."""
    received: list[int] = []
    launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def handle(number: int, _frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as undo:
        for name in SIGNALS if threading.current_thread() is threading.main_thread() else ():
            number = getattr(signal, name, None)
            under_nohup = name == "SIGHUP" and number and signal.getsignal(number) == signal.SIG_IGN
            if number and not under_nohup:
                undo.callback(signal.signal, number, signal.signal(number, handle))
        nowhere = undo.enter_context(open(os.devnull, "w"))
        out: Any = _Output(sys.stdout or nowhere, nowhere)  # a process may be started without these streams
        err: Any = _Output(sys.stderr or nowhere, nowhere)
        undo.enter_context(redirect_stdout(out))
        undo.enter_context(redirect_stderr(err))
        # Workers outlive a torchrun that was killed outright, and would hold the run folder for ever.
        yield lambda: bool(received) or out.is_lost or err.is_lost or launcher not in (None, os.getppid())


class _Output:
    """stdout or stderr, which may lose its reader, as under `| head`, without raising in whoever prints."""

    def __init__(self, stream: TextIO, nowhere: TextIO) -> None:
        self.stream, self.nowhere, self.is_lost = stream, nowhere, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            self.is_lost = True
            os.dup2(self.nowhere.fileno(), self.stream.fileno())  # or Python would fail on its buffer at exit
        return len(text)
