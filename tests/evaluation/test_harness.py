"""The real lm-evaluation-harness must score a model through our adapter as it does through its own."""

import json
import random

import pytest
from plain_sampling import saved, toy

import nanobst
from nanobst.checkpoint.format import Checkpoint
from nanobst.errors import UserError
from nanobst.evaluation import harness
from nanobst.evaluation.harness_adapter import for_harness
from nanobst.interop.export_hf import write_hf

lm_eval = pytest.importorskip("lm_eval")
CHARS = "abcdefgh \n"
KINDS = {
    "pick": {"output_type": "multiple_choice", "doc_to_target": "label", "doc_to_choice": "choices"},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{text}} {{text}}"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["c", "b"], "max_gen_toks": 6, "do_sample": False},
    },
}


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    """A local task of each kind. Some of the texts outgrow the models' context."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    draws = random.Random(0)

    def words(most):
        return " ".join("".join(draws.choices(CHARS[:8], k=3)) for _ in range(draws.randint(1, most)))

    rows = [{"text": words(9), "choices": [words(2) for _ in range(3)], "label": n % 3} for n in range(8)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}}}
    for name, kind in KINDS.items():
        task = {"task": name, "test_split": "test", "doc_to_text": "text", **data, **kind}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    return [str(tmp_path / f"{name}.yaml") for name in KINDS], rows


def responses(model, paths):
    names, manager = harness.find_tasks(harness.Options(tasks=paths))
    samples = lm_eval.simple_evaluate(model, tasks=names, task_manager=manager, bootstrap_iters=0)["samples"]
    return {name: [one for sample in samples[name] for one in sample["filtered_resps"]] for name in samples}


def test_each_kind_of_request_gets_the_answer_of_the_harnesss_own_model(tasks, tmp_path):
    network, tokenizer = toy(CHARS, documents=False, document_mask=False, block_size=24)
    checkpoint = Checkpoint(network.config, tokenizer, network.state_dict())
    write_hf(tmp_path / "hf", checkpoint)
    own = pytest.importorskip("lm_eval.models.huggingface").HFLM(
        str(tmp_path / "hf"), device="cpu", dtype="float32"
    )
    ours, theirs = responses(for_harness(nanobst.load(checkpoint, "cpu")), tasks[0]), responses(own, tasks[0])
    assert ours["pick"] == [(pytest.approx(total, abs=1e-3), greedy) for total, greedy in theirs["pick"]]
    assert ours["read"] == pytest.approx(theirs["read"], abs=1e-3)
    assert ours["write"] == theirs["write"] and len(set(ours["write"])) > 2


@pytest.mark.slow
def test_the_command_scores_a_bst(tasks, tmp_path, capsys):
    (paths, rows), flag = tasks, saved(tmp_path / "bst.pt", *toy(CHARS, use_bst=True, block_size=64))
    harness.main([flag, f"--tasks={paths[0]}", "--json", "--device=cpu"])
    model, right = nanobst.load(tmp_path / "bst.pt", "cpu"), 0
    for row in rows:
        totals = [
            each.sum() for each in model.score([f" {choice}" for choice in row["choices"]], row["text"])
        ]
        right += totals.index(max(totals)) == row["label"]
    assert json.loads(capsys.readouterr().out)["pick"]["acc,none"] == right / len(rows)
    with pytest.raises(UserError, match="no file missing.yaml"):
        harness.main([flag, "--tasks=missing.yaml"])
