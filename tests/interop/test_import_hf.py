"""Hugging Face models give the logits here that they give in transformers."""

import json

import pytest
import torch
from tiny_checkpoints import logits, needs_hub, randomised, refusal

from nanobst.interop.opening import open_model

transformers = pytest.importorskip("transformers")

IDS = [5, 9, 2, 30, 7, 2, 2, 41, 13, 0, 8]  # 2 is the EOS: these models attend across it
LLAMA = dict(
    hidden_size=32, intermediate_size=40, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=4,
    max_position_embeddings=24,
)  # fmt: skip
SHAPES = {"gpt2": dict(n_embd=32, n_layer=2, n_head=4, n_positions=24), "llama": LLAMA, "mistral": LLAMA}


def saved(folder, kind="llama", max_shard_size="1GB", dtype=torch.float32, **keys):
    keys = SHAPES.get(kind, LLAMA) | dict(vocab_size=50, bos_token_id=1, eos_token_id=2) | keys
    config = transformers.AutoConfig.for_model(kind, **keys)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config)).to(dtype)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def edit_config(folder, **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in settings.items() if v is not None}))


def assert_same_logits(source, theirs):
    with torch.no_grad():
        expected = theirs(torch.tensor([IDS])).logits[0]
    torch.testing.assert_close(logits(open_model(source), IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "keys",
    [
        dict(kind="gpt2"),
        dict(kind="gpt2", activation_function="gelu", n_inner=48, layer_norm_epsilon=1e-2),
        dict(kind="gpt2", tie_word_embeddings=False),
        dict(),
        dict(num_key_value_heads=2, tie_word_embeddings=True, rope_theta=500.0, rms_norm_eps=1e-2),
        dict(max_shard_size="10KB", dtype=torch.bfloat16),
        dict(kind="mistral", sliding_window=len(IDS)),
        dict(head_dim=16),
    ],
    ids=str,
)
def test_a_folder_gives_the_same_logits(tmp_path, keys):
    theirs = saved(tmp_path, **keys)
    assert ("max_shard_size" in keys) == (tmp_path / "model.safetensors.index.json").exists()
    assert_same_logits(f"hf:{tmp_path}", theirs)
    assert open_model(str(tmp_path)).config.block_size == keys.get("sliding_window", 24)  # needs no hf:


def test_an_older_folder_with_pickled_weights(tmp_path):
    theirs = saved(tmp_path, rope_theta=500.0)
    edit_config(tmp_path, rope_parameters=None, rope_theta=500.0)
    (tmp_path / "model.safetensors").unlink()
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    torch.save(theirs.state_dict() | extra, tmp_path / "pytorch_model.bin")
    assert_same_logits(str(tmp_path), theirs)


def test_gpt2s_older_tokenizer_files(tmp_path):
    saved(tmp_path, "gpt2")
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "Ġ": 1, "<|end|>": 2, "Ġa": 3}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\nĠ a\n", "utf-8")
    tokenizer = open_model(str(tmp_path)).tokenizer
    assert (tokenizer.encode("a a "), tokenizer.eos_id, tokenizer.vocab_size) == ([0, 3, 1], 2, 4)


@pytest.mark.parametrize(
    "change, named",
    [
        (dict(model_type="gemma"), "model_type='gemma'"),
        (dict(architectures=["LlamaForTokenClassification"]), "not a language model"),
        (dict(rope_scaling={"rope_type": "llama3", "factor": 8.0}), "low_freq_factor"),
        (dict(rope_scaling={"type": "linear", "factor": 2.0}), "rope_type='linear'"),
        (dict(rope_parameters={"rope_type": "yarn", "factor": 4.0}), "rope_type='yarn'"),
        (dict(attention_bias=True), "attention_bias"),
        (dict(hidden_act="relu"), "hidden_act"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (dict(quantization_config={"bits": 4}), "quantization_config"),
        (dict(hidden_size=None), "hidden_size"),
        (dict(use_sliding_window=True), "use_sliding_window"),
    ],
)
def test_what_is_not_supported_is_refused_by_name_from_config_json_alone(tmp_path, change, named):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | dict(model_type="llama", vocab_size=50)))
    edit_config(tmp_path, **change)
    assert named in refusal(open_model, str(tmp_path))


@pytest.mark.parametrize(
    "change, named",
    [
        (dict(num_hidden_layers=3), "has no tensor model.layers.2"),
        (dict(num_hidden_layers=1), "has a tensor model.layers.1"),
        (dict(num_key_value_heads=2), "k_proj"),
        (dict(head_dim=16), "head_dim"),
    ],
)
def test_weights_that_do_not_fit_the_config(tmp_path, change, named):
    saved(tmp_path)
    edit_config(tmp_path, **change)
    assert named in refusal(open_model, str(tmp_path))


@pytest.mark.parametrize("name", ["{}", "hf:{}"])
@pytest.mark.parametrize("is_alone", [False, True])
def test_a_peft_adapter_is_refused_by_name(tmp_path, name, is_alone):
    if not is_alone:
        saved(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "peft adapter (adapter_config.json)" in refusal(open_model, name.format(tmp_path))


@pytest.mark.slow
def test_the_line_in_that_refusal_merges_the_adapter(tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    lora = peft.LoraConfig(r=2, target_modules=["k_proj", "up_proj"], init_lora_weights=False)
    (tuned := peft.get_peft_model(saved(tmp_path / "base"), lora)).save_pretrained("adapter")
    line = refusal(open_model, "adapter").partition(", run ")[2].partition(", and add")[0]
    exec(line, dict(peft=peft, transformers=transformers, BASE="base", ADAPTER="adapter"))
    assert_same_logits("merged", tuned)


def test_cut_off_and_missing_files(tmp_path):
    saved(tmp_path, max_shard_size="10KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    assert f"{shard} is cut off" in refusal(open_model, str(tmp_path))
    shard.unlink()
    assert f"no {shard.name}" in refusal(open_model, str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "lla')
    assert "config.json is not a JSON object" in refusal(open_model, str(tmp_path))
    assert "there is no folder" in refusal(open_model, f"hf:{tmp_path / 'gone'}")


@pytest.mark.slow
def test_gpt2_from_the_hub_matches_transformers():
    needs_hub(name := "openai-community/gpt2")
    ours, tokenizer = open_model("gpt2"), transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(prompt := "In 1969, the first people to walk on the Moon").input_ids
    assert ours.tokenizer.encode_prompt(prompt) == ids
    assert tokenizer.special_tokens_map.items() <= ours.tokenizer.special_tokens.items()
    expected = transformers.AutoModelForCausalLM.from_pretrained(name)(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(logits(ours, ids), expected, atol=1e-3, rtol=0)
