"""Read `[config.py ...] [--key=value ...]` into the keys of a typed dataclass."""

import ast
import difflib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field
from pathlib import Path
from typing import Any, TypeVar

from nanobst.config_files import Setting, Unsaved, refuse_yaml, run_config_file
from nanobst.errors import UserError, warn
from nanobst.file_keys import named_schemas, shipped_schemas
from nanobst.keys import TRUTH, checked, default_of, keys_of
from nanobst.saved_config import repeat_settings
from nanobst.user_files import locate

Options = TypeVar("Options")
HELP = ("-h", "--help")
MAX_VALUES = 100_000  # of one key; range(10**9) costs nothing until each of its values is checked
IGNORE = "ignore_keys"  # a flag that lists keys of other models, so that one command can serve them all


class Given(dict[str, Any]):
    """The keys that some arguments set, and for the run's record, those arguments and their config files."""

    def __init__(self, keys: Mapping[str, Any], arguments: Sequence[str | Setting] = ()) -> None:
        super().__init__(keys)
        self.arguments = list(arguments)
        self.files: dict[Path, bytes] = {}


def asks_for_help(word: object) -> bool:
    return isinstance(word, str) and word.partition("=")[0] in HELP


def read_overrides(
    schema: type, argv: Sequence[str | Setting], usage: str = "", aliases: Mapping[str, str] | None = None
) -> Given:
    """The keys of `schema` that the arguments set, applied left to right.

    If the schema has `file_keys`, that gets the values of the keys which the model's or task's file declares.
    """
    keys = _with_aliases(schema, aliases)
    given, others = _apply(keys, argv)
    declared = named_schemas(given) if "file_keys" in keys else {}
    for word in filter(asks_for_help, argv):
        from nanobst.key_help import help_text

        print(help_text(schema, str(word).partition("=")[2], usage, aliases or {}, declared))
        sys.exit(0)

    own_keys = {name: spec for own in declared.values() for name, spec in keys_of(own).items()}
    ignored = {name for setting in others if setting.name == IGNORE for name in setting.value.split(",")}
    ignored = (ignored | {IGNORE}) - own_keys.keys() if "file_keys" in keys else set()
    for setting in [setting for setting in others if setting.name not in ignored]:
        is_helper = setting.file and (setting.is_read or not setting.line)
        if setting.name not in own_keys and not is_helper and "file_keys" in keys:
            # So that one config serves several models, and a resumed run need not name its own again.
            own_keys = {
                name: spec for own in shipped_schemas().values() for name, spec in keys_of(own).items()
            } | own_keys
        if spec := own_keys.get(setting.name):
            given["file_keys"] = (given.get("file_keys") or {}) | {spec.name: _value(spec, setting)}
        else:
            _report_unknown(setting, [*keys, *own_keys])
    return given


def declared_keys(schema: type, argv: Sequence[str], aliases: Mapping[str, str] | None = None) -> set[str]:
    """The keys of the model, architecture and task files that the arguments name."""
    given, _ = _apply(_with_aliases(schema, aliases), argv)
    return {name for own in named_schemas(given).values() for name in keys_of(own)}


def read_command(schema: type[Options], argv: Sequence[str], usage: str | None) -> tuple[list[str], Options]:
    """For `PATH... [--key=value ...]`, whose bare words are not config files: those words, and the flags."""
    switches = {name for name, spec in keys_of(schema).items() if spec.type is bool}
    operands: list[str] = []
    flags: list[str] = []
    wants_value = False
    for word in argv:
        is_flag = word.startswith("-")
        (flags if is_flag or wants_value else operands).append(word)
        wants_value = is_flag and "=" not in word and word.lstrip("-") not in switches
    return operands, schema(**read_overrides(schema, flags, usage or ""))


def _with_aliases(schema: type, aliases: Mapping[str, str] | None) -> dict[str, Field]:
    keys = keys_of(schema)
    return keys | {alias: keys[name] for alias, name in (aliases or {}).items()}


def _apply(keys: Mapping[str, Field], argv: Sequence[str | Setting]) -> tuple[Given, list[Setting]]:
    """The values of `keys`, and the other settings: which files declare keys is known only at the end."""
    given = Given({}, argv)
    others: list[Setting] = []
    owed: list[Setting] = []

    def current() -> dict[str, Any]:
        flags = {setting.name: literal(setting.value) for setting in others if not setting.file}
        return flags | {name: given.get(spec.name, default_of(spec)) for name, spec in keys.items()}

    for setting in _settings([word for word in argv if not asks_for_help(word)], keys, current, given.files):
        if isinstance(setting.value, Unsaved):
            owed.append(setting)
        elif spec := keys.get(setting.name):
            given.pop(spec.metadata.get("replaces", ""), None)
            given[spec.name] = _value(spec, setting)
        else:
            others.append(setting)
    for setting in owed:
        if setting.name not in given:
            raise UserError(setting.value.complaint)
    return given, others


def literal(text: Any) -> Any:
    """A flag's value as Python would read it, for a key whose type is not known yet."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(str(text), text))
    except (ValueError, SyntaxError, TypeError):
        return text


def _settings(
    rest: list[Any], keys: Mapping[str, Field], current: Callable[[], dict], files: dict[Path, bytes]
) -> Iterator[Setting]:
    """Lazily, so that a config file sees the values that are `current` by then. `files` gets each one's text."""
    while rest:
        argument = rest.pop(0)
        if isinstance(argument, Setting):
            yield argument
            continue
        if not argument.startswith("-"):
            repeats_a_run = argument.lower().endswith(".json") and "file_keys" in keys
            settings = repeat_settings(argument) if repeats_a_run else run_config_file(argument, current())
            files[locate(argument).resolve()] = locate(argument).read_bytes()
            yield from settings
            continue
        name, equals, text = argument.lstrip("-").partition("=")
        name = name.replace("-", "_")
        yield Setting(name, text if equals else _take_value(keys.get(name), rest))


def _take_value(spec: Field | None, rest: list[str]) -> str:
    """For `--key value`, or a bare `--switch`."""
    has_word = bool(rest) and not rest[0].startswith("--")
    if spec is None:
        return rest.pop(0) if has_word and not rest[0].endswith(".py") else "true"
    if spec.type in (bool, bool | None):
        return rest.pop(0) if has_word and rest[0].lower() in TRUTH else "true"
    if not has_word:
        raise UserError(f"--{spec.name} needs a value, as in --{spec.name}={default_of(spec)}")
    return rest.pop(0)


def _value(spec: Field, setting: Setting) -> Any:
    try:
        if isinstance(setting.value, range | list | tuple) and setting.value[MAX_VALUES:]:
            raise UserError(f"{spec.name} has over {MAX_VALUES:,} values, which is the limit; list fewer")
        return checked(spec, setting.value)
    except UserError as error:
        raise UserError(f"{setting.file}: {error}" if setting.file else str(error)) from None


def _report_unknown(setting: Setting, keys: list[str]) -> None:
    """Helper variables are welcome, but one that looks like a key is most likely a typo."""
    if not setting.file:
        refuse_yaml(str(setting.value))  # microsoft/BST's `--config x.yaml`
        near = nearest(setting.name, keys, cutoff=0.5)
        raise UserError(
            f"unknown key --{setting.name}; " + (f"did you mean --{near}?" if near else "see --help")
        )
    if not setting.line:
        return
    where = f"{setting.file}, line {setting.line}: {setting.name} is not a key"
    # A name that the file goes on to use is probably a helper, so it has to be closer.
    near = nearest(setting.name, keys, cutoff=0.92 if setting.is_read else 0.8)
    if near and not callable(setting.value):
        raise UserError(f"{where}; did you mean {near}? (start a helper's name with _)")
    if not setting.is_read:
        warn(f"{where} and nothing uses it, so it is ignored" + (f"; did you mean {near}?" if near else ""))


def nearest(name: str, keys: Iterable[str], cutoff: float) -> str | None:
    name = "learning_rate" if name == "lr" else name.lower()
    return next(iter(difflib.get_close_matches(name, list(keys), n=1, cutoff=cutoff)), None)
