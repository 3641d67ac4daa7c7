"""Today's small models come in and go out with their logits and their conventions."""

import json
import shutil

import pytest
import torch
from tiny_checkpoints import QUICK_RUN, TEXT, logits, random_checkpoint, refusal
from tiny_pretrained import FAMILIES, pretrained

import convert
import sample
import train
from nanobst.checkpoint.format import write_weights
from nanobst.interop.opening import open_model
from nanobst.tokenizer.chat import encode_chat, for_chats
from nanobst.tokenizer.kinds import load_tokenizer

transformers = pytest.importorskip("transformers")

CHAT = [{"role": "user", "content": "the cat é"}, {"role": "assistant", "content": "sat"}] * 2
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@torch.no_grad()
def their_logits(folder, ids):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_in_and_out(tmp_path_factory, tmp_path, family):
    base, ids = pretrained(tmp_path_factory, family), list(range(299, 99, -1))
    expected = their_logits(base, ids)
    torch.testing.assert_close(logits(open_model(str(base)), ids), expected, atol=1e-4, rtol=0)
    convert.main([str(base), "--to=hf", f"--out={tmp_path}"])
    torch.testing.assert_close(their_logits(tmp_path, ids), expected, atol=1e-4, rtol=0)
    assert open_model(str(tmp_path)).config == open_model(str(base)).config


@pytest.mark.parametrize("family", ["llama3.2", "qwen2.5"])
def test_a_fine_tuned_model_goes_back_whole(tmp_path_factory, tmp_path, family):
    base, run, out = pretrained(tmp_path_factory, family), tmp_path / "run", tmp_path / "hf"
    (tmp_path / "cats.txt").write_text(TEXT[:3000].replace("\n", "<|endoftext|>"))
    data = [f"--dataset={tmp_path / 'cats.txt'}", "--block_size=16", "--max_iters=1", *QUICK_RUN]
    train.main([f"--init_from={base}", f"--out_dir={run}", *data])
    convert.main([str(run), "--to=hf", f"--out={out}"])

    before, after = map(transformers.AutoTokenizer.from_pretrained, (base, out))
    assert after("Hi 12  é").input_ids == before("Hi 12  é").input_ids
    assert after.apply_chat_template(CHAT) == before.apply_chat_template(CHAT)
    assert (after.chat_template, after.special_tokens_map) == (
        before.chat_template,
        before.special_tokens_map,
    )
    assert set(after.all_special_tokens) == set(before.all_special_tokens)
    before, after = map(transformers.AutoConfig.from_pretrained, (base, out))
    for key in ("max_position_embeddings", "bos_token_id", "eos_token_id", "pad_token_id", "rope_parameters"):
        assert getattr(after, key) == getattr(before, key)
    before, after = map(transformers.GenerationConfig.from_pretrained, (base, out))
    assert (after.eos_token_id, after.temperature) == (before.eos_token_id, 0.6)


def test_sample_chat_and_transformers_answer_alike_after_training_on_chats(
    tmp_path_factory, tmp_path, capsys
):
    base, run, out = pretrained(tmp_path_factory, "qwen2.5"), tmp_path / "run", tmp_path / "hf"
    chats = [
        [{"role": "user", "content": f"mat {n}"}, {"role": "assistant", "content": "sat"}] for n in range(20)
    ]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    steps = ["--max_iters=20", "--learning_rate=2e-2", "--decay_lr=False", *QUICK_RUN]
    train.main([f"--init_from={base}", f"--out_dir={run}", f"--dataset={tmp_path / 'chats.jsonl'}", *steps])
    convert.main([str(run), "--to=hf", f"--out={out}"])
    capsys.readouterr()
    greedy = ["--temperature=0", "--max_new_tokens=9", "--num_samples=1", "--device=cpu", "--dtype=float32"]
    sample.main([f"--out_dir={run}", "--chat", "--start=mat 3", "--json", *greedy])
    ours = json.loads(capsys.readouterr().out)

    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    asked = tokenizer.apply_chat_template(chats[3][:1], add_generation_prompt=True, return_tensors="pt")
    written = transformers.AutoModelForCausalLM.from_pretrained(out).generate(
        **asked, do_sample=False, max_new_tokens=9
    )
    assert ours["generated"] == "sat"
    assert (
        ours["tokens"]
        == written[0, asked["input_ids"].size(1) :].tolist()
        == tokenizer.encode("sat<|im_end|>")
    )


def test_the_tokenizers_eos_is_chosen_among_the_end_tokens(tmp_path_factory):
    tokenizer = open_model(str(pretrained(tmp_path_factory, "llama3.2"))).tokenizer
    assert tokenizer.spell(tokenizer.prompt_prefix + tokenizer.end_ids) == "<|begin|><|eot|><|end|>"


@pytest.mark.parametrize("name", ["byte", "qwen2.5"])
def test_a_model_trained_on_chats_exports_its_template_and_stops(tmp_path_factory, tmp_path, name):
    tokenizer = for_chats(load_tokenizer(name if name == "byte" else str(pretrained(tmp_path_factory, name))))
    write_weights(tmp_path / "model.pt", random_checkpoint(tokenizer))
    (tmp_path / "chat_template.jinja").write_text("an earlier model's")
    convert.main([str(tmp_path / "model.pt"), "--to=hf", f"--out={tmp_path}", "--overwrite"])
    ids, scored = encode_chat(tokenizer, CHAT)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(CHAT)["input_ids"] == ids
    ends = torch.tensor(transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id)
    assert torch.tensor(ids)[scored][-1] in ends


@pytest.mark.parametrize("content, named", [(POINTER, "Git-LFS"), ("\n<!DOCTYPE html><p>429", "error page")])
@pytest.mark.parametrize(
    "file", ["model.safetensors", "tokenizer.json", "config.json", "chat_template.jinja"]
)
def test_what_stands_in_for_a_file_is_named(tmp_path_factory, tmp_path, file, content, named):
    folder = shutil.copytree(pretrained(tmp_path_factory, "qwen3"), tmp_path / "clone")
    (folder / file).write_text(content)
    message = refusal(open_model, str(folder))
    assert named in message and file in message
    assert named in refusal(load_tokenizer, str(folder / file))


@pytest.mark.parametrize("family, is_foreign", [("llama2", False), ("qwen2.5", True)])
def test_llama2c_warns_of_a_foreign_leading_space(tmp_path_factory, tmp_path, capsys, family, is_foreign):
    tokenizer = load_tokenizer(str(pretrained(tmp_path_factory, family)))
    write_weights(tmp_path / "model.pt", random_checkpoint(tokenizer))
    convert.main([str(tmp_path / "model.pt"), "--to=llama2c", f"--out={tmp_path}"])
    assert ("--start=' PROMPT'" in capsys.readouterr().err) == is_foreign
