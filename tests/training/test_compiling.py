"""How many graphs a step takes. They are traced as for a GPU, and then run as they are."""

import functools
import time
from dataclasses import replace

import pytest
import torch
from fake_ranks import LAYOUTS, MODELS, fake_world, prepared_step
from runs import At, column, fit
from small_models import LEAN, SMALL, loss_and_gradients, make, our_loss, random_batch

import train
from nanobst.memory.costs import sample_inputs
from nanobst.nn import chunked as token_loss
from nanobst.nn.layers import gelu


@pytest.fixture
def calls(monkeypatch):
    """For each graph that is compiled, how often it has run."""
    counts, compile = [], torch.compile

    def backend(graph, _, **options):
        number = len(counts)
        counts.append(0)

        def run(*given):
            counts[number] += 1
            return graph(*given)

        return run

    monkeypatch.setattr(torch, "compile", functools.partial(compile, backend=backend))
    for forget in (torch.compiler.reset, token_loss.compiled.cache_clear):
        forget()
    yield counts
    for forget in (torch.compiler.reset, token_loss.compiled.cache_clear):
        forget()


@pytest.mark.parametrize("ranks", LAYOUTS)
@pytest.mark.parametrize(
    "model, most", [("gpt", 2), ("bst", 5), ("joint_bst", 7), ("nextlat", 4), ("mtp", 2), ("diffusion", 2)]
)
@pytest.mark.mostly_slow
def test_blocks_share_their_graphs_and_later_steps_add_none(calls, ranks, model, most):
    sizes = dict(n_layer=3, batch_size=2, gradient_accumulation_steps=2 * ranks)
    with fake_world(ranks) as world:
        _, step = prepared_step(
            replace(SMALL, **MODELS[model], **LAYOUTS[ranks], **sizes, compile=True), world
        )
        step()
        graphs = len(calls)
        step()
    assert 2 <= graphs == len(calls) <= most


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.mostly_slow
def test_on_a_cpu_rows_of_every_width_share_their_graphs(calls, tmp_path, model):
    (task := tmp_path / "task.py").write_text(
        "HELD_OUT_ROWS = 9\ndef example(rng): return f'{rng.randrange(10**5, 10**6)}=', 'ab' * rng.randint(3, 14)"
    )
    widths, graphs = set(), []
    note = At(range(30), lambda batch, **_: (widths.add(batch.scored.size(1)), graphs.append(len(calls))))
    keys = dict(model=model, block_size=40, batch_size=3, gradient_accumulation_steps=1, max_iters=24)
    fit(tmp_path / "fast", task, **keys, compile=True, callbacks=[note])
    fit(tmp_path / "plain", task, **keys)
    assert len(widths) > 6 and graphs[-1] <= graphs[0] + 3
    assert column(tmp_path / "fast", "train_loss") == pytest.approx(
        column(tmp_path / "plain", "train_loss"), abs=1e-4
    )


@pytest.mark.parametrize("keys", [{}, LEAN | {"token_shift": True}])
@pytest.mark.mostly_slow(2)
def test_cuda_graphs_make_an_encoder_one_call_and_change_no_loss(calls, tmp_path, stories, keys):
    keys = keys | dict(max_iters=3, gradient_accumulation_steps=2, n_layer=3)
    fit(tmp_path / "plain", stories, **keys)
    fit(tmp_path / "whole", stories, **keys, compile=True, cuda_graphs=True, use_fused_kernels=False)
    assert column(tmp_path / "whole", "train_loss") == pytest.approx(
        column(tmp_path / "plain", "train_loss"), abs=1e-5
    )
    encoders = 2 if keys.get("use_bst") else 1
    assert sum(calls[1:]) == 3 * 2 * encoders  # the first is the check for a compiler


def test_under_ddp_a_wide_block_is_one_graph(calls):
    config = replace(
        SMALL, n_layer=2, n_embd=768, mlp_width=4096, parallel="ddp", compile=True, use_fused_kernels=False
    )
    with fake_world(2) as world:
        model, wrapped = train.build(config, world, torch.float32)
        wrapped(sample_inputs(model, 1, config.block_size))
    assert calls == [2] and not wrapped.find_unused_parameters


def test_compiling_is_not_training_time(tmp_path, stories, monkeypatch, calls):
    """Each graph sets the clocks forward by an hour."""
    for name, hour in ("perf_counter", 3600), ("time_ns", 3600 * 10**9):
        clock = getattr(time, name)
        monkeypatch.setattr(time, name, lambda clock=clock, hour=hour: clock() + hour * len(calls))
    final = fit(tmp_path, stories, compile=True, max_iters=3, max_seconds=1000)
    assert len(calls) > 1 and final["step"] == 3 and 0 < final["seconds"] < 1000


def test_nextlats_own_losses_are_compiled_once_and_give_the_same_gradients(calls):
    keys, batch = dict(model="nextlat", context_length=4, file_keys=dict(nextlat_horizon=3)), random_batch(0)
    eager, fast = (make(**keys, compile=compile) for compile in (False, True))
    results = [loss_and_gradients(model, our_loss(model, batch)["loss"]) for model in (eager, fast)]
    torch.testing.assert_close(*results)
    assert calls == [3, 3, 1]  # the guesses and the divergences of each offset, and the next token


def test_cuda_graphs_say_when_they_are_ignored(tmp_path, stories, capsys):
    fit(tmp_path, stories, max_iters=1, cuda_graphs=True)
    assert "cuda_graphs is ignored" in capsys.readouterr().err


def test_the_compiled_gelu_is_torchs(calls):
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e4, 1e4])]).requires_grad_()
    ours, theirs = torch.compile(gelu)(x, "tanh"), torch.nn.functional.gelu(x, approximate="tanh")
    assert calls == [1] and not torch.equal(ours, theirs)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), x)] for y in (ours, theirs)))
