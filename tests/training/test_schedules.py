"""Schedules, budgets, Muon's own rate and frozen weights."""

import json
import shutil

import pytest
import torch
from runs import TINY, At, assert_same_run, column, fit, flags

import train
from nanobst.checkpoint.run_folder import is_finished_run, newest_checkpoint, read_pointer
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.training.progress import Progress

SCHEDULE_KEYS = ("--warmup_iters", "--lr_decay_iters", "--learning_rate", "--max_iters")


def run_with_defaults(folder, stories, *more):
    train.main([*(flag for flag in flags(folder, stories) if not flag.startswith(SCHEDULE_KEYS)), *more])
    return list(column(folder, "lr").values())


@pytest.mark.parametrize(
    "name, rates",
    [
        ("cosine", [0.5, 1, 0.5 + 0.5**1.5, 0.5, 0.5 - 0.5**1.5, 0, 0]),
        ("linear", [0.5, 1, 0.75, 0.5, 0.25, 0, 0]),
        ("wsd", [0.5, 1, 1, 4 / 4.5, 2 / 4.5, 0, 0]),
    ],
)
def test_shapes(name, rates):
    config = Config(
        lr_schedule=name, learning_rate=1, min_lr=0, warmup_iters=1, lr_decay_iters=9, wsd_decay_fraction=0.5
    )
    found = [train.get_lr(config, Progress(step=step)) for step in (0, 1, 3, 5, 7, 9, 99)]
    assert found == pytest.approx(rates)


@pytest.mark.parametrize(
    "source", ["(step): return 0.01 / (step + 1)", "(n, config): return config.min_lr / 6e-3 / (n + 1)"]
)
def test_a_function_in_a_config_file_is_followed_and_never_silently_lost(tmp_path, stories, source):
    (tmp_path / "a.py").write_text(f"def lr_schedule{source}\n")
    train.main([str(tmp_path / "a.py"), *flags(tmp_path / "run", stories, max_iters=2)])
    with pytest.raises(UserError, match="give its config file again"):
        fit(tmp_path / "run", stories, init_from="resume")
    train.main([str(tmp_path / "a.py"), *flags(tmp_path / "run", stories, max_iters=4, init_from="resume")])
    assert column(tmp_path / "run", "lr") == pytest.approx({n: 0.01 / n for n in (1, 2, 3, 4)})
    with pytest.raises(UserError, match="lr_schedule gave None at step 0"):
        fit(tmp_path / "bad", stories, lr_schedule=lambda step: None)


def test_defaults_fit_a_short_run_with_a_low_rate_and_follow_its_extension(tmp_path, stories, capsys):
    rates = run_with_defaults(tmp_path, stories, "--max_iters=20", "--learning_rate=1e-5")
    assert (
        rates[2] == max(rates) == 1e-5 and rates[2:] == sorted(rates[2:], reverse=True) and rates[-1] < 1.1e-6
    )
    said = capsys.readouterr().err
    assert "warmup_iters=2" in said and "warning" not in said
    rates = run_with_defaults(tmp_path, stories, "--max_iters=40", "--init_from=resume")
    assert rates[20] > 5e-6 and rates[-1] < 1.1e-6
    assert "warmup_iters=2, lr_decay_iters=40" in capsys.readouterr().err


def test_a_checkpoint_that_holds_its_fitted_values_is_extended_alike(tmp_path, stories):
    """As earlier releases saved them."""
    run_with_defaults(tmp_path / "new", stories, "--max_iters=10")
    path = read_pointer(shutil.copytree(tmp_path / "new", tmp_path / "old"), "latest_ckpt")
    saved, fitted = torch.load(path), dict(warmup_iters=1, lr_decay_iters=10, min_lr=6e-5)
    del saved["loop"]["longest_warmup"]
    torch.save(
        saved | dict(config=saved["config"] | fitted, loop=saved["loop"] | dict(fitted=[*fitted])), path
    )
    more = "--max_iters=20", "--init_from=resume", "--learning_rate=1e-4"
    assert run_with_defaults(tmp_path / "old", stories, *more) == run_with_defaults(
        tmp_path / "new", stories, *more
    )


@pytest.mark.parametrize(
    "limit, lifted", [("--max_tokens=640", ["--max_tokens=0"]), ("--max_iters=50000", [])]
)
@pytest.mark.slow
def test_a_run_that_is_resumed_with_a_near_end_leaves_its_long_warm_up(tmp_path, stories, limit, lifted):
    run_with_defaults(
        tmp_path, stories, limit, "--early_stopping_patience=1", "--learning_rate=0", "--min_lr=0"
    )
    done = max(column(tmp_path, "lr"))
    more = ["--init_from=resume", "--max_iters=30", "--early_stopping_patience=0", "--learning_rate=1e-3"]
    rates = run_with_defaults(tmp_path, stories, *more, *lifted)[done:]
    assert done <= 10 and rates[0] > 5e-4 and rates == sorted(rates, reverse=True) and rates[-1] < 1e-5


def test_a_schedule_that_ended_with_its_run_is_extended_with_it(tmp_path, stories):
    fit(tmp_path, stories, lr_decay_iters=10)
    train.main([f"--out_dir={tmp_path}", "--init_from=resume", "--max_iters=20", "--device=cpu"])
    assert column(tmp_path, "lr")[11] > 0.5 * TINY["learning_rate"]


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"min_lr": 0.1}, "the rate will climb"),
        ({"warmup_iters": 10}, "outlasts this run"),
        ({"lr_decay_iters": 3}, "from step 3 on the rate stays at min_lr"),
        ({"lr_decay_iters": 500}, "ends long before"),
        ({"max_tokens": 10**6}, "0% of its budget"),
        ({"muon_learning_rate": 0.1}, "muon_learning_rate is ignored"),
    ],
)
@pytest.mark.mostly_slow(3)
def test_what_the_user_set_is_kept_and_warned_of(tmp_path, stories, capsys, keys, message):
    fit(tmp_path, stories, **keys)
    assert (
        message in capsys.readouterr().err
        and json.loads((tmp_path / "config.json").read_text()).items() >= keys.items()
    )


def test_muon_has_its_own_rate_on_the_same_schedule(tmp_path, stories):
    seen = []
    watch = At(
        range(99), lambda optimizers, **_: seen.append([each.param_groups[0]["lr"] for each in optimizers])
    )
    fit(tmp_path, stories, optimizer="muon", muon_learning_rate=0.03, callbacks=[watch])
    assert [muon / adamw for adamw, muon in seen] == pytest.approx([3] * 10) and seen[2][1] == pytest.approx(
        0.03
    )


@pytest.mark.parametrize(
    "keys", [{"optimizer": "muon", "use_bst": True}, {"arch": "gpt2", "checkpoint_format": "sharded"}]
)
@pytest.mark.mostly_slow
def test_frozen_weights_stay_and_have_no_optimizer_state(tmp_path, stories, keys):
    frozen = [*flags(tmp_path / "a", stories, **keys), "--freeze=*encoder.blocks.0,lm_head"]
    train.main([*frozen, "--max_iters=0"])
    before = newest_checkpoint(tmp_path / "a").model
    train.main([*frozen, "--init_from=resume"])
    after = newest_checkpoint(tmp_path / "a")
    still = {name for name in before if ".blocks.0." in name or name.startswith("lm_head")}
    still |= {"token_embedding.weight"} if after.config.tied else set()
    assert {name for name in before if torch.equal(before[name], after.model[name])} == still
    assert after.optimizer.keys() == before.keys() - still


@pytest.mark.parametrize(
    "pattern, message", [("encodr", "matches no weight.* encoder"), ("*", "no weight to train")]
)
def test_a_useless_freeze_is_refused(tmp_path, stories, pattern, message):
    with pytest.raises(UserError, match=message):
        fit(tmp_path, stories, freeze=pattern)


@pytest.mark.parametrize("use_bst, name, budget", [(False, "tokens", 1000), (True, "flops", 1.5e8)])
@pytest.mark.mostly_slow
def test_a_budget_ends_the_run_sizes_its_schedule_and_survives_a_kill(
    tmp_path, stories, use_bst, name, budget
):
    def crash(**_):
        raise KeyboardInterrupt

    keys = {
        f"max_{name}": budget,
        "max_iters": 10**6,
        "lr_decay_iters": 10**6,
        "use_bst": use_bst,
        "min_lr": 0,
    }
    fit(tmp_path / "straight", stories, **keys)
    spent, rates = (list(column(tmp_path / "straight", each).values()) for each in (name, "lr"))
    assert spent[0] == 0 and spent[-2] < budget <= spent[-1] and rates[-1] < 0.06 * max(rates)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "broken", stories, callbacks=[At([7], crash)], **keys)
    assert not is_finished_run(tmp_path / "broken")
    fit(tmp_path / "broken", stories, init_from="resume", **keys)
    assert_same_run(tmp_path / "broken", tmp_path / "straight")
    assert column(tmp_path / "broken", name) == column(tmp_path / "straight", name) and is_finished_run(
        tmp_path / "broken"
    )
    seconds = list(column(tmp_path / "broken", "seconds").values())
    assert seconds == sorted(set(seconds)) and column(tmp_path / "broken", "peak_memory")[1] > 1e8


def test_flops_and_tokens_are_counted_as_documented(tmp_path, stories):
    final = fit(tmp_path, stories, max_iters=3)
    C, T, V, tokens = 16, 16, newest_checkpoint(tmp_path).config.vocab_size, 3 * 4 * 16
    assert final["tokens"] == tokens and final["flops"] == 6 * tokens * (
        2 * (4 * C * C + 3 * 24 * C + 2 * T * C) + V * C
    )


def test_max_seconds_ends_the_run_and_says_that_it_depends_on_the_machine(tmp_path, stories, capsys):
    fit(tmp_path, stories, max_seconds=0.2, max_iters=10**6, eval_interval=0)
    seconds = list(column(tmp_path, "seconds").values())
    assert seconds[-2] < 0.2 <= seconds[-1] and "depend on the machine" in capsys.readouterr().err


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_and_the_output_layer_have_their_own_rates(tmp_path, stories, capsys, tied):
    seen = {}

    def note(model, optimizers, **_):
        rates = {
            p: group["lr"] for each in optimizers for group in each.param_groups for p in group["params"]
        }
        seen.update({name: rates[p] for name, p in model.named_parameters(remove_duplicate=False)})

    keys = dict(arch="gpt2", tie_embeddings=tied, output_learning_rate=3e-3, callbacks=[At([1, 2], note)])
    fit(tmp_path, stories, **keys, embedding_learning_rate=0.3, max_iters=1)  # a third of the way up
    assert {name: rate for name, rate in seen.items() if rate != 1e-2 / 3} == pytest.approx(
        {"token_embedding.weight": 0.1, "encoder.position_embedding.weight": 0.1}
        | {"lm_head.weight": 0.1 if tied else 1e-3}
    )
    assert ("output_learning_rate is ignored" in capsys.readouterr().err) == tied

    fit(
        tmp_path,
        stories,
        **keys,
        init_from="resume",
        max_iters=2,
        decay_lr=False,
        embedding_learning_rate=0.5,
    )
    assert (seen["token_embedding.weight"], seen["encoder.norm.weight"]) == (0.5, 1e-2)
