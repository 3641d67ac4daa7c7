"""With profile_steps=N, write a trace of N steps that chrome://tracing and Perfetto open."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from nanobst.config import Config
from nanobst.errors import say
from nanobst.world import World

WARM_UP_STEPS = 3  # the first ones compile and allocate
TRACE = "trace.json"


@contextmanager
def profiled(config: Config, world: World) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each step. Only rank 0 is traced."""
    if not config.profile_steps or world.rank > 0:
        yield lambda: None
        return
    written = []

    def write(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(str(config.run_dir / TRACE))
        written.append(TRACE)
        say(f"wrote {config.run_dir / TRACE}")

    steps = torch.profiler.schedule(wait=WARM_UP_STEPS - 1, warmup=1, active=config.profile_steps, repeat=1)
    with torch.profiler.profile(schedule=steps, on_trace_ready=write, acc_events=True) as profiler:
        yield profiler.step
    if not written:
        say(f"there is no trace, since this launch ended within its {WARM_UP_STEPS} steps of warm-up")
