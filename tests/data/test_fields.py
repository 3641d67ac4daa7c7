"""Which fields are trained on, what the user is told, and what is refused."""

import json

import pytest
from data_helpers import json_lines, load, marked_rows, own_cache, refusal, rows_in, write  # noqa: F401

from data.prepare import main as prepare

USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
QA = {"question": "q", "answer": "a"}
CHAT = "$user:\nQ\nassistant:\n[A$]"


@pytest.mark.parametrize(
    "record, keys, row, left_out",
    [
        ({"input": "1+1=", "output": 2}, {}, "$1+1=[2$]", "nothing"),
        ({"Question": "q", "Answer": True, "id": "a b"}, {}, "$q[true$]", "'id'"),
        ({"context": "c", "question": "q", "answers": {"text": ["a", "b"]}}, {}, "$c\n\nq[a$]", "nothing"),
        ({"prompt": "p ", "completion": "a", "note": "a remark"}, {}, "$p[ a$]", "'note'"),
        ({"id": "x", "conversations": [{"from": "human", "value": "Q"}, ASSISTANT]}, {}, CHAT, "'id'"),
        ({"prompt": "Q", "messages": [USER, ASSISTANT]}, {}, CHAT, "'prompt'"),
        ({"prompt": [USER], "completion": [ASSISTANT]}, {}, CHAT, "nothing"),
        ({"prompt": "Q", "completion": [ASSISTANT]}, {}, CHAT, "nothing"),
        ({"prompt": "the gist", "completion": [USER, ASSISTANT]}, {}, CHAT, "nothing"),
        ({"prompt": [USER], "best": [USER, ASSISTANT]}, {"text_field": "prompt,best"}, CHAT, "nothing"),
        ({"prompt": [USER], "best": "A"}, {"text_field": "prompt,best"}, CHAT, "nothing"),
        (
            {"prompt": [USER, ASSISTANT | {"content": "bad"}, USER], "completion": [ASSISTANT]},
            {},
            f"$user:\nQ\nassistant:\nbad{CHAT}",
            "nothing",
        ),
        ({"input": [[1, 0], [2, 2]], "output": [[2], [0]]}, {}, "$[[1, 0], [2, 2]][[[2], [0]]$]", "nothing"),
        ({"input": [3, 1], "output": [1, 3]}, {}, "$[3, 1][[1, 3]$]", "nothing"),
        (
            {"input": [0], "output": ["é", None, {"a": True}]},
            {},
            '$[0][["é", null, {"a": true}]$]',
            "nothing",
        ),
        ({"prompt": "A prime:", "completion": [2, 3]}, {}, "$A prime:[2$]", "nothing"),
        ({"prompt": ["#.", ".G"], "answers": ["RD", "DR"]}, {}, "$#.\n.G[RD$]", "nothing"),
        ({"context": ["c", "d"], "question": "q", "answer": ["a", "b"]}, {}, "$c\nd\n\nq[a$]", "nothing"),
        ({"question": "q", "answers": [{"text": "a", "answer_start": 0}]}, {}, "$q[a$]", "nothing"),
        ({"instruction": "Q", "input": "", "output": "A", "text": "all of it"}, {}, CHAT, "'text'"),
        ({"instruction": "Q", "input": float("nan"), "output": "A"}, {}, CHAT, "nothing"),
        ({"instruction": "Q", "input": "i", "output": "A"}, {}, CHAT.replace("Q", "Q\n\ni"), "nothing"),
        ({"system": "S", "messages": [USER, ASSISTANT]}, {}, f"$system:\nS\n{CHAT[1:]}", "nothing"),
        ({"chosen": [USER, ASSISTANT], "rejected": [USER]}, {"text_field": "chosen"}, CHAT, "'rejected'"),
        ({"en": "e", "fr": "f", "de": "d"}, {"text_field": "EN, fr"}, "$e[f$]", "'de'"),
        (
            {"q": "x", "choices": ["a", "b"], "meta": {"n": 1}, "answer": 0, "id": 5},
            {"prompt_template": r"{{{meta.n}}} {q}\n{choices}\n{choices[1]}?"},
            "${1} x\na\nb\nb?[0$]",
            "'id'",
        ),
    ],
)
def test_fields_are_found_and_reported(record, keys, row, left_out, tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines([record]))
    assert rows_in(path, **keys) == [row]
    assert f"left out: {left_out}\n" in load(path, val_dataset=path, block_size=99, **keys).description


@pytest.mark.parametrize(
    "records, keys, cause",
    [
        ([{"id": "x", "parts": [{"a": 1}]}], {}, "among 'id', 'parts'"),
        ([{"sum": "1+1", "value": 2}], {}, "among 'sum', 'value'"),
        ([{"text": "t", "answer": "a"}], {}, "among 'text', 'answer'"),
        ([{"question": "q", "choices": ["a"], "answer": "a"}], {}, "--prompt_template"),
        ([{"question": "q", "answer": "a"}, {"question": "q", "answer": "a", "tale": "a b"}], {}, "'tale'"),
        ([{"chosen": [USER, ASSISTANT], "rejected": [USER, ASSISTANT]}], {}, "among 'chosen', 'rejected'"),
        ([QA] * 1000 + [QA | {"context": "c"}], {}, "line 1001: 'context' is filled"),
        ([{"prompt": "p", "completion": c} for c in (["a"], [])], {}, "line 2: 'completion' is an empty list"),
        ([{"input": ["a", "b"], "output": ["b", "a"]}], {}, "one answer's lines or several right answers"),
        ([{"messages": [USER]}], {}, "no turn of the assistant's"),
        ([{"messages": [USER, {"role": "judge", "content": "x"}]}], {}, "turn 2 has the role 'judge'"),
        ([{"messages": [USER, {"role": "assistant", "content": [{"image": "x"}]}]}], {}, "turn 2 is missing or"),
        ([{"messages": [USER | {"content": [{"type": "image", "value": "a.png"}]}]}], {}, "the type 'image'"),
        ([{"messages": [USER, ASSISTANT | {"weight": 0.5}]}], {}, "turn 2 has the weight 0.5"),
        ([{"messages": [USER, ASSISTANT | {"weight": 0}]}], {}, "nothing left to learn: 1 of 1 rows"),
        ([{"messages": [USER, ASSISTANT | {"thinking": [1]}]}], {}, "reasoning of turn 2 is not text"),
        ([{"messages": [USER, ASSISTANT | {"tool_calls": "heat"}]}], {}, "a tool call is not a JSON object"),
        ([{"messages": [USER, ASSISTANT], "tools": "heat"}], {}, "not a list of JSON schemas"),
        ([{"a": "x", "b": "y"}], {"prompt_template": "{c}"}, "no 'c', only 'a', 'b'"),
        ([{"a": "x", "b": "y", "c": "z"}], {"prompt_template": "{a}"}, "--text_field=ANSWER"),
        ([{"a": "x", "b": "y"}], {"prompt_template": "{a"}, "prompt_template is not valid"),
        ([{"a": "x", "b": "y"}], {"prompt_template": "a"}, "name fields as in"),
        ([{"a": "x", "b": "y"}], {"prompt_template": "{a.__class__}"}, "no 'a.__class__'"),

    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_doubt_is_refused_with_its_cause(records, keys, cause, tmp_path):
    assert cause in refusal(write(tmp_path / "a.jsonl", json_lines(records)), **keys)


def test_a_field_that_the_first_rows_lack_is_used(tmp_path):
    records = [{"question": "q", "answer": "a"}] * 50 + [{"context": "c", "question": "q", "answer": "a"}]
    assert rows_in(write(tmp_path / "a.jsonl", json_lines(records)))[-2:] == ["$q[a$]", "$c\n\nq[a$]"]


def test_numbers_keep_their_spelling(tmp_path):
    numbers = ["2.50", "0.00001", "1E3", "-0", "1" * 50]
    path = write(tmp_path / "a.jsonl", "".join(f'{{"prompt": 1.0, "answer": {n}}}\n' for n in numbers))
    assert rows_in(path) == [f"$1.0[{n}$]" for n in numbers]


def test_numbers_in_a_list_keep_their_spelling(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"input": [2.50, "2.50"], "output": [[1E3, Infinity]]}')
    assert rows_in(path) == ['$[2.50, "2.50"][[[1E3, Infinity]]$]']


def test_a_list_of_texts_is_a_documents_lines(tmp_path):
    poems = [[f"line {n}", "", "the end"] for n in range(40)]
    joined = load(write(tmp_path / "a.jsonl", json_lines("\n".join(poem) for poem in poems)))
    path = write(tmp_path / "a.json", json.dumps([{"title": "t", "verses": poem} for poem in [[], *poems]]))
    assert load(path, text_field="verses").fingerprint == joined.fingerprint


@pytest.mark.parametrize("content", ["en\tfr\ncat\tchat\n", '[\n {"en": "cat",\n "fr": "chat"}\n]'])
def test_fields_that_are_asked_for_are_found_under_any_file_name(content, tmp_path):
    assert rows_in(write(tmp_path / "a.txt", content), text_field="en,fr") == ["$cat[chat$]"]


def test_a_tool_call_keeps_its_numbers(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"arguments": {"n": 3, "id": "3"}}]}
    path = write(tmp_path / "a.jsonl", json_lines([{"messages": [USER, call]}]))
    assert rows_in(path) == [CHAT.replace("[A$]", '[[{"arguments": {"n": 3, "id": "3"}}]$]')]


def test_each_assistant_turn_is_scored_and_the_last_is_graded(tmp_path):
    chats = [
        [USER | {"content": f"{n}"}, ASSISTANT, USER, ASSISTANT | {"content": "B" * n}] for n in range(20)
    ]
    path = write(tmp_path / "a.jsonl", json_lines({"messages": chat} for chat in chats))
    prepare([path, "--out=out", "--test_fraction=0.2"])
    for data in load(path, block_size=99, test_fraction=0.2), load("out", block_size=99):
        expected = {f"$user:\n{n}\nassistant:\n[A$]user:\nQ\nassistant:\n[{'B' * n}$]" for n in range(20)}
        assert set(marked_rows(data, data.train, data.val, data.test)) == expected
        batch = data.val.rows([0])
        assert set(data.tokenizer.decode(batch.tokens[0, 1:][batch.graded[0]][:-1])) <= {"B"}
        assert data.required == {"document_mask": False} and data.tokenizer.conventions.chat_template
    assert json.loads((tmp_path / "out/meta.json").read_text())["format_version"] == 2


def test_the_description_is_the_same_from_a_warm_cache_and_a_prepared_folder(tmp_path):
    records = [{"url": "u", "prompt": f"{n}\x1b=", "completion": ["a\n", "b"]} for n in range(10)]
    path = write(tmp_path / "a.jsonl", json_lines(records))
    prepare([path, "--out=out"])
    assert {load(each).description for each in (path, path, "out")} == {
        "data: a.jsonl: prompts from 'prompt', answers from 'completion'; left out: 'url'\n"
        "data: 10 rows list several answers: the first is trained on, and any counts as right\n"
        "data: train 8 rows, val 2 rows\n"
        "data: a training row, scored in [[ ]]: <|endoftext|>0\\x1b=[[a\\n<|endoftext|>]]"
    }
