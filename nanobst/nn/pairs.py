"""Choose the prefix-suffix pairs (i, j) that a BST trains on. Runs on the host, for a whole batch at once.

The valid suffixes of a prefix i are one range of j, so the rules below are arithmetic on (B, S) arrays,
S = T - context_length, and only the chosen pairs are ever listed.
"""

import numpy as np
import torch

from nanobst.batch import Pairs, PlannedPairs
from nanobst.config import Config
from nanobst.randomness import mix, uniform

GAP_SHIFT = 8
NEAR_GAP = 12
OPEN_GOAL_TOKENS = 24  # the mean distance between the cuts that end open goals
TILE_SIDE = 8
TILES_FROM_LENGTH = 128  # in shorter rows, too many tiles would be part empty

Indices = tuple[np.ndarray, np.ndarray]  # flat positions in (B, S), and the j that goes with each


def choose_pairs(
    tokens: np.ndarray, scored: np.ndarray, seeds: np.ndarray, config: Config
) -> tuple[Pairs, int, dict[str, int]]:
    """The pairs, how many rows have any, and the totals to log. A row's pairs depend on its seed alone."""
    tokens, scored = tokens[:, config.context_length :].astype(np.int32), scored[:, config.context_length :]
    B, S = scored.shape
    i = np.arange(S)
    is_eos = tokens == config.eos_id

    # A suffix starts no later than the next EOS, or the end of the scored text.
    is_end = is_eos[:, 1:] | ~np.pad(scored[:, 1:], ((0, 0), (0, 1)))  # of j = i + 1
    end = np.minimum.accumulate(np.where(is_end, i + 1, S)[:, ::-1], axis=1)[:, ::-1]
    closed = np.take_along_axis(is_eos, end, axis=1)
    lowest = np.broadcast_to(i + config.bst_pair_minimum_gap, (B, S))
    highest = np.minimum(end, i + config.bst_pair_maximum_gap - 1) if config.bst_pair_maximum_gap > 0 else end
    valid = np.maximum(highest - lowest + 1, 0) * scored

    # Edge pairs have an empty prefix (i is an EOS) or an empty suffix (j is). They are always kept.
    inner = np.where(is_eos[:, :-1], 0, np.maximum(valid - (closed & (highest == end)), 0))
    edges = _ranges(lowest + inner, valid - inner)
    if config.bst_pair_subsample_rate < 1:
        room = (config.bst_pair_subsample_rate * valid.sum(axis=1)).astype(int) - (valid - inner).sum(axis=1)
        others = _draw_uniformly(lowest, inner, room, seeds)
    elif config.bst_pairs_per_token > 0:
        others = _draw_favouring_short_gaps(lowest, inner, config.bst_pairs_per_token, seeds)
    else:
        others = _ranges(lowest, inner)
    near = _draw_near(lowest, inner, config.bst_near_pair_share if config.bst_told_gaps else 0, seeds)

    # Where the window cut a document there is no EOS to pair with, so these use the empty state in
    # column S. The target on the far side of the cut is unknown.
    cut_right = np.flatnonzero(scored & ~closed)
    starts_mid_document = scored[:, :1] & ~is_eos[:, :1] & (config.context_length == 0)
    cut_left = np.flatnonzero(starts_mid_document & (end == end[:, :1]) & config.bst_previous_token_loss)

    at = np.concatenate([edges[0], others[0], near[0], cut_right, cut_left], dtype=np.int32)
    j = np.concatenate([edges[1], others[1], near[1], cut_right % S + 1, cut_left % S + 1], dtype=np.int32)
    row, i = np.divmod(at, S)
    whole = len(at) - len(cut_right) - len(cut_left)
    next_only, previous_only = slice(whole, whole + len(cut_right)), slice(whole + len(cut_right), None)

    targets = np.stack([tokens[row, i + 1], tokens[row, j - 1]], axis=1)
    if config.bst_single_gap_prediction_mode == "eos":  # nothing lies between: a fill-in stops here
        targets[:whole][(j - i == 1)[:whole]] = config.eos_id
    weights = np.ones((len(at), 2), dtype=np.float32)
    weights[next_only, 1] = weights[previous_only, 0] = 0
    weights[:, 1] *= config.bst_previous_token_loss
    suffix = S - j  # the backward states are in the order in which they were read
    no_prefix, no_suffix = is_eos[row, i], is_eos[row, j]
    no_prefix[whole:], no_suffix[whole:] = False, False
    no_suffix[next_only] = no_prefix[previous_only] = True
    suffix[next_only] = i[previous_only] = S

    shares = config.bst_inner_pair_share, config.bst_inner_previous_share, config.bst_backward_pair_share
    gaps, is_thinned = None, min(shares) < 1
    _drop_unread_halves(weights, no_prefix, no_suffix, config)
    if is_thinned or config.bst_told_gaps:  # three draws for each pair, from its row's seed and its place
        keeping, telling, halving = uniform(mix(seeds)[row] ^ mix(i.astype(np.int64) * (S + 1) + suffix), 3).T
        keeping[whole - len(near[0]) : whole] = telling[whole - len(near[0]) : whole] = -1  # kept, and told
        is_inner = ~no_prefix & ~no_suffix
        share = np.where(no_prefix, config.bst_backward_pair_share, config.bst_inner_pair_share)
        weights[~no_suffix & (keeping >= share)] = 0
        weights[is_inner & (halving >= config.bst_inner_previous_share), 1] = 0
        if config.bst_told_gaps:  # with near pairs, which are all told, the others need it less
            is_told = is_inner & (telling < (0.2 if config.bst_near_pair_share else 0.5))
            gaps = np.minimum(j - i, config.bst_told_gaps) * is_told
    terms = np.bincount(row, weights.sum(axis=1), minlength=B)
    weights /= np.maximum(terms, 1).astype(np.float32)[row, None]

    # Decided from the config alone, so that the shapes stay the same from batch to batch.
    dense = config.bst_pairs_per_token == 0 and config.bst_pair_subsample_rate == 1 and not is_thinned
    tallies = {"avg_valid_pairs": int(valid.sum()) + len(at) - whole, "avg_sampled_pairs": len(at)}
    if dense and config.bst_pair_maximum_gap <= 0 and gaps is None and S >= TILES_FROM_LENGTH:
        pairs = PlannedPairs(*map(torch.from_numpy, _in_tiles(row, i, suffix, targets, weights, B, S + 1)))
    else:
        pairs = _listed(row * (S + 1) + i, row * (S + 1) + suffix, targets, weights, gaps)
        tallies["avg_sampled_pairs"] = len(pairs.prefix)
    if not config.bst_whole_edge_pairs:
        tallies["avg_half_pairs"] = pairs.next_only + pairs.previous_only
    return pairs, int(np.count_nonzero(terms)), tallies


def open_goal_positions(positions: np.ndarray, seeds: np.ndarray, share: float) -> np.ndarray:
    """The backward encoder's (B, S) positions, started afresh at random places in a share of the rows."""
    index, draws = np.arange(positions.shape[1]), uniform(mix(~mix(seeds)), positions.shape[1] + 1)
    is_cut = (draws[:, :1] < share) & (draws[:, 1:] < 1 / OPEN_GOAL_TOKENS)
    return index - np.maximum.accumulate(np.where(is_cut | (positions == 0), index, 0), axis=1)


def _drop_unread_halves(
    weights: np.ndarray, no_prefix: np.ndarray, no_suffix: np.ndarray, config: Config
) -> None:
    """Zero those of the (P, 2) weights whose predictions generation will not read, if the config says so."""
    if not config.bst_whole_edge_pairs:
        weights[no_prefix & ~no_suffix, 0] = weights[no_suffix & ~no_prefix, 1] = 0
    if config.bst_head_only_with_goal:  # without a goal, the next token is the forward encoder's business
        weights[no_suffix, 0] = 0


def _listed(
    prefix: np.ndarray, suffix: np.ndarray, targets: np.ndarray, weights: np.ndarray, gaps: np.ndarray | None
) -> PlannedPairs:
    """Tiles of one pair: those with two targets, with only the next, and with only the previous. The rest go."""
    has_next, has_previous = weights.T > 0
    groups = [
        np.flatnonzero(g) for g in (has_next & has_previous, has_next > has_previous, has_next < has_previous)
    ]
    order = np.concatenate(groups)
    arrays = prefix[order, None], suffix[order, None], targets[order, None, None], weights[order, None, None]
    pairs = PlannedPairs(*map(torch.from_numpy, arrays))
    pairs.next_only, pairs.previous_only = len(groups[1]), len(groups[2])
    pairs.gaps = None if gaps is None else torch.from_numpy(gaps[order].astype(np.int32))
    return pairs


def _in_tiles(
    row: np.ndarray,
    prefix: np.ndarray,
    suffix: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    B: int,
    states: int,
) -> tuple[np.ndarray, ...]:
    """Pack pairs that lie close together into tiles, whose gradients add up before they go back to the states."""
    side, across = TILE_SIDE, -(-states // TILE_SIDE)
    cell = (row * across + prefix // side) * across + suffix // side
    used = np.bincount(cell, minlength=B * across**2) > 0
    place = ((used.cumsum() - 1)[cell] * side + prefix % side) * side + suffix % side
    tile_row, *corners = np.unravel_index(np.flatnonzero(used), (B, across, across))
    edges = [np.minimum(corner[:, None] * side + np.arange(side), states - 1) for corner in corners]
    tiled = [np.zeros((len(tile_row), side, side, 2), values.dtype) for values in (targets, weights)]
    tiled[0].reshape(-1, 2)[place], tiled[1].reshape(-1, 2)[place] = targets, weights
    return *((tile_row[:, None] * states + edge).astype(np.int32) for edge in edges), *tiled


def _ranges(lowest: np.ndarray, counts: np.ndarray) -> Indices:
    """Every j in lowest .. lowest + count - 1."""
    counts = counts.ravel()
    at = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    shift = (lowest.ravel() - (counts.cumsum() - counts)).astype(np.int32)
    return at, np.arange(len(at), dtype=np.int32) + shift[at]


def _draw_favouring_short_gaps(lowest: np.ndarray, counts: np.ndarray, k: int, seeds: np.ndarray) -> Indices:
    """k different suffixes for each prefix (all, if it has fewer), a gap's odds about 1 / (gap + GAP_SHIFT).

    A uniform draw would rarely show a goal that is about to be met, and a fill-in would not learn to stop.
    With no shift it would expect its goal at once, and stop after a word or two.
    """
    B, S = counts.shape
    k = min(k, S)
    slot, n = np.arange(k), counts[:, :, None]
    quantile = (slot + uniform(seeds, S * k).reshape(B, S, k)) / k  # one draw from each k-th of the range
    offset = (GAP_SHIFT * (1 + n / GAP_SHIFT) ** quantile).astype(np.int64) - GAP_SHIFT
    offset = np.maximum.accumulate(offset - slot, axis=2)  # move repeats up to the next free suffix
    offset = np.minimum(offset, np.maximum(n - k, 0)) + slot
    kept = offset < n
    return np.flatnonzero(kept) // k, (lowest[:, :, None] + offset)[kept]


def _draw_near(lowest: np.ndarray, counts: np.ndarray, share: float, seeds: np.ndarray) -> Indices:
    """For a share of the prefixes, a suffix at a gap of 2 to NEAR_GAP, with odds of about 1 / gap.

    The last few tokens decide whether a text joins its goal. These pairs are told their gap, so however many
    there are, they leave the prior on an untold one as it was.
    """
    if not share:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    S = counts.shape[1]
    taking, quantile = np.split(uniform(mix(mix(seeds)), 2 * S), 2, axis=1)
    j = np.arange(S) + (2 * ((NEAR_GAP + 1) / 2) ** quantile).astype(np.int64)
    kept = (taking < share) & (lowest <= j) & (j < lowest + counts)
    return np.flatnonzero(kept), j[kept]


def _draw_uniformly(lowest: np.ndarray, counts: np.ndarray, room: np.ndarray, seeds: np.ndarray) -> Indices:
    """Up to `room` different pairs from each row, all equally likely."""
    at, j = [], []
    for row, ends in enumerate(counts.cumsum(axis=1)):
        size = np.clip(room[row], 0, ends[-1])
        chosen = np.sort(np.random.default_rng(seeds[row]).choice(ends[-1], size, replace=False))
        i = np.searchsorted(ends, chosen, side="right")
        at.append(row * len(ends) + i)
        j.append(lowest[row, i] + chosen - (ends - counts[row])[i])
    return np.concatenate(at), np.concatenate(j)
