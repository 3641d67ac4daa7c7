"""A run that began under rules_version 2 meets the same rows. The digests were made by that release."""

import io
import json
import shutil

import pytest
from data_helpers import json_lines, load, own_cache, write  # noqa: F401
from runs import ROOT, fit

from nanobst.tokenizer.kinds import load_tokenizer, tokenizer_from_state

pyarrow = pytest.importorskip("pyarrow", reason="needs the parquet extra")
parquet = pytest.importorskip("pyarrow.parquet")

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:"
    "{{ m.reasoning_content ~ eos_token if m.reasoning_content }}"
    "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}{{ eos_token }}{% endfor %}"
    "{{ 'assistant:' * add_generation_prompt }}"
)


def chats(answer, **beside):
    turns = (
        [{"role": "user", "content": f"{n}?"}, {"role": "assistant", **answer(n)}] * 2 for n in range(20)
    )
    return [{"messages": own, **{k: v(n) for k, v in beside.items()}} for n, own in enumerate(turns)]


def as_parquet(records):
    parquet.write_table(pyarrow.Table.from_pylist(records), out := io.BytesIO())
    return out.getvalue()


def call(arguments):
    return {"tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


LINES = [f"p{n}\ta" for n in range(20)]
CASES = {
    "plain.jsonl": json_lines(chats(lambda n: {"content": f"{n}!"})),
    "reasoning.jsonl": json_lines(chats(lambda n: {"content": "a", "reasoning_content": "r"})),
    "weights.jsonl": json_lines(chats(lambda n: {"content": "a", "weight": n % 2})),
    "labels.jsonl": json_lines(chats(lambda n: {"content": "a"}, label=lambda n: n % 2 == 0)),
    "calls.jsonl": json_lines(chats(lambda n: call(json.dumps({"n": n})), tools=lambda n: [{"name": "f"}])),
    "nulls.parquet": as_parquet(chats(lambda n: call({"ab"[n % 2]: n}))),
    "quotes.tsv": "\n".join(["prompt\tanswer", '"a\tb', 'c"\td', *LINES]),
}
RELEASED = {
    "plain.jsonl": ("c2f20b23dc89399c", "a864c4d708e7528a"),
    "reasoning.jsonl": ("58437f0c97b82bac", "ce533e8aafa1e6ad"),
    "weights.jsonl": ("58437f0c97b82bac", "ce533e8aafa1e6ad"),
    "labels.jsonl": ("58437f0c97b82bac", "ce533e8aafa1e6ad"),
    "calls.jsonl": ("bafb49efdb4144ac", "5c57db97239ecf2f"),
    "nulls.parquet": ("6892835ad181aa77", "4f7982ec2df5fcc6"),
    "quotes.tsv": ("e47181743ae86232", "b837af43e94df8b2"),
}


def fingerprints(name, folder, **keys):
    path, own = (
        write(folder / name, CASES[name]),
        load_tokenizer("byte").with_conventions(chat_template=TEMPLATE),
    )
    return tuple(load(path, given, block_size=400, **keys).fingerprint for given in (None, own))


@pytest.mark.parametrize("name", CASES)
def test_the_second_rules_give_the_released_rows_from_a_cache_that_holds_todays(name, tmp_path):
    today = fingerprints(name, tmp_path)
    assert fingerprints(name, tmp_path, rules_version=2) == RELEASED[name]
    assert [new == old for new, old in zip(today, RELEASED[name], strict=True)] == [name == "plain.jsonl"] * 2


@pytest.mark.slow
def test_a_resumed_run_keeps_them(tmp_path, capsys):
    path = write(tmp_path / "labels.jsonl", CASES["labels.jsonl"])
    fit(tmp_path / "run", path, block_size=64, max_iters=1, rules_version=2)
    capsys.readouterr()
    assert fit(tmp_path / "run", path, block_size=64, max_iters=2, init_from="resume")["step"] == 2
    assert "train 18 rows" in "".join(capsys.readouterr())


def test_its_prepared_chats_suit_a_model_without_a_template(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/release_2/runs/prepared_chats", tmp_path / "prepared")
    state = json.loads((folder / "meta.json").read_text())["tokenizer"]
    bare = tokenizer_from_state({key: part for key, part in state.items() if key != "conventions"})
    assert load(str(folder), bare, block_size=99).fingerprint == load(str(folder), block_size=99).fingerprint
