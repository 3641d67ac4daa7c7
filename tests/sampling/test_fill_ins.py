"""Lengths, goals that do not end the text, and templates."""

import json

import pytest
import torch
from plain_sampling import MODES, Plain, around, assert_as_plain, saved, toy

import sample
from nanobst.api import Model
from nanobst.errors import UserError
from nanobst.tokenizer.kinds import JsonTokenizer

LEAN = dict(use_bst=True, bst_told_gaps=4, bst_backward_layers=1, bst_head_width=24, token_shift=True)


def eager_to_stop(**keys):
    """A model whose likeliest token is always the EOS."""
    network, tokenizer = toy(**LEAN | keys)
    network.lm_head.register_forward_hook(
        lambda _, __, logits: logits + 9 * (torch.arange(logits.size(-1)) == tokenizer.eos_id)
    )
    return Model(network, tokenizer)


@pytest.mark.parametrize("mode, length", [*zip(MODES, [(6,), (2, 16)] * 3, strict=True)])
def test_with_a_length_every_mode_equals_the_plain_version(mode, length):
    samples = assert_as_plain(*toy(**LEAN), mode, "abc", "hij", limit=length[-1], rollouts=4, length=length)
    assert all(length[0] <= len(each.generated) <= length[-1] for each in samples)


@pytest.mark.parametrize("start, goal", [("", "hij"), ("abc", "")])
@pytest.mark.parametrize("mode", ["AR", "reverse_AR"])
def test_no_gap_is_told_beside_an_empty_side(mode, start, goal):
    assert_as_plain(*toy(**LEAN), mode, start, goal, limit=5, length=(5,))


@pytest.mark.parametrize("mode", ["AR", "goal_cond_plan", "reverse_beam"])
def test_an_open_goal_is_read_without_an_eos(mode):
    opened = assert_as_plain(*toy(**LEAN), mode, "abc", "hij", rollouts=3, open_goal=True)
    assert opened[0].score != assert_as_plain(*toy(**LEAN), mode, "abc", "hij", rollouts=3)[0].score


@pytest.mark.parametrize("mode", MODES)
def test_a_model_that_would_stop_at_once_writes_something_unless_nothing_is_allowed(mode):
    model, keys = eager_to_stop(), dict(sampling_mode=mode, temperature=0, rollout_count=5)
    assert model.generate("ab", "cd", **keys)[0].generated
    assert len(model.generate("ab", "cd", length=9, max_new_tokens=3, **keys)[0].generated) == 9
    if not mode.endswith("plan"):
        assert not model.generate("ab", "cd", length=(0, 20), **keys)[0].generated


@pytest.mark.parametrize("mode", ["AR", "reverse_beam"])
def test_spaces_alone_do_not_end_a_fill_in(mode):
    network, tokenizer = toy("ab \n", **LEAN)
    liking = torch.zeros(tokenizer.vocab_size)
    liking[tokenizer.eos_id], liking[tokenizer.encode(" \n")] = 20, 1
    network.lm_head.register_forward_hook(lambda _, __, logits: logits + liking)
    model, keys = (
        Model(network, tokenizer),
        dict(sampling_mode=mode, rollout_count=30, max_new_tokens=12, join_tries=1),
    )
    ended = [each.generated for each in model.generate("ab", "ba", 30, **keys) if each.ending == "eos"]
    assert all(text.strip() for text in ended) and any(text != text.strip() for text in ended)
    assert_as_plain(network, tokenizer, mode, "ab", "ba")


def test_without_a_penalty_a_beam_finds_the_most_probable_text():
    network, tokenizer = toy("abc", use_bst=True, n_layer=1)
    _, best = max(Plain(network, tokenizer, [0, 1], [2, 0]).everything(3))
    keys = dict(sampling_mode="beam", max_new_tokens=3, length_penalty=0)
    assert Model(network, tokenizer).generate("ab", "ca", **keys)[0].tokens == best


@pytest.mark.parametrize("length", [(), (7,), (1, 15)])
def test_a_batch_with_and_without_goals_equals_one_call_each(length):
    model, starts, goals = eager_to_stop(), ["a", "abc", "", "de"], ["", "hij", "b", "f"]
    alone = [model.generate(start, goal, length=length)[0] for start, goal in zip(starts, goals, strict=True)]
    assert [each.tokens for each in model.generate(starts, goals, length=length)] == [
        each.tokens for each in alone
    ]


@pytest.mark.parametrize("keys", [{"use_bst": True}, {"gpt_mode": "fim", "bst_told_gaps": 4}])
def test_a_model_that_cannot_be_told_a_length_says_so(capsys, keys):
    assert len(Model(*toy(**keys)).generate("ab", "cd", length=5, join_tries=1)[0].generated) == 5
    assert "may not join the goal" in capsys.readouterr().err


def test_a_template_is_filled_gap_by_gap_and_only_its_last_piece_ends_the_text():
    model, keys = Model(*toy("abcdefghij ", **LEAN)), dict(temperature=0, length=4)
    [filled] = model.fill("ab ___ cd ____ ef", **keys)
    [first] = model.generate("ab ", " cd ", open_goal=True, **keys)
    [second] = model.generate(first.text, " ef", **keys)
    assert (filled.text, filled.gaps) == (second.text, [first.generated, second.generated])
    assert len({each.text for each in model.fill("___ab___", 4, length=6)}) == 4


def test_a_word_tokenizer_writes_the_space_before_a_gap_itself():
    library = pytest.importorskip("tokenizers")
    vocabulary = {piece: n for n, piece in enumerate(["<|endoftext|>", *"Ġabc", "Ġa", "Ġb", "Ġc"])}
    backend = library.Tokenizer(library.models.BPE(vocabulary, [("Ġ", letter) for letter in "abc"]))
    backend.add_special_tokens(["<|endoftext|>"])
    backend.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = library.decoders.ByteLevel()
    model, keys = (
        around(JsonTokenizer(backend.to_str()), **LEAN),
        dict(length=2, temperature=0, token_healing=False),
    )
    [filled] = model.fill("a ___ b ___ c", **keys)
    assert filled.gaps[0] == model.generate("a", " b", open_goal=True, **keys)[0].generated.removeprefix(" ")
    assert filled.gaps[1] == model.generate(f"a {filled.gaps[0]} b", " c", **keys)[0].generated.removeprefix(
        " "
    )


def test_the_command_fills_a_template(tmp_path, capsys):
    flags = [saved(tmp_path / "m.pt", *toy(**LEAN)), "--template=ab___cd___ef", "--length=3"]
    sample.main([*flags, "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["text"] == "ab{}cd{}ef".format(*found["gaps"]) and len(found["text"]) == 12
    sample.main(flags)
    assert capsys.readouterr().out.startswith(found["text"] + "\n---")
    (tmp_path / "saved.txt").write_bytes("ab___cd___ef\r\n".encode("utf-16"))
    sample.main([*flags, f"--template=FILE:{tmp_path / 'saved.txt'}", "--json"])
    assert json.loads(capsys.readouterr().out) == found
    with pytest.raises(UserError, match="drop goal"):
        sample.main([*flags, "--goal=a"])


@pytest.mark.parametrize(
    "template, keys, message",
    [
        ("ab", {}, "no gap"),
        ("a___ ___b", {}, "make them one"),
        ("a___" * 1001, {}, "over the limit"),
        ("a___b", {"length": (5, 2)}, "smaller first"),
        ("a___b", {"length": (1, 2, 3)}, "MIN,MAX"),
        ("a___b", {"length": -1}, "too small"),
        ("a___b", {"length": 2, "min_new_tokens": 3}, "drop one"),
    ],
)
def test_refusals(template, keys, message):
    with pytest.raises(UserError, match=message):
        Model(*toy(**LEAN)).fill(template, **keys)


def test_a_fim_gpt_refuses_a_goal_inside_the_text():
    with pytest.raises(UserError, match="only goals that end a text"):
        Model(*toy(gpt_mode="fim")).fill("a___b___c")
