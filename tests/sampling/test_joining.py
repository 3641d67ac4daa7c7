"""Weighing draws by their goal, against the listed distribution; and tokens that reach across an edge."""

import itertools
import json
import math
import random
from collections import Counter

import pytest
import torch
from plain_sampling import Plain, around, saved, toy

import nanobst
import sample
from nanobst.api import Model
from nanobst.sampling import joining
from nanobst.sampling.windows import Window
from nanobst.tokenizer.kinds import JsonTokenizer

KINDS = {
    "gpt": {},
    "bst": dict(model="bst", bst_told_gaps=4),
    "joint_bst": dict(model="joint_bst", bst_told_gaps=4),
    "fim": dict(gpt_mode="fim"),
}
EXACT = dict(temperature=1, top_k=None)


def small(kind):
    return toy("abc", n_layer=1, n_embd=16, init_std=0.25, **KINDS[kind])


@torch.no_grad()
def log_prob_of(network, tokenizer, start, middle, goal, reverse=False):
    """Of the whole text, less the part that all middles share, in one pass and with no sampler."""
    eos, (start, middle, goal) = tokenizer.eos_id, map(tokenizer.encode, (start, middle, goal))
    near, text = [eos, *start], [*middle, *goal, eos]
    if tokenizer.fim_id is not None:
        near, text = [eos, *goal, tokenizer.fim_id, *start], [*middle, eos]
    if reverse:
        near, text = [eos, *goal[::-1]], [*middle[::-1], *start[::-1], eos]
    states = network.encode(torch.tensor([near + text[:-1]]), reverse)[0, -len(text) :]
    logits = (
        network.predict(network.encode(torch.tensor([[eos]]))[0], states, True)
        if reverse
        else network.predict(states)
    )
    return logits.log_softmax(-1)[range(len(text)), text].sum().item()


def conditional(network, tokenizer, length, reverse=False):
    sizes = range(length[0], length[-1] + 1)
    middles = ["".join(own) for size in sizes for own in itertools.product("abc", repeat=size)]
    odds = torch.tensor([log_prob_of(network, tokenizer, "ab", middle, "ca", reverse) for middle in middles])
    return dict(zip(middles, odds.softmax(0).tolist(), strict=True))


def distance(samples, true):
    """Total variation."""
    counts = Counter(each.generated for each in samples)
    assert counts.keys() <= true.keys()
    return sum(abs(counts[middle] / len(samples) - chance) for middle, chance in true.items()) / 2


@pytest.mark.mostly_slow(5)
@pytest.mark.parametrize("length", [(2,), (1, 3)])
@pytest.mark.parametrize("kind, mode", [*((kind, "AR") for kind in KINDS), ("bst", "reverse_AR")])
def test_fill_ins_tend_to_the_true_conditional_as_the_tries_grow(kind, mode, length):
    network, tokenizer = small(kind)
    true, model = conditional(network, tokenizer, length, mode != "AR"), Model(network, tokenizer)
    keys = dict(sampling_mode=mode, length=length, rollout_batch_size=2000, **EXACT)
    most = 96 if kind == "bst" else 32  # an untrained head is a poor proposal
    found = [distance(model.generate("ab", "ca", 200, join_tries=tries, **keys), true) for tries in (1, most)]
    floor = sum(
        math.sqrt(chance * (1 - chance) / (2 * math.pi * 200)) for chance in true.values()
    )  # of exact draws
    assert found[1] < floor + 0.1 < found[0]


@pytest.mark.parametrize("kind", KINDS)
def test_at_temperature_0_it_finds_the_likeliest_whole_text(kind):
    network, tokenizer = small(kind)
    true = conditional(network, tokenizer, (1, 2))
    samples = Model(network, tokenizer).generate("ab", "ca", 2, temperature=0, length=(1, 2), join_tries=200)
    assert [each.generated for each in samples] == [max(true, key=true.get)] * 2


@pytest.mark.parametrize("length", [(), (5,), (2, 40)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_depends_on_neither_its_batch_nor_the_cache(kind, length):
    network, tokenizer = toy(block_size=16, **KINDS[kind])  # a range outgrows this context
    model, keys = Model(network, tokenizer), dict(length=length, join_tries=3, max_new_tokens=9)
    starts, goals = ["a", "abcdef", "", "de"], ["b", "hij", "b", ""]
    alone = [
        model.generate(*pair, rollout_batch_size=2, **keys)[0] for pair in zip(starts, goals, strict=True)
    ]
    network.use_cache = False
    for each in model, Model(*toy(block_size=16, **KINDS[kind])):
        assert [own.tokens for own in each.generate(starts, goals, **keys)] == [own.tokens for own in alone]
    assert [each.reaches_goal is None for each in alone] == [False, False, False, True]
    *pieces, whole = model.stream("a", "b", **keys)
    assert "".join(pieces) == whole.generated == alone[0].generated


def test_a_score_is_that_of_the_tokens_that_are_kept():
    network, tokenizer = toy(**KINDS["bst"])
    for each in Model(network, tokenizer).generate("abc", "hij", 4, length=(1, 6)):
        plain = Plain(network, tokenizer, tokenizer.encode("abc"), tokenizer.encode("hij"), length=(1, 6))
        scores = [plain.following(each.tokens[:n])[token] for n, token in enumerate(each.tokens)]
        assert each.score == pytest.approx(sum(scores).item(), abs=1e-4)


def tokens_read(model, *texts, **keys):
    counts = []
    with model.network.encoders()[0].register_forward_pre_hook(
        lambda _, given: counts.append(given[0].shape[:2].numel())
    ):
        model.generate(*texts, **keys)
    return sum(counts)


@pytest.mark.parametrize("kind", KINDS)
def test_the_prompt_is_encoded_once(kind):
    model, keys = (
        Model(*toy(block_size=128, **KINDS[kind])),
        dict(length=3, join_tries=12, rollout_batch_size=4),
    )
    short, long = (tokens_read(model, "ab" * size, "ca", **keys) for size in (15, 45))
    assert long - short == 60


def test_a_miss_is_said(tmp_path, capsys):
    network, tokenizer = toy()
    network.lm_head.weight.data[tokenizer.encode("j")] = 0
    network.lm_head.weight.data *= 5  # so j is all but impossible
    flags = [saved(tmp_path / "m.pt", network, tokenizer), "--start=ab", "--num_samples=1", "--json"]
    for goal, reaches in ("j", False), ("a", True):
        sample.main([*flags, f"--goal={goal}"])
        out, err = capsys.readouterr()
        assert json.loads(out)["reaches_goal"] == reaches != ("misses its goal" in err)


def test_a_prompt_file_may_call_its_goal_a_suffix(tmp_path, capsys):
    (tmp_path / "p.jsonl").write_text('{"prefix": "ab", "suffix": "cd"}\n')
    sample.main([saved(tmp_path / "m.pt", *toy()), f"--prompts={tmp_path / 'p.jsonl'}", "--json"])
    assert json.loads(capsys.readouterr().out).items() >= {"prompt": "ab", "goal": "cd"}.items()


# ---- Edges inside a token

TEXTS = [
    "1: the elephant carries a green umbrella (today).",
    "2: on Wednesday, our giraffe paints its lantern!",
    "3: def f(items):\n    return [café for naïve in items]",
]


@pytest.fixture(scope="module", params=["gpt", pytest.param("joint_bst", marks=pytest.mark.slow)])
def memoriser(request, tmp_path_factory):
    pytest.importorskip("tokenizers")
    folder, rng = tmp_path_factory.mktemp("memoriser"), random.Random(0)
    (folder / "train.txt").write_text(
        "".join(rng.choice(TEXTS) + "<|endoftext|>" for _ in range(900)), "utf-8"
    )
    (folder / "val.txt").write_text("the end<|endoftext|>" * 20)
    nanobst.train(
        dataset=str(folder), model=request.param, tokenizer="bpe:320", out_dir=str(folder / "run"), n_layer=2,
        n_head=2, n_embd=32, block_size=48, batch_size=8, gradient_accumulation_steps=1, max_iters=150,
        optimizer="muon", learning_rate=2e-2, eval_iters=1, compile=False, save_best_checkpoint=False,
        shift_windows=True, log_interval=150, device="cpu", dtype="float32",
    )  # fmt: skip
    return nanobst.load(folder / "run")


def test_a_memorised_text_is_restored_from_any_cut(memoriser):
    rng, cuts = random.Random(0), []
    while len(cuts) < 40:
        text = rng.choice(TEXTS)
        first = rng.randrange(1, len(text) - 1)
        last = min(first + rng.choice([1, 2, 5, 20]), len(text) - 1)
        if text[first:last].strip():
            cuts.append((text[:first], text[last:], text))
    starts, goals, texts = zip(*cuts, strict=True)
    keys = dict(temperature=0, max_new_tokens=24)
    assert [each.text for each in memoriser.generate(starts, goals, **keys)] == list(texts)
    assert [each.text for each in memoriser.generate(starts, temperature=0)] == list(texts)
    unhealed = memoriser.generate(starts, goals, token_healing=False, **keys)
    assert sum(each.text == text for each, text in zip(unhealed, texts, strict=True)) < len(texts) / 2


@pytest.mark.parametrize("keys", [{}, {"sampling_mode": "beam", "rollout_count": 3}, {"stop": "phant c"}])
def test_a_healed_sample_knows_the_ids_that_it_follows(memoriser, keys):
    *pieces, whole = memoriser.stream("1: the ele", temperature=0, **keys)
    assert "".join(pieces) == whole.generated and TEXTS[0].startswith(whole.text) and len(whole.text) > 16
    assert (whole.prompt_tokens + whole.tokens)[:6] == memoriser.tokenizer.encode_prompt(TEXTS[0])[:6]


def test_a_stop_text_in_the_prompts_last_token_stops_nothing(memoriser):
    assert memoriser.generate("1: the ele", temperature=0, stop="e")[0].generated == "phant carrie"


def test_a_template_is_filled_across_its_spaces(memoriser):
    [filled] = memoriser.fill("1: the ___ carries a gr___brella (today).", temperature=0, max_new_tokens=8)
    assert filled.gaps == ["elephant", "een um"]


def letters_and_pairs():
    library = pytest.importorskip("tokenizers")
    vocabulary = {piece: n for n, piece in enumerate(["<|endoftext|>", "a", "b", "ab"])}
    backend = library.Tokenizer(library.models.BPE(vocabulary, [("a", "b")]))
    backend.add_special_tokens(["<|endoftext|>"])
    backend.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = library.decoders.ByteLevel()
    tokenizer = JsonTokenizer(backend.to_str())
    tokenizer.prompt_prefix = [tokenizer.eos_id]
    return tokenizer


@pytest.mark.parametrize(
    "keys, mode", [({}, "AR"), ({"model": "bst"}, "reverse_AR"), ({"model": "mtp"}, "AR")]
)
def test_a_prompt_ends_in_a_longer_token_with_the_models_own_odds(keys, mode):
    model, reverse = around(letters_and_pairs(), **keys), mode != "AR"
    texts, (own, longer) = (("", "bb"), (2, 3)) if reverse else (("aa", ""), (1, 3))
    log_probs = Plain(
        model.network, model.tokenizer, *(([], [2]) if reverse else ([1], [])), reverse
    ).following([])
    more = dict(draft_tokens=2) if keys.get("model") == "mtp" else {}
    samples = model.generate(*texts, 400, sampling_mode=mode, length=1, **EXACT | more)
    healed = [each for each in samples if each.tokens == [longer] and len(each.generated) == 1]
    assert len(healed) / 400 == pytest.approx(log_probs[[longer, own]].softmax(0)[0].item(), abs=0.07)
    assert {each.generated for each in healed} == {"a" if reverse else "b"}


def test_past_its_context_a_fim_gpt_keeps_each_cut_of_its_goal_whole(monkeypatch, capsys):
    model, seen, of = around(letters_and_pairs().with_fim(), gpt_mode="fim", block_size=16), set(), Window.of

    def spy(window, text, end=None):
        seen.update([tuple(text[: window.pinned])] if len(text) > window.size else [])
        return of(window, text, end)

    monkeypatch.setattr(Window, "of", spy)
    model.fill("bbb___bb", length=14)
    assert seen == {(0, 2, 2, model.tokenizer.fim_id), (0, 2, model.tokenizer.fim_id)}
    assert "longer than the context" in capsys.readouterr().err


def test_healing_reads_the_prompt_no_more_than_once():
    model = around(letters_and_pairs(), block_size=128)
    short, long = (tokens_read(model, "b" * size + "a", "", 4, length=3) for size in (30, 90))
    assert long - short == 60


def test_a_search_tries_other_healed_tokens_too(memoriser):
    samples = memoriser.generate("1: the ", num_samples=3, sampling_mode="beam", max_new_tokens=1)
    assert len({each.generated for each in samples}) == 3


@pytest.mark.parametrize("goal, is_open", [("b", True), ("b", False), ("b" + "ab" * 40, False)])
def test_all_ways_to_meet_a_goal_are_scored_on_the_same_text(goal, is_open):
    model = around(letters_and_pairs())
    ways = joining._ways(model._tasks("b", goal, 1, open_goal=is_open)[0])
    uncut, cut = (way.task.goal_part + model.tokenizer.decode(way.ahead) for way in ways)
    assert uncut == cut and (goal + "<|endoftext|>" * (not is_open)).startswith(cut)


def test_drafted_tokens_need_no_prompt():
    model, keys = Model(*toy(model="mtp", documents=False)), dict(temperature=0, max_new_tokens=3)
    assert [each.tokens for each in model.generate(["", "a"], draft_tokens=2, **keys)] == [
        each.tokens for each in model.generate(["", "a"], **keys)
    ]
