import itertools
from dataclasses import replace

import numpy as np
import plain_models
import pytest
import torch
import torch.nn.functional as F
from small_models import LEAN, SMALL, loss_and_gradients, make, our_loss, random_batch

from benchmarks.reference import head_loss, reference_step
from nanobst.batch import Batch
from nanobst.config import Config
from nanobst.models import build_model
from nanobst.nn import attention, chunked, fused_pairs, pairs
from nanobst.training.optimizers import build_optimizers

FLAVOURS = [
    {},
    {"bias": True, "n_kv_head": 2, "qk_norm": True, "token_shift": True},
    {"arch": "gpt2", "bias": True},
    {"arch": "gpt2", "n_kv_head": 1, "context_length": 3, "bst_head_norm": False},
]


@pytest.mark.parametrize("eos_rate", [0, 0.15])
@pytest.mark.parametrize("keys", FLAVOURS)
@pytest.mark.parametrize("use_bst", [False, True])
@pytest.mark.mostly_slow
def test_loss_and_gradients_equal_the_definition(use_bst, keys, eos_rate, monkeypatch):
    monkeypatch.setitem(chunked.LOGITS_PER_CHUNK, "cpu", 100)
    batch, keys = random_batch(1, eos_rate=eos_rate), keys | dict(use_bst=use_bst, bst_pairs_per_token=0)
    model = make(**keys)
    expected = loss_and_gradients(
        model, (plain_models.bst_loss if use_bst else plain_models.next_token_loss)(model, batch)
    )
    variants = {"pair_batch_size": 13}, {"use_fused_kernels": False}, {"activation_checkpointing": True}
    for tiles_from, variant in itertools.product((1, 99), variants):
        monkeypatch.setattr(pairs, "TILES_FROM_LENGTH", tiles_from)
        model = make(**keys, **variant)
        torch.testing.assert_close(
            loss_and_gradients(model, our_loss(model, batch)), expected, atol=2e-5, rtol=1e-4
        )


@pytest.mark.parametrize("use_bst", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close(use_bst, dtype):
    model, batch = make(use_bst=use_bst, init_std=0.05), random_batch(2)
    exact, exact_gradients = loss_and_gradients(model, our_loss(model, batch))
    with torch.autocast("cpu", dtype):
        loss = our_loss(model, batch)
    loss, gradients = loss_and_gradients(model, loss)
    assert loss.item() == pytest.approx(exact.item(), abs=0.02)
    for ours, theirs in zip(gradients, exact_gradients, strict=True):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.slow
def test_compiled_head_equals_eager():
    batch, results = random_batch(3), []
    for compile in (False, True):
        model = make(**LEAN, compile=compile, pair_batch_size=16)
        results.append(loss_and_gradients(model, our_loss(model, batch)))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


@pytest.mark.slow
def test_compiled_tiles_equal_the_definition_and_compute_no_padding(monkeypatch):
    monkeypatch.setattr(pairs, "TILES_FROM_LENGTH", 1)
    keys, batch = dict(use_bst=True, bst_pairs_per_token=0, block_size=40), random_batch(3, 3, 40, 0.04)
    plain, model = make(**keys), make(**keys, compile=True)
    expected = loss_and_gradients(plain, plain_models.bst_loss(plain, batch))
    found = loss_and_gradients(model, our_loss(model, batch))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)

    chunks = fused_pairs._chunks(model.plan(batch, np.arange(3)).pairs, batch.tokens, model.config)
    weights = [own.weights[chunk] for own, chunk, _ in chunks]
    assert [each.size(1) for each in weights] == [pairs.TILE_SIDE, 1]
    assert all(each.any(dim=-1).all() for each in weights)


@pytest.mark.parametrize("keys", FLAVOURS)
def test_next_token_validation_loss_covers_a_gpts_tokens(keys):
    model, batch = make(use_bst=True, **keys), random_batch(4)
    with torch.no_grad():
        total, count = model.measure(model.plan(batch, np.arange(4)))["loss_next_token"]
        assert (total / count).item() == pytest.approx(
            plain_models.next_token_loss(model, batch).item(), abs=1e-5
        )
    assert count == make(**keys).plan(batch, np.arange(4)).count


def test_previous_token_validation_loss_is_the_mirror_image():
    model, batch = make(use_bst=True), random_batch(4, eos_rate=0)
    with torch.no_grad():
        total, _ = model.measure(model.plan(batch, np.arange(4)))["loss_prev_token"]
        empty = plain_models.forward_state(model, [0], 0)
        expected = sum(
            F.cross_entropy(
                model.predict(empty, plain_models.backward_state(model, row, j), True),
                torch.tensor(row[j - 1]),
            )
            for row in batch.tokens.tolist()
            for j in range(1, 11)
        )
    assert total.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("keys", FLAVOURS[:3])
def test_a_state_changes_only_with_tokens_that_it_may_see(keys):
    model, row = make(use_bst=True, **keys), [3, 4, 5, 0, 6, 7, 8, 0, 9, 2, 1]

    def states(row):
        batch = Batch(torch.tensor([row]), torch.ones(1, 10, dtype=torch.bool))
        f, b = model.states(model.plan(batch, np.arange(1)))
        return f[0], b[0]

    f, b = states(row)
    for k in (k for k, token in enumerate(row) if token):
        new_f, new_b = states([10 if at == k else token for at, token in enumerate(row)])
        changed_f = {i for i in range(11) if not torch.equal(f[i], new_f[i])}
        changed_b = {10 - at for at in range(11) if not torch.equal(b[at], new_b[at])}
        assert changed_f == {i for i in range(k, 10) if 0 not in row[k : i + 1]}
        assert changed_b == {j for j in range(1, k + 1) if 0 not in row[j : k + 1]}


def test_a_batch_without_inner_eos_takes_the_causal_kernel(monkeypatch):
    calls, sdpa, bst, gpt = [], F.scaled_dot_product_attention, make(use_bst=True), make()
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *a, **k: calls.append(k["is_causal"]) or sdpa(*a, **k)
    )
    our_loss(bst, random_batch(0, eos_rate=0))
    our_loss(gpt, random_batch(0, eos_rate=0.3))
    assert calls == [True] * 4 + [False] * 2


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_mask_equals_the_dense_mask(monkeypatch):
    monkeypatch.setattr(attention, "_block_mask_builder", lambda: attention.create_block_mask)
    positions = attention.document_positions(random_batch(0, 2, 199, eos_rate=0.02).tokens, 0)
    q, k, v = torch.randn(2, 8, 200, 16, generator=torch.Generator().manual_seed(0)).split([4, 2, 2], dim=1)
    monkeypatch.setattr(attention, "suits_flex", lambda *_: True)
    config = Config(compile=True)
    masks = [
        attention.make_mask(positions, True, config, torch.float32, training) for training in (True, False)
    ]
    assert isinstance(masks[0], attention.BlockMask)
    torch.testing.assert_close(*(attention.attend(q, k, v, mask, 0.0) for mask in masks))


def listed_pairs(batch, config, seeds=None):
    """choose_pairs' output in the terms of plain_models.all_pairs, for each row."""
    B, T = batch.scored.shape
    S, first = T - config.context_length, config.context_length
    seeds = np.arange(B) if seeds is None else seeds
    chosen, _, tallies = pairs.choose_pairs(batch.tokens.numpy(), batch.scored.numpy(), seeds, config)
    rows = [[] for _ in range(B)]
    for prefix, suffix, targets, weights in zip(
        *(t.flatten(1).squeeze(1).tolist() for t in chosen), strict=True
    ):
        (row, i), at = divmod(prefix, S + 1), suffix % (S + 1)
        known = [target if weight else None for target, weight in zip(targets, weights, strict=True)]
        rows[row].append((None if i == S else i + first, None if at == S else T - at, *known))
    return rows, tallies


@pytest.mark.parametrize("seed", range(6))
def test_pair_rules(seed):
    batch = random_batch(seed, rows=5, length=24, eos_rate=0.08)
    for least, most, first in itertools.product((1, 3), (-1, 5), (0, 4)):
        gaps = dict(bst_pair_minimum_gap=least, bst_pair_maximum_gap=most, context_length=first)
        config = replace(SMALL, block_size=24, bst_pairs_per_token=0, **gaps)
        everything, tallies = listed_pairs(batch, config)
        drawn, _ = listed_pairs(batch, replace(config, bst_pairs_per_token=3))
        shared, _ = listed_pairs(batch, replace(config, bst_pair_subsample_rate=0.5))
        assert tallies["avg_valid_pairs"] == sum(map(len, everything))
        for number, (row, scored) in enumerate(
            zip(batch.tokens.tolist(), batch.scored.tolist(), strict=True)
        ):
            valid = plain_models.all_pairs(row, scored, config)
            cut = {p for p in valid if None in p}
            edges = cut | {p for p in set(valid) - cut if 0 in (row[p[0]], row[p[1]])}
            assert sorted(everything[number], key=str) == sorted(valid, key=str)
            for sample in (drawn[number], shared[number]):
                assert len(set(sample)) == len(sample) and edges <= set(sample) <= set(valid)
            others = [p[0] for p in set(valid) - edges]
            assert len(drawn[number]) == len(edges) + sum(min(3, others.count(i)) for i in set(others))
            assert len(shared[number]) == max(len(edges), len(cut) + (len(valid) - len(cut)) // 2)


def test_a_rows_draw_depends_on_its_seed_alone_and_favours_short_gaps():
    batch, config = random_batch(0, 8, 256, eos_rate=0), replace(SMALL, block_size=256)
    rows, _ = listed_pairs(batch, config)
    alone = Batch(batch.tokens[5:6], batch.scored[5:6])
    assert listed_pairs(alone, config, np.array([5]))[0][0] == rows[5] != listed_pairs(alone, config)[0][0]
    gaps = np.array([j - i for row in rows for i, j, *_ in row if None not in (i, j)])
    assert 0.03 < (gaps == 1).mean() < 0.1 and (gaps > 64).mean() > 0.15  # uniform: 0.008 and 0.56


def test_the_benchmarks_baseline_does_the_same_work():
    model, batch = make(use_bst=True, bst_pairs_per_token=0), random_batch(0)
    batch.tokens[:, [0, -1]], batch.scored[:] = 0, True
    expected = loss_and_gradients(model, our_loss(model, batch))
    loss = reference_step(model, batch.tokens, head_loss(model, compile=False), chunk=9)
    torch.testing.assert_close(
        (loss, tuple(p.grad for p in model.parameters())), expected, atol=2e-5, rtol=1e-4
    )


def test_parameter_counts():
    with torch.device("meta"):
        gpt2 = build_model(Config(arch="gpt2", bias=True, vocab_size=50257))
    assert (gpt2.num_parameters(), gpt2.num_parameters(embeddings=False)) == (124_439_808, 85_056_000)


def test_batched_muon_follows_torchs():
    ours, theirs = make(), make()
    _, muon = build_optimizers(ours, replace(SMALL, optimizer="muon", learning_rate=0.01))
    hidden = [p for p in theirs.encoder.parameters() if p.dim() == 2]
    plain = torch.optim.Muon(hidden, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    start, generator = [p.detach().clone() for p in hidden], torch.Generator().manual_seed(0)
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn(a.shape, generator=generator)
            b.grad = a.grad.clone()
        muon.step()
        plain.step()
    for a, b, origin in zip(muon.param_groups[0]["params"], hidden, start, strict=True):
        assert (a - b).norm() < 0.04 * (b - origin).norm()


@pytest.mark.parametrize("arch", ["llama", "speedrun"])
def test_token_shift_passes_on_nothing_that_a_mask_hides(arch):
    model, tokens = make(arch=arch, token_shift=True).eval(), torch.arange(2, 8)[None]
    edited = tokens.index_fill(1, torch.tensor([2]), 1)
    hidden, seen = (
        [model.encode(row, mask=mask)[:, 3:] for row in (tokens, edited)]
        for mask in (lambda b, h, q, k: (k <= q) & ((k != 2) | (q == 2)), lambda b, h, q, k: k <= q)
    )
    assert torch.equal(*hidden) and not torch.equal(*seen)
    torch.testing.assert_close(seen[0], model.encode(tokens)[:, 3:])
