"""sample.py with a file of prompts, and as a chat."""

import io
import json
import string
import sys

import pytest
from data_helpers import load
from plain_sampling import saved, toy

import nanobst
import sample
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.sampling import generation
from nanobst.sampling.prompts import Prompt, read_prompts

ASKED = dict(max_new_tokens=5, temperature=0)
CHAT = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "b"},
    {"role": "user", "content": "c"},
]


@pytest.fixture
def read(tmp_path):
    def read(name, text, chat=False, template="", encoding="utf-8", **trained):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_prompts(tmp_path / name, "", chat, template, Config(**trained))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "name, text",
    [
        ("p.txt", "1.50 \r\n\r\n caf\xe9\r\n\r\n"),
        ("p.jsonl", '{"id": 1, "prompt": "1.50 ", "completion": "x"}\r\n\r\n{"Prompt": " caf\\u00e9"}'),
        ("p.txt", '{"question": "1.50 "}\n{"question": " caf\xe9"}\n'),
        ("p.jsonl", '"1.50 "\n" caf\xe9"\n'),
        ("p.json", '[{"start": "1.50 "},\n {"start": " caf\xe9"}]'),
        ("p.csv", 'id;prompt\r\n1;"1.50 "\r\n2;" caf\xe9"\r\n'),
    ],
)
def test_prompts_however_they_are_saved(read, name, text, encoding):
    assert read(name, text, encoding=encoding) == [Prompt("1.50 "), Prompt(" caf\xe9")]


def test_fields_are_joined_as_training_joins_them(read, capsys):
    assert read("p.jsonl", '{"question": 1.50, "context": "c", "goal": "g", "id": 3}') == [
        Prompt("c\n\n1.50", "g")
    ]
    assert "prompts from 'context' + 'question', with 'goal'; left out: 'id'" in capsys.readouterr().err
    assert read("p.jsonl", '{"a": "1", "b": "2"}', template="{b}+{a}=") == [Prompt("2+1=")]
    assert read("p.jsonl", '{"a": "1", "b": "2"}', prompt_template="{a}:") == [Prompt("1:")]
    alpaca = '{"instruction": "i", "input": "x", "output": "o"}\n{"instruction": "j", "input": ""}'
    assert [prompt.start[0]["content"] for prompt in read("p.jsonl", alpaca, chat=True)] == ["i\n\nx", "j"]
    answered = json.dumps({"messages": [*CHAT, CHAT[1]], "system": "s"})
    assert read("p.jsonl", answered, chat=True) == [Prompt([{"role": "system", "content": "s"}, *CHAT])]


@pytest.mark.parametrize(
    "text, message",
    [
        ("\n \n", "is empty"),
        ('{"a": "1", "b": "2"}', "which of 'a', 'b' is the prompt"),
        ('{"prompt": "1"}\n{"id": 2}', "line 2: there is no 'prompt'"),
        ('{"prompt": "1"}\n{"prompt": {"n": "2"}}', "line 2: 'prompt' is not text"),
        ('{"prompt": "1"}\n{"prompt": ', "line 2: bad JSON"),
        (json.dumps({"messages": CHAT}), "add --chat"),
        ("\1\0\0\0", "holds no prompts"),
    ],
)
def test_files_that_hold_no_clear_prompts(read, text, message):
    with pytest.raises(UserError, match=message):
        read("p.jsonl", text)


def test_a_table_without_a_header_loses_no_prompt_unsaid(read, capsys):
    with pytest.raises(UserError, match="starts with 'Ann sang'.*add a first line `prompt`"):
        read("p.csv", "Ann sang\nBob slept\n")
    assert (
        read("p.csv", "prompt\nAnn sang\n") == [Prompt("Ann sang")] and "warn" not in capsys.readouterr().err
    )
    with pytest.raises(UserError, match="starts with 'cat', so its header seems to be missing"):
        read("p.csv", "cat\ndog\n")
    assert read("p.csv", "Ann sang\nstory\nBob slept\n") == [Prompt("Bob slept")]
    assert "rows above the header are passed over (1)" in capsys.readouterr().err


def test_a_chat_is_asked_with_its_tools_as_training_writes_it(tmp_path, capsys, monkeypatch):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"n": 1}'}}]}
    turns, tools = [CHAT[0], call, {"role": "tool", "content": "2"}], [{"name": "f"}]
    row = {"messages": [*turns, CHAT[1]], "tools": tools}
    (path := tmp_path / "p.jsonl").write_text(f"{json.dumps(row)}\n{json.dumps({'messages': CHAT[:2]})}")
    network, tokenizer = toy(string.printable, block_size=256, document_mask=False)
    batch = load(str(path), tokenizer, val_dataset=str(path), block_size=256).train.rows([0, 1])
    with_tools, without = (
        ids[: graded.index(True) + 1]
        for ids, graded in zip(batch.tokens.tolist(), batch.graded.tolist(), strict=True)
    )
    assert '"name": "f"}}]\nuser' in tokenizer.decode(with_tools)

    asked, stream = [], generation.stream
    monkeypatch.setattr(generation, "stream", lambda *a: asked.extend(t.prompt for t in a[0]) or stream(*a))
    flags = [saved(tmp_path / "m.pt", network, tokenizer), "--device=cpu", "--max_new_tokens=1", "--chat"]
    sample.main([*flags, f"--prompts={path}"])
    sample.main([*flags, "--start=a", f"--tools={json.dumps(tools)}"])
    nanobst.Model(network, tokenizer).generate(turns, chat=True, tools=tools, max_new_tokens=1)
    assert asked == [with_tools, without, with_tools[: len(asked[2])], with_tools] and len(asked[2]) > len(
        without
    )
    bare = tokenizer.with_conventions(chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    with pytest.raises(UserError, match="no place for the list of tools"):
        nanobst.Model(network, bare).generate("a", chat=True, tools=tools, max_new_tokens=1)


@pytest.fixture
def talker(tmp_path, capsys):
    """A model, and a function that runs sample.py on it."""
    flag = saved(tmp_path / "m.pt", *toy(string.ascii_lowercase + ":\n", block_size=128, document_mask=False))

    def run(*argv):
        sample.main([flag, "--device=cpu", "--max_new_tokens=5", "--temperature=0", *argv])
        out = capsys.readouterr().out
        return [json.loads(line)["generated"] for line in out.splitlines()] if "--json" in argv else out

    return nanobst.load(tmp_path / "m.pt", "cpu"), run


def test_a_file_is_answered_in_order(talker, tmp_path):
    (model, run), starts = talker, ["abcdefgh", "z", "hello", "ab"]
    (tmp_path / "p.txt").write_text("\n".join(starts))
    flag = f"--prompts={tmp_path / 'p.txt'}"
    assert run(flag, "--rollout_batch_size=3") == "".join(run(f"--start={start}") for start in starts)
    chats = [model.generate(start, chat=True, system="s", **ASKED)[0].generated for start in starts]
    assert run(flag, "--chat", "--system=s", "--json") == chats
    assert run("--start=z", "--chat", "--system=s") == chats[1] + "\n---------------\n"
    for argv, message in [([flag, "--start=a"], "drop start"), (["--system=s"], "add --chat")]:
        with pytest.raises(UserError, match=message):
            run(*argv)


def test_an_interactive_chat_remembers_its_turns_and_forgets_mistakes(talker, monkeypatch):
    model, run = talker
    monkeypatch.setattr(sys, "stdin", io.StringIO("7\n\nc\n--system=s\nc\n"))
    first, second, third = run("--chat", "--interactive", "--start=a", "--json")
    history = [CHAT[0], {"role": "assistant", "content": first}, CHAT[2]]
    assert [first, second] == [one.generated for one in model.generate(["a", history], chat=True, **ASKED)]
    assert third == model.generate("c", chat=True, system="s", **ASKED)[0].generated
