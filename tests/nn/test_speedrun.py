"""arch_speedrun.py: its definition, what it may not read, and its use by every objective."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from runs import EXAMPLES, assert_same_run, column, finish, fit, keys_for, start
from small_models import make, random_batch

import nanobst
from arch_speedrun import find_earlier
from nanobst.user_files import shipped_models

OURS = dict(arch="speedrun", file_keys={"bigram_rows": 37})
MASKS = {
    "causal": True,
    "both ways": lambda row, head, query, key: key >= 0,
    "even columns": lambda row, head, query, key: (key == query) | ((key < query) & (key % 2 == 0)),
    "by row and head": lambda row, head, query, key: (key == query) | ((key + row) % 5 != head),
    "only itself": lambda row, head, query, key: key == query,
}


def ours(**file_keys):
    return OURS | {"file_keys": OURS["file_keys"] | file_keys}


@pytest.mark.parametrize("name", MASKS)
def test_the_earlier_positions_are_the_nearest_that_attention_may_see(name):
    mask, tokens = MASKS[name], random_batch(1).tokens
    positions, (B, T) = make().positions(tokens), tokens.shape
    numbers = torch.arange(1, T + 1).expand(B, T)[:, :, None]
    found = torch.cat([*find_earlier(positions, 3, mask, heads=2).read(numbers, 3, None, "")], dim=2)
    for row, at in np.ndindex(B, T):
        own_document = range(at - 1, at - 1 - positions[row, at], -1)
        seen = [1 + k for k in own_document if mask is True or mask(row, 0, at, k) and mask(row, 1, at, k)]
        assert found[row, at].tolist() == [*seen, 0, 0, 0][:3]


def test_without_its_parts_it_is_llama_and_each_part_changes_that():
    none, tokens = dict(conv_taps=0, bigram_rows=0, value_embeddings=False), random_batch(0).tokens
    llama = make()
    for part in {}, {"conv_taps": 2}, {"bigram_rows": 5}, {"value_embeddings": True}:
        model = make(**ours(**none | part))
        added = model.load_state_dict(llama.state_dict(), strict=False).missing_keys
        assert bool(added) == bool(part) != torch.equal(model.encode(tokens), llama.encode(tokens))


def test_the_convolution_is_torchs_causal_one():
    model, tokens, seen = make(**OURS), random_batch(0, eos_rate=0).tokens, []
    block = model.encoder.blocks[1]
    block.attn_norm.register_forward_hook(lambda _, given, out: seen.append(out))
    block.attn.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    model.encode(tokens)
    kernel = torch.cat([block.conv.view(3, 16).flip(0), torch.ones(1, 16)]).T[:, None]
    torch.testing.assert_close(seen[1], torch.conv1d(seen[0].mT, kernel, padding=3, groups=16).mT[:, :-3])


@pytest.mark.parametrize("keys", [{}, {"token_shift": True, "n_kv_head": 2}])
def test_a_document_reads_the_same_alone_and_in_a_row(keys):
    model, documents = make(**OURS, **keys), [[3, 4], [0], [0, 5], [0, 1, 2, 3, 4]]
    alone = torch.cat([model.encode(torch.tensor([document])) for document in documents], dim=1)
    torch.testing.assert_close(model.encode(torch.tensor([sum(documents, [])])), alone)


def test_a_bsts_last_column_is_a_lone_eos():
    model = make(**OURS, use_bst=True)
    both = model.states(model.plan(random_batch(0), np.arange(4)))
    for reverse, states in enumerate(both):
        nothing = model.encode(torch.tensor([[0]]), bool(reverse))[0]
        torch.testing.assert_close(states[:, -1], nothing.expand(4, -1))


def test_diffusion_is_shown_no_hidden_token():
    model = make(**OURS, model="diffusion")
    inputs = model.plan(random_batch(0), np.arange(4))
    states, _, weights = model.terms(inputs, inputs.share)
    tokens, hidden = inputs.tokens.clone(), weights.view(4, -1) > 0
    tokens[:, 1:][hidden] = (tokens[:, 1:][hidden] + 1) % 11
    assert hidden.sum() > 4 and torch.equal(
        model.terms(replace(inputs, tokens=tokens), inputs.share)[0], states
    )


def test_tokens_with_registers_between_them_read_as_they_do_without():
    model = make(**OURS, **EXAMPLES["registers"])
    inputs = model.plan(random_batch(0), np.arange(4))
    torch.testing.assert_close(model(inputs)["next_token"], model.measure(inputs)["loss"][0])


@pytest.mark.parametrize("name", shipped_models())
@pytest.mark.mostly_slow(4)
def test_every_objective_trains_all_its_parts_and_writes(tmp_path, stories, name):
    own = dict(model=name, max_iters=3, eval_iters=1, optimizer="muon", activation_checkpointing=True)
    fit(tmp_path, stories, **OURS, **own)
    model = nanobst.load(tmp_path)  # a shipped file need not be named
    for encoder in model.network.encoders():
        assert encoder.bigram_embedding.weight.any() and all(block.conv.any() for block in encoder.blocks)
    assert len(model.generate("the", length=4)[0].tokens) == 4
    assert name == "diffusion" or model.network.checked["cache"]


@pytest.mark.parametrize("heads, token_shift", [("sequential", False), ("parallel", True)])
@pytest.mark.mostly_slow(2)
def test_searches_and_drafts_with_the_cache_equal_those_without(tmp_path, stories, heads, token_shift):
    own = dict(model="mtp", token_shift=token_shift, max_iters=3, eval_iters=1, learning_rate=0.3)
    fit(tmp_path, stories, **ours(mtp_heads=heads, mtp_horizon=2), **own)
    cached, plain = (nanobst.load(tmp_path) for _ in range(2))
    assert cached.network.checked["cache"]
    plain.network.checked["cache"] = False
    prompts, keys = ["a", "a cat sat"], dict(temperature=0, length=10)  # the second outgrows the context
    for more in {}, dict(sampling_mode="beam", rollout_count=9, rollout_batch_size=4), dict(draft_tokens=2):
        fast, slow = (model.generate(prompts, **keys, **more) for model in (cached, plain))
        assert [(s.tokens, s.passes) for s in fast] == [(s.tokens, s.passes) for s in slow]
        assert [s.score for s in fast] == pytest.approx([s.score for s in slow], abs=1e-3)


@pytest.mark.slow
def test_it_follows_one_curve_on_two_fsdp_ranks_and_resumes_there(tmp_path, stories):
    keys = OURS | dict(
        model="bst", optimizer="muon", batch_size=2, gradient_accumulation_steps=2, max_iters=3
    )
    keys |= dict(embedding_learning_rate=0.05, output_learning_rate=3e-3, eval_iters=1)
    runs = [("two", {}), ("broken", {"max_iters": 2}), ("broken", {"init_from": "resume"})]
    runs += [("halves", {"dtype": "bfloat16", "max_iters": 1})]  # a block's weights then have 16 bits
    runs = [keys_for(tmp_path / name, stories, **keys | more, parallel="fsdp") for name, more in runs]
    finish(start("tests/many_runs.py", json.dumps(runs), ranks=2))
    fit(tmp_path / "one", stories, **keys)
    assert_same_run(tmp_path / "broken", tmp_path / "two")
    for metric in "train_loss", "grad_norm", "val_loss":
        assert column(tmp_path / "two", metric) == pytest.approx(column(tmp_path / "one", metric), abs=1e-4)
    first, rounded = (column(tmp_path / name, "train_loss")[1] for name in ("one", "halves"))
    assert rounded == pytest.approx(first, abs=0.02)
