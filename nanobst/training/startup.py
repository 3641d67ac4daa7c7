"""From the user's keys to a run's final config, its data and its starting point."""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanobst import code_files, hardware, models, user_files
from nanobst.checkpoint import run_folder
from nanobst.checkpoint.format import Checkpoint
from nanobst.checkpoint.metrics_file import last_row
from nanobst.config import Config
from nanobst.data import split_keys, unseen
from nanobst.data.assembling import eos_of
from nanobst.data.datasets import Dataset, load_dataset
from nanobst.data.spelling import anchored, is_task
from nanobst.errors import UserError, require, say
from nanobst.file_keys import DATA_KEYS, model_schemas, named_schemas
from nanobst.keys import keys_of, keys_with
from nanobst.memory import layouts
from nanobst.training import hooks, pretrained, recording, resuming, schedule
from nanobst.training.progress import Progress
from nanobst.world import World


def launch_config(given: dict[str, Any]) -> Config:
    """Enough of the config to find the device and the run folder. The rest may come from a checkpoint."""
    return Config(**{name: given[name] for name in keys_with(Config, "launch") if name in given})


def start_run(
    given: dict[str, Any], world: World, cleanup: ExitStack
) -> tuple[Config, Dataset, Checkpoint | None, Progress]:
    """Locks the run folder until `cleanup` closes, but changes nothing in it."""
    # 1. The keys given.
    launch, keys = launch_config(given), given
    progress = Progress(given={name: given[name] for name in resuming.FIXED_ON_RESUME if name in given})
    if launch.init_from == "scratch":
        Config(**given)  # a bad key is refused before any slow work
    path = world.from_rank_0(lambda: _claim_folder(launch, "init_from" in given, cleanup))

    # 2. The checkpoint's: all those of a run that is resumed, or the shape of the weights that this one starts from.
    source = checkpoint = None
    if path is not None:
        checkpoint, progress = resuming.open_run(path, given)
        keys = resuming.saved_keys(given, checkpoint, progress, path)
    elif launch.init_from not in ("scratch", "resume"):
        source = pretrained.open_source(launch.init_from, given)
        progress.base_fingerprint = world.from_rank_0(source.fingerprint)
        keys, checkpoint = _keys_after(source, given)
    if keys.get("lr_schedule") == "function" and not launch.eval_only:
        raise UserError(
            "lr_schedule='function' only marks a run that had one; define `def lr_schedule(step)` in a config file"
        )

    # 3. The data's.
    config, dataset = with_data(keys, checkpoint)
    if path is not None and checkpoint is not None:
        resuming.check_run(config, dataset, checkpoint, progress, path)
    elif source is not None and checkpoint is not None:
        unseen.refuse_seen(config, dataset, source.config, source.loop)
        checkpoint = pretrained.weights_for(config, source, checkpoint)
        pretrained.refuse_frozen_twins(config, checkpoint, dataset)
    if path is None and not config.eval_only:
        pretrained.refuse_untrained_plain_writing(config, has_base=source is not None)

    # 4. Those that are fitted to the run's length and to the machine.
    config = schedule.fit_schedule(
        config, dataset, progress, given, checkpoint.config if path and checkpoint else None
    )
    if path is not None and checkpoint is not None:
        resuming.report_changes(config, given, checkpoint, progress, path)
    config = layouts.settle(config, dataset.train, world, hardware.pick_dtype(config.dtype, world.device))
    if config.compile and (config.eval_only or not hardware.can_compile(world.device)):
        config = replace(config, compile=False)

    if config.tensorboard_log and not config.eval_only:
        require("tensorboard", "tensorboard")
    hooks.start_callbacks(config.callbacks, progress.callback_states)
    progress.data_fingerprint = dataset.fingerprint
    progress.seen = unseen.seen_after(dataset, source.loop.get("seen", {}) if source else progress.seen)
    progress.run_id = world.from_rank_0(lambda: progress.run_id)
    return config, dataset, checkpoint, progress


def _keys_after(source: Checkpoint, given: dict[str, Any]) -> tuple[dict[str, Any], Checkpoint]:
    keys, start = pretrained.shape_keys(given, source)
    is_imported = not source.loop and source.config.dataset == Config.dataset
    return ({} if is_imported else unseen.split_keys_after(source.config, given)) | keys, start


def with_file_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """With a value for each key that the run's model, architecture, tasks and checker declare, and for no other."""
    config = models.with_default_keys(keys)
    given, config = config.file_keys or {}, models.choose_model(config, config.model_name)
    files = config.to_dict() | {"model": config.model_name}
    for file, schema in named_schemas(files).items():
        if clashes := keys_of(schema).keys() & keys_of(Config).keys():
            raise UserError(f"{file} declares {min(clashes)}, which is a key of nanoBST already; rename it")
    values: dict[str, Any] = {}
    for schema in model_schemas(config.model_name, config.arch).values():
        values |= config.values_of(schema)
    declared = replace(config, file_keys=given)
    for file, schema in named_schemas({name: files[name] for name in ("dataset", "checker")}).items():
        for name, value in declared.values_of(schema).items():
            if values.setdefault(name, value) != value:
                raise UserError(
                    f"{file} and another of this run's files declare {name}, with the defaults {value!r} and "
                    f"{values[name]!r}; set it for both, or rename one"
                )
    by_split = {}  # a held-out split's own defaults are saved there, if they are not training's
    for split in split_keys.HELD_OUT:
        own = split_keys.task_keys(replace(declared, val_keys=None, test_keys=None), split)
        own = {name: x for name, x in own.items() if name not in files and values.setdefault(name, x) != x}
        by_split[f"{split}_keys"] = own | split_keys.changed_keys(config, split) or None
    if ignored := (config.file_keys or {}).keys() - values.keys():
        say(f"this model and data have no use for {models.listed(ignored)}")
    for name, value in values.items():
        try:
            json.dumps(value)
        except TypeError:
            raise UserError(
                f"the key {name} is saved with the weights; make it a number, text or a list"
            ) from None
    return keys | {
        "model": config.model,
        "arch": config.arch,
        "use_bst": config.use_bst,
        "file_keys": values or None,
        **by_split,
    }


def with_data(keys: dict[str, Any], start: Checkpoint | None) -> tuple[Config, Dataset]:
    """The data may suggest keys and require others. Its tokenizer is that of `start`, if there is one."""
    keys = with_file_keys(keys)
    if isinstance(keys.get("split_like"), str):
        keys["split_like"] = unseen.split_of(keys["split_like"]) if keys["split_like"] else None
    if is_task(keys.get("test_dataset")) or keys["test_keys"]:
        keys.setdefault("test_fraction", Config.val_fraction)  # or the test would share validation's prompts
    if not keys.get("dry_run"):  # preparing data can take long, so the record's code is read before that
        code_files.sources(keys, {})
        code_files.library_as_imported()
    dataset = load_dataset(models.with_default_keys(keys), start.tokenizer if start else None)
    config = models.with_default_keys(dataset.defaults | keys | dataset.required)
    size = dataset.tokenizer.vocab_size
    if start is not None and config.block_size > start.config.context_size:
        raise UserError(
            f"this data needs block_size={config.block_size}, and the model has {start.config.context_size}"
        )
    if 0 < config.vocab_size < size:
        raise UserError(
            f"vocab_size={config.vocab_size} is too small for this data's {size} tokens; "
            "leave it out, or use data and a gpt_mode that fit the model"
        )
    vocab_size, eos_id = config.vocab_size or size, eos_of(config, dataset.tokenizer)
    if eos_id >= vocab_size:
        raise UserError(
            f"eos_id={eos_id} is not a token of this vocabulary; set it to one below {vocab_size}"
        )
    paths = {name: anchored(getattr(config, name)) for name in DATA_KEYS}  # to resume from anywhere
    checker = config.checker and user_files.spelled(config.checker)
    config = replace(config, vocab_size=vocab_size, eos_id=eos_id, checker=checker, **paths)
    splits = [split for split in (dataset.train, dataset.val, dataset.test) if split]
    return models.with_keys_for_data(config, splits), dataset


def foreseen_data(given: dict[str, Any]) -> dict[str, str]:
    """The digests of the data and the base model that a new run with these keys would record."""
    if given.get("init_from", "scratch") in ("scratch", "resume"):
        return recording.data_digests(with_data(given, None)[1], "")
    source = pretrained.open_source(given["init_from"], given)
    return recording.data_digests(with_data(*_keys_after(source, given))[1], source.fingerprint())


def _claim_folder(launch: Config, names_its_start: bool, cleanup: ExitStack) -> Path | None:
    """The checkpoint to resume from, if any."""
    folder = launch.run_dir
    if not launch.eval_only:
        if stranger := run_folder.foreign_file(folder):
            raise UserError(
                f"training would replace {stranger}, which nanoBST did not write; use another --out_dir"
            )
        cleanup.enter_context(run_folder.claimed(folder))
    if launch.init_from == "resume":
        if newest := run_folder.newest_checkpoint(folder):
            return newest.path
        if run_folder.holds_a_run(folder):
            return folder / run_folder.NANOGPT_CHECKPOINT
        if launch.eval_only:
            raise UserError(f"{folder} holds no checkpoint to score; check --out_dir")
        say(f"{folder} holds no checkpoint to resume, so this run starts from scratch")
    elif launch.eval_only and launch.init_from == "scratch":
        if run_folder.holds_a_run(folder) and not names_its_start:
            raise UserError(
                f"to score the run in {folder}, add --init_from=resume; for new weights, --init_from=scratch"
            )
        say("with init_from=scratch, these are the scores of an untrained model")
    elif run_folder.holds_a_run(folder) and not (launch.overwrite or launch.eval_only):
        raise UserError(
            f"{folder} already holds a run; use --init_from=resume, another --out_dir, or --overwrite=True"
        )
    return None


def starts_from_own_folder(config: Config) -> bool:
    """Whether `init_from` names the run that this one overwrites, or one of its files."""
    source, folder = Path(config.init_from).expanduser(), config.run_dir
    if (
        config.init_from in ("scratch", "resume")
        or not source.exists()
        or not run_folder.checkpoints_in(folder)
    ):
        return False
    return any(folder.samefile(place) for place in (source, source.parent, source.resolve().parent))


def has_work_left(config: Config, dataset: Dataset, progress: Progress) -> bool:
    """Whether a run that has made all its updates was cut short of its last validation or its test."""
    if "val_loss" not in progress.metrics:
        return True
    if dataset.test is None or not config.log_to_file:
        return False
    return "test_loss" not in last_row(config.run_dir / "metrics.csv")
