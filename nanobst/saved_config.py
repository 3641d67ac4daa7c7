"""A config that a run saved, in a checkpoint or as config.json. Neither ever causes a file of the user's to run."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanobst import run_record, upgrade, user_files
from nanobst.config import BUILT_IN_ARCHS, Config
from nanobst.errors import UserError, first_line, warn
from nanobst.file_keys import DATA_KEYS
from nanobst.keys import Setting, Unsaved, keys_of, keys_with

BUDGETS = ("max_flops", "max_tokens", "max_seconds")


def without_code(config: Config) -> Config:
    """Mark each Python file that the config names, so that it runs only if the user names it again."""
    files = {key: getattr(config, key) for key in DATA_KEYS if user_files.is_task_file(getattr(config, key))}
    files |= {key: value for key in DATA_KEYS if _is_lost_task(value := getattr(config, key))}
    if config.checker:
        files["checker"] = config.checker
    if config.model and config.model not in user_files.shipped_models():
        files["model"] = config.model
    if config.arch not in (*BUILT_IN_ARCHS, *user_files.shipped_archs()):
        files["arch"] = config.arch
    marked: dict[str, Any] = {key: user_files.from_checkpoint(name) for key, name in files.items()}
    return replace(config, **marked) if marked else config


def _is_lost_task(value: Any) -> bool:
    return isinstance(value, str) and value.endswith(".py") and "*" not in value and not os.path.exists(value)


def launch_of(path: Path) -> run_record.Launch | None:
    """The launch that wrote this config.json, be it the run's own or the copy in its record."""
    if (path.parent / run_record.LAUNCH).is_file():
        return run_record.read_launch(path.parent)
    folders = list(run_record.launch_folders(path.parent).values()) if path.name == "config.json" else []
    return run_record.read_launch(folders[-1]) if folders else None


def repeat_settings(name: str) -> list[Setting]:
    """What `train.py RUN/config.json` sets: that run's keys, for a new run beside it."""
    path = Path(name).expanduser().resolve()
    values, launch = _saved_values(name, path), launch_of(path)
    run = (
        launch.folder.parent.parent
        if launch
        else path.parent
        if path.stem == "config"
        else path.with_suffix("")
    )
    unsaved = ["lr_schedule"] if values["lr_schedule"] == "function" else []
    if launch:
        own = run_record.launches(run) or [launch]
        values |= {key: own[0].info["paths"].get(key, values[key]) for key in ("init_from", "tokenizer")}
        values = {key: value for key, value in values.items() if key not in launch.info["fitted"]}
        unsaved += [key for key in launch.info["objects"] if key not in ("model", "arch")]
        if path.parent == run and (changes := run_record.changes_on_the_way(own)):
            warn(
                f"{name} has the keys that the run ended with ({run_record.in_words(text for _, text in changes)}); "
                f"sh {run / run_record.FOLDER / 'repeat.sh'} repeats its curve"
            )
    else:
        warn(
            f"{name} has no record beside it to say whether the run had hooks, or was resumed with other keys"
        )
        if any(values[key] for key in BUDGETS):  # its warm-up was most likely fitted to the budget on the way
            usual = min(Config.warmup_iters, values["max_iters"] // 10)
            values = {key: value for key, value in values.items() if (key, value) != ("warmup_iters", usual)}

    values |= {"out_dir": f"{run}-repeat", "experiment_name": "", "overwrite": False}
    if values["init_from"] == "resume":
        values["init_from"] = (
            "scratch"
            if launch and not own[0].step
            else Unsaved(
                f"{name} does not say what the run started from; add --init_from=scratch, or name its base"
            )
        )
    for key in unsaved:
        values[key] = Unsaved(
            f"this run's {key} was code, which {name} does not hold; put its config file in front of {name}, as "
            f"{run / run_record.FOLDER / 'repeat.sh'} does with the saved copy"
        )
    return [Setting(key, value, name) for key, value in values.items()]


def _saved_values(name: str, path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"there is no config file {name}; check the path")
    saved = upgrade.config(run_record.read_json(path))
    if not {"out_dir", "init_from", "use_bst"} <= saved.keys():
        raise UserError(
            f"{name} is broken JSON, or not the config.json of a run; any other config file is Python"
        )
    if unknown := saved.keys() - keys_of(Config).keys():
        raise UserError(
            f"{name} has the key {min(unknown)}, which this nanoBST lacks; use the code that wrote it"
        )
    try:
        config = without_code(Config(**saved))
    except UserError as error:
        raise UserError(f"{name}: {first_line(error)}") from None
    of_the_launch = set(keys_with(Config, "launch")) - {"device", "init_from"}
    values = config.to_dict() | {"model": config.model_name}
    values = {
        key: value for key, value in values.items() if key not in (*of_the_launch, "use_bst", "file_keys")
    }
    return (config.file_keys or {}) | values
