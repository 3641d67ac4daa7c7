"""The same keys give the same losses on text as they did in an earlier release.

That guards the tokenizer, the order of the windows, the initial weights, the pair draw, the losses and the schedule.
The fixture is never rewritten to make this pass.
"""

import json

import pytest
from runs import ROOT, column

import train

FOLDER = ROOT / "tests/fixtures/text_curves"
STORED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("model", ["gpt", "bst"])
def test_a_text_run_follows_its_stored_curve(tmp_path, model):
    data = {"dataset": FOLDER / "train.txt", "val_dataset": FOLDER / "val.txt"}
    keys = STORED["keys"] | data | {"model": model, "out_dir": tmp_path}
    train.main([f"--{name}={value}" for name, value in keys.items()])
    for name, expected in STORED[model].items():
        assert list(column(tmp_path, name).values()) == pytest.approx(expected, abs=1e-4), name
