"""A config that a run saved, in a checkpoint or as config.json. Neither ever causes a file of the user's to run."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanobst import run_record, upgrade, user_files
from nanobst.config import BUILT_IN_ARCHS, Config
from nanobst.errors import UserError, first_line, warn
from nanobst.keys import Setting, Unsaved, keys_of, keys_with
from nanobst.user_files import DATA_KEYS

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


def launches_behind(path: Path) -> list[run_record.Launch]:
    """Those of the run whose config.json this is, up to the one that wrote it. It may be a copy in the record."""
    if (path.parent / run_record.LAUNCH).is_file():
        return [run_record.launches(path.parents[2])[0], run_record.read_launch(path.parent)]
    return run_record.launches(path.parent) if path.name == "config.json" else []


def repeat_settings(name: str) -> list[Setting]:
    """What `train.py RUN/config.json` sets: that run's keys, for a new run beside it."""
    path = Path(name).expanduser().resolve()
    values, launches = _saved_values(name, path), launches_behind(path)
    run = path.parent if path.stem == "config" else path.with_suffix("")
    run = launches[0].folder.parents[1] if launches else run
    script = run / run_record.FOLDER / "repeat.sh"
    unsaved = ["lr_schedule"] if values["lr_schedule"] == "function" else []
    if launches:
        first, last = launches[0], launches[-1]
        values = {key: value for key, value in values.items() if key not in last.info["fitted"]}
        values |= first.info["paths"]
        if values["init_from"] == "resume" and first.step == 0:  # it found nothing to resume
            values["init_from"] = "scratch"
        unsaved += [key for key in last.info["objects"] if key not in ("model", "arch")]
        if path.parent == run and (changes := run_record.describe(run_record.changes_on_the_way(launches))):
            warn(f"{name} has the keys that the run ended with ({changes}); sh {script} repeats its curve")
    else:
        warn(f"{name} has no record beside it to say if the run had hooks, a fitted schedule or other keys")

    if values["init_from"] == "resume":
        values["init_from"] = Unsaved(
            f"{name} does not say what the run started from; add --init_from=scratch, or name its base"
        )
    for key in unsaved:
        values[key] = Unsaved(
            f"this run's {key} was code, which {name} does not hold; put its config file in front of {name}, as "
            f"{script} does with the saved copy"
        )
    values |= {"out_dir": f"{run}-repeat", "experiment_name": "", "overwrite": False}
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
