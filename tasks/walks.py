"""Random walks on one fixed graph, in which each node is a letter with two ways out. See config/walks_cpu.py.

Training shows only whole walks, so no model is ever prompted with a goal. The test hides some steps of an
unseen walk, and any legal way from the start to the goal is right:   AjNpv___ufM  ->  GKC
"""

import functools
import random
import string
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from nanobst.errors import UserError
from nanobst.keys import key

LETTERS = string.ascii_letters + string.digits


@dataclass(frozen=True)
class Keys:
    walks_nodes: int = key(40, "nodes of the graph", least=3, most=len(LETTERS))
    walks_length: int = key(31, "nodes in the longest walk", least=3, below=2**16)
    walks_min_length: int = key(12, "nodes in the shortest; 0 = all are equally long", least=0)
    walks_hidden: int = key(8, "nodes that a gap hides", least=1, below=1000)
    walks_graph: int = key(0, "the seed of the graph", least=0)
    walks_temperature: float = key(1.0, "at which a gap is filled; 0 = greedy", least=0)
    walks_answer_flops: float = key(0.0, "an answer weighs as many draws as fit in these; 0 = one", least=0)


def TOKENS(keys: Keys) -> str:
    return LETTERS[: keys.walks_nodes]


def TEMPERATURE(keys: Keys) -> float:
    return keys.walks_temperature


def ANSWER_FLOPS(keys: Keys) -> float:
    return keys.walks_answer_flops


@functools.cache
def exits(keys: Keys) -> dict[str, list[str]]:
    rng, nodes = random.Random(keys.walks_graph), TOKENS(keys)
    return {node: rng.sample(nodes.replace(node, ""), 2) for node in nodes}


def document(rng: random.Random, keys: Keys, least: int = 0) -> str:
    """If all walks were equally long, a start and a goal would give away the length of their gap."""
    least = max(least, keys.walks_min_length or keys.walks_length)
    length = rng.randint(least, keys.walks_length) if least < keys.walks_length else keys.walks_length
    graph, walk = exits(keys), [rng.choice(TOKENS(keys))]
    while len(walk) < length:
        walk.append(graph[walk[-1]][rng.getrandbits(1)])
    return "".join(walk)


def gap(rng: random.Random, keys: Keys) -> tuple[str, str, str]:
    if keys.walks_hidden > keys.walks_length - 2:
        raise UserError(
            f"walks_hidden={keys.walks_hidden} leaves no start or no goal; lower it, or raise walks_length"
        )
    walk = document(rng, keys, least=keys.walks_hidden + 2)
    first = rng.randrange(1, len(walk) - keys.walks_hidden)
    return walk[:first], walk[first : first + keys.walks_hidden], walk[first + keys.walks_hidden :]


def check(start: str, middle: str, goal: str, keys: Keys) -> bool:
    graph = exits(keys)
    return all(to in graph.get(node, ()) for node, to in pairwise(start[-1] + middle + goal[0]))


def probability(start: str, middle: str, goal: str, keys: Keys) -> float:
    """Each step is a coin toss, so all legal middles of one length are equally likely."""
    ways = Counter(start[-1])  # to each node, after so many steps
    for _ in range(len(middle) + 1):
        before, ways = ways, Counter()
        for node, count in before.items():
            ways.update(dict.fromkeys(exits(keys)[node], count))
    return 1 / ways[goal[0]] if check(start, middle, goal, keys) else 0.0
