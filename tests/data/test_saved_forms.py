"""Any table or chat gives the same rows however it is saved, and no damage to a file gives a traceback."""

import csv
import gzip
import io
import json
import random
import zipfile

import pytest
from data_helpers import json_lines, load, marked_rows, own_cache, refusal, rows_in, write  # noqa: F401

from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.ingest import raw_file, tables, text_files
from nanobst.sampling import prompts

pyarrow = pytest.importorskip("pyarrow", reason="needs the parquet extra")
parquet = pytest.importorskip("pyarrow.parquet")
CHAT = "$user:\nQ\nassistant:\n[A$]"
PIECES = [*"ab,;\t|\"'\n{\\", " b", "é", "😀", "007", "2.50", "NA", "=1+1", "\u2028"]


def phrase(rng):
    return "".join([*rng.choices(PIECES, k=rng.randint(0, 5)), rng.choice('x"')])


def as_table(records, delimiter=",", above=(), spare=0, **options):
    out = io.StringIO()
    rows = [
        list(records[0]),
        *([v if isinstance(v, str) else json.dumps(v) for v in r.values()] for r in records),
    ]
    padded = [row + [""] * (len(rows[0]) + spare - len(row)) for row in [*above, *rows, *[[]] * spare]]
    csv.writer(out, delimiter=delimiter, **options).writerows(padded)
    return out.getvalue()


def as_zip(files):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


def as_zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def as_parquet(records):
    out = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(records), out)
    return out.getvalue()


def as_arrow(records):
    out, table = io.BytesIO(), pyarrow.Table.from_pylist(records)
    with pyarrow.ipc.new_stream(out, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return out.getvalue()


def saved_forms(records):
    lines, table = json_lines(records).encode(), as_table(records)
    return {
        "a.jsonl": lines,
        "a.json": json.dumps(records, indent=2).encode(),
        "a.parquet": as_parquet(records),
        "a.arrow": as_arrow(records),
        "a.csv": table.encode(),
        "excel.CSV": as_table(records, ";", [["Exported rows"], []], spare=2).encode("utf-8-sig"),
        "stated.csv": ("sep=|\n" + as_table(records, "|", quoting=csv.QUOTE_ALL)).encode(),
        "a.tsv": as_table(records, "\t", lineterminator="\n")[:-1].encode("utf-16"),
        "a.csv.gz": gzip.compress(table.encode()),
        "a.jsonl.zst": as_zstd(lines[:9]) + as_zstd(lines[9:]),
        "a.zip": as_zip({"set/rows.csv": table, "set/README.md": "# Card", "__MACOSX/set/x": "\0"}),
    }


def random_table(rng):
    prompt, answer = rng.choice([("prompt", "completion"), ("Question", "Answer"), ("input", "output")])
    pairs = [(phrase(rng), phrase(rng)) for _ in range(rng.randint(1, 6))]
    order = rng.sample([prompt, answer, "id"], 3)
    records = [{name: {prompt: p, answer: a}.get(name, "7") for name in order} for p, a in pairs]
    return records, [f"${p}[{a}$]" for p, a in pairs]


def random_chats(rng):
    field, speaker, words, user, assistant = rng.choice(
        [
            ("messages", "role", "content", "user", "assistant"),
            ("conversations", "from", "value", "human", "gpt"),
        ]
    )
    chats = [[(phrase(rng), phrase(rng)) for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 4))]
    turns = [
        [
            {speaker: who, words: text}
            for pair in chat
            for who, text in zip((user, assistant), pair, strict=True)
        ]
        for chat in chats
    ]
    rows = ["$" + "".join(f"user:\n{q}\nassistant:\n[{a}$]" for q, a in chat) for chat in chats]
    return [{"id": "7", field: chat} for chat in turns], rows


def random_alpaca(rng):
    rows = [(phrase(rng), rng.choice(["", phrase(rng)]), phrase(rng)) for _ in range(rng.randint(1, 6))]
    records = [dict(zip(("instruction", "input", "output"), row, strict=True)) for row in rows]
    return records, [
        "$user:\n" + "\n\n".join(filter(None, row[:2])) + f"\nassistant:\n[{row[2]}$]" for row in rows
    ]


@pytest.mark.parametrize("make", [random_table, random_chats, random_alpaca])
def test_every_saved_form_gives_the_right_rows(make, tmp_path):
    for seed in range(2):
        records, expected = make(random.Random(seed))
        for name, content in saved_forms(records).items():
            assert rows_in(write(tmp_path / str(seed) / name, content)) == expected, (seed, name)


@pytest.mark.slow
def test_damaged_files_load_or_are_refused_in_one_line(tmp_path):
    rng, refused = random.Random(0), 0
    forms = [
        form
        for make in (random_table, random_chats, random_alpaca)
        for form in saved_forms(make(rng)[0]).items()
    ]
    for number in range(120):
        name, content = rng.choice(forms)
        at, noise = (
            rng.randrange(len(content)),
            [b"", b"null", b"[]", b"{}", b'"', b",", b"\n", rng.randbytes(2)],
        )
        content = content[:at] + rng.choice(noise) + content[at + rng.choice([0, 1, 4, 20, 9999]) :]
        try:
            rows_in(write(tmp_path / str(number) / name, content))
        except UserError as error:
            refused += 1
            assert "\n" not in str(error)
    assert 30 < refused < 120


@pytest.mark.parametrize(
    "name, content, rows",
    [
        ("a.tsv", 'prompt\tanswer\n"so" she said\t5" long\n', ['$"so" she said[5" long$]']),
        ("a.txt", "prompt\tanswer\r\na,b\tc\r\n".encode("utf-16"), ["$a,b[c$]"]),
        ("a.csv", 'prompt, answer\n"a, b", "c"\nprompt, answer\nd, \n', ["$a, b[c$]", "$d[$]"]),
        ("a.csv", ",prompt,answer\n0,a,007\n", ["$a[007$]"]),
        ("a.csv", "Sums, by me\nprompt;answer\n1,5+1;2,5\n", ["$1,5+1[2,5$]"]),
        ("a.csv", "conversations\n\"[{'from': 'human', 'value': 'Q'}, {'from': 'gpt', 'value': 'A'}]\"", [CHAT]),
        ("a.jsonl", '[{"role": "user", "content": [{"text": "Q"}]}, {"role": "model", "parts": ["A"]}]', [CHAT]),
    ],
)  # fmt: skip
def test_other_habits(name, content, rows, tmp_path):
    assert rows_in(write(tmp_path / name, content)) == rows


@pytest.mark.parametrize("at", [0, 250])
@pytest.mark.parametrize("stray", [('"Wait', "he left"), ('"So" she said', '5" long')])
def test_stray_quotation_marks_merge_no_rows_wherever_they_stand(stray, at, tmp_path, capsys):
    prompts = [f"p{n}" for n in range(260)]
    prompts[at], prompts[at + 6] = stray
    path = write(tmp_path / "a.tsv", "prompt\tanswer\n" + "".join(f"{p}\ta\n" for p in prompts))
    assert rows_in(path) == [f"${p}[a$]" for p in prompts]
    assert f"line {at + 2}: " in (said := capsys.readouterr().err) and "marks are read as text" in said


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("between", ["a", '""', 'a""b', "", " a"])
@pytest.mark.parametrize("column, span", [(0, 1), (1, 1), (0, 30), (1, 250)])
def test_stray_quotation_marks_that_pair_up_are_refused_with_their_line(
    delimiter, between, column, span, tmp_path
):
    rows = [[f"what is {n}?", between if n % 4 == 3 else "a"] for n in range(300)]
    rows[8][column], rows[8 + span][column] = '"So', '12"'
    lines = "".join(delimiter.join(row) + "\n" for row in rows)
    path = write(tmp_path / "a.csv", f"prompt{delimiter}answer\n{lines}")
    assert "a.csv, line 10: a quotation mark joins" in refusal(path)


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(
    "cell",
    [
        "def f(a, b):\n\tx = 1;\n\treturn x, b",
        "Roses\nare red,\nviolets are blue;\nand so, you",
        "Dear Ann\nwell, yes\nyours, Bob",
        "1,2\n3,4\n5,6",
        "1\t2\n3\t4",
        'He said:\n\n"Go"\n',
    ],
)
def test_cells_of_several_lines_that_a_program_quoted_stay_whole(delimiter, cell, tmp_path):
    records = [
        {"prompt": "p", "answer": "a"},
        {"prompt": "p", "answer": cell},
        {"prompt": f"{cell}:", "answer": "a"},
    ]
    for number, own in enumerate([records[:2], records[::2], records]):
        path = write(tmp_path / f"{number}.csv", as_table(own, delimiter))
        assert rows_in(path) == [f"${record['prompt']}[{record['answer']}$]" for record in own]


def test_a_quoted_header_or_other_such_cells_vouch_for_a_cell_that_looks_like_rows(tmp_path):
    row, expected = '"a,b\nc,d\ne",f\n', "$a,b\nc,d\ne[f$]"
    assert "quoting the header" in refusal(write(tmp_path / "a.csv", f"prompt,answer\n{row}"))
    assert rows_in(write(tmp_path / "b.csv", f'"prompt",answer\n{row}')) == [expected]
    assert rows_in(write(tmp_path / "c.csv", f"prompt,answer\n{row}" + 'p,"x\ny"\n' * 2))[0] == expected


def test_an_unknown_word_above_phrases_is_their_header(tmp_path, capsys):
    texts = [f"it is good {n}" for n in range(40)]
    expected = load(write(tmp_path / "a.jsonl", json_lines(texts))).fingerprint
    assert load(write(tmp_path / "a.csv", "review\n" + "\n".join(texts))).fingerprint == expected
    assert "header" not in capsys.readouterr().err


def test_a_folder_that_datasets_saved_is_read_with_its_splits_and_without_its_caches(tmp_path):
    def rows(name):
        return [{"prompt": f"{name}{n}=", "answer": "a"} for n in range(3)]

    write(tmp_path / "saved/dataset_dict.json", '{"splits": ["train", "validation", "test"]}')
    for split, names in {"train": "ab", "validation": "c", "test": "d"}.items():
        folder, shards = (
            tmp_path / "saved" / split,
            [f"data-0000{n}-of-0000{len(names)}.arrow" for n in range(len(names))],
        )
        for shard, name in zip([*shards, "cache-1f2e.arrow"], [*names, "z"], strict=True):
            write(folder / shard, as_arrow(rows(name)))
        write(
            folder / "state.json",
            json.dumps({"_data_files": [{"filename": shard} for shard in shards]}, indent=2),
        )
        write(folder / "dataset_info.json", json.dumps({"features": {}}, indent=2))
    data = load("saved")
    found = [
        "".join(row[1] for row in marked_rows(data, split)) for split in (data.train, data.val, data.test)
    ]
    assert found == ["aaabbb", "ccc", "ddd"]
    assert rows_in("saved/test") == ["$d0=[a$]", "$d1=[a$]", "$d2=[a$]"]


def test_a_large_table_is_judged_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "SMALL_FILE_BYTES", 0)
    for rows, expected in [('"a\tb\nc\td', ['$"a[b$]', "$c[d$]"]), ('"a b\nc"\td', ["$a b\nc[d$]"])]:
        path = write(tmp_path / "a.tsv", f"prompt\tanswer\n{rows}")
        assert rows_in(path) == rows_in(path) == expected


@pytest.mark.parametrize("top, row", [("text", "{}"), ("sep=;\nreview", "{}"), ('"Mine";\n"text";', '"{}";')])
def test_one_column_of_text_may_hold_commas(top, row, tmp_path):
    texts = [f"one, two, {n}" for n in range(40)]
    expected = load(write(tmp_path / "a.jsonl", json_lines(texts))).fingerprint
    assert load(write(tmp_path / "a.csv", "\n".join([top, *map(row.format, texts)]))).fingerprint == expected


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 1234567\n"
PAGE = "<!DOCTYPE html>\n<html><head><title>404 Not Found</title></head></html>\n"


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.csv", "prompt,answer\na,b\nc,d,e\n", "line 3: 3 cells"),
        ("a.csv", 'prompt,answer\na,b\n"c,d\ne,f\n', "line 3: bad quoting"),
        ("a.csv", "prompt,answer,prompt\na,b,c\n", "two columns are named 'prompt'"),
        ("a.csv", "1+1=,2\n2+2=,4\n", "starts with '1+1=,2', so its header seems to be missing"),
        ("a.csv", "cat,gato\ndog,perro\n", "header seems to be missing"),
        ("a.csv", "7,7\n8,8\n", "add a header"),
        (
            "a.csv",
            "\"[{'from': 'human', 'value': 'Q'}]\"\n\"[{'from': 'gpt', 'value': 'A'}]\"\n",
            "header seems",
        ),
        ("a.csv", "emma\nolivia\nava\n", "header seems to be missing"),
        ("a.arrow", as_arrow([{"text": "a"}] * 4)[:-8], "not a whole Arrow stream"),
        ("a.csv", "It was a dark night.\nIt rained.\n", "header seems to be missing"),
        ("a.csv", "Ann sang\nBob slept\n", "header seems to be missing"),
        ("a.xlsx", as_zip({"xl/workbook.xml": ""}), "save it as UTF-8 text, CSV"),
        ("a.zip", as_zip({"a.txt": "text"})[:-9], "cannot be unpacked"),
        ("a.txt.zst", as_zstd(b"text " * 99)[:-3], "cut off"),
        *((name, POINTER, "Git LFS pointer") for name in ("a.bin", "a.npy", "a.parquet", "a.txt", "a.zip")),
        *((name, PAGE, "error page") for name in ("a.bin", "a.jsonl.gz", "a.csv", "a.txt", "a.zip")),
        ("a.txt", "404: Not Found", "error page"),
        ("a.jsonl", '{"error": "Entry not found"}', "error page"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_bad_file_is_named_for_what_it_is(name, content, cause, tmp_path):
    assert cause in refusal(write(tmp_path / name, content))


def test_an_error_page_among_texts_is_refused_and_other_pages_are_read(tmp_path):
    write(tmp_path / "set/a.txt", "<html><title>Cats</title></html>")
    assert load("set", val_dataset="set").train.size
    write(tmp_path / "set/b.txt", PAGE)
    assert "b.txt is a web or error page" in refusal("set")


def test_a_changed_archive_is_unpacked_again_and_stays_inside_the_cache(tmp_path):
    for answer in "ab":
        path = write(tmp_path / "a.zip", as_zip({"../../../../rows.csv": f"prompt,answer\nq,{answer}\n"}))
        assert rows_in(path) == [f"$q[{answer}$]"]
    [unpacked] = tmp_path.rglob("rows.csv")
    assert unpacked.parent.name == "a.zip"


@pytest.mark.parametrize("name, start", [("a.jsonl", '{"text": "'), ("a.json", '["'), ("a.csv", "text\n")])
def test_a_line_or_an_array_is_limited_in_unpacked_bytes(name, start, tmp_path, monkeypatch):
    for module, limit in (text_files, "MAX_LINE_MIB"), (raw_file, "MAX_ARRAY_MIB"), (tables, "MAX_MIB"):
        monkeypatch.setattr(module, limit, 1)
    assert "over 1 MiB" in refusal(write(tmp_path / name, gzip.compress((start + "中" * 600_000).encode())))


def test_an_unclosed_quotation_mark_is_found_at_the_limit_of_a_cell(tmp_path):
    table = 'prompt,answer\np,a\nq,"' + f"{'b' * 9999}\n" * 1700
    assert "line 3: bad quoting (field larger" in refusal(write(tmp_path / "a.csv", table))


def test_a_table_of_very_many_columns_is_read(tmp_path):
    more = range(3000)
    table = f"prompt,answer,{','.join(f'c{n}' for n in more)}\nq,a{',1' * len(more)}\n"
    assert rows_in(write(tmp_path / "a.csv", table)) == ["$q[a$]"]


def test_a_file_of_prompts_is_limited_as_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_FILE_BYTES", 10_000)
    write(path := tmp_path / "prompts.txt.gz", gzip.compress(b"a prompt\n" * 2000))
    with pytest.raises(UserError, match="too large for prompts"):
        prompts.read_prompts(path, "", False, "", Config())
