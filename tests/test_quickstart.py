"""The README's first command."""

import pytest

import train

ON_CPU = ["config/quickstart.py", "--device=cpu", "--dtype=float32"]


@pytest.mark.slow
def test_the_bst_finds_the_path(tmp_path):
    assert train.main([*ON_CPU, f"--out_dir={tmp_path}"])["val_accuracy"] >= 0.99


@pytest.mark.slow
def test_a_gpt_follows_edges_and_guesses_the_arm(tmp_path):
    metrics = train.main(
        [*ON_CPU, f"--out_dir={tmp_path}", "--model=gpt", "--eval_interval=0", "--max_iters=400"]
    )
    assert 0.4 <= metrics["val_accuracy"] <= 0.6


@pytest.mark.parametrize("model", ["gpt", "nextlat", "mtp"])
@pytest.mark.mostly_slow
def test_every_model_ends_with_paths_and_a_sentence(tmp_path, capsys, model):
    metrics = train.main(
        [*ON_CPU, f"--out_dir={tmp_path}", f"--model={model}", "--max_iters=3", "--eval_iters=1"]
    )
    out, err = capsys.readouterr()
    assert "=[" in out.splitlines()[-1] and "warning" not in err and "no use for" not in err
    assert err.splitlines()[-1].startswith(
        f"After 3 steps, {model} finds the path in {metrics['val_accuracy']:.1%}"
    )


def test_a_flag_that_the_model_lacks_is_named(tmp_path, capsys):
    train.main([*ON_CPU, f"--out_dir={tmp_path}", "--mtp_weight=2", "--max_iters=0", "--eval_iters=1"])
    assert "have no use for mtp_weight\n" in capsys.readouterr().err
