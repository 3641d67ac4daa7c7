"""Turn the dataset keys of a config into splits that give batches."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nanobst.batch import Batch
from nanobst.cache import digest
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.splits import Split as Split
from nanobst.splits import as_batch
from nanobst.stargraph import StarGraphs
from nanobst.tokenizer import EOS, Tokenizer, char_tokenizer, load_tokenizer, stargraph_tokenizer


@dataclass
class Dataset:
    tokenizer: Tokenizer
    train: Split
    val: Split
    test: Split | None
    fingerprint: str
    required: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)


class Windows(Split):
    def __init__(self, tokens: np.ndarray, block_size: int) -> None:
        self.tokens, self.block_size, self.size = tokens, block_size, (len(tokens) - 1) // block_size
        if self.size < 1:
            raise UserError(
                f"a split has {len(tokens)} tokens, too few for block_size={block_size}; lower it"
            )

    def rows(self, indices: np.ndarray) -> Batch:
        tokens = self.tokens[np.asarray(indices)[:, None] * self.block_size + np.arange(self.block_size + 1)]
        return as_batch(tokens.astype(np.int64), np.ones((len(tokens), self.block_size), bool))


def load_dataset(config: Config, tokenizer: Tokenizer | None = None) -> Dataset:
    if config.dataset == "stargraph":
        graphs = StarGraphs(config, "train")
        required = {"block_size": graphs.width, "context_length": graphs.context_length}
        defaults = {"bst_pair_minimum_gap": 2, "bst_pairs_per_token": 0}
        tokenizer = stargraph_tokenizer(config.stargraph_max_nodes)
        return Dataset(
            tokenizer, graphs, StarGraphs(config, "val"), None, graphs.fingerprint, required, defaults
        )
    if not Path(config.dataset).is_file():
        raise UserError(f"there is no dataset {config.dataset}; check the path")
    text = Path(config.dataset).read_text(encoding="utf-8-sig")
    if EOS in text:
        text = EOS + "".join(part.strip("\n") + EOS for part in text.split(EOS) if part.strip())
    if tokenizer is None:
        by_char = config.tokenizer in ("auto", "char")
        tokenizer = (
            char_tokenizer(sorted(set(text.replace(EOS, ""))))
            if by_char
            else load_tokenizer(config.tokenizer)
        )
        tokenizer.prompt_prefix = [tokenizer.eos_id] if EOS in text else []
    tokens = tokenizer.encode_array(text)
    cut = int(len(tokens) * (1 - config.val_fraction))
    train, val = Windows(tokens[:cut], config.block_size), Windows(tokens[cut:], config.block_size)
    return Dataset(tokenizer, train, val, None, digest(text))


def anchored(value: Any) -> Any:
    return os.path.abspath(value) if value and os.path.exists(value) else value
