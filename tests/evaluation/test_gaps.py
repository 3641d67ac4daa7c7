"""Tasks with gaps, and the walks: their rows, their scores, and the fim GPT that is told its distance."""

import itertools
import json
import math
import random

import numpy as np
import pytest
import torch
from data_helpers import load, own_cache, refusal, write  # noqa: F401
from runs import ROOT, assert_same_run, fit

import evaluate
import evaluate_fill_in
import nanobst
import train
from nanobst import user_files
from nanobst.batch import Batch
from nanobst.checkpoint.run_folder import checkpoints_in
from nanobst.errors import UserError
from nanobst.evaluation import referee
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.requests import request_for
from nanobst.tasks import task_rows
from nanobst.tokenizer.kinds import EOS

WALKS, TOLD = "tasks/walks.py", str(ROOT / "examples/fim_with_length.py")
SHORT = dict(walks_nodes=6, walks_length=9, walks_hidden=3)
MODELS = {
    "gpt": {},
    "fim": dict(gpt_mode="fim", goal_range=(1, 5)),
    "told": dict(model=TOLD, gpt_mode="fim", goal_range=(1, 5)),
    "diffusion": dict(model="diffusion"),
    "teacherless": dict(model=str(ROOT / "examples/teacherless.py")),
    "joint_bst": dict(model="joint_bst"),
}
COUNTING = """
HELD_OUT_ROWS = 20

def document(rng):
    first = rng.randrange(300)
    return " ".join(str(first + n) for n in range(4))

def gap(rng):
    a, b, c, d = document(rng).split()
    return f"{a} ", f"{b} {c} ", d
"""
walks = user_files.load(WALKS, "dataset")


@pytest.fixture(autouse=True)
def few_examples(monkeypatch):
    monkeypatch.setattr(task_rows, "SURVEY_ROWS", 300)
    monkeypatch.setattr(task_rows, "PATIENCE", 300)
    monkeypatch.setattr("nanobst.evaluation.answers.COUNTED_ANSWERS", 2)  # counting FLOPs is slow
    monkeypatch.setattr("nanobst.tasks.task_file.HELD_OUT_ROWS", 24)


def documents(data, batch):
    return [text for row in batch.tokens.tolist() for text in data.tokenizer.decode(row).split(EOS) if text]


def score(*argv):
    report = evaluate.main(["--device=cpu", "--checkpoint=run", "--predictions=out.jsonl", *argv])
    with open("out.jsonl") as lines:
        return report, [json.loads(line) for line in lines]


@pytest.mark.parametrize("seed", range(3))
def test_the_walks_check_and_probability_agree_with_brute_force(seed):
    keys = walks.Keys(walks_nodes=5, walks_length=6, walks_hidden=4, walks_graph=seed)
    rng = random.Random(seed)
    every = {walks.document(rng, keys) for _ in range(4000)}
    assert len(every) == 5 * 2**5  # each walk there is, and all are equally likely
    for letters in itertools.product("abcde", repeat=6):
        start, middle, goal = letters[0], "".join(letters[1:5]), letters[5]
        assert walks.check(start, middle, goal, keys) == (start + middle + goal in every)
    for start, middle, goal in (walks.gap(rng, keys) for _ in range(40)):
        alike = [walk for walk in every if walk[0] == start and walk[-1] == goal]
        assert walks.probability(start, middle, goal, keys) == 1 / len(alike)
    assert not walks.check("a", "?", "b", keys)


def test_rows_are_whole_documents_and_no_held_out_one_is_trained_on():
    data = load(WALKS, block_size=25, file_keys=SHORT, test_fraction=0.2)
    batch = data.train.training_rows(0, np.arange(1500))
    trained = documents(data, batch)
    assert len(trained) == 3000 and {len(text) for text in trained} == {9} and batch.graded is None
    assert (batch.scored.sum(dim=1) == 20).all()
    assert torch.equal(data.train.training_rows(0, np.array([70, 3])).tokens, batch.tokens[[70, 3]])
    val, test = (
        {*documents(data, split.rows(np.arange(24))), *(gap.text.prompt for gap in split.gaps)}
        for split in (data.val, data.test)
    )
    assert len({*trained} | val | test) == len({*trained}) + len(val) + len(test) and len(val) >= 24

    fim = load(WALKS, block_size=25, file_keys=SHORT, test_fraction=0.2, gpt_mode="fim", goal_range=(1, 5))
    rearranged = documents(fim, fim.train.training_rows(0, np.arange(50)))
    assert sorted("".join(text.split("<|fim|>")[::-1]) for text in rearranged) == sorted(trained[:100])


def test_a_long_document_is_seen_from_end_to_end(tmp_path):
    source = "def document(rng):\n    return f'{rng.randrange(999):03}abcdefghijklmnopqrstuvwxyz'\n"
    data = load(write(tmp_path / "long.py", source + "def gap(rng):\n    return '', document(rng), ''"))
    rows = [data.tokenizer.decode(row) for row in data.train.training_rows(0, np.arange(200)).tokens.tolist()]
    assert all(any(part in row for row in rows) for part in (f"{EOS}1", "ijklmnopq", f"z{EOS}"))


@pytest.mark.parametrize(
    "more, tokenizer", [("", "auto"), ("", "bpe:270"), ("TOKENS = [*map(str, range(303))]", "auto")]
)
def test_a_middle_is_judged_as_the_task_spells_it(tmp_path, more, tokenizer):
    gaps = load(write(tmp_path / "count.py", COUNTING + more), block_size=32, tokenizer=tokenizer).val
    first, second = gaps.gaps[:2]
    assert gaps.tokenizer.decode(first.start + first.middle + first.goal) == first.text.prompt
    assert [gaps.check(0, gaps.middle_text(first, gap.middle)) for gap in (first, second)] == [True, False]


@pytest.mark.parametrize(
    "more, named",
    [
        ("del document", "has no document"),
        ("def document(rng):\n    return [1, 2]", "return a string"),
        ("def gap(rng):\n    return document(rng), ''", "three strings"),
        ("def gap(rng):\n    return document(rng), '', '1'", "not empty"),
        ("import random\ndef gap(rng):\n    return '1', str(random.randrange(99)), '1'", "gap in"),
        ("def gap(rng):\n    return document(rng), '?', '1'", "lists in TOKENS"),
        ("def check(prompt, answer):\n    pass", "check(start, middle, goal)"),
        ("def check(start, middle, goal):\n    return False", "check rejects the gap"),
        ("def check(start, middle, goal):\n    return 'no'", "True or False"),
        ("TEMPERATURE = 'hot'", "a number from 0 up"),
        ("TOKENS = [*'0123456789']\ndef gap(rng):\n    return document(rng), '1', '2'", "read as one text"),
    ],
)
def test_a_faulty_task_gets_its_cause(tmp_path, more, named):
    assert named in refusal(write(tmp_path / "task.py", COUNTING + more), block_size=32)


def chain_rule(model, name, gap):
    """The middle's loss from one plain pass over a row as training lays it out, with no EOS allowed."""
    network, tokenizer = model.network, model.tokenizer
    start, middle, goal = (tokenizer.encode(gap[part]) for part in ("prompt", "expected", "goal"))
    eos, n = tokenizer.eos_id, len(middle)
    head = [eos, *goal, tokenizer.fim_id] if name in ("fim", "told") else [eos]
    tokens = torch.tensor([[*head, *start, *middle, eos]])
    if name == "joint_bst":
        backward = network.encode(torch.tensor([[eos, *goal[::-1]]]), True)[0, -1]
        states = network.encode(tokens)[0, -n - 2 : -2]
        logits = network.predict(*network.tell_gap(states, backward, torch.arange(n + 1, 1, -1)))
    elif name == "diffusion":
        rows = torch.tensor(
            [[eos, *start, *middle[:k], *[network.mask_id] * (n - k), *goal, eos] for k in range(n)]
        )
        states = network.read(rows, torch.full((n, 1), rows.size(1)), torch.tensor(True))
        logits = network.predict(states[range(n), len(start) + torch.arange(n)])
    else:
        batch = Batch(tokens, torch.arange(tokens.size(1) - 1)[None] >= len(head) - 1)
        logits = network.predict(network.states(network.plan(batch, np.zeros(1))))[0, -n - 1 : -1]
    return -logits[:, :eos].log_softmax(dim=1)[range(n), middle].mean().item()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.mostly_slow
def test_training_and_evaluate_agree_for_every_model_and_with_the_definitions(name, monkeypatch):
    final = fit(
        "run", WALKS, file_keys=SHORT, block_size=11, max_iters=5, eval_iters=0, init_std=0.2, **MODELS[name]
    )
    monkeypatch.setattr(referee, "MOST_ROWS_PER_BATCH", 7)  # no gap depends on its batch
    own = MODELS[name].get("model", "")
    (report, gaps), keys = score(f"--model={own}"), walks.Keys(**SHORT)
    for metric in report.keys() - {"split", "task_keys", "rows", "bounds"}:
        assert report[metric] == pytest.approx(final[f"val_{metric}"], abs=1e-5)
    assert {len(gap["generated"]) for gap in gaps} == {3} and len({gap["generated"] for gap in gaps}) > 12
    legal = [walks.check(gap["prompt"], gap["generated"], gap["goal"], keys) for gap in gaps]
    assert legal == [gap["right"] for gap in gaps] and report["accuracy"] == sum(legal) / 24
    chances = [walks.probability(gap["prompt"], gap["expected"], gap["goal"], keys) for gap in gaps]
    assert report["best_middle_loss"] == pytest.approx(-np.mean(np.log(chances)) / 3)
    if name == "teacherless":
        assert "middle_loss" not in report and report["passes_per_answer"] == 1
    else:
        model = nanobst.load("run", "cpu", model=own)
        assert report["middle_loss"] == pytest.approx(
            np.mean([chain_rule(model, name, gap) for gap in gaps]), abs=1e-4
        )
        assert report["passes_per_answer"] == 3 + name.endswith("bst")


@pytest.mark.slow
def test_a_model_that_is_told_its_goal_and_distance_learns_to_reach_it():
    keys = dict(
        file_keys=SHORT | {"walks_nodes": 20}, block_size=11, n_embd=32, batch_size=32, token_shift=True
    )
    keys |= dict(
        max_iters=250, lr_decay_iters=250, eval_interval=0, eval_iters=0, optimizer="muon", init_std=0.1
    )
    told = fit("told", WALKS, **keys, **MODELS["told"])
    assert told["val_accuracy"] > 0.6  # a model that ignores its goal gets under 0.4, with a loss of log 2
    assert told["val_middle_loss"] < told["val_best_middle_loss"] + 0.2 < math.log(2)


@pytest.mark.slow
def test_a_gap_task_resumes_and_takes_other_keys_and_the_other_scripts(tmp_path):
    keys = dict(file_keys=SHORT, block_size=11, max_iters=4, test_keys="walks_hidden=5", **MODELS["told"])
    assert fit("whole", WALKS, **keys)["test_passes_per_answer"] == 5
    fit("run", WALKS, **keys | {"max_iters": 2})
    fit("run", WALKS, init_from="resume", **keys)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    _, gaps = score(f"--model={TOLD}", "--walks_hidden=2", "--walks_temperature=0")
    model = nanobst.load("run", "cpu", model=TOLD)
    written = model.generate([g["prompt"] for g in gaps], [g["goal"] for g in gaps], length=2, temperature=0)
    assert [sample.generated for sample in written] == [gap["generated"] for gap in gaps]
    assert len(model.generate("ab", "cd", length=30)[0].generated) == 30  # longer than its context
    sizes = ["--start_tokens=3", "--middle_tokens=3", "--ending_tokens=3", "--documents=2", "--length=3"]
    assert evaluate_fill_in.main(["--checkpoint=run", f"--model={TOLD}", *sizes])["generated_tokens"] == 3
    with pytest.raises(UserError, match="--gpt_mode=fim"):
        fit("other", WALKS, model=TOLD)


@pytest.mark.slow
def test_the_shipped_config_trains_and_shows_its_gaps(tmp_path, capsys):
    metrics = train.main(
        ["config/walks_cpu.py", "--model=bst", "--max_flops=1e9", f"--out_dir={tmp_path}/run"]
    )
    assert metrics["val_passes_per_answer"] == 9 and "wrong, not" in capsys.readouterr().out


def test_walks_vary_in_length_and_each_gap_keeps_its_own():
    keys, rng = walks.Keys(walks_hidden=14), random.Random(0)
    assert {len(walks.document(rng, keys)) for _ in range(500)} == set(range(12, 32))
    gaps = [walks.gap(rng, keys) for _ in range(500)]
    assert all(start and len(middle) == 14 and goal for start, middle, goal in gaps)


def test_a_run_from_before_walks_varied_keeps_its_equal_ones(tmp_path):
    keys = dict(file_keys=SHORT | {"walks_length": 14, "walks_min_length": 0}, eval_interval=2)
    fit("whole", WALKS, max_iters=4, **keys)
    fit("run", WALKS, max_iters=2, **keys)
    for path in checkpoints_in(tmp_path / "run"):
        saved = torch.load(path)
        del saved["config"]["file_keys"]["walks_min_length"]
        torch.save(saved, path)
    fit("run", WALKS, max_iters=4, init_from="resume", eval_interval=2)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_plain_gpt_reaches_its_goal_by_weighing_draws_and_pays_for_them():
    keys = dict(file_keys=SHORT | {"walks_nodes": 20}, block_size=11, n_embd=32, batch_size=32, max_iters=120)
    fit("run", WALKS, lr_decay_iters=120, learning_rate=0.02, eval_interval=0, **keys)
    one, many = (score(f"--join_tries={tries}", "--tries=3")[0] for tries in (1, 32))
    assert one["accuracy"] < 0.5 and many["accuracy"] > 0.9 and many["pass_at"][1] > 0.9
    assert (
        many["flops_per_answer"] > 10 * one["flops_per_answer"] and many["middle_loss"] == one["middle_loss"]
    )
    allowed = score(f"--walks_answer_flops={many['flops_per_answer']}")[0]
    assert allowed["accuracy"] > 0.9 and 0.95 < allowed["flops_per_answer"] / many["flops_per_answer"] <= 1


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", ["told", "diffusion", "joint_bst"])
def test_an_answer_spends_what_the_task_allows_and_no_more(name):
    fit("run", WALKS, max_iters=2, block_size=11, init_std=0.3, file_keys=SHORT, **MODELS[name])
    flags = ["--walks_temperature=0", "--max_rows=8", *[f"--model={TOLD}"] * (name == "told")]
    one, first = score(*flags)
    more, kept = score(*flags, f"--walks_answer_flops={12 * one['flops_per_answer']}")
    assert 8 < more["flops_per_answer"] / one["flops_per_answer"] <= 12
    if name != "joint_bst":  # each middle is at least as likely as the greedy one, and some are likelier
        model = nanobst.load("run", **{"model": TOLD} if name == "told" else {})
        decoding = Decoding(length=(3,))
        tasks = [model._text_task(row["prompt"], row["goal"], decoding, False) for row in first]
        texts = [model.tokenizer.encode(row["generated"]) for row in first + kept]
        greedy, best = torch.stack(model.network.score_batch([*map(request_for, tasks * 2)], texts)).view(
            2, -1
        )
        assert (best >= greedy - 1e-5).all() and (best > greedy).any()
    with pytest.raises(UserError, match="allows 100; make it cheaper"):
        score(*flags, "--walks_answer_flops=100")
