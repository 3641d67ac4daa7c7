"""The loop, in one process."""

import gc
import json
import math
import sys

import numpy as np
import pytest
import torch
from runs import At, column, finish, fit, flags, names, start

import train
from nanobst import hardware
from nanobst.checkpoint.metrics_file import read_rows
from nanobst.checkpoint.run_folder import newest_checkpoint, read_pointer
from nanobst.errors import UserError, run_script


@pytest.mark.parametrize("use_bst, dtype", [(False, "float32"), (True, "bfloat16"), (True, "float16")])
@pytest.mark.mostly_slow
def test_a_run_learns_and_leaves_its_folder(tmp_path, stories, use_bst, dtype):
    keys = dict(max_iters=23, log_interval=10, eval_interval=15, experiment_name="a", garbage_collect=7)
    fit(tmp_path, stories, use_bst=use_bst, dtype=dtype, **keys)
    folder = tmp_path / "a"
    losses = column(folder, "val_loss")
    assert list(losses) == [0, 15, 23] and losses[23] < losses[0] - 0.4 and gc.isenabled()
    assert list(column(folder, "train_loss")) == [10, 15, 20, 23]
    assert bool(column(folder, "avg_sampled_pairs")) == bool(column(folder, "val_loss_prev_token")) == use_bst
    assert (folder / "latest_ckpt").read_text() == f"ckpt_iter_23_loss_{losses[23]:.4f}.pt\n"
    saved = torch.load(read_pointer(folder, "latest_ckpt"), weights_only=True)
    assert saved.keys() >= {
        "format_version",
        "step",
        "config",
        "model",
        "optimizer",
        "random",
        "loop",
        "tokenizer",
    }
    assert json.loads((folder / "config.json").read_text())["vocab_size"] == len(
        saved["model"]["lm_head.weight"]
    )


@pytest.mark.parametrize("use_bst", [False, True])
@pytest.mark.mostly_slow(2)
def test_accumulation_equals_one_large_batch(tmp_path, stories, use_bst):
    fit(tmp_path / "a", stories, use_bst=use_bst, batch_size=6, eval_iters=0)
    fit(tmp_path / "b", stories, use_bst=use_bst, batch_size=2, gradient_accumulation_steps=3, eval_iters=0)
    for name in ("train_loss", "grad_norm", "val_loss"):
        assert column(tmp_path / "a", name) == pytest.approx(column(tmp_path / "b", name), abs=1e-4)


def test_the_clip_is_global_and_the_logged_norm_is_from_before_it(tmp_path, stories):
    norms = []
    look = At(
        [1],
        lambda model, **_: norms.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])),
    )
    fit(tmp_path, stories, use_bst=True, grad_clip=0.01, max_iters=1, callbacks=[look])
    assert norms[0].item() == pytest.approx(0.01, rel=1e-3) and column(tmp_path, "grad_norm")[1] > 0.1


def test_eval_only_prints_json_and_writes_nothing(tmp_path, stories, capsys):
    final = fit(tmp_path, stories)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    train.main([f"--out_dir={tmp_path}", "--init_from=resume", "--eval_only", "--device=cpu"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["val_loss"] == final["val_loss"]
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}


def test_bits_per_byte_of_bytes_is_the_loss_in_bits(tmp_path):
    (tmp_path / "a.txt").write_text("naïve text " * 200, encoding="utf-8")
    metrics = fit(tmp_path / "run", tmp_path / "a.txt", tokenizer="byte", eval_only=True)
    assert metrics["val_bits_per_byte"] == pytest.approx(metrics["val_loss"] / math.log(2), rel=0.01)


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"n_head": 3}, "not divisible"),
        ({"dataset": "no_such_data"}, "no_such_data"),
        ({"block_size": 50000}, "block_size"),
        ({"device": "cuda:99"}, "GPU"),
        ({"device": "tpu"}, "auto, cpu"),
        ({"vocab_size": 3}, "vocab_size=3"),
        ({"dataset": "stargraph", "max_epochs": 1}, "no epochs"),
        ({"n_embd": 2**22}, "lower n_layer, n_embd"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, stories, capsys, keys, message):
    with pytest.raises(SystemExit) as exit:
        run_script(
            lambda: train.main(flags(tmp_path / "run", **({"dataset": stories} | keys))), train.MEMORY_KEYS
        )
    lines = capsys.readouterr().err.splitlines()
    errors = [line for line in lines if not line.startswith(("learning the vocabulary", "tokenizing"))]
    assert exit.value.code == 1 and len(errors) == 1 and message in errors[0]
    assert not (tmp_path / "run").exists()


def test_running_out_of_memory_names_the_keys_to_lower(tmp_path, stories, capsys):
    with pytest.raises(SystemExit):
        greedy = At([1], lambda **_: torch.empty(2**50))
        run_script(lambda: fit(tmp_path, stories, callbacks=[greedy]), train.MEMORY_KEYS)
    assert "error: out of memory: lower batch_size" in capsys.readouterr().err


def test_a_folder_with_a_run_is_refused_unless_overwritten(tmp_path, stories):
    fit(tmp_path, stories)
    old = names(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already holds a run"):
        fit(tmp_path, stories)
    with pytest.raises(UserError, match="no_such_data"):
        fit(tmp_path, "no_such_data", overwrite=True)
    assert names(tmp_path) == old
    fit(tmp_path, stories, overwrite=True, max_iters=2)
    assert newest_checkpoint(tmp_path).step == 2 and len(names(tmp_path)) == 1
    assert list(column(tmp_path, "train_loss")) == [1, 2] and (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize("kind", ["single", "sharded"])
@pytest.mark.mostly_slow(2)
def test_init_from_a_checkpoint_takes_weights_and_shape_and_crops(tmp_path, stories, kind):
    fit(tmp_path / "a", stories, arch="gpt2", checkpoint_format=kind)
    source = read_pointer(tmp_path / "a", "best_ckpt")
    fit(tmp_path / "b", stories, init_from=str(source), n_layer=5, block_size=8, max_iters=0)
    old, new = newest_checkpoint(tmp_path / "a"), newest_checkpoint(tmp_path / "b")
    assert (new.step, new.config.n_layer, new.config.arch, new.config.block_size) == (0, 2, "gpt2", 8)
    assert all(torch.equal(tensor, old.model[name][: len(tensor)]) for name, tensor in new.model.items())


def poison(calls):
    """A callback that makes the gradient of the following steps NaN."""

    def arm(step, model, **_):
        hook = model.lm_head.weight.register_hook(lambda grad: hook.remove() or grad * math.nan)

    return At([step - 1 for step in calls], arm)


def test_a_bad_gradient_skips_its_update_only(tmp_path, stories, capsys):
    seen = {}
    watch = At(range(11), lambda step, model, **_: seen.update({step: model.lm_head.weight.detach().clone()}))
    fit(tmp_path, stories, callbacks=[poison([3, 4, 5, 6, 8]), watch])
    assert [step for step in range(2, 11) if torch.equal(seen[step], seen[step - 1])] == [3, 4, 5, 6, 8]
    assert "step 3" in capsys.readouterr().err
    assert all(
        t.isfinite().all() for state in newest_checkpoint(tmp_path).optimizer.values() for t in state.values()
    )


def test_five_bad_steps_in_a_row_stop_the_run(tmp_path, stories):
    with pytest.raises(UserError, match="stopped at step 7"):
        fit(tmp_path, stories, callbacks=[poison(range(3, 9))])
    assert all(tensor.isfinite().all() for tensor in newest_checkpoint(tmp_path).model.values())


@pytest.mark.slow
def test_float16_overflows_lower_the_scale_and_do_not_count(tmp_path, stories):
    fit(tmp_path, stories, dtype="float16", callbacks=[poison(range(2, 9))])
    assert newest_checkpoint(tmp_path).loop["loss_scale"] <= 2.0 ** (16 - 7)


def test_weights_that_are_not_finite_are_never_saved(tmp_path, stories):
    ruin = At([10], lambda model, **_: model.lm_head.weight.data.fill_(math.inf))
    with pytest.raises(UserError, match="not finite"):
        fit(tmp_path, stories, callbacks=[ruin])
    assert newest_checkpoint(tmp_path).step == 5


def test_epochs_visit_each_window_once_and_size_the_cosine(tmp_path):
    (tmp_path / "a.txt").write_text("".join(map(chr, range(0x4E00, 0x4E00 + 400))), encoding="utf-8")
    seen = []
    watch = At(range(99), lambda batch, **_: seen.extend(batch.tokens[batch.scored.any(dim=1), 1].tolist()))
    keys = dict(
        max_epochs=3, max_iters=999, eval_interval=0, eval_each_epoch=True, min_lr=0, callbacks=[watch]
    )
    final = fit(tmp_path / "run", tmp_path / "a.txt", **keys)
    epochs = [seen[:22], seen[22:44], seen[44:]]  # 360 training characters make 22 windows
    assert len(set(epochs[0])) == 22 and sorted(epochs[0]) == sorted(epochs[1]) == sorted(epochs[2])
    assert epochs[0] != epochs[1] != epochs[2]
    assert list(column(tmp_path / "run", "val_loss")) == [0, 6, 11, 17]
    assert final["epoch"] == 3 and final["lr"] < 2e-4


def test_early_stopping_and_the_test_split_use_the_best_checkpoint(tmp_path, stories):
    ruin = At([6], lambda model, **_: model.lm_head.weight.data.mul_(-5))
    (held := tmp_path / "held.txt").write_text(stories.read_text()[:2000])
    keys = dict(val_dataset=str(held), test_dataset=str(held), eval_iters=0, batch_size=64)
    fit(
        tmp_path,
        stories,
        max_iters=99,
        early_stopping_patience=2,
        learning_rate=1e-3,
        callbacks=[ruin],
        **keys,
    )
    losses = column(tmp_path, "val_loss")
    assert list(losses) == [0, 5, 10, 15]
    assert column(tmp_path, "test_loss") == {15: pytest.approx(losses[5])} and losses[15] > losses[5]
    assert [row["step"] for row in read_rows(tmp_path / "metrics.csv")].count("15") == 1


@pytest.mark.parametrize(
    "metric, best, last", [("val_loss", 12, 12), ("val_reward", 4, 10), ("val_regret", 8, 12)]
)
def test_best_metric_picks_the_best_checkpoint_and_counts_the_patience(tmp_path, stories, metric, best, last):
    class Judge:
        def on_validation_end(self, step, metrics, **_):
            metrics["val_reward"] = metrics["val_regret"] = {2: 5, 4: 9, 8: 1}.get(step, 7)

    keys = dict(best_metric=metric, eval_interval=2, early_stopping_patience=3, callbacks=[Judge()])
    fit(tmp_path, stories, max_iters=6, **keys)
    assert fit(tmp_path, stories, max_iters=12, init_from="resume", **keys)["step"] == last
    assert read_pointer(tmp_path, "best_ckpt").name.startswith(f"ckpt_iter_{best}_")


def test_best_metric_must_be_a_column_and_cannot_change(tmp_path, stories):
    with pytest.raises(UserError, match="val_accuracy is not a column.*val_bits_per_byte"):
        fit(tmp_path, stories, best_metric="val_accuracy")
    assert not column(tmp_path, "train_loss")
    fit(tmp_path, stories, best_metric="train_loss", max_iters=1)
    with pytest.raises(UserError, match="best_metric='val_loss' conflicts"):
        fit(tmp_path, stories, best_metric="val_loss", init_from="resume")


def test_hooks_from_a_config_file(tmp_path, stories):
    (tmp_path / "hooks.py").write_text(
        """
class Halve:
    def on_validation_end(self, step, batch, model, optimizers, metrics):
        metrics["val_note"] = metrics["val_loss"] + 1
        for group in optimizers[0].param_groups:
            group["lr"] /= 2

def prepare_batch(batch):
    batch.scored[:, 1:] = False

callbacks = [Halve()]
decay_lr = False
"""
    )
    for more in ({"max_iters": 5}, {"init_from": "resume"}):
        final = train.main(
            [str(tmp_path / "hooks.py"), *flags(tmp_path / "run", stories, use_bst=True, **more)]
        )
    rates = column(tmp_path / "run", "lr")
    assert (rates[1], rates[5], rates[6], rates[10]) == (0.005, 0.005, 0.0025, 0.0025)
    assert column(tmp_path / "run", "val_note")[10] == final["val_loss"] + 1 and final["avg_valid_pairs"] <= 3


def test_star_graphs_report_accuracy_and_print_paths(tmp_path, capsys):
    keys = dict(stargraph_degree=1, stargraph_path_length=2, stargraph_max_nodes=8, n_embd=32, batch_size=32)
    keys |= dict(max_iters=400, decay_lr=False, learning_rate=3e-3, eval_interval=25, optimizer="muon")
    final = fit(tmp_path, "stargraph", use_bst=True, early_stopping_accuracy=1.0, print_samples=True, **keys)
    assert column(tmp_path, "val_accuracy")[0] < 0.2 and final["val_accuracy"] == 1 and final["step"] < 400
    assert "=" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.slow
def test_wandb_offline_gets_config_metrics_samples_and_the_checkpoint_of_a_resumed_run(tmp_path, stories):
    env = {name: str(tmp_path / "home") for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR")}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    fit(tmp_path, stories, max_iters=5)
    run_id = newest_checkpoint(tmp_path).loop["run_id"]
    arguments = flags(tmp_path, stories, wandb_log=True, print_samples=True, init_from="resume")
    finish(start("train.py", *arguments, env=env))
    [log] = tmp_path.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    last = read_pointer(tmp_path, "latest_ckpt").name
    for expected in ("n_embd", "grad_norm", "val_loss", "samples", f"model-{run_id}", last):
        assert expected.encode() in log.read_bytes()


def test_wandb_is_optional_and_its_failure_is_a_warning(tmp_path, stories, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)  # importing it now fails
    fit(tmp_path / "off", stories, max_iters=1)
    assert "wandb" not in capsys.readouterr().err
    assert fit(tmp_path / "on", stories, wandb_log=True)["step"] == 10
    assert capsys.readouterr().err.count("wandb failed") == 1


def test_what_callbacks_add_cannot_make_a_checkpoint_unreadable(tmp_path, stories):
    add = At([10], lambda metrics, **_: metrics.update(a=np.float64(0.5), b=torch.tensor(2.0)))
    fit(tmp_path / "run", stories, callbacks=[add])
    assert newest_checkpoint(tmp_path / "run").loop["metrics"].items() >= {"a": 0.5, "b": 2.0}.items()
    add.state_dict = lambda: {"array": np.zeros(2)}
    with pytest.raises(UserError, match="plain Python values"):
        fit(tmp_path / "other", stories, callbacks=[add])


@pytest.mark.parametrize("fast", [False, True])
def test_emulated_half_precision_is_never_chosen_and_warned_of(monkeypatch, capsys, fast):
    monkeypatch.setattr(hardware, "has_fast_bfloat16", lambda device: fast)
    monkeypatch.delenv("NANOBST_DTYPE")
    cpu = torch.device("cpu")
    assert hardware.pick_dtype("auto", cpu) == (torch.bfloat16 if fast else torch.float32)
    assert hardware.pick_dtype("float32", cpu) == torch.float32 and not capsys.readouterr().err
    assert hardware.pick_dtype("bfloat16", cpu) == torch.bfloat16
    assert ("emulates bfloat16" in capsys.readouterr().err) != fast
