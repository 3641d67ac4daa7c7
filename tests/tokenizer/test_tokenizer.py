import json
import pickle

import pytest
import tiktoken
from data_helpers import documents, from_hub, marked, own_cache, write  # noqa: F401
from tiny_pretrained import sentencepiece

from nanobst.errors import UserError
from nanobst.tokenizer import vocabularies
from nanobst.tokenizer.kinds import (
    EOS,
    CharTokenizer,
    IdsTokenizer,
    JsonTokenizer,
    StarGraphTokenizer,
    WordTokenizer,
    load_tokenizer,
    tokenizer_from_state,
)
from nanobst.tokenizer.model_files import read_meta_pkl

TEXTS = documents(60)


def sentencepiece_json():
    backend = sentencepiece()
    backend.enable_truncation(5)
    return backend.to_str()


@pytest.mark.parametrize(
    "make",
    [
        lambda: CharTokenizer(sorted(set("".join(TEXTS)))),
        lambda: load_tokenizer("byte"),
        lambda: JsonTokenizer(vocabularies.train_bpe(TEXTS, 300)),
        lambda: JsonTokenizer(sentencepiece_json()),
        lambda: from_hub("gpt2"),
    ],
    ids=["char", "byte", "bpe", "sentencepiece", "gpt2"],
)
def test_text_decodes_to_itself_and_a_state_gives_the_same_ids(make):
    tokenizer, text = make(), " ".join(TEXTS)
    assert tokenizer.decode(tokenizer.encode(text)) == text
    again = tokenizer_from_state(json.loads(json.dumps(tokenizer.with_fim().state())))
    ids = again.encode(f"{TEXTS[1]}{EOS}Doc")
    assert ids == tokenizer.encode(f"{TEXTS[1]}{EOS}Doc") and ids.count(again.eos_id) == 1
    assert b"".join(map(again.token_bytes, again.encode(text))).decode().lstrip() == text
    assert again.fim_id == tokenizer.vocab_size == again.with_fim().vocab_size - 1
    assert again.decode([again.fim_id, again.vocab_size + 5]) == "<|fim|>"


def test_gpt2_built_from_the_hub_agrees_with_the_hubs_own_tokenizer():
    ours, theirs = from_hub("gpt2"), from_hub("openai-community/gpt2")
    assert (ours.vocab_size, ours.eos_id, ours.encode("Hello world")) == (50257, 50256, [15496, 995])
    assert ours.encode(marked(TEXTS)) == theirs.encode(marked(TEXTS))


def test_a_tiktoken_encoding_with_gaps_is_downloaded_once(monkeypatch):
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"ab": 258}
    specials = {EOS: 256, "<|endofprompt|>": 270}
    encoding = tiktoken.Encoding("toy", pat_str=r"\S+|\s", mergeable_ranks=ranks, special_tokens=specials)
    with monkeypatch.context() as online:
        online.setattr(tiktoken, "get_encoding", lambda name: encoding)
        load_tokenizer("cl100k_base")
    tokenizer = load_tokenizer("cl100k_base")
    assert (tokenizer.vocab_size, tokenizer.encode(f"ab{EOS}")) == (271, [258, 256])
    assert tokenizer.decode([257, *tokenizer.encode("<|endofprompt|>"), 269]) == "<|endofprompt|>"


@pytest.mark.parametrize("name", ["chars", "missing.json", "no/such/folder", "bad.json"])
def test_bad_names_and_files_are_named(name, tmp_path):
    write(tmp_path / "bad.json", "{}")
    with pytest.raises(UserError, match=name):
        load_tokenizer(name)


def test_a_json_tokenizer_finds_its_bos_and_eos(tmp_path):
    tokenizer = JsonTokenizer(sentencepiece_json())
    assert (tokenizer.prompt_prefix, tokenizer.eos_id) == ([1], 2)
    write(tmp_path / "folder/tokenizer.json", sentencepiece_json().encode("utf-8-sig"))
    write(tmp_path / "folder/tokenizer_config.json", '{"eos_token": {"content": "<s>"}}')
    assert load_tokenizer("folder").eos_id == 1


def test_bpe_training_repeats_exactly():
    assert vocabularies.train_bpe(TEXTS, 300) == vocabularies.train_bpe(TEXTS, 300)
    assert JsonTokenizer(vocabularies.train_bpe(TEXTS, 300)).vocab_size == 300


def test_words_are_read_longest_first_and_rebuilt_from_their_state():
    tokenizer = tokenizer_from_state(WordTokenizer(["1", "2", "12", "+", "é."]).state())
    assert tokenizer.encode(f"121+é.{EOS}2") == [2, 0, 3, 4, 5, 1] and tokenizer.decode([2, 0, 4]) == "121é."
    assert tokenizer.encode_pair("1", "2") == ([0], [1])
    with pytest.raises(UserError, match="no token matches ' 2'"):
        tokenizer.encode("1 2")
    spaced = tokenizer_from_state(WordTokenizer(["go", "left"], spaced=True).state())
    assert spaced.decode(spaced.encode(" go  left go")) == "go left go"


def test_small_tokenizers():
    with pytest.raises(UserError, match="'c' '😀'"):
        CharTokenizer("ba").encode("a😀bc")
    assert (CharTokenizer("ba", eos=False).eos_id, CharTokenizer("ba").encode(f"a{EOS}b")) == (
        -1,
        [1, 2, 0],
    )
    assert load_tokenizer("byte").encode("\ud800") == list("\ufffd".encode())
    assert IdsTokenizer(9, 0).decode(IdsTokenizer(9, 0).encode("3 8")) == "3 8"
    with pytest.raises(UserError, match="below 9"):
        IdsTokenizer(9, 0).encode("9")
    graphs, line = StarGraphTokenizer(50), "3,1|3,42/3,42=3,42"
    assert graphs.encode(line + EOS) == [3, 1, 50, 3, 42, 52, 3, 42, 51, 3, 42, 54]
    assert (graphs.decode(graphs.encode(line)), graphs.vocab_size) == (line, 56)
    with pytest.raises(UserError, match="newer"):
        tokenizer_from_state(graphs.state() | {"format_version": 2})


def test_meta_pkl_runs_no_code(tmp_path):
    class Mark:
        def __reduce__(self):
            return open, (str(tmp_path / "mark"), "w")

    for content in pickle.dumps({"itos": Mark()}), b"junk", pickle.dumps([1]):
        with pytest.raises(UserError, match="meta.pkl"):
            read_meta_pkl(write(tmp_path / "meta.pkl", content))
    assert not (tmp_path / "mark").exists()
