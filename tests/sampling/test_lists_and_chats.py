"""Lists of texts against one text at a time, chats, a model's own conventions, and models of the user's."""

import random

import numpy as np
import pytest
import torch
from plain_sampling import Plain, around, saved, toy

import nanobst
from nanobst.api import Model
from nanobst.errors import UserError
from nanobst.tokenizer.kinds import CharTokenizer, JsonTokenizer, load_tokenizer

KINDS = [{}, {"use_bst": True}, {"gpt_mode": "fim"}, {"arch": "gpt2", "block_size": 8}]


def texts(count, seed=0, longest=11):
    draws = random.Random(seed)
    return [
        "".join(draws.choices("abcdefghij", k=draws.randint(0, longest))) + "jihgfedcba"[n]
        for n in range(count)
    ]


@pytest.mark.parametrize("keys", KINDS)
@pytest.mark.mostly_slow
def test_a_prompt_in_a_list_gets_what_it_gets_alone(keys):
    model, starts = Model(*toy(**keys)), texts(9)
    goals = texts(9, 1, 2) if keys in KINDS[1:3] else [""] * 9
    asked = dict(num_samples=2, max_new_tokens=9, temperature=1.5)
    alone = [one for pair in zip(starts, goals, strict=True) for one in model.generate(*pair, **asked)]
    for size in (2, 100):
        batched = model.generate(starts, goals, rollout_batch_size=size, **asked)
        assert [(s.text, s.prompt, s.tokens, s.ending) for s in batched] == [
            (s.text, s.prompt, s.tokens, s.ending) for s in alone
        ]
        assert [s.score for s in batched] == pytest.approx([s.score for s in alone], abs=1e-3)


@pytest.mark.parametrize("name, keys", [("gpt", {}), ("diffusion", {}), ("mtp", {"draft_tokens": 1})])
def test_each_prompt_has_random_draws_of_its_own(name, keys):
    model = around(CharTokenizer("0123456789"), model=name)
    model.network.lm_head.weight.data.zero_()  # all digits are equally likely, so only the draws decide
    starts, asked = [f"{n:03}" for n in range(200)], dict(length=1, temperature=1, **keys)
    written = [sample.generated for sample in model.generate(starts, **asked)]
    assert all(8 <= written.count(digit) <= 35 for digit in "0123456789")
    assert [model.generate(start, **asked)[0].generated for start in starts[:9]] == written[:9]


def test_lists_in_other_modes_and_of_other_kinds():
    model, starts = Model(*toy(use_bst=True)), texts(3)
    for mode in ("reverse_AR", "beam"):
        asked = dict(goal="ab", sampling_mode=mode, max_new_tokens=4, rollout_count=3)
        alone = [model.generate(start, **asked)[0].text for start in starts]
        for given in (iter(starts), np.array(starts)):
            assert [sample.text for sample in model.generate(given, **asked)] == alone
    assert model.generate([]) == model.score([]) == model.belief_states([]) == []
    asked = dict(max_new_tokens=9, temperature=2)
    assert model.generate(["ab", "ab"], **asked) == model.generate("ab", num_samples=2, **asked)


@pytest.mark.parametrize("reverse", [False, True])
def test_scores_of_a_list_equal_the_plain_version(reverse):
    network, tokenizer = toy(use_bst=True, block_size=12)
    middles, starts, goals = [*texts(4), "", "ab<|endoftext|>c"], texts(6, 1, 4), texts(6, 2, 4)
    scores = Model(network, tokenizer).score(middles, starts, goals, reverse)
    for score, *parts in zip(scores, middles, starts, goals, strict=True):
        middle, start, goal = map(tokenizer.encode, parts)
        plain = Plain(network, tokenizer, start, goal, reverse, stride=3)
        expected = [
            plain.following(middle[n + 1 :] if reverse else middle[:n])[x] for n, x in enumerate(middle)
        ]
        torch.testing.assert_close(score, torch.tensor(expected), atol=1e-4, rtol=0)


def test_belief_states_of_each_layer():
    network, tokenizer = toy(use_bst=True)
    model, outputs = Model(network, tokenizer), []
    with network.backward_encoder.blocks[0].register_forward_hook(lambda *call: outputs.append(call[2])):
        network.encode(torch.tensor([[tokenizer.eos_id, 2, 1, 0]]), True)
    [first, _] = model.belief_states(["abc", "jjjjj"], layer=1)
    torch.testing.assert_close(first.backward, outputs[0][0, 1:].flip(0), atol=1e-4, rtol=0)
    assert torch.equal(model.belief_states("abc", layer=-3).forward, network.token_embedding.weight[:3])
    assert torch.equal(model.belief_states("abc", layer=2).forward, model.belief_states("abc").forward)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda model: model.generate([1, 2]), "number 1: start must be text, not the int 1.*decode"),
        (lambda model: model.generate(b"ab"), "not the bytes"),
        (lambda model: model.generate(["a", "xa"]), "number 2: .*'x'"),
        (lambda model: model.generate({"a", "b"}), "not the set"),
        (lambda model: model.generate("a", temprature=0), "did you mean temperature"),
        (lambda model: model.generate("a", num_samples="2"), "num_samples"),
        (lambda model: model.generate([{"role": "user"}], chat=True), "a role and a content"),
        (lambda model: model.score(["a", "b"], ["a"]), "text has 2 and start has 1"),
        (lambda model: model.score(None), "not the NoneType"),
        (lambda model: model.belief_states(torch.tensor([1])), "not the Tensor"),
        (lambda model: model.belief_states("a", layer=3), r"0 \(the embeddings\) to 2"),
        (lambda model: nanobst.load(["out"]), "not a list"),
    ],
)
def test_wrong_arguments_get_their_cause(call, message):
    with pytest.raises(UserError, match=message):
        call(Model(*toy()))


def test_any_end_token_ends_a_sample():
    network, tokenizer = toy()
    [whole] = Model(network, tokenizer).generate("ab", max_new_tokens=8, min_new_tokens=8)
    model = Model(network, tokenizer.with_conventions(end_ids=[whole.tokens[0]]))
    samples = model.generate("ab", num_samples=20, temperature=9)
    assert {sample.tokens[-1] for sample in samples} == {tokenizer.eos_id, whole.tokens[0]}
    assert not any(whole.generated[0] in sample.generated for sample in samples)
    assert len(model.generate("ab", max_new_tokens=8, min_new_tokens=8)[0].generated) == 8


def test_only_a_model_that_cannot_stop_is_held_to_the_declared_length():
    for gap, length in [(2, 3), (1, 9)]:
        model = Model(*toy(use_bst=True, bst_pair_minimum_gap=gap, answer_length=4))
        assert len(model.generate("ab", "c", max_new_tokens=9, min_new_tokens=9)[0].tokens) == length


def test_the_window_is_a_pretrained_models_whole_context(capsys):
    asked = dict(max_new_tokens=20, min_new_tokens=20, temperature=0)
    short, long = Model(*toy(block_size=4, pretrained_block_size=32)), Model(*toy(block_size=32))
    assert short.generate("abcdef", **asked) == long.generate("abcdef", **asked)
    assert not capsys.readouterr().err


@pytest.fixture
def sentencepiece():
    """It starts each text with a BOS and a space of its own making."""
    library = pytest.importorskip("tokenizers")
    vocabulary = {piece: n for n, piece in enumerate(["<s>", "</s>", "▁", "a", "b", "▁a", "▁b"])}
    backend = library.Tokenizer(library.models.BPE(vocabulary, [("▁", "a"), ("▁", "b")]))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.pre_tokenizer = library.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = library.decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = library.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return JsonTokenizer(backend.to_str())


def test_no_space_is_made_up_and_the_bos_comes_once(sentencepiece):
    model = around(sentencepiece, use_bst=True)
    plain = Plain(model.network, sentencepiece, [5], [4])  # ▁a, and b with no space
    plain.closing = [sentencepiece.eos_id] if sentencepiece.goal_suffix else []
    for text, start, token in [("b", "a", 4), (" b", "a", 6), ("b", "a ", 6), ("b", "<s> a", 4)]:
        assert model.score(text, start, "b").tolist() == pytest.approx(
            [plain.following([])[token].item()], abs=1e-4
        )
    assert (
        model.generate("<s> a", max_new_tokens=5)[0].tokens == model.generate("a", max_new_tokens=5)[0].tokens
    )
    assert torch.equal(model.score("<s> a"), model.score("a"))


def test_a_model_that_learned_to_write_the_space_is_not_given_it(sentencepiece):
    model = around(sentencepiece.with_conventions(writes_own_space=True))
    bare, spaced = (model.generate(start, num_samples=9, max_new_tokens=3) for start in ("a", "a "))
    assert [s.tokens for s in bare] == [s.tokens for s in spaced] and any(
        s.generated[:1] == " " for s in bare
    )
    assert [s.generated.removeprefix(" ") for s in bare] == [s.generated for s in spaced]


def test_a_chat_is_its_templates_text(capsys):
    tokenizer = load_tokenizer("byte")
    model, asked = around(tokenizer), dict(max_new_tokens=6, temperature=0)
    history = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ]
    opening = "<|endoftext|>system:\ns\n"
    prompts = [
        f"{opening}user:\nq\nassistant:\n",
        f"{opening}user:\na\nassistant:\nb<|endoftext|>user:\nc\nassistant:\n",
    ]
    expected = [sample.tokens for sample in model.generate(prompts, **asked)]
    samples = model.generate(["q", history], chat=True, system="s", **asked)
    assert [(sample.prompt, sample.tokens) for sample in samples] == list(zip("qc", expected, strict=True))
    assert model.generate(history, chat=True, system="s", **asked)[0].tokens == expected[1]
    assert capsys.readouterr().err.count("no chat template") == 1


OWN_MODEL = """
import torch
from model_gpt import GPT, MLP, Block

class Shifting(MLP):
    def forward(self, x):
        return super().forward(x + {shift} * torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], dim=1))

class Own(GPT):
    def __init__(self, config):
        super().__init__(config)
        self.encoder.blocks.append(Block(config))
        self.encoder.blocks[0].mlp = Shifting(config)
        self.register_buffer("order", torch.arange(config.vocab_size).roll(1))

    def predict(self, forward, backward=None, reverse=False):
        return super().predict(forward)[..., self.order]
"""


@pytest.mark.parametrize("shift", [0, 1])
def test_a_model_of_the_users_is_named_and_stays_whole(tmp_path, capsys, shift):
    (tmp_path / "own.py").write_text(OWN_MODEL.format(shift=shift))
    network, tokenizer = toy(model=str(tmp_path / "own.py"), tie_embeddings=True)
    saved(tmp_path / "own.pt", network, tokenizer)
    with pytest.raises(UserError, match="--model="):
        nanobst.load(tmp_path / "own.pt")
    model = nanobst.load(tmp_path / "own.pt", "cpu", model=tmp_path / "own.py")
    assert model.network.lm_head.weight is model.network.token_embedding.weight
    expected = [Plain(network, tokenizer, start, []).greedy(6) for start in ([0, 1, 2], [3])]
    samples = model.generate(["abc", "d"], temperature=0, max_new_tokens=6)
    assert [(s.tokens, pytest.approx(s.score, abs=1e-4)) for s in samples] == expected
    assert ("writes without one" in capsys.readouterr().err) == bool(shift)
    half = nanobst.load(tmp_path / "own.pt", "cpu", "bfloat16", model=tmp_path / "own.py")
    assert half.network.order.dtype == torch.int64
