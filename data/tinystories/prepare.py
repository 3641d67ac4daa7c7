"""TinyStories (about 2 GB) with its own validation file, in a 1,000-token BPE trained on it."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from nanobst.errors import run_script
    from nanobst.ingest.recipes import run_recipe

    run_script(lambda: run_recipe("tinystories", sys.argv[1:], __doc__))
