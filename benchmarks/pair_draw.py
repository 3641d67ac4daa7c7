"""What each bst_pairs_per_token buys in equal time. It trains a model for each, so it is not part of bench.py.

python -m benchmarks.pair_draw --text=stories.txt [--seconds=120] [--pairs=[1,2,4,8,0]]
"""

import sys
import tempfile
from dataclasses import dataclass

from benchmarks.fill_in import report
from nanobst.errors import run_script
from nanobst.keys import key
from nanobst.overrides import read_overrides


@dataclass(frozen=True)
class Settings:
    text: str = key(
        "", "documents to train config/text_cpu.py on; left out, config/stargraph_cpu.py's graphs"
    )
    seconds: float = key(120.0, "training time of each model", least=1)
    pairs: tuple[int, ...] = key((1, 2, 4, 8, 0), "the values to try; 0 is all pairs", least=0)


def main(argv: list[str]) -> None:
    settings = Settings(**read_overrides(Settings, argv, __doc__))
    config, data = ("text_cpu", {"dataset": settings.text}) if settings.text else ("stargraph_cpu", {})
    for pairs in settings.pairs:
        with tempfile.TemporaryDirectory() as folder:
            own = {"bst_pairs_per_token": pairs}
            report(own, config, own | data | dict(use_bst=True, out_dir=folder, max_seconds=settings.seconds))


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
