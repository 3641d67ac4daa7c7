"""Hidden Markov models against brute force, the probe against known answers, and the score in every script."""

import itertools
import math
import random
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from data_helpers import load, own_cache, refusal, write  # noqa: F401
from plain_sampling import toy
from runs import ROOT, column, fit

import compare
import evaluate
import nanobst
from nanobst import user_files
from nanobst.errors import UserError
from nanobst.evaluation import beliefs, probes

HMM, GRID = "tasks/hmm.py", str(ROOT / "examples/grid_task.py")
hmm = user_files.load(HMM, "dataset")
OWN = [[[0.5, 0.1], [0, 0.2]], [[0, 0.4], [0.8, 0]]]
PROCESSES = [
    dict(hmm_process="mess3"),
    dict(hmm_process="rrxor"),
    dict(hmm_process="sparse", hmm_states=4),
    dict(hmm_matrices=str(OWN)),  # as a flag gives them
]


@pytest.fixture(autouse=True)
def few_examples(monkeypatch):
    monkeypatch.setattr("nanobst.tasks.task_rows.SURVEY_ROWS", 300)
    monkeypatch.setattr("nanobst.tasks.task_rows.PATIENCE", 100)
    monkeypatch.setattr(beliefs, "LONGER_DOCUMENTS", 20)
    monkeypatch.setattr(
        "nanobst.tasks.task_file.TaskFile._count", lambda _, name: 40 * (name == "HELD_OUT_ROWS")
    )


def over_all_paths(T, length):
    """For each text, the chance of writing it and ending in each state."""
    A, S = T.sum(axis=0), T.shape[1]
    start = np.mean([np.linalg.matrix_power(A, 600 + n) for n in range(60)], axis=0).mean(axis=0)
    joint = defaultdict(lambda: np.zeros(S))
    paths = [("", state, start[state]) for state in range(S)]
    for _ in range(length):
        paths = [
            (text + str(token), to, chance * T[token, state, to])
            for text, state, chance in paths
            for token, to in np.argwhere(T[:, state])
        ]
        for text, state, chance in paths:
            joint[text][state] += chance
    return {text: chances for text, chances in joint.items() if chances.sum() > 1e-12}


@pytest.mark.parametrize("given", PROCESSES)
def test_beliefs_predictions_gaps_and_draws_agree_with_brute_force(given):
    keys = hmm.Keys(hmm_length=4, **given)
    joint = over_all_paths(keys.process.T, 4)
    chance = defaultdict(float, {text: own.sum() for text, own in joint.items()})
    for text in joint:
        np.testing.assert_allclose(hmm.beliefs(text, keys)[-1], joint[text] / chance[text], atol=1e-9)
        if len(text) < 4:
            following = [chance[text + token] / chance[text] for token in hmm.TOKENS(keys)]
            np.testing.assert_allclose(hmm.next_tokens(text, keys)[-1], following, atol=1e-9)
            continue
        middles = ["".join(pair) for pair in itertools.product(hmm.TOKENS(keys), repeat=2)]
        odds = np.array([chance[text[0] + middle + text[3]] for middle in middles])
        assert [hmm.probability(text[0], m, text[3], keys) for m in middles] == pytest.approx(
            odds / odds.sum()
        )
        assert [hmm.check(text[0], middle, text[3], keys) for middle in middles] == list(odds > 0)
    rng = random.Random(0)
    drawn = Counter(hmm.document(rng, keys) for _ in range(4000))
    assert max(abs(drawn[text] / 4000 - chance[text]) for text in joint if len(text) == 4) < 0.025


def test_rrxor_has_36_beliefs():
    keys, rng = hmm.Keys(hmm_process="rrxor"), random.Random(0)
    found = np.concatenate(
        [[keys.process.stationary], *(hmm.beliefs(hmm.document(rng, keys), keys) for _ in range(300))]
    )
    assert len(np.unique(found.round(9), axis=0)) == 36


def test_the_best_loss_is_that_of_brute_force_on_the_same_documents(monkeypatch):
    monkeypatch.setattr("nanobst.tasks.task_rows.SURVEY_ROWS", 8000)
    split = load(HMM, file_keys=dict(hmm_matrices=OWN, hmm_length=8), block_size=10).val
    joint = over_all_paths(np.array(OWN), 8)
    expected = -np.mean([math.log(joint[text].sum()) for text in split.texts]) / 9  # the EOS is certain
    assert beliefs.best_loss(split, split.texts) == pytest.approx(expected, abs=3e-3)


def test_mixed_beliefs_score_1_and_noise_0_even_where_it_could_be_memorised():
    keys, rng, numbers = hmm.Keys(hmm_process="sparse"), random.Random(0), np.random.default_rng(0)
    true = [hmm.beliefs(hmm.document(rng, keys), keys) for _ in range(400)]
    mixing = numbers.normal(size=(12, 48))
    assert beliefs.probe([(x @ mixing + 3).astype(np.float32) for x in true], true).r2 == pytest.approx(
        1, abs=1e-6
    )
    assert -0.05 < beliefs.probe([numbers.normal(size=(15, 48)) for _ in true], true).r2 < 0.005
    assert beliefs.probe([numbers.normal(size=(15, 48)) for _ in range(6)], true[:6]).r2 < 0
    assert math.isnan(beliefs.probe([x * np.nan for x in true], true).r2)


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("keys", [{"model": "diffusion"}, {"gpt_mode": "fim"}, {"model": "bst"}, {}])
def test_training_and_evaluate_agree_and_a_state_has_read_only_its_prefix(keys, tmp_path):
    final = fit(
        "run", HMM, block_size=17, test_fraction=0.1, eval_iters=0, max_iters=2, eval_interval=1, **keys
    )
    assert list(column(tmp_path / "run", "val_belief_r2")) == [2] and "val_accuracy" not in final
    for name in "val", "test":
        report = evaluate.main(["--checkpoint=run", f"--split={name}"])
        assert [report["belief_r2"], report["best_loss"]] == pytest.approx(
            [final[f"{name}_belief_r2"], final[f"{name}_best_loss"]], abs=1e-4
        )
    model, split = nanobst.load("run"), load(HMM, block_size=17, **keys).val
    one, other = (beliefs.prefix_states(model.network, split, [text])[0] for text in ("012012", "0122100"))
    assert np.allclose(one[:3], other[:3], atol=1e-5) and not np.allclose(one[3], other[3], atol=1e-3)
    if keys.get("model") != "diffusion":
        assert np.allclose(one, model.belief_states("012012").forward, atol=1e-5)


def test_gaps_are_asked_for_after_training():
    fit("run", HMM, file_keys={"hmm_process": "rrxor"}, block_size=17, max_iters=1)
    report = evaluate.main(["--checkpoint=run", "--hmm_hidden=3", "--max_rows=40"])
    assert 0 < report["best_middle_loss"] < report["middle_loss"] and 0 < report["accuracy"] < 1


@pytest.mark.parametrize(
    "more, named",
    [
        ("return np.zeros(len(text))", "the shape (15,)"),
        ("return np.zeros((len(text) + 1, 2))", "for each of its 15 tokens"),
        ("return np.zeros((15, 1 + text.count('U')))", "the shape"),
        ("return np.full((15, 2), np.nan)", "not finite"),
        ("return [[0], 'x']", "an array of numbers"),
        ("return np.eye(15)\ndef next_tokens(text):\n    return np.ones((15, 3))", "a row of 4 numbers"),
    ],
)
def test_faulty_beliefs_are_refused_before_training(tmp_path, more, named):
    source = (ROOT / GRID).read_text(encoding="utf-8") + f"def beliefs(text):\n    {more}"
    assert named in refusal(write(tmp_path / "task.py", source), block_size=17)


@pytest.mark.parametrize(
    "matrices", [[[0.5, 0.5]], [[[1, 1], [1, 0]]], [[[2, -1], [1, 0]]], "a", [[[math.nan]]]]
)
def test_faulty_matrices_are_refused(matrices):
    assert "hmm_matrices" in refusal(HMM, file_keys={"hmm_matrices": matrices}, block_size=17)


@pytest.mark.parametrize("task", [HMM, pytest.param(GRID, marks=pytest.mark.slow)])
def test_the_probe_prints_each_layer_and_the_controls_and_draws(tmp_path, task):
    pytest.importorskip("matplotlib")
    final = fit("run", task, block_size=17, max_iters=3, save_best_checkpoint=False)
    rows = {row["state"]: row for row in probes.main(["run", f"--dataset={task}"])}
    assert [*rows][:4] == ["layer 0", "layer 1", "layer 2", "the untrained model"]
    assert rows["layer 2"]["r2"] == pytest.approx(final["val_belief_r2"], abs=1e-4)
    assert rows["layer 0"]["r2"] < rows["the last 4 tokens"]["r2"] < 1
    assert (tmp_path / "probes.png").stat().st_size > 5000
    if task == HMM:  # Mess3's next token gives its beliefs away
        best = rows["the true next-token distribution"]
        assert [best["r2"], best["longer_r2"]] == pytest.approx([1, 1])


@pytest.mark.slow
def test_an_experiment_judges_by_the_probe_and_tunes_by_the_loss(tmp_path, capsys):
    pytest.importorskip("scipy")
    text = (ROOT / "experiments/beliefs.py").read_text(encoding="utf-8")
    text += (
        "arms = {name: arms[name] for name in ('GPT', 'NextLat')}\nbudgets, trials, seeds = [1e9], 1, [0]\n"
    )
    text += "keys |= dict(compile=False, hmm_length=9)\n"
    compare.main([f"--experiment={write(tmp_path / 'short.py', text)}", "--out_dir=out"])
    out = capsys.readouterr().out
    assert "belief R2" in out and "higher is better" in out and "self-reported" not in out


def test_a_layer_that_only_the_forward_encoder_has_can_be_read():
    model = nanobst.Model(*toy(model="bst", n_layer=3, bst_backward_layers=1))
    second, last = model.belief_states("abc", layer=2), model.belief_states("abc")
    assert torch.equal(second.backward, last.backward) and not torch.equal(second.forward, last.forward)
    assert torch.equal(model.belief_states("abc", -4).backward, model.belief_states("abc", 0).backward)
    with pytest.raises(UserError, match="to 3"):
        model.belief_states("abc", layer=4)
