"""A prompt/answer task to copy from: reverse a string, as in {"prompt": "abc=", "completion": "cba"}."""

import json
import random
import string
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from nanobst.atomic import write_text
from nanobst.errors import UserError, run_script
from nanobst.ingest.recipes import PrepareParser, default_folder, prepare_paths, text_parser


def main(argv: list[str]) -> None:
    parser = PrepareParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000, help="strings to draw (50000)")
    parser.add_argument("--longest", type=int, default=8, help="strings have 3 to this many letters (8)")
    parser.add_argument("--out", type=Path, default=default_folder("reverse"), help="the folder to write")
    options = parser.parse_args(argv)
    if options.longest < 3:
        raise UserError("--longest must be 3 or more")
    rng = random.Random(0)
    lengths = [rng.randint(3, options.longest) for _ in range(options.rows)]
    words = ["".join(rng.choices(string.ascii_lowercase, k=length)) for length in lengths]
    path = options.out.expanduser() / "rows.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, "".join(json.dumps({"prompt": f"{w}=", "completion": w[::-1]}) + "\n" for w in words))
    prepare_paths([str(path)], path.parent, text_parser(None).parse_args(["--val_fraction=0.02"]))


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
