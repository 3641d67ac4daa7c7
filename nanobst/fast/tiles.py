"""All pairs of a long row, packed in square tiles, whose gradients add up before they go back to the states."""

import numpy as np
import torch

from nanobst.batch import Pairs, PlannedPairs

TILE_SIDE = 8


def in_tiles(pairs: Pairs, rows: int, states: int) -> PlannedPairs:
    """Single pairs as tiles. Each of the batch's `rows` has this many `states`."""
    side, across = TILE_SIDE, -(-states // TILE_SIDE)
    (row, prefix), suffix = np.divmod(pairs.prefix.numpy()[:, 0], states), pairs.suffix.numpy()[:, 0] % states
    cell = (row * across + prefix // side) * across + suffix // side
    used = np.bincount(cell, minlength=rows * across**2) > 0
    place = ((used.cumsum() - 1)[cell] * side + prefix % side) * side + suffix % side
    tile_row, *corners = np.unravel_index(np.flatnonzero(used), (rows, across, across))
    edges = [np.minimum(corner[:, None] * side + np.arange(side), states - 1) for corner in corners]
    arrays = [(tile_row[:, None] * states + edge).astype(np.int32) for edge in edges]
    for values in pairs.targets.numpy(), pairs.weights.numpy():
        arrays.append(np.zeros((len(tile_row), side, side, 2), values.dtype))
        arrays[-1].reshape(-1, 2)[place] = values[:, 0, 0]
    return PlannedPairs(*map(torch.from_numpy, arrays))


def singly(pairs: Pairs, chosen: torch.Tensor) -> Pairs:
    """The pairs of these tiles where `chosen` (n, side, side) is True, one by one."""
    tile, i, j = chosen.nonzero().unbind(dim=1)
    targets, weights = (t[tile, i, j, None, None] for t in (pairs.targets, pairs.weights))
    return Pairs(pairs.prefix[tile, i, None], pairs.suffix[tile, j, None], targets, weights)


def without_padding(pairs: Pairs) -> list[Pairs]:
    """The full tiles, and the pairs of the others one by one. On a GPU, finding them would make the host wait."""
    is_used = pairs.weights.any(dim=-1)
    is_full = is_used.flatten(1).all(dim=1)
    return [Pairs(*(t[is_full] for t in pairs)), singly(pairs, is_used & ~is_full[:, None, None])]
