import json
import pickle

import huggingface_hub
import pytest
import tiktoken
from data_helpers import documents, documents_of, from_hub, load, marked, own_cache, text_of, write  # noqa: F401
from tiny_pretrained import sentencepiece

from nanobst.errors import UserError
from nanobst.ingest import records, text_files
from nanobst.tokenizer import vocabularies
from nanobst.tokenizer.conventions import conventions_of
from nanobst.tokenizer.kinds import (
    EOS,
    char_tokenizer,
    ids_tokenizer,
    json_tokenizer,
    load_tokenizer,
    stargraph_tokenizer,
    tokenizer_from_state,
)
from nanobst.tokenizer.meta_pkl import read_meta_pkl

TEXTS = documents(60)


def sentencepiece_json():
    backend = sentencepiece()
    backend.enable_truncation(5)
    return backend.to_str()


@pytest.fixture(params=["char", "byte", "bpe:300", "llama.json", "gpt2", "distilbert/distilgpt2"])
def name(request, tmp_path, monkeypatch):
    write(tmp_path / "llama.json", sentencepiece_json())
    if "gpt2" in request.param:
        from_hub(request.param)
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 101)  # so that cuts fall in characters and markers
    monkeypatch.setattr(records, "PIECE_CHARS", 150)
    return request.param


def test_prepared_text_decodes_to_itself_and_has_the_ids_of_one_whole_encoding(name, tmp_path):
    data = load(write(tmp_path / "docs.txt", marked(TEXTS)), tokenizer=name)
    assert sorted(documents_of(data, "train") + documents_of(data, "val")) == sorted(TEXTS)
    assert data.tokenizer.prompt_prefix == [data.tokenizer.eos_id]

    text = " ".join(TEXTS) + "\n"
    path = write(tmp_path / "one.txt", text)
    data = load(path, tokenizer=name, val_dataset=path)
    assert text_of(data, "train") == text
    assert len(data.train.tokens) == len(data.tokenizer.encode(text))
    assert data.tokenizer.prompt_prefix == []

    again = tokenizer_from_state(json.loads(json.dumps(data.tokenizer.with_fim().state())))
    ids = again.encode(f"{TEXTS[1]}{EOS}Doc")
    assert ids == data.tokenizer.encode(f"{TEXTS[1]}{EOS}Doc") and ids.count(again.eos_id) == 1
    assert b"".join(map(again.token_bytes, again.encode(text))).decode().lstrip() == text
    assert again.fim_id == data.tokenizer.vocab_size == again.with_fim().vocab_size - 1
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


def test_with_neither_download_one_line_says_what_to_supply(monkeypatch):
    def unreachable(*arguments, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", unreachable)
    for name in ("gpt2", "o200k_base", "someone/model"):
        with pytest.raises(UserError, match="--tokenizer=PATH/tokenizer.json"):
            load_tokenizer(name)


def test_a_chat_template_that_is_out_of_reach_does_not_pass_for_none(monkeypatch, tmp_path):
    def not_found(*arguments, **options):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", not_found)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="cannot get tokenizer_config.json of someone/model"):
        conventions_of("someone/model")
    # This is how the hub's cache notes that a repository has no such file.
    for file, text in ("refs/main", "abc"), (".no_exist/abc/tokenizer_config.json", ""):
        (path := tmp_path / "models--someone--model" / file).parent.mkdir(parents=True)
        path.write_text(text)
    assert not conventions_of("someone/model").pretrained


@pytest.mark.parametrize("name", ["chars", "missing.json", "no/such/folder", "bad.json"])
def test_bad_names_and_files_are_named(name, tmp_path):
    write(tmp_path / "bad.json", "{}")
    with pytest.raises(UserError, match=name):
        load_tokenizer(name)


def test_a_json_tokenizer_finds_its_bos_and_eos(tmp_path):
    tokenizer = json_tokenizer(sentencepiece_json())
    assert (tokenizer.prompt_prefix, tokenizer.eos_id) == ([1], 2)
    write(tmp_path / "folder/tokenizer.json", sentencepiece_json().encode("utf-8-sig"))
    write(tmp_path / "folder/tokenizer_config.json", '{"eos_token": {"content": "<s>"}}')
    assert load_tokenizer("folder").eos_id == 1


def test_bpe_training_repeats_exactly():
    assert vocabularies.train_bpe(TEXTS, 300) == vocabularies.train_bpe(TEXTS, 300)
    assert json_tokenizer(vocabularies.train_bpe(TEXTS, 300)).vocab_size == 300


def test_small_tokenizers():
    with pytest.raises(UserError, match="'c' '😀'"):
        char_tokenizer("ba").encode("a😀bc")
    assert (char_tokenizer("ba", eos=False).eos_id, char_tokenizer("ba").encode(f"a{EOS}b")) == (
        -1,
        [1, 2, 0],
    )
    assert load_tokenizer("byte").encode("\ud800") == list("\ufffd".encode())
    assert ids_tokenizer(9, 0).decode(ids_tokenizer(9, 0).encode("3 8")) == "3 8"
    with pytest.raises(UserError, match="below 9"):
        ids_tokenizer(9, 0).encode("9")
    graphs, line = stargraph_tokenizer(50), "3,1|3,42/3,42=3,42"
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
