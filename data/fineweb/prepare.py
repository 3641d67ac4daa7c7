"""FineWeb's 10-billion-token sample (about 21 GB), as the GPT-2 shards that modded-nanogpt uses."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from nanobst.errors import run_script
    from nanobst.ingest.recipes import run_recipe

    run_script(lambda: run_recipe("fineweb", sys.argv[1:], __doc__))
