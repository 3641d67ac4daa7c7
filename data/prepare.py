"""Tokenize text, JSON Lines or prompt/answer files into a folder for `train.py --dataset=FOLDER`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nanobst.errors import run_script
from nanobst.ingest.recipes import prepare_paths, text_parser


def main(argv: list[str]) -> None:
    parser = text_parser(__doc__)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders or globs")
    parser.add_argument("--out", type=Path, required=True, help="the folder to write")
    options = parser.parse_intermixed_args(argv)
    prepare_paths(options.inputs, options.out, options)


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
