"""Rows, chats and documents keep the conventions of a pretrained model."""

import pytest
from data_helpers import all_rows, documents, ids_of, json_lines, load, own_cache, refusal, write  # noqa: F401
from tiny_pretrained import FAMILIES, pretrained, transformers

from data.prepare import main as prepare
from nanobst.tokenizer.kinds import EOS, load_tokenizer


@pytest.fixture(params=FAMILIES)
def tokenizers(request, tmp_path_factory):
    folder = str(pretrained(tmp_path_factory, request.param))
    return load_tokenizer(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def one_row(record, tokenizer, tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines([record]))
    data = load(path, tokenizer, val_dataset=path, block_size=400)
    batch = all_rows(data.train)
    return data, batch.tokens[0].tolist(), batch.tokens[0, 1:][batch.scored[0]].tolist()


@pytest.mark.mostly_slow
def test_a_row_has_the_ids_of_its_whole_text_however_it_is_cut_or_framed(tokenizers, tmp_path):
    ours, theirs = tokenizers
    bos, eos = theirs.bos_token or "", theirs.eos_token
    cuts = [("the cat ", "sat"), ("the cat", " sat"), ("the cat", f" sat{eos}\n")]
    if bos != "<s>":  # after which SentencePiece makes up a second space
        cuts.append((f"{bos}the cat", " sat"))
    for prompt, answer in cuts:
        data, ids, scored = one_row({"prompt": prompt, "completion": answer}, ours, tmp_path)
        assert ids == [*theirs.encode("the cat sat"), ours.eos_id]
        assert scored == ids[len(theirs.encode("the cat")) :]
        assert data.tokenizer.prompt_prefix == theirs.encode("") and not data.required


def test_an_eos_inside_a_row_turns_the_document_mask_off(tokenizers, tmp_path):
    ours, theirs = tokenizers
    data, _, _ = one_row({"prompt": f"the{theirs.eos_token}cat", "completion": "sat"}, ours, tmp_path)
    assert data.required == {"document_mask": False} and "document_mask=False" in data.description
    assert theirs.eos_token in data.description


def test_a_chat_has_the_ids_of_its_template(tokenizers, tmp_path):
    ours, theirs = tokenizers
    chat = [{"role": role, "content": "the cat"} for role in ("user", "assistant") * 2]
    data, ids, scored = one_row({"messages": chat}, ours, tmp_path)
    assert ids == theirs.apply_chat_template(chat, return_dict=False)
    assert theirs.decode(scored).count("the cat") == 2 and scored[-1] in data.tokenizer.end_ids


def test_each_document_has_one_bos_and_stays_whole_around_its_own_eos(tokenizers, tmp_path):
    ours, theirs = tokenizers
    inner = theirs.eos_token.replace(EOS, "")  # which always parts documents
    texts = [f"{text}{inner} the cat" for text in documents(30)]
    data = load(write(tmp_path / "a.jsonl", json_lines(texts)), ours)
    assert data.required == ({"document_mask": False} if inner else {})
    assert data.tokenizer.goal_suffix == [ours.eos_id]
    assert data.tokenizer.prompt_prefix == (ours.bos_ids or [ours.eos_id])
    held_out = [n for n in range(30) if f"Doc {n} " in ours.decode(ids_of(data.val))]
    assert 0 < len(held_out) < 8
    for split, is_val in (data.train, False), (data.val, True):
        own = [text for n, text in enumerate(texts) if (n in held_out) == is_val]
        expected = [token for text in own for token in [*theirs.encode(text), ours.eos_id]]
        assert ids_of(split) == [ours.eos_id] * (not ours.bos_ids) + expected


def test_chats_prepared_with_another_template_are_refused(tmp_path):
    chats = [[{"role": role, "content": str(n)} for role in ("user", "assistant")] for n in range(9)]
    prepare([write(tmp_path / "a.jsonl", json_lines(chats)), "--out=out", "--tokenizer=byte"])
    other = load_tokenizer("byte").with_conventions(chat_template="{{ messages[-1].content + eos_token }}")
    assert "another chat template" in refusal("out", other, block_size=99)
