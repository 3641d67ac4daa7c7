"""Prompt/answer rows, star graphs and fill in the middle."""

import itertools
import re

import numpy as np
import pytest
import torch
from data_helpers import all_rows, json_lines, load, marked, own_cache, refusal, write  # noqa: F401

from data.reverse.prepare import main as write_reverse_task
from data.stargraph.prepare import main as write_graphs
from nanobst.tokenizer.kinds import EOS, load_tokenizer


def lines(data, batch):
    return [data.tokenizer.decode(row).removesuffix(EOS) for row in batch.tokens]


def edges(line):
    return frozenset(line.partition("/")[0].split("|"))


def test_only_the_answer_and_its_eos_are_scored(tmp_path):
    pairs = [("ab=", "ba"), ("", "x"), ("abcd=", ""), ("a=", "long")]
    path = write(tmp_path / "a.jsonl", json_lines({"in": p, "out": a + EOS} for p, a in pairs))
    data = load(path, val_dataset=path, text_field="in,out")
    batch = all_rows(data.train)
    assert batch.tokens.shape == (4, 8) and torch.equal(batch.scored, batch.graded)
    for (prompt, answer), row, scored in zip(pairs, batch.tokens, batch.scored, strict=True):
        assert data.tokenizer.decode(row) == EOS + prompt + answer + EOS * (7 - len(prompt + answer))
        assert data.tokenizer.decode(row[1:][scored]) == answer + EOS
    assert data.defaults == {"bst_pairs_per_token": 0} and data.tokenizer.prompt_prefix == [
        data.tokenizer.eos_id
    ]
    assert "has prompts" in refusal(path, text_field="in,out", gpt_mode="fim")


def test_held_out_prompts_are_never_trained_on_and_long_rows_are_counted(capsys):
    write_reverse_task(["--rows=3000", "--longest=4", "--out=task"])
    data = load("task/rows.jsonl", block_size=10, test_fraction=0.1)
    train, val, test = (lines(data, all_rows(split)) for split in (data.train, data.val, data.test))
    assert len(train + val + test) == 3000 > len({*train, *val, *test})
    assert not set(train) & {*val, *test} and not set(val) & set(test) and 270 < len(val) < 330
    shorter = load("task/rows.jsonl", block_size=8, test_fraction=0.1)
    left_out = len(train) - shorter.train.size
    assert f"{left_out:,} of the {len(train):,} train rows" in capsys.readouterr().err and left_out > 1000
    assert "raise it to 10" in refusal("task", block_size=4)


@pytest.mark.parametrize(
    "degree, length, block_size, equals", [(2, 5, 33, 26), (2, 10, 68, 56), (5, 5, 69, 62)]
)
def test_generated_graphs_are_stars_and_files_give_the_same_batches(
    degree, length, block_size, equals, tmp_path
):
    data = load("stargraph", stargraph_degree=degree, stargraph_path_length=length)
    assert data.required == {"block_size": block_size, "context_length": equals} and data.train.endless
    batch = data.train.training_rows(3, np.arange(50))
    for line in lines(data, batch):
        start, goal, *path = re.split("[,=]", line.partition("/")[2])
        inner, outer = zip(*(edge.split(",") for edge in edges(line)), strict=True)
        assert len({start, *outer}) == degree * (length - 1) + 1 and inner.count(start) == degree
        assert (path[0], path[-1], len(path)) == (start, goal, length) and goal not in inner
        assert {f"{a},{b}" for a, b in zip(path, path[1:], strict=False)} <= edges(line)
    assert batch.scored[0].nonzero().flatten().tolist() == list(range(equals, block_size - 1))
    assert batch.graded[0].nonzero().flatten().tolist() == list(range(equals, block_size - 2))
    assert torch.equal(data.train.training_rows(3, np.array([7, 2])).tokens, batch.tokens[[7, 2]])

    path = write(tmp_path / "graphs.txt", "\r\n".join(lines(data, batch)))
    from_file = load(path, val_dataset=path)
    assert (from_file.required, from_file.defaults) == (data.required, data.defaults)
    assert all(map(torch.equal, vars(all_rows(from_file.train)).values(), vars(batch).values()))


def test_the_order_of_edges_does_not_give_the_path_away():
    tokens = load("stargraph").train.training_rows(0, np.arange(8000)).tokens
    places = (tokens[:, 1:24:3] == tokens[:, 28:29]).int().argmax(dim=1)  # of the path's first edge
    assert (places.bincount() - 1000).abs().max() < 120
    assert (tokens[:, 25].bincount() - 160).abs().max() < 60


@pytest.mark.parametrize("degree, length, labels", [(1, 2, 2), (2, 2, 3), (2, 3, 5)])
def test_no_validation_graph_is_trained_on_even_with_few_labels(degree, length, labels):
    keys = dict(stargraph_degree=degree, stargraph_path_length=length, stargraph_max_nodes=labels)
    data = load("stargraph", test_fraction=0.1 * (labels > 2), **keys)
    batches = [data.train.training_rows(9, np.arange(4000))]
    batches += [split.rows(np.arange(500)) for split in (data.val, data.test) if split]
    graphs = [set(map(edges, lines(data, batch))) for batch in batches]
    assert sum(map(len, graphs)) == len(set.union(*graphs))
    other_seed = load("stargraph", seed=1, test_fraction=0.1 * (labels > 2), **keys)
    assert torch.equal(other_seed.val.rows(np.arange(500)).tokens, batches[1].tokens)


def test_a_curriculum_grows_to_the_full_graphs_and_leaves_validation_alone():
    plain, data = (load("stargraph", stargraph_degree=5, stargraph_curriculum=n) for n in (0, 900))
    arms, top_label = [], []
    for line in lines(data, data.train.training_rows(0, np.arange(1000))):
        shown = [edge.split(",") for edge in edges(line) if "$" not in edge]
        start, goal, *path = re.split("[,=]", line.partition("/")[2])
        arms.append([inner for inner, _ in shown].count(start))
        top_label.append(max(int(label) for edge in shown for label in edge))
        assert len({start, *(outer for _, outer in shown)}) == 4 * arms[-1] + 1 and path[-1] == goal
        assert all([a, b] in shown for a, b in zip(path, path[1:], strict=False))
    assert arms == sorted(arms) and set(arms) == {2, 3, 4, 5}
    assert (max(arms[:300]), max(top_label[:300]), max(top_label)) == (2, 11, 49)
    later = np.arange(900, 950)
    assert torch.equal(*(d.train.training_rows(0, later).tokens for d in (plain, data)))
    assert torch.equal(*(d.val.rows(later).tokens for d in (plain, data)))


def test_a_path_curriculum_moves_the_goal_out_along_its_arm():
    plain, data = (load("stargraph", stargraph_path_length=6, stargraph_path_curriculum=n) for n in (0, 300))
    whole, early = (each.train.training_rows(0, np.arange(400)) for each in (plain, data))
    lengths = []
    for full, line in zip(lines(plain, whole), lines(data, early), strict=True):
        start, goal, *path = re.split("[,=]", line.partition("/")[2].replace(EOS, ""))
        lengths.append(len(path))
        assert edges(line) == edges(full) and [start, goal] == [path[0], path[-1]]
        assert path == full.partition("=")[2].split(",")[: len(path)]
    assert early.graded.sum(dim=1).tolist() == lengths == (early.scored.sum(dim=1) - 1).tolist()
    assert [set(lengths[n : n + 100]) for n in (0, 100, 200, 300)] == [{3, 4}, {4, 5}, {5, 6}, {6}]
    assert "drop one" in refusal("stargraph", stargraph_path_curriculum=9, stargraph_fixed_graphs=9)


@pytest.mark.parametrize("curriculum", [0, 200])
def test_unequal_arms_are_stars_whose_answers_must_stop_by_themselves(curriculum):
    keys = dict(stargraph_degree=3, stargraph_path_length=6, stargraph_min_path_length=3)
    data, arms = load("stargraph", stargraph_path_curriculum=curriculum, **keys), []
    batch = data.train.training_rows(0, np.arange(400))
    for line, scored in zip(lines(data, batch), batch.scored, strict=True):
        start, goal, *path = re.split("[,=]", line.partition("/")[2].replace(EOS, ""))
        shown = [edge.split(",") for edge in edges(line) - {"$$"}]
        walks = [[a, b] for a, b in shown if a == start]
        for walk in walks:
            while onward := [b for a, b in shown if a == walk[-1]]:
                walk += onward
        assert len({start, *(b for _, b in shown)}) == len(shown) + 1 == sum(map(len, walks)) - 2
        assert path in [walk[: len(path) if curriculum else None] for walk in walks]
        assert path[-1] == goal and scored.sum() == len(path) + 1
        arms.append(tuple(sorted(map(len, walks))))
    assert set(arms) == set(itertools.combinations_with_replacement(range(3, 7), 3))
    held_out = data.val.rows(np.arange(50))
    assert torch.equal(held_out.graded, held_out.scored) and data.defaults["bst_pair_minimum_gap"] == 1
    assert "use 2 to" in refusal("stargraph", stargraph_min_path_length=6)


def test_no_validation_graph_with_unequal_arms_is_trained_on():
    data = load("stargraph", stargraph_path_length=3, stargraph_min_path_length=2, stargraph_max_nodes=6)
    batches = data.train.training_rows(9, np.arange(4000)), data.val.rows(np.arange(500))
    assert not set.intersection(*(set(map(edges, lines(data, batch))) for batch in batches))


def test_the_file_generator_matches_microsofts(tmp_path):
    write_graphs(["--num_samples=40", "--num_paths=2", "--data_dir=."])
    path = tmp_path / "graph_2_5_sample_40.txt"
    assert path.read_text().split()[:2] == [
        "25,19|32,31|31,25|48,26|26,2|2,16|24,32|24,48/24,16=24,48,26,2,16",
        "31,28|16,7|4,16|36,4|8,36|8,31|30,41|28,30/8,7=8,36,4,16,7",
    ]
    assert (load(path).train.size, load(path).val.size) == (36, 4)
    assert load("stargraph", val_dataset=path).val.size == 40
    assert "stargraph_max_nodes=20" in refusal(path, stargraph_max_nodes=20)
    assert "line 41" in refusal(write(path, path.read_text() + "1,2|3\n"))
    assert "raise it" in refusal("stargraph", stargraph_max_nodes=8)
    assert "not that of star graphs" in refusal("stargraph", load_tokenizer("byte"))


def fim_examples(data, batch):
    """(goal, rest, whether the EOS after them is scored) of each document in the rows."""
    for row, scored in zip(batch.tokens.tolist(), batch.scored.tolist(), strict=True):
        assert row[0] == row[-1] == data.tokenizer.eos_id
        ends, scored = [n for n, token in enumerate(row) if token == row[0]], [False, *scored]
        for start, end in zip(ends, ends[1:], strict=False):
            if end == start + 1:
                assert not scored[end]
                continue
            mark = row.index(data.tokenizer.fim_id, start, end)
            assert not any(scored[start + 1 : mark + 1]) and all(scored[mark + 2 : end]) and end > mark + 1
            yield (
                data.tokenizer.decode(row[start + 1 : mark]),
                data.tokenizer.decode(row[mark + 1 : end]),
                scored[end],
            )


@pytest.mark.parametrize("goal_range", [(0, 4), (3, 6), (25, 75)])
def test_fim_moves_each_documents_end_to_its_front(goal_range, tmp_path):
    alphabet = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
    texts = [alphabet[:length] + "." for length in np.random.default_rng(0).integers(0, 52, 200)]
    data = load(
        write(tmp_path / "a.txt", marked(texts)), gpt_mode="fim", goal_range=goal_range, block_size=32
    )
    batch = data.train.training_rows(0, np.arange(400))
    examples = list(fim_examples(data, batch))
    for goal, rest, stops in examples:
        assert (rest + goal).rstrip(".") in alphabet and len(goal) <= goal_range[1]
        assert len(goal) >= goal_range[0] or len(rest + goal) <= goal_range[0]
        assert stops if goal else not stops or rest.endswith(".")  # with no goal, only a real end says stop
    assert any(stops and not goal and len(rest) > 9 for goal, rest, stops in examples) == (goal_range[0] == 0)
    assert any(len(goal) and rest.startswith("a") and goal.endswith(".") for goal, rest, _ in examples)
    assert torch.equal(data.train.training_rows(0, np.array([5])).tokens, batch.tokens[5:6])
    assert torch.equal(data.val.rows(np.array([2])).tokens, all_rows(data.val).tokens[2:3])


def test_fim_on_one_long_text(tmp_path):
    text = "abcdefghijklmnopqrstuvwxyz" * 40
    data = load(write(tmp_path / "a.txt", text), gpt_mode="fim", goal_range=(0, 3), block_size=16)
    examples = list(fim_examples(data, data.train.training_rows(0, np.arange(50))))
    assert len(examples) == 50 and {len(goal) for goal, _, _ in examples} == {0, 1, 2, 3}
    assert all(rest + goal in text and stops == bool(goal) for goal, rest, stops in examples)
