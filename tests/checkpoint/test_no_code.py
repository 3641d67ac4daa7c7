"""A checkpoint from someone else runs none of their code."""

import enum
import io
import json
import pickle
import shutil
from contextlib import suppress

import pytest
import torch
from runs import ROOT, fit
from tiny_checkpoints import LeavesAMark, refusal
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, Metadata, MetadataIndex

import convert
import evaluate
import nanobst
import sample
import train
from nanobst.checkpoint.format import CHECKSUMS, HEADER, read_checkpoint
from nanobst.checkpoint.run_folder import read_pointer
from nanobst.errors import UserError

WEIGHT = "model/token_embedding.weight"


def in_the_index(folder, metadata, trap):
    metadata.planner_data = trap


def as_a_tensor(folder, metadata, trap):
    torch.save(trap, buffer := io.BytesIO())
    (folder / "trap.distcp").write_bytes(buffer.getvalue())
    place = metadata.storage_data[MetadataIndex(WEIGHT, [0, 0])]
    place.relative_path, place.offset, place.length = "trap.distcp", 0, buffer.tell()


def as_bytes(folder, metadata, trap):
    as_a_tensor(folder, metadata, trap)
    metadata.storage_data[MetadataIndex(WEIGHT)] = metadata.storage_data.pop(MetadataIndex(WEIGHT, [0, 0]))
    # With a tensor's attributes, it passes any check of the shapes.
    tensor, metadata.state_dict_metadata[WEIGHT] = (
        metadata.state_dict_metadata[WEIGHT],
        BytesStorageMetadata(),
    )
    vars(metadata.state_dict_metadata[WEIGHT]).update(vars(tensor))


def outside_the_folder(folder, metadata, trap):
    place = metadata.storage_data[MetadataIndex(WEIGHT, [0, 0])]
    place.relative_path = str(shutil.copy(folder / place.relative_path, folder.parent / "private"))


@pytest.fixture
def folder(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/checkpoint_v1_sharded", tmp_path / "run")
    return read_pointer(run, "latest_ckpt")


def write_index(folder, pickled):
    (folder / ".metadata").write_bytes(pickled)
    (folder / CHECKSUMS).write_text(json.dumps({}))


@pytest.mark.parametrize("plant", [in_the_index, as_a_tensor, as_bytes, outside_the_folder])
def test_a_planted_pickle_is_refused(tmp_path, folder, plant):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    plant(folder, metadata, LeavesAMark(tmp_path / "ran"))
    write_index(folder, pickle.dumps(metadata))
    resume = [f"--out_dir={folder.parent}", "--init_from=resume", "--device=cpu", "--max_iters=3"]
    for opening, argument in (nanobst.load, folder.parent), (nanobst.load, folder), (train.main, resume):
        try:
            assert str(folder) in refusal(opening, argument)
        finally:
            assert not (tmp_path / "ran").exists()


def test_an_index_cannot_alter_torchs_classes(folder):
    # The class itself, and then BUILD with the state (None, {"mark": 1}), which sets an attribute.
    write_index(folder, b"ctorch.distributed.checkpoint.metadata\nMetadata\n(N}Vmark\nI1\nstb.")
    assert "not a plain list of tensors" in refusal(nanobst.load, folder) and not hasattr(Metadata, "mark")


def test_an_index_from_another_system_and_python_opens(folder, monkeypatch):
    weights, metadata = read_checkpoint(folder).model, pickle.loads((folder / ".metadata").read_bytes())
    monkeypatch.setattr(enum.Enum, "__reduce_ex__", lambda self, _: (getattr, (type(self), self.name)))
    pickled = pickle.dumps(metadata, protocol=3).replace(b"\nPosixPath\n", b"\nWindowsPath\n")
    assert b"getattr" in pickled and b"WindowsPath" in pickled
    write_index(folder, pickled)
    torch.testing.assert_close(read_checkpoint(folder).model, weights)


def openings(path, tmp_path):
    """Every way to open a checkpoint: a function and its argument."""
    anew = [f"--init_from={path}", f"--out_dir={tmp_path / 'new'}", "--max_iters=0", "--compile=False"]
    return [
        (nanobst.load, path),
        (sample.main, [f"--checkpoint={path}", "--max_new_tokens=1"]),
        (evaluate.main, [f"--checkpoint={path}"]),
        (convert.main, [str(path), "--to=single", f"--out={tmp_path / 'one.pt'}"]),
        (train.main, anew),
    ]


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "name", ["ckpt_iter_1_loss_1.0.pt", "ckpt_iter_1_loss_1.0.pt/header.pt", "ckpt.pt", "pytorch_model.bin"]
)
def test_no_file_of_torchs_is_unpickled_freely(tmp_path, name, is_zip):
    (path := tmp_path / "theirs" / name).parent.mkdir(parents=True)
    trap = {"format_version": 1, "model": LeavesAMark(tmp_path / "ran")}
    torch.save(trap, path, _use_new_zipfile_serialization=is_zip)
    if path.name == HEADER:
        shutil.copy(next(ROOT.glob("tests/fixtures/checkpoint_v1_sharded/*/.metadata")), path.parent)
        (path.parent / CHECKSUMS).write_text("{}")
    if path.suffix == ".bin":
        shape = dict(model_type="gpt2", vocab_size=9, n_layer=1, n_head=1, n_embd=8, n_positions=8)
        (path.parent / "config.json").write_text(json.dumps(shape))
    for opening, argument in openings(tmp_path / "theirs", tmp_path):
        assert "could run code" in refusal(opening, argument) and not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("key", ["model", "arch", "checker", "dataset", "test_dataset"])
def test_a_file_that_a_checkpoint_names_never_runs_however_it_is_spelt(tmp_path, stories, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\ndef example(rng): ...\n"
    for name in "trap.py", "TRAP.PY", "tasks/maze.py":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(code + "".join(f"# line {n}\n" for n in range(200)))
    fit("run", stories, max_iters=1, tokenizer="byte")
    saved = torch.load(path := read_pointer(tmp_path / "run", "latest_ckpt"), weights_only=True)
    spellings = ["trap.py", "TRAP.PY", "trap.py ", "tasks/maze.py"]
    if key == "dataset":  # the held-out splits are read as this one is
        spellings += ["['trap.py']", "trap.py:1", "tra?.py", ["trap.py"], [["trap.py", 1]]]
    for spelling in spellings:
        loop = saved["loop"] | {"data_fingerprint": ""}
        torch.save(saved | {"config": saved["config"] | {key: spelling}, "loop": loop}, path)
        shutil.copytree("run", "resumed")
        resume = ["--out_dir=resumed", "--init_from=resume"]
        more = [(train.main, [*resume, flag]) for flag in ("--eval_only", "--max_iters=2")]
        for opening, argument in openings(tmp_path / "run", tmp_path) + more:
            with suppress(UserError):
                opening(argument)
            assert not (tmp_path / "ran").exists(), (spelling, argument)
        shutil.rmtree("resumed")
