"""evaluate.py and the probes, as a user runs them. Run under torchrun, this file is the ranks' program."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from plain_sampling import Plain, saved, toy
from runs import finish, fit, start
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

import evaluate
import nanobst
from nanobst.errors import UserError
from nanobst.evaluation import answers, probes, referee
from nanobst.world import World, rendezvous

COPY_TASK = """
from dataclasses import dataclass

@dataclass
class Keys:
    letters: int = 3

def example(rng, keys):
    word = "".join(rng.choices("abcdefgh", k=keys.letters))
    return word + "=", word
"""
CHECKER = "def check(p, answer):\n    return answer == p[-2::-1] or len(p) % 2 == 0 and len(answer) > 1\n"


def rows_file(path, count=11, longest=8):
    draws = random.Random(0)
    words = ["".join(draws.choices("abcd", k=draws.randint(1, longest))) for _ in range(count)]
    rows = [{"prompt": word + "=", "completion": word[::-1]} for word in words]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(answers, "COUNTED_ANSWERS", 1)  # counting FLOPs is slow
    return tmp_path


def score(*argv):
    return evaluate.main(["--device=cpu", *argv])


def predictions(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("keys", [{}, {"use_bst": True}])
@pytest.mark.mostly_slow
def test_a_named_file_is_scored_whole_and_in_order(here, capsys, keys):
    network, tokenizer = toy("abcd=", block_size=24, batch_size=4, **keys)
    flag, rows = saved(here / "m.pt", network, tokenizer), rows_file(here / "test.jsonl")
    (here / "check.py").write_text(CHECKER)
    score(flag, "--dataset=test.jsonl", "--predictions=out.jsonl", "--checker=check.py", "--json")
    report, written, losses = json.loads(capsys.readouterr().out), predictions(), []
    for row, prediction in zip(rows, written, strict=True):
        plain = Plain(network, tokenizer, tokenizer.encode(row["prompt"]), [])
        answer = [*tokenizer.encode(row["completion"]), tokenizer.eos_id]
        losses += [-plain.following(answer[:n])[token].item() for n, token in enumerate(answer)]
        text = tokenizer.decode(plain.greedy(24 - len(row["prompt"]))[0]).removesuffix("<|endoftext|>")
        right = text == row["completion"] or (len(row["prompt"]) % 2 == 0 and len(text) > 1)
        assert prediction == {
            "prompt": row["prompt"],
            "expected": row["completion"],
            "generated": text,
            "right": right,
        }
    assert report["rows"] == 11 and 0 < report["accuracy"] == sum(each["right"] for each in written) / 11
    assert report.get("loss_next_token", report["loss"]) == pytest.approx(np.mean(losses), abs=1e-4)
    assert score(flag, "--dataset=test.jsonl", "--predictions=out.jsonl", "--max_rows=3")["rows"] == 3
    for taken in ("test.jsonl", "m.pt", "."):
        with pytest.raises(UserError, match="not ours to replace"):
            score(flag, "--dataset=test.jsonl", f"--predictions={taken}")


@pytest.mark.slow
def test_only_rotary_models_are_scored_past_their_length(here, capsys):
    rows = rows_file(here / "long.jsonl")
    short, long, learned = (
        score(saved(here / "m.pt", *toy("abcd=", **keys)), "--dataset=long.jsonl")
        for keys in ({"block_size": 10}, {"block_size": 32}, {"block_size": 10, "arch": "gpt2"})
    )
    assert all(short[name] == long[name] for name in long if "per_answer" not in name)  # more room to ramble
    assert capsys.readouterr().err.count("past the 10") == 1
    assert (
        learned["rows"] == len(rows) > sum(len(row["prompt"]) <= 5 for row in rows)
    )  # the others in windows


def test_a_run_on_its_own_text_gets_its_own_figures(here, stories):
    final = fit(here / "run", stories, eval_iters=0, max_iters=2, test_fraction=0.1)
    assert score("--checkpoint=run")["loss"] == pytest.approx(final["val_loss"], abs=1e-5)
    assert score("--checkpoint=run", "--split=test")["loss"] == pytest.approx(final["test_loss"], abs=1e-5)
    assert score("--checkpoint=run", "--split=all")["rows"] > 5 * score("--checkpoint=run")["rows"]
    with pytest.raises(UserError, match="running text"):
        score("--checkpoint=run", "--predictions=out.jsonl")
    with pytest.raises(UserError, match="name the data"):
        score(saved(here / "m.pt", *toy()))


def test_a_task_takes_its_keys_and_is_run_only_if_named(here):
    (here / "copy.py").write_text(COPY_TASK)
    flag = saved(here / "m.pt", *toy("abcdefgh=", dataset=str(here / "copy.py")))
    with pytest.raises(UserError, match="--dataset="):
        score(flag)
    score(flag, "--dataset=copy.py", "--letters=5", "--max_rows=4", "--predictions=out.jsonl")
    assert [len(each["expected"]) for each in predictions()] == [5] * 4


@pytest.mark.slow
def test_star_graphs_of_another_shape(here):
    keys = dict(use_bst=True, max_iters=1, stargraph_path_length=4, stargraph_max_nodes=12)
    fit(here / "run", "stargraph", **keys)
    for length in (3, 5):
        score(
            "--checkpoint=run", f"--stargraph_path_length={length}", "--max_rows=3", "--predictions=out.jsonl"
        )
        assert [each["expected"].count(",") for each in predictions()] == [length - 1] * 3


@pytest.mark.slow
def test_ranks_agree_with_one_process(here, monkeypatch):
    monkeypatch.setattr(referee, "MOST_ROWS_PER_BATCH", 4)
    flag = saved(here / "m.pt", *toy("abcd=", use_bst=True, batch_size=4, tie_embeddings=True))
    rows, model = rows_file(here / "rows.jsonl"), nanobst.load(here / "m.pt", "cpu")
    for row, own in zip(rows, model.generate([row["prompt"] for row in rows], temperature=0), strict=True):
        if own.ending == "eos" and 0 < len(own.generated) < 20:
            row["completion"] = own.generated
    (here / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (here / "check.py").write_text("def check(prompt, answer):\n    return len(answer) > 0\n")
    argv = [
        flag,
        f"--dataset={here / 'rows.jsonl'}",
        f"--checker={here / 'check.py'}",
        "--device=cpu",
        "--json",
    ]
    path = ":".join(str(folder) for folder in Path(__file__).parents[1:3])
    ranks = start(__file__, *argv, f"--predictions={here / 'ranks.jsonl'}", ranks=2, env={"PYTHONPATH": path})
    alone = score(*argv, "--predictions=out.jsonl")
    sharded, exact, costs, command = map(json.loads, finish(ranks)[0].splitlines())
    assert exact == pytest.approx(sum(each["generated"] == each["expected"] for each in predictions()) / 11)
    assert exact > 0 and len(costs) == 2 and costs.items() <= alone.items()
    assert command == pytest.approx(alone, abs=1e-5) and predictions("ranks.jsonl") == predictions()
    assert sharded == [list(each.values()) for each in predictions()]


def on_each_rank(argv):
    """First as a validation during training does it, with FSDP's shards, and then as evaluate.py."""
    referee.MOST_ROWS_PER_BATCH, answers.COUNTED_ANSWERS = 4, 1
    settings = evaluate.Settings(**evaluate.read_overrides(evaluate.Settings, argv))
    torch.distributed.init_process_group("gloo", **rendezvous())
    world = World.of_process_group(torch.device("cpu"))
    model, tokenizer, split, _ = evaluate.load_with_data(settings.checkpoint, settings, world.device)
    for module in [*model.blocks(), model]:
        fully_shard(module)
    register_fsdp_forward_method(model, "measure")
    asked = model, split, np.arange(split.size), tokenizer, torch.float32, world, "val", lambda: False
    checked = referee.score_rows(*asked)
    costs = referee.last_scores(model, split, [], tokenizer)
    split.check = referee.model_from_weights = None  # an exact match needs no whole copy
    exact = referee.score_rows(*asked)
    if world.rank == 0:
        print(json.dumps(checked.predictions), exact.metrics["accuracy"], json.dumps(costs), sep="\n")
    world.leave()
    evaluate.main(argv)


def test_a_probe_finds_what_is_there_and_nothing_else():
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(1500, 8, generator=generator)
    parts, noise = torch.tensor(probes.PARTS).repeat(150), torch.rand(1500, generator=generator)
    found = probes.fit_and_test(5 + 0.01 * states, 10 * states[:, :3].argmax(dim=1), parts, 0)
    assert found.accuracy > 0.95 and found.majority < 0.45 and found.tested == 300
    blind = probes.fit_and_test(states, (noise < 0.7).long(), parts, 0)
    assert blind.majority == pytest.approx((noise < 0.7)[parts == probes.TESTING].float().mean().item())
    assert blind.accuracy == pytest.approx(blind.majority, abs=0.05)


def test_probes_of_a_cycle_see_ahead_within_a_document(here, capsys):
    draws = random.Random(0)
    documents = [("abcde" * 3)[draws.randrange(5) :][: draws.randint(6, 10)] for _ in range(300)]
    (here / "cycles.txt").write_text("<|endoftext|>".join(documents))
    for name, keys in [("gpt.pt", {}), ("$bst$.pt", {"use_bst": True})]:
        saved(here / name, *toy("abcde", **keys))
    argv = ["--dataset=cycles.txt", "--ahead=2,12", "--layers=0", "--device=cpu", "--out=p.svg"]
    pytest.importorskip("matplotlib")
    rows = probes.main(["gpt.pt", "$bst$.pt", *argv])
    out, err = capsys.readouterr()
    assert [(row["run"], row["ahead"]) for row in rows] == [("gpt.pt", 2), ("$bst$.pt", 2)]
    assert all(row["accuracy"] > 0.7 and row["majority"] < 0.25 for row in rows)
    assert err.count("not probed 12 ahead") == 2 and f"{rows[0]['accuracy']:.3f}" in out
    assert "$bst$.pt, layer 0" in (here / "p.svg").read_text()


def test_a_probe_of_prompts_reads_their_last_token_alone(here):
    rows, flag = rows_file(here / "rows.jsonl", 30), saved(here / "m.pt", *toy("abcd="))
    options = probes.Options(dataset="rows.jsonl")
    network, _, split, _ = evaluate.load_with_data(flag.partition("=")[2], options, torch.device("cpu"))
    states, targets, _ = probes.collect(network, split, 2, [1, 3], True, 100)
    model = nanobst.load("m.pt", "cpu")
    for row in rows:
        state = model.belief_states(row["prompt"]).forward[-1]
        answer = [*model.tokenizer.encode(row["completion"]), model.tokenizer.eos_id, -1]
        assert targets[(states - state).norm(dim=1).argmin()].tolist() == [answer[0], answer[2]]
    assert len(states) == 30


if __name__ == "__main__":
    on_each_rank(sys.argv[1:])
