"""Go on from a checkpoint: its keys hold unless they are given again, and its shape and data cannot change."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from nanobst import user_files
from nanobst.checkpoint import run_folder
from nanobst.checkpoint.format import Checkpoint, read_checkpoint
from nanobst.config import BUILT_IN_ARCHS, CODE_KEYS, FIXED_KEYS, LAUNCH_KEYS, OWN_RATES, Config
from nanobst.data import contamination, dataset_keys
from nanobst.data.datasets import Dataset
from nanobst.errors import UserError, say
from nanobst.keys import checked, keys_of
from nanobst.training.progress import Progress


def open_run(path: Path, given: dict[str, Any]) -> Checkpoint:
    if path.name == run_folder.NANOGPT_CHECKPOINT:
        from nanobst.interop.opening import open_model

        checkpoint = open_model(str(path))
    else:
        checkpoint = read_checkpoint(path, verify=False)  # finding it has verified it
    if not (checkpoint.loop or given.get("eval_only")):
        raise UserError(f"{path} holds only weights; start a new run from it with --init_from={path}")
    return checkpoint


def merge_keys(given: dict[str, Any], checkpoint: Checkpoint, path: Path) -> dict[str, Any]:
    """The saved keys, and over them those `given` that may change."""
    old, flags = checkpoint.config, given.get("file_keys") or {}
    specs = keys_of(Config)
    given = {name: checked(specs[name], value) if name in specs else value for name, value in given.items()}
    _refuse_conflicts(given, checkpoint, path)
    keys = {name: value for name, value in old.to_dict().items() if name not in LAUNCH_KEYS}
    outgrows_schedule = old.lr_decay_iters == old.max_iters < given.get("max_iters", 0)
    if outgrows_schedule and not checkpoint.loop.get("keeps_schedule"):
        keys["lr_decay_iters"] = given["max_iters"]  # or the longer run would go on at the floor
    keys |= {name: value for name, value in given.items() if name not in FIXED_KEYS}
    if old.arch not in BUILT_IN_ARCHS:  # its file may have been moved
        keys["arch"] = given.get("arch", old.arch)
    keys["file_keys"] = (old.file_keys or {}) | flags
    for split in dataset_keys.HELD_OUT:
        named = given.get(data := dataset_keys.DATA_KEY[split])
        is_new = named is not None and not dataset_keys.is_same_data(named, getattr(old, data))
        kept = dataset_keys.keys_after(old, split, named, but=flags if is_new else ())
        keys[f"{split}_keys"] = kept | (given.get(f"{split}_keys") or {})
    return keys


def _refuse_conflicts(given: dict[str, Any], checkpoint: Checkpoint, path: Path) -> None:
    saved, first_given = checkpoint.config, checkpoint.loop.get("given", {})
    values = {name: (given[name], getattr(saved, name)) for name in FIXED_KEYS if name in given}
    spelled_out = {"tokenizer": checkpoint.tokenizer.name, "n_kv_head": saved.kv_heads}
    if given.get("model"):  # a user's file may have been moved or renamed; its tensors are checked
        values.pop("use_bst", None)
        ours = user_files.shipped_name(given["model"])
        if ours or saved.model_name in user_files.shipped_models():
            values["model"] = ours or given["model"], saved.model_name
    if "arch" in given and not {given["arch"], saved.arch} & set(BUILT_IN_ARCHS):
        del values["arch"]
    for name, (value, old) in values.items():
        if value not in (old, first_given.get(name, old), spelled_out.get(name, old)):
            raise UserError(
                f"{name}={value!r} conflicts with {name}={_as_saved(old)!r} in {path}; "
                "drop it, or start a new run in another --out_dir"
            )


def checked_progress(
    given: dict[str, Any], config: Config, dataset: Dataset, checkpoint: Checkpoint, path: Path
) -> Progress:
    """Where the run stands. This refuses other data, and says which keys have changed."""
    old, step, known = checkpoint.config, checkpoint.step, {spec.name for spec in fields(Progress)}
    # nanoGPT saves only the step.
    progress = Progress(step=step, metrics={"step": step}, sequences=step * old.sequences_per_step)
    progress = replace(progress, **{name: x for name, x in checkpoint.loop.items() if name in known})
    if config.eval_only:
        name = "test" if config.val_dataset and dataset.test else "val"
        contamination.require_held_out(config, dataset, old, checkpoint.loop, name)
    elif progress.data_fingerprint not in ("", dataset.fingerprint):
        raise UserError(
            f"dataset={config.dataset!r} is not the data that {path} was trained on ({_as_saved(old.dataset)!r} "
            f"as it was then); restore it and its keys, or start a new run with --init_from={path}"
        )
    contamination.refuse_seen(config, dataset, old, checkpoint.loop)

    before, now = (each.to_dict() | (each.file_keys or {}) for each in (old, config))
    changed = {
        name: f"{name} {_as_saved(value)!r} -> {now[name]!r}"
        for name, value in before.items()
        if name not in (*LAUNCH_KEYS, "file_keys", "split_like")
        and now.get(name, value) not in (value, _as_saved(value))
    }
    listed = f"; changed: {', '.join(changed.values())}" if changed else ""
    say(f"resuming from {path} at step {progress.step}{listed}")
    if missing := {*checkpoint.loop.get("code_keys", [])} & {*CODE_KEYS} - given.keys():
        say(f"the run had {' and '.join(sorted(missing))}, which only its config file can bring back")
    if changed.keys() & {"learning_rate", *OWN_RATES, "decay_lr"}:
        progress.learning_rates = []  # the saved rates give way to the new keys
    return progress


def _as_saved(value: Any) -> Any:
    """Without the marks that reading a checkpoint puts on the paths of Python files."""
    value = value.removeprefix(user_files.SAVED) if isinstance(value, str) else value
    return user_files.spelled(value) if isinstance(value, str) and value.endswith(".py") else value
