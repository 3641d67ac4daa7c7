"""Accuracy from a split's own check, on greedy answers."""

import random

import numpy as np
import pytest
import torch
from plain_sampling import Plain, toy

from nanobst.data.splits import Split, as_batch
from nanobst.evaluation import answers
from nanobst.evaluation.scoring import Stopped, evaluate, score_rows
from nanobst.training.previews import preview_split
from nanobst.world import World

CPU = World(torch.device("cpu"))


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


@pytest.mark.parametrize("keys", [{"seed": 2}, {"use_bst": True, "seed": 2}])
@pytest.mark.mostly_slow
def test_the_check_judges_each_rows_greedy_answer(keys, monkeypatch):
    monkeypatch.setattr(answers, "MOST_ROWS_PER_BATCH", 5)
    network, tokenizer = toy("abcd", block_size=20, **keys)
    split, written = questions(network, tokenizer)
    exact = score_rows(network, split, np.arange(14), tokenizer, torch.float32, CPU, "val", predictions=True)
    assert [each.generated for each in exact.predictions] == list(map(tokenizer.decode, written))
    assert [each[:2] for each in exact.predictions] == [tuple(map(tokenizer.decode, p)) for p in split.pairs]
    assert 0 < exact.metrics["accuracy"] == sum(each.right for each in exact.predictions) / 14

    split.check = lambda index, text: index < 9 and text == tokenizer.decode(written[index])
    metrics = evaluate(network, split, 0, tokenizer, torch.float32, CPU, "val")
    assert (metrics["val_accuracy"], metrics["val_loss"]) == (9 / 14, exact.metrics["loss"])
    split.check = lambda index, text: index == 0
    first, second, _ = preview_split(network, tokenizer, split, "AR", 0)
    assert first.endswith(f"[{tokenizer.decode(written[0])}] right") and "] wrong, not " in second


def test_a_diverged_model_scores_nothing_and_a_signal_is_heard():
    network, tokenizer = toy("abcd", block_size=20, batch_size=2)
    split, _ = questions(network, tokenizer, 6)
    split.check, polls = lambda index, text: True, iter([False, True])
    with pytest.raises(Stopped):
        evaluate(network, split, 0, tokenizer, torch.float32, CPU, "val", lambda: next(polls))
    assert network.training
    network.lm_head.weight.data[0] = torch.nan
    assert evaluate(network, split, 0, tokenizer, torch.float32, CPU, "val")["val_accuracy"] == 0
