"""Token files, the order of an epoch, and mixtures."""

import os
import pickle

import numpy as np
import pytest
from data_helpers import all_rows, from_hub, ids_of, load, own_cache, refusal, text_of, write  # noqa: F401

from data.prepare import main as prepare
from nanobst.data import prepared
from nanobst.data.dataset_keys import anchored
from nanobst.data.splits import epoch_order
from nanobst.errors import UserError
from nanobst.tokenizer.kinds import CharTokenizer, IdsTokenizer


def shard(ids, magic=20240520, version=1, dtype="<u2"):
    return np.array([magic, version, len(ids)] + [0] * 253, "<i4").tobytes() + np.array(ids, dtype).tobytes()


def flat(ids):
    return np.array(ids, "<u2").tobytes()


def test_a_nanogpt_folder_under_data(tmp_path):
    folder = tmp_path / "data/mine"
    write(folder / "prepare.py", "raise SystemExit")
    write(folder / "input.txt", "not this")
    assert "run python data/mine/prepare.py" in refusal("mine") == refusal("data/mine")
    write(folder / "train.bin", flat([0, 1, 2] * 30))
    write(folder / "val.bin", flat([2, 1] * 9))
    write(folder / "meta.pkl", pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("abc"))}))
    for data in load("mine"), load("data/mine"), load("mine", CharTokenizer("abc", eos=False)):
        assert (text_of(data, "train"), text_of(data, "val")) == ("abc" * 30, "cb" * 9)
    assert anchored("mine") == "mine" and anchored("data/mine") == str(folder)


def test_a_table_of_words_is_not_taken_for_gpt2s(tmp_path):
    write(tmp_path / "words/train.bin", flat([0, 1, 2] * 30))
    write(tmp_path / "words/val.bin", flat([2, 1] * 9))
    write(tmp_path / "words/meta.pkl", pickle.dumps({"itos": dict(enumerate(["the", "cat", "sat"]))}))
    tokenizer = load("words").tokenizer
    assert (tokenizer.kind, tokenizer.vocab_size) == ("ids", 3)


def test_all_formats_join_into_one_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(prepared, "MAX_OPEN_FILES", 2)
    write(tmp_path / "s/x_train_1.bin", shard(range(0, 30)))
    write(tmp_path / "s/x_train_2.BIN", flat(range(30, 33)))
    np.save(tmp_path / "s/x_train_3.npy", np.arange(33, 53, dtype=">i8"))
    write(tmp_path / "s/x_train_4.bin", b"")
    write(tmp_path / "s/x_train_5.bin", shard(range(53, 81), 20240801, 7, "<u4"))
    write(tmp_path / "s/x_val_0.bin", shard(range(81, 99)))
    for data in load("s", vocab_size=99), load("s/*_train_*", val_dataset="s/*val*.bin", vocab_size=99):
        assert all_rows(data.train).tokens.tolist() == [list(range(n, n + 9)) for n in range(0, 80, 8)]
        assert all_rows(data.train).scored.all() and ids_of(data.val) == list(range(81, 99))


def test_token_files_with_no_val_hold_out_their_tail(tmp_path):
    np.save("a.npy", np.arange(200))
    data = load("a.npy", vocab_size=200, test_fraction=0.25, val_fraction=0.25)
    assert [ids_of(s) for s in (data.train, data.val, data.test)] == [
        list(range(*span)) for span in ((0, 100), (100, 150), (150, 200))
    ]
    assert "set eos_id" in refusal("a.npy", vocab_size=200, use_bst=True)


def test_bare_tokens_are_gpt2s_and_llama_shards_say_otherwise(tmp_path):
    llama = load(
        write(
            tmp_path / "l.bin",
            shard([n for k in range(99) for n in (128000, 70_000 + k)], 20240801, 7, "<u4"),
        )
    )
    assert (llama.tokenizer.vocab_size, llama.tokenizer.prompt_prefix) == (128256, [128000])
    from_hub("gpt2")
    assert text_of(load(write(tmp_path / "g.bin", flat([15496, 995] * 99))), "train").startswith(
        "Hello world"
    )


def test_a_token_id_of_70000_survives(tmp_path):
    chars = "".join(map(chr, range(0x10000, 0x10000 + 70_001)))
    prepare([write(tmp_path / "a.txt", chars), "--out=out"])
    np.save("a.npy", np.arange(70_002))
    write(tmp_path / "a.bin", np.arange(70_002, dtype="<u4").tobytes())
    for data in load("out"), load("a.npy", vocab_size=70_002), load("a.bin", vocab_size=70_002):
        assert 70_000 in ids_of(data.val) and all_rows(data.val).tokens.max() > 65_536


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.bin", shard(range(99))[:-2], "a.bin is cut off"),
        ("a.bin", shard(range(99))[:8], "a.bin is cut off"),
        ("a.bin", shard(range(99), version=2), "version 2"),
        ("a.bin", flat(range(99))[:-1], "a.bin is cut off"),
        ("a.bin", np.arange(99, dtype="<u4").tobytes(), "wider than uint16"),
        ("a.bin", flat([5] * 70 + [100] + [5] * 70), "a.bin, token 70: id 100 is outside"),
        ("a.npy", flat(range(99)), "a.npy is cut off or is not an array"),
        ("a.npy", np.zeros(99), "float64"),
        ("a.npy", np.array([{}], object), "not an array of ids"),
        ("a.npy", np.arange(-1, 98), "id -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_token_files_are_named(name, content, cause, tmp_path):
    write(tmp_path / name, content) if isinstance(content, bytes) else np.save(name, content)
    assert cause in refusal(name, vocab_size=100)


def test_a_huge_file_opens_unread_and_a_bad_id_is_caught_in_its_batch(tmp_path):
    with open("a.bin", "wb") as file:
        file.truncate(10**11)
        file.seek(2 * 80_000_003)
        file.write(flat([500]))
    data = load("a.bin", IdsTokenizer(100, 0))
    assert data.train.training_rows(0, np.arange(10**12, 10**12 + 4)).tokens.shape == (4, 9)
    with pytest.raises(UserError, match="token 80,000,003: id 500"):
        data.train.rows(np.array([1, 10_000_000]))


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4097])
def test_each_epoch_is_a_fresh_permutation(size):
    order = epoch_order(5, np.arange(3 * size), size)
    assert (np.sort(order.reshape(3, size)) == np.arange(size)).all()
    assert (epoch_order(5, np.array([2 * size, 1]), size) == order[[2 * size, 1]]).all()
    if size >= 1000:
        orders = [np.arange(size), *order.reshape(3, size), epoch_order(6, np.arange(size), size)]
        assert np.abs(np.corrcoef([*orders, np.roll(orders[1], 1)]) - np.eye(6)).max() < 0.12


def test_shifted_windows_keep_their_count_and_move_each_epoch():
    np.save("a.npy", np.arange(161))
    split = load("a.npy", val_dataset="a.npy", vocab_size=161, shift_windows=True).train
    starts = np.sort(split.training_rows(0, np.arange(200)).tokens[:, 0].numpy().reshape(10, 20))
    assert (np.diff(starts[:, :-1]) == 8).all() and (starts[:, -1] == 152).all()
    assert len(set(starts[:, 0])) > 3


def test_a_mixture_keeps_its_weights_and_each_sources_epochs(tmp_path):
    for name, start, windows in ("a", 0, 100), ("b", 1000, 50), ("c", 2000, 70):
        np.save(name, start + np.arange(8 * windows + 1))
    weighted = [["a.npy", 0.6], ["b.npy", 0.3], ["c.npy", 0.1], ["missing.npy", 0]]
    data = load(weighted, vocab_size=3000, val_fraction=0.5)
    firsts = data.train.training_rows(1, np.arange(70_000)).tokens[:, 0].numpy()
    for span in firsts, firsts[123:223]:
        assert np.abs(np.bincount(span // 1000) / len(span) - [0.6, 0.3, 0.1]).max() <= 2 / len(span)
    epochs = firsts[firsts // 1000 == 1][:20_400].reshape(-1, 24)  # the last are past one period
    assert (np.sort(epochs) == 1000 + 8 * np.arange(24)).all()
    numbers = np.array([69_999, 3, 500])  # any rank, at any step, gets the same rows
    assert (data.train.training_rows(1, numbers).tokens[:, 0].numpy() == firsts[numbers]).all()
    held_out = all_rows(data.val).tokens[:, 0].numpy()
    assert np.bincount(held_out // 1000).tolist() == [50, 25, 8] and len(set(held_out)) == 83

    spellings = "a.npy:6,b.npy:3, c.npy:1", "[('a.npy', 6), ('b.npy', 3), ('c.npy', 1)]"
    saved = [anchored(spelling) for spelling in (*spellings, "a.*:6,b.npy:3,c.npy")]
    assert load("a.npy:1,b.npy:3,c.npy:6", vocab_size=3000, val_fraction=0.5).fingerprint != data.fingerprint
    os.chdir(tmp_path.parent)
    assert {load(s, vocab_size=3000, val_fraction=0.5).fingerprint for s in saved} == {data.fingerprint}


def test_text_and_rows_mix_under_one_tokenizer(tmp_path):
    write(tmp_path / "a.txt", "some text " * 50)
    write(tmp_path / "b.jsonl", "".join(f'{{"question": "{n}?", "answer": {n}}}\n' for n in range(30)))
    data = load("a.txt:1,b.jsonl:1")
    batch = data.train.training_rows(0, np.arange(10))
    assert (
        batch.tokens.shape == (10, 9) and batch.graded.any(dim=1).sum() == batch.scored.all(dim=1).sum() == 5
    )
    assert "give each a weight" in refusal(["a.txt", "b.jsonl"])


def test_an_array_of_puzzles_is_not_read_as_one_text(tmp_path):
    (tmp_path / "set").mkdir()
    np.save("set/indices.npy", np.arange(40))
    np.save("set/inputs.npy", np.ones((40, 9), np.uint8))
    assert "(40, 9), and a token file is one flat array" in refusal("set", vocab_size=64)
