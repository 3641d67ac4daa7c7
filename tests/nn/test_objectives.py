"""NextLat, multi-token prediction and the BST's ablations."""

import json

import plain_models
import plain_objectives
import pytest
import torch
import torch.nn.functional as F
from runs import assert_same_run, column, finish, fit, keys_for, start
from small_models import loss_and_gradients, make, our_loss, random_batch
from test_models import FLAVOURS

import convert
import nanobst
from nanobst.checkpoint.run_folder import newest_checkpoint
from nanobst.errors import UserError
from nanobst.nn import chunked

RIVALS = {
    "nextlat": dict(
        model="nextlat", file_keys=dict(nextlat_horizon=3, nextlat_state_weight=2, nextlat_kl_weight=0.5)
    ),
    **{
        kind: dict(model="mtp", file_keys=dict(mtp_heads=kind, mtp_horizon=2, mtp_weight=0.3))
        for kind in ("linear", "parallel", "sequential")
    },
}
WITH_A_GPT_INSIDE = RIVALS | {"joint_bst": dict(model="joint_bst", file_keys=dict(joint_weight=0.3))}
each_rival = pytest.mark.parametrize("name", RIVALS)


@each_rival
@pytest.mark.parametrize("keys", [FLAVOURS[0], FLAVOURS[1] | {"activation_checkpointing": True}, FLAVOURS[3]])
@pytest.mark.mostly_slow(2)
def test_loss_and_gradients_equal_the_formulas(name, keys, monkeypatch):
    """The plain versions read one document up to one position, so they also show that nothing else is seen."""
    monkeypatch.setitem(chunked.LOGITS_PER_CHUNK, "cpu", 200)
    model, batch = make(**RIVALS[name], **keys), random_batch(1, rows=3)
    plain = (plain_objectives.nextlat_loss if name == "nextlat" else plain_objectives.mtp_loss)(model, batch)
    ours = loss_and_gradients(model, our_loss(model, batch)["loss"])
    torch.testing.assert_close(ours, loss_and_gradients(model, plain), atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("name", WITH_A_GPT_INSIDE)
@pytest.mark.mostly_slow
def test_a_rival_starts_from_a_gpt_resumes_exactly_and_exports_it(tmp_path, stories, name):
    transformers = pytest.importorskip("transformers")
    before = fit(tmp_path / "gpt", stories, max_iters=3)
    keys = dict(init_from=str(tmp_path / "gpt"), dropout=0.1, optimizer="muon", **WITH_A_GPT_INSIDE[name])
    fit(tmp_path / "straight", stories, **keys)
    assert column(tmp_path / "straight", "val_loss")[0] == before["val_loss"]
    fit(tmp_path / "broken", stories, max_iters=4, **keys)
    fit(tmp_path / "broken", stories, init_from="resume")
    assert_same_run(tmp_path / "broken", tmp_path / "straight")
    convert.main([str(tmp_path / "broken"), "--to=hf", f"--out={tmp_path / 'hf'}"])
    ours, ids = nanobst.load(tmp_path / "broken").network, torch.tensor([[3, 1, 4, 1, 5]])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(theirs(ids).logits, ours.predict(ours.encode(ids)), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_rivals_follow_one_curve_under_every_parallelism(tmp_path, stories):
    layouts = {
        "ddp": {},
        "fsdp": {"activation_checkpointing": True},
        "hsdp": {"shard_size": 1, "reshard": True},
    }
    cases = {
        name: keys | dict(batch_size=2, gradient_accumulation_steps=3, max_iters=3)
        for name, keys in WITH_A_GPT_INSIDE.items()
    }
    # Each runs under FSDP, and under the other two in turn.
    tried = {name: ("fsdp", ("ddp", "hsdp")[number % 2]) for number, name in enumerate(cases)}
    runs = [
        keys_for(tmp_path / parallel / name, stories, parallel=parallel, **layouts[parallel], **keys)
        for name, keys in cases.items()
        for parallel in tried[name]
    ]
    finish(start("tests/many_runs.py", json.dumps(runs), ranks=2))
    for name, keys in cases.items():
        fit(tmp_path / name, stories, **keys)
        for parallel in tried[name]:
            for metric in ("train_loss", "grad_norm", "val_loss"):
                expected = pytest.approx(column(tmp_path / name, metric), abs=1e-4)
                assert column(tmp_path / parallel / name, metric) == expected


def test_without_the_previous_token_only_next_tokens_are_scored():
    model, batch = make(use_bst=True, bst_pairs_per_token=0, bst_previous_token_loss=False), random_batch(2)
    rows = []
    for row, scored in zip(batch.tokens.tolist(), batch.scored.tolist(), strict=True):
        pairs = [
            (i, j, target)
            for i, j, target, _ in plain_models.all_pairs(row, scored, model.config)
            if target is not None
        ]
        suffixes = {
            j: plain_models.backward_state(model, *(([0], 0) if j is None else (row, j))) for _, j, _ in pairs
        }
        logits = [model.predict(plain_models.forward_state(model, row, i), suffixes[j]) for i, j, _ in pairs]
        rows.append(F.cross_entropy(torch.stack(logits), torch.tensor([target for *_, target in pairs])))
    expected = loss_and_gradients(model, torch.stack(rows).mean())
    torch.testing.assert_close(
        loss_and_gradients(model, our_loss(model, batch)), expected, atol=2e-5, rtol=1e-4
    )


def test_without_a_backward_encoder_the_head_sees_no_suffix(monkeypatch):
    model, batch = make(use_bst=True, bst_pairs_per_token=0, bst_backward_encoder=False), random_batch(2)
    assert model.checked["fused pairs"]  # or this ablation would be charged several times the FLOPs
    monkeypatch.setattr(plain_models, "backward_state", lambda *_: torch.zeros(16))
    expected = loss_and_gradients(model, plain_models.bst_loss(model, batch))
    torch.testing.assert_close(
        loss_and_gradients(model, our_loss(model, batch)), expected, atol=2e-5, rtol=1e-4
    )


@pytest.mark.parametrize("key", ["bst_previous_token_loss", "bst_backward_encoder"])
@pytest.mark.mostly_slow(2)
def test_an_ablation_trains_writes_rightward_and_refuses_to_write_leftward(tmp_path, stories, key):
    fit(tmp_path, stories, use_bst=True, print_samples=True, **{key: False})
    has_backward = any(name.startswith("backward") for name in newest_checkpoint(tmp_path).model)
    model = nanobst.load(tmp_path)
    assert (
        has_backward == (key != "bst_backward_encoder") and model.generate("the", max_new_tokens=3)[0].tokens
    )
    with pytest.raises(UserError, match="reverse_AR"):
        model.generate(sampling_mode="reverse_AR")
