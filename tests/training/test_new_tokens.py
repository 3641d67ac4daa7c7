"""A pretrained model gets rows for the tokens that its new data needs, and keeps those that it has."""

import json

import pytest
import torch
from runs import EXAMPLES, ROOT, assert_same_run, column, fit
from tiny_pretrained import pretrained

import convert
import nanobst
from nanobst.checkpoint.format import Checkpoint, write_weights
from nanobst.errors import UserError
from nanobst.interop.opening import open_model
from nanobst.tokenizer.kinds import CharTokenizer, tokenizer_from_state

MAZE, LORA = dict(file_keys={"maze_size": 2}, block_size=16), EXAMPLES["lora"]
TASK, FIM = ROOT / "tasks/maze.py", dict(gpt_mode="fim", goal_range=(1, 4))


@pytest.fixture(autouse=True)
def few_examples(monkeypatch):
    monkeypatch.setattr("nanobst.tasks.task_rows.SURVEY_ROWS", 200)
    monkeypatch.setattr("nanobst.tasks.task_rows.PATIENCE", 200)


@pytest.mark.parametrize("has_eos", [True, False])
def test_a_character_keeps_its_id_however_often_the_alphabet_grows(has_eos):
    old = CharTokenizer("bd", has_eos)
    new = tokenizer_from_state(old.with_more("abc", eos=False).with_more("ze", eos=True).state())
    assert new.encode("bd") == old.encode("bd") and new.eos_id == (2 if has_eos else 4)
    assert new.decode(new.encode("az<|endoftext|>ebc")) == "az<|endoftext|>ebc" and new.vocab_size == 7
    assert old.with_more("db", eos=False).identity() == old.identity()


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "base, keys",
    [
        ({"arch": "speedrun"}, {}),
        ({"tie_embeddings": True}, {"model": "joint_bst"}),
        ({"model": "mtp"}, {}),
        (FIM, {"gpt_mode": "next_token"}),
        (FIM | {"vocab_size": 128}, {"gpt_mode": "next_token"}),
    ],
)
def test_a_task_follows_pretraining_on_characters(tmp_path, stories, base, keys):
    fit(tmp_path / "base", stories, max_iters=3, **base)
    assert "val_accuracy" in fit(
        tmp_path / "run", TASK, init_from=str(tmp_path / "base"), max_iters=0, **MAZE | keys
    )
    old, new = (nanobst.load(tmp_path / name) for name in ("base", "run"))
    assert new.tokenizer.decode(new.tokenizer.encode("S#/.G=RD")) == "S#/.G=RD"
    size, logits = old.tokenizer.plain_size, []
    for model in old, new:  # it predicts its old tokens as it did
        text = torch.tensor(
            [[*[model.tokenizer.fim_id] * ("gpt_mode" in base), *old.tokenizer.encode("the end")]]
        )
        logits.append(model.network.predict(model.network.encode(text))[..., :size])
    torch.testing.assert_close(*logits)


def test_a_model_with_no_eos_gets_one_and_scoring_adds_nothing(tmp_path, stories):
    fit(tmp_path / "base", stories, max_iters=1)
    base = open_model(str(tmp_path / "base"))
    chars = CharTokenizer([*base.tokenizer.chars, "~"], eos=False)
    config = nanobst.config.Config(**base.config.to_dict() | {"eos_id": -1})
    write_weights(tmp_path / "theirs.pt", Checkpoint(config, chars, base.model))
    fit(tmp_path / "run", TASK, init_from=str(tmp_path / "theirs.pt"), max_iters=1, **MAZE)
    assert nanobst.load(tmp_path / "run").config.eos_id == chars.vocab_size
    with pytest.raises(UserError, match="the char tokenizer has no"):
        fit(tmp_path / "no", TASK, init_from=str(tmp_path / "base"), eval_only=True, **MAZE)


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_lora_trains_the_new_rows_alone_and_they_are_merged(tmp_path, stories, tied):
    fit(tmp_path / "base", stories, max_iters=3, tie_embeddings=tied)
    keys = dict(save_best_checkpoint=False, **MAZE | LORA)
    loss = fit(tmp_path / "whole", TASK, init_from=str(tmp_path / "base"), **keys)["val_loss"]
    fit(tmp_path / "run", TASK, init_from=str(tmp_path / "base"), max_iters=5, **keys)
    fit(tmp_path / "run", TASK, init_from="resume", **keys)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    old, new = (open_model(str(tmp_path / name)).model for name in ("base", "run"))
    assert torch.equal(new["lm_head.weight"][: len(old["lm_head.weight"])], old["lm_head.weight"])
    assert new["new_lm_head.weight"].any(dim=1).all() and loss < column(tmp_path / "run", "val_loss")[0]
    info = json.loads((tmp_path / "run/run_info.json").read_text())
    trained = sum(x.numel() for name, x in new.items() if name.endswith((".a.weight", ".b.weight")))
    assert info["trained_parameters"] == trained + (2 - tied) * new["new_lm_head.weight"].numel()
    merged = fit(tmp_path / "gpt", TASK, init_from=str(tmp_path / "run"), model="gpt", max_iters=0, **MAZE)
    assert merged["val_loss"] == pytest.approx(loss, abs=1e-5)
    if not tied:  # it goes on with yet more tokens
        fit(tmp_path / "more", stories, init_from=str(tmp_path / "run"), max_iters=0, **FIM | LORA)
        merged, more = (open_model(str(tmp_path / name)).model for name in ("gpt", "more"))
        torch.testing.assert_close(more["lm_head.weight"][:-1], merged["lm_head.weight"])
    with pytest.raises(UserError, match="cannot tell from"):
        fit(
            tmp_path / "no",
            TASK,
            init_from=str(tmp_path / "base"),
            freeze=("token_embedding", "lm_head"),
            **MAZE,
        )


@pytest.mark.parametrize(
    "family, keys", [("qwen2.5", LORA), pytest.param("llama3.2", {}, marks=pytest.mark.slow)]
)
def test_a_fim_model_writes_in_transformers_by_its_stated_format_and_comes_back(
    tmp_path, tmp_path_factory, stories, family, keys
):
    transformers = pytest.importorskip("transformers")
    fit(tmp_path / "run", stories, init_from=f"hf:{pretrained(tmp_path_factory, family)}", **FIM | keys)
    flags = [f"--model={keys['model']}"] if keys else []
    convert.main([str(tmp_path / "run"), *flags, "--to=hf", f"--out={tmp_path / 'hf'}"])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    prompt = theirs.config.nanobst_fim_format.format(start="Once", goal=" the end")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(
        prompt, add_special_tokens=False
    ).input_ids
    for ours in nanobst.load(tmp_path / "run", **keys), nanobst.load(f"hf:{tmp_path / 'hf'}"):
        [token] = ours.tokenizer.encode_continued(" the")[:1]
        expected = theirs(torch.tensor([ids])).logits[0, -1].log_softmax(0)[token].item()
        assert ours.score(" the", "Once", " the end")[0].item() == pytest.approx(expected, abs=1e-4)
