"""Tiny Shakespeare (1 MB) as 338,025 GPT-2 tokens."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from nanobst.errors import run_script
from nanobst.ingest.recipes import run_recipe


def main(argv: list[str]) -> None:
    run_recipe("shakespeare", argv, __doc__)


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
