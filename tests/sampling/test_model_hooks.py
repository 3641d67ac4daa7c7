"""Models that add tokens after a prompt, and models that sample while they train."""

import numpy as np
import pytest
import torch
from own_models import model_file, rows_file
from plain_sampling import Plain, toy
from runs import ROOT, column, finish, fit, flags, start

import nanobst
from nanobst import check
from nanobst.errors import UserError
from nanobst.training import flops

PAUSES = """
    from model_nextlat import Keys, NextLat

    class Mine({}):
        def after_prompt(self, prompt):
            return [self.config.vocab_size] * 2

        def embed(self, tokens):
            is_pause = tokens == self.config.vocab_size
            return super().embed(tokens.masked_fill(is_pause, 0)) * (1 - 3 * is_pause[..., None])
"""
REINFORCE = """
    import nanobst

    class Mine(GPT):
        def forward(self, inputs, scale=1.0):
            seed = int(torch.randint(2**62, ()))
            samples = nanobst.Model(self, self.tokenizer).generate("ab=", "", 16, length=1, temperature=1, seed=seed)
            rewards = torch.tensor([float(sample.generated == "f") for sample in samples])
            logits = self.predict(self.encode(torch.tensor([self.tokenizer.encode_prompt("ab=")]))[0, -1])
            log_probs = logits.float().log_softmax(-1)[[sample.tokens[0] for sample in samples]]
            loss = -((rewards - rewards.mean()) * log_probs).mean()
            return {"loss": loss * inputs.count * scale, "reward": rewards.mean() * inputs.count * scale}
"""


@pytest.mark.parametrize(
    "base, keys, goal, asked",
    [
        ("GPT", {}, "", {"sampling_mode": "beam", "rollout_count": 1}),
        ("GPT", {"gpt_mode": "fim"}, "hi", {}),
        ("BST", {}, "hi", {"sampling_mode": "goal_cond_plan", "rollout_count": 1}),
        ("NextLat", {}, "", {"draft_tokens": 2}),
    ],
)
def test_tokens_added_to_a_prompt_are_read_in_every_rightward_mode(tmp_path, base, keys, goal, asked):
    network, tokenizer = toy(model=model_file(tmp_path, PAUSES.format(base)), **keys)
    model, prompt = nanobst.Model(network, tokenizer), [0, 1, *[tokenizer.vocab_size] * 2]
    plain = Plain(network, tokenizer, prompt, tokenizer.encode(goal), length=(5,))
    tokens, total = plain.greedy(5)
    [sample] = model.generate("ab", goal, length=5, temperature=0, **asked)
    assert sample.tokens == tokens and sample.text == "ab" + tokenizer.decode(tokens) + goal
    assert model.score(sample.generated, "ab", goal).sum().item() == pytest.approx(total, abs=1e-4)
    if base == "BST":
        with pytest.raises(UserError, match="only rightward"):
            model.generate("ab", goal, sampling_mode="reverse_AR")


def test_a_request_holds_the_added_tokens(tmp_path):
    network, tokenizer = toy(model=model_file(tmp_path, PAUSES.format("GPT")))
    network.generate_batch = lambda requests: [[len(request.prompt)] for request in requests]
    assert nanobst.Model(network, tokenizer).generate("abc")[0].tokens == [3 + 2]


@pytest.mark.parametrize("name", ["pause", "latent_thoughts"])
@pytest.mark.mostly_slow
def test_the_referee_scores_the_longer_prompts_as_the_sampler_reads_them(tmp_path, name, monkeypatch):
    monkeypatch.setattr("nanobst.evaluation.answers.COUNTED_ANSWERS", 1)  # counting FLOPs is slow
    path, rows = str(ROOT / f"examples/{name}.py"), tmp_path / "rows.jsonl"
    rows.write_text("".join(f'{{"prompt": "{n}=", "completion": "{n % 10}"}}\n' for n in range(200)))
    keys = dict(val_dataset=str(tmp_path / "val.jsonl"), eval_iters=0, eval_interval=0, batch_size=16)
    (tmp_path / "val.jsonl").write_text("".join(rows.read_text().splitlines(keepends=True)[::11]))
    final = fit(tmp_path / "run", rows, model=path, max_iters=30, lr_decay_iters=30, **keys)
    model, numbers = nanobst.load(tmp_path / "run" / "latest_ckpt", model=path), range(0, 200, 11)
    scores = model.score([f"{n % 10}<|endoftext|>" for n in numbers], [f"{n}=" for n in numbers])
    assert final["val_loss"] == pytest.approx(-torch.cat(scores).mean().item(), abs=1e-4)
    written = model.generate([f"{n}=" for n in numbers], temperature=0, max_new_tokens=3)
    right = [sample.generated == str(n % 10) for n, sample in zip(numbers, written, strict=True)]
    assert 0 < final["val_accuracy"] == pytest.approx(sum(right) / len(right))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sampling_inside_a_step_changes_nothing_of_it(dtype):
    def step(samples):
        network, tokenizer = toy(dropout=0.3)
        torch.manual_seed(0)
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            expected = Plain(network, tokenizer, [0, 1], []).greedy(4)[0]
            torch.clear_autocast_cache()
            network.train()
            if samples:
                model = nanobst.Model(network, tokenizer)
                assert model.generate("ab", temperature=0, max_new_tokens=4)[0].tokens == expected
                assert list(model.stream("ab", temperature=0, max_new_tokens=4))[-1].tokens == expected
                assert network.checked["cache"] and not model.score("cd", "ab").requires_grad
            network.predict(network.encode(torch.tensor([[0, 1, 2]]))).float().square().sum().backward()
        return [p.grad for p in network.parameters()]

    torch.testing.assert_close(step(True), step(False), rtol=0, atol=0)


def test_the_flops_of_a_step_include_its_samples_and_not_the_first_checks(tmp_path):
    network, network.tokenizer = toy("abcdef=", model=model_file(tmp_path, REINFORCE))
    inputs = network.plan(check.made_up_row(network), np.arange(1))
    first, second = (flops.count(network.train(), inputs) for _ in range(2))
    plain = toy("abcdef=")[0]
    own_pass = flops.count(plain, plain.plan(check.made_up_row(plain).cut(4), np.arange(1)))
    assert first == second > 1.2 * own_pass


def test_a_model_learns_from_its_own_samples(tmp_path):
    keys = dict(model=model_file(tmp_path, REINFORCE), max_iters=20, log_interval=1, eval_interval=0)
    fit(tmp_path / "run", rows_file(tmp_path, longest=3), **keys)
    first, *_, last = column(tmp_path / "run", "train_reward").values()
    assert first < 0.4 and last > 0.8


@pytest.mark.slow
def test_ranks_sample_inside_a_step_unless_they_are_sharded(tmp_path):
    rows = rows_file(tmp_path, longest=3)
    keys = dict(model=model_file(tmp_path, REINFORCE), max_iters=20, log_interval=1, eval_interval=0)
    finish(start("train.py", *flags(tmp_path / "run", rows, parallel="ddp", **keys), ranks=2))
    assert column(tmp_path / "run", "train_reward")[20] > 0.8
    network, tokenizer = toy()
    network.reshard = None  # as fully_shard marks a module
    with pytest.raises(UserError, match="parallel=ddp"):
        nanobst.Model(network, tokenizer)
