"""Several runs in one torchrun launch, since starting the ranks is the slow part. The argument lists their keys."""

import json
import sys
from contextlib import ExitStack

from nanobst.config import Config
from nanobst.errors import run_script
from nanobst.prelude import before_imports

if __name__ == "__main__":
    before_imports(Config, __doc__)

import train


def score_some_rows(batch):
    """Leaves many rows, and so some ranks, with no loss terms at all."""
    batch.scored &= batch.tokens[:, :1] % 3 == 0


def with_hooks(keys):
    return {k: v for k, v in keys.items() if k != "sparse"} | (
        {"prepare_batch": score_some_rows} if "sparse" in keys else {}
    )


def main():
    world = train.join_ranks(Config(device="cpu"))
    for keys in json.loads(sys.argv[1]):
        with ExitStack() as cleanup:
            train.launch(with_hooks(keys), world, cleanup)
    world.leave()


if __name__ == "__main__":
    run_script(main)
