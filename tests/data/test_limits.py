"""Input past a limit is refused before it takes the memory, and a table's work grows with its size."""

import gzip
import tracemalloc
from datetime import datetime

import pytest
from data_helpers import own_cache, refusal, rows_in, write  # noqa: F401

from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.ingest import tables
from nanobst.sampling import prompt_files
from nanobst.tokenizer.templates import render


@pytest.mark.parametrize(
    "expression",
    [
        "'a' | center(10**9)",
        "'a'.ljust(10**9)",
        "('a\\n' * 10**5) | indent(width=10**4)",
        "('a' * 10**5) | replace('a', 'b' * 10**4)",
        "('a' * 10**5).replace('', 'b' * 10**4)",
        "range(10**3) | join('b' * 10**6)",
        "('b' * 10**6).join(range(10**3) | map('string'))",
        "range(10**3) | map('center', 10**6) | list",
        "[1] | batch(10**8, 0) | list",
        "[1] | tojson(indent=10**9)",
        "'%1000000000s' % 'a'",
        "'%*s' | format(10**9, 'a')",
        "'{:>1000000000}'.format('a')",
        "'{:{}}'.format('a', 10**9)",
        "[['a' * 10**4] * 10**3] * 10**2",
        "9 ** (10**6)",
    ],
)
def test_a_template_is_stopped_before_it_makes_too_much(expression):
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="over 16,777,216 characters"):
            render("{{ " + expression + " }}", datetime.now())
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()


def test_a_template_may_do_all_of_that_in_measure():
    template = (
        "{% macro m() %}<{{ caller() }}>{% endmacro %}{% call m() %}{{ 'a' | center(3) }}{% endcall %}"
        "{% for a, b in [(1, 2), (3, 4)] if a > 1 %}{{ '%d:%s' % (1700000000, b) }}{% endfor %}"
        "{{ ' {:>3} {}'.format('x', 10**12) }} {{ '-'.join(range(3) | map('string')) }}"
        " {{ text | replace('x', text) | length }}"
    )
    assert (
        render(template, datetime.now(), text="x" + "y" * 99_999)
        == "< a >1700000000:4   x 1000000000000 0-1-2 199999"
    )


def test_a_template_whose_few_steps_are_slow_is_stopped(monkeypatch):
    monkeypatch.setattr("nanobst.tokenizer.templates.MAX_SECONDS", 0.05)
    with pytest.raises(UserError, match="0.05 seconds"):
        render(
            "{% set s = 'a' * 10**7 %}{% for n in range(10**5) if 'ab' in s %}{% endfor %}", datetime.now()
        )


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("name, start", [("a.jsonl", '{"text": "'), ("a.json", '["'), ("a.csv", "text\n")])
def test_a_line_or_an_array_is_limited_in_bytes(name, start, pack, tmp_path, monkeypatch):
    monkeypatch.setattr("nanobst.ingest.text_files.MAX_LINE_CHARS", 1 << 20)
    monkeypatch.setattr("nanobst.ingest.raw_file.MAX_ARRAY_CHARS", 1 << 20)
    assert "over 256 MiB" in refusal(write(tmp_path / name, pack((start + "中" * 600_000).encode())))


@pytest.mark.parametrize("row", ['"' + "b\n" * 200, "b," * 200], ids=["unclosed", "wide"])
def test_a_row_of_a_table_is_limited_and_the_table_is_not(row, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROW_BREAKS", 100)
    table = "prompt,answer\n" + "".join(f"{n},a\n" for n in range(300))
    assert len(rows_in(write(tmp_path / "a.csv", table))) == 300
    message = refusal(write(tmp_path / "b.csv", f"{table}q,{row}\n"))
    assert "line 302" in message and "over 100 delimiters and lines" in message


def test_a_header_past_that_limit_is_not_taken_for_one_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROW_BREAKS", 100)
    assert "line 1: " in refusal(write(tmp_path / "a.csv", f"prompt,answer{',' * 200}\nq,a\n"))


def test_the_sample_that_decides_a_tables_dialect_may_end_inside_a_cell(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "SAMPLE_CHARS", 30)
    path = write(tmp_path / "a.csv", f'prompt;answer\nq;"{"a, " * 20};"\n')
    assert rows_in(path) == [f"$q[{'a, ' * 20};$]"]


def test_a_file_of_prompts_is_limited_as_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_files, "MAX_FILE_BYTES", 10_000)
    write(path := tmp_path / "prompts.txt.gz", gzip.compress(b"a prompt\n" * 2000))
    with pytest.raises(UserError, match="too large for prompts"):
        prompt_files.read_prompts(path, "", False, "", Config())


def test_a_table_does_not_search_its_names_for_each_of_them(tmp_path, monkeypatch):
    """Searches of a list run in C, so they show only in how often its items are compared."""
    compared = []

    class Name(str):
        __hash__, strip = str.__hash__, lambda self: self

        def __eq__(self, other):
            compared.append(self)
            return str.__eq__(self, other)

    header = [Name(f"c{n}") for n in range(300)]
    monkeypatch.setattr(tables, "rows_in", lambda *_: iter([(1, header + [""] * 300), (2, [""] * 600)]))
    assert len(list(tables.table_rows(tmp_path, "", tables.Dialect(",", True), int))) == 1
    assert len(compared) < 3000
