"""What we export loads in transformers with the same ids and logits."""

import json

import pytest
import torch
from tiny_checkpoints import QUICK_RUN, TEXT, logits, needs_hub, random_checkpoint, refusal

import convert
import sample
import train
from nanobst.checkpoint.format import write_weights
from nanobst.interop.export_hf import to_tokenizers
from nanobst.interop.opening import open_model
from nanobst.tokenizer import kinds as ours
from nanobst.tokenizer.vocabularies import train_bpe

transformers = pytest.importorskip("transformers")

ODD_TEXT = "It's 12345 °C  in 東京 🙂\n\n\tDON'T  \n stop.<|endoftext|> \x00é  "


def exported(checkpoint, folder):
    write_weights(folder / "model.pt", checkpoint)
    convert.main([str(folder / "model.pt"), "--to=hf", f"--out={folder / 'hf'}"])
    return folder / "hf"


def load_model(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize(
    "keys, name",
    [
        (dict(), "Llama"),
        (dict(n_kv_head=2, tie_embeddings=True, rope_base=300, norm_eps=1e-2, mlp_width=24), "Llama"),
        (dict(qk_norm=True, n_kv_head=1, rope_base=300, norm_eps=1e-2), "Qwen3"),
        (dict(attention_head_size=6, rope_scaling=(8, 1, 4, 16)), "Llama"),
        (dict(qkv_bias=True), "Llama"),
        (dict(qkv_bias=True, qk_norm=True, qk_norm_gain=True), "Qwen3"),
        (dict(arch="gpt2"), "GPT2"),
        (dict(arch="gpt2", qkv_bias=True), "GPT2"),
        (dict(arch="gpt2", bias=True, gelu="tanh", tie_embeddings=False, mlp_width=32), "GPT2"),
    ],
    ids=str,
)
def test_same_logits_there_and_back(tmp_path, keys, name):
    checkpoint = random_checkpoint(**keys)
    folder = exported(checkpoint, tmp_path)
    model, ids = load_model(folder), transformers.AutoTokenizer.from_pretrained(folder)(TEXT[:32]).input_ids
    assert type(model).__name__.startswith(name)
    assert ids == checkpoint.tokenizer.encode(TEXT[:32])
    expected = logits(checkpoint, ids)
    torch.testing.assert_close(model(torch.tensor([ids])).logits[0], expected, atol=1e-4, rtol=0)
    if not getattr(model.config, "attention_bias", False):  # its fourth bias has no place here
        torch.testing.assert_close(logits(open_model(str(folder)), ids), expected)


def test_a_trained_run_writes_the_same_greedy_text(tmp_path, capsys):
    (tmp_path / "cats.txt").write_text(TEXT.replace("\n", "\n<|endoftext|>\n"))
    shape = ["--n_layer=1", "--n_head=2", "--n_embd=32", "--block_size=64", "--tokenizer=char"]
    steps = ["--max_iters=15", "--learning_rate=1e-2", "--decay_lr=False"]
    train.main(
        [f"--dataset={tmp_path / 'cats.txt'}", f"--out_dir={tmp_path / 'run'}", *shape, *steps, *QUICK_RUN]
    )
    convert.main(["--to", "hf", str(tmp_path / "run"), "--out", str(tmp_path / "hf")])
    capsys.readouterr()
    greedy = ["--temperature=0", "--max_new_tokens=20", "--num_samples=1", "--device=cpu", "--dtype=float32"]
    sample.main([f"--out_dir={tmp_path / 'run'}", "--start=The c", "--json", *greedy])
    expected = json.loads(capsys.readouterr().out)["generated"]

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    inputs = tokenizer("The c", return_tensors="pt")
    assert inputs.input_ids[0, 0] == tokenizer.eos_token_id  # documents began with one in training
    written = load_model(tmp_path / "hf").generate(**inputs, do_sample=False, max_new_tokens=20)[0]
    assert tokenizer.decode(written, skip_special_tokens=True) == "The c" + expected


@pytest.mark.parametrize(
    "make, text",
    [
        (lambda: ours.CharTokenizer(sorted(set(ODD_TEXT))).with_fim(), ODD_TEXT),
        (lambda: ours.CharTokenizer(sorted(set(ODD_TEXT)), eos=False), ODD_TEXT),
        (lambda: ours.load_tokenizer("byte"), ODD_TEXT),
        (lambda: ours.JsonTokenizer(train_bpe([TEXT], 300)).with_fim(), TEXT[:200] + ODD_TEXT),
        (lambda: ours.WordTokenizer(["1", "12", "+", " ", "\n", "a.b"]), "121+ 1\na.b<|endoftext|>"),
        (lambda: ours.WordTokenizer(["up", "upper", "(", "*"], spaced=True), "upper ( up *"),
        (lambda: ours.IdsTokenizer(20, 3), "19 0 7"),
        (lambda: ours.StarGraphTokenizer(50), "25,19|32,31/24,16=24,48<|endoftext|>"),
    ],
    ids=["char", "char without EOS", "byte", "bpe", "words", "spaced words", "ids", "stargraph"],
)
def test_every_tokenizer_keeps_its_ids(tmp_path, make, text):
    tokenizer = make()
    folder = exported(random_checkpoint(tokenizer, n_embd=8), tmp_path)
    theirs, ids = transformers.AutoTokenizer.from_pretrained(folder), tokenizer.encode(text)
    assert theirs(text).input_ids == ids
    assert len(theirs) == tokenizer.vocab_size
    assert theirs.eos_token_id == (tokenizer.eos_id if tokenizer.eos_id >= 0 else None)
    if tokenizer.kind in ("ids", "stargraph"):
        assert tokenizer.encode(theirs.decode(ids)) == ids
    else:
        assert theirs.decode(ids) == text
    assert open_model(str(folder)).tokenizer.encode(text) == ids


@pytest.mark.slow
def test_tiktokens_patterns_split_alike():
    from tiktoken_ext import openai_public

    needs_hub("openai-community/gpt2")
    gpt2 = ours.load_tokenizer("gpt2").definition
    gpt2 = gpt2 | {"tokens": " ".join(gpt2["tokens"].split()[:5000]), "specials": {ours.EOS: 5000}}
    with pytest.MonkeyPatch.context() as patch:  # only the patterns are wanted, not the downloads
        patch.setattr(openai_public, "load_tiktoken_bpe", lambda *args, **keys: {})
        patterns = [
            gpt2["pattern"],
            openai_public.cl100k_base()["pat_str"],
            openai_public.o200k_base()["pat_str"],
        ]
    for pattern in patterns:
        tokenizer = ours.TiktokenTokenizer(**(gpt2 | {"pattern": pattern}))
        text = ODD_TEXT + "20000000 \n\n x!!\n\n antidisestablishmentarianism ----------- ............"
        assert to_tokenizers(tokenizer).encode(text).ids == tokenizer.encode(text)


def test_a_character_outside_the_vocabulary_is_an_error_there_too():
    with pytest.raises(Exception, match="vocabulary"):
        to_tokenizers(ours.CharTokenizer("ab")).encode("abc")


def test_padding_rows_are_never_generated(tmp_path):
    checkpoint = random_checkpoint(vocab_size=256)
    model = load_model(exported(checkpoint, tmp_path))
    written = model.generate(torch.tensor([[1]]), do_sample=False, min_new_tokens=20, max_new_tokens=20)
    assert written.max() < checkpoint.tokenizer.vocab_size


@pytest.mark.parametrize(
    "keys, named",
    [
        (dict(use_bst=True), "BST"),
        (dict(bias=True), "bias"),
        (dict(arch="gpt2", attention_head_size=4), "attention_head_size"),
        (dict(arch="gpt2", qk_norm=True), "qk_norm"),
        (dict(arch="gpt2", n_kv_head=2), "n_kv_head"),
    ],
)
def test_refusals_name_the_reason_and_write_nothing(tmp_path, keys, named):
    assert named in refusal(exported, random_checkpoint(**keys), tmp_path)
    assert not (tmp_path / "hf").exists()
