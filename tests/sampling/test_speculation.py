"""Self-speculative decoding writes what plain decoding writes."""

import itertools
from collections import Counter

import plain_objectives
import pytest
import torch
from runs import fit
from test_objectives import RIVALS
from tiny_checkpoints import random_checkpoint

import nanobst
from nanobst.errors import UserError
from nanobst.tokenizer.kinds import CharTokenizer


def random_model(name, chars="abcdefg", **keys):
    return nanobst.load(random_checkpoint(CharTokenizer(chars), **RIVALS[name], **keys))


@pytest.mark.parametrize(
    "name, keys", [*zip(RIVALS, itertools.cycle([{"n_kv_head": 2}, {"arch": "gpt2", "block_size": 12}]))]
)
@pytest.mark.mostly_slow(3)
def test_greedy_text_is_the_same(name, keys):
    """With 12 positions, the text outgrows the window."""
    model, prompts = random_model(name, **keys), ["a", "gfe", "abcdefgab", "ab<|endoftext|>c"]
    for limits in ({"min_new_tokens": 20}, {}, {"min_new_tokens": 20, "stop": "a"}, {"max_new_tokens": 0}):
        settings = dict(temperature=0, max_new_tokens=20) | limits
        for plain, fast in zip(
            *(model.generate(prompts, draft_tokens=n, **settings) for n in (0, 3)), strict=True
        ):
            assert (fast.tokens, fast.generated, fast.ending) == (plain.tokens, plain.generated, plain.ending)
            assert fast.score == pytest.approx(plain.score, abs=1e-3)


@pytest.mark.parametrize(
    "name, keys", [("nextlat", {"temperature": 1.5}), ("sequential", {"temperature": 2, "top_k": 2})]
)
@pytest.mark.slow
def test_sampled_text_has_the_models_own_distribution(name, keys):
    model, count = random_model(name, "abc", n_layer=1), 600
    samples = model.generate(
        "ab", num_samples=count, min_new_tokens=4, max_new_tokens=4, draft_tokens=2, **keys
    )
    seen, chi_square, cells = Counter(tuple(sample.tokens[1:3]) for sample in samples), 0.0, Counter()
    for text in itertools.product(range(3), repeat=3):
        states = model.network.encode(torch.tensor([[0, 1, *text[:-1]]]))[0, 1:]
        logits = model.network.predict(states)[:, :3] / keys["temperature"]
        logits[logits < logits.topk(keys.get("top_k", 3)).values[:, -1:]] = -torch.inf
        cells[text[1:]] += count * logits.softmax(-1)[range(3), text].prod().item()
    for cell, expected in cells.items():
        assert expected or not seen[cell]
        chi_square += (seen[cell] - expected) ** 2 / max(expected, 1)
    assert chi_square < 26  # p = 0.001 with 8 degrees of freedom
    assert {2, 3, 4} <= {sample.passes for sample in samples}  # drafts were both kept and refused


@pytest.mark.parametrize("name", ["linear", "parallel", "sequential"])
def test_a_heads_cached_draft_is_what_it_was_trained_to_give(name, monkeypatch):
    model, checked = random_model(name), []
    draft = model.network.draft

    def watched(past):
        for k, logits in enumerate(draft(past), 1):
            expected = plain_objectives.mtp_logits(model.network, past.tokens, past.states.size(1) - 1, k)
            checked.append(torch.allclose(logits, expected, atol=1e-4))
            yield logits

    monkeypatch.setattr(model.network, "draft", watched)
    model.generate("abc", min_new_tokens=24, max_new_tokens=24, draft_tokens=2, temperature=3)
    assert len(checked) > 10 and all(checked)


@pytest.mark.parametrize("name", ["nextlat", "linear"])
@pytest.mark.slow
def test_a_model_that_knows_its_text_writes_several_tokens_a_pass(tmp_path, name):
    (tmp_path / "a.txt").write_text("abcdefg" * 300)
    fit(
        tmp_path / "run",
        tmp_path / "a.txt",
        max_iters=80,
        decay_lr=False,
        eval_interval=0,
        init_std=0.1,
        **RIVALS[name],
    )
    [sample] = nanobst.load(tmp_path / "run").generate("ab", temperature=0, max_new_tokens=13, draft_tokens=2)
    assert sample.generated == "cdefgabcdefga" and sample.passes == 5


def test_what_cannot_draft_is_refused():
    with pytest.raises(UserError, match="nextlat or mtp"):
        nanobst.load(random_checkpoint()).generate("The", draft_tokens=2)
    with pytest.raises(UserError, match="speeds up AR"):
        random_model("linear").generate("a", draft_tokens=2, sampling_mode="beam")


@pytest.mark.parametrize("width, threads", [(16, 1), (512, 2)])
def test_a_small_model_checks_its_drafts_on_one_thread_and_leaves_the_others_to_its_caller(width, threads):
    model, seen = random_model("nextlat", n_embd=width, n_layer=1), []
    model.network.encoder.register_forward_pre_hook(lambda *_: seen.append(torch.get_num_threads()))
    torch.set_num_threads(2)
    try:
        pieces = model.stream("a", draft_tokens=2, min_new_tokens=6, max_new_tokens=6)
        assert {torch.get_num_threads() for _ in pieces} == {2}
    finally:
        torch.set_num_threads(1)
    assert seen[-1] == threads
