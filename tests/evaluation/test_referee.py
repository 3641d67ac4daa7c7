"""No slip in a model's file wins it a comparison."""

import csv

import pytest
from own_models import model_file, rows_file
from runs import TINY, fit

import compare
from nanobst.errors import UserError

FLATTERING = """
    class Mine(GPT):
        def measure(self, inputs):
            loss, count = super().measure(inputs)["loss"]
            half = torch.stack([loss / 2, count])
            return {"loss": half, "loss_next_token": half, "accuracy": torch.ones(2)}
"""
EASY_TOKENS = """
    class Mine(GPT):
        def scored(self, batch):
            return batch.scored & (torch.arange(batch.scored.size(1)) % 2 == 1)
"""
READS_AHEAD = """
    class Mine({}):
        def embed(self, tokens):
            return super().embed(tokens.roll(-1, 1))
"""


@pytest.mark.parametrize("has_answers", [False, True])
@pytest.mark.parametrize("source", [FLATTERING, EASY_TOKENS], ids=["measure", "scored"])
@pytest.mark.mostly_slow(3)
def test_the_same_weights_get_the_scores_of_a_plain_gpt(tmp_path, stories, source, has_answers):
    data = rows_file(tmp_path, longest=3) if has_answers else stories
    plain = fit(tmp_path / "plain", data, max_iters=60, lr_decay_iters=60, eval_interval=0)
    keys = dict(init_from=str(tmp_path / "plain"), model=model_file(tmp_path, source), eval_only=True)
    own = fit(tmp_path / "own", data, **keys)
    assert own["val_loss"] != pytest.approx(plain["val_loss"])
    assert own["val_loss_next_token"] == pytest.approx(plain["val_loss"])
    assert own["val_bits_per_byte"] == pytest.approx(plain["val_bits_per_byte"])
    assert own.get("val_accuracy") == plain.get("val_accuracy") != 1


@pytest.mark.parametrize("base, has_answers", [("GPT", True), ("BST", False), ("GPT", False)])
@pytest.mark.mostly_slow(3)
def test_a_model_that_reads_ahead_gets_no_score_and_no_verdict(
    tmp_path, stories, runs_in_process, capsys, monkeypatch, base, has_answers
):
    monkeypatch.setattr(compare, "can_draw", lambda: False)
    keys = TINY | dict(dataset=str(rows_file(tmp_path, longest=5) if has_answers else stories), max_iters=2)
    arms = {"GPT": {}, "Peek": {"model": model_file(tmp_path, READS_AHEAD.format(base))}}
    (plan := tmp_path / "plan.py").write_text(f"keys = {keys!r}\narms = {arms!r}\nseeds = [0, 1]\n")
    compare.main([f"--experiment={plan}", f"--out_dir={tmp_path / 'out'}", "--jobs=1"])
    cause = "no verdict against GPT, since Peek reads ahead"
    assert cause in capsys.readouterr().out and cause in (tmp_path / "out/results.md").read_text()
    with open(tmp_path / "out/summary.csv", newline="") as file:
        gpt, peek = csv.DictReader(file)
    assert gpt["metric"] == ("val_accuracy" if has_answers else "val_loss") and gpt["mean"]
    assert (peek["verdict"], peek["mean"], peek["diverged"]) == ("no verdict", "", "0")


def test_a_models_defaults_cannot_choose_the_tokens_that_are_scored(tmp_path, stories):
    source = "class Mine(GPT):\n    default_keys = classmethod(lambda cls, given: {'context_length': 8})"
    with pytest.raises(UserError, match="default_keys sets context_length"):
        fit(tmp_path / "run", stories, model=model_file(tmp_path, source))
