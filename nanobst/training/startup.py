"""From the user's keys to a run's config, its data and its starting point.

The config is merged from plain dicts. Each of these overrides those before it: the defaults of `Config`, the model's
defaults, what the data suggests, a checkpoint's keys, the user's keys, and what the data or the weights require.
"""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from nanobst import hardware, models, user_files
from nanobst.checkpoint import run_folder
from nanobst.checkpoint.format import Checkpoint, Weights
from nanobst.checkpoint.metrics_file import last_row
from nanobst.config import FIXED_KEYS, LAUNCH_KEYS, Config
from nanobst.data import contamination, dataset_keys
from nanobst.data.dataset_keys import anchored, is_task
from nanobst.data.datasets import Dataset, eos_of, load_dataset
from nanobst.errors import UserError, require, say, warn
from nanobst.keys import keys_of, values_of
from nanobst.memory import layouts
from nanobst.training import recording
from nanobst.training.progress import Progress
from nanobst.user_files import DATA_KEYS, named_schemas
from nanobst.world import World


class Start(NamedTuple):
    config: Config
    dataset: Dataset
    progress: Progress
    checkpoint: Checkpoint | None  # to load into the model once it is sharded: a resumed run, or its own kind
    pretrained: Weights | None  # of another kind of model, to build this one around


def launch_config(given: dict[str, Any]) -> Config:
    """Enough of the config to find the device and the run folder. The rest may come from a checkpoint."""
    return Config(**{name: given[name] for name in LAUNCH_KEYS if name in given})


def start_run(given: dict[str, Any], world: World, cleanup: ExitStack) -> Start:
    """Locks the run folder until `cleanup` closes, but changes nothing in it."""
    launch = launch_config(given)
    resume_from = world.from_rank_0(_claim_folder, launch, "init_from" in given, cleanup)
    progress = Progress(given={name: given[name] for name in FIXED_KEYS if name in given})
    checkpoint, weights = None, None

    # The keys, the data and the weights.
    if resume_from is not None:
        from nanobst.training import resuming

        checkpoint = resuming.open_run(resume_from, given)
        keys = resuming.merge_keys(given, checkpoint, resume_from)
        config, dataset = with_data(keys, checkpoint, is_new=False)
        progress = resuming.checked_progress(given, config, dataset, checkpoint, resume_from)
    elif launch.init_from not in ("scratch", "resume"):
        from nanobst.training import pretrained

        base = pretrained.open_source(launch.init_from, given)
        keys, adapted = pretrained.shape_keys(given, base)
        config, dataset = with_data(keys, adapted)
        contamination.refuse_seen(config, dataset, base.config, base.loop)
        checkpoint, weights = pretrained.weights_for(config, dataset, base, adapted)
        progress.base_fingerprint = base.fingerprint() if world.rank == 0 else ""
        progress.seen = base.loop.get("seen", {})
    else:
        config, dataset = with_data(given, None)
    # A config file may serve several models, so its keys pass in silence.
    known = {*(config.file_keys or ()), *getattr(given, "from_files", ())}
    if ignored := (given.get("file_keys") or {}).keys() - known:
        say(f"this model and data have no use for {models.listed(ignored)}")
    progress.data_fingerprint = dataset.fingerprint
    progress.seen = contamination.seen_after(dataset, progress.seen)
    progress.set_length(config, 0 if dataset.train.endless else dataset.train.size)

    if config.tensorboard_log and not config.eval_only:
        require("tensorboard", "tensorboard")
    if resume_from is None and not config.eval_only:
        _refuse_untrained_plain_writing(config)

    # What the machine decides.
    if config.compile and (config.eval_only or not hardware.can_compile(world.device)):
        config = replace(config, compile=False)
    config = layouts.settle(config, dataset.train, world, hardware.pick_dtype(config.dtype, world.device))
    if not config.eval_only:
        _check_schedule(config, progress)
    return Start(config, dataset, progress, checkpoint, weights)


def with_data(keys: dict[str, Any], start: Checkpoint | None, is_new: bool = True) -> tuple[Config, Dataset]:
    """Read the data, with the tokenizer of `start` if there is one, and merge its keys with these."""
    keys = with_file_keys(keys)
    if is_task(keys.get("test_dataset")) or keys["test_keys"]:
        keys.setdefault("test_fraction", Config.val_fraction)  # or the test would share validation's prompts
    draft = models.with_default_keys(keys)
    may_grow = is_new and not draft.eval_only
    dataset = load_dataset(draft, start.tokenizer if start else None, may_grow)

    size, eos_id = dataset.tokenizer.vocab_size, eos_of(draft, dataset.tokenizer)
    if start and may_grow and size > start.tokenizer.vocab_size:
        first = min([*start.config.new_token_ids, start.tokenizer.plain_size])
        keys |= {"new_token_ids": tuple(range(first, size))}
        draft = replace(draft, vocab_size=max(size, draft.vocab_size))
    if 0 < draft.vocab_size < size:
        raise UserError(
            f"vocab_size={draft.vocab_size} is too small for this data's {size} tokens; "
            "leave it out, or use data and a gpt_mode that fit the model"
        )
    if eos_id >= (size := draft.vocab_size or size):
        raise UserError(f"eos_id={eos_id} is not a token of this vocabulary; set it to one below {size}")
    required = dataset.required | {"vocab_size": size, "eos_id": eos_id}
    required |= {name: anchored(getattr(draft, name)) for name in DATA_KEYS}  # to resume from anywhere
    required["checker"] = draft.checker and user_files.spelled(draft.checker)
    config = models.with_default_keys(dataset.defaults | keys | required)
    if start is not None and config.block_size > start.config.context_size:
        raise UserError(
            f"this data needs block_size={config.block_size}, and the model has {start.config.context_size}"
        )
    splits = [split for split in (dataset.train, dataset.val, dataset.test) if split]
    return models.with_keys_for_data(config, splits), dataset


def with_file_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """With a value for each key that the run's model, architecture, tasks and checker declare, and for no other."""
    given, chosen = keys.get("file_keys") or {}, models.model_keys(keys)
    draft = models.with_default_keys(keys)
    for file, schema in named_schemas(vars(draft) | chosen).items():
        if clashes := keys_of(schema).keys() & keys_of(Config).keys():
            raise UserError(f"{file} declares {min(clashes)}, which is a key of nanoBST already; rename it")

    values = chosen["file_keys"] or {}
    for file, schema in named_schemas({"dataset": draft.dataset, "checker": draft.checker}).items():
        for name, value in values_of(schema, given).items():
            if values.setdefault(name, value) != value:
                raise UserError(
                    f"{file} and another of this run's files declare {name}, with the defaults {value!r} and "
                    f"{values[name]!r}; set it for both, or rename one"
                )
    # A held-out task's own defaults go in val_keys or test_keys, where they differ from training's values.
    unchanged = replace(draft, val_keys=None, test_keys=None)
    for split in dataset_keys.HELD_OUT:
        own = {}
        for name, value in dataset_keys.task_keys(unchanged, split).items():
            if name not in vars(draft) and values.setdefault(name, value) != value:
                own[name] = value
        chosen[f"{split}_keys"] = own | dataset_keys.changed_keys(draft, split) or None

    for name, value in values.items():
        try:
            json.dumps(value)
        except TypeError:
            raise UserError(f"the key {name} is saved, so it must be a number, text or a list") from None
    return keys | chosen | {"file_keys": values or None}


def foresee(given: dict[str, Any]) -> tuple[Config, dict[str, str]]:
    """The config of a new run with these keys, and the digests that it would record of its data and base model."""
    keys, start, fingerprint = given, None, ""
    if given.get("init_from", "scratch") not in ("scratch", "resume"):
        from nanobst.training import pretrained

        base = pretrained.open_source(given["init_from"], given)
        (keys, start), fingerprint = pretrained.shape_keys(given, base), base.fingerprint()
    config, dataset = with_data(keys, start)
    return config, recording.data_digests(dataset, fingerprint)


def _refuse_untrained_plain_writing(config: Config) -> None:
    has_frozen_base = config.init_from not in ("scratch", "resume") and config.freeze
    if config.model_name == "bst" and config.bst_head_only_with_goal and not has_frozen_base:
        raise UserError(
            "with bst_head_only_with_goal, a BST never learns to write without a goal; start from a GPT with "
            "--init_from and --freeze=forward_encoder,token_embedding,lm_head, or use --model=joint_bst"
        )


def _check_schedule(config: Config, progress: Progress) -> None:
    """Say what was fitted to the run. What the user set is kept, with a warning if it does not suit the run."""
    if config.lr_schedule == "function":
        raise UserError(
            "this run's lr_schedule is a function, which is not saved; give its config file again, "
            "or choose another as in --lr_schedule=cosine"
        )
    if config.max_seconds:
        say("with max_seconds, this run's length and curve depend on the machine and on how busy it is")
    step, last, schedule = progress.step, progress.last_step, progress.schedule(config)
    if not config.decay_lr or callable(config.lr_schedule) or step >= last:
        return
    if schedule.min_lr > config.learning_rate:
        warn(f"min_lr={schedule.min_lr:g} is above learning_rate, so the rate will climb; lower min_lr")
    if config.has_budget:
        ignored = "" if config.lr_decay_iters is None else ", whatever lr_decay_iters says"
        return say(f"the learning rate falls as the budget is spent{ignored}")
    if fitted := [f"{name}={getattr(schedule, name):g}" for name in config.fitted_keys]:
        say(f"fitted to this run of {last} steps: {', '.join(fitted)}")
    warmup, end, fix = schedule.warmup_iters, schedule.lr_decay_iters, f"--lr_decay_iters={last} fits it"
    if warmup >= last:
        warn(f"warmup_iters={warmup} outlasts this run of {last} steps; lower it")
    elif last - end >= (last - step) / 2:
        warn(f"from step {max(step, end)} on the rate stays at min_lr; {fix}")
    elif end > 2 * last:
        warn(f"this run ends long before lr_decay_iters={end}, at a high rate; {fix}")


# ---- The run folder


def _claim_folder(launch: Config, names_its_start: bool, cleanup: ExitStack) -> Path | None:
    """Returns the checkpoint to resume from, if any."""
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


def is_complete(config: Config, dataset: Dataset, progress: Progress, world: World) -> bool:
    """Whether a resumed run has made its updates, its last validation and its test. If so, this says it."""
    if not (progress.is_finished(config) and progress.is_validated):
        return False
    is_tested = dataset.test and config.log_to_file and not config.skip_test
    if is_tested and "test_loss" not in last_row(config.run_dir / "metrics.csv"):
        return False
    if world.rank == 0:
        run_folder.mark_finished(config.run_dir)
    say(f"this run finished at step {progress.step}; raise the limit that ended it to extend it")
    return True


def starts_from_own_folder(config: Config) -> bool:
    """Whether `init_from` names the run that this one overwrites, or one of its files."""
    source, folder = Path(config.init_from).expanduser(), config.run_dir
    is_path = config.init_from not in ("scratch", "resume") and source.exists()
    if not (is_path and run_folder.checkpoints_in(folder)):
        return False
    return any(folder.samefile(place) for place in (source, source.parent, source.resolve().parent))
