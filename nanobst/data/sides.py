"""Which split a document or a prompt falls in. Its own key decides, so no edit elsewhere in the file can move it."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np

from nanobst.data.contents import key_of

TRAIN, VAL, TEST = range(3)
# By `source_name`: the `packed` keys of that source's "val" and "test" items, or that its "tail" is held out.
Lists = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Shares:
    """What is to be held out of a source."""

    val: float = 0.0
    test: float = 0.0
    lists: Lists | None = None  # from split_like; they go before the keys

    def unless_in(self, splits: Any) -> "Shares":
        return Shares(
            0.0 if "val" in splits else self.val, 0.0 if "test" in splits else self.test, self.lists
        )

    def cuts(self, count: int) -> tuple[int, int]:
        """Where val and test start, when they are the tail."""
        return int(count * (1 - (self.val + self.test))), int(count * (1 - self.test))

    def sides(self, keys: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray | None:
        """TRAIN, VAL or TEST for each item. None if they are too few or, by their `lengths`, too uneven."""
        lists, shares = self.lists or {}, np.array([1 - self.val - self.test, self.val, self.test])
        exact = lists.get(source_name(keys))
        if exact and exact.get("tail") and shares[1:].any():
            return None
        listed, copies = np.zeros(len(keys), np.uint8), numbered(keys) if lists else keys
        for own in [exact] if exact else lists.values():
            for side, split in (TEST, "test"), (VAL, "val"):
                listed[np.isin(copies, unpacked(own.get(split, ""))) & (shares[side] > 0)] = side
        # A few listed items among many others are a chance overlap with other data, which needs a split of its own.
        if np.all(np.bincount(listed, minlength=3) >= shares * (1e-9 if exact else len(keys) / 10)):
            return listed

        # Validation takes the low keys and the test the high ones, so that neither moves the other.
        distinct, first, which = np.unique(keys, return_index=True, return_inverse=True)
        places = distinct / 2.0**64
        sides = np.select([places < self.val, places > 1 - self.test], [VAL, TEST], TRAIN).astype(np.uint8)
        sides[-1] = TEST if self.test else sides[-1]  # so that a few items are enough
        sides[0] = VAL if self.val else sides[0]
        sizes = np.bincount(sides, None if lengths is None else lengths[first], 3)
        due = shares * 1e-9 if lengths is None else shares * sizes.sum() * [0.5, 0.1, 0.1]
        return np.where(listed, listed, sides[which]) if np.all(sizes >= due) else None


def source_name(keys: np.ndarray) -> str:
    return f"{key_of(keys.tobytes()):016x}"


def numbered(keys: np.ndarray) -> np.ndarray:
    """Each key plus the number of its copies before it, so that a list can name one copy."""
    order = keys.argsort(kind="stable")
    copies = np.empty_like(keys)
    copies[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return keys + copies


def packed(keys: np.ndarray) -> str:
    return base64.b64encode(keys.astype("<u8").tobytes()).decode()


def unpacked(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")
