"""The picture of a run's metrics."""

import csv
import json
import math
import sys
from pathlib import Path

import pytest
from tiny_checkpoints import refusal

from nanobst.experiments import pictures, report
from nanobst.experiments.results import Result, read_metrics, read_result

image = pytest.importorskip("matplotlib.image")

METRICS = """\
step,epoch,lr,train_loss,grad_norm,tokens_per_sec,val_loss,val_accuracy
0,0,,,,,4.5,0.0
1,0,0.001,4.25,1.5,1000.5,,
2,0,0.002,3.5,0.75,1200.0,3.75,0.5
"""


@pytest.fixture
def runs(tmp_path):
    for name, text in [("bst", METRICS), ("gpt", "step,train_loss\n1,5.0\n2,4.0\n")]:
        (tmp_path / "out" / name).mkdir(parents=True)
        (tmp_path / "out" / name / "metrics.csv").write_text(text)
    return tmp_path / "out"


def test_each_curve_is_drawn_from_its_own_steps(runs):
    figure = pictures.draw_curves(list(map(read_result, report.find_metrics(str(runs)))))
    drawn = {axes.get_title(): [line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes}
    assert drawn == {
        "Loss": [[[0, 4.5], [2, 3.75]], [[1, 4.25], [2, 3.5]], [[1, 5.0], [2, 4.0]]],
        "Validation accuracy": [[[0, 0.0], [2, 0.5]]],
        "Learning rate": [[[1, 0.001], [2, 0.002]]],
        "Gradient norm": [[[1, 1.5], [2, 0.75]]],
        "Tokens per second": [[[1, 1000.5], [2, 1200.0]]],
    }


def test_the_command_writes_a_png(runs, tmp_path):
    out = tmp_path / "new/curves.png"
    report.main(
        [str(runs / "bst"), str(runs / "gpt"), f"--out={out}", "--labels=_$\\a$,b", "--panels=loss,epoch"]
    )
    height, width, _ = image.imread(out).shape
    assert width > 2 * height


@pytest.mark.parametrize(
    "text, encoding",
    [
        (METRICS.replace("\n", "\r\n"), "utf-8-sig"),
        (METRICS.replace("\n", ",a note\n"), "utf-8"),
        (METRICS + "3,0,0.003,3", "utf-8"),
    ],
    ids=["windows", "annotated", "still being written"],
)
def test_files_as_people_save_them(runs, text, encoding):
    (runs / "other.csv").write_bytes(text.encode(encoding))
    assert read_metrics(runs / "other.csv") == read_metrics(runs / "bst/metrics.csv")


def test_a_diverged_step_is_a_gap(runs):
    (runs / "other.csv").write_text("step,grad_norm\n1,inf\n2,nan\n3,1.0\n")
    curve = read_metrics(runs / "other.csv")["grad_norm"]
    assert list(map(math.isnan, curve.values())) == [True, True, False]


def test_refusals(runs, tmp_path):
    out = f"--out={tmp_path / 'x.png'}"
    assert "no metrics.csv" in refusal(report.main, [str(tmp_path / "gone"), out])
    assert "1 names for 2 runs" in refusal(report.main, [str(runs), "--labels=a", out])
    assert "train_loss" in refusal(report.main, [str(runs / "gpt"), "--panels=accuracy", out])
    for text, named in [
        ("step;lr\n1;2\n", "plain CSV with commas"),
        ("step,lr\n", "nothing to draw"),
        ("step,lr\n1,2\n2,x\n", "step 2: lr='x'"),
        ('step,lr,flops\n1,2,"1,500,000"\n', "flops='1,500,000' is not a number"),
    ]:
        (runs / "gpt/metrics.csv").write_text(text)
        assert named in refusal(report.main, [str(runs / "gpt"), out])
    assert not (tmp_path / "x.png").exists()


@pytest.fixture
def seeds(tmp_path):
    """Three seeds of one experiment, of which the last stopped early, and a run with another rate."""
    accuracies = {"a0": [0, 0.2, 0.4], "a1": [0, 0.6, 0.9], "a2": [0, 1.0], "b": [0, 0.1, 0.2]}
    for seed, (name, curve) in enumerate(accuracies.items()):
        (tmp_path / name).mkdir()
        rows = [f"{10 * n},{1e9 * n or ''},{value},{2 - value},7\n" for n, value in enumerate(curve)]
        header = "step,flops,val_accuracy,val_loss,val_loss_prev_token\n"
        (tmp_path / name / "metrics.csv").write_text(header + "".join(rows))
        config = {"seed": seed, "out_dir": name, "learning_rate": 0.5 if name == "b" else 0.1}
        info = {"parameters": 1234, "meaningless_metrics": ["val_loss_prev_token"], "finished": True}
        (tmp_path / name / "run_info.json").write_text(json.dumps(info))
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    return tmp_path


def figure_of(monkeypatch, *arguments):
    figures = []
    with monkeypatch.context() as patch:
        patch.setattr(pictures, "rendered", lambda figure, _: figures.append(figure) or b"")
        report.main(list(map(str, arguments)))
    return figures[0]


def test_seeds_make_one_band_against_flops(seeds, monkeypatch):
    loss, accuracy = figure_of(monkeypatch, seeds, "--against=flops", f"--out={seeds}/x.svg").axes
    mean, other = accuracy.lines
    assert list(mean.get_xdata()) == [0, 1e9, 2e9] and list(other.get_ydata()) == [0, 0.1, 0.2]
    assert list(mean.get_ydata()) == pytest.approx([0, 0.6, 2.3 / 3])
    [band] = accuracy.collections
    assert set(map(tuple, band.get_paths()[0].vertices)) == {
        (0, 0),
        (1e9, 0.2),
        (1e9, 1),
        (2e9, 0.4),
        (2e9, 1),
    }
    assert len(loss.lines) == 2  # no val_loss_prev_token, unless it is asked for
    asked = figure_of(monkeypatch, seeds, "--panels=val_loss_prev_token", f"--out={seeds}/x.svg")
    assert list(asked.axes[0].lines[0].get_ydata()) == [7, 7, 7]
    assert "no tokens column" in refusal(report.main, [str(seeds), "--against=tokens"])


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr(pictures, "rendered", lambda *_: b"")


def test_the_table_counts_the_seeds_that_solved_the_task(seeds, capsys, undrawn):
    pytest.importorskip("scipy")
    report.main([str(seeds), "--labels=A,A,A,B", f"--out={seeds}/x.svg", f"--table={seeds}/t.md"])
    text = capsys.readouterr().out
    header, _, a, b = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[:4])
    assert dict(zip(header, a, strict=True)) == {
        "Arm": "A", "Seeds": "3", "Validation accuracy": "76.7%", "Difference, points": "",
        "Verdict": "baseline", "Solved": "2 of 3 (9% to 99%)", "Parameters": "1,234", "Steps": "17",
        "FLOPs": "1.67e+09",
    }  # fmt: skip
    assert b[:5] == ["B", "1", "20.0%", "-56.7", "no verdict"] and "at 90% accuracy" in text
    assert (seeds / "t.md").read_text(encoding="utf-8") == text
    (seeds / "a0/run_info.json").write_text('{"finished": false}')
    report.main([str(seeds), f"--out={seeds}/x.svg"])
    assert "1 of their runs did not finish" in capsys.readouterr().out
    assert "would replace" in refusal(report.main, [str(seeds), f"--table={seeds}/b/metrics.csv"])


def test_a_run_of_an_experiment_that_logged_nothing_still_counts(seeds, capsys, undrawn):
    (seeds / "experiment.json").write_text(json.dumps({"runs": ["a0", "a1", "a2", "b"]}))
    for name in "a0", "a1", "a2", "b":
        (seeds / name / "compare.json").write_text(json.dumps({"label": name[0]}))
    for name in "metrics.csv", "run_info.json", "config.json":
        (seeds / "a2" / name).unlink()
    report.main([str(seeds), f"--out={seeds}/x.svg"])
    assert "b: no verdict against a, since 1 of their runs did not finish" in capsys.readouterr().out


def test_users_text_stays_text(seeds, undrawn):
    labels = ['=HYPERLINK("x")', "@a|<b>", "-1e-3", "+a\nb"]
    for kind in "csv", "md":
        report.main(
            [str(seeds), f"--labels={','.join(labels)}", f"--out={seeds}/x.svg", f"--table={seeds}/t.{kind}"]
        )
    with open(seeds / "t.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["label"] for row in rows] == ['\'=HYPERLINK("x")', "'@a|<b>", "-1e-3", "'+a\nb"]
    assert [(row["learning_rate"], row["seed"], row["solved"]) for row in rows] == [
        ("0.1", "0", "0"), ("0.1", "1", "1"), ("0.1", "2", "1"), ("0.5", "3", "0"),
    ]  # fmt: skip
    out = (seeds / "t.md").read_text()
    assert r"| @a\|\<b\> " in out and "| +a b " in out


def test_any_folders_get_intervals_verdicts_and_latex(seeds, capsys, monkeypatch, undrawn):
    pytest.importorskip("scipy")
    command = [str(seeds), "--labels=A_1,A_1,A_1,B", f"--out={seeds}/x.svg"]
    report.main([*command, "--baseline=B", f"--table={seeds}/t.tex", f"--summary={seeds}/s.csv"])
    assert (
        "- A_1: no verdict against B, since a verdict needs 4 seeds of each arm: 2 of 3 seeds solved, against 0"
        in capsys.readouterr().out
    )
    assert r"{A\_1} & {3} & {76.7\%}" in (seeds / "t.tex").read_text()
    assert (
        (seeds / "s.csv")
        .read_text()
        .startswith("arm,budget,mean,low,high,difference,difference_low,difference_high,verdict,")
    )
    assert "has no reward" in refusal(report.main, [*command, "--metric=reward"])

    monkeypatch.setitem(sys.modules, "scipy", None)
    report.main(command)
    out = capsys.readouterr().out
    assert "| 76.7% " in out and "(9% to" not in out and ".[stats]" in out


def test_many_long_labels_have_colours_of_their_own_and_a_whole_legend():
    labels = [
        f"model=examples/a_model_with_a_long_name.py, learning_rate={n}" * (1 + n % 2) for n in range(14)
    ]
    figure = pictures.draw_curves(
        [Result(Path(), name, "finished", {"val_loss": {0: 1, 1: 2}}) for name in labels]
    )
    figure.draw_without_rendering()
    assert len({line.get_color() for line in figure.axes[0].lines}) == 14
    box = figure.legends[0].get_window_extent()
    assert box.x0 >= 0 and box.x1 <= figure.bbox.x1 and box.y0 >= 0
    assert figure.axes[0].bbox.y0 > box.y1 and figure.axes[0].bbox.height > 2 * figure.dpi
