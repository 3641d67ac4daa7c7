"""Whole runs of the lean BST: resuming, a frozen GPT that learns to fill in, and the evaluation."""

import pytest
import torch
from plain_sampling import Plain
from runs import assert_same_run, fit
from small_models import LEAN
from tiny_pretrained import pretrained

import convert
import evaluate_fill_in
import nanobst
from benchmarks import fill_in
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.overrides import read_overrides

SIZES = ["--start_tokens=4", "--middle_tokens=5", "--ending_tokens=3", "--documents=3", "--samples=3"]


@pytest.fixture(scope="module")
def lean(tmp_path_factory, stories):
    folder = tmp_path_factory.mktemp("lean")
    fit(folder, stories, **LEAN)
    return folder


@pytest.mark.slow
def test_it_resumes_bit_for_bit(tmp_path, stories, lean):
    fit(tmp_path, stories, **LEAN, max_iters=4)
    fit(tmp_path, stories, init_from="resume")
    assert_same_run(tmp_path, lean)


def test_a_frozen_gpt_writes_as_before_and_learns_to_read_a_goal(tmp_path, stories):
    shipped = read_overrides(Config, ["config/fill_in_pretrained.py"])
    keys = {name: value for name, value in shipped.items() if name.startswith(("bst_", "use_bst", "freeze"))}
    gpt_loss = fit(tmp_path / "gpt", stories)["val_loss"]
    metrics = fit(tmp_path / "bst", stories, **keys, init_from=str(tmp_path / "gpt"))
    gpt, bst = (nanobst.load(tmp_path / name) for name in ("gpt", "bst"))
    assert metrics["val_loss_next_token"] == pytest.approx(gpt_loss, abs=1e-6)
    assert len(bst.network.backward_encoder.blocks) == 1
    plain, toward = bst.score("cat sat", start="the ", goal=["", " on"])
    torch.testing.assert_close(plain, gpt.score("cat sat", start="the "))
    assert not torch.allclose(plain, toward)
    assert bst.generate("the", max_new_tokens=9)[0].tokens == gpt.generate("the", max_new_tokens=9)[0].tokens
    with pytest.raises(UserError, match="only 2 blocks"):
        fit(tmp_path / "deep", stories, **keys | {"bst_backward_layers": 3}, init_from=str(tmp_path / "gpt"))


def test_the_losses_with_a_length_equal_the_plain_version(lean):
    report, model = evaluate_fill_in.main([f"--checkpoint={lean}", *SIZES, "--length=2"]), nanobst.load(lean)
    plain, losses = Plain(model.network, model.tokenizer, [], []), []
    plain.opening = []  # a start is cut from inside its document
    for sample in report["samples"]:
        start, middle, ending = (
            model.tokenizer.encode(sample[part]) for part in ("start", "middle", "ending")
        )
        losses.append([-plain.between(start + middle[:k], ending, False, 6 - k)[middle[k]] for k in range(5)])
    assert report["middle_loss_with_length"] == pytest.approx(torch.tensor(losses).mean().item(), abs=1e-4)
    assert report["last_tokens_loss_with_length"] == pytest.approx(
        torch.tensor(losses)[:, 1:].mean().item(), abs=1e-4
    )
    assert (
        report["generated_tokens"],
        report["middle_loss_with_length"] != report["middle_loss_with_goal"],
    ) == (2, True)


@pytest.mark.parametrize(
    "flags, parts",
    [
        (["--sentences"], [" a mat.", " the cat.", " cat sat."]),
        (["--sentences", "--open_goal"], [" a dog.", " a mat.", " the cat."]),
        (["--open_goal"], ["g. a", " mat.", " th"]),
    ],
)
def test_where_the_evaluation_cuts_a_document(tmp_path, lean, flags, parts):
    path = tmp_path / "sentences.txt"
    path.write_text(
        "".join(f"{n:08b}. a dog. a mat. the cat. cat sat.<|endoftext|>" for n in range(99))
        .replace("0", "o")
        .replace("1", "n")
    )
    report = evaluate_fill_in.main(
        [f"--checkpoint={lean}", f"--dataset={path}", *SIZES, "--max_new_tokens=1", *flags]
    )
    assert [report["samples"][0][part] for part in ("start", "middle", "ending")] == parts


@pytest.mark.parametrize("to", ["hf", "llama2c"])
def test_no_export_drops_the_token_shift(tmp_path, stories, to):
    fit(tmp_path / "run", stories, token_shift=True, max_iters=1)
    with pytest.raises(UserError, match="token_shift"):
        convert.main([str(tmp_path / "run"), f"--to={to}", f"--out={tmp_path / 'exported'}"])


def test_each_variant_of_the_table_is_a_valid_config():
    shipped = read_overrides(Config, ["config/fill_in_cpu.py"])
    configs = {name: Config(**shipped | keys) for name, keys in fill_in.VARIANTS.items()}
    assert len({repr(config) for config in configs.values()}) == len(configs)
    assert configs["full"].bst_told_gaps and configs["full"].bst_whole_edge_pairs


def test_a_pretrained_model_gets_the_same_gaps_as_a_run_that_starts_from_it(
    tmp_path, tmp_path_factory, stories
):
    base = f"hf:{pretrained(tmp_path_factory, 'qwen2.5')}"
    fit(tmp_path, stories, init_from=base, max_iters=1)
    flags = [f"--dataset={stories}", "--length=5", "--join_tries=2", f"--judge={base}", *SIZES]
    before, after = (evaluate_fill_in.main([f"--checkpoint={source}", *flags]) for source in (base, tmp_path))
    assert [each["middle"] for each in before["samples"]] == [each["middle"] for each in after["samples"]]
    assert before["text_loss_with_true"] == after["text_loss_with_true"] and 0 <= before["overlap"] < 1
