"""Tiny Shakespeare as characters for the leaderboard: 90% for training, and 5% each for validation and the test."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from nanobst.errors import run_script
    from nanobst.ingest.recipes import run_recipe

    run_script(lambda: run_recipe("shakespeare_suite", sys.argv[1:], __doc__))
