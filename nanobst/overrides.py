"""Read `[config.py ...] [--key=value ...]`, from left to right, into the keys of a dataclass."""

import ast
import builtins
import difflib
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field
from pathlib import Path
from typing import Any, TypeVar

from nanobst import user_files
from nanobst.errors import UserError, warn
from nanobst.keys import TRUTH, Setting, Unsaved, checked, default_of, keys_of
from nanobst.user_files import named_schemas, shipped_schemas

Options = TypeVar("Options")
MAX_VALUES = 100_000  # of one key; range(10**9) costs nothing until each of its values is checked
IGNORE = "ignore_keys"  # a flag that lists keys of other models, so that one command can serve them all


class Given(dict[str, Any]):
    """The keys that some arguments set, and for the run's record, those arguments and their config files."""

    def __init__(self, keys: Mapping[str, Any], arguments: Sequence[str | Setting] = ()) -> None:
        super().__init__(keys)
        self.arguments = list(arguments)
        self.files: dict[Path, bytes] = {}
        self.from_files: set[str] = set()  # the `file_keys` that config files set


def read_overrides(
    schema: type, argv: Sequence[str | Setting], usage: str = "", aliases: Mapping[str, str] | None = None
) -> Given:
    """The keys of `schema` that the arguments set. Those that a model's or task's file declares go in `file_keys`."""
    keys = _with_aliases(schema, aliases)
    given, others = _apply(keys, argv)
    takes_files = "file_keys" in keys
    schemas = named_schemas(given) if takes_files else {}
    for word in filter(asks_for_help, argv):
        from nanobst.key_help import help_text

        print(help_text(schema, str(word).partition("=")[2], usage, aliases or {}, schemas))
        sys.exit(0)

    declared = _keys_in(schemas)
    if takes_files:
        ignored = {name for setting in others if setting.name == IGNORE for name in setting.value.split(",")}
        others = [setting for setting in others if setting.name not in {*ignored, IGNORE} - declared.keys()]
        if any(setting.name not in declared and not setting.is_helper for setting in others):
            # So that one config serves several models, and a resumed run need not name its own again.
            declared = _keys_in(shipped_schemas()) | declared
    for setting in others:
        if spec := declared.get(setting.name):
            given["file_keys"] = (given.get("file_keys") or {}) | {spec.name: _value(spec, setting)}
            (given.from_files.add if setting.file else given.from_files.discard)(spec.name)
        else:
            _report_unknown(setting, [*keys, *declared])
    return given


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


def declared_keys(schema: type, argv: Sequence[str], aliases: Mapping[str, str] | None = None) -> set[str]:
    """The keys of the model, architecture and task files that the arguments name."""
    given, _ = _apply(_with_aliases(schema, aliases), argv)
    return set(_keys_in(named_schemas(given)))


def asks_for_help(word: object) -> bool:
    return isinstance(word, str) and word.partition("=")[0] in ("-h", "--help")


def literal(text: Any) -> Any:
    """A flag's value as Python would read it, for a key whose type is not known yet."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(str(text), text))
    except (ValueError, SyntaxError, TypeError):
        return text


def nearest(name: str, keys: Iterable[str], cutoff: float) -> str | None:
    name = "learning_rate" if name == "lr" else name.lower()
    return next(iter(difflib.get_close_matches(name, list(keys), n=1, cutoff=cutoff)), None)


def _with_aliases(schema: type, aliases: Mapping[str, str] | None) -> dict[str, Field]:
    keys = keys_of(schema)
    return keys | {alias: keys[name] for alias, name in (aliases or {}).items()}


def _keys_in(schemas: Mapping[str, type]) -> dict[str, Field]:
    return {name: spec for schema in schemas.values() for name, spec in keys_of(schema).items()}


def _apply(keys: Mapping[str, Field], argv: Sequence[str | Setting]) -> tuple[Given, list[Setting]]:
    """The values of `keys`, and the other settings: which files declare keys is known only at the end."""
    given = Given({}, argv)
    others: list[Setting] = []
    owed: list[Setting] = []
    rest: list[Any] = [word for word in argv if not asks_for_help(word)]
    rest[:0] = _budget_flag(rest) if "max_flops" in keys else []
    while rest:
        argument = rest.pop(0)
        if isinstance(argument, Setting):
            settings = [argument]
        elif argument.startswith("-"):
            name, equals, text = argument.lstrip("-").partition("=")
            name = name.replace("-", "_")
            settings = [Setting(name, text if equals else _take_value(keys.get(name), rest))]
        else:
            current = {setting.name: literal(setting.value) for setting in others if not setting.file}
            current |= {name: given.get(spec.name, default_of(spec)) for name, spec in keys.items()}
            settings = _read_config_file(argument, current)
            path = user_files.locate(argument).resolve()
            given.files[path] = path.read_bytes()

        for setting in settings:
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


def _budget_flag(words: Sequence[Any]) -> list[Any]:
    """The last --max_flops. It is applied first as well, so that any config file can size the run by it."""
    for place, word in reversed(list(enumerate(words))):
        if isinstance(word, Setting):
            if word.name == "max_flops":
                return [word]
        elif found := re.fullmatch("--max[-_]flops(=.*)?", word):
            return [word] if found[1] else list(words[place : place + 2]) * (place + 1 < len(words))
    return []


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


def _read_config_file(name: str, current: Mapping[str, Any]) -> list[Setting]:
    """What the file assigns. As in nanoGPT, it can read the `current` value of each key."""
    if name.lower().endswith(".json") and "file_keys" in current:
        from nanobst.saved_config import repeat_settings

        return repeat_settings(name)
    _refuse_yaml(name)
    path = user_files.locate(name)
    if not path.is_file():
        hint = f"a key is set as --{name}" if "=" in name else "check the path"
        raise UserError(f"there is no config file {name}; {hint}")
    if path.stat().st_size > user_files.MAX_SOURCE_BYTES:
        raise UserError(f"{name} is over 1 MiB, too large for a config file; data goes in --dataset={name}")

    # The current values pose as builtins, so that the file's globals are just what it assigns.
    variables = {"__name__": "config", "__builtins__": vars(builtins) | dict(current)}
    source = user_files.read_source(path)
    user_files.run_source(source, path, variables)

    lines: dict[str, int] = {}
    read = set()
    for node in ast.walk(ast.parse(source)):  # the top level comes first
        match node:
            case ast.AnnAssign(value=None, col_offset=0):
                raise UserError(
                    f"{name}, line {node.lineno}: this sets nothing; write key = value, not key: value"
                )
            case ast.Name(variable, ast.Load()):
                read.add(variable)
            case ast.Name(variable) | ast.FunctionDef(variable) | ast.ClassDef(variable):
                lines.setdefault(variable, node.lineno)
    return [
        Setting(variable, value, name, lines.get(variable, 0), variable in read or variable not in lines)
        for variable, value in variables.items()
        if not variable.startswith("_")
    ]


def _refuse_yaml(name: str) -> None:
    if name.lower().endswith((".yaml", ".yml")):
        raise UserError(
            f"{name} is YAML, and a config file here is Python; docs/convert.md gives our key for each of "
            "microsoft/BST's"
        )


def _report_unknown(setting: Setting, keys: list[str]) -> None:
    """Helper variables are welcome, but one that looks like a key is most likely a typo."""
    if not setting.file:
        _refuse_yaml(str(setting.value))  # microsoft/BST's `--config x.yaml`
        near = nearest(setting.name, keys, cutoff=0.5)
        hint = f"did you mean --{near}?" if near else "see --help"
        raise UserError(f"unknown key --{setting.name}; {hint}")
    if not setting.line:
        return
    where = f"{setting.file}, line {setting.line}: {setting.name} is not a key"
    near = nearest(setting.name, keys, cutoff=0.92 if setting.is_helper else 0.8)
    if near and not callable(setting.value):
        raise UserError(f"{where}; did you mean {near}? (start a helper's name with _)")
    if not setting.is_helper:
        warn(f"{where} and nothing uses it, so it is ignored" + (f"; did you mean {near}?" if near else ""))
