"""Each example of examples/ that uses an interface, as a whole."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from own_models import model_file, rows_file
from runs import EXAMPLES, ROOT, At, assert_same_run, column, finish, fit, keys_for, start
from small_models import make

import convert
import evaluate
import nanobst
import sample
from nanobst.batch import Batch, named_losses
from nanobst.checkpoint.run_folder import newest_checkpoint
from nanobst.errors import UserError

CASES = dict(EXAMPLES)
CASES["looped bst"] = EXAMPLES["looped"] | {"model": "bst"}
CASES["looped nextlat"] = EXAMPLES["looped"] | {"model": "nextlat"}
CASES["recurrent joint_bst"] = EXAMPLES["recurrent"] | {"model": "joint_bst"}
CASES["speedrun ema_teacher"] = EXAMPLES["ema_teacher"] | {"arch": "speedrun"}
PROMPTED = {name: str(ROOT / f"examples/{name}.py") for name in ("pause", "latent_thoughts")}


def trained_log_prob(network, ids, first):
    """Of ids[first:], as the training pass gives it."""
    scored = torch.arange(1, len(ids))[None] >= first
    inputs = network.plan(Batch(torch.tensor([ids]), scored), np.zeros(1, np.uint64))
    if network.reads_both_ways:
        sums = network.measure(inputs)
        return -sums.get("loss_next_token", sums["loss"])[0].item()
    losses = named_losses(network.train()(inputs))
    network.eval()
    return -losses.get("next_token", losses["loss"]).item()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.mostly_slow
def test_it_resumes_bit_for_bit_and_samples_what_it_trained(tmp_path, stories, name):
    keys = CASES[name] | dict(optimizer="muon", max_iters=6, eval_interval=3, eval_iters=1)
    fit(tmp_path / "straight", stories, **keys, dropout=0.1)
    fit(tmp_path / "broken", stories, **keys | {"max_iters": 3}, dropout=0.1)
    fit(tmp_path / "broken", stories, **keys, init_from="resume")
    assert_same_run(tmp_path / "broken", tmp_path / "straight")

    fit(tmp_path / "run", stories, **keys, save_best_checkpoint=False)
    model, logits = nanobst.load(tmp_path / "run", **CASES[name]), []
    with model.network.lm_head.register_forward_hook(lambda _, given, out: logits.append(out)):
        [written] = model.generate("the c", length=8, temperature=1)
    prompt = model.tokenizer.encode_prompt("the c")
    trained = trained_log_prob(model.network, prompt + written.tokens, len(prompt))
    assert -F.cross_entropy(
        torch.cat(logits), torch.tensor(written.tokens), reduction="sum"
    ) == pytest.approx(trained, abs=1e-4)
    if name == "teacherless":
        assert len(logits) == 1  # the whole answer in one pass
    else:
        assert model.score(written.generated, "the c").sum().item() == pytest.approx(trained, abs=1e-4)
        assert model.network.checked["cache"]


@pytest.mark.slow
def test_each_follows_one_curve_on_two_fsdp_ranks_and_resumes_there(tmp_path, stories):
    rows, split = (
        rows_file(tmp_path, longest=7),
        dict(batch_size=2, gradient_accumulation_steps=3, max_iters=4),
    )
    cases = {
        name: (stories, CASES[name] | split)
        for name in ("registers", "ema_teacher", "lora", "looped bst", "recurrent")
    }
    cases["teacherless"] = rows, CASES["teacherless"] | split
    cases["latent_thoughts"] = rows, {"model": PROMPTED["latent_thoughts"]} | split
    runs = []
    for number, (name, (data, keys)) in enumerate(cases.items()):
        keys = keys | dict(
            parallel="fsdp", reshard=bool(number % 2), checkpoint_format=("single", "sharded")[number >= 3]
        )
        runs.append(keys_for(tmp_path / "two" / name, data, **keys))
        runs.append(keys_for(tmp_path / "broken" / name, data, **keys | {"max_iters": 2}))
        runs.append(keys_for(tmp_path / "broken" / name, data, **keys, init_from="resume"))
    finish(start("tests/many_runs.py", json.dumps(runs), ranks=2))
    for name, (data, keys) in cases.items():
        fit(tmp_path / name, data, **keys)
        assert_same_run(tmp_path / "broken" / name, tmp_path / "two" / name)
        for metric in "train_loss", "grad_norm", "val_loss", "val_accuracy":
            assert column(tmp_path / "two" / name, metric) == pytest.approx(
                column(tmp_path / name, metric), abs=1e-4
            )
        assert column(tmp_path / "two" / name, "flops") == column(tmp_path / name, "flops")
        ours, theirs = (newest_checkpoint(folder / name).model for folder in (tmp_path, tmp_path / "two"))
        torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


def test_the_teacher_starts_from_the_pretrained_encoder_and_follows_it(tmp_path, stories):
    fit(tmp_path / "gpt", stories, max_iters=3)
    name, seen = "blocks.1.mlp.up.weight", {}
    note = At([1, 2], lambda step, model, **_: seen.update({step: model.encoder.get_parameter(name).clone()}))
    keys = dict(
        init_from=str(tmp_path / "gpt"), max_iters=2, file_keys={"teacher_decay": 0.5}, callbacks=[note]
    )
    fit(tmp_path / "ema", stories, **EXAMPLES["ema_teacher"], **keys)
    expected = newest_checkpoint(tmp_path / "gpt").model[f"encoder.{name}"] / 4 + seen[1] / 4 + seen[2] / 2
    torch.testing.assert_close(newest_checkpoint(tmp_path / "ema").model[f"teacher.{name}"], expected)


def test_lora_starts_as_its_gpt_trains_only_adapters_and_is_exported_merged(tmp_path, stories):
    transformers, lora = pytest.importorskip("transformers"), EXAMPLES["lora"]
    before = fit(tmp_path / "gpt", stories, arch="gpt2", bias=True)
    fit(tmp_path / "lora", stories, init_from=str(tmp_path / "gpt"), **lora)
    losses = column(tmp_path / "lora", "val_loss")
    assert losses[0] == before["val_loss"] > losses[10]
    base, tuned = (newest_checkpoint(tmp_path / name).model for name in ("gpt", "lora"))
    torch.testing.assert_close(
        {n.replace(".base.", "."): x for n, x in tuned.items() if n.replace(".base.", ".") in base}, base
    )

    convert.main([str(tmp_path / "lora"), f"--model={lora['model']}", "--to=hf", f"--out={tmp_path / 'hf'}"])
    ids, theirs = (
        torch.tensor([[3, 1, 4, 1, 5]]),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"),
    )
    ours, plain = nanobst.load(tmp_path / "lora", **lora).network, nanobst.load(tmp_path / "gpt").network
    torch.testing.assert_close(theirs(ids).logits, ours.predict(ours.encode(ids)), atol=1e-4, rtol=0)
    assert (theirs(ids).logits - plain.predict(plain.encode(ids))).abs().max() > 0.01


@pytest.mark.parametrize("has_check", [False, True])
@pytest.mark.slow
def test_teacherless_has_one_accuracy_in_validation_evaluation_and_sampling(tmp_path, capsys, has_check):
    task, own = tmp_path / "task.py", f"--model={EXAMPLES['teacherless']['model']}"
    task.write_text(
        "HELD_OUT_ROWS = 40\n"
        "def example(rng):\n    word = ''.join(rng.choices('abcd', k=5))\n    return word + '=', word[-2:]\n"
        + "def check(prompt, answer):\n    return answer == prompt[-3:-1]\n"
        * has_check
    )
    keys = dict(
        max_iters=40, lr_decay_iters=40, batch_size=16, eval_iters=0, eval_interval=0, print_samples=True
    )
    accuracy = fit(tmp_path / "run", task, **EXAMPLES["teacherless"], **keys)["val_accuracy"]
    assert 0.1 < accuracy < 1
    arguments = [f"--checkpoint={tmp_path / 'run'}", own, "--device=cpu"]
    scoring = [*arguments, f"--dataset={task}"]
    assert evaluate.main(scoring)["accuracy"] == accuracy
    assert evaluate.main([*scoring, f"--predictions={tmp_path / 'p.jsonl'}"])["accuracy"] == accuracy

    rows = [json.loads(line) for line in (tmp_path / "p.jsonl").read_text().splitlines()]
    (tmp_path / "prompts.txt").write_text("".join(row["prompt"] + "\n" for row in rows))
    capsys.readouterr()
    sample.main([*arguments, f"--prompts={tmp_path / 'prompts.txt'}", "--temperature=0", "--json"])
    samples = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(each["generated"], each["score"]) for each in samples] == [
        (row["generated"], None) for row in rows
    ]
    with pytest.raises(UserError, match="generate_batch"):
        convert.main([str(tmp_path / "run"), own, "--to=llama2c", f"--out={tmp_path / 'c'}"])


def test_an_architecture_is_run_only_if_named_and_its_keys_can_be_set_when_sampling(
    tmp_path, stories, capsys
):
    arch = EXAMPLES["looped"]["arch"]
    fit(tmp_path / "run", stories, arch=arch, file_keys={"loops": 3}, max_iters=2)
    for use in (
        lambda: nanobst.load(tmp_path / "run"),
        lambda: fit(tmp_path / "run", stories, init_from="resume"),
    ):
        with pytest.raises(UserError, match=f"--arch={arch}"):
            use()
    with pytest.raises(UserError, match="other logits"):
        convert.main([str(tmp_path / "run"), f"--arch={arch}", "--to=llama2c", f"--out={tmp_path / 'c'}"])
    model, keys = nanobst.load(tmp_path / "run", arch=arch), dict(length=3, temperature=0)
    once, thrice, usual = (
        model.generate("the", **keys, **own)[0].score for own in ({"loops": 1}, {"loops": 3}, {})
    )
    assert once != thrice == usual
    capsys.readouterr()
    sample.main(
        [
            f"--out_dir={tmp_path / 'run'}",
            f"--arch={arch}",
            *["--loops=1", "--start=the", "--length=3", "--temperature=0", "--json"],
        ]
    )
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(once, abs=1e-5)


def test_a_bst_starts_from_a_gpt_on_the_same_architecture(tmp_path, stories):
    keys = EXAMPLES["recurrent"] | dict(max_iters=2)
    before = fit(tmp_path / "gpt", stories, **keys)["val_loss"]
    fit(tmp_path / "bst", stories, **keys, model="bst", init_from=str(tmp_path / "gpt"))
    assert column(tmp_path / "bst", "val_loss_next_token")[0] == pytest.approx(before, abs=1e-5)


@pytest.mark.parametrize("arch", ["looped", "recurrent"])
@pytest.mark.mostly_slow
def test_searches_and_drafts_with_the_cache_equal_those_without(tmp_path, stories, arch):
    own = dict(
        model="mtp", file_keys=dict(mtp_heads="sequential", mtp_horizon=2), init_std=0.3, token_shift=True
    )
    fit(tmp_path, stories, **EXAMPLES[arch], **own, max_iters=1)
    cached, plain = (nanobst.load(tmp_path, **EXAMPLES[arch]) for _ in range(2))
    plain.network.checked["cache"] = False
    prompts, keys = ["the", "a cat sat"], dict(temperature=0, max_new_tokens=12, min_new_tokens=12)
    for more in {}, dict(sampling_mode="beam", rollout_count=9, rollout_batch_size=4), dict(draft_tokens=2):
        ours, theirs = (
            [s.tokens for s in model.generate(prompts, **keys, **more)] for model in (cached, plain)
        )
        assert ours == theirs


@pytest.mark.parametrize("arch", ["llama", "speedrun"])
@pytest.mark.parametrize("name", PROMPTED)
@pytest.mark.mostly_slow(3)
def test_tokens_added_to_a_prompt_are_there_in_training_and_in_sampling(tmp_path, stories, name, arch):
    own = dict(model=PROMPTED[name], arch=arch)
    final = fit(tmp_path / "run", rows_file(tmp_path, longest=7), **own, init_std=0.3, token_shift=True)
    assert "val_accuracy" in final and "val_self_reported" not in final
    model = nanobst.load(tmp_path / "run", model=PROMPTED[name])
    network, [written] = model.network, model.generate("abc=", length=5, temperature=1)
    prompt = model.tokenizer.encode_prompt("abc=")
    is_answer = torch.arange(1, len(prompt) + 5)[None] >= len(prompt)
    batch = Batch(torch.tensor([prompt + written.tokens]), is_answer, is_answer)
    longer = network.with_longer_prompts(batch)
    assert longer.tokens[0].tolist() == prompt + network.after_prompt(prompt) + written.tokens
    with_them, without = (-network(network.plan(each, np.zeros(1))).item() for each in (longer, batch))
    assert written.score == pytest.approx(with_them, abs=1e-3) and abs(with_them - without) > 0.01
    with pytest.raises(UserError, match="running text"):
        fit(tmp_path / "text", stories, **own)


def test_a_latent_thought_reads_the_state_before_it():
    model = make(model=PROMPTED["latent_thoughts"], file_keys={"thoughts": 2})
    tokens = torch.tensor([[3, 4, 11, 11, 5]])
    x = model.embed(tokens.clamp(max=10)).detach()
    for slot in 2, 3:
        x[:, slot] = model.feedback(
            model.encoder(x[:, :slot], torch.arange(slot)[None], False)[:, -1]
        ).detach()
    torch.testing.assert_close(model.encode(tokens), model.encoder(x, torch.arange(5)[None], False))


@pytest.mark.parametrize("base", ["BST", "JointBST", "NextLat", "MTP"])
@pytest.mark.mostly_slow
def test_unscored_ids_of_a_models_own_pass_through_every_loss(tmp_path, base):
    source = f"""
        from model_joint_bst import JointBST
        from model_mtp import MTP
        from model_nextlat import NextLat

        class Mine({base}):
            def after_prompt(self, prompt): return [self.config.vocab_size] * 2
            def embed(self, tokens): return super().embed(tokens % self.config.vocab_size)
    """
    keys = dict(
        model=model_file(tmp_path, source), bst_single_gap_prediction_mode="next_token", block_size=20
    )
    final = fit(tmp_path / "run", rows_file(tmp_path, longest=7), **keys, max_iters=2)
    assert final["train_loss"] < 10 and final["val_bits_per_byte"] < 10 and "val_accuracy" in final
