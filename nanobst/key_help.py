"""Keys as their users find them: in --help, and in docs/keys.md, which `python -m nanobst keys` prints."""

import shutil
import textwrap
import typing
from collections.abc import Iterable, Mapping
from dataclasses import Field
from pathlib import Path
from typing import Literal

from nanobst.config import ALIASES, Config
from nanobst.errors import UserError
from nanobst.keys import default_of, describe, keys_of, keys_with
from nanobst.user_files import shipped_schemas

Groups = dict[str, list[Field]]  # by heading


def groups_of(schema: type) -> Groups:
    """The keys that are declared beside their own code come last."""
    groups: Groups = {}
    heading = ""
    for spec in sorted(keys_of(schema).values(), key=lambda spec: spec.kw_only is True):
        heading = spec.metadata.get("heading") or heading
        groups.setdefault(heading, []).append(spec)
    return groups


def help_text(
    schema: type, topic: str, usage: str, aliases: Mapping[str, str], files: Mapping[str, type]
) -> str:
    """`topic` is what follows --help=: a group, a key, all, or nothing for the keys that most runs need."""
    groups = groups_of(schema)
    names = ", ".join(_group_name(heading) for heading in groups if heading)
    groups |= {f"Keys of {Path(file).name}": list(keys_of(own).values()) for file, own in files.items()}
    common, topic, ending = keys_with(schema, "common"), topic.lower().replace("-", "_"), ""
    if not topic and common:
        # A key that the user has added is shown too.
        rare = {spec.name for spec in keys_of(schema).values() if spec.metadata} - set(common)
        groups = {
            heading: [spec for spec in specs if spec.name not in rare] for heading, specs in groups.items()
        }
        ending = f"These are the keys that most runs need. --help=all shows the rest, and --help=GROUP one of {names}."
    elif topic not in ("", "all"):
        named = {heading: specs for heading, specs in groups.items() if topic == _group_name(heading)}
        groups = named or {
            heading: [s for s in specs if s.name == topic] for heading, specs in groups.items()
        }
        if not any(groups.values()):
            raise UserError(f"--help={topic} names no group or key; use one of {names}{names and ', '}all")
    parts = [_section(heading, specs, aliases) for heading, specs in groups.items() if specs]
    return "\n\n".join(filter(None, [usage.strip(), *parts, textwrap.fill(ending, _width())]))


def _group_name(heading: str) -> str:
    return heading.lower().removeprefix("the ").partition(" and ")[0].replace(" ", "_")


def _width() -> int:
    return min(max(shutil.get_terminal_size((110, 0)).columns - 1, 60), 110)


def _meaning(spec: Field, aliases: Mapping[str, str]) -> str:
    meaning = spec.metadata.get("meaning") or describe(spec.type)
    if typing.get_origin(spec.type) is Literal and spec.metadata.get("meaning"):
        meaning += f" ({', '.join(map(str, typing.get_args(spec.type)))})"
    return meaning + "".join(f"; alias --{alias}" for alias, name in aliases.items() if name == spec.name)


def _section(heading: str, specs: Iterable[Field], aliases: Mapping[str, str]) -> str:
    """Each key and its default, with its meaning beside it or, if there is no room, under it."""
    lines, indent = [f"{heading}:"] if heading else [], " " * (40 if _width() >= 100 else 30)
    for spec in specs:
        flag = f"  --{spec.name}={default_of(spec)!r} "
        if len(flag) > len(indent):
            lines.append(flag.rstrip())
            flag = ""
        first = flag.ljust(len(indent))
        lines.append(
            textwrap.fill(_meaning(spec, aliases), _width(), initial_indent=first, subsequent_indent=indent)
        )
    return "\n".join(lines)


def markdown() -> str:
    lines = [
        "# The keys of train.py",
        "",
        "Set a key in a config file, or as `--key=value`. Those in bold are the ones that most runs need.",
        "`python -m nanobst keys > docs/keys.md` writes this page from the keys' declarations.",
    ]
    groups = groups_of(Config) | {
        f"`{file}`": list(keys_of(own).values()) for file, own in shipped_schemas().items()
    }
    for heading, specs in groups.items():
        lines += ["", f"## {heading}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for spec in specs:
            name = f"**`{spec.name}`**" if spec.name in keys_with(Config, "common") else f"`{spec.name}`"
            meaning = _meaning(spec, ALIASES).replace("|", "\\|").replace("*", "\\*")
            lines.append(f"| {name} | `{default_of(spec)!r}` | {meaning} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown())
