"""Tiny Shakespeare (1 MB) as characters: 1,003,854 for training and 111,540 for validation."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from nanobst.errors import run_script
    from nanobst.ingest.recipes import run_recipe

    run_script(lambda: run_recipe("shakespeare_char", sys.argv[1:], __doc__))
