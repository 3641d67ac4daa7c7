"""A sharded checkpoint from someone else runs none of their code."""

import enum
import io
import json
import pickle
import shutil

import pytest
import torch
from runs import ROOT
from tiny_checkpoints import LeavesAMark, refusal
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, Metadata, MetadataIndex

import nanobst
import train
from nanobst.checkpoint import sharded
from nanobst.checkpoint.run_folder import read_pointer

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
    (folder / sharded.CHECKSUMS).write_text(json.dumps({}))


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
    weights, metadata = (
        sharded.read_section(folder, "model"),
        pickle.loads((folder / ".metadata").read_bytes()),
    )
    monkeypatch.setattr(enum.Enum, "__reduce_ex__", lambda self, _: (getattr, (type(self), self.name)))
    pickled = pickle.dumps(metadata, protocol=3).replace(b"\nPosixPath\n", b"\nWindowsPath\n")
    assert b"getattr" in pickled and b"WindowsPath" in pickled
    write_index(folder, pickled)
    torch.testing.assert_close(sharded.read_section(folder, "model"), weights)
