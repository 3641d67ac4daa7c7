"""sample.py and evaluate_fill_in.py, as a user runs them."""

import io
import json
import os
import random
import sys
from dataclasses import replace

import pytest
import torch
from plain_sampling import Plain, saved, toy

import evaluate_fill_in
import sample
from nanobst.config import Config
from nanobst.data.datasets import load_dataset
from nanobst.errors import UserError
from nanobst.models import build_model
from nanobst.sampling import generation, prompts

CHARS = "\n +=0123456789abcdefgh\xe9"
SEPARATOR = "\n---------------\n"


@pytest.fixture
def bst(tmp_path):
    return saved(tmp_path / "bst.pt", *toy(CHARS, use_bst=True))


@pytest.fixture
def gpt(tmp_path):
    return saved(tmp_path / "gpt.pt", *toy(CHARS, eos=False, document_mask=False))


@pytest.fixture
def run(capsys):
    def run(*argv):
        sample.main(["--device=cpu", "--max_new_tokens=6", *argv])
        out = capsys.readouterr().out
        return [json.loads(line) for line in out.splitlines()] if "--json" in argv else out

    return run


class Console(io.TextIOWrapper):
    def __init__(self, encoding, terminal):
        super().__init__(io.BytesIO(), encoding=encoding)
        self.isatty = lambda: terminal

    def shown(self):
        return self.buffer.getvalue().decode(self.encoding)


@pytest.mark.parametrize("mode", ["AR", "reverse_AR", "goal_cond_plan"])
def test_text_and_json_agree(run, bst, mode):
    argv = (
        bst,
        "--start=1+1=",
        "--goal=123",
        f"--sampling_mode={mode}",
        "--num_samples=3",
        "--rollout_count=5",
    )
    samples, (_, tokenizer) = run(*argv, "--json"), toy(CHARS)
    names = ["prompt", "goal", "tokens", "generated", "score", *["reaches_goal"] * mode.endswith("AR")]
    assert [list(one) for one in samples] == [names] * 3
    for one in samples:
        assert one["generated"] == tokenizer.decode(one["tokens"]).replace("<|endoftext|>", "")
    assert run(*argv) == "".join(f"1+1={one['generated']}123{SEPARATOR}" for one in samples)


def test_defaults_suit_the_model(run, bst, gpt, tmp_path):
    assert [one["prompt"] for one in run(gpt, "--json")] == ["\n"] * 10
    assert [one["prompt"] for one in run(gpt, "--json", "--start=", "--temperature=0")] == [""]
    assert [one["prompt"] for one in run(bst, "--json", "--sampling_mode=beam")] == [""]
    endless = saved(tmp_path / "endless.pt", *toy(CHARS, documents=False, use_bst=True))
    assert run(endless, "--json", "--sampling_mode=reverse_AR")[0]["goal"] == "\n"


def test_with_no_argument_out_comes_before_the_newest_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="no run here"):
        sample.main([])
    for age, (folder, chosen) in enumerate([("b", "b"), ("a", "b"), ("out", "out")]):
        path = tmp_path / folder / "ckpt_iter_1_loss_1.0000.pt"
        saved(path, *toy())
        os.utime(path, (100 - age, 100 - age))
        sample.main(["--max_new_tokens=1"])
        assert capsys.readouterr().err == f"sampling from {chosen}\n"


@pytest.mark.parametrize(
    "argv, message",
    [
        (
            ["--goal=a", "--sampling_mode=beam"],
            "needs a BST or a GPT trained with gpt_mode=fim; this GPT can use AR",
        ),
        (["--sampling_mode=goal_cond_plan"], "this GPT can use AR or beam"),
        (["--start=xaz"], "'x' 'z'"),
        (["--top_p=1.5"], "top_p"),
        (["--temperature=-1"], "temperature"),
        (["--init_from=gpt2"], "give one of them"),
        (["--start=FILE:missing.txt"], "missing.txt"),
    ],
)
def test_refusals(run, gpt, argv, message, capsys):
    with pytest.raises(UserError, match=message):
        run(gpt, *argv)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_prompt_file_as_editors_save_it(run, bst, tmp_path, encoding):
    (tmp_path / "p.txt").write_bytes("caf\xe9\r\nab".encode(encoding))
    from_file = run(bst, f"--start=FILE:{tmp_path / 'p.txt'}", f"--goal=FILE:{tmp_path / 'p.txt'}")
    assert from_file == run(bst, "--start=caf\xe9\nab", "--goal=caf\xe9\nab")


@pytest.mark.parametrize(
    "data, message",
    [(b"caf\xe9", "UTF-8"), (b"\1\0\0\0", "not text"), (b"a" * (prompts.MAX_PROMPT_CHARS + 1), "too long")],
    ids=["latin-1", "binary", "huge"],
)
def test_files_that_are_no_prompt(tmp_path, data, message):
    (tmp_path / "p.txt").write_bytes(data)
    with pytest.raises(UserError, match=message):
        prompts.read_text_argument(f"FILE:{tmp_path / 'p.txt'}")


def test_a_terminal_gets_styles_and_an_ascii_console_gets_escapes(bst, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    for console, expected in [
        (Console("utf-8", True), "\x1b[1m\xe9\x1b[0m\x1b[36mb\x1b[0m"),
        (Console("ascii", False), "\\xe9b"),
    ]:
        monkeypatch.setattr(sys, "stdout", console)
        sample.main([bst, "--start=\xe9", "--goal=b", "--max_new_tokens=0", "--num_samples=1"])
        assert console.shown() == expected + SEPARATOR


def test_a_search_shows_progress_on_stderr(bst, monkeypatch, capsys):
    monkeypatch.setattr(generation, "PROGRESS_AFTER_SECONDS", 0)
    sample.main([bst, "--sampling_mode=goal_cond_plan", "--rollout_count=9", "--max_new_tokens=3"])
    out, err = capsys.readouterr()
    assert "/9" in err and "rollouts" not in out


def test_interactive_mode_outlives_mistakes(run, bst, monkeypatch, capsys):
    lines = ["ab", "xyz", "--goal='c d' --temperature=0", "--nonsense=1", "--goal='", "--seed=1 a.py", "ab"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    sample.main([bst, "--interactive", "--json", "--max_new_tokens=6"])
    out, err = capsys.readouterr()
    first, second = map(json.loads, out.splitlines())
    assert [first] == run(bst, "--json", "--start=ab", "--num_samples=1")
    assert [second] == run(bst, "--json", "--start=ab", "--goal=c d", "--temperature=0")
    assert err.count("error: ") == 4


def test_half_precision_is_close(run, bst):
    [plain] = run(bst, "--json", "--temperature=0", "--max_new_tokens=1")
    [half] = run(bst, "--json", "--temperature=0", "--max_new_tokens=1", "--dtype=bfloat16")
    assert half["score"] == pytest.approx(plain["score"], abs=0.2) and half["score"] != plain["score"]


@pytest.fixture
def stories(tmp_path, monkeypatch):
    """A config for a file of random documents, and those documents."""
    monkeypatch.chdir(tmp_path)
    draws = random.Random(0)
    documents = ["".join(draws.choices("abcdefgh", k=draws.randint(5, 40))) for _ in range(300)]
    (tmp_path / "stories.txt").write_text("<|endoftext|>".join(documents))
    shape = dict(n_layer=1, n_head=2, n_embd=16, block_size=24, init_std=0.3)
    return Config(dataset=str(tmp_path / "stories.txt"), tokenizer="char", **shape), documents


def untrained(config, **keys):
    tokenizer = load_dataset(replace(config, **keys)).tokenizer
    tokenizer = tokenizer.with_fim() if keys.get("gpt_mode") == "fim" else tokenizer
    config = replace(config, vocab_size=tokenizer.vocab_size, eos_id=tokenizer.eos_id, **keys)
    return build_model(config).eval(), tokenizer


SIZES = ["--start_tokens=4", "--middle_tokens=5", "--ending_tokens=3", "--last_tokens=2", "--documents=4"]
SIZES += ["--max_new_tokens=6", "--rollout_count=3", "--device=cpu"]


def test_gaps_end_held_out_documents_whatever_the_block_size(stories):
    config, documents = stories
    datasets = [load_dataset(replace(config, block_size=size)) for size in (8, 24)]
    settings = evaluate_fill_in.Settings(start_tokens=4, middle_tokens=5, ending_tokens=3, documents=10)
    short, long = (evaluate_fill_in.held_out_gaps(data.val, data.tokenizer, settings) for data in datasets)
    assert short == long and len(short) == 10
    for gap in short:
        text = datasets[0].tokenizer.decode(gap.start + gap.middle + gap.ending)
        assert list(map(len, gap)) == [4, 5, 3] and any(document.endswith(text) for document in documents)


@pytest.mark.parametrize("keys, mode", [({"use_bst": True}, "goal_cond_plan"), ({"gpt_mode": "fim"}, "AR")])
def test_the_evaluation_equals_plain_sums(stories, tmp_path, capsys, keys, mode):
    config, _ = stories
    (network, tokenizer), judge = untrained(config, **keys), untrained(config, tokenizer="byte", seed=1)
    saved(tmp_path / "judge.pt", *judge)
    argv = [saved(tmp_path / "m.pt", network, tokenizer), "--judge=judge.pt", f"--sampling_mode={mode}"]
    evaluate_fill_in.main([*argv, *SIZES, "--samples=4", "--json"])
    report = json.loads(capsys.readouterr().out)

    def losses(model, left, text, right):
        plain = Plain(*model, [], [])
        plain.opening = []  # a start is cut from inside its document
        left, text, right = (model[1].encode(part) for part in (left, text, right))
        return [-plain.between(left + text[:k], right, False)[token].item() for k, token in enumerate(text)]

    def mean(rows, last=0):
        return pytest.approx(torch.tensor(rows)[:, -last:].mean().item(), abs=1e-4)

    samples = report["samples"]
    given = [losses((network, tokenizer), s["start"], s["middle"], s["ending"]) for s in samples]
    blind = [losses((network, tokenizer), s["start"], s["middle"], "") for s in samples]
    judged = [losses(judge, s["start"] + s["generated"], s["ending"], "") for s in samples]
    assert report["middle_loss_with_goal"] == mean(given) and report["middle_loss_without_goal"] == mean(
        blind
    )
    assert report["last_tokens_loss_with_goal"] == mean(given, 2)
    assert report["last_tokens_loss_without_goal"] == mean(blind, 2)
    assert report["ending_loss_after_generated"] == mean(judged)
    assert report["stop_rate"] == sum(len(s["generated"]) < 6 for s in samples) / 4


def test_the_evaluation_takes_a_plain_gpt_and_reverse_modes(stories, tmp_path, capsys):
    config, _ = stories
    gpt = saved(tmp_path / "gpt.pt", *untrained(config))
    report = evaluate_fill_in.main([gpt, *SIZES, "--samples=1"])
    out = capsys.readouterr().out
    assert "middle_loss_with_goal" not in report and "middle_loss_without_goal" in out
    assert out.startswith("{start}[{generated}".format(**report["samples"][0]))
    bst = saved(tmp_path / "bst.pt", *untrained(config, use_bst=True))
    reverse, forward = (
        evaluate_fill_in.main([bst, *SIZES, f"--sampling_mode={m}"]) for m in ("reverse_AR", "AR")
    )
    assert (
        set(reverse) == set(forward) and reverse["middle_loss_with_goal"] != forward["middle_loss_with_goal"]
    )
    with pytest.raises(UserError, match="no held-out document"):
        evaluate_fill_in.main([gpt])
