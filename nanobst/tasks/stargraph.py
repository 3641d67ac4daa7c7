"""Star graphs made on the fly. A row is the edges in random order, then `/ start goal =`, the path and EOS.

A hash of its edges puts each graph in one of 16 classes. Validation draws from one class and training
never does, so no validation graph is trained on, with any order of edges or any goal.
"""

import re
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from nanobst.batch import Batch
from nanobst.config import Config
from nanobst.data.splits import Split, as_batch
from nanobst.disk_cache import digest
from nanobst.errors import UserError
from nanobst.randomness import derive_seed, mix, row_seeds, uniform
from nanobst.tasks.interface import Settings, Task
from nanobst.tokenizer.base import Tokenizer
from nanobst.tokenizer.kinds import StarGraphTokenizer

CLASSES = 16
FIXED_GRAPHS = 10_000  # in a held-out split
MAX_ROW_TOKENS = 4096
STAR_GRAPH_DEFAULTS = {"bst_pair_minimum_gap": 2, "bst_pairs_per_token": 0}
GRAPH_FILES = "graph_*.txt"  # what data/stargraph/prepare.py writes
GRAPH_EXAMPLE = "3,1|3,2/3,2=3,2"
GRAPH_LINE = re.compile(r"(\d+,\d+(?:\|\d+,\d+)*/\d+,\d+=)(\d+(?:,\d+)*)", re.ASCII)


def parse_graph(line: str) -> tuple[str, str] | None:
    """The prompt and the answer, if this line of a file is a star graph."""
    match = GRAPH_LINE.fullmatch("".join(line.split()))
    return (match[1], match[2]) if match else None


def graph_key(prompt: str) -> str:
    """Its edges, in any order. Rows with the same key stay in one split."""
    return "".join(sorted(prompt.partition("/")[0].split("|")))


class StarGraphTask(Task):
    def __init__(self, config: Config) -> None:
        self.config = config

    def tokenizer(self, given: Tokenizer | None) -> Tokenizer:
        own = StarGraphTokenizer(self.config.stargraph_max_nodes)
        if given and (given.kind not in ("stargraph", "ids") or given.plain_size != own.plain_size):
            raise UserError(
                f"the model's tokenizer ({given.name}, {given.plain_size} ids) is not that of star graphs with "
                f"stargraph_max_nodes={self.config.stargraph_max_nodes}; use the keys that it was trained with"
            )
        return own

    def split(self, name: str, tokenizer: Tokenizer) -> Split:
        self.tokenizer(tokenizer)  # rows are made as ids, so no other tokenizer can read them
        return StarGraphs(self.config, name)

    def settings(self, splits: Mapping[str, Split]) -> Settings:
        block_size = max(split.width for split in splits.values())
        equals = min(split.first_answer for split in splits.values()) - 1
        must_stop = {"bst_pair_minimum_gap": 1} if self.config.stargraph_min_path_length else {}
        return Settings({"block_size": block_size, "context_length": equals}, STAR_GRAPH_DEFAULTS | must_stop)

    def unseen_prompt(self, tokenizer: Tokenizer, seed: int) -> str:
        graphs = StarGraphs(self.config, "val")
        if (graphs.context_length, graphs.labels + 4) != (self.config.context_length, tokenizer.eos_id):
            raise UserError("this model answers star graphs; give one, as in --start='3,1|3,2/3,2='")
        row = graphs.rows(np.array([seed % graphs.size])).tokens[0]
        return tokenizer.decode(row[: graphs.first_answer].tolist())


class StarGraphs(Split):
    def __init__(self, config: Config, name: str) -> None:
        fixed = config.stargraph_fixed_graphs if name == "train" else 0
        self.name, self.size, self.endless = name, fixed or FIXED_GRAPHS, name == "train" and not fixed
        self.degree, self.length = config.stargraph_degree, config.stargraph_path_length
        self.labels, self.curriculum = config.stargraph_max_nodes, config.stargraph_curriculum
        self.path_curriculum = config.stargraph_path_curriculum
        self.shortest = config.stargraph_min_path_length
        self.blank, self.eos = self.labels + 3, self.labels + 4  # `$` stands for a node that is left out
        self.edges = self.degree * (self.length - 1)
        self.context_length = 3 * self.edges + 2  # where the `=` is
        self.first_answer, self.width = self.context_length + 1, self.context_length + self.length + 2
        if fixed and (self.curriculum or self.path_curriculum):
            name = "stargraph_curriculum" if self.curriculum else "stargraph_path_curriculum"
            raise UserError(f"{name} changes the graphs that stargraph_fixed_graphs fixes; drop one")
        if self.shortest and not 2 <= self.shortest <= self.length:
            raise UserError(
                f"stargraph_min_path_length={self.shortest} is not valid; use 2 to stargraph_path_length={self.length}"
            )
        if self.labels <= self.edges:
            raise UserError(
                f"a star graph G({self.degree},{self.length}) has {self.edges + 1} nodes, more than "
                f"stargraph_max_nodes={self.labels}; raise it"
            )
        if self.width > MAX_ROW_TOKENS:
            raise UserError(
                f"a star graph G({self.degree},{self.length}) takes {self.width} tokens, over the limit of "
                f"{MAX_ROW_TOKENS}; lower stargraph_degree or stargraph_path_length"
            )
        # Node 0 is the centre and the arms follow in turn. Edge e leads out to node e + 1.
        self.inner = np.where(np.arange(self.edges) % (self.length - 1), np.arange(self.edges), 0)
        self.held_out = ["val", "test"] if config.test_fraction else ["val"]
        # A test with no class of its own borrows validation's, which is not trained on either.
        self.own_class = self.held_out.index(name) if name in self.held_out else 0
        self.salt = self._salt_that_fills_each_split()
        self.fingerprint = digest("stargraph", self.degree, self.length, self.labels, self.held_out, name)
        if fixed:
            self.fingerprint = digest(self.fingerprint, fixed)
        if self.shortest:
            self.fingerprint = digest(self.fingerprint, "shortest", self.shortest)

    def rows(self, indices: np.ndarray) -> Batch:
        seeds = row_seeds(derive_seed(self.name), indices)
        if self.name == "train":  # a fixed set may be too large to hold, so its graphs are made again
            return self._batch(self._own_nodes(seeds, self.labels), seeds, self.edges)
        return self._batch(self._fixed_nodes[indices], seeds, self.edges)

    def training_rows(self, seed: int, numbers: np.ndarray) -> Batch:
        if not self.endless:
            return super().training_rows(seed, numbers)
        seeds = row_seeds(derive_seed(seed, "stargraph"), numbers)
        edges, labels = self._sizes(numbers[:, None])
        batch = self._batch(self._own_nodes(seeds, labels), seeds, edges)
        return self._with_nearer_goals(batch, numbers, seeds) if self.path_curriculum else batch

    def _with_nearer_goals(self, batch: Batch, numbers: np.ndarray, seeds: np.ndarray) -> Batch:
        """Each graph stays whole, and its path ends early. Two neighbouring lengths are mixed at any time."""
        grown = numbers / self.path_curriculum * (self.length - 3) + uniform(mix(~seeds), 1)[:, 0]
        goal_at = self.first_answer + np.minimum(2 + grown, batch.scored.numpy().sum(axis=1) - 2).astype(int)
        tokens, beyond = batch.tokens.numpy(), np.arange(self.width) - goal_at[:, None]
        tokens[:, self.context_length - 1] = tokens[np.arange(len(tokens)), goal_at]
        tokens[beyond > 0] = self.eos
        scored = batch.scored.numpy() & (beyond[:, :-1] <= 0)
        return as_batch(tokens, scored, scored & (beyond[:, :-1] < 0))

    def _sizes(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Edges shown and labels used. A curriculum spends a third on two arms and few labels, then grows."""
        grown = np.clip(1.5 * (numbers + 1) / max(self.curriculum, 1) - 0.5, 0, 1)
        arms = min(self.degree, 2)
        labels = min(self.labels, arms * (self.length - 1) + 4)
        arms, labels = arms + grown * (self.degree - arms), labels + grown * (self.labels - labels)
        edges = arms.round().astype(int) * (self.length - 1)
        return edges, np.maximum(labels.astype(int), edges + 1)

    @cached_property
    def _fixed_nodes(self) -> np.ndarray:
        return self._own_nodes(row_seeds(derive_seed(self.name), np.arange(self.size)), self.labels)

    def _any_nodes(self, seeds: np.ndarray, labels: np.ndarray | int) -> np.ndarray:
        """(B, E + 1) different labels. Each is drawn as a rank among those that are left. Short arms end in blanks."""
        left = np.maximum(labels - np.arange(self.edges + 1), 1)
        nodes = np.ascontiguousarray((uniform(seeds, self.edges + 1) * left).T, dtype=np.int32)
        for n in reversed(range(self.edges)):
            nodes[n + 1 :] += nodes[n + 1 :] >= nodes[n]
        if self.shortest:
            extra = (uniform(~seeds, self.degree) * (self.length + 1 - self.shortest)).astype(int)
            is_beyond = np.arange(1, self.length) >= self.shortest + extra[:, :, None]  # (B, arms, l - 1)
            nodes.T[:, 1:][is_beyond.reshape(len(seeds), -1)] = self.blank
        return nodes.T.astype(np.int64)

    def _classes(self, nodes: np.ndarray, salt: int) -> np.ndarray:
        edges = (salt * self.labels + nodes[:, self.inner]) * self.labels + nodes[:, 1:]
        return mix(mix(edges).sum(axis=1)) % np.uint64(CLASSES)

    def _salt_that_fills_each_split(self) -> int:
        """With very few labels there are so few graphs that a class can be empty."""
        nodes, held_out = self._any_nodes(np.arange(256), self.labels), len(self.held_out)
        for salt in range(1000):
            counts = np.bincount(self._classes(nodes, salt).astype(int), minlength=CLASSES)
            if counts[:held_out].all() and counts[held_out:].sum() >= 50:
                return salt
        raise UserError("there are too few different star graphs to hold some out; raise stargraph_max_nodes")

    def _own_nodes(self, seeds: np.ndarray, labels: np.ndarray | int) -> np.ndarray:
        """For each seed, the first graph in its series that belongs to this split."""
        nodes = np.empty((len(seeds), self.edges + 1), np.int64)
        waiting, labels = np.arange(len(seeds)), np.broadcast_to(labels, (len(seeds), 1))
        while len(waiting):
            seeds = mix(seeds)
            nodes[waiting] = drawn = self._any_nodes(seeds, labels[waiting])
            classes = self._classes(drawn, self.salt)
            foreign = classes < len(self.held_out) if self.name == "train" else classes != self.own_class
            waiting, seeds = waiting[foreign], seeds[foreign]
        return nodes

    def _batch(self, nodes: np.ndarray, seeds: np.ndarray, shown: np.ndarray | int) -> Batch:
        E, equals = self.edges, self.context_length
        row, order = np.arange(len(nodes))[:, None], uniform(seeds, E).argsort(axis=1)
        tokens = np.full((len(nodes), self.width), self.labels)  # `|` wherever nothing else goes
        is_shown = (order < shown) & (nodes[row, order + 1] != self.blank)
        tokens[:, 0 : 3 * E : 3] = np.where(is_shown, nodes[row, self.inner[order]], self.blank)
        tokens[:, 1 : 3 * E : 3] = np.where(is_shown, nodes[row, order + 1], self.blank)
        on_path = nodes[:, : self.length] != self.blank
        length = on_path.sum(axis=1, keepdims=True)
        tokens[:, equals - 3] = self.labels + 2  # `/`
        tokens[:, equals - 2 : equals] = nodes[row, (length - 1) * [0, 1]]
        tokens[:, equals] = self.labels + 1
        tokens[:, equals + 1 : -1] = np.where(on_path, nodes[:, : self.length], self.eos)
        tokens[:, -1] = self.eos
        step = np.arange(self.width - 1) - equals
        scored = (step >= 0) & (step <= length)
        # Where arms differ, the model is not told the length, and has to stop by itself.
        return as_batch(tokens, scored, scored.copy() if self.shortest else scored & (step < length))
