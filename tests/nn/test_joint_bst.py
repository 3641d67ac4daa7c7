"""The joint BST. The tests that every model shares stand with the others'."""

import numpy as np
import plain_models
import pytest
import torch
import torch.nn.functional as F
from runs import fit
from small_models import loss_and_gradients, make, our_loss, random_batch
from test_models import FLAVOURS

import convert
import nanobst
from nanobst.checkpoint.run_folder import newest_checkpoint
from nanobst.errors import UserError
from nanobst.nn.pairs import choose_spans


def plain_pair_loss(model, batch):
    """Every pair whose suffix starts in the span, with the suffix cut at the span's end and encoded by itself."""
    first, eos, means = model.config.context_length, model.config.eos_id, []
    spans = choose_spans(
        batch.scored[:, first:].numpy(), np.arange(len(batch.tokens)), model.encoder_context(True)
    )
    for row, scored, start, end in zip(
        batch.tokens.tolist(), batch.scored.tolist(), first + spans.start, first + spans.end, strict=True
    ):
        losses = []
        for i, j, *targets in plain_models.all_pairs(row, scored, model.config):
            if None not in (i, j) and start < j <= end:
                f = plain_models.forward_state(model, row, i)
                b = plain_models.backward_state(model, row[: end + 1], j)
                both = F.cross_entropy(
                    model.lm_head(model.head(f, b)), torch.tensor(targets), reduction="none"
                )
                losses += both[1:] if row[j] == eos else both  # with no goal, the next token is the GPT's
        means += [torch.stack(losses).mean()] if losses else []
    return torch.stack(means).mean()


@pytest.mark.parametrize(
    "span, keys",
    [
        (5, FLAVOURS[0]),
        (10, FLAVOURS[1]),
        (4, FLAVOURS[3]),
        (6, dict(context_length=3, bst_head_norm=False)),
    ],
)
@pytest.mark.mostly_slow(2)
def test_loss_and_gradients_equal_the_plain_version(span, keys):
    own = dict(joint_weight=0.3, joint_span=span)
    model, batch = make(model="joint_bst", bst_pairs_per_token=0, file_keys=own, **keys), random_batch(1)
    plain = plain_models.next_token_loss(model, batch) + 0.3 * plain_pair_loss(model, batch)
    ours = loss_and_gradients(model, our_loss(model, batch)["loss"])
    torch.testing.assert_close(ours, loss_and_gradients(model, plain), atol=3e-5, rtol=1e-4)
    assert model.checked == {"fused tokens": True, "fused pairs": True}


def test_a_span_is_a_whole_short_answer_or_any_part_of_a_long_one():
    scored = np.zeros((3, 40), bool)
    scored[0, 30:35] = scored[1, 10:13] = True
    start, end, width = choose_spans(scored, np.arange(3), 16)
    assert (start[:2].tolist(), (end - start).tolist(), width) == ([30, 10], [5, 3, 0], 8)
    assert choose_spans(scored[:1, :35], np.arange(1), 16).width == 5  # an unpadded row stays unpadded

    start, end, width = choose_spans(np.tile(np.arange(40) >= 8, (2000, 1)), np.arange(2000), 8)
    assert width == 8 and set(end - start) == {8} and set(start) == set(range(8, 33))
    seen = np.array([((start < j) & (j <= end)).mean() for j in range(9, 41)])
    assert seen.min() > 0.125 and seen.max() < 0.42  # a quarter on average


def test_a_compiled_model_meets_few_widths_of_span_and_has_the_same_loss():
    plain, compiled = (make(model="joint_bst", compile=on) for on in (False, True))
    widths = {plain: set(), compiled: set()}
    for prompt in range(9):
        batch = random_batch(0, eos_rate=0)
        batch.scored[:] = torch.arange(10) >= prompt
        plans = {model: model.plan(batch, np.arange(4)) for model in widths}
        for model, inputs in plans.items():
            widths[model].add(inputs.span.size(1))
        torch.testing.assert_close(*map(plain, plans.values()))
    assert widths == {plain: set(range(2, 11)), compiled: {2, 4, 8, 10}}


def test_a_batch_without_pairs_gives_every_weight_a_gradient():
    """DDP and FSDP wait for all of them."""
    model, batch = make(model="joint_bst", bst_told_gaps=3), random_batch(0)
    batch.scored[:] = False
    loss, gradients = loss_and_gradients(model, model(model.plan(batch, np.arange(4)))["loss"])
    assert loss == 0 and not any(gradient.any() for gradient in gradients)


@pytest.mark.slow
def test_its_defaults_follow_the_data_and_give_way_to_the_users(tmp_path, stories):
    def chosen(name, data, **keys):
        fit(tmp_path / name, data, model="joint_bst", max_iters=0, eval_iters=1, **keys)
        config = newest_checkpoint(tmp_path / name).config
        return (
            config.bst_backward_layers,
            config.bst_head_width,
            config.bst_told_gaps,
            config.bst_near_pair_share,
        )

    assert chosen("text", stories) == (1, 16, 64, 1)
    assert chosen("graphs", "stargraph") == (1, 16, 64, 0)
    assert chosen("near", stories, bst_near_pair_share=0.5) == (1, 16, 64, 0.5)
    assert chosen("own", stories, bst_backward_layers=0, bst_told_gaps=0) == (0, 16, 0, 0)
    with pytest.raises(UserError, match="drop bst_backward_encoder=False"):
        make(model="joint_bst", bst_backward_encoder=False)


def test_it_writes_as_its_gpt_and_reads_only_a_span_of_a_goal(tmp_path, stories, capsys):
    fit(
        tmp_path / "run",
        stories,
        model="joint_bst",
        file_keys={"joint_span": 4},
        init_std=0.3,
        eval_interval=0,
    )
    convert.main([str(tmp_path / "run"), "--to=hf", f"--out={tmp_path / 'hf'}"])
    joint, gpt = nanobst.load(tmp_path / "run"), nanobst.load(f"hf:{tmp_path / 'hf'}")
    assert joint.generate("the", length=9)[0].tokens == gpt.generate("the", length=9)[0].tokens
    torch.testing.assert_close(joint.score(" cat", "the"), gpt.score(" cat", "the"))

    capsys.readouterr()
    near, far, other = (joint.score(" cat", "the", goal=goal) for goal in (" sat on", " sat at", " cat on"))
    assert torch.equal(near, far) and not torch.equal(near, other)
    assert "(4 for a goal" in capsys.readouterr().err
