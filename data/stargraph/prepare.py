"""Write star graphs as microsoft/BST's generator does. `--dataset=stargraph` itself needs no file."""

import random
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tqdm import trange

from nanobst.atomic import atomic_file
from nanobst.errors import UserError, run_script, say
from nanobst.ingest.recipes import PrepareParser, default_folder


def graph_line(number: int, degree: int, length: int, max_nodes: int) -> str:
    rng, labels = random.Random(number), list(range(max_nodes))
    rng.shuffle(labels)
    centre = labels.pop()
    arms = [[centre, *(labels.pop() for _ in range(length - 1))] for _ in range(degree)]
    edges = [f"{arm[n]},{arm[n + 1]}" for arm in arms for n in range(length - 1)]
    rng.shuffle(edges)
    return f"{'|'.join(edges)}/{centre},{arms[0][-1]}={','.join(map(str, arms[0]))}\n"


def main(argv: list[str]) -> None:
    parser = PrepareParser(description=__doc__)
    add = parser.add_argument
    add("--num_samples", type=int, default=8_000_000, help="graphs to write (8000000)")
    add("--num_paths", type=int, default=5, help="arms of a graph (5)")
    add("--path_length", type=int, default=5, help="nodes from the centre to a tip, both included (5)")
    add("--max_nodes", type=int, default=50, help="node labels to draw from (50)")
    add("--data_dir", "--out", type=Path, default=default_folder("stargraph"), help="the folder to write in")
    options = parser.parse_args(argv)
    count, degree, length = options.num_samples, options.num_paths, options.path_length
    if count < 1 or degree < 1 or length < 2:
        raise UserError("num_samples and num_paths must be 1 or more, and path_length 2 or more")
    if options.max_nodes <= degree * (length - 1):
        raise UserError(f"G({degree},{length}) has {degree * (length - 1) + 1} nodes; raise --max_nodes")
    path = options.data_dir.expanduser() / f"graph_{degree}_{length}_sample_{count}.txt"
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        for number in trange(count, unit="graph", unit_scale=True, disable=None):
            file.write(graph_line(number, degree, length, options.max_nodes).encode())
    say(f"train with --dataset={path} --stargraph_max_nodes={options.max_nodes}")


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
