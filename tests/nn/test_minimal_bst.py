"""examples/minimal_bst.py is model_bst.py's model, on real star graphs."""

import ast
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from examples import minimal_bst as minimal
from nanobst.batch import Batch
from nanobst.config import Config
from nanobst.models import build_model
from nanobst.tasks.stargraph import STAR_GRAPH_DEFAULTS


def full_name(name):
    for ours, theirs in [(".qkv", ".attn.qkv"), (".out", ".attn.out"), ("head_norm", "head.norm")]:
        name = name.replace(ours, theirs)
    return name


@pytest.mark.parametrize("distance", [2, 4])
def test_its_loss_and_gradients_are_model_bsts(distance):
    torch.manual_seed(0)
    small, tokens = minimal.BST(), minimal.star_graphs(5, distance)
    for weight in small.parameters():  # so that every part matters
        weight.data += 0.1 * torch.randn_like(weight)
    shape = dict(n_layer=5, n_head=2, n_embd=64, mlp_width=64, bst_backward_layers=1, bst_head_width=128)
    data = dict(
        vocab_size=minimal.EOS + 1, eos_id=minimal.EOS, block_size=40, context_length=minimal.PROMPT - 1
    )
    full = build_model(
        Config(
            model="bst",
            qk_norm=True,
            token_shift=True,
            rope_base=1e20,
            compile=False,
            **shape | data | STAR_GRAPH_DEFAULTS,
        )
    )
    full.load_state_dict({full_name(name): weight for name, weight in small.state_dict().items()})
    inputs = full.plan(Batch(tokens, torch.ones_like(tokens[:, 1:], dtype=torch.bool)), np.arange(5))
    losses = small.loss(tokens), full(inputs, 1 / inputs.count)
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    for name, weight in small.named_parameters():
        torch.testing.assert_close(
            weight.grad, full.get_parameter(full_name(name)).grad, atol=1e-4, rtol=1e-3
        )


@pytest.mark.parametrize("distance", [2, 4])
def test_an_answer_is_the_path_from_the_centre_to_the_goal(distance):
    torch.manual_seed(0)
    for row in minimal.star_graphs(20, distance).tolist():
        edges, path = {(row[at], row[at + 1]) for at in range(0, 24, 3)}, row[minimal.PROMPT : -1]
        assert len({node for edge in edges for node in edge}) == 9
        assert sum(inner == path[0] for inner, _ in edges) == 2 and len(path) == distance + 1
        assert set(zip(path, path[1:], strict=False)) <= edges and row[24:26] == [path[0], path[-1]]


def test_it_imports_only_torch():
    tree = list(ast.walk(ast.parse(Path(minimal.__file__).read_text())))
    names = [alias.name for node in tree if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in tree if isinstance(node, ast.ImportFrom)]
    assert {name.partition(".")[0] for name in names} == {"torch"}


def test_its_loop_trains_and_writes(capsys, monkeypatch):
    graphs = minimal.star_graphs
    monkeypatch.setattr(minimal, "star_graphs", lambda _, *distance: graphs(2, *distance))
    minimal.train(most_steps=50)
    assert float(capsys.readouterr().out.split()[3].rstrip(",")) < math.log(minimal.EOS + 1)
