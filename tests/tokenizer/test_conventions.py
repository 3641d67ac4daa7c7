"""Texts join as if encoded whole, and chats get the ids that transformers gives them."""

import json
import random
import shutil

import pytest
from tiny_checkpoints import TEXT, refusal
from tiny_pretrained import FAMILIES, byte_level, pretrained, sentencepiece

from nanobst.tokenizer.chat import chat_prompt, default_chat_text, encode_chat, for_chats
from nanobst.tokenizer.kinds import (
    CharTokenizer,
    IdsTokenizer,
    JsonTokenizer,
    load_tokenizer,
    tokenizer_from_state,
)

transformers = pytest.importorskip("transformers")

SENTENCE = "the cat sat on  the mat, 東京é\nthe end"
CHAT = [
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": "the cat?"},
    {"role": "assistant", "content": "cat 東京"},
    {"role": "user", "content": "cat 東京"},
    {"role": "assistant", "content": "the mat"},
]


@pytest.fixture(params=["char", "byte", "byte level", "prepend", "metaspace"])
def tokenizer(request):
    if request.param == "char":
        return CharTokenizer(sorted(set(SENTENCE + default_chat_text(CHAT))))
    if request.param == "byte":
        return load_tokenizer("byte")
    backend = byte_level([]) if request.param == "byte level" else sentencepiece(request.param == "metaspace")
    return JsonTokenizer(backend.to_str())


def scored_text(tokenizer, messages):
    ids, scored = encode_chat(tokenizer, messages)
    return tokenizer.spell([token for token, counts in zip(ids, scored, strict=True) if counts])


def test_a_pair_has_the_ids_of_the_whole_wherever_it_is_cut(tokenizer):
    for cut in range(len(SENTENCE) + 1):
        prompt, answer = tokenizer.encode_pair(SENTENCE[:cut], SENTENCE[cut:])
        assert prompt + answer == tokenizer.encode(SENTENCE)
        assert SENTENCE[:cut].startswith(tokenizer.decode(prompt))  # none of the answer goes unscored
    for words in ["the cat", "the cat sat on  the"]:
        prompt, answer = tokenizer.encode_pair(words + " ", "mat")
        assert (prompt, answer) == tokenizer.encode_pair(words, " mat")
        assert (tokenizer.decode(prompt), tokenizer.decode_between(prompt, answer)) == (words, " mat")


def test_numbers_are_not_glued_together():
    assert IdsTokenizer(50, 0).encode_pair("1 2", "3") == ([1, 2], [3])


@pytest.mark.parametrize("goal", ["the end", " the end", "\nthe end", ", 東京"])
def test_a_goal_gets_no_made_up_space(tokenizer, goal):
    prompt, ids = tokenizer.encode_prompt("the"), tokenizer.encode_continued(goal)
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() == goal
    assert tokenizer.decode_between(prompt, tokenizer.encode_continued(" cat"), ids) == " cat"


def test_the_bos_comes_once_and_a_cut_character_spoils_no_other():
    tokenizer = JsonTokenizer(sentencepiece().to_str())
    assert (
        tokenizer.encode_prompt("<s>the") == tokenizer.encode_prompt("the") == [1, *tokenizer.encode("the")]
    )
    prompt = tokenizer.encode_prompt("the 東")
    assert tokenizer.decode(tokenizer.encode("the 東京")[:-1]) == "the 東\ufffd"
    assert tokenizer.decode_between(prompt, tokenizer.encode_continued("京都")[:-1]) == "京\ufffd"
    assert tokenizer.decode_between([1], tokenizer.encode("the")) == "the"


def test_the_default_template_scores_each_answer_with_its_end(tokenizer):
    first, last = (tokenizer.encode_continued(text) + [tokenizer.eos_id] for text in ("cat 東京", "the mat"))
    ids, scored = encode_chat(tokenizer, CHAT)
    assert [token for token, counts in zip(ids, scored, strict=True) if counts] == first + last
    assert ids == chat_prompt(tokenizer, CHAT[:-1]) + last
    assert ids[0] == [*tokenizer.bos_ids, tokenizer.eos_id][0]


@pytest.mark.parametrize("family", FAMILIES)
def test_chats_have_the_ids_that_transformers_gives(tmp_path_factory, family):
    folder = pretrained(tmp_path_factory, family)
    ours = tokenizer_from_state(json.loads(json.dumps(for_chats(load_tokenizer(str(folder))).state())))
    theirs, rng = transformers.PreTrainedTokenizerFast.from_pretrained(folder), random.Random(0)
    pieces = [*TEXT[:40].split(), " ", "\n", "é", "🙂", "<|endoftext|>", "{{ 1 }}", theirs.eos_token]
    for turns in [1, 2, 3] * 5:
        roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * turns
        chat = [{"role": role, "content": "".join(rng.choices(pieces, k=rng.randrange(6)))} for role in roles]
        tools = rng.choice([None, [{"name": "<é>"}]])
        ids, scored = encode_chat(ours, chat, tools)
        assert ids == theirs.apply_chat_template(chat, tools)["input_ids"]
        asked = theirs.apply_chat_template(chat[:-1], tools, add_generation_prompt=True)["input_ids"]
        assert chat_prompt(ours, chat[:-1], tools) == asked
        last_scored = [i for i, now, later in zip(ids, scored, [*scored[1:], 0], strict=True) if now > later]
        assert len(last_scored) == turns and set(last_scored) <= set(ours.end_ids)
    expected = {
        "llama2": "cat 東京</s>the mat</s>",
        "llama3.2": "cat 東京<|eot|>the mat<|eot|>",
        "qwen2.5": "cat 東京<|im_end|>the mat<|im_end|>",
        "qwen3": "cat 東京<|im_end|><think></think>\nthe mat<|im_end|>",
    }
    assert scored_text(ours, CHAT) == expected[family]


def test_a_template_with_no_end_token_scores_to_the_end_of_the_turn():
    template = "{% for m in messages %}{{ m.role[0] }}>{{ m.content }};{% endfor %}{{ 'a>' * add_generation_prompt }}"
    assert (
        scored_text(load_tokenizer("byte").with_conventions(chat_template=template), CHAT)
        == "cat 東京;the mat;"
    )


def test_a_template_may_end_its_last_turn_with_another_token():
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ '<z>' if loop.last else '<y>' }}{% endfor %}"
    )
    tokenizer = JsonTokenizer(byte_level(["<y>", "<z>"]).to_str()).with_conventions(chat_template=template)
    assert scored_text(tokenizer, CHAT) == "cat 東京<y>the mat<z>"


def test_training_keeps_the_date_that_it_began_with(tmp_path_factory):
    begun = load_tokenizer(str(pretrained(tmp_path_factory, "llama3.2"))).with_conventions(
        chat_date="1999-01-02"
    )
    assert "Year: 1999" in begun.spell(encode_chat(for_chats(begun), CHAT)[0])
    assert "Year: 1999" not in begun.spell(chat_prompt(begun, CHAT[:-1]))


def test_conventions_leave_the_identity_and_a_state_without_them_alone(tmp_path_factory):
    tokenizer = load_tokenizer(str(pretrained(tmp_path_factory, "llama3.2")))
    assert tokenizer.spell(tokenizer.bos_ids + tokenizer.end_ids) == "<|begin|><|eot|><|end|>"
    state = {key: value for key, value in tokenizer.state().items() if key != "conventions"}
    first_release = tokenizer_from_state(state)
    assert first_release.state() == state and first_release.end_ids == [tokenizer.eos_id]
    assert first_release.identity() == tokenizer.identity()
    assert first_release.conventions_identity() != tokenizer.conventions_identity()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_reads_alike_however_it_is_saved(tmp_path_factory, tmp_path, encoding):
    folder = shutil.copytree(pretrained(tmp_path_factory, "qwen3"), tmp_path / "copy")
    expected, file = load_tokenizer(str(folder)).conventions, folder / "chat_template.jinja"
    file.write_text(expected.chat_template, encoding, newline="\r\n")
    assert load_tokenizer(str(folder)).conventions == expected
    file.write_text("", encoding)
    assert "chat_template" in refusal(load_tokenizer, str(folder))
    file.unlink()
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    for template in expected.chat_template, [{"name": "default", "template": expected.chat_template}]:
        (folder / "tokenizer_config.json").write_text(
            json.dumps(settings | {"chat_template": template}), encoding
        )
        assert load_tokenizer(str(folder)).conventions == expected
