"""microsoft/BST's checkpoints, held to the losses that its own code gives for a fixed set of weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from test_known_answers import TOKENS
from tiny_checkpoints import refusal

import convert
from nanobst.batch import Batch
from nanobst.checkpoint.format import read_checkpoint
from nanobst.interop.opening import open_model
from nanobst.models import model_from_weights

SETTINGS = """\
use_bst: true
data:
  dataset: pretokenized
  tokenizer_name_or_path: ''
  tokenizer_eos_id: 0
model:
  n_head: 2
  block_size: 12
  dropout: 0.0
optimizer:
  learning_rate: 1e-4
"""


def stack(name):
    block = {
        "ln_1": (48,), "ln_2": (48,), "attn.c_attn": (144, 48), "attn.c_proj": (48, 48),
        "mlp.up.gate_up": (256, 48), "mlp.down": (48, 128),
    }  # fmt: skip
    return {f"{name}.blocks.{i}.{k}": v for i in (0, 1) for k, v in block.items()} | {f"{name}.norm": (48,)}


def write_run(folder, use_bst=True, settings=SETTINGS, name="ckpt_iter_7_loss_2.5000.pt"):
    table = {"token_embedding": (12, 48)}
    head = {"mlp.0.gate_up": (512, 96), "mlp.2": (96, 256), "norm": (96,), "lm_head": (12, 48)}
    modules = {"model": table | stack("transformer") | {"lm_head": (12, 48)}}
    if use_bst:
        modules = {"encoder": table | stack("transformer_f") | stack("transformer_b"), "text_head": head}
    random, contents = np.random.RandomState(0), {"optimizer": {}, "training_steps": 7}
    for module, shapes in modules.items():
        contents[module] = {
            f"{key}.weight": torch.tensor(0.1 * random.standard_normal(shape) + (len(shape) == 1)).float()
            for key, shape in sorted(shapes.items())
        }
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(contents, folder / name)
    if settings:
        (folder / "materialized_config.yaml").write_text(settings)
    return str(folder / name)


def loss(checkpoint):
    config = replace(checkpoint.config, bst_pairs_per_token=0, compile=False)
    model = model_from_weights(config, checkpoint.model)
    inputs = model.plan(Batch(TOKENS, torch.ones(2, 11, dtype=torch.bool)), np.arange(2))
    return model(inputs, 1 / inputs.count).item()


@pytest.mark.parametrize("use_bst, expected", [(True, 2.503726), (False, 2.491688)])
@pytest.mark.parametrize("settings, n_head", [(SETTINGS, 0), (None, 2)], ids=["yaml", "flag"])
def test_known_losses(tmp_path, use_bst, expected, settings, n_head):
    checkpoint = open_model(write_run(tmp_path, use_bst, settings), n_head, eos_id=0 if n_head else -1)
    assert loss(checkpoint) == pytest.approx(expected, abs=1e-5)
    assert checkpoint.step == 7


def test_the_head_count_is_never_guessed(tmp_path):
    assert "--n_head" in refusal(open_model, write_run(tmp_path, settings=None))
    assert "says 2" in refusal(open_model, write_run(tmp_path), 4)
    assert "damaged" in refusal(open_model, write_run(tmp_path, settings="model: [1"))


@pytest.mark.parametrize("use_bst", [False, True])
def test_the_eos_is_never_guessed(tmp_path, use_bst):
    assert "--n_head=2 --eos_id=N" in refusal(open_model, write_run(tmp_path, use_bst, settings=None), 2)
    assert "--eos_id=N" in refusal(
        open_model, write_run(tmp_path, use_bst, SETTINGS.replace("id: 0", "id: -1"))
    )


def test_its_out_dir_means_the_best_of_the_newest_run(tmp_path):
    write_run(tmp_path / "run1700000000.5", name="ckpt_iter_9_loss_0.1000.pt")
    write_run(tmp_path / "run1800000000.5", name="ckpt_iter_9_loss_10.0000.pt")
    best = write_run(tmp_path / "run1800000000.5", use_bst=False, name="ckpt_iter_5_loss_9.0000.pt")
    (tmp_path / "latest_ckpt").write_text(best)
    assert not open_model(str(tmp_path)).config.use_bst


def test_star_graphs_bring_their_tokenizer(tmp_path):
    checkpoint = open_model(write_run(tmp_path, settings=SETTINGS.replace("pretokenized", "stargraph")))
    assert checkpoint.tokenizer.encode("3,1|3,2/3,2=") == [3, 1, 6, 3, 2, 8, 3, 2, 7]
    assert checkpoint.config.eos_id == 10


@pytest.mark.parametrize("letters, fits", [("abcdefgh", True), ("abcdefghijklm", False)])
def test_tinystories_finds_the_tokenizer_in_its_checkout(tmp_path, letters, fits):
    tokenizers = pytest.importorskip("tokenizers")
    settings = SETTINGS.replace("pretokenized", "tinystories").replace("dropout: 0.0", "gpt_mode: fim")
    path = write_run(tmp_path / "out/run1", use_bst=False, settings=settings)
    assert "tokenizer.json beside it" in refusal(open_model, path)

    vocab = {piece: i for i, piece in enumerate(["<|eos|>", "##a", "##d", *letters])}
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], continuing_subword_prefix="##"))
    theirs.decoder = tokenizers.decoders.ByteLevel()
    (tmp_path / "data/tinystories").mkdir(parents=True)
    theirs.save(str(tmp_path / "data/tinystories/tokenizer.json"))
    if fits:
        tokenizer = open_model(path).tokenizer
        assert (tokenizer.encode("bad"), tokenizer.eos_id, tokenizer.fim_id) == ([4, 1, 2], 0, 11)
        assert (tokenizer.decode([4, 1, 2]), tokenizer.token_bytes(2)) == ("bad", b"d")
    else:
        assert "has only 12" in refusal(open_model, path)


def test_convert_fills_in_what_the_file_lacks(tmp_path):
    convert.main(
        [write_run(tmp_path, settings=None), "--n_head=2", "--eos_id=11", f"--out={tmp_path / 'm.pt'}"]
    )
    checkpoint = read_checkpoint(tmp_path / "m.pt")
    assert (checkpoint.config.n_head, checkpoint.config.eos_id, checkpoint.tokenizer.eos_id) == (2, 11, 11)
    assert checkpoint.tokenizer.prompt_prefix == [11]
