"""Intervals and verdicts, on simulated scores."""

import csv
import functools
import io
import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from tiny_checkpoints import refusal

from nanobst.experiments import inference, pictures, tables
from nanobst.experiments.results import ACCURACY, LOSS, Metric, Result, choose_metric
from nanobst.experiments.summary import summarise

pytest.importorskip("scipy")


def run(arm, seed, status="finished", budget=1e9, config=None, **scores):
    """Each score is its last value, or its curve."""
    curves = {name: value if isinstance(value, list) else [value] for name, value in scores.items()}
    curves = {name: dict(enumerate(values)) for name, values in ({"flops": [budget]} | curves).items()}
    config = {"max_flops": budget, "seed": seed} | (config or {})
    info = {"parameters": 10, "diverged": status == "diverged"}
    return Result(Path(f"{arm}{seed}"), arm, status.replace("diverged", "failed"), curves, config, info)


def runs_of(column="val_accuracy", **arms):
    return [run(arm, seed, **{column: x}) for arm, own in arms.items() for seed, x in enumerate(own)]


def summary_of(results, **options):
    return summarise(results, choose_metric(results), **options)


def verdicts(results):
    return [row.verdict for row in summary_of(results).rows[1:]]


def solved_or_chance(share):
    def draw(random, shape):
        solved, chance = random.binomial(1000, 0.998, shape), random.binomial(1000, 0.5, shape)
        return np.where(random.random(shape) < share, solved, chance) / 1000

    return draw


KINDS = {  # how an arm's scores are drawn, their true mean, and the true share that solve the task
    "normal": (lambda random, shape: random.normal(0.5, 0.05, shape), 0.5, 0),
    "tied": (lambda random, shape: random.binomial(4, 0.3, shape) / 10, 0.12, 0),
    "nearly all tied": (lambda random, shape: 0.5 + (random.random(shape) < 0.2) / 100, 0.502, 0),
    **{f"{x:.0%} solved": (solved_or_chance(x), 0.5 + 0.498 * x, x) for x in (0.5, 0.8, 0.9)},
}


def simulate(kind, arms, seeds, experiments):
    """Of equal arms: the share of experiments with any verdict, and how often each printed interval covers."""
    (draw, mean, share), random = KINDS[kind], np.random.default_rng([arms, seeds])
    judged, covers = [], {"mean": [], "difference": [], "solved_share": []}
    for _ in range(experiments):
        rows = summary_of(
            runs_of(**dict(zip("ABCDEFG", draw(random, (arms, seeds)).tolist(), strict=False)))
        ).rows
        judged.append(any(row.verdict != "undecided" for row in rows[1:]))
        for (name, found), truth in zip(covers.items(), (mean, 0, share), strict=True):
            printed = [each for row in rows if not math.isnan((each := getattr(row, name)).low)]
            found += [each.low <= truth <= each.high for each in printed]
    return np.mean(judged), {name: (np.mean(found), len(found)) for name, found in covers.items() if found}


@pytest.mark.parametrize("kind, arms, seeds", [*itertools.product(KINDS, [2, 7], [6]), ("normal", 4, 8)])
@pytest.mark.mostly_slow(8)
def test_equal_arms_seldom_get_a_verdict_and_intervals_cover(kind, arms, seeds, monkeypatch):
    monkeypatch.setattr(inference, "share_interval", functools.cache(inference.share_interval))
    judged, covers = simulate(kind, arms, seeds, 400)
    # An arm whose every seed stays at chance, beside none that shows the jump, cannot be told from a steady one.
    usual = {name: share for name, (share, printed) in covers.items() if printed > 0.01 * 400 * arms}
    assert judged <= 0.07 and min(usual.values()) >= 0.9
    assert ("mean" in usual) == ("solved" not in kind)


def test_distant_arms_are_told_apart():
    random, covered, told_apart = np.random.default_rng(0), [], []
    for _ in range(200):
        first, second = random.normal(0.5, 0.05, (2, 6)) + [[0.0], [0.15]]  # three standard deviations
        row = summary_of(runs_of(A=first.tolist(), B=second.tolist())).rows[1]
        covered.append(row.difference.low < 0.15 < row.difference.high)
        told_apart.append(row.verdict == "better")
        assert told_apart[-1] == (row.difference.low > 0)
    assert np.mean(covered) >= 0.93 and np.mean(told_apart) >= 0.9


@pytest.mark.parametrize("seeds, others", [(4, 4), (6, 6), (5, 8), (12, 12)])
def test_the_verdict_is_that_of_mann_and_whitney(seeds, others):
    from scipy import stats

    random, found = np.random.default_rng(seeds), set()
    for rivals, levels in itertools.product([1, 5], [4, 10**6, 10**6, 10**6]):
        a, b = np.round(levels * (random.random(seeds) + 0.5)), np.round(levels * random.random(others))
        method = "exact" if levels > 4 else stats.PermutationMethod(20_000, random_state=1)
        differs = stats.mannwhitneyu(a, b, method=method).pvalue <= 0.05 / rivals
        assert inference.direction(a, b, rivals) == differs == -inference.direction(b, a, rivals)
        found.add(differs)
    assert True in found


def test_a_steady_gain_is_better_though_the_baseline_varies_more():
    gpt = [0.442, 0.397, 0.399, 0.476, 0.45, 0.416]  # real scores, from Sudoku under version 1 of the suite
    mtp = [0.487, 0.49, 0.501, 0.48, 0.485, 0.494]
    assert verdicts(runs_of(GPT=gpt, MTP=mtp, **{f"same{n}": gpt for n in range(4)}))[0] == "better"


@pytest.mark.parametrize("chance", [[0.2] * 6, [0.19, 0.2, 0.22, 0.18, 0.2, 0.21]])
def test_six_solved_seeds_against_none_is_better(chance):
    results = runs_of(GPT=chance, BST=[1.0] * 6, **{f"same{n}": chance for n in range(5)})
    gpt, bst, *others = summary_of(results).rows
    assert bst.verdict == "better" and {row.verdict for row in others} == {"undecided"}
    assert (gpt.solved, bst.solved) == (0, 6)
    assert bst.solved_share == pytest.approx((1, 0.025 ** (1 / 6), 1))
    assert summary_of(results, baseline="BST").rows[0].verdict == "worse"


def test_a_verdict_is_unpaired_and_corrected_for_the_number_of_arms():
    base, other = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6], [0.35, 0.65, 0.7, 0.75, 0.8, 0.85]  # 3 of 36 pairs are lost
    for rivals, verdict, ends in (1, "better", (0.1, 0.6)), (5, "undecided", (-0.05, 0.65)):
        results = runs_of(A=base, **{f"B{n}": other for n in range(rivals)})
        row = summary_of(results[:6] + results[:5:-1]).rows[1]  # in any order
        assert row.verdict == verdict and row.difference == pytest.approx((1 / 3, *ends))
    assert [inference.seeds_needed(rivals) for rivals in (1, 2, 6, 7, 30)] == [4, 5, 5, 6, 7]
    few = summary_of(runs_of(A=[0.1, 0.2, 0.3], B=[0.6, 0.7, 0.8]))
    assert tables.sentences(few)[1].endswith("since a verdict needs 4 seeds of each arm: +50.0 points.")


def test_seeds_that_solve_a_task_tie():
    assert verdicts(runs_of(A=[0.5] + [0.999] * 5, B=[1.0] * 6)) == ["undecided"]
    assert verdicts(runs_of(A=[0.95] * 6, B=[1.0] * 6)) == ["better"]


def test_winning_most_seeds_does_not_make_up_for_a_collapse():
    base = [0.8 + seed / 1000 for seed in range(8)]
    assert verdicts(runs_of(A=base, B=[0.0] + [x + 0.01 for x in base[1:]])) == ["undecided"]


def test_with_a_target_seeds_rank_by_their_flops_to_solve():
    def arm(name, *steps):
        curves = [[float(step >= solved) for step in range(11)] for solved in steps]
        flops = [1e8 * step for step in range(11)]
        return [run(name, seed, val_accuracy=own, flops=flops) for seed, own in enumerate(curves)]

    results = arm("slow", 6, 7, 8, 9, 10, 99) + arm("quick", 1, 2, 3, 4, 5, 5) + arm("never", *[99] * 6)
    summary = summarise(results, choose_metric(results, target=0.99))
    records = tables.summary_records(summary)
    assert [(each["verdict"], each["solved"], each["flops_to_solve"], each["low"]) for each in records] == [
        ("", 5, 8.5e8, None), ("better", 6, 3.5e8, None), ("worse", 0, math.inf, None),
    ]  # fmt: skip
    assert tables.sentences(summary)[2] == (
        "never: worse than slow: 0 of 6 seeds solved, against 5 of 6 seeds solved (median 8.5e+08 FLOPs)."
    )
    assert "drop one of the two" in refusal(lambda runs: choose_metric(runs, "loss", target=0.9), results)
    pytest.importorskip("matplotlib")
    assert [text.get_text() for text in pictures.draw_scores(summary).axes[0].texts] == ["1", "6"]


@pytest.mark.parametrize("efficiency, multiples", [(0.5, [math.nan, 0.5, 0.5]), (3, [3, 3, math.nan])])
def test_the_compute_multiple_is_interpolated_and_never_extrapolated(efficiency, multiples):
    def arm(name, share, budgets=(1e9, 4e9, 16e9)):
        return [run(name, 0, budget=flops, val_loss=1 + 500 * (share * flops) ** -0.3) for flops in budgets]

    summary = summary_of(arm("GPT", 1) + arm("B", efficiency))
    found = [record["compute_multiple"] for record in tables.summary_records(summary)]
    assert [x or math.nan for x in found[1::2]] == pytest.approx(multiples, rel=0.03, nan_ok=True) and found[
        ::2
    ] == [None] * 3
    two = summary_of(arm("GPT", 1, (1e9, 16e9)) + arm("B", efficiency))
    assert not any(record["compute_multiple"] for record in tables.summary_records(two))
    pytest.importorskip("matplotlib")
    assert pictures.draw_scores(summary).axes[1].lines[-1].get_ydata()[1] == found[3]


def test_a_diverged_seed_counts_against_its_arm():
    losses = [run(arm, s, val_loss=[4.0, x + s / 99]) for arm, x in (("A", 2), ("B", 1.9)) for s in range(6)]
    assert verdicts(losses) == ["better"]
    for last in run("B", 5, "diverged", val_loss=[4.0, 1.0]), run("B", 5, val_loss=[4.0, math.nan]):
        summary = summary_of([*losses[:-1], last])
        row = summary.rows[1]
        assert (row.scores[5], row.diverged, row.verdict) == (4.0, 1, "undecided")
        assert tables.sentences(summary)[1].endswith("; 1 of its 6 seeds diverged.")
    row = summary_of([*runs_of(A=[1.0] * 3), run("A", 3, "diverged", val_accuracy=1.0)]).rows[0]
    assert (row.mean.value, row.solved, len(row.scores)) == (0.75, 3, 4)


def test_there_is_no_verdict_on_part_of_the_seeds():
    summary = summary_of([*runs_of(A=[0.1] * 5, B=[0.9] * 5), run("B", 5, "failed")])
    assert summary.rows[1].verdict == "no verdict"
    assert "1 of their runs did not finish" in tables.sentences(summary)[1]
    assert verdicts(runs_of(A=[0.1], B=[0.9])) == ["no verdict"]


def test_a_bound_is_never_called_worse():
    def arm(name, loss, column):
        return [run(name, seed, **{"val_loss": 9.0} | {column: loss + seed / 99}) for seed in range(6)]

    gpt, bst = arm("GPT", 2.0, "val_loss"), arm("BST", 2.5, "val_loss_next_token")
    loose, tight = arm("loose", 2.5, "val_loss"), arm("tight", 1.5, "val_loss")
    for result in loose + tight:
        result.info["bounds"] = ["val_loss"]
    assert verdicts(gpt + bst + loose + tight) == ["worse", "no verdict", "better"]
    assert verdicts(loose + gpt) == ["no verdict"] and verdicts(tight + gpt) == ["worse"]
    assert "2.5253, a bound" in tables.as_markdown(summary_of(gpt + loose))


def every_form(summary):
    return (
        tables.as_markdown(summary),
        tables.as_latex(summary),
        tables.as_csv(tables.summary_records(summary)),
    )


@pytest.mark.parametrize("baseline", ["GPT", "Peek"])
@pytest.mark.parametrize("mark", ["val_self_reported", "test_self_reported"])
@pytest.mark.parametrize("own", [{"val_exact_match": 1.0}, {}])  # a `measure` need not give an accuracy
def test_a_score_that_the_referee_withholds_wins_nothing_and_every_table_says_why(baseline, mark, own):
    honest = [run("GPT", seed, val_accuracy=0.5, val_loss=1.0) for seed in range(6)]
    peeking = [run("Peek", seed, val_loss=0.01, **{mark: 1}, **own) for seed in range(6)]
    for name in "", "accuracy", "loss":
        summary = summarise(honest + peeking, choose_metric(honest + peeking, name), baseline)
        assert {row.verdict for row in summary.rows} == {"", "no verdict"} and not summary.rows[1].scores
        assert all("no verdict" in text and "Peek reads ahead" in text for text in every_form(summary))
        assert "none: it reads ahead" in tables.markdown(tables.records(summary))
        assert [record["self_reported"] for record in tables.summary_records(summary)] == [0, 1]


def test_an_accuracy_counts_only_if_the_answers_were_written_to_the_end():
    def arm(accuracy):
        """It passes the check with its first weights, and later it does not."""
        runs = [run("B", seed, val_accuracy=accuracy, val_loss=[1.0, 0.1]) for seed in range(6)]
        for result in runs:
            result.curves["val_self_reported"] = {1: 1.0}
        return runs

    base = runs_of(A=[0.5] * 6)
    assert verdicts(base + arm([0.9])) == ["no verdict"] and verdicts(base + arm([0.0, 0.9])) == ["better"]
    assert choose_metric([run("A", 0, val_loss=1.0, val_self_reported=1)]).name == "loss"


def test_any_other_column_may_be_the_metric_and_is_marked():
    results = runs_of("val_reward", A=[0.1, 0.11, 0.12, 0.13], B=[0.9, 0.92, 0.91, 0.93])
    summary = summarise(results, choose_metric(results, "reward", True))
    assert tables.sentences(summary)[1].startswith("B: better than A: +0.8000 in self-reported reward")
    assert "{Validation self-reported reward}" in tables.as_latex(summary)
    assert [record["self_reported"] for record in tables.summary_records(summary)] == [1, 1]
    assert not tables.summary_records(summary_of(runs_of(A=[0.1])))[0]["self_reported"]


def test_the_metric_is_one_that_compares_all_arms():
    def arm(name, bytes_a_token, **scores):
        return [run(name, 0, val_loss=0.7 * bytes_a_token, val_bits_per_byte=1.0, **scores)]

    assert choose_metric(arm("A", 1, val_accuracy=1) + arm("B", 1, val_accuracy=1)) == ACCURACY
    assert choose_metric(arm("A", 1, val_accuracy=1) + arm("B", 1)) == LOSS
    assert choose_metric(arm("A", 1) + arm("B", 3)) == Metric("bits_per_byte", False)
    assert choose_metric(arm("A", 1, val_reward=1), "test_reward", True) == Metric("reward", True)
    pairs_only = arm("B", 1, val_loss_next_token=3.0)
    pairs_only[0].info["meaningless_metrics"] = ["val_loss_next_token"]
    assert "B0 has no loss" in refusal(choose_metric, arm("A", 1) + pairs_only, "loss")
    assert tables.sentences(summary_of(arm("A", 1) + pairs_only))[1].endswith(
        "since B has no next-token loss."
    )
    assert "no arm 'C'" in refusal(lambda results: summary_of(results, baseline="C"), arm("A", 1))


def test_each_budget_is_judged_on_the_test_split():
    results = [
        run(f"{arm}, max_flops={budget}", s, budget=budget, val_accuracy=0.0, test_accuracy=x + s * step)
        for arm, budget, x, step in [
            ("GPT", 4e9, 0.8, 0),
            ("GPT", 1e9, 0.5, 0),
            ("=B", 1e9, 0.479, 0.01),
            ("=B", 4e9, 0.6, 0.01),
        ]
        for s in range(6)
    ]
    summary = summary_of(results)
    rows = list(csv.DictReader(io.StringIO(tables.as_csv(tables.summary_records(summary)))))
    assert [(row["arm"], float(row["budget"]), row["verdict"], row["metric"]) for row in rows] == [
        ("GPT", 1e9, "", "test_accuracy"), ("'=B", 1e9, "undecided", "test_accuracy"),
        ("GPT", 4e9, "", "test_accuracy"), ("'=B", 4e9, "worse", "test_accuracy"),
    ]  # fmt: skip
    assert tables.sentences(summary)[1::2] == [
        "=B at 1e+09 FLOPs: no detectable difference from GPT: +0.4 points (-2.1 to +2.9).",
        "=B at 4e+09 FLOPs: worse than GPT: -17.5 points (-20.0 to -15.0).",
    ]
    pytest.importorskip("matplotlib")
    mean = next(line for line in pictures.draw_scores(summary).axes[0].lines if line.get_color() == "C1")
    assert mean.get_ydata() == pytest.approx([50.4, 62.5])
    assert mean.get_xdata() == pytest.approx([1e9, 4e9], rel=0.1)


def test_scores_that_do_not_compare_get_no_verdict_and_no_difference():
    def sentence(bytes_a_token=1, batch_size=4, val_rows=(None, None), metric="loss"):
        results = []
        for arm, loss, size, batch, rows in (
            ("A", 2, 1, 4, val_rows[0]),
            ("B", 1, bytes_a_token, batch_size, val_rows[1]),
        ):
            for seed in range(6):
                x, config = loss + seed / 99, dict(eval_iters=2, batch_size=batch)
                scores = dict(val_loss=x, val_loss_next_token=x, val_bits_per_byte=x / size)
                results.append(run(arm, seed, config=config, **scores))
                results[-1].info["val_rows"] = rows
        return tables.sentences(summarise(results, choose_metric(results, metric)))[1]

    assert sentence().startswith("B: better") and sentence(batch_size=8, val_rows=(5, 5)).startswith(
        "B: better"
    )
    for metric in "loss", "loss_next_token":
        assert sentence(3, metric=metric).endswith("their losses do not compare (metric=bits_per_byte does).")
    for rows in (8, 16), (None, None):
        assert sentence(batch_size=8, val_rows=rows).endswith("on other rows (eval_iters=0 takes all).")


def test_unequal_compute_is_pointed_out():
    results = [
        run(arm, s, budget=x, val_loss=1e9 / x) for arm, x in (("A", 1e9), ("B", 3e9)) for s in range(6)
    ]
    assert verdicts(results) == ["better"] and "did not get equal compute" in " ".join(
        summary_of(results).notes
    )
    assert "equal compute" not in " ".join(summary_of(runs_of(A=[0.1], B=[0.2])).notes)


@pytest.mark.parametrize("budget, is_unequal", [(1e9, False), (2e8, True)])
def test_stopping_at_the_target_is_not_unequal_compute(budget, is_unequal):
    results = [run("A", 0, val_accuracy=0.5), run("B", 0, budget=budget, flops=2e8, val_accuracy=1.0)]
    notes = summarise(results, choose_metric(results, target=0.95)).notes
    assert ("equal compute" in " ".join(notes)) == is_unequal


def test_names_stay_text_in_latex():
    names = {"a_b 5% & $x^2 #{}~\\": [0.1, 0.2], "[λ]<é>中": [0.3, 0.4]}
    text = tables.as_latex(summary_of(runs_of(**names)))
    assert r"{a\_b 5\% \& \$x\textasciicircum{}2 \#\{\}\textasciitilde{}\textbackslash{}} & " in text
    assert r"{[$\lambda$]\textless{}é\textgreater{}U+4E2D} & " in text
    assert "%" not in text.replace(r"\%", "")
