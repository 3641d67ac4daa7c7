"""Raw text in: every ordinary way to save it, the split, and the cache."""

import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from data_helpers import (
    documents,
    documents_of,
    ids_of,
    json_lines,
    load,
    marked,
    own_cache,  # noqa: F401
    refusal,
    text_of,
    write,
)

from data.prepare import main as prepare
from nanobst.data.dataset_keys import anchored
from nanobst.errors import UserError
from nanobst.ingest import raw_file, text_files, writing
from nanobst.paths import checkout_root
from nanobst.tokenizer.kinds import EOS, CharTokenizer, load_tokenizer

TEXTS = documents(40)
FILES = {
    "one.txt": "\n".join(TEXTS) + "\n",
    "docs.txt": marked(TEXTS),
    "docs.jsonl": json_lines({"id": str(n), "text": text} for n, text in enumerate(TEXTS)),
    "rows.jsonl": json_lines({"prompt": text[:6], "completion": "é"} for text in TEXTS),
}
VARIANTS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no-last-newline": lambda text: text[:-1],
    "blank-rows": lambda text: "\n \n" + text.replace("}\n", "}\n\n").replace(EOS, f"\n{EOS} \n") + "  \n\n",
    "gz": lambda text: gzip.compress(text.encode()),
    "bz2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_every_ordinary_variant_gives_the_clean_files_tokens(name, tmp_path, monkeypatch):
    clean = load(write(tmp_path / name, FILES[name]))
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 37)
    monkeypatch.setattr(raw_file, "PIECE_CHARS", 50)
    monkeypatch.setattr(writing, "COPIED_BYTES", 58)
    for variant, change in VARIANTS.items():
        saved_as = name.upper() + (f".{variant}" if variant in ("gz", "bz2", "xz") else "")
        data = load(write(tmp_path / variant / saved_as, change(FILES[name])))
        assert (ids_of(data.train), ids_of(data.val)) == (ids_of(clean.train), ids_of(clean.val)), variant
        assert data.fingerprint == clean.fingerprint


def test_files_rows_and_markers_give_the_same_documents(tmp_path, capsys):
    for n, text in enumerate(TEXTS):
        write(tmp_path / "fol[d]er" / f"{n // 10}" / f"{n:02}.{'TXT' if n % 2 else 'txt'}", text + "\n")
    for name in ".hidden.txt", "0/picture.png", "weights.bin":
        write(tmp_path / "fol[d]er" / name, b"\x89PNG\0\1\2")
    (tmp_path / "fol[d]er/0/loop").symlink_to("..")
    expected = load(write(tmp_path / "docs.txt", FILES["docs.txt"])).fingerprint
    for dataset in (
        "fol[d]er",
        "fol?d?er/*/*.txt",
        [f"fol[d]er/{n}" for n in range(4)],
        write(tmp_path / "a,b:2", FILES["docs.jsonl"]),
        write(tmp_path / "array.json", json.dumps([{"url": "u", "poem": text} for text in TEXTS], indent=1)),
        write(tmp_path / "strings.jsonl", json_lines(TEXTS)),
    ):
        assert load(dataset).fingerprint == load(anchored(dataset)).fingerprint == expected, dataset
    assert "2 binary, 1 hidden" in capsys.readouterr().err


def test_other_encodings_are_named_with_their_offset(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 64)
    text = "plain text " * 30 + "café “ok”\n"
    path = write(tmp_path / "mixed/old.txt", text.encode("cp1252"))
    assert f"{path}, byte 333" in refusal(path) and "--encoding" in refusal("mixed")
    write(tmp_path / "mixed/new.txt", text)
    data = load("mixed", val_dataset="mixed", encoding="cp1252")
    assert documents_of(data, "train") == [text.strip()] * 2
    path = write(tmp_path / "wide.txt", text.encode("utf-16-le"))
    assert "--encoding" in refusal(path)
    assert text_of(load(path, encoding="utf-16-le"), "val").endswith("“ok”\n")


GOOD = '{"text": "some words to train on"}\n'


@pytest.mark.parametrize(
    "name, content, keys, cause",
    [
        ("a.jsonl", GOOD + "\n{oops\n", {}, "a.jsonl, line 3: bad JSON"),
        ("a.jsonl", GOOD + '{"text": null}', {}, "line 2: 'text' is not text"),
        ("a.jsonl", GOOD + '{"body": "x"}', {}, "line 2: there is no 'text', only 'body'"),
        ("a.jsonl", GOOD + "[1]", {}, "line 2: a row must be an object"),
        ("a.jsonl", GOOD + "[" * 100_000, {}, "line 2: bad JSON"),
        ("a.jsonl", '{"en": "a", "fr": "b"}', {}, "--text_field"),
        ("a.jsonl", GOOD, {"text_field": "txt"}, "no 'txt'"),
        ("a.json", '{\n"data": []}', {}, "not a list of rows"),
        ("a.txt.gz", gzip.compress(GOOD.encode() * 99)[:-12], {}, "cut off"),
        ("a.zip", b"PK\3\4\0\0", {}, "cannot be unpacked"),
        ("a.txt", "", {}, "no text"),
        ("a.txt", f" \n{EOS}\n", {}, "no text"),
        ("a.txt", "abc " * 9, {}, "val split"),
        ("a.txt", "abc " * 9, {"block_size": 99}, "lower block_size"),
        ("a.txt", "abc " * 99, {"val_fraction": 0}, "nothing to validate on"),
        ("a.txt", "abc", {"encoding": "klingon"}, "encoding=klingon"),
        ("a.txt", "abc", {"tokenizer": "bpe:ten"}, "bpe:1000"),
        ("a.txt", "abc", {"val_dataset": "b.txt"}, "no dataset b.txt"),
        ("a.txt", "abc", {"val_dataset": "b*.txt"}, "nothing matches"),
        ("a.txt", "abc", {"val_dataset": "a.txt:-1"}, "positive weights"),
        ("a.txt", "abc", {"val_dataset": ["a.txt", 2]}, "positive weights"),
        ("a.txt", "abc", {"val_dataset": "shakespear"}, "one of shakespeare_char"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_bad_input_is_named_in_one_line(name, content, keys, cause, tmp_path):
    assert cause in refusal(write(tmp_path / name, content), **keys)


def test_documents_are_split_whole_and_in_proportion(tmp_path):
    texts = documents(1000)
    data = load(write(tmp_path / "a.txt", marked(texts)), test_fraction=0.05)
    train, val, test = (documents_of(data, split) for split in ("train", "val", "test"))
    assert sorted(train + val + test) == sorted(texts)
    assert abs(len(val) - 100) <= 25 and abs(len(test) - 50) <= 20
    assert texts.index(val[0]) < 50 and texts.index(val[-1]) > 950


def test_a_single_text_is_split_where_nanogpt_splits_it(tmp_path):
    data = load(write(tmp_path / "a.txt", ("To be, or not\n" * 80_000)[:1_115_393] + "\n"))
    assert (len(data.train.tokens), len(data.val.tokens), data.test) == (1_003_854, 111_540, None)
    assert data.tokenizer.eos_id not in ids_of(data.train) + ids_of(data.val)


def test_uneven_documents_are_split_by_position(tmp_path, capsys):
    data = load(write(tmp_path / "a.txt", marked(["short", "long " * 200])))
    assert text_of(data, "train") + text_of(data, "val") == f"{EOS}short{EOS}{'long ' * 200}{EOS}"
    assert "too uneven" in capsys.readouterr().err


def test_given_splits_replace_the_automatic_one(tmp_path):
    parts = {"train": TEXTS, "valid": ["Ω only in val", "Ω"], "test": ["Ж only in test", "Ж"]}
    train, val, test = (write(tmp_path / f"set/{name}.txt", marked(texts)) for name, texts in parts.items())
    prepare([train, "--val_dataset", val, f"--test_dataset={test}", "--out=prepared"])
    for data in load(train, val_dataset=val, test_dataset=[test]), load("set"), load("prepared"):
        assert [documents_of(data, split) for split in ("train", "val", "test")] == list(parts.values())


def test_the_cache_is_reused_and_notices_changes(tmp_path, capsys):
    path = write(tmp_path / "input/a.txt", "ab " * 99)
    first, stat = load(path), os.stat(path)
    capsys.readouterr()
    assert load(path, first.tokenizer.with_fim()).fingerprint == load(path).fingerprint == first.fingerprint
    assert capsys.readouterr().err == "" and os.listdir("input") == ["a.txt"]
    write(Path(path), "ba " * 99)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert text_of(load(path), "train").startswith("ba")
    os.truncate(next(tmp_path.glob("cache/prepared/*/train.bin")), 10)
    assert text_of(load(path), "train").startswith("ba")


def test_one_of_several_ranks_prepares(tmp_path, capsys):
    path = write(tmp_path / "a.txt", marked(documents(3000)))
    with ThreadPoolExecutor(4) as ranks:
        assert len({data.fingerprint for data in ranks.map(load, [path] * 4)}) == 1
    said = capsys.readouterr().err
    assert said.count("tokenizing") == said.count("learning the vocabulary") == 1


@pytest.mark.parametrize("fails_at", range(3))
def test_an_interrupted_run_leaves_nothing_that_looks_finished(fails_at, tmp_path, monkeypatch):
    prepare([write(tmp_path / "old.txt", "old " * 99), "--out=out"])
    argv, calls, publish = (
        [write(tmp_path / "new.txt", "new " * 99), "--out=out"],
        iter(range(9)),
        writing.publish,
    )

    def interrupted(*paths):
        if next(calls) == fails_at:
            raise KeyboardInterrupt
        publish(*paths)

    monkeypatch.setattr(writing, "publish", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prepare(argv)
    assert refusal("out")
    prepare(argv)
    assert text_of(load("out"), "train").startswith("new")


@pytest.mark.slow
def test_a_killed_run_keeps_the_old_data_and_frees_the_lock_in_any_locale(tmp_path):
    old, new = write(tmp_path / "é.jsonl", FILES["docs.jsonl"]), write(tmp_path / "new.txt", "new " * 99)
    code = (
        "import os, sys, nanobst.ingest.writing as w, data.prepare as d; d.main([sys.argv[1], '--out=out']); "
    )
    code += "w._seal = lambda *_: os._exit(9); d.main(sys.argv[2:])"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    environment, argv = os.environ | ascii_only | {"PYTHONPATH": str(checkout_root())}, [new, "--out=out"]
    assert subprocess.run([sys.executable, "-c", code, old, *argv], env=environment).returncode == 9
    assert load("out").fingerprint == load(old).fingerprint
    prepare(argv)
    assert text_of(load("out"), "train").startswith("new")


def test_prepare_keeps_other_tools_files_and_never_reads_its_own(tmp_path):
    write(tmp_path / "set/a.txt", marked(TEXTS))
    write(tmp_path / "other/train.bin", b"\1\0")
    with pytest.raises(UserError, match="--overwrite"):
        prepare(["set", "--out=other"])
    for out in "set/inside", "set/inside", "set", "set":
        prepare(["set", f"--out={out}"])
        assert load(out).fingerprint == load("set/a.txt").fingerprint


def test_reading_stays_a_few_chunks_ahead_of_writing():
    read = []
    for done in writing._on_all_cores(lambda n: n, (read.append(n) or n for n in range(999))):
        assert 0 < len(read) - done <= 2 * writing.cores() + 1


def test_a_line_with_no_spaces_is_read_in_bounded_chunks(tmp_path):
    path = Path(write(tmp_path / "a.txt", "中" * 1_000_000))
    sizes = [len(chunk) for chunk in raw_file.Documents([raw_file.RawFile(path, "plain")])]
    assert sum(sizes) == len(EOS) + 1_000_001 and max(sizes) <= 3 * raw_file.PIECE_CHARS


def test_a_checkpoints_tokenizer_prepares_raw_text_and_must_fit_prepared_data(tmp_path):
    path = write(tmp_path / "a.txt", marked("ab ba" + " b" * n for n in range(40)))
    assert text_of(load(path, CharTokenizer("\nba ", eos=False)), "train").startswith("ab ba\nab ba b")
    assert "has no 'b'" in refusal(path, CharTokenizer(" a"))
    prepare([path, "--out=out"])
    assert load("out", CharTokenizer(" ab")).tokenizer.prompt_prefix == [3]
    assert "another tokenizer" in refusal("out", CharTokenizer("ab "))
    assert "another tokenizer" in refusal("out", load_tokenizer("byte"))
    assert "not bpe:300" in refusal("out", tokenizer="bpe:300")


def test_folders_written_by_version_1_open(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures"
    text, rows = load(str(fixtures / "prepared_text_v1")), load(str(fixtures / "prepared_rows_v1"))
    assert (documents_of(text, "val"), text.fingerprint) == (["A naïve dog 😀"], "a9c082c206ff51b0")
    assert (text_of(rows, "val"), rows.fingerprint) == (f"{EOS}abc=cba{EOS}", "a97f67d64b7f1cf2")
    meta = json.loads((fixtures / "prepared_text_v1/meta.json").read_text())
    write(tmp_path / "new/meta.json", json.dumps(meta | {"format_version": 2}))
    assert "newer" in refusal("new")
