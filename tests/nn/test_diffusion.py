"""Masked diffusion's bound against listed probabilities, what its predictions may depend on, and its decoding."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from model_diffusion import Diffusion
from nanobst.api import Model
from nanobst.batch import Batch
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.models import build_model
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.requests import request_for
from nanobst.sampling.writing_task import WritingTask
from nanobst.tokenizer.kinds import CharTokenizer

TOKENIZER = CharTokenizer("abc")
TOKENIZER.prompt_prefix = [EOS := TOKENIZER.eos_id]
A, B, C = TOKENIZER.encode("abc")
V = MASK = TOKENIZER.vocab_size
TOY = {(): 0.1, (A,): 0.2, (B, C): 0.3, (A, C): 0.05, (A, B, A): 0.25, (C, B, C): 0.1}  # answers to "a"


def tiny(block_size=16, arch="llama", token_shift=False, **keys):
    own = {f"diffusion_{name}": value for name, value in keys.items()}
    shape = dict(
        n_layer=2, n_head=2, n_embd=16, mlp_width=16, init_std=0.3, vocab_size=V, eos_id=EOS, compile=False
    )
    config = Config(
        model="diffusion", block_size=block_size, arch=arch, token_shift=token_shift, file_keys=own, **shape
    )
    return build_model(config).eval().requires_grad_(False)


def rows(pairs, width=0):
    """A batch of prompts with their answers."""
    whole = [[EOS, *prompt, *answer, EOS] for prompt, answer in pairs]
    width = max(width, *map(len, whole))
    starts, ends = torch.tensor([[len(p), len(p) + len(a)] for p, a in pairs]).T[:, :, None]
    scored = (torch.arange(width - 1) >= starts) & (torch.arange(width - 1) <= ends)
    return Batch(torch.tensor([row + [EOS] * (width - len(row)) for row in whole]), scored, scored)


def text(*windows):
    tokens = torch.tensor(windows)
    return Batch(tokens, torch.ones_like(tokens[:, 1:], dtype=torch.bool))


def planned(model, batch, first_seed=0):
    return model.plan(batch, first_seed + np.arange(len(batch.tokens), dtype=np.uint64))


def bound_over_all_masks(model, batch):
    """Of one row, by `measure`: every order, and with as many masks as slots, every number of hidden ones."""
    inputs = planned(model, batch)
    slots = inputs.scored[0].nonzero()[:, 0]
    orders = torch.tensor(list(itertools.permutations(range(len(slots)))))
    inputs = planned(model, batch.cut(99, [0] * len(orders)))
    inputs.order[:, slots] = orders
    model.keys = replace(model.keys, diffusion_val_masks=len(slots))
    return model.measure(inputs)["loss"][0].item() / len(orders)


def probability(model, before, slots, is_text):
    """That revealing the slots one at a time, in a random order, gives these tokens."""
    total, true = 0.0, before + list(slots)
    for order in itertools.permutations(range(len(before), len(true))):
        shown, chance = before + [MASK] * len(slots), 1.0
        for place in order:
            states = model.read(
                torch.tensor([shown[:-1]]), torch.tensor([[len(true) - 1]]), torch.tensor(is_text)
            )
            chance *= model.predict(states[0, place - 1]).softmax(-1)[true[place]].item()
            shown[place] = true[place]
        total += chance
    return total / math.factorial(len(slots))


class Exact(Diffusion):
    """Its logits are TOY's true conditionals."""

    def encode(self, tokens, reverse=False, positions=None, cache=None, mask=None):
        odds = torch.full((*tokens.shape, V), 1e-30)
        for row, shown in zip(odds, tokens.tolist(), strict=True):
            for answer, chance in TOY.items():
                true = [EOS, A, *answer, *[EOS] * 4][: len(shown) + 1]
                if all(seen in (MASK, token) for seen, token in zip(shown, true, strict=False)):
                    row[range(len(shown)), true[1:]] += chance
        return odds.log()

    def predict(self, forward, backward=None, reverse=False):
        return forward


@pytest.mark.slow
def test_the_bound_is_never_under_the_true_loss_of_text():
    model, every = tiny(), list(itertools.product([A, B, C, EOS], repeat=3))
    chances = [probability(model, [A], slots, True) for slots in every]
    # So nothing that is hidden, not even an EOS, gives itself away.
    assert sum(chances) == pytest.approx(1, abs=1e-5)
    slack = [
        bound_over_all_masks(model, text([A, *each])) + math.log(p)
        for each, p in zip(every, chances, strict=True)
    ]
    assert min(slack) > -1e-5 and max(slack) > 0.05


@pytest.mark.parametrize("answer", TOY)
def test_the_bound_of_an_answer_is_never_under_its_true_loss_and_an_exact_model_meets_it(answer):
    model, batch = tiny(canvas=4), rows([([A], answer)])
    true_loss = -math.log(probability(model, [EOS, A], [*answer, *[EOS] * 4][:4], False))
    assert bound_over_all_masks(model, batch) > true_loss
    assert bound_over_all_masks(Exact(model.config), batch) == pytest.approx(-math.log(TOY[answer]), abs=1e-4)
    assert planned(model, batch).count == len(answer) + 1  # as a GPT's


def documents(texts):
    """Rows of one document each, as a task with gaps makes them."""
    return replace(rows([([], each) for each in texts], width=5), graded=None)


def among_text(texts):
    """Answers that are not graded, as in the pieces of a row that outgrows the context."""
    batch = rows([([A], each) for each in texts], width=7)
    return replace(batch, graded=torch.zeros_like(batch.scored))


@pytest.mark.parametrize(
    "batch, keys",
    [
        (documents(TOY), dict(row=4)),
        (rows([([A], answer) for answer in TOY]), dict(canvas=4)),
        (among_text(TOY), dict(canvas=4, mixed=True)),
    ],
)
def test_a_model_that_uses_all_that_it_is_told_reaches_the_entropy_and_no_less(batch, keys):
    model = tiny(**keys)
    each = [batch.cut(99, [n]) for n in range(len(TOY))]
    listed = [(planned(model, row), chance) for row, chance in zip(each, TOY.values(), strict=True)]

    def read(tokens, lengths, is_text):
        odds = torch.full((*tokens.shape, V), 1e-30)
        for row, shown, length in zip(odds, tokens, lengths, strict=True):
            for inputs, chance in listed:
                true, seen = inputs.tokens[0, : length + 1], shown[:length]
                if inputs.lengths == length and ((seen == MASK) | (seen == true[:-1])).all():
                    row[range(length), true[1:]] += chance
        return odds.log()

    model.read, model.predict = read, lambda states: states
    bound = sum(p * bound_over_all_masks(model, row) for row, p in zip(each, TOY.values(), strict=True))
    assert bound == pytest.approx(-sum(p * math.log(p) for p in TOY.values()), abs=1e-4)
    assert planned(model, batch).count == batch.scored.sum()


def test_the_bound_of_a_chat_covers_all_its_answers():
    model, scored = tiny(canvas=3), torch.tensor([[0, 1, 1, 0, 1, 1, 1]]).bool()
    chat = Batch(torch.tensor([[EOS, A, B, EOS, A, C, C, EOS]]), scored, scored & (torch.arange(7) > 3))
    apart = [bound_over_all_masks(model, rows([turn])) for turn in [([A], [B]), ([A, B, EOS, A], [C, C])]]
    inputs = planned(model, chat.cut(99, [0] * 2000))
    total, count = model.measure(inputs)["loss"].tolist()
    assert total / 2000 == pytest.approx(sum(apart), rel=0.03)
    assert count == 2000 * 5


def test_the_training_loss_and_its_noise_estimate_the_bound():
    model, batch = tiny(canvas=4), rows([([A], [B, C])])
    mean = model(planned(model, batch.cut(99, [0] * 2000)), 1 / 2000).item()
    assert mean == pytest.approx(bound_over_all_masks(model, batch), rel=0.03)


@pytest.mark.parametrize("order", ["random", "margin"])
def test_an_exact_model_draws_its_distribution(order):
    model = Model(Exact(tiny(canvas=4, order=order).config), TOKENIZER)
    drawn = Counter(
        tuple(TOKENIZER.encode(s.generated)) for s in model.generate("a", num_samples=600, temperature=1)
    )
    assert {answer: count / 600 for answer, count in drawn.items()} == pytest.approx(TOY, abs=0.05)


def states_of(model, inputs):
    return model.terms(inputs, inputs.share)[0].unflatten(0, inputs.scored.shape)


@pytest.mark.parametrize("keys", [{}, dict(arch="gpt2", token_shift=True)])
def test_no_prediction_changes_with_a_hidden_token_but_each_sees_both_ways(keys):
    model = tiny(canvas=6, **keys)
    for batch in text(*[[A, B, EOS, C, A, B, EOS, A, C]] * 8), rows([([A, B], [C, A]), ([C], [])] * 4):
        inputs = planned(model, batch)
        hidden = F.pad(inputs.order <= (inputs.share * inputs.scored.sum(1, keepdim=True)).long(), (1, 0))
        assert hidden.any(dim=1).all() and not hidden[:, 1:][~inputs.scored].any()
        for other in A, EOS:
            changed = replace(inputs, tokens=inputs.tokens.masked_fill(hidden, other))
            assert torch.equal(states_of(model, changed), states_of(model, inputs))
    first, second = model.read(
        torch.tensor([[A, MASK, B, B], [A, MASK, B, C]]), torch.tensor(4), torch.tensor(True)
    )
    assert not torch.allclose(first[0], second[0], atol=1e-3)


def test_no_prediction_changes_with_another_document_but_a_document_knows_that_it_ends():
    tokens = [
        [A, B, EOS, C, MASK, B, EOS, A],
        [C, MASK, EOS, C, MASK, B, EOS, B],
        [A, B, EOS, C, MASK, B, A, A],
    ]
    states = tiny().read(torch.tensor(tokens), torch.tensor([[8], [8], [6]]), torch.tensor(True))[:, 2:6]
    assert torch.equal(states[0], states[1]) and not torch.allclose(states[0], states[2], atol=1e-3)


def test_no_prediction_changes_with_the_other_rows_or_shows_the_length_of_the_answer():
    model = tiny(canvas=6)
    alone = planned(model, rows([([A, B], [C])]), 5)
    among = planned(model, rows([([A, B], [C]), ([C] * 9, [A] * 5)], width=17), 5)
    assert alone.scored.sum() == among.scored[0].sum() == 6
    torch.testing.assert_close(states_of(model, among)[0, :8], states_of(model, alone)[0], atol=1e-5, rtol=0)
    unknown = planned(model, rows([([A, B], []), ([A, B], [C] * 5)]))
    assert torch.equal(*states_of(model, replace(unknown, share=torch.full((2, 1), 0.99))))


def test_a_chat_trains_one_answer_at_a_time_with_nothing_after_it():
    scored = torch.tensor([[0, 1, 1, 0, 0, 1, 1, 1]] * 20).bool()
    batch = Batch(
        torch.tensor([[EOS, A, B, EOS, A, A, C, C, EOS]] * 20), scored, scored & (torch.arange(8) > 4)
    )
    inputs = planned(tiny(canvas=4), batch)
    read = {tuple(row[: n + 1].tolist()) for row, n in zip(inputs.tokens, inputs.lengths, strict=True)}
    assert read == {(EOS, A, B, EOS, EOS, EOS), (EOS, A, B, EOS, A, A, C, C, EOS, EOS)}


def windows_read(network, *texts, **keys):
    """The samples, and the first row of each pass."""
    seen, read = [], network.read
    network.read = lambda tokens, *rest: seen.append(tokens[0].tolist()) or read(tokens, *rest)
    return Model(network, TOKENIZER).generate(*texts, **keys), seen


@pytest.mark.parametrize(
    "passes, left", [(0, [7, 6, 5, 4, 3, 2, 1]), (1, [7]), (3, [7, 4, 2]), (50, [7, 6, 5, 4, 3, 2, 1])]
)
def test_a_gap_is_revealed_in_so_many_passes_with_its_goal_in_sight(passes, left):
    [sample], seen = windows_read(tiny(passes=passes), "ab", "cc", length=7)
    assert seen[0] == [EOS, A, B, *[MASK] * 7, C, C, EOS]
    assert [row.count(MASK) for row in seen] == left and len(sample.generated) == 7


@pytest.mark.parametrize("order, expected", [("margin", [2, 0, 1]), ("confidence", [2, 1, 0])])
def test_the_surest_slot_is_revealed_first(order, expected):
    odds = torch.zeros(5, V)
    odds[1:4, [A, B, C]] = torch.tensor([[0.5, 0.25, 0.25], [0.44, 0.55, 0.01], [0.1, 0.1, 0.8]])
    network = tiny(order=order)
    network.encode, network.predict = lambda *_, **__: odds.log()[None], lambda x: x
    [sample], seen = windows_read(network, "a", length=3, temperature=0)
    assert sample.generated == "abc"
    assert sorted(range(3), key=lambda slot: sum(row[2 + slot] == MASK for row in seen)) == expected


def test_each_prompt_has_a_random_order_of_its_own():
    passes = [windows_read(tiny(order="random"), start, length=8, temperature=0)[1] for start in "abc"]
    assert len({str((torch.tensor(seen) == MASK).tolist()) for seen in passes}) == 3


@pytest.mark.parametrize("order", ["margin", "confidence", "random"])
@pytest.mark.parametrize("canvas", [0, 6])
def test_a_prompt_gets_the_same_text_in_any_batch(order, canvas):
    model, starts, goals = (
        Model(tiny(order=order, canvas=canvas), TOKENIZER),
        ["a", "bcabca", ""],
        ["", "", "cb"],
    )
    keys = dict(max_new_tokens=9, min_new_tokens=2)
    alone = [model.generate(start, goal, **keys)[0].tokens for start, goal in zip(starts, goals, strict=True)]
    assert [sample.tokens for sample in model.generate(starts, goals, **keys)] == alone
    assert all(EOS not in tokens[:2] for tokens in alone)


@pytest.mark.parametrize("start, goal, length", [("a", "", 40), ("ab" * 20, "cb", 3), ("a", "cb" * 20, 23)])
def test_text_that_outgrows_the_context_is_written_in_windows(start, goal, length):
    [sample], seen = windows_read(tiny(arch="gpt2", passes=1), start, goal, length=length)
    assert len(sample.generated) == length and max(map(len, seen)) <= 16
    after_the_gap = seen[-1][len(seen[-1]) - seen[-1][::-1].index(MASK) :]
    assert TOKENIZER.decode(after_the_gap).startswith(goal[:2])


def test_an_answer_is_written_on_the_canvas_of_training_whatever_its_limit():
    inputs = planned(model := tiny(canvas=6), rows([([A, B], [C])]))
    hidden = inputs.tokens.masked_fill(F.pad(inputs.scored, (1, 0)), MASK)[0, :-1].tolist()
    for most in 2, 500:
        assert windows_read(model, "ab", max_new_tokens=most)[1][0] == hidden


def test_after_a_mixture_a_text_goes_on_past_the_canvas_and_an_answer_ends_on_it():
    network = tiny(canvas=3, mixed=True)

    def read(tokens, lengths, is_text):
        """What follows "a" is an answer that fills the canvas of training, and all else is endless text."""
        ends = (tokens[:, 1:2] == A) & ~is_text & (torch.arange(tokens.size(1)) == lengths - 1)
        return 30.0 * F.one_hot(torch.where(ends, EOS, C), V)

    network.read, network.predict = read, lambda states: states
    answer, story = Model(network, TOKENIZER).generate(["a", "b"], max_new_tokens=40)
    assert (answer.generated, answer.ending) == ("cc", "eos")
    assert (story.generated, story.ending) == ("c" * 40, "length")


def test_a_huge_limit_costs_nothing_until_it_is_reached():
    model = Model(tiny(), TOKENIZER)
    [huge], [usual] = (model.generate("a", max_new_tokens=most) for most in (10**15, 500))
    assert huge.tokens == usual.tokens


def test_a_long_gap_is_scored_in_small_passes_with_the_same_result(monkeypatch):
    network, middle, shapes = tiny(block_size=256), [A, B, C] * 70, []
    request = request_for(WritingTask(network, TOKENIZER, [EOS, A], [B], Decoding(length=(210,))))
    network.encoder.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    [score] = network.score_batch([request], [middle])
    assert len(shapes) > 1 and max(B * T * T for B, T, _ in shapes) <= 2**22
    monkeypatch.setattr("model_diffusion.rows_per_pass", lambda _: 1000)
    assert score.item() == pytest.approx(network.score_batch([request], [middle])[0].item(), rel=1e-5)


def test_what_needs_next_token_probabilities_is_refused():
    model = Model(tiny(), TOKENIZER)
    for ask in model.score, model.belief_states, lambda start: model.generate(start, sampling_mode="beam"):
        with pytest.raises(UserError, match="generate_batch"):
            ask("ab")
