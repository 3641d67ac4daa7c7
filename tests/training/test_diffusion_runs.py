"""Masked diffusion through the scripts."""

import json
import math
import random

import pytest
import torch
from own_models import rows_file
from runs import assert_same_run, column, finish, fit, keys_for, start

import convert
import evaluate
import nanobst
import sample
from nanobst.checkpoint.run_folder import newest_checkpoint
from nanobst.errors import UserError
from nanobst.evaluation import probes
from nanobst.tasks.task import example_prompt

COPY = """
HELD_OUT_ROWS = 48

def example(rng):
    word = "".join(rng.choices("abcdef", k=rng.randint(1, 3)))
    return word.ljust(3, ".") + "".join(rng.choices("xyz", k=rng.randint(0, 2))) + "=", word
"""
UNEVEN = """
HELD_OUT_ROWS = 64

def document(rng):
    return "".join(rng.choices("abcd", k=4)) + "-" * rng.randint(3, 10)

def gap(rng):
    text = document(rng)
    return text[:4], text[4:6], text[6:]
"""
QUICK = dict(model="diffusion", n_embd=32, batch_size=32, optimizer="muon", qk_norm=True, eval_interval=0)


@pytest.fixture(scope="module")
def on_text(tmp_path_factory, stories):
    folder = tmp_path_factory.mktemp("diffusion")
    fit(folder, stories, model="diffusion", print_samples=True)
    return folder


def printed_objects(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_a_run_resumes_exactly(tmp_path, stories, on_text):
    for steps in 4, 10:
        fit(tmp_path, stories, model="diffusion", init_from="resume", max_iters=steps)
    assert_same_run(tmp_path, on_text)


def test_the_bound_is_marked_wherever_it_is_printed(stories, on_text, capsys):
    report = evaluate.main([f"--checkpoint={on_text}", "--max_rows=8"])
    assert report["bounds"] == ["loss", "bits_per_byte"]
    assert report["bits_per_byte"] == pytest.approx(column(on_text, "val_bits_per_byte")[10], abs=1e-5)
    assert capsys.readouterr().out.count("<= ") == 2
    fit(on_text, stories, model="diffusion", init_from="resume", eval_only=True)
    assert printed_objects(capsys)[0]["bounds"] == ["val_loss", "val_bits_per_byte"]


def test_sample_py_writes_fills_in_and_fills_templates_as_the_api_does(on_text, capsys):
    model, own = nanobst.load(on_text), dict(diffusion_order="random", diffusion_passes=2, length=5)
    flags = [f"--out_dir={on_text}", "--json", "--num_samples=1", *(f"--{k}={v}" for k, v in own.items())]
    for asked in ["--start=the"], ["--start=the", "--goal=mat."], ["--template=a___cat___."]:
        sample.main(flags + asked)
    free, toward, filled = printed_objects(capsys)
    assert free["generated"] == model.generate("the", **own)[0].generated
    assert free["generated"] != model.generate("the", length=5)[0].generated
    assert toward["tokens"] == model.generate("the", "mat.", **own)[0].tokens
    assert filled["gaps"] == model.fill("a___cat___.", **own)[0].gaps and list(map(len, filled["gaps"])) == [
        5,
        5,
    ]


def test_an_export_probes_and_fim_are_refused(tmp_path, stories, on_text):
    with pytest.raises(UserError, match="use --to=single"):
        convert.main([str(on_text), "--to=hf", f"--out={tmp_path / 'hf'}"])
    with pytest.raises(UserError, match="no next-token probabilities or states"):
        probes.main([str(on_text), "--out="])
    with pytest.raises(UserError, match="gpt_mode=next_token"):
        fit(tmp_path / "fim", stories, model="diffusion", gpt_mode="fim")


def test_a_gpts_weights_are_a_head_start(tmp_path, stories, on_text):
    fit(tmp_path / "gpt", stories, max_iters=20)
    warm = fit(tmp_path / "warm", stories, model="diffusion", init_from=str(tmp_path / "gpt"), max_iters=0)
    theirs, ours = (newest_checkpoint(tmp_path / name).model for name in ("gpt", "warm"))
    assert all(torch.equal(ours[name], tensor) for name, tensor in theirs.items())
    assert warm["val_loss"] < column(on_text, "val_loss")[0] - 0.1


@pytest.mark.slow
def test_the_canvas_fits_the_longest_answer_of_a_file(tmp_path):
    turns = [("assistant", "ab"), ("user", "a long question"), ("assistant", "c")]
    chats = [[dict(role=r, content=c) for r, c in [("user", str(n)), *turns]] for n in range(40)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    rows = rows_file(tmp_path, longest=5)
    for data, asked, canvas in (rows, 2, 6), (rows, 7, 7), (tmp_path / "chats.jsonl", 0, 3):
        keys = dict(model="diffusion", max_iters=0, block_size=160, file_keys={"diffusion_canvas": asked})
        fit(tmp_path / str(asked), data, **keys)
        assert newest_checkpoint(tmp_path / str(asked)).config.diffusion_canvas == canvas


@pytest.mark.slow
def test_the_bound_of_documents_stays_over_their_entropy_and_their_lengths_are_learned(tmp_path):
    (task := tmp_path / "uneven.py").write_text(UNEVEN)
    keys = dict(max_iters=200, lr_decay_iters=200, eval_iters=0, file_keys={"diffusion_val_masks": 16})
    entropy = math.log(4**4 * 8) / (4 + 6.5 + 1)
    assert entropy < fit(tmp_path / "run", task, **QUICK, **keys)["val_loss"] < 1.3 * entropy
    lengths = [len(sample.generated) for sample in nanobst.load(tmp_path / "run").generate(num_samples=100)]
    assert sum(lengths) / 100 == pytest.approx(10.5, rel=0.2)


@pytest.mark.slow
def test_sampled_answers_are_as_long_as_those_of_the_data(tmp_path):
    rng = random.Random(0)
    answers = ["".join(rng.choices("abcdefgh", k=rng.randint(1, 15))) for _ in range(2000)]
    lines = [json.dumps({"prompt": f"{n}=", "completion": answer}) for n, answer in enumerate(answers)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    fit(tmp_path / "run", data, **QUICK, block_size=24, max_iters=200, lr_decay_iters=200, eval_iters=1)
    lengths = [len(s.generated) for s in nanobst.load(tmp_path / "run").generate("1234=", num_samples=200)]
    assert sum(lengths) / 200 == pytest.approx(8, rel=0.2)


@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_text_after_a_mixture_is_as_long_as_was_asked(tmp_path, stories, is_from_an_earlier_release):
    fit(tmp_path / "run", f"{stories}:1,{rows_file(tmp_path, longest=3)}:1", model="diffusion", eval_iters=1)
    for path in (tmp_path / "run").glob("*.pt") if is_from_an_earlier_release else ():
        saved = torch.load(path) | {"format_version": 1}
        del saved["config"]["file_keys"]["diffusion_mixed"], saved["config"]["file_keys"]["diffusion_row"]
        torch.save(saved, path)
    samples = nanobst.load(tmp_path / "run").generate("the", num_samples=20, max_new_tokens=12)
    assert max(len(sample.tokens) for sample in samples) == 12
    assert all(
        len(sample.generated) == 12 or len(sample.generated) < len(sample.tokens) for sample in samples
    )


@pytest.mark.parametrize("shortest, least", [(0, 4), (2, 0)])
@pytest.mark.slow
def test_a_path_has_a_known_length_only_among_equal_arms(tmp_path, shortest, least):
    keys = dict(stargraph_path_length=4, stargraph_min_path_length=shortest, max_iters=0)
    fit(tmp_path, "stargraph", model="diffusion", **keys)
    model, asked = nanobst.load(tmp_path), []
    model.network.generate_batch = lambda requests: asked.extend(requests) or [[]]
    model.generate(example_prompt(model.config, model.tokenizer, 0))
    assert (asked[0].min_new_tokens, model.network.lay_out(asked[0])[1]) == (least, 4)


@pytest.mark.slow
def test_the_accuracy_is_the_same_in_training_in_evaluate_py_and_through_sample_py(tmp_path, capsys):
    (task := tmp_path / "copy.py").write_text(COPY)
    shape = dict(arch="gpt2", n_embd=32, batch_size=32, max_iters=100, lr_decay_iters=100, optimizer="muon")
    accuracy = fit(tmp_path / "run", task, model="diffusion", eval_interval=0, eval_iters=0, **shape)[
        "val_accuracy"
    ]
    assert 0.1 < accuracy < 1
    scoring, out = [f"--checkpoint={tmp_path / 'run'}", f"--dataset={task}"], tmp_path / "answers.jsonl"
    assert evaluate.main(scoring)["accuracy"] == accuracy
    assert evaluate.main([*scoring, f"--predictions={out}"])["accuracy"] == accuracy
    asked = [json.loads(line) for line in out.read_text().splitlines()]
    (tmp_path / "prompts.txt").write_text("".join(row["prompt"] + "\n" for row in asked))
    capsys.readouterr()
    sample.main([scoring[0], f"--prompts={tmp_path / 'prompts.txt'}", "--temperature=0", "--json"])
    written = [row["generated"] for row in printed_objects(capsys)]
    assert written == [row["generated"] for row in asked]
    assert sum(text == row["expected"] for text, row in zip(written, asked, strict=True)) / 48 == accuracy


@pytest.mark.slow
def test_three_ranks_have_the_curve_of_one_process(tmp_path, stories):
    keys = dict(model="diffusion", batch_size=5, max_iters=4, eval_iters=1)
    cases = {"text": (stories, "fsdp"), "rows": (rows_file(tmp_path, 7), "fsdp"), "ddp": (stories, "ddp")}
    runs = [keys_for(tmp_path / name, data, **keys, parallel=how) for name, (data, how) in cases.items()]
    finish(start("tests/many_runs.py", json.dumps(runs), ranks=3))
    for name, (data, _) in cases.items():
        fit(alone := tmp_path / f"{name} alone", data, **keys)
        for metric in "train_loss", "val_loss", "grad_norm", "flops", *["val_accuracy"] * (name == "rows"):
            assert column(tmp_path / name, metric) == pytest.approx(column(alone, metric), rel=1e-4)
