"""Go on from a checkpoint: its keys hold unless they are given again, and its shape and data cannot change."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from nanobst import models, user_files
from nanobst.checkpoint import run_folder
from nanobst.checkpoint.format import Checkpoint, read_checkpoint
from nanobst.config import BUILT_IN_ARCHS, CODE_KEYS, OWN_RATES, SHAPE_KEYS, Config
from nanobst.data import split_keys, unseen
from nanobst.data.datasets import Dataset
from nanobst.errors import UserError, say
from nanobst.keys import checked, keys_of, keys_with
from nanobst.training.pretrained import open_source
from nanobst.training.progress import Progress

LAUNCH_KEYS, FIXED_ON_RESUME = keys_with(Config, "launch"), (*SHAPE_KEYS, *keys_with(Config, "fixed"))


def open_run(path: Path, given: dict[str, Any]) -> tuple[Checkpoint, Progress]:
    is_nanogpt = path.name == run_folder.NANOGPT_CHECKPOINT
    checkpoint = open_source(str(path), {}) if is_nanogpt else read_checkpoint(path, verify=False)
    if not (checkpoint.loop or given.get("eval_only")):
        raise UserError(f"{path} holds only weights; start a new run from it with --init_from={path}")
    position = checkpoint.step * checkpoint.config.sequences_per_step  # for nanoGPT's, which saves none
    progress = Progress(step=checkpoint.step, sequences=position, metrics={"step": checkpoint.step})
    saved = {
        spec.name: checkpoint.loop[spec.name] for spec in fields(Progress) if spec.name in checkpoint.loop
    }
    return checkpoint, replace(progress, **saved)


def saved_keys(
    given: dict[str, Any], checkpoint: Checkpoint, progress: Progress, path: Path
) -> dict[str, Any]:
    _refuse_conflicts(given, checkpoint, progress, path)
    saved = _inherited(checkpoint)
    fixed = {name: saved[name] for name in FIXED_ON_RESUME}
    if saved["arch"] not in BUILT_IN_ARCHS:  # its file may have been moved
        del fixed["arch"]
    flags = given.get("file_keys") or {}
    merged = {"file_keys": (saved["file_keys"] or {}) | flags}
    for split in split_keys.HELD_OUT:
        named = given.get(split_keys.DATA_KEY[split])
        is_new = named is not None and not split_keys.is_same_data(named, saved[split_keys.DATA_KEY[split]])
        changes = checked(keys_of(Config)[f"{split}_keys"], given.get(f"{split}_keys")) or {}
        kept = split_keys.keys_after(checkpoint.config, split, named, but=flags if is_new else ())
        merged[f"{split}_keys"] = kept | changes
    return saved | given | fixed | merged


def check_run(
    config: Config, dataset: Dataset, checkpoint: Checkpoint, progress: Progress, path: Path
) -> None:
    if config.eval_only:
        name = "test" if config.val_dataset and dataset.test else "val"
        unseen.require_held_out(config, dataset, checkpoint.config, checkpoint.loop, name)
    elif progress.data_fingerprint not in ("", dataset.fingerprint):
        raise UserError(
            f"dataset={config.dataset!r} is not the data that {path} was trained on "
            f"({_as_saved(checkpoint.config.dataset)!r} as it was then); restore it and its keys, or start a new run "
            f"with --init_from={path}"
        )
    unseen.refuse_seen(config, dataset, checkpoint.config, checkpoint.loop)
    models.check_tensors(checkpoint.shapes(), models.tensor_shapes(config), str(path), config)


def report_changes(
    config: Config, given: dict[str, Any], checkpoint: Checkpoint, progress: Progress, path: Path
) -> None:
    saved = _inherited(checkpoint)
    changed = ", ".join(_changes(saved, config))
    say(f"resuming from {path} at step {progress.step}" + (changed and f"; changed: {changed}"))
    if missing := [
        name for name in checkpoint.loop.get("code_keys", []) if name in CODE_KEYS and name not in given
    ]:
        say(f"the run had {' and '.join(missing)}, which only its config file can bring back")
    if any(getattr(config, name) != saved[name] for name in ("learning_rate", *OWN_RATES, "decay_lr")):
        progress.learning_rates = []  # the saved rates give way to the new keys


def _inherited(checkpoint: Checkpoint) -> dict[str, Any]:
    return {name: value for name, value in checkpoint.config.to_dict().items() if name not in LAUNCH_KEYS}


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
    if "arch" in given and not {given["arch"], saved.arch} & set(BUILT_IN_ARCHS):
        del values["arch"]
    for name, (value, old) in values.items():
        if value not in (old, progress.given.get(name, old), spelled_out.get(name, old)):
            raise UserError(
                f"{name}={value!r} conflicts with {name}={_as_saved(old)!r} in {path}; "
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
        if name not in ("file_keys", "split_like")
        and name in now
        and now[name] not in (value, _as_saved(value))
    ]


def _as_saved(value: Any) -> Any:
    """Without the marks that reading a checkpoint puts on the paths of Python files."""
    value = value.removeprefix(user_files.SAVED) if isinstance(value, str) else value
    return user_files.spelled(value) if isinstance(value, str) and value.endswith(".py") else value
