"""A small model reads a few tokens faster on one thread than on several.

Waking the others takes longer than such an operator runs. On an AMD processor, MKL wakes them twice for any product
of two rows or more, which would cost speculative decoding all that it gains.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nanobst.config import Config

SMALL_PRODUCT = 2**22  # multiply-adds, which take about as long as waking the threads
LEAST_ROWS = 8  # reading a matrix from memory takes about as long as multiplying this many rows by it


@contextmanager
def threads_for(tokens: int, config: Config) -> Iterator[None]:
    usual = torch.get_num_threads()
    product = max(tokens, LEAST_ROWS) * config.n_embd * max(4 * config.n_embd, config.vocab_size)
    if usual == 1 or product > SMALL_PRODUCT or not torch.backends.openmp.is_available():
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
