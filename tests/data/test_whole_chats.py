"""A chat trains on the ids that transformers gives it, however it is saved, and what is lost on the way is said."""

import csv
import json
import random

import pytest
from data_helpers import all_rows, json_lines, load, own_cache, refusal, rows_in, write  # noqa: F401
from tiny_pretrained import AGENT, byte_level

from nanobst.config import Config
from nanobst.data.datasets import load_whole
from nanobst.tokenizer import chat as chat_module
from nanobst.tokenizer.kinds import JsonTokenizer, load_tokenizer

transformers = pytest.importorskip("transformers")
pyarrow = pytest.importorskip("pyarrow", reason="needs the parquet extra")
parquet = pytest.importorskip("pyarrow.parquet")

WORDS = ["the", "cat", "a", "assistant", "\n", "é🙂", "<|im_end|>", "<b>", '"', "12"]
ARGUMENTS = {
    "heat": {"degrees": 3, "fan": False},
    "say": {"words": "a <|im_end|> é", "to": ["b"]},
    "stop": {"at": 0.5},
}
BARE = "{% for m in messages %}{{ m.role[0] }}>{{ m.content }}{{ eos_token }}{% endfor %}"
BARE += "{{ 'a>' * add_generation_prompt }}"
USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
RESULT = {"role": "tool", "content": "T"}
NAMES_CALLS = BARE.replace("{{ eos", "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}{{ eos")
LEFT_OUT = "2 of 3 rows are left out: the chat template has no place for"
PAIR = {"prompt": "p", "answer": "a"}
CALL = {"type": "function", "function": {"name": "heat", "arguments": {"to": 3}}}


def random_row(rng):
    """In the form that transformers documents."""

    def words(least=1):
        return " ".join(rng.choices(WORDS, k=rng.randint(least, 4)))

    def answer(content, **keys):
        keys |= {"reasoning_content": words()} if rng.random() < 0.5 else {}
        return {
            "role": "assistant",
            "content": content,
            **keys,
            **({"weight": 0} if rng.random() < 0.3 else {}),
        }

    names = rng.sample(list(ARGUMENTS), rng.randint(0, 2))
    turns = [{"role": "system", "content": words()}] * rng.randrange(2)
    for _ in range(rng.randint(1, 3)):
        turns.append({"role": "user", "content": words(0)})
        for _ in range(rng.randint(0, 2) if names else 0):
            called = rng.choices(names, k=rng.randint(1, 2))
            calls = [{"type": "function", "function": {"name": n, "arguments": ARGUMENTS[n]}} for n in called]
            turns.append(answer("", tool_calls=calls))
            turns += [{"role": "tool", "content": words(), "tool_call_id": str(rng.random())} for _ in calls]
        turns += [answer(words(0)) for _ in range(rng.choice([1, 1, 2]))]
    rng.choice([turn for turn in turns if turn["role"] == "assistant"]).pop("weight", None)
    schemas = [
        {"name": n, "parameters": {"properties": dict.fromkeys(ARGUMENTS[n], {"x": 1})}} for n in names
    ]
    return {"messages": turns, "tools": [{"type": "function", "function": s} for s in schemas] or None}


def as_openai(row):
    def turn(message):
        parts = [{"type": "text", "text": text} for text in (message["content"][:2], message["content"][2:])]
        saved = {"reasoning" if k == "reasoning_content" else k: v for k, v in message.items()} | {
            "content": parts
        }
        if calls := [call["function"] for call in message.get("tool_calls", [])]:
            calls = [{"arguments": json.dumps(call["arguments"]), "name": call["name"]} for call in calls]
            saved |= {"content": None, "tool_calls": [{"function": call, "id": "c"} for call in calls]}
        return saved

    return row | {"messages": list(map(turn, row["messages"]))}


def as_sharegpt(row):
    def turn(message):
        saved = {"thinking" if key == "reasoning_content" else key: part for key, part in message.items()}
        who = {"user": "human", "assistant": "gpt", "tool": "observation"}.get(saved.pop("role"), "system")
        value = saved.pop("content")
        if calls := [call["function"] for call in saved.pop("tool_calls", [])]:
            who, value = "function_call", json.dumps(calls if calls[1:] else calls[0])
        return {"from": who, "value": value, "train": saved.pop("weight", 1) == 1, **saved}

    tools = json.dumps([tool["function"] for tool in row["tools"] or []])
    return {"conversations": list(map(turn, row["messages"])), "tools": tools}


def as_parts(row):
    def turn(message):
        saved = {key: part for key, part in message.items() if key != "reasoning_content"}
        thoughts = [{"type": "thinking", "thinking": t} for t in [message.get("reasoning_content")] if t]
        return saved | {"content": [*thoughts, {"type": "text", "value": message["content"]}]}

    return row | {"messages": list(map(turn, row["messages"]))}


def saved_forms(rows, folder):
    forms = {"plain": rows, "openai": map(as_openai, rows), "parts": map(as_parts, rows)}
    table = pyarrow.Table.from_pylist(rows)
    forms["exported"] = table.to_pylist()
    paths = [write(folder / f"{name}.jsonl", json_lines(own)) for name, own in forms.items()]
    paths.append(write(folder / "sharegpt.json", json.dumps(list(map(as_sharegpt, rows)))))
    parquet.write_table(table, folder / "structs.parquet")
    columns = {name: [list(map(json.dumps, row[name] or [])) for row in rows] for name in rows[0]}
    of_json = pyarrow.list_(pyarrow.json_())  # as `datasets` saves turns that differ in their keys
    lists = {name: pyarrow.array(texts).cast(of_json) for name, texts in columns.items()}
    parquet.write_table(pyarrow.table(lists), folder / "json.parquet")
    with open(folder / "cells.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0], *([json.dumps(r["messages"]), r["tools"]] for r in rows)])
    return [*paths, *(str(folder / name) for name in ("structs.parquet", "json.parquet", "cells.csv"))]


@pytest.fixture(scope="module")
def tokenizers():
    backend = byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=AGENT)
    return JsonTokenizer(backend.to_str()).with_conventions(chat_template=AGENT), theirs


def test_any_chat_in_any_form_has_the_ids_and_the_mask_of_transformers(tokenizers, tmp_path):
    (ours, theirs), rng = tokenizers, random.Random(0)
    rows = [random_row(rng) for _ in range(30)]
    expected = [
        theirs.apply_chat_template(row["messages"], row["tools"], return_assistant_tokens_mask=True)
        for row in rows
    ]
    for path in saved_forms(rows, tmp_path):
        batch = all_rows(load(path, ours, val_dataset=path, block_size=2000).train)
        for ids, scored, oracle in zip(batch.tokens.tolist(), batch.scored.tolist(), expected, strict=True):
            padding = len(ids) - len(oracle["input_ids"])
            assert ids == oracle["input_ids"] + [ours.eos_id] * padding, path
            assert [0, *scored] == oracle["assistant_masks"] + [0] * padding, path


def with_template(template):
    return load_tokenizer("byte").with_conventions(chat_template=template)


def after(tag):
    return BARE.replace("content", f"content.split({tag!r})[-1]")


def without(role):
    return BARE.replace("in messages", f"in messages if m.role != {role!r}")


def test_the_plain_template_has_a_place_for_everything_and_so_has_its_vocabulary(tmp_path):
    turns = [
        USER,
        {"role": "assistant", "thinking": "R", "function_call": {"name": "f", "arguments": '{"x": null}'}},
    ]
    path = write(
        tmp_path / "a.jsonl", json_lines([{"messages": turns, "functions": [{"name": "f", "z": None}]}])
    )
    assert rows_in(path, tokenizer="char") == [
        '$tools:\n[{"type": "function", "function": {"name": "f", "z": null}}]\nuser:\nQ\nassistant:\n[<think>\nR\n'
        '</think>\n\n[{"type": "function", "function": {"name": "f", "arguments": {"x": null}}}]$]'
    ]
    assert "warning" not in load(path, val_dataset=path, block_size=400).description


@pytest.mark.parametrize(
    "turn, beside, template, said",
    [
        ({"reasoning_content": "R"}, {}, BARE, "2 of 3 chats lose reasoning"),
        ({"content": "<think>R</think>A"}, {}, after("</think>"), "lose reasoning"),
        ({"content": "[T]R[/T]A"}, {}, after("[/T]"), f"{LEFT_OUT} some of an answer"),
        ({"tool_calls": [CALL]}, {}, BARE, f"{LEFT_OUT} a tool call"),
        ({"tool_calls": [CALL], "content": None}, {}, BARE, f"{LEFT_OUT} a tool call"),
        ({"tool_calls": [{"n": 7}]}, {}, BARE, f"{LEFT_OUT} a tool call"),
        ({"tool_calls": [{"name": "say", "arguments": {"words": "hi"}}]}, {}, NAMES_CALLS, f"{LEFT_OUT} a tool call"),
        ({}, {"tools": [{"name": "heat"}]}, BARE, f"{LEFT_OUT} the list of tools"),
        ({}, {"system": "S"}, without("system"), f"{LEFT_OUT} a system prompt"),
        ({}, {"messages": [USER, RESULT, ASSISTANT]}, without("tool"), f"{LEFT_OUT} a tool's result"),
        ({"content": "WRONG", "weight": 0}, {}, BARE, "2 of 3 rows are left out: each of their answers has"),
        ({"content": "WRONG"}, {"label": False}, BARE, "2 of 3 rows are left out: their 'label' is false"),
    ],
)  # fmt: skip
def test_what_is_lost_is_counted_at_every_start(turn, beside, template, said, tmp_path, capsys):
    rows = [{"messages": [USER, ASSISTANT]}, *[{"messages": [USER, ASSISTANT | turn], **beside}] * 2]
    path, tokenizer = write(tmp_path / "a.jsonl", json_lines(rows)), with_template(template)
    assert rows_in(path, tokenizer) == ["u>Q$a>[A$]"] * (1 if "left out" in said else 3)
    description = load(path, tokenizer, val_dataset=path, block_size=99).description  # from the cache
    assert said in description and description.count("warning") == 1
    load_whole(Config(dataset=path), tokenizer)
    assert said in capsys.readouterr().err


def test_a_chat_is_kept_if_its_answers_depend_on_nothing_that_is_lost(tmp_path):
    rows = [
        {"messages": [USER, ASSISTANT, RESULT]},
        {"system": "Use heat.", "messages": [USER, ASSISTANT], "tools": [{"name": "heat"}]},
    ]
    path = write(tmp_path / "a.jsonl", json_lines(rows))
    assert rows_in(path, with_template(without("tool"))) == ["u>Q$a>[A$]", "s>Use heat.$u>Q$a>[A$]"]


def test_a_file_of_which_the_template_empties_every_answer_is_refused(tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines([[USER, {"role": "assistant", "tool_calls": [CALL]}]] * 3))
    assert "has no place for a tool call" in refusal(path, with_template(BARE))


@pytest.mark.parametrize(
    "name, content, rows",
    [
        ("a.csv", "prompt,completion,label\np,bad,FALSE\np,good,TRUE\n", ["$p[good$]"]),
        ("a.csv", "prompt,completion,label\np,a,0\np,b,1\n", ["$p[a$]", "$p[b$]"]),  # classes
        ("a.jsonl", json_lines([PAIR] * 1000 + [PAIR | {"label": False}]), ["$p[a$]"] * 1000),
    ],
    ids=["verdicts", "classes", "late"],
)  # fmt: skip
def test_only_a_label_of_false_leaves_a_row_out(name, content, rows, tmp_path):
    assert rows_in(write(tmp_path / name, content)) == rows


def test_a_label_may_be_the_answer(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"question": "q", "label": false}')
    assert rows_in(path, text_field="question,label") == ["$q[false$]"]


@pytest.mark.parametrize(
    "template, turns, row",
    [
        # It asks with a tag that it does not write, and the answer starts as that tag does.
        (BARE.replace("'a>' *", "'a><think>' *"), [USER, ASSISTANT | {"content": "<table>"}], "u>Q$a>[<table>$]"),
        # It leaves out an empty turn, so a mark changes what it writes.
        (
            BARE.replace("in messages", "in messages if m.content"),
            [USER | {"content": ""}, USER, ASSISTANT],
            "u>Q$a>[A$]",
        ),
        # It takes arguments only as text.
        (
            NAMES_CALLS.replace(".name", ".name + c.function.arguments"),
            [USER, ASSISTANT | {"tool_calls": [CALL]}],
            'u>Q$a>[Aheat{"to": 3}$]',
        ),
        # It ends the reasoning as it ends a turn.
        (
            BARE.replace("{{ m.content", "{{ m.thinking ~ eos_token if m.thinking }}{{ m.content"),
            [USER, ASSISTANT | {"reasoning_content": "R"}],
            "u>Q$a>[R$A$]",
        ),
        (BARE, [ASSISTANT, USER, ASSISTANT], "a>[A$]u>Q$a>[A$]"),
        (BARE, [USER, ASSISTANT | {"weight": "0"}, USER, ASSISTANT | {"weight": 1.0}], "u>Q$a>A$u>Q$a>[A$]"),
        (
            BARE.replace("{{ eos", "{{ m.tool_calls[0].n if m.tool_calls }}{{ eos"),
            [USER, {"role": "assistant", "tool_calls": [{"n": 7}]}],  # a call in a form of its own
            "u>Q$a>[7$]",
        ),
    ],
)  # fmt: skip
def test_answers_are_found_under_templates_with_other_habits(template, turns, row, tmp_path):
    assert rows_in(
        write(tmp_path / "a.jsonl", json_lines([{"messages": turns}])), with_template(template)
    ) == [row]


def test_a_templates_work_grows_with_a_chats_length_and_not_its_square(monkeypatch):
    written, render = [], chat_module.render
    monkeypatch.setattr(
        chat_module, "render", lambda *a, **k: written.append(len(k["messages"])) or render(*a, **k)
    )
    exchange = [USER, ASSISTANT | {"tool_calls": [CALL]}, {"role": "tool", "content": "T"}, ASSISTANT]
    assert sum(chat_module.encode_chat(with_template(BARE), exchange * 100)[1]) == 200 * len("A$")
    assert sum(written) < 5 * 400
