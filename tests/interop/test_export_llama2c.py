"""The llama2.c export, read back by a NumPy reader that knows only the file format."""

import io
import struct

import numpy as np
import pytest
from tiny_checkpoints import TEXT, logits, random_checkpoint, refusal

import convert
from nanobst.checkpoint.format import write_weights
from nanobst.tokenizer.kinds import CharTokenizer, JsonTokenizer, load_tokenizer
from nanobst.tokenizer.vocabularies import train_bpe


class Reader:
    def __init__(self, model_path, tokenizer_path):
        file = io.BytesIO(model_path.read_bytes())
        C, H, self.layers, self.heads, self.kv_heads, V, T = struct.unpack("<7i", file.read(28))
        L, D = self.layers, C // self.heads
        K = self.kv_heads * D
        shapes = dict(
            embedding=(abs(V), C), attention_norm=(L, C), wq=(L, C, C), wk=(L, K, C), wv=(L, K, C),
            wo=(L, C, C), mlp_norm=(L, C), w1=(L, H, C), w2=(L, C, H), w3=(L, H, C), final_norm=(C,),
            rope=(2, T, D // 2),
        )  # fmt: skip
        shapes |= {"head": (-V, C)} if V < 0 else {}
        self.w = {k: np.frombuffer(file.read(4 * np.prod(s)), "<f4").reshape(s) for k, s in shapes.items()}
        assert file.read() == b""

        file = io.BytesIO(tokenizer_path.read_bytes())
        (longest,), self.pieces, self.scores = struct.unpack("<I", file.read(4)), [], []
        for _ in range(abs(V)):
            score, length = struct.unpack("<fI", file.read(8))
            self.scores.append(score)
            self.pieces.append(file.read(length))
        assert file.read() == b"" and longest == max(map(len, self.pieces))

    def encode(self, prompt):
        lookup = {piece: i for i, piece in enumerate(self.pieces)}
        ids = [1]
        for char in map(str.encode, " " + prompt):
            ids += [lookup[char]] if char in lookup else [byte + 3 for byte in char]
        while True:
            joined = [lookup.get(self.pieces[a] + self.pieces[b]) for a, b in zip(ids, ids[1:], strict=False)]
            merges = [(self.scores[i], -at, i) for at, i in enumerate(joined) if i is not None]
            if not merges:
                return ids
            _, at, merged = max(merges)
            ids[-at : -at + 2] = [merged]

    def decode(self, token):
        piece = self.pieces[token]
        return bytes.fromhex(piece[3:5].decode()) if piece.startswith(b"<0x") else piece

    def logits(self, ids):
        def norm(x, weight):
            return weight * x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)

        def turned(x):  # (T, heads, D): neighbours are one complex number
            angles = np.arange(len(x))[:, None, None] * 10000.0 ** (-np.arange(0, x.shape[2], 2) / x.shape[2])
            return (x.view(complex) * np.exp(1j * angles)).view(float)

        w, T, group = self.w, len(ids), self.heads // self.kv_heads
        x = w["embedding"][ids].astype(float)
        for i in range(self.layers):
            h = norm(x, w["attention_norm"][i])
            q = turned((h @ w["wq"][i].T).reshape(T, self.heads, -1))
            k = turned((h @ w["wk"][i].T).reshape(T, self.kv_heads, -1)).repeat(group, axis=1)
            v = (h @ w["wv"][i].T).reshape(T, self.kv_heads, -1).repeat(group, axis=1)
            weights = np.tril(np.exp(np.einsum("thd,shd->hts", q, k) / np.sqrt(q.shape[2])))
            mixed = np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), v)
            x = x + mixed.reshape(T, -1) @ w["wo"][i].T
            h = norm(x, w["mlp_norm"][i])
            gate = h @ w["w1"][i].T
            x = x + (gate / (1 + np.exp(-gate)) * (h @ w["w3"][i].T)) @ w["w2"][i].T
        return norm(x, w["final_norm"]) @ w.get("head", w["embedding"]).T


def exported(checkpoint, folder):
    """The reader, and our id for each of its ids, found from the tokens' text alone."""
    write_weights(folder / "model.pt", checkpoint)
    convert.main([str(folder / "model.pt"), "--to=llama2c", f"--out={folder / 'c'}"])
    reader, tokenizer = Reader(folder / "c/model.bin", folder / "c/tokenizer.bin"), checkpoint.tokenizer
    by_text = {tokenizer.token_bytes(i): i for i in range(tokenizer.vocab_size)}
    our_ids = [by_text[reader.decode(i)] for i in range(len(reader.pieces))]
    assert sorted(our_ids) == list(range(tokenizer.vocab_size)) and our_ids[1] == tokenizer.eos_id
    return reader, our_ids


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "keys", [{}, {"n_kv_head": 2, "vocab_size": 64}], ids=["plain", "grouped and padded"]
)
def test_the_reader_gets_our_logits(tmp_path, tied, keys):
    checkpoint = random_checkpoint(tie_embeddings=tied, **keys)
    reader, our_ids = exported(checkpoint, tmp_path)
    ids = reader.encode(TEXT[:25])
    assert ("head" in reader.w) != tied
    expected = logits(checkpoint, [our_ids[i] for i in ids])[:, our_ids]
    np.testing.assert_allclose(reader.logits(ids), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["char", "byte"])
def test_prompts_get_our_ids(tmp_path, kind, capsys):
    prompt = "".join(map(chr, range(1, 128))) + " <0x80> naïve 東京 🙂\U0010ffff"
    tokenizer = load_tokenizer("byte") if kind == "byte" else CharTokenizer(sorted(set(prompt)))
    reader, our_ids = exported(random_checkpoint(tokenizer), tmp_path)
    assert [our_ids[i] for i in reader.encode(prompt)] == [tokenizer.eos_id, *tokenizer.encode(" " + prompt)]
    assert "warning" not in capsys.readouterr().err


def test_a_bpe_is_reported_and_a_vocabulary_without_a_space_is_refused(tmp_path_factory, capsys):
    pytest.importorskip("tokenizers")
    bpe = JsonTokenizer(train_bpe([TEXT], 290))
    reader, our_ids = exported(random_checkpoint(bpe), tmp_path_factory.mktemp("bpe"))
    assert "other ids than in training" in capsys.readouterr().err
    assert [our_ids[i] for i in reader.encode("cat sat é")][1:] == bpe.encode(" cat sat é")  # still close

    folder = tmp_path_factory.mktemp("char")
    assert "has none" in refusal(exported, random_checkpoint(CharTokenizer("ab")), folder)
    assert not (folder / "c").exists()


@pytest.mark.parametrize("tied", [False, True])
def test_run_c_starts_from_a_bos_and_stops_at_the_eos(tmp_path, tied):
    tokenizer = CharTokenizer("^ ab")
    tokenizer.prompt_prefix = tokenizer.encode("^")
    checkpoint = random_checkpoint(tokenizer, tie_embeddings=tied)
    write_weights(tmp_path / "model.pt", checkpoint)
    convert.main([str(tmp_path / "model.pt"), "--to=llama2c", f"--out={tmp_path}"])
    reader = Reader(tmp_path / "model.bin", tmp_path / "tokenizer.bin")
    theirs, ours = reader.logits(reader.encode("ab")), logits(checkpoint, tokenizer.encode("^ ab"))
    places = [1, *map(reader.pieces.index, (b"a", b"b"))]
    np.testing.assert_allclose(
        theirs[:, places], ours[:, [tokenizer.eos_id, *tokenizer.encode("ab")]], atol=1e-4
    )


@pytest.mark.parametrize(
    "key, value, named",
    [
        ("use_bst", True, "BST"),
        ("arch", "gpt2", "arch"),
        ("bias", True, "bias"),
        ("qk_norm", True, "qk_norm"),
        ("qkv_bias", True, "qkv_bias"),
        ("attention_head_size", 4, "attention_head_size"),
        ("rope_scaling", (8, 1, 4, 16), "rope_scaling"),
        ("rope_base", 1e5, "rope_base"),
        ("norm_eps", 1e-6, "norm_eps"),
    ],
)
def test_refusals_name_the_reason_and_write_nothing(tmp_path, key, value, named):
    assert named in refusal(exported, random_checkpoint(**{key: value}), tmp_path)
    assert not (tmp_path / "c").exists()
