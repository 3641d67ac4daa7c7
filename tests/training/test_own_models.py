"""A model in one file, as users write them."""

import json
import math
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from own_models import IMPORTS, model_file
from runs import ROOT, At, assert_same_run, column, finish, fit, flags, keys_for, start
from small_models import is_fused

import convert
import model_bst
import model_gpt
import nanobst
import train
from nanobst.batch import Batch
from nanobst.checkpoint.run_folder import newest_checkpoint, read_pointer
from nanobst.config import Config
from nanobst.errors import UserError, run_script
from nanobst.models import build_model

ORDER, GATED = (str(ROOT / f"examples/{name}.py") for name in ("token_order", "gated_head"))
SMALL = dict(
    vocab_size=11, eos_id=0, n_layer=1, n_head=2, n_embd=16, block_size=10, init_std=0.3, compile=False
)
WITH_STATE = """
class Mine(GPT):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("ramp", torch.linspace(1, 2, config.n_embd))
        self.register_buffer("unsaved", torch.tensor([3, 4]), persistent=False)
        self.zeros, self.scalar = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.tensor(0.5))
        self.drawn, self.blank = nn.Parameter(torch.randn(3, 5)), nn.Parameter(torch.empty(40, 50))
        self.added, self.zeroed = nn.Linear(50, 40), nn.Linear(5, 5)
        nn.init.zeros_(self.zeroed.weight)
        self.lm_head.weight.data.mul_(3)
        self.init_weights()
        self.as_torch_makes_it = nn.Linear(50, 40)
        self.projection = torch.randn(3)

    def predict(self, forward, backward=None, reverse=False):
        return self.lm_head(forward * self.ramp) * self.scalar * self.unsaved[0] + self.zeros.sum()
"""


def batch_with_prompts():
    tokens = torch.from_numpy(np.random.default_rng(0).integers(0, 6, (3, 11)))
    scored = torch.ones(3, 10, dtype=torch.bool)
    scored[0, :4] = scored[1, 7:] = False
    return Batch(tokens, scored)


def loss_and_gradients(model):
    inputs = model.plan(batch_with_prompts(), np.arange(3))
    loss = model(inputs, 1 / inputs.count)
    loss = loss["loss"] if isinstance(loss, dict) else loss
    return loss.detach(), torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def test_what_init_sets_is_what_trains_and_samples(tmp_path, stories):
    path = model_file(tmp_path, WITH_STATE)
    fit(tmp_path / "mine", stories, model=path, max_iters=0)
    fit(tmp_path / "plain", stories, max_iters=0)
    mine, plain = (newest_checkpoint(tmp_path / name).model for name in ("mine", "plain"))
    assert torch.equal(mine["ramp"], torch.linspace(1, 2, 16)) and mine["scalar"].item() == 0.5
    assert not mine["zeros"].any() and not mine["zeroed.weight"].any() and mine["drawn"].std() > 0.5
    assert [mine[name].std().item() for name in ("blank", "added.weight")] == pytest.approx(
        [0.02] * 2, rel=0.1
    )
    for name, tensor in plain.items():
        assert torch.equal(mine[name], tensor * 3 if name == "lm_head.weight" else tensor)
    assert mine["as_torch_makes_it.weight"].std().item() == pytest.approx(150**-0.5, rel=0.1)
    loaded = nanobst.load(tmp_path / "mine", model=path).network
    assert loaded.unsaved.tolist() == [3, 4]
    assert torch.equal(loaded.projection, build_model(loaded.config).projection)


def test_init_runs_once_in_a_training_run(tmp_path, stories):
    class Counted(model_gpt.GPT):
        built = []

        def __init__(self, config):
            super().__init__(config)
            self.built.append(self.lm_head.weight.std().item())

    nanobst.train(keys_for(tmp_path, stories, max_iters=1), model=Counted)
    assert Counted.built == pytest.approx([0.02], rel=0.2)


def test_an_edit_inside_a_block_keeps_its_values(monkeypatch):
    def init(self, config, original=model_gpt.Block.__init__):
        original(self, config)
        self.gain = torch.nn.Parameter(torch.zeros(4))
        self.mlp.down.weight.data.zero_()
        torch.nn.init.normal_(self.attn.out.weight, std=5)

    monkeypatch.setattr(model_gpt.Block, "__init__", init)
    block = build_model(Config(**SMALL)).blocks()[0]
    assert not block.gain.any() and not block.mlp.down.weight.any() and block.mlp.up.weight.all()
    assert block.attn.out.weight.std() > 4 and block.attn.qkv.weight.std() < 0.4


HEAD_EDITS = {
    "doubled": lambda head, x: 2 * x,
    "slightly scaled": lambda head, x: 1.01 * x,
    "only in training": lambda head, x: x * (2 if head.training else 1),
    "only the gradient": lambda head, x: 0.5 * x + 0.5 * x.detach(),
    "swapped": lambda head, x: x.flip(-2),
}


@pytest.mark.parametrize("edit", HEAD_EDITS)
@pytest.mark.mostly_slow(3)
def test_an_edit_to_the_pair_head_is_what_trains(edit, monkeypatch, capsys):
    config = dict(SMALL, use_bst=True, bst_pairs_per_token=0, pair_batch_size=7)
    before = loss_and_gradients(build_model(Config(**config)))
    assert "autograd" not in capsys.readouterr().err
    original, sizes = model_bst.PairHead.forward, []

    def forward(self, f, b):
        sizes.append(len(f))
        return HEAD_EDITS[edit](self, original(self, f, b))

    monkeypatch.setattr(model_bst.PairHead, "forward", forward)
    chunked = loss_and_gradients(build_model(Config(**config)))
    assert max(sizes) <= 8 and capsys.readouterr().err.count("autograd") == 1
    torch.testing.assert_close(
        chunked, loss_and_gradients(build_model(Config(**config, use_fused_kernels=False)))
    )
    assert not torch.allclose(chunked[1][0], before[1][0])


@pytest.mark.parametrize(
    "keys", [{}, {"bias": True}, {"arch": "gpt2", "bst_head_norm": False}, {"n_embd": 384}]
)
def test_the_papers_head_takes_the_hand_written_loss(keys):
    assert is_fused(build_model(Config(**SMALL | keys, use_bst=True)))


@pytest.mark.parametrize("base", ["GPT", "BST"])
@pytest.mark.parametrize(
    "body",
    [
        "def predict(self, *given): return 2 * torch.tanh(super().predict(*given))",
        "def __init__(self, c): super().__init__(c); self.lm_head = nn.Linear(c.n_embd, c.vocab_size)",
        "def __init__(self, c): super().__init__(c); self.lm_head.register_forward_hook(lambda m, x, y: -y)",
    ],
)
def test_a_changed_output_layer_is_what_trains_and_validates(tmp_path, base, body):
    config = dict(SMALL, model=model_file(tmp_path, f"class Mine({base}):\n    {body}"), pair_batch_size=7)
    model, batch = build_model(Config(**config)), batch_with_prompts()
    ours = loss_and_gradients(model)
    torch.testing.assert_close(
        ours, loss_and_gradients(build_model(Config(**config, use_fused_kernels=False)))
    )
    with torch.no_grad():
        sums = model.measure(model.plan(batch, np.arange(3)))
        logits = model.predict(model.encode(batch.tokens[:, :-1]))
    expected = F.cross_entropy(logits[batch.scored], batch.tokens[:, 1:][batch.scored], reduction="sum")
    assert sums.get("loss_next_token", sums["loss"])[0].item() == pytest.approx(expected.item(), rel=1e-5)


def test_the_example_objective_is_short_and_equals_its_definition():
    assert len((ROOT / "examples/token_order.py").read_text().splitlines()) < 60
    model, batch = (
        build_model(Config(**SMALL, model=ORDER, file_keys={"order_weight": 0.5})),
        batch_with_prompts(),
    )
    states, terms = model.encode(batch.tokens[:, :-1]), []
    for row, (tokens, scored) in enumerate(zip(batch.tokens.tolist(), batch.scored.tolist(), strict=True)):
        for t in range(10):
            target = torch.zeros(11)
            for j in range(t + 1, 11):
                if scored[j - 1] and 0 not in tokens[t + 1 : j] and not target[tokens[j]]:
                    target[tokens[j]] = math.exp(t + 1 - j)
            if target.any():
                terms.append(F.cross_entropy(model.order_lm_head(states[row, t]), target / target.sum()))
    next_token = F.cross_entropy(model.lm_head(states)[batch.scored], batch.tokens[:, 1:][batch.scored])
    loss = next_token + 0.5 * torch.stack(terms).mean()
    expected = loss.detach(), torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close(loss_and_gradients(model), expected)


def test_jtp_equals_its_definition():
    keys = {"jtp_horizon": 3, "jtp_weight": 0.5}
    model = build_model(Config(**SMALL, model=str(ROOT / "examples/jtp.py"), file_keys=keys))
    batch = batch_with_prompts()
    h, later = model.encode(batch.tokens[:, :-1]), 0
    for k in 1, 2, 3:
        terms = []
        for row, t in np.ndindex(3, 10 - k):
            tokens = batch.tokens[row]
            if batch.scored[row, t + k] and 0 not in tokens[t + 1 : t + k + 1]:
                slots = model.slot_norm(model.embed(tokens[t : t + k + 1]) + model.state_gain * h[row, t])
                queries, keys, values = model.qkv(slots).view(k + 1, 3, 2, 8).unbind(1)
                weights = ((keys * queries[k]).sum(-1, keepdim=True) / 8**0.5).softmax(0)
                state = model.later_norm(model.out((weights * values).sum(0).flatten()) + h[row, t])
                terms.append(F.cross_entropy(model.lm_head(state), tokens[t + k + 1]))
        later += torch.stack(terms).mean() / 3
    loss = F.cross_entropy(model.lm_head(h)[batch.scored], batch.tokens[:, 1:][batch.scored]) + 0.5 * later
    expected = loss.detach(), torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close(loss_and_gradients(model), expected)


@pytest.fixture(scope="module")
def order_run(tmp_path_factory, stories):
    folder = tmp_path_factory.mktemp("order")
    train.main([*flags(folder, stories, batch_size=5), "--order_weight=0.5", f"--model={ORDER}"])
    return folder


def test_named_terms_are_means_over_the_whole_step(tmp_path, stories, order_run):
    keys = dict(model=ORDER, file_keys={"order_weight": 0.5})
    fit(tmp_path, stories, batch_size=1, gradient_accumulation_steps=5, **keys)
    loss, order, next_token = (column(tmp_path, f"train_{name}") for name in ("loss", "order", "next_token"))
    assert order == pytest.approx(column(order_run, "train_order"), abs=1e-4) and order[1] > 2
    assert loss == pytest.approx({step: next_token[step] + 0.5 * order[step] for step in loss}, abs=1e-5)


@pytest.mark.slow
def test_own_models_follow_one_curve_on_three_ranks(tmp_path, stories):
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{n * n}=", "completion": str(n)}) + "\n" for n in range(0, 900, 7))
    )
    cases = {
        "order": (tmp_path / "rows.jsonl", dict(model=ORDER, optimizer="muon", max_flops=3e7, max_iters=99)),
        "gated": (stories, dict(model=GATED, pair_batch_size=9, freeze=["*.blocks.0"])),
        "state": (stories, dict(model=model_file(tmp_path, WITH_STATE), checkpoint_format="sharded")),
    }
    runs = [
        keys_for(tmp_path / parallel / name, data, batch_size=5, parallel=parallel, **keys)
        for parallel in ("fsdp", "ddp")
        for name, (data, keys) in cases.items()
    ]
    finish(start("tests/many_runs.py", json.dumps(runs), ranks=3))
    for name, (data, keys) in cases.items():
        fit(tmp_path / name, data, batch_size=5, **keys)
        for parallel in ("fsdp", "ddp"):
            for metric in ("train_loss", "train_order", "val_loss", "flops", "tokens"):
                expected = pytest.approx(
                    column(tmp_path / name, metric), abs=0.02 if name == "order" else 1e-4
                )
                assert column(tmp_path / parallel / name, metric) == expected


@pytest.mark.parametrize("path", [ORDER, GATED])
@pytest.mark.mostly_slow(2)
def test_an_own_model_resumes_exactly_and_only_when_named(tmp_path, stories, path):
    fit(tmp_path / "straight", stories, model=path, dropout=0.1)
    fit(tmp_path / "broken", stories, model=path, dropout=0.1, max_iters=4)
    for use in (
        lambda: fit(tmp_path / "broken", stories, init_from="resume"),
        lambda: fit(tmp_path / "tuned", stories, init_from=str(tmp_path / "broken")),
        lambda: nanobst.load(tmp_path / "broken"),
    ):
        with pytest.raises(UserError, match=f"--model={path}"):
            use()
    fit(tmp_path / "broken", stories, model=path, init_from="resume")
    assert_same_run(tmp_path / "broken", tmp_path / "straight")
    assert (
        nanobst.load(tmp_path / "broken", model=path)
        .generate("the", max_new_tokens=3, min_new_tokens=3)[0]
        .tokens
    )


def test_the_example_objective_exports_its_gpt(tmp_path, order_run):
    transformers = pytest.importorskip("transformers")
    convert.main([str(order_run), f"--model={ORDER}", "--to=hf", f"--out={tmp_path}"])
    ours, ids = nanobst.load(order_run, model=ORDER).network, torch.tensor([[3, 1, 4, 1, 5]])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(theirs(ids).logits, ours.predict(ours.encode(ids)), atol=1e-4, rtol=0)


def test_own_keys_are_typed_listed_checked_and_saved(tmp_path, stories, order_run, capsys):
    assert newest_checkpoint(order_run).config.file_keys == {"order_weight": 0.5, "order_window": 16}
    fit(tmp_path, stories, init_from=str(order_run), model=ORDER, max_iters=0)
    assert newest_checkpoint(tmp_path).config.order_weight == 0.5
    with pytest.raises(SystemExit):
        train.main(["--help", f"--model={ORDER}"])
    assert "--order_window=16" in capsys.readouterr().out
    for flag, message in (
        ("--order_window=0.5", "whole number"),
        ("--order_weigt=1", "did you mean --order_weight"),
    ):
        with pytest.raises(UserError, match=message):
            train.main([flag, f"--model={ORDER}"])


@pytest.mark.parametrize(
    "source, wanted, listed, kept",
    [
        ("gpt", ORDER, ["new, at their initial values: order_lm_head.weight"], "encoder.norm.weight"),
        (ORDER, "gpt", ["dropped: order_lm_head.weight"], "encoder.norm.weight"),
        (
            ORDER,
            GATED,
            ["values: head.gate, head.up.weight", "dropped: order_lm_head.weight"],
            "lm_head.weight",
        ),
        ("bst", "gpt", ["dropped: backward_encoder.*, head.up.weight"], "forward_encoder.norm.weight"),
    ],
)
@pytest.mark.mostly_slow(4)
def test_another_kind_may_add_and_drop_tensors_and_lists_them(
    tmp_path, stories, capsys, source, wanted, listed, kept
):
    fit(tmp_path / "a", stories, model=source, max_iters=2)
    fit(tmp_path / "b", stories, model=wanted, init_from=str(tmp_path / "a"), max_iters=0)
    said = capsys.readouterr().err
    assert all(line in said for line in listed)
    old, new = (newest_checkpoint(tmp_path / name).model for name in "ab")
    assert torch.equal(old[kept], new[kept.removeprefix("forward_")])


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda saved: saved["model"].pop("encoder.norm.weight"), "lacks encoder.norm.weight"),
        (lambda saved: saved["model"].update(spare=torch.ones(1)), "has spare"),
        (lambda saved: saved["model"].update({"encoder.norm.weight": torch.ones(1)}), r"of shape \(1,\)"),
        (lambda saved: saved["config"].update(lora_rank=8), "setting that this nanoBST refuses.*lora_rank"),
    ],
)
@pytest.mark.mostly_slow(4)
def test_a_checkpoint_that_is_not_the_models_is_refused_by_name(tmp_path, stories, spoil, message):
    fit(tmp_path / "a", stories, always_save_checkpoint=True, save_best_checkpoint=False)
    path = read_pointer(tmp_path / "a", "latest_ckpt")
    saved = torch.load(path, weights_only=True)
    spoil(saved)
    torch.save(saved, path)
    for use in (
        lambda: fit(tmp_path / "a", stories, init_from="resume", max_iters=12),
        lambda: fit(tmp_path / "b", stories, init_from=str(tmp_path / "a")),
        lambda: fit(tmp_path / "b", stories, init_from=str(tmp_path / "a"), use_bst=True),
        lambda: nanobst.load(tmp_path / "a"),
    ):
        with pytest.raises(UserError, match=message):
            use()


def test_a_model_that_gained_a_tensor_does_not_resume_and_nor_does_a_lost_optimizer(tmp_path, stories):
    path = model_file(tmp_path, "class Mine(GPT): pass")
    fit(tmp_path / "a", stories, model=path, max_iters=2, checkpoint_format="sharded")
    model_file(tmp_path, WITH_STATE)
    with pytest.raises(UserError, match="lacks added.bias"):
        fit(tmp_path / "a", stories, model=path, init_from="resume")
    fit(tmp_path / "b", stories, max_iters=2)
    saved = torch.load(last := read_pointer(tmp_path / "b", "latest_ckpt"), weights_only=True)
    del saved["optimizer"]["lm_head.weight"]
    torch.save(saved, last)
    with pytest.raises(UserError, match="lacks the optimizer's lm_head.weight"):
        fit(tmp_path / "b", stories, init_from="resume")


@pytest.mark.parametrize("key", ["model", "dataset", "val_dataset", "checker"])
def test_a_checkpoint_never_runs_a_file(tmp_path, stories, key):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef example(rng): pass\n")
    fit(tmp_path / "a", stories, max_iters=1)
    saved = torch.load(path := read_pointer(tmp_path / "a", "latest_ckpt"), weights_only=True)
    saved["config"][key] = str(tmp_path / "trap.py")
    torch.save(saved, path)
    with pytest.raises(UserError, match=f"--{key}="):
        train.main([f"--out_dir={tmp_path / 'a'}", "--init_from=resume", "--device=cpu"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "source, message",
    [
        ("x = 1", "must define one subclass .* none"),
        ("class A(GPT): pass\nclass B(GPT): pass", "has A and B"),
        ("class A(GPT):\n    def forward(self, inputs, scale): return {'mine': 1}", "must return its loss"),
        ("class Keys: n: int = 1\nclass A(GPT): pass", "not a dataclass"),
        (
            "import dataclasses\n@dataclasses.dataclass\nclass Keys: seed: int = 1\nclass A(GPT): pass",
            "declares seed",
        ),
    ],
)
def test_a_wrong_model_file_gets_its_cause(tmp_path, stories, source, message):
    with pytest.raises(UserError, match=message):
        fit(tmp_path / "run", stories, model=model_file(tmp_path, source))


FAULTS = {
    "config": ("{}", "def helper():\n    return 1 / 0\nseed = helper()"),
    "callback": (
        "{}",
        "class A:\n    def on_validation_end(self, **_):\n        open('/no/such')\ncallbacks = [A()]",
    ),
    "model": (
        "--model={}",
        "class A(GPT):\n    def forward(self, inputs, scale):\n        self.lm_head(inputs.tokens)",
    ),
    "task": ("--dataset={}", "def example(rng):\n    return {}['prompt']"),
}


@pytest.mark.parametrize("debug", ["0", "1"])
@pytest.mark.parametrize("kind", FAULTS)
def test_an_error_in_the_users_file_shows_their_frames(tmp_path, stories, capsys, monkeypatch, kind, debug):
    monkeypatch.setenv("NANOBST_DEBUG", debug)
    flag, source = FAULTS[kind]
    path = model_file(tmp_path, source)
    with pytest.raises(SystemExit):
        run_script(lambda: train.main([*flags(tmp_path / "run", stories), flag.format(path)]))
    said = capsys.readouterr().err
    assert (
        f'File "{path}", line {IMPORTS.count(chr(10)) + (3 if kind in ("callback", "model") else 2)}' in said
    )
    assert ('train.py", line' in said) == (debug == "1")


def test_another_projects_model_files_are_neither_used_nor_disturbed(order_run, monkeypatch):
    strangers = {name: types.ModuleType(name) for name in ("model_gpt", "model_bst")}
    for name, module in strangers.items():
        monkeypatch.setitem(sys.modules, name, module)
    assert isinstance(nanobst.load(order_run, model=ORDER).network, model_gpt.GPT)
    assert isinstance(build_model(Config(**SMALL, use_bst=True)), model_bst.BST)
    assert all(sys.modules[name] is module for name, module in strangers.items())


def test_the_example_task_trains(tmp_path):
    final = train.main(
        [*flags(tmp_path, ROOT / "examples/sort_task.py", max_iters=20, batch_size=16), "--digits=3"]
    )
    assert final["val_loss"] < column(tmp_path, "val_loss")[0] - 0.3 and "val_accuracy" in final


def test_a_model_file_may_be_edited_while_it_trains(tmp_path, stories):
    path = model_file(tmp_path, "class Mine(GPT): pass")
    spoil = At([1], lambda **_: model_file(tmp_path, "raise RuntimeError('half written')"))
    assert (
        fit(tmp_path / "run", stories, model=path, print_samples=True, max_iters=2, callbacks=[spoil])["step"]
        == 2
    )
    with pytest.raises(UserError, match="half written"):
        nanobst.load(tmp_path / "run", model=path)
