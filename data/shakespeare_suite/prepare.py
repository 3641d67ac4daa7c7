"""Tiny Shakespeare as characters for the leaderboard: 90% for training, and 5% each for validation and the test."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from nanobst.errors import run_script
from nanobst.ingest.recipes import run_recipe


def main(argv: list[str]) -> None:
    run_recipe("shakespeare_suite", argv, __doc__)


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
