"""convert.py's command line, the single format, and a BST grown out of a GPT."""

import csv
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tiny_checkpoints import QUICK_RUN, TEXT, logits, random_checkpoint, refusal

import convert
import train
from nanobst import atomic
from nanobst.checkpoint import run_folder
from nanobst.checkpoint.format import Checkpoint, write_weights
from nanobst.checkpoint.run_folder import best_checkpoint
from nanobst.interop.opening import open_model, warm_start
from nanobst.models import build_model
from nanobst.tokenizer.kinds import CharTokenizer

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHAPE = ["--n_layer=1", "--n_head=2", "--n_embd=32", "--block_size=32", "--tokenizer=char"]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "cats.txt").write_text(TEXT)
    return [f"--dataset={tmp_path / 'cats.txt'}", *QUICK_RUN]


@pytest.mark.parametrize("layout", ["single", "sharded"])
def test_single_holds_the_best_weights_and_no_optimizer(tmp_path, data, layout):
    run, out = tmp_path / "run", tmp_path / "new/model.pt"
    train.main(
        [*data, *SHAPE, f"--out_dir={run}", "--max_iters=2", "--use_bst", f"--checkpoint_format={layout}"]
    )
    convert.main([str(run), "--to=single", f"--out={out}"])
    saved = torch.load(out, weights_only=True)
    assert "optimizer" not in saved and saved["step"] == 2
    torch.testing.assert_close(saved["model"], best_checkpoint(run).model, atol=0, rtol=0)
    assert open_model(str(out)).config == open_model(str(run / "best_ckpt")).config


def test_nothing_is_replaced_unasked(tmp_path):
    source, out = str(tmp_path / "model.pt"), tmp_path / "tiny.bin"
    write_weights(source, random_checkpoint())
    (tmp_path / "tokenizer.bin").write_text("mine")
    assert "--overwrite" in refusal(convert.main, [source, "--to=llama2c", f"--out={out}"])
    assert (tmp_path / "tokenizer.bin").read_text() == "mine"
    convert.main(["--overwrite", source, "--to=llama2c", f"--out={out}"])
    assert {path.name for path in tmp_path.iterdir()} == {"model.pt", "tiny.bin", "tokenizer.bin"}
    assert "itself" in refusal(convert.main, [source, f"--out={source}", "--overwrite"])
    assert "is a folder" in refusal(convert.main, [source, f"--out={tmp_path}", "--overwrite"])
    assert "drop --tokenizer" in refusal(convert.main, [source, f"--out={out}.pt", "--tokenizer=byte"])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("layout", ["single", "sharded"])
def test_no_spelling_of_out_harms_a_run(tmp_path, layout):
    run = shutil.copytree(FIXTURES / f"checkpoint_v1_{layout}", tmp_path / "run")
    (saved,), other = run.glob("ckpt_iter_*"), tmp_path / "other.pt"
    write_weights(other, random_checkpoint())
    file = saved / "header.pt" if layout == "sharded" else saved
    (tmp_path / "door").symlink_to(run)
    (tmp_path / "link.bin").symlink_to(file)
    inside, before = file.relative_to(run), contents(tmp_path)
    spellings = [file, tmp_path / "door" / inside, run / "new/.." / inside, tmp_path / "link.bin"]
    spellings += [
        run / name for name in ("best_ckpt", "recovery_ckpt", "config.json", "ckpt_iter_9_loss_1.0.pt")
    ]
    flags = [["--to=single", f"--out={out}"] for out in spellings]
    flags += [["--to=hf", f"--out={out}"] for out in (run, tmp_path / "door", file.parent)]
    for source in (run, run / "best_ckpt", saved, other):
        for own in [*flags, ["--to=llama2c", f"--out={tmp_path / 'link.bin'}"]]:
            assert "choose another --out" in refusal(convert.main, [str(source), *own, "--overwrite"])
    assert contents(tmp_path) == before
    for _ in range(2):  # a name of one's own in the run's folder is fine
        convert.main([str(run), f"--out={run / 'model.pt'}", "--overwrite"])


@pytest.mark.parametrize("layout", ["single", "sharded"])
def test_a_pointer_is_followed_while_its_run_rotates(tmp_path, monkeypatch, layout):
    run = shutil.copytree(FIXTURES / f"checkpoint_v1_{layout}", tmp_path / "run")
    (old,), new, read_pointer = (
        run.glob("ckpt_iter_*"),
        run / "ckpt_iter_3_loss_1.0.pt",
        run_folder.read_pointer,
    )
    expected = {name: tensor.clone() for name, tensor in open_model(str(old)).model.items()}

    def rotate_after_reading(folder, pointer):
        if (found := read_pointer(folder, pointer)) == old:
            old.rename(new)
            (run / pointer).write_text(new.name)
        return found

    monkeypatch.setattr(run_folder, "read_pointer", rotate_after_reading)
    checkpoint = open_model(str(run / "latest_ckpt"))
    atomic.remove(new)
    torch.testing.assert_close(checkpoint.model, expected)
    assert "names no checkpoint" in refusal(open_model, str(run / "latest_ckpt"))


def test_a_sources_own_files_are_never_replaced(tmp_path):
    source, folder = tmp_path / "model.pt", tmp_path / "hf"
    write_weights(source, random_checkpoint())
    convert.main([str(source), "--to=hf", f"--out={folder}"])
    os.symlink(source, tmp_path / "twin.pt")
    (tmp_path / "c/model.bin/notes").mkdir(parents=True)
    before = contents(tmp_path)
    for arguments in [
        [str(folder), "--to=hf", f"--out={folder}"],
        [f"hf:{folder}", f"--out={folder / 'model.safetensors'}"],
        [str(source), f"--out={tmp_path / 'twin.pt'}"],
        [str(source), "--to=llama2c", f"--out={tmp_path / 'c'}"],
        [str(source), "--to=hf", f"--out={folder}", f"--tokenizer={folder}"],
    ]:
        assert "choose another --out" in refusal(convert.main, [*arguments, "--overwrite"])
    assert contents(tmp_path) == before


EXTRA_HEAD = """
import torch
from model_gpt import GPT

class Mine(GPT):
    def __init__(self, config):
        super().__init__(config)
        self.extra = torch.nn.Linear(config.n_embd, 3)
"""


def own_model(folder, more=""):
    (folder / "mine.py").write_text(EXTRA_HEAD + more)
    plain = random_checkpoint()
    weights = plain.model | {"extra.weight": torch.ones(3, 32), "extra.bias": torch.ones(3)}
    config = replace(plain.config, model=str(folder / "mine.py"))
    write_weights(folder / "mine.pt", Checkpoint(config, plain.tokenizer, weights))
    return plain, str(folder / "mine.pt"), f"--model={folder / 'mine.py'}"


def test_a_gpt_with_an_extra_head_exports_its_gpt_or_all_of_itself(tmp_path, capsys):
    plain, source, model = own_model(tmp_path)
    assert model in refusal(convert.main, [source, "--to=hf", f"--out={tmp_path / 'hf'}"])
    convert.main([source, "--to=hf", f"--out={tmp_path / 'hf'}", model])
    assert "left out: extra.bias, extra.weight" in capsys.readouterr().err
    torch.testing.assert_close(open_model(str(tmp_path / "hf")).model, plain.model, atol=0, rtol=0)
    for named in [], [model]:
        convert.main([source, f"--out={tmp_path / 'all.pt'}", "--overwrite", *named])
        saved = torch.load(tmp_path / "all.pt")
        assert "extra.bias" in saved["model"] and saved["config"]["model"] == str(tmp_path / "mine.py")


@pytest.mark.parametrize("method", ["predict", "encode", "states"])
def test_a_model_that_predicts_otherwise_is_not_exported_as_a_gpt(tmp_path, method):
    _, source, model = own_model(tmp_path, f"    def {method}(self, *x): return 1.01 * super().{method}(*x)")
    assert "other logits" in refusal(convert.main, [source, "--to=llama2c", f"--out={tmp_path / 'c'}", model])
    assert not (tmp_path / "c").exists()


def test_a_model_that_adds_to_its_prompts_is_not_exported_as_a_gpt(tmp_path):
    _, source, model = own_model(tmp_path, "    def after_prompt(self, prompt): return [1]")
    assert "adds tokens" in refusal(convert.main, [source, "--to=gpt", f"--out={tmp_path / 'gpt.pt'}", model])


def test_what_is_no_model_gets_one_line(tmp_path):
    assert "give one checkpoint" in refusal(convert.main, ["--to=hf"])
    assert "one of hf, llama2c, single" in refusal(convert.main, ["out", "--to=gguf", "--out=x"])
    assert "there is no checkpoint" in refusal(open_model, str(tmp_path / "gone.pt"))
    assert "holds no checkpoint" in refusal(open_model, str(tmp_path))
    for contents in [torch.ones(2), {"weight": torch.ones(2)}, {"model": 1, "model_args": {}}]:
        torch.save(contents, tmp_path / "other.pt")
        assert "other.pt" in refusal(open_model, str(tmp_path / "other.pt"))


def filled_in(partial):
    weights = build_model(partial.config).state_dict() | partial.model
    return Checkpoint(partial.config, partial.tokenizer, weights)


@pytest.mark.parametrize("keys", [dict(n_kv_head=2, qk_norm=True), dict(arch="gpt2", bias=True)], ids=str)
def test_a_warm_start_predicts_as_its_gpt(keys):
    gpt = random_checkpoint(**keys)
    ids = gpt.tokenizer.encode(TEXT[:30])
    torch.testing.assert_close(logits(filled_in(warm_start(gpt)), ids), logits(gpt, ids))


def test_a_warm_start_adds_an_unlikely_eos_if_there_is_none():
    gpt = random_checkpoint(CharTokenizer(sorted(set(TEXT)), eos=False), arch="gpt2", document_mask=False)
    bst, ids, size = filled_in(warm_start(gpt)), gpt.tokenizer.encode(TEXT[:30]), gpt.config.vocab_size
    assert bst.config.eos_id == bst.tokenizer.eos_id == size
    torch.testing.assert_close(logits(bst, ids)[:, :size], logits(gpt, ids))
    assert logits(bst, ids).softmax(-1)[:, size].max() < 1 / size


def test_a_warm_started_bst_keeps_the_loss_and_learns_backward(tmp_path, data):
    steps = [*data, "--max_iters=30", "--decay_lr=False", "--learning_rate=5e-3", "--block_size=24"]
    train.main([*SHAPE, *steps, "--block_size=32", "--arch=gpt2", f"--out_dir={tmp_path / 'gpt'}"])
    start = [*steps, f"--init_from={tmp_path / 'gpt'}", f"--out_dir={tmp_path / 'bst'}"]  # and crops
    gpt = train.main([*start, "--eval_only"])
    train.main([*start, "--use_bst"])
    with open(tmp_path / "bst/metrics.csv") as file:
        first, *_, last = csv.DictReader(file)
    assert float(first["val_loss_next_token"]) == pytest.approx(gpt["val_loss"], abs=1e-4)
    assert float(last["val_loss_prev_token"]) < 0.6 * float(first["val_loss_prev_token"])
