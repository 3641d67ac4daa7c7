"""What an answer costs, against counts by hand."""

import pytest
from data_helpers import json_lines, own_cache, write  # noqa: F401
from runs import ROOT, column, fit

import evaluate
from nanobst.checkpoint.run_folder import newest_checkpoint

C, MLP, LAYERS, PROMPT, ANSWER = 16, 24, 2, 5, 3  # the prompt's tokens include its EOS
PASSES_TWICE = """
import torch
from model_gpt import GPT

class Twice(GPT):
    @torch.inference_mode()
    def generate_batch(self, requests):
        tokens = torch.tensor([request.opening + request.prompt for request in requests])
        for _ in range(2):
            logits = self.predict(self.encode(tokens))
        return logits[:, -3:].argmax(dim=-1).tolist()
"""


def encoder(new, seen, layers=LAYERS):
    return 2 * layers * new * (4 * C * C + 3 * C * MLP + 2 * seen * C)


def cached(V):
    return encoder(PROMPT, PROMPT) + encoder(1, PROMPT + 1) + encoder(1, PROMPT + 2) + ANSWER * 2 * C * V


@pytest.fixture
def rows(tmp_path):
    records = ({"prompt": f"{n}=", "completion": "aaa"} for n in range(100, 140))
    return write(tmp_path / "rows.jsonl", json_lines(records))


@pytest.mark.parametrize(
    "keys, passes, flops",
    [
        ({}, ANSWER, cached),
        (
            dict(model="bst", bst_backward_layers=1, bst_head_width=8),
            ANSWER + 1,
            lambda V: cached(V) + encoder(1, 1, layers=1) + ANSWER * 2 * 3 * 2 * C * 8,
        ),
        (
            dict(model=str(ROOT / "examples/teacherless.py")),
            1,
            lambda V: encoder(PROMPT + ANSWER, PROMPT + ANSWER) + ANSWER * 2 * C * V,
        ),
        (dict(model="twice.py"), 2, lambda V: 2 * (encoder(PROMPT, PROMPT) + PROMPT * 2 * C * V)),
    ],
    ids=["gpt", "bst", "teacherless", "inference mode"],
)
@pytest.mark.mostly_slow
def test_the_last_validation_the_test_and_evaluate_count_what_is_run(tmp_path, rows, keys, passes, flops):
    write(tmp_path / "twice.py", PASSES_TWICE)
    fit(
        "run",
        rows,
        answer_length=ANSWER,
        test_fraction=0.1,
        max_iters=20,
        lr_decay_iters=40,
        eval_interval=10,
        **keys,
    )
    flops = flops(newest_checkpoint(tmp_path / "run").config.vocab_size)
    for split in "val", "test":
        assert column(tmp_path / "run", f"{split}_passes_per_answer") == {20: passes}
        assert column(tmp_path / "run", f"{split}_flops_per_answer") == {20: flops}
    report = evaluate.main(["--checkpoint=run", "--device=cpu", f"--model={keys.get('model', '')}"])
    assert (report["passes_per_answer"], report["flops_per_answer"]) == (passes, flops)


def test_a_run_that_loses_patience_has_its_costs_and_running_text_has_none(tmp_path, rows, stories):
    final = fit("run", rows, learning_rate=0, min_lr=0, eval_interval=1, early_stopping_patience=1)
    assert final["step"] == 2 and list(column(tmp_path / "run", "val_flops_per_answer")) == [2]
    assert "val_flops_per_answer" not in fit("text", stories, max_iters=0)
