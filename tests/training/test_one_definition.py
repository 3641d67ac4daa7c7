"""Whatever a model overrides is what trains, validates, samples and is exported, or else that is refused."""

import inspect
import json
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pytest
import torch
from fake_ranks import fake_world
from own_models import model_file, rows_file
from runs import ROOT, TINY, column, fit, flags, keys_for
from small_models import LEAN, SMALL, is_fused, loss_and_gradients, make, our_loss, random_batch

import convert
import evaluate
import model_bst
import model_gpt
import nanobst
import sample
import train
from nanobst.batch import Batch, Inputs, named_losses
from nanobst.checkpoint.run_folder import newest_checkpoint, read_info
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.evaluation import probes
from nanobst.nn import attention

CHANGES = {
    "embed": "def embed(self, tokens): return super().embed(tokens).roll(1, -1)",
    "encode": "def encode(self, *given, **more): return super().encode(*given, **more).tanh()",
    "predict": "def predict(self, *given): return 3 * super().predict(*given)",
    "mask": "def encode(self, tokens, reverse=False, positions=None, cache=None, mask=None):\n"
    "        return super().encode(tokens, reverse, positions, cache, mask or (lambda b, h, q, k: "
    "(k <= q) & (q - k <= h)))",
}
BASES = {
    "GPT": {},
    "BST": {},
    "NextLat": {},
    "MTP": {"file_keys": {"mtp_heads": "parallel"}},
    "JointBST": {},
}


def subclass(folder, base, body):
    imports = (
        "from model_joint_bst import JointBST\nfrom model_mtp import MTP\nfrom model_nextlat import NextLat\n"
    )
    return model_file(folder, f"{imports}class Mine({base}):\n    {body}")


def sampled_loss(model, text="the cat sat"):
    """The loss of one document as the sampler gives it, and the Inputs that hold it."""
    ids = model.tokenizer.encode_prompt(text)
    batch = Batch(torch.tensor([ids]), torch.ones(1, len(ids) - 1, dtype=torch.bool))
    return -model.score(text).sum().item(), model.network.plan(batch, np.zeros(1, np.uint64))


@pytest.mark.parametrize(
    "base, change",
    [(base, change) for base in ("GPT", "BST") for change in CHANGES]
    + [
        ("NextLat", "embed"),
        ("MTP", "encode"),
        ("MTP", "predict"),
        ("JointBST", "predict"),
        ("JointBST", "mask"),
    ],
)
@pytest.mark.mostly_slow
def test_an_override_is_what_trains_validates_and_samples(tmp_path, stories, base, change):
    keys = BASES[base] | dict(max_iters=1, eval_iters=1, init_std=0.3)
    path = subclass(tmp_path, base, CHANGES[change])
    final = fit(tmp_path / "run", stories, model=path, **keys)
    plain = fit(tmp_path / "plain", stories, model=base.lower().replace("joint", "joint_"), **keys)
    assert final["train_loss"] != plain["train_loss"]
    model = nanobst.load(tmp_path / "run", model=path)
    sampled, inputs = sampled_loss(model)
    sums = model.network.measure(inputs)
    assert sums.get("loss_next_token", sums["loss"])[0].item() == pytest.approx(sampled, rel=1e-5)
    if base != "BST":
        losses = named_losses(model.network(inputs))
        assert losses.get("next_token", losses["loss"]).item() == pytest.approx(sampled, rel=1e-5)
    [written] = model.generate("the", length=9, temperature=0)
    assert written.score == pytest.approx(model.score(written.generated, "the").sum().item(), rel=1e-4)


def test_mtp_trains_on_its_states(tmp_path):
    path = subclass(tmp_path, "MTP", "def states(self, inputs): return 0 * super().states(inputs)")
    assert our_loss(make(model=path), random_batch(0))["next_token"].item() == pytest.approx(np.log(11))


def test_the_loss_at_the_top_of_model_bst_is_what_training_computes():
    model, batch = make(use_bst=True, bst_pairs_per_token=0), random_batch(0, eos_rate=0)
    batch.tokens[:, [0, -1]] = 0
    expected = loss_and_gradients(model, model_bst.all_pairs_loss(model, batch.tokens))
    torch.testing.assert_close(
        loss_and_gradients(model, our_loss(model, batch)), expected, atol=2e-5, rtol=1e-4
    )


EDITS = {
    "tell_gap": ("BST.tell_gap", "return forward + for_forward,", "return forward - for_forward,"),
    "only reverse": (
        "BST.predict",
        "return self.lm_head(x)",
        "return self.lm_head(x) * (2 if reverse else 1)",
    ),
    "soft cap": ("BST.predict", "return self.lm_head(x)", "return 30 * torch.tanh(self.lm_head(x) / 30)"),
    "clamp": ("PairHead.forward", "self.up(x)", "self.up(x).clamp(-20, 20)"),
    "behind a zero layer": ("PairHead.forward", "swiglu(self.up(x))", "swiglu(2 * self.up(x))"),
    "smoothing": ("pair_losses", 'reduction="none"', 'reduction="none", label_smoothing=0.1'),
    "a gpt's soft cap": (
        "GPT.predict",
        "self.lm_head(forward)",
        "30 * torch.tanh(self.lm_head(forward) / 30)",
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_inside_a_shipped_file_is_what_trains(edit, monkeypatch):
    """The edited function is compiled in its own module, as if the file had been changed."""
    name, old, new = EDITS[edit]
    module, (*owner, function) = model_gpt if name.startswith("GPT") else model_bst, name.split(".")
    owner = getattr(module, owner[0]) if owner else module
    source, scope = inspect.cleandoc("\n" + inspect.getsource(getattr(owner, function))), {}
    assert old in source
    exec(source.replace(old, new), vars(module), scope)
    monkeypatch.setattr(owner, function, scope[function])

    assert not is_fused(make(**({} if module is model_gpt else LEAN), init_std=0.02))
    assert not is_fused(
        make(**({} if module is model_gpt else LEAN), init_std=0)
    )  # every layer starts at zero
    if module is model_bst:
        model, batch = make(**LEAN), random_batch(1)
        inputs = model.plan(batch, np.arange(4))
        (f, b), pairs = (x.flatten(0, 1) for x in model.states(inputs)), inputs.pairs
        told = model.tell_gap(f[pairs.prefix[:, 0]], b[pairs.suffix[:, 0]], pairs.gaps)
        expected = (
            model_bst.pair_losses(model, *told, pairs.targets[:, 0, 0].long()) * pairs.weights[:, 0, 0]
        ).sum()
        torch.testing.assert_close(
            loss_and_gradients(model, model(inputs)), loss_and_gradients(model, expected)
        )


def test_a_subclass_has_the_fused_loss_only_if_it_declares_it_truly(tmp_path, capsys):
    def checked(body):
        return make(**LEAN | {"model": subclass(tmp_path, "BST", body)}).checked

    assert checked("pass") == {"one head pass": True} and "declare fused_loss" in capsys.readouterr().err
    assert checked("def predict(self, *given): return super().predict(*given)") == {}
    assert checked("fused_loss = True") == {"fused pairs": True}
    doubled = "fused_loss = True\n    def predict(self, *given): return 2 * super().predict(*given)"
    assert checked(doubled) == {"fused pairs": False}


def test_a_copy_of_a_shipped_file_keeps_the_fused_loss(tmp_path):
    for name in "gpt", "bst":
        (tmp_path / f"my_{name}.py").write_text((ROOT / f"model_{name}.py").read_text())
        assert is_fused(make(model=str(tmp_path / f"my_{name}.py")))


@pytest.mark.parametrize("name", ["doubled_states", "sees_ahead"])
@pytest.mark.mostly_slow
def test_a_model_that_cannot_be_decoded_trains_and_is_refused_whatever_needs_decoding(tmp_path, capsys, name):
    path, rows, run = model_file(tmp_path, name), rows_file(tmp_path, longest=7), tmp_path / "run"
    (tmp_path / "checker.py").write_text("def check(prompt, answer): return answer == prompt[-2::-1]")
    final = fit(run, rows, model=path, print_samples=True, max_iters=6)
    assert capsys.readouterr().err.count("generate_batch") == 1 and "val_bits_per_byte" not in final
    checked = fit(tmp_path / "checked", rows, model=path, checker=str(tmp_path / "checker.py"), max_iters=6)
    assert "val_accuracy" not in checked and checked["val_exact_match"] == final["val_exact_match"]
    assert "val_accuracy" not in final and final["val_self_reported"] == 1

    named = [f"--checkpoint={run / 'latest_ckpt'}", f"--model={path}", "--device=cpu"]
    assert evaluate.main([*named, "--max_rows=8"])["exact_match"] == final["val_exact_match"]
    model = nanobst.load(run, model=path)
    for use in (
        lambda: model.generate("abc="),
        lambda: model.score("cba", "abc="),
        lambda: model.belief_states("abc"),
        lambda: sample.main([*named, "--start=abc="]),
        lambda: evaluate.main([*named, f"--predictions={tmp_path / 'p.jsonl'}"]),
        lambda: probes.main([str(run), *named[1:], "--out="]),
    ):
        with pytest.raises(UserError, match="generate_batch"):
            use()
    with pytest.raises(UserError, match="plain GPT"):
        convert.main([str(run), f"--model={path}", "--to=llama2c", f"--out={tmp_path / 'c'}"])


def test_a_difference_that_starts_at_zero_is_found_once_it_has_grown(tmp_path, stories, capsys):
    body = """def __init__(self, c): super().__init__(c); self.shift = nn.Parameter(torch.zeros(c.n_embd))
    def states(self, inputs): return super().states(inputs) + self.shift"""
    fit(tmp_path / "run", stories, model=subclass(tmp_path, "GPT", body))
    assert (
        list(column(tmp_path / "run", "val_bits_per_byte")) == [0]
        and "generate_batch" in capsys.readouterr().err
    )


def test_a_model_that_measures_another_loss_still_samples(tmp_path, stories):
    body = 'def measure(self, x): return {"loss": super().measure(x)["loss"] * torch.tensor([2, 1])}'
    fit(tmp_path / "run", stories, model=(path := subclass(tmp_path, "GPT", body)), max_iters=1)
    assert nanobst.load(tmp_path / "run", model=path).generate("the", length=2)


def test_a_bound_is_reported_as_one(tmp_path, stories, capsys):
    body = 'bounds = ("loss",)'
    final = fit(tmp_path / "run", stories, model=subclass(tmp_path, "GPT", body), max_iters=1)
    assert f"val_bits_per_byte <= {final['val_bits_per_byte']:.4f}" in capsys.readouterr().out
    assert read_info(tmp_path / "run")["bounds"] == [
        "val_loss",
        "val_bits_per_byte",
        "test_loss",
        "test_bits_per_byte",
    ]


ECHO = """
    @dataclass(frozen=True)
    class Keys:
        echoes: int = 1

    class Mine(GPT):
        asked = []

        def generate_batch(self, requests):
            self.asked += requests
            return [self.config.echoes * (r.goal or r.prompt) for r in requests]
"""


def test_generate_batch_gets_bare_texts_and_its_answers_are_cut_as_any_others(tmp_path, stories):
    fit(tmp_path / "run", stories, model=(path := model_file(tmp_path, ECHO)), max_iters=0)
    model = nanobst.load(tmp_path / "run", model=path)
    [first, second] = model.generate(["cat", "a"], ["", "dog"], length=(2, 9), temperature=0.3)
    assert [(s.generated, s.ending) for s in (first, second)] == [("cat", "eos"), ("dog", "eos")]
    request = next(each for each in model.network.asked if each.goal)
    assert (request.prompt, request.opening) == (model.tokenizer.encode("a"), [model.config.eos_id])
    assert (request.min_new_tokens, request.max_new_tokens, request.temperature) == (2, 9, 0.3)
    assert model.generate("cat", echoes=3, max_new_tokens=7)[0].generated == "catcatc"
    assert model.generate("cat", echoes=3, stop="tc")[0].generated == "catc"
    assert model.fill("a___dog___cat")[0].gaps == ["dog", "cat"]
    model.generate("cat", num_samples=2)
    assert len({each.generator.initial_seed() for each in model.network.asked[-2:]}) == 2
    for keys, message in ({"sampling_mode": "beam"}, "drop sampling_mode"), ({"echos": 2}, "not a key"):
        with pytest.raises(UserError, match=message):
            model.generate("cat", **keys)
    with pytest.raises(UserError, match="take no goal"):
        model.score("cat", goal="dog")


@pytest.mark.parametrize("answer", ["None", "[]", "[[10**6] for _ in requests]", "[[0.5] for _ in requests]"])
def test_a_wrong_answer_of_generate_batch_is_refused(tmp_path, stories, answer):
    path = subclass(tmp_path, "GPT", f"def generate_batch(self, requests): return {answer}")
    fit(tmp_path / "run", stories, model=path, max_iters=0)
    with pytest.raises(UserError, match="generate_batch must return"):
        nanobst.load(tmp_path / "run", model=path).generate("the")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_mask_stays_inside_documents_and_is_the_same_for_flex_attention(monkeypatch):
    monkeypatch.setattr(attention, "_block_mask_builder", lambda: attention.create_block_mask)
    monkeypatch.setattr(attention, "suits_flex", lambda *_: True)
    config = Config(n_head=2, compile=True)
    positions = attention.document_positions(torch.tensor([[5, 6, 0, 7, 8, 9]]), 0)
    dense, flex = (
        attention.make_mask(positions, lambda b, h, q, k: (q - k).abs() <= h + 1, config, torch.float32, flex)
        for flex in (False, True)
    )
    assert (dense[0, :, 2] == 0).int().tolist() == [[0, 0, 1, 1, 0, 0], [0, 0, 1, 1, 1, 0]]
    q, k, v = torch.randn(3, 1, 2, 6, 16)
    torch.testing.assert_close(attention.attend(q, k, v, dense, 0.0), attention.attend(q, k, v, flex, 0.0))


def test_every_tensor_in_a_subclass_of_inputs_moves():
    class Two(NamedTuple):
        first: torch.Tensor
        size: int

    @dataclass
    class Mine(Inputs):
        plain: torch.Tensor | None = None
        nested: dict = field(default_factory=dict)

    x = torch.ones(1)
    inputs = Mine(
        **vars(make(**LEAN).plan(random_batch(0), np.arange(4))), plain=x, nested={"a": [Two(x, 3)]}
    )
    inputs.added_later = x
    moved = inputs.to(torch.device("meta"))
    assert all(
        t.is_meta for t in (moved.plain, moved.nested["a"][0].first, moved.added_later, moved.pairs.gaps)
    )
    assert (moved.nested["a"][0].size, moved.pairs.next_only) == (
        3,
        inputs.pairs.next_only,
    ) and inputs.plain.is_cpu


def test_a_block_of_another_class_is_compiled_and_sharded_and_a_stack_without_any_is_told(tmp_path, capsys):
    keys = SMALL.to_dict() | dict(model=model_file(tmp_path, "lstm"), parallel="fsdp", compile=True)
    with fake_world(2) as world:
        cells = train.build(Config(**keys), world, torch.float32)[0].encoder.blocks
        assert all(hasattr(cell, "reshard") and cell._compiled_call_impl for cell in cells)
        assert not capsys.readouterr().err
        body = "def __init__(self, c): super().__init__(c); self.encoder = nn.Linear(3, 3)"
        train.build(Config(**keys | {"model": subclass(tmp_path, "GPT", body)}), world, torch.float32)
    assert "neither compiled nor sharded" in capsys.readouterr().err


def test_a_parent_models_keys_can_be_set_and_are_listed(tmp_path, stories, capsys):
    model_file(
        tmp_path, "@dataclass\nclass Keys:\n    warmth: int = 1\nclass Parent(GPT): pass", "some_parent.py"
    )
    child = "from some_parent import Parent\n@dataclass\nclass Keys:\n    depth: int = 1\nclass Child(Parent): pass"
    own = f"--model={model_file(tmp_path, child)}"
    train.main([*flags(tmp_path / "run", stories, max_iters=0), own, "--warmth=4", "--depth=5"])
    assert newest_checkpoint(tmp_path / "run").config.file_keys == {"warmth": 4, "depth": 5}
    with pytest.raises(SystemExit):
        train.main(["--help", own])
    assert "--warmth=1" in capsys.readouterr().out
    del sys.modules["some_parent"]


WRAPPED = """
    class Wrapper(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.extra = nn.Linear(layer.in_features, layer.out_features, bias=False)
            nn.init.zeros_(self.extra.weight)
            self.inner = layer.requires_grad_(False)

        def forward(self, x):
            return self.inner(x) + self.extra(x)

    class Mine(GPT):
        def __init__(self, config):
            super().__init__(config)
            for block in self.encoder.blocks:
                block.attn.qkv = Wrapper(block.attn.qkv)
"""


def test_a_layer_that_is_wrapped_in_init_keeps_its_pretrained_weights_or_is_refused(
    tmp_path, stories, capsys
):
    before, start = (
        fit(tmp_path / "gpt", stories)["val_loss"],
        dict(init_from=str(tmp_path / "gpt"), max_iters=0),
    )
    assert fit(tmp_path / "a", stories, model=model_file(tmp_path, WRAPPED), **start)["val_loss"] == before
    assert "qkv.weight as encoder.blocks.0.attn.qkv.inner.weight" in capsys.readouterr().err
    two_frozen = WRAPPED.replace("nn.init.zeros_(self.extra.weight)", "self.extra.requires_grad_(False)")
    with pytest.raises(UserError, match="after_load"):
        fit(tmp_path / "b", stories, model=model_file(tmp_path, two_frozen), **start)


def test_an_architecture_can_read_the_token_ids_and_a_model_may_not_ignore_it(tmp_path, stories):
    source = """
        class Bigrams(Encoder):
            reads_tokens = True

            def __init__(self, config):
                super().__init__(config)
                self.table = nn.Embedding(config.vocab_size, config.n_embd)

            def forward(self, x, positions, masked, lone_last=False, cache=None, tokens=None):
                own, before = self.table(tokens), None if cache is None else cache[0].recall("row")
                if cache is not None:
                    cache[0].keep("row", own)
                earlier = torch.cat([0 * own[:, :1] if before is None else before, own[:, :-1]], dim=1)
                return super().forward(x + earlier * (positions > 0)[..., None], positions, masked, lone_last, cache)
    """
    arch = model_file(tmp_path, source, "bigrams.py")
    fit(tmp_path / "run", stories, arch=arch, model="bst", max_iters=2, init_std=0.3)
    model = nanobst.load(tmp_path / "run", arch=arch)
    [written] = model.generate("the", "cat", length=5, temperature=0)
    assert written.score == pytest.approx(model.score(written.generated, "the", "cat").sum().item(), rel=1e-4)
    assert all(model.network.checked.values())
    with pytest.raises(UserError, match="make_encoder"):
        fit(tmp_path / "other", stories, arch=arch, model=model_file(tmp_path, "repeated"))


def test_training_and_loading_from_python_take_classes(tmp_path, stories):
    class Halved(model_gpt.GPT):
        def embed(self, tokens):
            return super().embed(tokens) / 2

    class Backward(model_gpt.Encoder):
        def run(self, block, x, layout, cache=None):
            return super().run(block, -x, layout, cache)

    (tmp_path / "tiny.py").write_text("".join(f"{name} = {value!r}\n" for name, value in TINY.items()))
    own, keys = dict(model=Halved, arch=Backward), dict(dataset=stories, out_dir=tmp_path / "run")
    nanobst.train(tmp_path / "tiny.py", **keys, **own, max_iters=4)
    final = nanobst.train(tmp_path / "tiny.py", **keys, **own, init_from="resume")
    assert final["step"] == 10 and final["val_loss"] == column(tmp_path / "run", "val_loss")[10]
    assert (
        final["val_loss"] == nanobst.train(Config(**keys_for(tmp_path / "again", stories)), **own)["val_loss"]
    )
    assert type(nanobst.load(tmp_path / "run", **own).network) is Halved
    with pytest.raises(UserError, match="used the class Halved"):
        nanobst.load(tmp_path / "run")
    with pytest.raises(UserError, match="did you mean --n_layer"):
        nanobst.train(n_layers=2)

    nanobst.train(TINY, dataset=stories, out_dir=tmp_path / "mtp", model="mtp", mtp_horizon=2, max_iters=1)
    assert json.loads((tmp_path / "mtp/config.json").read_text())["file_keys"]["mtp_horizon"] == 2
