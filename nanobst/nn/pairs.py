"""Choose the prefix-suffix pairs (i, j) that a BST trains on. Runs on the host, for a whole batch at once.

The valid suffixes of a prefix i are one range of j, so the rules below are arithmetic on (B, S) arrays,
S = T - context_length, and only the chosen pairs are ever listed. A row's pairs depend on its tokens and its
seed alone: random draws are laid out for `width`, the largest S of the run, and not for the batch's own.
"""

from typing import NamedTuple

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
# Kinds of pair. Where the window cut a document there is no EOS to pair with, so the last two use the empty state.
USUAL, NEAR, CUT_RIGHT, CUT_LEFT = range(4)

Indices = tuple[np.ndarray, np.ndarray]  # flat positions in (B, S), and the j that goes with each


class _Chosen(NamedTuple):
    """Each of these is (P,), with an entry for each pair."""

    row: np.ndarray
    i: np.ndarray
    j: np.ndarray
    kind: np.ndarray
    no_prefix: np.ndarray
    no_suffix: np.ndarray

    def states(self, S: int) -> tuple[np.ndarray, np.ndarray]:
        """The columns of f and of b, whose states are in the order read. Column S is the empty state."""
        return np.where(self.kind == CUT_LEFT, S, self.i), np.where(self.kind == CUT_RIGHT, S, S - self.j)


class Spans(NamedTuple):
    """The part of each row that a joint BST reads leftward: the tokens after `start`, up to and including `end`."""

    start: np.ndarray  # (B,)
    end: np.ndarray
    width: int  # of the backward states, whose column 0 is each row's `end`


def choose_spans(scored: np.ndarray, seeds: np.ndarray, most: int, few_widths: bool = False) -> Spans:
    """All of a row's scored tokens or, if they reach over more than `most`, that many at a random place."""
    S, has_any = scored.shape[1], scored.any(axis=1)
    first, last = scored.argmax(axis=1), (S - scored[:, ::-1].argmax(axis=1)) * has_any
    length = np.minimum(last - first, most)
    centre = first + (uniform(mix(mix(mix(seeds))), 1)[:, 0] * (last - first + 1)).astype(np.int64)
    start = np.clip(centre - length // 2, first, last - length)  # so that a text's two ends are seen too
    width = min(1 << int(length.max(initial=1) - 1).bit_length(), most)
    if not few_widths:  # rows that have no padding then get none
        width = min(width, S - start[has_any].min(initial=S - 1))
    return Spans(start, start + length, int(width))


def choose_pairs(
    tokens: np.ndarray, scored: np.ndarray, seeds: np.ndarray, config: Config, spans: Spans | None = None
) -> tuple[Pairs, int, dict[str, int]]:
    """The pairs, how many rows have any, and the totals to log.

    With `spans`, only those whose suffix starts in its row's span, and the states have no column for an empty side.
    """
    tokens, scored = tokens[:, config.context_length :].astype(np.int32), scored[:, config.context_length :]
    B, S = scored.shape
    width = max(S, config.block_size - config.context_length)
    near_draws = 1 if spans is None else 2  # a span has few suffixes, so each must teach more
    chosen, valid = _choose(tokens == config.eos_id, scored, seeds, config, width, near_draws)
    if spans is not None:
        is_inside = (spans.start[chosen.row] < chosen.j) & (chosen.j <= spans.end[chosen.row])
        chosen = _Chosen(*(column[is_inside & (chosen.kind < CUT_RIGHT)] for column in chosen))
    targets = _targets(chosen, tokens, config)
    is_trained, gaps = (
        _trained_halves(chosen, config) & (targets < config.vocab_size),
        None,
    )  # a model may add ids
    is_thinned = (
        min(config.bst_inner_pair_share, config.bst_inner_previous_share, config.bst_backward_pair_share) < 1
    )
    if is_thinned or config.bst_told_gaps:
        is_trained, gaps = _thin_and_tell(chosen, is_trained, seeds, config, width)

    terms = np.bincount(chosen.row, is_trained.sum(axis=1), minlength=B)
    weights = is_trained / np.maximum(terms, 1).astype(np.float32)[chosen.row, None]  # a row's add up to 1
    if spans is None:
        prefix, suffix = (chosen.row * (S + 1) + column for column in chosen.states(S))
    else:
        prefix = chosen.row * S + chosen.i
        suffix = chosen.row * spans.width + (spans.end[chosen.row] - chosen.j).astype(np.int32)
    pairs = _listed(prefix, suffix, np.minimum(targets, config.vocab_size - 1), weights, gaps)
    tallies = {
        "avg_valid_pairs": valid,
        "avg_sampled_pairs": len(pairs.prefix),
        "avg_half_pairs": pairs.next_only + pairs.previous_only,
    }

    # Decided from the config alone, so that the shapes stay the same from batch to batch.
    are_all = config.bst_pairs_per_token == 0 and config.bst_pair_subsample_rate == 1 and not is_thinned
    fill_tiles = (
        are_all and config.bst_pair_maximum_gap <= 0 and config.bst_previous_token_loss and gaps is None
    )
    if fill_tiles and S >= TILES_FROM_LENGTH and spans is None:
        pairs = in_tiles(pairs, B, S + 1)
    return pairs, int(np.count_nonzero(terms)), tallies


def _choose(
    is_eos: np.ndarray, scored: np.ndarray, seeds: np.ndarray, config: Config, width: int, near_draws: int
) -> tuple[_Chosen, int]:
    """The edge pairs, a draw from the inner ones, and those at a cut; and how many valid pairs there are in all."""
    B, S = scored.shape
    i = np.arange(S)

    # A suffix starts no later than the next EOS, or the end of the scored text.
    is_end = is_eos[:, 1:] | ~np.pad(scored[:, 1:], ((0, 0), (0, 1)))  # of j = i + 1
    end = np.minimum.accumulate(np.where(is_end, i + 1, S)[:, ::-1], axis=1)[:, ::-1]
    ends_in_eos = np.take_along_axis(is_eos, end, axis=1)
    lowest = np.broadcast_to(i + config.bst_pair_minimum_gap, (B, S))
    highest = np.minimum(end, i + config.bst_pair_maximum_gap - 1) if config.bst_pair_maximum_gap > 0 else end
    valid = np.maximum(highest - lowest + 1, 0) * scored

    # Edge pairs have an empty prefix (i is an EOS) or an empty suffix (j is). They are always kept.
    inner = np.where(is_eos[:, :-1], 0, np.maximum(valid - (ends_in_eos & (highest == end)), 0))
    edges = _ranges(lowest + inner, valid - inner)
    if config.bst_pair_subsample_rate < 1:
        room = (config.bst_pair_subsample_rate * valid.sum(axis=1)).astype(int) - (valid - inner).sum(axis=1)
        drawn = _draw_uniformly(lowest, inner, room, seeds)
    elif config.bst_pairs_per_token > 0:
        drawn = _draw_favouring_short_gaps(lowest, inner, config.bst_pairs_per_token, seeds)
    else:
        drawn = _ranges(lowest, inner)
    near_share = config.bst_near_pair_share if config.bst_told_gaps else 0
    near = _draw_near(lowest, inner, near_share, near_draws, seeds, width)

    starts_mid_document = scored[:, :1] & ~is_eos[:, :1] & (config.context_length == 0)
    cut_right = np.flatnonzero(scored & ~ends_in_eos)
    cut_left = np.flatnonzero(starts_mid_document & (end == end[:, :1]) & config.bst_previous_token_loss)

    groups = edges, drawn, near, (cut_right, cut_right % S + 1), (cut_left, cut_left % S + 1)
    kind = np.repeat(
        np.array([USUAL, USUAL, NEAR, CUT_RIGHT, CUT_LEFT], np.int8), [len(at) for at, _ in groups]
    )
    at, j = (np.concatenate(column, dtype=np.int32) for column in zip(*groups, strict=True))
    row, i = np.divmod(at, S)
    no_prefix = np.where(kind >= CUT_RIGHT, kind == CUT_LEFT, is_eos[row, i])
    no_suffix = np.where(kind >= CUT_RIGHT, kind == CUT_RIGHT, is_eos[row, j])
    return _Chosen(row, i, j, kind, no_prefix, no_suffix), int(valid.sum()) + len(cut_right) + len(cut_left)


def _targets(chosen: _Chosen, tokens: np.ndarray, config: Config) -> np.ndarray:
    """(P, 2): the token after the prefix, and the one before the suffix."""
    row, i, j, kind, _, _ = chosen
    targets = np.stack([tokens[row, i + 1], tokens[row, j - 1]], axis=1)
    if config.bst_single_gap_prediction_mode == "eos":  # nothing lies between: a fill-in stops here
        targets[(j - i == 1) & (kind < CUT_RIGHT)] = config.eos_id
    return targets


def _trained_halves(chosen: _Chosen, config: Config) -> np.ndarray:
    """(P, 2): whether each of those targets counts. The one on the far side of a cut is unknown."""
    next_token = chosen.kind != CUT_LEFT
    previous_token = (chosen.kind != CUT_RIGHT) & config.bst_previous_token_loss
    if not config.bst_whole_edge_pairs:  # generation reads only the other half
        next_token &= ~chosen.no_prefix | chosen.no_suffix
        previous_token &= ~chosen.no_suffix | chosen.no_prefix
    if config.bst_head_only_with_goal:  # without a goal, the next token is the forward encoder's business
        next_token &= ~chosen.no_suffix
    return np.stack([next_token, previous_token], axis=1)


def _thin_and_tell(
    chosen: _Chosen, is_trained: np.ndarray, seeds: np.ndarray, config: Config, width: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """The halves that a lean BST keeps, and the (P,) gaps that its head is told."""
    prefix, suffix = chosen.states(width)
    place = prefix.astype(np.int64) * (width + 1) + suffix
    keep_draw, tell_draw, previous_draw = uniform(mix(seeds)[chosen.row] ^ mix(place), 3).T
    is_inner, is_near = ~chosen.no_prefix & ~chosen.no_suffix, chosen.kind == NEAR

    share = np.where(chosen.no_prefix, config.bst_backward_pair_share, config.bst_inner_pair_share)
    is_kept = chosen.no_suffix | is_near | (keep_draw < share)
    keeps_previous = ~is_inner | (previous_draw < config.bst_inner_previous_share)
    is_trained = is_trained & np.stack([is_kept, is_kept & keeps_previous], axis=1)

    # Near pairs are all told, so the others need it less.
    told_share = 0.2 if config.bst_near_pair_share else 0.5
    is_told = is_inner & (is_near | (tell_draw < told_share))
    gaps = np.minimum(chosen.j - chosen.i, config.bst_told_gaps) * is_told
    return is_trained, gaps if config.bst_told_gaps else None


def open_goal_positions(positions: np.ndarray, seeds: np.ndarray, share: float, width: int = 0) -> np.ndarray:
    """The backward encoder's (B, S) positions, started afresh at random places in a share of the rows."""
    S = positions.shape[1]
    index, draws = np.arange(S), uniform(mix(~mix(seeds)), max(S, width) + 1)
    # A row starts in the last column.
    is_cut = (draws[:, :1] < share) & (draws[:, -S:] < 1 / OPEN_GOAL_TOKENS)
    return index - np.maximum.accumulate(np.where(is_cut | (positions == 0), index, 0), axis=1)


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


def _draw_near(
    lowest: np.ndarray, counts: np.ndarray, share: float, draws: int, seeds: np.ndarray, width: int
) -> Indices:
    """For a share of the prefixes, `draws` suffixes at gaps of 2 to NEAR_GAP, with odds of about 1 / gap.

    The last few tokens decide whether a text joins its goal. These pairs are told their gap, so however many
    there are, they leave the prior on an untold one as it was.
    """
    if not share:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    S = counts.shape[1]
    taking, quantile = (half[:, :S] for half in np.split(uniform(mix(mix(seeds)), 2 * width), 2, axis=1))
    quantile = (quantile + np.arange(draws)[:, None, None]) / draws  # (draws, B, S), each from its own gaps
    j = np.arange(S) + (2 * ((NEAR_GAP + 1) / 2) ** quantile).astype(np.int64)
    kept = (taking < share) & (lowest <= j) & (j < lowest + counts)
    return np.flatnonzero(kept) % counts.size, j[kept]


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


# ---- All pairs of a long row go in square tiles, whose gradients add up before they go back to the states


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
