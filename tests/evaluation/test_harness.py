"""The real lm-evaluation-harness must score a model through our adapter as it does through its own."""

import json
import random
from dataclasses import replace

import pytest
import torch
from plain_sampling import saved, toy
from tiny_checkpoints import TEXT
from tiny_pretrained import FAMILIES, pretrained

import nanobst
from nanobst.api import Model, open_source
from nanobst.checkpoint.format import Checkpoint
from nanobst.errors import UserError
from nanobst.evaluation import harness
from nanobst.evaluation.harness_adapter import for_harness
from nanobst.interop.export_hf import write_hf

lm_eval = pytest.importorskip("lm_eval")
Instance = pytest.importorskip("lm_eval.api.instance").Instance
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


def both(tmp_path_factory, family, chat=False):
    """Our model, its adapter, and the harness's own class on the same folder. Both have a context of 24."""
    folder = pretrained(tmp_path_factory, family)
    theirs = pytest.importorskip("lm_eval.models.huggingface").HFLM(
        str(folder), device="cpu", dtype="float32", max_length=24
    )
    checkpoint = open_source(folder)
    checkpoint.config = replace(checkpoint.config, block_size=24, pretrained_block_size=24)
    model = nanobst.load(checkpoint, "cpu")
    return model, for_harness(model, chat), theirs


def asking(*requests):
    return [Instance("any", {}, arguments, 0) for arguments in requests]


@pytest.mark.parametrize("family", ["qwen2.5", "llama2", "llama3.2"])
@pytest.mark.mostly_slow(3)
def test_any_cut_of_a_text_scores_as_in_the_harness_or_else_as_in_score(tmp_path_factory, family):
    (model, ours, theirs), draws, pairs = both(tmp_path_factory, family), random.Random(0), []
    for _ in range(80):
        words = [
            draws.choice(["the", "cat", "at", *TEXT.split()[:6]]) for _ in range(draws.choice([1, 2, 3, 30]))
        ]
        text = draws.choice(["", "", " ", "\n"]) + " ".join(words)
        cut = draws.choice([draws.randrange(len(text)), len(text) - 1])
        pairs.append((text[:cut], text[cut:]))
    unanswered = 0
    for (start, text), (total, greedy) in zip(pairs, ours.loglikelihood(asking(*pairs)), strict=True):
        try:
            [(expected, is_greedy)] = theirs.loglikelihood(asking((start, text)), disable_tqdm=True)
        except AssertionError:  # a side has no token, or the text outgrows the context
            expected, is_greedy, unanswered = model.score(text, start).sum().item(), greedy, unanswered + 1
        assert total == pytest.approx(expected, abs=2e-3) and total < 0 and greedy == is_greedy, (start, text)
    assert 10 < unanswered < 60


@pytest.mark.parametrize("family", FAMILIES[::-1])
@pytest.mark.mostly_slow(4)
def test_a_chat_and_a_begun_answer_get_the_harnesss_text_ids_and_answer(tmp_path_factory, family):
    _, ours, theirs = both(tmp_path_factory, family, chat=True)
    asked = [{"role": "system", "content": "Count."}, {"role": "user", "content": "2+2?<|endoftext|>"}]
    for begun in [], *([{"role": "assistant", "content": text}] for text in ("It is", " It is ", "")):
        text = theirs.apply_chat_template(asked + begun, not begun)
        assert ours.apply_chat_template(asked + begun, not begun) == text
        assert ours.tok_encode(text) == theirs.tok_encode(text)
    assert ours.prefix_token_id == theirs.prefix_token_id


def test_a_template_that_takes_no_system_turn_is_asked_without_one(capsys):
    network, tokenizer = toy(CHARS)
    template = (
        "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' else m.content }}{% endfor %}"
    )
    ours = for_harness(Model(network, tokenizer.with_conventions(chat_template=template)), chat=True)
    assert (
        ours.apply_chat_template([{"role": "system", "content": "a"}, {"role": "user", "content": "b"}])
        == "b"
    )
    assert "left out" in capsys.readouterr().err


@pytest.mark.slow
def test_answers_are_spelt_as_in_the_harness_without_special_tokens(tmp_path_factory):
    model, ours, theirs = both(tmp_path_factory, "qwen2.5")
    prompts, keys = [TEXT[n : n + 9] for n in range(12)], {"until": [], "max_gen_toks": 8}
    written = [sample.tokens[2] for sample in model.generate(prompts, temperature=0, length=8)]
    special = model.tokenizer.encode("<|im_start|>")[0]
    with torch.no_grad():
        for head in model.network.lm_head, theirs.model.lm_head:
            head.weight[model.tokenizer.vocab_size :] = 0  # padding, which only the harness would write
            head.weight[special] = 1.01 * head.weight[written[0]]
    assert any(
        special in sample.tokens for sample in model.generate(prompts, temperature=0, max_new_tokens=8)
    )
    requests = asking(*((prompt, keys) for prompt in prompts))
    assert ours.generate_until(requests) == theirs.generate_until(requests)


def test_generation_settings_are_followed_or_refused(capsys):
    ours = for_harness(Model(*toy(CHARS, init_std=0.02)))

    def answers(**keys):
        return ours.generate_until(asking(*((start, {"max_gen_toks": 20} | keys) for start in "abcdef")))

    drawn = answers(do_sample=True, temperature=99.0, min_new_tokens=20)
    assert {len(text) for text in drawn} == {20} and len({text[:4] for text in drawn}) == 6
    assert answers(do_sample=True, top_k=1) == answers(do_sample=True, top_p=0.01) == answers()
    assert not capsys.readouterr().err
    assert answers(repetition_penalty=1.0, num_beams=1) == answers()
    with pytest.raises(UserError, match=r"asks for num_beams=4, repetition_penalty=2\.0, which"):
        answers(repetition_penalty=2.0, num_beams=4)


@pytest.mark.slow
def test_a_task_that_runs_code_is_refused_in_one_line(tasks, tmp_path, monkeypatch):
    flag = saved(tmp_path / "gpt.pt", *toy(CHARS))
    task = json.loads((tmp_path / "write.yaml").read_text()) | {"unsafe_code": True, "tag": "programs"}
    (tmp_path / "write.yaml").write_text(json.dumps(task))
    with pytest.raises(UserError, match="^write would run code"):
        harness.main([flag, f"--tasks={tmp_path / 'write.yaml'}", "--device=cpu"])

    (tmp_path / "all.yaml").write_text(json.dumps({"group": "all", "task": ["pick", {"task": "write"}]}))
    manager = lm_eval.tasks.TaskManager(include_path=tmp_path, include_defaults=False)
    monkeypatch.setattr(lm_eval.tasks, "TaskManager", lambda **_: manager)  # its own take long to list
    assert harness.find_tasks(harness.Options(tasks=("pick",)))[0] == ["pick"]
    for name in "write", "programs", "all":
        with pytest.raises(UserError, match=f"^{name} would run code"):
            harness.find_tasks(harness.Options(tasks=(name,)))


def test_a_question_with_a_token_across_the_join_has_all_its_choices_cut_alike(tmp_path_factory, capsys):
    model, ours, theirs = both(tmp_path_factory, "llama2")
    pairs = [("the c", "at"), ("the c", "at mat"), ("the c", "at mat"), ("the c", "ot")]
    requests = [
        Instance("loglikelihood", {}, pair, n % 2, ("task", n // 2, 1)) for n, pair in enumerate(pairs)
    ]
    expected = [model.score(text, start).sum().item() for start, text in pairs[:2]]
    expected += [total for total, _ in theirs.loglikelihood(requests[2:])]
    assert [total for total, _ in ours.loglikelihood(requests)] == pytest.approx(expected, abs=2e-3)
    assert abs(expected[1] - expected[2]) > 0.5 and "could not score 1 of" in capsys.readouterr().err
