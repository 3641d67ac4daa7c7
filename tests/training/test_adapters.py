"""A run that starts from an adapted model keeps what the adapter learned, or is refused."""

import json
import re
import shlex

import pytest
import torch
from own_models import model_file
from runs import EXAMPLES, ROOT, column, fit
from tiny_pretrained import pretrained

import convert
import nanobst
from nanobst.checkpoint.format import write_weights
from nanobst.errors import UserError
from nanobst.interop.opening import open_model

LORA = (ROOT / "examples/lora.py").read_text(encoding="utf-8")
ADAPTER_AFTER_THE_ENCODER = """
    class Mine(GPT):
        def after_load(self):
            self.requires_grad_(False)
            self.gain = nn.Parameter(torch.ones(self.config.n_embd))

        def predict(self, forward, backward=None, reverse=False):
            return self.lm_head(forward * self.gain)

        def gpt_weights(self):
            norm = self.encoder.norm.state_dict(prefix="encoder.norm.")
            return self.state_dict() | {name: tensor * self.gain for name, tensor in norm.items()}
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory, stories):
    fit(folder := tmp_path_factory.mktemp("base"), stories, bias=True, max_iters=3)
    return folder


def tuned(folder, stories, base, model, **keys):
    """The loss of a run that has moved well away from its base."""
    keys |= dict(init_from=str(base), model=str(model), learning_rate=0.05, save_best_checkpoint=False)
    loss = fit(folder, stories, **keys)["val_loss"]
    assert abs(loss - column(folder, "val_loss")[0]) > 1e-3  # a hundred times the tolerance
    return pytest.approx(loss, abs=1e-5)


def first_loss(folder, stories, source, model):
    metrics = fit(folder, stories, init_from=str(source), model=model, max_iters=0)
    return metrics.get("val_loss_next_token", metrics["val_loss"])


@pytest.mark.parametrize("model", ["bst", "gpt", EXAMPLES["ema_teacher"]["model"]])
@pytest.mark.mostly_slow
def test_lora_is_merged_for_another_model_and_its_file_is_not_run(tmp_path, stories, base, model, capsys):
    (copy := tmp_path / "my_copy.py").write_text(LORA)
    keys = dict(
        file_keys=dict(lora_rank=16, lora_alpha=4),
        checkpoint_format="sharded" if model == "gpt" else "single",
    )
    loss = tuned(tmp_path / "lora", stories, base, copy, **keys)
    copy.write_text(LORA + "raise SystemExit\n")
    assert first_loss(tmp_path / "next", stories, tmp_path / "lora", model) == loss
    assert "dropped" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "source",
    [
        LORA.replace("/ keys.lora_rank", "/ keys.lora_rank**0.5")
        .replace("self.requires_grad_(False)", "pass")
        .replace("def keys_for_data", "def unused"),
        ADAPTER_AFTER_THE_ENCODER,
    ],
    ids=["no stated scale", "after the encoder"],
)
@pytest.mark.mostly_slow
def test_any_other_adapter_is_refused_with_the_command_that_merges_it(
    tmp_path, stories, base, source, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    loss = tuned(tmp_path / "own", stories, base, model_file(tmp_path, source, "lora.py"))
    for model in ("gpt", "bst"):
        with pytest.raises(UserError, match="another model") as refusal:
            first_loss(tmp_path / model, stories, "own", model)
    convert.main(shlex.split(re.search("`python convert.py (.*)`", str(refusal.value))[1]))
    assert first_loss(tmp_path / "next", stories, "merged.pt", "bst") == loss


@pytest.mark.parametrize(
    "old, new, named",
    [
        (dict(arch="speedrun"), dict(arch="llama"), "encoder.bigram_embedding"),
        (dict(model=str(ROOT / "examples/gated_head.py")), dict(model="bst"), "head.gate"),
    ],
)
@pytest.mark.mostly_slow
def test_what_a_model_added_to_a_part_that_stays_is_not_dropped(tmp_path, stories, old, new, named):
    fit(tmp_path / "old", stories, **old, max_iters=0)
    with pytest.raises(UserError, match=f"no place for {named}"):
        fit(tmp_path / "new", stories, **new, init_from=str(tmp_path / "old"))


def test_a_new_model_may_replace_plain_layers(tmp_path, stories, base, capsys):
    fit(tmp_path / "old", stories, **EXAMPLES["ema_teacher"], init_from=str(base), max_iters=0)
    fit(
        tmp_path / "new",
        stories,
        model="gpt",
        **EXAMPLES["recurrent"],
        init_from=str(tmp_path / "old"),
        max_iters=0,
    )
    assert "dropped: encoder.blocks.0.attn.qkv.weight" in capsys.readouterr().err


def test_a_head_that_is_skipped_without_a_goal_needs_a_frozen_gpt(tmp_path, stories, base):
    keys, frozen = (
        dict(model="bst", bst_head_only_with_goal=True),
        ["forward_encoder", "token_embedding", "lm_head"],
    )
    for lacking in dict(init_from=str(base)), dict(freeze=frozen):
        with pytest.raises(UserError, match="never learns to write without a goal"):
            fit(tmp_path / "refused", stories, **keys, **lacking)
    fit(tmp_path / "run", stories, **keys, init_from=str(base), freeze=frozen)
    first, *_, last = column(tmp_path / "run", "val_loss_next_token").values()
    assert last == pytest.approx(first)


@pytest.fixture
def unseen_end(tmp_path, tmp_path_factory):
    """A base model in which the end of a turn has nearly the row of eight other tokens, and chats to tune it on."""
    base = open_model(str(pretrained(tmp_path_factory, "qwen2.5")))
    [end], table = base.tokenizer.encode("<|im_end|>"), base.model["lm_head.weight"]
    table[:8] = table[end] * torch.linspace(0.99, 1.01, 8)[:, None]
    write_weights(tmp_path / "base.pt", base)
    chats = [[dict(role="user", content=str(n)), dict(role="assistant", content="cat")] for n in range(100)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return dict(dataset=tmp_path / "chats.jsonl", init_from=str(tmp_path / "base.pt"), block_size=64)


@pytest.mark.parametrize("frozen", [EXAMPLES["lora"], dict(freeze=["lm_head"])])
@pytest.mark.mostly_slow
def test_a_token_that_a_frozen_output_layer_cannot_single_out_is_refused(
    tmp_path, stories, unseen_end, frozen
):
    with pytest.raises(UserError, match=r"<\|im_end\|>.* 8 other tokens; unfreeze lm_head"):
        fit(tmp_path / "chats", **unseen_end, **frozen)
    fit(tmp_path / "text", **unseen_end | {"dataset": stories}, **frozen, max_iters=0)


@pytest.mark.slow
def test_with_its_output_layer_unfrozen_lora_learns_to_stop(tmp_path, unseen_end):
    keys = dict(file_keys={"lora_train_output": True}, max_iters=80, lr_decay_iters=80, learning_rate=0.1)
    fit(tmp_path / "run", **unseen_end, **EXAMPLES["lora"], **keys, eval_interval=0)
    model = nanobst.load(tmp_path / "run", **EXAMPLES["lora"])
    assert {each.generated for each in model.generate("7", chat=True, num_samples=20, max_new_tokens=9)} == {
        "cat"
    }
