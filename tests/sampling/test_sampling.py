"""The cached, batched sampler against the plain one, through the Python API."""

import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from plain_sampling import MODES, Plain, around, assert_as_plain, toy

from nanobst.api import Model, Sample
from nanobst.batch import Batch
from nanobst.checkpoint.format import Checkpoint, write_weights
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.paths import checkout_root
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.drafts import choose
from nanobst.sampling.kv_cache import CachedReader
from nanobst.sampling.prompts import default_texts
from nanobst.sampling.windows import Window
from nanobst.tasks.stargraph import StarGraphs
from nanobst.tokenizer.kinds import IdsTokenizer, StarGraphTokenizer, load_tokenizer
from nanobst.training.previews import preview

FLAVOURS = [{}, {"arch": "gpt2", "bias": True}, {"n_kv_head": 2, "qk_norm": True, "token_shift": True}]


@pytest.mark.parametrize("mode, flavour", [*zip(MODES, FLAVOURS + FLAVOURS[::-1], strict=True)])
def test_every_mode_equals_the_plain_version(mode, flavour):
    assert_as_plain(*toy(use_bst=True, **flavour), mode, "abc", "hij")


@pytest.mark.parametrize("mode", ["beam", "reverse_goal_cond_plan"])
def test_a_batch_of_one_is_the_one_at_a_time_search(mode):
    assert_as_plain(*toy(use_bst=True, seed=3), mode, "ab", "cd", rollouts=12, at_once=1)


@pytest.mark.parametrize("documents", [True, False])
@pytest.mark.parametrize("start, goal", [("", ""), ("ab", ""), ("", "cd")])
@pytest.mark.parametrize("mode", ["goal_cond_plan", "reverse_goal_cond_plan"])
def test_plans_with_an_empty_side(mode, start, goal, documents):
    assert_as_plain(*toy(use_bst=True, documents=documents, seed=5), mode, start, goal, limit=5, rollouts=6)


@pytest.mark.parametrize("mode, stride", [*zip(MODES, [1, 3] * 3, strict=True)])
def test_past_the_context(mode, stride):
    model = toy("abcdefghijklmnopqrstuvwxyz", use_bst=True, block_size=8, arch="gpt2", seed=1)
    samples = assert_as_plain(*model, mode, "abcde", "hij", limit=10, rollouts=4, stride=stride)
    assert max(len(sample.tokens) for sample in samples) > 6


@pytest.mark.parametrize(
    "keys", [*FLAVOURS, {"eos": False}, {"document_mask": False}, {"gpt_mode": "fim"}, {"vocab_size": 64}]
)
def test_gpts_equal_the_plain_version(keys):
    network, tokenizer = toy("abcdefghijklmnopqrstuvwxyz", block_size=12, **keys)
    goal = "xyz" if "gpt_mode" in keys else ""
    starts = ["abc", "abcdefghijklmnopqrs"]
    for start in starts + (["ab<|endoftext|>cd"] if tokenizer.eos_id >= 0 and not goal else []):
        assert_as_plain(network, tokenizer, "AR", start, goal, limit=16)
    assert_as_plain(network, tokenizer, "beam", "abc", goal, limit=4)


@pytest.mark.parametrize("mode", MODES)
def test_without_the_document_mask_only_the_forward_encoder_reads_across_an_eos(mode):
    model = toy(use_bst=True, document_mask=False, seed=2)
    assert_as_plain(*model, mode, "ab<|endoftext|>c", "d<|endoftext|>ef", limit=4, rollouts=3)
    assert_as_plain(
        *toy(use_bst=True, document_mask=False, documents=False), mode, "a", "", limit=4, rollouts=3
    )


@pytest.mark.parametrize("mode", ["reverse_beam", "goal_cond_plan"])
@pytest.mark.mostly_slow
def test_enough_rollouts_find_what_enumeration_finds(mode):
    beats_greedy = 0
    for seed in range(3):
        network, tokenizer = toy("abc", use_bst=True, n_layer=1, seed=seed)
        plain = Plain(network, tokenizer, [0, 1], [2, 0], reverse=mode.startswith("reverse"))
        texts = list(plain.everything(3))
        if mode.endswith("plan"):
            texts = [(plain.plan_score(middle, log_prob), middle) for log_prob, middle in texts]
        score, best = max(texts, key=lambda item: item[0] if mode.endswith("plan") else plain.rank(*item))
        [found] = Model(network, tokenizer).generate("ab", "ca", sampling_mode=mode, max_new_tokens=3)
        assert (found.tokens, found.score) == (best, pytest.approx(score, abs=1e-4))
        beats_greedy += best != plain.greedy(3)[0]
    assert beats_greedy


def test_the_cache_survives_any_order_of_reads():
    network, tokenizer = toy("abcd", block_size=7, n_kv_head=1)
    plain, draws = Plain(network, tokenizer, [], [], stride=2), random.Random(0)
    reader, texts = CachedReader(network, False, Window(7, 2, tokenizer.eos_id), 3, 7), [[0], [0], [1]]
    with torch.no_grad():
        for _ in range(40):
            count = draws.randint(1, 4)
            more = [draws.choices(range(5), [3, 3, 3, 3, 1], k=count) for _ in texts]
            texts = [
                text[: len(text) - draws.choice([0, 0, 2])] + new
                for text, new in zip(texts, more, strict=True)
            ]
            reader.swap(draws.randrange(3), draws.randrange(3))
            for text, states in zip(texts, reader.read(texts, count), strict=True):
                expected = [plain.state(text[: len(text) - back], False) for back in reversed(range(count))]
                torch.testing.assert_close(states, torch.stack(expected), atol=1e-4, rtol=0)


def test_a_search_encodes_no_token_of_a_parent_again():
    model, seen = Model(*toy(use_bst=True)), []
    model.network.forward_encoder.register_forward_pre_hook(lambda _, args: seen.append(args[1].shape[1]))
    keys = dict(
        sampling_mode="beam", max_new_tokens=8, min_new_tokens=8, rollout_count=30, rollout_batch_size=4
    )
    model.generate("abcde", "j", **keys)
    assert seen[0] == 6 and len(seen) > 20 and set(seen[1:]) == {1}


def test_a_sample_depends_on_the_seed_and_its_number_alone():
    model = Model(*toy())

    def tokens(count, **keys):
        return [
            s.tokens
            for s in model.generate("ab", num_samples=count, max_new_tokens=12, temperature=2, **keys)
        ]

    many = tokens(7)
    assert many == tokens(7, rollout_batch_size=1) == tokens(7, rollout_batch_size=3) != tokens(7, seed=1)
    assert many[:2] == tokens(2) and len({len(sample) for sample in many}) > 1


@pytest.mark.parametrize(
    "keys, expected",
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8, "top_k": None}, [0, 5 / 9, 1 / 6, 5 / 18]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [0.01 / 0.345, 0.25 / 0.345, 0.0225 / 0.345, 0.0625 / 0.345]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 1e300}, [0.25] * 4),
    ],
)
def test_draws_follow_the_distribution(keys, expected):
    log_probs = torch.tensor([0.1, 0.5, 0.15, 0.25, 0]).log().expand(1001, -1)
    counts = Counter(
        choose(log_probs, torch.linspace(0, 1, 1001), Decoding(**{"temperature": 1} | keys)).tolist()
    )
    assert [counts[token] / 1001 for token in range(4)] == pytest.approx(expected, abs=0.003)
    assert counts[4] == 0


def test_padding_and_fim_are_never_written():
    network, tokenizer = toy(gpt_mode="fim", vocab_size=64)
    samples = Model(network, tokenizer).generate("a", "b", 40, temperature=50, max_new_tokens=20)
    assert {token for sample in samples for token in sample.tokens} == set(range(tokenizer.plain_size))


@pytest.mark.parametrize("mode", ["AR", "reverse_AR", "goal_cond_plan"])
def test_stop_text_ends_a_sample(mode):
    model = Model(*toy(use_bst=True))
    keys = dict(sampling_mode=mode, max_new_tokens=12, min_new_tokens=12, rollout_count=1)
    [whole] = model.generate("a", "b", **keys)
    stop = whole.generated[5:7]
    [cut] = model.generate("a", "b", stop=stop, **keys)
    before, after = whole.generated.partition(stop)[0], whole.generated.rpartition(stop)[2]
    assert (cut.generated, cut.ending) == (stop + after if mode == "reverse_AR" else before + stop, "stop")


def test_streaming_never_splits_a_character():
    model = around(load_tokenizer("byte"))
    model.network.lm_head = torch.nn.Linear(16, 257)
    torch.nn.init.zeros_(model.network.lm_head.weight)
    torch.nn.init.constant_(model.network.lm_head.bias, -50)
    model.network.lm_head.bias.data[list("é!".encode())] = 0
    pieces, texts = [], []
    for event in model.stream("x", num_samples=3, max_new_tokens=25):
        if isinstance(event, Sample):
            assert "".join(pieces) == event.generated == bytes(event.tokens).decode(errors="replace")
            texts.append(pieces)
            pieces = []
        else:
            pieces.append(event)
    assert len(texts[0]) > 8 and "é" in "".join(texts[0])


@pytest.mark.parametrize("mode", ["AR", "reverse_AR"])
def test_the_text_has_the_separators_of_its_tokenizer(mode):
    model = around(IdsTokenizer(9, 0), use_bst=True)
    [sample] = model.generate("1 2", "3 4", sampling_mode=mode, max_new_tokens=4, min_new_tokens=4)
    assert sample.text == " ".join(map(str, [1, 2, *sample.tokens, 3, 4]))


@pytest.mark.parametrize("keys", [{"use_bst": True}, {"gpt_mode": "fim"}])
@pytest.mark.parametrize("block_size", [1, 8])
def test_long_and_empty_input_never_crashes(keys, block_size, capsys):
    model = Model(*toy(block_size=block_size, arch="gpt2", **keys))
    for mode in MODES if "use_bst" in keys else ["AR"]:
        for start, goal in [
            ("", ""),
            ("abc" * 9, "de" * 9),
            ("a<|endoftext|>", "<|endoftext|>b<|endoftext|>"),
        ]:
            for limit in (0, 4):
                [sample] = model.generate(
                    start, goal, sampling_mode=mode, max_new_tokens=limit, rollout_count=3
                )
                assert len(sample.tokens) <= limit and np.isfinite(sample.score)
    assert capsys.readouterr().err.count("longer than the context") == 1


@pytest.mark.parametrize("reverse", [False, True])
def test_score_is_that_of_generation(reverse):
    model = Model(*toy(use_bst=True))
    mode = "reverse_AR" if reverse else "AR"
    [sample] = model.generate("ab", "cd", sampling_mode=mode, max_new_tokens=6, min_new_tokens=6)
    scores = model.score(sample.generated, "ab", "cd", reverse)
    assert scores.sum().item() == pytest.approx(sample.score, abs=1e-4)
    first = Plain(model.network, model.tokenizer, [0, 1], [2, 3], reverse).following([])
    assert scores[-reverse].item() == pytest.approx(first[sample.tokens[-reverse]].item(), abs=1e-4)
    assert model.score("").shape == (0,)


def test_belief_states_are_those_of_training():
    network, tokenizer = toy(use_bst=True)
    tokens, forward, backward = Model(network, tokenizer).belief_states("badge")
    row = torch.tensor([[tokenizer.eos_id, *tokens, tokenizer.eos_id]])
    torch.testing.assert_close(forward, network.encode(row)[0, 1:-1], atol=1e-4, rtol=0)
    torch.testing.assert_close(
        backward, network.encode(row.flip(1), True)[0].flip(0)[1:-1], atol=1e-4, rtol=0
    )
    assert Model(*toy()).belief_states("badge" * 20).backward is None


def test_a_diverged_model_is_named():
    network, tokenizer = toy()
    network.lm_head.weight.data[3] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        Model(network, tokenizer).generate("a")


def test_a_star_graph_bst_writes_exactly_one_path():
    graphs = StarGraphs(Config(), "val")
    keys = dict(block_size=graphs.width, context_length=graphs.context_length, bst_pair_minimum_gap=2)
    model = around(StarGraphTokenizer(50), use_bst=True, **keys)
    start, goal = default_texts(model.tokenizer, model.config, Decoding())
    assert len(model.tokenizer.encode(start)) == graphs.context_length + 1 and start.endswith("=")
    for mode in ("AR", "reverse_AR"):
        assert len(model.generate(start, goal, sampling_mode=mode, min_new_tokens=99)[0].tokens) == 5
    with pytest.raises(UserError, match="give one"):
        default_texts(model.tokenizer, replace(model.config, stargraph_degree=3), Decoding())


@pytest.mark.parametrize(
    "keys, mode", [({}, "AR"), ({"gpt_mode": "fim"}, "AR"), *(({"use_bst": True}, mode) for mode in MODES)]
)
def test_previews_take_odd_rows_and_leave_the_random_state_alone(keys, mode):
    network, tokenizer = toy(block_size=12, **keys)
    eos, mark = tokenizer.eos_id, tokenizer.fim_id or 9
    rows = torch.tensor([[eos, 1, 2, mark, *range(8), eos], [eos] * 13, [*range(10), 1, 2, 3]])
    batch = Batch(rows, torch.ones(3, 12, dtype=torch.bool))
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    with torch.autocast("cpu", torch.bfloat16):
        lines = preview(network, tokenizer, batch, mode, 1)
    assert len(lines) == 3 and lines[2].startswith("abcd[") and all(line.isprintable() for line in lines)
    assert torch.equal(before[0], torch.get_rng_state()) and before[2] == random.getstate()
    assert np.array_equal(before[1], np.random.get_state()[1])
    assert preview(network, tokenizer, Batch(rows, ~batch.scored), mode, 1) == []


@pytest.mark.slow
def test_the_package_is_lazy_and_finds_the_models_from_anywhere(tmp_path):
    network, tokenizer = toy(use_bst=True)
    write_weights(tmp_path / "model.pt", Checkpoint(network.config, tokenizer, network.state_dict()))
    code = f"""
import sys
sys.path.insert(0, {str(checkout_root())!r})
import nanobst
sys.path.pop(0)
assert "torch" not in sys.modules
print(nanobst.load("model.pt", device="cpu").generate("ab", "cd", max_new_tokens=5)[0].text)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    expected = Model(network, tokenizer).generate("ab", "cd", max_new_tokens=5)[0].text
    assert done.stdout == expected + "\n", done.stderr
