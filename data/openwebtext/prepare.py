"""OpenWebText (about 24 GB of Parquet files) as GPT-2 tokens. Needs the `parquet` extra."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from nanobst.errors import run_script
    from nanobst.ingest.recipes import run_recipe

    run_script(lambda: run_recipe("openwebtext", sys.argv[1:], __doc__))
