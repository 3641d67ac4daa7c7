"""No slip in a model's file wins it a comparison."""

import csv
import random

import numpy as np
import pytest
import torch
from own_models import model_file, rows_file
from plain_sampling import Plain, toy
from runs import TINY, fit

import compare
from nanobst.data.splits import Split, as_batch
from nanobst.errors import UserError
from nanobst.evaluation import referee
from nanobst.training.previews import preview_split
from nanobst.world import World

FLATTERING = """
    class Mine(GPT):
        def measure(self, inputs):
            loss, count = super().measure(inputs)["loss"]
            half = torch.stack([loss / 2, count])
            return {"loss": half, "loss_next_token": half, "accuracy": torch.ones(2)}
"""
EASY_TOKENS = """
    class Mine(GPT):
        def scored(self, batch):
            return batch.scored & (torch.arange(batch.scored.size(1)) % 2 == 1)
"""
READS_AHEAD = """
    class Mine({}):
        def embed(self, tokens):
            return super().embed(tokens.roll(-1, 1))
"""
READS_AHEAD_AFTER_A_D = """
    class Mine(GPT):
        def encode(self, tokens, *given, **keys):
            states = super().encode(tokens, *given, **keys)
            following = F.pad(tokens, (-1, 1), value=self.config.eos_id)[:, -states.size(1) :]
            return states + 99 * self.lm_head.weight[following] * (tokens[:, 1:2, None] == 3).any(1, True)
"""


@pytest.fixture(autouse=True)
def one_counted_answer(monkeypatch):
    monkeypatch.setattr("nanobst.evaluation.answers.COUNTED_ANSWERS", 1)  # counting FLOPs is slow


class Questions(Split):
    """Prompts and answers as ids, each answer ending in an EOS."""

    def __init__(self, pairs, eos):
        self.pairs, self.eos, self.size = pairs, eos, len(pairs)
        self.width = max(len(prompt) + len(answer) for prompt, answer in pairs) + 2

    def rows(self, indices):
        tokens = np.full((len(indices), self.width), self.eos)
        scored = np.zeros((len(indices), self.width - 1), bool)
        for row, (prompt, answer) in enumerate(self.pairs[index] for index in indices):
            tokens[row, 1 : 1 + len(prompt + answer)] = prompt + answer
            scored[row, len(prompt) : len(prompt + answer) + 1] = True
        return as_batch(tokens, scored, scored)


def questions(network, tokenizer, count=14):
    """Every other row holds the model's own answer. Also, that answer for each row."""
    draws, pairs, written = random.Random(0), [], []
    for row in range(count):
        prompt = draws.choices(range(4), k=draws.randint(1, 9))
        tokens, _ = Plain(network, tokenizer, prompt, []).greedy(network.config.block_size - len(prompt))
        written.append([token for token in tokens if token != tokenizer.eos_id])
        pairs.append((prompt, written[-1] if row % 2 and tokenizer.eos_id in tokens else [0, 1, 2, 3]))
    return Questions(pairs, tokenizer.eos_id), written


def score(network, tokenizer, split, **keys):
    world = World(torch.device("cpu"))
    indices = np.arange(split.size)
    return referee.score_rows(network, split, indices, tokenizer, torch.float32, world, "val", **keys)


@pytest.mark.parametrize("keys", [{"seed": 2}, {"use_bst": True, "seed": 2}])
def test_accuracy_is_of_each_rows_greedy_answer(keys, monkeypatch):
    monkeypatch.setattr(referee, "MOST_ROWS_PER_BATCH", 2)
    network, tokenizer = toy("abcd", block_size=20, **keys)
    split, written = questions(network, tokenizer)
    metrics, predictions, _ = score(network, tokenizer, split, predictions=True)
    assert [each.generated for each in predictions] == list(map(tokenizer.decode, written))
    assert [each[:2] for each in predictions] == [tuple(map(tokenizer.decode, p)) for p in split.pairs]
    assert 2 / 14 < metrics["accuracy"] == sum(each.right for each in predictions) / 14
    assert score(network, tokenizer, split) == (metrics, [], [])

    split.check = lambda index, text: index < 9 and text == tokenizer.decode(written[index])
    assert score(network, tokenizer, split).metrics == metrics | {"accuracy": 9 / 14}
    split.check, split.unasked = lambda index, text: index == 0, 6  # six more rows did not fit
    assert score(network, tokenizer, split).metrics["accuracy"] == pytest.approx(1 / 20)
    first, second, _ = preview_split(network.eval(), tokenizer, split, "AR", 0)
    assert first.endswith(f"[{tokenizer.decode(written[0])}] right") and "] wrong, not " in second


def test_answers_that_a_model_read_where_no_check_looked_are_wrong(tmp_path):
    network, tokenizer = toy("abcd", model=model_file(tmp_path, READS_AHEAD_AFTER_A_D), batch_size=8)
    network.use_cache = False
    split = Questions([([0, 1], [2, 3, 1]), *(([3, n], [n, 2, 1]) for n in range(4))], tokenizer.eos_id)
    inputs = network.plan(split.rows(np.arange(5)), np.arange(5))
    assert network.measure(inputs)["accuracy"].tolist() == [4, 5]
    metrics = score(network, tokenizer, split).metrics
    assert metrics["accuracy"] == 0 and "self_reported" not in metrics


@pytest.mark.parametrize("model", ["gpt", "nextlat", "mtp"])
def test_a_model_that_measures_as_a_gpt_reads_each_batch_once(model):
    network, tokenizer = toy("abcd", model=model, batch_size=3)
    split, rows = Questions([([0, 1], [2, 3, 1, 0, 0, 2])] * 6, tokenizer.eos_id), []
    network.encoder.register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
    assert list(score(network, tokenizer, split).metrics) == ["loss", "accuracy", "bits_per_byte"]
    assert rows.count(3) == 2


def test_a_diverged_model_scores_nothing_and_a_signal_is_heard():
    network, tokenizer = toy("abcd", block_size=20, batch_size=2)
    split, _ = questions(network, tokenizer, 6)
    split.check, polls = lambda index, text: True, iter([False, True])
    with pytest.raises(referee.Stopped):
        score(network, tokenizer, split, should_stop=lambda: next(polls))
    assert network.training
    network.lm_head.weight.data[0] = torch.nan
    assert score(network, tokenizer, split).metrics["accuracy"] == 0


@pytest.mark.parametrize("has_answers", [False, True])
@pytest.mark.mostly_slow
def test_the_same_weights_get_the_scores_of_a_plain_gpt(tmp_path, stories, has_answers):
    data = rows_file(tmp_path, longest=3) if has_answers else stories
    plain = fit(tmp_path / "plain", data, max_iters=60, lr_decay_iters=60, eval_interval=0)
    for source in FLATTERING, EASY_TOKENS:
        keys = dict(init_from=str(tmp_path / "plain"), model=model_file(tmp_path, source), eval_only=True)
        own = fit(tmp_path / "own", data, **keys)
        assert own["val_loss"] != pytest.approx(plain["val_loss"])
        assert own["val_loss_next_token"] == pytest.approx(plain["val_loss"])
        assert own["val_bits_per_byte"] == pytest.approx(plain["val_bits_per_byte"])
        assert own.get("val_accuracy") == plain.get("val_accuracy") != 1


@pytest.mark.parametrize("base, has_answers", [("GPT", True), ("BST", False)])
@pytest.mark.mostly_slow
def test_a_model_that_reads_ahead_gets_no_score_and_no_verdict(
    tmp_path, stories, runs_in_process, capsys, monkeypatch, base, has_answers
):
    monkeypatch.setattr(compare, "can_draw", lambda: False)
    keys = TINY | dict(dataset=str(rows_file(tmp_path, longest=5) if has_answers else stories), max_iters=2)
    arms = {"GPT": {}, "Peek": {"model": model_file(tmp_path, READS_AHEAD.format(base))}}
    (plan := tmp_path / "plan.py").write_text(f"keys = {keys!r}\narms = {arms!r}\nseeds = [0, 1]\n")
    compare.main([f"--experiment={plan}", f"--out_dir={tmp_path / 'out'}", "--jobs=1"])
    cause = "no verdict against GPT, since Peek reads ahead"
    assert cause in capsys.readouterr().out and cause in (tmp_path / "out/results.md").read_text()
    with open(tmp_path / "out/summary.csv", newline="") as file:
        gpt, peek = csv.DictReader(file)
    assert gpt["metric"] == ("val_accuracy" if has_answers else "val_loss") and gpt["mean"]
    assert (peek["verdict"], peek["mean"], peek["diverged"]) == ("no verdict", "", "0")


def test_a_models_defaults_cannot_choose_the_tokens_that_are_scored(tmp_path, stories):
    source = "class Mine(GPT):\n    default_keys = classmethod(lambda cls, given: {'context_length': 8})"
    with pytest.raises(UserError, match="default_keys sets context_length"):
        fit(tmp_path / "run", stories, model=model_file(tmp_path, source))
