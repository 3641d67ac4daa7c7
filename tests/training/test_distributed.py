"""Real torchrun launches on gloo."""

import json
import shutil
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from many_runs import with_hooks
from runs import assert_same_run, column, finish, fit, flags, keys_for, start
from small_models import LEAN

from nanobst.checkpoint.run_folder import newest_checkpoint
from nanobst.hardware import has_fast_bfloat16
from nanobst.models import build_model
from nanobst.world import World

# Five sequences a step divide by no number of ranks here, and one validation batch leaves ranks idle.
CASES = {
    "gpt": dict(batch_size=1, gradient_accumulation_steps=5, eval_iters=1, arch="gpt2", bias=True),
    "bst": dict(batch_size=5, use_bst=True, n_kv_head=1, print_samples=True, sampling_mode="goal_cond_plan"),
    "sparse_bst": dict(batch_size=3, use_bst=True, sparse=True, eval_iters=4, activation_checkpointing=True),
    "lean_bst": dict(batch_size=5, **LEAN, token_shift=True),
    "muon": dict(batch_size=4, use_bst=True, optimizer="muon"),
    "bfloat16": dict(batch_size=4, use_bst=True, dtype="bfloat16"),
    "float16": dict(batch_size=4, dtype="float16", test_fraction=0.1),
}
CASES = {name: keys | dict(max_iters=6, eval_interval=6) for name, keys in CASES.items()}
RESUMED = ("gpt-sharded", "bst-single")
shares_runs = pytest.mark.xdist_group("saved_on_two")  # or each of pytest's workers would make them
# Where Muon works in bfloat16, its rounding shows in the losses. `assert_same_updates` holds there too.
TOLERANCE = {
    "muon": 0.02 if has_fast_bfloat16(torch.device("cpu")) else 1e-4,
    "bfloat16": 0.05,
    "float16": 0.02,
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, stories):
    folder = tmp_path_factory.mktemp("alone")
    for name, keys in CASES.items():
        fit(folder / name, stories, **with_hooks(keys | {"print_samples": False}))
    return folder


def start_runs(runs, **options):
    return start("tests/many_runs.py", json.dumps(runs), **options)


def assert_same_curve(folder, other, tolerance=1e-4):
    for name in ("train_loss", "val_loss"):
        expected = column(other, name)
        assert {step: column(folder, name)[step] for step in expected} == pytest.approx(
            expected, abs=tolerance
        )
    if tolerance == 1e-4:
        assert column(folder, "grad_norm") == pytest.approx(column(other, "grad_norm"), rel=1e-3)


def assert_same_updates(folder, other):
    """Each matrix has moved from its initial values in the same way."""
    ours, theirs = newest_checkpoint(folder), newest_checkpoint(other)
    for name, start_value in build_model(theirs.config).state_dict().items():
        if start_value.dim() == 2:
            assert (ours.model[name] - theirs.model[name]).norm() < 0.1 * (
                theirs.model[name] - start_value
            ).norm(), name


def check_cases(folder, alone, parallel, names=CASES):
    for name in names:
        assert json.loads((folder / name / "config.json").read_text())["parallel"] == parallel
        assert_same_curve(folder / name, alone / name, TOLERANCE.get(name, 1e-4))
    assert_same_updates(folder / "muon", alone / "muon")


@pytest.fixture(scope="module")
def saved_on_two(tmp_path_factory, stories):
    """Auto on every case; under FSDP2, unbroken and resumed runs, and runs left at step 4 for other ranks."""
    folder = tmp_path_factory.mktemp("two")
    runs = [keys_for(folder / name, stories, **keys) for name, keys in CASES.items()]
    for name, optimizer in zip(RESUMED, ["adamw", "muon"], strict=True):
        model, kind = name.split("-")
        fsdp = dict(parallel="fsdp", checkpoint_format=kind)
        runs.append(
            keys_for(folder / name, stories, **CASES[model] | dict(max_iters=4, print_samples=False), **fsdp)
        )
        keys = fsdp | dict(use_bst=model == "gpt", optimizer=optimizer, reshard=optimizer == "muon")
        keys |= dict(dropout=0.1, eval_interval=0, eval_iters=1, n_layer=1)
        runs.append(keys_for(folder / "straight" / name, stories, max_iters=6, **keys))
        runs.append(keys_for(folder / "broken" / name, stories, max_iters=3, **keys))
        runs.append(keys_for(folder / "broken" / name, stories, max_iters=6, init_from="resume", **keys))
    finish(start_runs(runs, ranks=2))
    return folder


def resumed_runs(folder, saved_on_two, stories, names=RESUMED, **keys):
    return [
        keys_for(
            shutil.copytree(saved_on_two / name, folder / name),
            stories,
            **CASES[name[:3]] | dict(print_samples=False),
            init_from="resume",
            **keys,
        )
        for name in names
    ]


def check_resumed(folder, alone, names=RESUMED):
    for name in names:
        assert_same_curve(folder / name, alone / name[:3])


@pytest.mark.parametrize("share, most_at_once", [(2.0, 3), (1.0, 2), (0.5, 1)])
def test_ranks_build_in_turns_when_their_copies_would_not_fit(monkeypatch, share, most_at_once):
    """Four threads stand for a node's ranks. `share` is a rank's memory, in copies of the model."""
    barrier, sent, turns = threading.Barrier(4, timeout=60), [], Counter()
    waits = threading.local()

    def wait(_=None):
        barrier.wait()
        waits.count = getattr(waits, "count", 0) + 1

    def broadcast(values, **_):
        sent.extend(filter(None, values))
        wait()
        values[0] = sent[0]

    def build():
        with lock:
            turns[getattr(waits, "count", 0)] += 1
        return torch.nn.Linear(16, 16, bias=False)

    lock = threading.Lock()
    monkeypatch.setattr(torch.distributed, "barrier", wait)
    monkeypatch.setattr(torch.distributed, "broadcast_object_list", broadcast)
    with ThreadPoolExecutor(4) as pool:
        worlds = [World(torch.device("cpu"), rank, 4) for rank in range(4)]
        assert len(set(pool.map(lambda world: world.build_in_turns(build, share * 1024), worlds))) == 4
    assert turns[0] == 1 and turns.total() == 4 and max(turns.values()) == most_at_once


def test_two_fsdp_ranks_match_one_process(tmp_path, stories):
    keys = CASES["muon"]
    fit(tmp_path / "alone", stories, **keys)
    finish(start("train.py", *flags(tmp_path / "two", stories, **keys, parallel="fsdp"), ranks=2))
    assert_same_curve(tmp_path / "two", tmp_path / "alone", TOLERANCE["muon"])
    assert_same_updates(tmp_path / "two", tmp_path / "alone")


@pytest.mark.parametrize("check", [assert_same_curve, assert_same_updates])
def test_these_checks_notice_half_of_muons_rate(tmp_path, stories, check):
    for name, rate in ("whole", 1e-2), ("half", 5e-3):
        fit(tmp_path / name, stories, **CASES["muon"], muon_learning_rate=rate)
    with pytest.raises(AssertionError):
        check(tmp_path / "half", tmp_path / "whole")


@pytest.mark.slow
@shares_runs
def test_ddp_on_two_ranks_matches_one_process(saved_on_two, alone):
    check_cases(saved_on_two, alone, "ddp")


@pytest.mark.slow
@shares_runs
def test_resume_under_fsdp_is_exact(saved_on_two):
    runs = list((saved_on_two / "straight").iterdir())
    assert len(runs) == 2
    for straight in runs:
        assert_same_run(saved_on_two / "broken" / straight.name, straight)


@pytest.mark.slow
@shares_runs
def test_saved_on_two_ranks_resumes_in_one_process(tmp_path, stories, saved_on_two, alone):
    for keys in resumed_runs(tmp_path, saved_on_two, stories):
        fit(keys["out_dir"], **keys)
    check_resumed(tmp_path, alone)


@pytest.mark.slow
@shares_runs
def test_fsdp_on_three_ranks_matches_and_resumes(tmp_path, stories, saved_on_two, alone):
    cases, resumed = ("bst", "lean_bst", "muon", "bfloat16"), RESUMED
    runs = [
        keys_for(tmp_path / name, stories, parallel="fsdp", reshard=False, **CASES[name]) for name in cases
    ]
    finish(
        start_runs(
            runs + resumed_runs(tmp_path, saved_on_two, stories, resumed, parallel="fsdp", reshard=True),
            ranks=3,
        )
    )
    check_cases(tmp_path, alone, "fsdp", cases)
    check_resumed(tmp_path, alone, resumed)


@pytest.mark.slow
@shares_runs
def test_two_nodes_choose_hsdp_and_match_and_resume(tmp_path, stories, saved_on_two, alone):
    cases, resumed = ("sparse_bst", "muon", "float16"), ("gpt-sharded",)
    runs = [keys_for(tmp_path / name, stories, reshard=True, **CASES[name]) for name in cases]
    runs += resumed_runs(tmp_path, saved_on_two, stories, resumed, reshard=False)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={probe.getsockname()[1]}"]
    agents = [start_runs(runs, ranks=2, launcher=[*meeting, f"--node_rank={node}"]) for node in (0, 1)]
    for agent in agents:
        finish(agent)
    check_cases(tmp_path, alone, "hsdp", cases)
    check_resumed(tmp_path, alone, resumed)


@pytest.mark.slow
def test_bad_input_is_reported_once(tmp_path, stories):
    _, err = finish(start("train.py", *flags(tmp_path, stories, shard_size=3), ranks=2), ok=False)
    assert err.count("error: shard_size=3 does not divide") == 1 and 'train.py", line' not in err


@pytest.mark.slow
def test_compiled_blocks_under_fsdp_match_and_compile_once(tmp_path, stories, alone):
    (tmp_path / "frozen.py").write_text(
        """
import torch

class NoMoreCompiling:
    def on_train_batch_end(self, **_):
        # The check for a compiler, the block with and without a document mask, and the loss on three kinds of pair.
        assert 3 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 6

callbacks = [NoMoreCompiling()]
"""
    )
    arguments = flags(tmp_path / "run", stories, **CASES["bst"], compile=True, activation_checkpointing=True)
    finish(start("train.py", tmp_path / "frozen.py", *arguments, "--parallel=fsdp", ranks=2))
    assert_same_curve(tmp_path / "run", alone / "bst")
