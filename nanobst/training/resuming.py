"""Go on from a checkpoint: its keys hold unless they are given again, and its shape and data cannot change."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from nanobst import models, user_files
from nanobst.checkpoint.format import Checkpoint
from nanobst.config import CODE_KEYS, SHAPE_KEYS, Config
from nanobst.data.datasets import Dataset, load_dataset
from nanobst.errors import UserError, say
from nanobst.training.progress import Progress
from nanobst.training.schedule import fit_schedule
from nanobst.training.settling import fit_to_data, with_file_keys

# These describe one launch, not the run, so a resumed run does not inherit them.
LAUNCH_KEYS = (
    "out_dir", "experiment_name", "init_from", "overwrite", "eval_only", "device", "backend", "parallel",
    "shard_size", "reshard", "memory_limit", "rank_timeout", "profile_steps",
)  # fmt: skip
FIXED_ON_RESUME = (*SHAPE_KEYS, "tokenizer", "gpt_mode", "optimizer", "freeze", "rules_version")


def resume(given: dict[str, Any], checkpoint: Checkpoint, path: Path) -> tuple[Config, Dataset, Progress]:
    saved = {name: value for name, value in checkpoint.config.to_dict().items() if name not in LAUNCH_KEYS}
    position = checkpoint.step * checkpoint.config.sequences_per_step  # for nanoGPT's, which saves none
    progress = Progress(step=checkpoint.step, sequences=position, metrics={"step": checkpoint.step})
    loop = checkpoint.loop
    progress = replace(progress, **{f.name: loop[f.name] for f in fields(Progress) if f.name in loop})
    if not (loop or given.get("eval_only")):
        raise UserError(f"{path} holds only weights; start a new run from it with --init_from={path}")
    _refuse_conflicts(given, checkpoint, progress, path)

    file_keys = (saved["file_keys"] or {}) | (given.get("file_keys") or {})
    fixed = {name: saved[name] for name in FIXED_ON_RESUME}
    keys: dict[str, Any] = saved | given | fixed | {"file_keys": file_keys}
    config = with_file_keys(Config(**keys))
    dataset = load_dataset(config, checkpoint.tokenizer)
    if progress.data_fingerprint not in ("", dataset.fingerprint) and not config.eval_only:
        raise UserError(
            f"dataset={config.dataset!r} is not the data that {path} was trained on "
            f"({_as_saved(saved['dataset'])!r} as it was then); restore it and its keys, or start a new run with "
            f"--init_from={path}"
        )
    config = fit_to_data(replace(config, **dataset.required), dataset)
    models.check_tensors(checkpoint.shapes(), models.tensor_shapes(config), str(path), config)
    config = fit_schedule(config, dataset, progress, given, before=checkpoint.config)

    changed = _changes(saved, config)
    say(
        f"resuming from {path} at step {progress.step}"
        + (f"; changed: {', '.join(changed)}" if changed else "")
    )
    if missing := [name for name in loop.get("code_keys", []) if name in CODE_KEYS and name not in given]:
        say(f"the run had {' and '.join(missing)}, which only its config file can bring back")
    if any(
        getattr(config, name) != saved[name] for name in ("learning_rate", "muon_learning_rate", "decay_lr")
    ):
        progress.learning_rates = []
    return config, dataset, progress


def _refuse_conflicts(given: dict[str, Any], checkpoint: Checkpoint, progress: Progress, path: Path) -> None:
    saved = checkpoint.config
    values = {name: (given[name], getattr(saved, name)) for name in FIXED_ON_RESUME if name in given}
    spelled_out = {"tokenizer": checkpoint.tokenizer.name, "n_kv_head": saved.kv_heads}
    if "freeze" in given:
        values["freeze"] = Config(freeze=given["freeze"]).freeze, saved.freeze
    if given.get("model"):  # a user's file may have been moved or renamed; its tensors are checked
        values.pop("use_bst", None)
        ours = user_files.shipped_name(given["model"])
        if ours or saved.model_name in user_files.shipped_models():
            values["model"] = ours or given["model"], _as_saved(saved.model_name)
    for name, (value, old) in values.items():
        if value not in (old, progress.given.get(name, old), spelled_out.get(name, old)):
            raise UserError(
                f"{name}={value!r} conflicts with {name}={old!r} in {path}; "
                "drop it, or start a new run in another --out_dir"
            )
    had_a_function = "lr_schedule" in checkpoint.loop.get("code_keys", [])
    if had_a_function and "lr_schedule" not in given and not given.get("eval_only"):
        raise UserError(
            f"the lr_schedule of {path} is a function, which is not saved; give its config file again, "
            "or choose another as in --lr_schedule=cosine"
        )


def _changes(saved: dict[str, Any], config: Config) -> list[str]:
    before, now = (keys | (keys["file_keys"] or {}) for keys in (saved, config.to_dict()))
    return [
        f"{name} {_as_saved(value)!r} -> {now[name]!r}"
        for name, value in before.items()
        if name != "file_keys" and name in now and now[name] not in (value, _as_saved(value))
    ]


def _as_saved(value: Any) -> Any:
    """Without the marks that reading a checkpoint puts on the paths of Python files."""
    if isinstance(value, str) and value.endswith(".py"):
        return user_files.spelled(value.removeprefix(user_files.SAVED))
    return value
