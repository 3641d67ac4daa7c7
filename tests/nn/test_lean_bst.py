"""The told gap, open goals, and the keys that make a BST cheaper."""

from collections import Counter
from dataclasses import replace
from statistics import fmean

import numpy as np
import plain_models
import pytest
import torch
import torch.nn.functional as F
from small_models import LEAN, SMALL, is_fused, loss_and_gradients, make, our_loss, random_batch
from torch.utils.flop_counter import FlopCounterMode

from nanobst.errors import UserError
from nanobst.nn.pairs import choose_pairs


def described(batch, pairs):
    """(row, i, j, told gap, weights, targets) of each pair. None is an empty side."""
    T, tokens = batch.scored.size(1), batch.tokens.tolist()
    gaps = [0] * len(pairs.prefix) if pairs.gaps is None else pairs.gaps.tolist()
    for prefix, suffix, targets, weights, gap in zip(
        *(t.flatten(1).tolist() for t in pairs), gaps, strict=True
    ):
        (row, i), j = divmod(prefix[0], T + 1), T - suffix[0] % (T + 1)
        yield (
            row,
            None if i == T or not tokens[row][i] else i,
            None if not j or not tokens[row][j] else j,
            gap,
            weights,
            targets,
        )


def plain_loss(model, batch):
    """One pair at a time, each side encoded on its own."""
    inputs, terms, T = model.plan(batch, np.arange(len(batch.tokens))), [], batch.scored.size(1)
    for row, i, j, gap, weights, targets in described(batch, inputs.pairs):
        tokens = batch.tokens[row].tolist()
        f = plain_models.forward_state(model, *(([0], 0) if i is None else (tokens, i)))
        suffix = [0] if j is None else tokens[j : j + 1 + inputs.backward_positions[row, T - j]]
        x = torch.cat([f, plain_models.backward_state(model, suffix, 0)])
        f, b = (x + model.gap_embedding.weight[gap - 1] if gap else x).chunk(2)
        for reverse in (False, True):
            loss = F.cross_entropy(model.predict(f, b, reverse), torch.tensor(targets[reverse]))
            terms.append(weights[reverse] * loss)
    return sum(terms) / inputs.count


NEAR = {"bst_near_pair_share": 0.7, "bst_inner_previous_share": 0.4}


@pytest.mark.parametrize(
    "keys", [{}, NEAR, {"bias": True, "token_shift": True, "bst_head_only_with_goal": True}]
)
@pytest.mark.mostly_slow
def test_loss_and_gradients_equal_the_definition(keys, monkeypatch):
    monkeypatch.setattr("nanobst.nn.pairs.OPEN_GOAL_TOKENS", 3)
    batch, model = random_batch(1, eos_rate=0.1), make(**LEAN | keys)
    expected = loss_and_gradients(model, plain_loss(model, batch))
    assert is_fused(model)
    for variant in (
        {"pair_batch_size": 7},
        {"use_fused_kernels": False},
        {"paths": ["one head pass"]},
        {"paths": []},
    ):
        model = make(**LEAN | keys | ({} if "paths" in variant else variant))
        model.checked = dict.fromkeys(variant.get("paths", model.checked), True)
        torch.testing.assert_close(
            loss_and_gradients(model, our_loss(model, batch)), expected, atol=2e-5, rtol=1e-4
        )


def test_a_frozen_output_layer_changes_no_other_gradient():
    batch, model, frozen = random_batch(2), make(**LEAN), make(**LEAN)
    frozen.lm_head.requires_grad_(False)
    for each in (model, frozen):
        our_loss(each, batch).backward()
    for ours, theirs in zip(frozen.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad if ours.requires_grad else None)


@pytest.mark.parametrize("eos_rate", [0, 0.02])
def test_which_pairs_are_kept_and_told(eos_rate):
    batch, config = random_batch(0, 24, 64, eos_rate), replace(SMALL, block_size=64, **LEAN)

    def chosen(**keys):
        pairs = choose_pairs(
            batch.tokens.numpy(), batch.scored.numpy(), np.arange(24), replace(config, **keys)
        )[0]
        return list(described(batch, pairs))

    def count(pairs, *has_sides):
        return sum((i is not None, j is not None) == has_sides for _, i, j, *_ in pairs)

    lean, full = (
        chosen(),
        chosen(bst_inner_pair_share=1, bst_backward_pair_share=1, bst_whole_edge_pairs=True),
    )
    assert {(*pair[:3], *pair[5]) for pair in lean} <= {(*pair[:3], *pair[5]) for pair in full}
    assert count(lean, True, False) == count(full, True, False)
    assert count(lean, True, True) / count(full, True, True) == pytest.approx(0.6, abs=0.04)
    assert count(lean, False, True) / count(full, False, True) == pytest.approx(0.5, abs=0.04)
    assert sum(pair[3] > 0 for pair in lean) / count(lean, True, True) == pytest.approx(0.5, abs=0.04)
    for _, i, j, gap, weights, _ in lean:
        assert gap in ((0,) if None in (i, j) else (0, min(j - i, 3)))
        assert i is j is None or [weight > 0 for weight in weights] == [i is not None, j is not None]
    assert sum(sum(pair[4]) for pair in lean) == pytest.approx(24)


def test_near_pairs_are_valid_and_told_and_leave_the_untold_prior_alone():
    batch = random_batch(0, 64, 128, eos_rate=0.005)
    plain = replace(SMALL, block_size=128, **LEAN | {"bst_told_gaps": 64})

    def inner(config):
        pairs = choose_pairs(batch.tokens.numpy(), batch.scored.numpy(), np.arange(64), config)[0]
        return [pair for pair in described(batch, pairs) if None not in pair[1:3]]

    before, after = inner(plain), inner(replace(plain, **NEAR))
    added = list((Counter(pair[:3] for pair in after) - Counter(pair[:3] for pair in before)).elements())
    assert len(after) - len(before) == len(added) == pytest.approx(0.7 * 64 * 128, rel=0.1)
    assert {j - i for _, i, j in added} == set(range(2, 13))
    assert set(added) <= {pair[:3] for pair in after if pair[3] == pair[2] - pair[1]}
    for row, i, j, _, weights, targets in after:
        tokens = batch.tokens[row, i : j + 1].tolist()
        assert 0 not in tokens and batch.scored[row, i:j].all() and weights[0] > 0
        assert targets == ([tokens[1], tokens[-2]] if j - i > 1 else [0, 0])
    assert fmean(pair[4][1] > 0 for pair in after) == pytest.approx(0.4, abs=0.02)
    short = [fmean(j - i <= 12 for _, i, j, gap, *_ in pairs if not gap) for pairs in (before, after)]
    assert short[0] == pytest.approx(short[1], abs=0.02)


def test_near_pairs_need_told_gaps():
    with pytest.raises(UserError, match="set bst_told_gaps"):
        replace(SMALL, use_bst=True, **NEAR)


def test_validation_reads_whole_suffixes():
    cut, whole = (make(**LEAN | {"bst_open_goal_share": share}) for share in (1, 0))
    batch = random_batch(3, rows=16, eos_rate=0)
    assert our_loss(cut, batch) != our_loss(whole, batch)
    assert our_loss(cut.eval(), batch) == our_loss(whole.eval(), batch)


def test_logits_with_no_weight_are_not_made():
    model, batch = make(**LEAN, vocab_size=20000), random_batch(0, eos_rate=0)
    inputs = model.plan(batch, np.arange(4))
    assert is_fused(model)
    with FlopCounterMode(display=False) as counter:
        model(inputs).backward()
    with_weight = int((inputs.pairs.weights > 0).sum())
    assert with_weight < 1.5 * len(inputs.pairs.prefix)
    assert counter.get_total_flops() == pytest.approx(6 * with_weight * 16 * 20000, rel=0.05)
