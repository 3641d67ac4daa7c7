"""What a script does before it imports torch, which takes seconds."""

import gc
import os
import sys
from collections.abc import Mapping
from types import TracebackType

from nanobst.errors import run_script
from nanobst.overrides import asks_for_help, read_overrides


def before_imports(schema: type, usage: str | None, aliases: Mapping[str, str] | None = None) -> None:
    """Answer --help at once, show a terminal that we have started, and let Ctrl-C end the imports quietly."""
    if asking := list(filter(asks_for_help, sys.argv[1:])):
        takes_config_files = hasattr(schema, "file_keys")  # one may name a model, which has keys to list
        run_script(
            lambda: read_overrides(
                schema, sys.argv[1:] if takes_config_files else asking, usage or "", aliases
            )
        )
    # Threads that spin between operators lose their cores to any other busy process, and all then wait for them.
    # A few microseconds of it cost little, and spare a wake-up between two small operators.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        os.environ.setdefault("GOMP_SPINCOUNT", "500")
    # The imports leave little garbage, and looking for it takes a second. run_script lowers this again.
    gc.set_threshold(100_000)
    if sys.stderr.isatty() and os.environ.get("RANK", "0") == "0":
        print("loading PyTorch", file=sys.stderr, flush=True)
    usual_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, KeyboardInterrupt):  # a library may have wrapped it
            cause = cause.__context__
        if cause is None:
            return usual_hook(kind, error, frames)
        print("interrupted", file=sys.stderr, flush=True)
        os._exit(130)

    sys.excepthook = hook
