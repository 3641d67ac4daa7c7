"""Trimming a forward pass to its own longest row changes its cost and nothing else."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from data_helpers import json_lines, load, own_cache, write  # noqa: F401

from nanobst.config import Config
from nanobst.data.feed import batches, plan_batch
from nanobst.models import build_model
from nanobst.randomness import row_seeds

LENGTHS = [0, 1, 2, 3, 5, 7, 8, 9, 15, 16, 30, 70]


def rows(n):
    return {"prompt": "p" * (n // 2 + 1), "completion": "ab" * n}


def chats(n):
    turns = [("user", "p"), ("assistant", "ab" * n)] * (1 + (n < 5))
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def step(model, split, ranks, device, **keys):
    """The summed loss of all rows, the pairs drawn for them, and each pass's T."""
    model.config = replace(model.config, **keys)
    loss, pairs, widths = 0.0, 0, []
    for rank in range(ranks):
        for _, inputs in batches(
            np.arange(split.size),
            split.rows,
            model,
            5,
            SimpleNamespace(size=ranks, rank=rank, device=torch.device(device)),
        ):
            loss, pairs = loss + model(inputs).item(), pairs + inputs.tallies.get("avg_sampled_pairs", 0)
            widths.append(inputs.scored.size(1))
    return loss, pairs, widths


@pytest.mark.parametrize(
    "make, keys",
    [
        (rows, {}),
        (rows, {"context_length": 20}),
        (chats, {}),
        (rows, {"use_bst": True, "bst_pairs_per_token": 0}),
        (rows, {"use_bst": True, "bst_pairs_per_token": 20, "context_length": 20}),
        (rows, {"use_bst": True, "bst_pair_subsample_rate": 0.3}),
        (chats, {"use_bst": True, "bst_pairs_per_token": 2}),
    ],
)
@torch.no_grad()
def test_losses_and_pairs_are_those_of_whole_rows_on_any_ranks(make, keys, tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines(map(make, LENGTHS)))
    data = load(path, val_dataset=path, block_size=200)
    shape = dict(n_layer=1, n_head=2, n_embd=8, block_size=200, init_std=0.5, compile=False)
    vocabulary = dict(vocab_size=data.tokenizer.vocab_size, eos_id=data.tokenizer.eos_id)
    model, full = build_model(Config(**shape, **vocabulary, **keys, **data.required)), data.train.width - 1
    numbers = np.arange(data.train.size)
    _, whole = plan_batch(model, data.train.rows(numbers), row_seeds(5, numbers))
    loss, pairs = model(whole).item(), whole.tallies.get("avg_sampled_pairs", 0)
    assert whole.scored.size(1) == full
    for ranks, batch_size in (1, 1), (2, 2), (5, 1):
        widths = {}
        for device in "cpu", "cuda":  # which only says how to cut the rows
            *found, widths[device] = step(model, data.train, ranks, device, batch_size=batch_size)
            assert found == [pytest.approx(loss, rel=1e-5), pairs]
            assert min(widths[device]) > keys.get("context_length", 0)
        assert {full} < set(widths["cuda"]) <= {16, 32, 64, 128, full} and min(widths["cuda"]) <= 64
        assert sum(widths["cpu"]) < sum(widths["cuda"])
