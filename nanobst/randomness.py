"""Randomness without state: a draw is a function of the seed and of what it is for."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed for one purpose, as in `derive_seed(seed, "dropout", step)`."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def mix(values: np.ndarray) -> np.ndarray:
    """Scramble integers into uniform uint64s, one to one (the SplitMix64 finaliser)."""
    z = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def row_seeds(seed: int, numbers: np.ndarray) -> np.ndarray:
    """One uint64 seed for each numbered row."""
    return mix(mix(numbers) ^ np.uint64(seed))


def uniform(seeds: np.ndarray, count: int) -> np.ndarray:
    """(B,) seeds -> (B, count) floats in [0, 1). A row's draws do not depend on the other rows."""
    bits = mix(mix(seeds)[:, None] + np.arange(count, dtype=np.uint64))
    return (bits >> np.uint64(11)) * 2.0**-53


def reseed(device: torch.device, *purpose: int | str) -> None:
    """Seed dropout and whatever users' hooks draw. Done at each step, it leaves no random state to save."""
    seed = derive_seed(*purpose)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside, random draws depend on the seed alone. The caller's generators go on as if there had been none."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        reseed(torch.device("cpu"), seed, "__init__")
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
